//! The end of a link, by a failure or by a change of topology, and what that does to its users.
//!
//! No request is ever moved from one link to another. After a change of route, a link on the old one
//! finishes what it has, and a client goes over when it has nothing in flight and no state.

use std::time::Duration;

use super::Clients;
use super::replies::End;
use crate::context::Context;
use crate::feeds;
use crate::ids::PoolId;
use crate::link::{Lane, Link, Purpose, Role, Taker};
use crate::outcome::Refusal;
use crate::pools::Relief;
use crate::resp::error_line;
use crate::timers::Timer;
use crate::{Event, Health, LinkId, LinkKind, Node, OpenFailure, Succession, Topology};

/// A server that has owed a reply for this long is suspected of being down. If its cluster suspects
/// it too, it is taken to be down.
pub(super) const SILENCE: Duration = Duration::from_secs(1);

pub(super) fn handle_open_failure(
    id: LinkId,
    failure: OpenFailure,
    clients: &mut Clients,
    cx: &mut Context,
) {
    let (link, error) = (&cx.links[id], |reason| format!("ERR rdmux {reason}").into());
    let has_substitute = matches!(link.kind(), LinkKind::ExtraLane | LinkKind::Bulk)
        || matches!(link.role(), Role::Spare(_));
    let refusal = match (failure, link.role()) {
        (OpenFailure::Unreachable(reason), _) => Refusal::Unreachable(error(reason)),
        (OpenFailure::Shortage(reason), _) => Refusal::NoLink(error(reason)),
        (OpenFailure::NoRoom(reason), _) if has_substitute => Refusal::NoRoom(error(reason)),
        (OpenFailure::NoRoom(reason), _) => return cx.pools.await_room(id, reason, &mut cx.io),
        (OpenFailure::Login(reply), Role::Checker) => {
            return (cx.auth).handle_login_refused(&error_line(&reply), &mut cx.links, &mut cx.io);
        }
        (OpenFailure::Login(reply), Role::Dedicated(client)) => {
            cx.links.close(id, &mut cx.io);
            if let Some(client) = clients.get_mut(client) {
                client.handle_login_refused(&error_line(&reply), cx);
            }
            return;
        }
        (OpenFailure::Login(_), _) => Refusal::Revoked,
    };
    lose_link(id, Some(refusal), clients, cx);
}

/// Finds room for the links that wait for some, or gives them up.
pub(super) fn relieve_starved(clients: &mut Clients, cx: &mut Context) {
    while let Some(relief) = cx.pools.poll_relief(&mut cx.links, &mut cx.io) {
        match relief {
            Relief::TakeChecker(id) => {
                cx.auth.recycle_checker(&mut cx.links, &mut cx.io);
                cx.links.redial(id, &mut cx.io);
            }
            Relief::Fail(id, reason) => {
                let refusal = Refusal::NoRoom(format!("ERR rdmux {reason}").into());
                lose_link(id, Some(refusal), clients, cx);
            }
        }
    }
}

/// Takes the server's refusal to set a link up. If it is only the identity that is refused, the link
/// can be used for another.
pub(super) fn handle_refusal(
    id: LinkId,
    refusal: Refusal,
    clients: &mut Clients,
    cx: &mut Context,
) {
    if refusal.is_link_failure() {
        lose_link(id, Some(refusal), clients, cx);
    } else if let Some(link) = cx.links.recycle(id, &mut cx.io) {
        tell_users(&link, Some(refusal), clients, cx);
    }
}

pub(super) fn handle_end(id: LinkId, end: End, clients: &mut Clients, cx: &mut Context) {
    let has_failed = matches!(end, End::Failed(_));
    let problem = match end {
        End::ClosedByServer => "the server closed it".into(),
        End::Failed(problem) => {
            unkeep_lease(id, cx);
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
            .push_back(Event::Trouble(link.node(), message.clone()));
    } else if has_failed && (link.role() == Role::Checker || !link.is_set_up()) {
        // A lane might never get far enough to report this, as when the server refuses rdmux's
        // certificate.
        tracing::warn!("{message}");
        cx.io
            .events
            .push_back(Event::Trouble(link.node(), message.clone()));
    } else {
        tracing::debug!("{message}");
    }
    if let Some(pool) = link
        .role()
        .pool()
        .filter(|_| link.is_set_up() && !cx.io.topology.is_cluster())
    {
        cx.pools.check_on_server(pool, &mut cx.io);
    }
    let refusal =
        (!link.is_set_up()).then(|| Refusal::Unreachable(format!("ERR rdmux {message}").into()));
    lose_link(id, refusal, clients, cx);
}

/// Losing a kept lease closes its client, which is right only if the server closed it, as `CLIENT KILL`
/// does. Call this before a link is lost in any other way, so that its client stays.
pub(super) fn unkeep_lease(id: LinkId, cx: &mut Context) {
    cx.links.set_kept(id, false);
}

/// Closes a link, and tells all who were using it. `refusal` says why, if it was not ready.
pub(super) fn lose_link(
    id: LinkId,
    refusal: Option<Refusal>,
    clients: &mut Clients,
    cx: &mut Context,
) {
    if cx.links.get(id).is_some_and(Link::is_read_only) {
        retry_reads(id, clients, cx);
    }
    if let Some(link) = cx.links.close(id, &mut cx.io) {
        tell_users(&link, refusal, clients, cx);
    }
}

/// The reads that a replica of a cluster has not answered can be sent elsewhere, since they change nothing.
fn retry_reads(id: LinkId, clients: &mut Clients, cx: &mut Context) {
    let takers: Vec<_> = cx.links[id].takers().collect();
    for (place, taker) in takers.into_iter().enumerate() {
        if let Taker::Client(client, Purpose::Job(number)) = taker
            && let Some((dispatcher, _)) = clients.parts(client)
            && dispatcher.retry_read(id, number, cx)
        {
            cx.links[id].disown(place, &mut cx.io);
        }
    }
}

/// Gives up on the replicas that have stopped answering, so that their readers go elsewhere.
pub(super) fn leave_silent_replicas(clients: &mut Clients, cx: &mut Context) {
    let is_unfit = |node: &Node| !node.is_primary && node.reads_for.is_none();
    let is_stuck = |link: &&Link| {
        matches!(link.role(), Role::Lane(..) | Role::Retired)
            && link.has_been_silent(SILENCE, cx.io.now)
            && cx.io.topology.node(link.node()).is_some_and(is_unfit)
            && (link.is_read_only() || !link.is_set_up() || !cx.io.topology.is_cluster())
    };
    let stuck: Vec<_> = cx.links.iter().filter(is_stuck).map(Link::id).collect();
    for id in stuck {
        handle_end(
            id,
            End::Failed("it has stopped answering".into()),
            clients,
            cx,
        );
    }
}

fn tell_users(link: &Link, mut refusal: Option<Refusal>, clients: &mut Clients, cx: &mut Context) {
    // The link may have failed for want of room, so idle links are closed and it is tried again. In
    // a cluster, an unreachable node is more likely to be down.
    let is_replica = cx.io.topology.is_replica(link.node());
    let may_lack_room = match &refusal {
        Some(Refusal::Unreachable(_)) => !cx.io.topology.is_cluster() && !is_replica,
        refusal => matches!(refusal, Some(Refusal::NoLink(_))),
    };
    if may_lack_room && cx.pools.make_room(&mut cx.links, &mut cx.io) {
        refusal = None;
    }
    // A script or bulk lane may have failed for want of memory while the main lane works, so its
    // failure says nothing of the node.
    let is_extra = matches!(link.kind(), LinkKind::ExtraLane | LinkKind::Bulk);
    let has_failed = match &refusal {
        Some(refusal) => refusal.is_link_failure() && !is_extra,
        None => is_replica && link.takers().next().is_some(),
    };
    if has_failed && (is_replica || cx.io.topology.is_cluster()) {
        cx.io.note_failure(link.node());
    }
    if cx.io.topology.is_cluster() && !link.is_shut_down() {
        // A node that refuses a login or a database has ended no link, so that is no sign of a restart.
        if refusal.as_ref().is_none_or(Refusal::is_link_failure) {
            cx.links.note_loss(link.node());
        }
        cx.io.request_topology_refresh();
    }
    let home = cx.io.topology.home();
    cx.pools.handle_loss(link, refusal.clone(), &mut cx.io);
    if let Some((pool, why)) = pool_to_disconnect(link, refusal.as_ref(), cx)
        && let count @ 1.. = close_clients(Some(pool), clients, cx)
    {
        tracing::warn!("closing {count} clients, since {why}");
    }
    // A subscriber learns of a gap in its messages by being closed.
    for user in feeds::forget(link, cx) {
        if let Some(client) = clients.get_mut(user) {
            client.connection().close_after_flush(&mut cx.io);
        }
    }
    match link.role() {
        Role::Lane(..) | Role::Retired | Role::Spare(_) | Role::Feed(_, None) => {}
        Role::Lease { client, .. }
        | Role::Feed(_, Some(client))
        | Role::Pinned(client)
        | Role::Dedicated(client) => {
            if let Some(client) = clients.get_mut(client) {
                client.handle_own_link_lost(link, refusal.as_ref(), cx);
            }
        }
        Role::Checker if link.node() != home => {
            cx.auth.move_checker(&mut cx.links, &mut cx.io);
        }
        Role::Checker => cx.auth.handle_loss(refusal, &mut cx.io),
    }
    for taker in link.takers() {
        if let Taker::Client(client, _) = taker
            && let Some(client) = clients.get_mut(client)
        {
            client.handle_reply_lost(link, taker, cx);
        }
    }
}

/// If the end of a link means that direct connections of its pool's clients would have ended too,
/// returns that pool and the reason for the log.
fn pool_to_disconnect(
    link: &Link,
    refusal: Option<&Refusal>,
    cx: &Context,
) -> Option<(PoolId, &'static str)> {
    let (pool, home) = (link.role().pool()?, cx.io.topology.home());
    let is_main = matches!(link.role(), Role::Lane(_, Lane::Main(_)));
    // Nodes of a cluster can differ in their users, and the home node is the one that judges.
    let is_unreplaced = is_main
        && link.node() == home
        && matches!(link.role(), Role::Lane(_, lane) if cx.pools.is_lost(pool, home, lane));
    let why = match refusal {
        Some(Refusal::Revoked) if is_unreplaced => {
            "their link has ended, and their login no longer works"
        }
        Some(Refusal::Unreachable(_)) if is_unreplaced && !cx.io.topology.is_cluster() => {
            "the server cannot be reached"
        }
        None if link.is_set_up()
            && cx.pools.is_info_denied(pool)
            && !cx.io.topology.is_replica(link.node())
            && (is_main || cx.pools.lane(pool, home, Lane::Main(0)).is_none()) =>
        {
            "their link has ended, and their user may not run INFO to show that the server is the same"
        }
        _ => return None,
    };
    Some((pool, why))
}

/// Closes the clients that have used the server, and returns how many they are. With a pool, it
/// closes only that pool's idle clients. The others are using a link, and learn from its end.
fn close_clients(pool: Option<PoolId>, clients: &mut Clients, cx: &mut Context) -> usize {
    let closed = clients
        .values_mut()
        .filter_map(|it| it.disconnect(pool, cx).then_some(()));
    closed.count()
}

pub(super) fn follow_topology(
    new: Topology,
    succession: Succession,
    clients: &mut Clients,
    cx: &mut Context,
) {
    let old = std::mem::replace(&mut cx.io.topology, new);
    let home = cx.io.topology.home();
    match succession {
        _ if cx.io.topology.is_cluster() => follow_cluster(&old, clients, cx),
        Succession::Seamless => {}
        Succession::Chosen => cx.server = Default::default(),
        Succession::Rerouted => {
            cx.server.note_failed_route(old.home());
            cx.io.timers.set(
                Timer::FailedRoute,
                cx.io.now + cx.io.settings.connect_timeout,
            );
        }
        Succession::Failover => {
            cx.server = Default::default();
            close_clients(None, clients, cx);
        }
    }
    for id in cx.links.ids() {
        match cx.links.get(id) {
            None => {}
            Some(link) if link.role() == Role::Checker && link.node() == home => {}
            Some(link) if link.role() == Role::Checker => {
                cx.auth.move_checker(&mut cx.links, &mut cx.io)
            }
            Some(link) if cx.io.topology.is_cluster() => {
                if let Some(why) = reason_to_abandon(link, &old, cx) {
                    let message = format!("gave up on a link to {}: {why}", link.address());
                    tracing::warn!("{message}");
                    let refusal = Refusal::Unreachable(format!("ERR rdmux {message}").into());
                    cx.io.events.push_back(Event::Trouble(link.node(), message));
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
            cx.pools.reset_backoff(node.id);
        }
    }
    if old.home() != home {
        cx.auth.reset_backoff();
    }
    cx.pools.wake_waiters(&mut cx.io);
}

fn follow_cluster(old: &Topology, clients: &mut Clients, cx: &mut Context) {
    let mut closed = 0;
    for (dispatcher, connection) in clients.values_mut().filter_map(|it| it.parts()) {
        closed += usize::from(dispatcher.follow_cluster(old, connection, cx));
    }
    if closed > 0 {
        tracing::warn!(
            "closing {closed} clients that have state on every primary, since the primaries have changed"
        );
    }
}

fn leave_route(id: LinkId, succession: Succession, clients: &mut Clients, cx: &mut Context) {
    let link = &cx.links[id];
    match link.role() {
        // A link that is still being set up is dropped when the operator chooses another server.
        // Its reply to `INFO` would otherwise be taken for the chosen server's.
        _ if succession == Succession::Failover
            || !link.is_connected()
            || succession == Succession::Chosen && !link.is_set_up() =>
        {
            unkeep_lease(id, cx);
            lose_link(id, None, clients, cx);
        }
        Role::Spare(_) if succession == Succession::Rerouted => lose_link(id, None, clients, cx),
        Role::Spare(_) => {
            if let Some(spare) = cx.links.close(id, &mut cx.io) {
                cx.pools.handle_loss(&spare, None, &mut cx.io);
            }
        }
        Role::Lane(pool, _)
            if succession == Succession::Rerouted && cx.pools.is_info_denied(pool) =>
        {
            lose_link(id, None, clients, cx);
        }
        Role::Lane(..) => {
            cx.pools.retire(id, &mut cx.links);
            if !cx.links[id].has_requests_in_flight() {
                cx.links.close(id, &mut cx.io);
            }
        }
        _ => {}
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
