//! `WAIT` and `WAITAOF` never report durability that is not there.

use std::process::Command;

use rdmux_testkit::{Client, Server, eventually, valkey_program};

use super::{Route, over_both};
use crate::rig::*;

over_both!(wait_follows_a_real_replica);

fn add_replica(replica: Server, direct: &mut Client, primary: &Server) -> Server {
    direct.call("CONFIG SET repl-diskless-sync-delay 0");
    replica
        .client()
        .call(&format!("REPLICAOF 127.0.0.1 {}", primary.port));
    eventually("it replicates", || {
        direct.call("PUBLISH c m; WAIT 1 100").ends_with(":1\r\n")
    });
    replica
}

/// A replica of the same make as the primary.
fn replica_of(route: &Route<'_>, direct: &mut Client) -> Server {
    let replica = match direct.call("INFO server").contains("valkey_version") {
        true => Server::start(valkey_program("server"), &[]),
        false => Server::redis(&[]),
    };
    add_replica(replica, direct, route.server)
}

fn wait_follows_a_real_replica(route: &Route<'_>) {
    let mut direct = route.direct();
    let replica = replica_of(route, &mut direct);
    let [mut client, mut other] = [(); 2].map(|()| route.client());
    assert_eq!(client.call("SET k v; WAIT 1 10000"), "+OK\r\n:1\r\n");
    replica.process.pause();
    assert_eq!(client.call("SET k v; WAIT 1 300"), "+OK\r\n:0\r\n");

    client.send("WAIT 1 0");
    eventually("it waits", || direct.info("blocked_clients") == 1);
    assert_eq!(other.call("PING"), PONG);
    replica.process.resume();
    assert_eq!(client.text(), ":1\r\n");
}

/// Runs each case on Redis 7.0, whose links need no barrier, and on Valkey, whose links do.
macro_rules! on_both_servers {
    ($($case:ident),+ $(,)?) => {$(
        mod $case {
            #[test]
            fn on_redis() {
                super::with_replica(rdmux_testkit::redis_program, super::$case);
            }

            #[test]
            #[ignore = "needs Valkey"]
            fn run_on_valkey() {
                super::with_replica(rdmux_testkit::valkey_program, super::$case);
            }
        }
    )+};
}

on_both_servers!(
    a_pin_or_a_transaction_vouches_for_nothing_that_it_did_not_cover,
    writes_on_a_link_that_has_gone_are_waited_for,
    a_pause_does_not_hold_up_what_writes_nothing,
    no_subscriber_hears_the_barrier,
);

fn with_replica(program: fn(&str) -> Command, case: impl FnOnce(&Route<'_>, &Server)) {
    let Chain { proxy, server, .. } = &Chain::before(Server::start(program("server"), &[]), &[]);
    let route = Route { proxy, server };
    case(&route, &replica_of(&route, &mut route.direct()));
}

#[test]
#[ignore = "needs Valkey"]
fn a_client_that_may_not_publish_uses_a_key_or_is_told_why_not_on_valkey() {
    with_replica(valkey_program, |route, replica| {
        let mut direct = route.direct();
        direct.call("ACL SETUSER wide on >p ~* +@all; ACL SETUSER narrow on >p ~k +@all");
        replica.process.pause();
        let replies = route.client().call("AUTH wide p; SET k v; WAIT 1 50");
        assert_eq!(replies, "+OK\r\n+OK\r\n:0\r\n");
        let replies = route
            .client()
            .call("AUTH narrow p; SET k v; WAIT 1 50; PING");
        assert!(
            replies.contains("-ERR rdmux cannot wait") && replies.ends_with(PONG),
            "{replies}"
        );
        assert_eq!(direct.call("DBSIZE"), ":1\r\n");
    });
}

fn a_pin_or_a_transaction_vouches_for_nothing_that_it_did_not_cover(
    route: &Route<'_>,
    replica: &Server,
) {
    replica.process.pause();
    let replies = route
        .client()
        .call("SET k v; CLIENT NO-EVICT ON; WAIT 1 50");
    assert_eq!(replies, "+OK\r\n+OK\r\n:0\r\n");
    let replies = route.client().call("SET k v; MULTI; WAIT 1 50; EXEC");
    assert!(
        replies.contains("rdmux cannot wait") && replies.contains("EXECABORT"),
        "{replies}"
    );
}

fn writes_on_a_link_that_has_gone_are_waited_for(route: &Route<'_>, replica: &Server) {
    let (mut client, mut direct) = (route.client(), route.direct());
    replica.process.pause();
    assert_eq!(
        client
            .call("WATCH w; MULTI; SET k v; EXEC")
            .matches(OK)
            .count(),
        3
    );
    // Another client takes the spare, and it ends with that client.
    let mut other = route.client();
    other.send("BLPOP q 0");
    eventually("it blocks", || direct.info("blocked_clients") == 1);
    drop(other);
    eventually("it has gone", || direct.info("blocked_clients") == 0);
    assert_eq!(client.call("WAIT 1 50"), ":0\r\n");
    replica.process.resume();
    assert_eq!(client.call("WAIT 1 0"), ":1\r\n");
}

fn a_pause_does_not_hold_up_what_writes_nothing(route: &Route<'_>, _: &Server) {
    let mut direct = route.direct();
    for (command, is_proxied) in [
        ("WAIT 1 0", true),
        ("WAIT 1 0", false),
        ("CLIENT ID", true),
        ("CLIENT ID", false),
    ] {
        let mut client = route.client();
        assert_eq!(client.call("SET k v"), OK);
        let pauser = if is_proxied { &mut client } else { &mut direct };
        assert_eq!(pauser.call("CLIENT PAUSE 1000000 WRITE"), OK);
        let reply = client.call(command);
        assert!(reply.starts_with(':') && reply != ":0\r\n", "{reply}");
        assert_eq!(route.client().call("CLIENT UNPAUSE"), OK);
    }
}

fn no_subscriber_hears_the_barrier(route: &Route<'_>, _: &Server) {
    let (mut listener, mut direct) = (route.direct(), route.direct());
    listener.call("PSUBSCRIBE *");
    route
        .client()
        .call("SET k v; WAIT 1 0; SET k v; SUBSCRIBE c");
    direct.call("PUBLISH last word");
    assert!(listener.text().contains("word"));
}

#[test]
#[ignore = "needs Valkey"]
fn waitaof_is_unheard_and_works_at_maxmemory_on_valkey() {
    let chain = Chain::before(
        Server::start(valkey_program("server"), &["--appendonly", "yes"]),
        &[],
    );
    let mut client = chain.proxy.client();
    let mut listener = chain.server.client();
    listener.call("CONFIG SET notify-keyspace-events KA; PSUBSCRIBE *barrier* last");
    listener.reply();
    assert_eq!(client.call("SET k v; CONFIG SET maxmemory 1"), OK.repeat(2));
    assert_eq!(
        client.call("DEL k; WAITAOF 1 0 0"),
        ":1\r\n*2\r\n:1\r\n:0\r\n"
    );
    client.call("PUBLISH last word");
    assert!(listener.text().contains("word"));
}

#[test]
#[ignore = "needs Valkey"]
fn waitaof_waits_for_the_disk_on_valkey() {
    let start = |arguments| Server::start(valkey_program("server"), arguments);
    let chain = Chain::before(start(&["--appendonly", "yes", "--appendfsync", "no"]), &[]);
    let mut client = chain.proxy.client();
    assert_eq!(
        client.call("SET k v; WAITAOF 1 0 100"),
        "+OK\r\n*2\r\n:0\r\n:0\r\n"
    );
    // The barrier of a pin is not enough for it.
    let replies = chain
        .proxy
        .client()
        .call("SET k v; CLIENT ID; WAITAOF 1 0 100");
    assert!(
        replies.contains("before this connection was pinned"),
        "{replies}"
    );
    let replies = client.call("CONFIG SET appendfsync always; SET k v; WAITAOF 1 0 0");
    assert_eq!(replies, "+OK\r\n+OK\r\n*2\r\n:1\r\n:0\r\n");
}

/// In a cluster a `PUBLISH` is not replicated.
#[test]
fn wait_is_right_on_a_cluster_node() {
    let node = || {
        Server::redis(&[
            "--cluster-enabled",
            "yes",
            "--repl-diskless-sync-delay",
            "0",
        ])
    };
    let (chain, replica) = (Chain::before(node(), &[]), node());
    let (mut primary, mut follower) = (chain.server.client(), replica.client());
    primary.call(&format!(
        "CLUSTER ADDSLOTSRANGE 0 16383; CLUSTER MEET 127.0.0.1 {}",
        replica.port
    ));
    let follow = format!(
        "CLUSTER REPLICATE {}",
        primary.call("CLUSTER MYID").lines().nth(1).unwrap()
    );
    eventually("they meet", || follower.call(&follow) == OK);
    eventually("it replicates", || {
        primary.call("SET k v; WAIT 1 100") == "+OK\r\n:1\r\n"
    });
    replica.process.pause();
    assert_eq!(
        chain.proxy.client().call("SET k v; WAIT 1 100"),
        "+OK\r\n:0\r\n"
    );
}

#[test]
#[ignore = "needs Valkey"]
fn a_scripts_wait_covers_its_clients_writes_on_valkey() {
    const WAIT: &str = "EVAL return(redis.call('wait',1,0)) 0";
    with_replica(valkey_program, |route, replica| {
        let large = format!("SET k {}", "v".repeat(100_000));
        for (writes, script) in [
            ("SET k v", WAIT.to_owned()),
            (&large, WAIT.into()),
            ("WATCH w; MULTI; SET k v; EXEC", WAIT.into()),
            (&large, format!("MULTI; {WAIT}; EXEC")),
            ("SET k v", format!("WATCH w; {WAIT}")),
        ] {
            let mut client = route.client();
            assert_eq!(route.direct().call("SET k v; WAIT 1 0"), "+OK\r\n:1\r\n");
            replica.process.pause();
            client.call(writes);
            assert!(client.call(&script).ends_with(":0\r\n"), "{script}");
            replica.process.resume();
            eventually("it is replicated", || client.call(WAIT) == ":1\r\n");
        }
    });
}
