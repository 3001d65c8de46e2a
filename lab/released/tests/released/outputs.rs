//! Metrics and JSON.

use std::fs;
use std::process::Command;

use rdmux_diagnose::counters::COUNTERS;
use rdmux_testkit::{Client, Process, Rdmux, Server, built, eventually, free_port};
use serde_json::Value;

use crate::names::{assert_kept, of_json, of_metrics};
use crate::{command, data, gateway, json};

#[test]
fn metrics() {
    let (server, metrics) = (Server::redis(&[]), format!("127.0.0.1:{}", free_port()));
    // The limit of locked memory has a metric only if there is one.
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -l 64 && exec \"$@\"", "-"]);
    limited.arg(built("rdmux"));
    limited.args(["proxy", "--listen", ":0", "--metrics", &metrics]);
    let _proxy = Rdmux::start(limited.args(["--upstream", &server.url()]));
    let get = |path: &str| {
        let mut client = Client::connect(&format!("tcp://{metrics}"));
        client.write(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes());
        client.rest()
    };
    for path in ["/healthz", "/readyz"] {
        eventually(path, || get(path).split(' ').nth(1) == Some("200"));
    }
    let response = get("/metrics");
    let page = response.split_once("\r\n\r\n").unwrap().1;
    assert_kept("metrics.txt", of_metrics(page));
}

/// They name the `rdmux_device_NAME_total` metrics, which have series only where there is a device.
#[test]
fn device_counters() {
    let names = COUNTERS.iter().map(|counter| counter.name.into());
    assert_kept("device-counters.txt", names);
}

#[test]
fn status() {
    let (server, folder) = (Server::redis(&[]), tempfile::tempdir().unwrap());
    let gateway = gateway(folder.path(), &server.url());
    let proxy = Rdmux::start(command("rdmux proxy --listen :0 --upstream").arg(&gateway.url));
    let [mut named, mut subscriber] = [proxy.client(), proxy.client()];
    named.call("CLIENT SETNAME one");
    named.call("GET key");
    subscriber.call("SUBSCRIBE news");
    let status = |process: &Rdmux| of_json(&json(command("rdmux status --json").arg(&process.url)));
    assert_kept("status.txt", [status(&proxy), status(&gateway)].concat());
}

#[test]
fn doctor() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::redis(&["--requirepass", "hunter2"]);
    let gateway = gateway(folder.path(), &server.url());
    let doctor = || command(&format!("rdmux doctor --json {}", gateway.url));
    let warned = json(&mut doctor());
    let passed = json(doctor().env("REDISCLI_AUTH", "hunter2"));
    let failed = doctor().env("REDISCLI_AUTH", "wrong").output().unwrap();
    assert_eq!(failed.status.code(), Some(1));
    let failed = serde_json::from_slice(&failed.stdout).unwrap();

    let reports = [passed, warned, failed];
    for (report, level) in reports.iter().zip(["ok", "warning", "failure"]) {
        let mut findings = report["findings"].as_array().unwrap().iter();
        let login = findings.find(|finding| finding["check"] == "login");
        assert_eq!(login.unwrap()["level"], level);
    }
    assert_kept("doctor.txt", reports.iter().flat_map(of_json));
}

#[test]
fn analyze() {
    let captures = fs::read_dir(data("captures")).unwrap();
    let names = captures.flat_map(|capture| {
        of_json(&json(
            command("rdmux analyze --json").arg(capture.unwrap().path()),
        ))
    });
    assert_kept("analyze.txt", names);
}

#[test]
fn log() {
    let server = Server::redis(&[]);
    let mut command = command("rdmux proxy --listen :0 --log-format json --upstream");
    let mut proxy = Process::spawn(command.arg(server.url()));
    proxy.await_output("\n");
    let line: Value = serde_json::from_str(proxy.output().lines().next().unwrap()).unwrap();
    assert_kept("log.txt", of_json(&line));
}

#[test]
fn comparison() {
    let folder = tempfile::tempdir().unwrap();
    let plan = "rdmux-bench host --load get:64:1:1 --rounds 1 --seconds 0.01 --only redis-rs,rdmux-client --out";
    crate::printed(command(plan).arg(folder.path()));
    let report = fs::read(folder.path().join("host.json")).unwrap();
    let report = serde_json::from_slice(&report).unwrap();
    assert_kept("comparison.txt", of_json(&report));
}
