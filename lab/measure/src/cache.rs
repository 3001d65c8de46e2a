//! `rdmux-measure cache`: what `--cache` gains with one hot key, and with a million keys.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rdmux_bench::{Arm, Load, Route, Spread, Target, calibrate, own_build, rdmux, sample};
use rdmux_testkit::{Client, Rdmux, Server, encode, run};

const KEYS: usize = 1_000_000;
const CLIENTS: usize = 50;

/// The flags of each proxy.
const ROUTES: [&str; 3] = [
    "",
    " --cache 64MiB",
    " --cache 64MiB --cache-staleness 10ms",
];

#[derive(Debug, clap::Args)]
pub(crate) struct CacheGains {
    /// Reach Valkey by RDMA, and leave out the hot key. Run it under lab/card, or with RDMA_ADDR set
    #[arg(long)]
    rdma: bool,
    /// How many times to run each load over each route
    #[arg(long, default_value = "5", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

/// Makes a load over many keys for two seconds, and prints how many requests that was.
#[derive(Debug, clap::Args)]
pub(crate) struct Mix {
    url: String,
    /// The exponent of Zipf's law. At 0, all keys are as likely.
    skew: f64,
    /// The share of the requests that are writes
    writes: f64,
}

impl CacheGains {
    pub(crate) fn run(&self) -> Result<()> {
        let arguments = ["--enable-debug-command", "yes"];
        let server = if self.rdma {
            Server::valkey_unlimited(&arguments)
        } else {
            Server::redis(&arguments)
        };
        let (role, upstream) = match self.rdma {
            true => ("proxy --valkey-memlock unlimited", server.rdma_url()),
            false => ("proxy", server.url()),
        };
        let start = |flags| rdmux(&format!("{role}{flags}"), ":0", &upstream);
        let transport = if self.rdma {
            rdmux_bench::describe_devices()?
        } else {
            "TCP".into()
        };
        println!("Under `rdmux run`, with an upstream by {transport}. Ratios are to direct TCP.\n");
        println!(
            "| Load | Direct, thousands a second | No cache | Exact | Staleness of 10 ms |\n|---|---|---|---|---|"
        );
        let hot = [
            "get:64:1:1",
            "get:64:50:1",
            "get:64:50:16",
            "get:16384:8:1",
            "get:262144:8:1",
        ];
        for load in hot.iter().filter(|_| !self.rdma) {
            self.time_hot_key(load.parse()?, &server, ROUTES.map(start))?;
        }
        server
            .client()
            .call(&format!("DEBUG POPULATE {KEYS} key 64"));
        for (name, skew, writes) in [
            ("Zipf, 5% writes", 0.99, 0.05),
            ("Zipf, 50% writes", 0.99, 0.5),
            ("Uniform, no writes", 0.0, 0.0),
        ] {
            print!("| {name} ");
            self.time_mix(
                [skew, writes],
                &server,
                &ROUTES.into_iter().map(start).collect::<Result<Vec<_>>>()?,
            )?;
        }
        Ok(())
    }

    fn time_hot_key(&self, load: Load, server: &Server, proxies: [Result<Rdmux>; 3]) -> Result<()> {
        let target = Target::of_server(server);
        let mut routes = vec![Route::of(Arm::Direct, server.url(), Vec::new())?];
        for proxy in proxies {
            let Rdmux { process, url } = proxy?;
            routes.push(Route::of(Arm::RunTcp, url, vec![process])?);
        }
        let requests: Vec<_> = routes
            .iter()
            .map(|it| calibrate(it, &target, load, 1.0))
            .collect::<Result<_>>()?;
        let rates =
            self.medians(|it| Ok([sample(&routes[it], &target, load, requests[it])?.rate]))?;
        let ratios: String = rates[1..]
            .iter()
            .map(|it| format!(" {:.2}× |", it[0] / rates[0][0]))
            .collect();
        println!("| {load} | {:.1} |{ratios}", rates[0][0] / 1e3);
        Ok(())
    }

    fn time_mix(&self, mix: [f64; 2], server: &Server, proxies: &[Rdmux]) -> Result<()> {
        let figures = self.medians(|route| {
            let mut command = Command::new(std::env::current_exe()?);
            let mut url = server.url();
            if route > 0 {
                (command, url) = (Command::new(own_build()?), proxies[route - 1].url.clone());
                command.args(["run", "--"]).arg(std::env::current_exe()?);
            }
            let before = server.process.cpu_time();
            let output = run(
                command
                    .args(["mix", &url])
                    .args(mix.map(|it| it.to_string())),
                b"",
            );
            let requests: f64 = String::from_utf8(output)?.trim().parse()?;
            Ok([
                requests / Mix::TIME.as_secs_f64(),
                (server.process.cpu_time() - before).as_secs_f64() / requests,
            ])
        })?;
        let [rate, cpu] = figures[0];
        print!("| {:.1} |", rate / 1e3);
        for (it, proxy) in figures[1..].iter().zip(proxies) {
            let hits =
                hit_rate(proxy)?.map_or(String::new(), |it| format!(", {:.0}% hits", 100.0 * it));
            print!(" {:.2}×, server {:.2}×{hits} |", it[0] / rate, it[1] / cpu);
        }
        println!();
        Ok(())
    }

    /// The medians of some figures, directly and then for each of the [`ROUTES`]. No route always runs first.
    fn medians<const N: usize>(
        &self,
        mut take: impl FnMut(usize) -> Result<[f64; N]>,
    ) -> Result<[[f64; N]; 4]> {
        let mut samples = [const { Vec::new() }; 4];
        for round in 0..usize::from(self.rounds) {
            for route in (0..4).map(|it| (it + round) % 4) {
                samples[route].push(take(route)?);
            }
        }
        Ok(samples.map(|all| {
            std::array::from_fn(|at| Spread::of(all.iter().map(|it| it[at]).collect()).median)
        }))
    }
}

/// The share of a proxy's reads that were hits, if it has a cache.
fn hit_rate(proxy: &Rdmux) -> Result<Option<f64>> {
    let status = run(
        Command::new(own_build()?).args(["status", "--json", &proxy.url]),
        b"",
    );
    let status: serde_json::Value = serde_json::from_slice(&status)?;
    let count = |name| status[0]["cache"][name].as_f64();
    Ok(count("hits")
        .zip(count("misses"))
        .map(|(hits, misses)| hits / (hits + misses)))
}

impl Mix {
    const TIME: Duration = Duration::from_secs(2);

    pub(crate) fn run(&self) -> Result<()> {
        let mut requests = self.draw().into_iter().cycle();
        let mut clients: Vec<_> = (0..CLIENTS).map(|_| Client::connect(&self.url)).collect();
        let mut send = |client: &mut Client| {
            requests
                .next()
                .map(|it| client.write(&it))
                .context("no requests")
        };
        clients.iter_mut().try_for_each(&mut send)?;
        let (end, mut count) = (Instant::now() + Self::TIME, 0);
        while Instant::now() < end {
            for client in &mut clients {
                ensure!(client.reply()[0] != b'-', "a request has failed");
                send(client)?;
                count += 1;
            }
        }
        println!("{count}");
        Ok(())
    }

    /// They are drawn ahead, so that drawing takes none of the time.
    fn draw(&self) -> Vec<Vec<u8>> {
        let add = |sum: &mut f64, rank: usize| {
            *sum += (rank as f64).powf(-self.skew);
            Some(*sum)
        };
        let sums: Vec<_> = (1..=KEYS).scan(0.0, add).collect();
        let request = |_| {
            let point = fastrand::f64() * sums[KEYS - 1];
            let key = format!("key:{}", sums.partition_point(|&it| it < point));
            match fastrand::f64() < self.writes {
                true => encode(&["SET", &key, &"x".repeat(64)]),
                false => encode(&["GET", &key]),
            }
        };
        (0..KEYS).map(request).collect()
    }
}
