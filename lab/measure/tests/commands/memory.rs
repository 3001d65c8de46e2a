//! `rdmux-measure memory`.

use std::path::Path;

use rdmux_testkit::{Process, built};

use crate::{measure, write_script};

/// Whether it succeeded, the cells that follow the load's name, and all that it printed.
fn bench(program: &Path, flags: &[&str]) -> (bool, Vec<String>, String) {
    let mut process = Process::spawn(measure("memory --only users").args(flags).arg(program));
    let (is_ok, output) = (process.wait().success(), process.output());
    let row = output
        .split_once("in turn")
        .expect(&output)
        .1
        .lines()
        .next();
    let cells = row.unwrap().split_whitespace().map(Into::into).collect();
    (is_ok, cells, output)
}

#[test]
fn a_proxy_that_survives_is_measured() {
    let (is_ok, cells, output) = bench(&built("rdmux"), &[]);
    assert!(is_ok && cells[1] == "yes" && cells[5] == "3001", "{output}");
    assert!(cells[2] != "0" && cells[4] != "3001", "{output}");
}

#[test]
fn a_proxy_runs_under_the_cap_and_its_death_is_a_failure() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("dying");
    let script = "echo listening on tcp://127.0.0.1:0\necho \"cap $(ulimit -v)\"\n";
    write_script(&program, script);

    let (is_ok, cells, output) = bench(&program, &["--scale", "2"]);
    assert!(
        !is_ok && cells[1] == "NO" && cells[4..] == ["6001"; 2],
        "{output}"
    );
    assert!(
        output.contains(&format!("users: cap {}", (2 * 2048 + 200) << 10)),
        "{output}"
    );
}
