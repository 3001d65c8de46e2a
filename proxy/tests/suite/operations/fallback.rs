//! Several `--upstream`s.

use std::cell::RefCell;

use rdmux_testkit::{Client, Server, eventually};

use super::*;
use crate::rig::*;
use crate::writers::Writers;

pub(crate) fn proxy_over(first: &str, second: &str, flags: &[&str]) -> Rdmux {
    let own = ["--upstream", second, "--return-after", "1s"];
    proxy(first, &[&own[..], &METRICS, flags].concat())
}

/// Takes the first route away under load and gives it back. `ring` is its transport.
pub(crate) fn check_round_trip(
    proxy: &Rdmux,
    reader: &mut Client,
    ring: &str,
    cut: impl FnOnce(),
    mend: impl FnOnce(),
) {
    let links = |transport: &str| {
        let series = |usage| format!("links{{transport=\"{transport}\",use=\"{usage}\"}}");
        ["shared", "leased", "pinned"].map(|usage| metric(proxy, &series(usage)))
    };
    let writers = Writers::start(&proxy.url, &["", "", "CLIENT SETNAME named"], &["moving"]);
    let mut idle = served(proxy);
    // A named client keeps no link to Valkey's RDMA port.
    let named = f64::from(!get(proxy, "/metrics").1.contains("rdmux_valkey_links{"));
    assert_eq!((links(ring), links("tcp")), ([1.0, named, 0.0], [0.0; 3]));

    cut();
    eventually("it falls back", || metric(proxy, "fallback") == 1.0);
    writers.await_progress();
    let (mut subscriber, mut watcher) = (served(proxy), served(proxy));
    subscriber.call("SUBSCRIBE news");
    assert_eq!(
        watcher.call("WATCH w; MULTI; INCR w"),
        "+OK\r\n+OK\r\n+QUEUED\r\n"
    );
    assert_eq!((links(ring), links("tcp")[0]), ([0.0; 3], 1.0));
    let connections = metric(proxy, "connections_total");

    mend();
    // Only the pin and the open transaction stay behind.
    eventually("it returns", || {
        links("tcp") == [0.0, 1.0, 1.0] && links(ring)[0] == 1.0
    });
    writers.await_progress();
    assert_eq!(
        metric(proxy, "connections_total"),
        connections,
        "a client was closed"
    );
    assert_eq!(watcher.call("EXEC; DEL w"), "*1\r\n:1\r\n:1\r\n");
    assert_eq!(idle.call("PUBLISH news back"), ":1\r\n");
    assert!(subscriber.text().ends_with("back\r\n"));
    assert_eq!(
        (links("tcp"), metric(proxy, "fallback")),
        ([0.0, 0.0, 1.0], 0.0)
    );

    let record = writers.stop();
    record.check(reader);
    assert_eq!(record.errors, [""; 0]);
    let log = proxy.process.output();
    assert!(log.contains("ERROR FALLING BACK") && log.contains("returning from"));
    reader.call("FLUSHALL");
}

#[test]
fn traffic_falls_back_and_returns_in_order() {
    let (server, folder) = (Server::redis(&[]), tempfile::tempdir().unwrap());
    let ring = format!("shm://{}/ring", folder.path().display());
    let first = RefCell::new(gateway(&ring, &server.url(), &[]));
    let proxy = proxy_over(&ring, &server.url(), &[]);
    let cut = || first.borrow_mut().process.kill();
    let mend = || drop(first.replace(gateway(&ring, &server.url(), &[])));
    check_round_trip(&proxy, &mut server.client(), "shm", cut, mend);
}

#[test]
fn a_first_route_that_is_down_from_the_start_costs_no_client_an_error() {
    let server = Server::redis(&[]);
    for mode in ["shared", "dedicated"] {
        let mut proxy = proxy_over("shm:///nowhere", &server.url(), &["--mode", mode]);
        served(&proxy);
        proxy
            .process
            .await_output("nothing shows that they reach the same server");
    }
}

#[test]
fn a_route_is_not_used_unless_it_may_be_to_the_same_server() {
    let (mut first, other) = (Server::redis(&[]), Server::redis(&[]));
    let mut astray = proxy_over(&first.url(), &other.url(), &[]);
    astray.process.await_output("it reaches another server");
    first.process.kill();
    assert!(!is_serving(&astray));

    assert_eq!(other.client().call("CONFIG SET requirepass secret"), OK);
    let mut blind = proxy_over(&first.url(), &other.url(), &[]);
    blind.process.await_output("Give a --control-login");
    assert_eq!(blind.client().rest(), "");

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "secret").unwrap();
    let flags = ["--control-login", file.path().to_str().unwrap()];
    let sighted = proxy_over(&first.url(), &other.url(), &flags);
    assert_eq!(
        sighted.client().call("AUTH secret; DBSIZE"),
        "+OK\r\n:0\r\n"
    );
}

#[test]
fn a_hung_gateway_is_left_and_a_named_client_outlives_a_dead_one() {
    let mut chain = Chain::new(&[]);
    let mut proxy = proxy_over(
        &chain.gateway.url,
        &chain.server.url(),
        &["--connect-timeout", "1s"],
    );
    let mut named = served(&proxy);
    assert_eq!(named.call("CLIENT SETNAME n; INCR n"), "+OK\r\n:1\r\n");
    chain.gateway.process.pause();
    served(&proxy);
    proxy.process.await_output("FALLING BACK");
    chain.gateway.process.kill();
    eventually("its link has gone", || {
        metric(&proxy, "links{transport=\"shm\",use=\"leased\"}") == 0.0
    });
    assert_eq!(named.call("CLIENT GETNAME"), "$1\r\nn\r\n");
    assert_eq!(named.call("WAIT 0 0"), ":0\r\n");
}
