//! Reading a link, and giving each reply to its taker.

use std::io::{self, ErrorKind};

use super::{Clients, losses, messages, outages};
use crate::context::Context;
use crate::driver::{LinkId, Spliced, Stream};
use crate::links::{Lane, Notice, Piece, Purpose, Role, Taker};
use crate::routing::replicas;

/// How many reads a link gets before the other streams have their turn.
const READS_PER_TURN: usize = 4;

/// Why a link can be read no further.
#[derive(Debug)]
pub(super) enum End {
    ClosedByServer,
    Failed(String),
}

/// Reads a link, and hands out its replies. A link that owes replies to several clients is never
/// left unread for the sake of a slow one: each client has its own buffer, and its own limit.
pub(super) fn handle_ready(
    id: LinkId,
    scratch: &mut [u8],
    clients: &mut Clients,
    cx: &mut Context,
) {
    let Some(link) = cx.links.get(id).filter(|link| link.is_connected()) else {
        return;
    };
    if let Role::Relay(client) = link.role() {
        return cx.io.woken.push(client);
    }
    if link.backlog() > 0 {
        cx.io.unflushed.push(id);
    }
    for _ in 0..READS_PER_TURN {
        let taker = cx.links[id]
            .answers()
            .filter(|it| matches!(it.1, Purpose::Forward | Purpose::Job(_)));
        // A paused lane is retired. That is never done to a main lane, which may be the only link
        // that its login can still have.
        let is_main = matches!(cx.links[id].role(), Role::Lane(_, Lane::Main(_)));
        if !is_main
            && !cx.io.streams.must_drain(id)
            && taker
                .and_then(|it| clients.dispatcher(it.0))
                .is_some_and(|it| it.pause_link(id, cx))
        {
            if let Role::Lane(..) = cx.links[id].role() {
                cx.links.retire(id, &mut cx.io);
            }
            return;
        }
        let owner = match cx.links[id].role() {
            Role::Feed(_, owner) => owner,
            _ => None,
        };
        if (!cx.io.streams.must_drain(id) || cx.io.budget.is_under_pressure())
            && let Some(dispatcher) = owner.and_then(|it| clients.dispatcher(it))
            && dispatcher.pause_feed(id, cx)
        {
            return;
        }
        let room = match owner {
            Some(owner) => cx.io.read_room(owner, scratch),
            None => &mut *scratch,
        };
        let result = match read(id, room, clients, cx) {
            Ok(Spliced { sent: 0, kept: 0 }) => Err(End::ClosedByServer),
            Ok(Spliced { kept, .. }) => take_replies(id, &scratch[..kept], clients, cx),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            Err(error) => Err(End::Failed(error.to_string())),
        };
        match result {
            Err(end) => return losses::handle_end(id, end, clients, cx),
            Ok(()) if cx.links.get(id).is_none() => return,
            Ok(()) => {}
        }
    }
    cx.io.streams.requeue(Stream::Link(id));
}

/// Reads a link. The middle of a large value goes straight to a client that keeps up.
#[inline]
fn read(
    id: LinkId,
    scratch: &mut [u8],
    clients: &mut Clients,
    cx: &mut Context,
) -> io::Result<Spliced> {
    let (link, io) = (&mut cx.links[id], &mut cx.io);
    let is_large = link.incoming().rest_of_value() >= io.settings.thresholds.splice;
    let taker = link.answers().filter(|_| is_large);
    let connection = taker.and_then(|(client, it)| {
        let dispatcher = clients.dispatcher(client)?;
        dispatcher
            .replies()
            .passes_on(it)
            .then(|| dispatcher.connection_mut())
    });
    let connection = connection.and_then(|it| it.prepare_splice(io).then_some(it));
    let spliced = link
        .incoming()
        .read(id, connection.as_ref().map(|it| it.id()), scratch, io)?;
    if let Some(connection) = connection {
        connection.note_spliced(spliced.sent, io);
    }
    Ok(spliced)
}

fn take_replies(
    id: LinkId,
    mut bytes: &[u8],
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<(), End> {
    cx.links.note_activity(id, &mut cx.io);
    // Whoever takes a reply may close the link.
    while let (Some(link), false) = (cx.links.get_mut(id), bytes.is_empty()) {
        let (piece, taker) = link
            .take_piece(&mut bytes, &mut cx.io)
            .map_err(End::Failed)?;
        let (client, purpose) = match taker {
            Some(Taker::Client(client, purpose)) => (client, purpose),
            None => {
                messages::take_piece(id, piece, clients, cx).map_err(End::Failed)?;
                continue;
            }
            Some(Taker::Cache) => {
                cx.cache.take_piece(id, piece, &mut cx.links, &mut cx.io);
                continue;
            }
            Some(taker) => {
                take_own_piece(id, taker, piece, clients, cx).map_err(End::Failed)?;
                continue;
            }
        };
        if piece.bytes.starts_with(b"-") && piece.is_first() {
            handle_error(id, piece.bytes, cx);
        }
        if let Some(dispatcher) = clients.dispatcher(client) {
            dispatcher.handle_piece(id, purpose, piece, cx);
        }
    }
    if let Some(link) = cx.links.get_mut(id) {
        link.release_answered();
    }
    Ok(())
}

/// Learns what it can of a server from the start of an error that is for a client.
fn handle_error(id: LinkId, error: &[u8], cx: &mut Context) {
    let node = cx.links[id].node();
    if cx.io.topology.is_replica(node) && replicas::is_unfit(error) {
        cx.io.note_failure(node);
    } else if error.starts_with(b"-READONLY") && cx.io.topology.is_vital(node) {
        outages::handle_read_only(id, cx);
    }
}

fn take_own_piece(
    id: LinkId,
    taker: Taker,
    piece: Piece<'_>,
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<(), String> {
    match (cx.links).take_own_piece(id, taker, piece, &mut cx.server, &mut cx.io)? {
        Notice::Nothing => {}
        Notice::Answer(reply) => cx.checker.handle_reply(&reply, &mut cx.links, &mut cx.io),
        Notice::Refused(refusal) => losses::handle_refusal(id, refusal, clients, cx),
        Notice::Replaced(outdated) => outages::handle_replacement(&outdated, clients, cx),
        Notice::Run(count) => {
            while let Some((taker, cause)) = cx.links.pop_refused(id, &mut cx.io) {
                if let Taker::Client(client, Purpose::Job(number)) = taker
                    && let Some(dispatcher) = clients.dispatcher(client)
                {
                    let cause = cause.as_deref().filter(|_| count == 1);
                    dispatcher.handle_refused_run(id, number, cause, cx);
                }
            }
        }
    }
    Ok(())
}
