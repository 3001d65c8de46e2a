//! What clients see of a cluster that is well.

use rdmux_testkit::{Client, Cluster, Server, bulk, eventually, noise, redis_program, run};

use super::*;
use crate::rig::*;

/// Forming a cluster takes seconds, so these share one.
#[test]
fn a_cluster_is_one_server() {
    let cluster = Cluster::redis(3, &[]);
    // One node is reached through a gateway, and the rest as they announce themselves.
    let folder = tempfile::tempdir().unwrap();
    let far = gateway(
        &format!("shm://{}/ring", folder.path().display()),
        &cluster.nodes[1].url(),
        &[],
    );
    let rule = format!("127.0.0.1:{}={}", cluster.nodes[1].port, far.url);
    let mut proxy = cluster_proxy(
        &cluster,
        &["--split-writes", "--threads", "2", "--map", &rule],
    );
    check_all(&proxy, &cluster, &Server::redis(&[]));
    proxy.process.await_output("over shm");
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs an RDMA device"]
fn a_valkey_cluster_is_one_server_over_verbs() {
    let cluster = Cluster::valkey();
    let proxy = proxy(
        &cluster.nodes[0].rdma_url(),
        &["--cluster", "--split-writes"],
    );
    check_all(&proxy, &cluster, &Server::valkey(&[]));
    let log = proxy.process.output();
    for node in &cluster.nodes {
        assert!(
            log.contains(&format!("{} over rdma", node.rdma_url())),
            "{log}"
        );
    }
}

fn check_all(proxy: &Rdmux, cluster: &Cluster, single: &Server) {
    random_commands_get_a_single_servers_replies(proxy, single);
    the_whole_keyspace_is_seen(proxy);
    what_cannot_work_is_refused(proxy);
    watching_and_blocking_work(proxy, cluster);
    pub_sub_works(proxy, single);
    each_node_judges_the_login(proxy, cluster);
    a_runaway_script_can_be_killed(proxy);
    tools_work(proxy, cluster);
}

fn random_commands_get_a_single_servers_replies(proxy: &Rdmux, single: &Server) {
    let (mut rng, mut ours, mut theirs) =
        (fastrand::Rng::with_seed(7), proxy.client(), single.client());
    for round in 0..150 {
        if round == 75 {
            ours.call("HELLO 3");
            theirs.call("HELLO 3");
        }
        let command = |_| {
            let [a, b, c] = [(); 3].map(|()| format!("k{}", rng.u8(..12)));
            let tag = TAGS[rng.usize(..3)];
            match rng.u8(..16) {
                0 => format!("MGET {a} {b} {a} {c}"),
                1 => format!("MSET {a} 1 {b} 2 {a} {round}"),
                2 => format!(
                    "{} {a} {b} {c} {a}",
                    ["DEL", "UNLINK", "EXISTS", "TOUCH"][rng.usize(..4)]
                ),
                3 => format!("MULTI; INCR {tag}x; PING; LPUSH {tag}x 1; MGET {tag}x {tag}y; EXEC"),
                4 => format!("WATCH {tag}x; GET {a}; MULTI; INCR {tag}y; EXEC"),
                5 => format!("WATCH {tag}x; INCR {tag}x; MULTI; INCR {tag}y; EXEC"),
                6 => format!(
                    "WATCH {tag}x; CLIENT GETNAME; MULTI; INCR {tag}y; DISCARD; EXEC; UNWATCH"
                ),
                7 => format!("EVAL return{{redis.call('incr',KEYS[1]),ARGV[1]}} 1 {a} arg"),
                8 => format!("RPUSH {tag}list {round}; BLMOVE {tag}list {tag}other LEFT LEFT 1"),
                9 => format!("DBSIZE; ECHO {a}"),
                10 => format!("MSET {a}; NOSUCH {b}; GET"),
                11 => format!("RENAME {tag}x {tag}y"),
                _ => format!("INCR {a}; APPEND {a} 0; GETDEL {b}"),
            }
        };
        let pipeline = (0..round % 30 + 1)
            .map(command)
            .collect::<Vec<_>>()
            .join(";");
        ours.send(&pipeline);
        theirs.send(&pipeline);
        for command in pipeline.split(';') {
            assert_eq!(ours.text(), theirs.text(), "{command}, in {pipeline}");
        }
    }
    let value = noise(3 << 20);
    assert_eq!(
        ours.call_with(&[b"MSET", b"{a}", &value, b"{b}", &value, b"{c}", b""]),
        OK.as_bytes()
    );
    assert!(
        ours.call_with(&[b"MGET", b"{b}", b"{a}"])
            == [&b"*2\r\n"[..], &bulk(&value), &bulk(&value)].concat()
    );
    assert!(ours.call_with(&[b"GET", b"{a}"]) == bulk(&value));
}

fn the_whole_keyspace_is_seen(proxy: &Rdmux) {
    let mut client = proxy.client();
    let pairs: String = (0..500).map(|n| format!(" key{n} 1")).collect();
    let replies = client.call(&format!("FLUSHALL; RANDOMKEY; MSET {pairs}; DBSIZE"));
    assert_eq!(replies, "+OK\r\n$-1\r\n+OK\r\n:500\r\n");
    assert!(client.call("KEYS key*").starts_with("*500\r\n"));
    let found = run(
        redis_program("cli")
            .args(proxy.host_and_port())
            .arg("--scan"),
        b"",
    );
    let found: std::collections::BTreeSet<_> = found.split(|&byte| byte == b'\n').collect();
    assert_eq!(found.len(), 501);

    let digest = client
        .call("SCRIPT LOAD return(KEYS[1])")
        .lines()
        .nth(1)
        .unwrap()
        .to_owned();
    let library = b"#!lua name=l\nredis.register_function('f', function(keys) return keys[1] end)";
    assert_eq!(
        client.call_with(&[b"FUNCTION", b"LOAD", library]),
        bulk("l")
    );
    for tag in TAGS {
        let replies = client.call(&format!("EVALSHA {digest} 1 {tag}; FCALL f 1 {tag}"));
        assert_eq!(replies.as_bytes(), bulk(tag).repeat(2));
    }
    let exists = format!("SCRIPT EXISTS {digest}");
    assert_eq!(client.call(&exists), "*1\r\n:1\r\n");
    assert_eq!(client.call("SCRIPT FLUSH"), OK);
    assert_eq!(client.call(&exists), "*1\r\n:0\r\n");
}

fn what_cannot_work_is_refused(proxy: &Rdmux) {
    let mut client = proxy.client();
    for (commands, start) in [
        ("RENAME {a} {b}", "-CROSSSLOT"),
        ("MSETNX {a} 1 {b} 2", "-CROSSSLOT"),
        ("EVAL return 2 {a} {b}", "-CROSSSLOT"),
        ("BLPOP {a} {b} 0", "-CROSSSLOT"),
        (
            "WATCH {b}; MULTI; SET {a} 1; EXEC",
            "+OK\r\n+OK\r\n-CROSSSLOT",
        ),
        (
            "MULTI; SET {a} 1; FLUSHALL; EXEC",
            "+OK\r\n+QUEUED\r\n-ERR rdmux cannot run this FLUSHALL",
        ),
        (
            "MULTI; SET {a} 1; GET; EXEC",
            "+OK\r\n+QUEUED\r\n+QUEUED\r\n-EXECABORT Transaction discarded because of: ERR wrong",
        ),
        ("MONITOR", "-ERR rdmux cannot run this MONITOR"),
        ("CLIENT REPLY OFF", "-ERR rdmux cannot run this CLIENT"),
        (
            "MULTI; WAIT 0 0; DISCARD",
            "+OK\r\n-ERR rdmux cannot run this WAIT",
        ),
        (
            "MULTI; INFO keyspace; DISCARD",
            "+OK\r\n-ERR rdmux cannot run this INFO",
        ),
        ("CLUSTER RESET", "-ERR rdmux cannot run this CLUSTER"),
        // Redis and Valkey word it differently.
        ("MULTI; MULTI; DISCARD", "+OK\r\n-ERR "),
        ("HELLO 4", "-ERR rdmux cannot run this"),
        ("SCAN x", "-ERR invalid cursor"),
    ] {
        let replies = client.call(commands);
        assert!(replies.starts_with(start), "{commands}: {replies}");
        assert_eq!(
            client.call("EXISTS {a} {b}; DBSIZE"),
            ":0\r\n:500\r\n",
            "{commands}"
        );
    }
}

fn watching_and_blocking_work(proxy: &Rdmux, cluster: &Cluster) {
    let (mut one, mut two, mut direct) =
        (proxy.client(), proxy.client(), cluster.nodes[2].client());
    for (step, reply) in [
        ("WATCH {a}", OK),
        ("MULTI", OK),
        ("SET {a} mine", "+QUEUED\r\n"),
    ] {
        assert_eq!(one.call(step), reply);
    }
    assert_eq!(two.call("SET {a} theirs"), OK);
    assert_eq!(one.call("EXEC; GET {a}"), "*-1\r\n$6\r\ntheirs\r\n");

    one.send("BLPOP {a}queue 0; DEL {a}");
    eventually("it blocks", || direct.info("blocked_clients") == 1);
    assert_eq!(two.call("RPUSH {a}queue job"), ":1\r\n");
    assert!(one.text().ends_with("job\r\n") && one.text() == ":1\r\n");
    one.send("BLPOP {a}queue 0");
    eventually("it blocks again", || direct.info("blocked_clients") == 1);
    drop(one);
    eventually("it has gone", || direct.info("blocked_clients") == 0);
}

fn pub_sub_works(proxy: &Rdmux, single: &Server) {
    let transcript = |connect: &dyn Fn() -> Client, protocol: u8| {
        let (mut subscriber, mut publisher, mut heard) = (connect(), connect(), Vec::new());
        subscriber.call(&format!("HELLO {protocol}"));
        for (order, news, frames) in [
            ("SUBSCRIBE a b; PSUBSCRIBE a*; PING; GET none", "", 5),
            ("", "PUBLISH a hello", 2),
            (
                "SSUBSCRIBE {a}; SSUBSCRIBE {b}1 {b}2; SUNSUBSCRIBE {b}1",
                "",
                4,
            ),
            (
                "",
                "PUBSUB SHARDNUMSUB {a}; PUBSUB SHARDCHANNELS *2; PUBSUB NUMSUB a z",
                0,
            ),
            ("", "SPUBLISH {a} hello", 1),
            ("", "SPUBLISH {b}2 hello", 1),
            (
                "SUNSUBSCRIBE {a}; UNSUBSCRIBE a; UNSUBSCRIBE; PUNSUBSCRIBE; SUNSUBSCRIBE",
                "",
                5,
            ),
            ("UNSUBSCRIBE; SUBSCRIBE; MGET {a}none {b}none", "", 3),
            ("SUBSCRIBE a; RESET; PUBLISH b nobody", "", 3),
        ] {
            match order {
                "" => heard.push(publisher.call(news)),
                _ => subscriber.send(order),
            }
            heard.extend((0..frames).map(|_| subscriber.text()));
        }
        heard
    };
    for protocol in [2, 3] {
        // A feed takes a moment to close after RESET.
        eventually("nobody is subscribed", || {
            proxy.client().call("PUBSUB NUMSUB a").ends_with(":0\r\n")
        });
        assert_eq!(
            transcript(&|| proxy.client(), protocol),
            transcript(&|| single.client(), protocol)
        );
    }
}

fn each_node_judges_the_login(proxy: &Rdmux, cluster: &Cluster) {
    let mut client = proxy.client();
    assert_eq!(client.call("ACL SETUSER app on >pw +@all -multi ~*"), OK);
    cluster.nodes[2].client().call("ACL DELUSER app");
    assert!(client.call("AUTH app wrong").starts_with("-WRONGPASS"));
    assert_eq!(
        client.call("AUTH app pw; GET {b}; GET {c}"),
        "+OK\r\n$-1\r\n$-1\r\n"
    );
    assert!(
        client
            .call("GET {a}")
            .contains("refuses this client's login")
    );
    assert!(client.call("MULTI").starts_with("-NOPERM"));
}

fn a_runaway_script_can_be_killed(proxy: &Rdmux) {
    let (mut runner, mut other) = (proxy.client(), proxy.client());
    assert_eq!(
        other.call("CONFIG SET lua-time-limit 10; GET {a}; MULTI; EXEC"),
        "+OK\r\n$-1\r\n+OK\r\n*0\r\n"
    );
    assert_eq!(
        runner.call("MULTI; EVAL while(1)do--[[]]end 1 {a}"),
        "+OK\r\n+QUEUED\r\n"
    );
    runner.send("EXEC");
    eventually("the node is busy", || {
        other.call("GET {a}").starts_with("-BUSY")
    });
    assert_eq!(other.call("SCRIPT KILL"), OK);
    assert!(runner.text().contains("killed"));
}

fn tools_work(proxy: &Rdmux, cluster: &Cluster) {
    let tool = |name: &str, words: &str| {
        let output = run(
            redis_program(name)
                .args(proxy.host_and_port())
                .args(words.split(' ')),
            b"",
        );
        String::from_utf8(output).unwrap()
    };
    assert_eq!(tool("cli", "FLUSHALL"), "OK\n");
    tool(
        "benchmark",
        "-q -c 8 -n 1600 -P 16 -r 20 INCR n:__rand_int__",
    );
    let names: Vec<_> = (0..20).map(|n| format!("n:{n:012}")).collect();
    let counts = tool("cli", &format!("-c MGET {}", names.join(" ")));
    assert_eq!(
        counts
            .lines()
            .map(|line| line.parse::<u32>().unwrap())
            .sum::<u32>(),
        1600
    );
    assert!(
        cluster.nodes[..3]
            .iter()
            .all(|node| node.client().call("DBSIZE") != ":0\r\n")
    );
    let port = proxy.host_and_port()[3];
    assert!(tool("cli", "CLUSTER SLOTS").starts_with(&format!("0\n16383\n127.0.0.1\n{port}\n")));
    assert!(tool("cli", "-3 CLUSTER SHARDS").contains(&format!("port {port}\n")));
    assert!(tool("cli", "CLUSTER NODES").contains(&format!(" 127.0.0.1:{port}@0 myself,master")));
}

#[test]
fn a_wrong_seed_is_explained() {
    let server = Server::redis(&[]);
    for (flags, cure) in [
        (&["--cluster"][..], "Leave out --cluster"),
        (&["--sentinel", "main"], "is a sentinel"),
    ] {
        let proxy = proxy(&server.url(), flags);
        assert!(proxy.process.output().contains(cure));
        assert_eq!(proxy.client().rest(), "");
    }
}
