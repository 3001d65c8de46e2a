//! Keeping each client's replies in the order of its requests.
//!
//! With one server, a client has requests in flight on one link at a time, so its replies arrive in
//! order and a [`Fifo`] only counts them. In a cluster they arrive from many links, and [`Jobs`]
//! holds each until its turn.

mod chains;
mod fifo;
mod job;
mod jobs;
mod task;

pub(crate) use chains::Turn;
pub(crate) use fifo::{BarrierStep, Fifo, Note};
pub(crate) use job::{JOB_OVERHEAD, Job, Loss, Wrapping};
pub(crate) use jobs::Jobs;
pub(crate) use task::{KeyHash, Kind, Target, Task};
