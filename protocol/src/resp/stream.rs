//! Following requests that pass by in pieces of any size, without holding them.

use super::{Limits, Request, RequestScanner, encode_inline};
use crate::command::Behaviour;

/// This much of an array shows what it is, and is kept until the rest of it has come.
const START: usize = 64;

/// A request that changes its connection is kept up to this size, since each of its words counts.
const WHOLE: usize = 32 << 10;

const JOINED: usize = 4096;

/// Finds the requests in a stream of bytes. The server is left to judge their sizes.
#[derive(Debug, Default)]
pub struct RequestStream {
    scanner: RequestScanner,
    /// The end of the last input, which the scanner has yet to see again.
    held: Vec<u8>,
    /// The start of the current request has been reported, and its end has not.
    is_under_way: bool,
    is_lost: bool,
}

/// A point in a [`RequestStream`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boundary<'a> {
    /// A request starts with these bytes of an array, which are enough to name its command. One that logs in,
    /// subscribes, or sets a protocol, database, name or mode is whole, unless it is over 32 KiB.
    Start(&'a [u8]),
    /// The next bytes of a request that has not come in one piece, from its first on.
    Piece(&'a [u8]),
    /// The request that started last has ended.
    End,
}

impl RequestStream {
    /// Takes the next bytes, and reports the boundaries among them.
    #[inline]
    pub fn scan(&mut self, mut fresh: &[u8], mut report: impl FnMut(Boundary<'_>)) {
        // What is held must be joined to what follows, and a large value is not to be copied for that.
        if !self.held.is_empty() && fresh.len() > JOINED {
            self.scan_joined(&fresh[..JOINED], &mut report);
            fresh = &fresh[JOINED..];
        }
        self.scan_joined(fresh, &mut report);
    }

    #[inline]
    fn scan_joined(&mut self, fresh: &[u8], report: &mut impl FnMut(Boundary<'_>)) {
        let mut joined = std::mem::take(&mut self.held);
        let mut rest = fresh;
        if !joined.is_empty() {
            joined.extend_from_slice(fresh);
            rest = &joined;
        }
        while !rest.is_empty() && !self.is_lost {
            let length = match self.scanner.scan(rest, &Limits::NONE) {
                Ok(Some(Request::Array(length))) => {
                    report(match std::mem::take(&mut self.is_under_way) {
                        true => Boundary::Piece(&rest[..length]),
                        false => Boundary::Start(&rest[..length]),
                    });
                    report(Boundary::End);
                    length
                }
                Ok(Some(Request::Inline(length))) => {
                    let mut request = Vec::new();
                    if encode_inline(&rest[..length], &mut request).is_err() {
                        request = b"*0\r\n".into();
                    }
                    if !request.is_empty() {
                        report(Boundary::Start(&request));
                        report(Boundary::End);
                    }
                    length
                }
                Ok(Some(Request::Empty(length))) => length,
                Ok(None) => {
                    if self.is_under_way || rest[0] == b'*' && shows_enough(rest) {
                        if !std::mem::replace(&mut self.is_under_way, true) {
                            report(Boundary::Start(rest));
                        }
                        let piece;
                        (piece, rest) = rest.split_at(self.scanner.release());
                        report(Boundary::Piece(piece));
                    }
                    return self.held.extend_from_slice(rest);
                }
                Err(_) => return self.is_lost = true,
            };
            self.scanner.reset();
            rest = &rest[length..];
        }
    }

    /// How many bytes of the current request's value need not be seen.
    pub fn rest_of_value(&self) -> usize {
        match self.is_under_way && self.held.is_empty() && !self.is_lost {
            true => self.scanner.rest_of_value(),
            false => 0,
        }
    }

    /// Takes `count` bytes of a value unseen.
    pub fn skip(&mut self, count: usize) {
        self.scanner.skip(count);
    }

    /// The bytes of a request that is too short so far to have been reported.
    pub fn unfinished_start(&self) -> Option<&[u8]> {
        (!self.is_under_way && !self.held.is_empty()).then_some(&self.held)
    }

    /// Whether the next byte starts a request.
    pub fn is_between_requests(&self) -> bool {
        !self.is_under_way && self.held.is_empty() && !self.is_lost
    }

    /// Whether it has met bytes that are not RESP, and so has stopped following.
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }
}

fn shows_enough(start: &[u8]) -> bool {
    use Behaviour::*;
    start.len() >= WHOLE
        || start.len() >= START
            && !matches!(Behaviour::of(start), Auth | Hello | Select | SetName | Pin)
}
