//! A bystander's latency while many RDMA links open at once.

use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use rdmux_bench::describe_devices;
use rdmux_testkit::{Client, Rdmux, Server, eventually, rdma_host};

use crate::find_program;

#[derive(Debug, clap::Args)]
pub(crate) struct Opening {
    /// The rdmux to measure
    program: PathBuf,
    /// How many links open at once
    #[arg(long, default_value = "200")]
    links: u64,
    /// How many times to open them
    #[arg(long, default_value = "5")]
    rounds: usize,
}

impl Opening {
    /// The far end is a gateway, since Valkey would stop serving while it set each link up.
    pub(crate) fn run(&self) -> Result<()> {
        let (program, redis) = (find_program(&self.program)?, Server::redis(&[]));
        let start = |role, listen: &str, upstream: &str| {
            let flags = [
                "--listen",
                listen,
                "--upstream",
                upstream,
                "--connect-timeout",
                "30s",
                "--allow",
                &rdma_host(),
            ];
            Rdmux::start(Command::new(&program).arg(role).args(flags))
        };
        let gateway = start(
            "gateway",
            &format!("rdma://{}:0", rdma_host()),
            &redis.url(),
        );
        let proxy = start("proxy", ":0", &gateway.url);
        let (mut bystander, mut direct) = (proxy.client(), redis.client());
        ensure!(
            bystander.call("PING") == "+PONG\r\n",
            "the proxy does not serve"
        );
        let mut histograms =
            [(); 3].map(|()| Histogram::<u64>::new(3).expect("3 figures are allowed"));
        let [calm, opening, closing] = &mut histograms;
        let mut await_blocked = |count| {
            eventually("the links settle", || {
                direct.info("blocked_clients") == count
            })
        };
        for _ in 0..self.rounds {
            time_during(&mut bystander, calm, || {
                thread::sleep(Duration::from_secs(1))
            })?;
            let mut crowd: Vec<_> = (0..self.links).map(|_| proxy.client()).collect();
            time_during(&mut bystander, opening, || {
                crowd
                    .iter_mut()
                    .for_each(|client| client.send("BLPOP never 0"));
                await_blocked(self.links);
            })?;
            time_during(&mut bystander, closing, || {
                drop(crowd);
                await_blocked(0);
                // The queue pairs are destroyed after the server has seen the close.
                thread::sleep(Duration::from_secs(1));
            })?;
        }
        println!(
            "A bystander's GET in ms, through the proxy and the gateway, by {}",
            describe_devices()?
        );
        println!(
            "{:24}{:>8}{:>8}{:>8}{:>8}",
            "While", "GETs", "Median", "p99", "Most"
        );
        let names = [
            "nothing happens".into(),
            format!("{} links open", self.links),
            format!("{} links close", self.links),
        ];
        for (name, times) in names.iter().zip(&histograms) {
            let [median, p99, most] =
                [0.5, 0.99, 1.0].map(|it| times.value_at_quantile(it) as f64 / 1e3);
            println!("{name:24}{:8}{median:8.2}{p99:8.2}{most:8.2}", times.len());
        }
        Ok(())
    }
}

/// A GET is due each millisecond. A slow one is also counted for each GET that it kept from being sent.
fn time_during(
    client: &mut Client,
    times: &mut Histogram<u64>,
    event: impl FnOnce() + Send,
) -> Result<()> {
    thread::scope(|scope| {
        let event = scope.spawn(event);
        while !event.is_finished() {
            let start = Instant::now();
            ensure!(
                client.call("GET k") == "$-1\r\n",
                "the bystander's GET failed"
            );
            times.record_correct(start.elapsed().as_micros() as u64, 1000)?;
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    })
}
