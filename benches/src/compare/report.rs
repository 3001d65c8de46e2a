//! The results, as a table and as JSON.

use std::fmt::{self, Write};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use super::arm::Arm;
use super::measure::{Counts, Sample};
use crate::load::Load;

#[derive(Debug, Serialize)]
pub(super) struct Report {
    /// The version of the JSON's layout.
    format: u32,
    #[serde(skip)]
    name: &'static str,
    pub(super) transport: String,
    processors: usize,
    pub(super) loads: Vec<Section>,
}

#[derive(Debug, Serialize)]
pub(super) struct Section {
    pub(super) load: Load,
    pub(super) routes: Vec<Row>,
}

#[derive(Debug, Serialize)]
pub(super) struct Row {
    #[serde(skip)]
    arm: Arm,
    pub(super) route: &'static str,
    pub(super) requests_per_second: Spread,
    /// The median rate over that of `peer`.
    ratio: Option<f64>,
    peer: Option<&'static str>,
    p50_us: Spread,
    p99_us: Spread,
    server_cpu_us: Spread,
    proxy_cpu_us: Spread,
    client_cpu_us: Spread,
    gateway_cpu_us: Spread,
    counts: Option<Counts>,
}

/// One figure over all rounds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Spread {
    /// The middle round's.
    pub median: f64,
    pub(crate) least: f64,
    pub(crate) most: f64,
}

impl Spread {
    /// Takes a value for each round, of which there must be one.
    pub fn of(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self {
            median: f64::midpoint(values[last / 2], values[last.div_ceil(2)]),
            least: values[0],
            most: values[last],
        }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(0);
        write!(
            f,
            "{:.digits$} ({:.digits$}–{:.digits$})",
            self.median, self.least, self.most
        )
    }
}

impl Row {
    pub(super) fn new(arm: Arm, samples: &[Sample], counts: Option<Counts>) -> Self {
        let spread = |figure: fn(&Sample) -> f64| Spread::of(samples.iter().map(figure).collect());
        Self {
            arm,
            route: arm.name(),
            requests_per_second: spread(|sample| sample.rate),
            ratio: None,
            peer: None,
            p50_us: spread(|sample| sample.p50),
            p99_us: spread(|sample| sample.p99),
            server_cpu_us: spread(|sample| sample.server_cpu),
            client_cpu_us: spread(|sample| sample.client_cpu),
            proxy_cpu_us: spread(|sample| sample.proxy_cpu),
            gateway_cpu_us: spread(|sample| sample.gateway_cpu),
            counts,
        }
    }

    fn cells(&self) -> Vec<String> {
        let optional =
            |value: Option<f64>| value.map_or("–".into(), |value| format!("{value:.3}"));
        let cpu = |time: Spread| {
            if time.most > 0.0 {
                format!("{:.2}", time.median)
            } else {
                "–".into()
            }
        };
        let mut cells = vec![
            self.route.into(),
            self.requests_per_second.to_string(),
            (self.ratio.zip(self.peer))
                .map_or("–".into(), |(ratio, peer)| format!("{ratio:.2}× {peer}")),
            format!("{:.0}", self.p50_us.median),
            format!("{:.0}", self.p99_us.median),
        ];
        cells.extend(
            [
                self.server_cpu_us,
                self.proxy_cpu_us,
                self.gateway_cpu_us,
                self.client_cpu_us,
            ]
            .map(cpu),
        );
        if let Some(counts) = self.counts {
            let each = [
                counts.work_requests,
                counts.completions,
                Some(counts.server_reads),
                counts.system_calls,
            ];
            cells.extend(each.map(optional));
            cells.push(counts.pinned_kib.to_string());
        }
        cells
    }
}

impl Section {
    pub(super) fn new(load: Load, mut routes: Vec<Row>) -> Self {
        let rates: Vec<_> = routes
            .iter()
            .map(|row| (row.arm, row.requests_per_second.median))
            .collect();
        for row in &mut routes {
            let peers = rates
                .iter()
                .filter(|(arm, _)| row.arm.peers().contains(arm));
            if let Some((peer, rate)) = peers.max_by(|a, b| a.1.total_cmp(&b.1)) {
                row.ratio = Some(row.requests_per_second.median / rate);
                row.peer = peer.name().split(',').next();
            }
        }
        Self { load, routes }
    }

    /// The median rate of `arm`, if it was measured.
    pub(super) fn rate_of(&self, arm: Arm) -> Option<f64> {
        let row = self.routes.iter().find(|row| row.arm == arm)?;
        Some(row.requests_per_second.median)
    }

    fn table(&self, text: &mut String) -> fmt::Result {
        const HEADINGS: &str = "Route|Requests/s (range)|Ratio|p50 µs|p99 µs|Server µs|Proxy µs|Gateway µs|Client µs|\
                                Work requests|Completions|Server reads|System calls|Locked KiB";
        let mut rows: Vec<Vec<String>> = self.routes.iter().map(Row::cells).collect();
        let columns = rows.first().map_or(0, Vec::len);
        rows.insert(
            0,
            HEADINGS.split('|').take(columns).map(Into::into).collect(),
        );
        rows.insert(1, vec!["---".into(); columns]);
        let width = |column: usize| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
        };
        writeln!(text, "\n## {}\n", self.load)?;
        for row in &rows {
            for (column, cell) in row.iter().enumerate() {
                write!(text, "| {cell:0$} ", width(column))?;
            }
            writeln!(text, "|")?;
        }
        Ok(())
    }
}

impl Report {
    pub(super) fn new(name: &'static str, transport: &str, loads: Vec<Section>) -> Self {
        Self {
            format: 1,
            name,
            transport: transport.into(),
            processors: std::thread::available_parallelism().map_or(0, Into::into),
            loads,
        }
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        let mut table = format!(
            "# {}, with {} processors\n\nMedians. Processor times and counts are for each request.\n",
            self.transport, self.processors
        );
        for section in &self.loads {
            section.table(&mut table)?;
        }
        println!("{table}");
        let files = [
            ("md", table),
            ("json", serde_json::to_string_pretty(self)?),
            ("svg", super::chart::draw(self)?),
        ];
        for (extension, contents) in files {
            let path = folder.join(self.name).with_extension(extension);
            (fs::create_dir_all(folder).and_then(|()| fs::write(&path, contents)))
                .with_context(|| format!("cannot write {}", path.display()))?;
            eprintln!("Wrote {}", path.display());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(arm: Arm, rates: &[f64]) -> Row {
        let sample = |&rate: &f64| Sample {
            rate,
            p50: 0.0,
            p99: 0.0,
            server_cpu: 0.0,
            proxy_cpu: 0.0,
            client_cpu: 0.0,
            gateway_cpu: 0.0,
        };
        Row::new(arm, &rates.iter().map(sample).collect::<Vec<_>>(), None)
    }

    #[test]
    fn a_ratio_is_of_medians_and_to_the_better_peer() {
        let rows = vec![
            row(Arm::Direct, &[900.0]),
            row(Arm::Haproxy, &[10.0, 500.0, 20.0]),
            row(Arm::Twemproxy, &[30.0, 50.0]),
            row(Arm::ProxyTcp, &[60.0, 1.0, 70.0]),
        ];
        let section = Section::new("get:64:50:1".parse().unwrap(), rows);
        assert_eq!(
            section.routes[3].cells()[1..3],
            ["60 (1–70)", "1.50× twemproxy"]
        );
    }

    #[test]
    fn the_chart_gives_each_rate_as_a_multiple_of_the_direct_one() {
        let rows = vec![
            row(Arm::Direct, &[200.0]),
            row(Arm::Haproxy, &[100.0]),
            row(Arm::ProxyTcp, &[300.0]),
        ];
        let section = Section::new("get:64:50:1".parse().unwrap(), rows);
        let chart = super::super::chart::draw(&Report::new("host", "TCP", vec![section]));
        assert!(chart.unwrap().contains(">300 (1.50× direct)<"));
    }
}
