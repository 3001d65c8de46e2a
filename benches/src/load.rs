//! What a benchmark asks of the server.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use serde::Serialize;

/// The key that redis-benchmark uses.
pub(crate) const KEY: &str = "key:__rand_int__";

/// Written as `get:SIZE:CLIENTS:PIPELINE[:PROXIES]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Load {
    /// `get` or `set`.
    pub command: &'static str,
    /// Of a value, in bytes.
    pub size: usize,
    /// For each proxy.
    pub clients: usize,
    /// How many requests a client sends at a time.
    pub pipeline: usize,
    /// How many proxies there are, each with a benchmark of its own, as with sidecars.
    pub proxies: usize,
}

impl Load {
    /// The arguments with which redis-benchmark or valkey-benchmark makes this many requests of it.
    pub fn to_arguments(self, requests: usize) -> Vec<String> {
        let (command, size, clients, depth) =
            (self.command, self.size, self.clients, self.pipeline);
        let words = format!("--csv -t {command} -d {size} -c {clients} -P {depth} -n {requests}");
        words.split(' ').map(Into::into).collect()
    }
    /// Every combination that keeps under 1 GiB in flight.
    pub(crate) fn grid() -> Vec<Self> {
        let mut loads = Vec::new();
        for command in ["get", "set"] {
            for size in [64, 1 << 10, 256 << 10] {
                for (clients, pipeline) in [1, 50, 1000].into_iter().flat_map(|n| [(n, 1), (n, 16)])
                {
                    let proxies = 1;
                    loads.push(Self {
                        command,
                        size,
                        clients,
                        pipeline,
                        proxies,
                    });
                }
            }
        }
        loads.retain(|load| load.size * load.clients * load.pipeline < 1 << 30);
        loads
    }
}

impl FromStr for Load {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const FORM: &str =
            "write get or set, then :SIZE:CLIENTS:PIPELINE[:PROXIES], as in get:64:50:1";
        let mut parts = text.split(':');
        let command = match parts.next() {
            Some("get") => "get",
            Some("set") => "set",
            _ => bail!(FORM),
        };
        let mut numbers: Vec<usize> = parts
            .map(str::parse)
            .collect::<Result<_, _>>()
            .context(FORM)?;
        ensure!(
            matches!(numbers.len(), 3 | 4) && !numbers.contains(&0),
            FORM
        );
        numbers.push(1);
        Ok(Self {
            command,
            size: numbers[0],
            clients: numbers[1],
            pipeline: numbers[2],
            proxies: numbers[3],
        })
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.command.to_uppercase())?;
        match self.size % 1024 {
            0 => write!(f, "{} KiB, ", self.size / 1024)?,
            _ => write!(f, "{} B, ", self.size)?,
        }
        if self.proxies > 1 {
            write!(f, "{} proxies with ", self.proxies)?;
        }
        write!(
            f,
            "{} client{}",
            self.clients,
            if self.clients == 1 { "" } else { "s" }
        )?;
        if self.pipeline > 1 {
            write!(f, ", pipeline {}", self.pipeline)?;
        }
        Ok(())
    }
}
