//! Making do with the few RDMA links that a Valkey has room for.
//!
//! The driver keeps to Valkey's budget, and sends further links by TCP. Two things are left to the engine:
//!
//! - With no TCP port, a link may find no room. It then waits, while links that are less needed are
//!   given up for it. The driver recycles those, so that costs Valkey nothing.
//! - A lane that went by TCP moves to RDMA when there is room again, and back if leaks take that room.

use std::time::Duration;

use super::checker::Checker;
use super::{Lane, Link, Links, Role};
use crate::driver::{LinkId, LinkKind, Time};
use crate::io::{Io, Timer};

/// How often a link that waits for room looks for one to take, and how often it asks the driver again even so.
const TICK: Duration = Duration::from_millis(2);
const RETRY: Duration = Duration::from_millis(100);

/// A link that waits for room.
#[derive(Debug)]
pub(super) struct Starved {
    link: LinkId,
    reason: String,
    since: Time,
}

impl Links {
    /// Has a link for which Valkey has no room wait for some.
    pub(crate) fn await_room(&mut self, link: LinkId, reason: String, io: &mut Io) {
        let since = io.now;
        self.starved.retain(|it| it.link != link);
        self.starved.push(Starved {
            link,
            reason,
            since,
        });
        io.timers.set(Timer::Room, io.now);
    }

    /// Finds room for the links that wait, the longest waiting first. Returns one that has waited for
    /// `--connect-timeout`, and the reason for which it fails. Call it until it returns `None`.
    pub(crate) fn poll_starved(
        &mut self,
        checker: &mut Checker,
        io: &mut Io,
    ) -> Option<(LinkId, String)> {
        self.starved.retain(|it| self.table.get(it.link).is_some());
        self.starved
            .sort_by_key(|it| self.table.get(it.link).map(Link::opened_at));
        let mut place = 0;
        while let Some(&Starved {
            link: id, since, ..
        }) = self.starved.get(place)
        {
            let victim = self.victim(&self[id], io).map(Link::id);
            let is_free = |&it: &LinkId| self[it].is_idle() && self[it].active_at() < io.now;
            match victim.filter(is_free) {
                Some(victim) if self[victim].role() == Role::Checker => checker.recycle(self, io),
                Some(victim) => drop(self.recycle(victim, io)),
                None if io.now >= self[id].opened_at() + io.settings.connect_timeout => {
                    return Some((id, self.starved.remove(place).reason));
                }
                None if io.now < since + RETRY => {
                    // A lane that is never idle must stop taking requests. Its clients then wait their turn.
                    if let Some(busy) = victim.filter(|&it| {
                        matches!(self[it].role(), Role::Lane(..)) && !self[it].is_idle()
                    }) {
                        self.retire(busy, io);
                    }
                    io.timers.set(Timer::Room, io.now + TICK);
                    place += 1;
                    continue;
                }
                None => {}
            }
            self.starved.remove(place);
            self.redial(id, io);
        }
        None
    }

    /// The RDMA link that is least needed, of those that `starved` may have.
    fn victim(&self, starved: &Link, io: &Io) -> Option<&Link> {
        let rank = |link: &Link| match link.role() {
            _ if link.node() != starved.node()
                || !link.is_set_up()
                || !io.streams.must_drain(link.id()) =>
            {
                None
            }
            Role::Spare(_) | Role::Retired => Some(0),
            Role::Lane(pool, _) if !self.pools[pool].has_members() => Some(0),
            Role::Lane(_, Lane::Script | Lane::Bulk | Lane::Cache) => Some(1),
            Role::Checker => Some(2),
            Role::Lane(_, Lane::Main(_)) => Some(3),
            Role::Lease { .. } | Role::Feed(..) | Role::Relay(_) => None,
        };
        let ranked = || self.iter().filter_map(|it| Some((rank(it)?, it)));
        // A client may hold its lease for ever, so the last link is left for the others to share.
        let is_last = starved.kind() == LinkKind::Side && ranked().count() < 2;
        let best = ranked().min_by_key(|(rank, it)| (!it.is_idle(), *rank, it.active_at()));
        best.filter(|_| !is_last).map(|it| it.1)
    }

    /// Takes one step in moving a lane between TCP and RDMA. A successor by RDMA is opened as a spare first,
    /// since the lane's login may no longer work.
    pub(super) fn move_lane(&mut self, io: &mut Io) {
        for id in self.select(|it| matches!(it.role(), Role::Lane(..))) {
            let link = &self[id];
            if link.is_set_up() && io.streams.is_misplaced(id) {
                return self.retire(id, io);
            }
            let (Role::Lane(pool, lane), true) =
                (link.role(), link.is_overflow() && !link.is_stale(io))
            else {
                continue;
            };
            let (node, kind) = (link.node(), link.kind());
            let is_alike = |&it: &LinkId| (self[it].node(), self[it].kind()) == (node, kind);
            match self.pools[pool].spares().iter().copied().find(is_alike) {
                Some(spare) if self[spare].is_set_up() && !self[spare].is_overflow() => {
                    self.retire(id, io);
                    self.appoint(spare, pool, lane, io);
                }
                None if io.streams.has_rdma_room(id)
                    && self.side() < io.settings.max_side_links =>
                {
                    self.open_for(pool, Role::Spare(pool), kind, node, io);
                    return;
                }
                _ => {}
            }
        }
    }
}
