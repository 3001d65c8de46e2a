//! Making do with the few RDMA links that a Valkey has room for.
//!
//! The driver keeps to Valkey's budget, and sends further links by TCP. Two things are left to the engine:
//!
//! - With no TCP port, a link may find no room. It then waits, while links that are less needed are
//!   given up for it. The driver recycles those, so that costs Valkey nothing.
//! - A lane that went by TCP moves to RDMA when there is room again, and back if leaks take that room.

use std::time::Duration;

use super::Pools;
use crate::io::Io;
use crate::link::{Lane, Link, Links, Role};
use crate::timers::Timer;
use crate::{LinkId, LinkKind, Time};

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

/// What is to be done for a link that waits for room.
#[derive(Debug)]
pub(crate) enum Relief {
    /// Give the checker up, and then [`Links::redial`] this link.
    TakeChecker(LinkId),
    /// It has waited for `--connect-timeout`, and fails for this reason.
    Fail(LinkId, String),
}

impl Pools {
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

    /// Finds room for the links that wait, the longest waiting first. Call it until it returns `None`.
    pub(crate) fn poll_relief(&mut self, links: &mut Links, io: &mut Io) -> Option<Relief> {
        self.starved.retain(|it| links.get(it.link).is_some());
        self.starved.sort_by_key(|it| links[it.link].opened_at());
        let mut place = 0;
        while let Some(&Starved {
            link: id, since, ..
        }) = self.starved.get(place)
        {
            let victim = self.victim(&links[id], links, io).map(Link::id);
            let is_free = |&it: &LinkId| links[it].is_idle() && links[it].active_at() < io.now;
            match victim.filter(is_free) {
                Some(victim) if links[victim].role() == Role::Checker => {
                    self.starved.remove(place);
                    return Some(Relief::TakeChecker(id));
                }
                Some(victim) => self.remove_idle(victim, links, io),
                None if io.now >= links[id].opened_at() + io.settings.connect_timeout => {
                    return Some(Relief::Fail(id, self.starved.remove(place).reason));
                }
                None if io.now < since + RETRY => {
                    // A lane that is never idle must stop taking requests. Its clients then wait their turn.
                    if let Some(busy) = victim.filter(|&it| {
                        matches!(links[it].role(), Role::Lane(..)) && !links[it].is_idle()
                    }) {
                        self.retire(busy, links);
                    }
                    io.timers.set(Timer::Room, io.now + TICK);
                    place += 1;
                    continue;
                }
                None => {}
            }
            self.starved.remove(place);
            links.redial(id, io);
        }
        None
    }

    /// The RDMA link that is least needed, of those that `starved` may have.
    fn victim<'a>(&self, starved: &Link, links: &'a Links, io: &Io) -> Option<&'a Link> {
        let rank = |link: &Link| match link.role() {
            _ if link.node() != starved.node()
                || !link.is_set_up()
                || !io.streams.must_drain(link.id()) =>
            {
                None
            }
            Role::Spare(_) | Role::Retired => Some(0),
            Role::Lane(pool, _) if self.pools[pool].members == 0 => Some(0),
            Role::Lane(_, Lane::Script | Lane::Bulk) => Some(1),
            Role::Checker => Some(2),
            Role::Lane(_, Lane::Main(_)) => Some(3),
            Role::Lease { .. } | Role::Feed(..) | Role::Pinned(_) | Role::Dedicated(_) => None,
        };
        let ranked = || links.iter().filter_map(|it| Some((rank(it)?, it)));
        // A client may hold its lease for ever, so the last link is left for the others to share.
        let is_last = starved.kind() == LinkKind::Side && ranked().count() < 2;
        let best = ranked().min_by_key(|(rank, it)| (!it.is_idle(), *rank, it.active_at()));
        best.filter(|_| !is_last).map(|it| it.1)
    }

    /// Takes one step in moving a lane between TCP and RDMA. A successor by RDMA is opened as a spare first,
    /// since the lane's login may no longer work.
    pub(super) fn move_lane(&mut self, links: &mut Links, io: &mut Io) {
        for id in links.ids() {
            let link = &links[id];
            if matches!(link.role(), Role::Lane(..))
                && link.is_set_up()
                && io.streams.is_misplaced(id)
            {
                return self.retire(id, links);
            }
            let (Role::Lane(pool, lane), true) =
                (link.role(), link.is_overflow() && !link.is_stale(io))
            else {
                continue;
            };
            let (node, kind) = (link.node(), link.kind());
            let is_alike = |&it: &LinkId| (links[it].node(), links[it].kind()) == (node, kind);
            match self.pools[pool].spares.iter().copied().find(is_alike) {
                Some(spare) if links[spare].is_set_up() && !links[spare].is_overflow() => {
                    self.retire(id, links);
                    self.retire(spare, links);
                    self.appoint(spare, pool, lane, links, io);
                    self.wake_waiters(io);
                }
                None if io.streams.has_rdma_room(id)
                    && links.side() < io.settings.max_side_links =>
                {
                    let spare = self.open(pool, Role::Spare(pool), kind, node, links, io);
                    return self.pools[pool].spares.insert(0, spare);
                }
                _ => {}
            }
        }
    }
}
