//! A client learns that its server is down, restarted, replaced or demoted, as it would directly.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use rdmux_testkit::{Balancer, Cluster, Rdmux, Server, encode, eventually};

use crate::operations::status;
use crate::rig::*;
use crate::routing::cluster_proxy;

/// What a new client gets for one command before it is closed, or its reply.
fn ask(proxy: &Rdmux, command: &str) -> String {
    let mut client = proxy.client();
    client.send(command);
    String::from_utf8(client.try_reply().unwrap_or_default()).unwrap()
}

fn last_error(proxy: &Rdmux) -> String {
    status(proxy)["upstreams"][0]["last_error"].to_string()
}

#[test]
fn a_server_that_is_down_shows_as_a_close_in_every_mode() {
    for (flags, has_gateway) in [
        (&[][..], false),
        (&[], true),
        (DEDICATED, false),
        (DEDICATED, true),
    ] {
        let mut chain = Chain::new(flags);
        let plain = proxy(&chain.server.url(), flags);
        let (proxy, nearest) = if has_gateway {
            (&chain.proxy, &chain.gateway)
        } else {
            (&plain, &plain)
        };
        let [mut idle, mut blocked] = [(); 2].map(|()| served(proxy));
        blocked.send("BLPOP q 0");
        chain.server.process.kill();
        assert_eq!([idle.rest(), blocked.rest(), ask(proxy, "PING")], [""; 3]);
        assert!(last_error(nearest).contains("nothing is listening"));
        chain.server.restart();
        eventually("it serves", || is_serving(proxy));
    }
}

#[test]
fn a_client_whose_scripts_went_with_a_restart_is_closed_however_brief_that_was() {
    let mut server = Server::redis(&[]);
    let mut proxy = proxy(&server.url(), &[]);
    let mut client = proxy.client();
    assert_eq!(client.call("EVAL return(1) 0"), ":1\r\n");
    proxy.process.pause();
    server.restart();
    proxy.process.resume();
    assert_eq!(client.rest(), "");
    proxy.process.await_output("has restarted or been replaced");
    assert!(last_error(&proxy).contains("has restarted"));
}

#[test]
fn a_demoted_primary_is_left_once_its_address_leads_elsewhere() {
    for login in ["PING", "AUTH u p"] {
        let (old, new) = (Server::redis(&[]), Server::redis(&[]));
        for server in [&old, &new] {
            server.client().call("ACL SETUSER u on >p ~* +@all -info");
        }
        let address = Balancer::before(&old);
        let proxy = proxy(&address.url, &[]);
        let write = || {
            let mut client = proxy.client();
            client.send(&format!("{login}; SET k v"));
            client
                .try_reply()
                .and_then(|_| client.try_reply())
                .unwrap_or_default()
        };
        assert_eq!(write(), OK.as_bytes());
        old.client()
            .call(&format!("REPLICAOF 127.0.0.1 {}", new.port));
        assert!(write().starts_with(b"-READONLY"));
        eventually("it is shown", || last_error(&proxy).contains("READONLY"));
        address.switch_to(&new);
        eventually("writes work", || write() == OK.as_bytes());
        assert_eq!(new.client().call("EXISTS k"), ":1\r\n");
    }
}

#[test]
fn nobody_stays_behind_a_silent_server_that_a_balancer_has_left() {
    for has_newcomer in [true, false] {
        let (primary, backup) = (Server::redis(&[]), Server::redis(&[]));
        let address = Balancer::before(&primary);
        let mut proxy = proxy(&address.url, &[]);
        proxy.process.await_output("connected to");
        let mut old = served(&proxy);
        primary.process.pause();
        if has_newcomer {
            // Its lease opens on the server that hangs.
            old.send("BLPOP q 0");
            eventually("it opens", || address.connections() == 4);
            address.switch_to(&backup);
            assert_eq!(ask(&proxy, "WATCH k"), OK);
            proxy.process.await_output("has stopped answering");
        } else {
            old.send("INCR n");
            eventually("the first look has gone astray", || {
                address.connections() == 4
            });
            address.switch_to(&backup);
        }
        assert_eq!(old.rest(), "");
        assert_eq!(ask(&proxy, "EXISTS n"), ":0\r\n");
    }
}

#[test]
fn a_request_on_a_stopped_gateway_ends_with_the_fallback() {
    for mode in ["shared", "dedicated"] {
        let chain = Chain::new(&[]);
        let flags = [
            "--upstream",
            &chain.server.url(),
            "--connect-timeout",
            "500ms",
            "--mode",
            mode,
        ];
        let proxy = proxy(&chain.gateway.url, &flags);
        let mut client = served(&proxy);
        chain.gateway.process.pause();
        client.send("INCR n");
        assert_eq!(client.rest(), "");
        assert!(is_serving(&proxy));
    }
}

#[test]
fn a_stalled_server_bounds_the_clients_that_are_taken_in() {
    rdmux_testkit::raise_descriptor_limit();
    let server = Server::redis(&[]);
    let proxy = proxy(&server.url(), &[]);
    served(&proxy);
    server.process.pause();
    let address = proxy.url["tcp://".len()..].parse().unwrap();
    let connect = |_| TcpStream::connect_timeout(&address, Duration::from_millis(1500)).ok();
    let taken = (0..6000)
        .map_while(connect)
        .map(|mut it| it.write_all(b"INCR n\r\n"))
        .count();
    assert!(taken < 1600 && proxy.process.descriptors() < 600, "{taken}");
    server.process.resume();
    eventually("they are served", || {
        ask(&proxy, "GET n").ends_with(&format!("\n{taken}\r\n"))
    });
}

#[test]
fn a_request_times_out_and_its_late_reply_reaches_nobody() {
    let server = Server::redis(&[]);
    let start = |mode| {
        proxy(
            &server.url(),
            &["--request-timeout", "300ms", "--mode", mode],
        )
    };
    let (shared, dedicated) = (start("shared"), start("dedicated"));
    let [mut client, mut watcher, mut blocked] = [(); 3].map(|()| served(&shared));
    let [mut relayed, mut relayed_blocked] = [(); 2].map(|()| served(&dedicated));
    assert_eq!(watcher.call("WATCH k"), OK);
    blocked.send("BLPOP q 0");
    relayed_blocked.send("BLPOP q 0");
    eventually("they block", || {
        server.client().info("blocked_clients") == 2
    });

    server.process.pause();
    assert_eq!(
        client
            .call("INCR n; ECHO late")
            .matches("may have run")
            .count(),
        2
    );
    // Nothing is known of these connections from here on, so they are closed.
    for client in [&mut watcher, &mut relayed, &mut shared.client()] {
        client.send("GET k");
        assert!(client.rest().contains("--request-timeout"));
    }
    server.process.resume();
    let reply = std::iter::repeat_with(|| client.call("ECHO mine"))
        .take(100)
        .find(|it| !it.contains("may have run"));
    assert_eq!(reply.unwrap(), "$4\r\nmine\r\n");
    assert_eq!(
        server.client().call("GET n; RPUSH q a b"),
        "$1\r\n1\r\n:2\r\n"
    );
    assert!(blocked.text().starts_with("*2") && relayed_blocked.text().starts_with("*2"));
}

#[test]
fn a_write_that_has_timed_out_is_not_overtaken() {
    let server = Server::redis(&[]);
    let proxy = proxy(&server.url(), &["--request-timeout", "200ms"]);
    let (mut client, mut direct) = (proxy.client(), server.client());
    client.call("EVAL return(1) 0");
    assert_eq!(direct.call("CLIENT PAUSE 90000 WRITE"), OK);
    // With the main lane stalled, a new request would otherwise take the script lane.
    for command in ["SET k old", "GET k"] {
        assert!(client.call(command).contains("may have run"));
    }
    direct.call("CLIENT UNPAUSE");
    eventually("it has run", || client.call("GET k") == "$3\r\nold\r\n");
}

#[test]
fn a_large_request_times_out_too() {
    let server = Server::redis(&[]);
    let proxy = proxy(&server.url(), &["--request-timeout", "200ms"]);
    let mut client = proxy.client();
    client.call("BLPOP q 0.01");
    server.process.pause();
    let _ = client
        .socket()
        .write_all(&encode(&[&b"SET"[..], b"k", &vec![0; 32 << 20]]));
    assert!(client.text().contains("--request-timeout"));

    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &["--request-timeout", "200ms", "--split-writes"]);
    let (mut client, value) = (served(&proxy), vec![0; 1 << 20]);
    let mut nodes: Vec<_> = cluster.nodes.iter().map(Server::client).collect();
    nodes
        .iter_mut()
        .for_each(|node| drop(node.call("CLIENT PAUSE 90000 WRITE")));
    assert!(
        client
            .call_with(&[b"MSET", b"b", &value, b"f", &value])
            .starts_with(b"-ERR rdmux had no reply")
    );
    nodes
        .iter_mut()
        .for_each(|node| drop(node.call("CLIENT UNPAUSE")));
    eventually("it is served", || client.call("PING") == PONG);
}

#[test]
fn a_pin_made_during_a_stall_gets_only_its_own_replies() {
    let server = Server::redis(&[]);
    let mut proxy = proxy(&server.url(), &[]);
    let mut client = proxy.client();
    client.call("WATCH k; UNWATCH");
    server.process.pause();
    let _newcomer = proxy.client();
    proxy.process.await_output("has stopped answering");
    client.send("CLIENT ID");
    server.process.resume();
    assert!(client.text().starts_with(':'));
}
