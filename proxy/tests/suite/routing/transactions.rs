//! In a cluster, a transaction or a command with several keys runs whole or not at all.

use rdmux_testkit::{Cluster, Server, redis_program};

use super::*;
use crate::rig::*;

#[test]
fn nothing_runs_outside_a_transaction_whose_start_was_not_delivered() {
    let mut cluster = Cluster::redis(0, &["--cluster-require-full-coverage", "no"]);
    let proxy = cluster_proxy(&cluster, &[]);
    let (mut client, mut direct) = (served(&proxy), cluster.nodes[2].client());
    cluster.nodes[0].process.pause();
    client.send("MULTI; INCR {a}; INCR {a}; EXEC");
    client.half_close();
    // Its answer shows that the proxy has read the transaction.
    let mut other = proxy.client();
    other.send("PING");
    cluster.nodes[0].process.kill();
    let replies = client.rest();
    match direct.call("GET {a}").as_str() {
        "$-1\r\n" => assert!(replies.starts_with("-ERR rdmux"), "{replies}"),
        _ => assert!(replies.ends_with("*2\r\n:1\r\n:2\r\n"), "{replies}"),
    }
}

#[test]
fn a_command_or_a_watch_that_the_proxy_refuses_stops_the_transaction() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &["--max-side-links", "1"]);
    let mut direct = cluster.nodes[2].client();

    let mut client = proxy.client();
    client.write(b"MULTI\r\nINCR {a}\r\nSET {a} \"x\"y\r\nEXEC\r\n");
    client.half_close();
    let replies = client.rest();
    assert!(replies.contains("cannot run this command") && replies.contains("-EXECABORT"));

    let mut holder = proxy.client();
    let replies = holder.call("WATCH {a}; WATCH {b}; MULTI; INCR {a}; EXEC; WATCH {c}");
    assert!(replies.contains("-CROSSSLOT"), "{replies}");

    let mut client = proxy.client();
    client.send("WATCH {a}; MULTI; INCR {a}; EXEC");
    client.half_close();
    assert!(client.rest().contains("--max-side-links"));
    assert_eq!(direct.call("GET {a}"), "$-1\r\n");
}

#[test]
fn a_watch_that_a_node_refuses_stops_the_transaction() {
    let cluster = Cluster::redis(0, &["--cluster-require-full-coverage", "no"]);
    let proxy = cluster_proxy(&cluster, &[]);
    let (mut client, mut direct) = (served(&proxy), cluster.nodes[2].client());
    assert_eq!(direct.call(&format!("CLUSTER DELSLOTS {}", SLOTS[2])), OK);
    assert!(client.call("WATCH {a}").starts_with("-CLUSTERDOWN"));
    assert_eq!(direct.call(&format!("CLUSTER ADDSLOTS {}", SLOTS[2])), OK);
    client.call("MULTI; INCR {a}; EXEC");
    assert_eq!(direct.call("GET {a}"), "$-1\r\n");
}

/// Redis lets a transaction survive a nested `MULTI` or a `WATCH`, and Valkey does not.
fn check_misplaced_commands(start: fn(&[&str]) -> Server) {
    let (cluster, single) = (Cluster::of(start), start(&[]));
    let proxy = cluster_proxy(&cluster, &[]);
    for misplaced in [
        "WATCH k",
        "MULTI",
        "EXEC x",
        "DISCARD x",
        "MULTI x",
        "WATCH",
    ] {
        let commands = format!("MULTI; INCR k; {misplaced}; INCR k; EXEC; GET k");
        let [ours, theirs] = [proxy.client(), single.client()].map(|mut it| it.call(&commands));
        assert_eq!(ours, theirs, "{misplaced}");
    }
}

#[test]
fn misplaced_commands_do_to_a_transaction_what_they_do_on_redis() {
    check_misplaced_commands(|arguments| Server::start(redis_program("server"), arguments));
}

#[test]
#[ignore = "needs Valkey"]
fn misplaced_commands_do_to_a_transaction_what_they_do_on_valkey() {
    check_misplaced_commands(valkey);
}

#[test]
#[ignore = "needs Valkey"]
fn every_keys_slot_is_checked_on_valkey() {
    let cluster = Cluster::of(valkey);
    let proxy = cluster_proxy(&cluster, &[]);
    let mut client = proxy.client();
    assert_eq!(client.call("SET foo old; SET bar old"), OK.repeat(2));
    for commands in [
        "MSETEX 2 foo new bar new",
        "MULTI; MSETEX 2 foo new bar new EX 9; EXEC",
    ] {
        assert!(client.call(commands).contains("-CROSSSLOT"), "{commands}");
        let replies = client.call("MGET foo bar; DBSIZE");
        assert_eq!(replies, "*2\r\n$3\r\nold\r\n$3\r\nold\r\n:2\r\n");
    }
    assert_eq!(client.call("MSETEX 2 {a}1 x {a}2 y EX 9"), ":1\r\n");
}
