//! Client ids, `CLIENT LIST` and client-side caching in a cluster.

use std::collections::BTreeSet;

use rdmux_testkit::{Cluster, eventually};

use super::resharding::move_slot;
use super::*;
use crate::rig::*;

const INVALIDATE_ALL: &str = ">2\r\n$10\r\ninvalidate\r\n_\r\n";

fn invalidation(key: &str) -> String {
    format!(
        ">2\r\n$10\r\ninvalidate\r\n*1\r\n${}\r\n{key}\r\n",
        key.len()
    )
}

fn id_of(client: &mut Client) -> String {
    let reply = client.call("CLIENT ID");
    reply.strip_prefix(':').expect(&reply).trim_end().into()
}

fn tracker(proxy: &Rdmux, options: &str) -> Client {
    let mut client = proxy.client();
    client.call("HELLO 3");
    assert_eq!(client.call(&format!("CLIENT TRACKING ON {options}")), OK);
    client
}

fn check_all(cluster: &Cluster) {
    let proxy = cluster_proxy(cluster, &["--threads", "2"]);
    clients_are_listed_unblocked_and_killed(&proxy, cluster);
    every_primary_invalidates(&proxy);
    caching_is_for_one_command(&proxy);
    a_mode_is_set_on_every_primary(&proxy, cluster);
    invalidations_are_redirected(&proxy);
    an_invalidation_waits_for_the_value_that_it_is_about(&proxy, cluster);
    a_pinned_clients_watch_holds(&proxy);
    a_cache_is_emptied_when_a_slot_moves(&proxy, cluster);
}

#[test]
fn a_client_can_have_an_id_and_a_cache_on_redis() {
    check_all(&Cluster::redis(0, &[]));
}

#[test]
#[ignore = "needs Valkey"]
fn a_client_can_have_an_id_and_a_cache_on_valkey() {
    check_all(&Cluster::of(valkey));
}

fn clients_are_listed_unblocked_and_killed(proxy: &Rdmux, cluster: &Cluster) {
    let [mut worker, mut known, mut admin] = [(); 3].map(|()| proxy.client());
    assert_eq!(worker.call("CLIENT SETNAME worker"), OK);
    worker.send("BLPOP {a}jobs 0");
    let id = id_of(&mut known);
    assert_eq!(
        known.call("CLIENT SETNAME known; CLIENT ID"),
        format!("+OK\r\n:{id}\r\n")
    );
    assert!(known.call("CLIENT INFO").contains(&format!("id={id} ")));
    known.send("BLPOP {c}jobs 0");
    eventually("both block", || admin.info("blocked_clients") == 2);

    let list = admin.call("CLIENT LIST");
    assert_eq!(
        [" name=worker ", " name=known "].map(|it| list.matches(it).count()),
        [1, 1],
        "{list}"
    );
    let ids: Vec<_> = list
        .lines()
        .filter_map(|it| it.strip_prefix("id=")?.split(' ').next())
        .collect();
    assert_eq!(
        ids.len(),
        ids.iter().collect::<BTreeSet<_>>().len(),
        "{list}"
    );
    for node in &cluster.nodes {
        assert!(
            list.contains(&format!("laddr=127.0.0.1:{} ", node.port)),
            "{list}"
        );
    }
    let line = admin.call(&format!("CLIENT LIST ID {id}"));
    assert!(
        line.matches(" name=").count() == 1 && line.contains(" name=known "),
        "{line}"
    );

    assert_eq!(admin.call(&format!("CLIENT UNBLOCK {id}")), ":1\r\n");
    assert_eq!(known.text(), "*-1\r\n");
    assert_eq!(admin.call(&format!("CLIENT KILL ID {id}")), ":1\r\n");
    assert_eq!(known.rest(), "");
    assert!(
        admin
            .call("CLIENT KILL 192.0.2.1:1; CLIENT KILL ID x")
            .starts_with("-ERR No such client")
    );
    assert_eq!(admin.call("RPUSH {a}jobs job"), ":1\r\n");
    assert!(worker.text().ends_with("job\r\n"));
}

/// The first primary judges `CLIENT CACHING`, and must not apply it to the next command that it gets.
fn caching_is_for_one_command(proxy: &Rdmux) {
    let mut chooser = tracker(proxy, "OPTIN");
    chooser.call("CLIENT CACHING yes; GET {a}chosen; GET {b}other");
    assert_eq!(proxy.client().call("SET {b}other v"), OK);
    assert_eq!(chooser.call("EXISTS {b}other"), ":1\r\n");
}

fn a_mode_is_set_on_every_primary(proxy: &Rdmux, cluster: &Cluster) {
    let mut client = proxy.client();
    assert_eq!(client.call("CLIENT NO-EVICT ON"), OK);
    for node in &cluster.nodes {
        assert!(node.client().call("CLIENT LIST").contains(" flags=e "));
    }
}

fn every_primary_invalidates(proxy: &Rdmux) {
    let mut writer = proxy.client();
    let mut plain = tracker(proxy, "");
    let mut chooser = tracker(proxy, "OPTIN");
    let mut listener = tracker(proxy, "BCAST PREFIX redirect PREFIX {");
    for tag in TAGS {
        assert_eq!(plain.call(&format!("GET {tag}1")), "_\r\n");
        chooser.call(&format!(
            "CLIENT CACHING yes; GET {tag}2; GET {{b}}1; GET {tag}1; CLIENT CACHING yes; MULTI; GET {tag}3; EXEC"
        ));
        for n in 1..=3 {
            assert_eq!(writer.call(&format!("SET {tag}{n} v")), OK);
            let hearers = [
                &mut listener,
                if n == 1 { &mut plain } else { &mut chooser },
            ];
            for client in hearers {
                assert_eq!(client.text(), invalidation(&format!("{tag}{n}")));
            }
        }
    }
    assert!(
        plain
            .call("CLIENT CACHING yes")
            .starts_with("-ERR CLIENT CACHING")
    );
    assert_eq!(
        plain.call("CLIENT GETREDIR; CLIENT TRACKING OFF; CLIENT GETREDIR"),
        ":0\r\n+OK\r\n:-1\r\n"
    );
    assert_eq!(
        listener.call("RESET; SET {a}1 w; CLIENT GETREDIR"),
        "+RESET\r\n+OK\r\n:-1\r\n"
    );
}

/// The two clients are on different workers.
fn invalidations_are_redirected(proxy: &Rdmux) {
    let (mut hearer, mut reader) = (proxy.client(), proxy.client());
    let id = id_of(&mut hearer);
    hearer.call("SUBSCRIBE __redis__:invalidate");
    assert!(
        reader
            .call("CLIENT TRACKING ON REDIRECT 12345678")
            .contains("does not exist")
    );
    let replies = reader.call(&format!(
        "CLIENT TRACKING ON REDIRECT {id}; CLIENT GETREDIR"
    ));
    assert_eq!(replies, format!("+OK\r\n:{id}\r\n"));
    assert!(
        reader
            .call("CLIENT TRACKINGINFO")
            .contains(&format!("redirect\r\n:{id}\r\n"))
    );
    for tag in TAGS {
        reader.call(&format!("GET {tag}r; SET {tag}r v"));
        assert!(
            hearer
                .text()
                .ends_with(&format!("__redis__:invalidate\r\n*1\r\n$4\r\n{tag}r\r\n"))
        );
    }
}

fn an_invalidation_waits_for_the_value_that_it_is_about(proxy: &Rdmux, cluster: &Cluster) {
    let (mut client, mut direct) = (tracker(proxy, ""), cluster.nodes[2].client());
    let mut witness = tracker(proxy, "BCAST");
    cluster.nodes[1].process.pause();
    let misses = direct.info("keyspace_misses");
    client.send("GET {c}late; GET {a}late");
    eventually("the second has run", || {
        direct.info("keyspace_misses") > misses
    });
    assert_eq!(direct.call("SET {a}late v"), OK);
    assert_eq!(witness.text(), invalidation("{a}late"));
    cluster.nodes[1].process.resume();
    assert_eq!(
        [(); 3].map(|()| client.text()),
        ["_\r\n", "_\r\n", &invalidation("{a}late")]
    );
}

/// Its other requests share the link on which the key is watched, and no `EXEC` may go there meanwhile.
fn a_pinned_clients_watch_holds(proxy: &Rdmux) {
    let (mut client, mut other) = (proxy.client(), proxy.client());
    id_of(&mut client);
    for tag in TAGS {
        client.call(&format!(
            "WATCH {tag}w; GET {tag}x; GET {tag}y; GET {tag}z; MULTI"
        ));
        assert_eq!(other.call(&format!("SET {tag}w theirs")), OK);
        assert_eq!(
            client.call(&format!("SET {tag}w mine; EXEC")),
            "+QUEUED\r\n*-1\r\n"
        );
        let replies = client.call(&format!("WATCH {tag}w; MULTI; DEL {tag}w; EXEC"));
        assert!(replies.ends_with("*1\r\n:1\r\n"), "{replies}");
    }
}

fn a_cache_is_emptied_when_a_slot_moves(proxy: &Rdmux, cluster: &Cluster) {
    proxy.client().call("FLUSHALL");
    let (mut client, mut bystander) = (tracker(proxy, ""), proxy.client());
    bystander.call("HELLO 3; CLIENT ID");
    assert_eq!(client.call("GET {a}missing"), "_\r\n");
    move_slot(cluster, SLOTS[2], 2, 0, || {});
    assert_eq!(client.text(), INVALIDATE_ALL);
    assert_eq!(bystander.call("PING"), PONG);
}

#[test]
fn a_client_with_a_cache_is_closed_by_a_failover() {
    let cluster = Cluster::redis(3, &[]);
    let proxy = cluster_proxy(&cluster, &[]);
    let (mut client, mut plain) = (tracker(&proxy, ""), served(&proxy));
    cluster.promote(5);
    assert_eq!(client.rest(), "");
    let mut client = tracker(&proxy, "");
    assert_eq!(client.call("GET {a}"), "_\r\n");
    assert_eq!(plain.call("SET {a} v"), OK);
    assert_eq!(client.text(), invalidation("{a}"));
}
