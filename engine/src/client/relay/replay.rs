//! Giving a dedicated client's new link what the client had set on its last, when a pause has changed the server.

use std::io::ErrorKind;

use rdmux_protocol::resp::ReplyScanner;
use rdmux_protocol::session::{Identity, Login};

use super::peek::Peek;
use crate::context::Context;
use crate::driver::{Admission, ClientId, LinkId, Stream, Time};
use crate::resp::command;

/// What a client needs of the link that is to replace its last.
#[derive(Debug)]
pub(crate) struct Successor {
    pub(super) admission: Admission,
    pub(super) identity: Identity,
    pub(super) name: Vec<u8>,
    pub(super) has_written: bool,
    pub(super) peek: Peek,
}

/// The replies that a new link owes, and when to give up on them.
#[derive(Debug)]
pub(super) struct Replay {
    owed: usize,
    scanner: ReplyScanner,
    deadline: Time,
}

impl Replay {
    pub(super) fn start(successor: &Successor, link: LinkId, cx: &mut Context) -> Self {
        let Successor { identity, name, .. } = successor;
        let database = identity.database.to_string();
        let requests = [
            identity.login.as_ref().map(Login::to_request),
            identity.is_resp3.then(|| command(&[b"HELLO", b"3"])),
            (identity.database != 0).then(|| command(&[b"SELECT", database.as_bytes()])),
            (!name.is_empty()).then(|| command(&[b"CLIENT", b"SETNAME", name])),
        ];
        for request in requests.iter().flatten() {
            cx.links[link].write(request, &mut cx.io);
        }
        Self {
            owed: requests.iter().flatten().count(),
            scanner: ReplyScanner::new(cx.io.settings.max_nesting),
            deadline: cx.io.now + cx.io.settings.connect_timeout,
        }
    }

    /// Returns whether the server has accepted it all, or `None` until that is known.
    pub(super) fn run(
        &mut self,
        link: LinkId,
        client: ClientId,
        scratch: &mut [u8],
        cx: &mut Context,
    ) -> Option<bool> {
        cx.links.flush(link, &mut cx.io);
        while self.owed > 0 {
            match cx.io.streams.read(Stream::Link(link), scratch) {
                Ok(count @ 1..) if self.take(&scratch[..count]) => {}
                Err(error)
                    if error.kind() == ErrorKind::WouldBlock && cx.io.now < self.deadline =>
                {
                    cx.io.timers.wake_at(client, self.deadline);
                    return None;
                }
                _ => return Some(false),
            }
        }
        Some(true)
    }

    /// Returns false if the bytes hold an error, or more than is owed.
    fn take(&mut self, mut bytes: &[u8]) -> bool {
        while let [first, ..] = bytes {
            if self.owed == 0 || *first == b'-' && self.scanner.is_between_replies() {
                return false;
            }
            let Ok(end) = self.scanner.scan(bytes) else {
                return false;
            };
            self.owed -= usize::from(end.is_some());
            bytes = &bytes[end.unwrap_or(bytes.len())..];
        }
        true
    }
}
