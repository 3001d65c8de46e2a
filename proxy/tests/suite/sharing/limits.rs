//! Malformed requests, each limit, and the cost of many clients.

use std::io::Write;

use rdmux_testkit::{Client, Server, encode, eventually, noise};

use super::{Route, over_both, over_shm};
use crate::rig::*;

over_both!(a_malformed_request_closes_only_its_sender);

fn a_malformed_request_closes_only_its_sender(route: &Route<'_>) {
    let (mut bystander, mut direct) = (served(route.proxy), route.direct());
    let long = [b'x'; 70_000];
    for request in [
        &b"*x\r\n"[..],
        b"*2147483648\r\n",
        b"*1\r\n$-5\r\n",
        b"*1\r\n$536870913\r\n",
        b"*2\r\n$3\r\nGET\r\n:1\r\n",
        b"GET \"k\r\n",
        &long,
    ] {
        let [proxied, direct] = [route.client(), route.server.client()].map(|mut client| {
            client.write(&[b"PING\r\n", request].concat());
            client.text() + &client.text() + &client.rest()
        });
        assert_eq!(proxied, direct);
    }
    let before = direct.info("total_connections_received");
    for request in ["POST / HTTP/1.1\r\n", "Host: example\r\nSET k v\r\n"] {
        let mut client = route.client();
        client.write(request.as_bytes());
        assert_eq!(client.rest(), "");
    }
    assert_eq!(bystander.call("GET k"), "$-1\r\n");
    assert_eq!(direct.info("total_connections_received"), before);
}

#[test]
fn a_fault_deep_in_a_large_request_closes_only_its_sender() {
    over_shm(&[], |route| {
        let mut client = route.client();
        let mut request = encode(&[&b"MSET"[..], b"k", &noise(3 << 20), b"j", b"v"]);
        request.truncate(request.len() - 7);
        client.write(&[&request[..], b"?"].concat());
        assert_eq!(
            client.rest(),
            "-ERR Protocol error: expected '$', got '?'\r\n"
        );
        assert_eq!(route.client().call("DBSIZE"), ":0\r\n");
    });
}

#[test]
fn a_server_that_refuses_half_a_request_closes_only_its_sender() {
    let chain = Chain::before(Server::redis(&["--proto-max-bulk-len", "1mb"]), &[]);
    let (mut client, mut other) = (chain.proxy.client(), served(&chain.proxy));
    let request = encode(&[&b"SET"[..], b"k", &b"PING\r\n".repeat(1 << 20)]);
    client.write(&request[..2 << 20]);
    assert_eq!(
        client.text(),
        "-ERR Protocol error: invalid bulk length\r\n"
    );
    assert_eq!(other.call("WATCH k"), OK);
    let _ = client.socket().write_all(&request[2 << 20..]);
    assert_eq!(client.rest(), "");
    assert_eq!(other.call("ECHO mine"), "$4\r\nmine\r\n");
}

#[test]
fn requests_and_replies_are_refused_just_past_their_limits() {
    let flags = [
        "--max-value-size",
        "100",
        "--max-arguments",
        "4",
        "--max-nesting",
        "2",
    ];
    over_shm(&flags, |route| {
        let mut client = route.client();
        assert_eq!(
            client.call(&format!("EXISTS a b {}", "x".repeat(100))),
            ":0\r\n"
        );
        assert_eq!(client.call("EVAL return{{1}} 0"), "*1\r\n*1\r\n:1\r\n");
        for (command, flag) in [
            (&format!("GET {}", "x".repeat(101))[..], "--max-value-size"),
            ("EXISTS a b c d", "--max-arguments"),
            ("EVAL return{{{1}}} 0", "--max-nesting"),
        ] {
            let mut client = route.client();
            client.send(command);
            let reply = client.rest();
            assert!(reply.starts_with("-ERR") && reply.contains(flag), "{reply}");
        }
        assert_eq!(client.call("PING"), PONG);
    });
}

#[test]
fn a_declared_length_reserves_no_memory() {
    over_shm(&[], |route| {
        served(route.proxy);
        let before = route.proxy.process.memory("VmSize");
        let _clients = [(); 100].map(|()| {
            let mut client = served(route.proxy);
            client.write(b"*2000000000\r\n$536870912\r\nx");
            client
        });
        served(route.proxy);
        assert!(route.proxy.process.memory("VmSize").saturating_sub(before) < 200 << 10);
    });
}

#[test]
fn a_client_that_never_reads_is_closed_at_either_limit() {
    for flag in ["--max-client-buffer", "--max-total-buffer"] {
        over_shm(&[flag, "8mb"], |route| {
            let (mut greedy, mut other) = (route.client(), route.client());
            other.call("SETRANGE k 1000000 x");
            let _ = greedy
                .socket()
                .write_all(&encode(&["GET", "k"]).repeat(200));
            eventually("it is closed", || {
                route.proxy.process.output().contains(flag)
            });
            assert!(greedy.rest().len() < 50 << 20);
            assert_eq!(other.call("PING"), PONG);
            assert!(route.proxy.process.memory("VmHWM") < 40 << 10);
        });
    }
}

#[test]
fn links_beyond_their_limits_are_refused() {
    over_shm(
        &["--max-side-links", "2", "--max-shared-links", "2"],
        |route| {
            let [mut subscriber, mut watcher, mut client] = [(); 3].map(|()| route.client());
            subscriber.call("SUBSCRIBE c");
            watcher.call("WATCH k");
            let replies = client.call("BLPOP q 0; PING");
            assert!(replies.contains("--max-side-links") && replies.ends_with(PONG));

            // What follows a transaction's start must not run without it.
            let mut hasty = route.client();
            hasty.send("WATCH k; MULTI; INCR k; EXEC");
            assert_eq!(hasty.rest().lines().count(), 1);
            assert_eq!(
                watcher.call("UNWATCH") + &client.call("BLPOP q 0.01; GET k"),
                "+OK\r\n*-1\r\n$-1\r\n"
            );

            assert_eq!(client.call("SELECT 1"), OK);
            assert!(client.call("SELECT 2").contains("--max-shared-links"));
        },
    );
}

#[test]
fn leases_and_probes_take_the_side_route() {
    let server = Server::redis(&["--unixsocket", "s"]);
    let side = format!("unix://{}/s", server.process.folder().display());
    let mut direct = server.client();
    let chain = Chain::before(server, &["--side-upstream", &side]);
    let mut client = served(&chain.proxy);
    assert_eq!(client.call("WATCH k"), OK);
    let list = direct.call("CLIENT LIST");
    for line in list
        .lines()
        .filter(|line| line.contains("cmd=watch") || line.contains("cmd=ping"))
    {
        assert_eq!(
            line.contains("flags=U"),
            !line.contains("name=rdmux:"),
            "{line}"
        );
    }
    assert_eq!(list.matches("flags=U").count(), 2);
}

#[test]
fn redis_cli_and_redis_benchmark_go_through() {
    over_shm(&["--threads", "2"], |route| {
        check_redis_tools(route.proxy, route.server)
    });
}

/// Connects this many clients, and has each do some plain commands while all are connected.
fn crowd(proxy: &rdmux_testkit::Rdmux, count: usize) -> Vec<Client> {
    let mut clients: Vec<_> = (0..count).map(|_| proxy.client()).collect();
    for (number, client) in clients.iter_mut().enumerate() {
        client.send(&format!("SET k{number} {number}; INCR k{number}"));
    }
    for (number, client) in clients.iter_mut().enumerate() {
        assert_eq!(
            client.text() + &client.text(),
            format!("+OK\r\n:{}\r\n", number + 1)
        );
    }
    clients
}

#[test]
fn ten_thousand_clients_use_a_few_links_and_little_memory() {
    over_shm(&["--threads", "2"], |route| {
        let _clients = crowd(route.proxy, 10_000);
        let links = route.direct().info("connected_clients") - 1;
        let memory = route.proxy.process.memory("VmHWM");
        println!("{links} links, {memory} KiB");
        assert!(links <= 8 && memory <= 64 << 10);
    });
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs an RDMA device"]
fn eight_mebibytes_of_locked_memory_go_a_long_way() {
    let valkey = Server::valkey_unlimited(&[]);
    let mut direct = valkey.client();
    let start = |flags: &[&str]| {
        let flags = [crate::valkey::UNLIMITED, &["--ring-size", "512KiB"], flags].concat();
        let command = command("proxy", LOOPBACK, &valkey.rdma_url(), &flags);
        rdmux_testkit::Rdmux::start(&mut rdmux_testkit::with_locked_memory(8192, &command))
    };
    {
        let proxy = start(&["--side-upstream", &valkey.url()]);
        let mut clients = crowd(&proxy, 1300);
        clients[..200]
            .iter_mut()
            .for_each(|client| client.send("BLPOP q 0"));
        clients[200..300]
            .iter_mut()
            .for_each(|client| drop(client.call("SUBSCRIBE c")));
        eventually("all block", || direct.info("blocked_clients") == 200);
        for client in &mut clients[1100..] {
            assert!(client.call("RPUSH q job").starts_with(':'));
        }
        assert_eq!(clients[300].call("PUBLISH c job"), ":100\r\n");
        clients[..300]
            .iter_mut()
            .for_each(|client| assert!(client.text().contains("job")));
    }
    let proxy = start(&["--rdma-overflow", "rdma"]);
    let mut clients = crowd(&proxy, 1000);
    let mut replies = clients
        .iter_mut()
        .map(|client| client.call("SUBSCRIBE d"))
        .enumerate();
    let (pins, refusal) = replies.find(|(_, reply)| reply.starts_with('-')).unwrap();
    println!("{pins} pins fit");
    assert!(
        refusal.contains("locked memory is exhausted") && pins >= 80,
        "{pins}: {refusal}"
    );
    assert_eq!(clients[999].call("PUBLISH d x"), format!(":{pins}\r\n"));
}

#[test]
fn memory_goes_back_to_the_system_after_a_burst() {
    let server = Server::redis(&[]);
    let proxy = proxy(&server.url(), &[]);
    let mut client = proxy.client();
    client.call("SETRANGE big 60000000 x");
    let resident = || proxy.process.memory("VmRSS");
    let before = resident();
    client.send("GET big");
    eventually("the reply is held", || resident() > before + (40 << 10));
    // What it is given lies above the reply in the heap.
    let mut later = proxy.client();
    assert_eq!(later.call("SELECT 1"), OK);
    assert!(client.reply().len() > 60_000_000);
    eventually("it has shrunk", || resident() < before + (3 << 10));
}
