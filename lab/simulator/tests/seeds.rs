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
            && total.kills > total.seeds / 100
            && total.pins > total.seeds / 10
            && total.messages > total.seeds / 20
            && total.reuses > total.seeds / 20
            && total.replica_reads > total.seeds / 20,
        "{total}"
    );
}

/// These meet cases that about one run in a million does. A change to how scenarios are drawn renumbers them.
#[test]
fn the_invariants_hold_in_rare_cases() {
    for (seed, case) in [
        (
            808,
            "a WAIT behind another, from a client that has ended its input",
        ),
        (
            2_883,
            "a client that is pinned to a cluster and ends its input",
        ),
        (19_703, "a script that is first sent with a large argument"),
        (
            22_801,
            "a second subscription to one channel, after a change of route",
        ),
        (
            107_764,
            "a subscription from a client that waits for memory",
        ),
        (55_396, "a pin behind a large request"),
        (76_016, "a swap after a login as a user without INFO"),
        (210_809, "a shutdown after WATCH by a user without MULTI"),
        (303_314, "a slow reader between two waits for a link"),
        (377_121, "a rotation as a pinned client's feeds log in"),
        (427_129, "a timeout between two confirmations"),
        (427_887, "a swap under a link opened without INFO"),
        (436_857, "a subscriber's feed that is refused a new login"),
        (440_511, "a WAIT after another client's refused SELECT"),
        (486_773, "a shutdown halfway through a feed's frame"),
        (595_620, "a large link that changes hands as it is renamed"),
        (699_762, "two logins that are a timeout apart"),
        (1_106_374, "a timeout in the queue for large links"),
        (1_189_599, "an UNSUBSCRIBE that one of its nodes holds up"),
        (1_322_924, "a paused link whose client has more to write"),
        (1_869_050, "a shutdown with a subscriber's RESET in flight"),
        (1_962_508, "a large request that takes a timeout to arrive"),
    ] {
        run(seed).unwrap_or_else(|failure| panic!("{case}: {failure}"));
    }
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    for seed in 0..50 {
        assert_eq!(replay(seed), replay(seed));
    }
}
