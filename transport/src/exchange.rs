//! Requests that the transport itself sends to Valkey, on a link that no owner is using.
//!
//! Each exchange ends with `RESET`, and so leaves the link as good as new. An earlier owner may have left
//! replies and messages unread, so replies cannot be counted. A last request, which Valkey refuses in any
//! state by quoting a random word, marks the end instead.

use rdmux_protocol::resp::encode_command;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::Error;

/// The most bytes of replies that are kept. An unfiltered `CLIENT LIST` can be long.
pub(crate) const MAX_REPLIES: usize = 32 << 20;

const RESET: &[u8] = b"+RESET\r\n";

/// More than enough for the last two replies.
const TAIL: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct Exchange {
    unsent: Vec<u8>,
    received: Vec<u8>,
    /// What the last reply ends with.
    mark: Vec<u8>,
    keeps_replies: bool,
}

impl Exchange {
    /// Starts the next exchange, behind whatever an unfinished one has yet to send.
    pub(crate) fn start(&mut self, requests: &[u8], keeps_replies: bool) -> Result<(), Error> {
        let word = nonce()?;
        self.unsent.extend_from_slice(requests);
        encode_command(&[b"RESET"], &mut self.unsent);
        encode_command(&[b"HELLO", b"2", word.as_bytes()], &mut self.unsent);
        (self.mark, self.keeps_replies) = (format!("'{word}'\r\n").into(), keeps_replies);
        self.received.clear();
        Ok(())
    }

    pub(crate) fn unsent(&self) -> &[u8] {
        &self.unsent
    }

    pub(crate) fn note_sent(&mut self, count: usize) {
        self.unsent.drain(..count);
    }

    pub(crate) fn handle_bytes(&mut self, bytes: &[u8]) {
        self.received.extend_from_slice(bytes);
        self.keeps_replies &= self.received.len() <= MAX_REPLIES;
        if !self.keeps_replies {
            self.received
                .drain(..self.received.len().saturating_sub(TAIL));
        }
    }

    /// The replies to the requests, once it has ended. It fails if the link has not been reset.
    pub(crate) fn outcome(&self) -> Option<Result<&[u8], Error>> {
        let rest = self.received.strip_suffix(self.mark.as_slice())?;
        let last_line = rest
            .iter()
            .rposition(|&it| it == b'\n')
            .map_or(0, |at| at + 1);
        Some(match rest[..last_line].strip_suffix(RESET) {
            Some(replies) => Ok(if self.keeps_replies { replies } else { &[] }),
            None => Err(Error::Unsupported(
                "Valkey refuses RESET, which rdmux needs on its RDMA port. Do not rename that command",
            )),
        })
    }
}

/// A word that nobody else can guess.
pub(crate) fn nonce() -> Result<String, Error> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty()).map_err(Error::at("make a random word"))?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn last_reply(exchange: &Exchange) -> Vec<u8> {
        [b"-ERR Syntax error in HELLO option ", &exchange.mark[..]].concat()
    }

    #[test]
    fn it_ends_only_at_its_own_mark() {
        let mut exchange = Exchange::default();
        exchange.start(b"", false).unwrap();
        let earlier = last_reply(&exchange);
        exchange.start(b"", false).unwrap();
        for bytes in [&[b'x'; 5000][..], RESET, &earlier, RESET] {
            exchange.handle_bytes(bytes);
            assert_eq!(exchange.outcome(), None);
        }
        exchange.handle_bytes(&last_reply(&exchange));
        assert_eq!(exchange.outcome(), Some(Ok(&[][..])));
        assert!(exchange.received.len() <= TAIL);
    }

    #[test]
    fn it_returns_the_replies_and_fails_without_a_reset() {
        for (reset, expected) in [
            (RESET, Some(&b"+PONG\r\n"[..])),
            (b"-ERR unknown\r\n", None),
        ] {
            let mut exchange = Exchange::default();
            exchange.start(b"PING\r\n", true).unwrap();
            exchange.handle_bytes(&[b"+PONG\r\n", reset, &last_reply(&exchange)].concat());
            assert_eq!(exchange.outcome().unwrap().ok(), expected);
        }
    }
}
