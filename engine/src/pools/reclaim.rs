//! What pools do without a request: reopening lanes, and letting go of links that are not needed.

use std::time::Duration;

use super::Pools;
use crate::io::Io;
use crate::link::{Lane, Link, Links, Role};
use crate::outcome::Refusal;
use crate::timers::Timer;
use crate::{LinkId, NodeId, Time};

const INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn schedule_sweep(io: &mut Io) {
    io.timers.set(Timer::Sweep, io.now + INTERVAL);
}

impl Pools {
    /// Reopens the main lanes that were lost, without waiting for a request, since they are the
    /// [anchors](crate::anchor) of idle clients.
    pub(crate) fn reconnect(&mut self, links: &mut Links, io: &mut Io) {
        let mut due = Vec::new();
        for id in self.pools.ids() {
            let pool = &mut self.pools[id];
            for lanes in pool.lanes.iter_mut().filter(|_| pool.members > 0) {
                let node = lanes.node();
                for (lane, state) in lanes.states_mut() {
                    let refusal = state.failure.as_ref().map(|failure| failure.refusal());
                    let is_hopeless =
                        matches!(refusal, Some(Refusal::Revoked | Refusal::Server(_)));
                    let is_lost = state.link.is_none() && state.backoff.has_failed();
                    match state.backoff.pending(io.now) {
                        _ if !is_lost || is_hopeless || !is_kept_open(node, lane, io) => {}
                        Some(at) => io.timers.set(Timer::Retry, at),
                        None => due.push((id, node, lane)),
                    }
                }
            }
        }
        for (pool, node, lane) in due {
            // At the limit on links, the failure is kept for the next request.
            let _ = self.open_lane(pool, node, lane, links, io);
        }
        self.wake_waiters(io);
    }

    /// Lets go of up to `count` idle lanes that no client depends on, the longest idle first. Returns whether
    /// there were any. A main lane of a pool with members is never among them, since those may have no
    /// other way to the server.
    pub(super) fn evict_idle_lanes(
        &mut self,
        count: usize,
        links: &mut Links,
        io: &mut Io,
    ) -> bool {
        let mut idle: Vec<_> = self.expendable_lanes(links).collect();
        idle.sort_unstable();
        for &(_, id) in idle.iter().take(count) {
            self.remove_idle(id, links, io);
        }
        !idle.is_empty()
    }

    /// Lets go of an idle lane or spare.
    pub(super) fn remove_idle(&mut self, id: LinkId, links: &mut Links, io: &mut Io) {
        self.retire(id, links);
        links.recycle(id, io);
    }

    fn expendable_lanes(&self, links: &Links) -> impl Iterator<Item = (Time, LinkId)> {
        let is_expendable = |link: &&Link| match link.role() {
            Role::Lane(pool, Lane::Main(_)) => self.pools[pool].members == 0,
            role => matches!(role, Role::Lane(..) | Role::Retired),
        };
        let idle = links.iter().filter(|link| link.is_idle());
        idle.filter(is_expendable)
            .map(|link| (link.active_at(), link.id()))
    }

    /// Closes idle links, when a new one has failed, perhaps for want of the room that they take in the
    /// server or in this process. Returns whether there were any.
    ///
    /// Only half are closed each time, so that the new link gets several tries while the server
    /// notices the closes.
    pub(crate) fn make_room(&mut self, links: &mut Links, io: &mut Io) -> bool {
        let count = self.expendable_lanes(links).count().div_ceil(2);
        let mut has_closed = self.evict_idle_lanes(count, links, io);
        for pool in self
            .pools
            .values_mut()
            .filter(|pool| count == 0 || pool.members == 0)
        {
            let half = pool.spares.len().div_ceil(2);
            has_closed |= half > 0;
            (pool.spares.drain(..half)).for_each(|spare| drop(links.recycle(spare, io)));
        }
        has_closed
    }

    /// Lets go of the links that nobody has needed for `--spare-timeout`, and removes the empty pools.
    pub(crate) fn sweep(&mut self, links: &mut Links, io: &mut Io) {
        let is_idle =
            |&mut id: &mut LinkId| links[id].has_been_idle(io.settings.spare_timeout, io.now);
        let spent = links
            .iter()
            .filter(|it| it.role() == Role::Retired && !it.has_requests_in_flight());
        let mut unneeded: Vec<_> = spent.map(|link| link.id()).collect();
        for id in self.pools.ids() {
            let pool = &mut self.pools[id];
            // One spare is kept for each client that has had a lease. If the password is withdrawn,
            // no new link can log in, and these are the only leases left.
            let reserved = if pool.identity.login.is_some() {
                pool.lessees
            } else {
                0
            };
            let expendable = pool.spares.len().saturating_sub(reserved);
            unneeded.extend(pool.spares.extract_if(..expendable, is_idle));
            let mut is_in_use = pool.members > 0 || !pool.spares.is_empty();
            for lanes in pool.lanes.iter_mut() {
                let node = lanes.node();
                for (lane, state) in lanes.states_mut() {
                    if pool.members == 0 || !is_kept_open(node, lane, io) {
                        unneeded.extend(state.link.take_if(is_idle));
                        // Nothing reopens this lane in the background. In a cluster its last
                        // failure would therefore go on refusing requests, so it is forgotten once
                        // the back-off ends.
                        let has_passed = state.backoff.pending(io.now).is_none();
                        state
                            .failure
                            .take_if(|_| has_passed && io.topology.is_cluster());
                    }
                    is_in_use |= state.link.is_some();
                }
            }
            if !is_in_use && let Some(pool) = self.pools.remove(id) {
                self.by_identity.remove(&pool.identity);
            }
        }
        for id in unneeded {
            if let Some(link) = links.recycle(id, io)
                && let Some(pool) = link.role().pool()
                && link.has_served()
                && io.topology.primaries().contains(&link.node())
            {
                self.keep_anchor(pool, link.node(), links, io);
            }
        }
        self.move_lane(links, io);
        if !self.pools.is_empty() || links.shared() > 0 {
            schedule_sweep(io);
        }
    }
}

fn is_kept_open(node: NodeId, lane: Lane, io: &Io) -> bool {
    matches!(lane, Lane::Main(_)) && io.topology.primaries().contains(&node)
}
