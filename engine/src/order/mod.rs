//! Keeping each client's replies in the order of its requests.
//!
//! With one server, a client has requests in flight on one link at a time, so its replies arrive in
//! order and a [`Fifo`] only counts them. In a cluster they arrive from many links, and [`Jobs`]
//! holds each until its turn.

mod fifo;
mod jobs;

pub(crate) use fifo::{Fifo, Note, Probe};
pub(crate) use jobs::{JOB_OVERHEAD, Jobs, Kind, Loss, Target, Task, Turn};
