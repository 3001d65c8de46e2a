//! Links, gateways and servers that die.

use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;

use rdmux_testkit::{Client, Server, encode, eventually};

use crate::rig::*;

#[test]
fn a_kill_closes_every_client_and_a_paused_write_never_runs() {
    let chain = Chain::new(&["--named-links", "0"]);
    let [mut idle, mut watcher, mut subscriber, mut waiting] =
        [(); 4].map(|()| served(&chain.proxy));
    idle.call("HELLO 3; SELECT 2; CLIENT SETNAME me; SET k v");
    watcher.call("WATCH k");
    subscriber.call("SUBSCRIBE c");
    let mut direct = chain.server.client();
    direct.call("CLIENT PAUSE 90000 WRITE");
    waiting.send("INCR n");
    eventually("it is paused", || direct.info("blocked_clients") == 1);
    direct.call("CLIENT KILL TYPE normal; CLIENT KILL TYPE pubsub; CLIENT UNPAUSE");
    for client in [&mut idle, &mut watcher, &mut subscriber, &mut waiting] {
        assert_eq!(client.rest(), "");
    }
    assert_eq!(direct.call("EXISTS n"), ":0\r\n");
}

/// Increments counters that are its own, each once, until told to stop.
fn hammer(url: &str, me: u64, answered: &AtomicU64, is_over: &AtomicBool) {
    let mut next = 0;
    while !is_over.load(Relaxed) {
        let mut client = Client::connect(url);
        'connection: while !is_over.load(Relaxed) {
            let batch = next..next + 1 + next % 7;
            next = batch.end;
            let pair = |n| {
                [
                    encode(&["INCR", &format!("{me}:{n}")]),
                    encode(&["ECHO", &format!("{me}:{n}")]),
                ]
            };
            let mut requests: Vec<_> = batch.clone().flat_map(pair).collect();
            // Some go through a lease, so that those die too.
            let is_leased = me == 0;
            if is_leased {
                requests.insert(0, encode(&["WATCH", "w"]));
                requests.push(encode(&["UNWATCH"]));
            }
            let _ = client.socket().write_all(&requests.concat());
            let expected =
                batch.flat_map(|n| [":1\r\n".into(), rdmux_testkit::bulk(format!("{me}:{n}"))]);
            let frame = || is_leased.then(|| OK.into());
            for expected in frame().into_iter().chain(expected).chain(frame()) {
                match client.try_reply() {
                    Ok(reply) if reply == expected => drop(answered.fetch_add(1, Relaxed)),
                    Ok(reply) => {
                        assert!(reply.starts_with(b"-LOADING"), "{}", reply.escape_ascii())
                    }
                    Err(_) => break 'connection,
                }
            }
        }
    }
}

/// Ends the load even if the test is failing.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_hundred_kills_mix_up_no_reply_and_repeat_no_command() {
    // What the server has run outlives it, so a command that is sent again shows as a 2.
    let folder = tempfile::tempdir().unwrap();
    let server = Server::redis(&[
        "--appendonly",
        "yes",
        "--appendfsync",
        "no",
        "--dir",
        folder.path().to_str().unwrap(),
    ]);
    let mut chain = Chain::before(server, &["--threads", "2"]);
    let (url, answered, is_over) = (
        chain.proxy.url.clone(),
        AtomicU64::new(0),
        AtomicBool::new(false),
    );
    thread::scope(|scope| {
        let _stop = Stop(&is_over);
        for me in 0..6 {
            let (url, answered, is_over) = (&url, &answered, &is_over);
            scope.spawn(move || hammer(url, me, answered, is_over));
        }
        for round in 0..=100 {
            let target = answered.load(Relaxed) + 100;
            eventually("the load flows", || answered.load(Relaxed) > target);
            match round % 3 {
                _ if round == 100 => {}
                0 => drop(chain.server.client().call("CLIENT KILL TYPE normal")),
                1 => chain.restart_gateway(),
                _ => chain.server.restart(),
            }
        }
    });
    let script = "local most = 0 for _, key in ipairs(redis.call('KEYS', '*')) do \
                  most = math.max(most, tonumber(redis.call('GET', key))) end return most";
    assert_eq!(
        chain
            .server
            .client()
            .call_with(&[b"EVAL", script.as_bytes(), b"0"]),
        b":1\r\n"
    );
}
