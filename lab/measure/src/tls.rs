//! `rdmux-measure tls`: each route with TLS and without.

use anyhow::Result;
use rdmux_bench::{Arm, Load, Route, Target, calibrate, rdmux, sample};
use rdmux_certificates::{Authority, LOCAL};
use rdmux_testkit::{Server, free_port};

use crate::turns::in_turns;

#[derive(Debug, clap::Args)]
pub(crate) struct TlsCosts {
    /// A load, as `COMMAND:SIZE:CLIENTS:PIPELINE`; may be repeated
    #[arg(long, default_values = ["get:64:50:1", "get:64:50:16", "get:262144:8:1"])]
    load: Vec<Load>,
    /// How many times to run each side of a comparison
    #[arg(long, default_value = "5", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// About how many seconds one plain run takes. A short run measures mostly the handshakes
    #[arg(long, default_value = "2")]
    seconds: f64,
}

/// Which hop of a route is encrypted.
#[derive(Clone, Copy, Debug)]
enum Hop {
    Direct,
    Listener,
    Upstream,
    Ring,
}

const HOPS: [(Hop, &str); 4] = [
    (Hop::Direct, "client to Redis, by TCP with no rdmux"),
    (Hop::Listener, "client to proxy, by TCP"),
    (Hop::Upstream, "proxy to Redis, by TCP"),
    (Hop::Ring, "proxy to gateway, by shared memory"),
];

impl TlsCosts {
    pub(crate) fn run(&self) -> Result<()> {
        let (authority, folder, port) = (
            Authority::default(),
            tempfile::tempdir()?,
            free_port().to_string(),
        );
        let own = authority.issue("own", LOCAL, 1);
        let files = [
            "--tls-cert-file",
            &own.certificate,
            "--tls-key-file",
            &own.key,
        ];
        let server = Server::redis(
            &[
                &files[..],
                &["--tls-port", &port, "--tls-auth-clients", "no"],
            ]
            .concat(),
        );
        let target = Target::of_server(&server);
        let shows = format!(" --tls-cert {} --tls-key {}", own.certificate, own.key);
        let trusts = format!(" --upstream-ca {}", authority.certificate());
        let servers = [server.url(), format!("rediss://127.0.0.1:{port}")];

        // Side 1 is the encrypted one.
        let start = |hop, side: usize| {
            let role = |name: &str, flags: &str| [name, ["", flags][side]].concat();
            let (proxy, gateway) = match hop {
                Hop::Direct => return Route::of(Arm::Direct, servers[side].clone(), Vec::new()),
                Hop::Listener => (
                    rdmux(
                        &role("proxy", &shows),
                        [":0", "rediss://:0"][side],
                        &servers[0],
                    )?,
                    None,
                ),
                Hop::Upstream => (rdmux(&role("proxy", &trusts), ":0", &servers[side])?, None),
                Hop::Ring => {
                    let ring = format!(
                        "{}://{}/ring",
                        ["shm", "shm+tls"][side],
                        folder.path().display()
                    );
                    let gateway = rdmux(&role("gateway", &shows), &ring, &servers[0])?;
                    (
                        rdmux(&role("proxy", &trusts), ":0", &ring)?,
                        Some(gateway.process),
                    )
                }
            };
            Route::of(
                Arm::ProxyTcp,
                proxy.url,
                gateway.into_iter().chain([proxy.process]).collect(),
            )
        };
        for &load in &self.load {
            println!("{load}: thousands of requests a second, as median (least–most)");
            for (hop, name) in HOPS {
                let requests = calibrate(&start(hop, 0)?, &target, load, self.seconds)?;
                let [plain, tls] = in_turns(self.rounds, |side| {
                    Ok(sample(&start(hop, side)?, &target, load, requests)?.rate / 1e3)
                })?;
                println!(
                    "  {name}: plain {plain:.1}, TLS {tls:.1}, ratio {:.2}",
                    tls.median / plain.median
                );
            }
        }
        Ok(())
    }
}
