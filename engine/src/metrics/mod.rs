//! What the engine counts, and what it tells of its clients and links.

mod counters;
mod inspect;
mod tally;

pub use counters::{Counters, Histogram, PinReason};
pub use inspect::{ClientState, LinkState, LinkUse};
pub use tally::{CommandTotals, ERROR_KINDS};
pub use tally::{HotKey, LargeReply, Samples, SlowReply};
pub(crate) use tally::{Stamp, Tally};
