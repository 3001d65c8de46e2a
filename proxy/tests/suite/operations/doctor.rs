//! `rdmux doctor`, on the mistakes that a new user makes.

use rdmux_testkit::{Server, free_port};

use super::*;
use crate::rig::*;

/// Checks the exit status, and that one finding has this level and these words.
#[track_caller]
fn expect(command: &mut Command, check: &str, level: &str, words: &str) {
    let (is_ok, output) = outcome(command.arg("--json"));
    let report: Value = serde_json::from_str(&output).expect(&output);
    assert_eq!(
        (is_ok, &report["ok"]),
        (level != "failure", &is_ok.into()),
        "{output}"
    );
    let is_it = |found: &Value| {
        found["check"] == check && found["level"] == level && found.to_string().contains(words)
    };
    assert!(
        report["findings"].as_array().unwrap().iter().any(is_it),
        "{output}"
    );
    assert!(!output.contains("hunter2"), "{output}");
}

fn doctor(url: &str) -> Command {
    rdmux(&["doctor", url])
}

#[test]
fn it_tells_of_the_route_the_login_and_the_server() {
    let chain = Chain::before(Server::redis(&["--requirepass", "secret"]), &[]);
    let (ring, place) = (
        &chain.gateway.url,
        format!("127.0.0.1:{}", chain.server.port),
    );
    let logged_in = || {
        let mut command = doctor(ring);
        command.env("REDISCLI_AUTH", "secret");
        command
    };
    expect(&mut logged_in(), "round-trip", "ok", "µs over shm");
    expect(&mut logged_in(), "window", "ok", "gateway grants 128 KiB");
    expect(&mut logged_in(), "version", "ok", "Redis ");
    expect(&mut doctor(ring), "login", "warning", "demands a password");
    expect(
        &mut doctor(&format!("redis://:hunter2@{place}")),
        "login",
        "failure",
        "WRONGPASS",
    );
    expect(
        &mut doctor(&format!(":{}", free_port())),
        "connect",
        "failure",
        "correct the address",
    );
}

#[test]
fn a_gateway_whose_server_is_down_is_not_taken_for_a_path_that_drops_large_packets() {
    let chain = Chain::new(&[]);
    drop(chain.server);
    let words = "its own server is down";
    expect(&mut doctor(&chain.gateway.url), "server", "failure", words);
}

#[test]
fn it_warns_of_an_output_limit_that_shared_links_would_pass() {
    let server = Server::redis(&[]);
    let url = server.url();
    expect(&mut doctor(&url), "output-limit", "ok", "has none");
    for limit in ["normal 1048576 0 0", "normal 0 65536 10"] {
        let order = ["CONFIG", "SET", "client-output-buffer-limit", limit].map(str::as_bytes);
        assert_eq!(server.client().call_with(&order), OK.as_bytes());
        expect(&mut doctor(&url), "output-limit", "warning", limit);
    }
    let (_, report) = outcome(doctor(&url).args(DEDICATED));
    assert!(
        report.contains("is a primary") && !report.contains("output-limit"),
        "{report}"
    );
}

#[test]
fn it_warns_of_a_replica_and_of_a_login_that_may_not_run_info() {
    let server = Server::redis(&[]);
    let orders = format!(
        "ACL SETUSER app on >hunter2 +@all -@dangerous; REPLICAOF 127.0.0.1 {}",
        free_port()
    );
    assert_eq!(server.client().call(&orders), OK.repeat(2));
    expect(&mut doctor(&server.url()), "role", "warning", "READONLY");

    let limited = || doctor(&format!("redis://app:hunter2@127.0.0.1:{}", server.port));
    expect(
        &mut limited(),
        "version",
        "warning",
        "to tell servers apart",
    );
    expect(&mut limited(), "role", "warning", "READONLY");
    expect(&mut limited(), "output-limit", "ok", "not checked");
}

#[test]
fn a_wrong_control_login_is_logged_at_the_start() {
    let (server, file) = (
        Server::redis(&["--requirepass", "secret"]),
        tempfile::NamedTempFile::new().unwrap(),
    );
    std::fs::write(&file, "hunter2").unwrap();
    let mut proxy = proxy(
        &server.url(),
        &["--control-login", file.path().to_str().unwrap()],
    );
    proxy.process.await_output("WRONGPASS");
    assert!(proxy.process.output().contains("--control-login"));
    assert!(!proxy.process.output().contains("hunter2"));
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs an RDMA device"]
fn it_tells_of_the_device_and_of_what_does_not_answer_rdma() {
    let (valkey, host) = (Server::valkey(&[]), rdmux_testkit::rdma_host());
    let url = valkey.rdma_url();
    expect(&mut rdmux(&["doctor"]), "addresses", "ok", &host);
    expect(&mut doctor(&url), "window", "ok", "Valkey grants 1024 KiB");
    expect(
        &mut doctor(&url),
        "server-memory",
        "ok",
        "is taken to have 8MiB",
    );
    expect(
        &mut doctor("rdma://127.0.0.1"),
        "connect",
        "failure",
        "no RDMA interface reaches",
    );
    let mut cramped = rdmux_testkit::with_locked_memory(64, &doctor(&url));
    expect(&mut cramped, "locked-memory", "failure", "prlimit");
    let redis = Server::redis(&["--bind", &host]);
    expect(
        &mut doctor(&redis.rdma_url()),
        "connect",
        "failure",
        "answers TCP there, but not RDMA",
    );

    let proxy = proxy(&url, &METRICS);
    let _client = served(&proxy);
    let report = status(&proxy);
    let mut numbers =
        (report["links"].as_array().unwrap().iter()).map(|it| &it["ring"]["queue_pair"]);
    let number = numbers.find(|it| it.is_number()).unwrap();
    let known = run(Command::new("rdma").args(["resource", "show", "qp"]), b"");
    assert!(String::from_utf8_lossy(&known).contains(&format!(" lqpn {number} ")));
    let page = get(&proxy, "/metrics").1;
    assert!(page.contains("rdmux_device_duplicates_received_total{device="));
    assert!(!page.contains("rxe") || !page.contains("cnps"));
    assert!(metric(&proxy, "pinned_bytes") >= (1060 << 10) as f64);
}
