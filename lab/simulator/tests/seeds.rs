//! The first few thousand seeds. `make simulate` runs many more.

use rdmux_simulator::{CASES, Tally, replay, run};

#[test]
fn the_invariants_hold() {
    let mut total = Tally::default();
    for seed in 0..3000 {
        total.add(&run(seed).unwrap_or_else(|failure| panic!("{failure}")));
    }
    // Runs that did nothing would pass too.
    assert!(
        total.writes > 3 * total.seeds
            && total.reads > total.seeds
            && total.hits > total.seeds / 2
            && total.recoveries > total.seeds / 50
            && total.faults > total.seeds
            && total.kills > total.seeds / 100
            && total.moves > total.seeds / 50
            && total.pins > total.seeds / 10
            && total.messages > total.seeds / 20
            && total.reuses > total.seeds / 20
            && total.replica_reads > total.seeds / 20,
        "{total}"
    );
}

#[test]
fn the_invariants_hold_in_rare_cases_and_each_is_met() {
    let times_met = CASES.iter().map(|case| {
        let runs = (0..200).map(|seed| case.run(seed).unwrap_or_else(|it| panic!("{it}")));
        (case.name, runs.filter(|&is_met| is_met).count())
    });
    let missed: Vec<_> = times_met.filter(|&(_, count)| count == 0).collect();
    assert_eq!(missed, []);
}

/// Each needs several faults to meet, as when a pause moves a client that has queued a `SELECT`, or an `EXEC` times out
/// while its client is held after a loss.
#[test]
fn seeds_that_reach_rare_orders_of_events_pass() {
    for seed in [
        638_558, 813_618, 935_190, 133_543, 238_318, 324_422, 476_098, 550_993, 715_300, 1_014_056,
        1_087_277, 1_125_135, 1_180_173, 1_365_071, 1_374_728, 1_409_323,
    ] {
        run(seed).unwrap_or_else(|failure| panic!("{failure}"));
    }
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    for seed in 0..50 {
        assert_eq!(replay(seed), replay(seed));
    }
}
