//! The lanes and spare links of each identity, with their limits and back-off.
//!
//! A *pool* serves the clients that have one login, protocol and database. Its *members* are those
//! clients and its feeds. [`Pools::acquire`] is the only way in which a client gets a link, with
//! one server or with a cluster.

mod failures;
mod lanes;
mod leases;
mod membership;
mod permissions;
mod reclaim;
mod scarcity;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use rdmux_protocol::session::{Identity, Login};

use failures::Failures;
pub(crate) use failures::Ticket;
use lanes::{LaneTable, NodeLanes};
use leases::LargeQueue;
pub(crate) use membership::Membership;
use permissions::Permissions;
pub(crate) use scarcity::Relief;
use scarcity::Starved;

use crate::ids::{Arena, PoolId, WorkList};
use crate::io::Io;
use crate::labels::Label;
use crate::link::{Lane, Link, Links, Role, Taker};
use crate::outcome::{Refusal, Stop, Wait};
use crate::resp::PING;
use crate::timers::Timer;
use crate::{ClientId, LinkId, LinkKind, NodeId, Time};

/// The shortest `timeout` that a server can have is twice this.
const FRESH: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(crate) struct Pools {
    pools: Arena<PoolId, Pool>,
    by_identity: HashMap<Identity, PoolId>,
    /// The clients that wait for a link to open or to have room.
    waiters: WorkList<ClientId>,
    failures: Failures,
    starved: Vec<Starved>,
    large: LargeQueue,
}

#[derive(Debug, Default)]
struct Pool {
    identity: Identity,
    members: usize,
    /// How many of the members have had a lease. If the pool has a login, it keeps that many
    /// spares.
    lessees: usize,
    lanes: LaneTable,
    /// Links whose leases have ended, the latest last.
    spares: Vec<LinkId>,
    permissions: Permissions,
}

/// A client's request for a link.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    pub(crate) client: ClientId,
    pub(crate) pool: PoolId,
    pub(crate) node: NodeId,
    pub(crate) need: Need,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Need {
    Lane(Lane),
    Lease,
    /// A lease for a large request, which should have large rings.
    Large,
    Feed {
        is_shared: bool,
    },
}

impl Pools {
    /// Counts one more member of the pool of this identity. A pool with members is never removed.
    ///
    /// The password is part of an identity. A module may take it for a token that chooses the user,
    /// and a client with an old one must not ride on a link that was opened with the new.
    pub(crate) fn join(&mut self, mut identity: Identity, io: &mut Io) -> PoolId {
        if let Some(login) = identity.login.as_mut().filter(|it| it.user().is_none()) {
            *login = Login::new(Some(b"default"), login.password());
        }
        let entry = self.by_identity.entry(identity);
        let id = *entry.or_insert_with_key(|identity| {
            self.pools.insert_with(|_| Pool {
                identity: identity.clone(),
                ..Pool::default()
            })
        });
        self.pools[id].members += 1;
        reclaim::schedule_sweep(io);
        id
    }

    pub(crate) fn add_member(&mut self, pool: PoolId) {
        self.pools[pool].members += 1;
    }

    pub(crate) fn leave(&mut self, pool: PoolId) {
        self.pools[pool].members -= 1;
    }

    pub(crate) fn permissions(&self, pool: PoolId) -> &Permissions {
        &self.pools[pool].permissions
    }

    /// Returns `None` if the pool has been removed.
    pub(crate) fn permissions_mut(&mut self, pool: PoolId) -> Option<&mut Permissions> {
        Some(&mut self.pools.get_mut(pool)?.permissions)
    }

    /// Finds out where the server's address now leads, by opening a spare, which learns its
    /// [signature](crate::signature).
    pub(crate) fn recheck_server(&mut self, id: PoolId, links: &mut Links, io: &mut Io) {
        // If no spare can be closed, this one passes the limit, so that an outage is still noticed.
        if links.side() >= io.settings.max_side_links {
            self.remove_spares(links, io);
        }
        let home = io.topology.home();
        let spare = self.open(id, Role::Spare(id), LinkKind::Side, home, links, io);
        self.pools[id].spares.insert(0, spare);
        self.wake_waiters(io);
    }

    /// Gets a link, and opens one if need be. A lane is returned only when it takes requests. A lease
    /// or a feed is the client's at once, and may have yet to open.
    #[inline]
    pub(crate) fn acquire(
        &mut self,
        demand: Demand,
        ticket: &mut Ticket,
        links: &mut Links,
        io: &mut Io,
    ) -> Result<LinkId, Stop> {
        if let Need::Lane(lane) = demand.need
            && let Some(id) = self.lane(demand.pool, demand.node, lane)
            && links[id].is_set_up()
        {
            return self.when_ready(demand.client, &links[id], io);
        }
        if io.topology.node(demand.node).is_none() {
            let error = "ERR rdmux has not run this command, since its node has left the cluster";
            return Err(Refusal::NoLink(error.into()).into());
        }
        self.begin_wait(ticket);
        match demand.need {
            Need::Lane(lane) => match self.await_lane(demand, lane, *ticket, links, io) {
                Stop::Refused(Refusal::Revoked) if matches!(lane, Lane::Main(_)) => {
                    self.promote_spare(demand, lane, links, io)
                }
                stop => Err(stop),
            },
            Need::Large => match self.take_large_link(demand, links, io)? {
                Some(link) => Ok(link),
                None => self.take_side_link(demand, ticket, links, io),
            },
            Need::Lease | Need::Feed { .. } => self.take_side_link(demand, ticket, links, io),
        }
    }

    /// Begins a wait for a link, unless it has begun already. Only later failures can refuse it.
    pub(crate) fn begin_wait(&self, ticket: &mut Ticket) {
        self.failures.begin_wait(ticket);
    }

    /// Returns the link if it takes requests, and otherwise has the client woken when that may change.
    #[inline]
    pub(crate) fn when_ready(
        &mut self,
        client: ClientId,
        link: &Link,
        io: &Io,
    ) -> Result<LinkId, Stop> {
        if link.takes_requests(io) {
            return Ok(link.id());
        }
        self.waiters.push(client);
        Err(Wait::Link.into())
    }

    /// Opens a lane that is not ready, unless it is opening or backing off. Returns what the client
    /// must wait for, or why it is refused.
    fn await_lane(
        &mut self,
        Demand {
            client, pool, node, ..
        }: Demand,
        lane: Lane,
        ticket: Ticket,
        links: &mut Links,
        io: &mut Io,
    ) -> Stop {
        let state = self.pools[pool]
            .lanes
            .get_or_insert(node, io)
            .state_mut(lane);
        if let Some(failure) = state.failure.as_ref().filter(|it| it.is_after(ticket)) {
            return failure.refusal().clone().into();
        }
        let outage = state.outage(io);
        match state.backoff.pending(io.now) {
            _ if state.link.is_some() => {}
            Some(at) => io.timers.set(Timer::Retry, at),
            None => {
                if let Err(refusal) = self.open_lane(pool, node, lane, links, io) {
                    return refusal.into();
                }
            }
        }
        outage.map(Stop::Refused).unwrap_or_else(|| {
            self.waiters.push(client);
            Wait::Link.into()
        })
    }

    /// Turns a spare into a main lane. It is for a login that the server no longer accepts, whose
    /// open links still work.
    fn promote_spare(
        &mut self,
        demand: Demand,
        lane: Lane,
        links: &mut Links,
        io: &mut Io,
    ) -> Result<LinkId, Stop> {
        let pool = &mut self.pools[demand.pool];
        let is_fit = |&spare: &LinkId| {
            links[spare].node() == demand.node
                && links[spare].is_set_up()
                && !links[spare].is_stale(io)
        };
        let place = pool.spares.iter().position(is_fit);
        let place = place.filter(|_| {
            pool.lanes
                .get_or_insert(demand.node, io)
                .state(lane)
                .link
                .is_none()
        });
        let id = pool.spares.remove(place.ok_or(Refusal::Revoked)?);
        self.appoint(id, demand.pool, lane, links, io);
        self.when_ready(demand.client, &links[id], io)
    }

    fn open_lane(
        &mut self,
        id: PoolId,
        node: NodeId,
        lane: Lane,
        links: &mut Links,
        io: &mut Io,
    ) -> Result<(), Refusal> {
        let kind = match lane {
            Lane::Main(_) => LinkKind::MainLane,
            Lane::Script => LinkKind::ExtraLane,
            Lane::Bulk => LinkKind::Bulk,
        };
        let has_room =
            links.shared() < io.settings.max_shared_links || self.evict_idle_lanes(1, links, io);
        if !has_room {
            let error = "ERR rdmux has as many shared links as --max-shared-links allows";
            // Clients that wait out the back-off must learn that this attempt has failed too.
            self.fail_lane(id, node, lane, Some(Refusal::NoLink(error.into())), io);
            return Err(Refusal::NoLink(error.into()));
        }
        let link = self.open(id, Role::Lane(id, lane), kind, node, links, io);
        links[link].relabel(Label::Name, io.settings.name.clone().as_bytes(), io);
        self.pools[id]
            .lanes
            .get_or_insert(node, io)
            .state_mut(lane)
            .link = Some(link);
        Ok(())
    }

    /// Makes a lane of a link that has been a spare of its pool.
    fn appoint(&mut self, id: LinkId, pool: PoolId, lane: Lane, links: &mut Links, io: &mut Io) {
        let state = self.pools[pool]
            .lanes
            .get_or_insert(links[id].node(), io)
            .state_mut(lane);
        (state.link, state.failure, state.is_lost) = (Some(id), None, false);
        links.set_role(id, Role::Lane(pool, lane));
        links[id].relabel(Label::Name, io.settings.name.clone().as_bytes(), io);
    }

    /// Opens a link with a pool's identity.
    fn open(
        &mut self,
        id: PoolId,
        role: Role,
        kind: LinkKind,
        node: NodeId,
        links: &mut Links,
        io: &mut Io,
    ) -> LinkId {
        let Pool {
            identity,
            permissions,
            ..
        } = &self.pools[id];
        let link = links.open(role, kind, node, identity.login.as_ref(), io);
        let is_signed = !io.topology.is_cluster() && !io.topology.is_replica(node);
        let questions = is_signed.then(|| permissions.questions());
        links[link].send_identity(identity, questions, io);
        link
    }

    #[inline]
    pub(crate) fn large_queue(&mut self) -> &mut LargeQueue {
        &mut self.large
    }

    /// The link of a lane, if it has one.
    #[inline]
    pub(crate) fn lane(&self, pool: PoolId, node: NodeId, lane: Lane) -> Option<LinkId> {
        self.pools[pool].lanes.get(node)?.state(lane).link
    }

    /// Whether a lane has failed so lately that it is not to be tried yet.
    pub(crate) fn is_backing_off(&self, pool: PoolId, node: NodeId, lane: Lane, now: Time) -> bool {
        let lanes = self.pools[pool].lanes.get(node);
        lanes.is_some_and(|lanes| lanes.state(lane).backoff.pending(now).is_some())
    }

    /// For a lane, when and why the link that last served as that lane ended.
    pub(crate) fn last_error(&self, link: &Link) -> Option<(Time, Arc<str>)> {
        let Role::Lane(pool, lane) = link.role() else {
            return None;
        };
        (self.pools[pool]
            .lanes
            .get(link.node())?
            .state(lane)
            .last_error)
            .clone()
    }

    pub(crate) fn handle_ready(&mut self, link: &Link, io: &mut Io) {
        match link.role() {
            Role::Lane(pool, lane) => {
                let state = self.pools[pool]
                    .lanes
                    .get_or_insert(link.node(), io)
                    .state_mut(lane);
                (state.backoff, state.failure) = Default::default();
                io.counters.reconnects += u64::from(std::mem::take(&mut state.is_lost));
            }
            Role::Lease { pool, .. } | Role::Feed(pool, _) => {
                if let Some(lanes) = self.lanes_beside(pool, link) {
                    lanes.side_failure = None;
                }
            }
            _ => {}
        }
        self.wake_waiters(io);
    }

    /// Opens a main lane to a node for a pool that has none, so that the pool's clients have an
    /// [anchor](crate::anchor) when their other links have gone.
    pub(crate) fn keep_anchor(&mut self, id: PoolId, node: NodeId, links: &mut Links, io: &mut Io) {
        let Some(pool) = self.pools.get_mut(id).filter(|it| it.members > 0) else {
            return;
        };
        let is_main = |(lane, _): &(Lane, _)| matches!(lane, Lane::Main(_));
        if io.topology.node(node).is_some()
            && links.shared() < io.settings.max_shared_links
            && (pool
                .lanes
                .get_or_insert(node, io)
                .states_mut()
                .filter(is_main))
            .all(|(_, state)| state.link.is_none() && !state.backoff.has_failed())
        {
            // It fails only at that limit.
            let _ = self.open_lane(id, node, Lane::Main(0), links, io);
        }
    }

    /// Has the server count a pool's main lanes as active, since they have just become the anchor of a client that
    /// was active on another link. The server's `timeout` would otherwise end that client early.
    fn refresh_anchor(&self, id: PoolId, node: NodeId, links: &mut Links, io: &mut Io) {
        for lane in (0..io.settings.main_lanes as u16).map(Lane::Main) {
            if let Some(link) = self.lane(id, node, lane).map(|it| &mut links[it])
                && link.has_been_idle(FRESH, io.now)
            {
                link.send(PING, Taker::Nobody, io);
            }
        }
    }

    /// Notes why a lane is about to be lost.
    pub(crate) fn note_error(&mut self, link: &Link, message: &str, now: Time) {
        if let Role::Lane(pool, lane) = link.role()
            && let Some(lanes) = self.lanes_beside(pool, link)
        {
            let state = lanes.state_mut(lane);
            state.last_error = Some((now, message.into()));
            state.is_lost |= link.is_set_up();
        }
    }

    /// Deals with a link that has been closed. `refusal` is why it never became ready, and is
    /// `None` if it did.
    pub(crate) fn handle_loss(&mut self, link: &Link, refusal: Option<Refusal>, io: &mut Io) {
        match (link.role(), refusal) {
            (Role::Lane(pool, lane), refusal) => {
                self.fail_lane(pool, link.node(), lane, refusal, io)
            }
            (Role::Spare(pool), _) => self.pools[pool].spares.retain(|&it| it != link.id()),
            (Role::Lease { .. }, Some(_)) if link.kind() == LinkKind::Bulk => {
                self.large.note_failure(io.now)
            }
            (Role::Lease { pool, .. } | Role::Feed(pool, _), Some(refusal)) => {
                let failure = self.failures.record(refusal);
                if let Some(lanes) = self.lanes_beside(pool, link) {
                    lanes.side_failure = Some(failure);
                }
            }
            _ => {}
        }
        self.wake_waiters(io);
    }

    fn fail_lane(
        &mut self,
        pool: PoolId,
        node: NodeId,
        lane: Lane,
        refusal: Option<Refusal>,
        io: &mut Io,
    ) {
        let failure = refusal.map(|refusal| self.failures.record(refusal));
        if let Some(lanes) = self.pools[pool].lanes.get_mut(node) {
            let state = lanes.state_mut(lane);
            (state.link, state.failure) = (None, failure.or(state.failure.take()));
            (io.timers).set(Timer::Retry, state.backoff.fail(io.now, &mut io.rng));
        }
    }

    /// A pool's lanes to a link's node, unless the pool has been removed or has not used that node.
    fn lanes_beside(&mut self, pool: PoolId, link: &Link) -> Option<&mut NodeLanes> {
        self.pools.get_mut(pool)?.lanes.get_mut(link.node())
    }

    /// Takes a lane or a spare out of its pool, so that it gets no more requests.
    pub(crate) fn retire(&mut self, id: LinkId, links: &mut Links) {
        if let Role::Spare(pool) = links[id].role() {
            self.pools[pool].spares.retain(|&spare| spare != id);
        }
        if let Role::Lane(pool, lane) = links[id].role()
            && let Some(lanes) = self.lanes_beside(pool, &links[id])
        {
            lanes.state_mut(lane).link = None;
        }
        links.set_role(id, Role::Retired);
    }

    /// Forgets a node's failures, which say nothing of it now that it has recovered or changed role.
    pub(crate) fn reset_backoff(&mut self, node: NodeId) {
        for lanes in self
            .pools
            .values_mut()
            .filter_map(|it| it.lanes.get_mut(node))
        {
            (lanes.states_mut())
                .for_each(|(_, state)| (state.backoff, state.failure) = Default::default());
        }
    }

    pub(crate) fn wake_waiters(&mut self, io: &mut Io) {
        while let Some(client) = self.waiters.pop() {
            io.woken.push(client);
        }
    }

    pub(crate) fn wake_at_next_change(&mut self, client: ClientId) {
        self.waiters.push(client);
    }

    pub(crate) fn will_wake(&self, client: ClientId) -> bool {
        self.waiters.contains(client)
    }
}

/// The main lane that a client uses at every node.
#[inline]
pub(crate) fn main_lane(client: ClientId, io: &Io) -> Lane {
    match io.settings.main_lanes {
        1 => Lane::Main(0),
        count => Lane::Main((client.index() % count) as u16),
    }
}
