//! Opening a pool's lanes, and keeping its main lanes open as the *anchors* of its idle clients.

use std::sync::Arc;
use std::time::Duration;

use super::{Demand, Lane, Link, Links, Role, Taker, Ticket};
use crate::driver::{ClientId, LinkId, LinkKind, NodeId, PoolId, Time};
use crate::io::{Io, Refusal, Stop, Timer};
use crate::resp::PING;

/// The shortest `timeout` that a server can have is twice this.
const FRESH: Duration = Duration::from_millis(500);

/// The main lane that a client uses at every node.
#[inline]
pub(crate) fn main_lane(client: ClientId, io: &Io) -> Lane {
    match io.settings.main_lanes {
        1 => Lane::Main(0),
        count => Lane::Main((client.index() % count) as u16),
    }
}

/// Whether a lane is reopened without a request, for as long as its pool has members.
pub(super) fn is_kept_open(node: NodeId, lane: Lane, io: &Io) -> bool {
    matches!(lane, Lane::Main(_)) && io.topology.primaries().contains(&node)
}

impl Links {
    /// The link of a lane, if it has one.
    pub(crate) fn lane(&self, pool: PoolId, node: NodeId, lane: Lane) -> Option<LinkId> {
        self.pools[pool].node(node)?.lane(lane)
    }

    /// Whether a lane has failed so lately that it is not to be tried yet.
    pub(crate) fn is_backing_off(&self, pool: PoolId, node: NodeId, lane: Lane, now: Time) -> bool {
        let links = self.pools[pool].node(node);
        links.is_some_and(|it| it.record(lane).backoff.pending(now).is_some())
    }

    /// For a lane, when and why the link that last served as that lane ended.
    pub(crate) fn last_error(&self, link: &Link) -> Option<(Time, Arc<str>)> {
        let Role::Lane(pool, lane) = link.role() else {
            return None;
        };
        let links = self.pools[pool].node(link.node())?;
        links.record(lane).last_error.clone()
    }

    /// Opens a lane that is not ready, unless it is opening or backing off. Returns what the client
    /// must wait for, or why it is refused.
    pub(super) fn await_lane(
        &mut self,
        demand: Demand,
        lane: Lane,
        ticket: Ticket,
        io: &mut Io,
    ) -> Stop {
        let links = self.pools[demand.pool].use_node(demand.node, io);
        let failure = links.record(lane).failure.as_ref();
        if let Some(refusal) = failure.and_then(|it| it.refusal_for(ticket)) {
            return refusal.into();
        }
        let outage = failure.and_then(|it| it.outage(io));
        let attempt = match links.record(lane).backoff.pending(io.now) {
            _ if links.lane(lane).is_some() => Ok(()),
            Some(at) => {
                io.timers.set(Timer::Retry, at);
                Ok(())
            }
            None => self.open_lane(demand.pool, demand.node, lane, io),
        };
        (attempt.err().or(outage)).map_or_else(|| self.await_change(demand.client), Stop::Refused)
    }

    /// A pool's cache lane to a node, which may have yet to open. Nobody waits for one, so it is opened only if that
    /// takes no other link's place.
    pub(crate) fn cache_lane(&mut self, pool: PoolId, node: NodeId, io: &mut Io) -> Option<LinkId> {
        io.topology.node(node)?;
        let links = self.pools[pool].use_node(node, io);
        let record = links.record(Lane::Cache);
        if links.lane(Lane::Cache).is_none()
            && record.failure.is_none()
            && record.backoff.pending(io.now).is_none()
            && self.table.shared() < io.settings.max_shared_links / 2
        {
            self.open_lane(pool, node, Lane::Cache, io).ok()?;
        }
        self.lane(pool, node, Lane::Cache)
    }

    /// Turns a spare into a main lane. It is for a login that the server no longer accepts, whose
    /// open links still work.
    pub(super) fn promote_spare(
        &mut self,
        demand: Demand,
        lane: Lane,
        io: &mut Io,
    ) -> Result<LinkId, Stop> {
        let is_fit =
            |link: &&Link| link.node() == demand.node && link.is_set_up() && !link.is_stale(io);
        let spare = self.spares(demand.pool).find(is_fit).map(Link::id);
        let spare = spare.filter(|_| self.lane(demand.pool, demand.node, lane).is_none());
        let id = spare.ok_or(Refusal::Revoked)?;
        self.appoint(id, demand.pool, lane, io);
        self.when_ready(demand.client, id, io)
    }

    fn open_lane(
        &mut self,
        pool: PoolId,
        node: NodeId,
        lane: Lane,
        io: &mut Io,
    ) -> Result<(), Refusal> {
        if self.table.shared() >= io.settings.max_shared_links && !self.evict_idle_lanes(1, io) {
            let error = "ERR rdmux has as many shared links as --max-shared-links allows";
            // Clients that wait out the back-off must learn that this attempt has failed too.
            self.fail_lane(pool, node, lane, Some(Refusal::NoLink(error.into())), io);
            return Err(Refusal::NoLink(error.into()));
        }
        let kind = match lane {
            Lane::Main(_) => LinkKind::MainLane,
            Lane::Script | Lane::Cache => LinkKind::ExtraLane,
            Lane::Bulk => LinkKind::Bulk,
        };
        let id = self.open_for(pool, Role::Lane(pool, lane), kind, node, io);
        self[id].name_as_lane(io);
        Ok(())
    }

    /// Makes a lane of a link that has been a spare of its pool.
    pub(super) fn appoint(&mut self, id: LinkId, pool: PoolId, lane: Lane, io: &mut Io) {
        self.set_role(id, Role::Lane(pool, lane), io);
        self[id].name_as_lane(io);
        let node = self[id].node();
        let record = self.pools[pool].use_node(node, io).record_mut(lane);
        (record.failure, record.is_lost) = (None, false);
    }

    /// Opens a main lane to a node for a pool that has none, so that the pool's clients have an anchor when their
    /// other links have gone.
    pub(crate) fn keep_anchor(&mut self, id: PoolId, node: NodeId, io: &mut Io) {
        let is_wanted =
            io.topology.node(node).is_some() && self.table.shared() < io.settings.max_shared_links;
        let pool = self.pools.get_mut(id);
        let Some(pool) = pool.filter(|it| it.has_members() && is_wanted) else {
            return;
        };
        let links = pool.use_node(node, io);
        let is_untried =
            |lane| links.lane(lane).is_none() && !links.record(lane).backoff.has_failed();
        if main_lanes(io).all(is_untried) {
            // It fails only at that limit.
            let _ = self.open_lane(id, node, Lane::Main(0), io);
        }
    }

    /// Has the server count a pool's main lanes as active, since they have just become the anchor of a client that
    /// was active on another link. The server's `timeout` would otherwise end that client early.
    pub(super) fn refresh_anchor(&mut self, pool: PoolId, node: NodeId, io: &mut Io) {
        for lane in main_lanes(io) {
            if let Some(link) = self.lane(pool, node, lane).map(|it| &mut self[it])
                && link.has_been_idle(FRESH, io.now)
            {
                link.send(PING, Taker::Nobody, io);
            }
        }
    }

    /// Reopens the main lanes that were lost, without waiting for a request.
    pub(crate) fn reconnect(&mut self, io: &mut Io) {
        let mut due = Vec::new();
        for id in self.pools.ids() {
            let has_members = self.pools[id].has_members();
            for (node, lane, record) in self.pools[id].lanes().filter(|_| has_members) {
                match record.backoff.pending(io.now) {
                    _ if !record.is_worth_reopening() || !is_kept_open(node, lane, io) => {}
                    Some(at) => io.timers.set(Timer::Retry, at),
                    None => due.push((id, node, lane)),
                }
            }
        }
        for (pool, node, lane) in due {
            // At the limit on links, the failure is kept for the next request.
            let _ = self.open_lane(pool, node, lane, io);
        }
        self.wake_waiters(io);
    }
}

fn main_lanes(io: &Io) -> impl Iterator<Item = Lane> + use<> {
    (0..io.settings.main_lanes as u16).map(Lane::Main)
}
