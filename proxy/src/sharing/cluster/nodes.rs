//! Keeping a worker's links in step with the cluster.

use std::sync::Arc;
use std::time::Duration;

use super::Cluster;
use crate::routing::{Health, Topology};
use crate::sharing::link::{Duty, Link};
use crate::sharing::pool::Lane;
use crate::sharing::{Refusal, Sharing};
use crate::upstream::Upstream;

/// A node that the cluster doubts, and that has left us unanswered this long, is taken to be down.
const SILENCE: Duration = Duration::from_secs(1);

impl Sharing {
    pub(in crate::sharing) fn follow_topology(&mut self, new: Arc<Topology>) {
        let cluster = self.cluster.get_or_insert_with(|| {
            Box::new(Cluster {
                topology: Arc::clone(&new),
                owners: Vec::new(),
                spare_buffers: Vec::new(),
            })
        });
        cluster.owners.clone_from(&new.owners);
        let old = std::mem::replace(&mut cluster.topology, Arc::clone(&new));
        let home = new
            .nodes()
            .find(|(_, node)| Arc::ptr_eq(&node.route, &self.io.destination.route));
        self.home = home.map_or(0, |(at, _)| at);
        for pool in 0..self.pools.capacity() {
            if self.pools.contains(pool) {
                self.lane_mut(pool, self.first_lane(self.home));
            }
        }

        for key in 0..self.links.capacity() {
            let Some(link) = self.links.get(key) else {
                continue;
            };
            if link.duty == Duty::Checker {
                if self.is_stale(key) {
                    self.move_checker(key);
                }
            } else if let Some(why) = self.why_doomed(link, &old, &new) {
                let message = format!("gave up on a link to {}: {why}", link.route.address);
                tracing::warn!("{message}");
                link.route.note_error(&message);
                self.lose_link(key, Some(Refusal::NoLink(format!("ERR rdmux {message}"))));
            }
        }

        // What failed under another role, or before the node came back, says nothing now.
        for (at, node) in new.nodes() {
            let has_recovered = |health| node.health == Health::Well && health != Health::Well;
            if old
                .node(at)
                .is_none_or(|was| was.is_primary != node.is_primary || has_recovered(was.health))
            {
                let lanes = self.first_lane(at)..self.first_lane(at + 1);
                for (_, pool) in &mut self.pools {
                    for Lane {
                        backoff, failure, ..
                    } in pool.lanes.get_mut(lanes.clone()).unwrap_or_default()
                    {
                        (*backoff, *failure) = Default::default();
                    }
                }
            }
        }
        self.wake_waiting();
    }

    /// A node that hangs closes no connection, so the cluster's word is needed to give up on it.
    fn why_doomed(&self, link: &Link, old: &Topology, new: &Topology) -> Option<&'static str> {
        let Some(node) = new
            .node(link.node)
            .filter(|node| Arc::ptr_eq(&node.route, &link.route))
        else {
            return Some("it has left the cluster");
        };
        let has_just_failed = node.health == Health::Failed
            && old
                .node(link.node)
                .is_some_and(|was| was.health != Health::Failed);
        let is_doomed = match link.duty {
            Duty::Lease { .. } | Duty::Feed { .. } | Duty::Spare { .. } if link.is_ready => {
                has_just_failed
            }
            _ => node.health != Health::Well && self.is_silent(link),
        };
        is_doomed.then_some("the cluster finds that it has failed")
    }

    fn is_silent(&self, link: &Link) -> bool {
        !link.expected.is_empty() && self.io.reactor.now() > link.active_at + SILENCE
    }

    /// Has the cluster asked about a node that has gone quiet.
    pub(in crate::sharing) fn doubt_silent_nodes(&self) {
        let is_doubtful =
            |link: &Link| !matches!(link.duty, Duty::Lease { .. }) && self.is_silent(link);
        if self.cluster.is_some() && self.links.iter().any(|(_, link)| is_doubtful(link)) {
            self.io.routes.doubt();
        }
    }

    /// Where a node is reached. With no cluster, there is one.
    pub(in crate::sharing) fn route_to(&self, node: usize) -> &Arc<Upstream> {
        let node = self
            .cluster
            .as_ref()
            .and_then(|cluster| cluster.topology.node(node));
        node.map_or(&self.io.destination.route, |node| &node.route)
    }

    pub(in crate::sharing) fn check_member(&self, node: usize) -> Result<(), Refusal> {
        match &self.cluster {
            Some(cluster) if cluster.topology.node(node).is_none() => Err(Refusal::NoLink(
                "ERR rdmux has not run this command, since its node has left the cluster".into(),
            )),
            _ => Ok(()),
        }
    }

    /// Whether a node's main lanes are kept open.
    pub(in crate::sharing) fn is_primary(&self, node: usize) -> bool {
        self.cluster
            .as_ref()
            .is_none_or(|cluster| cluster.topology.primaries.contains(&node))
    }
}
