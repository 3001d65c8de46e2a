//! `--mode dedicated`, through shared memory and the gateway.

use std::io::Write;
use std::time::Duration;

use rdmux_testkit::{Rdmux, Server, bulk, encode, eventually, noise};

use crate::rig::*;

#[test]
fn redis_cli_and_redis_benchmark_go_through() {
    let chain = Chain::new(&["--mode", "dedicated", "--threads", "2"]);
    check_redis_tools(&chain.proxy, &chain.server);
}

#[test]
fn any_transport_can_stand_on_either_side() {
    let server = Server::redis(&["--unixsocket", "redis"]);
    let at = |scheme, name| format!("{scheme}://{}/{name}", server.process.folder().display());
    let _inner = gateway(&at("shm", "inner"), &at("unix", "redis"), &[]);
    let _middle = gateway(&at("shm", "middle"), &at("shm", "inner"), &[]);
    let _outer = gateway(&at("unix", "outer"), &at("shm", "middle"), &[]);
    let proxy = proxy(&at("unix", "outer"), DEDICATED);
    let value = noise(3 << 20);
    assert!(proxy.client().call_with(&[b"ECHO", &value]) == bulk(&value));
}

#[test]
fn the_last_commands_and_replies_survive_a_close() {
    let chain = Chain::new(DEDICATED);
    check_last_commands(&chain.proxy, &chain.server);
    check_blocked_client_leaves(&chain.proxy, &chain.server);
    for _ in 0..50 {
        let mut client = chain.proxy.client();
        client.send("QUIT; PING");
        assert_eq!(client.rest(), OK);
    }
}

#[test]
fn replies_that_are_not_read_wait_in_the_server() {
    let chain = Chain::new(DEDICATED);
    let (mut client, mut direct) = (chain.proxy.client(), chain.server.client());
    let value = noise(1 << 20);
    direct.call_with(&[b"SET", b"k", &value]);
    client.write(&encode(&["GET", "k"]).repeat(100));
    eventually("they pile up", || direct.info("used_memory") > 60 << 20);
    served(&chain.proxy);
    (0..100).for_each(|_| assert!(client.reply() == bulk(&value)));
    for hop in [&chain.proxy, &chain.gateway] {
        assert!(hop.process.memory("VmHWM") < 30 << 10);
    }
}

#[test]
fn requests_that_are_not_read_wait_in_the_client() {
    let chain = Chain::new(DEDICATED);
    let mut client = served(&chain.proxy);
    let request = encode(&[&b"SET"[..], b"k", &noise(64 << 20)]);
    chain.server.process.pause();
    let mut socket = client.socket();
    socket
        .set_write_timeout(Some(Duration::from_millis(200)))
        .unwrap();
    let mut sent = 0;
    while let Ok(count) = socket.write(&request[sent..]) {
        sent += count;
        assert!(sent < request.len(), "nothing pushed back");
    }
    socket.set_write_timeout(None).unwrap();
    chain.server.process.resume();
    client.write(&request[sent..]);
    assert_eq!(client.text(), OK);
}

#[test]
fn it_recovers_when_the_gateway_or_the_server_returns() {
    let mut chain = Chain::new(DEDICATED);
    let mut client = served(&chain.proxy);
    chain.gateway.process.kill();
    assert_eq!(client.rest(), "");
    check_unreachable(&chain.proxy, "nothing is listening");
    chain.restart_gateway();
    served(&chain.proxy);

    chain.server.process.kill();
    assert!(!is_serving(&chain.proxy));
    chain
        .gateway
        .process
        .await_output(&format!("{}: nothing", chain.server.url()));
    chain.server.restart();
    served(&chain.proxy);
}

#[test]
fn a_silent_upstream_times_out_while_open_links_carry_on() {
    let chain = Chain::new(&["--mode", "dedicated", "--connect-timeout", "500ms"]);
    let mut client = served(&chain.proxy);
    chain.gateway.process.pause();
    client.send("PING");
    check_unreachable(&chain.proxy, "no answer within 500ms");
    chain.gateway.process.resume();
    assert_eq!(client.text(), PONG);
}

#[test]
fn a_killed_proxy_loses_its_own_links_and_nothing_else() {
    let chain = Chain::new(DEDICATED);
    let (mut survivor, mut direct) = (served(&chain.proxy), chain.server.client());
    eventually("only those two are there", || {
        direct.info("connected_clients") == 2
    });
    let mut doomed = proxy(&chain.gateway.url, DEDICATED);
    let _clients = [served(&doomed), served(&doomed)];
    doomed.process.kill();
    eventually("its links close", || direct.info("connected_clients") == 2);
    assert_eq!(survivor.call("PING"), PONG);
}

#[test]
fn clients_beyond_the_limit_are_refused_as_redis_refuses_them() {
    let chain = Chain::new(&["--mode", "dedicated", "--max-clients", "2"]);
    let clients = [served(&chain.proxy), served(&chain.proxy)];
    assert_eq!(
        chain.proxy.client().rest(),
        "-ERR max number of clients reached\r\n"
    );
    drop(clients);
    eventually("there is room", || is_serving(&chain.proxy));
}

#[test]
fn running_out_of_descriptors_passes() {
    let server = Server::redis(&[]);
    let command = command("proxy", LOOPBACK, &server.url(), DEDICATED);
    let mut proxy = Rdmux::start(&mut after("ulimit -n 64; exec", &command));
    let mut first = served(&proxy);
    let crowd: Vec<_> = (0..64).map(|_| proxy.client()).collect();
    proxy.process.await_output("ulimit -n");
    assert_eq!(first.call("PING"), PONG);
    drop(crowd);
    eventually("it serves again", || is_serving(&proxy));
}

#[test]
fn a_client_is_told_when_the_gateway_is_out_of_descriptors() {
    let (server, folder) = (Server::redis(&[]), tempfile::tempdir().unwrap());
    for listen in [LOOPBACK, &format!("shm://{}/ring", folder.path().display())] {
        let command = command("gateway", listen, &server.url(), &[]);
        let gateway = Rdmux::start(&mut after("ulimit -n 64; exec", &command));
        let proxy = proxy(&gateway.url, &[]);
        let mut subscribers = Vec::new();
        let error = loop {
            let mut client = served(&proxy);
            match client.call("SUBSCRIBE news") {
                error if error.starts_with('-') => break error,
                _ => subscribers.push(client),
            }
        };
        assert!(error.contains("file descriptors"), "{error}");
        assert_eq!(
            served(&proxy).call("PUBLISH news x"),
            format!(":{}\r\n", subscribers.len())
        );
    }
}
