//! Copying the scripts out of the requests that a relay passes on, for a server that may take over.

use crate::driver::scripts::Verb;
use crate::resp::command;

/// A longer script is not kept, nor are further ones while this much awaits [`ScriptTap::poll`].
const LONGEST: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct ScriptTap {
    /// The start of a request whose script has yet to end.
    arriving: Option<Vec<u8>>,
    /// Requests that end with their scripts.
    found: Vec<Vec<u8>>,
    found_bytes: usize,
}

impl ScriptTap {
    /// Takes the start of a request that has a script.
    pub(super) fn handle_start(&mut self, start: &[u8]) {
        self.arriving = (!self.find_in(start)).then(Vec::new);
    }

    pub(super) fn handle_piece(&mut self, piece: &[u8]) {
        if let Some(mut start) = self.arriving.take() {
            start.extend_from_slice(piece);
            self.arriving = (!self.find_in(&start) && start.len() < LONGEST).then_some(start);
        }
    }

    pub(super) fn handle_end(&mut self) {
        self.arriving = None;
    }

    /// Whether it must see the next bytes, which therefore cannot be spliced.
    pub(super) fn is_copying(&self) -> bool {
        self.arriving.is_some()
    }

    pub(super) fn poll(&mut self) -> Option<Vec<u8>> {
        self.found.pop().inspect(|it| self.found_bytes -= it.len())
    }

    fn find_in(&mut self, start: &[u8]) -> bool {
        let (verb, mut rest) = Verb::of(start);
        let request = rest.next().map(|text| match verb {
            Verb::Load => command(&[b"SCRIPT", b"LOAD", text]),
            _ => command(&[b"EVAL", text]),
        });
        let is_found = request.is_some();
        if let Some(request) = request.filter(|_| self.found_bytes < LONGEST) {
            self.found_bytes += request.len();
            self.found.push(request);
        }
        is_found
    }
}
