//! What the model keeps for each connection.

use super::resp::{Words, bulk, line};
use super::table::Entry;
use super::tracking::Tracking;

/// The server's side of one connection.
#[derive(Debug, Default)]
pub struct Connection {
    pub(super) node: usize,
    pub(super) run_id: u32,
    pub(super) place: u32,
    pub(super) id: usize,
    pub(super) is_behind_password: bool,
    pub(super) input: Vec<u8>,
    pub(super) output: Vec<u8>,
    pub(super) is_closed: bool,
    pub(super) is_loading: bool,
    /// The list that it is blocked on, and whether it may time out. With no list, it is for ever.
    pub(super) blocked: Option<(Option<Vec<u8>>, bool)>,
    pub(super) session: Session,
    /// The offset of the data when it last ran a write, or on Redis 7.0 any command.
    pub(super) write_offset: u64,
    pub(super) fieldset: Vec<u8>,
}

/// What `RESET` clears.
#[derive(Debug, Default)]
pub(super) struct Session {
    /// An index of [`USERS`], if it has rights.
    pub(super) user: Option<usize>,
    pub(super) database: usize,
    pub(super) is_resp3: bool,
    pub(super) name: Vec<u8>,
    pub(super) queued: Option<Vec<(Entry, Words)>>,
    pub(super) is_doomed: bool,
    /// Each key, and the offset at which it began to be watched.
    pub(super) watched: Vec<((usize, Vec<u8>), u64)>,
    pub(super) is_watch_broken: bool,
    /// While `EXEC` runs.
    pub(super) transaction: Option<(usize, Vec<String>)>,
    /// Channels, and then shard channels.
    pub(super) subscriptions: [Vec<Vec<u8>>; 2],
    pub(super) is_asking: bool,
    pub(super) reads_replica: bool,
    pub(super) skips_reply: bool,
    pub(super) tracking: Option<Tracking>,
}

impl Session {
    pub(super) fn end_transaction(&mut self) {
        (self.queued, self.is_doomed, self.is_watch_broken) = (None, false, false);
        self.watched.clear();
    }

    pub(super) fn nil(&self, kind: char) -> Vec<u8> {
        line(&if self.is_resp3 {
            "_".into()
        } else {
            format!("{kind}-1")
        })
    }

    pub(super) fn push(&self, elements: [Vec<u8>; 3]) -> Vec<u8> {
        [
            line(if self.is_resp3 { ">3" } else { "*3" }),
            elements.concat(),
        ]
        .concat()
    }
}

impl Connection {
    /// Adds to its input.
    pub fn receive(&mut self, bytes: &[u8]) {
        self.input.extend_from_slice(bytes);
    }

    /// What it has yet to send.
    pub fn output(&mut self) -> &mut Vec<u8> {
        &mut self.output
    }

    /// Whether the server is closing it, as after `QUIT`.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Whether it is in a blocking command.
    pub fn is_blocked(&self) -> bool {
        self.blocked.is_some()
    }

    /// Ends a blocking command that has a timeout. Returns whether it was in one.
    pub fn time_out(&mut self) -> bool {
        let has_timed_out = self
            .blocked
            .take_if(|(_, may_time_out)| *may_time_out)
            .is_some();
        if has_timed_out {
            self.output.extend(self.session.nil('*'));
        }
        has_timed_out
    }

    /// Whether a `RESET` that came now would not run at once, or would leave something behind.
    pub(crate) fn outlasts_reset(&self) -> bool {
        self.is_blocked() || !self.input.is_empty() || !self.fieldset.is_empty()
    }

    /// Ends a blocking command as a primary that becomes a replica does.
    pub(crate) fn demote(&mut self) {
        if self.blocked.take().is_some() {
            self.is_closed = true;
            self.output.extend(line(
                "-UNBLOCKED force unblock from blocking operation, instance state changed (master -> replica?)",
            ));
        }
    }

    /// Ends a blocking command of any kind, with no reply.
    pub(crate) fn release(&mut self) {
        self.blocked = None;
    }

    pub(crate) fn node(&self) -> usize {
        self.node
    }

    /// An index of [`USERS`](super::USERS), if it has rights.
    pub(crate) fn user(&self) -> Option<usize> {
        self.session.user
    }

    pub(crate) fn is_in_multi(&self) -> bool {
        self.session.queued.is_some()
    }

    pub(crate) fn has_queued(&self, name: &str) -> bool {
        (self.session.queued.iter().flatten()).any(|(entry, _)| entry.name == name)
    }

    pub(crate) fn is_subscribed(&self, channel: &[u8]) -> bool {
        (self.session.subscriptions.iter().flatten()).any(|name| name == channel)
    }

    /// Has it refuse reads, or serve them again.
    pub(crate) fn set_loading(&mut self, is_loading: bool) {
        self.is_loading = is_loading;
    }

    pub(crate) fn skips_reply(&self) -> bool {
        self.session.skips_reply
    }

    pub(crate) fn is_tracking(&self) -> bool {
        self.session.tracking.is_some()
    }

    /// Has it hear of no more changes, as when its server has been left behind by another.
    pub(crate) fn stop_tracking(&mut self) {
        self.session.tracking = None;
    }

    pub(crate) fn is_watching(&self) -> bool {
        !self.session.watched.is_empty()
    }

    /// Whether it has anything that the next client to use it would notice.
    pub(crate) fn has_state(&self) -> bool {
        let session = &self.session;
        self.is_in_multi()
            || self.is_watching()
            || self.is_blocked()
            || !self.fieldset.is_empty()
            || session.skips_reply
            || session.subscriptions.iter().any(|names| !names.is_empty())
    }

    /// Has its next `EXEC` abort, as after a command that was refused.
    pub(crate) fn doom(&mut self) {
        self.session.is_doomed = self.is_in_multi();
    }

    /// Has its next `EXEC` act as if a watched key had changed.
    pub(crate) fn break_watch(&mut self) {
        self.session.is_watch_broken = true;
    }

    /// Gives it a message, if it has subscribed to the channel.
    pub fn publish(&mut self, channel: &[u8], message: &[u8]) {
        for (names, kind) in self
            .session
            .subscriptions
            .iter()
            .zip(["message", "smessage"])
        {
            if names.iter().any(|name| name == channel) && !self.is_closed {
                (self.output).extend(
                    self.session
                        .push([bulk(kind), bulk(channel), bulk(message)]),
                );
            }
        }
    }
}
