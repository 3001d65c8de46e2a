//! Changes that a server reports late or never.

use std::time::{Duration, Instant};

use rdmux_testkit::Cluster;

use super::*;
use crate::routing::SLOTS;
use crate::routing::resharding::move_slot;
use crate::routing::sentinel::service;

on_servers!(
    an_expired_key_is_gone_before_the_server_reaps_it,
    an_unreported_change_through_the_proxy_is_seen_at_once,
    an_unreported_change_round_the_proxy_is_seen_within_a_second,
    a_hot_key_does_not_look_cold_to_the_server,
    a_flush_and_an_eviction_are_seen_at_once,
    a_lost_cache_lane_ends_its_entries,
    a_slot_that_has_moved_is_read_from_its_new_node,
    a_demoted_primary_vouches_for_nothing
);
on_servers!(an_expired_field_is_gone_before_the_server_reaps_it:);

const UNREPORTED: [(&str, &str); 3] = [
    ("SWAPDB 0 1", NEW),
    ("ACL SETUSER app -get", "-NOPERM"),
    ("ACL SETUSER app resetkeys", "-NOPERM"),
];

/// Has `write` give something 300 ms to live, and reads until that has passed.
fn check_expiry(start: Start, write: &str, reads: &[&str]) {
    let server = start(&["--enable-debug-command", "yes"]);
    let (proxy, mut direct) = (
        caching_proxy(&server.url(), &["--cache-staleness", "800ms"]),
        server.client(),
    );
    assert_eq!(direct.call("DEBUG SET-ACTIVE-EXPIRE 0"), OK);
    for read in reads {
        eventually("it is a hit before it expires", || {
            let (mut client, before) = (proxy.client(), hits(&proxy));
            direct.call(write);
            let expired = Instant::now() + Duration::from_millis(302);
            (0..10).for_each(|_| drop(client.call(read)));
            let was_hit = hits(&proxy) > before && Instant::now() < expired;
            eventually("it has expired", || Instant::now() > expired);
            assert_eq!(client.call(read), direct.call(read), "{read}");
            was_hit
        });
    }
}

fn an_expired_key_is_gone_before_the_server_reaps_it(start: Start) {
    check_expiry(
        start,
        "SET k old PX 300",
        &["GET k", "MGET none k", "EXISTS k"],
    );
}

fn an_expired_field_is_gone_before_the_server_reaps_it(start: Start) {
    let write = "HSET h f 1 g 2; HPEXPIRE h 300 FIELDS 1 g";
    check_expiry(
        start,
        write,
        &["HGET h g", "HMGET h f g", "HGETALL h", "HKEYS h"],
    );
}

/// A server, a proxy, and a client of the user `app` whose `GET k` is a hit.
fn warmed(start: Start) -> (Server, Rdmux, Client) {
    let server = start(&[]);
    server
        .client()
        .call("ACL SETUSER app on >pw ~* +@all; SET k old; SELECT 1; SET k new");
    let proxy = caching_proxy(&server.url(), &["--threads", "2"]);
    let mut client = proxy.client();
    client.call("AUTH app pw");
    assert_eq!(warm(&proxy, &mut client, "GET k"), OLD);
    (server, proxy, client)
}

fn an_unreported_change_through_the_proxy_is_seen_at_once(start: Start) {
    for (change, due) in UNREPORTED {
        for before in ["PING", "CLIENT ID", "MULTI"] {
            let (_server, proxy, mut client) = warmed(start);
            let after = if before == "MULTI" { "EXEC" } else { "PING" };
            proxy.client().call(&format!("{before}; {change}; {after}"));
            assert!(client.call("GET k").starts_with(due), "{before}; {change}");
        }
    }
}

#[test]
fn a_swapdb_that_waits_in_a_transaction_is_seen_at_once() {
    for before in ["PING", "CLIENT ID"] {
        let (_server, proxy, mut client) = warmed(redis);
        let (mut swapper, end) = (proxy.client(), Instant::now() + Duration::from_millis(1500));
        swapper.call(&format!("{before}; MULTI; SWAPDB 0 1"));
        while Instant::now() < end {
            assert_eq!(client.call("GET k"), OLD);
        }
        swapper.call("EXEC");
        assert_eq!(client.call("GET k"), NEW, "{before}");
        assert_eq!(warm(&proxy, &mut client, "GET k"), NEW);
    }
}

#[test]
fn a_client_that_has_not_logged_in_cannot_suspend_it() {
    let server = redis(&["--requirepass", "pw"]);
    let proxy = caching_proxy(&server.url(), &[]);
    let (mut client, mut stranger) = (proxy.client(), proxy.client());
    client.call("AUTH pw");
    eventually("there is a hit", || {
        assert!(stranger.call("SWAPDB 0 1").starts_with("-NOAUTH"));
        assert_eq!(client.call("GET k"), NIL);
        hits(&proxy) > 0.0
    });
}

fn an_unreported_change_round_the_proxy_is_seen_within_a_second(start: Start) {
    for (change, due) in UNREPORTED {
        let (server, _proxy, mut client) = warmed(start);
        assert_eq!(server.client().call(change), OK);
        let limit = Instant::now() + Duration::from_secs(1);
        eventually("it is seen", || {
            let (sent, is_seen) = (Instant::now(), client.call("GET k").starts_with(due));
            assert!(is_seen || sent < limit, "{change}");
            is_seen
        });
    }
}

fn a_hot_key_does_not_look_cold_to_the_server(start: Start) {
    let (server, proxy, mut client) = warmed(start);
    let (mut direct, end) = (server.client(), Instant::now() + Duration::from_secs(4));
    while Instant::now() < end {
        warm(&proxy, &mut client, "GET k");
    }
    assert!(matches!(
        &*direct.call("OBJECT IDLETIME k"),
        ":0\r\n" | ":1\r\n" | ":2\r\n"
    ));
}

fn a_flush_and_an_eviction_are_seen_at_once(start: Start) {
    let eviction = "CONFIG SET maxmemory-policy allkeys-lru; CONFIG SET maxmemory 1; PING; CONFIG SET maxmemory 0";
    for change in [
        "FLUSHDB",
        "FLUSHALL ASYNC",
        "MOVE k 2",
        "RENAME k j",
        eviction,
    ] {
        let (server, _proxy, mut client) = warmed(start);
        server.client().call(change);
        assert_eq!(client.call("GET k"), NIL, "{change}");
    }
}

fn a_lost_cache_lane_ends_its_entries(start: Start) {
    let (server, proxy, mut client) = warmed(start);
    let mut direct = server.client();
    let list = direct.call("CLIENT LIST");
    let lane = list
        .lines()
        .find(|it| it.contains(" flags=t "))
        .expect(&list);
    let id = lane.split([' ', '=']).nth(1).unwrap();
    assert_eq!(
        direct.call(&format!("CLIENT KILL ID {id}; SET k new")),
        ":1\r\n+OK\r\n"
    );
    // The client may be closed with the link, as it would be by a kill of its own connection.
    let reply = client.try_call(b"GET k\r\n");
    assert!(
        reply.as_ref().ok().is_none_or(|it| it == NEW.as_bytes()),
        "{reply:?}"
    );
    assert_eq!(warm(&proxy, &mut proxy.client(), "GET k"), NEW);
}

fn a_slot_that_has_moved_is_read_from_its_new_node(start: Start) {
    let cluster = Cluster::of(start);
    let proxy = caching_proxy(&cluster.nodes[0].url(), &["--cluster"]);
    let mut client = proxy.client();
    // The old node has no key to delete, so it reports nothing.
    assert_eq!(warm(&proxy, &mut client, "GET {b}k"), NIL);
    move_slot(&cluster, SLOTS[0], 0, 1, || {});
    assert_eq!(cluster.nodes[1].client().call("SET {b}k new"), OK);
    assert_eq!(client.call("GET {b}k"), NEW);
    assert_eq!(warm(&proxy, &mut client, "GET {b}k"), NEW);
}

fn a_demoted_primary_vouches_for_nothing(start: Start) {
    let cluster = Cluster::with_replicas(start, 1);
    let proxy = caching_proxy(&cluster.nodes[0].url(), &["--cluster"]);
    let (mut client, mut old, mut new) = (
        proxy.client(),
        cluster.nodes[0].client(),
        cluster.nodes[3].client(),
    );
    assert_eq!(old.call("SET {b}k old; WAIT 1 0"), "+OK\r\n:1\r\n");
    assert_eq!(new.call("CLUSTER FAILOVER"), OK);
    eventually("it has taken over", || {
        assert_eq!(warm(&proxy, &mut client, "GET {b}k"), OLD);
        old.call("EXISTS {b}k").starts_with("-MOVED")
    });
    assert_eq!(new.call("SET {b}k new"), OK);
    assert_eq!(client.call("GET {b}k"), NEW);
}

#[test]
fn a_failover_by_the_sentinels_ends_every_entry() {
    let (primary, replica, sentinels) = service();
    let flags = ["--sentinel", "main", "--cache-staleness", "800ms"];
    let proxy = caching_proxy(&sentinels[0].1, &flags);
    primary.client().call("SET k old; WAIT 1 0");
    let mut client = proxy.client();
    warm(&proxy, &mut client, "GET k");
    eventually("a failover starts", || {
        Client::connect(&sentinels[0].1).call("SENTINEL FAILOVER main") == OK
    });
    eventually("its clients are closed", || {
        client.try_call(b"GET k\r\n").is_err()
    });
    eventually("it is promoted", || {
        replica.client().call("SET k new") == OK
    });
    eventually("the proxy serves", || crate::rig::is_serving(&proxy));
    assert_eq!(warm(&proxy, &mut proxy.client(), "GET k"), NEW);
}
