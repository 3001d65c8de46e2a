//! What a capture showed. As JSON it is a stored format: fields may be added, and none changed.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Error;
use super::series::{Counts, Point, Series};
use super::slowdown::{Slowdown, slowdown};
use super::stream::{Answering, Key, Stream, Times};
use super::tracker::{MAX_STREAMS, Tally, Tracker};
use super::transport::Service;
use super::verdict::{self, Verdict};

/// The analysis of one capture.
#[derive(Debug, Serialize)]
pub struct Analysis {
    format: u32,
    /// All the capture's packets, RDMA or not.
    pub(super) packets: u64,
    pub(super) rdma_packets: u64,
    pub(super) management_packets: u64,
    #[serde(flatten)]
    pub(super) totals: Counts,
    opcodes: BTreeMap<u8, u64>,
    /// Where the first bin starts, from the capture's first packet.
    pub(super) start_seconds: f64,
    pub(super) duration_seconds: f64,
    pub(super) bin_seconds: f64,
    #[serde(skip)]
    pub(super) bins: usize,
    pub(super) verdicts: Vec<Verdict>,
    pub(super) warnings: Vec<String>,
    pub(super) pausers: Vec<Pauser>,
    /// The busiest first.
    pub(super) flows: Vec<Flow>,
}

#[derive(Debug, Serialize)]
pub(super) struct Pauser {
    pub(super) mac: String,
    pub(super) pauses: u64,
    pub(super) priorities: Vec<u8>,
}

/// One direction of a connection, with what the other direction said of it.
#[derive(Debug, Default, Serialize)]
pub(super) struct Flow {
    pub(super) source: String,
    pub(super) source_queue_pair: Option<u32>,
    pub(super) destination: String,
    pub(super) destination_queue_pair: Option<u32>,
    port: Option<u16>,
    carrier: &'static str,
    service: &'static str,
    priority: u8,
    /// Includes the acknowledgements that go in this direction, since they can be marked too.
    pub(super) packets: u64,
    #[serde(skip)]
    has_data: bool,
    pub(super) active_seconds: f64,
    pub(super) goodput_bytes_per_second: Option<f64>,
    #[serde(flatten)]
    pub(super) totals: Counts,
    /// The NAKs that are explained neither by a receiver that was not ready nor by a timer that fired early.
    pub(super) naks_for_loss: u64,
    pub(super) retransmissions_for_loss: u64,
    pub(super) naks_for_errors: u64,
    /// The waits that the loss of a grant does not explain.
    #[serde(skip)]
    pub(super) late_grants: Option<Delays>,
    /// Sequence numbers that were passed over and never seen.
    pub(super) missing_packets: u64,
    pub(super) control_messages: BTreeMap<&'static str, u64>,
    pub(super) notification_delay: Option<Delays>,
    pub(super) grant_waits: Option<Delays>,
    pub(super) slowdown: Option<Slowdown>,
    pub(super) series: Series,
}

#[derive(Debug, Serialize)]
pub(super) struct Delays {
    pub(super) count: u64,
    pub(super) mean_seconds: f64,
    pub(super) longest_seconds: f64,
}

impl Analysis {
    pub(super) fn new(mut tracker: Tracker, damage: Option<String>) -> Result<Self, Error> {
        tracker.finish();
        let rdma_packets = tracker.tally.opcodes.iter().sum();
        if rdma_packets == 0 && tracker.tally.counts.pauses == 0 {
            return Err(Error::NoRdma(explain_absence(&tracker, damage)));
        }
        let flows = flows(&mut tracker);
        let pauser = |(mac, &(pauses, mask)): (&u64, &(u64, u8))| Pauser {
            mac: mac.to_be_bytes()[2..]
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect::<Vec<_>>()
                .join(":"),
            pauses,
            priorities: (0..8)
                .filter(|priority| mask >> priority & 1 == 1)
                .collect(),
        };
        let tally = &tracker.tally;
        let mut analysis = Self {
            format: 1,
            packets: tally.records,
            rdma_packets,
            management_packets: tally.management,
            totals: tally.counts,
            opcodes: (0..=u8::MAX)
                .zip(tally.opcodes)
                .filter(|&(_, count)| count > 0)
                .collect(),
            start_seconds: seconds(tracker.span.start),
            duration_seconds: seconds(tracker.now),
            bin_seconds: seconds(tracker.scale.width()),
            bins: tracker.scale.bin(tracker.now) as usize + 1,
            verdicts: Vec::new(),
            warnings: warnings(&tracker, &flows, damage),
            pausers: tracker.pausers.iter().map(pauser).collect(),
            flows,
        };
        analysis.verdicts = verdict::reach(&analysis);
        Ok(analysis)
    }

    /// What may make it incomplete.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

fn explain_absence(tracker: &Tracker, damage: Option<String>) -> String {
    let Tally {
        records,
        cut,
        unknown_link,
        ..
    } = tracker.tally;
    let damage = damage.map_or(String::new(), |damage| format!(", and {damage}"));
    match unknown_link {
        _ if records == 0 && tracker.span != (0..u64::MAX) => {
            "it has no packets in that span of time".into()
        }
        _ if records == 0 => format!("it is a capture with no packets{damage}"),
        Some(kind) => format!(
            "it is a capture of link type {kind}, which is neither Ethernet, Linux cooked nor InfiniBand"
        ),
        None if 2 * cut > records => format!(
            "it shows no RDMA, since {cut} of its packets are cut too short. Capture with -s 128, or -s 256 in a tunnel"
        ),
        None => format!(
            "it has no RDMA among its {records} packets{damage}. A card's RDMA traffic bypasses the kernel, \
             so capture on the RDMA device (tcpdump -i mlx5_0, or ibdump) or on a switch's mirror port"
        ),
    }
}

fn warnings(tracker: &Tracker, flows: &[Flow], damage: Option<String>) -> Vec<String> {
    let tally = &tracker.tally;
    let missing = flows.iter().map(|flow| flow.missing_packets).sum();
    let counted = [
        (
            tally.cut,
            "are cut too short to decode. Capture with -s 128, or -s 256 in a tunnel".into(),
        ),
        (
            tally.clipped,
            "are cut too short to show NAKs or grants. Capture with -s 128, or -s 256 in a tunnel".into(),
        ),
        (
            tally.opcodes[0xc0..].iter().sum(),
            "are of a vendor's own transport, such as NVIDIA's dynamically connected (DC), whose headers are not \
             published. Their marks count, but their losses and resends cannot be seen".into(),
        ),
        (
            tally.opcodes[0x40..0x60].iter().sum(),
            "are of the reliable datagram (RD) transport. Their marks count, but their losses and resends are not followed".into(),
        ),
        (
            tally.copies,
            "were captured on a second interface too, and are counted once".into(),
        ),
        (
            tally.untracked,
            format!("are of flows beyond the first {MAX_STREAMS}, and are counted together"),
        ),
        (
            tracker.clock.steps_back,
            "are stamped seconds earlier than those before them, so times and rates may be wrong".into(),
        ),
        (
            tally.counts.retransmissions * u64::from(tally.lacks_interfaces),
            "that seem to be resent may be copies on a second interface. Capture on one, or with -y LINUX_SLL2".into(),
        ),
        (
            missing,
            "are missing from their flows' sequences, so the capture itself may have dropped them"
                .into(),
        ),
    ];
    let counted = counted
        .into_iter()
        .filter(|(count, _): &(u64, String)| *count > 0);
    let damage = damage.map(|damage| {
        format!(
            "{damage}, so only its first {} packets were analysed",
            tally.records
        )
    });
    damage
        .into_iter()
        .chain(counted.map(|(count, what)| format!("{count} packets {what}")))
        .collect()
}

fn flows(tracker: &mut Tracker) -> Vec<Flow> {
    let mut flows = Vec::new();
    for place in 0..tracker.streams.len() {
        let partner = tracker.streams[place].partner;
        let source_queue_pair = partner.map(|partner| tracker.streams[partner].key.queue_pair);
        let answers = std::mem::take(&mut tracker.streams[partner.unwrap_or(place)].answers);
        let mut flow = Flow::new(&mut tracker.streams[place], source_queue_pair);
        match partner {
            Some(_) => flow.add_answers(answers),
            None => flows.push(Flow::unseen(&tracker.streams[place], answers)),
        }
        if let (Some(span), false) = (
            &tracker.streams[place].own.span,
            flow.carrier == "InfiniBand",
        ) {
            let bins = tracker.scale.bin(span.start)..=tracker.scale.bin(span.end);
            let pauses = tracker.pauses[usize::from(flow.priority % 8)].0.iter();
            flow.add_pauses(
                pauses.filter(|point| bins.contains(&point.bin)),
                tracker.streams.len(),
            );
        }
        flows.push(flow);
    }
    flows.push(Flow {
        source: "other senders".into(),
        destination: "other receivers".into(),
        packets: tracker.tally.untracked,
        naks_for_loss: tracker.rest.total().naks,
        series: std::mem::take(&mut tracker.rest),
        ..Flow::default()
    });
    for flow in &mut flows {
        flow.totals.add(&flow.series.total());
        flow.goodput_bytes_per_second = (flow.active_seconds > 0.0)
            .then(|| flow.totals.goodput_bytes as f64 / flow.active_seconds);
        flow.slowdown = slowdown(
            &flow.series,
            seconds(tracker.scale.width()),
            seconds(tracker.span.start),
        );
    }
    flows.retain(|flow| flow.has_data || flow.totals != Counts::default());
    flows.sort_by_key(|flow| std::cmp::Reverse(flow.totals.goodput_bytes));
    flows
}

impl Flow {
    fn new(stream: &mut Stream, source_queue_pair: Option<u32>) -> Self {
        let own = &mut stream.own;
        Self {
            source: stream.key.source.to_string(),
            source_queue_pair,
            destination: stream.key.destination.to_string(),
            destination_queue_pair: Some(stream.key.queue_pair),
            port: stream.port,
            carrier: stream.carrier,
            service: match stream.service {
                Service::Reliable => "RC",
                Service::Unreliable => "UC",
                Service::Datagram => "UD",
            },
            priority: stream.priority,
            packets: own.all_packets,
            has_data: own.packets > 0,
            active_seconds: own
                .span
                .as_ref()
                .map_or(0.0, |span| seconds(span.end - span.start)),
            retransmissions_for_loss: own.resent_for_loss,
            missing_packets: own.requests.missing + own.responses.missing,
            control_messages: std::mem::take(&mut own.messages),
            notification_delay: Delays::of(own.notification_delays),
            grant_waits: Delays::of(own.grant_waits),
            late_grants: Delays::of(own.late_grants),
            series: std::mem::take(&mut own.series),
            ..Self::default()
        }
    }

    /// The flow that a stream answers, when none of its own packets could be told apart.
    fn unseen(stream: &Stream, answers: Answering) -> Self {
        let Key {
            source,
            destination,
            queue_pair,
        } = stream.key;
        let mut flow = Self {
            source: destination.to_string(),
            source_queue_pair: Some(queue_pair),
            destination: source.to_string(),
            carrier: stream.carrier,
            service: "RC",
            ..Self::default()
        };
        flow.add_answers(answers);
        flow
    }

    fn add_answers(&mut self, answers: Answering) {
        (self.naks_for_loss, self.naks_for_errors) =
            (answers.naks_for_loss, answers.naks_for_errors);
        for point in answers.series.0 {
            self.series.add(point.bin, &point.counts);
        }
    }

    /// Every flow of a priority shares its pauses. With many flows, only their sum is copied to each.
    fn add_pauses<'a>(&mut self, pauses: impl Iterator<Item = &'a Point>, streams: usize) {
        for point in pauses {
            match streams {
                ..=256 => _ = self.series.add(point.bin, &point.counts),
                _ => self.totals.add(&point.counts),
            }
        }
    }

    /// Such as `192.0.2.1/17 → 192.0.2.2/18`, with the queue pairs that are known.
    pub(super) fn name(&self) -> String {
        let end = |node: &str, queue_pair: Option<u32>| {
            queue_pair.map_or(node.into(), |number| format!("{node}/{number}"))
        };
        format!(
            "{} → {}",
            end(&self.source, self.source_queue_pair),
            end(&self.destination, self.destination_queue_pair)
        )
    }
}

impl Delays {
    fn of(times: Times) -> Option<Self> {
        Some(Self {
            count: times.count,
            mean_seconds: seconds(times.sum.checked_div(times.count)?),
            longest_seconds: seconds(times.longest),
        })
    }
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}
