//! Moving to another route.
//!
//! No request moves. A link on an old route to the same server finishes what it has, and a client goes over when it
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
        if mem::replace(&mut self.route_generation, generation) == generation {
            return;
        }
        let breaks = self.io.destination.breaks;
        self.losses += breaks - mem::replace(&mut self.route_breaks, breaks);
        match self.io.destination.cluster.clone() {
            Some(topology) => self.follow_topology(topology),
            None => self.leave_old_route(),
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
            Duty::Checker => self.move_checker(key),
            // After a failover, the old primary would read stale data and lose writes.
            _ if self.io.settings.discovery.is_some() => {
                self.spare_keeper(key);
                self.lose_link(key, None);
            }
            Duty::Lane { pool, number } => {
                let Lane { link: place, .. } = &mut self.pools[pool].lanes[number];
                (*place, link.duty) = (None, Duty::Retired);
                if is_unused {
                    self.remove_link(key);
                }
            }
            Duty::Lease { .. } if link.is_connected => {}
            Duty::Lease { .. } | Duty::Spare { .. } => self.lose_link(key, None),
            Duty::Retired | Duty::Feed { .. } => {}
        }
    }

    /// Whether a link is on a route that has been left, or is otherwise not to be used again.
    pub(super) fn is_stale(&self, key: usize) -> bool {
        let link = &self.links[key];
        let current = match link.duty {
            Duty::Checker => &self.io.destination.route,
            _ => self.route_to(link.node),
        };
        let mut routes = [current].into_iter().chain(&self.io.settings.sharing.side);
        link.is_shut || !routes.any(|route| Arc::ptr_eq(route, &link.route))
    }
}
