//! The Prometheus page. Its names are promised to users, and docs/monitoring.md lists them.

use std::collections::BTreeSet;
use std::time::SystemTime;

use rdmux_diagnose::Host;
use rdmux_diagnose::counters::COUNTERS;
use rdmux_engine::{Counters, ERROR_KINDS, Histogram, LinkUse, PinReason};
use rdmux_transport::{ValkeyBudget, valkey_budgets};
use rustix::process::{Resource, getrlimit};
use strum::VariantArray;

use super::Observer;
use super::page::Page;
use crate::report::{self, Report};

pub(super) fn render(observer: &Observer, reports: &[Report]) -> String {
    let mut page = Page::default();
    page.gauge("build_info", "Always 1. The label has the version.")
        .add(&[("version", env!("CARGO_PKG_VERSION"))], 1.0);
    clients_and_links(&mut page, observer, reports);
    traffic(&mut page, reports);
    commands(&mut page, reports);
    upstreams(&mut page, observer);
    valkey(&mut page);
    settings(&mut page, observer);
    memory(&mut page, reports);
    devices(&mut page);
    page.into_text()
}

/// Each series that could occur is there from the start, so that rates and alerts see its zero.
fn clients_and_links(page: &mut Page, observer: &Observer, reports: &[Report]) {
    let settings = observer.routes.settings();
    let listeners: BTreeSet<_> = settings.listen.iter().map(|a| a.transport()).collect();
    page.gauge("clients", "Connected clients, by transport.");
    for transport in listeners {
        let counts = reports
            .iter()
            .filter_map(|r| r.client_counts.get(transport));
        page.add(&[("transport", transport)], counts.sum::<u64>() as f64);
    }

    let help = "Clients under `rdmux run` that use shared memory beside their sockets.";
    page.gauge("upgraded_clients", help)
        .add(&[], total(reports, |report| report.upgraded));

    let views = observer.routes.describe();
    let mut transports: BTreeSet<_> = views.iter().map(|view| view.transport.as_str()).collect();
    transports.extend(
        settings
            .valkey
            .side
            .iter()
            .map(|side| side.address.transport()),
    );
    transports.extend(
        reports
            .iter()
            .flat_map(|r| r.link_counts.keys().map(|key| key.0)),
    );
    page.gauge("links", "Links to the server, by transport and use.");
    for (transport, usage) in transports
        .iter()
        .flat_map(|&t| LinkUse::VARIANTS.iter().map(move |&u| (t, u)))
    {
        let counts = (reports.iter()).filter_map(|r| r.link_counts.get(&(transport, usage)));
        let labels = [("transport", transport), ("use", &usage.to_string())];
        page.add(&labels, counts.sum::<u64>() as f64);
    }

    page.counter(
        "pins_total",
        "Clients that were pinned to a link of their own, by reason.",
    );
    for &reason in PinReason::VARIANTS {
        let count = total(reports, |report| report.counters.pins[reason as usize]);
        page.add(&[("reason", &reason.to_string())], count);
    }
}

fn traffic(page: &mut Page, reports: &[Report]) {
    type Figure = fn(&Report) -> u64;
    #[rustfmt::skip]
    let counters: [(_, _, Figure); 13] = [
        ("connections_total", "Clients taken in, refused ones included.", |r| r.connections),
        ("requests_total", "Requests taken from clients.", |r| r.counters.requests),
        ("request_bytes_total", "Bytes read from clients.", |r| r.counters.request_bytes),
        ("reply_bytes_total", "Bytes of replies for clients.", |r| r.counters.reply_bytes),
        ("unserved_requests_total", "Requests that failed because a node of a cluster was down.", |r| r.counters.unserved_requests),
        ("links_lost_total", "Shared links that ended unasked, and relayed links that failed.", |r| r.counters.links_lost),
        ("reconnects_total", "Shared links that were opened again after a loss.", |r| r.counters.reconnects),
        ("overflow_links_total", "Links that went to Valkey's TCP port, to spare its RDMA connections.", |r| r.counters.overflow_links),
        ("cache_hits_total", "Reads that the cache answered.", |r| r.counters.cache_hits),
        ("cache_misses_total", "Reads of a kind that is cached, which the server answered.", |r| r.counters.cache_misses),
        ("cache_saved_bytes_total", "Bytes of replies that the cache spared the server.", |r| r.counters.cache_saved_bytes),
        ("work_requests_total", "Work requests posted to rings.", |r| r.statistics.work_requests),
        ("completions_total", "Completions taken from rings.", |r| r.statistics.completions),
    ];
    for (name, help, figure) in counters {
        page.counter(name, help).add(&[], total(reports, figure));
    }
    let waited = reports
        .iter()
        .map(|r| r.statistics.grant_wait.as_secs_f64());
    let help = "Time that links had bytes to send and no window from the peer.";
    (page.counter("grant_wait_seconds_total", help)).add(&[], waited.sum());

    let all = |pick: fn(&Counters) -> &Histogram| reports.iter().map(move |r| pick(&r.counters));
    let help = "Time from sending a request to having its whole reply, by the link's use.";
    page.histogram("request_duration_seconds", help);
    page.add_histogram(
        &[("use", "shared")],
        all(|c| &c.shared_latency),
        3..=24,
        1e6,
    );
    page.add_histogram(
        &[("use", "leased")],
        all(|c| &c.leased_latency),
        3..=24,
        1e6,
    );
    let help = "Requests in each write to a shared link.";
    page.histogram("batch_requests", help);
    page.add_histogram(&[], all(|c| &c.batches), 0..=12, 1.0);
}

/// A command has series once it has been used. The built-in table bounds their number.
fn commands(page: &mut Page, reports: &[Report]) {
    let commands = report::commands(reports);
    page.counter(
        "command_requests_total",
        "Requests taken from clients, by command.",
    );
    for (name, totals) in &commands {
        page.add(&[("command", name)], totals.requests as f64);
    }
    page.counter(
        "command_errors_total",
        "Error replies that clients were given, by command.",
    );
    for (name, totals) in &commands {
        page.add(&[("command", name)], totals.errors as f64);
    }
    let help = "Time from sending a request to having its whole reply, by command.";
    page.histogram("command_duration_seconds", help);
    for (name, totals) in &commands {
        page.add_histogram(
            &[("command", name)],
            [&totals.latency].into_iter(),
            (4..=24).step_by(2),
            1e6,
        );
    }
    page.counter(
        "error_replies_total",
        "Error replies that clients were given, by their first word.",
    );
    for (at, kind) in ERROR_KINDS.iter().enumerate() {
        page.add(
            &[("kind", kind)],
            total(reports, |report| report.errors[at]),
        );
    }
}

fn upstreams(page: &mut Page, observer: &Observer) {
    let views = observer.routes.describe();
    page.gauge("upstream_up", "Whether the upstream answers probes.");
    for view in &views {
        page.add(
            &[("upstream", &view.address)],
            (view.up == Some(true)).into(),
        );
    }
    page.gauge(
        "upstream_active",
        "Whether new traffic goes to the upstream.",
    );
    for view in &views {
        page.add(&[("upstream", &view.address)], view.active.into());
    }
    page.counter(
        "connect_failures_total",
        "Attempts to connect to the upstream that failed.",
    );
    for view in &views {
        page.add(&[("upstream", &view.address)], view.connect_failures as f64);
    }
    page.gauge(
        "upstream_certificate_expiry_timestamp_seconds",
        "When the certificate that the upstream last showed expires.",
    );
    for view in &views {
        if let Some(time) = view.certificate_expires_at {
            page.add(&[("upstream", &view.address)], time as f64);
        }
    }
    let unserved = observer.routes.unserved_slots().unwrap_or_default();
    let count: usize = unserved.iter().map(|range| range.len()).sum();
    (page.gauge(
        "unserved_slots",
        "Slots of a cluster whose requests would fail now.",
    ))
    .add(&[], count as f64);
    if !unserved.is_empty() {
        page.gauge("unserved_slot_range", "1 for each range of those slots.");
    }
    for range in &unserved {
        page.add(
            &[("slots", &format!("{}-{}", range.start(), range.end()))],
            1.0,
        );
    }
    let (switches, is_fallback) = observer.routes.switches();
    (page.gauge(
        "fallback",
        "1 while the first upstream is not the one in use.",
    ))
    .add(&[], is_fallback.into());
    (page.counter("upstream_switches_total", "Changes of the upstream in use."))
        .add(&[], switches as f64);
}

fn valkey(page: &mut Page) {
    type Figure = fn(&ValkeyBudget) -> Option<usize>;
    let budgets: Vec<_> = (valkey_budgets().into_iter())
        .map(|it| (format!("rdma://{}", it.address), it))
        .collect();
    #[rustfmt::skip]
    let gauges: [(_, _, Figure); 3] = [
        ("valkey_link_budget", "RDMA links that a Valkey may have from all hosts, unless it has no limit.", |it| it.budget),
        ("valkey_links", "This process's RDMA links to a Valkey.", |it| Some(it.links)),
        ("valkey_links_past_budget", "Links that go by TCP, since a Valkey's RDMA port cannot take them.", |it| Some(it.links_past_budget)),
    ];
    for (name, help, figure) in gauges {
        page.gauge(name, help);
        for (address, value) in budgets
            .iter()
            .filter_map(|(address, it)| Some((address, figure(it)?)))
        {
            page.add(&[("upstream", address)], value as f64);
        }
    }
    page.counter(
        "valkey_refusals_total",
        "Attempts at a link that could go neither to a Valkey's RDMA port nor by TCP.",
    );
    for (address, budget) in &budgets {
        page.add(&[("upstream", address)], budget.refusals as f64);
    }
}

fn settings(page: &mut Page, observer: &Observer) {
    page.counter("reloads_total", "Reloads that were tried.")
        .add(&[], observer.reloads() as f64);

    page.gauge("reload_failed", "1 if the last reload was refused.")
        .add(&[], observer.has_reload_failed().into());
    page.gauge("paused", "1 while `rdmux pause` holds requests.")
        .add(&[], observer.pause.time_left().is_some().into());
    let settings = observer.routes.settings();
    page.gauge("clients_limit", "The value of --max-clients.")
        .add(&[], settings.max_clients as f64);
    page.gauge("buffered_limit_bytes", "The value of --max-total-buffer.")
        .add(&[], settings.max_total_buffer as f64);
    page.gauge("cache_limit_bytes", "The value of --cache.")
        .add(&[], settings.sharing.cache_size as f64);
    let help = "When each of rdmux's own certificates expires, by the flag that names it.";
    page.gauge("certificate_expiry_timestamp_seconds", help);
    for (flag, time) in settings.certificates() {
        let seconds = time
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        page.add(&[("flag", flag)], seconds.as_secs_f64());
    }
}

fn memory(page: &mut Page, reports: &[Report]) {
    (page.gauge(
        "buffered_bytes",
        "Requests and replies that wait in the process.",
    ))
    .add(&[], total(reports, |report| report.buffered as u64));
    page.gauge("cache_bytes", "Memory that the cache takes.")
        .add(&[], total(reports, |report| report.cached as u64));
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    for (field, name, help) in [
        ("VmPin:", "pinned_bytes", "Memory that is locked for RDMA."),
        ("VmRSS:", "resident_bytes", "Memory in use."),
    ] {
        let line = status.lines().find_map(|line| line.strip_prefix(field));
        if let Some(Ok(kib)) = line.map(|line| line.trim_end_matches("kB").trim().parse::<f64>()) {
            page.gauge(name, help).add(&[], kib * 1024.0);
        }
    }
    if let Some(limit) = getrlimit(Resource::Memlock).current {
        (page.gauge(
            "pinned_limit_bytes",
            "The locked-memory limit, if there is one.",
        ))
        .add(&[], limit as f64);
    }
}

/// They count for every program on the host. A counter that a device lacks has no series.
fn devices(page: &mut Page) {
    let readings = Host::local().counters();
    for counter in COUNTERS {
        page.counter(&format!("device_{}_total", counter.name), counter.meaning);
        for reading in &readings {
            if let Some(&Some(value)) = reading.counters.get(counter.name) {
                page.add(
                    &[("device", &reading.device), ("port", &reading.port)],
                    value as f64,
                );
            }
        }
    }
}

fn total(reports: &[Report], figure: impl Fn(&Report) -> u64) -> f64 {
    reports.iter().map(figure).sum::<u64>() as f64
}
