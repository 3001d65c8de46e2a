//! What real cards do and Soft-RoCE does not. These run only on the software card, whose settings imitate them.

use std::process::Command;

use rdmux_testkit::{
    Client, Rdmux, Server, encode, eventually, rdma_host, valkey_program, with_locked_memory,
};

use crate::operations::{metric, outcome, rdmux};
use crate::rig::*;
use crate::verbs::is_on_software_card;

fn with(settings: &str, mut command: Command) -> Command {
    assert!(is_on_software_card(), "this test needs `lab/card`");
    command.envs(settings.split(' ').filter_map(|it| it.split_once('=')));
    command
}

fn valkey(settings: &str) -> (Server, String) {
    let limited = with_locked_memory(8192, &valkey_program("server"));
    let server = Server::with_rdma(with(settings, limited), &[]);
    let url = server.rdma_url();
    (server, url)
}

fn start(settings: &str, role: &str, listen: &str, upstream: &str, flags: &[&str]) -> Rdmux {
    Rdmux::start(&mut with(settings, command(role, listen, upstream, flags)))
}

#[test]
#[ignore = "needs the software card"]
fn the_main_job_works_on_each_kind_of_card() {
    for settings in [
        "CARD_IWARP=1",
        "CARD_RNR_RETRY=0",
        "CARD_SETUP_MICROS=3000 CARD_MTU=1024",
    ] {
        let ((valkey, url), redis) = (valkey(settings), Server::redis(&[]));
        let gateway = start(
            settings,
            "gateway",
            &format!("rdma://{}:0", rdma_host()),
            &redis.url(),
            &["--allow", &rdma_host()],
        );
        for (url, server, peer) in [
            (&url, &valkey, &valkey.process),
            (&gateway.url, &redis, &gateway.process),
        ] {
            let proxy = start(settings, "proxy", LOOPBACK, url, &[]);
            check_redis_tools(&proxy, server);
            // In dedicated mode each of these is a write of its own, which takes one of the peer's receives.
            let proxy = start(
                settings,
                "proxy",
                LOOPBACK,
                url,
                &["--mode", "dedicated", "--metrics", ":0"],
            );
            let mut client = served(&proxy);
            peer.pause();
            write_one_by_one(&proxy, &mut client, &encode(&["INCR", "n"]), 2000);
            peer.resume();
            (1..=2000).for_each(|n| assert_eq!(client.text(), format!(":{n}\r\n"), "{settings}"));
        }
    }
}

#[test]
#[ignore = "needs the software card"]
fn a_mismatched_mtu_is_named() {
    let (_valkey, url) = valkey("CARD_MTU=1024");
    let mut proxy = start("CARD_MTU=4096", "proxy", LOOPBACK, &url, &[]);
    let (is_fit, report) = outcome(&mut with("CARD_MTU=4096", rdmux(&["doctor", &url])));
    let line = report
        .lines()
        .find(|line| line.starts_with("FAIL  transfer"));
    assert!(
        !is_fit && line.is_some_and(|it| it.contains("smaller RDMA MTU")),
        "{report}"
    );
    proxy.process.await_output("smaller RDMA MTU");
    let (is_fit, report) = outcome(&mut with("CARD_MTU=1024", rdmux(&["doctor", &url])));
    assert!(
        is_fit && report.contains("4 MB went each way over rdma"),
        "{report}"
    );

    let redis = Server::redis(&[]);
    let mut gateway = start(
        "CARD_MTU=1024",
        "gateway",
        &format!("rdma://{}:0", rdma_host()),
        &redis.url(),
        &["--allow", &rdma_host()],
    );
    let _proxy = start("CARD_MTU=4096", "proxy", LOOPBACK, &gateway.url, &[]);
    gateway
        .process
        .await_output("MTU is 4096 and this host's is 1024");
}

#[test]
#[ignore = "needs the software card"]
fn a_stale_queue_pair_number_is_passed_over() {
    let (_valkey, url) = valkey("CARD_STALE_QPN=1");
    let proxy = start("CARD_STALE_QPN=1", "proxy", LOOPBACK, &url, DEDICATED);
    (0..30).for_each(|_| drop(served(&proxy)));
    assert!(!proxy.process.output().contains("ERROR"));
}

/// Writes a request many times, each after the proxy, which must have `--metrics`, has taken the last.
fn write_one_by_one(proxy: &Rdmux, client: &mut Client, request: &[u8], count: u32) {
    let taken = || metric(proxy, "requests_total");
    let before = taken();
    for number in 1..=count {
        client.write(request);
        eventually("it is taken", || taken() == before + f64::from(number));
    }
}
