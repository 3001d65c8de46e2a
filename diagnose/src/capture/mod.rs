//! Reading a packet capture, in one pass and bounded memory, to say why its RDMA traffic was slow.
//!
//! `file` gives records, `link` and `transport` decode each, `tracker` follows the flows, `report` sums them up, and
//! `verdict` draws the conclusion.
//!
//! A *stream* is the packets from one node to one queue pair of another, and its *partner* is the stream that runs the
//! other way. A *flow* is a stream's data together with its partner's answers. A *mark* is ECN's sign of congestion on
//! a packet. A *notification* (CNP) is what the receiver of a mark sends back to slow the sender.

mod clock;
mod copies;
mod file;
mod link;
mod pairing;
mod render;
mod report;
mod resends;
mod series;
mod slowdown;
mod stream;
mod tracker;
mod transport;
mod tunnel;
mod verdict;
mod windows;

use std::io::Read;
use std::ops::Range;
use std::time::Duration;

pub use report::Analysis;

/// Why a file could not be analysed at all.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Reading failed before the first packet.
    #[error(transparent)]
    Read(#[from] std::io::Error),
    /// It is this kind of file.
    #[error("it is {0}, and not a capture. Give a pcap or pcapng file, which may be gzipped")]
    NotCapture(&'static str),
    /// It is a capture with nothing to analyse. The text says what it has.
    #[error("{0}")]
    NoRdma(String),
}

/// Analyses the packets in `span`, which is measured from the first.
pub fn analyze(input: impl Read, span: Range<Duration>) -> Result<Analysis, Error> {
    let nanoseconds = |time: Duration| time.as_nanos().try_into().unwrap_or(u64::MAX);
    let mut tracker = tracker::Tracker::new(nanoseconds(span.start)..nanoseconds(span.end));
    let damage = file::read(input, |record| tracker.handle_record(&record))?;
    Analysis::new(tracker, damage)
}

/// A big-endian number of `N` bytes, if the capture has kept them.
#[inline]
fn number<const N: usize>(bytes: &[u8], at: usize) -> Option<u64> {
    let bytes: &[u8; N] = bytes.get(at..)?.first_chunk()?;
    Some(
        bytes
            .iter()
            .fold(0, |value, &byte| value << 8 | u64::from(byte)),
    )
}
