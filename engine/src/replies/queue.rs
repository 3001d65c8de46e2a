//! One client's reply queue.
//!
//! Most replies are *forwarded*: they come from one link, in order, and pass to the client as they come. The queue
//! only counts those, so it allocates nothing for them. Any other reply has an entry, which is due when the forwarded
//! replies ahead of it have come.
//!
//! A reply of the proxy's own can wait behind any other. The rest have *sources*: a link, a feed, or the nodes that jobs
//! go to. A client uses one source at a time, which is what keeps its requests in order too.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::rc::Rc;

use rdmux_protocol::session::Change;

use super::{Connection, Job, Loss, Note};
use crate::buffers::{Account, Buffer};
use crate::driver::LinkId;
use crate::io::Io;
use crate::links::{Piece, Purpose};
use crate::metrics::Stamp;

/// How many entries an idle client keeps room for.
pub(crate) const KEPT_ROOM: usize = 32;

/// Entries are known by their *numbers*, which count up and wrap. Indexing by one that is not a job's panics.
#[derive(Debug)]
pub(crate) struct Replies {
    connection: Connection,
    len: usize,
    /// The link that owes replies, and how many it has been asked for and has given. Those counts wrap.
    link: Option<LinkId>,
    asked: u32,
    answered: u32,
    /// How many of its replies come up to and include the last that may block.
    blocked: u32,
    entries: VecDeque<Entry>,
    /// The number of the first entry.
    first: u32,
    /// Pushes, each with the number of the entry that it must follow.
    pushes: VecDeque<(u32, Buffer)>,
    account: Option<Account>,
    /// The last job of a pipeline has been answered since [`flush`](Self::flush) was called.
    has_ended_pipeline: bool,
}

#[derive(Debug)]
enum Entry {
    /// One of the link's replies, which the proxy must look at.
    Noted(Note),
    /// A reply of the proxy's own, and how many replies the link must have given first.
    Local(Buffer, Stamp, u32),
    Job(Job),
    /// This feed's answer to a request that subscribes or unsubscribes.
    Feed(LinkId),
    /// A large message that is going to the client in pieces, so that nothing else may.
    Message,
}

impl Entry {
    #[inline]
    fn job(&self) -> Option<&Job> {
        match self {
            Self::Job(job) => Some(job),
            _ => None,
        }
    }
}

impl Replies {
    pub(crate) fn new(connection: Connection) -> Self {
        Self {
            connection,
            len: 0,
            link: None,
            asked: 0,
            answered: 0,
            blocked: 0,
            entries: VecDeque::new(),
            first: 0,
            pushes: VecDeque::new(),
            account: None,
            has_ended_pipeline: false,
        }
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.connection
    }

    pub(crate) fn connection_mut(&mut self) -> &mut Connection {
        &mut self.connection
    }

    pub(crate) fn into_connection(self) -> Connection {
        self.connection
    }

    /// How many replies are awaited. Each job counts as one, and so does a message that has begun.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The link that owes replies, other than to jobs.
    pub(crate) fn link(&self) -> Option<LinkId> {
        self.link
    }

    /// The feed that owes answers.
    #[inline]
    pub(crate) fn feed(&self) -> Option<LinkId> {
        match self.entries.front()? {
            &Entry::Feed(feed) => Some(feed),
            _ => None,
        }
    }

    pub(crate) fn is_amid_message(&self) -> bool {
        matches!(self.entries.front(), Some(Entry::Message))
    }

    /// The link on which a request may wait in the server for as long as it likes.
    #[inline]
    pub(crate) fn blocked_on(&self) -> Option<LinkId> {
        match self.blocked {
            0 => self.last_job()?.blocked_on(),
            _ => self.link,
        }
    }

    /// For what is held until it has been answered: jobs, a queued transaction, and replies that are not yet due.
    pub(crate) fn account(&mut self, io: &Io) -> &Account {
        self.account.get_or_insert_with(|| io.budget.open_account())
    }

    pub(crate) fn held(&self) -> usize {
        self.account.as_ref().map_or(0, Account::held)
    }

    /// Awaits one more reply from a link. Returns what the link must record for it.
    #[inline]
    pub(crate) fn expect(&mut self, link: LinkId, note: Option<Note>) -> Purpose {
        debug_assert!(self.is_empty() || self.link == Some(link));
        (self.link, self.asked) = (Some(link), self.asked.wrapping_add(1));
        self.len += 1;
        note.map_or(Purpose::Forward, |note| {
            let purpose = note.purpose();
            self.entries.push_back(Entry::Noted(note));
            purpose
        })
    }

    /// Says that the last request on the link may block.
    pub(crate) fn mark_blocking(&mut self) {
        self.blocked = self.asked.wrapping_sub(self.answered);
    }

    /// Passes on a piece of the link's next reply, which has no note.
    #[inline]
    pub(crate) fn forward(&mut self, piece: Piece<'_>, io: &mut Io) {
        self.connection.pass_on(piece.bytes, piece.is_last, io);
        if piece.is_last {
            self.count_answer();
            self.deliver(io);
        }
    }

    /// Ends the link's next reply, which has a note. [`deliver`](Self::deliver) must follow.
    pub(crate) fn take_note(&mut self) -> Option<Note> {
        self.count_answer();
        self.first = self.first.wrapping_add(1);
        match self.entries.pop_front()? {
            Entry::Noted(note) => Some(note),
            _ => None,
        }
    }

    #[inline]
    fn count_answer(&mut self) {
        (self.len, self.answered) = (self.len - 1, self.answered.wrapping_add(1));
        self.blocked = self.blocked.saturating_sub(1);
        if self.answered == self.asked {
            self.link = None;
        }
    }

    /// The changes to the session whose replies have yet to come.
    pub(crate) fn changes(&self) -> impl Iterator<Item = &Change> {
        self.entries.iter().filter_map(|entry| match entry {
            Entry::Noted(Note::Change(change)) => Some(change),
            _ => None,
        })
    }

    /// Gives a reply of the proxy's own, in its turn.
    pub(crate) fn answer(&mut self, stamp: Stamp, reply: &[u8], io: &mut Io) {
        if self.is_empty() {
            return self.connection.answer(stamp, reply, io);
        }
        let mut reply = Buffer::copy_of(reply, self.account(io));
        reply.add_overhead(size_of::<Entry>());
        self.push(Entry::Local(reply, stamp, self.asked));
    }

    /// The same for a reply that other clients get too. A large one is not copied, unless it must wait its turn.
    pub(crate) fn answer_shared(&mut self, reply: &Rc<Buffer>, io: &mut Io) {
        match self.is_empty() && reply.len() >= io.settings.thresholds.write_through {
            true => self.connection.notify_shared(reply, io),
            false => self.answer(Stamp::default(), reply, io),
        }
    }

    /// Awaits one more answer from a feed. [`end`](Self::end) must follow when that has been passed on.
    pub(crate) fn expect_feed(&mut self, feed: LinkId) {
        self.push(Entry::Feed(feed));
    }

    /// The same for a large message. The queue must be empty.
    pub(crate) fn begin_message(&mut self) {
        self.push(Entry::Message);
    }

    /// Ends the first entry, which is for a feed's answer or message.
    pub(crate) fn end(&mut self, io: &mut Io) {
        self.remove_first();
        self.deliver(io);
    }

    /// Passes on a push, behind the replies that came before it. Were an invalidation to overtake the value
    /// that it is about, the client would cache that value for good.
    pub(crate) fn notify(&mut self, push: &[u8], io: &mut Io) {
        let has_come = |entry: &Entry| entry.job().is_some_and(|it| !it.reply().is_empty());
        match self.entries.iter().rposition(has_come) {
            None => self.connection.notify(push, io),
            Some(place) => {
                let push = Buffer::copy_of(push, self.account(io));
                self.pushes
                    .push_back((self.first.wrapping_add(place as u32), push));
            }
        }
    }

    /// The number that the next entry will have.
    pub(crate) fn next_number(&self) -> u32 {
        self.first.wrapping_add(self.entries.len() as u32)
    }

    #[inline]
    pub(crate) fn push_job(&mut self, job: Job) {
        debug_assert!(self.link.is_none() && self.feed().is_none());
        self.push(Entry::Job(job));
    }

    #[inline]
    fn push(&mut self, entry: Entry) {
        self.len += 1;
        self.entries.push_back(entry);
    }

    fn first_job(&self) -> Option<&Job> {
        self.entries.front()?.job()
    }

    pub(crate) fn last_job(&self) -> Option<&Job> {
        self.entries.back()?.job()
    }

    /// Returns `None` if the job has been dealt with, as a transaction is at the first of its replies.
    pub(crate) fn loss(&self, number: u32) -> Option<Loss> {
        self.entries.get(self.place_of(number))?.job()?.loss()
    }

    /// Takes a piece of a job's reply. Returns whether its last reply is whole.
    ///
    /// The reply to the first job goes straight to the client, unless it has to be looked at.
    #[inline]
    pub(crate) fn take_piece(&mut self, number: u32, piece: Piece<'_>, io: &mut Io) -> bool {
        if number == self.first && self[number].try_stream(piece) {
            self.connection.pass_on(piece.bytes, piece.is_last, io);
            return piece.is_last;
        }
        self[number].take_piece(piece)
    }

    /// Whether the arriving reply for this purpose goes to the client unchanged, and so can be spliced.
    pub(crate) fn passes_on(&self, purpose: Purpose) -> bool {
        match purpose {
            Purpose::Job(number) => self[number].is_streaming(),
            purpose => purpose == Purpose::Forward,
        }
    }

    /// Ends a job, with the node's reply or with this one. Returns whether it is known to have run.
    #[inline]
    pub(crate) fn finish_job(&mut self, number: u32, reply: Option<&[u8]>) -> bool {
        let job = &mut self[number];
        let has_run = job.finish(reply);
        if let Some(before) = job.parts_before() {
            self[number.wrapping_sub(before)].count_ended_part();
        }
        has_run
    }

    /// Passes on the replies that are due.
    #[inline]
    pub(crate) fn deliver(&mut self, io: &mut Io) {
        if !self.entries.is_empty() {
            self.deliver_entries(io);
        }
    }

    #[inline(never)]
    fn deliver_entries(&mut self, io: &mut Io) {
        while let Some(entry) = self.entries.front() {
            match entry {
                &Entry::Local(ref reply, stamp, due) if due == self.answered => {
                    self.connection.answer(stamp, reply, io);
                }
                Entry::Job(job) if job.is_answered() => match job.merger() {
                    None if job.reply().is_empty() => {}
                    None => self.connection.answer(job.stamp(), job.reply(), io),
                    Some(merger) => {
                        let replies: Vec<_> = self.first_jobs().map(Job::reply).collect();
                        let (count, merged) = (replies.len(), merger.apply(&replies, &mut io.rng));
                        self.connection.answer(job.stamp(), &merged, io);
                        (1..count).for_each(|_| self.remove_first());
                    }
                },
                _ => return,
            }
            self.remove_first();
            while let Some((number, push)) = self.pushes.front()
                && self.place_of(*number) >= self.entries.len()
            {
                self.connection.notify(push, io);
                self.pushes.pop_front();
            }
        }
        self.entries.shrink_to(KEPT_ROOM);
    }

    #[inline]
    fn remove_first(&mut self) {
        if let Some(Entry::Job(job)) = &self.entries.pop_front() {
            self.has_ended_pipeline |= job.ends_pipeline();
        }
        (self.len, self.first) = (self.len - 1, self.first.wrapping_add(1));
    }

    /// The jobs of the first request.
    fn first_jobs(&self) -> impl Iterator<Item = &Job> {
        let parts = self.first_job().map_or(0, Job::parts);
        self.entries.range(..parts).filter_map(Entry::job)
    }

    /// Whether the first reply that the client awaits can come without this link being read.
    pub(crate) fn can_do_without(&self, link: LinkId) -> bool {
        self.link != Some(link) && !self.first_jobs().any(|job| job.may_need(link))
    }

    /// Notes that the requests which arrived together, a *pipeline*, have all been dispatched.
    pub(crate) fn end_pipeline(&mut self) {
        if let Some(Entry::Job(job)) = self.entries.back_mut() {
            job.end_pipeline();
        }
    }

    /// Writes the client's output, unless all the replies since the last call are to a pipeline whose other replies
    /// should soon come from other nodes.
    #[inline]
    pub(crate) fn flush(&mut self, io: &mut Io) {
        let is_prompt = |job: &Job| job.task().is_ordinary() && !job.is_streaming();
        let has_ended = std::mem::take(&mut self.has_ended_pipeline);
        match !has_ended && self.first_job().is_some_and(is_prompt) {
            true => self.connection.flush_soon(io),
            false => self.connection.flush(io),
        }
    }

    fn place_of(&self, number: u32) -> usize {
        number.wrapping_sub(self.first) as usize
    }
}

impl Index<u32> for Replies {
    type Output = Job;

    #[inline]
    fn index(&self, number: u32) -> &Job {
        self.entries[self.place_of(number)]
            .job()
            .expect("the number is a job's")
    }
}

impl IndexMut<u32> for Replies {
    #[inline]
    fn index_mut(&mut self, number: u32) -> &mut Job {
        let place = self.place_of(number);
        match &mut self.entries[place] {
            Entry::Job(job) => job,
            _ => unreachable!("the number is a job's"),
        }
    }
}
