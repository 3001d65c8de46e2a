//! Two guests on a cable. `lab/pair` runs `far_side` in one, and all the other tests in the other.
//!
//! These change the settings of the interface `lab0`, so they refuse to run anywhere else.

mod encryption;
mod investigations;

use std::process::Command;
use std::time::{Duration, Instant};

use rdmux_testkit::{Client, Process, Rdmux, Server, bulk, eventually, noise, rdma_host, run};

use crate::operations::fallback;
use crate::rig::*;

// The far side's ports. Redis and Valkey are reached by TCP too, to see what they see.
const OPEN_GATEWAY: u16 = 7001;
const GUARDED_GATEWAY: u16 = 7002;
const VALKEY: u16 = 7003;
const REDIS: u16 = 7004;
const ENCRYPTED_GATEWAY: u16 = 7005;

const TOS: &str = "106";

fn proxy(upstream: &str, flags: &[&str]) -> Rdmux {
    crate::rig::proxy(upstream, &[flags, crate::valkey::UNLIMITED].concat())
}

fn peer(scheme: &str, port: u16) -> String {
    format!("{scheme}://{}:{port}", std::env::var("RDMA_PEER").unwrap())
}

fn netem(settings: &str) {
    assert_ne!(
        std::env::var("RDMA_PEER").unwrap(),
        rdma_host(),
        "use lab/pair"
    );
    let command = format!("qdisc replace dev lab0 root netem {settings}");
    run(Command::new("tc").args(command.split(' ')), b"");
}

/// Waits until the far side is up, with no loss in this direction.
fn far_redis() -> Client {
    netem("loss 0%");
    let url = peer("tcp", REDIS);
    eventually("the far side is up", || {
        std::net::TcpStream::connect(&url[6..]).is_ok()
    });
    Client::connect(&url)
}

fn device_counter(name: &str) -> u64 {
    let path = format!("/sys/class/infiniband/rxe0/ports/1/hw_counters/{name}");
    std::fs::read_to_string(path)
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

/// Not a test, but the servers for the others. It runs until its guest is stopped.
#[test]
#[ignore = "runs under lab/pair"]
fn far_side() {
    netem("loss 0%");
    let (host, redis) = (rdma_host(), Server::redis(&[]));
    let at = |scheme, port| format!("{scheme}://{host}:{port}");
    let port = VALKEY.to_string();
    let allow = ["--allow", "192.0.2.0/24"];
    // All the tests use it in turn, so their leaks add up.
    let mut valkey = Server::valkey_unlimited(&[
        "--rdma-port",
        &port,
        "--port",
        &port,
        "--bind",
        &host,
        "--protected-mode",
        "no",
    ]);
    // The near side would see only that Valkey has gone, and `lab/pair` shows what this side prints.
    std::thread::spawn(move || {
        while !valkey.process.has_exited() {
            std::thread::sleep(Duration::from_millis(100));
        }
        eprintln!("Valkey has ended:\n{:.4000}", valkey.process.output());
    });
    let _open = gateway(
        &at("rdma", OPEN_GATEWAY),
        &redis.url(),
        &[&allow[..], &["--tos", TOS]].concat(),
    );
    // It has no --allow, which `gateway` would add.
    let _guarded = Rdmux::start(&mut command(
        "gateway",
        &at("rdma", GUARDED_GATEWAY),
        &redis.url(),
        &[],
    ));
    let pki = crate::tls::Pki::new();
    let _encrypted = gateway(
        &at("rdma+tls", ENCRYPTED_GATEWAY),
        &redis.url(),
        &[&allow[..], &pki.listener_flags()].concat(),
    );
    redis
        .client()
        .call_with(&[b"SET", b"authority", &std::fs::read(&pki.ca).unwrap()]);
    let _door = gateway(&at("tcp", REDIS), &redis.url(), &allow);

    // The near side sets this side's loss through a list, and gets a counter back.
    let mut orders = redis.client();
    orders.socket().set_read_timeout(None).unwrap();
    while let Some(settings) = orders.call("BLPOP netem 0").lines().nth(4) {
        netem(settings);
        let gaps = device_counter("out_of_seq_request");
        assert_eq!(orders.call(&format!("RPUSH done {gaps}")), ":1\r\n");
    }
    panic!("Redis gave no order");
}

/// Sets the loss in both directions. Returns how many gaps the far device has answered with a NAK.
fn set_loss(redis: &mut Client, settings: &str) -> u64 {
    redis.call_with(&[b"RPUSH", b"netem", settings.as_bytes()]);
    let done = redis.call("BLPOP done 0");
    netem(settings);
    done.lines().nth(4).unwrap().parse().unwrap()
}

mod near_side {
    use super::*;

    #[test]
    #[ignore = "runs under lab/pair"]
    fn a_cut_link_is_noticed_at_both_ends() {
        let mut redis = far_redis();
        let urls = [
            peer("rdma", OPEN_GATEWAY),
            peer("rdma", VALKEY),
            peer("tcp", REDIS),
        ];
        let proxies = urls.map(|url| proxy(&url, DEDICATED));
        let mut idle = proxies.each_ref().map(served);
        let mut busy = proxies.each_ref().map(served);
        assert_eq!(idle[0].call("CLIENT SETNAME doomed"), OK);
        let sharing = proxy(&peer("rdma", VALKEY), &[]);
        let (mut counting, mut resting) = (served(&sharing), served(&sharing));

        netem("loss 100%");
        let cut = Instant::now();
        busy.iter_mut().for_each(|client| client.send("PING"));
        counting.send("INCR n");
        for client in busy.iter_mut().chain(&mut idle).chain([&mut counting]) {
            assert_eq!(client.rest(), "");
        }
        println!("noticed after {:?}", cut.elapsed());
        assert!(cut.elapsed() < Duration::from_secs(15));
        assert!(
            proxies
                .iter()
                .all(|proxy| proxy.process.output().contains("lost a link"))
        );

        // The client that had nothing in flight is closed when no new link can be had.
        assert_eq!(resting.rest(), "");

        netem("loss 0%");
        eventually("the gateway notices", || {
            !redis.call("CLIENT LIST").contains("doomed")
        });
        for proxy in &proxies {
            eventually("it recovers", || is_serving(proxy));
        }
        eventually("it recovers", || is_serving(&sharing));
        assert_eq!(sharing.client().call("GET n"), "$-1\r\n");

        // They may still be opening links. A kill would withdraw those requests, which crashes Valkey.
        for mut proxy in proxies.into_iter().chain([sharing]) {
            proxy.process.terminate();
            assert!(proxy.process.wait().success());
        }
    }

    /// The first time the server is far and keeps its device. The second time it is a gateway here,
    /// which loses its listener too.
    #[test]
    #[ignore = "runs under lab/pair"]
    fn deleting_the_device_moves_traffic_to_tcp_and_back() {
        far_redis();
        let rdma = |words: &str| drop(run(Command::new("rdma").args(words.split(' ')), b""));
        let check = |first: &str, second: &str| {
            let proxy = fallback::proxy_over(
                first,
                second,
                &["--rdma-overflow", "rdma", "--valkey-memlock", "unlimited"],
            );
            let cut = || rdma("link delete rxe0");
            let mend = || rdma("link add rxe0 type rxe netdev lab0");
            fallback::check_round_trip(&proxy, &mut Client::connect(second), "rdma", cut, mend);
        };
        check(&peer("rdma", VALKEY), &peer("tcp", VALKEY));
        let redis = Server::redis(&[]);
        check(&crate::verbs::rdma_gateway(&redis, &[]).url, &redis.url());
    }

    #[test]
    #[ignore = "runs under lab/pair"]
    fn a_remote_rdma_peer_needs_a_password() {
        let mut redis = far_redis();
        let proxy = proxy(&peer("rdma", GUARDED_GATEWAY), DEDICATED);
        assert!(proxy.client().call("PING").starts_with("-DENIED"));
        assert_eq!(redis.call("CONFIG SET requirepass secret"), OK);
        assert_eq!(
            proxy.client().call("AUTH secret; PING"),
            [OK, PONG].concat()
        );
        redis.call_with(&[b"CONFIG", b"SET", b"requirepass", b""]);
    }

    #[test]
    #[ignore = "runs under lab/pair"]
    fn both_ends_mark_their_packets() {
        far_redis();
        let (far, near) = (std::env::var("RDMA_PEER").unwrap(), rdma_host());
        // The open gateway has --tos, and Valkey has none.
        let cases: [(_, &[&str], _); 2] =
            [(OPEN_GATEWAY, &[], far), (VALKEY, &["--tos", TOS], near)];
        for (port, flags, source) in cases {
            let proxy: Rdmux = proxy(&peer("rdma", port), &[DEDICATED, flags].concat());
            let mut client = served(&proxy);
            // Opcode 11 is a whole WRITE_WITH_IMM.
            let filter =
                format!("src {source} and udp port 4791 and udp[8] = 11 and ip[1] = {TOS}");
            let arguments = [
                "--immediate-mode",
                "-Z",
                "root",
                "-nc1",
                "-i",
                "lab0",
                &filter,
            ];
            let mut capture = Process::spawn(Command::new("tcpdump").args(arguments));
            capture.await_output("listening on");
            assert_eq!(client.call("PING"), PONG);
            capture.await_output("1 packet captured");
        }
    }

    #[test]
    #[ignore = "runs under lab/pair"]
    fn data_arrives_intact_through_packet_loss() {
        let mut redis = far_redis();
        let proxies = [OPEN_GATEWAY, VALKEY].map(|port| proxy(&peer("rdma", port), DEDICATED));
        let clients = proxies.each_ref().map(served);
        let before = device_counter("completer_retry_err");
        set_loss(&mut redis, "loss 2%");
        for mut client in clients {
            for size in (0..40).map(|n| n * 997).chain([1 << 20, 4 << 20]) {
                let value = noise(size);
                assert_eq!(client.call_with(&[b"SET", b"k", &value]), OK.as_bytes());
                assert!(client.call_with(&[b"GET", b"k"]) == bulk(&value));
            }
        }
        set_loss(&mut redis, "loss 0%");
        assert!(device_counter("completer_retry_err") > before + 10);
    }
}
