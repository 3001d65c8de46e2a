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
    /// The detour, the bulk lane, and then the main lanes.
    pub(super) lanes: Vec<Lane>,
    /// Links whose leases have ended, the latest last.
    pub(super) spares: Vec<usize>,
    pub(super) verdicts: Verdicts,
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
                let lanes = FIRST_MAIN + self.io.settings.sharing.links;
                self.pools.insert(Pool {
                    identity: identity.clone(),
                    clients: 0,
                    lanes: (0..lanes).map(|_| Lane::default()).collect(),
                    spares: Vec::new(),
                    verdicts: Verdicts::default(),
                })
            });
        self.pools[key].clients += 1;
        self.schedule_sweep();
        key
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
