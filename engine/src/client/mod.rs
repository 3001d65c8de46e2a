//! A client, from its arrival to its close.
//!
//! What is done with its requests depends on its [`Mode`]. Its [`Connection`], which holds its life and its output,
//! passes from one mode to the next.
//!
//! A client has a *mode*, a *life* and, while it shares links, a *wait*.
//!
//! ```text
//! mode     --mode shared ────▶ Shared ───── it is pinned ─────▶ Relayed ────▶ Detached
//!          --mode dedicated ─▶ Opening ──── its link opens ───────▲           (from any, on closing)
//!
//! life     Open ──── SIGTERM ────▶ Draining ──── it ends its input ────▶ InputEnded
//!            │                        │ idle, and in no transaction         │ all is answered
//!            └─ QUIT, a lost link, ───┴──────────────▶ Closing ◀────────────┘
//!               a refusal or a limit                     │ its output has been written
//!                                                      closed
//!
//! wait     Request ── a whole request has come ──▶ dispatch ── sent or answered ──▶ Request
//!                                                   │    ▲
//!                                        cannot go  ▼    │  woken by
//!                                        Turn            its turn among the clients that are ready
//!                                        Replies         a reply to an earlier request
//!                                        Link            a link that has opened, failed or made room
//!                                        Reader          the client's reading of its replies
//!                                        Memory          its turn at the buffers
//!                                        LoginCheck      the checker's answer
//!                                        Answer          the reply to SELECT, COMMAND INFO or a barrier
//!                                        Confirmation    a feed's confirmation
//!                                        Cache           the end of a round on a cache lane
//!                                        Delay           a deadline, as between two redirects
//!                                        Resume          the end of a pause
//! ```
//!
//! While it shares links:
//!
//! - Replies are scanned for their ends and passed on byte for byte. The middle of a value is *spliced* if 32 KiB of it
//!   are still to come and the client keeps up: it passes from one stream to the other, and the engine never holds it.
//!   That takes no copy between two sockets, and one to or from a ring. Requests over 960 KiB, and a relay's values in
//!   both directions, are spliced too. Replies that the proxy must look at, or that come before their turn, are copied.
//! - The password is part of an identity. A module may take it for a token that chooses the user, and a client with an
//!   old password must not ride on a link opened with the new.
//! - A link that was opened before a password was set keeps its rights. So each new client waits for a `RESET` and
//!   `PING` on the checker, sent after it connected. Clients that wait together share one.
//! - A client with 32 MiB of unread replies has no more requests sent. It is still read, since many libraries write a
//!   whole pipeline first. So is a client in a blocking command, whose close comes behind its input.
//! - Buffers are reused. After a burst of 1 MiB or more, their memory goes back to the system.
//! - When a link dies, clients with a command or state on it are closed, and so are those whose anchor it was, unless
//!   rdmux moves to another route. A lane is reopened with a jittered back-off from 10 ms to 1 s, and a request is
//!   refused only if an attempt fails after it came.

mod dispatch;
mod login;
mod lookahead;
mod naming;
mod relay;
mod shared;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use dispatch::Dispatcher;
use shared::{MustPin, Shared};

use crate::client::relay::{Opening, Relay};
use crate::context::Context;
use crate::driver::joins::Join;
use crate::driver::{Admission, ClientId, LinkId, Stream, Time};
use crate::io::{Refusal, Wait};
use crate::links::checker::Answer;
use crate::links::{Link, Signature, Taker, main_lane};
use crate::metrics::ClientState;
use crate::replies::{Connection, Life};

/// How long a new client has for its first requests when the process is stopping. It has had no
/// warning, and many connect for a single command.
const DRAIN_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Client {
    id: ClientId,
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
    Opening(Box<Opening>),
    /// Its bytes pass unchanged over a link of its own.
    Relayed(Box<Relay>),
    /// It has no link and no pool, and only its output is left.
    Detached(Connection),
}

impl Client {
    pub(crate) fn new(id: ClientId, admission: Admission, cx: &mut Context) -> Self {
        let mut connection = Connection::new(id, &cx.io);
        let mode = match (admission, cx.io.settings.mode) {
            (Admission::Refused(error), _) => {
                connection.close_with_error(error, &mut cx.io);
                Mode::Detached(connection)
            }
            (Admission::Unavailable, _) => {
                connection.close_after_flush(&mut cx.io);
                Mode::Detached(connection)
            }
            (_, crate::driver::Mode::Shared) => {
                Mode::Shared(Shared::new(connection, admission, cx))
            }
            (_, crate::driver::Mode::Dedicated) => {
                Mode::Opening(Box::new(Opening::new(connection, admission, cx)))
            }
        };
        Self {
            id,
            arrived_at: cx.io.now,
            mode,
            join: None,
        }
    }

    #[inline]
    pub(crate) fn connection(&self) -> &Connection {
        match &self.mode {
            Mode::Shared(shared) => shared.dispatcher().connection(),
            Mode::Opening(opening) => opening.connection(),
            Mode::Relayed(relay) => relay.connection(),
            Mode::Detached(connection) => connection,
        }
    }

    pub(crate) fn connection_mut(&mut self) -> &mut Connection {
        match &mut self.mode {
            Mode::Shared(shared) => shared.dispatcher_mut().connection_mut(),
            Mode::Opening(opening) => opening.connection_mut(),
            Mode::Relayed(relay) => relay.connection_mut(),
            Mode::Detached(connection) => connection,
        }
    }

    /// The client's dispatcher, unless it is relayed, has yet to get a link of its own, or is closing.
    #[inline]
    pub(crate) fn dispatcher(&mut self) -> Option<&mut Dispatcher> {
        match &mut self.mode {
            Mode::Shared(shared) => {
                Some(shared.dispatcher_mut()).filter(|it| !it.connection().is_closing())
            }
            _ => None,
        }
    }

    /// Acts on an event of its own stream.
    #[inline]
    pub(crate) fn handle_ready(&mut self, scratch: &mut [u8], cx: &mut Context) {
        match &mut self.mode {
            Mode::Shared(shared) if !shared.dispatcher().connection().is_closing() => {
                if shared.dispatcher().connection().unread() > 0 {
                    cx.io.woken.push(self.id);
                }
                if let Err(MustPin) = shared.read(scratch, cx) {
                    self.start_relay(None, cx);
                }
                self.track_join(cx);
            }
            _ => cx.io.woken.push(self.id),
        }
    }

    /// Writes its output, and carries on with whatever was held up. Returns false once it has closed.
    #[inline]
    pub(crate) fn serve(&mut self, scratch: &mut [u8], cx: &mut Context) -> bool {
        if let Mode::Shared(shared) = &mut self.mode {
            shared.dispatcher_mut().flush(&mut cx.io);
            if self.buffered(cx) > cx.io.settings.max_client_buffer {
                self.evict("--max-client-buffer", cx);
            }
        }
        if self.connection().is_closing() {
            return self.finish_closing(scratch, cx);
        }
        match &mut self.mode {
            Mode::Shared(shared) => {
                if let Err(MustPin) = shared.resume(cx) {
                    self.start_relay(None, cx);
                }
            }
            Mode::Opening(opening) => {
                opening.connection_mut().flush(&mut cx.io);
                if let Some(link) = opening.run(scratch, cx) {
                    self.start_relay(Some(link), cx);
                }
            }
            Mode::Relayed(relay) => {
                if relay.run(scratch, cx).is_err() {
                    self.handle_relay_end(cx);
                }
            }
            Mode::Detached(_) => {}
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
            Mode::Opening(_) | Mode::Detached(_) => (None, false),
        };
        match held_up {
            Some(input) if self.join.is_none() => {
                self.join = cx.io.settings.commons.joins.begin(input, cx.io.now)
            }
            None if !is_subscribing => self.join = None,
            _ => {}
        }
        if let Some(at) = self.join.as_mut().and_then(|it| it.expire(cx.io.now)) {
            cx.io.timers.wake_at(self.id, at);
        }
    }

    /// Hands the client to a relay: on the link that has `opened` for it, or else on its lease.
    fn start_relay(&mut self, opened: Option<LinkId>, cx: &mut Context) {
        let relay = match (self.take_mode(cx), opened) {
            (Mode::Shared(shared), _) => shared.into_relay(cx),
            (Mode::Opening(opening), Some(link)) => Ok(opening.into_relay(link, cx)),
            _ => unreachable!("no other mode leads to a relay"),
        };
        self.mode = match relay {
            Ok(relay) => Mode::Relayed(Box::new(relay)),
            Err(mut connection) => {
                connection.close_after_flush(&mut cx.io);
                Mode::Detached(*connection)
            }
        };
        cx.io.woken.push(self.id);
    }

    /// Another mode must be put in its place.
    fn take_mode(&mut self, cx: &Context) -> Mode {
        let stand_in = Mode::Detached(Connection::new(self.id, &cx.io));
        std::mem::replace(&mut self.mode, stand_in)
    }

    /// Returns whether it still has output to write.
    fn finish_closing(&mut self, scratch: &mut [u8], cx: &mut Context) -> bool {
        self.detach(cx);
        let (stream, connection) = (Stream::Client(self.id), self.connection_mut());
        connection.flush(&mut cx.io);
        if connection.unread() == 0 {
            connection.close(&mut cx.io);
            return false;
        }
        // The client may not read its replies until it has finished writing, so its input is read
        // and dropped.
        if let Ok(count @ 1..) = cx.io.streams.read(stream, scratch) {
            cx.io.counters.request_bytes += count as u64;
            cx.io.streams.requeue(stream);
        }
        true
    }

    fn detach(&mut self, cx: &mut Context) {
        self.join = None;
        self.mode = Mode::Detached(match self.take_mode(cx) {
            Mode::Shared(shared) => shared.close(cx),
            Mode::Opening(opening) => opening.close(cx),
            Mode::Relayed(relay) => relay.close(cx),
            Mode::Detached(connection) => connection,
        });
        cx.aliases.resolve(self.id, None, &mut cx.io);
    }

    /// The bytes that are held for it.
    #[inline]
    pub(crate) fn buffered(&self, cx: &Context) -> usize {
        match &self.mode {
            Mode::Shared(shared) => shared.buffered(),
            Mode::Relayed(relay) => relay.connection().unread() + relay.held(cx),
            _ => self.connection().unread(),
        }
    }

    /// Frees all that is held for it, and has it closed in this turn.
    pub(crate) fn evict(&mut self, flag: &str, cx: &mut Context) {
        let replies = self.connection().unread();
        let requests = self.buffered(cx) - replies;
        tracing::warn!(
            "closing a client that has {requests} bytes of requests and {replies} of replies \
             waiting, which passes {flag}"
        );
        // The client is told why only if it has no replies pending. Otherwise the error would land
        // among the replies that are being dropped.
        if replies == 0 && self.dispatcher().is_some_and(|it| it.replies().is_empty()) {
            let error = format!("ERR rdmux cannot buffer this request; see {flag}");
            self.connection_mut().close_with_error(&error, &mut cx.io);
            self.connection_mut().flush(&mut cx.io);
        }
        self.connection_mut().abort(&mut cx.io);
        self.detach(cx);
    }

    /// Has it closed as soon as that loses nothing, unless it has only just come.
    pub(crate) fn drain(&mut self, cx: &mut Context) {
        if self.connection().life() == Life::Open && cx.io.now >= self.arrived_at + DRAIN_GRACE {
            self.connection_mut().advance(Life::Draining, &mut cx.io);
        }
    }

    /// Closes the client if it has used a server that is being left, as a direct connection would have been
    /// closed. `is_left` says so from the server's signature. Returns whether it has closed the client.
    pub(crate) fn disconnect(
        &mut self,
        is_left: impl Fn(Option<&Arc<Signature>>) -> bool,
        cx: &mut Context,
    ) -> bool {
        let anchor = self.dispatcher().map(|it| {
            it.let_go_if_paused(&cx.io);
            it.binding().anchor()
        });
        let is_affected = anchor.is_some_and(|it| it.has_used_server() && is_left(it.signature()));
        if is_affected {
            self.connection_mut().close_after_flush(&mut cx.io);
        }
        is_affected
    }

    /// Whether it waits for the server before its first request can be looked at.
    pub(crate) fn is_admitting(&self) -> bool {
        match &self.mode {
            Mode::Shared(shared) => shared.dispatcher().is_admitting(),
            mode => matches!(mode, Mode::Opening(it) if it.has_link() || it.is_postponed()),
        }
    }

    /// The bytes that are held for it by its own doing: replies that it has not read, and requests that
    /// it has not finished or has put behind a blocking one.
    pub(crate) fn evictable_bytes(&self, cx: &Context) -> usize {
        let Mode::Shared(shared) = &self.mode else {
            return self.connection().unread();
        };
        let (dispatcher, input) = (shared.dispatcher(), shared.input_size());
        let is_own_doing = matches!(dispatcher.wait(), Wait::Request | Wait::Reader)
            || dispatcher.may_be_blocked();
        let requests = match dispatcher.replies().is_empty() {
            true => shared.held(),
            false => input,
        };
        let is_excused = !is_own_doing || cx.io.budget.excuses(self.id, requests, cx.io.now);
        self.connection().unread() + if is_excused { 0 } else { requests }
    }

    pub(crate) fn handle_answer(&mut self, answer: Answer, cx: &mut Context) {
        if let Some(dispatcher) = self.dispatcher() {
            dispatcher.handle_answer(answer, cx);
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
        match &mut self.mode {
            Mode::Shared(shared) => shared.dispatcher_mut().handle_own_link_lost(link, cx),
            Mode::Opening(opening) => opening.handle_loss(refusal, cx),
            _ => self.handle_relay_end(cx),
        }
    }

    /// A client whose link has ended is closed, unless a pause lets it have another.
    fn handle_relay_end(&mut self, cx: &mut Context) {
        let successor = match &self.mode {
            Mode::Relayed(relay) if cx.io.is_paused => relay.successor(cx),
            _ => None,
        };
        self.mode = match (self.take_mode(cx), successor) {
            (Mode::Relayed(relay), Some(successor)) => {
                Mode::Opening(Box::new(Opening::succeed(relay.close(cx), successor, cx)))
            }
            (mode, _) => mode,
        };
        match self.mode {
            Mode::Opening(_) => cx.io.woken.push(self.id),
            _ => self.connection_mut().close_after_flush(&mut cx.io),
        }
    }

    /// Whether a pause has yet to bring it to rest.
    pub(crate) fn is_busy(&self, cx: &Context) -> bool {
        match &self.mode {
            _ if self.connection().is_closing() => false,
            Mode::Shared(shared) => shared.dispatcher().is_busy(cx),
            Mode::Relayed(relay) => relay.is_busy(cx),
            Mode::Opening(opening) => opening.has_link(),
            Mode::Detached(_) => false,
        }
    }

    pub(crate) fn handle_login_refused(&mut self, reply: &[u8], cx: &mut Context) {
        if let Mode::Opening(opening) = &mut self.mode {
            opening.handle_login_refused(reply, cx);
        }
    }

    pub(crate) fn state(&self, cx: &Context) -> ClientState {
        let mut state = ClientState::new(self.id, self.buffered(cx));
        state.unread = self.connection().backlog();
        match &self.mode {
            Mode::Shared(shared) => {
                let (dispatcher, binding) = (shared.dispatcher(), shared.dispatcher().binding());
                let (home, lane) = (cx.io.topology.home(), main_lane(self.id, &cx.io));
                state.link = (binding.current_lease().or(binding.replies().link()))
                    .or(cx.links.lane(binding.pool(), home, lane));
                state.in_flight = dispatcher.replies().len();
                let is_authenticated = dispatcher.is_authenticated();
                state.describe(binding.session(), binding.name(), is_authenticated);
            }
            Mode::Relayed(relay) => relay.describe(&mut state),
            Mode::Opening(_) | Mode::Detached(_) => {}
        }
        state
    }

    /// Checks, between turns, that something will wake it from what it waits for.
    pub(crate) fn audit(&self, cx: &Context) -> Result<(), String> {
        let (Mode::Shared(shared), id) = (&self.mode, self.id) else {
            return Ok(());
        };
        let dispatcher = shared.dispatcher();
        let is_owed =
            |link: &Link| (link.takers()).any(|it| matches!(it, Taker::Client(to, _) if to == id));
        let mut feeds = cx.links.iter().filter_map(Link::feed);
        let has_feed_answering = feeds.any(|it| it.will_answer(id));
        let has_reply_coming = cx.links.iter().any(is_owed)
            || has_feed_answering
            || dispatcher.replies().is_amid_message();
        let has_waker = cx.links.will_wake(id) || cx.io.timers.will_wake(id);
        let will_wake = match dispatcher.wait() {
            _ if cx.io.woken.contains(id) => true,
            Wait::Request if dispatcher.replies().is_empty() => {
                self.connection().life() < Life::InputEnded
            }
            Wait::Request | Wait::Replies => has_reply_coming || has_waker,
            Wait::Turn => false,
            Wait::Resume => cx.io.is_paused,
            Wait::Answer => has_reply_coming,
            Wait::LoginCheck => cx.checker.will_answer(id),
            Wait::Confirmation => has_feed_answering,
            Wait::Cache => cx.cache.will_wake(id),
            Wait::Link => cx.links.will_wake(id),
            Wait::Reader => self.connection().unread() > 0,
            Wait::Memory => cx.io.budget.will_wake(id),
            Wait::Delay => cx.io.timers.will_wake(id),
        };
        let wait = dispatcher.wait();
        (will_wake.then_some(())).ok_or_else(|| format!("nothing will wake {id:?} from {wait:?}"))
    }
}
