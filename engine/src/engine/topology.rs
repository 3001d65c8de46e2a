//! Following a change of where the servers are, and noticing that the driver should look for one.
//!
//! No request is ever moved from one link to another. After a change of route, a link on the old one
//! finishes what it has, and a client goes over when it has nothing in flight and no state.

use std::sync::Arc;

use super::Clients;
use super::losses::{SILENCE, handle_end, leave_server, lose_link};
use super::replies::End;
use crate::context::Context;
use crate::driver::{Health, LinkId, Node, Succession, Topology};
use crate::io::{Refusal, Timer};
use crate::links::{Link, Role, Signature};

pub(super) fn follow(
    new: Topology,
    succession: Succession,
    clients: &mut Clients,
    cx: &mut Context,
) {
    let old = std::mem::replace(&mut cx.io.topology, new);
    let home = cx.io.topology.home();
    if succession == Succession::Replaced {
        cx.server.forget();
        let kept: Vec<_> = cx.io.topology.nodes().map(|it| it.id).collect();
        leave_server(|_| true, |it| !kept.contains(&it.node()), clients, cx);
    }
    let is_astray = |link: &Link| link.role() == Role::Checker && link.node() != home;
    if cx.links.iter().any(is_astray) {
        cx.checker.relocate(&mut cx.links, &mut cx.io);
    } else if old.home() != home {
        cx.checker.reset_backoff();
    }
    match cx.io.topology.is_cluster() {
        true => follow_cluster(&old, clients, cx),
        false => follow_route(&old, succession, clients, cx),
    }
    cx.links.follow_topology(&old, &mut cx.io);
}

fn follow_route(old: &Topology, succession: Succession, clients: &mut Clients, cx: &mut Context) {
    if old.home() != cx.io.topology.home() || succession != Succession::Seamless {
        // Only a `run_id` can show that a link on the new route reaches the same server.
        let is_unproven = |it: Option<&Arc<Signature>>| !it.is_some_and(|it| it.has_run_id());
        leave_server(is_unproven, |_| false, clients, cx);
    }
    if succession == Succession::Rerouted {
        cx.server.note_failed_route(old.home());
        let deadline = cx.io.now + cx.io.settings.connect_timeout;
        cx.io.timers.set(Timer::FailedRoute, deadline);
    }
    let is_left = |link: &Link| cx.io.topology.node(link.node()).is_none();
    for id in cx.links.select(is_left) {
        leave_route(id, clients, cx);
    }
}

fn follow_cluster(old: &Topology, clients: &mut Clients, cx: &mut Context) {
    let mut closed = 0;
    for dispatcher in clients.values_mut().filter_map(|it| it.dispatcher()) {
        closed += usize::from(dispatcher.follow_cluster(old, cx));
    }
    if closed > 0 {
        tracing::warn!(
            "closing {closed} clients that have state on every primary, since the primaries have changed"
        );
    }
    for id in cx.links.select(|it| it.role() != Role::Checker) {
        if let Some(link) = cx.links.get(id)
            && let Some(why) = reason_to_abandon(link, old, cx)
        {
            let message = format!("gave up on a link to {}: {why}", link.address());
            let refusal = Refusal::Unreachable(format!("ERR rdmux {message}").into());
            cx.io.report(link.node(), message);
            lose_link(id, Some(refusal), clients, cx);
        }
    }
}

/// Lets go of a link on a route that has been left for another to the same server.
fn leave_route(id: LinkId, clients: &mut Clients, cx: &mut Context) {
    let Some(link) = cx.links.get(id) else {
        return;
    };
    let anchored = link.role().pool().filter(|_| link.has_served());
    match link.role() {
        _ if !link.is_connected() => drop(lose_link(id, None, clients, cx)),
        Role::Lane(..) | Role::Spare(_) => {
            cx.links.retire(id, &mut cx.io);
            if !cx.links[id].has_requests_in_flight() {
                cx.links.close(id, &mut cx.io);
            }
        }
        _ => {}
    }
    if let Some(pool) = anchored {
        (cx.links).keep_anchor(pool, cx.io.topology.home(), &mut cx.io);
    }
}

/// Why a link to a node of a cluster must be given up, if it must. A node that hangs closes no
/// connection, so only the cluster's verdict can show that it is down.
fn reason_to_abandon(link: &Link, old: &Topology, cx: &Context) -> Option<&'static str> {
    let Some(node) = cx.io.topology.node(link.node()) else {
        return Some("it has left the cluster");
    };
    let has_just_failed = node.health == Health::Failed
        && (old.node(node.id)).is_some_and(|was| was.health != Health::Failed);
    let is_dead = match link.role() {
        // A blocked command or a subscription may be silent for any time, so silence is no evidence
        // here.
        Role::Lease { .. } | Role::Feed(..) | Role::Spare(_) if link.is_set_up() => has_just_failed,
        _ => node.health != Health::Well && link.has_been_silent(SILENCE, cx.io.now),
    };
    is_dead.then_some("the cluster finds that it has failed")
}

/// Asks the driver to refresh the topology if a node has stopped answering.
pub(super) fn look_for_silent_nodes(cx: &mut Context) {
    let is_silent = |link: &Link| {
        !matches!(link.role(), Role::Lease { .. } | Role::Feed(..))
            && link.has_been_silent(SILENCE, cx.io.now)
    };
    if cx.links.iter().any(is_silent) {
        cx.io.request_topology_refresh();
    }
}

/// Gives up on the replicas that have stopped answering, so that their readers go elsewhere.
pub(super) fn leave_silent_replicas(clients: &mut Clients, cx: &mut Context) {
    let topology = &cx.io.topology;
    let is_unfit = |node: &Node| !node.is_primary && node.reads_for.is_none();
    // A lane to a cluster's replica may carry a command for every node instead.
    let is_for_reads =
        |link: &Link| link.is_read_only() || topology.route_to(link.node()) == topology.home();
    let is_stuck = |link: &Link| {
        matches!(link.role(), Role::Lane(..) | Role::Retired)
            && link.has_been_silent(SILENCE, cx.io.now)
            && topology.node(link.node()).is_some_and(is_unfit)
            && (is_for_reads(link) || !link.is_set_up())
    };
    for id in cx.links.select(is_stuck) {
        if cx.links.get(id).is_some() {
            let end = End::Failed("it has stopped answering".into());
            handle_end(id, end, clients, cx);
        }
    }
}
