//! A client's queue of *jobs* in a cluster. A job keeps its request until a node has run it, and its
//! reply until those before it have gone.
//!
//! A redirect lets a later command overtake an earlier one: while a slot is moving, its node runs
//! some commands and turns others away. So a client has one command in flight for each slot. Only a
//! run of commands on one and the same key is pipelined, since a node turns those all away or none.

use std::collections::VecDeque;
use std::ops::Range;

use crate::budget::Budget;
use crate::connection::Connection;
use crate::io::Io;
use crate::link::{Link, Piece, Purpose, Taker};
use crate::merge::Merger;
use crate::redirect::Redirects;
use crate::{ClientId, LinkId, NodeId};

/// What a job costs besides its request and its reply: its place in a queue that grows by doubling, its
/// two allocations, and its link's record of it.
pub(crate) const JOB_OVERHEAD: usize = 2 * size_of::<Job>() + 128;

#[derive(Debug, Default)]
pub(crate) struct Jobs {
    queue: VecDeque<Job>,
    /// The number of the first job. They count up, and wrap.
    first: u32,
    /// How many jobs are [`State::Waiting`].
    waiting: usize,
    /// The bytes that the jobs take.
    held: usize,
}

/// What a job is, which never changes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Task {
    pub(crate) target: Target,
    pub(crate) kind: Kind,
    /// Where the request has its key, if it has just one.
    pub(crate) sole_key: Option<Range<usize>>,
    /// It would hold up or endanger a lane.
    pub(crate) needs_lease: bool,
    /// It could run away, so it keeps off the main lanes, by which it would be killed.
    pub(crate) has_script: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Target {
    Slot(u16),
    #[default]
    Home,
    /// The home node, which may redirect it.
    Unknown,
    Node(NodeId),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Plain,
    Script,
    Blocking,
    Watch,
    /// An empty transaction, which shows whether the user may run one.
    Trial,
    /// A whole transaction of this many commands. A watched one must go where its keys are watched.
    Exec {
        commands: u32,
        is_watched: bool,
    },
}

/// Whether a waiting job may be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    Now,
    /// Only on this link, behind an earlier job.
    Behind(LinkId),
    Later,
    /// A later command has run, so this one must not.
    Missed,
}

/// What the end of its link has done to a job.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Loss {
    /// The job at this index may or may not have run.
    Unanswered(usize),
    /// The client has had part of the reply.
    CutShort,
}

#[derive(Debug, Default)]
struct Job {
    task: Task,
    state: State,
    request: Vec<u8>,
    reply: Vec<u8>,
    /// How many replies are still to come before the one that counts, and the first error among them.
    preamble: u32,
    objection: Option<Box<[u8]>>,
    redirects: Option<Box<Redirects>>,
    /// How many parts of the same request are before it, and after it.
    before: u32,
    after: u32,
    /// On the first part: how to merge several, and how many have ended.
    merger: Option<Box<Merger>>,
    ended: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Waiting,
    Sent(LinkId),
    /// Its reply is going straight to the client.
    Streaming(LinkId),
    Done,
}

impl Jobs {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    pub(crate) fn held(&self) -> usize {
        self.held
    }

    /// Whether a later request must stay in the client's input for now.
    #[inline]
    pub(crate) fn is_closed_to_more(&self) -> bool {
        self.waiting > 0 || self.queue.back().is_some_and(Job::is_alone)
    }

    pub(crate) fn has_waiting(&self) -> bool {
        self.waiting > 0
    }

    /// The link on which a blocking command is waiting.
    pub(crate) fn blocked_on(&self) -> Option<LinkId> {
        match self.queue.back().map(|job| (job.task.kind, job.state))? {
            (Kind::Blocking, State::Sent(link)) => Some(link),
            _ => None,
        }
    }

    /// Adds a job whose request is these pieces together.
    #[inline]
    pub(crate) fn push(&mut self, task: Task, pieces: &[&[u8]], budget: &mut Budget) {
        let (mut request, reply) = (budget.take_job_buffer(), budget.take_job_buffer());
        pieces.iter().for_each(|it| request.extend_from_slice(it));
        self.add(
            Job {
                task,
                request,
                reply,
                ..Job::default()
            },
            budget,
        );
    }

    /// Adds the jobs of one request that goes to several nodes.
    pub(crate) fn push_parts(
        &mut self,
        parts: Vec<(Task, Vec<u8>)>,
        merger: Merger,
        budget: &mut Budget,
    ) {
        let (count, mut merger) = (parts.len() as u32, Some(Box::new(merger)));
        for ((task, request), before) in parts.into_iter().zip(0..) {
            let (after, merger) = (count - before - 1, merger.take());
            self.add(
                Job {
                    task,
                    request,
                    before,
                    after,
                    merger,
                    ..Job::default()
                },
                budget,
            );
        }
    }

    /// Adds a reply of the proxy's own, which waits for its turn.
    pub(crate) fn push_reply(&mut self, reply: &[u8], budget: &mut Budget) {
        self.push(Task::default(), &[], budget);
        self.finish(self.queue.len() - 1, Some(reply), budget);
    }

    #[inline]
    fn add(&mut self, job: Job, budget: &mut Budget) {
        self.charge(0, job.size(), budget);
        self.waiting += 1;
        self.queue.push_back(job);
    }

    /// The index of the first waiting job from `start` on.
    #[inline]
    pub(crate) fn next_waiting(&self, start: usize) -> Option<usize> {
        let mut indexes = (start..self.queue.len()).take_while(|_| self.waiting > 0);
        indexes.find(|&index| self.queue[index].state == State::Waiting)
    }

    #[inline]
    pub(crate) fn task(&self, index: usize) -> &Task {
        &self.queue[index].task
    }

    pub(crate) fn request_size(&self, index: usize) -> usize {
        self.queue[index].request.len()
    }

    pub(crate) fn redirects(&mut self, index: usize) -> &mut Option<Box<Redirects>> {
        &mut self.queue[index].redirects
    }

    /// The node's last reply to a job, and the first error among the replies before that one.
    pub(crate) fn replies(&self, index: usize) -> (&[u8], Option<&[u8]>) {
        let job = &self.queue[index];
        (&job.reply, job.objection.as_deref())
    }

    pub(crate) fn turn(&self, index: usize) -> Turn {
        let job = &self.queue[index];
        let mut earlier = self.queue.range(..index - job.before as usize);
        let nearest = earlier.rfind(|it| it.state != State::Done && job.conflicts_with(it));
        if let Some(other) = nearest {
            return match other.state {
                State::Sent(link) | State::Streaming(link) if job.may_follow(other) => {
                    Turn::Behind(link)
                }
                _ => Turn::Later,
            };
        }
        let later = self.queue.range(index + 1 + job.after as usize..);
        for other in later.filter(|other| job.redirects.is_some() && job.conflicts_with(other)) {
            match other.state {
                State::Sent(_) => return Turn::Later,
                State::Done if !other.reply.starts_with(b"-") && !other.request.is_empty() => {
                    return Turn::Missed;
                }
                _ => {}
            }
        }
        Turn::Now
    }

    pub(crate) fn send(&mut self, index: usize, client: ClientId, link: &mut Link, io: &mut Io) {
        let (number, job) = (
            self.first.wrapping_add(index as u32),
            &mut self.queue[index],
        );
        self.waiting -= 1;
        job.preamble = match job.task.kind {
            Kind::Trial => 1,
            Kind::Exec { commands, .. } => 1 + commands,
            _ => 0,
        };
        (job.state, job.objection) = (State::Sent(link.id()), None);
        for _ in 0..=job.preamble {
            link.expect(Taker::Client(client, Purpose::Job(number)), io.now);
        }
        link.write(&job.request, io);
    }

    /// Takes a piece of a reply. Returns the job's index once its last reply is whole.
    ///
    /// The reply to the first job goes straight to the client if `may_stream`, unless it could be a
    /// redirect or has to be looked at.
    pub(crate) fn take_piece(
        &mut self,
        number: u32,
        piece: Piece<'_>,
        may_stream: bool,
        connection: &mut Connection,
        io: &mut Io,
    ) -> Option<usize> {
        let index = number.wrapping_sub(self.first) as usize;
        let job = &mut self.queue[index];
        let is_plain = matches!(job.task.kind, Kind::Plain | Kind::Script | Kind::Blocking);
        if let State::Sent(link) = job.state
            && index == 0
            && may_stream
            && is_plain
            && job.merger.is_none()
            && piece.is_first()
            && piece.bytes[0] != b'-'
        {
            job.state = State::Streaming(link);
        }
        if let State::Streaming(_) = job.state {
            connection.reply(piece.bytes, io);
            return piece.is_last.then_some(index);
        }
        job.reply.extend_from_slice(piece.bytes);
        let is_preamble = job.preamble > 0;
        if piece.is_last && is_preamble {
            job.preamble -= 1;
            if job.reply.starts_with(b"-") && job.objection.is_none() {
                job.objection = Some(job.reply[..].into());
            }
        }
        self.charge(0, piece.bytes.len(), &mut io.budget);
        if piece.is_last && is_preamble {
            self.set_reply(index, &[], &mut io.budget);
        }
        (piece.is_last && !is_preamble).then_some(index)
    }

    /// Returns `None` if the job has been dealt with, as a transaction is at the first of its replies.
    pub(crate) fn loss(&self, number: u32) -> Option<Loss> {
        let index = number.wrapping_sub(self.first) as usize;
        match self.queue.get(index)?.state {
            State::Sent(_) => Some(Loss::Unanswered(index)),
            State::Streaming(_) => Some(Loss::CutShort),
            State::Waiting | State::Done => None,
        }
    }

    /// Has a job that its node has not run wait to be sent again.
    pub(crate) fn retry(&mut self, index: usize, budget: &mut Budget) {
        self.queue[index].state = State::Waiting;
        self.waiting += 1;
        self.set_reply(index, &[], budget);
    }

    /// Marks a job as done, with the node's reply or with this one.
    pub(crate) fn finish(&mut self, index: usize, reply: Option<&[u8]>, budget: &mut Budget) {
        if let Some(reply) = reply {
            self.set_reply(index, reply, budget);
        }
        let job = &mut self.queue[index];
        self.waiting -= usize::from(job.state == State::Waiting);
        job.state = State::Done;
        let first = index - job.before as usize;
        self.queue[first].ended += 1;
    }

    /// Passes on the replies whose turn has come.
    pub(crate) fn deliver(&mut self, connection: &mut Connection, io: &mut Io) {
        while let Some(first) = self.queue.front().filter(|first| first.ended > first.after) {
            let parts = first.after + 1;
            match &first.merger {
                Some(merger) => {
                    let jobs = self.queue.range(..parts as usize);
                    let replies: Vec<_> = jobs.map(|job| &job.reply[..]).collect();
                    connection.reply(&merger.apply(&replies, &mut io.rng), io);
                }
                None => connection.reply(&first.reply, io),
            }
            self.remove(parts as usize, &mut io.budget);
        }
        if self.queue.is_empty() {
            self.queue.shrink_to(32);
        }
    }

    /// Drops the jobs, for a client that is being closed.
    pub(crate) fn clear(&mut self, budget: &mut Budget) {
        self.remove(self.queue.len(), budget);
        self.waiting = 0;
    }

    fn remove(&mut self, count: usize, budget: &mut Budget) {
        for job in self.queue.drain(..count) {
            self.held -= job.size();
            budget.charge(job.size(), 0);
            budget.return_job_buffer(job.reply);
            budget.return_job_buffer(job.request);
        }
        self.first = self.first.wrapping_add(count as u32);
    }

    fn set_reply(&mut self, index: usize, reply: &[u8], budget: &mut Budget) {
        let old = &mut self.queue[index].reply;
        let before = old.len();
        old.clear();
        old.extend_from_slice(reply);
        self.charge(before, reply.len(), budget);
    }

    #[inline]
    fn charge(&mut self, before: usize, after: usize, budget: &mut Budget) {
        self.held = self.held + after - before;
        budget.charge(before, after);
    }
}

impl Job {
    #[inline]
    fn size(&self) -> usize {
        JOB_OVERHEAD + self.request.len() + self.reply.len()
    }

    /// Whether it shares the queue with no later request.
    fn is_alone(&self) -> bool {
        self.task.needs_lease
            || self.task.kind == Kind::Trial
            || matches!(self.task.target, Target::Unknown | Target::Node(_))
    }

    /// A command with no slot, such as `PUBLISH` or `FLUSHALL`, keeps its place among all others.
    #[inline]
    fn conflicts_with(&self, other: &Self) -> bool {
        match (self.task.target, other.task.target) {
            (Target::Slot(ours), Target::Slot(theirs)) => ours == theirs,
            _ => true,
        }
    }

    fn may_follow(&self, other: &Self) -> bool {
        let is_alike = match (self.task.target, other.task.target) {
            (Target::Home, Target::Home) => true,
            _ => self.key().is_some() && self.key() == other.key(),
        };
        is_alike && self.redirects.is_none() && other.redirects.is_none() && !self.task.needs_lease
    }

    fn key(&self) -> Option<&[u8]> {
        self.request.get(self.task.sole_key.clone()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Time;
    use crate::ids::Id;

    /// Each job is a slot and a key. The one in the middle is waiting, and its turn is returned.
    fn turn(jobs: [(u16, &str, State); 3], is_redirected: bool) -> Turn {
        let job = |(slot, key, state): (u16, &str, State)| Job {
            task: Task {
                target: Target::Slot(slot),
                sole_key: Some(0..key.len()),
                ..Task::default()
            },
            request: key.into(),
            state,
            ..Job::default()
        };
        let mut jobs = Jobs {
            queue: jobs.map(job).into(),
            ..Jobs::default()
        };
        *jobs.redirects(1) = is_redirected.then(|| Box::new(Redirects::new(Time::default())));
        jobs.turn(1)
    }

    #[test]
    fn no_command_overtakes_another_on_its_slot() {
        use State::{Done, Waiting};
        let link = LinkId::from_parts(7, 1);
        let sent = State::Sent(link);
        let (job, unrelated) = ((1, "a", Waiting), (2, "z", sent));
        for (before, after, is_redirected, expected) in [
            (unrelated, unrelated, true, Turn::Now),
            ((1, "b", sent), unrelated, false, Turn::Later),
            ((1, "a", sent), unrelated, false, Turn::Behind(link)),
            ((1, "a", sent), unrelated, true, Turn::Later),
            ((1, "a", Done), (1, "a", sent), true, Turn::Later),
            ((1, "a", Done), (1, "a", Waiting), true, Turn::Now),
            ((1, "a", Done), (1, "a", Done), true, Turn::Missed),
        ] {
            assert_eq!(turn([before, job, after], is_redirected), expected);
        }
    }
}
