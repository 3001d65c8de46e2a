//! Keeping each client's replies in the order of its requests, and writing them.
//!
//! Whatever a client awaits has a place in its one [`Replies`] queue, with one server as in a cluster.

mod connection;
mod job;
mod merge;
mod note;
mod queue;
mod task;

pub(crate) use connection::{Connection, Life, is_reset};
pub(crate) use job::{JOB_OVERHEAD, Job, Loss, Part, Wrapping};
pub(crate) use merge::{Merger, ScanPlace};
pub(crate) use note::{BarrierStep, Note};
pub(crate) use queue::{KEPT_ROOM, Replies};
pub(crate) use task::{KeyHash, Kind, Target, Task};
