//! The one owner of links. Only it opens, closes or lends a link, or gives it another role.
//!
//! A *pool* serves the clients that have one login, protocol and database. Its *members* are those clients and its
//! feeds. [`Links::acquire`] is the only way in which a client gets one of a pool's links, with one server or with a
//! cluster. A client that cannot have one yet is woken at the next change to any link.

mod arrivals;
pub(crate) mod checker;
mod failures;
pub(crate) mod feed;
mod labels;
mod lanes;
mod leases;
mod link;
mod membership;
mod permissions;
mod pools;
mod reclaim;
mod scarcity;
mod server;
mod signature;
mod table;

use std::ops::{Index, IndexMut};

use rdmux_protocol::session::{Identity, Login};

pub(crate) use arrivals::Notice;
use failures::Failures;
pub(crate) use failures::Ticket;
pub(crate) use labels::{Label, Labels, MAX_LABEL};
pub(crate) use lanes::main_lane;
use leases::LargeQueue;
pub(crate) use link::{Lane, Link, Piece, Purpose, Role, Setup, Taker};
pub(crate) use membership::Membership;
use permissions::Permissions;
use pools::Pools;
use scarcity::Starved;
pub(crate) use server::Server;
pub(crate) use signature::Signature;
use table::Table;

use crate::driver::{ClientId, LinkId, LinkKind, NodeId, PoolId, Stream, WorkList};
use crate::io::{Io, Refusal, Stop, Wait};

#[derive(Debug, Default)]
pub(crate) struct Links {
    table: Table,
    pools: Pools,
    /// The clients that wait for a link to open, to have room, or to be free.
    waiters: WorkList<ClientId>,
    failures: Failures,
    starved: Vec<Starved>,
    large: LargeQueue,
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
    OwnFeed,
    SharedFeed,
}

impl Links {
    /// Gets a link, and opens one if need be. A lane is returned only when it takes requests. A lease
    /// or a feed is the client's at once, and may have yet to open.
    #[inline]
    pub(crate) fn acquire(
        &mut self,
        demand: Demand,
        ticket: &mut Ticket,
        io: &mut Io,
    ) -> Result<LinkId, Stop> {
        if let Need::Lane(lane) = demand.need
            && let Some(id) = self.lane(demand.pool, demand.node, lane)
            && self[id].is_set_up()
        {
            return self.when_ready(demand.client, id, io);
        }
        if io.topology.node(demand.node).is_none() {
            let error = "ERR rdmux has not run this command, since its node has left the cluster";
            return Err(Refusal::NoLink(error.into()).into());
        }
        self.failures.begin_wait(ticket);
        match demand.need {
            Need::Lane(lane) => match self.await_lane(demand, lane, *ticket, io) {
                Stop::Refused(Refusal::Revoked) if matches!(lane, Lane::Main(_)) => {
                    self.promote_spare(demand, lane, io)
                }
                stop => Err(stop),
            },
            Need::Large => match self.take_large_link(demand, io)? {
                Some(link) => Ok(link),
                None => self.take_side_link(demand, *ticket, io),
            },
            _ => self.take_side_link(demand, *ticket, io),
        }
    }

    /// Returns the link if it takes requests, and otherwise has the client wait.
    #[inline]
    pub(crate) fn when_ready(
        &mut self,
        client: ClientId,
        id: LinkId,
        io: &Io,
    ) -> Result<LinkId, Stop> {
        match self[id].takes_requests(io) {
            true => Ok(id),
            false => Err(self.await_change(client)),
        }
    }

    /// Has a client woken at the next change to any link.
    pub(crate) fn await_change(&mut self, client: ClientId) -> Stop {
        self.waiters.push(client);
        Wait::Link.into()
    }

    pub(crate) fn will_wake(&self, client: ClientId) -> bool {
        self.waiters.contains(client)
    }

    fn wake_waiters(&mut self, io: &mut Io) {
        while let Some(client) = self.waiters.pop() {
            io.woken.push(client);
        }
    }

    /// Writes a link's output, unless it has ended.
    pub(crate) fn flush(&mut self, id: LinkId, io: &mut Io) {
        if self.get_mut(id).is_some_and(|link| link.flush(io)) {
            self.wake_waiters(io);
        }
    }

    /// Starts to open a client's link in dedicated mode. `login` is the one that will be sent on it, if that is known.
    pub(crate) fn open_dedicated(
        &mut self,
        client: ClientId,
        login: Option<&Login>,
        io: &mut Io,
    ) -> LinkId {
        let home = io.topology.home();
        self.open(Role::Relay(client), LinkKind::Dedicated, home, login, io)
    }

    /// Starts to open a link with a pool's identity.
    fn open_for(
        &mut self,
        pool: PoolId,
        role: Role,
        kind: LinkKind,
        node: NodeId,
        io: &mut Io,
    ) -> LinkId {
        let identity = self.pools[pool].identity().clone();
        let id = self.open(role, kind, node, identity.login.as_ref(), io);
        let question = self.pools[pool].permissions().questions().next();
        let signing = io.topology.is_vital(node).then_some(question);
        self[id].send_identity(&identity, signing, io);
        id
    }

    fn open(
        &mut self,
        role: Role,
        kind: LinkKind,
        node: NodeId,
        login: Option<&Login>,
        io: &mut Io,
    ) -> LinkId {
        let link = self
            .table
            .insert_with(|id| Link::new(id, role, kind, node, login, io));
        self.pools.enter(link, io);
        io.streams.connect(link.id(), node, kind, login);
        link.id()
    }

    /// Tries again to open a link that has failed to. Nothing has been sent on it.
    fn redial(&mut self, id: LinkId, io: &mut Io) {
        let link = &self[id];
        io.streams.close(Stream::Link(id));
        io.streams
            .connect(id, link.node(), link.kind(), link.login());
    }

    fn set_role(&mut self, id: LinkId, role: Role, io: &mut Io) {
        if let Some(link) = self.table.get(id).filter(|it| it.role() != role) {
            // Nobody queues for an ordinary lease.
            let is_lent = |role| matches!(role, Role::Lease { .. } | Role::Spare(_));
            let is_routine = link.kind() != LinkKind::Bulk && is_lent(link.role()) && is_lent(role);
            self.pools.exit(link);
            self.pools.enter(self.table.set_role(id, role), io);
            if !is_routine {
                self.wake_waiters(io);
            }
        }
    }

    /// Takes a lane or a spare out of its pool, so that it gets no more requests.
    pub(crate) fn retire(&mut self, id: LinkId, io: &mut Io) {
        self.set_role(id, Role::Retired, io);
    }

    /// Closes a link, and returns what it was. The caller deals with those who were using it.
    pub(crate) fn close(&mut self, id: LinkId, io: &mut Io) -> Option<Link> {
        let link = self.remove(id, io)?;
        io.streams.close(Stream::Link(id));
        Some(link)
    }

    /// Like [`close`](Self::close), for a link that is well and merely not needed. The driver may keep it, unless
    /// it is stale, or a request may be blocking or half written on it.
    pub(crate) fn recycle(&mut self, id: LinkId, io: &mut Io) -> Option<Link> {
        if !self.get(id)?.is_recyclable(io) {
            return self.close(id, io);
        }
        io.streams.recycle(id);
        self.remove(id, io)
    }

    /// Every link ends here.
    fn remove(&mut self, id: LinkId, io: &mut Io) -> Option<Link> {
        let link = self.table.remove(id)?;
        self.pools.exit(&link);
        self.wake_waiters(io);
        Some(link)
    }

    /// How many links count against `--max-side-links`.
    pub(crate) fn side(&self) -> usize {
        self.table.side()
    }

    /// How many links to a node have ended against our will, as they would if it had restarted. The count wraps.
    pub(crate) fn losses(&self, node: NodeId) -> u32 {
        self.failures.losses(node)
    }

    pub(crate) fn identity(&self, pool: PoolId) -> &Identity {
        self.pools[pool].identity()
    }

    pub(crate) fn permissions(&self, pool: PoolId) -> &Permissions {
        self.pools[pool].permissions()
    }

    /// Returns `None` if the pool has been removed.
    pub(crate) fn permissions_mut(&mut self, pool: PoolId) -> Option<&mut Permissions> {
        Some(self.pools.get_mut(pool)?.permissions_mut())
    }

    pub(crate) fn get(&self, id: LinkId) -> Option<&Link> {
        self.table.get(id)
    }

    pub(crate) fn get_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        self.table.get_mut(id)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Link> {
        self.table.iter()
    }

    /// The links that pass a test, for a loop that may close them or others.
    pub(crate) fn select(&self, is_wanted: impl Fn(&Link) -> bool) -> Vec<LinkId> {
        self.iter()
            .filter(|it| is_wanted(it))
            .map(Link::id)
            .collect()
    }
}

impl Index<LinkId> for Links {
    type Output = Link;

    fn index(&self, id: LinkId) -> &Link {
        self.get(id).expect("the link is open")
    }
}

impl IndexMut<LinkId> for Links {
    fn index_mut(&mut self, id: LinkId) -> &mut Link {
        self.get_mut(id).expect("the link is open")
    }
}
