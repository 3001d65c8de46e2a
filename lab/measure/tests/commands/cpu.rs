//! `rdmux-measure cpu`, `cluster` and `subscribers`.

use std::fs;

use rdmux_testkit::{built, run};

use crate::{measure, write_script};

#[test]
fn the_baseline_runs_in_each_round_and_the_ratio_is_to_it() {
    let folder = tempfile::tempdir().unwrap();
    let baseline = folder.path().join("baseline");
    let script = "echo \"$*\" >>\"$0.starts\"\nexec \"$REAL_BUILD\" \"$@\"\n";
    write_script(&baseline, script);

    let mut command = measure("cpu --rounds 2 --seconds 0.01");
    command.arg(&baseline).env("REAL_BUILD", built("rdmux"));
    let output = String::from_utf8(run(&mut command, b"")).unwrap();

    let [theirs, ours, ratio] = ["baseline:", "this build:", "ratio:"].map(|label| {
        let rest = output.split_once(label).unwrap().1;
        let figure = rest.split_whitespace().next().unwrap();
        figure.parse::<f64>().unwrap()
    });
    assert!((ours / theirs - ratio).abs() < 0.002, "{output}");
    // One start is to choose the number of requests.
    let starts = fs::read_to_string(baseline.with_extension("starts")).unwrap();
    assert_eq!(starts.matches("proxy --poll event").count(), 3, "{starts}");
}

#[test]
fn the_cluster_and_subscriber_comparisons_give_their_ratios() {
    for (arguments, count) in [
        ("cluster --rounds 1 --seconds 0.01 --keys 1000", 2),
        ("subscribers --rounds 1 --count 30 --messages 2", 1),
    ] {
        built("rdmux");
        let output = String::from_utf8(run(&mut measure(arguments), b"")).unwrap();
        let ratios = output
            .lines()
            .filter_map(|line| line.strip_prefix("ratio:"));
        let ratios = ratios.filter(|it| it.trim().parse::<f64>().is_ok_and(f64::is_normal));
        assert_eq!(ratios.count(), count, "{output}");
    }
}
