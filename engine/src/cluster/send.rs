//! Choosing a node and a link for each of a client's jobs, and sending it.

use rdmux_protocol::command::{Behaviour, Command, Table};
use rdmux_protocol::resp::Arguments;

use super::chains::{Chains, Turn};
use super::transaction::Transaction;
use crate::binding::{Binding, Traffic};
use crate::buffers::Buffer;
use crate::context::Context;
use crate::driver::{LinkId, NodeId, ReadFrom, Settings, Topology};
use crate::io::{Refusal, Stop};
use crate::links::{Purpose, Taker};
use crate::replies::{Job, Kind, Replies, Target, Task, Wrapping};
use crate::resp::{PING, command};
use crate::routing::{Hop, Redirects};

const OVERTAKEN: &[u8] =
    b"-TRYAGAIN rdmux has not run this command, since its slot moved and a later one ran first\r\n";

/// What has become of the first waiting job of a chain.
#[derive(Debug)]
pub(super) enum Attempt {
    Sent,
    /// It waits for the jobs in flight on its slot.
    Behind,
    /// It waits for a link, or for a pause to end.
    HeldUp,
    /// It will never be sent, and gets this reply.
    Failed(Vec<u8>),
}

/// Makes a job of an ordinary request and sends it, with no copy of its own. Returns false if it has to wait.
#[inline]
pub(super) fn at_once(
    task: Task,
    request: &[u8],
    chains: &mut Chains,
    binding: &mut Binding,
    cx: &mut Context,
) -> bool {
    let traffic = Traffic {
        size: request.len(),
        has_script: false,
        may_write: task.may_write,
    };
    let node = usual_node(task.target, &cx.io.topology);
    let mut is_replica = false;
    let choose = |behind| {
        let link;
        (link, is_replica) = lane(node, task.may_use_replica, traffic, behind, binding, cx).ok()?;
        Some(link)
    };
    let Some(link) = chains.send_new(task.target, task.pipeline_key(), choose) else {
        return false;
    };
    binding.note_use(link, cx);
    let (client, stamp, link) = (binding.client(), binding.stamp(), &mut cx.links[link]);
    let (replies, io) = (binding.replies_mut(), &mut cx.io);
    link.set_read_only(is_replica, io);
    let mut job = Job::new(task, stamp, Buffer::new(replies.account(io)));
    let taker = Taker::Client(client, Purpose::Job(replies.next_number()));
    job.send_at_once(request, taker, link, io);
    replies.push_job(job);
    binding.end_wait();
    true
}

/// Tries to send the first waiting job of a chain, and with it as many of the next as make a run.
pub(super) fn waiting(
    number: u32,
    chains: &mut Chains,
    transaction: &mut Transaction,
    binding: &mut Binding,
    cx: &mut Context,
) -> Attempt {
    let (jobs, client) = (binding.replies(), binding.client());
    let (job, task) = (&jobs[number], *jobs[number].task());
    let behind = match chains.turn(task.target, number, job.pipeline_key()) {
        Turn::Now => None,
        Turn::Behind(link) => Some(link),
        Turn::Later => return Attempt::Behind,
        Turn::Missed => return Attempt::Failed(OVERTAKEN.into()),
    };
    if let Some(at) = job.redirects().and_then(|it| it.pause(cx.io.now)) {
        cx.io.timers.wake_at(client, at);
        return Attempt::HeldUp;
    }
    let Hop { node, is_asking } = match transaction.watched_at(task.kind, binding) {
        Ok(hop) => hop.or(job.redirects().and_then(Redirects::next_hop)),
        Err(reply) => return Attempt::Failed(reply),
    }
    .unwrap_or(Hop {
        node: usual_node(task.target, &cx.io.topology),
        is_asking: false,
    });
    // A pinned client's keys are watched on the link of its other requests, where any EXEC would unwatch them.
    let is_watching = binding.is_pinned() && binding.session().is_in_transaction();
    let permissions = cx.links.permissions(binding.pool());
    let may_run = !is_watching && permissions.may_send_runs(cx.io.now);
    let run =
        (may_run && behind.is_none()).then(|| find_run(task.target, chains, jobs, &cx.io.settings));
    let (count, mut traffic) = run.flatten().unwrap_or((1, traffic_of(job)));
    let is_run = count > 1
        || may_run
            && matches!((task.kind, task.target), (Kind::Script, Target::Slot(_)))
            && job.wrapping() != Wrapping::MustBeBare;
    // A redirect leads to a primary.
    let may_use_replica = job.redirects().is_none()
        && (chains.waiting(task.target).take(count as usize))
            .all(|it| jobs[it].task().may_use_replica);
    let has_script = traffic.has_script;
    traffic.has_script = has_script && binding.writes().may_use_script_lane(node, cx);
    let on_primary = |link| (link, false);
    let link = match task.needs_lease.then(|| binding.lease(node, cx)) {
        // A large value goes on a lane if the login can open no lease.
        Some(Err(Stop::Refused(Refusal::Revoked)))
            if matches!(task.kind, Kind::Plain | Kind::Script) =>
        {
            binding.lane(node, traffic, behind, cx).map(on_primary)
        }
        Some(lease) => lease.map(on_primary),
        None if task.kind == Kind::MultiCheck => {
            binding.lane(node, traffic, behind, cx).map(on_primary)
        }
        None => lane(node, may_use_replica, traffic, behind, binding, cx),
    };
    if task.kind == Kind::Blocking && !binding.name().is_empty() {
        binding.keep_lease(cx);
    }
    let (link, io) = match binding.timeouts().in_time(link, cx) {
        Ok((link, is_replica)) => {
            binding.note_use(link, cx);
            if has_script {
                binding.cover_script(link, cx);
            }
            cx.links[link].set_read_only(is_replica, &mut cx.io);
            (&mut cx.links[link], &mut cx.io)
        }
        Err(Stop::Wait(_)) => return Attempt::HeldUp,
        Err(Stop::Refused(refusal)) => {
            cx.io.counters.unserved_requests +=
                u64::from(matches!(refusal, Refusal::Unreachable(_)));
            return Attempt::Failed(refusal.to_reply());
        }
    };
    let jobs = binding.replies_mut();
    if has_script {
        let run = chains.waiting(task.target).take(count as usize);
        run.for_each(|it| link.load_scripts(jobs[it].request(), io));
    }
    if is_asking {
        link.send(&command(&[b"ASKING"]), Taker::Nobody, io);
    } else if let Some(is_cached) = task.caching {
        let word: &[u8] = if is_cached { b"YES" } else { b"NO" };
        link.send(&command(&[b"CLIENT", b"CACHING", word]), Taker::Nobody, io);
    }
    if jobs[number].has_returned()
        && let Some(redirects) = jobs[number].redirects_mut()
    {
        redirects.note_sent(io.now);
    }
    if is_run {
        link.open_run(count, io);
    }
    for _ in 0..count {
        let number = chains.waiting(task.target).next().expect("it was counted");
        let key = jobs[number].pipeline_key().filter(|_| !is_run);
        let taker = Taker::Client(client, Purpose::Job(number));
        jobs[number].send(is_run, taker, link, io);
        chains.take_waiting(task.target);
        chains.add_sent(task.target, link.id(), key);
    }
    if is_run {
        link.close_run(io);
    }
    if task.kind == Kind::Caching {
        // `CLIENT CACHING` applies to the next command on the link. The `PING` uses it up, since
        // the real command may go to another node.
        link.send(PING, Taker::Nobody, io);
    }
    Attempt::Sent
}

/// The link for a job that needs no lease, and whether that leads to a replica of `primary`.
#[inline]
fn lane(
    primary: NodeId,
    may_use_replica: bool,
    traffic: Traffic,
    behind: Option<LinkId>,
    binding: &mut Binding,
    cx: &mut Context,
) -> Result<(LinkId, bool), Stop> {
    if may_use_replica {
        let behind_on = behind.map(|it| cx.links[it].node());
        let node = binding.reader_of(primary, behind_on, &cx.io)?;
        match binding.lane(node, traffic, behind, cx) {
            Err(Stop::Refused(_)) if cx.io.settings.read_from == ReadFrom::PreferReplica => {}
            link => return Ok((link?, node != primary)),
        }
    }
    Ok((binding.link_for_job(primary, traffic, behind, cx)?, false))
}

#[inline]
fn usual_node(target: Target, topology: &Topology) -> NodeId {
    match target {
        Target::Slot(slot) => topology.owner(slot),
        Target::Node(node) => node,
        Target::Home | Target::Unknown => topology.home(),
    }
}

fn traffic_of(job: &Job) -> Traffic {
    Traffic {
        size: job.request().len(),
        has_script: job.task().has_script,
        may_write: job.task().may_write,
    }
}

/// How many of a chain's waiting jobs should go as a run, and their traffic together. Jobs that all
/// have the same key need no run, since a node turns them all away or none. A [script](Wrapping) always does.
fn find_run(
    chain: Target,
    chains: &Chains,
    jobs: &Replies,
    settings: &Settings,
) -> Option<(u32, Traffic)> {
    let mut waiting = chains.waiting(chain).map(|it| &jobs[it]).peekable();
    let (first, limits) = (*waiting.peek()?.task(), &settings.thresholds);
    let key = first.sole_key;
    // A run with a write in it goes to the primary.
    let fits = |job: &&Job| {
        fits_in_run(job)
            && (settings.read_from != ReadFrom::Replica
                || job.task().may_use_replica == first.may_use_replica)
    };
    let (mut count, mut bytes, mut traffic) = (0, 0, Traffic::default());
    let mut has_one_key = key.is_some();
    for job in waiting.take(limits.run).take_while(fits) {
        bytes += job.request().len();
        if bytes > limits.main_window_bytes {
            break;
        }
        count += 1;
        has_one_key &= job.task().sole_key == key;
        traffic.size = traffic.size.max(job.request().len());
        traffic.has_script |= job.task().has_script;
        traffic.may_write |= job.task().may_write;
    }
    (count > 1 && (!has_one_key || traffic.has_script)).then_some((count, traffic))
}

/// Whether a job does the same inside a transaction as outside, and is turned away with the others there.
fn fits_in_run(job: &Job) -> bool {
    let (task, request) = (job.task(), job.request());
    if !matches!(task.target, Target::Slot(_)) || !task.is_ordinary() || job.has_returned() {
        return false;
    }
    match Command::of(request) {
        // A module's command may block its client for a moment, which it cannot do in a transaction. Those of
        // the search module do.
        command if command.behaviour() == Behaviour::Unknown => {
            let name = Arguments::new(request).next().unwrap_or_default();
            Table::is_shareable_module_command(request) && !name[..3].eq_ignore_ascii_case(b"ft.")
        }
        command => !command.has_channels() && !command.has_hidden_keys(),
    }
}
