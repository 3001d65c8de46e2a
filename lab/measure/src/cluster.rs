//! `rdmux-measure cluster`: what a cluster costs beyond one server.

use std::io::{Read, Write};
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use rdmux_bench::{Arm, Load, Target, own_build, rdmux};
use rdmux_testkit::{Client, Cluster, Server, encode};

use crate::find_program;
use crate::turns::{Turns, in_turns};

const OK: &[u8] = b"+OK\r\n";

#[derive(Debug, clap::Args)]
pub(crate) struct ClusterCosts {
    /// The load for the proxy's processor time, as `COMMAND:SIZE:CLIENTS:PIPELINE`. Its keys are random
    #[arg(long, default_value = "set:64:50:16")]
    load: Load,
    /// How many keys the pipeline on one hash tag sets
    #[arg(long, default_value = "100000")]
    keys: usize,
    #[command(flatten)]
    turns: Turns,
}

impl ClusterCosts {
    pub(crate) fn run(&self) -> Result<()> {
        let cluster = Cluster::redis(0, &[]);
        self.compare_processor_time(&cluster)?;
        self.compare_one_tag(&cluster)
    }

    fn compare_processor_time(&self, cluster: &Cluster) -> Result<()> {
        let (load, program, server) = (self.load, find_program(&own_build()?)?, Server::redis(&[]));
        let targets = [Target::of_server(&server), Target::of_cluster(cluster)];
        let sides = targets.each_ref().map(|it| (program.as_path(), it));
        // Both sides get the same random keys.
        let [one, three] = self
            .turns
            .proxy_nanoseconds(sides, Arm::ProxyCluster, load)?;
        println!(
            "{load}, by TCP: the proxy's processor time in ns a request, as median (least–most)"
        );
        println!("one server:      {one:.1}");
        println!("three primaries: {three:.1}");
        println!("ratio:           {:.3}", three.median / one.median);
        Ok(())
    }

    fn compare_one_tag(&self, cluster: &Cluster) -> Result<()> {
        // The first node has the slot of this tag.
        let set = |key| encode(&["SET", &format!("{{b}}:{key}"), "value"]);
        let pipeline: Vec<_> = (0..self.keys).flat_map(set).collect();
        let node = cluster.nodes[0].url();
        let proxy = rdmux("proxy --cluster", ":0", &node)?;
        let [direct, proxied] = in_turns(self.turns.rounds, |side| {
            milliseconds([&node, &proxy.url][side], &pipeline, self.keys)
        })?;
        println!(
            "One pipeline of {} SETs on one hash tag, by TCP, in ms",
            self.keys
        );
        println!("direct:          {direct:.1}");
        println!("through rdmux:   {proxied:.1}");
        println!("ratio:           {:.3}", proxied.median / direct.median);
        Ok(())
    }
}

/// How long a new client takes to send a pipeline of `count` SETs and to read their replies.
fn milliseconds(url: &str, pipeline: &[u8], count: usize) -> Result<f64> {
    let client = Client::connect(url);
    let (mut socket, mut replies) = (client.socket(), vec![0; count * OK.len()]);
    let start = Instant::now();
    thread::scope(|scope| {
        // If the write fails, so does the read.
        scope.spawn(move || socket.write_all(pipeline));
        socket.read_exact(&mut replies)
    })?;
    let elapsed = start.elapsed();
    ensure!(replies == OK.repeat(count), "{url} refused a SET");
    Ok(elapsed.as_secs_f64() * 1e3)
}
