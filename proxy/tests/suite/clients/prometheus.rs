//! The metrics, the alert rules and the dashboard, with a real Prometheus.

use std::fs;
use std::process::Command;

use rdmux_testkit::{Process, eventually, free_port, run};
use serde_json::Value;

use super::folder;
use crate::operations::{METRICS, get, metrics_address};
use crate::rig::{Chain, proxy, served};
use crate::tls::Pki;

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");

fn promtool(arguments: &[&str]) -> Command {
    let mut command = Command::new(folder().join("promtool"));
    command.args(arguments);
    command
}

#[test]
#[ignore = "needs lab/clients"]
fn promtool_accepts_the_metrics_and_the_manual_names_them() {
    let chain = Chain::new(&[&METRICS[..], &["--upstream", "unix:///odd\"\\\npath"]].concat());
    let _client = served(&chain.proxy);
    let page = get(&chain.proxy, "/metrics").1;
    assert_eq!(
        run(&mut promtool(&["check", "metrics"]), page.as_bytes()),
        b""
    );

    let manual = include_str!("../../../../docs/monitoring.md");
    let names = page
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE rdmux_")?.split(' ').next());
    let names: Vec<_> = names.filter(|name| !name.starts_with("device_")).collect();
    assert!(names.len() > 20);
    names
        .iter()
        .for_each(|name| assert!(manual.contains(&format!("`{name}")), "{name}"));

    let rules = fs::read_to_string(format!("{DEPLOY}/alerts.yml")).unwrap();
    for rest in rules.split("rdmux_").skip(1) {
        let name = rest
            .split(|c: char| !c.is_ascii_lowercase() && c != '_')
            .next()
            .unwrap();
        assert!(
            manual.contains(&format!("`{}", name.trim_end_matches("_bucket"))),
            "{name}"
        );
    }
}

#[test]
#[ignore = "needs lab/clients"]
fn each_alert_fires_when_it_should() {
    let output = run(
        &mut promtool(&["test", "rules", &format!("{DEPLOY}/alerts.test.yml")]),
        b"",
    );
    assert!(String::from_utf8(output).unwrap().contains("SUCCESS"));
}

#[test]
#[ignore = "needs lab/clients"]
fn each_query_of_the_dashboard_returns_data() {
    let (chain, work, pki) = (
        Chain::new(&METRICS),
        tempfile::tempdir().unwrap(),
        Pki::new(),
    );
    let (_server, url) = pki.redis(&pki.own, &[]);
    let encrypted = proxy(&url, &[&METRICS[..], &pki.upstream_flags()].concat());
    let targets = [&chain.proxy, &encrypted].map(metrics_address);
    let target = targets.join("', '");
    let job = format!(
        "{{job_name: rdmux, scrape_interval: 200ms, static_configs: [targets: ['{target}']]}}"
    );
    fs::write(
        work.path().join("config"),
        format!("scrape_configs: [{job}]"),
    )
    .unwrap();
    let address = format!("127.0.0.1:{}", free_port());
    let mut prometheus = Command::new(folder().join("prometheus"));
    prometheus.args([
        "--config.file=config",
        "--storage.tsdb.path=data",
        "--web.listen-address",
        &address,
    ]);
    let mut prometheus = Process::spawn_in(work, &mut prometheus);
    prometheus.await_output("ready to receive");

    let dashboard: Value =
        serde_json::from_slice(&fs::read(format!("{DEPLOY}/dashboard.json")).unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let queries: Vec<_> = panels
        .flat_map(|it| it["targets"].as_array().unwrap())
        .collect();
    assert!(queries.len() > 20);
    let mut client = served(&chain.proxy);
    for query in queries {
        let query = query["expr"]
            .as_str()
            .unwrap()
            .replace("$instance", &targets.join("|"))
            .replace("$__rate_interval", "1m");
        eventually(&query, || {
            client.call("SET k v; GET k; LPOP k; PING");
            let answer = run(
                &mut promtool(&["query", "instant", &format!("http://{address}"), &query]),
                b"",
            );
            let answer = String::from_utf8(answer).unwrap();
            answer
                .lines()
                .any(|line| line.contains("=>") && !line.contains("NaN"))
        });
    }
}
