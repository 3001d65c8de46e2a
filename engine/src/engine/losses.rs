//! The end of a link, by a failure or by a change of topology, and what that does to its users.
//!
//! No request is ever moved from one link to another. After a change of route, a link on the old one
//! finishes what it has, and a client goes over when it has nothing in flight and no state.

use std::sync::Arc;
use std::time::Duration;

use super::Clients;
use super::replies::End;
use crate::context::Context;
use crate::feeds;
use crate::link::{Link, Purpose, Role, Taker};
use crate::outcome::Refusal;
use crate::pools::Relief;
use crate::resp::error_line;
use crate::signature::Signature;
use crate::timers::Timer;
use crate::{Event, Health, LinkId, LinkKind, Node, OpenFailure, ReadFrom, Succession, Topology};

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
        End::Failed(problem) => problem,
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
    let refusal =
        (!link.is_set_up()).then(|| Refusal::Unreachable(format!("ERR rdmux {message}").into()));
    let is_shared = matches!(link.role(), Role::Lane(..) | Role::Retired) && link.is_set_up();
    let concerns_all = is_shared || cx.io.streams.must_drain(id);
    if let Some(link) = lose_link(id, refusal, clients, cx).filter(|it| !it.is_shut_down()) {
        let candidates = match concerns_all {
            true => clients.ids(),
            false => link.lessee().into_iter().collect(),
        };
        for id in candidates {
            if let Some((dispatcher, _)) = clients.parts(id) {
                dispatcher.handle_loss(&link, cx);
            }
        }
    }
}

/// Ends the use of a server: closes the clients that have used it, and then its links. Returns how many clients
/// that shared links it has closed.
pub(super) fn leave_server(
    has_signed: impl Fn(Option<&Arc<Signature>>) -> bool,
    reaches: impl Fn(&Link) -> bool,
    clients: &mut Clients,
    cx: &mut Context,
) -> usize {
    let closed = clients
        .values_mut()
        .map(|it| it.disconnect(&has_signed, cx));
    let count = closed.filter(|&is_closed| is_closed).count();
    for id in cx.links.ids() {
        if cx.links.get(id).is_some_and(&reaches) {
            lose_link(id, None, clients, cx);
        }
    }
    count
}

/// Closes a link, tells all who were using it, and returns what it was. `refusal` says why, if it was not ready.
pub(super) fn lose_link(
    id: LinkId,
    refusal: Option<Refusal>,
    clients: &mut Clients,
    cx: &mut Context,
) -> Option<Link> {
    if cx.links.get(id).is_some() && cx.io.settings.read_from != ReadFrom::Primary {
        retry_reads(id, clients, cx);
    }
    let link = cx.links.close(id, &mut cx.io)?;
    tell_users(&link, refusal, clients, cx);
    Some(link)
}

/// The unanswered reads that a replica of a cluster may serve can be sent elsewhere, since they change nothing.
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

pub(super) fn follow_topology(
    new: Topology,
    succession: Succession,
    clients: &mut Clients,
    cx: &mut Context,
) {
    let old = std::mem::replace(&mut cx.io.topology, new);
    let home = cx.io.topology.home();
    match succession {
        Succession::Replaced => {
            cx.server = Default::default();
            let kept: Vec<_> = cx.io.topology.nodes().map(|it| it.id).collect();
            leave_server(|_| true, |it| !kept.contains(&it.node()), clients, cx);
        }
        _ if cx.io.topology.is_cluster() => follow_cluster(&old, clients, cx),
        _ if old.home() == home && succession == Succession::Seamless => {}
        _ => {
            // Only a `run_id` can show that a link on the new route reaches the same server.
            let is_unproven = |it: Option<&Arc<Signature>>| !it.is_some_and(|it| it.has_run_id());
            leave_server(is_unproven, |_| false, clients, cx);
        }
    }
    if succession == Succession::Rerouted && !cx.io.topology.is_cluster() {
        cx.server.note_failed_route(old.home());
        cx.io.timers.set(
            Timer::FailedRoute,
            cx.io.now + cx.io.settings.connect_timeout,
        );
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
                leave_route(id, clients, cx);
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

/// Lets go of a link on a route that has been left for another to the same server.
fn leave_route(id: LinkId, clients: &mut Clients, cx: &mut Context) {
    let link = &cx.links[id];
    let anchored = link.role().pool().filter(|_| link.has_served());
    match link.role() {
        _ if !link.is_connected() => drop(lose_link(id, None, clients, cx)),
        Role::Lane(..) | Role::Spare(_) => {
            cx.pools.retire(id, &mut cx.links);
            if !cx.links[id].has_requests_in_flight() {
                cx.links.close(id, &mut cx.io);
            }
        }
        _ => {}
    }
    if let Some(pool) = anchored {
        (cx.pools).keep_anchor(pool, cx.io.topology.home(), &mut cx.links, &mut cx.io);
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
