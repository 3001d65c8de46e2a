//! A client's queue of *jobs* in a cluster. A job is one request to one node. It can be sent again until a
//! node has run it, and keeps its reply until those before it have gone.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use super::chains::{Chains, Turn};
use super::job::{Job, Loss, Part, Wrapping};
use super::{Target, Task};
use crate::budget::Budget;
use crate::connection::Connection;
use crate::io::Io;
use crate::link::{Link, Piece, Purpose, Taker};
use crate::merge::Merger;
use crate::tally::Stamp;
use crate::{ClientId, LinkId};

/// How many jobs an idle client keeps room for.
const KEPT_ROOM: usize = 32;

/// A job's index is its place in the queue, which changes when replies are [delivered](Self::deliver). Its
/// number does not.
#[derive(Debug, Default)]
pub(crate) struct Jobs {
    stamp: Stamp,
    queue: VecDeque<Job>,
    /// The number of the first job. They count up, and wrap.
    first: u32,
    chains: Chains,
    /// How many jobs at the back are in no chain yet. A command with no slot, such as `PUBLISH` or `FLUSHALL`,
    /// keeps its place among all others. So the chains are either all for slots, or all for one such request.
    unchained: usize,
    /// The target of the job that was last put in a chain, which shows whether the chains are for
    /// slots.
    latest: Target,
    /// The bytes that the jobs take.
    held: usize,
    /// The last request of a pipeline has been answered since [`is_amid_pipeline`](Self::is_amid_pipeline) was called.
    has_ended_pipeline: bool,
    /// Pushes, each with the number of the job whose reply it must follow.
    pushes: VecDeque<(u32, Vec<u8>)>,
}

impl Jobs {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    #[inline]
    pub(crate) fn held(&self) -> usize {
        self.held
    }

    /// Whether a later request must stay in the client's input for now.
    #[inline]
    pub(crate) fn is_closed_to_more(&self) -> bool {
        self.is_held_up()
            || self.unchained > 0
            || self.queue.back().is_some_and(|it| it.task().is_alone())
    }

    /// Whether a job whose turn has come waits for a link, or for a pause to end.
    #[inline]
    pub(crate) fn is_held_up(&self) -> bool {
        self.chains.has_ready()
    }

    /// The link on which a blocking command is waiting.
    #[inline]
    pub(crate) fn blocked_on(&self) -> Option<LinkId> {
        self.queue.back()?.blocked_on()
    }

    /// Whether the first reply that the client awaits can come without this link being read.
    pub(crate) fn can_do_without(&self, link: LinkId) -> bool {
        let parts = self.queue.front().map_or(0, Job::parts);
        !self.queue.range(..parts).any(|job| job.may_need(link))
    }

    /// Whether it is the job of this number whose reply is going straight to the client.
    pub(crate) fn streams(&self, number: u32) -> bool {
        number == self.first && self.queue.front().is_some_and(Job::is_streaming)
    }

    /// Notes that the requests which arrived together, a *pipeline*, end with the last job.
    #[inline]
    pub(crate) fn end_pipeline(&mut self) {
        if let Some(job) = self.queue.back_mut() {
            job.end_pipeline();
        }
    }

    /// Whether all the replies since the last call are to a pipeline whose other replies should soon come.
    #[inline]
    pub(crate) fn is_amid_pipeline(&mut self) -> bool {
        let is_prompt = |job: &Job| job.task().is_ordinary() && !job.is_streaming();
        !std::mem::take(&mut self.has_ended_pipeline) && self.queue.front().is_some_and(is_prompt)
    }

    /// The turn of a request that is about to become a job.
    #[inline]
    pub(crate) fn turn_of_new(&self, task: &Task) -> Turn {
        match self.may_chain(task.target) {
            true => self.chains.turn_of_new(task.target, task.pipeline_key()),
            false => Turn::Later,
        }
    }

    #[inline]
    fn may_chain(&self, target: Target) -> bool {
        use Target::{Home, Slot};
        matches!((self.latest, target), (Slot(_), Slot(_)) | (Home, Home)) || self.chains.is_empty()
    }

    /// Adds an [ordinary](Task::is_ordinary) job whose turn it is, and sends it.
    #[inline]
    pub(crate) fn push_sent(
        &mut self,
        task: Task,
        request: &[u8],
        client: ClientId,
        link: &mut Link,
        io: &mut Io,
    ) {
        let taker = Taker::Client(client, Purpose::Job(self.number(self.queue.len())));
        link.expect(taker, self.stamp, io.now);
        let job = Job::sent(task, request, link, io).stamped(self.stamp);
        (self.chains).add_sent(task.target, link.id(), task.pipeline_key());
        (self.latest, self.held) = (task.target, self.held + job.size());
        self.queue.push_back(job);
    }

    /// Has the jobs that are added from now on counted as this request's.
    #[inline]
    pub(crate) fn set_stamp(&mut self, stamp: Stamp) {
        self.stamp = stamp;
    }

    /// Adds a job that waits to be sent.
    pub(crate) fn push(&mut self, task: Task, request: &[u8], budget: &mut Budget) {
        let mut copy = budget.take_job_buffer();
        copy.extend_from_slice(request);
        self.add(Job::waiting(task, copy, None, budget));
    }

    /// Adds the jobs of one request that goes to several nodes.
    pub(crate) fn push_parts(
        &mut self,
        parts: Vec<(Task, Vec<u8>)>,
        merger: Merger,
        budget: &mut Budget,
    ) {
        let places = Part::all(parts.len(), merger);
        for ((task, request), part) in parts.into_iter().zip(places) {
            self.add(Job::waiting(task, request, Some(part), budget));
        }
    }

    fn add(&mut self, job: Job) {
        let job = job.stamped(self.stamp);
        self.held += job.size();
        self.unchained += 1;
        self.queue.push_back(job);
    }

    /// Adds a reply of the proxy's own, which waits for its turn.
    pub(crate) fn push_reply(&mut self, reply: &[u8], budget: &mut Budget) {
        let mut job = Job::waiting(Task::default(), Vec::new(), None, budget).stamped(self.stamp);
        job.finish(Some(reply), budget);
        self.held += job.size();
        self.queue.push_back(job);
    }

    /// How many chains have a job to try. The caller takes each by [`pop_ready`](Self::pop_ready).
    #[inline]
    pub(crate) fn ready_count(&mut self) -> usize {
        let start = self.queue.len() - self.unchained;
        if self.unchained > 0 && self.may_chain(self.queue[start].task().target) {
            self.unchained = 0;
            for index in start..self.queue.len() {
                self.latest = self.queue[index].task().target;
                self.chains.add_waiting(self.latest, self.number(index));
            }
        }
        self.chains.ready_count()
    }

    pub(crate) fn pop_ready(&mut self) -> Option<Target> {
        self.chains.pop_ready()
    }

    /// Keeps a chain ready, so that it is tried again when the client is next woken.
    pub(crate) fn hold_up(&mut self, chain: Target) {
        self.chains.make_ready(chain);
    }

    /// The indexes of a chain's waiting jobs, in order.
    pub(crate) fn waiting(&self, chain: Target) -> impl Iterator<Item = usize> {
        self.chains.waiting(chain).map(|it| self.index_of(it))
    }

    /// The turn of the first waiting job of a chain.
    pub(crate) fn turn(&self, index: usize) -> Turn {
        let job = &self.queue[index];
        (self.chains).turn(job.task().target, self.number(index), job.pipeline_key())
    }

    /// Sends the first waiting job of a chain, on its own or as part of a run.
    pub(crate) fn send(
        &mut self,
        index: usize,
        is_in_run: bool,
        client: ClientId,
        link: &mut Link,
        io: &mut Io,
    ) {
        let taker = Taker::Client(client, Purpose::Job(self.number(index)));
        let job = &mut self.queue[index];
        let (target, key) = (job.task().target, job.pipeline_key());
        match job.wrapping() {
            Wrapping::MustBeBare => {}
            _ if is_in_run => job.set_wrapping(Wrapping::InRun),
            _ => job.set_wrapping(Wrapping::Bare),
        }
        job.send(taker, link, io);
        self.chains.take_waiting(target);
        (self.chains).add_sent(target, link.id(), key.filter(|_| !is_in_run));
    }

    /// Takes a piece of a reply. Returns the job's index once its last reply is whole.
    ///
    /// The reply to the first job goes straight to the client, unless it has to be looked at.
    #[inline]
    pub(crate) fn take_piece(
        &mut self,
        number: u32,
        piece: Piece<'_>,
        connection: &mut Connection,
        io: &mut Io,
    ) -> Option<usize> {
        let index = self.index_of(number);
        if index == 0 && self.queue[0].try_stream(piece) {
            connection.pass_on(piece.bytes, piece.is_last, io);
            return piece.is_last.then_some(0);
        }
        self.resize(index, |job| job.take_piece(piece, &mut io.budget))
            .then_some(index)
    }

    /// Returns `None` if the job has been dealt with, as a transaction is at the first of its replies.
    pub(crate) fn loss(&self, number: u32) -> Option<(usize, Loss)> {
        let index = self.index_of(number);
        Some((index, self.queue.get(index)?.loss()?))
    }

    /// Has a job that its node has not run wait to be sent again. `link` is the one that it went on.
    pub(crate) fn retry(&mut self, index: usize, link: &Link, budget: &mut Budget) {
        self.resize(index, |job| job.retry(link, budget));
        let target = self.queue[index].task().target;
        self.chains.add_waiting(target, self.number(index));
        self.chains.end(target, true, None);
    }

    /// Marks a job as done, with the node's reply or with this one. If it has not been sent, it must be the
    /// first of its chain that waits.
    #[inline]
    pub(crate) fn finish(&mut self, index: usize, reply: Option<&[u8]>, budget: &mut Budget) {
        let (number, job) = (self.number(index), &self.queue[index]);
        let (target, was_sent, before) = (job.task().target, !job.is_waiting(), job.parts_before());
        let has_run = self.resize(index, |job| job.finish(reply, budget));
        self.queue[index - before].count_ended_part();
        if !was_sent {
            self.chains.take_waiting(target);
        }
        (self.chains).end(target, was_sent, has_run.then_some(number));
    }

    /// Passes on the replies whose turn has come.
    #[inline]
    pub(crate) fn deliver(&mut self, connection: &mut Connection, io: &mut Io) {
        while let Some(first) = self.queue.front().filter(|it| it.is_answered()) {
            let parts = first.parts();
            match first.merger() {
                Some(merger) => {
                    let replies: Vec<_> = self.queue.range(..parts).map(Job::reply).collect();
                    connection.answer(first.stamp(), &merger.apply(&replies, &mut io.rng), io);
                }
                None if first.reply().is_empty() => {}
                None => connection.answer(first.stamp(), first.reply(), io),
            }
            self.remove(parts, &mut io.budget);
            while let Some(push) = self.pop_due_push(&mut io.budget) {
                connection.notify(&push, io);
            }
        }
        if self.queue.is_empty() && self.queue.capacity() > KEPT_ROOM {
            self.queue.shrink_to(KEPT_ROOM);
            self.chains.shrink(KEPT_ROOM);
        }
    }

    /// Passes on a push, behind the replies that came before it. Were an invalidation to overtake the value
    /// that it is about, the client would cache that value for good.
    pub(crate) fn notify(&mut self, push: &[u8], connection: &mut Connection, io: &mut Io) {
        match self.queue.iter().rposition(|job| !job.reply().is_empty()) {
            None => connection.notify(push, io),
            Some(index) => {
                self.held += push.len();
                io.budget.charge(0, push.len());
                self.pushes.push_back((self.number(index), push.into()));
            }
        }
    }

    #[inline]
    fn pop_due_push(&mut self, budget: &mut Budget) -> Option<Vec<u8>> {
        let &(number, _) = self.pushes.front()?;
        if self.index_of(number) < self.queue.len() {
            return None;
        }
        let (_, push) = self.pushes.pop_front()?;
        self.held -= push.len();
        budget.charge(push.len(), 0);
        Some(push)
    }

    /// Drops the jobs, for a client that is being closed.
    pub(crate) fn clear(&mut self, budget: &mut Budget) {
        self.remove(self.queue.len(), budget);
        while self.pop_due_push(budget).is_some() {}
        (self.chains, self.unchained) = Default::default();
    }

    #[inline]
    fn remove(&mut self, count: usize, budget: &mut Budget) {
        for job in std::iter::from_fn(|| self.queue.pop_front()).take(count) {
            self.held -= job.size();
            self.has_ended_pipeline |= job.ends_pipeline();
            job.free(budget);
        }
        self.first = self.number(count);
    }

    /// Makes a change that may change a job's size.
    #[inline]
    fn resize<T>(&mut self, index: usize, change: impl FnOnce(&mut Job) -> T) -> T {
        let job = &mut self.queue[index];
        let before = job.size();
        let result = change(job);
        self.held = self.held + job.size() - before;
        result
    }

    #[inline]
    fn number(&self, index: usize) -> u32 {
        self.first.wrapping_add(index as u32)
    }

    #[inline]
    fn index_of(&self, number: u32) -> usize {
        number.wrapping_sub(self.first) as usize
    }
}

impl Index<usize> for Jobs {
    type Output = Job;

    #[inline]
    fn index(&self, index: usize) -> &Job {
        &self.queue[index]
    }
}

impl IndexMut<usize> for Jobs {
    fn index_mut(&mut self, index: usize) -> &mut Job {
        &mut self.queue[index]
    }
}
