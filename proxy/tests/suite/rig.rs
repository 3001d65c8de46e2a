//! Starting proxies and gateways, and the checks that several routes share.

use std::process::Command;

use rdmux_testkit::{
    Client, Process, Rdmux, Server, bulk, encode, eventually, noise, redis_program, run,
};
use tempfile::TempDir;

pub(crate) const LOOPBACK: &str = "tcp://127.0.0.1:0";
pub(crate) const DEDICATED: &[&str] = &["--mode", "dedicated"];
pub(crate) const OK: &str = "+OK\r\n";
pub(crate) const PONG: &str = "+PONG\r\n";

pub(crate) fn command(role: &str, listen: &str, upstream: &str, flags: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rdmux"));
    command.args([role, "--listen", listen, "--upstream", upstream]);
    command.args(flags);
    command
}

pub(crate) fn proxy(upstream: &str, flags: &[&str]) -> Rdmux {
    Rdmux::start(&mut command("proxy", LOOPBACK, upstream, flags))
}

pub(crate) fn gateway(listen: &str, upstream: &str, flags: &[&str]) -> Rdmux {
    let mut command = command("gateway", listen, upstream, flags);
    // An RDMA peer is remote, even on this host.
    if listen.starts_with("rdma") && !flags.contains(&"--allow") {
        command.args(["--allow", &rdmux_testkit::rdma_host()]);
    }
    Rdmux::start(&mut command)
}

/// `command`, run by the shell after `setup`.
pub(crate) fn after(setup: &str, command: &Command) -> Command {
    let mut shell = Command::new("bash");
    shell.args(["-c", &format!("{setup} \"$@\""), "-"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell
}

/// proxy → shared memory → gateway → Redis
pub(crate) struct Chain {
    pub(crate) proxy: Rdmux,
    pub(crate) gateway: Rdmux,
    pub(crate) server: Server,
    _folder: TempDir,
}

impl Chain {
    pub(crate) fn new(flags: &[&str]) -> Self {
        Self::before(Server::redis(&[]), flags)
    }

    pub(crate) fn before(server: Server, flags: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let ring = format!("shm://{}/ring", folder.path().display());
        let gateway = gateway(&ring, &server.url(), &[]);
        let mut proxy = proxy(&ring, flags);
        proxy.process.await_output("connected to");
        Self {
            proxy,
            gateway,
            server,
            _folder: folder,
        }
    }

    pub(crate) fn restart_gateway(&mut self) {
        self.gateway.process.kill();
        self.gateway = gateway(&self.gateway.url, &self.server.url(), &[]);
    }
}

/// Values on both sides of every window's and ring's size, and one far beyond them all.
pub(crate) fn sizes() -> impl Iterator<Item = usize> {
    let edges = [1, 16 << 10, 64 << 10, 256 << 10, 1 << 20];
    (edges.into_iter().flat_map(|edge| edge - 1..=edge + 1)).chain([64 << 20])
}

/// Sets and gets each size with a command-line client, and checks the server's copy directly.
pub(crate) fn check_values(cli: impl Fn() -> Command, server: &Server) {
    let mut direct = server.client();
    for size in sizes() {
        let value = noise(size);
        assert_eq!(run(cli().args(["-x", "SET", "value"]), &value), b"OK\n");
        assert!(
            direct.call_with(&[b"GET", b"value"]) == bulk(&value),
            "{size} bytes in"
        );
        let printed = run(cli().args(["--raw", "GET", "value"]), b"");
        assert!(
            printed.strip_suffix(b"\n") == Some(&value),
            "{size} bytes out"
        );
    }
}

/// Runs a benchmark program, and checks that the server ran each of its commands once.
pub(crate) fn check_benchmark(benchmark: impl Fn() -> Command, server: &Server) {
    for (pipeline, key) in [("1", "plain"), ("16", "pipelined")] {
        let arguments = ["-q", "-c", "8", "-n", "1600", "-P", pipeline, "INCR", key];
        run(benchmark().args(arguments), b"");
        assert_eq!(
            server.client().call(&format!("GET {key}")),
            "$4\r\n1600\r\n"
        );
    }
    run(
        benchmark().args(["-q", "-c", "4", "-n", "40", "-d", "300000", "-t", "set,get"]),
        b"",
    );
    assert_eq!(
        server.client().call("STRLEN key:__rand_int__"),
        ":300000\r\n"
    );
}

pub(crate) fn check_redis_tools(proxy: &Rdmux, server: &Server) {
    let program = |name| {
        let mut command = redis_program(name);
        command.args(proxy.host_and_port());
        command
    };
    check_values(|| program("cli"), server);
    check_benchmark(|| program("benchmark"), server);
}

/// Commands written just before a close run, and those before a half-close are answered too.
pub(crate) fn check_last_commands(proxy: &Rdmux, server: &Server) {
    let mut direct = server.client();
    let push = encode(&[&b"RPUSH"[..], b"list", &noise(3000)]);
    for round in 1..=20 {
        proxy.client().write(&push.repeat(round));
    }
    eventually("all have run", || direct.call("LLEN list") == ":210\r\n");

    for round in 1..=20 {
        let mut client = proxy.client();
        client.send("INCR count; PING");
        client.half_close();
        assert_eq!(client.rest(), format!(":{round}\r\n{PONG}"));
    }
    let mut client = proxy.client();
    client.send("DEBUG SLEEP 0.3; PING");
    client.half_close();
    assert_eq!(client.rest(), [OK, PONG].concat());
}

/// A blocked client that leaves stops waiting, so that it takes nobody's element.
pub(crate) fn check_blocked_client_leaves(proxy: &Rdmux, server: &Server) {
    let (mut client, mut direct) = (proxy.client(), server.client());
    client.send("BLPOP queue 0");
    eventually("it blocks", || direct.info("blocked_clients") == 1);
    drop(client);
    eventually("it has gone", || direct.info("blocked_clients") == 0);
}

/// Checks that clients are closed, as by a server that is down, and that the reason is logged once.
pub(crate) fn check_unreachable(proxy: &Rdmux, reason: &str) {
    check_turned_away(proxy, reason, str::is_empty);
}

/// The same, for a reason that the clients are given as an error.
#[cfg_attr(not(feature = "verbs"), expect(dead_code))]
pub(crate) fn check_refusal(proxy: &Rdmux, reason: &str) {
    check_turned_away(proxy, reason, |reply| {
        reply.starts_with("-ERR rdmux") && reply.contains(reason)
    });
}

fn check_turned_away(proxy: &Rdmux, reason: &str, is_right: impl Fn(&str) -> bool) {
    for _ in 0..2 {
        let mut client = proxy.client();
        client.send("PING");
        let reply = client.rest();
        assert!(is_right(&reply), "{reply}");
    }
    eventually("it is logged", || proxy.process.output().contains(reason));
    assert_eq!(proxy.process.output().matches(reason).count(), 1);
}

/// Whether a new client gets an answer from the server.
pub(crate) fn is_serving(proxy: &Rdmux) -> bool {
    let mut client = proxy.client();
    client.send("PING");
    client
        .try_reply()
        .is_ok_and(|reply| reply == PONG.as_bytes())
}

/// A client that has had an answer, so that its link is open.
pub(crate) fn served(proxy: &Rdmux) -> Client {
    let mut client = proxy.client();
    assert_eq!(client.call("PING"), PONG);
    client
}

/// Runs a command that must fail, and returns what it printed.
pub(crate) fn failure(command: &mut Command) -> String {
    let mut process = Process::spawn(command);
    assert!(!process.wait().success());
    process.output()
}
