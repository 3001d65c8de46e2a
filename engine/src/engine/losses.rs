//! The end of a link, by a failure or by a change of topology, and what that does to its users.
//!
//! No request is ever moved from one link to another. After a change of route, a link on the old one
//! finishes what it has, and a client goes over when it has nothing in flight and no state.

use std::time::Duration;

use super::Clients;
use super::replies::End;
use crate::context::Context;
use crate::link::{Lane, Link, Role, Taker};
use crate::outcome::Refusal;
use crate::{Event, Health, LinkId, OpenFailure, Succession, Topology};

/// A node that the cluster doubts, and that has left us unanswered this long, is taken to be down.
const SILENCE: Duration = Duration::from_secs(1);

pub(super) fn handle_open_failure(
    id: LinkId,
    failure: &OpenFailure,
    clients: &mut Clients,
    cx: &mut Context,
) {
    if failure.is_out_of_memory {
        cx.pools.close_spares(&mut cx.links, &mut cx.io);
    }
    let error = format!("ERR rdmux {}", failure.reason);
    lose_link(id, Some(Refusal::NoLink(error.into())), clients, cx);
}

pub(super) fn handle_end(id: LinkId, end: End, clients: &mut Clients, cx: &mut Context) {
    let problem = match end {
        End::Refused(refusal) => return lose_link(id, Some(refusal), clients, cx),
        End::ClosedByServer => "the server closed it".into(),
        End::Failed(problem) => {
            spare_keeper(id, cx);
            problem
        }
    };
    let link = &cx.links[id];
    let message = format!("lost a link to {}: {problem}", link.address());
    if let Role::Lane(..) = link.role() {
        tracing::warn!("{message}");
        cx.pools.note_error(link, &message, cx.io.now);
        cx.io.counters.links_lost += u64::from(link.is_set_up());
        cx.io
            .events
            .push(Event::LinkLost(link.node(), message.clone()));
    } else {
        tracing::debug!("{message}");
    }
    let refusal =
        (!link.is_set_up()).then(|| Refusal::NoLink(format!("ERR rdmux {message}").into()));
    lose_link(id, refusal, clients, cx);
}

/// A lease that is kept for a client's name takes the client with it only if the server closes it, as
/// `CLIENT KILL` does. Call this when it ends in any other way.
fn spare_keeper(id: LinkId, cx: &mut Context) {
    if let Role::Lease { pool, client, .. } = cx.links[id].role() {
        let is_kept = false;
        cx.links.set_role(
            id,
            Role::Lease {
                pool,
                client,
                is_kept,
            },
        );
    }
}

/// Closes a link, and tells all who were using it. `refusal` says why, if it was not ready.
fn lose_link(id: LinkId, refusal: Option<Refusal>, clients: &mut Clients, cx: &mut Context) {
    let Some(link) = cx.links.close(id, &mut cx.io) else {
        return;
    };
    if cx.io.topology.is_cluster() {
        // An extra lane may have failed for want of memory that the main lane has.
        let is_extra = matches!(link.role(), Role::Lane(_, Lane::Script | Lane::Bulk));
        if matches!(refusal, Some(Refusal::NoLink(_))) && !is_extra {
            cx.io.topology.note_failure(link.node());
            cx.io.events.push(Event::NodeFailed(link.node()));
        }
        cx.io.request_topology_refresh();
    }
    let home = cx.io.topology.home();
    cx.pools.handle_loss(&link, refusal.clone(), &mut cx.io);
    match link.role() {
        // Nodes of a cluster can differ in their users, and the home node is the one that judges.
        Role::Lane(pool, Lane::Main(_))
            if refusal == Some(Refusal::Revoked) && link.node() == home =>
        {
            let count = clients
                .values_mut()
                .filter_map(|it| it.revoke(pool, cx).then_some(()))
                .count();
            if count > 0 {
                tracing::warn!("closing {count} clients whose login no longer works");
            }
        }
        Role::Lane(..) | Role::Retired if refusal.is_none() => cx.server.start_epoch(),
        Role::Lane(..) | Role::Retired | Role::Spare(_) => {}
        Role::Lease { client, .. }
        | Role::Feed(_, client)
        | Role::Pinned(client)
        | Role::Dedicated(client) => {
            if let Some(client) = clients.get_mut(client) {
                client.handle_own_link_lost(&link, refusal.as_ref(), cx);
            }
        }
        Role::Checker if link.node() != cx.io.topology.side_route(home) => {
            cx.auth.move_checker(&mut cx.links, &mut cx.io);
        }
        Role::Checker => {
            // While a lane is open, its own fate tells of a restart.
            if link.is_connected() && cx.links.shared() == 0 {
                cx.server.start_epoch();
            }
            cx.auth.handle_loss(refusal, &mut cx.io);
        }
    }
    for taker in link.takers() {
        if let Taker::Client(client, _) = taker
            && let Some(client) = clients.get_mut(client)
        {
            client.handle_reply_lost(&link, taker, cx);
        }
    }
}

pub(super) fn follow_topology(
    new: Topology,
    succession: Succession,
    clients: &mut Clients,
    cx: &mut Context,
) {
    let old = std::mem::replace(&mut cx.io.topology, new);
    let checker_node = cx.io.topology.side_route(cx.io.topology.home());
    if succession != Succession::Seamless {
        cx.server.start_epoch();
    }
    for id in cx.links.ids() {
        match cx.links.get(id) {
            None => {}
            Some(link) if link.role() == Role::Checker => {
                if link.node() != checker_node {
                    cx.auth.move_checker(&mut cx.links, &mut cx.io);
                }
            }
            Some(link) if cx.io.topology.is_cluster() => {
                if let Some(why) = why_doomed(link, &old, cx) {
                    let message = format!("gave up on a link to {}: {why}", link.address());
                    tracing::warn!("{message}");
                    let refusal = Refusal::NoLink(format!("ERR rdmux {message}").into());
                    cx.io.events.push(Event::LinkLost(link.node(), message));
                    lose_link(id, Some(refusal), clients, cx);
                }
            }
            Some(link) if cx.io.topology.node(link.node()).is_none() => {
                leave_route(id, succession, clients, cx);
            }
            Some(_) => {}
        }
    }
    for node in cx.io.topology.nodes() {
        let has_changed = old.node(node.id).is_none_or(|was| {
            was.is_primary != node.is_primary
                || node.health == Health::Well && was.health != Health::Well
        });
        if has_changed {
            cx.pools.forgive(node.id);
        }
    }
    if old.side_route(old.home()) != checker_node {
        cx.auth.forgive();
    }
    cx.pools.wake_waiters(&mut cx.io);
}

fn leave_route(id: LinkId, succession: Succession, clients: &mut Clients, cx: &mut Context) {
    let link = &cx.links[id];
    match link.role() {
        _ if succession == Succession::Failover || !link.is_connected() => {
            spare_keeper(id, cx);
            lose_link(id, None, clients, cx);
        }
        Role::Spare(_) => lose_link(id, None, clients, cx),
        Role::Lane(..) => {
            cx.pools.retire(id, &mut cx.links);
            if !cx.links[id].owes_clients() {
                cx.links.close(id, &mut cx.io);
            }
        }
        _ => {}
    }
}

/// A node that hangs closes no connection, so the cluster's word is needed to give up on it.
fn why_doomed(link: &Link, old: &Topology, cx: &Context) -> Option<&'static str> {
    let Some(node) = cx.io.topology.node(link.node()) else {
        return Some("it has left the cluster");
    };
    let has_just_failed = node.health == Health::Failed
        && (old.node(node.id)).is_some_and(|was| was.health != Health::Failed);
    let is_doomed = match link.role() {
        // These may be silent for as long as they like.
        Role::Lease { .. } | Role::Feed(..) | Role::Spare(_) if link.is_set_up() => has_just_failed,
        _ => node.health != Health::Well && link.has_been_silent(SILENCE, cx.io.now),
    };
    is_doomed.then_some("the cluster finds that it has failed")
}

/// Has the cluster asked about a node that has gone quiet.
pub(super) fn look_for_silent_nodes(cx: &mut Context) {
    let is_doubtful = |link: &Link| {
        !matches!(link.role(), Role::Lease { .. }) && link.has_been_silent(SILENCE, cx.io.now)
    };
    if cx.io.topology.is_cluster() && cx.links.iter().any(is_doubtful) {
        cx.io.request_topology_refresh();
    }
}
