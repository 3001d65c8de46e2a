//! A link: one connection to a server, with its output and the replies that it owes.

mod incoming;
mod output;
mod owed;
mod role;
mod run;
mod setup;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rdmux_protocol::session::Login;

pub(crate) use incoming::{Incoming, Piece};
use output::Output;
use owed::{Owed, Reply};
pub(crate) use owed::{Purpose, Taker};
pub(crate) use role::{Lane, Role};
pub(crate) use setup::Setup;

use super::feed::Feed;
use crate::driver::scripts::Loaded;
use crate::driver::{ClientId, LinkId, LinkKind, NodeId, Time};
use crate::io::Io;
use crate::links::signature::Signature;
use crate::links::{Label, Labels};
use crate::metrics::Stamp;
use crate::resp::{EXEC, MULTI, command, error_text};

/// After this long without a reply, a lane is taken to be stuck behind one command, such as a write
/// during `CLIENT PAUSE`. The server would still answer another connection.
const STALL: Duration = Duration::from_millis(50);

/// How much is read of a reply to the framing of a run.
const MAX_FRAMING: usize = 512;

#[derive(Debug)]
pub(crate) struct Link {
    id: LinkId,
    node: NodeId,
    address: Arc<str>,
    role: Role,
    kind: LinkKind,
    /// What the driver was told that it will log in with.
    login: Option<Login>,
    opened_at: Time,
    /// It goes by TCP, in place of Valkey's RDMA port.
    is_overflow: bool,
    phase: Phase,
    /// What it has learned so far of the server that it reaches, while it is being set up, and then its signature.
    unsigned: Option<Box<Signature>>,
    signature: Option<Arc<Signature>>,
    /// The client that has it on lease, or that had it last.
    lessee: Option<ClientId>,
    /// It must be closed after its present use, and not lent again.
    is_reuse_forbidden: bool,
    /// It has said `READONLY`, so that a replica of a cluster serves its reads.
    is_read_only: bool,
    /// It is or has been a cache lane.
    has_tracked: bool,
    /// The server's client id for it, if the server has `HELLO`.
    server_id: Option<i64>,
    /// Its subscriptions, while it is a feed.
    feed: Option<Box<Feed>>,
    /// The position in its output of the last script.
    last_script: Option<u64>,
    labels: Labels,
    scripts: Loaded,
    output: Output,
    owed: Owed,
    incoming: Incoming,
    /// When it last had a reply, or began to wait for one.
    active_at: Time,
    /// `--request-timeout` counts from no earlier than this.
    timed_from: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Connecting,
    /// It has yet to be given its identity or labels. No client's request may follow until then, or
    /// it could run with the wrong rights or in the wrong database.
    SettingUp,
    Ready,
    /// Our half of it has been ended.
    HalfClosed,
}

impl Link {
    pub(super) fn new(
        id: LinkId,
        role: Role,
        kind: LinkKind,
        node: NodeId,
        login: Option<&Login>,
        io: &Io,
    ) -> Self {
        let address = io.topology.node(node).map(|it| it.address.clone());
        Self {
            id,
            node,
            address: address.unwrap_or_default(),
            role,
            kind,
            login: login.cloned(),
            opened_at: io.now,
            is_overflow: false,
            phase: Phase::Connecting,
            unsigned: None,
            signature: None,
            lessee: role.lessee(),
            is_reuse_forbidden: false,
            is_read_only: false,
            has_tracked: matches!(role, Role::Lane(_, Lane::Cache)),
            server_id: None,
            feed: matches!(role, Role::Feed(..)).then(Box::default),
            last_script: None,
            labels: Labels::default(),
            scripts: Loaded::default(),
            output: Output::new(id, io),
            owed: Owed::default(),
            incoming: Incoming::new(io.settings.max_nesting),
            active_at: io.now,
            timed_from: io.now,
        }
    }

    pub(crate) fn kind(&self) -> LinkKind {
        self.kind
    }

    pub(crate) fn is_overflow(&self) -> bool {
        self.is_overflow
    }

    pub(super) fn opened_at(&self) -> Time {
        self.opened_at
    }

    /// Whether `RESET` would make it as good as new, as far as the link itself can tell. Only a relay knows
    /// what it has passed on.
    pub(super) fn is_recyclable(&self, io: &Io) -> bool {
        !self.is_stale(io)
            && !self.has_requests_in_flight()
            && (self.backlog() == 0 || !self.is_connected())
    }

    pub(crate) fn id(&self) -> LinkId {
        self.id
    }

    pub(crate) fn node(&self) -> NodeId {
        self.node
    }

    pub(crate) fn address(&self) -> &str {
        &self.address
    }

    pub(crate) fn role(&self) -> Role {
        self.role
    }

    pub(super) fn has_tracked(&self) -> bool {
        self.has_tracked
    }

    pub(super) fn set_role(&mut self, role: Role) {
        self.role = role;
        self.has_tracked |= matches!(role, Role::Lane(_, Lane::Cache));
        if !matches!(role, Role::Spare(_)) {
            self.lessee = role.lessee();
        }
        self.feed = matches!(role, Role::Feed(..)).then(|| self.feed.take().unwrap_or_default());
    }

    pub(super) fn login(&self) -> Option<&Login> {
        self.login.as_ref()
    }

    pub(crate) fn feed(&self) -> Option<&Feed> {
        self.feed.as_deref()
    }

    pub(crate) fn feed_mut(&mut self) -> Option<&mut Feed> {
        self.feed.as_deref_mut()
    }

    /// Changes its subscriptions, if it is a feed.
    pub(crate) fn with_feed(&mut self, io: &mut Io, action: impl FnOnce(&mut Feed)) {
        if let Some(feed) = &mut self.feed {
            action(feed);
            self.output.write(&feed.take_output(), self.role, io);
        }
    }

    /// Notes that its next request has a script.
    pub(crate) fn note_script(&mut self) {
        self.last_script = Some(self.output.queue().end());
    }

    /// Whether a script on it has yet to be answered.
    pub(crate) fn runs_script(&self) -> bool {
        (self.last_script)
            .is_some_and(|it| self.owed.get(0).is_some_and(|next| next.position <= it))
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.phase != Phase::Connecting
    }

    /// Whether it has been set up, whatever has become of it since.
    pub(crate) fn is_set_up(&self) -> bool {
        matches!(self.phase, Phase::Ready | Phase::HalfClosed)
    }

    pub(crate) fn takes_requests(&self, io: &Io) -> bool {
        self.phase == Phase::Ready && !self.output.is_full(io)
    }

    /// Whether it must not be lent again: its node has left the topology, our half of it has ended,
    /// or [`forbid_reuse`](Self::forbid_reuse) has been called.
    pub(crate) fn is_stale(&self, io: &Io) -> bool {
        self.phase == Phase::HalfClosed
            || self.is_reuse_forbidden
            || io.topology.node(self.node).is_none()
    }

    pub(crate) fn is_stalled(&self, now: Time) -> bool {
        self.phase == Phase::Ready && self.has_been_silent(STALL, now)
    }

    /// Whether it has owed a reply for this long, and sent nothing.
    pub(crate) fn has_been_silent(&self, duration: Duration, now: Time) -> bool {
        !self.owed.is_empty() && now > self.active_at + duration
    }

    /// Whether it has said nothing for this long, whatever it owes.
    pub(crate) fn has_been_quiet(&self, duration: Duration, now: Time) -> bool {
        now >= self.active_at + duration
    }

    pub(crate) fn forbid_reuse(&mut self) {
        self.is_reuse_forbidden = true;
    }

    pub(super) fn active_at(&self) -> Time {
        self.active_at
    }

    pub(crate) fn signature(&self) -> Option<&Arc<Signature>> {
        self.signature.as_ref()
    }

    /// Whether it can be the [anchor](crate::binding::anchor) of a client that has used it.
    pub(crate) fn stands_for(&self, client: ClientId) -> bool {
        matches!(self.role, Role::Lane(..) | Role::Retired) || self.lessee == Some(client)
    }

    /// The one client that it can be the anchor of, unless it is shared.
    pub(crate) fn lessee(&self) -> Option<ClientId> {
        self.lessee
    }

    /// Whether it can have been anybody's anchor.
    pub(crate) fn has_served(&self) -> bool {
        matches!(self.role, Role::Lane(..)) || self.lessee.is_some()
    }

    /// The place and the taker of the owed reply at place `start`, if that is overdue. A reply that
    /// is still arriving is not overdue, and is skipped.
    pub(crate) fn overdue(
        &self,
        start: usize,
        timeout: Duration,
        now: Time,
    ) -> Option<(usize, Taker)> {
        let is_arriving = self.incoming.is_under_way() && !self.has_been_quiet(timeout, now);
        let place = start.max(usize::from(is_arriving));
        let owed = self.owed.get(place)?;
        // On a lease, a request may have been behind a blocking one until the last reply.
        let since = match self.role {
            Role::Lease { .. } | Role::Feed(..) => owed.sent_at.max(self.active_at),
            _ => owed.sent_at,
        };
        (now >= since.max(self.timed_from) + timeout).then_some((place, owed.taker))
    }

    /// Notes that the replies have so far been held up by their client, and not by the server.
    pub(crate) fn restart_timeouts(&mut self, now: Time) {
        self.timed_from = now;
    }

    /// Whether a reply for this client has begun to arrive.
    pub(crate) fn is_answering(&self, client: ClientId) -> bool {
        self.incoming.is_under_way()
            && matches!(self.takers().next(), Some(Taker::Client(to, _)) if to == client)
    }

    /// Has the reply at this place dropped when it comes, since its client no longer waits for it.
    pub(crate) fn disown(&mut self, place: usize, io: &mut Io) {
        self.owed.disown(place, io);
    }

    /// Whether a request that has timed out may have yet to run.
    pub(crate) fn has_late_replies(&self) -> bool {
        self.owed.has_late()
    }

    /// Whether it owes no reply.
    pub(crate) fn is_idle(&self) -> bool {
        self.owed.is_empty()
    }

    /// Whether it has owed nothing for this long.
    pub(crate) fn has_been_idle(&self, duration: Duration, now: Time) -> bool {
        self.owed.is_empty() && now >= self.active_at + duration
    }

    pub(crate) fn takers(&self) -> impl Iterator<Item = Taker> {
        self.owed.takers()
    }

    pub(crate) fn owes_clients(&self) -> bool {
        (self.takers()).any(|taker| matches!(taker, Taker::Client(..)))
    }

    /// Whether a client's request is unanswered, counting those that have timed out.
    pub(crate) fn has_requests_in_flight(&self) -> bool {
        self.owes_clients() || self.has_late_replies()
    }

    /// How many bytes wait to be written.
    pub(crate) fn backlog(&self) -> usize {
        self.output.backlog()
    }

    pub(crate) fn server_id(&self) -> Option<i64> {
        self.server_id
    }

    /// Has the server give it a label, unless it has that already.
    pub(crate) fn relabel(&mut self, label: Label, value: &[u8], io: &mut Io) {
        if self.labels.get(label) != value {
            self.set_up(&label.command(value), Setup::Label, io);
            self.labels.set(label, value);
        }
    }

    pub(super) fn name_as_lane(&mut self, io: &mut Io) {
        self.relabel(Label::Name, io.settings.name.clone().as_bytes(), io);
    }

    /// Notes a label that a client has given it.
    pub(crate) fn note_label(&mut self, label: Label, value: &[u8]) {
        self.labels.set(label, value);
    }

    pub(crate) fn send(&mut self, request: &[u8], taker: Taker, io: &mut Io) {
        self.expect(taker, Stamp::default(), io.now);
        self.write(request, io);
    }

    /// Notes that one more reply will come.
    #[inline]
    pub(crate) fn expect(&mut self, taker: Taker, stamp: Stamp, now: Time) {
        if self.owed.is_empty() {
            self.active_at = now;
        }
        if let Taker::Client(..) = taker {
            self.output.count_request();
        }
        self.owed.push(Reply {
            taker,
            stamp,
            sent_at: now,
            position: self.output.queue().end(),
        });
    }

    /// Loads the scripts that `requests` call by name, unless it has done so before.
    pub(crate) fn load_scripts(&mut self, requests: &[u8], io: &mut Io) {
        for load in self.scripts.missing(requests, &io.settings.commons.scripts) {
            self.send(&load, Taker::Script, io);
        }
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// Has a replica of a cluster serve the reads that follow, or redirect them to its primary.
    #[inline]
    pub(crate) fn set_read_only(&mut self, is_read_only: bool, io: &mut Io) {
        if std::mem::replace(&mut self.is_read_only, is_read_only) != is_read_only {
            let name = ["READWRITE", "READONLY"][usize::from(is_read_only)];
            self.send(&command(&[name.as_bytes()]), Taker::Nobody, io);
        }
    }

    pub(crate) fn scripts(&mut self) -> &mut Loaded {
        &mut self.scripts
    }

    /// Starts a [run](run) of this many commands, which must be the next that it is given.
    pub(crate) fn open_run(&mut self, count: u32, io: &mut Io) {
        self.send(MULTI, Taker::Run(count), io);
    }

    pub(crate) fn close_run(&mut self, io: &mut Io) {
        self.write(EXEC, io);
    }

    pub(super) fn pop_refused(&mut self) -> Option<(Taker, Option<Vec<u8>>)> {
        self.owed.pop_refused()
    }

    /// Writes a request whose replies are already [expected](Self::expect), and keeps its bytes
    /// until those have been taken, in case it is redirected. Returns its position in the output.
    #[inline]
    pub(crate) fn write_and_keep(&mut self, request: &[u8], io: &mut Io) -> u64 {
        let position = self.output.queue().end();
        self.output.queue_mut().keep();
        self.write(request, io);
        position
    }

    /// A copy of a request that it keeps.
    pub(crate) fn kept(&self, span: Range<u64>) -> Vec<u8> {
        self.output.queue().copy(span)
    }

    /// Lets go of the requests whose replies have been taken.
    pub(crate) fn release_answered(&mut self) {
        let next = self.owed.get(0).map_or(u64::MAX, |it| it.position);
        self.output.queue_mut().release(next);
    }

    /// Adds to its output, which is flushed before the turn ends.
    pub(crate) fn write(&mut self, bytes: &[u8], io: &mut Io) {
        self.output.write(bytes, self.role, io);
    }

    /// Writes its output and then `bytes`, and keeps what the stream does not take. A link that
    /// cannot be written to is about to end, which its next read reports.
    pub(crate) fn write_now(&mut self, bytes: &[u8], io: &mut Io) -> io::Result<()> {
        self.output.write_now(bytes, io)
    }

    /// Returns whether the clients that wait for it may now go on: it was full and now has room, or it
    /// had a backlog that kept it from being shut down.
    pub(super) fn flush(&mut self, io: &mut Io) -> bool {
        let has_made_room = self.output.flush(self.role, io);
        self.release_answered();
        has_made_room
    }

    /// Ends our half of it, once its output has gone. Returns whether it has been ended.
    pub(crate) fn shut_down(&mut self, io: &mut Io) -> bool {
        if !self.is_shut_down() {
            self.flush(io);
            if self.backlog() == 0 {
                self.phase = Phase::HalfClosed;
                io.streams.shutdown(self.id);
            }
        }
        self.is_shut_down()
    }

    pub(crate) fn is_shut_down(&self) -> bool {
        self.phase == Phase::HalfClosed
    }

    /// Notes that it has had a reply, or has changed hands. Returns whether it had been silent for
    /// long enough to count as stalled.
    pub(crate) fn note_activity(&mut self, now: Time) -> bool {
        now > std::mem::replace(&mut self.active_at, now) + STALL
    }

    pub(crate) fn incoming(&mut self) -> &mut Incoming {
        &mut self.incoming
    }

    /// The client that takes the arriving reply, if one does.
    #[inline]
    pub(crate) fn answers(&self) -> Option<(ClientId, Purpose)> {
        match self.owed.get(0)?.taker {
            Taker::Client(client, purpose) if !self.incoming.is_in_push() => {
                Some((client, purpose))
            }
            _ => None,
        }
    }

    /// Cuts the next piece of a reply off `bytes`, and says who takes it. The taker is `None` for a
    /// frame that is for a feed, such as a message.
    #[inline]
    pub(crate) fn take_piece<'a>(
        &mut self,
        bytes: &mut &'a [u8],
        io: &mut Io,
    ) -> Result<(Piece<'a>, Option<Taker>), String> {
        let is_header = self.owed.awaits_exec();
        let piece = (self.incoming.cut(bytes, is_header)).map_err(|it| it.to_string())?;
        let is_feed = matches!(self.role, Role::Feed(..));
        let owed = match self.owed.get(0) {
            _ if self.incoming.is_push() => {
                // A lane that is retired halfway through a push must still give the cache the rest of it.
                let taker = if self.has_tracked {
                    Taker::Cache
                } else {
                    Taker::Nobody
                };
                return Ok((piece, (!is_feed).then_some(taker)));
            }
            Some(owed) => owed,
            None if is_feed => return Ok((piece, None)),
            None => {
                let text = error_text(piece.bytes);
                return Err(format!("the server said, unasked, {text}"));
            }
        };
        let taker = owed.taker;
        let is_leased = is_feed || matches!(self.role, Role::Lease { .. });
        owed.count(piece, is_leased, io);
        if piece.is_last && !matches!(taker, Taker::Run(_)) {
            self.owed.pop();
        }
        Ok((piece, Some(taker)))
    }

    /// Takes a piece of a reply to the [framing](run) of a run of `count` commands. Returns whether
    /// `MULTI` was refused.
    pub(super) fn handle_framing(&mut self, count: u32, piece: Piece<'_>) -> Result<bool, String> {
        let reply = self.incoming.gather(piece, MAX_FRAMING);
        reply.map_or(Ok(false), |it| self.owed.handle_framing(count, &it))
    }

    /// Stops matching replies to requests, as a relay takes the link over. Returns how many replies
    /// were still owed to its client.
    pub(crate) fn forget_replies(&mut self) -> usize {
        debug_assert!(self.takers().all(|it| matches!(it, Taker::Client(..))));
        std::mem::take(&mut self.owed).takers().count()
    }
}
