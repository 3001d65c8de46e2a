//! `--cluster` and `--sentinel`.

mod commands;
mod connections;
mod events;
mod failures;
mod merged;
mod parts;
mod replicas;
pub(crate) mod resharding;
mod scripts;
pub(crate) mod sentinel;
mod sentinel_discovery;
mod transactions;

use rdmux_testkit::{Client, Cluster, Rdmux, Server, valkey_program};

use crate::rig::proxy;

/// Hash tags that belong to each of a new cluster's primaries, and their slots.
pub(crate) const TAGS: [&str; 3] = ["{b}", "{c}", "{a}"];
pub(crate) const SLOTS: [u16; 3] = [3300, 7365, 15495];

pub(crate) fn cluster_proxy(cluster: &Cluster, flags: &[&str]) -> Rdmux {
    proxy(&cluster.nodes[0].url(), &[&["--cluster"], flags].concat())
}

/// Valkey without its RDMA port.
fn valkey(arguments: &[&str]) -> Server {
    Server::start(valkey_program("server"), arguments)
}

/// Loads a script, and returns its digest.
fn load(client: &mut Client, script: &str) -> String {
    let reply = client.call(&format!("SCRIPT LOAD {script}"));
    reply.lines().nth(1).expect(&reply).into()
}
