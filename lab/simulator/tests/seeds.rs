//! The first few thousand seeds. `make simulate` runs many more.

use rdmux_simulator::{Tally, replay, run};

#[test]
fn the_invariants_hold() {
    let mut total = Tally::default();
    for seed in 0..3000 {
        total.add(&run(seed).unwrap_or_else(|failure| panic!("{failure}")));
    }
    // Runs that did nothing would pass too.
    assert!(
        total.writes > 3 * total.seeds
            && total.faults > total.seeds
            && total.pins > total.seeds / 10,
        "{total}"
    );
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    for seed in 0..50 {
        assert_eq!(replay(seed), replay(seed));
    }
}
