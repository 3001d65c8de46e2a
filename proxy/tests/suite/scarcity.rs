//! Valkey's RDMA connections lock its memory, and each close leaks in it, so the proxy opens few and keeps them.

use std::thread;

use rdmux_testkit::{
    Client, Rdmux, Server, eventually, free_port, noise, rdma_host, valkey_program,
};

use crate::operations::{METRICS, get, metric};
use crate::rig::*;
use crate::verbs::{is_on_software_card, kernel_objects, with_locked_memory};

/// A Valkey with 8 MiB of locked memory, that takes TCP at these addresses.
fn valkey(bind: &str) -> (Server, String) {
    let (host, port) = (rdma_host(), free_port().to_string());
    let arguments = [
        "--rdma-bind",
        &host,
        "--rdma-port",
        &port,
        "--protected-mode",
        "no",
        "--bind",
        bind,
    ];
    let server = Server::start(
        with_locked_memory(8192, &valkey_program("server")),
        &arguments,
    );
    (server, format!("rdma://{host}:{port}"))
}

fn valkey_with_tcp() -> (Server, String) {
    valkey("0.0.0.0")
}

fn links(proxy: &Rdmux, transport: &str, usage: &str) -> f64 {
    metric(
        proxy,
        &format!("links{{transport=\"{transport}\",use=\"{usage}\"}}"),
    )
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_thousand_rounds_of_everything_leave_valkey_as_it_was() {
    let (server, url) = valkey_with_tcp();
    let (proxy, mut direct) = (proxy(&url, &METRICS), server.client());
    let holdings = || {
        // The software card's queues each hold a descriptor.
        let objects = |kind| {
            if is_on_software_card() {
                0
            } else {
                kernel_objects(kind, &server.process)
            }
        };
        [server.process.descriptors(), objects("cq"), objects("pd")]
    };
    let (before, large) = (holdings(), noise(1 << 20));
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
            eventually("idle links expire", || {
                let page = get(&proxy, "/metrics").1;
                links(&proxy, "rdma", "shared") == 0.0 && !page.contains("links{transport=\"tcp\"")
            });
        }
    }
    // Four lanes, the checker and the probe stay open. Each takes up to three descriptors on the software card.
    let (after, most) = (holdings(), if is_on_software_card() { 24 } else { 8 });
    println!("descriptors, completion queues and domains: {before:?} before, {after:?} after");
    assert!(
        before
            .iter()
            .zip(after)
            .all(|(before, after)| after <= before + most),
        "{before:?} {after:?}"
    );
    assert!(
        proxy.process.output().contains("now use the TCP port")
            && metric(&proxy, "overflow_links_total") > 500.0
    );
}

#[test]
#[ignore = "needs an RDMA device"]
fn eight_mebibytes_in_valkey_serve_large_writers_and_a_blocked_crowd() {
    let (server, url) = valkey_with_tcp();
    let (proxy, mut direct, large) = (proxy(&url, &METRICS), server.client(), noise(1 << 20));
    thread::scope(|scope| {
        for key in 0..8 {
            let (mut client, large) = (proxy.client(), &large);
            scope.spawn(move || {
                (0..2).for_each(|_| {
                    assert_eq!(client.call_with(&[b"SET", &[key], large]), OK.as_bytes())
                })
            });
        }
    });
    assert_eq!(metric(&proxy, "overflow_links_total"), 0.0);
    // A new proxy knows nothing of the TCP port when the crowd comes.
    drop(proxy);
    eventually("its links close", || direct.info("connected_clients") == 1);
    let proxy = crate::rig::proxy(&url, &[]);
    let mut crowd: Vec<Client> = (0..200).map(|_| proxy.client()).collect();
    crowd.iter_mut().for_each(|client| client.send("BLPOP q 0"));
    eventually("all block", || direct.info("blocked_clients") == 200);
    assert_eq!(
        proxy
            .client()
            .call(&format!("RPUSH q{}", " job".repeat(200))),
        ":200\r\n"
    );
    crowd
        .iter_mut()
        .for_each(|client| assert!(client.text().contains("job")));
}

#[test]
#[ignore = "needs an RDMA device"]
fn what_is_pipelined_behind_a_large_value_does_not_keep_its_link() {
    let (server, url) = valkey_with_tcp();
    let (proxy, mut direct) = (proxy(&url, &METRICS), server.client());
    let set = format!(
        "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$1048576\r\n{}\r\n",
        "v".repeat(1 << 20)
    );
    for (command, count) in [
        ("SUBSCRIBE c", "pubsub_clients"),
        ("BLPOP q 0", "blocked_clients"),
        ("WATCH w", "watching_clients"),
    ] {
        let mut client = proxy.client();
        client.write(format!("{set}{command}\r\n").as_bytes());
        assert_eq!(client.text(), OK);
        eventually(command, || direct.info(count) == 1);
        assert_eq!(
            links(&proxy, "rdma", "pinned") + links(&proxy, "rdma", "leased"),
            0.0,
            "{command}"
        );
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn another_server_at_the_tcp_port_gets_no_command_and_overflow_can_be_turned_off() {
    let (server, url) = valkey("127.0.0.1");
    let port = server.port.to_string();
    let stranger = Server::redis(&[
        "--bind",
        &rdma_host(),
        "--port",
        &port,
        "--protected-mode",
        "no",
    ]);
    let mut astray = proxy(&url, &METRICS);
    assert_eq!(
        astray.client().call("WATCH k; MULTI; SET k v; EXEC"),
        "+OK\r\n+OK\r\n+QUEUED\r\n*1\r\n+OK\r\n"
    );
    astray.process.await_output("does not lead to that server");
    assert_eq!(server.client().call("EXISTS k"), ":1\r\n");
    drop((stranger, astray));

    let (_server, url) = valkey_with_tcp();
    let proxy = proxy(&url, &["--rdma-overflow", "rdma", "--metrics", ":0"]);
    let mut client = proxy.client();
    assert_eq!(client.call("WATCH k"), OK);
    assert_eq!(links(&proxy, "rdma", "leased"), 1.0);
}

#[test]
#[ignore = "needs an RDMA device"]
fn without_tcp_each_login_in_turn_gets_the_same_links_and_its_own_rights() {
    let (server, url) = valkey("127.0.0.1");
    let (proxy, mut direct) = (proxy(&url, &["--max-rdma-links", "2"]), server.client());
    assert_eq!(direct.call("CONFIG SET requirepass secret"), OK);
    let before = direct.info("total_connections_received");
    for user in 0..30 {
        direct.call(&format!("ACL SETUSER u{user} on >p ~* +@all"));
        let mut client = proxy.client();
        let replies = client.call(&format!("AUTH u{user} p; ACL WHOAMI"));
        assert!(replies.ends_with(&format!("\nu{user}\r\n")), "{replies}");
        // Each of these tries to open a lane with a password that no longer works.
        direct.call(&format!("ACL SETUSER u{user} resetpass >q"));
        assert_eq!(client.call("EVAL return(1) 0; QUIT"), ":1\r\n+OK\r\n");
        assert_eq!(client.rest(), "");
    }
    assert!(direct.info("total_connections_received") <= before + 5);
}
