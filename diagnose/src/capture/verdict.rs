//! Telling a congested fabric from lost packets, and both from a slow receiver.

use serde::Serialize;

use super::report::{Analysis, Flow};
use crate::units::{show_rate, show_time};

/// A grant normally comes a round trip after its window fills. A receiver is called slow if one wait for a grant lasts
/// `LONG_WAIT_SECONDS`, or if one lasts a tenth of that and all of them take `WAITING_SHARE` of the flow's time.
const LONG_WAIT_SECONDS: f64 = 0.25;
const WAITING_SHARE: f64 = 0.5;

const MAX_EVIDENCE: usize = 5;

#[derive(Debug, Serialize)]
pub(super) struct Verdict {
    /// Scripts may rely on it.
    pub(super) kind: &'static str,
    pub(super) summary: &'static str,
    pub(super) evidence: Vec<String>,
    pub(super) advice: &'static str,
}

/// The verdicts that the evidence supports. There may be several, or none.
pub(super) fn reach(analysis: &Analysis) -> Vec<Verdict> {
    let from_flows = |observe: fn(&Flow) -> Vec<String>| {
        let found = analysis.flows.iter().map(|flow| (flow, observe(flow)));
        let lines = found.filter(|(_, facts)| !facts.is_empty());
        shorten(lines.map(|(flow, facts)| format!("{}: {}", flow.name(), facts.join("; "))))
    };
    let pauses = analysis.pausers.iter().map(|pauser| {
        let priorities: Vec<_> = pauser.priorities.iter().map(u8::to_string).collect();
        format!(
            "{} sent {}, for priority {}",
            pauser.mac,
            some(pauser.pauses, "pause"),
            priorities.join(", ")
        )
    });
    let verdicts = [
        Verdict {
            kind: "congestion",
            summary: "The fabric is congested: a queue on the path is marking packets.",
            evidence: from_flows(congestion),
            advice: "Find the port that the marked flows share. Spread or slow their senders, or raise its \
                     marking threshold. If there are marks and no notifications, turn congestion control on at the receiver.",
        },
        Verdict {
            kind: "pause",
            summary: "A link is being paused, which stops every flow of that priority on it.",
            evidence: shorten(pauses),
            advice: "Have switches mark with ECN before they pause, so that only the flows at fault slow down.",
        },
        Verdict {
            kind: "loss",
            summary: "Packets are being lost or reordered.",
            evidence: from_flows(loss),
            advice: "Look at the switches' drop and error counters, and check that the traffic is in the lossless class (--tos).",
        },
        Verdict {
            kind: "slow-receiver",
            summary: "A receiver is slow or stalled, which is no fault of the fabric's.",
            evidence: from_flows(slow_receiver),
            advice: "Look at the program at the destination: its SLOWLOG, its processor time, and clients that do not read.",
        },
        Verdict {
            kind: "error",
            summary: "A receiver refused requests, which ends their connections.",
            evidence: from_flows(|flow| {
                listed([(
                    flow.naks_for_errors,
                    "NAK of an invalid or forbidden request",
                )])
            }),
            advice: "The sender used a wrong address, key or length. See both programs' logs.",
        },
    ];
    verdicts
        .into_iter()
        .filter(|verdict| !verdict.evidence.is_empty())
        .collect()
}

fn congestion(flow: &Flow) -> Vec<String> {
    let totals = &flow.totals;
    let mut facts = listed([(totals.ecn_marks, "ECN mark"), (totals.fecns, "FECN")]);
    if let (Some(last), 1..) = (facts.last_mut(), flow.packets) {
        *last += &format!(" in {}", some(flow.packets, "packet"));
    }
    facts.extend(listed([
        (totals.cnps, "CNP"),
        (totals.becns.saturating_sub(totals.cnps), "BECN"),
    ]));
    if totals.marks() > 0 && totals.notices() == 0 {
        facts.push("no notification came back".into());
    }
    facts.extend(
        flow.notification_delay
            .iter()
            .map(|delay| format!("notified {} after a mark", show_time(delay.mean_seconds))),
    );
    facts.extend(flow.slowdown.iter().map(|fall| {
        format!(
            "at {} its rate fell from {} to {}, and {}",
            show_time(fall.at_seconds),
            show_rate(fall.from_bytes_per_second),
            show_rate(fall.to_bytes_per_second),
            fall.recovery_seconds
                .map_or("never recovered".into(), |time| format!(
                    "recovered in {}",
                    show_time(time)
                ))
        )
    }));
    facts
}

/// A gap in the sequence is no evidence, since captures drop packets without saying so.
fn loss(flow: &Flow) -> Vec<String> {
    listed([
        (flow.naks_for_loss, "sequence NAK"),
        (flow.retransmissions_for_loss, "retransmission"),
    ])
}

fn slow_receiver(flow: &Flow) -> Vec<String> {
    let mut facts = listed([(flow.totals.rnrs, "receiver-not-ready NAK")]);
    if let Some(waits) = &flow.late_grants
        && let waited = waits.mean_seconds * waits.count as f64
        && (waits.longest_seconds >= LONG_WAIT_SECONDS
            || waits.longest_seconds >= LONG_WAIT_SECONDS / 10.0
                && waited >= WAITING_SHARE * flow.active_seconds)
    {
        facts.push(format!(
            "waited {} for grants, and {} for one",
            show_time(waited),
            show_time(waits.longest_seconds)
        ));
    }
    facts
}

fn listed<const N: usize>(counts: [(u64, &str); N]) -> Vec<String> {
    counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|&(count, what)| some(count, what))
        .collect()
}

pub(super) fn some(count: u64, what: &str) -> String {
    match (count, what.split_once(" of ")) {
        (1, _) => format!("1 {what}"),
        (_, Some((noun, rest))) => format!("{count} {noun}s of {rest}"),
        (_, None) => format!("{count} {what}s"),
    }
}

fn shorten(mut lines: impl Iterator<Item = String>) -> Vec<String> {
    let mut kept: Vec<String> = lines.by_ref().take(MAX_EVIDENCE).collect();
    if let more @ 1.. = lines.count() {
        kept.push(format!("and {more} more"));
    }
    kept
}
