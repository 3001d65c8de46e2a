//! The entries, and the memory that they take.
//!
//! An entry lasts for [`MAX_AGE`] at most, so none is evicted: a full store takes no more until some have expired. The
//! reads that come most often are then the first to ask for the room.

use std::hash::BuildHasher;
use std::rc::Rc;
use std::time::Duration;

use hashlink::LinkedHashMap;
use rustc_hash::FxSeededState;

use super::reads::Read;
use super::{Proof, Round};
use crate::buffers::{Account, Buffer};
use crate::driver::{LinkId, PoolId, Time};

/// This bounds the effect of every change that the server does not report, such as `SWAPDB` or a narrowed ACL. Each
/// fill also tells the server that the key is in use, which hits do not.
pub(super) const MAX_AGE: Duration = Duration::from_millis(900);

/// Checks wait behind a fill, so no reply may be much larger.
const MAX_REPLY: usize = 8 << 20;

/// What an entry takes besides its request and its reply: its node, its place in a table that may be half empty, the
/// box of its reply, its place in a tracker's lists, and the allocator's share of each.
const OVERHEAD: usize = size_of::<Entry>() + size_of::<Buffer>() + 224;

#[derive(Debug)]
pub(super) struct Store {
    /// By the hash of a pool and a request, the oldest first.
    entries: LinkedHashMap<u64, Entry, FxSeededState>,
    /// By the low bits of a key's hash, the first round whose fills follow its last invalidation. So an invalidation
    /// needs no index of the entries, and now and then ends one that it does not concern.
    invalidations: Vec<Round>,
    /// A reply counts here for as long as any client's queue holds it.
    account: Account,
    room: usize,
}

/// One request's reply on one cache lane.
#[derive(Debug)]
pub(super) struct Entry {
    link: LinkId,
    request: Buffer,
    reply: Option<Rc<Buffer>>,
    /// How many replies its fill still awaits.
    missing: u8,
    /// No read has had it yet.
    is_new: bool,
    /// The round in which its fill is sent, and when it was asked for.
    filled: Proof,
    expires_at: Time,
    /// In a cluster, the last round that has tested its node for it, and the last that is to.
    tested: Proof,
    asked: Proof,
}

impl Store {
    pub(super) const SLOT: usize = size_of::<Round>();

    /// `slots` is a power of two.
    pub(super) fn new(room: usize, slots: usize, seed: usize) -> Self {
        Self {
            entries: LinkedHashMap::with_hasher(FxSeededState::with_seed(seed)),
            invalidations: vec![0; slots],
            account: Account::apart(),
            room,
        }
    }

    pub(super) fn used(&self) -> usize {
        self.account.held()
    }

    #[inline]
    pub(super) fn hash(&self, pool: PoolId, read: Read<'_>) -> u64 {
        self.entries
            .hasher()
            .hash_one((pool.index(), read.request()))
    }

    #[inline]
    fn place(&self, key: &[u8]) -> usize {
        self.entries.hasher().hash_one(key) as usize & (self.invalidations.len() - 1)
    }

    /// The entry for a read, unless it has been invalidated or has expired. Its fill may be under way.
    #[inline]
    pub(super) fn find(
        &self,
        hash: u64,
        link: LinkId,
        read: Read<'_>,
        now: Time,
    ) -> Option<&Entry> {
        self.entries.get(&hash).filter(|entry| {
            entry.link == link
                && now < entry.expires_at
                && *entry.request == *read.request()
                && read.all_keys(|key| self.invalidations[self.place(key)] <= entry.filled.round)
        })
    }

    pub(super) fn get_mut(&mut self, hash: u64, link: LinkId) -> Option<&mut Entry> {
        self.entries.get_mut(&hash).filter(|it| it.link == link)
    }

    /// The longest reply that it could ever take.
    pub(super) fn longest_reply(&self) -> usize {
        MAX_REPLY.min(self.room / 2)
    }

    pub(super) fn room_left(&self) -> usize {
        self.room.saturating_sub(self.used())
    }

    /// Whether it can take an entry for a read, with a reply of a few bytes.
    pub(super) fn has_room_for(&self, read: Read<'_>) -> bool {
        self.room_left() > 2 * OVERHEAD + read.request().len()
    }

    /// Adds an entry whose fill has yet to be sent. Returns false if another with this hash has a part in the same
    /// round, since their replies could not be told apart.
    pub(super) fn insert(
        &mut self,
        hash: u64,
        link: LinkId,
        read: Read<'_>,
        filled: Proof,
    ) -> bool {
        if self
            .entries
            .get(&hash)
            .is_some_and(|it| it.asked.round == filled.round)
        {
            return false;
        }
        let mut request = Buffer::exact(read.request().into(), &self.account);
        request.add_overhead(OVERHEAD);
        let entry = Entry {
            link,
            request,
            reply: None,
            missing: 1,
            is_new: true,
            filled,
            expires_at: filled.at + MAX_AGE,
            tested: Proof::default(),
            asked: filled,
        };
        self.entries.insert(hash, entry);
        true
    }

    /// Returns `None` if there is no room for it.
    pub(super) fn keep(&self, reply: Vec<u8>) -> Option<Rc<Buffer>> {
        (reply.len() <= self.room_left()).then(|| Rc::new(Buffer::exact(reply, &self.account)))
    }

    pub(super) fn remove(&mut self, hash: u64) {
        self.entries.remove(&hash);
    }

    /// Ends the entries that read a key, unless they are filled in this round or later.
    pub(super) fn invalidate(&mut self, key: &[u8], round: Round) {
        let place = self.place(key);
        self.invalidations[place] = round;
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.entries.shrink_to_fit();
    }

    /// Frees the entries that are too old. Returns whether any are left.
    pub(super) fn expire(&mut self, now: Time) -> bool {
        while self
            .entries
            .front()
            .is_some_and(|(_, it)| now >= it.filled.at + MAX_AGE)
        {
            self.entries.pop_front();
        }
        // This also frees the nodes that the map keeps for reuse.
        if self.entries.len() <= self.entries.capacity() / 4 {
            self.entries.shrink_to_fit();
        }
        !self.entries.is_empty()
    }
}

impl Entry {
    pub(super) fn request(&self) -> &[u8] {
        &self.request
    }

    /// Returns `None` while its fill is under way.
    pub(super) fn reply(&self) -> Option<&Rc<Buffer>> {
        self.reply.as_ref().filter(|_| self.missing == 0)
    }

    /// Returns whether this is its first use.
    pub(super) fn note_use(&mut self) -> bool {
        std::mem::take(&mut self.is_new)
    }

    pub(super) fn filled(&self) -> Round {
        self.filled.round
    }

    pub(super) fn tested(&self) -> Proof {
        self.tested
    }

    pub(super) fn asked(&self) -> Proof {
        self.asked
    }

    /// Notes that a round is to test its node. Returns false if that is known already.
    pub(super) fn ask(&mut self, round: Proof) -> bool {
        std::mem::replace(&mut self.asked, round).round != round.round
    }

    pub(super) fn note_tested(&mut self, round: Proof) {
        self.tested = round;
    }

    /// Has its fill await one more answer on expiry.
    pub(super) fn await_expiry(&mut self) {
        self.missing += 1;
    }

    /// Takes such an answer: how long something that it depends on has to live. The time counts from before the
    /// question was sent, and allows for the server's rounding and for a clock that runs a little fast.
    pub(super) fn note_expiry(&mut self, left: Option<Duration>) {
        self.missing -= 1;
        if let Some(left) = left {
            let left = left.saturating_sub(Duration::from_millis(2));
            self.expires_at = self.expires_at.min(self.filled.at + left);
        }
    }

    pub(super) fn note_reply(&mut self, reply: Rc<Buffer>) {
        (self.reply, self.tested) = (Some(reply), self.filled);
        self.missing -= 1;
    }
}
