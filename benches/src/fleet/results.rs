//! What a run showed. As JSON it is a stored format: fields may be added, and none changed.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use rdmux_diagnose::counters::{COUNTERS, Reading};
use rdmux_diagnose::page::{Chart, Line, Page, Table};
use rdmux_diagnose::units::{printable, show_number, show_rate, show_time};
use serde::Serialize;

use super::messages::{News, Sample, Summary};
use super::scenario::{Flow, Scenario};

/// More than any flow has, its catching up included.
const MAX_SAMPLES: usize = 200_000;

#[derive(Debug, Serialize)]
pub(super) struct Results {
    format: u32,
    name: String,
    interval_seconds: f64,
    /// Jain's index over the parts of their set rates that the flows got: 1 if all got the same part.
    fairness: Option<f64>,
    /// For each interval, over the flows that were running.
    fairness_series: Vec<Option<f64>>,
    flows: Vec<FlowResult>,
    hosts: Vec<HostResult>,
}

#[derive(Debug, Serialize)]
pub(super) struct HostResult {
    name: String,
    pub(super) failure: Option<String>,
    /// How far each rose during the run.
    counters: Vec<Reading>,
    #[serde(skip)]
    flows: Vec<FlowResult>,
}

#[derive(Debug, Serialize)]
struct FlowResult {
    name: String,
    source: String,
    /// With no login.
    target: String,
    start_seconds: f64,
    duration_seconds: f64,
    set_rate: f64,
    /// How many fell due.
    requests: u64,
    /// `None`, like the summary, if its agent was lost first.
    rate: Option<f64>,
    summary: Option<Summary>,
    series: Vec<Sample>,
}

impl HostResult {
    pub(super) fn new(name: &str, flows: &[Flow]) -> Self {
        let result = |flow: &Flow| FlowResult {
            name: flow.name.clone(),
            source: name.into(),
            target: flow
                .config()
                .map(|config| config.address.to_string())
                .unwrap_or_default(),
            start_seconds: flow.start,
            duration_seconds: flow.duration,
            set_rate: flow.rate,
            requests: flow.requests(),
            rate: None,
            summary: None,
            series: Vec::new(),
        };
        Self {
            name: name.into(),
            failure: None,
            counters: Vec::new(),
            flows: flows.iter().map(result).collect(),
        }
    }

    pub(super) fn record(&mut self, news: News) -> Result<()> {
        const UNSOUND: &str = "it sent results that belong to no flow";
        match news {
            News::Sample(place, sample) => {
                let series = &mut self.flows.get_mut(place).context(UNSOUND)?.series;
                ensure!(
                    sample.index < MAX_SAMPLES
                        && series.last().is_none_or(|last| last.index < sample.index),
                    UNSOUND
                );
                series.push(sample);
            }
            News::Ended(place, summary) => {
                let flow = self.flows.get_mut(place).context(UNSOUND)?;
                flow.rate =
                    Some(flow.set_rate * summary.replies_in_time as f64 / flow.requests as f64);
                flow.summary = Some(summary);
            }
            News::Counters(counters) => self.counters = counters,
            _ => {}
        }
        Ok(())
    }
}

impl Results {
    pub(super) fn new(scenario: &Scenario, mut hosts: Vec<HostResult>) -> Self {
        let mut flows: Vec<FlowResult> = hosts
            .iter_mut()
            .flat_map(|host| std::mem::take(&mut host.flows))
            .collect();
        flows.sort_by_key(|flow| {
            scenario
                .flows
                .iter()
                .position(|given| given.name == flow.name)
        });
        let interval = scenario.interval;
        let steps = flows
            .iter()
            .filter_map(|flow| flow.series.last())
            .map(|last| last.index + 1)
            .max();
        let shares = |index: usize| {
            let (start, end) = (
                (index as f64 + 0.001) * interval,
                (index as f64 + 0.999) * interval,
            );
            // A flow that sends less than one request in an interval is left out, since its share of an interval means
            // nothing.
            let is_running = move |flow: &&FlowResult| {
                flow.start_seconds <= start
                    && end <= flow.start_seconds + flow.duration_seconds
                    && flow.set_rate * interval >= 1.0
            };
            flows
                .iter()
                .filter(is_running)
                .filter_map(move |flow| Some(flow.sample(index)?.replies as f64 / flow.set_rate))
        };
        Self {
            format: 1,
            name: scenario.name.clone().unwrap_or_default(),
            interval_seconds: interval,
            fairness: fairness(
                flows
                    .iter()
                    .filter_map(|flow| Some(flow.rate? / flow.set_rate)),
            ),
            fairness_series: (0..steps.unwrap_or(0))
                .map(|index| fairness(shares(index)))
                .collect(),
            flows,
            hosts,
        }
    }

    pub(super) fn failures(&self) -> Vec<String> {
        let hosts = self.hosts.iter().filter_map(|host| {
            Some(format!(
                "lost the agent {}: {}",
                host.name,
                host.failure.as_ref()?
            ))
        });
        let flows = (self.flows.iter()).filter_map(|flow| {
            Some(format!(
                "{}: {}",
                flow.name,
                flow.summary.as_ref()?.failure.as_ref()?
            ))
        });
        hosts.chain(flows).map(|line| printable(&line)).collect()
    }

    pub(super) fn write_text(&self, output: &mut impl Write) -> io::Result<()> {
        self.flow_table().write(output)?;
        writeln!(output, "\n{}\n", self.overview())?;
        self.counter_table()
            .map_or(Ok(()), |table| table.write(output))
    }

    pub(super) fn page(&self) -> Page {
        let mut page = Page::new(&self.name);
        page.paragraph(&self.overview());
        if let failures @ [_, ..] = &self.failures()[..] {
            page.finding("The results are incomplete.", failures, "");
        }
        let interval = self.interval_seconds;
        let chart = |title: &str, lines| Chart {
            title: title.into(),
            start_seconds: 0.0,
            step_seconds: interval,
            lines,
        };
        let lines = |figure: &dyn Fn(&Sample) -> Option<f64>| {
            let line = |flow: &FlowResult| Line {
                name: flow.name.clone(),
                values: (0..self.fairness_series.len())
                    .map(|index| figure(flow.sample(index)?))
                    .collect(),
            };
            self.flows.iter().map(line).collect()
        };
        page.chart(&chart(
            "Replies a second",
            lines(&|sample| Some(sample.replies as f64 / interval)),
        ));
        page.chart(&chart(
            "Bits a second, of replies and the requests that they answer",
            lines(&|sample| Some(8.0 * sample.bytes as f64 / interval)),
        ));
        page.chart(&chart(
            "Median latency, in milliseconds",
            lines(&|sample| Some(sample.latency?.p50_us as f64 / 1e3)),
        ));
        page.chart(&chart(
            "99th percentile of latency, in milliseconds",
            lines(&|sample| Some(sample.latency?.p99_us as f64 / 1e3)),
        ));
        let values = self.fairness_series.clone();
        page.chart(&chart(
            "Fairness",
            vec![Line {
                name: "Jain's index, over the parts of their set rates that the flows get".into(),
                values,
            }],
        ));
        page.table("Flows", &self.flow_table());
        if let Some(table) = self.counter_table() {
            page.table("Device counters, over the run", &table);
        }
        page
    }

    fn overview(&self) -> String {
        let fairness = self
            .fairness
            .map_or(String::new(), |index| format!("Fairness is {index:.3}. "));
        let devices = if self.counter_table().is_some() {
            ""
        } else {
            " No host has an RDMA device, so there are no counters."
        };
        format!("{fairness}Latency counts from when each request was due.{devices}")
    }

    fn flow_table(&self) -> Table {
        let mut table = Table::new(
            "Flow|Source|Target|Set rate|Rate|Traffic|p50|p99|Longest|Errors|Unanswered",
        );
        for flow in &self.flows {
            let mut row = vec![
                flow.name.clone(),
                flow.source.clone(),
                flow.target.clone(),
                show_number(flow.set_rate),
            ];
            match flow.rate.zip(flow.summary.as_ref()) {
                Some((rate, summary)) => {
                    let bytes = flow
                        .series
                        .iter()
                        .fold(0.0, |sum, sample| sum + sample.bytes as f64);
                    let time = flow
                        .duration_seconds
                        .max((flow.series.len() as f64 - 1.0) * self.interval_seconds);
                    row.extend([
                        format!(
                            "{} ({:.0}%)",
                            show_number(rate),
                            100.0 * rate / flow.set_rate
                        ),
                        show_rate(bytes / time),
                    ]);
                    let times = summary.latency.map(|l| {
                        [l.p50_us, l.p99_us, l.max_us].map(|us| show_time(us as f64 / 1e6))
                    });
                    row.extend(times.unwrap_or(["-", "-", "-"].map(Into::into)));
                    row.extend(
                        [summary.error_replies, summary.unanswered].map(|count| count.to_string()),
                    );
                }
                None => row.push("agent lost".into()),
            }
            table.push(row);
        }
        table
    }

    fn counter_table(&self) -> Option<Table> {
        let ports: Vec<_> = self
            .hosts
            .iter()
            .flat_map(|host| host.counters.iter().map(move |port| (host, port)))
            .collect();
        let heading = |(host, port): &(&HostResult, &Reading)| {
            format!(
                "|{}",
                format!("{} {}/{}", host.name, port.device, port.port).replace('|', " ")
            )
        };
        let mut table = Table::new(&format!(
            "Counter{}",
            ports.iter().map(heading).collect::<String>()
        ));
        for name in COUNTERS.iter().map(|counter| counter.name) {
            let values = ports
                .iter()
                .map(|(_, port)| port.counters.get(name).copied().flatten());
            let cells =
                values.map(|value| value.map_or("absent".into(), |value| value.to_string()));
            table.push([name.into()].into_iter().chain(cells).collect());
        }
        (!ports.is_empty()).then_some(table)
    }
}

impl FlowResult {
    fn sample(&self, index: usize) -> Option<&Sample> {
        self.series.get(
            self.series
                .binary_search_by_key(&index, |sample| sample.index)
                .ok()?,
        )
    }
}

fn fairness(shares: impl Iterator<Item = f64>) -> Option<f64> {
    let (count, sum, squares) = shares.fold((0.0, 0.0, 0.0), |(count, sum, squares), share| {
        (count + 1.0, sum + share, squares + share * share)
    });
    (count > 1.0 && squares > 0.0).then(|| sum * sum / (count * squares))
}

#[cfg(test)]
mod tests {
    #[test]
    fn fairness_runs_from_one_over_the_count_to_one() {
        let of = |shares: &[f64]| super::fairness(shares.iter().copied());
        assert_eq!(
            [
                of(&[0.5; 4]),
                of(&[1.0, 0.0, 0.0, 0.0]),
                of(&[1.0]),
                of(&[0.0; 2])
            ],
            [Some(1.0), Some(0.25), None, None]
        );
    }
}
