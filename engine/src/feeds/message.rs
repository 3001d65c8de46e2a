//! A message on its way to all of its listeners.

use crate::budget::{Budget, SharedBytes};
use crate::connection::Connection;
use crate::io::Io;

/// A message shorter than this is copied to each listener, which costs less than to refer to it.
const LEAST_SHARED: usize = 128;

/// It must be [`release`](Self::release)d, to keep the budget's count right.
#[derive(Debug)]
pub(crate) struct Message<'a> {
    frame: &'a [u8],
    /// The frame in RESP2 and in RESP3, which differ in their first byte. Each is made for the first
    /// listener that needs it.
    versions: [Option<SharedBytes>; 2],
}

impl<'a> Message<'a> {
    pub(crate) fn new(frame: &'a [u8]) -> Self {
        let versions = [None, None];
        Self { frame, versions }
    }

    pub(crate) fn give(&mut self, is_resp3: bool, connection: &mut Connection, io: &mut Io) {
        let (mark, rest) = (if is_resp3 { b">" } else { b"*" }, &self.frame[1..]);
        if self.frame.len() < LEAST_SHARED {
            connection.notify(mark, io);
            connection.notify(rest, io);
        } else {
            let make = || SharedBytes::new([mark, rest].concat(), &mut io.budget);
            connection.notify_shared(
                self.versions[usize::from(is_resp3)].get_or_insert_with(make),
                io,
            );
        }
    }

    pub(crate) fn release(self, budget: &mut Budget) {
        (self.versions.into_iter().flatten()).for_each(|it| it.release(budget));
    }
}
