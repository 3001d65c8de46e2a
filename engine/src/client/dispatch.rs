//! Carrying out the plan for each of a client's requests, and acting on the replies.

use std::time::Duration;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{Arguments, Request, RequestScanner, parse_integer};
use rdmux_protocol::session::{Change, Identity, Session};

use super::barrier::Barrier;
use super::login::{Login, Verdict};
use super::naming;
use crate::auth::Answer;
use crate::binding::{Binding, Traffic};
use crate::cluster::Router;
use crate::commands::full_name;
use crate::connection::Connection;
use crate::context::Context;
use crate::labels::Label;
use crate::link::{Link, Piece, Purpose, Role, Taker};
use crate::order::Note;
use crate::outcome::{Outcome, Refusal, Step, Stop, Wait, unsupported};
use crate::plan::{Action, NEEDS_PIN, Situation, plan, stands_alone};
use crate::relay::Uncovered;
use crate::resp::{OK, command, is_error};
use crate::{Admission, ClientId, LinkId};

/// A pause opens no side links beyond this many, since every client may want one at once.
const PAUSED_LEASES: usize = 16;

/// How much of a forwarded reply is enough to tell how it went, and how much is read of a reply
/// that is for the proxy itself.
const GLIMPSE: usize = 16;
const MAX_PRIVATE_REPLY: usize = 1 << 20;

/// The *head* request is the one at the front of the client's input. It stays
/// there until it has been sent or answered, and is dispatched again each time the client is woken.
#[derive(Debug)]
pub(super) struct Dispatcher {
    binding: Binding,
    login: Login,
    barrier: Barrier,
    /// Only in a cluster.
    router: Option<Box<Router>>,
    head: Head,
    wait: Wait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Head {
    New,
    /// The server has been asked about its command, which does this if it is still unknown.
    Described(Behaviour),
    /// Only a link of the client's own can hold the state that it leads to.
    Pinning,
    /// It is large, and its first bytes have gone to the lease.
    Streaming,
    /// It has had its reply, and only needs taking off the input.
    Answered,
}

/// A request at the front of the input.
#[derive(Clone, Copy, Debug)]
pub(super) enum Input<'a> {
    /// An array, and the input behind it.
    Whole(&'a [u8], &'a [u8]),
    /// The start of an array that is too large for a lane.
    Large(&'a [u8]),
    /// An inline command that servers read in different ways.
    Ambiguous,
}

/// What the owner of the input must do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    /// Take the head request off the input, and this many bytes behind it.
    Done(usize),
    /// Pass the head request to [`Dispatcher::stream`] as it arrives.
    Stream,
    /// Stop until the client is woken.
    Wait,
    /// Hand the client and its input to a relay.
    Pin,
}

impl Dispatcher {
    pub(super) fn new(client: ClientId, admission: Admission, cx: &mut Context) -> Self {
        let binding = Binding::new(client, cx);
        Self {
            login: Login::admit(admission, &binding, cx),
            binding,
            barrier: Barrier::default(),
            router: cx.io.topology.is_cluster().then(Box::default),
            head: Head::New,
            wait: Wait::LoginCheck,
        }
    }

    #[inline]
    pub(super) fn binding(&self) -> &Binding {
        &self.binding
    }

    #[inline]
    pub(super) fn wait(&self) -> Wait {
        self.wait
    }

    #[inline]
    pub(super) fn has_rights(&self) -> bool {
        self.login.has_rights()
    }

    #[inline]
    pub(super) fn is_streaming(&self) -> bool {
        self.head == Head::Streaming
    }

    /// How many of the client's requests, or jobs, await their replies.
    #[inline]
    pub(super) fn in_flight(&self) -> usize {
        self.binding.fifo().len() + self.router.as_ref().map_or(0, |router| router.jobs())
    }

    /// Whether one of them may wait in the server for as long as it likes.
    #[inline]
    pub(super) fn may_be_blocked(&self) -> bool {
        self.binding.fifo().may_block() && !self.is_streaming()
            || self
                .router
                .as_ref()
                .is_some_and(|router| router.is_blocked())
    }

    pub(super) fn held(&self) -> usize {
        self.router.as_ref().map_or(0, |router| router.held())
    }

    pub(super) fn router(&self) -> Option<&Router> {
        self.router.as_deref()
    }

    #[inline]
    pub(super) fn dispatch(
        &mut self,
        input: Input<'_>,
        connection: &mut Connection,
        cx: &mut Context,
    ) -> Progress {
        loop {
            let (outcome, behaviour) = match self.head {
                Head::Answered => (Ok(Step::Done), Behaviour::Read),
                _ => self.decide(input, connection, cx),
            };
            let following = match outcome {
                Ok(Step::Done) if self.is_streaming() => return Progress::Stream,
                Ok(Step::Done) => 0,
                Ok(Step::DoneWith(following)) => following,
                Ok(Step::Reply(reply)) => {
                    self.answer(&reply, connection, cx);
                    0
                }
                Ok(Step::Pin) if self.head == Head::Pinning => return Progress::Pin,
                Ok(Step::Pin) => {
                    self.head = Head::Pinning;
                    continue;
                }
                Ok(Step::Replan) => continue,
                Err(Stop::Wait(wait)) => return self.hold(wait),
                // Its error must not overtake their replies.
                Err(Stop::Refused(_)) if self.in_flight() > 0 => return self.hold(Wait::Replies),
                Err(Stop::Refused(refusal)) => {
                    self.refuse(&refusal, behaviour, input, connection, cx);
                    0
                }
            };
            self.end_request(cx);
            return Progress::Done(following);
        }
    }

    #[inline]
    pub(super) fn hold(&mut self, wait: Wait) -> Progress {
        self.wait = wait;
        Progress::Wait
    }

    #[inline]
    fn end_request(&mut self, cx: &mut Context) {
        cx.io.counters.requests += 1;
        self.head = Head::New;
        self.login.end_request();
        self.barrier.end_request();
        self.binding.leave(cx);
    }

    #[inline]
    fn decide(
        &mut self,
        input: Input<'_>,
        connection: &mut Connection,
        cx: &mut Context,
    ) -> (Outcome, Behaviour) {
        let limits = &cx.io.settings.thresholds;
        let window = if self.binding.is_bulk() {
            limits.bulk_window
        } else {
            limits.window
        };
        if connection.unread() >= limits.unread {
            return (Err(Wait::Reader.into()), Behaviour::Read);
        }
        let is_router_busy =
            |router: &Router| !self.binding.fifo().is_empty() || router.is_busy(&cx.io);
        if self.in_flight() >= window || self.router.as_deref().is_some_and(is_router_busy) {
            return (Err(Wait::Replies.into()), Behaviour::Read);
        }
        let (request, following) = match input {
            Input::Whole(request, following) => (request, following),
            Input::Large(start) => (start, &[][..]),
            Input::Ambiguous => return (self.prepare_pin(b"", cx), Behaviour::Pin),
        };
        let (command, behaviour) = match (cx.commands.classify(request, &cx.io), self.head) {
            ((command, Behaviour::Unknown | Behaviour::UnknownClient), Head::Described(it)) => {
                (command, it)
            }
            (classified, _) => classified,
        };
        let has_lease = self.binding.current_lease().is_some();
        let situation = Situation {
            session: self.binding.session(),
            has_rights: self.has_rights(),
            has_lease,
            awaits_replies: self.in_flight() > 0,
            is_subscribed: self.router.as_ref().is_some_and(|it| it.is_subscribed()),
            is_paused: cx.server.is_paused(cx.io.now)
                && (has_lease || cx.links.side() < PAUSED_LEASES),
            is_large: request.len() > limits.shared_request,
        };
        let action = match self.head {
            Head::Pinning => Action::Pin,
            _ => plan(situation, command, behaviour, request, &cx.io.topology),
        };
        let outcome = match action {
            Action::Share => self.share(behaviour, request, cx),
            action => self.carry_out(action, behaviour, request, following, connection, cx),
        };
        (outcome, behaviour)
    }

    fn carry_out(
        &mut self,
        action: Action<'_>,
        behaviour: Behaviour,
        request: &[u8],
        following: &[u8],
        connection: &mut Connection,
        cx: &mut Context,
    ) -> Outcome {
        let binding = &mut self.binding;
        match action {
            Action::Share => self.share(behaviour, request, cx),
            Action::Lease => self.send_on_lease(behaviour, request, cx),
            Action::Transact => self.transact(request, following, cx),
            Action::Stream => self.start_stream(behaviour, cx),
            Action::Pin => self.prepare_pin(request, cx),
            Action::Defer => Err(Wait::Replies.into()),
            Action::Describe => self.describe(request, cx),
            Action::Label => naming::dispatch(behaviour, request, binding, cx),
            Action::LogIn => self.login.dispatch(behaviour, request, binding, cx),
            // No barrier can be made inside a transaction.
            Action::Wait if self.barrier.has_writes() && binding.session().is_in_multi() => {
                Ok(Step::Pin)
            }
            Action::Wait => {
                self.barrier.cover_wait(behaviour, binding, cx)?;
                self.send_on_lease(behaviour, request, cx)
            }
            Action::Urgent => self.send_urgent(request, cx),
            Action::Close => {
                match behaviour {
                    Behaviour::Quit => connection.reply(OK, &mut cx.io),
                    _ => tracing::warn!("closing a client that sent an HTTP request"),
                }
                connection.dismiss(&mut cx.io);
                Ok(Step::Done)
            }
            Action::Route(route) => {
                let router = self.router.get_or_insert_default();
                router.dispatch(route, behaviour, request, binding, connection, cx)
            }
            Action::Refuse(reason) => Err(unsupported(request, reason)),
        }
    }

    /// Gives a reply of the proxy's own, in its turn.
    fn answer(&mut self, reply: &[u8], connection: &mut Connection, cx: &mut Context) {
        match &mut self.router {
            Some(router) if router.jobs() > 0 => router.queue_reply(reply, cx),
            _ => connection.reply(reply, &mut cx.io),
        }
    }

    /// Every request that the proxy will not send comes here. It fails closed: what the client sent
    /// after the request runs only if it does not depend on the request.
    fn refuse(
        &mut self,
        refusal: &Refusal,
        behaviour: Behaviour,
        input: Input<'_>,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        let change = match input {
            Input::Whole(request, _) => Change::of(request),
            Input::Large(_) | Input::Ambiguous => None,
        };
        let is_survivable = match (refusal, change) {
            (Refusal::Revoked, _) => return connection.dismiss(&mut cx.io),
            // The rest of a large request cannot be skipped.
            _ if matches!(input, Input::Large(_)) => false,
            // A transaction that lacks one of its commands must not commit.
            _ if self.binding.session().is_in_multi() => self
                .router
                .as_mut()
                .map(|it| it.doom_transaction())
                .is_some(),
            // The server has refused it, as it would have directly.
            (Refusal::Server(_), Some(Change::Select(_) | Change::Hello { .. })) => true,
            (Refusal::Unsupported(_), None | Some(Change::Mode | Change::Subscription(_))) => true,
            (Refusal::Unsupported(_), Some(Change::Hello { login: None, .. })) => true,
            _ => stands_alone(behaviour),
        };
        connection.reply(&refusal.to_reply(), &mut cx.io);
        if !is_survivable {
            connection.dismiss(&mut cx.io);
        }
    }

    /// Sends a request that any link of the client's pool can take.
    #[inline]
    fn share(&mut self, behaviour: Behaviour, request: &[u8], cx: &mut Context) -> Outcome {
        let traffic = Traffic {
            size: request.len(),
            has_script: behaviour == Behaviour::Script,
        };
        let link = self.binding.ordinary_link(traffic, cx)?;
        if matches!(behaviour, Behaviour::Write | Behaviour::Script) {
            self.barrier.note_write(cx);
        }
        self.binding.send(link, request, None, cx);
        Ok(Step::Done)
    }

    fn send_on_lease(&mut self, behaviour: Behaviour, request: &[u8], cx: &mut Context) -> Outcome {
        let note = match behaviour {
            Behaviour::Pause => {
                let millis = Arguments::new(request).nth(2).and_then(parse_integer);
                let millis = millis.and_then(|it| it.try_into().ok()).unwrap_or(0);
                Some(Note::Pause(Some(Duration::from_millis(millis))))
            }
            Behaviour::Unpause => Some(Note::Pause(None)),
            _ => Change::of(request).map(Note::Change),
        };
        self.lease_and_send(behaviour, request, note, cx)
    }

    fn lease_and_send(
        &mut self,
        behaviour: Behaviour,
        request: &[u8],
        note: Option<Note>,
        cx: &mut Context,
    ) -> Outcome {
        use Behaviour::*;
        let link = self.binding.lease(cx.io.topology.home(), cx)?;
        if !self.binding.name().is_empty() {
            self.binding.keep_lease(cx);
        }
        if matches!(behaviour, Write | Script | Block) {
            self.barrier.note_write(cx);
        }
        self.binding.send(link, request, note, cx);
        if matches!(behaviour, Block | Apart | Urgent | Wait | WaitAof) {
            self.binding.mark_blocking();
        }
        Ok(Step::Done)
    }

    fn start_stream(&mut self, behaviour: Behaviour, cx: &mut Context) -> Outcome {
        let note = (behaviour == Behaviour::Watch).then_some(Note::Change(Change::Watch));
        self.lease_and_send(behaviour, &[], note, cx)?;
        self.head = Head::Streaming;
        Ok(Step::Done)
    }

    /// Returns whether the lease has room for more of a large request.
    pub(super) fn can_stream(&mut self, cx: &mut Context) -> bool {
        let (client, lease) = (self.binding.client(), self.binding.current_lease());
        self.wait = Wait::Link;
        lease.is_some_and(|id| cx.pools.when_ready(client, &cx.links[id], &cx.io).is_ok())
    }

    /// Passes on the next part of a large request.
    pub(super) fn stream(&mut self, bytes: &[u8], is_last: bool, cx: &mut Context) {
        if let Some(lease) = self.binding.current_lease() {
            cx.links[lease].write(bytes, &mut cx.io);
        }
        if is_last {
            self.end_request(cx);
        }
    }

    /// Shares a transaction that has arrived whole. Even if the server refuses `MULTI`, none of its
    /// commands harms a lane.
    fn transact(&mut self, multi: &[u8], following: &[u8], cx: &mut Context) -> Outcome {
        let room = cx.io.settings.thresholds.shared_request - multi.len();
        let Some((length, count, worst)) =
            measure_transaction(&following[..following.len().min(room)], cx)
        else {
            return self.send_on_lease(Behaviour::Multi, multi, cx);
        };
        let traffic = Traffic {
            size: multi.len() + length,
            has_script: worst == Behaviour::Script,
        };
        let link = self.binding.ordinary_link(traffic, cx)?;
        if worst != Behaviour::Read {
            self.barrier.note_write(cx);
        }
        self.binding.send(link, multi, None, cx);
        self.binding.send(link, &following[..length], None, cx);
        (1..count).for_each(|_| self.binding.send(link, &[], None, cx));
        cx.io.counters.requests += count;
        Ok(Step::DoneWith(length))
    }

    fn send_urgent(&mut self, request: &[u8], cx: &mut Context) -> Outcome {
        if !self.binding.is_visiting() && !self.binding.release_lease(cx) {
            return self.send_on_lease(Behaviour::Urgent, request, cx);
        }
        let identity = self.binding.session().identity().after(&Change::Select(0));
        self.binding.visit(identity, cx);
        let link = self.binding.lease(cx.io.topology.home(), cx)?;
        self.binding.send(link, request, Some(Note::Urgent), cx);
        Err(Wait::Answer.into())
    }

    /// Asks the server about a command, with the control login if there is one.
    fn describe(&mut self, request: &[u8], cx: &mut Context) -> Outcome {
        if let Some(login) = cx.io.settings.control_login.clone() {
            let identity = Identity::default().after(&Change::Auth(login));
            self.binding.visit(identity, cx);
        }
        let link = match self.binding.main_lane(cx) {
            Ok(link) => link,
            Err(Stop::Refused(refusal))
                if self.router.is_none() || !matches!(refusal, Refusal::NoLink(_)) =>
            {
                tracing::debug!("cannot ask the server about a command: {refusal:?}");
                // The server can still judge the command, on a link that is the client's own.
                self.binding.leave(cx);
                self.head = Head::Described(Behaviour::Pin);
                return Ok(Step::Replan);
            }
            Err(stop) => return Err(stop),
        };
        let name = full_name(request).unwrap_or_default();
        let question = command(&[b"COMMAND", b"INFO", &name]);
        self.binding
            .send(link, &question, Some(Note::Describe(name)), cx);
        Err(Wait::Answer.into())
    }

    /// Gets a link ready for the client to be pinned to.
    fn prepare_pin(&mut self, request: &[u8], cx: &mut Context) -> Outcome {
        if self.router.is_some() {
            return Err(unsupported(request, NEEDS_PIN));
        }
        if self.in_flight() > 0 {
            return Err(Wait::Replies.into());
        }
        self.head = Head::Pinning;
        self.binding.leave(cx);
        let link = self.binding.lease(cx.io.topology.home(), cx)?;
        self.barrier.cover_pin(link, &mut self.binding, cx)?;
        Ok(Step::Pin)
    }

    /// Carries on with the client's jobs, when it has been woken.
    #[inline]
    pub(super) fn resume_jobs(&mut self, connection: &mut Connection, cx: &mut Context) {
        if let Some(router) = &mut self.router {
            router.send_waiting(0, &mut self.binding, connection, cx);
        }
    }

    /// Lets go of what the client no longer needs, when dispatching has stopped.
    #[inline]
    pub(super) fn settle(&mut self, cx: &mut Context) {
        if let Some(router) = &mut self.router {
            router.close_unused_feeds(self.wait, cx);
        }
        if self.wait == Wait::Request && !self.router().is_some_and(Router::has_waiting_jobs) {
            self.binding.forget_failures();
            if self.in_flight() == 0 {
                self.binding.release_lease(cx);
            }
        }
    }

    /// Tells the server that a blocked client has left, since only the server knows whether to answer
    /// it or to unblock it. Returns whether the client must be pinned for that.
    pub(super) fn pass_on_half_close(&mut self, cx: &mut Context) -> bool {
        match &self.router {
            Some(router) => router.pass_on_half_close(self.binding.client(), cx),
            None => return true,
        }
        false
    }

    #[inline]
    pub(super) fn handle_piece(
        &mut self,
        link: LinkId,
        purpose: Purpose,
        piece: Piece<'_>,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        if piece.is_too_deep {
            tracing::warn!("closing a client whose reply nests deeper than --max-nesting");
            let error = "ERR rdmux will not pass on a reply that nests deeper than --max-nesting";
            return match piece.is_first() && self.router.is_none() {
                true => connection.dismiss_with(error, &mut cx.io),
                false => connection.dismiss(&mut cx.io),
            };
        }
        let note = self.binding.note_piece(piece, purpose, cx);
        let limit = match purpose {
            Purpose::Forward => {
                connection.reply(piece.bytes, &mut cx.io);
                return self.check_stream(piece, connection, cx);
            }
            Purpose::Job(number) => {
                let router = self.router.get_or_insert_default();
                return router.handle_piece(link, number, piece, &mut self.binding, connection, cx);
            }
            Purpose::Tracked => {
                connection.reply(piece.bytes, &mut cx.io);
                GLIMPSE
            }
            Purpose::Private => MAX_PRIVATE_REPLY,
        };
        if let (Some(reply), Some(note)) = (cx.links[link].incoming().gather(piece, limit), note) {
            self.handle_note(note, link, &reply, connection, cx);
            cx.io.woken.push(connection.id());
        }
        self.check_stream(piece, connection, cx);
    }

    /// A reply to half a request is the server's refusal of it. The rest must reach no link.
    #[inline]
    fn check_stream(&mut self, piece: Piece<'_>, connection: &mut Connection, cx: &mut Context) {
        if piece.is_last && self.is_streaming() {
            self.binding.close_lease(cx);
            connection.dismiss(&mut cx.io);
        }
    }

    /// `reply` is only a glimpse if it has been forwarded.
    fn handle_note(
        &mut self,
        note: Note,
        link: LinkId,
        reply: &[u8],
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        let binding = &mut self.binding;
        match (note, is_error(reply)) {
            (Note::Change(change), _) => binding.apply(&change, reply, cx),
            (Note::Switch(change, name), false) => {
                binding.apply(&change, reply, cx);
                if let Some(name) = name {
                    binding.set_label(Label::Name, &name, cx);
                }
                self.login.handle_switch();
                self.head = Head::Answered;
            }
            (Note::Switch(..), true) => self.head = Head::Answered,
            (Note::Label(label, value), false) => binding.set_label(label, &value, cx),
            (Note::Pause(Some(duration)), false) => cx.server.pause(duration, cx.io.now),
            (Note::Pause(None), false) => cx.server.unpause(),
            (Note::Label(..) | Note::Pause(_), true) => {}
            (Note::Urgent, _) => {
                binding.end_lease(cx);
                self.head = Head::Answered;
            }
            (Note::GetName, false) => connection.reply(&naming::own_name(binding), &mut cx.io),
            (Note::GetName, true) => connection.reply(reply, &mut cx.io),
            (Note::Barrier(probe), _) => self.barrier.handle_reply(probe, link, reply),
            (Note::Describe(name), _) => {
                binding.leave(cx);
                self.head = Head::Described(cx.commands.learn(name, reply, cx.io.now));
            }
        }
        if self.wait == Wait::Answer && self.binding.fifo().is_empty() {
            self.wait = Wait::Turn;
        }
    }

    pub(super) fn handle_feed_piece(
        &mut self,
        link: LinkId,
        piece: Piece<'_>,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        let router = self.router.get_or_insert_default();
        if let Some(is_answered) = router.handle_feed_piece(link, piece, connection, cx) {
            self.wait = Wait::Turn;
            if is_answered {
                self.head = Head::Answered;
            }
            cx.io.woken.push(connection.id());
        }
    }

    pub(super) fn handle_answer(
        &mut self,
        answer: Answer,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        if let (Some(router), true) = (&mut self.router, self.login.is_resetting()) {
            router.reset(cx);
        }
        let verdict = match answer {
            Ok(reply) => self.login.handle_answer(reply, &mut self.binding, cx),
            Err(error) => Verdict::Close(Some(error.to_string())),
        };
        match verdict {
            Verdict::Pending => return,
            Verdict::Proceed => {}
            Verdict::Reply(reply) => {
                connection.reply(&reply, &mut cx.io);
                self.head = Head::Answered;
            }
            Verdict::Close(Some(error)) => connection.dismiss_with(&error, &mut cx.io),
            Verdict::Close(None) => connection.dismiss(&mut cx.io),
        }
        self.wait = Wait::Turn;
        cx.io.woken.push(connection.id());
    }

    /// Deals with the end of the client's lease or feed.
    pub(super) fn handle_own_link_lost(
        &mut self,
        link: &Link,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        let is_fatal = match (link.role(), &mut self.router) {
            (Role::Feed(..), Some(router)) => router.handle_feed_lost(link.id(), cx),
            (role, router) => {
                self.binding.take_lease();
                // In a cluster, a watch that was on it is found to be lost at EXEC.
                matches!(role, Role::Lease { is_kept: true, .. })
                    || router.is_none() && self.binding.session().is_in_transaction()
            }
        };
        if is_fatal {
            connection.dismiss(&mut cx.io);
        }
        cx.io.woken.push(connection.id());
    }

    /// Deals with a reply that will never come.
    ///
    /// The command may have run, so it is neither sent again nor reported to have failed. The client
    /// is closed, as a direct connection would have been. In a cluster that would take its other
    /// slots down too, so there it is told just that.
    pub(super) fn handle_reply_lost(
        &mut self,
        link: &Link,
        taker: Taker,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        match (taker, &mut self.router) {
            (Taker::Client(_, Purpose::Job(number)), Some(router)) => {
                router.handle_job_lost(link, number, &mut self.binding, connection, cx);
            }
            _ => connection.dismiss(&mut cx.io),
        }
    }

    /// Gives up the client's links and jobs, once nothing more of its is to run.
    pub(super) fn abandon(&mut self, cx: &mut Context) {
        // A client that is closing has stopped following its replies, which may have left state.
        if self.in_flight() > 0 || !self.binding.end_lease(cx) {
            self.binding.close_lease(cx);
        }
        if let Some(router) = &mut self.router {
            router.reset(cx);
        }
        cx.auth.forget(self.binding.client());
    }

    /// Leaves the client's pools. Returns what a relay needs to take over from here.
    pub(super) fn dissolve(mut self, cx: &mut Context) -> Handover {
        Handover {
            lease: self.binding.take_lease(),
            is_asked_for: self.head == Head::Pinning,
            uncovered: self.barrier.uncovered(),
            session: self.binding.dissolve(cx),
        }
    }
}

#[derive(Debug)]
pub(super) struct Handover {
    pub(super) lease: Option<LinkId>,
    /// Whether the head request needs a pin. Otherwise the client has ended its input.
    pub(super) is_asked_for: bool,
    pub(super) session: Session,
    pub(super) uncovered: Option<Uncovered>,
}

/// If `input` starts with the rest of a transaction that can be shared, returns its length, its count
/// of commands, and the behaviour of the most demanding.
fn measure_transaction(input: &[u8], cx: &Context) -> Option<(usize, u64, Behaviour)> {
    let (mut used, mut count, mut worst) = (0, 0, Behaviour::Read);
    loop {
        let rest = &input[used..];
        let scanned = RequestScanner::default().scan(rest, &cx.io.settings.request_limits);
        let Ok(Some(Request::Array(length))) = scanned else {
            return None;
        };
        (used, count) = (used + length, count + 1);
        match cx.commands.classify(&rest[..length], &cx.io).1 {
            Behaviour::Read => {}
            Behaviour::Write if worst == Behaviour::Script => {}
            behaviour @ (Behaviour::Write | Behaviour::Script) => worst = behaviour,
            // Even an EXEC that the server refuses ends the transaction.
            Behaviour::Exec => return Some((used, count, worst)),
            _ => return None,
        }
    }
}
