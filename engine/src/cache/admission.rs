//! Deciding which reads are worth fetching into the cache.
//!
//! A read is admitted when it comes for the second time within an entry's life, and only while the cache is in
//! *credit*. Hits earn credit. Fills spend it, and so does a round beside misses, which could have taken its reads
//! along. A miss earns a very little, so a load that the cache cannot help goes on being tried at a rate that hardly
//! slows it.

use std::time::Duration;

use super::store::MAX_AGE;
use crate::driver::Time;

/// Credit is counted in misses.
const HIT: i64 = 64;
/// What each request that the cache sends costs the server, with the key's tracking and its invalidation.
const REQUEST: i64 = 3 * HIT / 2;
/// What a further write and read cost at both ends of a link.
const ROUND: i64 = 12 * HIT;
/// A value of this size costs as much to send as a request does to serve.
const BYTES: usize = 4096;
/// The credit at the start, and the most.
const MOST: i64 = 2048 * REQUEST;

#[derive(Debug)]
pub(super) struct Admission {
    /// By the low bits of a read's hash. Its length is a power of two.
    sightings: Vec<Sighting>,
    credit: i64,
    /// A read has gone to the server since the last round.
    has_missed: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Sighting {
    hash: u64,
    /// When it was last seen. A read that is shunned has a time to come.
    at: Time,
}

impl Admission {
    pub(super) const SLOT: usize = size_of::<Sighting>();

    pub(super) fn new(slots: usize) -> Self {
        Self {
            sightings: vec![Sighting::default(); slots],
            credit: MOST,
            has_missed: false,
        }
    }

    fn place(&self, hash: u64) -> usize {
        hash as usize & (self.sightings.len() - 1)
    }

    pub(super) fn admits(&self, hash: u64, now: Time) -> bool {
        let seen = self.sightings[self.place(hash)];
        self.credit > 0 && seen.hash == hash && (seen.at..seen.at + MAX_AGE).contains(&now)
    }

    /// Notes a read that goes to the server.
    pub(super) fn note_miss(&mut self, hash: u64, now: Time) {
        let place = self.place(hash);
        let seen = &mut self.sightings[place];
        if seen.hash != hash || seen.at < now {
            *seen = Sighting { hash, at: now };
        }
        self.has_missed = true;
        self.earn(1);
    }

    /// Does not admit a read until after this long.
    pub(super) fn shun(&mut self, hash: u64, duration: Duration, now: Time) {
        let place = self.place(hash);
        self.sightings[place] = Sighting {
            hash,
            at: now + duration,
        };
    }

    /// Whether a cached reply of this size is worth waiting for a round.
    pub(super) fn is_worth_a_round(&self, bytes: usize) -> bool {
        self.credit > 0 || worth(bytes) >= ROUND
    }

    pub(super) fn note_hit(&mut self, bytes: usize) {
        self.earn(worth(bytes));
    }

    /// Notes a round that has this many requests for entries.
    pub(super) fn note_round(&mut self, requests: usize) {
        let is_extra = std::mem::take(&mut self.has_missed);
        self.earn(-REQUEST * requests as i64 - ROUND * i64::from(is_extra));
    }

    /// Notes a read that has waited for the cache, and has had to go to the server after all.
    pub(super) fn note_vain_wait(&mut self) {
        self.earn(-HIT);
    }

    fn earn(&mut self, credit: i64) {
        self.credit = (self.credit + credit).clamp(-MOST, MOST);
    }
}

fn worth(bytes: usize) -> i64 {
    HIT * (1 + bytes / BYTES) as i64
}
