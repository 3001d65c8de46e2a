//! The pools that one client is a member of.

use rdmux_protocol::session::Identity;

use super::Pools;
use crate::ids::PoolId;
use crate::io::Io;

/// A client is always a member of its *own* pool, which is that of its identity. For one request it may
/// also *visit* another: the pool that the request will move it to, or one that it borrows a link from.
///
/// [`leave`](Self::leave) must be called in the end, or the pools are never removed.
#[derive(Debug)]
pub(crate) struct Membership {
    own: PoolId,
    visited: Option<PoolId>,
    /// The client has had a lease from its own pool, which counts it for that.
    is_lessee: bool,
}

impl Membership {
    /// Joins the pool of a connection that has yet to log in or select a database.
    pub(crate) fn new(pools: &mut Pools, io: &mut Io) -> Self {
        Self {
            own: pools.join(Identity::default(), io),
            visited: None,
            is_lessee: false,
        }
    }

    #[inline]
    pub(crate) fn own(&self) -> PoolId {
        self.own
    }

    #[inline]
    pub(crate) fn visited(&self) -> Option<PoolId> {
        self.visited
    }

    /// The pool that is being visited, or else the client's own.
    pub(crate) fn current(&self) -> PoolId {
        self.visited.unwrap_or(self.own)
    }

    /// Makes the pool of this identity the client's own.
    pub(crate) fn switch(&mut self, identity: Identity, pools: &mut Pools, io: &mut Io) {
        let pool = pools.join(identity, io);
        self.leave_own(pools);
        self.own = pool;
    }

    pub(crate) fn visit(&mut self, identity: Identity, pools: &mut Pools, io: &mut Io) {
        let pool = pools.join(identity, io);
        self.end_visit(pools);
        self.visited = Some(pool);
    }

    #[inline]
    pub(crate) fn end_visit(&mut self, pools: &mut Pools) {
        if let Some(pool) = self.visited.take() {
            pools.leave(pool);
        }
    }

    /// Notes that the client has taken a lease from the [current](Self::current) pool.
    pub(crate) fn note_lease(&mut self, pools: &mut Pools) {
        if self.visited.is_none() && !std::mem::replace(&mut self.is_lessee, true) {
            pools.pools[self.own].lessees += 1;
        }
    }

    pub(crate) fn leave(mut self, pools: &mut Pools) {
        self.end_visit(pools);
        self.leave_own(pools);
    }

    fn leave_own(&mut self, pools: &mut Pools) {
        if std::mem::take(&mut self.is_lessee) {
            pools.pools[self.own].lessees -= 1;
        }
        pools.leave(self.own);
    }
}
