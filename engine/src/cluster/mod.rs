//! One client's requests on links to the nodes of a cluster.
//!
//! Each request becomes one or more jobs in the client's reply queue. What concerns the connection
//! alone, such as `AUTH` and `HELLO`, waits for an empty queue and then goes to the home node as it
//! would to one server. A relay's link would reach one node only, so a client that needs a pin gets
//! a feed to each primary instead.

mod chains;
mod clients;
mod queued;
mod send;
mod split;
mod transaction;
mod wait;

use rdmux_protocol::command::{Behaviour, Merge};
use rdmux_protocol::resp::Arguments;

use chains::Chains;
use send::Attempt;
use transaction::{Next, Transaction};
use wait::Round;

use crate::binding::Binding;
use crate::buffers::Buffer;
use crate::context::Context;
use crate::driver::scripts::{Verb, lacks_script};
use crate::driver::{LinkId, NodeId};
use crate::io::{IN_DOUBT, Io, Outcome, Step, TIMED_OUT, Wait};
use crate::links::{Link, Piece};
use crate::replies::{
    Connection, JOB_OVERHEAD, Job, KeyHash, Kind, Life, Loss, Merger, Part, Replies, ScanPlace,
    Target, Task, Wrapping,
};
use crate::resp::{OK, error_line, error_text, is_error};
use crate::routing::facade::{self, Facade};
use crate::routing::{
    ClientCommand, ClusterAction, Hop, Placement, Redirect, Redirects, endless_redirects, replicas,
};

const CROSS_SLOT: &str = "CROSSSLOT Keys in request don't hash to the same slot";

const UNSPLIT: &str = "CROSSSLOT Keys in request don't hash to the same slot. With --split-writes, rdmux \
    runs it on each slot, and it is then not atomic";

#[derive(Debug, Default)]
pub(crate) struct Router {
    chains: Chains,
    transaction: Transaction,
    /// The `WAIT` that is under way.
    round: Option<Box<Round>>,
    /// What `CLIENT CACHING` has said of the next command or transaction.
    caching: Option<bool>,
}

impl Router {
    /// Whether a job waits for a link, or for a pause to end.
    #[inline]
    pub(crate) fn is_held_up(&self) -> bool {
        self.chains.has_ready()
    }

    /// Whether the next request has to stay in the client's input.
    #[inline]
    fn is_busy(&self, replies: &Replies, io: &Io) -> bool {
        !replies.is_empty()
            && (self.chains.is_closed_to_more()
                || replies.link().is_some()
                || replies.last_job().is_some_and(|it| it.task().is_alone())
                || replies.held() >= io.settings.thresholds.unread)
    }

    pub(crate) fn mark_transaction_dirty(&mut self) {
        self.transaction.mark_dirty();
    }

    /// Takes one shard's reply to `WAIT` or `WAITAOF`.
    pub(crate) fn handle_acknowledgement(
        &mut self,
        reply: &[u8],
        binding: &mut Binding,
        cx: &Context,
    ) {
        if let Some(round) = &mut self.round {
            round.handle_reply(reply, binding.writes(), cx);
        }
    }

    #[inline]
    pub(crate) fn end_request(&mut self) {
        self.round = None;
    }

    #[inline]
    pub(crate) fn dispatch(
        &mut self,
        action: ClusterAction<'_>,
        behaviour: Behaviour,
        request: &[u8],
        binding: &mut Binding,
        connection: &mut Connection,
        cx: &mut Context,
    ) -> Outcome {
        if self.is_busy(binding.replies(), &cx.io) {
            return Err(Wait::Replies.into());
        }
        if behaviour == Behaviour::Script {
            cx.io.learn_script(request);
        }
        // A pinned client's blocking command or `WATCH` goes on the same links as its earlier jobs.
        // It waits for those, since a redirect could otherwise put one of them behind it.
        if matches!(behaviour, Behaviour::Block | Behaviour::Watch)
            && binding.is_pinned()
            && !binding.replies().is_empty()
        {
            return Err(Wait::Replies.into());
        }
        let may_use_replica = matches!(action, ClusterAction::Reads(_));
        let reply = match action {
            ClusterAction::Jobs(placement @ (Placement::Slot(..) | Placement::Home))
            | ClusterAction::Reads(placement @ Placement::Slot(..)) => {
                let task = Task {
                    may_use_replica,
                    caching: self.caching.take(),
                    ..single_task(placement, behaviour, request, &cx.io)
                };
                if task.kind != Kind::Script
                    && send::at_once(task, request, &mut self.chains, binding, cx)
                {
                    return Ok(Step::Done);
                }
                self.add_job(task, request, None, binding, &cx.io);
                None
            }
            ClusterAction::Client(ClientCommand::Caching) => {
                self.caching = clients::caching(request).filter(|_| binding.is_pinned());
                let task = Task {
                    kind: Kind::Caching,
                    ..Task::default()
                };
                self.add_job(task, request, None, binding, &cx.io);
                None
            }
            ClusterAction::Client(command) => {
                let (parts, merger) = command.spread(request, binding, cx)?;
                self.add_parts(parts, merger, binding, &cx.io);
                None
            }
            ClusterAction::Wait => {
                let start = || Box::new(Round::start(behaviour, request, binding.writes(), cx));
                let round = self.round.get_or_insert_with(start);
                return round.dispatch(behaviour, request, binding, cx);
            }
            // Each key may become a job of its own.
            ClusterAction::Jobs(Placement::Split(..))
            | ClusterAction::Reads(Placement::Split(..))
                if !cx.io.may_hold(
                    binding.client(),
                    Arguments::new(request).remaining() * JOB_OVERHEAD,
                ) =>
            {
                return Err(Wait::Memory.into());
            }
            ClusterAction::Jobs(placement) | ClusterAction::Reads(placement) => {
                self.make_jobs(placement, behaviour, may_use_replica, request, binding, cx)
            }
            ClusterAction::Transaction(placement) => {
                let next =
                    (self.transaction).dispatch(placement, behaviour, request, binding, cx)?;
                let has_ended = behaviour != Behaviour::Multi && !binding.session().is_in_multi();
                let caching = self
                    .caching
                    .take_if(|_| has_ended || behaviour == Behaviour::Exec);
                match next {
                    Next::Reply(reply) => return Ok(Step::Reply(reply)),
                    Next::Parts(mut parts, merger) => {
                        parts.iter_mut().for_each(|it| it.0.caching = caching);
                        self.add_parts(parts, merger, binding, &cx.io);
                    }
                    Next::Job(task, request) => {
                        self.add_job(Task { caching, ..task }, &request, None, binding, &cx.io);
                    }
                }
                None
            }
        };
        self.send_waiting(binding, connection, cx);
        Ok(reply.map_or(Step::Done, |reply| Step::Reply(reply.into())))
    }

    /// Queues the jobs for a request. If it needs none, returns the reply instead.
    fn make_jobs(
        &mut self,
        placement: Placement<'_>,
        behaviour: Behaviour,
        may_use_replica: bool,
        request: &[u8],
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Option<Vec<u8>> {
        let io = &mut cx.io;
        let (largest, verb) = (io.settings.thresholds.shared_request, Verb::of(request).0);
        if verb == Verb::Load {
            io.learn_script(request);
        }
        let caching = self.caching.take();
        let task = |target, request: &[u8]| Task {
            may_use_replica,
            caching,
            target,
            kind: match verb {
                Verb::Flush => Kind::ScriptFlush,
                _ => Kind::Plain,
            },
            needs_lease: request.len() > largest,
            has_script: verb == Verb::Exists,
            may_write: behaviour == Behaviour::Write,
            ..Task::default()
        };
        let (parts, merger): (Vec<(Target, Vec<u8>)>, _) = match placement {
            Placement::Slot(..) | Placement::Home | Placement::Unknown | Placement::OneNode => {
                let task = single_task(placement, behaviour, request, io);
                self.add_job(Task { caching, ..task }, request, None, binding, io);
                return None;
            }
            Placement::CrossSlot => return Some(error_line(CROSS_SLOT)),
            Placement::Facade => {
                return Some(
                    facade::cluster::reply(
                        request,
                        Facade::new(binding.client(), binding.session(), io),
                    )
                    .into(),
                );
            }
            Placement::Split(_, Merge::Same) if !io.settings.splits_writes => {
                return Some(error_line(UNSPLIT));
            }
            Placement::Split(step, merge) => split::by_slot(request, step, merge, behaviour),
            Placement::Primaries(merge) => split::over_nodes(request, merge, false, &io.topology),
            Placement::AllNodes(merge) => split::over_nodes(request, merge, true, &io.topology),
            Placement::Scan => match ScanPlace::of(request, &io.topology) {
                Some((place, node, part)) => {
                    (vec![(Target::Node(node), part)], Merger::Scan(place))
                }
                None => return Some(b"-ERR invalid cursor\r\n".into()),
            },
        };
        let parts = parts.into_iter().map(|(to, part)| (task(to, &part), part));
        self.add_parts(parts.collect(), merger, binding, io);
        None
    }

    /// Adds a job that waits to be sent.
    fn add_job(
        &mut self,
        task: Task,
        request: &[u8],
        part: Option<Part>,
        binding: &mut Binding,
        io: &Io,
    ) {
        let (stamp, replies) = (binding.stamp(), binding.replies_mut());
        let job = Job::new(task, stamp, Buffer::copy_of(request, replies.account(io)));
        self.chains.add(task.target, replies.next_number());
        replies.push_job(part.into_iter().fold(job, Job::with_part));
    }

    /// Adds the jobs of one request that goes to several nodes.
    fn add_parts(
        &mut self,
        parts: Vec<(Task, Vec<u8>)>,
        merger: Merger,
        binding: &mut Binding,
        io: &Io,
    ) {
        for (part, (task, request)) in Part::all(parts.len(), merger).zip(parts) {
            self.add_job(task, &request, Some(part), binding, io);
        }
    }

    /// Sends the jobs that can go.
    #[inline]
    pub(crate) fn send_waiting(
        &mut self,
        binding: &mut Binding,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        let mut awaits_lease = false;
        for _ in 0..self.chains.ready_count() {
            let Some(chain) = self.chains.pop_ready() else {
                break;
            };
            while let Some(number) = { self.chains.waiting(chain).next() } {
                // A client has one lease, which another job must not take while it opens for this one.
                let needs_lease = binding.replies()[number].task().needs_lease;
                let attempt = match needs_lease && awaits_lease {
                    true => Attempt::HeldUp,
                    false => {
                        send::waiting(number, &mut self.chains, &mut self.transaction, binding, cx)
                    }
                };
                match attempt {
                    Attempt::Sent => {}
                    Attempt::Behind => break,
                    Attempt::HeldUp => {
                        awaits_lease |= needs_lease;
                        self.chains.make_ready(chain);
                        break;
                    }
                    Attempt::Failed(reply) => {
                        cx.io.woken.push(binding.client());
                        self.end_job(number, Some(reply), None, binding, connection, cx);
                    }
                }
                if connection.is_closing() {
                    return;
                }
            }
            if !self.is_held_up() {
                binding.end_wait();
            }
        }
    }

    #[inline]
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
        if !binding
            .replies_mut()
            .take_piece(number, piece, connection, &mut cx.io)
        {
            return;
        }
        let job = &binding.replies()[number];
        if job.task().has_script && lacks_script(job.reply()) {
            cx.links[link].scripts().forget();
        }
        if job.task().kind == Kind::ScriptFlush && job.reply() == OK {
            cx.io.settings.commons.scripts.flush();
        }
        if job.task().is_ordinary() && !job.reply().starts_with(b"-") {
            if job.task().may_write {
                binding.writes().note(link, cx);
            }
            return self.finish(number, None, binding.replies_mut(), connection, &mut cx.io);
        }
        let node = cx.links[link].node();
        let reply = match self.follow_redirect(number, node, binding, cx) {
            Ok(true) => {
                let reply = binding.replies()[number].reply();
                let is_link_closing = Redirect::parse(reply) == Some(Redirect::Demoted);
                self.retry(number, &cx.links[link], binding.replies_mut());
                if is_link_closing {
                    binding.close_lease(cx);
                }
                return;
            }
            Ok(false) => {
                // A script may have written before it failed.
                let job = &binding.replies()[number];
                if job.task().may_write && (job.task().has_script || !is_error(job.reply())) {
                    binding.writes().note(link, cx);
                }
                None
            }
            Err(reply) => Some(reply),
        };
        let is_asking = (binding.replies()[number].redirects())
            .and_then(Redirects::next_hop)
            .is_some_and(|hop| hop.is_asking);
        let hop = Some(Hop { node, is_asking });
        self.end_job(number, reply, hop, binding, connection, cx);
    }

    /// Has a job sent again on its own, since the node has refused the run that it was in. `cause` is the node's
    /// error, if the job was alone in that run.
    pub(crate) fn handle_refused_run(
        &mut self,
        link: LinkId,
        number: u32,
        cause: Option<&[u8]>,
        binding: &mut Binding,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        if binding.replies().loss(number).is_none() {
            return;
        }
        match cause {
            Some(redirect) if Redirect::parse(redirect).is_some() => {
                binding.replies_mut()[number].set_wrapping(Wrapping::TurnedAway);
                let piece = Piece::whole(redirect);
                return self.handle_piece(link, number, piece, binding, connection, cx);
            }
            Some(_) => binding.replies_mut()[number].set_wrapping(Wrapping::MustBeBare),
            None => {}
        }
        self.retry(number, &cx.links[link], binding.replies_mut());
    }

    pub(crate) fn retry_read(
        &mut self,
        link: LinkId,
        number: u32,
        binding: &mut Binding,
        cx: &Context,
    ) -> bool {
        match binding.replies().loss(number) {
            Some(Loss::Unanswered) if binding.replies()[number].task().may_use_replica => {
                self.retry(number, &cx.links[link], binding.replies_mut());
                true
            }
            _ => false,
        }
    }

    /// Returns whether the job is to be sent again, which it is only if the node has not run it. The
    /// error is the reply for one that has been turned away, and cannot go on.
    fn follow_redirect(
        &mut self,
        number: u32,
        from: NodeId,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Result<bool, Vec<u8>> {
        let (&Task { kind, target, .. }, now) = (binding.replies()[number].task(), cx.io.now);
        let error = match (
            binding.replies()[number].reply(),
            binding.replies()[number].preamble_error(),
        ) {
            (reply, _) if !reply.starts_with(b"-") => return Ok(false),
            (reply, Some(preamble_error)) if reply.starts_with(b"-EXECABORT") => {
                preamble_error.to_vec()
            }
            // MULTI itself was refused, so the commands ran one by one.
            (reply, Some(_)) if reply.starts_with(b"-ERR EXEC without") => return Ok(false),
            (reply, _) => reply[..reply.len().min(1024)].to_vec(),
        };
        if error.starts_with(b"-CLUSTERDOWN") || error.starts_with(b"-READONLY") {
            cx.io.request_topology_refresh();
        }
        cx.io.counters.unserved_requests += u64::from(error.starts_with(b"-CLUSTERDOWN"));
        // The replica is passed over from now on, so the job cannot be retried for ever. Only a
        // replica's error is believed, since a script could return the same one from any node.
        if binding.replies()[number].task().may_use_replica
            && cx.io.topology.is_replica(from)
            && replicas::is_unfit(&error)
        {
            cx.io.note_failure(from);
            return Ok(true);
        }
        let job = &binding.replies()[number];
        let is_in_run = job.wrapping() == Wrapping::InRun
            && cx.links.permissions(binding.pool()).may_send_runs(now);
        let redirect = match (Redirect::parse(&error), target) {
            (None, _) | (_, Target::Node(_)) => return Ok(false),
            // A pinned client is closed with its link.
            (Some(Redirect::Demoted), _) if kind != Kind::Blocking || binding.is_pinned() => {
                return Ok(false);
            }
            (Some(redirect), _)
                if kind != Kind::Script || job.wrapping() == Wrapping::TurnedAway =>
            {
                redirect
            }
            // The words are the script's own.
            (_, Target::Home) => return Ok(false),
            _ if is_in_run => return Ok(false),
            // They may be. A script that has run is turned away by every other node, so one such hop is safe.
            (
                Some(
                    redirect @ Redirect::To {
                        slot, host, port, ..
                    },
                ),
                Target::Slot(ours),
            ) if slot == ours
                && job.redirects().is_none()
                && cx
                    .io
                    .topology
                    .find(host, port, from)
                    .is_some_and(|it| it != from) =>
            {
                redirect
            }
            _ => {
                cx.io.request_topology_refresh();
                return Err(error_line(&format!(
                    "ERR rdmux cannot tell whether the node or the script said \"{}\", so the script \
                     {IN_DOUBT}. It can tell if the user may run MULTI",
                    error_text(&error)
                )));
            }
        };
        let next = redirect.learn(from, &mut cx.io);
        self.transaction.handle_redirect(kind, binding)?;
        let redirects = binding.replies_mut()[number].redirects_mut();
        // A blocking command that was accepted and waited is now being redirected by a new move of
        // its slot, so its count of redirects starts again.
        redirects.take_if(|it| kind == Kind::Blocking && it.has_settled(now));
        let redirects = redirects.get_or_insert_with(|| Redirects::new(now));
        match redirects.follow(redirect, next, now) {
            true => Ok(true),
            false => Err(endless_redirects(&error)),
        }
    }

    /// Ends a job, with the node's reply or with the proxy's `own`. `hop` is where it was answered.
    fn end_job(
        &mut self,
        number: u32,
        own: Option<Vec<u8>>,
        hop: Option<Hop>,
        binding: &mut Binding,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        // If no node has answered the check of `MULTI`, the client is closed. Its next commands
        // would otherwise run outside their transaction.
        let may_go_on = binding.replies()[number].task().kind != Kind::MultiCheck || own.is_none();
        let end = || (self.transaction).handle_job_end(number, own.as_deref(), hop, binding, cx);
        let amended = may_go_on.then(end).flatten();
        self.finish(
            number,
            amended.or(own).as_deref(),
            binding.replies_mut(),
            connection,
            &mut cx.io,
        );
        if !may_go_on {
            connection.close_after_flush(&mut cx.io);
        }
    }

    /// Has a job that its node has not run wait to be sent again. `link` is the one that it went on.
    fn retry(&mut self, number: u32, link: &Link, replies: &mut Replies) {
        let target = replies[number].task().target;
        replies[number].retry(link);
        self.chains.add_waiting(target, number);
        self.chains.end(target, true, None);
    }

    /// Marks a job as done, and passes on the replies that are due. If it has not been sent, it must be the first of
    /// its chain that waits.
    #[inline]
    fn finish(
        &mut self,
        number: u32,
        own: Option<&[u8]>,
        replies: &mut Replies,
        connection: &mut Connection,
        io: &mut Io,
    ) {
        let (target, was_sent) = (replies[number].task().target, !replies[number].is_waiting());
        if !was_sent {
            self.chains.take_waiting(target);
        }
        let has_run = replies.finish_job(number, own);
        (self.chains).end(target, was_sent, has_run.then_some(number));
        self.chains.shrink();
        replies.deliver(connection, io);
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
        match binding.replies().loss(number) {
            None => {}
            Some(Loss::CutShort) if !is_link_lost => return false,
            Some(Loss::CutShort) => connection.close_after_flush(&mut cx.io),
            Some(Loss::Unanswered)
                if binding.replies()[number].task().kind == Kind::Blocking
                    && connection.life() == Life::InputEnded =>
            {
                connection.close_after_flush(&mut cx.io);
            }
            Some(Loss::Unanswered) => {
                cx.io.woken.push(binding.client());
                // The job may yet run and leave keys watched on the lease, which therefore must not
                // be lent again.
                if let (Kind::Watch | Kind::Exec { .. }, Some(lease)) = (
                    binding.replies()[number].task().kind,
                    binding.current_lease(),
                ) && !is_link_lost
                {
                    cx.links[lease].forbid_reuse();
                    if binding.is_pinned() {
                        connection.close_with_error(TIMED_OUT, &mut cx.io);
                        return true;
                    }
                }
                self.end_job(number, Some(error), None, binding, connection, cx);
            }
        }
        true
    }
}

/// The task for a request that goes whole to one node.
#[inline]
fn single_task(placement: Placement<'_>, behaviour: Behaviour, request: &[u8], io: &Io) -> Task {
    let largest = io.settings.thresholds.shared_request;
    let (target, key) = match placement {
        Placement::Slot(slot, key) => (Target::Slot(slot), key),
        Placement::Unknown => (Target::Unknown, None),
        _ => (Target::Home, None),
    };
    Task {
        target,
        kind: match behaviour {
            Behaviour::Script => Kind::Script,
            Behaviour::Block => Kind::Blocking,
            _ => Kind::Plain,
        },
        sole_key: key.map(KeyHash::of),
        needs_lease: behaviour == Behaviour::Block || request.len() > largest,
        has_script: behaviour == Behaviour::Script,
        may_write: matches!(
            behaviour,
            Behaviour::Write | Behaviour::Script | Behaviour::Block
        ),
        ..Task::default()
    }
}
