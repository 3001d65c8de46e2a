//! What happens by the clock: reconnecting, and letting go of what is no longer used.

use std::time::{Duration, Instant};

use super::link::{Duty, Link};
use super::{Refusal, Sharing};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

impl Sharing {
    pub(super) fn schedule_upkeep(&mut self, at: Instant) {
        self.next_upkeep = Some(self.next_upkeep.map_or(at, |next| next.min(at)));
    }

    pub(super) fn schedule_sweep(&mut self) {
        self.schedule_upkeep(self.io.reactor.now() + SWEEP_INTERVAL);
    }

    pub(super) fn keep_up(&mut self) {
        self.next_upkeep = None;
        for key in 0..self.pools.capacity() {
            if self.pools.contains(key) {
                self.reconnect(key);
                self.sweep(key);
            }
        }
        // Retired lanes hold seats among the shared links until they have had their last replies.
        let is_spent = |link: &Link| link.duty == Duty::Retired && link.expected.is_empty();
        let spent = self.links.iter().filter(|(_, link)| is_spent(link));
        for key in spent.map(|(key, _)| key).collect::<Vec<_>>() {
            self.remove_link(key);
        }
        self.doubt_silent_nodes();
        if !self.pools.is_empty() {
            self.schedule_sweep();
        }
        self.wake_waiting();
    }

    /// Reopens the main lanes that were lost, without waiting for a request. That is how idle
    /// clients whose user has been deleted come to be closed.
    fn reconnect(&mut self, key: usize) {
        for number in 0..self.pools[key].lanes.len() {
            if !self.is_kept_open(number) {
                continue;
            }
            let (pool, now) = (&self.pools[key], self.io.reactor.now());
            let lane = &pool.lanes[number];
            let is_hopeless = matches!(
                lane.failure,
                Some((_, Refusal::Revoked | Refusal::Server(_)))
            );
            match lane.backoff.retry_at {
                _ if lane.link.is_some() || pool.clients == 0 || is_hopeless => {}
                // At the limit on links, the next request gets the reason.
                Some(at) if at <= now => drop(self.open_lane(key, number)),
                Some(at) => self.schedule_upkeep(at),
                None => {}
            }
        }
    }

    fn is_kept_open(&self, lane: usize) -> bool {
        self.is_main(lane) && self.is_primary(self.node_of(lane))
    }

    fn sweep(&mut self, key: usize) {
        let pool = &self.pools[key];
        let expendable: Vec<usize> = (0..pool.lanes.len())
            .filter(|&lane| pool.clients == 0 || !self.is_kept_open(lane))
            .collect();
        let (pool, now) = (&mut self.pools[key], self.io.reactor.now());
        let timeout = self.io.settings.sharing.spare_timeout;
        let is_idle = |link: &mut usize| {
            let link = &self.links[*link];
            link.expected.is_empty() && now >= link.active_at + timeout
        };
        let mut idle: Vec<usize> = pool.spares.extract_if(.., is_idle).collect();
        for number in expendable {
            let lane = &mut pool.lanes[number];
            idle.extend(lane.link.take_if(is_idle));
            // Nothing tries it again unasked, so its failure would stand for ever.
            lane.failure
                .take_if(|_| self.cluster.is_some() && lane.backoff.is_over(now));
        }
        pool.verdicts.expire(now);

        if pool.clients == 0
            && pool.spares.is_empty()
            && pool.lanes.iter().all(|lane| lane.link.is_none())
        {
            self.pool_keys.remove(&self.pools.remove(key).identity);
        }
        for link in idle {
            self.remove_link(link);
        }
    }
}
