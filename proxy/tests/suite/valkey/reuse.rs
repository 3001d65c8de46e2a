//! Clients that come and go leave Valkey with the descriptors that it had.

use rdmux_testkit::{Cluster, Server, eventually, noise};

use super::*;
use crate::operations::METRICS;
use crate::verbs::is_on_software_card;

/// Runs `churn`, and checks that the servers are left with no more descriptors than `links` take.
fn check_descriptors(servers: &[Server], links: usize, churn: impl FnOnce()) {
    let descriptors = || {
        servers
            .iter()
            .map(|it| it.process.descriptors())
            .collect::<Vec<_>>()
    };
    let (before, each) = (descriptors(), if is_on_software_card() { 3 } else { 1 });
    churn();
    eventually("few are left", || {
        descriptors()
            .iter()
            .zip(&before)
            .all(|(now, before)| *now <= before + each * links)
    });
    servers.iter().for_each(assert_unharmed);
}

fn subscribe_and_leave(proxy: &Rdmux) {
    for round in 0..200 {
        let mut client = proxy.client();
        // A link that was reused would have the earlier subscriptions, if it had not been reset.
        assert!(
            client
                .call(&format!("SUBSCRIBE c{round}"))
                .ends_with(":1\r\n")
        );
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn short_lived_subscribers_leak_nothing_in_a_cluster() {
    let cluster = Cluster::valkey();
    let proxy = proxy(&cluster.nodes[0].rdma_url(), &["--cluster"]);
    check_descriptors(&cluster.nodes, 8, || subscribe_and_leave(&proxy));
}

#[test]
#[ignore = "needs an RDMA device"]
fn short_lived_subscribers_reuse_rdma_links() {
    let unlimited = || Server::valkey_unlimited(&[]);
    for (valkey, flags) in [
        (valkey_without_tcp(&[]), DEDICATED.to_vec()),
        (valkey_without_tcp(&[]), Vec::new()),
        (unlimited(), [DEDICATED, UNLIMITED].concat()),
        (unlimited(), UNLIMITED.to_vec()),
    ] {
        let proxy = proxy(&valkey.rdma_url(), &[&flags[..], &METRICS].concat());
        check_descriptors(&[valkey], 12, || subscribe_and_leave(&proxy));
        assert_eq!(metric(&proxy, "overflow_links_total"), 0.0);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_reused_link_has_nothing_of_its_last_client() {
    let valkey = valkey_without_tcp(&["--requirepass", "secret"]);
    let proxy = proxy(&valkey.rdma_url(), &[DEDICATED, &METRICS].concat());
    let mut first = logged_in(&proxy, Some("secret"));
    let hello = first.call("HELLO 3 SETNAME first; CLIENT SETINFO LIB-NAME old; SELECT 2; WATCH k");
    first.send("SET k v; PING");
    drop(first);
    eventually("its link is parked", || {
        links(&proxy, "rdma", "spare") == 1.0
    });
    let mut second = proxy.client();
    assert!(second.call("PING").starts_with("-NOAUTH"));
    let info = second.call("AUTH secret; CLIENT INFO");
    let id = info.split_once("id=").unwrap().1.split(' ').next().unwrap();
    assert!(
        hello.contains(&format!("id\r\n:{id}\r\n")),
        "{hello} {info}"
    );
    for field in [
        " name= ",
        " db=0 ",
        " flags=N ",
        " watch=0 ",
        " resp=2 ",
        " lib-name= ",
    ] {
        assert!(info.contains(field), "{info}");
    }
    logged_in(&proxy, Some("secret")).call("MULTI; SET half done");
    eventually("its link is parked again", || {
        links(&proxy, "rdma", "spare") == 1.0
    });
    let replies = logged_in(&proxy, Some("secret")).call("EXEC; EXISTS half");
    assert_eq!(replies, "-ERR EXEC without MULTI\r\n:0\r\n");
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_link_that_was_sent_anothers_invalidations_is_not_reused() {
    const LISTENS: &str = "HELLO 3; SUBSCRIBE __redis__:invalidate";
    for (flags, greeting) in [
        (&[][..], "HELLO 3"),
        (&[], "HELLO 3; SUBSCRIBE news"),
        (&[], LISTENS),
        (DEDICATED, LISTENS),
    ] {
        let valkey = Server::valkey_unlimited(&[]);
        let proxy = proxy(&valkey.rdma_url(), &[flags, UNLIMITED].concat());
        let (mut listener, mut reader) = (proxy.client(), proxy.client());
        let hello = listener.call(greeting);
        let id = hello
            .split_once("id\r\n:")
            .unwrap()
            .1
            .lines()
            .next()
            .unwrap();
        let replies = reader.call(&format!("HELLO 3; CLIENT TRACKING ON REDIRECT {id}; GET k"));
        assert!(replies.ends_with("+OK\r\n_\r\n"), "{replies}");
        let target = reader.call("CLIENT GETREDIR");
        let list = format!("CLIENT LIST ID {}", target[1..].trim());
        drop(listener);
        eventually("its link ends", || {
            !valkey.client().call(&list).contains("id=")
        });
        valkey.client().call("SET k v");
        assert!(
            reader.text().contains("tracking-redir-broken"),
            "{greeting}"
        );
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_link_to_a_named_host_is_reset_before_it_is_reused() {
    let valkey = valkey_without_tcp(&[]);
    // The resolver takes an address in this form, but rdmux must ask it, as for a name.
    let number = u32::from(
        rdmux_testkit::rdma_host()
            .parse::<std::net::Ipv4Addr>()
            .unwrap(),
    );
    let proxy = proxy(&format!("rdma://{number}:{}", valkey.port), DEDICATED);
    for round in 0..300 {
        let reply = proxy.client().call(&format!("INCRBY n{round} {round}"));
        assert_eq!(reply, format!(":{round}\r\n"));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn clients_whose_links_cannot_be_reused_soon_go_by_tcp() {
    for flags in [[DEDICATED, UNLIMITED].concat(), UNLIMITED.to_vec()] {
        let valkey = Server::valkey_unlimited(&[]);
        let (proxy, mut direct) = (proxy(&valkey.rdma_url(), &flags), valkey.client());
        check_descriptors(&[valkey], 14, || {
            for _ in 0..100 {
                let mut client = proxy.client();
                client.send("BLPOP q 0");
                eventually("it blocks", || direct.info("blocked_clients") == 1);
                drop(client);
                eventually("it has gone", || direct.info("blocked_clients") == 0);
            }
        });
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_thousand_rounds_of_everything_leave_valkey_as_it_was() {
    let valkey = Server::valkey(&[]);
    let proxy = proxy(
        &valkey.rdma_url(),
        &["--metrics", ":0", "--spare-timeout", "1s"],
    );
    let (mut direct, large) = (valkey.client(), noise(1 << 20));
    check_descriptors(&[valkey], 8, || {
        for round in 0..1000 {
            let mut client = proxy.client();
            match round % 5 {
                0 => assert_eq!(
                    client.call(&format!("SELECT {}; EVAL return(1) 0", round % 7)),
                    "+OK\r\n:1\r\n"
                ),
                1 => {
                    client.send("BLPOP q 0");
                    eventually("it blocks", || direct.info("blocked_clients") == 1);
                }
                2 => assert!(
                    client
                        .call("CLIENT SETNAME n; CLIENT ID")
                        .starts_with("+OK\r\n:")
                ),
                3 => assert!(client.call("SUBSCRIBE c").starts_with("*3")),
                _ if round % 50 == 4 => {
                    assert_eq!(client.call_with(&[b"SET", b"k", &large]), OK.as_bytes())
                }
                _ => assert_eq!(client.call("WATCH k; UNWATCH"), OK.repeat(2)),
            }
            if round % 500 == 499 {
                drop(client);
                eventually("idle links are parked", || {
                    links(&proxy, "rdma", "shared") + links(&proxy, "tcp", "shared") == 0.0
                });
            }
        }
    });
}
