//! Replies that are put together from those of every shard.

use std::collections::BTreeSet;

use rdmux_testkit::{Cluster, eventually};

use super::*;
use crate::operations::{METRICS, get, metric, status};
use crate::rig::*;

#[test]
fn info_and_the_slow_log_speak_for_the_whole_cluster() {
    let cluster = Cluster::redis(0, &["--slowlog-log-slower-than", "0"]);
    let proxy = cluster_proxy(&cluster, &[]);
    for protocol in [2, 3] {
        let mut client = proxy.client();
        client.call(&format!("HELLO {protocol}; FLUSHALL; CONFIG RESETSTAT"));
        let writes = (0..300).map(|n| format!("SET {}{n} 1", TAGS[n % 3]));
        client.call(&writes.collect::<Vec<_>>().join(";"));
        for request in ["INFO keyspace", "INFO", "INFO everything"] {
            assert!(
                client.call(request).contains("db0:keys=300,expires=0,"),
                "{request}"
            );
        }
        assert!(
            client
                .call("INFO commandstats")
                .contains("cmdstat_set:calls=300,")
        );

        client.call("SLOWLOG RESET; GET {a}slow; GET {b}slow; GET {c}slow");
        let log = client.call("SLOWLOG GET -1");
        assert!(
            TAGS.iter().all(|tag| log.contains(&format!("{tag}slow"))),
            "{log}"
        );
        assert!(client.call("SLOWLOG GET 2").starts_with("*2\r\n"));
    }
}

#[test]
fn a_scans_cursors_fit_in_a_double_however_large_a_slot_is() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &[]);
    assert_eq!(
        cluster.nodes[2].client().call("DEBUG POPULATE 300000 {a}"),
        OK
    );
    let (mut client, mut seen, mut cursor) = (proxy.client(), BTreeSet::new(), 0_u64);
    loop {
        let reply = client.call(&format!("SCAN {cursor} COUNT 5000"));
        seen.extend(
            reply
                .lines()
                .filter(|it| it.starts_with('{'))
                .map(String::from),
        );
        cursor = reply.lines().nth(2).unwrap().parse().unwrap();
        assert!(cursor < 1 << 53, "{cursor}");
        if cursor == 0 {
            break assert_eq!(seen.len(), 300_000);
        }
    }
}

fn check_dead_shard(coverage: &str, expected: (u16, u16), is_ready: bool) {
    let flags = [
        "--cluster-node-timeout",
        "1000",
        "--cluster-require-full-coverage",
        coverage,
    ];
    let mut cluster = Cluster::redis(0, &flags);
    let proxy = cluster_proxy(&cluster, &METRICS);
    let mut client = served(&proxy);
    assert_eq!(
        (get(&proxy, "/readyz").0, metric(&proxy, "unserved_slots")),
        (200, 0.0)
    );

    // It is the home node, and nobody is using it.
    cluster.nodes[0].process.kill();
    let (first, last) = expected;
    eventually("the operator is told", || {
        status(&proxy)["unserved_slots"] == serde_json::json!([[first, last]])
    });
    assert_eq!(
        metric(&proxy, "unserved_slots"),
        f64::from(last - first + 1)
    );
    assert_eq!(
        metric(
            &proxy,
            &format!("unserved_slot_range{{slots=\"{first}-{last}\"}}")
        ),
        1.0
    );
    assert_eq!(get(&proxy, "/readyz").0 == 200, is_ready);
    assert!(client.call("GET {b}").starts_with('-'));
    assert_eq!(client.call("GET {a}").starts_with('-'), !is_ready);
    assert_eq!(
        metric(&proxy, "unserved_requests_total"),
        if is_ready { 1.0 } else { 2.0 }
    );
    // A total that lacks a shard would be wrong.
    assert!(client.call("INFO keyspace").starts_with("-CLUSTERDOWN"));

    cluster.nodes[1..]
        .iter_mut()
        .for_each(|it| it.process.kill());
    eventually("no slot is served", || get(&proxy, "/readyz").0 == 503);
}

#[test]
fn a_dead_shard_is_reported_and_leaves_the_proxy_ready() {
    check_dead_shard("no", (0, 5460), true);
}

#[test]
fn a_cluster_that_is_down_for_want_of_a_shard_leaves_the_proxy_unready() {
    check_dead_shard("yes", (0, 16383), false);
}
