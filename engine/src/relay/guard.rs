//! Keeping a pinned client's `WAIT` from vouching for writes that went on other links.
//!
//! Replies on a pinned link cannot be counted, so the proxy can add none. It replaces the command
//! with one that the server refuses in its turn, and whose name gives the reason.

use bytes::{Buf, BytesMut};
use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{Request, RequestScanner, encode_command, encode_inline};

use super::meter::unlimited;

const REASON: &[u8] =
    b"rdmux cannot wait for writes made before this connection was pinned; reconnect";

/// A request longer than this is no `WAIT`, and is passed on as it comes.
const MAX_HELD: usize = 128 << 10;

/// The commands that no barrier has covered, which must be refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Uncovered {
    WaitAof,
    Both,
}

#[derive(Debug)]
pub(super) struct Guard {
    uncovered: Uncovered,
    held: BytesMut,
    scanner: RequestScanner,
    /// The start of the current request has been passed on.
    is_streaming: bool,
}

impl Guard {
    pub(super) fn new(uncovered: Uncovered) -> Self {
        Self {
            uncovered,
            held: BytesMut::new(),
            scanner: RequestScanner::default(),
            is_streaming: false,
        }
    }

    /// The bytes of a request that has yet to arrive whole.
    pub(super) fn held(&self) -> usize {
        self.held.len()
    }

    /// Gives `emit` what may be sent. Returns false after a malformed request, of which the server
    /// is the judge: all that was held has been emitted, and the guard is of no more use.
    pub(super) fn filter(&mut self, bytes: &[u8], mut emit: impl FnMut(&[u8])) -> bool {
        self.held.extend_from_slice(bytes);
        loop {
            let length = match self.scanner.scan(&self.held, &unlimited()) {
                Ok(Some(request)) => self.pass_whole(request, &mut emit),
                Ok(None) if self.is_streaming || self.held.len() > MAX_HELD => {
                    self.is_streaming = true;
                    emit(&self.held.split_to(self.scanner.release()));
                    return true;
                }
                Ok(None) => return true,
                Err(_) => {
                    emit(&self.held.split());
                    return false;
                }
            };
            self.held.advance(length);
        }
    }

    fn pass_whole(&mut self, request: Request, emit: &mut impl FnMut(&[u8])) -> usize {
        let (Request::Array(length) | Request::Inline(length) | Request::Empty(length)) = request;
        let (bytes, mut encoded) = (&self.held[..length], Vec::new());
        let behaviour = match request {
            Request::Array(_) if !self.is_streaming => Behaviour::of(bytes),
            Request::Inline(_) if encode_inline(bytes, &mut encoded).is_ok() => {
                Behaviour::of(&encoded)
            }
            _ => Behaviour::Unknown,
        };
        if behaviour == Behaviour::WaitAof
            || behaviour == Behaviour::Wait && self.uncovered == Uncovered::Both
        {
            encoded.clear();
            encode_command(&[REASON], &mut encoded);
            emit(&encoded);
        } else {
            emit(bytes);
        }
        self.scanner.reset();
        self.is_streaming = false;
        length
    }
}
