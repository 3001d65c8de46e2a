//! Frameworks that keep working through a resharding and a failover.

use rdmux_testkit::{Cluster, Process, Rdmux, eventually};

use super::installed;
use crate::rig::proxy;
use crate::routing::resharding::move_slot;
use crate::routing::sentinel::service;
use crate::routing::{SLOTS, cluster_proxy};

/// A program that works in rounds until it is told to end.
struct Workload(Process);

impl Workload {
    fn start(program: &str, script: &str, proxy: &Rdmux, framework: &str) -> Self {
        let mut command = installed(program, Some(script));
        let mut workload = Self(Process::spawn(
            command.args([proxy.host_and_port()[3], framework]),
        ));
        workload.await_round();
        workload
    }

    /// Waits for a round that has yet to begin.
    fn await_round(&mut self) {
        let rounds = |process: &Process| process.output().matches("working\n").count();
        let before = rounds(&self.0);
        eventually("it has done a round", || {
            assert!(!self.0.has_exited());
            rounds(&self.0) > before + 1
        });
    }

    fn finish(mut self) {
        self.await_round();
        self.0.feed(b"\n");
        assert!(self.0.wait().success() && self.0.output().contains("done\n"));
    }
}

fn check_in_a_cluster(program: &str, script: &str, framework: &str) {
    let cluster = Cluster::redis(3, &[]);
    let proxy = cluster_proxy(&cluster, &["--threads", "2", "--named-links", "16"]);
    let mut workload = Workload::start(program, script, &proxy, framework);
    move_slot(&cluster, SLOTS[2], 2, 1, || {});
    workload.await_round();
    cluster.promote(4);
    workload.finish();
}

#[test]
#[ignore = "needs lab/clients"]
fn bullmq_flows() {
    check_in_a_cluster("node", "flows.js", "");
}

#[test]
#[ignore = "needs lab/clients"]
fn celery() {
    check_in_a_cluster("venv/bin/python", "frameworks.py", "celery");
}

#[test]
#[ignore = "needs lab/clients"]
fn redis_pys_client_side_caching() {
    check_in_a_cluster("venv/bin/python", "frameworks.py", "caching");
}

#[test]
#[ignore = "needs lab/clients"]
fn redis_pys_sentinel_class() {
    let (mut primary, _replica, sentinels) = service();
    let proxy = proxy(&sentinels[0].1, &["--sentinel", "main"]);
    let workload = Workload::start("venv/bin/python", "frameworks.py", &proxy, "sentinel");
    primary.process.kill();
    workload.finish();
}
