//! Which server `--sentinel` chooses, when the sentinels are wrong or have been repointed.

use rdmux_testkit::{Client, Process, Rdmux, Server, eventually, free_port, redis_program};
use serde_json::Value;

use crate::operations::{METRICS, get, outcome, rdmux, status};
use crate::rig::*;

/// A sentinel that never starts a failover, so it keeps naming the server that it was given.
struct Sentinel {
    process: Process,
    url: String,
}

impl Sentinel {
    fn start(server: &Server, epoch: u32, more: &str) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let settings = format!(
            "port {port}\nbind 127.0.0.1\nsentinel monitor main 127.0.0.1 {} 9\n\
             sentinel config-epoch main {epoch}\n{more}\n",
            server.port
        );
        std::fs::write(folder.path().join("conf"), settings).unwrap();
        let mut process =
            Process::spawn_in(folder, redis_program("server").args(["conf", "--sentinel"]));
        process.await_output("+monitor");
        let url = format!("tcp://127.0.0.1:{port}");
        Self { process, url }
    }

    fn repoint(&self, server: &Server) {
        let port = server.port;
        let orders = format!("SENTINEL REMOVE main; SENTINEL MONITOR main 127.0.0.1 {port} 9");
        assert_eq!(Client::connect(&self.url).call(&orders), OK.repeat(2));
    }
}

fn flags<'a>(sentinels: &'a [Sentinel], more: &[&'a str]) -> Vec<&'a str> {
    let urls = sentinels.iter().flat_map(|it| ["--upstream", &it.url]);
    (urls.chain(["--sentinel", "main"]).chain(more.to_vec())).collect()
}

fn start(sentinels: &[Sentinel], more: &[&str]) -> Rdmux {
    Rdmux::start(rdmux(&["proxy", "--listen", LOOPBACK]).args(flags(sentinels, more)))
}

fn doctor(sentinels: &[Sentinel]) -> (bool, String) {
    outcome(rdmux(&["doctor"]).args(flags(sentinels, &[])))
}

/// Whether a new client's requests reach this server.
fn reaches(proxy: &Rdmux, server: &Server) -> bool {
    let mut client = proxy.client();
    client.send("CONFIG GET port");
    let reply = client.try_reply().unwrap_or_default();
    reply.ends_with(format!("\n{}\r\n", server.port).as_bytes())
}

fn role_named_by_first(proxy: &Rdmux) -> Value {
    status(proxy)["sentinels"][0]["role"].take()
}

/// Its new primary does not exist, so no sentinel hears of another server through it.
fn demote(server: &mut Client) {
    let order = format!("REPLICAOF 127.0.0.1 {}", free_port());
    assert_eq!(server.call(&order), OK);
}

#[test]
fn repointed_sentinels_are_followed_while_one_is_dead() {
    let [old, new] = [(); 2].map(|()| Server::redis(&[]));
    let mut sentinels = [(); 3].map(|()| Sentinel::start(&old, 5, ""));
    let proxy = start(&sentinels, &[]);
    assert!(reaches(&proxy, &old));

    sentinels[2].process.kill();
    sentinels[..2].iter().for_each(|it| it.repoint(&new));
    eventually("it follows them", || reaches(&proxy, &new));
    let news = format!("the sentinel {} names {}", sentinels[0].url, new.url());
    eventually("it is logged", || proxy.process.output().contains(&news));
    let shown = status(&proxy)["sentinels"].take();
    assert_eq!(shown[0]["names"], new.url());
    assert!(shown[2]["names"].is_null() && shown[2]["last_error"].is_string());
}

#[test]
fn a_replica_is_passed_over_even_if_it_has_the_latest_epoch() {
    let [replica, primary] = [(); 2].map(|()| Server::redis(&[]));
    demote(&mut replica.client());
    let sentinels =
        [(&replica, 5), (&primary, 0)].map(|(it, epoch)| Sentinel::start(it, epoch, ""));
    let mut proxy = start(&sentinels, &[]);
    assert!(reaches(&proxy, &primary));

    (proxy.process).await_output(&format!("{} is a replica", replica.url()));
    let table = outcome(&mut rdmux(&["status", &proxy.url])).1;
    let is_shown = |line: &str| line.contains(&sentinels[0].url) && line.contains("replica");
    assert!(table.lines().any(is_shown), "{table}");
    let (is_ok, report) = doctor(&sentinels);
    let choice = format!("would use {}", primary.url());
    assert!(is_ok && report.contains(&choice), "{report}");
    assert!(report.lines().any(is_shown), "{report}");
}

#[test]
fn doctor_knows_a_sentinel_that_is_given_as_a_server() {
    let server = Server::redis(&[]);
    let sentinel = Sentinel::start(&server, 0, "");
    let report = outcome(&mut rdmux(&["doctor", &sentinel.url])).1;
    assert!(
        report.contains("--sentinel NAME") && !report.contains("replica"),
        "{report}"
    );
}

#[test]
fn a_demoted_primary_serves_nobody_until_it_is_promoted() {
    for mode in ["shared", "dedicated"] {
        let server = Server::redis(&[]);
        assert_eq!(server.client().call("SET k stale"), OK);
        let sentinels = [Sentinel::start(&server, 0, "")];
        let mut proxy = start(&sentinels, &[METRICS[0], METRICS[1], "--mode", mode]);
        let mut client = served(&proxy);

        demote(&mut server.client());
        proxy.process.await_output("no client is served");
        assert_eq!(role_named_by_first(&proxy), "replica");
        client.send("GET k");
        assert!(!client.try_reply().is_ok_and(|reply| reply[0] == b'$'));
        assert!(!reaches(&proxy, &server));
        assert_eq!(get(&proxy, "/readyz").0, 503);
        let (is_ok, report) = doctor(&sentinels);
        assert!(!is_ok && report.contains("is a replica"), "{report}");

        assert_eq!(server.client().call("REPLICAOF NO ONE"), OK);
        eventually("it is used again", || reaches(&proxy, &server));
        eventually("it is ready", || get(&proxy, "/readyz").0 == 200);
    }
}

#[test]
fn the_role_is_checked_with_a_login_that_may_run_nothing() {
    let server = Server::redis(&["--requirepass", "secret"]);
    let mut direct = server.client();
    direct.call("AUTH secret; ACL SETUSER watcher on >hunter2 -@all");
    let login = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&login, "watcher\nhunter2\n").unwrap();
    let sentinels = [Sentinel::start(&server, 0, "")];
    let proxy = start(
        &sentinels,
        &["--control-login", login.path().to_str().unwrap()],
    );
    assert_eq!(role_named_by_first(&proxy), "primary");

    demote(&mut direct);
    eventually("it is noticed", || role_named_by_first(&proxy) == "replica");
    assert!(!proxy.process.output().contains("hunter2"));
}

#[test]
fn with_no_login_the_sentinels_word_is_taken_for_the_role() {
    let server = Server::redis(&["--requirepass", "secret"]);
    let sentinels = [Sentinel::start(
        &server,
        0,
        "sentinel auth-pass main secret",
    )];
    let mut proxy = start(&sentinels, &[]);
    assert_eq!(proxy.client().call("AUTH secret; SET k v"), OK.repeat(2));
    proxy.process.await_output("cannot check the role");
    assert_eq!(role_named_by_first(&proxy), "unknown");
    let (is_ok, report) = doctor(&sentinels);
    assert!(is_ok && report.contains("will not tell"), "{report}");

    let mut direct = server.client();
    direct.call("AUTH secret");
    demote(&mut direct);
    // A sentinel asks for the role when it reconnects, and otherwise only every 10 s.
    direct.call("CLIENT KILL TYPE normal");
    proxy.process.await_output("no client is served");
}
