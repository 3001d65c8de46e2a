//! Changing `--control-login` and `--sentinel-login` while the proxy runs.

use std::fs;
use std::path::PathBuf;

use rdmux_testkit::{Cluster, Server, eventually, free_port, redis_program};
use tempfile::TempDir;

use super::*;
use crate::rig::*;

struct LoginFile {
    path: PathBuf,
    folder: TempDir,
}

impl LoginFile {
    fn new(text: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("login");
        fs::write(&path, text).unwrap();
        Self { path, folder }
    }

    fn path(&self) -> &str {
        self.path.to_str().unwrap()
    }

    /// In one step, so that the proxy never sees half of it.
    fn replace(&self, text: &str) {
        let draft = self.folder.path().join("draft");
        fs::write(&draft, text).unwrap();
        fs::rename(draft, &self.path).unwrap();
    }
}

/// Gives the user `own` this password alone, and ends its connections.
fn set_password(server: &Server, password: &str) {
    let orders = format!("ACL SETUSER own on resetpass >{password} +@all; CLIENT KILL USER own");
    assert!(server.client().call(&orders).starts_with(OK));
}

fn await_readiness(proxy: &Rdmux, code: u16) {
    eventually("/readyz changes", || get(proxy, "/readyz").0 == code);
}

#[test]
fn readiness_recovers_when_the_file_is_corrected() {
    let (server, file) = (Server::redis(&[]), LoginFile::new("own\nhunter1"));
    set_password(&server, "hunter1");
    let flags = [METRICS, ["--control-login", file.path()]].concat();
    let proxy = proxy(&server.url(), &flags);
    await_readiness(&proxy, 200);
    set_password(&server, "hunter2");
    await_readiness(&proxy, 503);
    file.replace("own\nhunter2");
    await_readiness(&proxy, 200);
    assert!(!proxy.process.output().contains("hunter"));
}

#[test]
fn a_spoiled_file_is_logged_once_and_the_last_login_is_kept() {
    let (server, file) = (Server::redis(&[]), LoginFile::new("own\nhunter1"));
    set_password(&server, "hunter1");
    let flags = [METRICS, ["--control-login", file.path()]].concat();
    let mut proxy = proxy(&server.url(), &flags);
    let mut direct = server.client();
    let mut check = |complaint: &str| {
        proxy.process.await_output(complaint);
        // Each new connection reads the file.
        for _ in 0..2 {
            eventually("it has logged in again", || {
                direct.call("CLIENT KILL USER own") == ":1\r\n"
            });
        }
        let log = proxy.process.output();
        assert_eq!(log.matches(complaint).count(), 1, "{log}");
        assert!(!log.contains("hunter"), "{log}");
    };
    file.replace("own\nhunter2\nhunter3");
    check("must hold a user and a password");
    fs::remove_file(file.path()).unwrap();
    check("cannot read the login");
}

#[test]
fn a_fallback_becomes_usable_when_the_file_names_a_user_who_may_ask() {
    let (server, file) = (Server::redis(&[]), LoginFile::new("mute\nhunter1"));
    server.client().call("ACL SETUSER mute on >hunter1 +ping");
    set_password(&server, "hunter2");
    let gateway = gateway(LOOPBACK, &server.url(), &[]);
    let flags = ["--upstream", &gateway.url, "--control-login", file.path()];
    let mut proxy = proxy(&server.url(), &flags);
    proxy.process.await_output("will not fall back");
    file.replace("own\nhunter2");
    proxy.process.await_output("reaches the same server");
}

#[test]
fn workers_ask_about_commands_with_the_new_login() {
    let (server, file) = (Server::redis(&[]), LoginFile::new("own\nhunter1"));
    set_password(&server, "hunter2");
    let proxy = proxy(&server.url(), &["--control-login", file.path()]);
    file.replace("own\nhunter2");
    let mut direct = server.client();
    eventually("it asks as that user", || {
        assert!(proxy.client().call("NOSUCH").starts_with("-ERR unknown"));
        let clients = direct.call("CLIENT LIST");
        (clients.lines()).any(|it| it.contains("cmd=command|info") && it.contains("user=own"))
    });
}

#[test]
fn a_cluster_is_followed_again_when_the_file_is_corrected() {
    let (cluster, file) = (Cluster::redis(0, &[]), LoginFile::new("own\nhunter1"));
    let set_all = |password| (cluster.nodes.iter()).for_each(|it| set_password(it, password));
    set_all("hunter1");
    let mut proxy = crate::routing::cluster_proxy(&cluster, &["--control-login", file.path()]);
    set_all("hunter2");
    proxy.process.await_output("WRONGPASS");

    let order = format!("CLUSTER SETSLOT 0 NODE {}", cluster.id(2));
    for node in cluster.nodes.iter().rev() {
        assert_eq!(node.client().call(&order), OK);
    }
    file.replace("own\nhunter2");
    proxy.process.await_output("slots have moved");
}

#[test]
fn a_sentinel_is_heard_when_the_file_is_corrected() {
    let (server, file) = (Server::redis(&[]), LoginFile::new("hunter1"));
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    let settings = format!(
        "port {port}\nbind 127.0.0.1\nrequirepass hunter2\nsentinel monitor main 127.0.0.1 {} 1\n",
        server.port
    );
    fs::write(folder.path().join("conf"), settings).unwrap();
    let mut sentinel =
        Process::spawn_in(folder, redis_program("server").args(["conf", "--sentinel"]));
    sentinel.await_output("+monitor");

    let flags = ["--sentinel", "main", "--sentinel-login", file.path()];
    let mut proxy = proxy(&format!(":{port}"), &flags);
    proxy.process.await_output("WRONGPASS");
    file.replace("hunter2");
    eventually("it serves", || is_serving(&proxy));
}

#[test]
fn a_pipe_is_read_only_once() {
    let server = Server::redis(&[]);
    set_password(&server, "hunter2");
    let flags = [METRICS, ["--control-login", "/dev/stdin"]].concat();
    let command = command("proxy", LOOPBACK, &server.url(), &flags);
    let proxy = Rdmux::start(&mut after("exec < <(printf 'own\\nhunter2')", &command));
    await_readiness(&proxy, 200);
    assert!(!proxy.process.output().contains("must hold"));
}
