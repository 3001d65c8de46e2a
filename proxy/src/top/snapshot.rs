//! What a process answers `rdmux top` with.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::observe::Observer;
use crate::report::{self, CacheView, ClientView, Detail, Report, UpstreamView};

/// Counts are totals since the process started. Fields may be added, and a missing one is read as empty.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Snapshot {
    pub(super) name: String,
    pub(super) pid: u32,
    pub(super) clients: u64,
    pub(super) request_bytes: u64,
    pub(super) reply_bytes: u64,
    pub(super) buffered_bytes: u64,
    pub(super) links_lost: u64,
    pub(super) cache: Option<CacheView>,
    /// By use and transport, such as `shared rdma`.
    pub(super) links: BTreeMap<String, u64>,
    pub(super) upstreams: Vec<UpstreamView>,
    pub(super) commands: BTreeMap<String, CommandView>,
    /// Each list has its worst first.
    pub(super) hot_keys: Vec<(Vec<u8>, f64)>,
    pub(super) large_replies: Vec<ReplyView>,
    pub(super) slow_clients: Vec<ClientView>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct CommandView {
    pub(super) requests: u64,
    pub(super) errors: u64,
    /// Element `n` counts the replies that took up to 2ⁿ microseconds, and more than half of that.
    pub(super) latency: [u64; 26],
    pub(super) latency_micros: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ReplyView {
    pub(super) bytes: u64,
    pub(super) command: String,
    pub(super) key: Option<Vec<u8>>,
}

impl Snapshot {
    /// Returns `None` if a worker is stuck.
    pub(crate) fn take(observer: &Observer) -> Option<Self> {
        let reports = observer.reports(Detail::Top)?;
        let total = |figure: fn(&Report) -> u64| reports.iter().map(figure).sum();
        let mut snapshot = Self {
            name: observer.routes.settings().sharing.name.clone(),
            pid: std::process::id(),
            clients: total(|it| it.client_counts.values().sum()),
            request_bytes: total(|it| it.counters.request_bytes),
            reply_bytes: total(|it| it.counters.reply_bytes),
            buffered_bytes: total(|it| it.buffered as u64),
            links_lost: total(|it| it.counters.links_lost),
            cache: CacheView::of(&reports, observer.routes.settings().sharing.cache_size),
            upstreams: observer.routes.describe(),
            ..Self::default()
        };
        for (name, totals) in report::commands(&reports) {
            let view = CommandView {
                requests: totals.requests,
                errors: totals.errors,
                latency: totals.latency.buckets,
                latency_micros: totals.latency.sum,
            };
            snapshot.commands.insert(name.into(), view);
        }
        let (mut keys, mut replies) = (BTreeMap::<_, f64>::new(), BTreeMap::<_, u64>::new());
        for report in reports {
            for ((transport, usage), count) in report.link_counts {
                *snapshot
                    .links
                    .entry(format!("{usage} {transport}"))
                    .or_default() += count;
            }
            for it in report.samples.hot_keys {
                *keys.entry(it.key).or_default() += it.rate;
            }
            for it in report.samples.large_replies {
                let most = replies.entry((it.command, it.key)).or_default();
                *most = (*most).max(it.bytes as u64);
            }
            snapshot.slow_clients.extend(report.clients);
        }
        snapshot.hot_keys.extend(keys);
        snapshot.hot_keys.sort_by(|a, b| b.1.total_cmp(&a.1));
        let replies = replies
            .into_iter()
            .map(|((command, key), bytes)| ReplyView {
                bytes,
                command,
                key,
            });
        snapshot.large_replies.extend(replies);
        snapshot.large_replies.sort_by_key(|it| Reverse(it.bytes));
        snapshot.slow_clients.sort_by_key(|it| {
            // Every client waits while a script runs, so those that run slow ones are the cause.
            let slowest = it.slowest_reply.as_ref();
            Reverse((
                slowest.is_some_and(|it| it.is_script),
                it.unread_bytes,
                slowest.map(|it| it.micros),
            ))
        });
        Some(snapshot)
    }
}
