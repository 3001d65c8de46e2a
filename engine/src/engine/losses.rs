//! The end of a link, and what that does to its users.

use std::sync::Arc;
use std::time::Duration;

use super::Clients;
use super::replies::End;
use crate::context::Context;
use crate::driver::{LinkId, OpenFailure, ReadFrom};
use crate::io::Refusal;
use crate::links::feed::Feed;
use crate::links::{Link, Purpose, Role, Signature, Taker};
use crate::resp::error_line;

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
    let has_substitute = link.kind().has_substitute() || matches!(link.role(), Role::Spare(_));
    let refusal = match (failure, link.role()) {
        (OpenFailure::Unreachable(reason), _) => Refusal::Unreachable(error(reason)),
        (OpenFailure::Shortage(reason), _) => Refusal::NoLink(error(reason)),
        (OpenFailure::NoRoom(reason), _) if has_substitute => Refusal::NoRoom(error(reason)),
        (OpenFailure::NoRoom(reason), _) => return cx.links.await_room(id, reason, &mut cx.io),
        (OpenFailure::Login(reply), Role::Checker) => {
            let reply = error_line(&reply);
            return (cx.checker).handle_login_refused(&reply, &mut cx.links, &mut cx.io);
        }
        (OpenFailure::Login(reply), Role::Relay(client)) => {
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
    while let Some((id, reason)) = cx.links.poll_starved(&mut cx.checker, &mut cx.io) {
        let refusal = Refusal::NoRoom(format!("ERR rdmux {reason}").into());
        lose_link(id, Some(refusal), clients, cx);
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
    let is_lane = matches!(link.role(), Role::Lane(..));
    // A lane might never get far enough to report a failure, as when the server refuses rdmux's certificate.
    if is_lane || has_failed && (link.role() == Role::Checker || !link.is_set_up()) {
        cx.io.counters.links_lost += u64::from(is_lane && link.is_set_up());
        cx.io.report(link.node(), message.clone());
    } else {
        tracing::debug!("{message}");
    }
    let refusal =
        (!link.is_set_up()).then(|| Refusal::Unreachable(format!("ERR rdmux {message}").into()));
    let is_shared = matches!(link.role(), Role::Lane(..) | Role::Retired) && link.is_set_up();
    let concerns_all = is_shared || cx.io.streams.must_drain(id);
    cx.links.note_error(id, &message, cx.io.now);
    if let Some(link) = lose_link(id, refusal, clients, cx).filter(|it| !it.is_shut_down()) {
        let candidates = match concerns_all {
            true => clients.ids(),
            false => link.lessee().into_iter().collect(),
        };
        for id in candidates {
            if let Some(dispatcher) = clients.dispatcher(id) {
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
    for id in cx.links.select(reaches) {
        lose_link(id, None, clients, cx);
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
            && let Some(dispatcher) = clients.dispatcher(client)
            && dispatcher.retry_read(id, number, cx)
        {
            cx.links[id].disown(place, &mut cx.io);
        }
    }
}

fn tell_users(link: &Link, refusal: Option<Refusal>, clients: &mut Clients, cx: &mut Context) {
    let refusal = cx.links.handle_loss(link, refusal, &mut cx.io);
    // A subscriber learns of a gap in its messages by being closed.
    for user in link.feed().into_iter().flat_map(Feed::users) {
        if let Some(client) = clients.get_mut(user) {
            client.connection_mut().close_after_flush(&mut cx.io);
        }
    }
    let owner = link.role().owner().and_then(|it| clients.get_mut(it));
    match (link.role(), owner) {
        (_, Some(owner)) => owner.handle_own_link_lost(link, refusal.as_ref(), cx),
        (Role::Checker, _) if link.node() != cx.io.topology.home() => {
            cx.checker.relocate(&mut cx.links, &mut cx.io)
        }
        (Role::Checker, _) => cx.checker.handle_loss(refusal, &mut cx.io),
        _ => {}
    }
    for taker in link.takers() {
        if let Taker::Client(client, _) = taker
            && let Some(dispatcher) = clients.dispatcher(client)
        {
            dispatcher.handle_reply_lost(link, taker, cx);
        }
    }
}
