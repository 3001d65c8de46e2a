//! Every link, and how many count against each limit.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use super::{Incoming, Lane, Link, Phase, Role};
use crate::budget::Queue;
use crate::ids::Arena;
use crate::io::Io;
use crate::labels::Labels;
use crate::{LinkId, LinkKind, NodeId, Stream};

#[derive(Debug, Default)]
pub(crate) struct Links {
    table: Arena<LinkId, Link>,
    shared: usize,
    side: usize,
    kept: usize,
}

impl Links {
    /// Starts to open a link to a node of the topology.
    pub(crate) fn open(&mut self, role: Role, node: NodeId, io: &mut Io) -> LinkId {
        let address = io.topology.node(node).map(|node| node.address.clone());
        let id = self.table.insert_with(|id| Link {
            id,
            node,
            address: address.unwrap_or_default(),
            role,
            phase: Phase::Connecting,
            is_identified: false,
            late: 0,
            is_condemned: false,
            server_id: None,
            labels: Labels::default(),
            output: Queue::default(),
            is_blocked: false,
            batch: 0,
            owed: VecDeque::new(),
            incoming: Incoming::new(io.settings.max_nesting),
            active_at: io.now,
        });
        self.count(role, 1);
        let kind = match role {
            Role::Lane(_, Lane::Main(_)) => LinkKind::MainLane,
            Role::Lane(..) => LinkKind::ExtraLane,
            Role::Dedicated(_) => LinkKind::Dedicated,
            _ => LinkKind::Side,
        };
        io.streams.connect(id, node, kind);
        id
    }

    /// Closes a link, and returns what it was. The caller deals with those who were using it.
    pub(crate) fn close(&mut self, id: LinkId, io: &mut Io) -> Option<Link> {
        let mut link = self.table.remove(id)?;
        self.count(link.role, -1);
        link.output.clear(&mut io.budget);
        io.streams.close(Stream::Link(id));
        Some(link)
    }

    pub(crate) fn set_role(&mut self, id: LinkId, role: Role) {
        let old = std::mem::replace(&mut self.table[id].role, role);
        self.count(old, -1);
        self.count(role, 1);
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
