//! Carrying out the plan for the head request.

use std::time::Duration;

use rdmux_protocol::command::{Behaviour, Command};
use rdmux_protocol::resp::{Arguments, parse_integer};
use rdmux_protocol::session::{Change, Identity};

use super::{Dispatcher, Head, Progress};
use crate::binding::{Cover, LEFT_BEHIND, Traffic};
use crate::client::lookahead::Lookahead;
use crate::client::naming;
use crate::context::Context;
use crate::driver::{LinkId, ReadFrom};
use crate::io::{Outcome, Refusal, Step, Stop, TIMED_OUT, Wait, unsupported};
use crate::replies::Note;
use crate::resp::{OK, command, printable_name, requests};
use crate::routing::facade::{self, Facade};
use crate::routing::{Action, ClusterAction, NEEDS_PIN, full_name};

/// A client that has sent no more of a transaction for this long is taken to be waiting for replies.
const MAX_TRANSACTION_GAP: Duration = Duration::from_millis(250);

impl Dispatcher {
    pub(super) fn carry_out(
        &mut self,
        action: Action<'_>,
        behaviour: Behaviour,
        request: &[u8],
        following: &[u8],
        cx: &mut Context,
    ) -> Outcome {
        let binding = &mut self.binding;
        match action {
            Action::Share => self.share(behaviour, request, cx),
            Action::Read => self.read_from_replica(request, cx),
            Action::Sentinel => {
                let service = cx.io.settings.sentinel_service.as_deref();
                let facade = Facade::new(binding.client(), binding.session(), &cx.io);
                let reply = facade::sentinel::reply(request, service.unwrap_or_default(), facade);
                Ok(Step::Reply(reply.into_bytes().into()))
            }
            Action::Lease => self.send_on_lease(behaviour, request, cx),
            Action::Transact => self.transact(request, following, cx),
            Action::Stream => self.start_stream(behaviour, cx),
            Action::Pin => self.prepare_pin(request, cx),
            Action::Defer => Err(Wait::Replies.into()),
            Action::Describe => self.describe(request, cx),
            Action::Label => naming::dispatch(behaviour, request, binding, cx),
            Action::LogIn => self.login.dispatch(behaviour, request, binding, cx),
            Action::Wait if binding.session().is_in_multi() => {
                // No barrier can be made inside a transaction.
                match binding.current_lease().is_some_and(|it| {
                    binding.writes().cover_of(it, cx) >= Cover::needed_by(behaviour)
                        && !binding.writes().is_left_behind()
                }) {
                    true => self.send_on_lease(behaviour, request, cx),
                    false => Ok(Step::Pin),
                }
            }
            Action::Wait => {
                if binding.writes().is_left_behind() {
                    return Err(Refusal::Unsupported(format!("ERR {LEFT_BEHIND}").into()).into());
                }
                let (needed, server) = (Cover::needed_by(behaviour), cx.io.topology.home());
                binding.covered_lease(needed, server, cx)?;
                self.send_on_lease(behaviour, request, cx)
            }
            Action::Urgent => self.send_urgent(request, cx),
            Action::Close => {
                match behaviour {
                    Behaviour::Quit => self.binding.connection().reply(OK, &mut cx.io),
                    _ => tracing::warn!("closing a client that sent an HTTP request"),
                }
                self.close(None, &mut cx.io);
                Ok(Step::Done)
            }
            Action::Feed => {
                // A request's topics are held until it is answered, so the window must count its bytes.
                let limits = &cx.io.settings.thresholds;
                binding.window().note_size(request.len(), limits);
                (self.subscriber.get_or_insert_default()).dispatch(request, binding, cx)
            }
            Action::Cluster(action) => self.route(action, behaviour, request, cx),
            Action::Refuse(reason) => Err(unsupported(request, reason)),
        }
    }

    /// Sends a request that any link of the client's pool can take.
    #[inline]
    pub(super) fn share(
        &mut self,
        behaviour: Behaviour,
        request: &[u8],
        cx: &mut Context,
    ) -> Outcome {
        let link = self.ordinary_link(request.len(), behaviour, cx)?;
        self.binding.send(link, request, None, cx);
        Ok(Step::Done)
    }

    #[inline]
    pub(super) fn route(
        &mut self,
        action: ClusterAction<'_>,
        behaviour: Behaviour,
        request: &[u8],
        cx: &mut Context,
    ) -> Outcome {
        (self.router.get_or_insert_default()).dispatch(
            action,
            behaviour,
            request,
            &mut self.binding,
            cx,
        )
    }

    /// The link for a request or a whole transaction, which must then be sent on it.
    #[inline(always)]
    fn ordinary_link(
        &mut self,
        size: usize,
        behaviour: Behaviour,
        cx: &mut Context,
    ) -> Result<LinkId, Stop> {
        let has_script = behaviour == Behaviour::Script
            && (self.binding.writes()).may_use_script_lane(cx.io.topology.home(), cx);
        let may_write = matches!(behaviour, Behaviour::Write | Behaviour::Script);
        let traffic = Traffic {
            size,
            has_script,
            may_write,
        };
        let link = self.binding.ordinary_link(traffic, cx)?;
        if behaviour == Behaviour::Script {
            self.binding.await_script_cover(link, cx)?;
        }
        if may_write {
            self.binding.writes().note(link, cx);
        }
        Ok(link)
    }

    fn read_from_replica(&mut self, request: &[u8], cx: &mut Context) -> Outcome {
        let (primary, behind) = (cx.io.topology.home(), self.replies().link());
        // A lease may reach the primary by another route.
        let node = behind.map(|it| match cx.links[it].node() {
            replica if cx.io.topology.is_replica(replica) => replica,
            _ => primary,
        });
        let traffic = Traffic {
            size: request.len(),
            ..Traffic::default()
        };
        let link = match self.binding.reader_of(primary, node, &cx.io)? {
            node if node == primary => return self.share(Behaviour::Read, request, cx),
            replica => self.binding.lane(replica, traffic, behind, cx),
        };
        match link {
            Ok(link) => self.binding.send(link, request, None, cx),
            Err(Stop::Refused(_)) if cx.io.settings.read_from == ReadFrom::PreferReplica => {
                return self.share(Behaviour::Read, request, cx);
            }
            // Only the primary's being down closes a client.
            Err(Stop::Refused(Refusal::Unreachable(why))) => {
                return Err(Refusal::NoLink(why).into());
            }
            Err(stop) => return Err(stop),
        }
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
        if matches!(behaviour, Block | Apart | Watch) {
            self.binding.leave_large_link(cx)?;
        }
        let link = self.binding.lease(cx.io.topology.home(), cx)?;
        if !self.binding.name().is_empty() {
            self.binding.keep_lease(cx);
        }
        if behaviour == Script {
            self.binding.await_script_cover(link, cx)?;
        }
        if matches!(behaviour, Write | Script | Block) {
            self.binding.writes().note(link, cx);
        }
        self.binding.send(link, request, note, cx);
        if matches!(behaviour, Block | Apart | Urgent | Wait | WaitAof) {
            self.binding.replies_mut().mark_blocking();
        }
        Ok(Step::Done)
    }

    fn start_stream(&mut self, behaviour: Behaviour, cx: &mut Context) -> Outcome {
        use Behaviour::*;
        let note = (behaviour == Watch).then_some(Note::Change(Change::Watch));
        if matches!(behaviour, Read | Write | Script) {
            self.binding.lease_for_large(cx)?;
        }
        self.lease_and_send(behaviour, &[], note, cx)?;
        self.head = Head::Streaming;
        Ok(Step::Done)
    }

    /// Returns whether the lease has room for more of a large request.
    pub(in crate::client) fn can_stream(&mut self, cx: &mut Context) -> bool {
        let (client, lease) = (self.binding.client(), self.binding.current_lease());
        self.wait = Wait::Link;
        if let Some(lease) = lease {
            cx.links.flush(lease, &mut cx.io);
        }
        let has_room = self.lease_for_splice(cx).is_some();
        if has_room {
            self.binding.end_wait();
        } else {
            cx.links.await_change(client);
            if self.binding.timeouts().is_overdue(cx) {
                self.close(Some(TIMED_OUT), &mut cx.io);
            }
        }
        has_room
    }

    /// The lease of a large request that is being passed on, if all that came before has been written to it.
    pub(in crate::client) fn lease_for_splice(&self, cx: &Context) -> Option<LinkId> {
        let is_clear =
            |&id: &LinkId| cx.links[id].backlog() == 0 && cx.links[id].takes_requests(&cx.io);
        (self.binding.current_lease()).filter(|it| self.is_streaming() && is_clear(it))
    }

    pub(in crate::client) fn note_streamed(&self, count: usize, cx: &mut Context) {
        if let Some(lease) = self.binding.current_lease() {
            cx.links.note_streamed(lease, count, cx.io.now);
        }
    }

    /// Passes on the next part of a large request.
    pub(in crate::client) fn stream(&mut self, bytes: &[u8], is_last: bool, cx: &mut Context) {
        if let Some(lease) = self.binding.current_lease() {
            cx.links[lease].write(bytes, &mut cx.io);
            cx.links[lease].restart_timeouts(cx.io.now);
        }
        self.note_streamed(bytes.len(), cx);
        if is_last {
            self.end_request(cx);
        }
    }

    /// Shares a transaction that has arrived whole. If no lease can be had for one that has not, the rest
    /// of it is waited for.
    fn transact(&mut self, multi: &[u8], following: &[u8], cx: &mut Context) -> Outcome {
        let limits = cx.io.settings.thresholds;
        let room = match self.head {
            Head::Unleased(_) => usize::MAX,
            _ => limits.shared_request.saturating_sub(multi.len()),
        };
        let rest = Lookahead::of(&following[..following.len().min(room)], cx);
        let (length, worst) = match (rest, &mut self.head) {
            (Lookahead::Whole(length, worst), _) => (length, worst),
            (Lookahead::Arriving, Head::Unleased(since)) => {
                *since = cx.io.now;
                return Err(Wait::Request.into());
            }
            (Lookahead::Unfinished, &mut Head::Unleased(since))
                if cx.io.now < since + MAX_TRANSACTION_GAP =>
            {
                (cx.io.timers).wake_at(self.binding.client(), since + MAX_TRANSACTION_GAP);
                return Err(Wait::Request.into());
            }
            _ => {
                if rest == Lookahead::Arriving && following.len() >= limits.write_through {
                    self.binding.lease_for_large(cx)?;
                }
                return self.send_on_lease(Behaviour::Multi, multi, cx);
            }
        };
        let link = self.ordinary_link(multi.len() + length, worst, cx)?;
        self.binding.send(link, multi, None, cx);
        for request in requests(&following[..length]) {
            self.binding.end_request(&mut cx.io);
            let command = Command::of(request);
            self.note_command(command, request, &cx.io);
            (self.binding).begin_request(|id| cx.io.tally.stamp(id, command, request, cx.io.now));
            self.binding.send(link, request, None, cx);
        }
        Ok(Step::DoneWith(length))
    }

    /// Sends a command that must get through while a script is running. It goes on a lease in
    /// database 0, since a busy server refuses `SELECT`.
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
            Err(Stop::Refused(refusal)) if self.has_one_server || !refusal.is_link_failure() => {
                tracing::debug!("cannot ask the server about a command: {refusal:?}");
                // The server can still judge the command, on a link that is the client's own.
                self.binding.end_visit(cx);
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
    pub(super) fn prepare_pin(&mut self, request: &[u8], cx: &mut Context) -> Outcome {
        if !self.has_one_server {
            return Err(unsupported(request, NEEDS_PIN));
        } else if self.is_subscribed() {
            let what = match printable_name(request) {
                name if name.is_empty() => "this command".into(),
                name => format!("'{name}'"),
            };
            let error = format!(
                "ERR rdmux cannot run {what} for a client whose subscriptions are shared, since {NEEDS_PIN}. \
                 Send it before subscribing"
            );
            return Err(Refusal::Unsupported(error.into()).into());
        }
        if !self.replies().is_empty() {
            return Err(Wait::Replies.into());
        }
        self.binding.leave_large_link(cx)?;
        self.head = Head::Pinning;
        self.binding.end_visit(cx);
        // Nothing can be added to a pinned link's requests later, so its writes are covered now.
        let (binding, server) = (&mut self.binding, cx.io.topology.home());
        match binding.session().is_in_multi() {
            true => binding.lease(server, cx)?,
            false => binding.covered_lease(Cover::Neither, server, cx)?,
        };
        Ok(Step::Pin)
    }

    /// Works towards pinning the client, because another client's request names its
    /// [alias](crate::routing::aliases). Returns `None` if the client's own requests must go on first, or it
    /// cannot be pinned.
    pub(in crate::client) fn pin_for_caller(&mut self, cx: &mut Context) -> Option<Progress> {
        if self.may_be_blocked() && !self.is_subscribed() {
            return Some(Progress::Pin);
        } else if self.head != Head::New {
            return None;
        }
        // A new link would let a client outlive the kill that has ended its anchor.
        let may_pin = self.may_pin() && !self.binding.anchor().is_lost();
        let outcome = may_pin.then(|| self.prepare_pin(b"", cx));
        self.head = Head::New;
        match outcome {
            Some(Ok(_)) => return Some(Progress::Pin),
            Some(Err(Stop::Wait(wait))) => return Some(self.hold(wait)),
            _ => cx.aliases.resolve(self.binding.client(), None, &mut cx.io),
        }
        None
    }
}
