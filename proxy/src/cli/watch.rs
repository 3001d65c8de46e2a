//! `rdmux watch`

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use rdmux_diagnose::Host;
use rdmux_diagnose::counters::{COUNTERS, Reading};
use rdmux_diagnose::page::Table;
use rdmux_diagnose::units::show_number;
use serde_json::json;

use super::values;

#[derive(Debug, clap::Args)]
pub(super) struct Watch {
    /// The devices to show [default: all]
    devices: Vec<String>,

    /// The time between readings
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = values::duration)]
    interval: Duration,

    /// Stop after this many readings
    #[arg(long, value_name = "N", value_parser = values::count)]
    count: Option<usize>,

    /// Print a line of JSON for each port and reading
    #[arg(long)]
    json: bool,
}

impl Watch {
    pub(super) fn run(self) -> Result<()> {
        let read = || {
            let mut readings = Host::local().counters();
            readings.retain(|reading| {
                self.devices.is_empty() || self.devices.contains(&reading.device)
            });
            (readings, Instant::now())
        };
        let (mut earlier, mut read_at) = read();
        for name in &self.devices {
            ensure!(
                earlier.iter().any(|reading| reading.device == *name),
                "there is no device {name}; `rdma link` lists them"
            );
        }
        ensure!(
            !earlier.is_empty(),
            "this host has no RDMA device; see `rdmux doctor`"
        );

        let mut output = io::stdout().lock();
        for _ in 0..self.count.unwrap_or(usize::MAX) {
            thread::sleep(self.interval);
            let (readings, now) = read();
            let rates = |reading: &Reading| -> BTreeMap<String, Option<f64>> {
                let rises = reading.since(&earlier).counters.into_iter();
                rises
                    .map(|(name, rise)| {
                        (
                            name,
                            rise.map(|rise| rise as f64 / (now - read_at).as_secs_f64()),
                        )
                    })
                    .collect()
            };
            let rates: Vec<_> = readings.iter().map(rates).collect();
            let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
            if self.json {
                for (
                    Reading {
                        device,
                        port,
                        counters,
                    },
                    rates,
                ) in readings.iter().zip(&rates)
                {
                    let line = json!({ "time": time, "device": device, "port": port, "per_second": rates, "totals": counters });
                    writeln!(output, "{line}")?;
                }
            } else {
                let clear = if output.is_terminal() && self.count.is_none() {
                    "\x1b[H\x1b[2J"
                } else {
                    ""
                };
                writeln!(output, "{clear}{time}")?;
                table(&readings, &rates).write(&mut output)?;
                writeln!(output)?;
            }
            (earlier, read_at) = (readings, now);
        }
        Ok(())
    }
}

fn table(readings: &[Reading], rates: &[BTreeMap<String, Option<f64>>]) -> Table {
    let ports: String = readings
        .iter()
        .map(|reading| format!("|{}/{}", reading.device, reading.port))
        .collect();
    let mut table = Table::new(&format!("Each second (in all){ports}"));
    for name in COUNTERS.iter().map(|counter| counter.name) {
        let cells = readings.iter().zip(rates).map(|(reading, rates)| {
            match (rates[name], reading.counters[name]) {
                (Some(rate), Some(total)) => format!("{} ({total})", show_number(rate)),
                _ => "absent".into(),
            }
        });
        table.push([name.into()].into_iter().chain(cells).collect());
    }
    table
}
