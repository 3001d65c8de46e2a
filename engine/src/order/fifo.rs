//! The replies that one link owes to one client.

use std::collections::VecDeque;
use std::time::Duration;

use rdmux_protocol::session::Change;

use crate::LinkId;
use crate::labels::Label;
use crate::link::Purpose;

#[derive(Debug, Default)]
pub(crate) struct Fifo {
    /// `None` when nothing is owed.
    link: Option<LinkId>,
    owed: usize,
    /// How many of the replies come up to and include the last that may block.
    blocked: usize,
    /// One for each reply that is not simply forwarded.
    notes: VecDeque<Note>,
}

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

impl Fifo {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.owed
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.owed == 0
    }

    #[inline]
    pub(crate) fn link(&self) -> Option<LinkId> {
        self.link
    }

    /// Whether one of the requests may wait in the server for as long as it likes.
    #[inline]
    pub(crate) fn may_block(&self) -> bool {
        self.blocked > 0
    }

    /// Counts a request, and returns what the link must record for its reply.
    #[inline]
    pub(crate) fn push(&mut self, link: LinkId, note: Option<Note>) -> Purpose {
        debug_assert!(self.link.is_none_or(|current| current == link));
        (self.link, self.owed) = (Some(link), self.owed + 1);
        let Some(note) = note else {
            return Purpose::Forward;
        };
        let is_private = matches!(
            note,
            Note::Switch(..)
                | Note::GetName
                | Note::Barrier(_)
                | Note::Acknowledged
                | Note::Describe(_)
        );
        self.notes.push_back(note);
        if is_private {
            Purpose::Private
        } else {
            Purpose::Tracked
        }
    }

    /// Says that the last request may block.
    pub(crate) fn mark_blocking(&mut self) {
        self.blocked = self.owed;
    }

    /// Counts a reply that has ended.
    #[inline]
    pub(crate) fn pop(&mut self, purpose: Purpose) -> Option<Note> {
        self.owed -= 1;
        self.blocked = self.blocked.saturating_sub(1);
        if self.owed == 0 {
            self.link = None;
        }
        match purpose {
            Purpose::Forward => None,
            _ => self.notes.pop_front(),
        }
    }

    /// The changes to the session whose replies have yet to come.
    pub(crate) fn changes(&self) -> impl Iterator<Item = &Change> {
        self.notes.iter().filter_map(|note| match note {
            Note::Change(change) => Some(change),
            _ => None,
        })
    }
}
