//! Nodes that die, hang or are demoted.

use std::time::{Duration, Instant};

use rdmux_testkit::{Client, Cluster, Server, eventually};

use super::*;
use crate::rig::*;

/// Waits for a replica to be promoted, and then for a write to work, which must not take long.
pub(super) fn check_recovery(replica: &Server, mut write: impl FnMut() -> bool) {
    // A sentinel closes the replica's clients as it promotes it.
    eventually("the replica is promoted", || {
        let mut client = replica.client();
        client.send("ROLE");
        client
            .try_reply()
            .is_ok_and(|role| role.starts_with(b"*3\r\n$6\r\nmaster"))
    });
    let promoted_at = Instant::now();
    eventually("writes work", &mut write);
    println!(
        "{}: service resumed {:?} after the promotion",
        std::thread::current().name().unwrap_or_default(),
        promoted_at.elapsed()
    );
    // This only shows that no slow timer is involved.
    assert!(promoted_at.elapsed() < Duration::from_secs(10));
}

fn check_other_slots(client: &mut Client, dead: usize) {
    for tag in (0..3).filter(|&node| node != dead).map(|node| TAGS[node]) {
        assert_eq!(client.call(&format!("SET {tag} 1")), OK);
    }
}

#[test]
fn a_dead_or_hung_primary_fails_its_own_slots_until_it_is_replaced() {
    let mut cluster = Cluster::redis(
        3,
        &[
            "--cluster-node-timeout",
            "2000",
            "--cluster-require-full-coverage",
            "no",
        ],
    );
    let proxy = cluster_proxy(&cluster, &[]);
    let (mut client, mut blocked, mut subscriber) =
        (served(&proxy), served(&proxy), served(&proxy));
    for (tag, node) in TAGS.iter().zip(&cluster.nodes) {
        assert_eq!(
            node.client().call(&format!("SET {tag}n 0; WAIT 1 0")),
            "+OK\r\n:1\r\n"
        );
    }
    subscriber.call("SUBSCRIBE news");
    blocked.send("BLPOP {b}queue 0");
    eventually("it blocks", || {
        cluster.nodes[0].client().info("blocked_clients") == 1
    });

    // The first is the seed and the home node too.
    cluster.nodes[0].process.kill();
    assert!(blocked.text().contains("may or may not have run"));
    assert_eq!(subscriber.rest(), "");
    assert!(client.call("GET {b}").starts_with("-ERR rdmux"));
    assert!(client.call("DBSIZE").starts_with("-ERR rdmux"));
    check_other_slots(&mut client, 0);
    check_other_slots(&mut served(&proxy), 0);
    check_recovery(&cluster.nodes[3], || client.call("SET {b} 1") == OK);
    eventually("all nodes answer", || client.call("DBSIZE") == ":6\r\n");

    cluster.nodes[1].process.pause();
    client.send("INCR {c}n; INCR {a}n");
    check_other_slots(&mut blocked, 1);
    check_recovery(&cluster.nodes[4], || {
        let mut fresh = proxy.client();
        fresh.call("SET {c} 1") == OK
    });
    assert!(client.text().contains("may or may not have run"));
    assert_eq!(client.text(), ":1\r\n");
    assert_eq!(client.call("GET {c}n"), "$1\r\n0\r\n");
}

#[test]
fn blocked_commands_follow_a_primary_that_is_demoted() {
    let cluster = Cluster::redis(3, &[]);
    let proxy = cluster_proxy(&cluster, &[]);
    let mut writer = served(&proxy);
    assert_eq!(writer.call("XGROUP CREATE {c}log g $ MKSTREAM"), OK);
    let mut named = served(&proxy);
    assert_eq!(named.call("CLIENT SETNAME worker"), OK);
    let mut blocked = [served(&proxy), named, served(&proxy)];
    blocked[0].send("BRPOP {c}list 0; PING");
    blocked[1].send("BZPOPMIN {c}set 0; PING");
    blocked[2].send("XREADGROUP GROUP g me BLOCK 0 STREAMS {c}log >; PING");
    let all_block_on = |node: usize| cluster.nodes[node].client().info("blocked_clients") == 3;
    eventually("they block", || all_block_on(1));
    cluster.promote(4);
    eventually("they block on the new primary", || all_block_on(4));
    writer.call("LPUSH {c}list job; ZADD {c}set 1 job; XADD {c}log * name job");
    for client in &mut blocked {
        assert!(client.text().contains("\r\njob\r\n"));
        assert_eq!(client.text(), "+PONG\r\n");
    }

    // A script that has run may give the same error, and must not run again.
    let error = "UNBLOCKED instance state changed";
    let script = format!("redis.call('INCR', KEYS[1]) return redis.error_reply('{error}')");
    let reply = writer.call_with(&[b"EVAL", script.as_bytes(), b"1", b"{c}runs"]);
    assert_eq!(reply, format!("-{error}\r\n").as_bytes());
    assert_eq!(writer.call("GET {c}runs"), "$1\r\n1\r\n");
}
