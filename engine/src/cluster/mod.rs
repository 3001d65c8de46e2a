//! One client's requests on links to the nodes of a cluster.
//!
//! Each request becomes one or more jobs in the client's reply queue. What concerns the connection
//! alone, such as `AUTH` and `HELLO`, waits for an empty queue and then goes to the home node as it
//! would to one server. A relay's link would reach one node only, so a client that needs a pin gets
//! a feed to each primary instead.

mod answers;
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
use crate::driver::scripts::Verb;
use crate::io::{Io, Outcome, Step, Wait};
use crate::replies::{
    JOB_OVERHEAD, Job, KeyHash, Kind, Merger, Part, Replies, ScanPlace, Target, Task,
};
use crate::resp::error_line;
use crate::routing::facade::{self, Facade};
use crate::routing::{ClientCommand, ClusterAction, Placement};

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
        let reply = match action {
            ClusterAction::Jobs(placement, may_use_replica) if placement.is_one_node() => {
                let task = Task {
                    may_use_replica,
                    caching: self.caching.take(),
                    ..single_task(placement, behaviour, request, &cx.io)
                };
                if task.kind == Kind::Plain
                    && task.is_ordinary()
                    && task.target != Target::Unknown
                    && send::at_once(task, request, &mut self.chains, binding, cx)
                {
                    return Ok(Step::Done);
                }
                self.add_job(task, request, None, binding, &cx.io);
                None
            }
            ClusterAction::Client(ClientCommand::Caching) => {
                self.caching = clients::caching(request).filter(|_| binding.is_pinned());
                self.add_job(Task::of(Kind::Caching), request, None, binding, &cx.io);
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
            ClusterAction::Jobs(Placement::Split(..), _)
                if !cx.io.may_hold(
                    binding.client(),
                    Arguments::new(request).remaining() * JOB_OVERHEAD,
                ) =>
            {
                return Err(Wait::Memory.into());
            }
            ClusterAction::Jobs(placement, may_use_replica) => {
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
        self.send_waiting(binding, cx);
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
            Placement::Facade => {
                let facade = Facade::new(binding.client(), binding.session(), io);
                return Some(facade::cluster::reply(request, facade).into());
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
            _ => return Some(error_line(CROSS_SLOT)),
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
    pub(crate) fn send_waiting(&mut self, binding: &mut Binding, cx: &mut Context) {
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
                        self.end_job(number, Some(reply), None, binding, cx);
                    }
                }
                if binding.connection().is_closing() {
                    return;
                }
            }
            if !self.is_held_up() {
                binding.end_wait();
            }
        }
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
