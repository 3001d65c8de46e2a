//! Telling whether the request that a pause would hold is a `WAIT`, which only the present server can answer.

use crate::io::Io;
use crate::replies::Connection;

const WAITS: [&[u8]; 2] = [b"*3\r\n$4\r\nWAIT\r\n", b"*4\r\n$7\r\nWAITAOF\r\n"];

/// The bytes from the start of a client's next request on, which have been read and not sent.
#[derive(Clone, Debug, Default)]
pub(super) struct Peek(Vec<u8>);

impl Peek {
    /// Reads no more than it takes to tell.
    pub(super) fn finds_wait(&mut self, connection: &mut Connection, io: &mut Io) -> bool {
        loop {
            let could_be = |it: &&[u8]| {
                it.iter()
                    .zip(&self.0)
                    .all(|(a, b)| a.eq_ignore_ascii_case(b))
            };
            let Some(wait) = WAITS.into_iter().find(could_be) else {
                return false;
            };
            if wait.len() <= self.0.len() {
                return true;
            }
            let mut byte = [0];
            match connection.read(None, &mut byte, io) {
                Some(_) => self.0.extend(byte),
                None => return false,
            }
        }
    }

    pub(super) fn hold(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0)
    }
}
