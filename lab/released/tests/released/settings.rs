//! Flags, variables, and the files that users keep.

use std::fs;
use std::process::Command;

use rdmux_testkit::{Process, Server};
use serde_json::{Value, json};

use crate::names::{assert_kept, of_json};
use crate::{command, data, json, lines, printed};

/// With `--check`, nothing listens or connects.
fn check(role: &str) -> Command {
    command(&format!("rdmux {role} --check"))
}

/// A key's values, as they are written after its flag. A switch has none.
fn texts(value: &toml::Value) -> Vec<String> {
    match value {
        toml::Value::Array(items) => items.iter().flat_map(texts).collect(),
        toml::Value::Boolean(_) => Vec::new(),
        toml::Value::String(text) => vec![text.clone()],
        number => vec![number.to_string()],
    }
}

#[test]
fn each_setting_is_a_key_a_flag_and_a_variable() {
    // A test may be kept off the processor that a file names.
    let cpus = ["--cpus".into(), rustix::thread::sched_getcpu().to_string()];
    for name in ["server", "cluster", "sentinel", "server-0.2", "cluster-0.2"] {
        let path = data(&format!("settings/{name}.toml"));
        let table: toml::Table = fs::read_to_string(&path).unwrap().parse().unwrap();
        let (mut flags, mut variables) = (Vec::new(), Vec::new());
        for (key, value) in &table {
            let mut texts = texts(value);
            if texts.is_empty() {
                flags.push(format!("--{key}"));
                texts.push(value.to_string());
            } else if key != "cpus" {
                flags.extend(texts.iter().map(|text| format!("--{key}={text}")));
            }
            let variable = format!("RDMUX_{}", key.to_uppercase().replace('-', "_"));
            variables.push((variable, texts.join(",")));
        }
        let cpus = &cpus[..2 * usize::from(table.contains_key("cpus"))];

        for role in ["proxy", "gateway"] {
            let [
                mut by_file,
                mut by_named_file,
                mut by_flags,
                mut by_variables,
            ] = [role; 4].map(check);
            by_file.arg("--config").arg(&path);
            by_named_file.env("RDMUX_CONFIG", &path);
            by_flags.args(&flags).current_dir(data("settings"));
            by_variables
                .envs(variables.clone())
                .current_dir(data("settings"));
            let summary = printed(by_file.args(cpus));
            for mut other in [by_named_file, by_flags, by_variables] {
                assert_eq!(printed(other.args(cpus)), summary, "{other:?}");
            }
        }
        printed(
            command("rdmux doctor")
                .args(&flags)
                .args(cpus)
                .arg("--help"),
        );
    }
}

#[test]
fn config_files_mean_what_they_did() {
    for (name, meanings) in [
        ("example", &["rdma://192.0.2.1:6379", "shared"][..]),
        (
            "spellings",
            &[":6380", ":7000", "dedicated", "threads=2", "1024KiB"],
        ),
    ] {
        let summary = printed(
            check("proxy")
                .arg("--config")
                .arg(data(&format!("settings/{name}.toml"))),
        );
        for meaning in meanings {
            assert!(summary.contains(meaning), "{name}: {summary}");
        }
    }
}

/// Arguments are read in order, so `--help` is reached only if all before it are accepted.
#[test]
fn command_lines_are_accepted() {
    for line in lines("commands.txt") {
        printed(command(&line).arg("--help"));
    }
}

#[test]
fn login_files_log_in() {
    let server = Server::redis(&["--requirepass", "hunter2"]);
    let mut direct = server.client();
    direct.call("AUTH hunter2");
    direct.call_with(&[
        b"ACL",
        b"SETUSER",
        b"operator",
        b"on",
        b">open sesame",
        b"+@all",
    ]);
    for name in ["password", "user", "windows"] {
        let mut doctor = command(&format!(
            "rdmux doctor {} --json --control-login",
            server.url()
        ));
        let report = json(doctor.arg(data("logins").join(name)));
        let mut findings = report["findings"].as_array().unwrap().iter();
        let login = findings.find(|finding| finding["check"] == "login");
        assert_eq!(login.unwrap()["level"], "ok", "{name}");
    }
}

/// Each flow's name, start, duration and rate.
fn timetable(results: &Value) -> Value {
    let flows = results["flows"].as_array().unwrap().iter();
    let keys = ["name", "start_seconds", "duration_seconds", "set_rate"];
    flows
        .map(|flow| json!(keys.map(|key| &flow[key])))
        .collect()
}

#[test]
fn a_scenario_with_every_key_runs() {
    let server = Server::redis(&[]);
    let mut agent = Process::spawn(&mut command("rdmux-bench agent --listen 127.0.0.1:0"));
    agent.await_output("\n");
    let output = agent.output();
    let address = output.split_whitespace().last().unwrap();
    let run = format!(
        "rdmux-bench run --json --agent near={address} --target {}",
        server.url()
    );
    let results = json(command(&run).arg(data("scenarios/every-key.toml")));

    let flows = json!([["mixed", 0.1, 0.2, 1000.0], ["flow 2", 0.0, 0.1, 1000.0]]);
    assert_eq!(timetable(&results), flows);
    assert_eq!(results["name"], "Every key");
    assert_eq!(results["interval_seconds"], 0.05);
    let mut direct = server.client();
    for (key, size) in [
        ("rdmux-bench:mixed", ":1024\r\n"),
        ("rdmux-bench:flow 2", ":7\r\n"),
    ] {
        assert_eq!(
            direct.call_with(&[b"STRLEN", key.as_bytes()]),
            size.as_bytes()
        );
    }
    assert_kept("results.txt", of_json(&results));
}

/// They would fill a network for seconds, so they get no server. The results still list their flows.
#[test]
fn the_shipped_scenarios_open() {
    let incast = json!([
        ["a", 0.0, 8.0, 2e4],
        ["b", 2.0, 6.0, 2e4],
        ["c", 4.0, 4.0, 2e4]
    ]);
    let bystander = json!([
        ["a", 2.0, 4.0, 35e3],
        ["b", 2.0, 4.0, 35e3],
        ["bystander", 0.0, 8.0, 2e3]
    ]);
    let folder = tempfile::tempdir().unwrap();
    let nowhere = format!("unix://{}/absent", folder.path().display());
    for (name, flows) in [("incast", incast), ("bystander", bystander)] {
        let mut run = command("rdmux-bench run --json --target");
        run.arg(&nowhere)
            .arg(data(&format!("scenarios/{name}.toml")));
        let output = run.output().unwrap();
        let results = serde_json::from_slice(&output.stdout);
        let results = results.unwrap_or_else(|_| panic!("{name}: {output:?}"));
        assert_eq!(timetable(&results), flows);
    }
}
