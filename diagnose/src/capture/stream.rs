//! The packets from one node to one queue pair of another.

use std::collections::BTreeMap;
use std::ops::Range;

use rdmux_protocol::control::{Grant, Message};

use super::copies::Copies;
use super::link::{Envelope, Node};
use super::resends::Resends;
use super::series::Series;
use super::transport::{Packet, Service};
use super::windows::Windows;

const PSN_BITS: u32 = 24;

/// No sender has this many packets in flight, so such a jump is a new use of the queue pair.
const RESTART: i64 = 1 << 20;

/// How many runs of missing packets are remembered.
const MAX_HOLES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub(super) source: Node,
    pub(super) destination: Node,
    pub(super) queue_pair: u32,
}

/// A stream carries requests of its own, and answers to those of its partner, which runs the other way.
#[derive(Debug)]
pub(super) struct Stream {
    pub(super) key: Key,
    pub(super) carrier: &'static str,
    pub(super) service: Service,
    pub(super) priority: u8,
    pub(super) partner: Option<usize>,
    /// The port that the connection was made to, if its opening was captured.
    pub(super) port: Option<u16>,
    pub(super) copies: Copies,

    pub(super) own: Sending,
    pub(super) answers: Answering,
}

#[derive(Debug, Default)]
pub(super) struct Sending {
    pub(super) series: Series,
    /// The packets with requests or data. `all_packets` includes the stream's answers to its partner.
    pub(super) packets: u64,
    pub(super) all_packets: u64,
    /// From its first packet to its last.
    pub(super) span: Option<Range<u64>>,
    pub(super) requests: Sequence,
    /// Responses to READs, which are numbered as the partner's requests are.
    pub(super) responses: Sequence,
    pub(super) resends: Resends,
    pub(super) resent_for_loss: u64,
    pub(super) resent_at: Option<u64>,
    pub(super) messages: BTreeMap<&'static str, u64>,

    /// When the first mark that has had no notification came.
    pub(super) marked_at: Option<u64>,
    pub(super) notification_delays: Times,

    pub(super) windows: Windows,
    pub(super) grant_waits: Times,
    /// The waits for a grant that a lost packet does not explain.
    pub(super) late_grants: Times,
}

#[derive(Debug, Default)]
pub(super) struct Answering {
    pub(super) series: Series,
    /// The last packet that the receiver was not ready for. The packets behind it then seem out of sequence.
    pub(super) refused_psn: Option<u32>,
    pub(super) naks_for_loss: u64,
    pub(super) naks_for_errors: u64,
}

/// In nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Times {
    pub(super) count: u64,
    pub(super) sum: u64,
    pub(super) longest: u64,
}

/// Packet sequence numbers, which wrap.
#[derive(Debug, Default)]
pub(super) struct Sequence {
    /// The highest number so far, extended beyond 24 bits so that it does not wrap.
    highest: Option<i64>,
    holes: Vec<Range<i64>>,
    /// The last packet took an unknown count of numbers.
    may_skip: bool,
    /// How many packets were passed over, and never seen.
    pub(super) missing: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arrival {
    New,
    /// It is being sent again, and was not seen the first time.
    Missed,
    Repeated,
}

impl Stream {
    pub(super) fn new(key: Key, envelope: &Envelope<'_>, service: Service) -> Self {
        Self {
            key,
            carrier: envelope.carrier,
            service,
            priority: envelope.priority,
            partner: None,
            port: None,
            copies: Copies::default(),
            own: Sending::default(),
            answers: Answering::default(),
        }
    }

    /// Forgets what it has counted, and keeps what it knows of the connection.
    pub(super) fn restart_counts(&mut self) {
        let (own, answers) = (std::mem::take(&mut self.own), &self.answers);
        self.own = Sending {
            requests: Sequence {
                missing: 0,
                ..own.requests
            },
            responses: Sequence {
                missing: 0,
                ..own.responses
            },
            resends: own.resends,
            windows: own.windows,
            ..Sending::default()
        };
        self.answers = Answering {
            refused_psn: answers.refused_psn,
            ..Answering::default()
        };
    }

    /// Notes a SEND if it is one of the ring's control messages, and returns it if it is a grant.
    pub(super) fn handle_send(&mut self, packet: &Packet<'_>) -> Option<Grant> {
        // Another program's message would seldom have zeroes in all the same places.
        let is_ours = |message: &Message| {
            packet.payload_length == packet.payload.len() && message.encode() == packet.payload
        };
        let message = Message::decode(packet.payload).ok().filter(is_ours)?;
        let name = match message {
            Message::GetServerFeature(_) => "GetServerFeature",
            Message::SetClientFeature(_) => "SetClientFeature",
            Message::Keepalive => "Keepalive",
            Message::RegisterXferMemory(_) => "RegisterXferMemory",
            Message::EndOfStream => "EndOfStream",
        };
        *self.own.messages.entry(name).or_default() += 1;
        match message {
            Message::RegisterXferMemory(grant) => Some(grant),
            _ => None,
        }
    }
}

impl Times {
    pub(super) fn add(&mut self, time: u64) {
        (self.count, self.sum) = (self.count + 1, self.sum.saturating_add(time));
        self.longest = self.longest.max(time);
    }
}

impl Sequence {
    #[inline]
    pub(super) fn handle(&mut self, psn: u32, may_skip: bool) -> Arrival {
        let highest = *self.highest.get_or_insert(i64::from(psn) - 1);
        let step = (i64::from(psn) - highest) << (64 - PSN_BITS) >> (64 - PSN_BITS);
        let place = highest + step;
        if !(-RESTART..=0).contains(&step) {
            let was_skipping = std::mem::replace(&mut self.may_skip, may_skip);
            if (2..RESTART).contains(&step) && !was_skipping {
                self.holes
                    .drain(..self.holes.len().saturating_sub(MAX_HOLES));
                self.holes.push(highest + 1..place);
                self.missing += step as u64 - 1;
            }
            self.highest = Some(place);
            return Arrival::New;
        }
        let Some(at) = self.holes.iter().position(|hole| hole.contains(&place)) else {
            return Arrival::Repeated;
        };
        let hole = self.holes.remove(at);
        let rest = [hole.start..place, place + 1..hole.end];
        self.holes
            .extend(rest.into_iter().filter(|part| !part.is_empty()));
        self.holes
            .drain(..self.holes.len().saturating_sub(2 * MAX_HOLES));
        self.missing = self.missing.saturating_sub(1);
        Arrival::Missed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_counts_once_across_the_wrap() {
        use Arrival::*;
        let mut sequence = Sequence::default();
        for (psn, expected, missing) in [
            (0xff_fffe, New, 0),
            (2, New, 3),
            (0, Missed, 2),
            (0, Repeated, 2),
            (0xff_ffff, Missed, 1),
            (2, Repeated, 1),
            (0x40_0000, New, 1),
            (7, New, 1),
        ] {
            assert_eq!(
                (sequence.handle(psn, false), sequence.missing),
                (expected, missing),
                "{psn}"
            );
        }
    }
}
