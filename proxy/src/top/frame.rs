//! One screenful of `rdmux top`, as lines of plain text.

use std::cmp::Reverse;
use std::time::Duration;

use rdmux_diagnose::page::Table;
use rdmux_diagnose::units::{printable, show_number, show_size, show_time};

use super::snapshot::{CommandView, Snapshot};
use crate::report::CacheView;

/// How many lines a frame has besides the rows of its tables and the cache's line.
pub(super) const FIXED_LINES: usize = 12;

/// Two snapshots, and the time between them.
#[derive(Debug)]
pub(super) struct Frame {
    pub(super) before: Snapshot,
    pub(super) after: Snapshot,
    pub(super) span: Duration,
}

impl Frame {
    /// The four tables have `rows` rows between them, if there are so many.
    pub(super) fn lines(&self, rows: usize) -> Vec<String> {
        let commands = self.used_commands();
        let mut tables = [
            (
                "Command|Requests/s|Errors/s|Mean|99% within",
                self.command_rows(&commands),
            ),
            ("Requests/s|Hottest key", self.key_rows()),
            ("Largest reply|Command|Key", self.reply_rows()),
            (
                "Unread|In flight|Slowest reply|Slowest client|From|User|Name",
                self.client_rows(),
            ),
        ];
        let cache = self.cache();
        let rows = rows.saturating_sub(cache.iter().len());
        // The longest gives up a row, until they fit.
        while tables.iter().map(|it| it.1.len().max(1)).sum::<usize>() > rows.max(tables.len()) {
            tables
                .iter_mut()
                .max_by_key(|it| it.1.len())
                .and_then(|it| it.1.pop());
        }
        let mut lines: Vec<_> = self
            .summary(&commands)
            .iter()
            .chain(&cache)
            .map(|it| printable(it))
            .collect();
        for (headings, rows) in tables {
            let mut table = Table::new(headings);
            if rows.is_empty() {
                table.push(vec!["none".into()]);
            }
            rows.into_iter().for_each(|row| table.push(row));
            lines.push(String::new());
            lines.extend(table.to_string().lines().map(String::from));
        }
        lines
    }

    fn summary(&self, commands: &[(&str, CommandView)]) -> [String; 4] {
        let (before, now) = (&self.before, &self.after);
        let sum = |figure: fn(&CommandView) -> u64| commands.iter().map(|it| figure(&it.1)).sum();
        let bytes = |figure: fn(&Snapshot) -> u64| {
            show_size(self.rate(figure(now).saturating_sub(figure(before))))
        };
        let links: Vec<_> = now
            .links
            .iter()
            .map(|(kind, count)| format!("{count} {kind}"))
            .collect();
        let servers = now
            .upstreams
            .iter()
            .filter(|it| it.active)
            .map(|it| match it.up {
                Some(false) => format!("{} (down)", it.address),
                _ => it.address.clone(),
            });
        [
            format!(
                "{}: {} {}, {} buffered",
                now.name,
                now.clients,
                if now.clients == 1 {
                    "client"
                } else {
                    "clients"
                },
                show_size(now.buffered_bytes as f64)
            ),
            format!(
                "Traffic  {} requests/s, {} errors/s, {}/s in, {}/s out",
                show_number(self.rate(sum(|it| it.requests))),
                show_number(self.rate(sum(|it| it.errors))),
                bytes(|it| it.request_bytes),
                bytes(|it| it.reply_bytes),
            ),
            format!(
                "Links    {}; {} lost since the start",
                if links.is_empty() {
                    "none".into()
                } else {
                    links.join(", ")
                },
                now.links_lost
            ),
            format!("Servers  {}", servers.collect::<Vec<_>>().join(", ")),
        ]
    }

    fn cache(&self) -> Option<String> {
        let (before, now) = (self.before.cache.unwrap_or_default(), self.after.cache?);
        let rate =
            |figure: fn(CacheView) -> u64| self.rate(figure(now).saturating_sub(figure(before)));
        Some(format!(
            "Cache    {} hits/s, {} misses/s, {}/s saved; {} of {} used",
            show_number(rate(|it| it.hits)),
            show_number(rate(|it| it.misses)),
            show_size(rate(|it| it.saved_bytes)),
            show_size(now.used_bytes as f64),
            show_size(now.limit_bytes as f64)
        ))
    }

    /// The busiest is first.
    pub(super) fn used_commands(&self) -> Vec<(&str, CommandView)> {
        let mut commands: Vec<_> = self
            .commands()
            .filter(|it| it.1.requests + it.1.replies() > 0)
            .collect();
        commands.sort_by_key(|it| Reverse(it.1.requests));
        commands
    }

    /// What each command's totals have grown by.
    fn commands(&self) -> impl Iterator<Item = (&str, CommandView)> {
        self.after.commands.iter().map(|(name, now)| {
            let was = self.before.commands.get(name).cloned().unwrap_or_default();
            let growth = CommandView {
                requests: now.requests.saturating_sub(was.requests),
                errors: now.errors.saturating_sub(was.errors),
                latency: std::array::from_fn(|at| now.latency[at].saturating_sub(was.latency[at])),
                latency_micros: now.latency_micros.saturating_sub(was.latency_micros),
            };
            (name.as_str(), growth)
        })
    }

    fn command_rows(&self, commands: &[(&str, CommandView)]) -> Vec<Vec<String>> {
        let row = |(name, it): &(&str, CommandView)| {
            let time = |micros: f64| {
                if it.replies() > 0 {
                    show_time(micros / 1e6)
                } else {
                    "-".into()
                }
            };
            vec![
                name.to_string(),
                show_number(self.rate(it.requests)),
                show_number(self.rate(it.errors)),
                time(it.latency_micros as f64 / it.replies() as f64),
                time(it.p99_bound()),
            ]
        };
        commands.iter().map(row).collect()
    }

    fn key_rows(&self) -> Vec<Vec<String>> {
        let keys = self.after.hot_keys.iter();
        keys.map(|(key, rate)| vec![show_number(*rate), show_key(key)])
            .collect()
    }

    fn reply_rows(&self) -> Vec<Vec<String>> {
        let replies = self.after.large_replies.iter();
        (replies.map(|it| {
            vec![
                show_size(it.bytes as f64),
                it.command.clone(),
                it.key.as_deref().map_or("-".into(), show_key),
            ]
        }))
        .collect()
    }

    fn client_rows(&self) -> Vec<Vec<String>> {
        let cell = |text: &Option<String>| text.clone().unwrap_or("-".into());
        let clients = self.after.slow_clients.iter();
        clients
            .map(|it| {
                vec![
                    show_size(it.unread_bytes as f64),
                    it.in_flight.to_string(),
                    cell(
                        &it.slowest_reply.as_ref().map(|it| {
                            format!("{} {}", show_time(it.micros as f64 / 1e6), it.command)
                        }),
                    ),
                    format!("id {}", it.id),
                    it.address.clone().unwrap_or(it.transport.clone()),
                    cell(&it.user),
                    cell(&it.name),
                ]
            })
            .collect()
    }

    pub(super) fn rate(&self, count: u64) -> f64 {
        count as f64 / self.span.as_secs_f64()
    }
}

impl CommandView {
    pub(super) fn replies(&self) -> u64 {
        self.latency.iter().sum()
    }

    /// The power of two of microseconds within which 99% of the replies came.
    pub(super) fn p99_bound(&self) -> f64 {
        let mut left = self.replies() - self.replies() / 100;
        let is_reached = |count: &u64| {
            left = left.saturating_sub(*count);
            left == 0
        };
        2_f64.powi(self.latency.iter().position(is_reached).unwrap_or(0) as i32)
    }
}

/// In quotes, with escapes for whatever is not text or would act on a terminal.
fn show_key(key: &[u8]) -> String {
    format!("{:?}", bstr::BStr::new(key))
}
