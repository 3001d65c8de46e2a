//! `rdmux-measure cpu`: the proxy's processor time in two builds, which take turns.

use std::path::PathBuf;

use anyhow::Result;
use rdmux_bench::{Arm, Load, Target, own_build};
use rdmux_testkit::Server;

use crate::find_program;
use crate::turns::Turns;

#[derive(Debug, clap::Args)]
pub(crate) struct Builds {
    /// The rdmux to compare with the one that was built beside this program
    baseline: PathBuf,
    /// The load, as `COMMAND:SIZE:CLIENTS:PIPELINE`
    #[arg(long, default_value = "get:64:50:16")]
    load: Load,
    #[command(flatten)]
    turns: Turns,
}

impl Builds {
    pub(crate) fn run(&self) -> Result<()> {
        let load = self.load;
        let programs = [find_program(&self.baseline)?, find_program(&own_build()?)?];
        let server = Server::redis(&["--maxclients", "12000"]);
        let target = Target::of_server(&server);
        let sides = programs.each_ref().map(|it| (it.as_path(), &target));
        let [baseline, own] = self.turns.proxy_nanoseconds(sides, Arm::ProxyTcp, load)?;
        println!("{load}: the proxy's processor time in ns a request, as median (least–most)");
        println!("baseline:   {baseline:.1}  {}", programs[0].display());
        println!("this build: {own:.1}  {}", programs[1].display());
        println!("ratio:      {:.3}", own.median / baseline.median);
        Ok(())
    }
}
