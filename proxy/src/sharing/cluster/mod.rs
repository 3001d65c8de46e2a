//! `--cluster`: one client's requests on links to many nodes.
//!
//! Each request becomes one or more [`Job`](job::Job)s in its client's queue. A job keeps its request
//! until a node has run it, and its reply until those before it have gone. What concerns the
//! connection alone, such as `AUTH` and `HELLO`, waits for an empty queue and then takes the ordinary
//! path to the *home* node. No client is ever pinned, since a raw link reaches one node only.
//!
//! A pool has a set of lanes for each node, one after another.

mod dispatch;
mod feeds;
mod job;
mod nodes;
mod replies;
mod send;
mod transaction;

use std::sync::Arc;

use super::Sharing;
use crate::routing::Topology;
pub(super) use dispatch::NO_PINS;
pub(super) use job::Routing;

/// What one worker knows of the cluster.
#[derive(Debug)]
pub(super) struct Cluster {
    topology: Arc<Topology>,
    /// The topology's, as corrected by redirects since.
    owners: Vec<Option<u16>>,
    /// Emptied buffers of jobs, so that an ordinary request allocates nothing.
    spare_buffers: Vec<Vec<u8>>,
}

impl Sharing {
    fn cluster(&mut self) -> &mut Cluster {
        (self.cluster.as_deref_mut()).expect("no client is routed before the cluster is known")
    }

    fn routing(&mut self, key: usize) -> &mut Routing {
        self.clients[key].routing.get_or_insert_default()
    }

    /// Frees what a client that is going holds.
    pub(super) fn end_routing(&mut self, key: usize) {
        if self.clients[key].routing.is_some() {
            self.close_feeds(key, true);
            let held = self.routing(key).held;
            self.io.pool.recount(held, 0);
            self.clients[key].routing = None;
        }
    }
}
