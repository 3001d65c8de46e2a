//! Moving to another route to the same server.
//!
//! No request moves. A link on the old route finishes what it has, and a client goes over when it
//! has nothing in flight and no state, so its commands keep their order.

use std::mem;
use std::sync::Arc;

use super::Sharing;
use super::link::Duty;
use super::pool::Lane;

impl Sharing {
    /// Acts on a change of route, if there has been one.
    #[inline]
    pub(crate) fn follow_route(&mut self) {
        let generation = self.io.follow_route();
        if mem::replace(&mut self.route_generation, generation) != generation {
            self.leave_old_route();
        }
    }

    fn leave_old_route(&mut self) {
        for key in 0..self.links.capacity() {
            if self.links.contains(key) && self.is_stale(key) {
                self.retire(key);
            }
        }
        // The old route's failures say nothing of the new one.
        for lane in self.pools.iter_mut().flat_map(|(_, pool)| &mut pool.lanes) {
            (lane.backoff, lane.failure) = Default::default();
        }
        self.checker.backoff = Default::default();
        self.wake_waiting();
        self.schedule_upkeep(self.io.reactor.now());
    }

    fn retire(&mut self, key: usize) {
        let link = &mut self.links[key];
        let is_unused = link
            .expected
            .iter()
            .all(|expected| expected.client.is_none());
        match link.duty {
            Duty::Lane { pool, number } => {
                let Lane { link: place, .. } = &mut self.pools[pool].lanes[number];
                (*place, link.duty) = (None, Duty::Retired);
                if is_unused {
                    self.remove_link(key);
                }
            }
            Duty::Checker if link.is_connected && !link.expected.is_empty() => {}
            Duty::Checker => {
                self.remove_link(key);
                self.handle_checker_lost(None);
            }
            Duty::Lease { .. } if link.is_connected => {}
            Duty::Lease { .. } | Duty::Spare { .. } => self.lose_link(key, None),
            Duty::Retired => {}
        }
    }

    /// Whether a link is on a route that has been left.
    pub(super) fn is_stale(&self, key: usize) -> bool {
        let route = &self.links[key].route;
        let side = self.io.settings.sharing.side.as_ref();
        !Arc::ptr_eq(route, &self.io.route) && !side.is_some_and(|side| Arc::ptr_eq(route, side))
    }
}
