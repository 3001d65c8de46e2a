//! Letting the middle of a large value go from the server's socket to the client's, unread.

use std::io::{self, Read};

use super::Sharing;
use super::link::Purpose;

/// With less of a value to come, the copies cost less than the extra system calls.
const WORTHWHILE: u64 = 32 << 10;

/// One large value is usually followed by another. Only this much of it is read, to find its length.
const PEEK: usize = 1 << 10;

impl Sharing {
    /// Reads a link, after passing on what need not be read.
    #[inline]
    pub(super) fn read_or_bypass(&mut self, key: usize, scratch: &mut [u8]) -> io::Result<usize> {
        if self.links[key].scanner.rest_of_value() >= WORTHWHILE {
            self.links[key].is_peeking = false;
            if let kept @ 1.. = self.bypass(key, scratch)? {
                return Ok(kept);
            }
        }
        let link = &mut self.links[key];
        let size = if link.is_peeking { PEEK } else { scratch.len() };
        let count = (self.io.reactor.stream(link.stream)).read(&mut scratch[..size])?;
        link.is_peeking &= count < size;
        Ok(count)
    }

    /// Returns how many bytes the client did not take, which are in `scratch`.
    fn bypass(&mut self, key: usize, scratch: &mut [u8]) -> io::Result<usize> {
        let Some(taker) = self.ready_taker(key) else {
            return Ok(0);
        };
        let (link, client) = (&mut self.links[key], &mut self.clients[taker]);
        let limit = link.scanner.rest_of_value().min(scratch.len() as u64) as usize;
        let mut stream = self.io.reactor.stream(link.stream);
        let passed = stream.pass_to(client.stream, limit, scratch)?;
        link.scanner.skip(passed.sent as u64);
        link.incoming.length += passed.sent;
        (link.is_peeking, client.is_corked) = (passed.sent > 0, passed.sent > 0);
        self.io.counters.reply_bytes += passed.sent as u64;
        self.note_activity(key);
        Ok(passed.kept)
    }

    /// The client that the arriving reply is for, if it has had all that came before.
    fn ready_taker(&mut self, key: usize) -> Option<usize> {
        let link = &self.links[key];
        let expected = link.expected.front().filter(|_| !link.incoming.is_push)?;
        let id = (expected.client).filter(|_| matches!(expected.purpose, Purpose::Forward))?;
        self.client(id).filter(|client| !client.is_closing)?;
        self.reply_at_once(id.key(), &[]);
        let client = &self.clients[id.key()];
        (client.output.is_empty() && !client.is_broken).then_some(id.key())
    }
}
