//! A client, from its arrival to its close.
//!
//! Every client has a [`Connection`], which holds its life and its output. What is done with its
//! requests depends on its [`Mode`].

mod dispatch;
mod login;
mod lookahead;
mod naming;
mod shared;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use dispatch::Dispatcher;
use shared::{MustPin, Shared};

use crate::connection::{Connection, Life};
use crate::context::Context;
use crate::feeds::Join;
use crate::links::Signature;
use crate::links::checker::Answer;
use crate::links::main_lane;
use crate::links::{Link, Piece, Purpose, Taker};
use crate::outcome::{Refusal, Wait};
use crate::relay::{Opening, Relay};
use crate::{Admission, ClientId, ClientState, LinkId, Stream, Time};

/// How long a new client has for its first requests when the process is stopping. It has had no
/// warning, and many connect for a single command.
const DRAIN_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Client {
    connection: Connection,
    arrived_at: Time,
    mode: Mode,
    /// Its subscriptions that have had to wait, until they are confirmed.
    join: Option<Join>,
}

#[derive(Debug)]
#[expect(
    clippy::large_enum_variant,
    reason = "the large one is the usual one, and is on the hot path"
)]
enum Mode {
    /// Its requests are dispatched one by one, mostly on shared links.
    Shared(Shared),
    /// It waits for a link of its own to open.
    Opening(Opening),
    /// Its bytes pass unchanged over a link of its own.
    Relayed(Box<Relay>),
    /// It has no link and no pool, and only its output is left.
    Detached,
}

impl Client {
    pub(crate) fn new(id: ClientId, admission: Admission, cx: &mut Context) -> Self {
        let mut connection = Connection::new(id, &cx.io);
        let mode = match (admission, cx.io.settings.mode) {
            (Admission::Refused(error), _) => {
                connection.close_with_error(error, &mut cx.io);
                Mode::Detached
            }
            (Admission::Unavailable, _) => {
                connection.close_after_flush(&mut cx.io);
                Mode::Detached
            }
            (_, crate::Mode::Shared) => Mode::Shared(Shared::new(id, admission, cx)),
            (_, crate::Mode::Dedicated) => Mode::Opening(Opening::new(id, admission, cx)),
        };
        Self {
            connection,
            arrived_at: cx.io.now,
            mode,
            join: None,
        }
    }

    pub(crate) fn id(&self) -> ClientId {
        self.connection.id()
    }

    /// Acts on an event of its own stream.
    #[inline]
    pub(crate) fn handle_ready(&mut self, scratch: &mut [u8], cx: &mut Context) {
        let connection = &mut self.connection;
        match &mut self.mode {
            Mode::Shared(shared) if !connection.is_closing() => {
                if connection.unread() > 0 {
                    cx.io.woken.push(connection.id());
                }
                if let Err(MustPin) = shared.read(scratch, connection, cx) {
                    self.pin(cx);
                }
                self.track_join(cx);
            }
            _ => cx.io.woken.push(connection.id()),
        }
    }

    /// Writes its output, and carries on with whatever was held up. Returns false once it has closed.
    #[inline]
    pub(crate) fn serve(&mut self, scratch: &mut [u8], cx: &mut Context) -> bool {
        let is_amid_pipeline = self.parts().is_some_and(|(it, _)| it.is_amid_pipeline());
        match self.mode {
            Mode::Relayed(_) => {}
            _ if is_amid_pipeline => self.connection.flush_soon(&mut cx.io),
            _ => self.connection.flush(&mut cx.io),
        }
        if matches!(self.mode, Mode::Shared(_))
            && self.buffered(cx) > cx.io.settings.max_client_buffer
        {
            self.evict("--max-client-buffer", cx);
        }
        let connection = &mut self.connection;
        match &mut self.mode {
            _ if connection.is_closing() => return self.finish_closing(scratch, cx),
            Mode::Shared(shared) => {
                if let Err(MustPin) = shared.resume(connection, cx) {
                    self.pin(cx);
                }
            }
            Mode::Opening(opening) => {
                if let Some(link) = opening.run(connection, scratch, cx) {
                    let mut relay = Relay::dedicated(connection.id(), link, opening.is_remote());
                    relay.forward(opening.input(), cx);
                    self.mode = Mode::Relayed(Box::new(relay));
                    cx.io.woken.push(self.id());
                }
            }
            Mode::Relayed(relay) => relay.run(connection, scratch, cx),
            Mode::Detached => {}
        }
        self.track_join(cx);
        true
    }

    /// Has a subscription hold up later messages, from when it has to wait until it is confirmed.
    #[inline]
    fn track_join(&mut self, cx: &mut Context) {
        let (held_up, is_subscribing) = match &self.mode {
            Mode::Shared(shared) => (shared.held_up_input(), shared.dispatcher().is_subscribing()),
            Mode::Relayed(relay) => (None, relay.is_subscribing()),
            Mode::Opening(_) | Mode::Detached => (None, false),
        };
        match held_up {
            Some(input) if self.join.is_none() => {
                self.join = cx.io.settings.joins.begin(input, cx.io.now)
            }
            None if !is_subscribing => self.join = None,
            _ => {}
        }
        if let Some(join) = &mut self.join {
            join.expire(self.connection.id(), &mut cx.io);
        }
    }

    fn pin(&mut self, cx: &mut Context) {
        if let Mode::Shared(shared) = std::mem::replace(&mut self.mode, Mode::Detached) {
            match shared.into_relay(self.id(), cx) {
                Some(relay) => self.mode = Mode::Relayed(Box::new(relay)),
                None => self.connection.close_after_flush(&mut cx.io),
            }
        }
        cx.io.woken.push(self.id());
    }

    /// Returns whether it still has output to write.
    fn finish_closing(&mut self, scratch: &mut [u8], cx: &mut Context) -> bool {
        self.detach(cx);
        self.connection.flush(&mut cx.io);
        // The client may not read its replies until it has finished writing, so its input is read
        // and dropped.
        if self.connection.unread() > 0
            && let Ok(count @ 1..) = cx.io.streams.read(Stream::Client(self.id()), scratch)
        {
            cx.io.counters.request_bytes += count as u64;
            cx.io.streams.requeue(Stream::Client(self.id()));
        }
        if self.connection.unread() == 0 {
            self.connection.close(&mut cx.io);
            return false;
        }
        true
    }

    fn detach(&mut self, cx: &mut Context) {
        self.join = None;
        cx.aliases.resolve(self.id(), None, &mut cx.io);
        match std::mem::replace(&mut self.mode, Mode::Detached) {
            Mode::Shared(mut shared) => {
                shared.abandon(cx);
                shared.into_relay(self.id(), cx);
            }
            Mode::Opening(opening) => opening.close(cx),
            Mode::Relayed(relay) => relay.close(cx),
            Mode::Detached => {}
        }
    }

    /// The bytes that are held for it.
    #[inline]
    pub(crate) fn buffered(&self, cx: &Context) -> usize {
        self.connection.unread()
            + match &self.mode {
                Mode::Shared(shared) => shared.held(),
                Mode::Relayed(relay) => relay.held(cx),
                Mode::Opening(_) | Mode::Detached => 0,
            }
    }

    /// Frees all that is held for it, and has it closed in this turn.
    pub(crate) fn evict(&mut self, flag: &str, cx: &mut Context) {
        let replies = self.connection.unread();
        let requests = self.buffered(cx) - replies;
        tracing::warn!(
            "closing a client that has {requests} bytes of requests and {replies} of replies \
             waiting, which passes {flag}"
        );
        // The client is told why only if it has no replies pending. Otherwise the error would land
        // among the replies that are being dropped.
        if let Mode::Shared(shared) = &self.mode
            && replies == 0
            && shared.dispatcher().replies().is_empty()
            && !self.connection.is_closing()
        {
            let error = format!("ERR rdmux cannot buffer this request; see {flag}");
            self.connection.close_with_error(&error, &mut cx.io);
            self.connection.flush(&mut cx.io);
        }
        self.connection.abort(&mut cx.io);
        self.detach(cx);
    }

    /// Has it closed as soon as that loses nothing, unless it has only just come.
    pub(crate) fn drain(&mut self, cx: &mut Context) {
        if self.connection.life() == Life::Open && cx.io.now >= self.arrived_at + DRAIN_GRACE {
            self.connection.advance(Life::Draining, &mut cx.io);
        }
    }

    /// Closes the client if it has used a server that is being left, as a direct connection would have been
    /// closed. `is_left` says so from the server's signature. Returns whether it has closed the client.
    pub(crate) fn disconnect(
        &mut self,
        is_left: impl Fn(Option<&Arc<Signature>>) -> bool,
        cx: &mut Context,
    ) -> bool {
        let Some((dispatcher, connection)) = self.parts() else {
            return false;
        };
        let anchor = dispatcher.binding().anchor();
        let is_affected = anchor.has_used_server() && is_left(anchor.signature());
        if is_affected {
            connection.close_after_flush(&mut cx.io);
        }
        is_affected
    }

    /// Whether it waits for the server before its first request can be looked at.
    pub(crate) fn is_admitting(&self) -> bool {
        match &self.mode {
            Mode::Shared(shared) => shared.dispatcher().is_admitting(),
            mode => matches!(mode, Mode::Opening(it) if it.has_link()),
        }
    }

    /// The bytes that are held for it by its own doing: replies that it has not read, and requests that
    /// it has not finished or has put behind a blocking one.
    pub(crate) fn evictable_bytes(&self, cx: &Context) -> usize {
        let Mode::Shared(shared) = &self.mode else {
            return self.connection.unread();
        };
        let (dispatcher, input) = (shared.dispatcher(), shared.input_size());
        let is_own_doing = matches!(dispatcher.wait(), Wait::Request | Wait::Reader)
            || dispatcher.may_be_blocked();
        let requests = match dispatcher.replies().is_empty() {
            true => shared.held(),
            false => input,
        };
        let is_excused = !is_own_doing || cx.io.budget.excuses(self.id(), requests, cx.io.now);
        self.connection.unread() + if is_excused { 0 } else { requests }
    }

    /// Returns whether the request has been answered, so that its late reply must go to nobody.
    pub(crate) fn handle_timeout(
        &mut self,
        link: LinkId,
        purpose: Purpose,
        cx: &mut Context,
    ) -> bool {
        (self.parts())
            .is_none_or(|(it, connection)| it.handle_timeout(link, purpose, connection, cx))
    }

    /// Whether a link whose next reply is for this client should be left unread for now.
    pub(crate) fn pause_link(&mut self, link: LinkId, purpose: Purpose, cx: &mut Context) -> bool {
        matches!(purpose, Purpose::Forward | Purpose::Job(_))
            && (self.parts()).is_some_and(|(it, connection)| it.pause_link(link, connection, cx))
    }

    /// The client's connection, if the arriving reply for this purpose is passed to it unchanged,
    /// and so can be spliced.
    pub(crate) fn destination(&mut self, purpose: Purpose) -> Option<&mut Connection> {
        let (dispatcher, connection) = self.parts()?;
        dispatcher
            .replies()
            .passes_on(purpose)
            .then_some(connection)
    }

    /// The client's dispatcher and its connection, unless it is relayed, has yet to get a link of
    /// its own, or is closing.
    #[inline]
    pub(crate) fn parts(&mut self) -> Option<(&mut Dispatcher, &mut Connection)> {
        match &mut self.mode {
            Mode::Shared(shared) if !self.connection.is_closing() => {
                Some((shared.dispatcher_mut(), &mut self.connection))
            }
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn handle_piece(
        &mut self,
        link: LinkId,
        purpose: Purpose,
        piece: Piece<'_>,
        cx: &mut Context,
    ) {
        if let Some((dispatcher, connection)) = self.parts() {
            dispatcher.handle_piece(link, purpose, piece, connection, cx);
        }
    }

    pub(crate) fn handle_answer(&mut self, answer: Answer, cx: &mut Context) {
        if let Some((dispatcher, connection)) = self.parts() {
            dispatcher.handle_answer(answer, connection, cx);
        } else if let Mode::Relayed(relay) = &mut self.mode {
            relay.handle_answer(answer, cx);
        }
    }

    /// Deals with the end of a link that was its own. `refusal` is why that never became ready.
    pub(crate) fn handle_own_link_lost(
        &mut self,
        link: &Link,
        refusal: Option<&Refusal>,
        cx: &mut Context,
    ) {
        let connection = &mut self.connection;
        match &mut self.mode {
            Mode::Shared(shared) => shared
                .dispatcher_mut()
                .handle_own_link_lost(link, connection, cx),
            Mode::Opening(opening) => opening.handle_loss(refusal, connection, cx),
            Mode::Relayed(_) | Mode::Detached => connection.close_after_flush(&mut cx.io),
        }
    }

    pub(crate) fn handle_login_refused(&mut self, reply: &[u8], cx: &mut Context) {
        if let Mode::Opening(opening) = &mut self.mode {
            opening.handle_login_refused(reply, &mut self.connection, cx);
        }
    }

    pub(crate) fn handle_reply_lost(&mut self, link: &Link, taker: Taker, cx: &mut Context) {
        if let Some((dispatcher, connection)) = self.parts() {
            dispatcher.handle_reply_lost(link, taker, connection, cx);
        }
    }

    pub(crate) fn connection(&mut self) -> &mut Connection {
        &mut self.connection
    }

    pub(crate) fn state(&self, cx: &Context) -> ClientState {
        let mut state = ClientState::new(self.id(), self.buffered(cx));
        state.unread = self.connection.backlog();
        match &self.mode {
            Mode::Shared(shared) => {
                let (dispatcher, binding) = (shared.dispatcher(), shared.dispatcher().binding());
                let (home, lane) = (cx.io.topology.home(), main_lane(self.id(), &cx.io));
                state.link = (binding.current_lease().or(binding.replies().link()))
                    .or(cx.links.lane(binding.pool(), home, lane));
                state.in_flight = dispatcher.replies().len();
                state.describe(
                    binding.session(),
                    binding.name(),
                    dispatcher.is_authenticated(),
                );
            }
            Mode::Relayed(relay) => {
                (state.link, state.in_flight) = (Some(relay.link()), relay.in_flight());
                state.pinned_for = relay.pin_reason();
                relay.describe(&mut state);
            }
            Mode::Opening(_) | Mode::Detached => {}
        }
        state
    }

    /// Checks, between turns, that something will wake it from what it waits for.
    pub(crate) fn audit(&self, cx: &Context) -> Result<(), String> {
        let (Mode::Shared(shared), id) = (&self.mode, self.id()) else {
            return Ok(());
        };
        let dispatcher = shared.dispatcher();
        let is_owed = |link: &Link| {
            link.takers()
                .any(|it| matches!(it, Taker::Client(to, _) if to == id))
        };
        let has_feed_answering = cx
            .links
            .iter()
            .filter_map(Link::feed)
            .any(|it| it.will_answer(id));
        let has_reply_coming = cx.links.iter().any(is_owed)
            || has_feed_answering
            || dispatcher.replies().is_amid_message();
        let has_waker = cx.links.will_wake(id) || cx.io.timers.will_wake(id);
        let will_wake = match dispatcher.wait() {
            _ if cx.io.woken.contains(id) => true,
            Wait::Request if dispatcher.replies().is_empty() => {
                self.connection.life() < Life::InputEnded
            }
            Wait::Request | Wait::Replies => has_reply_coming || has_waker,
            Wait::Turn => false,
            Wait::Answer => has_reply_coming,
            Wait::LoginCheck => cx.checker.will_answer(id),
            Wait::Confirmation => has_feed_answering,
            Wait::Link => cx.links.will_wake(id),
            Wait::Reader => self.connection.unread() > 0,
            Wait::Memory => cx.io.budget.will_wake(id),
            Wait::Pause => cx.io.timers.will_wake(id),
        };
        match will_wake {
            true => Ok(()),
            false => Err(format!(
                "nothing will wake {id:?} from {:?}",
                dispatcher.wait()
            )),
        }
    }
}
