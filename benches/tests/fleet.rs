//! `rdmux-bench run` and its agents, against a real Redis.

use std::path::Path;
use std::process::Command;

use rdmux_harness::{Process, Server, eventually};
use serde_json::Value;

fn bench(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rdmux-bench"));
    command.args(arguments);
    command
}

/// An agent on a port of its own, and its address.
fn agent(flags: &[&str]) -> (Process, String) {
    let mut process = Process::spawn(bench(&["agent", "--listen", "127.0.0.1:0"]).args(flags));
    process.await_output("\n");
    let address = process.output().trim().rsplit(' ').next().unwrap().into();
    (process, address)
}

fn start(scenario: &str, flags: &[&str]) -> Process {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("s.toml"), scenario).unwrap();
    Process::spawn_in(
        folder,
        bench(&["run", "s.toml", "--json", "--html", "page"]).args(flags),
    )
}

/// Whether it succeeded, its results, and all that it printed.
fn finish(mut run: Process) -> (bool, Value, String) {
    let (is_ok, output) = (run.wait().success(), run.output());
    let results = serde_json::from_str(output.lines().next().unwrap()).unwrap_or_default();
    let page = std::fs::read_to_string(run.folder().join("page")).unwrap_or_default();
    assert!(!format!("{output}{page}").contains("hunter2"), "{output}");
    (is_ok, results, output)
}

fn flow(source: &str, target: &str, rest: &str) -> String {
    format!("[[flow]]\nname = '{source}'\nsource = '{source}'\ntarget = '{target}'\n{rest}\n")
}

fn replies(flow: &Value) -> u64 {
    flow["series"]
        .as_array()
        .unwrap()
        .iter()
        .map(|sample| sample["replies"].as_u64().unwrap())
        .sum()
}

#[test]
fn each_agent_sends_what_is_due_and_one_that_dies_costs_only_its_own_flow() {
    let server = Server::redis(&["--requirepass", "hunter2"]);
    let target = server.url().replace("//", "//:hunter2@");
    let mut agents = [(); 3].map(|()| agent(&[]));
    let scenario = [
        format!(
            "[agents]\na = '{}'\nb = '{}'\nc = '{}'\n",
            agents[0].1, agents[1].1, agents[2].1
        ),
        flow(
            "a",
            &target,
            "duration = '1s'\nrate = 2000\nmix = { incr = 1 }",
        ),
        flow(
            "b",
            &target,
            "start = '500ms'\nduration = 1\nrate = 500\nmix = { get = 3, set = 1 }\nvalue-size = '1kb'",
        ),
        flow(
            "c",
            &target,
            "duration = '60s'\nrate = 1000\nmix = { incr = 1 }",
        ),
    ];
    let (run, mut direct) = (start(&scenario.concat(), &[]), server.client());
    direct.call("AUTH hunter2");
    eventually("the third is under way", || {
        direct.call("STRLEN rdmux-bench:c:count") == ":4\r\n"
    });
    agents[2].0.kill();

    let (is_ok, results, output) = finish(run);
    assert!(!is_ok && output.contains("lost the agent c"), "{output}");
    let flows = results["flows"].as_array().unwrap();
    assert_eq!([replies(&flows[0]), replies(&flows[1])], [2000, 500]);
    assert_eq!(
        direct.call("GET rdmux-bench:a:count; STRLEN rdmux-bench:b"),
        "$4\r\n2000\r\n:1024\r\n"
    );
    assert_eq!(flows[1]["series"][0]["index"], 5);
    assert!(flows[2]["summary"].is_null() && replies(&flows[2]) > 0);
}

#[test]
fn a_stall_shows_in_the_latency_of_all_that_it_held_up() {
    let server = Server::redis(&[]);
    let run = start(
        &flow(
            "a",
            &server.url(),
            "duration = '2s'\nrate = 5000\nmix = { incr = 1 }",
        ),
        &[],
    );
    let mut direct = server.client();
    eventually("it has begun", || {
        direct.info("total_commands_processed") > 500
    });
    direct.call("DEBUG SLEEP 1.5");
    let (is_ok, results, output) = finish(run);
    // Far more were due meanwhile than may be in flight. Timed from their sending, most would look prompt.
    let latency = &results["flows"][0]["summary"]["latency"];
    assert!(
        is_ok && latency["p50_us"].as_u64() > Some(200_000),
        "{output}"
    );
    assert_eq!(replies(&results["flows"][0]), 10_000);
    let series = results["flows"][0]["series"].as_array().unwrap();
    let is_stalled = |sample: &Value| {
        sample["replies"] == 0 && sample["latency"]["max_us"].as_u64() > Some(500_000)
    };
    assert!(series.iter().any(is_stalled), "{output}");
}

#[test]
fn requests_that_are_never_answered_fail_the_run() {
    let server = Server::redis(&[]);
    server.client().call("CLIENT PAUSE 60000 WRITE");
    let (is_ok, results, output) = finish(start(
        &flow("a", &server.url(), "duration = 0.1\nrate = 100"),
        &[],
    ));
    assert!(
        !is_ok && output.contains("10 requests had no reply"),
        "{output}"
    );
    assert_eq!(results["flows"][0]["summary"]["unanswered"], 10);
}

#[test]
fn an_agent_needs_a_token_beyond_loopback_and_checks_it() {
    let mut exposed = Process::spawn(&mut bench(&["agent", "--listen", "0.0.0.0:0"]));
    assert!(!exposed.wait().success() && exposed.output().contains("--token-file"));

    let (server, files) = (
        Server::redis(&[]),
        [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap()),
    );
    std::fs::write(&files[0], "hunter2\n").unwrap();
    std::fs::write(&files[1], "hunter22").unwrap();
    let [right, wrong] = files
        .each_ref()
        .map(|file| ["--token-file", file.path().to_str().unwrap()]);
    let (_agent, address) = agent(&right);
    let scenario = format!("agents.a = '{address}'\n")
        + &flow("a", &server.url(), "duration = 0.1\nrate = 10");
    for flags in [&[][..], &wrong] {
        let (is_ok, _, output) = finish(start(&scenario, flags));
        assert!(
            !is_ok && output.contains("token is wrong or missing"),
            "{output}"
        );
    }
    assert_eq!(server.client().call("DBSIZE"), ":0\r\n");
    assert!(finish(start(&scenario, &right)).0);
}

#[test]
fn mistakes_are_explained() {
    for (rest, cure) in [
        (
            "duration = 1\nrates = 5",
            "line 6: unknown field `rates`, expected one of",
        ),
        ("duration = 'long'\nrate = 5", "line 5: write a time"),
        ("duration = 1\nrate = 0", "from 0.001"),
        (
            "duration = 1\nrate = 5\nmix = { del = 1 }",
            "expected one of",
        ),
        (
            "duration = 1\nrate = 5\n[agents]\nb = 'x'",
            "the source of \"a\"",
        ),
        (
            "duration = 1\nrate = 'tcp://:hunter2@host'",
            "write a number",
        ),
        (
            "duration = 1\nrate = 5\n[agents]\na = 'tcp://:hunter2@host'",
            "not as a URL",
        ),
        ("duration = 1\nrate = 5", "nothing is listening"),
    ] {
        let (is_ok, _, output) = finish(start(&flow("a", "unix://:hunter2@/nowhere", rest), &[]));
        assert!(!is_ok && output.contains(cure), "{output}");
    }
}

#[test]
fn the_shipped_scenarios_are_valid() {
    for name in ["incast", "bystander"] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("scenarios/{name}.toml"));
        let scenario = std::fs::read_to_string(path).unwrap();
        let (_, results, output) = finish(start(&scenario, &["--target", "unix:///nowhere"]));
        assert_eq!(
            results["flows"].as_array().map(Vec::len),
            Some(3),
            "{output}"
        );
    }
}
