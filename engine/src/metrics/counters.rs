//! What the engine counts, for the metrics.

use rdmux_protocol::resp::{Arguments, encode_inline};
use rdmux_protocol::session::Change;
use strum::{Display, VariantArray};

/// Totals since the engine started.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    /// Requests taken from clients.
    pub requests: u64,
    /// Bytes read from clients.
    pub request_bytes: u64,
    /// Bytes of replies for clients.
    pub reply_bytes: u64,
    /// Lanes that ended unasked, and relayed links that failed.
    pub links_lost: u64,
    /// Requests that failed because a node of a cluster was down, or served no slot.
    pub unserved_requests: u64,
    /// Lanes that were opened again after a loss.
    pub reconnects: u64,
    /// Links that went to the TCP port of a server whose RDMA connections are scarce.
    pub overflow_links: u64,
    /// Reads that the cache has answered, other than those that it has fetched for.
    pub cache_hits: u64,
    /// Reads of a kind that is cached, which the server has answered.
    pub cache_misses: u64,
    /// The bytes of the hits' replies.
    pub cache_saved_bytes: u64,
    /// Clients that were pinned, by [`PinReason`].
    pub pins: [u64; PinReason::VARIANTS.len()],
    /// Microseconds from sending a request on a lane to having its whole reply.
    pub shared_latency: Histogram,
    /// The same on a lease.
    pub leased_latency: Histogram,
    /// Requests in each write to a lane.
    pub batches: Histogram,
}

/// Counts values by powers of two.
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    /// Bucket `n` counts the values up to 2ⁿ that are in no earlier one. The last takes the rest.
    pub buckets: [u64; 26],
    /// The sum of the values.
    pub sum: u64,
}

impl Histogram {
    /// Adds another's values.
    pub fn add(&mut self, other: &Self) {
        (self.buckets.iter_mut().zip(other.buckets)).for_each(|(ours, theirs)| *ours += theirs);
        self.sum += other.sum;
    }

    pub(crate) fn record(&mut self, value: u64) {
        let bucket = u64::BITS - value.saturating_sub(1).leading_zeros();
        self.buckets[(bucket as usize).min(self.buckets.len() - 1)] += 1;
        self.sum += value;
    }
}

/// Why a client was given a link for good. It displays as its label in the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum PinReason {
    /// It subscribed.
    #[strum(serialize = "pubsub")]
    PubSub,
    /// `MONITOR`
    Monitor,
    /// `CLIENT TRACKING`
    Tracking,
    /// `CLIENT ID` or `CLIENT INFO`, or a request has named the id that `HELLO` gave it.
    ClientId,
    /// Another subcommand of `CLIENT`, or `READONLY`.
    ClientOption,
    /// An `AUTH`, `HELLO` or `RESET` that no pool can stand in for.
    Login,
    /// It changed its connection inside a transaction.
    Transaction,
    /// It ended its input while a command was running on its lease.
    HalfClose,
    /// Any other command.
    Other,
}

impl PinReason {
    /// From the request that `input` starts with.
    pub(crate) fn of(input: &[u8]) -> Self {
        let mut encoded = Vec::new();
        let line = &input[..memchr::memchr(b'\n', input).unwrap_or(input.len())];
        let is_inline = !input.starts_with(b"*") && encode_inline(line, &mut encoded).is_ok();
        let request = if is_inline { &encoded } else { input };
        let mut words =
            Arguments::new(request).map(|word| word[..word.len().min(16)].to_ascii_lowercase());
        let [name, subcommand] = [(); 2].map(|()| words.next().unwrap_or_default());
        match (&name[..], &subcommand[..]) {
            _ if matches!(Change::of(request), Some(Change::Subscription(_))) => Self::PubSub,
            (b"monitor", _) => Self::Monitor,
            (b"client", b"tracking") => Self::Tracking,
            (b"client", b"id" | b"info") => Self::ClientId,
            (b"client" | b"readonly", _) => Self::ClientOption,
            (b"auth" | b"hello" | b"reset", _) => Self::Login,
            _ => Self::Other,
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
