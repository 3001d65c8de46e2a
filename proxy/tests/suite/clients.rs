//! Client libraries, unchanged, through the proxy in shared mode. Their programs are in ../clients.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rdmux_testkit::{Cluster, Server, run};
use redis::Commands;

use crate::operations::{METRICS, get};
use crate::rig::{Chain, served};

/// Runs a program that `lab/clients` has installed, with the proxy's port after its first argument.
fn check(program: &str, script: Option<&str>, library: &str) {
    let (folder, chain) = (folder(), Chain::before(redis(), &[]));
    let mut command = match program.contains('/') {
        true => Command::new(folder.join(program)),
        false => Command::new(program),
    };
    command.args(script.map(|script| folder.join(script)));
    let output = run(command.args([chain.proxy.host_and_port()[3], library]), b"");
    assert!(output.ends_with(b"done\n"), "{}", output.escape_ascii());
}

pub(crate) fn folder() -> PathBuf {
    let folder = std::env::var_os("CLIENTS_DIR");
    folder
        .expect("CLIENTS_DIR must be set; `lab/clients` prints it")
        .into()
}

fn redis() -> Server {
    Server::redis(&["--requirepass", "pw"])
}

#[test]
#[ignore = "needs lab/clients"]
fn redis_py() {
    check("venv/bin/python", Some("redis_py.py"), "");
}

#[test]
#[ignore = "needs lab/clients"]
fn redis_py_plain_and_cluster_aware_in_front_of_a_cluster() {
    let cluster = Cluster::redis(3, &[]);
    let proxy = crate::routing::cluster_proxy(&cluster, &[]);
    let mut python = Command::new(folder().join("venv/bin/python"));
    python.arg(folder().join("redis_py_cluster.py"));
    assert_eq!(run(python.arg(proxy.host_and_port()[3]), b""), b"done\n");
}

#[test]
#[ignore = "needs lab/clients"]
fn ioredis() {
    check("node", Some("node.js"), "ioredis");
}

#[test]
#[ignore = "needs lab/clients"]
fn node_redis() {
    check("node", Some("node.js"), "node-redis");
}

#[test]
#[ignore = "needs lab/clients"]
fn bullmq() {
    check("node", Some("node.js"), "bullmq");
}

#[test]
#[ignore = "needs lab/clients"]
fn ruby_redis() {
    check("ruby", Some("ruby_redis.rb"), "");
}

#[test]
#[ignore = "needs lab/clients"]
fn redigo() {
    check("./redigo", None, "");
}

#[test]
fn redis_rs() -> redis::RedisResult<()> {
    let chain = Chain::before(redis(), &[]);
    for protocol in ["resp2", "resp3"] {
        let port = chain.proxy.host_and_port()[3];
        let client = redis::Client::open(format!(
            "redis://:pw@127.0.0.1:{port}/3?protocol={protocol}"
        ))?;
        let (mut connection, mut other) = (client.get_connection()?, client.get_connection()?);
        let () = connection.set("n", 1)?;
        let (doubled,): (i64,) =
            redis::transaction(&mut connection, &["n"], |connection, pipe| {
                let value: i64 = connection.get("n")?;
                pipe.set("n", value * 2).ignore().get("n").query(connection)
            })?;
        assert_eq!(doubled, 2);

        let mut subscriber = other.as_pubsub();
        subscriber.set_read_timeout(Some(Duration::from_secs(60)))?;
        subscriber.subscribe(protocol)?;
        assert_eq!(connection.publish(protocol, "news"), Ok(1));
        assert_eq!(subscriber.get_message()?.get_payload_bytes(), b"news");
        drop(subscriber);
        assert_eq!(other.get("n"), Ok(2));
    }
    Ok(())
}

#[test]
#[ignore = "needs lab/clients"]
fn promtool_accepts_the_metrics() {
    let chain = Chain::new(&[&METRICS[..], &["--upstream", "unix:///odd\"\\\npath"]].concat());
    let _client = served(&chain.proxy);
    let page = get(&chain.proxy, "/metrics").1;
    let mut promtool = Command::new(folder().join("promtool"));
    assert_eq!(
        run(promtool.args(["check", "metrics"]), page.as_bytes()),
        b""
    );

    let manual = include_str!("../../../docs/operations.md");
    let names = page
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE rdmux_")?.split(' ').next());
    let names: Vec<_> = names.filter(|name| !name.starts_with("device_")).collect();
    assert!(names.len() > 20);
    names
        .iter()
        .for_each(|name| assert!(manual.contains(&format!("`{name}")), "{name}"));
}
