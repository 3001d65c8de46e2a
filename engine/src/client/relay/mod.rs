//! Passing bytes unchanged between a client and a link of its own: a pinned client's, and every
//! client's in dedicated mode.
//!
//! Requests and replies are only counted, so that a stopping process knows when it may close. When one side stops
//! taking bytes, at most one read of 512 KiB waits in the proxy and the other side is no longer read.
//!
//! Valkey is the exception: it spins while it has output and no window. So up to 32 MiB of a client's replies are
//! drained from it, and a client that then moves nothing for `--stall-timeout` is closed.
//!
//! When a client ends its input, what it wrote is still delivered, and its replies still come.

mod assumed;
mod guard;
mod meter;
mod opening;
mod peek;
mod replay;
mod scripts;
mod stats;

use std::io::{self, ErrorKind};

use rdmux_protocol::session::Session;

use guard::Guard;
use meter::Meter;
pub(crate) use opening::Opening;
use peek::Peek;
use replay::Successor;
use stats::Stats;

use crate::binding::Cover;
use crate::context::Context;
use crate::driver::{Admission, LinkId, Spliced, Stream, Time};
use crate::io::{BLOCKED_AFTER, Io, Splicer, TIMED_OUT};
use crate::links::checker::Answer;
use crate::metrics::{ClientState, PinReason};
use crate::replies::{Connection, Life, is_reset};

/// How many reads one direction gets before other clients have their turn.
const READS_PER_TURN: usize = 4;

/// How much a pause reads at a time outside a value, and so may have to hold.
const READ_IN_PAUSE: usize = 4096;

/// Each side is read only while the other has taken all that came before, so a relay holds at most
/// one read in each direction. The exception is a server that spins while it waits to send.
#[derive(Debug)]
pub(crate) struct Relay {
    connection: Connection,
    link: LinkId,
    pin_reason: Option<PinReason>,
    admission: Option<Admission>,
    meter: Meter,
    /// For the replies.
    splicer: Splicer,
    guard: Option<Box<Guard>>,
    peek: Peek,
    forwarded_at: Time,
    /// When the oldest reply that is owed passes `--request-timeout`.
    reply_deadline: Option<Time>,
    /// When to give up on a client that is keeping the server spinning.
    stall_deadline: Option<Time>,
}

/// What a relay must know of its client, and of the link that it takes over.
#[derive(Debug)]
pub(crate) struct Handover {
    pub(crate) link: LinkId,
    pub(crate) session: Session,
    pub(crate) name: Vec<u8>,
    pub(crate) cover: Cover,
    /// The client's last write went to a server that it has left.
    pub(crate) is_write_left_behind: bool,
    pub(crate) is_remote: bool,
    /// How it was let in, if its link is dedicated. It must be let in again for another.
    pub(crate) admission: Option<Admission>,
}

/// The server has closed the relay's link, or the link has failed.
#[derive(Debug)]
pub(crate) struct LinkEnded;

/// Why no more replies were read.
#[derive(Debug)]
enum Halt {
    Drained,
    Full,
    Ended(io::Result<()>),
}

impl Relay {
    /// Takes over a link, on which its client may await replies.
    pub(crate) fn new(
        connection: Connection,
        pin_reason: Option<PinReason>,
        from: Handover,
        cx: &mut Context,
    ) -> Self {
        let (client, link) = (connection.id(), &mut cx.links[from.link]);
        let (scanner, owed) = (link.incoming().scanner(), link.forget_replies());
        let guard = Guard::if_needed(client, &from).map(Box::new);
        let stats = Stats::new(client, from.name, owed, cx.io.now);
        cx.io.streams.requeue(Stream::Link(from.link));
        Self {
            connection,
            link: from.link,
            pin_reason,
            admission: from.admission,
            meter: Meter::new(from.session, scanner, owed, stats),
            splicer: Splicer::default(),
            guard,
            peek: Peek::default(),
            forwarded_at: cx.io.now,
            reply_deadline: None,
            stall_deadline: None,
        }
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.connection
    }

    pub(crate) fn connection_mut(&mut self) -> &mut Connection {
        &mut self.connection
    }

    /// Fills in what it knows of the client, assuming that the server has accepted each request.
    pub(crate) fn describe(&self, state: &mut ClientState) {
        (state.link, state.in_flight) = (Some(self.link), self.meter.owed());
        state.pinned_for = self.pin_reason;
        state.describe(self.meter.session(), self.meter.name(), true);
    }

    /// The bytes of the requests that wait to be written.
    pub(crate) fn held(&self, cx: &Context) -> usize {
        let backlog = cx.links.get(self.link).map_or(0, |link| link.backlog());
        backlog + self.guard.as_ref().map_or(0, |guard| guard.held())
    }

    /// Moves what can be moved, and has the client closed when there is no more to do.
    pub(crate) fn run(&mut self, scratch: &mut [u8], cx: &mut Context) -> Result<(), LinkEnded> {
        let progress = |relay: &Self, cx: &Context| {
            let (counters, link) = (&cx.io.counters, &cx.links[relay.link]);
            let backlogs = (relay.connection.unread(), link.backlog());
            (counters.request_bytes, counters.reply_bytes, backlogs)
        };
        let before = progress(self, cx);
        self.pump_requests(scratch, cx);
        let halt = self.pump_replies(scratch, cx);
        let has_moved = progress(self, cx) != before;

        // Valkey's RDMA link cannot be used again once our half has ended. So if nothing can hold the last replies
        // up, they are simply waited for.
        let is_recyclable = cx.io.streams.must_drain(self.link) && self.is_recyclable(cx);
        let link = &mut cx.links[self.link];
        let is_kept = is_recyclable
            && !self.meter.awaits_confirmation()
            && !self.meter.is_miscounted()
            && !link.is_shut_down();
        let is_input_over = self.connection.life() == Life::InputEnded && !self.is_held_up()
            || self.guard.as_ref().is_some_and(|it| it.has_ended());
        let has_ended = is_input_over && (is_kept || link.shut_down(&mut cx.io));
        let is_drained = link.backlog() == 0
            && (self.connection.life() == Life::Draining && self.meter.is_settled()
                || is_input_over && is_kept && self.meter.is_answered());
        if let Halt::Ended(_) = halt {
            link.forbid_reuse();
        }
        match halt {
            Halt::Ended(end) => {
                if let Some(error) = end.err().filter(|it| !is_reset(it)) {
                    self.report_loss(&error, cx);
                }
                return Err(LinkEnded);
            }
            _ if is_drained || has_ended && self.connection.is_broken() => {
                self.connection.close_after_flush(&mut cx.io)
            }
            Halt::Full if cx.io.streams.must_drain(self.link) => self.watch_stall(has_moved, cx),
            Halt::Full => self.stall_deadline = None,
            Halt::Drained => {
                self.stall_deadline = None;
                self.watch_replies(cx);
            }
        }
        Ok(())
    }

    /// Whether a pause must let it go on sending.
    fn is_midway(&self) -> bool {
        self.meter.is_amid_request() || self.meter.session().is_in_multi()
    }

    /// Whether a pause has yet to bring it to rest. One request that has blocked does not count, since it may never end.
    pub(crate) fn is_busy(&self, cx: &Context) -> bool {
        let is_silent = cx.io.now >= self.forwarded_at + BLOCKED_AFTER;
        self.is_midway()
            || self.held(cx) > 0
            || self.is_held_up()
            || self.meter.awaits_prompt_reply(is_silent)
    }

    /// What a new link would need in order to take this one's place, if one could.
    pub(crate) fn successor(&self, cx: &Context) -> Option<Successor> {
        let is_free = !self.is_busy(cx)
            && self.meter.is_replaceable()
            && self.connection.life() == Life::Open;
        Some(Successor {
            admission: self.admission.filter(|_| is_free)?,
            identity: self.meter.session().identity().clone(),
            name: self.meter.name().into(),
            has_written: self.meter.has_written()
                || self
                    .guard
                    .as_ref()
                    .is_some_and(|it| it.is_write_left_behind()),
            peek: self.peek.clone(),
        })
    }

    /// No reply can be dropped from bytes that pass unchanged, so a timeout closes the client.
    fn watch_replies(&mut self, cx: &mut Context) {
        let timeout = cx.io.settings.request_timeout;
        let Some(timeout) = timeout.filter(|_| self.meter.is_reply_due()) else {
            self.reply_deadline = None;
            return;
        };
        match *self.reply_deadline.get_or_insert(cx.io.now + timeout) {
            deadline if cx.io.now < deadline => {
                cx.io.timers.wake_at(self.connection.id(), deadline)
            }
            _ => self.connection.close_with_error(TIMED_OUT, &mut cx.io),
        }
    }

    fn pump_requests(&mut self, scratch: &mut [u8], cx: &mut Context) {
        if self.is_held_up() {
            self.forward(&[], cx);
        }
        cx.links.flush(self.link, &mut cx.io);
        for _ in 0..READS_PER_TURN {
            // A stopping process takes no new work, but reads on: a blocked command must not take an
            // element for a client whose close is waiting behind its input.
            let is_discarding = self.connection.life() == Life::Draining
                && !self.meter.session().is_in_transaction();
            if self.connection.life() >= Life::InputEnded
                || cx.links[self.link].backlog() > 0
                || self.is_held_up()
                || cx.io.is_paused
                    && !self.is_midway()
                    && !self.peek.finds_wait(&mut self.connection, &mut cx.io)
            {
                return;
            }
            if !self.peek.is_empty() {
                let bytes = self.peek.take();
                if !is_discarding {
                    self.forward_until_pause(&bytes, cx);
                }
                continue;
            }
            let rest = self.meter.rest_of_request();
            let room = match cx.io.is_paused {
                true => rest.max(READ_IN_PAUSE).min(scratch.len()),
                false => scratch.len(),
            };
            let scratch = &mut scratch[..room];
            let may_splice = rest >= cx.io.settings.thresholds.splice
                && self.guard.as_ref().is_none_or(|it| it.may_splice())
                && !is_discarding
                && !cx.io.is_paused
                && cx.links[self.link].takes_requests(&cx.io);
            let value = may_splice.then_some((self.link, rest));
            match self.connection.read(value, scratch, &mut cx.io) {
                None => return,
                Some(_) if is_discarding => {}
                Some(Spliced { sent, kept }) => {
                    self.meter.skip(sent, 0);
                    self.guard.iter_mut().for_each(|it| it.skip(sent));
                    self.forward_until_pause(&scratch[..kept], cx);
                }
            }
        }
        cx.io.streams.requeue(Stream::Client(self.connection.id()));
    }

    /// Sends bytes of the client's. In a pause, holds those that follow the request or transaction which is under way.
    fn forward_until_pause(&mut self, bytes: &[u8], cx: &mut Context) {
        if !cx.io.is_paused {
            return self.forward(bytes, cx);
        }
        self.add_guard_for_aliases(cx);
        let mut rest = bytes;
        while !rest.is_empty() && (rest.len() == bytes.len() || self.is_midway()) {
            let piece;
            (piece, rest) = rest.split_at(self.meter.rest_of_request().clamp(1, rest.len()));
            self.count(piece, cx);
        }
        self.peek.hold(rest);
        self.send(&bytes[..bytes.len() - rest.len()], cx);
    }

    /// Sends bytes of the client's.
    pub(crate) fn forward(&mut self, bytes: &[u8], cx: &mut Context) {
        self.add_guard_for_aliases(cx);
        self.count(bytes, cx);
        self.send(bytes, cx);
    }

    /// A request can name an alias only once one has been given out.
    fn add_guard_for_aliases(&mut self, cx: &Context) {
        if self.guard.is_none() && !cx.aliases.is_empty() && self.meter.is_between_requests() {
            self.guard = Some(Box::new(Guard::new(self.connection.id())));
        }
    }

    fn count(&mut self, bytes: &[u8], cx: &mut Context) {
        let io = &mut cx.io;
        io.counters.requests +=
            (self.meter).handle_requests(bytes, &io.settings.commons, &mut io.tally, io.now);
    }

    /// Keeps what a server that takes over will need.
    fn note_scripts(&mut self, io: &Io) {
        if self.meter.poll_login() {
            io.note_login(self.meter.session());
        }
        while let Some(script) = self.meter.poll_script() {
            io.note_script(&script, self.meter.session());
        }
    }

    fn send(&mut self, bytes: &[u8], cx: &mut Context) {
        self.forwarded_at = cx.io.now;
        self.note_scripts(&cx.io);
        let (link, io) = (&mut cx.links[self.link], &mut cx.io);
        let Some(guard) = &mut self.guard else {
            // A link that cannot be written to is about to end, which its next read reports.
            return drop(link.write_now(bytes, io));
        };
        guard.filter(bytes, self.meter.session(), self.link, cx);
    }

    /// Takes the checker's answer to a question of the guard's.
    pub(crate) fn handle_answer(&mut self, answer: Answer, cx: &mut Context) {
        if let Some(guard) = &mut self.guard {
            guard.handle_answer(answer);
            cx.io.woken.push(self.connection.id());
        }
    }

    /// Whether a subscription has been sent, and has yet to be confirmed.
    pub(crate) fn is_subscribing(&self) -> bool {
        self.meter.awaits_confirmation()
    }

    fn is_held_up(&self) -> bool {
        self.guard.as_ref().is_some_and(|guard| guard.is_waiting())
    }

    fn pump_replies(&mut self, scratch: &mut [u8], cx: &mut Context) -> Halt {
        let (stream, io) = (Stream::Link(self.link), &mut cx.io);
        let limit = match io.streams.must_drain(self.link) && !io.budget.is_under_pressure() {
            true => io.settings.thresholds.unread,
            false => 0,
        };
        self.connection.flush(io);
        for _ in 0..READS_PER_TURN {
            if self.connection.unread() > limit {
                return Halt::Full;
            }
            let (client, rest) = (self.connection.id(), self.meter.rest_of_reply());
            let may_splice = rest >= io.settings.thresholds.splice && self.connection.is_clear();
            let value = may_splice.then_some((Stream::Client(client), rest));
            match (self.splicer).read(stream, value, io.read_room(client, scratch), io) {
                Ok(Spliced { sent: 0, kept: 0 }) => return Halt::Ended(Ok(())),
                Ok(Spliced { sent, kept }) => {
                    self.connection.note_spliced(sent, io);
                    self.connection.write_now(&scratch[..kept], io);
                    self.meter.skip(0, sent);
                    self.meter
                        .handle_replies(&scratch[..kept], &mut io.tally, io.now);
                    self.note_scripts(io);
                    self.reply_deadline = None;
                    cx.links[self.link].note_activity(io.now);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Halt::Drained,
                Err(error) => return Halt::Ended(Err(error)),
            }
        }
        io.streams.requeue(stream);
        Halt::Drained
    }

    fn watch_stall(&mut self, has_moved: bool, cx: &mut Context) {
        let (timeout, io) = (cx.io.settings.stall_timeout, &mut cx.io);
        self.stall_deadline.take_if(|_| has_moved);
        let deadline = *self.stall_deadline.get_or_insert(io.now + timeout);
        if io.now < deadline {
            return io.timers.wake_at(self.connection.id(), deadline);
        }
        tracing::warn!(
            "closing a client that has read none of its {} MiB of replies for {timeout:?}, since \
             Valkey spins while it waits (see --stall-timeout)",
            self.connection.unread() >> 20,
        );
        self.connection.abort(io);
    }

    fn report_loss(&self, error: &io::Error, cx: &mut Context) {
        let link = &cx.links[self.link];
        let message = format!("lost a link to {}: {error}", link.address());
        cx.io.counters.links_lost += 1;
        cx.io.report(link.node(), message);
    }

    pub(crate) fn close(self, cx: &mut Context) -> Connection {
        cx.checker.forget(self.connection.id());
        match self.is_recyclable(cx) {
            true => cx.links.recycle(self.link, &mut cx.io),
            false => cx.links.close(self.link, &mut cx.io),
        };
        self.connection
    }

    /// Whether `RESET` would make the link as good as new.
    fn is_recyclable(&self, cx: &Context) -> bool {
        self.meter.is_recyclable() && !cx.aliases.has_been_named(self.connection.id())
    }
}
