//! No client takes another's share of memory or of links. `rdmux-measure neighbour` and `memory` time them.

use std::thread;

use rdmux_testkit::{Cluster, Server, encode, eventually};

use crate::operations::{METRICS, metric};
use crate::rig::*;
use crate::routing::cluster_proxy;

const MIB: u64 = 1 << 10;

#[test]
fn a_pipeline_of_large_replies_that_nobody_reads_takes_little_memory() {
    // The small replies first open its window as far as that goes.
    for warm_up in [0, 3000] {
        let server = Server::redis(&[]);
        let proxy = proxy(&server.url(), &METRICS);
        let (mut greedy, mut other) = (proxy.client(), proxy.client());
        other.call("SETRANGE big 1000000 x");
        greedy.call(&("PING;".repeat(warm_up) + "PING"));
        greedy.write(&encode(&["GET", "big"]).repeat(2000));
        eventually("its replies back up", || {
            metric(&proxy, "buffered_bytes") > 30e6
        });
        assert_eq!(other.call("PING"), PONG);
        (0..2000).for_each(|_| assert!(greedy.reply().len() > 1_000_000));
        assert!(proxy.process.memory("VmHWM") < 128 * MIB);
    }
}

#[test]
fn slow_subscribers_give_way_to_a_client_that_holds_nothing() {
    let server = Server::redis(&[]);
    let proxy = proxy(&server.url(), &["--max-total-buffer", "2MiB"]);
    let mut subscribers: Vec<_> = (0..300).map(|_| proxy.client()).collect();
    for subscriber in &mut subscribers {
        rustix::net::sockopt::set_socket_recv_buffer_size(subscriber.socket(), 4096).unwrap();
        subscriber.call("SUBSCRIBE news");
    }
    let (mut client, mut direct) = (served(&proxy), server.client());
    for _ in 0..50 {
        direct.call_with(&[b"PUBLISH", b"news", &[0; 100_000]]);
        assert_eq!(
            client.call_with(&[b"SET", b"k", &[0; 200_000]]),
            OK.as_bytes()
        );
    }
}

#[test]
fn wide_requests_to_a_cluster_are_all_answered_within_the_limit() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &["--max-total-buffer", "32MiB"]);
    let keys = (0..16_000).map(|key| key.to_string());
    let request = encode(&["MGET".into()].into_iter().chain(keys).collect::<Vec<_>>());
    thread::scope(|scope| {
        for _ in 0..150 {
            let (mut client, request) = (proxy.client(), &request);
            scope.spawn(move || {
                client.write(request);
                assert!(client.reply().starts_with(b"*16000\r\n"));
            });
        }
    });
    assert!(proxy.process.memory("VmHWM") < 96 * MIB);
}

#[test]
fn large_values_for_a_cluster_wait_their_turn() {
    let cluster = Cluster::redis(0, &[]);
    let (proxy, value) = (
        cluster_proxy(&cluster, &["--max-total-buffer", "32MiB"]),
        vec![0; 4 << 20],
    );
    // A paused node goes on reading, so the requests are then held by links rather than by clients.
    for pause in [0, 1500] {
        for node in &cluster.nodes {
            assert_eq!(
                node.client().call(&format!("CLIENT PAUSE {pause} WRITE")),
                OK
            );
        }
        thread::scope(|scope| {
            for number in 0..80 {
                let (mut client, value) = (proxy.client(), &value);
                scope.spawn(move || {
                    assert_eq!(
                        client.call_with(&[b"SET", &[number % 8], value]),
                        OK.as_bytes()
                    )
                });
            }
        });
        assert!(proxy.process.memory("VmHWM") < 96 * MIB);
    }
}

#[test]
fn idle_links_give_way_at_our_limit_and_at_the_servers() {
    for (server_limit, users) in [("10000", 1500), ("20", 200)] {
        let server = Server::redis(&["--maxclients", server_limit]);
        let (proxy, mut direct) = (proxy(&server.url(), &[]), server.client());
        for user in 0..users {
            direct.call(&format!("ACL SETUSER u{user} on >p ~* +@all"));
            let replies = proxy
                .client()
                .call(&format!("AUTH u{user} p; WATCH k; UNWATCH; PING"));
            assert_eq!(replies, OK.repeat(3) + PONG, "user {user}");
        }
    }
}

#[test]
fn a_crowd_with_one_wrong_password_is_told_so() {
    let server = Server::redis(&["--requirepass", "right"]);
    let proxy = proxy(&server.url(), &[]);
    let mut crowd: Vec<_> = (0..4000).map(|_| proxy.client()).collect();
    crowd
        .iter_mut()
        .for_each(|client| client.send("AUTH wrong"));
    assert_eq!(proxy.client().call("AUTH right; PING"), [OK, PONG].concat());
    crowd
        .iter_mut()
        .for_each(|client| assert!(client.text().starts_with("-WRONGPASS")));
}

#[test]
fn small_unfinished_requests_at_the_limit_hold_nobody_up() {
    let server = Server::redis(&[]);
    let proxy = proxy(
        &server.url(),
        &["--max-total-buffer", "2MiB", "--metrics", ":0"],
    );
    let request = encode(&[&b"SET"[..], b"k", &[0; 100_000]]);
    let mut idlers: Vec<_> = (0..40).map(|_| served(&proxy)).collect();
    idlers
        .iter_mut()
        .for_each(|client| client.write(&request[..60_000]));
    eventually("the limit is passed", || {
        metric(&proxy, "buffered_bytes") > 2.1e6
    });
    assert_eq!(
        proxy.client().call_with(&[b"SET", b"k", &[0; 20_000]]),
        OK.as_bytes()
    );

    let (mut blocked, mut direct) = (proxy.client(), server.client());
    blocked.send(&format!("BLPOP q 0; SET k {}", "x".repeat(20_000)));
    eventually("it blocks", || direct.info("blocked_clients") == 1);
    drop(blocked);
    eventually("it has gone", || direct.info("blocked_clients") == 0);
}
