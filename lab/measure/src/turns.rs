//! Comparing two sides, which take turns.

use std::path::Path;

use anyhow::{Result, ensure};
use indicatif::ProgressIterator;
use rdmux_bench::{Arm, Load, Route, Spread, Target, calibrate, sample, start_build};

#[derive(Debug, clap::Args)]
pub(crate) struct Turns {
    /// How many times to run each side of a comparison
    #[arg(long, default_value = "10", value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) rounds: u16,
    /// About how many seconds one run of the load takes
    #[arg(long, default_value = "1")]
    seconds: f64,
}

impl Turns {
    /// Each side is a build of rdmux and its server. Returns the proxy's processor time for a request, by TCP, under
    /// the load that `arm` makes.
    pub(crate) fn proxy_nanoseconds(
        &self,
        sides: [(&Path, &Target); 2],
        arm: Arm,
        load: Load,
    ) -> Result<[Spread; 2]> {
        ensure!(
            load.proxies == 1,
            "each side runs one proxy, so leave :PROXIES out of --load"
        );
        let start = |(program, target): (&Path, &Target)| {
            // It never spins, so all of its time is work.
            let role = match target.other_nodes.is_empty() {
                true => "proxy --poll event",
                false => "proxy --poll event --cluster",
            };
            let proxy = start_build(program, role, ":0", &format!("tcp://{}", target.place));
            Route::of(arm, proxy.url, vec![proxy.process])
        };
        let requests = calibrate(&start(sides[0])?, sides[0].1, load, self.seconds)?;
        let warm_up = requests.div_ceil(10).max(load.clients * load.pipeline);
        in_turns(self.rounds, |side| {
            // A new proxy in each round keeps one process's luck with memory and cores out of the median.
            let (route, target) = (start(sides[side])?, sides[side].1);
            sample(&route, target, load, warm_up)?;
            Ok(sample(&route, target, load, requests)?.proxy_cpu * 1e3)
        })
    }
}

/// Takes a figure for sides 0 and 1 in each round. Neither side always runs first.
pub(crate) fn in_turns(
    rounds: u16,
    mut figure: impl FnMut(usize) -> Result<f64>,
) -> Result<[Spread; 2]> {
    let mut figures = [Vec::new(), Vec::new()];
    for round in (0..rounds).progress() {
        for side in if round % 2 == 0 { [0, 1] } else { [1, 0] } {
            figures[side].push(figure(side)?);
        }
    }
    Ok(figures.map(Spread::of))
}
