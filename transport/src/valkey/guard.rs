//! Keeping logins off a link to a TCP port that only itself has said to be the server's.

use std::io::IoSlice;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{Arguments, Boundary, RequestStream};

/// `HELLO`, a version, `AUTH`, a user and a password.
const HELLO_WITH_LOGIN: usize = 5;

#[derive(Debug, Default)]
pub(crate) struct Guard {
    requests: RequestStream,
    /// How many bytes have been looked at and not yet written. They are offered again.
    unwritten: usize,
    has_met_login: bool,
    has_written: bool,
}

impl Guard {
    /// Whether these bytes, and all before them, are free of logins.
    pub(crate) fn allows(&mut self, slices: &[IoSlice<'_>]) -> bool {
        let mut known = self.unwritten;
        for slice in slices {
            let fresh = slice.get(known..).unwrap_or_default();
            known -= slice.len() - fresh.len();
            self.unwritten += fresh.len();
            self.requests.scan(fresh, |it| {
                self.has_met_login |= matches!(it, Boundary::Start(it) if is_login(it))
            });
        }
        self.has_met_login |= self.requests.unfinished_start().is_some_and(is_login);
        !self.has_met_login
    }

    pub(crate) fn note_written(&mut self, count: usize) {
        self.unwritten -= count;
        self.has_written |= count > 0;
    }

    pub(crate) fn has_written(&self) -> bool {
        self.has_written
    }
}

fn is_login(request: &[u8]) -> bool {
    match Behaviour::of(request) {
        Behaviour::Auth => true,
        Behaviour::Hello => Arguments::new(request).remaining() >= HELLO_WITH_LOGIN,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offers the pieces as a stream that takes a byte at a time would be offered them.
    fn allows(pieces: &[&str]) -> bool {
        let mut guard = Guard::default();
        pieces.iter().all(|piece| {
            (0..piece.len()).all(|at| {
                let is_allowed = guard.allows(&[IoSlice::new(&piece.as_bytes()[at..])]);
                guard.note_written(1);
                is_allowed
            })
        })
    }

    #[test]
    fn it_stops_every_form_of_login_and_nothing_else() {
        assert!(allows(&[
            "*2\r\n$3\r\nGET\r\n$4\r\nAUTH\r\n",
            "HELLO 3 SETNAME auth\r\n"
        ]));
        assert!(!allows(&["PING\r\nauth secret\r\n"]));
        assert!(!allows(&["PING\r\n", "HELLO 3 AUTH app secret\r\n"]));
        assert!(!allows(&["*2\r\n$4\r\nAU", "TH\r\n$6\r\nsec"]));
    }
}
