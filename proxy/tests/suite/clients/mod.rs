//! Client libraries, unchanged, through the proxy in shared mode, by their sockets and under `rdmux run`.
//! Their programs are in proxy/tests/clients.

mod frameworks;
mod prometheus;
mod switch_over;
mod tls;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rdmux_testkit::{Cluster, Process, Server, eventually, noise, run};
use redis::Commands;

use crate::rig::{Chain, OK};
use crate::run::{preloaded, upgraded};

/// A program that `lab/clients` has installed, or one of the system's with a script from there.
fn installed(program: &str, script: Option<&str>) -> Command {
    let mut command = match program.contains('/') {
        true => Command::new(folder().join(program)),
        false => Command::new(program),
    };
    command.args(script.map(|script| folder().join(script)));
    command
}

/// Runs a program by its socket and then under `rdmux run`. Its last arguments are the proxy's port and `library`.
fn check(program: &str, script: Option<&str>, library: &str) {
    let command = |port: &str| {
        let mut command = installed(program, script);
        command.args([port, library]);
        command
    };
    let chain = Chain::before(redis(), &[]);
    let output = run(&mut command(chain.proxy.host_and_port()[3]), b"");
    assert!(output.ends_with(b"done\n"), "{}", output.escape_ascii());
    // Go makes its own system calls.
    check_preloaded(command, program != "./redigo");
}

/// The program's first write is held at the server, so that `status` can be asked about it.
fn check_preloaded(command: impl Fn(&str) -> Command, is_upgraded: bool) {
    let chain = Chain::before(redis(), &[]);
    let mut direct = chain.server.client();
    assert_eq!(
        direct.call("AUTH pw; CLIENT PAUSE 90000 WRITE"),
        [OK, OK].concat()
    );
    let mut process = Process::spawn(&mut preloaded(
        &[],
        &command(chain.proxy.host_and_port()[3]),
    ));
    eventually("it writes", || direct.info("blocked_clients") > 0);
    eventually("status agrees", || {
        (upgraded(&chain.proxy) > 0) == is_upgraded
    });
    assert_eq!(direct.call("CLIENT UNPAUSE"), OK);
    assert!(process.wait().success() && process.output().contains("done\n"));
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
#[ignore = "needs lab/clients"]
fn redis_py_with_asyncio_threads_and_fork() {
    for style in ["asyncio", "threads", "fork"] {
        check("venv/bin/python", Some("redis_py_concurrent.py"), style);
    }
}

#[test]
#[ignore = "needs lab/clients"]
fn phpredis() {
    check("php", Some("phpredis.php"), "");
}

#[test]
#[ignore = "needs lab/clients"]
fn hiredis() {
    check("./hiredis", None, "");
}

#[test]
#[ignore = "needs lab/clients"]
fn java_nio() {
    check("java", Some("Nio.java"), "");
}

/// The test runs itself as the client.
#[test]
fn redis_rs_on_tokio_under_rdmux_run() {
    let Ok(url) = std::env::var("CLIENT_URL") else {
        let command = |port: &str| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(["--nocapture", "redis_rs_on_tokio_under_rdmux_run"]);
            command.env("CLIENT_URL", format!("redis://:pw@127.0.0.1:{port}/3"));
            command
        };
        return check_preloaded(command, true);
    };
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = redis::Client::open(url).unwrap();
        let patient = redis::AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_connection_timeout(None);
        let mut tasks = tokio::task::JoinSet::new();
        for key in 0..4 {
            let mut connection = client
                .get_multiplexed_async_connection_with_config(&patient)
                .await
                .unwrap();
            tasks.spawn(async move {
                for size in (0..500).chain([5000, 600_000, 3 << 20]) {
                    let mut pipe = redis::pipe();
                    let (value,): (Vec<u8>,) = pipe
                        .set(key, noise(size))
                        .ignore()
                        .get(key)
                        .query_async(&mut connection)
                        .await
                        .unwrap();
                    assert!(value == noise(size));
                }
            });
        }
        tasks.join_all().await;
    });
    println!("done");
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
