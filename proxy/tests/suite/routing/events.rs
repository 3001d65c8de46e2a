//! Keyspace events in a cluster, and subscribers that log in again.

use rdmux_testkit::{Cluster, eventually};

use super::*;
use crate::rig::*;

fn check_events(flags: &[&str]) {
    let cluster = Cluster::redis(3, &["--notify-keyspace-events", "E$"]);
    let proxy = cluster_proxy(&cluster, flags);
    let mut writer = served(&proxy);
    let orders = [
        "SUBSCRIBE __keyevent@0__:set",
        "PSUBSCRIBE __key*__:*",
        "PSUBSCRIBE *",
    ];
    let mut subscribers = orders.map(|order| {
        let mut subscriber = proxy.client();
        assert!(subscriber.call(order).ends_with(":1\r\n"));
        subscriber
    });
    for tag in TAGS {
        assert_eq!(writer.call(&format!("SET {tag} 1")), OK);
        for subscriber in &mut subscribers {
            assert!(
                subscriber
                    .text()
                    .ends_with(&format!("__:set\r\n$3\r\n{tag}\r\n"))
            );
        }
    }
    // What a client publishes reaches every node, and must still come once.
    for (node, text) in [(1, "one"), (2, "two"), (0, "end")] {
        cluster.nodes[node]
            .client()
            .call(&format!("PUBLISH __keyboard {text}"));
        assert!(subscribers[2].text().ends_with(&format!("{text}\r\n")));
    }
    assert!(
        subscribers[2]
            .call("PUNSUBSCRIBE")
            .starts_with("*3\r\n$12\r\npunsubscribe")
    );
    assert_eq!(subscribers[2].call("PING"), PONG);

    // If one primary refuses, the others are left as they were.
    assert_eq!(
        writer.call("ACL SETUSER app on >pw +@all ~* allchannels"),
        OK
    );
    cluster.nodes[1]
        .client()
        .call("ACL SETUSER app resetchannels");
    let mut refused = proxy.client();
    let replies =
        refused.call("AUTH app pw; CLIENT ID; SUBSCRIBE __keyspace@0__:k; GET {a}; GET {c}");
    assert!(
        replies.contains("-NOPERM") && replies.ends_with("$1\r\n1\r\n$1\r\n1\r\n"),
        "{replies}"
    );
    assert!(
        writer
            .call("PUBSUB NUMSUB __keyspace@0__:k")
            .ends_with(":0\r\n")
    );

    // A new primary has no subscription, so the subscriber must learn of the gap.
    let mut plain = proxy.client();
    plain.call("SUBSCRIBE news");
    cluster.promote(5);
    assert_eq!(subscribers[0].rest(), "");
    let mut subscriber = proxy.client();
    subscriber.call(orders[0]);
    eventually("writes work", || writer.call("SET {a} 2") == OK);
    assert!(subscriber.text().ends_with("{a}\r\n"));
    writer.call("PUBLISH news still");
    assert!(plain.text().ends_with("still\r\n"));
}

#[test]
fn events_come_once_from_every_primary() {
    check_events(&[]);
}

#[test]
fn events_come_once_from_every_primary_when_subscriptions_are_shared() {
    check_events(&["--share-subscriptions"]);
}

#[test]
fn a_subscriber_renews_its_login_and_changes_its_protocol() {
    let cluster = Cluster::redis(0, &[]);
    for flags in [&[][..], &["--share-subscriptions"]] {
        let proxy = cluster_proxy(&cluster, flags);
        let (mut admin, mut subscriber) = (proxy.client(), proxy.client());
        assert_eq!(
            admin.call("ACL SETUSER app reset on >old +@all ~* &c &{a}"),
            OK
        );
        subscriber.call("HELLO 3 AUTH app old; SUBSCRIBE c; SSUBSCRIBE {a}");
        assert_eq!(admin.call("ACL SETUSER app >new <old"), OK);
        assert!(subscriber.call("AUTH app wrong").starts_with("-WRONGPASS"));
        assert_eq!(subscriber.call("AUTH app new; GET {c}"), "+OK\r\n_\r\n");
        assert!(subscriber.call("SUBSCRIBE d").starts_with("-NOPERM"));
        admin.call("SPUBLISH {a} 1");
        assert!(subscriber.text().starts_with(">3\r\n$8\r\nsmessage"));
        assert!(subscriber.call("HELLO 2").starts_with("*14\r\n"));
        admin.call("PUBLISH c 2");
        assert_eq!(
            subscriber.text(),
            "*3\r\n$7\r\nmessage\r\n$1\r\nc\r\n$1\r\n2\r\n"
        );
        assert_eq!(subscriber.call("PING"), "*2\r\n$4\r\npong\r\n$0\r\n\r\n");
    }
}

#[test]
fn a_large_message_is_not_held_for_each_of_its_subscribers() {
    let cluster = Cluster::redis(0, &["--client-output-buffer-limit", "pubsub 0 0 0"]);
    let proxy = cluster_proxy(&cluster, &["--max-total-buffer", "32MiB"]);
    let mut subscribers: Vec<_> = (0..100).map(|_| served(&proxy)).collect();
    subscribers
        .iter_mut()
        .for_each(|it| drop(it.call("SUBSCRIBE news")));
    let (mut publisher, message) = (served(&proxy), rdmux_testkit::noise(5_000_000));
    assert_eq!(
        publisher.call_with(&[b"PUBLISH", b"news", &message]),
        b":100\r\n"
    );
    assert_eq!(publisher.call("PUBLISH news last"), ":100\r\n");
    for subscriber in &mut subscribers {
        subscriber.send("PING");
        assert!(subscriber.reply().ends_with(&rdmux_testkit::bulk(&message)));
        assert!(subscriber.text().contains("last") && subscriber.text().contains("pong"));
    }
    // The process may use twice its buffers.
    assert!(proxy.process.memory("VmHWM") < 64 << 10);
}
