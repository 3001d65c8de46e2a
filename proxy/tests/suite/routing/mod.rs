//! `--cluster` and `--sentinel`.

mod commands;
mod failures;
mod resharding;
mod sentinel;
mod sentinel_discovery;
mod transactions;

use rdmux_testkit::{Cluster, Rdmux};

use crate::rig::proxy;

/// Hash tags that belong to each of a new cluster's primaries, and their slots.
pub(crate) const TAGS: [&str; 3] = ["{b}", "{c}", "{a}"];
const SLOTS: [u16; 3] = [3300, 7365, 15495];

pub(crate) fn cluster_proxy(cluster: &Cluster, flags: &[&str]) -> Rdmux {
    proxy(&cluster.nodes[0].url(), &[&["--cluster"], flags].concat())
}
