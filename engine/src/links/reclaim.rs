//! Letting go of the links that are not needed.

use std::time::Duration;

use super::lanes::is_kept_open;
use super::{Lane, Link, Links, Role};
use crate::driver::LinkId;
use crate::io::{Io, Timer};

const INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn schedule_sweep(io: &mut Io) {
    io.timers.set(Timer::Sweep, io.now + INTERVAL);
}

impl Links {
    /// Lets go of up to `count` idle lanes that no client depends on, the longest idle first. Returns whether
    /// there were any.
    pub(super) fn evict_idle_lanes(&mut self, count: usize, io: &mut Io) -> bool {
        let mut idle = self.expendable_lanes();
        idle.sort_by_key(|&id| self[id].active_at());
        for &id in idle.iter().take(count) {
            self.recycle(id, io);
        }
        !idle.is_empty()
    }

    /// A main lane of a pool with members is never among them, since those may have no other way to the server.
    fn expendable_lanes(&self) -> Vec<LinkId> {
        self.select(|link| match link.role() {
            _ if !link.is_idle() => false,
            Role::Lane(pool, Lane::Main(_)) => !self.pools[pool].has_members(),
            role => matches!(role, Role::Lane(..) | Role::Retired),
        })
    }

    /// Closes idle links, when a new one has failed, perhaps for want of the room that they take in the
    /// server or in this process. Returns whether there were any.
    ///
    /// Only half are closed each time, so that the new link gets several tries while the server
    /// notices the closes.
    pub(super) fn make_room(&mut self, io: &mut Io) -> bool {
        let (count, mut spares) = (self.expendable_lanes().len().div_ceil(2), Vec::new());
        for pool in self.pools.ids().into_iter().map(|it| &self.pools[it]) {
            if count == 0 || !pool.has_members() {
                spares.extend(pool.spares().range(..pool.spares().len().div_ceil(2)));
            }
        }
        for &spare in &spares {
            self.recycle(spare, io);
        }
        self.evict_idle_lanes(count, io) || !spares.is_empty()
    }

    /// Lets go of the links that nobody has needed for `--spare-timeout`, and removes the empty pools.
    pub(crate) fn sweep(&mut self, io: &mut Io) {
        let is_unneeded = |link: &Link| match link.role() {
            Role::Retired => !link.has_requests_in_flight(),
            _ if !link.has_been_idle(io.settings.spare_timeout, io.now) => false,
            Role::Feed(_, None) => link.feed().is_some_and(|it| !it.is_in_use()),
            Role::Lane(pool, lane) => {
                !self.pools[pool].has_members() || !is_kept_open(link.node(), lane, io)
            }
            _ => false,
        };
        let mut unneeded = self.select(is_unneeded);
        for id in self.pools.ids() {
            let is_idle =
                |&&id: &&LinkId| self[id].has_been_idle(io.settings.spare_timeout, io.now);
            unneeded.extend(self.pools[id].expendable_spares().filter(is_idle));
            let has_members = self.pools[id].has_members();
            for (node, lane, record) in self.pools[id].lanes() {
                // Nothing reopens this lane in the background, so its last failure must not go on refusing requests.
                if !(has_members && is_kept_open(node, lane, io))
                    && record.backoff.pending(io.now).is_none()
                {
                    record.failure = None;
                }
            }
        }
        for id in unneeded {
            if let Some(link) = self.recycle(id, io)
                && let Some(pool) = link.role().pool()
                && link.has_served()
                && io.topology.primaries().contains(&link.node())
            {
                self.keep_anchor(pool, link.node(), io);
            }
        }
        self.pools.remove_empty();
        self.move_lane(io);
        if !self.pools.ids().is_empty() || self.table.shared() > 0 {
            schedule_sweep(io);
        }
    }
}
