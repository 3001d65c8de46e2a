//! A client that shares links: reading its input, and cutting that into requests.

use std::mem;

use rdmux_protocol::resp::{
    InlineError, Limits, Request, RequestError, RequestScanner, encode_inline,
};

use super::dispatch::{Dispatcher, Input, Progress};
use crate::buffers::{Buffer, Unused};
use crate::client::relay::Relay;
use crate::context::Context;
use crate::driver::{Admission, Spliced, Stream};
use crate::io::Wait;
use crate::metrics::PinReason;
use crate::replies::{Connection, Life};

/// How many reads a client gets before the others have their turn.
const READS_PER_TURN: usize = 2;

#[derive(Debug)]
pub(super) struct Shared {
    /// What has been read and not dispatched. It starts with the head request.
    input: Unused,
    scanner: RequestScanner,
    dispatcher: Dispatcher,
}

/// The client must be handed to a relay, by [`Shared::into_relay`].
#[derive(Debug)]
pub(super) struct MustPin;

impl Shared {
    pub(super) fn new(connection: Connection, admission: Admission, cx: &mut Context) -> Self {
        Self {
            input: Unused::default(),
            scanner: RequestScanner::default(),
            dispatcher: Dispatcher::new(connection, admission, cx),
        }
    }

    pub(super) fn dispatcher(&self) -> &Dispatcher {
        &self.dispatcher
    }

    pub(super) fn dispatcher_mut(&mut self) -> &mut Dispatcher {
        &mut self.dispatcher
    }

    /// The bytes of the requests that wait, and in a cluster of their replies too.
    pub(super) fn held(&self) -> usize {
        self.input.len() + self.dispatcher.replies().held()
    }

    /// The requests that wait, if they do so for something that a direct connection would not need.
    pub(super) fn held_up_input(&self) -> Option<&[u8]> {
        let wait = self.dispatcher.wait();
        let is_held_up = matches!(wait, Wait::Link | Wait::LoginCheck | Wait::Answer);
        (is_held_up && !self.dispatcher.is_stranger()).then_some(&self.input)
    }

    fn connection(&mut self) -> &mut Connection {
        self.dispatcher.connection_mut()
    }

    /// All that is held for it, with the replies that it has yet to read.
    pub(super) fn buffered(&self) -> usize {
        self.held() + self.dispatcher.connection().unread()
    }

    pub(super) fn input_size(&self) -> usize {
        self.input.len()
    }

    #[inline]
    pub(super) fn read(&mut self, scratch: &mut [u8], cx: &mut Context) -> Result<(), MustPin> {
        let stream = Stream::Client(self.connection().id());
        for _ in 0..READS_PER_TURN {
            if self.dispatcher.connection().life() >= Life::InputEnded {
                return Ok(());
            }
            if !self.may_read(cx) {
                self.connection().throttle();
                return Ok(());
            }
            let rest = self.scanner.rest_of_value();
            let is_large = rest >= cx.io.settings.thresholds.splice && self.input.is_empty();
            let lease = is_large.then(|| self.dispatcher.lease_for_splice(cx));
            let value = lease.flatten().map(|it| (it, rest));
            let Some(Spliced { sent, kept }) = self.connection().read(value, scratch, &mut cx.io)
            else {
                return Ok(());
            };
            if sent > 0 {
                self.scanner.skip(sent);
                self.dispatcher.note_streamed(sent, cx);
            }
            self.take_input(&scratch[..kept], cx)?;
        }
        cx.io.streams.requeue(stream);
        Ok(())
    }

    #[inline]
    fn may_read(&self, cx: &mut Context) -> bool {
        // A blocked client's close comes behind its input, and must unblock it. So it is read on,
        // as a server would read it.
        let client = self.dispatcher.connection().id();
        self.dispatcher.may_be_blocked()
            || self.wants_input(cx) && cx.io.may_hold(client, self.buffered())
    }

    #[inline]
    fn wants_input(&self, cx: &Context) -> bool {
        let limits = &cx.io.settings.thresholds;
        // Many libraries write a whole pipeline before they read. Such a client's replies back up,
        // and it would wait for ever if its input were held back too.
        let wait = self.dispatcher.wait();
        // A large request is not read ahead while it waits for its link, since those bytes could
        // not be spliced and would have to be copied.
        let has_room = self.input.len() < limits.read_ahead && !self.dispatcher.is_streaming()
            || wait == Wait::Request;
        self.dispatcher.awaits_reader()
            || has_room && (self.dispatcher.connection().life() == Life::Open || self.is_midway())
    }

    /// Whether it has begun a transaction, or a large request, that it has yet to end.
    fn is_midway(&self) -> bool {
        self.dispatcher.binding().session().is_in_transaction() || self.dispatcher.is_streaming()
    }

    /// Carries on with whatever was held up, when the client has been woken.
    #[inline]
    pub(super) fn resume(&mut self, cx: &mut Context) -> Result<(), MustPin> {
        self.dispatcher.resume(cx);
        if self.input.is_empty()
            && self.dispatcher.wait() == Wait::Request
            && !cx.aliases.is_wanted(self.dispatcher.connection().id())
        {
            self.after_dispatch(cx)?;
        } else {
            self.take_input(&[], cx)?;
        }
        if self.dispatcher.connection().is_throttled() && self.may_read(cx) {
            self.connection().unthrottle(&mut cx.io);
        }
        Ok(())
    }

    fn take_input(&mut self, fresh: &[u8], cx: &mut Context) -> Result<(), MustPin> {
        self.dispatcher.note_input(fresh.len(), &cx.io);
        let mut input = mem::take(&mut self.input);
        let (used, progress) = self.dispatch_all(input.followed_by(fresh), cx);
        input.keep_rest(fresh, used, cx.io.budget.account());
        self.input = input;
        if self.buffered() > cx.io.settings.max_client_buffer && fresh.len() + used > 0 {
            cx.io.woken.push(self.dispatcher.connection().id());
        }
        match progress {
            Progress::Pin => Err(MustPin),
            _ => self.after_dispatch(cx),
        }
    }

    /// Once dispatching has stopped, releases what the client no longer needs, and closes it if it
    /// has finished or timed out.
    #[inline]
    fn after_dispatch(&mut self, cx: &mut Context) -> Result<(), MustPin> {
        let dispatcher = &mut self.dispatcher;
        dispatcher.release_unused(cx);
        if !self.input.is_empty() {
            dispatcher.close_if_check_is_overdue(cx);
        }
        let is_starved = dispatcher.wait() == Wait::Request;
        let is_finished = match dispatcher.connection().life() {
            Life::Open | Life::Closing => false,
            Life::InputEnded if dispatcher.may_be_blocked() => {
                return dispatcher.pass_on_half_close(cx);
            }
            Life::InputEnded => {
                is_starved && (dispatcher.replies().is_empty() || dispatcher.is_streaming())
            }
            Life::Draining => is_starved && dispatcher.replies().is_empty() && !self.is_midway(),
        };
        if is_finished {
            self.connection().close_after_flush(&mut cx.io);
        }
        Ok(())
    }

    /// Returns how many of the bytes are done with, and why it stopped.
    #[inline]
    fn dispatch_all(&mut self, bytes: &[u8], cx: &mut Context) -> (usize, Progress) {
        let mut used = 0;
        while !self.dispatcher.connection().is_closing() && !self.dispatcher.wait().is_exclusive() {
            if cx.aliases.is_wanted(self.dispatcher.connection().id())
                && let Some(progress) = self.dispatcher.pin_for_caller(cx)
            {
                return (used, progress);
            }
            let rest = &bytes[used..];
            let (length, progress) = match self.dispatcher.is_streaming() {
                true => self.stream(rest, cx),
                false => self.dispatch_head(rest, cx),
            };
            match progress {
                Progress::Done(following) => {
                    used += length + following;
                    self.scanner.reset();
                }
                Progress::Stream => used += length,
                Progress::Rescan => {}
                Progress::Wait | Progress::Pin => return (used, progress),
            }
        }
        (used, Progress::Wait)
    }

    /// Returns the length of the head request, or zero if none of it is done with.
    #[inline]
    fn dispatch_head(&mut self, bytes: &[u8], cx: &mut Context) -> (usize, Progress) {
        let dispatcher = &mut self.dispatcher;
        let limits = match dispatcher.is_authenticated() {
            true => &cx.io.settings.request_limits,
            false => &Limits::UNAUTHENTICATED,
        };
        // A request that may be redirected has to be kept, so in a cluster none is streamed.
        let largest = match dispatcher.may_stream() {
            true => cx.io.settings.thresholds.shared_request,
            false => usize::MAX,
        };
        match self.scanner.scan(bytes, limits) {
            Ok(Some(Request::Array(length))) if length <= largest => {
                let (request, following) = bytes.split_at(length);
                let input = Input::Whole(request, following);
                (length, dispatcher.dispatch(input, cx))
            }
            Ok(Some(Request::Inline(length))) => {
                (length, self.dispatch_inline(&bytes[..length], cx))
            }
            Ok(Some(Request::Empty(length))) => (length, Progress::Done(0)),
            // The request is incomplete. Even if its value's header shows it to be large, it takes
            // no lease until a fair part of it has come.
            Ok(None)
                if bytes.len() < cx.io.settings.thresholds.bulk.min(largest)
                    || bytes.len().saturating_add(self.scanner.rest_of_value()) <= largest
                    || bytes[0] != b'*' =>
            {
                (0, dispatcher.hold(Wait::Request))
            }
            Ok(_) => (0, dispatcher.dispatch(Input::Large(bytes), cx)),
            Err(error) => (0, self.refuse_malformed(&self.explain(error, cx), cx)),
        }
    }

    fn dispatch_inline(&mut self, line: &[u8], cx: &mut Context) -> Progress {
        let mut result = Ok(());
        let encode = |request: &mut _| result = encode_inline(line, request);
        let request = Buffer::written_by(encode, cx.io.budget.account());
        let is_large = request.len() > cx.io.settings.thresholds.shared_request;
        match (result, self.dispatcher.is_authenticated()) {
            (Ok(()), _) if request.is_empty() => Progress::Done(0),
            (Ok(()), _) if !is_large || !self.dispatcher.may_stream() => {
                (self.dispatcher).dispatch(Input::Whole(&request, &[]), cx)
            }
            (Ok(()) | Err(InlineError::Ambiguous), true) => {
                self.dispatcher.dispatch(Input::Ambiguous, cx)
            }
            _ => self.refuse_malformed(&InlineError::UnbalancedQuotes.to_string(), cx),
        }
    }

    /// Passes on the next part of a large request, and returns its length.
    fn stream(&mut self, bytes: &[u8], cx: &mut Context) -> (usize, Progress) {
        if !self.dispatcher.can_stream(cx) {
            return (0, Progress::Wait);
        }
        let is_last = match self.scanner.scan(bytes, &cx.io.settings.request_limits) {
            Ok(request) => request.is_some(),
            Err(error) => {
                // Its other replies have all come, so the error is in order.
                let error = format!("ERR Protocol error: {}", self.explain(error, cx));
                self.connection().close_with_error(&error, &mut cx.io);
                return (0, Progress::Wait);
            }
        };
        let length = self.scanner.release();
        self.dispatcher.stream(&bytes[..length], is_last, cx);
        match (is_last, length) {
            (true, _) => (length, Progress::Done(0)),
            (false, 0) => (0, self.dispatcher.hold(Wait::Request)),
            (false, _) => (length, Progress::Stream),
        }
    }

    fn explain(&self, error: RequestError, cx: &Context) -> String {
        let (limits, usual) = (cx.io.settings.request_limits, Limits::default());
        match (error, self.dispatcher.is_authenticated()) {
            (RequestError::TooManyArguments, false) => "unauthenticated multibulk length".into(),
            (RequestError::ValueTooLarge, false) => "unauthenticated bulk length".into(),
            (RequestError::TooManyArguments, true) if limits.arguments != usual.arguments => {
                format!("{error} (see rdmux's --max-arguments)")
            }
            (RequestError::ValueTooLarge, true) if limits.value_size != usual.value_size => {
                format!("{error} (see rdmux's --max-value-size)")
            }
            _ => error.to_string(),
        }
    }

    fn refuse_malformed(&mut self, reason: &str, cx: &mut Context) -> Progress {
        if self.dispatcher.replies().is_empty() {
            self.connection()
                .close_with_error(&format!("ERR Protocol error: {reason}"), &mut cx.io);
        }
        self.dispatcher.hold(Wait::Replies)
    }

    /// Gives up the links and the pools, once nothing more of the client's is to run.
    pub(super) fn close(mut self, cx: &mut Context) -> Connection {
        self.dispatcher.abandon(cx);
        self.dispatcher.into_handover(cx).0
    }

    /// Leaves the pools, and returns a relay that carries on over the client's lease. With none, it must be closed.
    pub(super) fn into_relay(self, cx: &mut Context) -> Result<Relay, Box<Connection>> {
        let is_asked_for = self.dispatcher.is_pinning();
        let (connection, handover) = self.dispatcher.into_handover(cx);
        let (client, Some(handover)) = (connection.id(), handover) else {
            return Err(Box::new(connection));
        };
        let reason = match is_asked_for {
            false if cx.aliases.is_wanted(client) => PinReason::ClientId,
            false => PinReason::HalfClose,
            true if handover.session.is_in_transaction() => PinReason::Transaction,
            true => PinReason::of(&self.input),
        };
        cx.io.counters.pins[reason as usize] += 1;
        cx.links.pin(handover.link, client, &mut cx.io);
        (cx.aliases).resolve(client, cx.links[handover.link].server_id(), &mut cx.io);
        let mut relay = Relay::new(connection, Some(reason), handover, cx);
        relay.forward(&self.input, cx);
        Ok(relay)
    }
}
