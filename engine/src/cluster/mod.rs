//! One client's requests on links to the nodes of a cluster.
//!
//! Each request becomes one or more jobs in the client's [`Jobs`]. What concerns the connection alone,
//! such as `AUTH` and `HELLO`, waits for an empty queue and then goes to the home node as it would to
//! one server. No client is ever pinned, since a raw link reaches one node only.

mod facade;
mod feeds;
mod split;
mod transaction;

use rdmux_protocol::command::{Behaviour, Merge};
use rdmux_protocol::resp::Arguments;

use feeds::Feeds;
use transaction::{Next, Transaction};

use crate::binding::{Binding, Traffic};
use crate::connection::{Connection, Life};
use crate::context::Context;
use crate::io::Io;
use crate::link::{Piece, Taker};
use crate::merge::{Merger, ScanPlace};
use crate::order::{JOB_OVERHEAD, Jobs, Kind, Loss, Target, Task, Turn};
use crate::outcome::{Outcome, Refusal, Step, Stop, Wait};
use crate::plan::{Placement, Route};
use crate::redirect::{Hop, Redirect, Redirects, endless_redirects};
use crate::resp::{command, error_line};
use crate::{ClientId, Health, LinkId, NodeId};

const CROSS_SLOT: &str = "CROSSSLOT Keys in request don't hash to the same slot";

const OVERTAKEN: &[u8] =
    b"-TRYAGAIN rdmux has not run this command, since its slot moved and a later one ran first\r\n";

#[derive(Debug, Default)]
pub(crate) struct Router {
    jobs: Jobs,
    transaction: Transaction,
    feeds: Feeds,
}

impl Router {
    #[inline]
    pub(crate) fn jobs(&self) -> usize {
        self.jobs.len()
    }

    pub(crate) fn has_waiting_jobs(&self) -> bool {
        self.jobs.has_waiting()
    }

    pub(crate) fn held(&self) -> usize {
        self.jobs.held() + self.transaction.held() + self.feeds.held()
    }

    /// Whether the next request has to stay in the client's input.
    pub(crate) fn is_busy(&self, io: &Io) -> bool {
        let limits = &io.settings.thresholds;
        self.jobs.len() >= limits.job_window
            || self.jobs.is_closed_to_more()
            || self.jobs.held() >= limits.unread
    }

    pub(crate) fn is_blocked(&self) -> bool {
        self.jobs.blocked_on().is_some()
    }

    pub(crate) fn is_subscribed(&self) -> bool {
        self.feeds.is_subscribed()
    }

    pub(crate) fn awaits_confirmation(&self) -> bool {
        self.feeds.awaits_confirmation()
    }

    pub(crate) fn doom_transaction(&mut self) {
        self.transaction.doom();
    }

    /// Has a reply of the proxy's own wait for those before it.
    pub(crate) fn queue_reply(&mut self, reply: &[u8], cx: &mut Context) {
        self.jobs.push_reply(reply, &mut cx.io.budget);
    }

    pub(crate) fn dispatch(
        &mut self,
        route: Route<'_>,
        behaviour: Behaviour,
        request: &[u8],
        binding: &mut Binding,
        connection: &mut Connection,
        cx: &mut Context,
    ) -> Outcome {
        let first = self.jobs.len();
        let reply = match route {
            Route::Feed => return self.feeds.dispatch(request, binding, cx),
            // Each key may become a job of its own.
            Route::Jobs(Placement::Split(..))
                if !cx.io.may_hold(
                    binding.client(),
                    Arguments::new(request).remaining() * JOB_OVERHEAD,
                ) =>
            {
                return Err(Wait::Memory.into());
            }
            Route::Jobs(placement) => self.make_jobs(placement, behaviour, request, binding, cx),
            Route::Transaction(placement) => {
                match self
                    .transaction
                    .dispatch(placement, behaviour, request, binding, cx)?
                {
                    Next::Reply(reply) => return Ok(Step::Reply(reply)),
                    Next::Job(task, request) => {
                        self.jobs.push(task, &[&request], &mut cx.io.budget)
                    }
                }
                None
            }
        };
        self.send_waiting(first, binding, connection, cx);
        Ok(reply.map_or(Step::Done, |reply| Step::Reply(reply.into())))
    }

    /// Returns the reply to a request that needs no job.
    fn make_jobs(
        &mut self,
        placement: Placement<'_>,
        behaviour: Behaviour,
        request: &[u8],
        binding: &Binding,
        cx: &mut Context,
    ) -> Option<Vec<u8>> {
        let io = &mut cx.io;
        let largest = io.settings.thresholds.shared_request;
        let task = |target, request: &[u8]| Task {
            target,
            needs_lease: request.len() > largest,
            ..Task::default()
        };
        let spread = |nodes: Vec<NodeId>, merge: Merge| {
            let parts = nodes
                .into_iter()
                .map(|it| (Target::Node(it), request.into()));
            (parts.collect(), Merger::By(merge, Vec::new()))
        };
        let (parts, merger): (Vec<(Target, Vec<u8>)>, _) = match placement {
            Placement::Slot(..) | Placement::Home | Placement::Unknown | Placement::OneNode => {
                let task = single_task(placement, behaviour, request, largest);
                self.jobs.push(task, &[request], &mut io.budget);
                return None;
            }
            Placement::CrossSlot => return Some(error_line(CROSS_SLOT)),
            Placement::Facade => {
                let place = io.streams.announced_address(binding.client());
                let is_resp3 = binding.session().identity().is_resp3;
                return Some(facade::reply(request, place, is_resp3).into());
            }
            Placement::Split(step, merge) => {
                let (parts, part_of_key) = split::by_slot(request, step);
                (parts, Merger::By(merge, part_of_key))
            }
            Placement::Primaries(merge) => spread(io.topology.primaries().into(), merge),
            Placement::AllNodes(merge) => {
                // A replica that has failed is left out. It cannot be helped, and would fail the rest.
                let nodes = io.topology.nodes();
                let replicas = nodes.filter(|it| !it.is_primary && it.health == Health::Well);
                let primaries = io.topology.primaries().iter().copied();
                spread(primaries.chain(replicas.map(|it| it.id)).collect(), merge)
            }
            Placement::Scan => match ScanPlace::of(request, &io.topology) {
                Some((place, node, part)) => {
                    (vec![(Target::Node(node), part)], Merger::Scan(place))
                }
                None => return Some(b"-ERR invalid cursor\r\n".into()),
            },
        };
        let parts = parts.into_iter().map(|(to, part)| (task(to, &part), part));
        (self.jobs).push_parts(parts.collect(), merger, &mut io.budget);
        None
    }

    /// Sends the jobs from the index `first` on that can go.
    #[inline]
    pub(crate) fn send_waiting(
        &mut self,
        mut first: usize,
        binding: &mut Binding,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        let (mut has_failed, mut awaits_lease) = (false, false);
        while let Some(index) = self.jobs.next_waiting(first) {
            first = index + 1;
            // A client has one lease, which a later job must not take while it opens for an earlier one.
            let needs_lease = self.jobs.task(index).needs_lease;
            if needs_lease && awaits_lease {
                continue;
            }
            if let Err(reply) = self.try_send(index, binding, cx) {
                if !self.finish(index, Some(reply), None, binding, cx) {
                    return self.close(connection, cx);
                }
                has_failed = true;
            }
            awaits_lease |= needs_lease && self.jobs.next_waiting(index) == Some(index);
        }
        if has_failed {
            self.jobs.deliver(connection, &mut cx.io);
        }
    }

    /// The error is the reply for a job that will never be sent.
    fn try_send(
        &mut self,
        index: usize,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Result<(), Vec<u8>> {
        let behind = match self.jobs.turn(index) {
            Turn::Now => None,
            Turn::Behind(link) => Some(link),
            Turn::Later => return Ok(()),
            Turn::Missed => return Err(OVERTAKEN.into()),
        };
        let redirects = self.jobs.redirects(index).as_deref();
        if let Some(at) = redirects.and_then(|it| it.pause(cx.io.now)) {
            cx.io.timers.wake_at(binding.client(), at);
            return Ok(());
        }
        let (redirected, task) = (
            redirects.and_then(Redirects::next_hop),
            self.jobs.task(index),
        );
        let topology = &cx.io.topology;
        let usual = match task.target {
            Target::Slot(slot) => topology.owner(slot),
            Target::Node(node) => node,
            Target::Home | Target::Unknown => topology.home(),
        };
        let hop = self
            .transaction
            .watched_at(task.kind, binding)?
            .or(redirected);
        let Hop { node, is_asking } = hop.unwrap_or(Hop {
            node: usual,
            is_asking: false,
        });
        let traffic = Traffic {
            size: self.jobs.request_size(index),
            has_script: task.has_script,
        };
        let link = match task.needs_lease.then(|| binding.lease(node, cx)) {
            // A large value goes on a lane if the login can open no lease.
            Some(Err(Stop::Refused(Refusal::Revoked)))
                if matches!(task.kind, Kind::Plain | Kind::Script) =>
            {
                binding.lane(node, traffic, behind, cx)
            }
            Some(lease) => lease,
            None => binding.lane(node, traffic, behind, cx),
        };
        let link = match binding.in_time(link, cx) {
            Ok(link) => &mut cx.links[link],
            Err(Stop::Wait(_)) => return Ok(()),
            Err(Stop::Refused(refusal)) => return Err(refusal.to_reply()),
        };
        if is_asking {
            link.send(&command(&[b"ASKING"]), Taker::Nobody, &mut cx.io);
        }
        if let Some(redirects) = self.jobs.redirects(index) {
            redirects.note_sent(cx.io.now);
        }
        self.jobs.send(index, binding.client(), link, &mut cx.io);
        if !self.jobs.has_waiting() {
            binding.forget_failures();
        }
        Ok(())
    }

    pub(crate) fn handle_piece(
        &mut self,
        link: LinkId,
        number: u32,
        piece: Piece<'_>,
        binding: &mut Binding,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        cx.io.woken.push(binding.client());
        // A subscriber's messages could land in the middle of a reply that is passed on in pieces.
        let may_stream = !self.feeds.is_subscribed();
        let Some(index) = self
            .jobs
            .take_piece(number, piece, may_stream, connection, &mut cx.io)
        else {
            return;
        };
        let node = cx.links[link].node();
        let reply = match self.follow_redirect(index, node, binding, cx) {
            Ok(true) => return self.jobs.retry(index, &mut cx.io.budget),
            Ok(false) => None,
            Err(reply) => Some(reply),
        };
        let is_asking = (self.jobs.redirects(index).as_deref())
            .and_then(Redirects::next_hop)
            .is_some_and(|hop| hop.is_asking);
        match self.finish(index, reply, Some(Hop { node, is_asking }), binding, cx) {
            true => self.jobs.deliver(connection, &mut cx.io),
            false => self.close(connection, cx),
        }
    }

    /// Returns whether the job is to be sent again, which it is only if the node has not run it. The
    /// error is the reply for one that has been turned away, and cannot go on.
    fn follow_redirect(
        &mut self,
        index: usize,
        from: NodeId,
        binding: &Binding,
        cx: &mut Context,
    ) -> Result<bool, Vec<u8>> {
        let (&Task { kind, target, .. }, now) = (self.jobs.task(index), cx.io.now);
        let error = match self.jobs.replies(index) {
            (reply, _) if !reply.starts_with(b"-") => return Ok(false),
            (reply, Some(objection)) if reply.starts_with(b"-EXECABORT") => objection.to_vec(),
            // MULTI itself was refused, so the commands ran one by one.
            (reply, Some(_)) if reply.starts_with(b"-ERR EXEC without") => return Ok(false),
            (reply, _) => reply[..reply.len().min(1024)].to_vec(),
        };
        if error.starts_with(b"-CLUSTERDOWN") || error.starts_with(b"-READONLY") {
            cx.io.request_topology_refresh();
        }
        // A script that has run can return any error.
        let is_credible = |redirect: &Redirect<'_>| match (redirect, target) {
            (_, Target::Node(_)) => false,
            _ if kind != Kind::Script => true,
            (Redirect::To { slot, .. }, Target::Slot(ours)) => *slot == ours,
            (_, target) => target != Target::Home,
        };
        let Some(redirect) = Redirect::parse(&error).filter(is_credible) else {
            return Ok(false);
        };
        let next = redirect.learn(from, &mut cx.io);
        self.transaction.handle_redirect(kind, binding)?;
        let redirects = self.jobs.redirects(index);
        // It found its node and blocked there, so this is a new move.
        redirects.take_if(|it| kind == Kind::Blocking && it.has_settled(now));
        let redirects = redirects.get_or_insert_with(|| Box::new(Redirects::new(now)));
        match redirects.follow(redirect, next, now) {
            true => Ok(true),
            false => Err(endless_redirects(&error)),
        }
    }

    /// Ends a job, with the node's reply or with the proxy's `own`. `hop` is where it was answered.
    /// Returns whether the client's later requests may still run.
    fn finish(
        &mut self,
        index: usize,
        own: Option<Vec<u8>>,
        hop: Option<Hop>,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> bool {
        let task = self.jobs.task(index);
        // What follows a MULTI that no node has judged would run outside its transaction.
        let may_go_on = task.kind != Kind::Trial || own.is_none();
        let (reply, objection) = match &own {
            Some(own) => (&own[..], None),
            None => self.jobs.replies(index),
        };
        let amended = match may_go_on {
            true => self
                .transaction
                .settle(task, reply, objection, hop, binding, cx),
            false => None,
        };
        (self.jobs).finish(index, amended.or(own).as_deref(), &mut cx.io.budget);
        may_go_on
    }

    fn close(&mut self, connection: &mut Connection, cx: &mut Context) {
        self.jobs.deliver(connection, &mut cx.io);
        connection.dismiss(&mut cx.io);
    }

    /// Gives a job that was sent an error in place of its reply, since its link has ended or it has timed
    /// out. It is never sent again. Returns false if the client has had part of the reply.
    pub(crate) fn fail_job(
        &mut self,
        number: u32,
        error: Vec<u8>,
        is_link_lost: bool,
        binding: &mut Binding,
        connection: &mut Connection,
        cx: &mut Context,
    ) -> bool {
        match self.jobs.loss(number) {
            None => {}
            Some(Loss::CutShort) if !is_link_lost => return false,
            Some(Loss::CutShort) => connection.dismiss(&mut cx.io),
            Some(Loss::Unanswered(index))
                if self.jobs.task(index).kind == Kind::Blocking
                    && connection.life() == Life::InputEnded =>
            {
                connection.dismiss(&mut cx.io);
            }
            Some(Loss::Unanswered(index)) => {
                cx.io.woken.push(binding.client());
                // It may yet leave keys watched on its lease.
                if let (Kind::Watch | Kind::Exec { .. }, Some(lease)) =
                    (self.jobs.task(index).kind, binding.current_lease())
                    && !is_link_lost
                {
                    cx.links[lease].condemn();
                }
                match self.finish(index, Some(error), None, binding, cx) {
                    true => self.jobs.deliver(connection, &mut cx.io),
                    false => self.close(connection, cx),
                }
            }
        }
        true
    }

    /// Ends our half of the link on which the client is blocked.
    pub(crate) fn pass_on_half_close(&self, client: ClientId, cx: &mut Context) {
        if let Some(link) = self.jobs.blocked_on()
            && !cx.links[link].shut_down(&mut cx.io)
        {
            cx.pools.wake_at_next_change(client);
        }
    }

    /// Takes a piece of what a feed says. Once the head request has had its last confirmation, or is
    /// to be sent again, returns whether it has been answered.
    pub(crate) fn handle_feed_piece(
        &mut self,
        link: LinkId,
        piece: Piece<'_>,
        connection: &mut Connection,
        cx: &mut Context,
    ) -> Option<bool> {
        self.feeds.handle_piece(link, piece, connection, cx)
    }

    /// Returns whether the client must be closed.
    pub(crate) fn handle_feed_lost(&mut self, link: LinkId, cx: &mut Context) -> bool {
        self.feeds.handle_loss(link, cx)
    }

    /// `wait` is what the client is waiting for, which may be a feed that has yet to open.
    #[inline]
    pub(crate) fn close_unused_feeds(&mut self, wait: Wait, cx: &mut Context) {
        if !matches!(wait, Wait::Link | Wait::Confirmation) {
            self.feeds.close(false, cx);
        }
    }

    /// Drops the jobs, the transaction and the subscriptions.
    pub(crate) fn reset(&mut self, cx: &mut Context) {
        self.jobs.clear(&mut cx.io.budget);
        self.transaction.reset(&mut cx.io.budget);
        self.feeds.close(true, cx);
    }
}

/// The task for a request that goes whole to one node.
fn single_task(
    placement: Placement<'_>,
    behaviour: Behaviour,
    request: &[u8],
    largest: usize,
) -> Task {
    let (target, key) = match placement {
        Placement::Slot(slot, key) => (Target::Slot(slot), key),
        Placement::Unknown => (Target::Unknown, None),
        _ => (Target::Home, None),
    };
    let start_of = |part: &[u8]| part.as_ptr().addr() - request.as_ptr().addr();
    Task {
        target,
        kind: match behaviour {
            Behaviour::Script => Kind::Script,
            Behaviour::Block => Kind::Blocking,
            _ => Kind::Plain,
        },
        sole_key: key.map(|key| start_of(key)..start_of(key) + key.len()),
        needs_lease: behaviour == Behaviour::Block || request.len() > largest,
        has_script: behaviour == Behaviour::Script,
    }
}
