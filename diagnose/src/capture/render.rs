//! An analysis as a table, and as a page of charts.

use std::io::{self, Write};

use super::report::{Analysis, Flow};
use super::series::Counts;
use super::verdict::some;
use crate::page::{Chart, Line, Page, Table};
use crate::units::{show_rate, show_time};

const MAX_ROWS: usize = 40;
const MAX_LINES: usize = 8;

/// A chart merges bins until they hold this many packets on average, or only this many are left.
/// Finer steps would show single bursts, and hide the rate.
const PACKETS_PER_STEP: usize = 32;
const MIN_STEPS: usize = 64;

const CLEAN: &str = "No sign of congestion, loss or a slow receiver.";

type Figure = fn(&Counts) -> u64;

impl Analysis {
    /// Writes the flows, and then the verdict.
    pub fn write_text(&self, output: &mut impl Write) -> io::Result<()> {
        writeln!(output, "{}\n", self.overview())?;
        self.table().write(output)?;
        if self.verdicts.is_empty() {
            writeln!(output, "\nVerdict: {CLEAN}")?;
        }
        for verdict in &self.verdicts {
            writeln!(output, "\nVerdict: {}", verdict.summary)?;
            verdict
                .evidence
                .iter()
                .try_for_each(|line| writeln!(output, "  {line}"))?;
            writeln!(output, "  → {}", verdict.advice)?;
        }
        Ok(())
    }

    /// The same, with what happened when.
    pub fn page(&self, title: &str) -> Page {
        let mut page = Page::new(title);
        page.paragraph(&self.overview());
        self.warnings
            .iter()
            .for_each(|warning| page.paragraph(&format!("Warning: {warning}.")));
        if self.verdicts.is_empty() {
            page.finding(CLEAN, &[], "");
        }
        for verdict in &self.verdicts {
            page.finding(verdict.summary, &verdict.evidence, verdict.advice);
        }
        let steps = (self.rdma_packets as usize / PACKETS_PER_STEP).max(MIN_STEPS);
        let merged = self.bins.div_ceil(steps).max(1);
        let (flows, per_second) = (self.notable(MAX_LINES), 1.0 / self.bin_seconds);
        let charts: [(&str, f64, Figure); 8] = [
            ("Goodput, in bits a second", 8.0 * per_second, |counts| {
                counts.goodput_bytes
            }),
            ("ECN and FECN marks a second", per_second, Counts::marks),
            ("CNPs and BECNs a second", per_second, Counts::notices),
            (
                "PFC pauses a second, of the flow's priority",
                per_second,
                |counts| counts.pauses,
            ),
            ("NAKs a second", per_second, |counts| counts.naks),
            ("Retransmissions a second", per_second, |counts| {
                counts.retransmissions
            }),
            ("Receiver-not-ready NAKs a second", per_second, |counts| {
                counts.rnrs
            }),
            (
                "Time spent waiting for a grant, in percent",
                per_second / 1e7,
                |counts| counts.grant_wait_ns,
            ),
        ];
        for (title, factor, figure) in charts {
            let line = |flow: &&Flow| Line {
                name: flow.name(),
                values: flow
                    .series
                    .values(self.bins, figure)
                    .chunks(merged)
                    .map(|bins| Some(bins.iter().sum::<f64>() / bins.len() as f64 * factor))
                    .collect(),
            };
            page.chart(&Chart {
                title: title.into(),
                start_seconds: self.start_seconds,
                step_seconds: self.bin_seconds * merged as f64,
                lines: flows.iter().map(line).collect(),
            });
        }
        page.table("Flows", &self.table());
        page
    }

    fn overview(&self) -> String {
        format!(
            "{} over {} s. RDMA: {}, of which management: {}. Flows: {}.",
            some(self.packets, "packet"),
            self.duration_seconds as f32,
            self.rdma_packets,
            self.management_packets,
            self.flows.len()
        )
    }

    /// The flows in trouble, and then the busiest.
    fn notable(&self, most: usize) -> Vec<&Flow> {
        let is_calm = |counts: &Counts| {
            counts.marks() + counts.notices() + counts.naks + counts.rnrs + counts.retransmissions
                == 0
        };
        let mut flows: Vec<&Flow> = self.flows.iter().collect();
        flows.sort_by_key(|flow| is_calm(&flow.totals));
        flows.truncate(most);
        flows
    }

    fn table(&self) -> Table {
        let mut table = Table::new(
            "Flow (node/queue pair)|Packets|Goodput|ECN|FECN|CNP|BECN|Notified in|NAK|RNR|Resent|Pauses|Grants|Grant wait",
        );
        for flow in self.notable(MAX_ROWS) {
            let totals = &flow.totals;
            let absent = |text: Option<String>| text.unwrap_or("-".into());
            let mut row = vec![
                flow.name(),
                flow.packets.to_string(),
                absent(flow.goodput_bytes_per_second.map(show_rate)),
            ];
            row.extend(
                [totals.ecn_marks, totals.fecns, totals.cnps, totals.becns]
                    .map(|count| count.to_string()),
            );
            row.push(absent(
                flow.notification_delay
                    .as_ref()
                    .map(|delay| show_time(delay.mean_seconds)),
            ));
            row.extend(
                [
                    totals.naks,
                    totals.rnrs,
                    totals.retransmissions,
                    totals.pauses,
                ]
                .map(|count| count.to_string()),
            );
            row.push(absent(
                flow.control_messages
                    .get("RegisterXferMemory")
                    .map(u64::to_string),
            ));
            row.push(absent(
                flow.grant_waits
                    .as_ref()
                    .map(|_| show_time(totals.grant_wait_ns as f64 / 1e9)),
            ));
            table.push(row);
        }
        if let more @ 1.. = self.flows.len().saturating_sub(MAX_ROWS) {
            table.push(vec![format!("and {more} more, in --json")]);
        }
        table
    }
}
