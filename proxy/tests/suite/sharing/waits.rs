//! `WAIT` and `WAITAOF` never report durability that is not there.

use rdmux_testkit::{Client, Server, eventually, valkey_program};

use super::state::kill_links;
use super::{Route, over_both, over_shm};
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

#[test]
fn a_client_that_may_not_publish_uses_a_key_or_is_told_why_not() {
    over_shm(&[], |route| {
        let mut direct = route.direct();
        direct.call("ACL SETUSER wide on >p ~* +@all; ACL SETUSER narrow on >p ~k +@all");
        let replica = replica_of(route, &mut direct);
        replica.process.pause();
        assert_eq!(
            route.client().call("AUTH wide p; SET k v; WAIT 1 50"),
            "+OK\r\n+OK\r\n:0\r\n"
        );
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

#[test]
fn a_pin_or_a_transaction_vouches_for_nothing_that_it_did_not_cover() {
    over_shm(&[], |route| {
        let replica = replica_of(route, &mut route.direct());
        replica.process.pause();
        let replies = route
            .client()
            .call("SET k v; CLIENT NO-EVICT ON; WAIT 1 50; WAITAOF 0 1 50; PING");
        assert!(replies.starts_with("+OK\r\n+OK\r\n:0\r\n-ERR"), "{replies}");
        assert!(replies.contains("before this connection was pinned") && replies.ends_with(PONG));
        let replies = route.client().call("SET k v; MULTI; WAIT 1 50; EXEC");
        assert!(
            replies.contains("rdmux cannot wait") && replies.contains("EXECABORT"),
            "{replies}"
        );
    });
}

#[test]
fn writes_on_a_link_that_has_died_are_not_vouched_for() {
    over_shm(&[], |route| {
        let mut client = route.client();
        assert_eq!(client.call("SET k v"), OK);
        let mut direct = route.direct();
        let replica = replica_of(route, &mut direct);
        replica.process.pause();
        kill_links(&mut direct, 1);
        assert!(client.call("SET k v; WAIT 1 50").contains("has been lost"));
        assert_eq!(client.call("WAIT 1 50"), ":0\r\n");
    });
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
