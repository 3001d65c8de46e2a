//! The two kinds of request that a pinned client's link must not get as they are.
//!
//! - A request that names an [alias](crate::aliases) waits until that can be replaced by a real id.
//! - A `WAIT` must not vouch for writes that went on other links. Replies on a pinned link cannot be
//!   counted, so the proxy can add none. It replaces the command with one that the server refuses in its
//!   turn, and whose name gives the reason.

use std::mem;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{Limits, Request, RequestScanner, encode_inline};

use crate::aliases::Translation;
use crate::barrier::Cover;
use crate::context::Context;
use crate::resp::command;
use crate::{ClientId, LinkId};

const REASON: &[u8] =
    b"rdmux cannot wait for writes made before this connection was pinned; reconnect";

/// A request longer than this is of neither kind, and is passed on as it comes.
const MAX_HELD: usize = 128 << 10;

#[derive(Debug)]
pub(super) struct Guard {
    client: ClientId,
    cover: Cover,
    held: Vec<u8>,
    scanner: RequestScanner,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Scanning,
    /// The start of the current request has been passed on.
    Streaming,
    /// The first request that is held waits for another client to be pinned.
    Waiting,
    /// A request was malformed. The server is the judge of that, so everything is passed on.
    Lost,
}

impl Guard {
    pub(super) fn new(client: ClientId, cover: Cover) -> Self {
        Self {
            client,
            cover,
            held: Vec::new(),
            scanner: RequestScanner::default(),
            state: State::Scanning,
        }
    }

    pub(super) fn held(&self) -> usize {
        self.held.len()
    }

    /// Whether a request waits for another client to be pinned. If so, [`filter`](Self::filter)
    /// must be called again when this client is woken.
    pub(super) fn is_waiting(&self) -> bool {
        self.state == State::Waiting
    }

    /// Writes what may be sent to the link, and holds the rest.
    pub(super) fn filter(&mut self, fresh: &[u8], link: LinkId, cx: &mut Context) {
        let mut held = mem::take(&mut self.held);
        let before = held.len();
        if held.is_empty() {
            held.extend_from_slice(&fresh[self.pass(fresh, link, cx)..]);
        } else {
            held.extend_from_slice(fresh);
            let used = self.pass(&held, link, cx);
            held.drain(..used);
        }
        cx.io.budget.charge(before, held.len());
        if !held.is_empty() {
            self.held = held;
        }
    }

    /// Returns how many of the bytes are done with.
    fn pass(&mut self, bytes: &[u8], link: LinkId, cx: &mut Context) -> usize {
        let (mut written, mut used) = (0, 0);
        while self.state != State::Lost {
            let rest = &bytes[used..];
            let request = match self.scanner.scan(rest, &Limits::NONE) {
                Ok(Some(request)) => request,
                Ok(None) if self.state == State::Streaming || rest.len() > MAX_HELD => {
                    (self.state, used) = (State::Streaming, used + self.scanner.release());
                    break;
                }
                Ok(None) => break,
                Err(_) => {
                    self.state = State::Lost;
                    break;
                }
            };
            self.scanner.reset();
            let (Request::Array(length) | Request::Inline(length) | Request::Empty(length)) =
                request;
            let mut encoded = Vec::new();
            let translation = match (mem::replace(&mut self.state, State::Scanning), request) {
                (State::Streaming, _) => Translation::Unchanged,
                (_, Request::Array(_)) => self.translate(&rest[..length], cx),
                (_, Request::Inline(_)) if encode_inline(&rest[..length], &mut encoded).is_ok() => {
                    self.translate(&encoded, cx)
                }
                _ => Translation::Unchanged,
            };
            match translation {
                Translation::Unchanged => {}
                Translation::Changed(request) => {
                    cx.links[link].write(&bytes[written..used], &mut cx.io);
                    cx.links[link].write(&request, &mut cx.io);
                    written = used + length;
                }
                Translation::Pending => {
                    self.state = State::Waiting;
                    break;
                }
            }
            used += length;
        }
        if self.state == State::Lost {
            used = bytes.len();
        }
        cx.links[link].write(&bytes[written..used], &mut cx.io);
        used
    }

    fn translate(&self, request: &[u8], cx: &mut Context) -> Translation {
        match Cover::needed_by(Behaviour::of(request)) > self.cover {
            true => Translation::Changed(command(&[REASON])),
            false => cx.aliases.translate(request, self.client, &mut cx.io),
        }
    }
}
