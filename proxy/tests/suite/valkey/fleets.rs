//! Twenty proxies with default flags share one budget.

use std::process::Command;
use std::thread;

use rdmux_testkit::{Cluster, Process, Rdmux, Server, eventually, run};

use super::*;
use crate::operations::{METRICS, get};

const PROXIES: usize = 20;

/// Starts them all before it waits for any.
fn start_at_once(upstream: impl Fn(usize) -> String, flags: &[&str]) -> Vec<Rdmux> {
    let spawn = |own| {
        Process::spawn(&mut command(
            "proxy",
            LOOPBACK,
            &upstream(own),
            &[flags, &METRICS].concat(),
        ))
    };
    let processes: Vec<_> = (0..PROXIES).map(spawn).collect();
    processes.into_iter().map(Rdmux::adopt).collect()
}

/// Returns how many of the proxies have carried clients' requests by RDMA.
fn use_all_at_once(proxies: &[Rdmux], login: Option<&str>) -> usize {
    thread::scope(|scope| {
        for (own, proxy) in proxies.iter().enumerate() {
            scope.spawn(move || use_everything(proxy, login, own));
        }
    });
    proxies
        .iter()
        .filter(|it| {
            metric(it, "completions_total") > 0.0
                && links(it, "rdma", "shared") + links(it, "rdma", "spare") > 0.0
        })
        .count()
}

/// Gives the server an address for each proxy. Seats go by the address, so each proxy is then as good as on a host of its own.
fn address_for(own: usize, valkey: &Server) -> String {
    let host = format!("192.0.2.{}", 100 + own);
    run(
        Command::new("ip").args(["address", "replace", &format!("{host}/32"), "dev", "lo"]),
        b"",
    );
    format!("rdma://{host}:{}", valkey.port)
}

fn valkey_on_every_address(arguments: &[&str]) -> Server {
    assert!(
        crate::verbs::is_on_software_card(),
        "this test needs `lab/card`"
    );
    Server::valkey(&[&["--bind", "0.0.0.0", "--rdma-bind", "0.0.0.0"], arguments].concat())
}

#[test]
#[ignore = "needs the software card"]
fn on_one_host_they_start_at_once() {
    for (arguments, login) in [
        (&[][..], None),
        (&["--requirepass", "secret"], Some("secret")),
    ] {
        let valkey = Server::valkey(arguments);
        let proxies = start_at_once(|_| valkey.rdma_url(), &[]);
        assert!(use_all_at_once(&proxies, login) > 0);
        assert_unharmed(&valkey);
    }
}

#[test]
#[ignore = "needs the software card"]
fn on_twenty_hosts_they_start_at_once() {
    let valkey = valkey_on_every_address(&[]);
    let proxies = start_at_once(|own| address_for(own, &valkey), &[]);
    assert!(use_all_at_once(&proxies, None) > 0);
    assert_unharmed(&valkey);
}

#[test]
#[ignore = "needs the software card"]
fn on_twenty_hosts_with_a_password_and_a_tcp_address_they_start_at_once() {
    let valkey = valkey_on_every_address(&["--requirepass", "secret"]);
    let upstream = |own| address_for(own, &valkey).replace("://", "://:secret@");
    let proxies = start_at_once(upstream, &["--side-upstream", &valkey.url()]);
    assert!(use_all_at_once(&proxies, Some("secret")) > 0);
    assert_unharmed(&valkey);
}

#[test]
#[ignore = "needs the software card"]
fn on_twenty_hosts_with_a_password_they_start_in_turn_and_return_at_once_after_a_restart() {
    let mut valkey = valkey_on_every_address(&["--requirepass", "secret"]);
    let start = |own| {
        let proxy = proxy(&address_for(own, &valkey), &METRICS);
        use_everything(&proxy, Some("secret"), own);
        assert!(own > 0 || links(&proxy, "rdma", "shared") > 0.0);
        proxy
    };
    let proxies: Vec<_> = (0..PROXIES).map(start).collect();
    // Their scouts have leaked so much that even the first has had to give its link up.
    assert_eq!(use_all_at_once(&proxies, Some("secret")), 0);
    assert_unharmed(&valkey);
    valkey.restart();
    proxies
        .iter()
        .for_each(|it| eventually("it is ready", || get(it, "/readyz").0 == 200));
    assert!(use_all_at_once(&proxies, Some("secret")) > 0);
    assert_unharmed(&valkey);
}

#[test]
#[ignore = "needs the software card"]
fn in_front_of_a_cluster_they_start_at_once() {
    let cluster = Cluster::valkey();
    let proxies = start_at_once(|own| cluster.nodes[own % 3].rdma_url(), &["--cluster"]);
    assert!(use_all_at_once(&proxies, None) > 0);
    cluster.nodes.iter().for_each(assert_unharmed);
}

#[test]
#[ignore = "needs the software card"]
fn with_no_limit_all_use_rdma() {
    let valkey = Server::valkey_unlimited(&[]);
    let proxies = start_at_once(|_| valkey.rdma_url(), UNLIMITED);
    assert_eq!(use_all_at_once(&proxies, None), PROXIES);
    proxies
        .iter()
        .for_each(|it| assert_eq!(metric(it, "overflow_links_total"), 0.0));
    assert_unharmed(&valkey);
}
