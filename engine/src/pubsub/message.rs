//! A message on its way to all of its listeners.

use std::rc::Rc;

use crate::buffers::Buffer;
use crate::io::Io;
use crate::replies::Connection;

/// A message shorter than this is copied to each listener, which costs less than to refer to it.
const LEAST_SHARED: usize = 128;

#[derive(Debug)]
pub(crate) struct Message<'a> {
    frame: &'a [u8],
    /// The frame in RESP2 and in RESP3, which differ in their first byte. Each is made for the first
    /// listener that needs it.
    versions: [Option<Rc<Buffer>>; 2],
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
            let make = || {
                let mut version = Buffer::copy_of(mark, io.budget.account());
                version.extend(rest);
                Rc::new(version)
            };
            let version = self.versions[usize::from(is_resp3)].get_or_insert_with(make);
            connection.notify_shared(version, io);
        }
    }
}
