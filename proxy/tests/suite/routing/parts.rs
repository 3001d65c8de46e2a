//! Requests that a cluster cannot run in one piece.

use rdmux_testkit::{Cluster, eventually};

use super::*;
use crate::rig::*;

#[test]
fn an_atomic_write_across_slots_is_refused_unless_it_may_be_split() {
    let cluster = Cluster::redis(0, &[]);
    let [whole, split] = [&[][..], &["--split-writes"]].map(|it| cluster_proxy(&cluster, it));
    let mut client = served(&whole);
    let refusal = client.call("MSET a 1 b 1");
    assert!(refusal.starts_with("-CROSSSLOT") && refusal.contains("--split-writes"));
    let replies = client.call("MULTI; SET a 1; SET b 1; EXEC");
    assert!(replies.contains("--split-writes") && replies.contains("-EXECABORT"));
    assert_eq!(client.call("DBSIZE"), ":0\r\n");

    let (mut client, server) = (served(&split), Server::redis(&[]));
    let mut direct = server.client();
    for commands in [
        "MULTI; MSET a 1 b 2 c 3; EXPIRE a 100; PING; EXPIRE b 100; MGET c none a; LPUSH b x; DEL a c; EXEC",
        "MULTI; INCR b; BLPOP c 1; EXEC; GET b",
        "MULTI; SET a 1; SET b 1; DISCARD; MGET a b",
    ] {
        assert_eq!(client.call(commands), direct.call(commands));
    }
    let replies = client.call("WATCH a; MULTI; SET a 1; SET b 1; EXEC");
    assert!(replies.contains("-CROSSSLOT") && replies.contains("-EXECABORT"));
}

#[test]
fn an_error_says_when_a_command_has_run_in_part() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &["--split-writes"]);
    let mut client = served(&proxy);
    client.call("ACL SETUSER app on >pw ~a +@all; AUTH app pw");
    for commands in ["MSET a 1 b 1", "DEL a b", "MULTI; SET a 1; SET b 1; EXEC"] {
        let reply = client.call(commands);
        let is_told = reply.contains("in part") && reply.contains("slot 3300");
        assert!(is_told && reply.contains("NOPERM"), "{reply}");
    }
    for commands in ["DEL b c", "MGET a b"] {
        let reply = client.call(commands);
        assert!(reply.starts_with("-NOPERM") && !reply.contains("in part"));
    }
}

#[test]
fn a_command_for_every_node_names_the_one_that_it_missed() {
    let cluster = Cluster::redis(1, &["--cluster-node-timeout", "500"]);
    let proxy = cluster_proxy(&cluster, &[]);
    let mut client = served(&proxy);
    assert_eq!(client.call("ACL SETUSER app on >pw"), OK);
    cluster.nodes[3].process.pause();
    // The first is sent to the replica, and by the second the cluster has given that up.
    for _ in 0..2 {
        let reply = client.call("ACL DELUSER app");
        assert!(
            reply.starts_with("-ERR") && reply.contains("in part"),
            "{reply}"
        );
        assert!(reply.contains(&cluster.nodes[3].url()), "{reply}");
    }
    cluster.nodes[3].process.resume();
    eventually("it reaches them all", || {
        client.call("ACL DELUSER app").starts_with(':')
    });
}

#[test]
fn an_unknown_subcommand_does_not_go_to_one_node_alone() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &[]);
    let mut client = served(&proxy);
    for command in [
        "ACL SETROLE r +get",
        "CONFIG NEW",
        "SCRIPT NEW",
        "FUNCTION NEW",
    ] {
        assert!(client.call(command).starts_with("-ERR rdmux"), "{command}");
    }
    for command in [
        "ACL WHOAMI",
        "ACL HELP",
        "CONFIG GET appendonly",
        "FUNCTION LIST",
    ] {
        assert_eq!(
            client.call(command),
            cluster.nodes[0].client().call(command)
        );
    }
}

#[test]
#[ignore = "needs Valkey"]
fn a_capability_and_a_conditional_exec_get_what_a_node_says_on_valkey() {
    let cluster = Cluster::of(valkey);
    let proxy = cluster_proxy(&cluster, &[]);
    let (mut client, mut direct) = (served(&proxy), cluster.nodes[2].client());
    for commands in [
        "CLIENT CAPA redirect",
        "CLIENT CAPA",
        "MULTI; SET a 1; EXEC IFEQ a 0; GET a",
        "EXEC IFEQ a 0",
    ] {
        assert_eq!(client.call(commands), direct.call(commands));
    }
    assert!(
        !cluster.nodes[0]
            .client()
            .call("CLIENT LIST")
            .contains("capa=r")
    );
}
