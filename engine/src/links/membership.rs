//! The pools that one client is a member of.

use rdmux_protocol::session::Identity;

use super::Links;
use crate::driver::PoolId;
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
    pub(crate) fn new(links: &mut Links, io: &mut Io) -> Self {
        Self {
            own: links.pools.join(Identity::default(), io),
            visited: None,
            is_lessee: false,
        }
    }

    pub(crate) fn own(&self) -> PoolId {
        self.own
    }

    pub(crate) fn visited(&self) -> Option<PoolId> {
        self.visited
    }

    /// The pool that is being visited, or else the client's own.
    pub(crate) fn current(&self) -> PoolId {
        self.visited.unwrap_or(self.own)
    }

    /// Makes the pool of this identity the client's own.
    pub(crate) fn switch(&mut self, identity: Identity, links: &mut Links, io: &mut Io) {
        let pool = links.pools.join(identity, io);
        self.leave_own(links);
        self.own = pool;
    }

    pub(crate) fn visit(&mut self, identity: Identity, links: &mut Links, io: &mut Io) {
        let pool = links.pools.join(identity, io);
        self.end_visit(links);
        self.visited = Some(pool);
    }

    pub(crate) fn end_visit(&mut self, links: &mut Links) {
        if let Some(pool) = self.visited.take() {
            links.pools.leave(pool, false);
        }
    }

    /// Notes that the client has taken a lease from the [current](Self::current) pool.
    pub(crate) fn note_lease(&mut self, links: &mut Links) {
        if self.visited.is_none() && !std::mem::replace(&mut self.is_lessee, true) {
            links.pools[self.own].add_lessee();
        }
    }

    pub(crate) fn leave(mut self, links: &mut Links) {
        self.end_visit(links);
        self.leave_own(links);
    }

    fn leave_own(&mut self, links: &mut Links) {
        links
            .pools
            .leave(self.own, std::mem::take(&mut self.is_lessee));
    }
}
