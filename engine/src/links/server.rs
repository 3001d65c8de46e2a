//! What the engine has observed of the one server. In a cluster, little of it is used.

use std::time::Duration;

use super::signature::Signatures;
use crate::driver::{NodeId, Time};
use crate::io::Io;

/// How soon, at first and at most, a server that keeps saying `READONLY`, or stays silent, is checked again.
const FIRST_RECHECK: Duration = Duration::from_millis(250);
const LAST_RECHECK: Duration = Duration::from_secs(4);

#[derive(Debug, Default)]
pub(crate) struct Server {
    signatures: Signatures,
    /// Some user may ask none of the questions that make up a signature.
    has_blind_users: bool,
    is_valkey: bool,
    paused_until: Time,
    /// When it was last checked, and how long to wait before the next check.
    recheck: Option<(Time, Duration)>,
    /// A route that was left because it failed.
    failed_route: Option<NodeId>,
    has_scarce_links: bool,
}

impl Server {
    /// For a change of server. The pools outlive that, and do not ask again whether their users are blind.
    pub(crate) fn forget(&mut self) {
        *self = Self {
            has_blind_users: self.has_blind_users,
            ..Self::default()
        };
    }

    pub(crate) fn signatures(&mut self) -> &mut Signatures {
        &mut self.signatures
    }

    pub(crate) fn has_blind_users(&self) -> bool {
        self.has_blind_users
    }

    pub(super) fn note_blind_user(&mut self, io: &Io) {
        self.has_blind_users = true;
        if self.may_move(io) {
            tracing::warn!(
                "a user may run neither INFO nor CLIENT INFO, so rdmux cannot tell whether two of its links reach the \
                 same server. Each of its clients gets a link of its own. To share links, allow the user +info or \
                 +client|info"
            );
        }
    }

    /// Whether its address may come to lead to another server while links to it still work. The sentinels name the
    /// server themselves, and no load balancer stands in front of Valkey's RDMA port.
    pub(crate) fn may_move(&self, io: &Io) -> bool {
        io.settings.sentinel_service.is_none() && !self.has_scarce_links
    }

    /// Whether the link that was set up last reaches a Valkey.
    pub(crate) fn is_valkey(&self) -> bool {
        self.is_valkey
    }

    pub(crate) fn set_valkey(&mut self, is_valkey: bool) {
        self.is_valkey = is_valkey;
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
