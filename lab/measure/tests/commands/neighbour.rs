//! `rdmux-measure neighbour`.

use rdmux_testkit::{built, run};

use crate::measure;

#[test]
fn each_kind_of_greed_is_timed_directly_and_through_the_proxy() {
    let mut command = measure("neighbour --size 1000 --time 20ms");
    let output = String::from_utf8(run(command.arg(built("rdmux")), b"")).unwrap();
    for route in [" direct ", " rdmux "] {
        let rows: Vec<_> = output
            .lines()
            .filter_map(|line| line.split_once(route))
            .collect();
        assert_eq!(rows.len(), 4, "{output}");
        for (_, figures) in rows {
            let figures = figures
                .split_whitespace()
                .map(|it| it.parse().expect(&output));
            let figures: Vec<f64> = figures.collect();
            assert!(figures.len() == 4 && figures[..3].is_sorted(), "{output}");
        }
    }
}
