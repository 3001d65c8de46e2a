//! What the engine has observed of the one server. In a cluster, little of it is used.

use std::time::Duration;

use crate::resp::info_field;
use crate::{NodeId, Time};

/// How soon, at first and at most, a server that keeps saying `READONLY`, or stays silent, is checked again.
const FIRST_RECHECK: Duration = Duration::from_millis(250);
const LAST_RECHECK: Duration = Duration::from_secs(4);

#[derive(Debug, Default)]
pub(crate) struct Server {
    /// The `run_id` in its `INFO`, which differs for each start of each server.
    run_id: Option<Vec<u8>>,
    paused_until: Time,
    /// When it was last checked, and how long to wait before the next check.
    recheck: Option<(Time, Duration)>,
    /// A route that was left because it failed.
    failed_route: Option<NodeId>,
    has_scarce_links: bool,
}

/// What a link's reply to `INFO server` shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Identification {
    /// It is the server that the other links reach, as far as can be told.
    Same,
    /// It is another process: the server has restarted, or its address leads elsewhere.
    Other,
    /// The link's user may not run `INFO`.
    Forbidden,
}

impl Server {
    pub(crate) fn identify(&mut self, info: &[u8]) -> Identification {
        match info_field(info, "run_id") {
            Some(id) if self.run_id.get_or_insert_with(|| id.into()) == id => Identification::Same,
            Some(id) => {
                *self = Self::default();
                self.run_id = Some(id.into());
                Identification::Other
            }
            // A server that is running a script has not restarted.
            None if info.starts_with(b"-BUSY") => Identification::Same,
            None => Identification::Forbidden,
        }
    }

    /// Takes a sign that the server may have been replaced. Returns `None` if it is too soon to
    /// check again where its address leads, and otherwise whether this is the first check in a
    /// while.
    pub(crate) fn poll_recheck(&mut self, now: Time) -> Option<bool> {
        let (pause, is_first) = match self.recheck {
            Some((at, pause)) if now < at + pause => return None,
            Some((at, pause)) if now < at + 15 * LAST_RECHECK => {
                (LAST_RECHECK.min(2 * pause), false)
            }
            _ => (FIRST_RECHECK, true),
        };
        self.recheck = Some((now, pause));
        Some(is_first)
    }

    /// Whether the link that opened last was for Valkey's RDMA port.
    pub(crate) fn has_scarce_links(&self) -> bool {
        self.has_scarce_links
    }

    pub(crate) fn set_scarce_links(&mut self, are_scarce: bool) {
        self.has_scarce_links = are_scarce;
    }

    pub(crate) fn note_failed_route(&mut self, route: NodeId) {
        self.failed_route = Some(route);
    }

    pub(crate) fn take_failed_route(&mut self) -> Option<NodeId> {
        self.failed_route.take()
    }

    /// Whether a `CLIENT PAUSE` that came through this engine is in force.
    #[inline]
    pub(crate) fn is_paused(&self, now: Time) -> bool {
        now < self.paused_until
    }

    pub(crate) fn pause(&mut self, duration: Duration, now: Time) {
        self.paused_until = self.paused_until.max(now + duration);
    }

    pub(crate) fn unpause(&mut self) {
        self.paused_until = Time::default();
    }
}
