//! What the proxy does with a reply that it does not simply forward.

use std::time::Duration;

use rdmux_protocol::session::Change;

use crate::links::{Label, Purpose};

/// What to do with a reply, besides or instead of passing it on.
#[derive(Debug)]
pub(crate) enum Note {
    /// Give it to the session.
    Change(Change),
    /// If it is no error, move the client to the pool that it is visiting, and give it this name.
    Switch(Change, Option<Vec<u8>>),
    /// If it is no error, give the client this label.
    Label(Label, Vec<u8>),
    /// If it is no error, writes are paused for this long, or with `None` no longer.
    Pause(Option<Duration>),
    /// End the lease, which was borrowed from another pool.
    Urgent,
    /// It is the link's name. Give the client its own instead, unless it is an error.
    GetName,
    /// It is to part of a barrier.
    Barrier(BarrierStep),
    /// It is one shard's reply to `WAIT` or `WAITAOF`.
    Acknowledged,
    /// It describes the command of this name.
    Describe(Vec<u8>),
}

/// One of the commands that make a barrier.
#[derive(Clone, Copy, Debug)]
pub(crate) enum BarrierStep {
    Hello,
    CountReplicas,
    Publish,
    Swap,
    Restore,
    Set,
    Delete,
}

impl Note {
    /// What the link must record for the reply.
    pub(super) fn purpose(&self) -> Purpose {
        match self {
            Self::Change(_) | Self::Label(..) | Self::Pause(_) | Self::Urgent => Purpose::Tracked,
            _ => Purpose::Private,
        }
    }
}
