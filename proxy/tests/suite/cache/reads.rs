//! Which reads are cached, and what they give.

use std::io::Read;
use std::time::{Duration, Instant};

use rdmux_testkit::Cluster;

use super::*;
use crate::rig::Chain;

on_servers!(
    each_hit_is_the_servers_reply_byte_for_byte,
    a_write_that_goes_round_the_proxy_is_seen_at_once,
    a_pipelines_reads_and_writes_keep_their_order,
    other_reads_and_transactions_go_to_the_server,
    entries_belong_to_one_user_and_database,
    with_staleness_a_hit_needs_no_server_and_is_never_too_old
);

const DATA: &str =
    "SET s text; RPUSH l a b c; SADD t 1 2; HSET h f 1 g 2; ZADD z 1 a 2.5 b inf c 0.1 d 1e300 e";

const READS: &str = "GET s; STRLEN s; MGET s none l; EXISTS s none s; LINDEX l 1; LINDEX l 9; LLEN l; LRANGE l 0 -1; \
    SCARD t; SISMEMBER t 1; SMEMBERS t; SMISMEMBER t 1 3; HGET h f; HGET h x; HMGET h f x; HEXISTS h g; HKEYS h; \
    HGETALL h; ZCARD z; ZCOUNT z 0 2; ZSCORE z b; ZSCORE z x; ZMSCORE z c x d e; ZRANK z b; ZREVRANK z x; \
    ZRANGE z 0 -1; ZRANGE z 0 -1 WITHSCORES; ZREVRANGE z 0 1 WITHSCORES; ZRANGEBYSCORE z 0 2 WITHSCORES; \
    ZREVRANGEBYSCORE z 2 0";

fn each_hit_is_the_servers_reply_byte_for_byte(start: Start) {
    let server = start(&[]);
    let proxy = caching_proxy(&server.url(), &[]);
    server.client().call(DATA);
    // The second database lacks every key.
    for setup in ["PING", "HELLO 3", "SELECT 1", "HELLO 3; SELECT 1"] {
        let (mut client, mut direct) = (proxy.client(), server.client());
        client.call(setup);
        direct.call(setup);
        for read in READS.split("; ") {
            assert_eq!(
                warm(&proxy, &mut client, read),
                direct.call(read),
                "{setup}; {read}"
            );
        }
        for read in [
            "GET l",
            "LRANGE l x y",
            "ZRANK z x WITHSCORE",
            "HLEN h",
            "HVALS h",
        ] {
            for _ in 0..5 {
                assert_eq!(client.call(read), direct.call(read), "{setup}; {read}");
            }
        }
    }
}

fn a_write_that_goes_round_the_proxy_is_seen_at_once(start: Start) {
    let server = start(&[]);
    check_exact(
        &caching_proxy(&server.url(), &["--threads", "2"]),
        &server,
        300,
    );
}

#[test]
fn it_is_exact_through_the_gateway_and_in_a_cluster() {
    let chain = Chain::new(&[&["--cache", "8MiB"], &METRICS[..]].concat());
    check_exact(&chain.proxy, &chain.server, 200);
    let cluster = Cluster::redis(0, &[]);
    check_exact(
        &caching_proxy(&cluster.nodes[1].url(), &["--cluster"]),
        &cluster.nodes[0],
        200,
    );
}

fn a_pipelines_reads_and_writes_keep_their_order(start: Start) {
    let server = start(&[]);
    for staleness in ["0", "500ms"] {
        let proxy = caching_proxy(&server.url(), &["--cache-staleness", staleness]);
        let mut client = proxy.client();
        for _ in 0..20 {
            client.call("SET k old");
            assert_eq!(warm(&proxy, &mut client, "GET k"), OLD);
            assert_eq!(
                client.call("GET k; SET k new; GET k"),
                [OLD, OK, NEW].concat()
            );
            assert_eq!(client.call("GET k"), NEW);
        }
    }
}

fn other_reads_and_transactions_go_to_the_server(start: Start) {
    let server = start(&[]);
    let proxy = caching_proxy(&server.url(), &[]);
    let mut client = proxy.client();
    client.call("SET k old; XADD x * f v; RPUSH l 1");
    for requests in [
        "XRANGE x - +",
        "SORT_RO l BY w_*",
        "EVAL_RO return(1) 1 k",
        "TTL k",
        "MULTI; GET k; EXEC",
        "WATCH k; GET k; UNWATCH",
    ] {
        warm(&proxy, &mut client, "GET k");
        let before = hits(&proxy);
        for _ in 0..10 {
            client.call(requests);
            requests.split("; ").for_each(|it| drop(client.call(it)));
        }
        assert_eq!(hits(&proxy), before, "{requests}");
    }
}

fn entries_belong_to_one_user_and_database(start: Start) {
    let server = start(&[]);
    let proxy = caching_proxy(&server.url(), &["--cache-staleness", "500ms"]);
    server
        .client()
        .call("SET k old; ACL SETUSER narrow on >pw ~other +@all; SELECT 1; SET k new");
    let [mut first, mut second, mut narrow] = [(); 3].map(|()| proxy.client());
    second.call("SELECT 1");
    narrow.call("AUTH narrow pw");
    for _ in 0..5 {
        assert_eq!(warm(&proxy, &mut first, "GET k"), OLD);
        assert_eq!(warm(&proxy, &mut second, "GET k"), NEW);
        assert!(narrow.call("GET k").starts_with("-NOPERM"));
    }
}

fn with_staleness_a_hit_needs_no_server_and_is_never_too_old(start: Start) {
    const STALENESS: Duration = Duration::from_millis(300);
    let server = start(&[]);
    let proxy = caching_proxy(&server.url(), &["--cache-staleness", "300ms"]);
    server.client().call("SET k old");
    eventually("a paused server's value is served", || {
        let mut client = proxy.client();
        warm(&proxy, &mut client, "GET k");
        server.process.pause();
        let (paused, mut answers) = (Instant::now(), 0);
        client
            .socket()
            .set_read_timeout(Some(3 * STALENESS))
            .unwrap();
        loop {
            let sent = Instant::now();
            client.send("GET k");
            if client.socket().read_exact(&mut [0; OLD.len()]).is_err() {
                break;
            }
            assert!(sent < paused + STALENESS);
            answers += 1;
        }
        server.process.resume();
        answers > 0
    });
}

#[test]
fn keys_that_are_read_once_are_not_tracked_and_only_one_link_tracks() {
    let server = redis(&[]);
    let proxy = caching_proxy(&server.url(), &["--links", "3"]);
    let (mut client, mut direct) = (proxy.client(), server.client());
    warm(&proxy, &mut client, "GET k");
    (0..500).for_each(|it| assert_eq!(client.call(&format!("GET {it}")), NIL));
    assert_eq!(direct.info("tracking_total_keys"), 1);
    assert_eq!(direct.info("tracking_clients"), 1);
}
