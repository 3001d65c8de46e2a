//! Slots on the move.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rdmux_testkit::{Cluster, eventually};

use super::*;
use crate::rig::*;
use crate::writers::Writers;

/// Moves a slot as `redis-cli --cluster reshard` does, a key at a time.
pub(crate) fn move_slot(
    cluster: &Cluster,
    slot: u16,
    from: usize,
    to: usize,
    mut between: impl FnMut(),
) {
    let (mut source, mut target) = (cluster.nodes[from].client(), cluster.nodes[to].client());
    assert_eq!(
        target.call(&format!(
            "CLUSTER SETSLOT {slot} IMPORTING {}",
            cluster.id(from)
        )),
        OK
    );
    assert_eq!(
        source.call(&format!(
            "CLUSTER SETSLOT {slot} MIGRATING {}",
            cluster.id(to)
        )),
        OK
    );
    while let Some(key) = source
        .call(&format!("CLUSTER GETKEYSINSLOT {slot} 1"))
        .lines()
        .nth(2)
    {
        between();
        let reply = source.call(&format!(
            "MIGRATE 127.0.0.1 {} {key} 0 60000",
            cluster.nodes[to].port
        ));
        assert!(reply.starts_with('+'), "{reply}");
    }
    for node in [to, from, 3 - from - to] {
        let order = format!("CLUSTER SETSLOT {slot} NODE {}", cluster.id(to));
        assert_eq!(cluster.nodes[node].client().call(&order), OK);
    }
}

#[test]
fn resharding_under_pipelined_writes_is_not_seen() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &["--split-writes"]);
    let writers = Writers::start(
        &proxy.url,
        &["", "HELLO 3"],
        &["{a}x", "{a}y", "{b}x", "elsewhere"],
    );
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        // A command on two keys is turned away while they are apart, and those on one are not. If one
        // of those got ahead, it would see the last round's value.
        let mixed = scope.spawn(|| {
            let mut client = proxy.client();
            for n in (100_000..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                let replies = client.call(&format!(
                    "MSET {{a}}1 {n} {{a}}2 {n} {{b}}1 {n}; INCR {{a}}1; DECR {{a}}2; \
                     MULTI; DECR {{a}}1; INCR {{a}}2; EXEC; RPUSH {{a}}q 1; BLPOP {{a}}q 1; \
                     EVAL return(redis.call('incr',KEYS[1])) 1 {{b}}1"
                ));
                let (more, less) = (n + 1, n - 1);
                let expected = format!("+OK :{more} :{less} +OK +QUEUED +QUEUED *2 :{n} :{n} :1 *2 $4 {{a}}q $1 1 :{more} ");
                assert_eq!(replies.replace("\r\n", " "), expected);
            }
        });
        for turn in 0..6 {
            for home in [0, 2] {
                let between = || writers.await_progress();
                move_slot(
                    &cluster,
                    SLOTS[home],
                    (home + turn) % 3,
                    (home + turn + 1) % 3,
                    between,
                );
            }
            if mixed.is_finished() {
                break;
            }
        }
        is_over.store(true, Ordering::Relaxed);
    });
    let record = writers.stop();
    assert_eq!(record.check(&mut proxy.client()), 0);
    assert_eq!((record.closes, record.errors), (0, vec![]));
    let errors: String = cluster
        .nodes
        .iter()
        .map(|node| node.client().call("INFO errorstats"))
        .collect();
    assert!(
        ["ASK", "MOVED", "TRYAGAIN"]
            .iter()
            .all(|kind| errors.contains(&format!("errorstat_{kind}:"))),
        "{errors}"
    );
}

#[test]
fn what_waits_on_a_slot_follows_it_or_is_told() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &["--split-writes"]);
    let [mut client, mut blocked, mut watcher, mut subscriber] = [(); 4].map(|()| served(&proxy));
    let pairs: String = (0..300)
        .map(|n| format!(" {{a}}{n} 1 {{b}}{n} 1"))
        .collect();
    assert_eq!(client.call(&format!("MSET {pairs}")), OK);
    blocked.send("BLPOP {a}queue 0");
    assert_eq!(
        watcher.call("WATCH {a}0; MULTI; INCR {a}0"),
        "+OK\r\n+OK\r\n+QUEUED\r\n"
    );
    subscriber.call("SSUBSCRIBE {a}news");
    eventually("it blocks", || {
        cluster.nodes[2].client().info("blocked_clients") == 1
    });

    // The slot moves from the node that the scan has yet to reach to the one that it has passed.
    let (mut seen, mut cursor) = (std::collections::BTreeSet::new(), "0".to_owned());
    for step in 0.. {
        let reply = client.call(&format!("SCAN {cursor} COUNT 10000"));
        seen.extend(
            reply
                .lines()
                .filter(|line| line.starts_with('{'))
                .map(String::from),
        );
        cursor = reply.lines().nth(2).unwrap().into();
        if step == 0 {
            move_slot(&cluster, SLOTS[2], 2, 0, || {});
        } else if cursor == "0" {
            break;
        }
        eventually("the proxy knows", || {
            proxy.process.output().contains("slots have moved")
        });
    }
    assert_eq!(seen.len(), 600);

    assert_eq!(watcher.call("EXEC; GET {a}0"), "*-1\r\n$1\r\n1\r\n");
    assert_eq!(client.call("RPUSH {a}queue job"), ":1\r\n");
    assert!(blocked.text().ends_with("job\r\n"));
    assert!(subscriber.text().contains("unsubscribe"));
    assert!(subscriber.call("SSUBSCRIBE {a}news").ends_with(":1\r\n"));

    // Each of two nodes sends the client to the other.
    let order = format!("CLUSTER SETSLOT {} MIGRATING {}", SLOTS[1], cluster.id(0));
    assert_eq!(cluster.nodes[1].client().call(&order), OK);
    let replies = client.call("SET {c} 1; GET {a}0");
    assert!(
        replies.starts_with("-ERR rdmux has not run this command")
            && replies.ends_with("\r\n1\r\n"),
        "{replies}"
    );
}

#[test]
fn a_primary_that_names_no_endpoint_is_followed() {
    let cluster = Cluster::redis(
        0,
        &["--cluster-preferred-endpoint-type", "unknown-endpoint"],
    );
    for (n, node) in cluster.nodes.iter().enumerate() {
        let order = format!("CONFIG SET cluster-announce-hostname node{n}");
        assert_eq!(node.client().call(&order), OK);
    }
    let proxy = cluster_proxy(&cluster, &[]);
    let mut client = served(&proxy);
    assert_eq!(client.call("SET {a}old 1"), OK);
    move_slot(&cluster, SLOTS[2], 2, 1, || {
        assert_eq!(client.call("INCR {a}new"), ":1\r\n");
    });
    assert_eq!(client.call("INCR {a}old; INCR {a}new"), ":2\r\n:2\r\n");
}

/// A slot's commands go as a few transactions, and not one by one.
#[test]
fn a_pipeline_on_one_tag_keeps_its_order_in_few_round_trips() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &[]);
    let (mut client, mut direct) = (served(&proxy), cluster.nodes[2].client());
    let step = |n| format!("RENAME {{a}}{n} {{a}}{}", n + 1);
    let pipeline = |steps: std::ops::Range<usize>| steps.map(step).collect::<Vec<_>>().join(";");
    assert_eq!(client.call("SET {a}0 baton"), OK);
    let before = direct.info("total_reads_processed");
    assert!(client.call(&pipeline(0..5000)) == OK.repeat(5000));
    let reads = direct.info("total_reads_processed") - before;
    assert!(reads < 500, "{reads}");

    // The proxy has yet to hear of the move.
    move_slot(&cluster, SLOTS[2], 2, 0, || {});
    assert!(client.call(&pipeline(5000..7000)) == OK.repeat(2000));

    // A user who may not run a transaction gets the same replies.
    assert_eq!(
        client.call("ACL SETUSER app on >pw +@all -multi ~*; AUTH app pw"),
        OK.repeat(2)
    );
    assert!(client.call(&pipeline(7000..7200)) == OK.repeat(200));
}
