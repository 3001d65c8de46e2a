//! `rdmux-bench cpu`: the proxy's processor time in two builds, which take turns.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rdmux_testkit::Server;

use super::arm::{Arm, Route, Target, own_build};
use super::measure;
use crate::load::Load;

#[derive(Debug, clap::Args)]
pub(crate) struct Builds {
    /// The rdmux to compare with the one that was built beside this program
    baseline: PathBuf,
    /// The load, as `COMMAND:SIZE:CLIENTS:PIPELINE`
    #[arg(long, default_value = "get:64:50:16")]
    load: Load,
    /// How many times to run each build
    #[arg(long, default_value = "10", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// About how many seconds one run takes
    #[arg(long, default_value = "1")]
    seconds: f64,
}

impl Builds {
    pub(crate) fn run(&self) -> Result<()> {
        let load = self.load;
        ensure!(
            load.proxies == 1,
            "each build runs one proxy, so leave :PROXIES out of --load"
        );
        let programs = [find_program(&self.baseline)?, find_program(&own_build()?)?];
        let server = Server::redis(&["--maxclients", "12000"]);
        let target = Target::of_server(&server);
        let start =
            |build: usize| Route::without_spinning(&programs[build], Arm::ProxyTcp, &target);
        let requests = measure::calibrate(&start(0)?, &target, load, self.seconds)?;
        let [baseline, own] = measure::in_turns(self.rounds, |build| {
            measure::proxy_nanoseconds(&start(build)?, &target, load, requests)
        })?;
        println!("{load}: the proxy's processor time in ns a request, as median (least–most)");
        println!("baseline:   {baseline:.1}  {}", programs[0].display());
        println!("this build: {own:.1}  {}", programs[1].display());
        println!("ratio:      {:.3}", own.median / baseline.median);
        Ok(())
    }
}

/// The whole path, since each process starts in a folder of its own.
pub(crate) fn find_program(program: &Path) -> Result<PathBuf> {
    let whole = program.canonicalize().ok().filter(|path| path.is_file());
    whole.with_context(|| {
        format!(
            "there is no program {}. Build it with: cargo build --release -p rdmux",
            program.display()
        )
    })
}
