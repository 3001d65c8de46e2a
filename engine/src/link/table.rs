//! Every link, and how many count against each limit.

use std::ops::{Index, IndexMut};

use rdmux_protocol::session::Login;

use super::{Link, Role};
use crate::ids::Arena;
use crate::io::Io;
use crate::{LinkId, LinkKind, NodeId, Stream};

#[derive(Debug, Default)]
pub(crate) struct Links {
    table: Arena<LinkId, Link>,
    shared: usize,
    side: usize,
    kept: usize,
    /// How many links have been lost, by the index of their node.
    losses: Vec<u32>,
}

impl Links {
    /// Starts to open a link to a node of the topology. `login` is the one that will be sent on it, if that is known.
    pub(crate) fn open(
        &mut self,
        role: Role,
        kind: LinkKind,
        node: NodeId,
        login: Option<&Login>,
        io: &mut Io,
    ) -> LinkId {
        let id = (self.table).insert_with(|id| Link::new(id, role, kind, node, login, io));
        self.count(role, 1);
        io.streams.connect(id, node, kind, login);
        id
    }

    /// Tries again to open a link that has failed to. Nothing has been sent on it.
    pub(crate) fn redial(&mut self, id: LinkId, io: &mut Io) {
        let link = &self.table[id];
        io.streams.close(Stream::Link(id));
        io.streams
            .connect(id, link.node, link.kind, link.login.as_ref());
    }

    /// Closes a link, and returns what it was. The caller deals with those who were using it.
    pub(crate) fn close(&mut self, id: LinkId, io: &mut Io) -> Option<Link> {
        let link = self.remove(id)?;
        io.streams.close(Stream::Link(id));
        Some(link)
    }

    /// Like [`close`](Self::close), for a link that is well and merely not needed. The driver may keep it, unless
    /// it is stale, or a request may be blocking or half written on it.
    pub(crate) fn recycle(&mut self, id: LinkId, io: &mut Io) -> Option<Link> {
        if !self.table.get(id)?.is_recyclable(io) {
            return self.close(id, io);
        }
        io.streams.recycle(id);
        self.remove(id)
    }

    fn remove(&mut self, id: LinkId) -> Option<Link> {
        let link = self.table.remove(id)?;
        self.count(link.role, -1);
        Some(link)
    }

    /// Notes that a link has ended against our will, as it would if its node had restarted.
    pub(crate) fn note_loss(&mut self, node: NodeId) {
        (self.losses).resize(self.losses.len().max(node.index() + 1), 0);
        self.losses[node.index()] = self.losses(node).wrapping_add(1);
    }

    #[inline]
    pub(crate) fn losses(&self, node: NodeId) -> u32 {
        self.losses.get(node.index()).copied().unwrap_or(0)
    }

    pub(crate) fn set_role(&mut self, id: LinkId, role: Role) {
        let old = std::mem::replace(&mut self.table[id].role, role);
        if !matches!(role, Role::Spare(_)) {
            self.table[id].lessee = role.lessee();
        }
        self.count(old, -1);
        self.count(role, 1);
    }

    /// Says whether a lease is [kept](Role::Lease). It does nothing to a link of another role.
    pub(crate) fn set_kept(&mut self, id: LinkId, is_kept: bool) {
        let mut role = self.table[id].role;
        if let Role::Lease { is_kept: kept, .. } = &mut role {
            *kept = is_kept;
            self.set_role(id, role);
        }
    }

    /// The checker is not counted, so that logins work however many leases there are.
    fn count(&mut self, role: Role, change: isize) {
        let add = |count: &mut usize| *count = count.wrapping_add_signed(change);
        match role {
            Role::Lane(..) | Role::Retired => add(&mut self.shared),
            Role::Lease { is_kept: true, .. } => {
                add(&mut self.side);
                add(&mut self.kept);
            }
            Role::Lease { .. } | Role::Spare(_) | Role::Feed(..) | Role::Pinned(_) => {
                add(&mut self.side);
            }
            Role::Dedicated(_) | Role::Checker => {}
        }
    }

    /// How many count against `--max-shared-links`.
    pub(crate) fn shared(&self) -> usize {
        self.shared
    }

    /// How many count against `--max-side-links`.
    pub(crate) fn side(&self) -> usize {
        self.side
    }

    /// How many count against `--named-links`.
    pub(crate) fn kept(&self) -> usize {
        self.kept
    }

    #[inline]
    pub(crate) fn get(&self, id: LinkId) -> Option<&Link> {
        self.table.get(id)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        self.table.get_mut(id)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Link> {
        self.table.values()
    }

    pub(crate) fn ids(&self) -> Vec<LinkId> {
        self.table.ids()
    }
}

impl Index<LinkId> for Links {
    type Output = Link;

    #[inline]
    fn index(&self, id: LinkId) -> &Link {
        &self.table[id]
    }
}

impl IndexMut<LinkId> for Links {
    #[inline]
    fn index_mut(&mut self, id: LinkId) -> &mut Link {
        &mut self.table[id]
    }
}
