//! `--read-from`

use rdmux_testkit::{Cluster, eventually};

use super::sentinel::service;
use super::*;
use crate::rig::*;

/// How many keys a server has found.
fn hits(server: &Server) -> u64 {
    server.client().info("keyspace_hits")
}

/// Whether the server finds a key while the client runs these commands, none of which may fail.
fn is_read_on(server: &Server, client: &mut Client, commands: &str) -> bool {
    let before = hits(server);
    let replies = client.call(commands);
    assert!(
        !replies.lines().any(|it| it.starts_with('-')),
        "{commands}: {replies}"
    );
    hits(server) > before
}

/// Takes a shard whose keys start with `{a}`, and a proxy for each setting that uses replicas.
fn check_reads(primary: &Server, replica: &mut Server, lenient: &Rdmux, strict: &Rdmux) {
    let (mut client, mut picky) = (served(lenient), served(strict));
    let replies = client.call("MSET {a}1 v {a}2 w; HSET {a}h f v; WAIT 1 0");
    assert_eq!(replies, "+OK\r\n:1\r\n:1\r\n");
    let await_replica = |replica: &Server, client: &mut Client, picky: &mut Client| {
        eventually("the replica is used", || {
            is_read_on(replica, client, "GET {a}1")
        });
        eventually("it is used by both", || {
            picky.call("GET {a}1") == "$1\r\nv\r\n"
        });
    };
    await_replica(replica, &mut client, &mut picky);
    for client in [&mut client, &mut picky] {
        for reads in [
            "GET {a}1; GET {a}2; HGET {a}h f; STRLEN {a}1",
            "MGET {a}1 {a}2",
        ] {
            assert!(!is_read_on(primary, client, reads), "{reads}");
        }
        for others in [
            "MULTI; GET {a}1; EXEC",
            "WATCH {a}2; GET {a}1; UNWATCH",
            "HSCAN {a}h 0",
            "EVAL return(redis.call('get',KEYS[1])) 1 {a}1",
            "CLIENT SETNAME named; PFCOUNT {a}none; RESET",
        ] {
            assert!(!is_read_on(replica, client, others), "{others}");
        }
    }
    assert!(!is_read_on(
        primary,
        &mut picky,
        "SET {a}3 x; GET {a}1; SET {a}3 y; GET {a}2"
    ));
    // A pipelined read follows its write.
    for n in 0..50 {
        assert!(
            client
                .call(&format!("SET {{a}}3 {n}; GET {{a}}3"))
                .ends_with(&format!("\n{n}\r\n"))
        );
    }

    let is_passed_over = |client: &mut Client, picky: &mut Client| {
        eventually("the primary is used", || {
            is_read_on(primary, client, "GET {a}1")
        });
        eventually("it fails", || {
            picky.call("GET {a}1").contains("no replica of")
        });
        assert_eq!(picky.call("SET {a}3 z"), OK);
    };
    // It is cut off from its primary.
    replica
        .client()
        .call("CONFIG SET masterauth wrong masteruser nobody; CLIENT KILL TYPE master");
    is_passed_over(&mut client, &mut picky);
    primary.client().call("ACL SETUSER nobody on >wrong +@all");
    await_replica(replica, &mut client, &mut picky);

    replica.process.kill();
    // Only in a cluster is a read that was on its way sent again.
    eventually("the proxies know", || {
        [lenient, strict]
            .iter()
            .all(|it| it.process.output().matches("no longer serves").count() >= 2)
    });
    is_passed_over(&mut client, &mut picky);
}

#[test]
fn a_cluster_reads_from_the_replicas_that_are_fit() {
    let mut cluster = Cluster::redis(3, &[]);
    let [lenient, strict] =
        ["prefer-replica", "replica"].map(|it| cluster_proxy(&cluster, &["--read-from", it]));
    let [_, second, third, _, seconds_replica, thirds_replica] = &mut cluster.nodes[..] else {
        unreachable!()
    };
    check_reads(third, thirds_replica, &lenient, &strict);

    // A read that a replica never answers goes to the primary.
    let mut client = served(&lenient);
    assert_eq!(client.call("SET {c} v; WAIT 1 0"), "+OK\r\n:1\r\n");
    assert!(is_read_on(seconds_replica, &mut client, "GET {c}"));
    seconds_replica.process.pause();
    assert!(is_read_on(
        second,
        &mut client,
        "GET {c}; EXISTS {c} {c}1; GET {c}2; MGET {b} {c}"
    ));
    seconds_replica.process.kill();
}

#[test]
fn a_service_of_sentinels_reads_from_the_replicas_that_are_fit() {
    let (primary, mut replica, sentinels) = service();
    let [lenient, strict] = ["prefer-replica", "replica"]
        .map(|it| proxy(&sentinels[0].1, &["--sentinel", "main", "--read-from", it]));
    check_reads(&primary, &mut replica, &lenient, &strict);
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs an RDMA device"]
fn replicas_are_read_over_verbs() {
    let (primary, mut replica, sentinels) = service();
    let gateways = [&primary, &replica].map(|it| (it.port, crate::verbs::rdma_gateway(it, &[])));
    let rules = gateways
        .each_ref()
        .map(|(port, gateway)| format!("--map=127.0.0.1:{port}={}", gateway.url));
    let [lenient, strict] = ["prefer-replica", "replica"].map(|it| {
        proxy(
            &sentinels[0].1,
            &[
                "--sentinel",
                "main",
                "--read-from",
                it,
                &rules[0],
                &rules[1],
            ],
        )
    });
    check_reads(&primary, &mut replica, &lenient, &strict);
    let log = strict.process.output();
    assert!(
        gateways
            .iter()
            .all(|(_, it)| log.contains(&format!("{} over rdma", it.url))),
        "{log}"
    );
}

#[test]
fn a_client_keeps_its_replica_when_another_becomes_fit() {
    let cluster = Cluster::redis(4, &[]);
    // The first primary has two replicas.
    for (used, late) in [(3, 6), (6, 3)].map(|(a, b)| (&cluster.nodes[a], &cluster.nodes[b])) {
        late.process.pause();
        let mut proxy = cluster_proxy(&cluster, &["--read-from", "prefer-replica"]);
        let mut clients = [(); 4].map(|()| served(&proxy));
        clients[0].call("SET {b}k v");
        for client in &mut clients {
            eventually("it reads there", || is_read_on(used, client, "GET {b}k"));
        }
        late.process.resume();
        proxy
            .process
            .await_output(&format!("{} now serves", late.url()));
        eventually("new clients read there", || {
            let mut new = [(); 2].map(|()| served(&proxy));
            new.iter_mut().any(|it| is_read_on(late, it, "GET {b}k"))
        });
        for client in &mut clients {
            assert!(is_read_on(used, client, "GET {b}k"));
        }
    }
}

#[test]
fn a_replica_serves_reads_while_its_primary_is_down() {
    let mut cluster = Cluster::redis(3, &["--cluster-node-timeout", "90000"]);
    let mut proxy = cluster_proxy(&cluster, &["--read-from", "prefer-replica"]);
    let mut client = served(&proxy);
    assert_eq!(client.call("SET {c}k v; WAIT 1 0"), "+OK\r\n:1\r\n");
    eventually("the replica is used", || {
        is_read_on(&cluster.nodes[4], &mut client, "GET {c}k")
    });
    cluster.nodes[1].process.kill();
    proxy.process.await_output("no longer serves reads");
    for client in [&mut client, &mut served(&proxy)] {
        assert_eq!(client.call("GET {c}k"), "$1\r\nv\r\n");
    }
}
