//! The links of one identity.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::identity::Identity;
use super::unknown::Verdicts;
use super::{Refusal, Sharing};

const FIRST_RETRY: Duration = Duration::from_millis(10);
const LAST_RETRY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Pool {
    pub(super) identity: Identity,
    pub(super) clients: usize,
    /// For each node in turn: the detour, the bulk lane, and then the main lanes.
    pub(super) lanes: Vec<Lane>,
    /// Links whose leases have ended, the latest last.
    pub(super) spares: Vec<usize>,
    pub(super) verdicts: Verdicts,
    /// In a cluster, until when its user is known to be allowed transactions.
    pub(super) may_multi_until: Option<Instant>,
}

/// A place for a shared link.
#[derive(Debug, Default)]
pub(super) struct Lane {
    pub(super) link: Option<usize>,
    pub(super) backoff: Backoff,
    /// The last failure to open it, and that failure's number.
    pub(super) failure: Option<(u64, Refusal)>,
    /// Its link has ended unasked, and has not been replaced.
    pub(super) is_lost: bool,
    pub(super) last_error: Option<Arc<str>>,
}

/// The lane for scripts, which keeps a runaway one off the main lanes. It also takes clients past a
/// main lane that has stalled all the same.
pub(super) const DETOUR: usize = 0;
/// The lane for clients that move large values.
pub(super) const BULK: usize = 1;
pub(super) const FIRST_MAIN: usize = 2;

/// When to try again. The delay doubles, and is jittered so that proxies do not try in step.
#[derive(Debug, Default)]
pub(super) struct Backoff {
    delay: Duration,
    pub(super) retry_at: Option<Instant>,
}

impl Backoff {
    pub(super) fn fail(&mut self, now: Instant) -> Instant {
        self.delay = (self.delay * 2).clamp(FIRST_RETRY, LAST_RETRY);
        *(self.retry_at).insert(now + self.delay.mul_f32(0.5 + fastrand::f32() / 2.0))
    }

    pub(super) fn is_over(&self, now: Instant) -> bool {
        self.retry_at.is_none_or(|at| at <= now)
    }
}

impl Sharing {
    /// Counts one more client in the pool of this identity, and returns its key.
    pub(super) fn join_pool(&mut self, identity: Identity) -> usize {
        let key = *self
            .pool_keys
            .entry(identity)
            .or_insert_with_key(|identity| {
                self.pools.insert(Pool {
                    identity: identity.clone(),
                    clients: 0,
                    lanes: Vec::new(),
                    spares: Vec::new(),
                    verdicts: Verdicts::default(),
                    may_multi_until: None,
                })
            });
        self.pools[key].clients += 1;
        self.lane_mut(key, self.first_lane(self.home));
        self.schedule_sweep();
        key
    }

    #[inline]
    pub(super) fn first_lane(&self, node: usize) -> usize {
        node * (FIRST_MAIN + self.io.settings.sharing.links)
    }

    pub(super) fn node_of(&self, lane: usize) -> usize {
        lane / self.first_lane(1)
    }

    pub(super) fn is_main(&self, lane: usize) -> bool {
        lane % self.first_lane(1) >= FIRST_MAIN
    }

    /// A pool gets a node's lanes when it first needs one. It always has the home node's.
    #[inline]
    pub(super) fn lane_mut(&mut self, pool: usize, number: usize) -> &mut Lane {
        if self.pools[pool].lanes.len() <= number {
            let count = self.first_lane(self.node_of(number) + 1);
            self.pools[pool].lanes.resize_with(count, Lane::default);
        }
        &mut self.pools[pool].lanes[number]
    }

    pub(super) fn identity(&self, client: usize) -> Identity {
        self.pools[self.clients[client].pool].identity.clone()
    }

    /// Gives a client another identity.
    pub(super) fn move_to(&mut self, client: usize, identity: Identity) {
        let pool = self.join_pool(identity);
        let old = std::mem::replace(&mut self.clients[client].pool, pool);
        self.pools[old].clients -= 1;
    }

    /// Keeps a second pool alive for the client's head request, and returns its key.
    pub(super) fn visit_pool(&mut self, client: usize, identity: Identity) -> usize {
        let pool = self.join_pool(identity);
        self.leave_other_pool(client);
        *self.clients[client].other_pool.insert(pool)
    }

    /// Returns whether the client was visiting one.
    pub(super) fn leave_other_pool(&mut self, client: usize) -> bool {
        let other = self.clients[client].other_pool.take();
        other
            .inspect(|&pool| self.pools[pool].clients -= 1)
            .is_some()
    }
}
