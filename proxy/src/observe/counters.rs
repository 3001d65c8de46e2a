//! What a worker counts.

use crate::meter::{first_words, is_subscription};

#[derive(Clone, Debug, Default)]
pub(crate) struct Counters {
    pub(crate) connections: u64,
    pub(crate) requests: u64,
    pub(crate) request_bytes: u64,
    pub(crate) reply_bytes: u64,
    pub(crate) links_lost: u64,
    pub(crate) reconnects: u64,
    pub(crate) pins: [u64; PinReason::ALL.len()],
    /// In microseconds.
    pub(crate) shared_latency: Histogram,
    pub(crate) leased_latency: Histogram,
    /// Requests in each write to a shared link.
    pub(crate) batches: Histogram,
}

/// Bucket `n` counts the values up to 2ⁿ that are in no earlier one. The last takes the rest.
#[derive(Clone, Debug, Default)]
pub(crate) struct Histogram {
    pub(super) buckets: [u64; 26],
    pub(super) sum: u64,
}

impl Histogram {
    #[inline]
    pub(crate) fn record(&mut self, value: u64) {
        let bucket = u64::BITS - value.saturating_sub(1).leading_zeros();
        self.buckets[(bucket as usize).min(self.buckets.len() - 1)] += 1;
        self.sum += value;
    }
}

/// Why a client was given a link for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PinReason {
    PubSub,
    Monitor,
    Tracking,
    ClientId,
    ClientOption,
    Login,
    Transaction,
    HalfClose,
    Other,
}

impl PinReason {
    pub(super) const ALL: [Self; 9] = [
        Self::PubSub,
        Self::Monitor,
        Self::Tracking,
        Self::ClientId,
        Self::ClientOption,
        Self::Login,
        Self::Transaction,
        Self::HalfClose,
        Self::Other,
    ];

    /// From the request that `input` starts with.
    pub(crate) fn of(input: &[u8]) -> Self {
        let [name, subcommand] = first_words(input).map(|word| {
            let mut word = word[..word.len().min(16)].to_vec();
            word.make_ascii_lowercase();
            word
        });
        match (&name[..], &subcommand[..]) {
            _ if is_subscription(input) => Self::PubSub,
            (b"monitor", _) => Self::Monitor,
            (b"client", b"tracking") => Self::Tracking,
            (b"client", b"id" | b"info") => Self::ClientId,
            (b"client" | b"readonly", _) => Self::ClientOption,
            (b"auth" | b"hello" | b"reset", _) => Self::Login,
            _ => Self::Other,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::PubSub => "pubsub",
            Self::Monitor => "monitor",
            Self::Tracking => "tracking",
            Self::ClientId => "client_id",
            Self::ClientOption => "client_option",
            Self::Login => "login",
            Self::Transaction => "transaction",
            Self::HalfClose => "half_close",
            Self::Other => "other",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_lands_in_the_first_bucket_that_holds_it() {
        for (value, bucket) in [
            (0, 0),
            (1, 0),
            (2, 1),
            (3, 2),
            (4, 2),
            (5, 3),
            (1 << 40, 25),
        ] {
            let mut histogram = Histogram::default();
            histogram.record(value);
            assert_eq!((histogram.buckets[bucket], histogram.sum), (1, value));
        }
    }
}
