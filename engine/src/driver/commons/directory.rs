//! The ids by which clients know the connections of a cluster.
//!
//! Each node numbers its connections for itself. A *cluster-wide id* is such a number with that
//! node's index folded in. A client that is pinned to the cluster has a link to each primary, and
//! goes by the id of its first.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::driver::{MAX_NODES, NodeId};

/// The clients that are pinned to a cluster, by their cluster-wide ids. One may name another that a different
/// worker serves.
#[derive(Clone, Debug, Default)]
pub(crate) struct Directory(Arc<Mutex<BTreeMap<i64, Entry>>>);

#[derive(Debug)]
struct Entry {
    /// What each node calls the client's link to it.
    ids: Vec<(NodeId, i64)>,
    /// How many clients have their invalidations sent to this one, which may be one of them.
    trackers: usize,
}

/// The cluster-wide id of the connection that a node calls `id`.
pub(crate) fn widen(id: i64, node: NodeId) -> i64 {
    (id.saturating_mul(MAX_NODES as i64)).saturating_add(node.index() as i64)
}

/// What a node calls the connection of a cluster-wide id, if it is that node's.
pub(crate) fn narrow(id: i64, node: NodeId) -> Option<i64> {
    (id % MAX_NODES as i64 == node.index() as i64).then_some(id / MAX_NODES as i64)
}

impl Directory {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<i64, Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the client's cluster-wide id, unless it has no link.
    pub(crate) fn add(&self, ids: Vec<(NodeId, i64)>) -> Option<i64> {
        let id = ids.first().map(|&(node, id)| widen(id, node))?;
        self.lock().insert(id, Entry { ids, trackers: 0 });
        Some(id)
    }

    pub(crate) fn remove(&self, client: i64) {
        self.lock().remove(&client);
    }

    /// What a node calls a pinned client's link to it.
    pub(crate) fn id_on(&self, node: NodeId, client: i64) -> Option<i64> {
        let entries = self.lock();
        let mut ids = entries.get(&client)?.ids.iter();
        ids.find(|&&(on, _)| on == node).map(|&(_, id)| id)
    }

    /// Notes that a client's invalidations now go to `to` instead of `from`.
    pub(crate) fn move_tracker(&self, from: Option<i64>, to: Option<i64>) {
        let mut entries = self.lock();
        for (client, change) in [(from, -1), (to, 1)] {
            if let Some(entry) = client.and_then(|it| entries.get_mut(&it)) {
                entry.trackers = entry.trackers.saturating_add_signed(change);
            }
        }
    }

    pub(crate) fn gets_invalidations(&self, client: i64) -> bool {
        self.lock().get(&client).is_some_and(|it| it.trackers > 0)
    }
}
