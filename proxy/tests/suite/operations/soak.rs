//! `make soak`: clients of every kind come and go while the route fails, for `SOAK_MINUTES`.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rdmux_testkit::{Client, Server, encode, eventually, free_port, noise};

use super::*;
use crate::rig::*;

/// Each round ends at rest, where the processes are measured.
const ROUNDS: u32 = 20;

/// What the memory of a process may grow by, from the first half's median to the second's.
/// The allocator gives pages back by fits and starts, so single rounds differ by more.
const SLACK_KIB: u64 = 4 << 10;

/// One short life. A fault may end it anywhere.
fn visit(url: &str, rng: &mut fastrand::Rng) -> std::io::Result<()> {
    let number = rng.u32(..1000);
    let script = match rng.u8(..12) {
        0 => format!("SELECT {}; INCR n; HELLO 3; GET n", number % 4),
        1 => format!("CLIENT SETNAME c{number}; WATCH w; MULTI; INCR w; EXEC"),
        2 => "SUBSCRIBE news; PING".into(),
        3 => format!("BLPOP none 0.005; NOSUCH{number}; PUBLISH news x"),
        4 => format!("AUTH app secret; AUTH app wrong{number}; GET n; RESET"),
        5 => "GET large; GET large; GET n".into(),
        6 => "INCR n; WAIT 0 0; EVAL return(1) 0; CLIENT ID".into(),
        _ => vec!["INCR n"; rng.usize(1..200)].join(";"),
    };
    let commands = script
        .split(';')
        .map(|words| encode(&words.split_whitespace().collect::<Vec<_>>()));
    let mut requests: Vec<_> = commands.collect();
    match rng.u8(..30) {
        0 => requests.push(encode(&[
            &b"SET"[..],
            b"large",
            &noise(rng.usize(..2 << 20)),
        ])),
        1 => requests.push(b"*1\r\n!malformed\r\n".into()),
        _ => {}
    }
    let (mut client, bytes) = (Client::connect(url), requests.concat());
    if rng.u8(..8) == 0 {
        // It leaves partway through a request, or at any rate with its replies unread.
        return client
            .socket()
            .write_all(&bytes[..rng.usize(..=bytes.len())]);
    }
    client.socket().write_all(&bytes)?;
    requests
        .iter()
        .try_for_each(|_| client.try_reply().map(drop))
}

#[test]
#[ignore = "takes 20 minutes"]
fn memory_and_descriptors_stay_flat() {
    let minutes = std::env::var("SOAK_MINUTES").map_or(20.0, |text| text.parse().unwrap());
    let round_time = Duration::from_secs_f64(minutes * 60.0) / ROUNDS;
    let mut server = Server::redis(&["--user", "app", "on", ">secret", "+@all", "~*"]);
    let folder = tempfile::tempdir().unwrap();
    let [doomed_url, lasting_url] =
        ["doomed", "lasting"].map(|name| match std::env::var("RDMA_ADDR") {
            Ok(host) => format!("rdma://{host}:{}", free_port()),
            Err(_) => format!("shm://{}/{name}", folder.path().display()),
        });
    let mut doomed = gateway(&doomed_url, &server.url(), &[]);
    let lasting = gateway(&lasting_url, &server.url(), &[]);
    let flags = ["--threads", "2", "--spare-timeout", "1s"];
    let proxy = fallback::proxy_over(&doomed_url, &lasting_url, &flags);

    let (mut rng, visits, mut samples) =
        (fastrand::Rng::with_seed(1), AtomicU64::new(0), Vec::new());
    for round in 1..=ROUNDS {
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            for mut rng in [(); 8].map(|()| rng.fork()) {
                let (url, is_over, visits) = (&proxy.url, &is_over, &visits);
                scope.spawn(move || {
                    while !is_over.load(Ordering::Relaxed) {
                        match visit(url, &mut rng) {
                            Ok(()) => drop(visits.fetch_add(1, Ordering::Relaxed)),
                            Err(error) => {
                                assert_ne!(error.kind(), ErrorKind::WouldBlock, "a client hung")
                            }
                        }
                        // The pause keeps closed ports from running out.
                        thread::sleep(Duration::from_millis(20));
                    }
                });
            }
            let end = Instant::now() + round_time;
            while Instant::now() < end {
                let pause = Duration::from_millis(rng.u64(100..2000));
                match rng.u8(..5) {
                    0 => server.restart(),
                    1 => drop(server.client().call("CLIENT KILL TYPE normal")),
                    2 => drop(server.client().call("DEBUG SLEEP 0.3")),
                    3 => drop((status(&proxy), get(&proxy, "/metrics"))),
                    _ => {
                        doomed.process.kill();
                        thread::sleep(pause);
                        doomed = gateway(&doomed_url, &server.url(), &[]);
                    }
                }
                thread::sleep(pause);
            }
            is_over.store(true, Ordering::Relaxed);
        });

        // At rest each of the two threads has at most its checker, and the gateway only the probe.
        eventually("all is at rest", || {
            let (near, far) = (status(&proxy), status(&lasting));
            let count = |list: &Value| list.as_array().unwrap().len();
            let is_checker = |link: &Value| link["use"] == "checker";
            count(&near["clients"]) == 0
                && near["links"].as_array().unwrap().iter().all(is_checker)
                && near["upstreams"][0]["active"] == true
                && count(&far["clients"]) == 1
        });
        assert_eq!(metric(&proxy, "buffered_bytes"), 0.0);
        let sample = [&proxy.process, &lasting.process].map(|process| {
            [
                process.memory("VmRSS"),
                process.memory("VmPin"),
                process.descriptors() as u64,
            ]
        });
        println!(
            "round {round}, {visits:?} clients: [KiB, locked KiB, descriptors] of the proxy and the gateway are {sample:?}"
        );
        samples.push(sample.concat());
    }

    let switches = metric(&proxy, "upstream_switches_total");
    println!(
        "{switches} changes of route, {} links lost",
        metric(&proxy, "links_lost_total")
    );
    assert!(switches > 0.0 && visits.into_inner() > 1000);
    let (early, late) = samples.split_at(samples.len() / 2);
    // A checker or a caller may be there or not.
    for (column, slack) in [SLACK_KIB, 256, 3].repeat(2).into_iter().enumerate() {
        let median = |samples: &[Vec<u64>]| {
            let mut values: Vec<u64> = samples.iter().map(|sample| sample[column]).collect();
            values.sort_unstable();
            values[values.len() / 2]
        };
        assert!(
            median(late) <= median(early) + slack,
            "column {column} has grown"
        );
    }
}
