//! Streams in the order of their deadlines.

use std::collections::BTreeSet;
use std::mem;
use std::time::Instant;

use super::StreamId;

/// At most one deadline for each stream. The stream keeps a copy, by which its entry here is found.
#[derive(Debug, Default)]
pub(super) struct Deadlines(BTreeSet<(Instant, StreamId)>);

impl Deadlines {
    /// Changes a stream's deadline to `new`, here and in `copy`, which is the stream's own.
    #[inline]
    pub(super) fn set(&mut self, id: StreamId, copy: &mut Option<Instant>, new: Option<Instant>) {
        let old = mem::replace(copy, new);
        if old != new {
            if let Some(old) = old {
                self.0.remove(&(old, id));
            }
            self.0.extend(new.map(|new| (new, id)));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn earliest(&self) -> Option<Instant> {
        self.0.first().map(|&(at, _)| at)
    }

    /// The stream with the earliest deadline, if that has come. Its deadline stays set.
    #[inline]
    pub(super) fn first_due(&self, now: Instant) -> Option<StreamId> {
        let &(at, id) = self.0.first()?;
        (at <= now).then_some(id)
    }
}
