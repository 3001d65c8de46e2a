//! Deciding when each of a client's requests goes, waits or is refused.

mod actions;
mod backpressure;
mod cached;
mod pause;
mod pushes;
mod replies;

use rdmux_protocol::command::{Behaviour, Command, Routing};
use rdmux_protocol::session::Change;

use backpressure::{PausedLinks, backlog_limit};

use super::login::Login;
use super::shared::MustPin;
use crate::binding::{Binding, Fate};
use crate::cache::{Read, Reader};
use crate::client::relay::Handover;
use crate::cluster::Router;
use crate::context::Context;
use crate::driver::joins::{Publisher, TICK};
use crate::driver::unreported::Suspension;
use crate::driver::{Admission, ReadFrom, Time};
use crate::io::{Io, Outcome, Refusal, Step, Stop, TIMED_OUT, Wait};
use crate::pubsub::Subscriber;
use crate::replies::{Connection, Replies};
use crate::routing::{Action, ClusterAction, Restriction, Situation, plan, replicas, stands_alone};

/// During `CLIENT PAUSE`, writes wait on leases. They take none once there are this many side
/// links, since every client may want one at once.
const PAUSED_LEASES: usize = 16;

/// The *head* request is the one at the front of the client's input. It stays
/// there until it has been sent or answered, and is dispatched again each time the client is woken.
#[derive(Debug)]
pub(crate) struct Dispatcher {
    binding: Binding,
    login: Login,
    /// One link can serve all of its requests, so that they can be streamed or relayed. In a cluster none can.
    has_one_server: bool,
    /// Only once it has sent a request for the nodes of a cluster.
    router: Option<Box<Router>>,
    /// Only once it has used a feed.
    subscriber: Option<Box<Subscriber>>,
    head: Head,
    wait: Wait,
    paused_links: PausedLinks,
    is_remote: bool,
    publisher: Publisher,
    reader: Reader,
    suspension: Option<Suspension>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Head {
    New,
    /// The server has been sent `COMMAND INFO` about its command. If the command is still unknown,
    /// it is taken to have this behaviour.
    Described(Behaviour),
    /// It needs a lease, being large, a paused write or the start of a transaction. But the server
    /// no longer accepts the client's login, so no lease can be opened, and it goes on a lane. The
    /// time is when that was found, or when part of the transaction last came.
    Unleased(Time),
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
    /// Wait for the whole of the head request, however large it is.
    Rescan,
    /// Stop until the client is woken.
    Wait,
    /// Hand the client and its input to a relay.
    Pin,
}

impl Dispatcher {
    pub(super) fn new(connection: Connection, admission: Admission, cx: &mut Context) -> Self {
        let binding = Binding::new(connection, cx);
        let mut login = Login::new(admission);
        Self {
            wait: login.admit(&binding, cx).unwrap_or(Wait::Request),
            login,
            binding,
            has_one_server: !cx.io.topology.is_cluster(),
            router: None,
            subscriber: None,
            head: Head::New,
            paused_links: PausedLinks::default(),
            is_remote: admission != Admission::Local,
            publisher: Publisher::default(),
            reader: Reader::default(),
            suspension: None,
        }
    }

    pub(crate) fn connection(&self) -> &Connection {
        self.replies().connection()
    }

    pub(crate) fn connection_mut(&mut self) -> &mut Connection {
        self.binding.connection()
    }

    /// Has the client closed once the replies that have come are written, with this error as the last.
    pub(super) fn close(&mut self, error: Option<&str>, io: &mut Io) {
        match error {
            Some(error) => self.connection_mut().close_with_error(error, io),
            None => self.connection_mut().close_after_flush(io),
        }
    }

    pub(super) fn binding(&self) -> &Binding {
        &self.binding
    }

    pub(super) fn wait(&self) -> Wait {
        self.wait
    }

    pub(super) fn is_authenticated(&self) -> bool {
        self.login.is_authenticated()
    }

    pub(super) fn is_streaming(&self) -> bool {
        self.head == Head::Streaming
    }

    #[inline]
    pub(super) fn may_stream(&self) -> bool {
        // The proxy itself answers a RESP2 subscriber.
        self.is_authenticated()
            && self.has_one_server
            && !matches!(self.head, Head::Unleased(_))
            && (!self.is_subscribed() || self.binding.session().identity().is_resp3)
    }

    fn may_pin(&self) -> bool {
        self.is_authenticated() && self.has_one_server && !self.is_subscribed()
    }

    /// Whether nothing more can be done until the client reads.
    pub(super) fn awaits_reader(&self) -> bool {
        self.wait == Wait::Reader || !self.paused_links.is_empty()
    }

    /// Whether it has had to show that it may come in, and has failed to.
    pub(super) fn is_stranger(&self) -> bool {
        self.login.is_stranger()
    }

    pub(super) fn is_admitting(&self) -> bool {
        self.login.is_admitting()
    }

    pub(crate) fn replies(&self) -> &Replies {
        self.binding.replies()
    }

    /// Whether one of its requests may wait in the server for as long as it likes.
    pub(super) fn may_be_blocked(&self) -> bool {
        self.replies().blocked_on().is_some() && !self.is_streaming()
    }

    #[inline]
    pub(super) fn note_input(&mut self, bytes: usize, io: &Io) {
        self.reader.note_input(bytes, io);
    }

    pub(super) fn flush(&mut self, io: &mut Io) {
        self.resume_cache();
        self.binding.replies_mut().flush(io);
    }

    /// Whether one of its jobs waits for a link, or for a pause to end.
    fn has_held_up_job(&self) -> bool {
        self.router.as_ref().is_some_and(|it| it.is_held_up())
    }

    #[inline]
    pub(super) fn dispatch(&mut self, input: Input<'_>, cx: &mut Context) -> Progress {
        use Behaviour::{Multi, Read, Script, Write};
        loop {
            let (outcome, behaviour) = match self.head {
                Head::Answered => (Ok(Step::Done), Read),
                _ => self.decide(input, cx),
            };
            let following = match self.binding.timeouts().in_time(outcome, cx) {
                Ok(Step::Done) if self.is_streaming() => return Progress::Stream,
                Ok(Step::Done) => 0,
                Ok(Step::DoneWith(following)) => following,
                Ok(Step::Reply(reply)) => {
                    self.binding.answer(&reply, &mut cx.io);
                    0
                }
                Ok(Step::Pin) if self.head == Head::Pinning => return Progress::Pin,
                Ok(Step::Pin) => {
                    self.head = Head::Pinning;
                    continue;
                }
                Ok(Step::Replan) => continue,
                Err(Stop::Wait(wait @ (Wait::Reader | Wait::Replies | Wait::Resume))) => {
                    self.restart_timeout();
                    return self.hold(wait);
                }
                Err(Stop::Wait(wait)) => return self.hold(wait),
                Err(Stop::Refused(Refusal::Revoked))
                    if !matches!(self.head, Head::Unleased(_) | Head::Pinning)
                        && matches!(behaviour, Read | Write | Script | Multi) =>
                {
                    self.head = Head::Unleased(cx.io.now);
                    match input {
                        Input::Large(_) => return Progress::Rescan,
                        _ => continue,
                    }
                }
                // The error must not overtake the replies to earlier requests.
                Err(Stop::Refused(_)) if !self.replies().is_empty() => {
                    return self.hold(Wait::Replies);
                }
                Err(Stop::Refused(refusal)) => {
                    self.refuse(&refusal, behaviour, input, cx);
                    0
                }
            };
            self.end_request(cx);
            return Progress::Done(following);
        }
    }

    pub(super) fn hold(&mut self, wait: Wait) -> Progress {
        self.wait = wait;
        Progress::Wait
    }

    #[inline(always)]
    fn end_request(&mut self, cx: &mut Context) {
        self.binding.end_request(&mut cx.io);
        self.head = Head::New;
        self.login.end_request();
        self.publisher.end_request();
        self.reader.end_request();
        if let Some(router) = &mut self.router {
            router.end_request();
        }
        self.restart_timeout();
        self.binding.end_visit(cx);
    }

    /// Gives the next wait for a link the whole of `--request-timeout`, unless jobs are still in an earlier one.
    fn restart_timeout(&mut self) {
        if !self.has_held_up_job() {
            self.binding.timeouts().end_wait();
        }
    }

    #[inline]
    fn decide(&mut self, input: Input<'_>, cx: &mut Context) -> (Outcome, Behaviour) {
        if let Err(wait) = self.check_anchor(cx) {
            // This wait can time out, and what may follow the refusal depends on the request.
            return (Err(wait.into()), behaviour_of(input, cx));
        }
        if cx.io.is_paused
            && let Some(wait) = self.wait_in_pause(input)
        {
            return (Err(wait.into()), Behaviour::Unknown);
        }
        if let Err(stop) = self.login.readmit(&self.binding, cx) {
            return (Err(stop), Behaviour::Unknown);
        }
        if self.connection().unread() >= backlog_limit(cx) {
            return (Err(Wait::Reader.into()), Behaviour::Unknown);
        }
        let (in_flight, limits) = (self.replies().len(), &cx.io.settings.thresholds);
        if self.replies().is_amid_message() || !self.binding.window().admit(in_flight, limits) {
            return (Err(Wait::Replies.into()), Behaviour::Unknown);
        }
        let (request, following) = match input {
            Input::Whole(request, following) => (request, following),
            Input::Large(start) => (start, &[][..]),
            Input::Ambiguous => return (self.prepare_pin(b"", cx), Behaviour::Pin),
        };
        if (self.publisher).must_wait(request, &cx.io.settings.commons.joins) {
            (cx.io.timers).wake_at(self.binding.client(), cx.io.now + TICK);
            return (Err(Wait::Delay.into()), Behaviour::Unknown);
        }
        let (command, mut behaviour) =
            (cx.commands).classify(request, &cx.io.settings, &cx.io.topology);
        if let (Behaviour::Unknown | Behaviour::UnknownClient, Head::Described(it)) =
            (behaviour, self.head)
        {
            behaviour = it;
        }
        (self.binding).begin_request(|id| cx.io.tally.stamp(id, command, request, cx.io.now));
        self.note_command(command, request, &cx.io);
        if self.login.forbids(behaviour) {
            return (Err(Refusal::Revoked.into()), behaviour);
        }
        let limits = &cx.io.settings.thresholds;
        let has_lease = self.binding.current_lease().is_some();
        let may_lease = !matches!(self.head, Head::Unleased(_));
        let awaits_feed = self.replies().feed().is_some();
        let situation = Situation {
            session: self.binding.session(),
            is_authenticated: self.is_authenticated(),
            has_lease,
            awaits_replies: in_flight > 0 && !awaits_feed,
            is_subscribed: self.is_subscribed(),
            shares_subscriptions: cx.io.settings.share_subscriptions,
            may_use_replica: cx.io.settings.read_from != ReadFrom::Primary
                && !self.binding.session().is_in_transaction()
                && !self.binding.is_pinned()
                && replicas::may_serve(command, behaviour, request),
            has_sentinel: cx.io.settings.sentinel_service.is_some(),
            is_paused: cx.server.is_paused(cx.io.now)
                && may_lease
                && (has_lease || cx.links.side() < PAUSED_LEASES),
            is_large: (matches!(input, Input::Large(_)) || request.len() > limits.shared_request)
                && may_lease,
            is_restricted: command.routing() != Routing::ByKey
                && self.is_remote
                && Restriction::of(request).is_some(),
        };
        let action = match self.head {
            Head::Pinning => Action::Pin,
            _ if cx.server.has_blind_users() && self.needs_one_link(behaviour, cx) => {
                if self.login.is_adrift() {
                    return (Err(Refusal::Unverifiable.into()), behaviour);
                }
                Action::Pin
            }
            _ if command.routing() == Routing::OneNode
                && self.may_pin()
                && cx.aliases.is_named_in(request) =>
            {
                Action::Pin
            }
            _ => plan(situation, command, behaviour, request, &cx.io.topology),
        };
        if cx.cache.is_on()
            && behaviour == Behaviour::Read
            && let Some(read) = Read::of(command, request)
            && matches!(
                action,
                Action::Share | Action::Cluster(ClusterAction::Jobs(_, false))
            )
            && let Some(outcome) = self.consult_cache(read, following, cx)
        {
            return (outcome, behaviour);
        }
        let outcome = match action {
            // Nothing else may overtake the answers that a feed owes.
            _ if awaits_feed && action != Action::Feed => Err(Wait::Replies.into()),
            Action::Share => self.share(behaviour, request, cx),
            Action::Cluster(action) => self.route(action, behaviour, request, cx),
            action => self.carry_out(action, behaviour, request, following, cx),
        };
        (outcome, behaviour)
    }

    /// Notes what a request, which is about to go, means for other clients and later servers.
    #[inline]
    fn note_command(&mut self, command: &Command, request: &[u8], io: &Io) {
        self.suspend_cache_for(command, io);
        if command.has_script_text() && self.has_one_server && self.is_authenticated() {
            io.note_script(request, self.binding.session());
        }
    }

    /// Holds or closes the client, if the link that stood for its connection has been lost.
    #[inline]
    fn check_anchor(&mut self, cx: &mut Context) -> Result<(), Wait> {
        match self.binding.poll_fate(cx) {
            Fate::GoesOn => Ok(()),
            Fate::Waits(wait) => Err(wait),
            Fate::Ends => {
                self.close(None, &mut cx.io);
                Err(Wait::Turn)
            }
        }
    }

    /// Whether the request must pin the client, since its user is [blind](crate::links::signature), or its next one
    /// may be.
    fn needs_one_link(&self, behaviour: Behaviour, cx: &Context) -> bool {
        use Behaviour::*;
        let is_at_risk = match behaviour {
            Auth | Hello | Select | Quit | Http => false,
            Reset => self.binding.anchor().has_used_server() && !self.login.is_adrift(),
            _ => cx.links.permissions(self.binding.pool()).is_blind(),
        };
        is_at_risk && self.may_pin() && cx.server.may_move(&cx.io)
    }

    /// Every request that the proxy will not send comes here. It fails closed: what the client sent
    /// after the request runs only if it does not depend on the request.
    fn refuse(
        &mut self,
        refusal: &Refusal,
        behaviour: Behaviour,
        input: Input<'_>,
        cx: &mut Context,
    ) {
        let change = match input {
            Input::Whole(request, _) => Change::of(request),
            Input::Large(_) | Input::Ambiguous => None,
        };
        let is_survivable = match (refusal, change) {
            (Refusal::Unreachable(_), _) => {
                return self.close(None, &mut cx.io);
            }
            (Refusal::Unverifiable, _) => false,
            // The rest of a large request cannot be skipped.
            _ if matches!(input, Input::Large(_)) => false,
            // The client would take its transaction to have ended, and go on queueing unawares.
            (Refusal::NoLink(_), Some(Change::Exec | Change::Discard)) => false,
            // A transaction that lacks one of its commands must not commit.
            _ if self.binding.session().is_in_multi() => match &mut self.router {
                Some(router) => {
                    router.mark_transaction_dirty();
                    true
                }
                None => false,
            },
            // The server has refused it, as it would have directly.
            (Refusal::Server(_), Some(Change::Select(_) | Change::Hello { .. })) => true,
            (Refusal::Unsupported(_), None | Some(Change::Mode | Change::Subscription(_))) => true,
            // The client must have the chance to log in again.
            (Refusal::Revoked, None | Some(Change::Mode | Change::Subscription(_))) => {
                matches!(input, Input::Whole(..))
            }
            (Refusal::Revoked, Some(Change::Unwatch)) => {
                !self.binding.session().is_in_transaction()
            }
            (Refusal::Revoked, Some(Change::Watch)) => {
                self.login.note_refused_watch();
                true
            }
            (
                Refusal::Unsupported(_) | Refusal::Revoked,
                Some(Change::Hello { login: None, .. }),
            ) => true,
            _ => stands_alone(behaviour),
        };
        self.binding.answer(&refusal.to_reply(), &mut cx.io);
        if !is_survivable {
            self.close(None, &mut cx.io);
        }
    }

    /// Carries on with the client's jobs or its barrier, when it has been woken.
    #[inline]
    pub(super) fn resume(&mut self, cx: &mut Context) {
        if !self.paused_links.is_empty() {
            let limit = self.unread_limit(cx);
            (self.paused_links).resume_drained(limit, self.binding.replies(), cx);
        }
        if self.wait == Wait::Resume {
            self.wait = self.login.admit(&self.binding, cx).unwrap_or(Wait::Turn);
        }
        if self.check_anchor(cx).is_err() {
            return;
        }

        if self.wait == Wait::Answer && self.binding.bypass_barrier(cx) {
            self.wait = Wait::Turn;
        }
        if let Some(router) = &mut self.router {
            router.send_waiting(&mut self.binding, cx);
        }
    }

    /// Lets go of what the client no longer needs, when dispatching has stopped.
    #[inline]
    pub(super) fn release_unused(&mut self, cx: &mut Context) {
        self.binding.replies_mut().end_pipeline();
        // A request that is held up may have opened a feed that it has yet to use.
        if !matches!(
            self.wait,
            Wait::Link | Wait::Memory | Wait::Reader | Wait::Turn
        ) {
            self.binding.own_feeds_mut().release_unused(cx);
        }

        if matches!(self.wait, Wait::Request | Wait::Resume) && !self.has_held_up_job() {
            self.binding.end_wait();
            if self.replies().is_empty() {
                self.binding.release_lease(cx);
            }
        }
    }

    /// Closes the client if it has waited for the check of its login beyond `--request-timeout`.
    pub(super) fn close_if_check_is_overdue(&mut self, cx: &mut Context) {
        let is_waiting = self.wait == Wait::LoginCheck && !cx.checker.is_holding_answers();
        if is_waiting && !self.connection().is_closing() && self.binding.timeouts().is_overdue(cx) {
            self.close(Some(TIMED_OUT), &mut cx.io);
        }
    }

    /// Tells the server that a blocked client has ended its input, since only the server knows
    /// whether to answer it or to unblock it.
    pub(super) fn pass_on_half_close(&mut self, cx: &mut Context) -> Result<(), MustPin> {
        if self.has_one_server {
            return Err(MustPin);
        } else if let Some(link) = self.replies().blocked_on()
            && !cx.links[link].shut_down(&mut cx.io)
        {
            cx.links.await_change(self.binding.client());
        }
        Ok(())
    }

    /// Gives up the client's links and jobs, once none of its remaining requests is to run.
    pub(super) fn abandon(&mut self, cx: &mut Context) {
        self.paused_links.resume_all(cx);
        // A client that is closing has stopped following its replies, which may have left state.
        if !self.replies().is_empty() || !self.binding.end_lease(cx) {
            self.binding.close_lease(cx);
        }
        self.leave_feeds(cx);
        cx.checker.forget(self.binding.client());
    }

    /// Whether the head request needs a pin. A client is also pinned when it has ended its input, or another has
    /// named it.
    pub(super) fn is_pinning(&self) -> bool {
        self.head == Head::Pinning
    }

    /// Leaves the client's pools. If it has a lease, also returns what a relay needs to take over from here.
    pub(super) fn into_handover(mut self, cx: &mut Context) -> (Connection, Option<Handover>) {
        self.leave_feeds(cx);
        let (lease, name) = (self.binding.take_lease(), self.binding.name().into());
        let lease = lease.map(|it| (it, self.binding.writes().cover_of(it, cx)));
        let is_write_left_behind = self.binding.writes().is_left_behind();
        let (connection, session) = self.binding.into_parts(cx);
        let handover = lease.map(|(link, cover)| Handover {
            link,
            session,
            name,
            cover,
            is_write_left_behind,
            is_remote: self.is_remote,
            admission: None,
        });
        (connection, handover)
    }
}

#[cold]
fn behaviour_of(input: Input<'_>, cx: &Context) -> Behaviour {
    match input {
        Input::Whole(request, _) => {
            cx.commands
                .classify(request, &cx.io.settings, &cx.io.topology)
                .1
        }
        Input::Large(_) | Input::Ambiguous => Behaviour::Unknown,
    }
}
