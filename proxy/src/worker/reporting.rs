//! What a worker tells of itself, between two turns.

use std::cmp::Reverse;
use std::time::SystemTime;

use rdmux_engine::{ClientState, Engine, LinkState, LinkUse, Time};
use rdmux_transport::{Address, StreamId};

use super::streams::ReactorStreams;
use crate::report::{ClientView, Detail, LinkView, Report};
use crate::upstream::timestamped;

/// How many of its slow clients a worker names to `rdmux top`.
const SLOW_CLIENTS: usize = 64;

pub(super) fn report(
    engine: &mut Engine<ReactorStreams>,
    worker: usize,
    detail: Detail,
    now: Time,
) -> Report {
    let mut report = Report {
        counters: engine.counters().clone(),
        commands: engine.commands().collect(),
        errors: engine.errors(),
        buffered: engine.buffered(),
        cached: engine.cached(),
        busy: engine.busy(),
        statistics: engine.streams_mut().reactor().statistics(),
        ..Report::default()
    };
    if detail == Detail::Top {
        report.samples = engine.samples();
    }
    let (links, mut clients): (Vec<_>, Vec<_>) =
        (engine.links().collect(), engine.clients().collect());
    let streams = engine.streams_mut();
    let parked = streams.reactor().parked();
    let parked: Vec<_> = parked
        .map(|(stream, address)| (stream, address.clone()))
        .collect();
    let used = links
        .iter()
        .map(|it| (streams.address(it.id).transport(), it.usage));
    for kind in used.chain(parked.iter().map(|it| (it.1.transport(), LinkUse::Spare))) {
        *report.link_counts.entry(kind).or_default() += 1;
    }
    for state in &clients {
        let (stream, info) = streams.client(state.id);
        *report.client_counts.entry(info.transport).or_default() += 1;
        report.upgraded += u64::from(streams.reactor().is_upgraded(stream));
    }
    let mut viewer = Viewer { streams, worker };
    match detail {
        Detail::Totals => clients.clear(),
        Detail::Everything => {
            report
                .links
                .extend(links.iter().map(|it| viewer.link(it, now)));
            (report.links).extend(
                parked
                    .iter()
                    .map(|(stream, address)| viewer.stream(*stream, LinkUse::Spare, address)),
            );
        }
        Detail::Top => {
            let is_slow = |client: &ClientState| {
                report
                    .samples
                    .slow_replies
                    .iter()
                    .any(|it| it.client == client.id)
            };
            clients.retain(|it| it.unread > 0 || is_slow(it));
            clients.sort_by_key(|it| Reverse((is_slow(it), it.unread)));
            clients.truncate(SLOW_CLIENTS);
        }
    }
    let view = |state: ClientState| {
        let slowest = report
            .samples
            .slow_replies
            .iter()
            .find(|it| it.client == state.id);
        ClientView {
            slowest_reply: slowest.map(Into::into),
            ..viewer.client(state)
        }
    };
    report.clients = clients.into_iter().map(view).collect();
    report
}

struct Viewer<'a> {
    streams: &'a mut ReactorStreams,
    worker: usize,
}

impl Viewer<'_> {
    fn link(&mut self, state: &LinkState, now: Time) -> LinkView {
        let (stream, address) = (
            self.streams.link(state.id).stream,
            self.streams.address(state.id).clone(),
        );
        LinkView {
            last_error: (state.last_error.as_ref())
                .map(|(at, error)| timestamped(SystemTime::now() - now.since(*at), error)),
            ..self.stream(stream, state.usage, &address)
        }
    }

    fn stream(&mut self, stream: StreamId, usage: LinkUse, address: &Address) -> LinkView {
        LinkView {
            id: self.name(stream),
            usage: usage.to_string(),
            address: address.to_string(),
            ring: self.streams.reactor().inspect(stream).map(Into::into),
            last_error: None,
        }
    }

    fn client(&mut self, state: ClientState) -> ClientView {
        let (stream, info) = self.streams.client(state.id);
        let link = state.link.and_then(|id| self.streams.find_link(id));
        ClientView {
            id: self.name(stream),
            transport: info.transport.into(),
            address: info.address.map(|address| address.to_string()),
            age_seconds: info.arrived_at.elapsed().as_secs(),
            link: link.map(|it| self.name(it.stream)),
            upgraded: self.streams.reactor().is_upgraded(stream),
            ring: self.streams.reactor().inspect(stream).map(Into::into),
            name: state.name,
            user: state.user,
            database: state.database,
            in_flight: state.in_flight as u64,
            buffered_bytes: state.buffered as u64,
            unread_bytes: state.unread as u64,
            pinned_for: state.pinned_for.map(|reason| reason.to_string()),
            slowest_reply: None,
        }
    }

    fn name(&self, stream: StreamId) -> String {
        format!("{}.{stream}", self.worker)
    }
}
