//! `--cache`

/// Runs each check against the system's Redis, Valkey and Redis 8, unless it names its servers.
macro_rules! on_servers {
    ($($check:ident),*) => { $(on_servers!($check: #[test] fn on_redis() { super::$check(crate::cache::redis) });)* };
    ($check:ident: $($first:item)?) => {
        mod $check {
            $($first)?

            #[test]
            #[ignore = "needs Valkey"]
            fn also_on_valkey() {
                super::$check(crate::cache::valkey)
            }

            #[test]
            #[ignore = "needs Redis 8"]
            fn also_on_redis_8() {
                super::$check(crate::cache::redis_8)
            }
        }
    };
}

mod operation;
mod reads;
mod traps;

use std::process::Command;

use rdmux_testkit::{Client, Rdmux, Server, eventually, valkey_program};

use crate::operations::{METRICS, metric};
use crate::rig::{OK, proxy};

const NIL: &str = "$-1\r\n";
const OLD: &str = "$3\r\nold\r\n";
const NEW: &str = "$3\r\nnew\r\n";

/// Starts a server with these arguments.
type Start = fn(&[&str]) -> Server;

fn redis(arguments: &[&str]) -> Server {
    Server::redis(arguments)
}

fn valkey(arguments: &[&str]) -> Server {
    Server::start(
        valkey_program("server"),
        &[&["--io-threads", "2"], arguments].concat(),
    )
}

fn redis_8(arguments: &[&str]) -> Server {
    let program =
        std::env::var_os("REDIS_8").expect("REDIS_8 must name the redis-server of Redis 8");
    Server::start(
        Command::new(program),
        &[&["--io-threads", "2"], arguments].concat(),
    )
}

pub(crate) fn caching_proxy(upstream: &str, flags: &[&str]) -> Rdmux {
    proxy(
        upstream,
        &[&["--cache", "64MiB"], &METRICS[..], flags].concat(),
    )
}

fn hits(proxy: &Rdmux) -> f64 {
    metric(proxy, "cache_hits_total")
}

/// Repeats a read until the cache has answered it, and returns that answer.
#[track_caller]
fn warm(proxy: &Rdmux, client: &mut Client, read: &str) -> String {
    let (before, mut reply) = (hits(proxy), String::new());
    eventually(&format!("{read} is a hit"), || {
        reply = client.call(read);
        hits(proxy) > before
    });
    reply
}

/// Each read must show the write that has just gone round the proxy, small or large.
pub(crate) fn check_exact(proxy: &Rdmux, server: &Server, rounds: usize) {
    let (mut direct, mut clients) = (server.client(), [(); 2].map(|()| proxy.client()));
    for round in 0..rounds {
        let value = round
            .to_string()
            .repeat(if round % 50 == 0 { 100_000 } else { 1 });
        assert_eq!(direct.call(&format!("SET {{b}}k {value}")), OK);
        let due = format!("${}\r\n{value}\r\n", value.len());
        for turn in 0..8 {
            assert!(clients[turn % 2].call("GET {b}k") == due, "round {round}");
        }
    }
    assert!(hits(proxy) > rounds as f64, "{} hits", hits(proxy));
}
