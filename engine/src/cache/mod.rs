//! The read cache. docs/cache.md says what it promises.
//!
//! A pool's entries are *filled* on its *cache lane*, which has `CLIENT TRACKING` on. The server puts a key's
//! invalidation in that lane's stream while the write runs. So once a later `PING` has been answered, each entry that is
//! left was current when the `PING` ran.
//!
//! A *round* is what one turn sends on the cache lanes: the fills, and then that `PING`, which is the *check*. A read
//! stays at the head of its client's input until a round that was sent after it arrived has ended. It is then a hit if
//! its entry is left, and otherwise goes to the server as any request does. So the client's later writes wait for it,
//! and nothing is ever sent twice for a client. A client that awaits replies from the server does not use the cache.

mod admission;
mod reader;
mod reads;
mod store;
mod support;
mod tracker;

use std::iter::once;
use std::rc::Rc;
use std::time::Duration;

use admission::Admission;
pub(crate) use reader::Reader;
pub(crate) use reads::Read;
use store::Store;
pub use support::{cache_objection, cache_refusal};
use tracker::Tracker;

use crate::buffers::Buffer;
use crate::driver::{ClientId, LinkId, PoolId, Time};
use crate::io::{Io, Timer};
use crate::links::{Lane, Links, Piece};
use crate::resp::requests;

/// How often old entries are freed, and lanes that have ended or are late are noticed.
const TICK: Duration = Duration::from_millis(25);

/// For how long nothing is cached after an [unreported](crate::driver::unreported) command. Its client may have left
/// without waiting for it.
const SUSPENSION: Duration = Duration::from_secs(1);

/// How many of a pipeline's requests one round is asked to vouch for.
const LOOKAHEAD: usize = 256;

/// The most slots in each of the two tables that are indexed by a hash. More would not stay in the processor's cache.
const MAX_SLOTS: usize = 1 << 16;

/// Rounds count up from 1, over all lanes together.
type Round = u64;

/// A round, and a time before it was sent.
#[derive(Clone, Copy, Debug, Default)]
struct Proof {
    round: Round,
    at: Time,
}

#[derive(Debug)]
pub(crate) struct Cache {
    /// `--cache`, or zero.
    size: usize,
    store: Store,
    admission: Admission,
    /// By the index of each one's link.
    trackers: Vec<Option<Box<Tracker>>>,
    /// The round that has yet to be sent, and the lanes that take part in it.
    round: Round,
    joined: Vec<LinkId>,
    /// The count of unreported commands when it was last looked at, and when the last one's
    /// suspension ends.
    unreported: u64,
    suspended_until: Time,
    /// The last reason that was logged for a server's not supporting the cache.
    objection: String,
}

/// A client's head request, which is a read that may be cached.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Query<'a> {
    pub(crate) client: ClientId,
    pub(crate) pool: PoolId,
    pub(crate) read: Read<'a>,
    /// The input behind it.
    pub(crate) following: &'a [u8],
    /// All of the client's earlier requests have run, and have been answered.
    pub(crate) is_settled: bool,
    /// How large the client's replies have lately been.
    pub(crate) expected_size: usize,
}

#[derive(Debug)]
pub(crate) enum Verdict {
    /// The reply, and the cache lane that vouches for it.
    Hit(Rc<Buffer>, LinkId),
    /// The client will be woken.
    Wait,
    /// The read must go to the server.
    Miss,
}

impl Cache {
    pub(crate) fn new(size: usize, seed: u64) -> Self {
        let (store, admission) = Self::tables(size, seed);
        Self {
            size,
            store,
            admission,
            trackers: Vec::new(),
            round: 1,
            joined: Vec::new(),
            unreported: 0,
            suspended_until: Time::default(),
            objection: String::new(),
        }
    }

    fn slots(size: usize) -> usize {
        1 << (size / 512).clamp(1, MAX_SLOTS).ilog2()
    }

    fn size_of_tables(size: usize) -> usize {
        size.min(Self::slots(size) * (Store::SLOT + Admission::SLOT))
    }

    fn tables(size: usize, seed: u64) -> (Store, Admission) {
        let (slots, room) = (Self::slots(size), size - Self::size_of_tables(size));
        (
            Store::new(room, slots, seed as usize),
            Admission::new(slots),
        )
    }

    /// Takes a new `--cache`. A change empties it.
    pub(crate) fn resize(&mut self, size: usize, io: &mut Io) {
        if std::mem::replace(&mut self.size, size) != size {
            (self.store, self.admission) = Self::tables(size, io.rng.u64(..));
        }
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.size > 0
    }

    /// How many bytes it takes.
    pub(crate) fn used(&self) -> usize {
        Self::size_of_tables(self.size) + self.store.used()
    }

    /// Call again when the client is woken.
    #[inline]
    pub(crate) fn consult(
        &mut self,
        query: Query<'_>,
        reader: &mut Reader,
        links: &mut Links,
        io: &mut Io,
    ) -> Verdict {
        if reader.has_missed() {
            return Verdict::Miss;
        }
        let hash = self.store.hash(query.pool, query.read);
        let verdict = match query.is_settled && !self.is_suspended(io) {
            true => self.judge(hash, query, reader, links, io),
            false => Verdict::Miss,
        };
        match &verdict {
            Verdict::Hit(..) => reader.note_hit(),
            Verdict::Wait => reader.note_wait(),
            Verdict::Miss => {
                reader.note_miss();
                io.counters.cache_misses += 1;
                self.admission.note_miss(hash, io.now);
            }
        }
        verdict
    }

    #[inline]
    fn is_suspended(&mut self, io: &Io) -> bool {
        let Some(unreported) = io.settings.commons.unreported.count() else {
            return true;
        };
        if std::mem::replace(&mut self.unreported, unreported) != unreported {
            self.suspended_until = io.now + SUSPENSION;
            self.store.clear();
        }
        io.now < self.suspended_until
    }

    #[inline]
    fn judge(
        &mut self,
        hash: u64,
        query: Query<'_>,
        reader: &mut Reader,
        links: &mut Links,
        io: &mut Io,
    ) -> Verdict {
        let (read, staleness) = (query.read, io.settings.cache_staleness);
        let ticket = reader.round_after_head(query.following.len());
        let tracker = self.tracker_for(query.pool, read, links, io);
        let found = tracker.and_then(|it| Some((it, it.find(hash, read, &self.store, io.now)?)));
        if let Some((tracker, entry)) = found {
            let (link, (proved, asked)) = (tracker.link(), tracker.proofs(entry));
            let is_exact = ticket.is_some_and(|it| proved.round >= it);
            match (entry.reply(), ticket) {
                (Some(reply), _) if is_exact || reader.tolerates(proved, staleness, io.now) => {
                    let reply = Rc::clone(reply);
                    // The next round is sent early, so that a busy reader never has to wait for one.
                    if !is_exact && io.now >= asked.at + staleness / 2 && tracker.is_prompt(io) {
                        self.ask(hash, read, link, io);
                    }
                    self.count_hit(hash, link, reply.len(), io);
                    return Verdict::Hit(reply, link);
                }
                (reply, Some(round))
                    if tracker.is_prompt(io)
                        && (reply.is_none() && entry.filled() <= round
                            || !tracker.has_ended(round)) =>
                {
                    let is_coming = tracker.has_asked(round) && !tracker.has_ended(round);
                    self.wait(
                        query.client,
                        link,
                        if is_coming { round } else { self.round },
                        io,
                    );
                    return Verdict::Wait;
                }
                _ => {}
            }
        }
        if ticket.is_some() {
            self.admission.note_vain_wait();
            return Verdict::Miss;
        } else if found.is_none() && !self.admission.admits(hash, io.now) {
            return Verdict::Miss;
        }
        self.begin_wait(query, reader, links, io)
            .unwrap_or(Verdict::Miss)
    }

    /// The read that an entry was filled for counts as a miss.
    #[inline]
    fn count_hit(&mut self, hash: u64, link: LinkId, bytes: usize, io: &mut Io) {
        if self
            .store
            .get_mut(hash, link)
            .is_some_and(|it| it.note_use())
        {
            io.counters.cache_misses += 1;
        } else {
            io.counters.cache_hits += 1;
            io.counters.cache_saved_bytes += bytes as u64;
            self.admission.note_hit(bytes);
        }
    }

    /// Has the client wait for the next round, if that is likely to answer its whole pipeline, or large replies at the
    /// front of it. The wait would otherwise only add a round trip.
    fn begin_wait(
        &mut self,
        query: Query<'_>,
        reader: &mut Reader,
        links: &mut Links,
        io: &mut Io,
    ) -> Option<Verdict> {
        let Query {
            pool, following, ..
        } = query;
        let pipeline =
            || once(Some(query.read)).chain(requests(following).take(LOOKAHEAD).map(Read::parse));
        let (mut count, mut length, mut bytes, mut needs_more) = (0, 0, 0, false);
        for read in pipeline() {
            let Some((read, size)) =
                read.and_then(|it| Some((it, self.prospect(it, query, links, io)?)))
            else {
                (bytes >= io.settings.thresholds.bulk).then_some(())?;
                break;
            };
            (count, length, bytes) = (count + 1, length + read.request().len(), bytes + size.0);
            needs_more |= size.1;
        }
        for read in pipeline()
            .flatten()
            .take(if needs_more { count } else { 0 })
        {
            let link = self.tracker_for(pool, read, links, io)?.link();
            self.ask(self.store.hash(pool, read), read, link, io);
        }
        let link = self.tracker_for(pool, query.read, links, io)?.link();
        reader.take_ticket(
            self.round,
            query.read.request().len() + following.len() - length,
        );
        self.wait(query.client, link, self.round, io);
        Some(Verdict::Wait)
    }

    /// If the next round can answer a read: the size of its reply as far as that is known, and whether the round needs
    /// more for it than a check. It opens the lane for a read that has been admitted.
    #[inline]
    fn prospect(
        &mut self,
        read: Read<'_>,
        query: Query<'_>,
        links: &mut Links,
        io: &mut Io,
    ) -> Option<(usize, bool)> {
        let hash = self.store.hash(query.pool, read);
        let is_admitted = |cache: &Self| {
            cache.admission.admits(hash, io.now)
                && cache.store.has_room_for(read)
                && query.expected_size <= cache.store.longest_reply()
        };
        let Some(tracker) = self.tracker_for(query.pool, read, links, io) else {
            if is_admitted(self) {
                self.start_tracker(query.pool, read, links, io);
            }
            return None;
        };
        let prospect = match tracker.find(hash, read, &self.store, io.now) {
            Some(entry) => {
                let size = entry.reply().map(|it| it.len());
                (size.is_none_or(|it| self.admission.is_worth_a_round(it)))
                    .then_some((size.unwrap_or(0), tracker.is_sharded()))?
            }
            None => (is_admitted(self) && tracker.can_fill(read)).then_some((0, true))?,
        };
        (tracker.is_prompt(io) && links[tracker.link()].takes_requests(io)).then_some(prospect)
    }

    #[inline]
    fn tracker_for(
        &self,
        pool: PoolId,
        read: Read<'_>,
        links: &Links,
        io: &Io,
    ) -> Option<&Tracker> {
        let link = links.lane(pool, read.node(&io.topology)?, Lane::Cache)?;
        self.trackers
            .get(link.index())?
            .as_deref()
            .filter(|it| it.link() == link)
    }

    fn tracker_of(trackers: &mut [Option<Box<Tracker>>], link: LinkId) -> Option<&mut Tracker> {
        trackers
            .get_mut(link.index())?
            .as_deref_mut()
            .filter(|it| it.link() == link)
    }

    fn start_tracker(
        &mut self,
        pool: PoolId,
        read: Read<'_>,
        links: &mut Links,
        io: &mut Io,
    ) -> Option<()> {
        let link = links.cache_lane(pool, read.node(&io.topology)?, io)?;
        let is_for_resp3 = links.identity(pool).is_resp3;
        let tracker = Box::new(Tracker::start(&mut links[link], is_for_resp3, io));
        self.trackers
            .resize_with(self.trackers.len().max(link.index() + 1), || None);
        self.trackers[link.index()]
            .replace(tracker)?
            .wake(Round::MAX, io);
        Some(())
    }

    fn next_round(&self, io: &Io) -> Proof {
        Proof {
            round: self.round,
            at: io.now,
        }
    }

    /// Has the next round vouch for a read: it fills the entry if there is none, and in a cluster tests its node.
    fn ask(&mut self, hash: u64, read: Read<'_>, link: LinkId, io: &Io) -> Option<()> {
        let round = self.next_round(io);
        let tracker = Self::tracker_of(&mut self.trackers, link)?;
        self.joined.extend(tracker.join(round).then_some(link));
        let has_work = match tracker.find(hash, read, &self.store, io.now) {
            Some(_) => tracker.is_sharded() && self.store.get_mut(hash, link)?.ask(round),
            None => self.store.has_room_for(read) && self.store.insert(hash, link, read, round),
        };
        has_work.then(|| tracker.queue(hash))
    }

    fn wait(&mut self, client: ClientId, link: LinkId, round: Round, io: &Io) {
        let next = self.next_round(io);
        if let Some(tracker) = Self::tracker_of(&mut self.trackers, link) {
            self.joined
                .extend((round == next.round && tracker.join(next)).then_some(link));
            tracker.add_waiter(client, round);
        }
    }

    /// Sends the round, if any lane has joined it. Call it once the turn's requests have been read, so that they
    /// all share it.
    #[inline]
    pub(crate) fn run(&mut self, links: &mut Links, io: &mut Io) {
        if self.joined.is_empty() {
            return;
        }
        for id in self.joined.drain(..) {
            if let Some((tracker, link)) =
                Self::tracker_of(&mut self.trackers, id).zip(links.get_mut(id))
            {
                self.admission
                    .note_round(tracker.send_round(&mut self.store, link, io));
            }
        }
        self.round += 1;
        io.timers.set(Timer::Cache, io.now + TICK);
    }

    /// Takes a piece of a reply or of an invalidation from a cache lane.
    pub(crate) fn take_piece(
        &mut self,
        id: LinkId,
        piece: Piece<'_>,
        links: &mut Links,
        io: &mut Io,
    ) {
        let (Some(tracker), link) = (Self::tracker_of(&mut self.trackers, id), &mut links[id])
        else {
            return;
        };
        if link.incoming().is_push() {
            return tracker.take_push(piece, self.round, &mut self.store, link);
        }
        match tracker.take_reply(piece, (&mut self.store, &mut self.admission), link, io) {
            Err(reason) if reason != self.objection => {
                io.report(
                    link.node(),
                    format!(
                        "reads from {} are not cached, since {reason}",
                        link.address()
                    ),
                );
                self.objection = reason;
            }
            _ => {}
        }
    }

    /// For [`Timer::Cache`]: frees what is old, and lets go of the clients that wait for a lane in vain.
    pub(crate) fn tick(&mut self, links: &Links, io: &mut Io) {
        let mut is_busy = self.store.expire(io.now);
        for place in &mut self.trackers {
            let Some(tracker) = place else { continue };
            let has_ended = links.get(tracker.link()).is_none();
            if has_ended || !tracker.is_prompt(io) {
                tracker.wake(Round::MAX, io);
            }
            is_busy |= tracker.has_waiters();
            place.take_if(|_| has_ended);
        }
        if is_busy {
            io.timers.set(Timer::Cache, io.now + TICK);
        }
    }

    pub(crate) fn will_wake(&self, client: ClientId) -> bool {
        self.trackers
            .iter()
            .flatten()
            .any(|it| it.will_wake(client))
    }
}
