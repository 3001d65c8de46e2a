//! Noticing that the one server is down, silent, restarted, replaced or demoted, and letting its clients
//! learn of that as they would on a connection of their own: by being closed.

use std::sync::Arc;
use std::time::Duration;

use super::Clients;
use super::losses::{SILENCE, leave_server, lose_link};
use crate::context::Context;
use crate::driver::LinkId;
use crate::links::checker::Silence;
use crate::links::{Lane, Link, Role, Setup, Signature, Taker};
use crate::resp::PING;

/// Once a new checker has been answered, a link that has been silent for this long is taken to be
/// dead.
const DEAD_SILENCE: Duration = Duration::from_millis(500);

/// Logs something about the server, and has `rdmux status` show it.
fn report(what: &str, cx: &mut Context) {
    let home = cx.io.topology.home();
    let address = cx.io.topology.node(home).map_or("", |node| &node.address);
    let message = format!("the server at {address} {what}");
    cx.io.report(home, message);
}

/// Leaves the server that had these signatures, since a new link shows that its address leads to another now.
pub(super) fn handle_replacement(
    outdated: &[Arc<Signature>],
    clients: &mut Clients,
    cx: &mut Context,
) {
    let is_outdated = |signature: Option<&Arc<Signature>>| {
        signature.is_some_and(|it| outdated.iter().any(|old| Arc::ptr_eq(it, old)))
    };
    let reaches = |link: &Link| is_outdated(link.signature());
    let count = leave_server(is_outdated, reaches, clients, cx);
    let what =
        format!("has restarted or been replaced. Closing the {count} clients that were using it");
    report(&what, cx);
    cx.checker.retire(&mut cx.links, &mut cx.io);
}

/// A server that says `READONLY` may have been demoted, and its address may now lead to the new
/// primary. A client that reconnects would find that out directly, so a new link is opened to look.
pub(super) fn handle_read_only(id: LinkId, cx: &mut Context) {
    let (Role::Lane(pool, _) | Role::Lease { pool, .. }) = cx.links[id].role() else {
        return;
    };
    let Some(is_first) = cx.server.poll_recheck(cx.io.now) else {
        return;
    };
    if is_first {
        report(
            "refuses writes (READONLY). If its address comes to lead to a primary, rdmux will move there",
            cx,
        );
    }
    cx.links.recheck_server(pool, &mut cx.io);
}

/// If a lane has gone silent, opens a new link to see where the address leads. A load balancer may
/// have given up on the server that the lane reaches.
pub(super) fn watch_lanes(clients: &mut Clients, cx: &mut Context) {
    cx.links.sign_late(&mut cx.io);
    let now = cx.io.now;
    let is_silent = |link: &Link| link.has_been_silent(SILENCE, now);
    let silent = cx.links.iter().find_map(|link| match link.role() {
        _ if !is_silent(link) || cx.io.topology.is_replica(link.node()) => None,
        Role::Lane(pool, Lane::Main(_) | Lane::Bulk) => Some(pool),
        _ => None,
    });
    // No load balancer stands in front of Valkey's RDMA port.
    let Some(pool) =
        silent.filter(|_| !cx.server.has_scarce_links() && cx.server.poll_recheck(now).is_some())
    else {
        return;
    };
    // The spare from an earlier check may have reached the silent server too, and is closed.
    let is_look = |it: &Link| it.role() == Role::Spare(pool) && !it.is_set_up() && is_silent(it);
    for look in cx.links.select(is_look) {
        lose_link(look, None, clients, cx);
    }
    cx.links.recheck_server(pool, &mut cx.io);
}

/// Acts on a silent checker. New clients must not wait behind it if a new connection would be
/// served, as one may be when the server is behind a load balancer.
pub(super) fn watch_checker(clients: &mut Clients, cx: &mut Context) {
    match cx.checker.handle_deadline(&mut cx.links, &mut cx.io) {
        Some(Silence::Suspected) => {
            // Idle links are pinged. By the time that a new checker is answered, the replies show
            // which of them are alive.
            for id in cx.links.select(Link::is_idle) {
                let link = &mut cx.links[id];
                match link.role() {
                    Role::Lane(..) => link.send(PING, Taker::Nobody, &mut cx.io),
                    // A spare's ping counts as setup, or a client could lease it and be pinned to
                    // it with the reply still to come.
                    Role::Spare(_) => link.set_up(PING, Setup::Label, &mut cx.io),
                    _ => {}
                }
            }
        }
        Some(Silence::Confirmed) => report(
            "has stopped answering. New clients wait until a connection to it is served",
            cx,
        ),
        Some(Silence::Ended) => handle_checker_recovered(clients, cx),
        Some(Silence::Ending(_)) | None => {}
    }
}

/// Takes the links that are still silent out of use, when a new checker has been answered.
fn handle_checker_recovered(clients: &mut Clients, cx: &mut Context) {
    tracing::info!("the server answers again");
    if cx.server.has_scarce_links() {
        return;
    }
    let is_dead = |link: &Link| link.has_been_silent(DEAD_SILENCE, cx.io.now);
    for id in cx.links.select(is_dead) {
        match cx.links.get(id) {
            Some(link) if matches!(link.role(), Role::Lane(..)) && link.owes_clients() => {
                cx.links.retire(id, &mut cx.io);
            }
            Some(link) if matches!(link.role(), Role::Lane(..) | Role::Spare(_)) => {
                lose_link(id, None, clients, cx);
            }
            _ => {}
        }
    }
}

/// Gives up on the requests that a failed route has still not answered. Until now they may have been
/// on a gateway that was only stopping.
pub(super) fn abandon_failed_route(clients: &mut Clients, cx: &mut Context) {
    let route = cx.server.take_failed_route();
    let route = route.filter(|&route| cx.io.topology.node(route).is_none());
    for id in cx.links.select(|it| Some(it.node()) == route) {
        let Some(link) = cx.links.get(id) else {
            continue;
        };
        let owes = match link.role() {
            Role::Relay(client) => clients
                .get(client)
                .is_some_and(|it| it.state(cx).in_flight > 0),
            _ => link.owes_clients(),
        };
        if owes && link.has_been_quiet(cx.io.settings.connect_timeout / 2, cx.io.now) {
            tracing::warn!(
                "gave up on a link to {}, which has stopped answering",
                link.address()
            );
            lose_link(id, None, clients, cx);
        }
    }
}
