//! Each identity's pool, and where its links are. Those places follow from the links' roles.

use std::collections::{HashMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use rdmux_protocol::session::{Identity, Login};

use super::failures::Failure;
use super::permissions::Permissions;
use super::{Lane, Link, Role};
use crate::driver::{Arena, LinkId, NodeId, PoolId, Time};
use crate::io::{Backoff, Io};

#[derive(Debug, Default)]
pub(super) struct Pools {
    pools: Arena<PoolId, Pool>,
    by_identity: HashMap<Identity, PoolId>,
}

#[derive(Debug, Default)]
pub(super) struct Pool {
    identity: Identity,
    members: usize,
    /// How many of the members have had a lease.
    lessees: usize,
    /// By the index of each node that it has used.
    nodes: Vec<Option<NodeLinks>>,
    /// Links whose leases have ended, the latest last.
    spares: VecDeque<LinkId>,
    permissions: Permissions,
}

/// One pool's shared links to one node.
#[derive(Debug)]
pub(super) struct NodeLinks {
    node: NodeId,
    /// The script lane, the bulk lane, the cache lane, and then the main lanes.
    lanes: Vec<Record>,
    feed: Option<LinkId>,
    /// The last failure to open a lease or a feed.
    pub(super) side_failure: Option<Failure>,
}

/// A lane, and how opening it has gone. It outlasts each link that serves as that lane.
#[derive(Debug, Default)]
pub(super) struct Record {
    link: Option<LinkId>,
    pub(super) backoff: Backoff,
    pub(super) failure: Option<Failure>,
    /// Its link has ended without our closing it, and has not been replaced.
    pub(super) is_lost: bool,
    pub(super) last_error: Option<(Time, Arc<str>)>,
}

impl Pools {
    /// Counts one more member of the pool of this identity. A pool with members is never removed.
    ///
    /// The password is part of an identity. A module may take it for a token that chooses the user,
    /// and a client with an old one must not ride on a link that was opened with the new.
    pub(super) fn join(&mut self, mut identity: Identity, io: &mut Io) -> PoolId {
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
        self[id].members += 1;
        super::reclaim::schedule_sweep(io);
        id
    }

    pub(super) fn leave(&mut self, id: PoolId, was_lessee: bool) {
        self[id].members -= 1;
        self[id].lessees -= usize::from(was_lessee);
    }

    /// Gives a link the place that its role calls for.
    pub(super) fn enter(&mut self, link: &Link, io: &Io) {
        let (id, node) = (link.id(), link.node());
        match link.role() {
            Role::Lane(pool, lane) => {
                self[pool].use_node(node, io).record_mut(lane).link = Some(id)
            }
            // One that is still opening is the last to be lent.
            Role::Spare(pool) if !link.is_connected() => self[pool].spares.push_front(id),
            Role::Spare(pool) => self[pool].spares.push_back(id),
            Role::Feed(pool, owner) => {
                self[pool].members += 1;
                if owner.is_none() {
                    self[pool].use_node(node, io).feed = Some(id);
                }
            }
            _ => {}
        }
    }

    /// Takes a link out of that place.
    pub(super) fn exit(&mut self, link: &Link) {
        let Some(pool) = link.role().pool().and_then(|it| self.get_mut(it)) else {
            return;
        };
        match (link.role(), pool.node_mut(link.node())) {
            (Role::Lane(_, lane), Some(links)) => links.record_mut(lane).link = None,
            (Role::Feed(_, None), Some(links)) => links.feed = None,
            (Role::Spare(_), _) => {
                // The oldest expire and the latest are lent, so the search is short.
                let place = match pool.spares.front() == Some(&link.id()) {
                    true => Some(0),
                    false => pool.spares.iter().rposition(|&it| it == link.id()),
                };
                pool.spares.remove(place.expect("a spare is in its pool"));
            }
            _ => {}
        }
        pool.members -= usize::from(matches!(link.role(), Role::Feed(..)));
    }

    /// Removes the pools that have no member and no link.
    pub(super) fn remove_empty(&mut self) {
        for id in self.ids() {
            let pool = &self[id];
            let mut lanes = pool.nodes.iter().flatten().flat_map(|it| &it.lanes);
            if pool.members == 0
                && pool.spares.is_empty()
                && lanes.all(|it| it.link.is_none())
                && let Some(pool) = self.pools.remove(id)
            {
                self.by_identity.remove(&pool.identity);
            }
        }
    }

    /// The shared links of a link's pool to its node, unless that pool has been removed or has not used the node.
    pub(super) fn beside(&mut self, link: &Link) -> Option<&mut NodeLinks> {
        self.get_mut(link.role().pool()?)?.node_mut(link.node())
    }

    pub(super) fn get_mut(&mut self, id: PoolId) -> Option<&mut Pool> {
        self.pools.get_mut(id)
    }

    pub(super) fn ids(&self) -> Vec<PoolId> {
        self.pools.ids()
    }
}

impl Pool {
    pub(super) fn identity(&self) -> &Identity {
        &self.identity
    }

    pub(super) fn has_members(&self) -> bool {
        self.members > 0
    }

    pub(super) fn add_lessee(&mut self) {
        self.lessees += 1;
    }

    pub(super) fn spares(&self) -> &VecDeque<LinkId> {
        &self.spares
    }

    /// The oldest spares, beyond one for each member that has had a lease. If the password is withdrawn, no new link
    /// can log in, and those are the only leases left.
    pub(super) fn expendable_spares(&self) -> impl Iterator<Item = &LinkId> {
        let reserved = self.identity.login.as_ref().map_or(0, |_| self.lessees);
        self.spares
            .range(..self.spares.len().saturating_sub(reserved))
    }

    pub(super) fn permissions(&self) -> &Permissions {
        &self.permissions
    }

    pub(super) fn permissions_mut(&mut self) -> &mut Permissions {
        &mut self.permissions
    }

    #[inline]
    pub(super) fn node(&self, node: NodeId) -> Option<&NodeLinks> {
        let links = self.nodes.get(node.index())?.as_ref()?;
        (links.node == node).then_some(links)
    }

    pub(super) fn node_mut(&mut self, node: NodeId) -> Option<&mut NodeLinks> {
        let links = self.nodes.get_mut(node.index())?.as_mut()?;
        (links.node == node).then_some(links)
    }

    /// A node that has taken over an index starts afresh. Its predecessor's lanes have been retired.
    pub(super) fn use_node(&mut self, node: NodeId, io: &Io) -> &mut NodeLinks {
        self.nodes
            .resize_with(self.nodes.len().max(node.index() + 1), || None);
        let entry = &mut self.nodes[node.index()];
        entry.take_if(|it| it.node != node);
        entry.get_or_insert_with(|| NodeLinks {
            node,
            lanes: (0..3 + io.settings.main_lanes)
                .map(|_| Default::default())
                .collect(),
            feed: None,
            side_failure: None,
        })
    }

    /// Each lane to each node.
    pub(super) fn lanes(&mut self) -> impl Iterator<Item = (NodeId, Lane, &mut Record)> {
        (self.nodes.iter_mut().flatten()).flat_map(|NodeLinks { node, lanes, .. }| {
            let names = [Lane::Script, Lane::Bulk, Lane::Cache].into_iter();
            let names = names.chain((0..).map(Lane::Main));
            names.zip(lanes).map(|(lane, record)| (*node, lane, record))
        })
    }
}

impl Record {
    /// Whether the lane has failed for a cause that may pass, and has no link.
    pub(super) fn is_worth_reopening(&self) -> bool {
        let is_hopeless = self.failure.as_ref().is_some_and(Failure::is_for_identity);
        self.link.is_none() && self.backoff.has_failed() && !is_hopeless
    }
}

impl NodeLinks {
    pub(super) fn lane(&self, lane: Lane) -> Option<LinkId> {
        self.record(lane).link
    }

    pub(super) fn record(&self, lane: Lane) -> &Record {
        &self.lanes[place_of(lane)]
    }

    pub(super) fn record_mut(&mut self, lane: Lane) -> &mut Record {
        &mut self.lanes[place_of(lane)]
    }

    /// The feed that the pool's clients share.
    pub(super) fn feed(&self) -> Option<LinkId> {
        self.feed
    }
}

#[inline]
fn place_of(lane: Lane) -> usize {
    match lane {
        Lane::Script => 0,
        Lane::Bulk => 1,
        Lane::Cache => 2,
        Lane::Main(number) => 3 + usize::from(number),
    }
}

impl Index<PoolId> for Pools {
    type Output = Pool;

    fn index(&self, id: PoolId) -> &Pool {
        &self.pools[id]
    }
}

impl IndexMut<PoolId> for Pools {
    fn index_mut(&mut self, id: PoolId) -> &mut Pool {
        &mut self.pools[id]
    }
}
