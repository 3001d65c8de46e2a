//! SIGHUP.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rdmux_certificates::{Authority, LOCAL};
use rdmux_client::Frame;
use rdmux_testkit::{Balancer, Client, Cluster, Server, eventually, free_port};

use super::*;
use crate::rig::*;
use crate::routing::sentinel::service;
use crate::tls::Pki;

/// A proxy that has all its settings from a file.
pub(crate) struct Configured {
    pub(crate) proxy: Rdmux,
    folder: tempfile::TempDir,
}

impl Configured {
    pub(crate) fn new(settings: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rdmux.toml");
        fs::write(folder.path().join("login"), "control\nfirst\n").unwrap();
        fs::write(&path, Self::text(settings)).unwrap();
        let proxy = Rdmux::start(rdmux(&["proxy", "--config"]).arg(path));
        Self { proxy, folder }
    }

    fn text(settings: &str) -> String {
        let listen = if settings.contains("listen") {
            ""
        } else {
            "listen = ':0'"
        };
        format!("metrics = ':0'\n{listen}\n{settings}")
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn ask_for_reload(&self, settings: &str) {
        fs::write(self.path("rdmux.toml"), Self::text(settings)).unwrap();
        self.proxy.process.hang_up();
    }

    /// Returns what was logged meanwhile.
    pub(crate) fn reload(&self, settings: &str) -> String {
        let (count, logged) = (
            metric(&self.proxy, "reloads_total"),
            self.proxy.process.output().len(),
        );
        self.ask_for_reload(settings);
        eventually("it has reloaded", || {
            metric(&self.proxy, "reloads_total") > count
        });
        self.proxy.process.output().split_off(logged)
    }
}

#[test]
fn under_load_a_new_limit_login_and_certificate_close_nobody() {
    let (old, new, server) = (Pki::new(), Pki::new(), Server::redis(&[]));
    let mut direct = server.client();
    assert_eq!(direct.call("ACL SETUSER control on >first +@all"), OK);
    let settings = |pki: &Pki, limit: usize| {
        format!(
            "listen = 'rediss://:0'\nupstream = '{}'\nthreads = 2\ncontrol-login = 'login'\ntls-cert = '{}'\ntls-key = '{}'\nmax-clients = {limit}",
            server.url(),
            pki.own.certificate,
            pki.own.key
        )
    };
    let it = Configured::new(&settings(&old, 100));
    let connect = || old.connect(&it.proxy.url).unwrap();
    let (mut subscriber, mut blocked, mut queued) = (connect(), connect(), connect());
    subscriber.call(["SUBSCRIBE", "news"]).unwrap();
    queued
        .call(["MULTI"])
        .and_then(|_| queued.call(["INCR", "queued"]))
        .unwrap();
    let is_over = Arc::new(AtomicBool::new(false));
    let popped = thread::spawn(move || blocked.call(["BLPOP", "jobs", "0"]).unwrap());
    let writers = [(); 4].map(|()| {
        let (mut client, is_over) = (connect(), Arc::clone(&is_over));
        thread::spawn(move || {
            (0..)
                .take_while(|_| !is_over.load(Ordering::Relaxed))
                .map(|_| client.call(["INCR", "n"]).unwrap())
                .count()
        })
    });
    eventually("one is blocked", || direct.info("blocked_clients") == 1);

    assert_eq!(direct.call("ACL SETUSER control resetpass >second"), OK);
    fs::write(it.path("login"), "control\nsecond\n").unwrap();
    let log = it.reload(&settings(&new, 8));
    assert!(
        log.contains("changed: max-clients, tls-cert, tls-key"),
        "{log}"
    );
    assert!(
        old.connect(&it.proxy.url)
            .unwrap_err()
            .to_string()
            .contains("not signed by a trusted")
    );
    let mut eighth = None;
    eventually("the eighth is served", || {
        eighth = new
            .connect(&it.proxy.url)
            .ok()
            .and_then(|mut it| it.call(["PING"]).is_ok().then_some(it));
        eighth.is_some()
    });
    let ninth = new
        .connect(&it.proxy.url)
        .and_then(|mut it| it.call(["PING"]));
    assert!(ninth.is_err(), "{ninth:?}");
    // The probe's next connection can only be made with the new login.
    eventually("the probe is cut off", || {
        direct.call("CLIENT KILL USER control") == ":1\r\n"
    });
    eventually("the new login is used", || {
        direct.call("CLIENT LIST").contains("user=control")
    });

    assert_eq!(
        direct.call("PUBLISH news hello; RPUSH jobs one"),
        ":1\r\n:1\r\n"
    );
    assert!(matches!(popped.join().unwrap(), Frame::Array { .. }));
    is_over.store(true, Ordering::Relaxed);
    let total: usize = writers.map(|it| it.join().unwrap()).iter().sum();
    assert_eq!(direct.call("INCRBY n 0"), format!(":{total}\r\n"));
    assert!(matches!(
        queued.call(["EXEC"]).unwrap(),
        Frame::Array { .. }
    ));
    let pushes =
        std::iter::from_fn(|| subscriber.next_push(Some(rdmux_testkit::PATIENCE)).unwrap());
    assert!(pushes.take(2).any(|it| format!("{it:?}").contains("hello")));
}

#[test]
fn a_certificate_that_is_renewed_in_place_is_read_again() {
    let (pki, server) = (Pki::new(), Server::redis(&[]));
    let proxy = pki.listener(&server.url(), &METRICS);
    let expiry = || {
        metric(
            &proxy,
            "certificate_expiry_timestamp_seconds{flag=\"tls-cert\"}",
        )
    };
    let before = expiry();
    pki.authority.issue("own", LOCAL, 90);
    proxy.process.hang_up();
    eventually("it is in use", || expiry() > before + 59.0 * 86_400.0);
    pki.check_ping(&proxy.url);
}

#[test]
fn a_bad_file_changes_nothing_and_says_why() {
    let (pki, server, other) = (Pki::new(), Server::redis(&[]), Authority::default());
    let (old, foreign) = (
        pki.authority.issue("old", LOCAL, -1),
        other.issue("foreign", LOCAL, 1),
    );
    let settings = |upstream: &str, certificate: &str, key: &str| {
        format!(
            "listen = 'rediss://:0'\nupstream = '{upstream}'\ntls-cert = '{certificate}'\ntls-key = '{key}'\n"
        )
    };
    let (url, own, stranger) = (server.url(), &pki.own, Server::redis(&[]));
    let good = settings(&url, &own.certificate, &own.key);
    let it = Configured::new(&good);
    let mut client = pki.connect(&it.proxy.url).unwrap();
    for (text, expected) in [
        (format!("{good}upstream = 'redis://:hunter2"), "line 7"),
        (format!("{good}max-client = 5"), "Did you mean max-clients"),
        (
            format!("{good}side-upstream = ':{}'", free_port()),
            "nothing is listening",
        ),
        (
            format!("{good}side-upstream = '{}'", stranger.url()),
            "another server",
        ),
        (
            settings(&stranger.url(), &own.certificate, &own.key) + "sentinel = 'main'",
            "needs a restart",
        ),
        (
            format!("{good}control-login = 'absent'"),
            "cannot read the login",
        ),
        (
            settings(&url, &own.certificate, &foreign.key),
            "belong together",
        ),
        (settings(&url, &old.certificate, &old.key), "has expired"),
        (
            settings(&format!(":{}", free_port()), &own.certificate, &own.key),
            "nothing is listening",
        ),
        (
            settings(&it.proxy.url, &own.certificate, &own.key),
            "connect to itself",
        ),
    ] {
        let log = it.reload(&format!("{text}\nmax-clients = 1"));
        assert!(
            log.contains("nothing has changed")
                && log.contains(expected)
                && !log.contains("hunter2"),
            "{log}"
        );
        assert_eq!(
            (
                metric(&it.proxy, "reload_failed"),
                metric(&it.proxy, "clients_limit")
            ),
            (1.0, 65_536.0)
        );
        client
            .call(["PING"])
            .and_then(|_| pki.connect(&it.proxy.url)?.call(["PING"]))
            .unwrap();
    }
    assert!(it.reload(&good).contains("No setting has changed"));
    assert_eq!(metric(&it.proxy, "reload_failed"), 0.0);
}

#[test]
fn a_setting_that_needs_a_restart_is_named_each_time_and_the_rest_apply() {
    let server = Server::redis(&[]);
    let upstream = format!("upstream = '{}'\n", server.url());
    let it = Configured::new(&upstream);
    let mut client = served(&it.proxy);
    let changed = format!(
        "{upstream}threads = 3\nlisten = ':1'\ncluster = true\nrequest-timeout = '100ms'\nmax-value-size = 1000"
    );
    for _ in 0..2 {
        let log = it.reload(&changed);
        assert!(
            log.contains("need a restart") && log.contains("cluster, listen, threads"),
            "{log}"
        );
    }
    server.process.pause();
    assert!(client.call("GET k").contains("--request-timeout"));
    server.process.resume();
    assert!(
        served(&it.proxy)
            .call(&format!("SET k {}", "x".repeat(2000)))
            .starts_with("-ERR")
    );

    it.reload(&format!("{upstream}log-level = 'error'"));
    assert_eq!(it.reload(&format!("{upstream}log-level = 'error'")), "");
    assert!(it.reload(&upstream).contains("changed: log-level"));
}

#[test]
fn another_server_closes_every_client_of_the_old_one() {
    check_new_upstream(Server::redis, Server::url);
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs an RDMA device"]
fn clients_move_to_a_new_upstream_over_verbs() {
    check_new_upstream(Server::valkey, Server::rdma_url);
}

fn check_new_upstream(start: fn(&[&str]) -> Server, url: fn(&Server) -> String) {
    for mode in ["", "share-subscriptions = true", "mode = 'dedicated'"] {
        let (first, second) = (start(&[]), start(&[]));
        let settings = |server: &Server| format!("upstream = '{}'\n{mode}", url(server));
        let it = Configured::new(&settings(&first));
        let mut clients: [Client; 6] = [(); 6].map(|()| served(&it.proxy));
        let [plain, watcher, pinned, subscriber, blocked, paused] = &mut clients;
        let mut direct = first.client();
        assert_eq!(plain.call("SELECT 2; INCR n"), "+OK\r\n:1\r\n");
        assert_eq!(watcher.call("WATCH w"), OK);
        pinned.call("CLIENT ID");
        subscriber.call("SUBSCRIBE news");
        blocked.send("BLPOP jobs 0");
        eventually("one is blocked", || direct.info("blocked_clients") == 1);
        direct.call("CLIENT PAUSE 90000 WRITE");
        paused.send("SET lost 1");
        eventually("one is paused", || direct.info("blocked_clients") == 2);

        assert!(it.reload(&settings(&second)).contains("are closed"));
        for client in &mut clients {
            assert_eq!(client.rest(), "", "{mode}");
        }
        eventually("none is left", || direct.info("blocked_clients") == 0);
        assert_eq!(direct.call("CLIENT UNPAUSE; EXISTS lost"), "+OK\r\n:0\r\n");
        assert_eq!(served(&it.proxy).call("INCR n"), ":1\r\n");
        assert_eq!(second.client().call("INCR n"), ":2\r\n");
        assert_eq!(get(&it.proxy, "/readyz").0, 200);
    }
}

#[test]
fn another_address_of_the_same_server_closes_nobody() {
    let server = Server::redis(&[]);
    let balancer = Balancer::before(&server);
    let it = Configured::new(&format!("upstream = '{}'", server.url()));
    let [mut plain, mut subscriber] = [(); 2].map(|()| served(&it.proxy));
    subscriber.call("SUBSCRIBE news");
    assert_eq!(plain.call("INCR n"), ":1\r\n");
    let log = it.reload(&format!("upstream = '{}'", balancer.url));
    assert!(log.contains("no client is closed"), "{log}");
    assert_eq!(plain.call("INCR n; PUBLISH news x"), ":2\r\n:1\r\n");
    assert!(subscriber.text().contains("message"));
}

#[test]
fn the_seeds_of_another_cluster_close_every_client_of_the_old_one() {
    let (first, second) = (Cluster::redis(0, &[]), Cluster::redis(0, &[]));
    let settings = |node: &Server| format!("cluster = true\nupstream = '{}'", node.url());
    let it = Configured::new(&settings(&first.nodes[0]));
    let mut client = served(&it.proxy);
    it.reload(&settings(&first.nodes[1]));
    assert_eq!(client.call("INCR {b}n"), ":1\r\n");
    it.reload(&settings(&second.nodes[1]));
    assert_eq!(client.rest(), "");
    assert_eq!(served(&it.proxy).call("INCR {b}n"), ":1\r\n");
    assert_eq!(second.nodes[0].client().call("INCR {b}n"), ":2\r\n");
}

#[test]
fn a_route_that_a_reload_adds_is_fallen_back_on() {
    let mut chain = Chain::new(&[]);
    let it = Configured::new(&format!("upstream = '{}'", chain.gateway.url));
    let mut client = served(&it.proxy);
    it.reload(&format!(
        "upstream = '{},{}'",
        chain.gateway.url,
        chain.server.url()
    ));
    eventually("the two are compared", || {
        it.proxy
            .process
            .output()
            .contains("reaches the same server")
    });
    assert_eq!(client.call("INCR n"), ":1\r\n");
    chain.gateway.process.kill();
    eventually("it falls back", || metric(&it.proxy, "fallback") == 1.0);
    assert_eq!(served(&it.proxy).call("INCR n"), ":2\r\n");
}

#[test]
fn an_authority_that_the_upstream_would_fail_is_refused() {
    let (pki, other, server) = (Pki::new(), Pki::new(), Server::redis(&[]));
    let gateway = pki.listener(&server.url(), &[]);
    let settings = |pki: &Pki| format!("upstream = '{}'\nupstream-ca = '{}'", gateway.url, pki.ca);
    let it = Configured::new(&settings(&pki));
    assert!(
        it.reload(&settings(&other))
            .contains("not signed by a trusted authority")
    );
    assert!(served(&it.proxy).call("BLPOP none 0.01").starts_with("*-1"));
}

#[test]
fn sentinels_can_be_replaced() {
    let (mut primary, _replica, mut sentinels) = service();
    let settings = |url: &str| format!("sentinel = 'main'\nupstream = '{url}'");
    let it = Configured::new(&settings(&sentinels[0].1));
    let mut client = served(&it.proxy);
    assert!(
        it.reload(&settings(&primary.url()))
            .contains("no upstream can be used")
    );
    // What is known of the primary must outlast the reload, since no new connection could ask it.
    assert_eq!(client.call("CONFIG SET maxclients 1"), OK);
    it.reload(&settings(&sentinels[1].1));
    sentinels[0].0.kill();
    eventually("the new one is asked", || {
        status(&it.proxy)["sentinels"][0]["address"] == sentinels[1].1
    });
    assert_eq!(client.call("INCR n"), ":1\r\n");
    primary.process.kill();
    eventually("it follows the failover", || {
        it.proxy.process.output().contains("the primary is now")
    });
}

#[test]
fn settings_from_a_pipe_outlive_a_reload() {
    let server = Server::redis(&[]);
    let script = format!(
        "exec \"$0\" proxy --listen :0 --config <(echo 'upstream = \"{}\"') --control-login <(printf 'default\\npw')",
        server.url()
    );
    let mut proxy =
        Rdmux::start(Command::new("bash").args(["-c", &script, env!("CARGO_BIN_EXE_rdmux")]));
    proxy.process.hang_up();
    proxy.process.await_output("No setting has changed");
    served(&proxy);
}

#[test]
fn a_login_in_the_url_is_for_rdmux_alone() {
    let server = Server::redis(&["--requirepass", "hunter2"]);
    let it = Configured::new(&format!(
        "upstream = 'redis://default:hunter2@127.0.0.1:{}/0'",
        server.port
    ));
    assert!(it.proxy.client().call("GET k").starts_with("-NOAUTH"));
    let mut direct = server.client();
    direct.call("AUTH hunter2");
    eventually("the probe has logged in", || {
        direct
            .call("INFO commandstats")
            .contains("cmdstat_ping:calls=3")
    });
    let log = it.reload(&format!(
        "upstream = 'redis://:hunter3@127.0.0.1:{}'",
        server.port
    ));
    let shown = [
        log,
        status(&it.proxy).to_string(),
        get(&it.proxy, "/metrics").1,
    ];
    assert!(
        shown[0].contains("changed: upstream") && !shown.concat().contains("hunter"),
        "{shown:?}"
    );
}
