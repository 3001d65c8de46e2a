//! Lending links to one client at a time, and taking them back.

use std::time::Duration;

use super::{Demand, Need, Pools, Ticket, main_lane};
use crate::ids::PoolId;
use crate::io::Io;
use crate::labels::Label;
use crate::link::{Link, Links, Role};
use crate::outcome::{Refusal, Stop, Wait};
use crate::{ClientId, LinkId, LinkKind, Time};

/// How many links with large rings carry large requests. With two, one is filled while the other's reply is
/// on its way.
const LARGE_LINKS: usize = 2;

/// If the holders of the large links send less than this many bytes in this long, the queue is
/// taken to be stuck, and the clients in it take ordinary leases.
const LARGE_PROGRESS: (usize, Duration) = (256 << 10, Duration::from_secs(1));

/// How the queue for the large links is moving.
#[derive(Debug, Default)]
pub(crate) struct LargeQueue {
    /// When it last moved, and how many bytes have been sent since.
    moved_at: Time,
    sent: usize,
    /// A large link has failed to open, so none is tried before this time.
    closed_until: Time,
}

impl LargeQueue {
    #[inline]
    pub(crate) fn note_sent(&mut self, bytes: usize, now: Time) {
        self.sent += bytes;
        if self.sent >= LARGE_PROGRESS.0 {
            (self.moved_at, self.sent) = (now, 0);
        }
    }

    pub(super) fn note_failure(&mut self, now: Time) {
        self.closed_until = now + LARGE_PROGRESS.1;
    }
}

fn lease(pool: PoolId, client: ClientId) -> Role {
    Role::Lease {
        pool,
        client,
        is_kept: false,
    }
}

impl Pools {
    /// Leases a link with large rings, or queues the client for one. Returns `None` if the client
    /// should take an ordinary lease instead.
    pub(super) fn take_large_link(
        &mut self,
        demand: Demand,
        links: &mut Links,
        io: &mut Io,
    ) -> Result<Option<LinkId>, Stop> {
        let Demand {
            client, pool, node, ..
        } = demand;
        if io.now < self.large.closed_until
            || !io.topology.node(node).is_some_and(|it| it.has_rings)
        {
            return Ok(None);
        }
        let is_large = |link: &&Link| link.kind() == LinkKind::Bulk && link.node() == node;
        let is_leased = |link: &&Link| matches!(link.role(), Role::Lease { .. });
        let leased = links.iter().filter(is_large).filter(is_leased).count();
        if leased < LARGE_LINKS {
            let spare = self.take_spare(demand, LinkKind::Bulk, links, io);
            if spare.is_none() {
                // A large spare of another pool is given up to make room.
                let other = links
                    .iter()
                    .filter(is_large)
                    .find(|it| matches!(it.role(), Role::Spare(_)));
                if let Some(id) = other.map(Link::id) {
                    self.remove_idle(id, links, io);
                }
            }
            self.large.moved_at = io.now;
            let open = || self.open(pool, lease(pool, client), LinkKind::Bulk, node, links, io);
            return Ok(Some(spare.unwrap_or_else(open)));
        }
        // A holder that is waiting for the server is not stalling the queue, so that counts as
        // progress.
        let awaits_server = |link: &Link| !link.is_set_up() || link.backlog() > 0;
        if links
            .iter()
            .filter(is_large)
            .filter(is_leased)
            .any(awaits_server)
        {
            self.large.moved_at = io.now;
        }
        // Another client's slowness must not make this one time out.
        let patience = io.settings.request_timeout.unwrap_or(Duration::MAX) / 2;
        let deadline = self.large.moved_at + patience.min(LARGE_PROGRESS.1);
        if leased == 0 || io.now >= deadline {
            return Ok(None);
        }
        io.timers.wake_at(client, deadline);
        self.waiters.push(client);
        Err(Wait::Link.into())
    }

    fn take_spare(
        &mut self,
        demand: Demand,
        kind: LinkKind,
        links: &mut Links,
        io: &mut Io,
    ) -> Option<LinkId> {
        // A lease may end with its link being closed, which leaks in Valkey. So its RDMA links are lent only
        // if they were opened for that.
        let is_lent = |link: &Link| {
            kind == LinkKind::Side
                && link.kind() != LinkKind::Bulk
                && link.is_set_up()
                && !io.streams.must_drain(link.id())
        };
        let spares = &mut self.pools[demand.pool].spares;
        let is_fit = |link: &Link| {
            link.node() == demand.node
                && (link.kind() == kind || is_lent(link))
                && !link.is_stale(io)
        };
        let id = spares.remove(spares.iter().rposition(|&spare| is_fit(&links[spare]))?);
        if links[id].lessee().is_some_and(|it| it != demand.client) {
            self.refresh_anchor(demand.pool, demand.node, links, io);
        }
        links.set_role(id, lease(demand.pool, demand.client));
        Some(id)
    }

    pub(super) fn take_side_link(
        &mut self,
        demand: Demand,
        ticket: &mut Ticket,
        links: &mut Links,
        io: &mut Io,
    ) -> Result<LinkId, Stop> {
        let Demand {
            client,
            pool,
            node,
            need,
        } = demand;
        let role = match need {
            Need::Feed { is_shared } => Role::Feed(pool, (!is_shared).then_some(client)),
            _ => lease(pool, client),
        };
        if role != Role::Feed(pool, None)
            && let Some(spare) = self.take_spare(demand, LinkKind::Side, links, io)
        {
            links.set_role(spare, role);
            return Ok(spare);
        }
        let main = main_lane(client, io);
        let lanes = self.pools[pool].lanes.get_or_insert(node, io);
        let failure = lanes
            .side_failure
            .as_ref()
            .filter(|it| it.is_after(*ticket));
        if let Some(refusal) = failure
            .map(|it| it.refusal().clone())
            .or(lanes.state(main).outage(io))
        {
            return Err(refusal.into());
        }
        if links.side() >= io.settings.max_side_links {
            self.remove_spares(links, io);
        }
        if links.side() >= io.settings.max_side_links {
            let error = "ERR rdmux has as many leased and pinned links as --max-side-links allows";
            return Err(Refusal::NoLink(error.into()).into());
        }
        Ok(self.open(pool, role, LinkKind::Side, node, links, io))
    }

    /// Makes a lease of one of a pool's lanes or spares, if that is idle. Returns whether it has.
    pub(crate) fn lease_idle_link(
        &mut self,
        id: LinkId,
        client: ClientId,
        pool: PoolId,
        links: &mut Links,
        io: &Io,
    ) -> bool {
        let is_idle = |link: &&Link| link.is_idle() && !link.is_stale(io);
        if links
            .get(id)
            .filter(is_idle)
            .map(Link::role)
            .is_none_or(|it| {
                !matches!(it, Role::Lane(..) | Role::Spare(_)) || it.pool() != Some(pool)
            })
        {
            return false;
        }
        self.retire(id, links);
        links.set_role(id, lease(pool, client));
        true
    }

    /// Makes a spare of a lease or a feed, which must have no state and owe its client nothing.
    pub(crate) fn release(&mut self, id: LinkId, links: &mut Links, io: &mut Io) {
        if links[id].kind() == LinkKind::Bulk {
            self.wake_waiters(io);
        }
        let (Role::Lease { pool, .. } | Role::Feed(pool, _), false) =
            (links[id].role(), links[id].is_stale(io))
        else {
            links.close(id, io);
            return;
        };
        links.set_role(id, Role::Spare(pool));
        links[id].note_activity(io.now);
        // The spare must lose its client's name, since job-queue libraries count their workers by
        // the names in `CLIENT LIST`.
        links[id].relabel(Label::Name, b"", io);
        self.pools[pool].spares.push(id);
    }

    pub(super) fn remove_spares(&mut self, links: &mut Links, io: &mut Io) {
        for spare in self.pools.values_mut().flat_map(|it| it.spares.drain(..)) {
            links.recycle(spare, io);
        }
    }
}
