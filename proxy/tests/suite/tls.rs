//! TLS at either side of the proxy, against OpenSSL's in Redis and its tools.

use std::process::Command;

use rdmux_certificates::{Authority, Identity, LOCAL};
use rdmux_client::{Config, Connection, Resp3Frame, TlsClient, TlsFiles};
use rdmux_testkit::{Cluster, Process, Rdmux, Server, eventually, free_port, redis_program, run};

use crate::operations::{metric, outcome, rdmux, status};
use crate::rig::*;

/// An authority, and a certificate that serves either end on this host.
pub(crate) struct Pki {
    pub(crate) authority: Authority,
    pub(crate) ca: String,
    pub(crate) own: Identity,
}

impl Pki {
    pub(crate) fn new() -> Self {
        let authority = Authority::default();
        Self {
            ca: authority.certificate(),
            own: authority.issue("own", LOCAL, 30),
            authority,
        }
    }

    pub(crate) fn listener_flags(&self) -> [&str; 4] {
        [
            "--tls-cert",
            &self.own.certificate,
            "--tls-key",
            &self.own.key,
        ]
    }

    pub(crate) fn upstream_flags(&self) -> [&str; 6] {
        [
            "--upstream-ca",
            &self.ca,
            "--upstream-cert",
            &self.own.certificate,
            "--upstream-key",
            &self.own.key,
        ]
    }

    /// A proxy whose listener is encrypted.
    pub(crate) fn listener(&self, upstream: &str, flags: &[&str]) -> Rdmux {
        let flags = [&self.listener_flags(), flags].concat();
        Rdmux::start(&mut command(
            "proxy",
            "rediss://127.0.0.1:0",
            upstream,
            &flags,
        ))
    }

    pub(crate) fn connect(&self, url: &str) -> rdmux_client::Result<Connection> {
        let (mut config, mut files) = (url.parse::<Config>()?, TlsFiles::default());
        files.ca = Some(self.ca.clone().into());
        config.link.tls_client = Some(TlsClient::load(&files).unwrap());
        (config.link.connect_timeout, config.reply_timeout) =
            (rdmux_testkit::PATIENCE, Some(rdmux_testkit::PATIENCE));
        Connection::open(config)
    }

    /// Checks that a new client, which trusts this authority, gets an answer at `url`.
    #[track_caller]
    pub(crate) fn check_ping(&self, url: &str) {
        let reply = self.connect(url).unwrap().call(["PING"]).unwrap();
        assert_eq!(reply.as_str(), Some("PONG"));
    }

    /// What gives a Redis this certificate. It then demands one from its clients too.
    fn redis_flags<'a>(&'a self, shown: &'a Identity) -> [&'a str; 6] {
        [
            "--tls-cert-file",
            &shown.certificate,
            "--tls-key-file",
            &shown.key,
            "--tls-ca-cert-file",
            &self.ca,
        ]
    }

    /// A Redis with a TLS port beside its plain one, and the URL of that port.
    pub(crate) fn redis(&self, shown: &Identity, flags: &[&str]) -> (Server, String) {
        let port = free_port().to_string();
        let server =
            Server::redis(&[&self.redis_flags(shown)[..], &["--tls-port", &port], flags].concat());
        (server, format!("rediss://127.0.0.1:{port}"))
    }

    fn tool(&self, name: &str, proxy: &Rdmux) -> Command {
        let mut tool = redis_program(name);
        tool.args(proxy.host_and_port())
            .args(["--tls", "--cacert", &self.ca]);
        tool
    }
}

#[test]
fn redis_tools_work_through_tls_at_both_sides_and_links_are_still_shared() {
    let pki = Pki::new();
    let (server, url) = pki.redis(&pki.own, &[]);
    for mode in ["shared", "dedicated"] {
        let proxy = pki.listener(
            &url,
            &[&pki.upstream_flags()[..], &["--mode", mode]].concat(),
        );
        server.client().call("FLUSHALL");
        check_values(|| pki.tool("cli", &proxy), &server);
        check_benchmark(|| pki.tool("benchmark", &proxy), &server);
    }
    let proxy = pki.listener(&url, &pki.upstream_flags());
    let mut clients: Vec<_> = (0..30).map(|_| pki.connect(&proxy.url).unwrap()).collect();
    clients
        .iter_mut()
        .for_each(|it| drop(it.call(["INCR", "shared"]).unwrap()));
    assert_eq!(server.client().call("GET shared"), "$2\r\n30\r\n");
    let status = status(&proxy);
    assert!(status["links"].as_array().unwrap().len() <= 2, "{status}");
    assert_eq!(status["clients"][0]["transport"], "tcp+tls");
}

#[test]
fn a_ring_between_two_rdmux_ends_is_encrypted() {
    let (pki, server, folder) = (Pki::new(), Server::redis(&[]), tempfile::tempdir().unwrap());
    let ring = format!("shm+tls://{}/ring", folder.path().display());
    let _gateway = gateway(
        &ring,
        &server.url(),
        &[&pki.listener_flags()[..], &["--tls-client-ca", &pki.ca]].concat(),
    );
    let proxy = proxy(&ring, &pki.upstream_flags());
    check_redis_tools(&proxy, &server);
    check_last_commands(&proxy, &server);
    check_blocked_client_leaves(&proxy, &server);
    let (is_fit, report) = outcome(rdmux(&["doctor", &ring]).args(pki.upstream_flags()));
    assert!(
        is_fit && report.contains("server's certificate is valid until"),
        "{report}"
    );
}

#[test]
fn a_cluster_is_reached_by_tls_alone() {
    let (pki, ports) = (Pki::new(), [(); 3].map(|()| free_port().to_string()));
    // The nodes announce addresses, and their certificate has only a name.
    let (shown, next) = (
        pki.authority.issue("node", &["db.example"], 30),
        std::cell::Cell::new(0),
    );
    let cluster = Cluster::of(|arguments| {
        let own = [
            "--tls-port",
            &ports[next.replace(next.get() + 1)],
            "--tls-cluster",
            "yes",
        ];
        Server::redis(&[arguments, &pki.redis_flags(&shown), &own].concat())
    });
    let flags = [
        &pki.upstream_flags()[..],
        &["--cluster", "--upstream-server-name", "db.example"],
    ]
    .concat();
    let proxy = proxy(&format!("rediss://127.0.0.1:{}", ports[0]), &flags);
    let mut client = served(&proxy);
    assert_eq!(
        client.call("SET a 1; SET b 2; SET c 3; DBSIZE"),
        OK.repeat(3) + ":3\r\n"
    );
    cluster
        .nodes
        .iter()
        .for_each(|node| assert_eq!(node.client().call("DBSIZE"), ":1\r\n"));
    let links = status(&proxy)["links"].to_string();
    assert!(
        ports
            .iter()
            .all(|port| links.contains(&format!("rediss://127.0.0.1:{port}")))
            && !links.contains("tcp://"),
        "{links}"
    );
}

#[test]
fn a_sentinel_and_its_primary_are_reached_by_tls_alone() {
    let (pki, folder, port) = (
        Pki::new(),
        tempfile::tempdir().unwrap(),
        free_port().to_string(),
    );
    let (primary, url) = pki.redis(&pki.own, &[]);
    let monitor = format!(
        "sentinel monitor main 127.0.0.1 {} 1\n",
        url.rsplit(':').next().unwrap()
    );
    std::fs::write(folder.path().join("conf"), monitor).unwrap();
    let mut sentinel = redis_program("server");
    sentinel.args([
        "conf",
        "--sentinel",
        "--bind",
        "127.0.0.1",
        "--port",
        "0",
        "--tls-port",
        &port,
        "--tls-replication",
        "yes",
    ]);
    let mut sentinel = Process::spawn_in(folder, sentinel.args(pki.redis_flags(&pki.own)));
    sentinel.await_output("+monitor");
    let proxy = proxy(
        &format!("rediss://127.0.0.1:{port}"),
        &[&pki.upstream_flags()[..], &["--sentinel", "main"]].concat(),
    );
    eventually("it serves", || is_serving(&proxy));
    assert_eq!(served(&proxy).call("INCR n"), ":1\r\n");
    assert_eq!(primary.client().call("GET n"), "$1\r\n1\r\n");
    assert_eq!(status(&proxy)["upstreams"][0]["address"], url);
}

#[test]
fn the_log_and_doctor_say_what_is_wrong_with_an_upstream_and_nothing_goes_in_the_clear() {
    let pki = Pki::new();
    let issue = |label, names, days| pki.authority.issue(label, names, days);
    let all = pki.upstream_flags();
    for (shown, flags, expected) in [
        (
            issue("misnamed", &["db.example"], 1),
            &all[..],
            "not valid for the name 127.0.0.1, but for db.example",
        ),
        (issue("old", LOCAL, -1), &all, "certificate expired at"),
        (
            pki.own.clone(),
            &all[2..],
            "not signed by a trusted authority",
        ),
        (pki.own.clone(), &all[..2], "demands a client certificate"),
    ] {
        let (server, url) = pki.redis(&shown, &[]);
        let mut proxy = proxy(&url, flags);
        proxy.client().send("SET leaked 1");
        proxy.process.await_output(expected);
        let (is_fit, report) = outcome(rdmux(&["doctor", &url]).args(flags));
        assert!(!is_fit && report.contains(expected), "{report}");
        assert_eq!(server.client().call("DBSIZE"), ":0\r\n");
    }
    let (server, url) = pki.redis(&pki.own, &[]);
    let report = outcome(&mut rdmux(&["doctor", &url.replace("rediss", "redis")])).1;
    assert!(report.contains("is a TLS port"), "{report}");
    let mut proxy = proxy(
        &server.url().replace("tcp", "rediss"),
        &[&all[..], &["--connect-timeout", "500ms"]].concat(),
    );
    proxy.process.await_output("its TLS port");
}

#[test]
fn a_listener_tells_a_plain_client_so_and_logs_a_missing_certificate() {
    let (pki, server) = (Pki::new(), Server::redis(&[]));
    let mut proxy = pki.listener(&server.url(), &["--tls-client-ca", &pki.ca]);
    let said = outcome(
        redis_program("cli")
            .args(proxy.host_and_port())
            .args(["SET", "k", "v"]),
    )
    .1;
    assert!(said.contains("ERR this port speaks TLS"), "{said}");
    proxy.process.await_output("does not speak TLS");
    assert!(
        pki.connect(&proxy.url)
            .and_then(|mut it| it.call(["SET", "k", "v"]))
            .is_err()
    );
    proxy.process.await_output("showed no certificate");
    let own = ["--cert", &pki.own.certificate, "--key", &pki.own.key];
    assert_eq!(
        run(pki.tool("cli", &proxy).args(own).arg("DBSIZE"), b""),
        b"0\n"
    );
}

#[test]
fn clients_that_never_finish_their_handshakes_hold_nobody_up_and_are_closed() {
    let (pki, server) = (Pki::new(), Server::redis(&[]));
    let proxy = pki.listener(&server.url(), &["--connect-timeout", "5s"]);
    let plain = proxy.url.replace("rediss", "tcp");
    let mut silent: Vec<_> = (0..600)
        .map(|_| rdmux_testkit::Client::connect(&plain))
        .collect();
    silent
        .iter_mut()
        .step_by(2)
        .for_each(|it| it.write(&[22, 3, 1, 2]));
    pki.check_ping(&proxy.url);
    silent.iter_mut().for_each(|it| assert_eq!(it.rest(), ""));
}

#[test]
fn flags_that_would_leave_traffic_in_the_clear_are_refused() {
    let pki = Pki::new();
    for (listen, flags, expected) in [
        (
            LOOPBACK,
            &pki.listener_flags()[..],
            "for an encrypted listener",
        ),
        (LOOPBACK, &pki.upstream_flags(), "for an encrypted upstream"),
        ("rediss://:0", &[], "needs a certificate"),
        (
            "rediss://:0",
            &["--tls-cert", &pki.own.certificate],
            "no private key",
        ),
    ] {
        let message = failure(command("proxy", listen, ":1", flags).arg("--check"));
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
#[ignore = "needs Valkey"]
fn a_certificates_user_is_kept_until_reset_on_valkey() {
    let (pki, port) = (Pki::new(), free_port().to_string());
    let own = ["--tls-port", &port, "--tls-auth-clients-user", "CN"];
    let flags = [&pki.redis_flags(&pki.own)[..], &own].concat();
    let server = Server::start(rdmux_testkit::valkey_program("server"), &flags);
    let mut admin = server.client();
    admin.call("ACL SETUSER own on ~* +@all; ACL SETUSER admin on >pw +@all; AUTH admin pw");
    let (url, flags) = (format!("rediss://127.0.0.1:{port}"), pki.upstream_flags());
    for (rules, refusal) in [("-@write", "-NOPERM"), ("off", "-NOAUTH")] {
        assert_eq!(admin.call(&format!("ACL SETUSER default {rules}")), OK);
        let gateway = gateway(LOOPBACK, &url, &flags);
        for proxy in [proxy(&url, &flags), proxy(&gateway.url, &[])] {
            for _ in 0..2 {
                let mut client = proxy.client();
                assert_eq!(client.call("SET k v; RESET"), "+OK\r\n+RESET\r\n");
                assert!(client.call("SET k v").starts_with(refusal), "{rules}");
                assert!(
                    proxy
                        .client()
                        .call("AUTH admin no")
                        .starts_with("-WRONGPASS")
                );
            }
        }
    }
}

#[test]
fn the_metrics_show_when_a_servers_certificate_expires_and_that_links_then_fail() {
    let pki = Pki::new();
    let (server, url) = pki.redis(&pki.own, &[]);
    let proxy = proxy(
        &url,
        &[&pki.upstream_flags()[..], &["--metrics", ":0"]].concat(),
    );
    let series = |name| metric(&proxy, &format!("{name}{{upstream=\"{url}\"}}"));
    let mut client = served(&proxy);
    let left = series("upstream_certificate_expiry_timestamp_seconds")
        - std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    assert_eq!((left / 86_400.0).round(), 30.0);
    assert_eq!(series("connect_failures_total"), 0.0);

    let Identity { certificate, key } = pki.authority.issue("old", LOCAL, -1);
    assert_eq!(
        server.client().call(&format!(
            "CONFIG SET tls-cert-file {certificate} tls-key-file {key}"
        )),
        OK
    );
    client.send("BLPOP needs-a-link 0");
    assert_eq!(client.rest(), "");
    assert!(series("connect_failures_total") > 0.0);
}
