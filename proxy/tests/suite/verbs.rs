//! The main job on real verbs, against Valkey and its own tools.

use std::io::Write;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use rdmux_testkit::{
    Client, Process, Rdmux, Server, bulk, encode, eventually, free_port, noise, rdma_host,
    redis_program, run, valkey_program, with_locked_memory,
};

use crate::rig::*;
use crate::run::{preloaded, upgraded};

pub(crate) fn rdma_gateway(server: &Server, flags: &[&str]) -> Rdmux {
    gateway(&format!("rdma://{}:0", rdma_host()), &server.url(), flags)
}

fn valkey_tool(name: &str, gateway: &Rdmux) -> Command {
    let mut command = valkey_program(name);
    command.arg("--rdma").args(gateway.host_and_port());
    command
}

pub(crate) fn is_on_software_card() -> bool {
    std::env::var_os("CARD_COUNTERS").is_some()
}

/// How often a peer has had no receive posted, by the device's counter.
fn rnr_naks() -> u64 {
    if let Some(folder) = std::env::var_os("CARD_COUNTERS") {
        return std::fs::metadata(std::path::Path::new(&folder).join("rnr_naks"))
            .unwrap()
            .len();
    }
    let readings = rdmux_diagnose::Host::local().counters();
    let counts = readings
        .iter()
        .filter_map(|it| it.counters["rnr_naks_received"]);
    counts
        .reduce(u64::wrapping_add)
        .expect("the device counts them")
}

#[test]
#[ignore = "needs an RDMA device"]
fn redis_tools_reach_valkey() {
    let valkey = Server::valkey(&[]);
    let proxy = proxy(&valkey.rdma_url(), DEDICATED);
    check_redis_tools(&proxy, &valkey);
    assert!(proxy.process.output().contains("over rdma"));
}

#[test]
#[ignore = "needs an RDMA device"]
fn redis_tools_reach_valkey_under_rdmux_run() {
    let valkey = Server::valkey(&[]);
    let proxy = proxy(&valkey.rdma_url(), &[]);
    let program = |name| preloaded(&[], redis_program(name).args(proxy.host_and_port()));
    check_benchmark(|| program("benchmark"), &valkey);
    let _blocked = Process::spawn(program("cli").args(["-n", "1", "BLPOP", "queue", "0"]));
    eventually("status shows it", || upgraded(&proxy) == 1);
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_cache_is_exact_at_valkeys_port_and_through_the_gateway() {
    let (valkey, redis) = (Server::valkey_unlimited(&[]), Server::redis(&[]));
    let gateway = rdma_gateway(&redis, &[]);
    for (url, server) in [(&valkey.rdma_url(), &valkey), (&gateway.url, &redis)] {
        let proxy = crate::cache::caching_proxy(url, &["--valkey-memlock", "unlimited"]);
        crate::cache::check_exact(&proxy, server, 60);
        assert_eq!(
            crate::operations::metric(&proxy, "overflow_links_total"),
            0.0
        );
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_cache_is_exact_within_valkeys_usual_limit() {
    let valkey = Server::valkey(&[]);
    let proxy = crate::cache::caching_proxy(&valkey.rdma_url(), &[]);
    crate::cache::check_exact(&proxy, &valkey, 60);
}

#[test]
#[ignore = "needs an RDMA device"]
fn valkeys_tools_reach_redis() {
    let redis = Server::redis(&[]);
    let gateway = rdma_gateway(&redis, &[]);
    check_values(|| valkey_tool("cli", &gateway), &redis);
    check_benchmark(|| valkey_tool("benchmark", &gateway), &redis);
}

#[test]
#[ignore = "needs an RDMA device"]
fn redis_tools_reach_redis() {
    let redis = Server::redis(&[]);
    let gateway = rdma_gateway(&redis, &["--threads", "2"]);
    let proxy = proxy(&gateway.url, DEDICATED);
    check_redis_tools(&proxy, &redis);
    check_last_commands(&proxy, &redis);
    check_blocked_client_leaves(&proxy, &redis);
}

#[test]
#[ignore = "needs an RDMA device"]
fn valkey_runs_the_commands_written_just_before_a_close() {
    let valkey = Server::valkey(&[]);
    let proxy = proxy(&valkey.rdma_url(), DEDICATED);
    check_last_commands(&proxy, &valkey);
    check_blocked_client_leaves(&proxy, &valkey);
}

#[test]
#[ignore = "needs an RDMA device"]
fn quit_through_the_gateway_always_gets_its_ok() {
    let redis = Server::redis(&[]);
    let gateway = rdma_gateway(&redis, &[]);
    for _ in 0..200 {
        assert_eq!(run(valkey_tool("cli", &gateway).arg("QUIT"), b""), b"OK\n");
    }
}

/// These three each need half a minute to pass, so they share it.
#[test]
#[ignore = "needs an RDMA device"]
fn a_stalled_valkey_and_an_idle_client_keep_their_links() {
    let redis = Server::redis(&[]);
    let gateway = rdma_gateway(&redis, &[]);
    let mut idle = Process::spawn(&mut valkey_tool("cli", &gateway));
    idle.feed(b"CLIENT SETNAME patient\n");
    idle.await_output("OK");

    let valkey = Server::valkey(&[]);
    let proxy = proxy(&valkey.rdma_url(), DEDICATED);
    let (mut sleeper, mut client) = (served(&proxy), served(&proxy));
    let naks = rnr_naks();
    sleeper.send("DEBUG SLEEP 30");
    let start = Instant::now();
    for _ in 0..5000 {
        client.send("INCR n");
        // The pause makes each a work request of its own, which could use up Valkey's 1,024 receives.
        thread::sleep(Duration::from_millis(1));
    }
    (1..=5000).for_each(|n| assert_eq!(client.text(), format!(":{n}\r\n")));
    assert_eq!(sleeper.text(), OK);
    assert!(start.elapsed() >= Duration::from_secs(30));
    assert_eq!(rnr_naks(), naks);

    // On a new connection the name would be gone.
    idle.feed(b"CLIENT GETNAME\n");
    idle.await_output("patient");
}

#[test]
#[ignore = "needs an RDMA device"]
fn five_hundred_connections_leave_nothing_behind() {
    let redis = Server::redis(&[]);
    let gateway = rdma_gateway(&redis, &[]);
    let mut proxy = proxy(&gateway.url, DEDICATED);
    proxy.process.await_output("connected to");
    let hops = [&proxy, &gateway].map(|hop| &hop.process);
    // The kernel names an object's owner by the thread that made it, and rdmux's have ended.
    let objects = || {
        ["qp", "mr", "pd", "cq", "cm_id"].map(|kind| {
            let all = run(Command::new("rdma").args(["resource", "show", kind]), b"");
            let lines = String::from_utf8(all).unwrap();
            lines
                .lines()
                .filter(|it| !it.contains("valkey") && !it.contains("[ib_core]"))
                .count()
        })
    };
    let holdings = || {
        (
            objects(),
            hops.map(|hop| (hop.descriptors(), hop.memory("VmPin"))),
        )
    };
    // A worker's first link opens its rdma_cm channel, which stays. So does the gateway's listener.
    drop(served(&proxy));
    eventually("all is at rest", || matches!(objects(), [0, 0, _, 0, 1]));
    let mut direct = redis.client();
    eventually("the gateway has let go", || {
        direct.info("connected_clients") == 1
    });
    let before = holdings();

    let held = served(&proxy);
    let during = holdings();
    assert!(during.0.iter().all(|&count| count >= 2), "{during:?}");
    assert!(
        during
            .1
            .iter()
            .zip(&before.1)
            .all(|(during, before)| during.0 > before.0 && during.1 > before.1)
    );
    drop(held);
    (0..500).for_each(|_| drop(served(&proxy)));
    eventually("all is as it began", || holdings() == before);
}

#[test]
#[ignore = "needs an RDMA device"]
fn each_failure_to_connect_is_named_and_passes() {
    let nowhere = format!("rdma://{}:{}", rdma_host(), free_port());
    check_unreachable(&proxy(&nowhere, DEDICATED), "--rdma-port");
    check_unreachable(
        &proxy("rdma://127.0.0.1", DEDICATED),
        "no RDMA interface reaches",
    );

    let mut valkey = Server::valkey(&["--maxclients", "1"]);
    let mut direct = valkey.client();
    assert_eq!(direct.call("PING"), PONG);
    let proxy = proxy(&valkey.rdma_url(), DEDICATED);
    check_unreachable(&proxy, "maxclients");
    assert_eq!(direct.call("CONFIG SET maxclients 100"), OK);
    let mut client = served(&proxy);

    valkey.process.pause();
    check_unreachable(&proxy, "no answer within 3s");
    valkey.process.resume();
    // A request that is withdrawn before Valkey accepts it crashes Valkey 3 s later.
    assert_eq!(client.call("BLPOP nothing 4"), "*-1\r\n");
    let mut direct = valkey.client();
    eventually("the late links close", || {
        direct.info("connected_clients") == 3
    });

    valkey.restart();
    assert_eq!(client.rest(), "");
    served(&proxy);
}

#[test]
#[ignore = "needs an RDMA device"]
fn exhausted_locked_memory_refuses_only_the_newcomer() {
    let valkey = Server::valkey_unlimited(&["--bind", "127.0.0.1"]);
    let flags = [
        DEDICATED,
        crate::valkey::UNLIMITED,
        &["--ring-size", "256kb"],
    ]
    .concat();
    let command = command("proxy", LOOPBACK, &valkey.rdma_url(), &flags);
    let mut proxy = Rdmux::start(&mut with_locked_memory(2048, &command));
    proxy.process.await_output("connected to");
    let mut direct = valkey.client();
    eventually("the first link closes", || {
        direct.info("connected_clients") == 1
    });
    let mut clients = [served(&proxy), served(&proxy), served(&proxy)];
    check_refusal(&proxy, "locked memory is exhausted");
    assert_eq!(clients[0].call("PING"), PONG);
    drop(clients);
    eventually("there is room", || is_serving(&proxy));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_killed_peer_loses_its_own_links() {
    let redis = Server::redis(&[]);
    let mut gateway = rdma_gateway(&redis, &[]);
    let (mut doomed, survivor) = (
        proxy(&gateway.url, DEDICATED),
        proxy(&gateway.url, DEDICATED),
    );
    let (_lost, mut kept, mut direct) = (served(&doomed), served(&survivor), redis.client());
    doomed.process.kill();
    eventually("its link closes", || direct.info("connected_clients") == 2);
    assert_eq!(kept.call("PING"), PONG);
    gateway.process.kill();
    assert_eq!(kept.rest(), "");
}

#[test]
#[ignore = "needs an RDMA device"]
fn valkey_is_drained_for_a_slow_client_and_freed_from_a_stopped_one() {
    let valkey = Server::valkey(&[]);
    let proxy = proxy(
        &valkey.rdma_url(),
        &["--mode", "dedicated", "--stall-timeout", "1s"],
    );
    let (mut client, mut direct) = (served(&proxy), valkey.client());
    let value = noise(1 << 20);
    direct.call_with(&[b"SET", b"k", &value]);

    let has_sent_all = |direct: &mut Client| direct.info("total_net_output_bytes") > 24 << 20;
    client.write(&encode(&["GET", "k"]).repeat(24));
    eventually("Valkey has nothing left to send", || {
        has_sent_all(&mut direct)
    });
    (0..24).for_each(|_| assert!(client.reply() == bulk(&value)));

    assert!(direct.call("CLIENT LIST").contains("cmd=get"));
    client.write(&encode(&["GET", "k"]).repeat(80));
    eventually("the client is closed", || {
        !direct.call("CLIENT LIST").contains("cmd=get")
    });
    assert!(proxy.process.output().contains("--stall-timeout"));
    assert!(proxy.process.memory("VmHWM") < 64 << 10);
}

/// To a TCP listener, even this host's own address is remote unless it is loopback.
#[test]
#[ignore = "needs an RDMA device"]
fn remote_clients_need_a_password_or_an_allowance() {
    let (redis, host) = (Server::redis(&[]), rdma_host());
    let start = |flags: &[&str]| {
        let flags = [DEDICATED, flags].concat();
        Rdmux::start(&mut command(
            "proxy",
            &format!("{host}:0"),
            &redis.url(),
            &flags,
        ))
    };
    let refusal = |proxy: &Rdmux| {
        let mut client = proxy.client();
        let _ = client.socket().write(b"SET intruder 1\r\n");
        client.rest()
    };
    let (open, elsewhere) = (start(&[]), start(&["--allow", "203.0.113.0/24"]));
    assert!(refusal(&open).starts_with("-DENIED rdmux admits this client only while"));
    served(&start(&["--allow", &format!("203.0.113.0/24,{host}")]));

    let mut direct = redis.client();
    assert_eq!(direct.call("CONFIG SET requirepass secret"), OK);
    let replies = open.client().call("PING; AUTH secret; PING");
    assert_eq!(
        replies,
        ["-NOAUTH Authentication required.\r\n", OK, PONG].concat()
    );
    assert!(refusal(&elsewhere).starts_with("-DENIED rdmux does not admit"));

    direct.call_with(&[b"CONFIG", b"SET", b"requirepass", b""]);
    assert!(refusal(&open).starts_with("-DENIED"));
    assert_eq!(direct.call("EXISTS intruder"), ":0\r\n");
}
