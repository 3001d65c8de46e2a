//! Counting the requests and replies that a relay passes on.
//!
//! It changes no byte. It is how a relay knows that it can be closed without cutting a reply short.

use rdmux_protocol::resp::{Arguments, Limits, ReplyScanner, Request, RequestScanner};

/// This much of a request shows its name, and is kept until the rest of it has come.
const START: usize = 64;

#[derive(Debug)]
pub(crate) struct Meter {
    requests: RequestScanner,
    /// The end of the last input, which the scanner has yet to see again.
    held: Vec<u8>,
    /// Whether the current request gets one reply, once its start has been let go.
    is_answered: Option<bool>,
    replies: ReplyScanner,
    /// The reply that is arriving answers no request.
    is_push: bool,
    has_subscribed: bool,
    is_in_multi: bool,
    is_watching: bool,
    /// A monitor's lines count as replies, so it stops at zero.
    owed: u64,
    /// One direction is not RESP, as with a replica's.
    is_lost: bool,
}

impl Meter {
    pub(crate) fn new() -> Self {
        Self::resume(None, ReplyScanner::new(0), 0)
    }

    /// For a link that is in use. `unfinished` is the scanner of a request whose start has been
    /// sent, and `owed` includes that request.
    pub(crate) fn resume(
        unfinished: Option<RequestScanner>,
        replies: ReplyScanner,
        owed: u64,
    ) -> Self {
        Self {
            is_answered: unfinished.as_ref().map(|_| false),
            requests: unfinished.unwrap_or_default(),
            held: Vec::new(),
            replies,
            is_push: false,
            has_subscribed: false,
            is_in_multi: false,
            is_watching: false,
            owed,
            is_lost: false,
        }
    }

    pub(crate) fn inherit_transaction(&mut self, is_in_multi: bool, is_watching: bool) {
        (self.is_in_multi, self.is_watching) = (is_in_multi, is_watching);
    }

    /// Returns how many requests end among the bytes.
    pub(crate) fn handle_requests(&mut self, fresh: &[u8]) -> u64 {
        let mut limits = Limits::default();
        limits.value_size = isize::MAX as usize;
        let mut joined = Vec::new();
        let mut rest = fresh;
        if !self.held.is_empty() {
            joined.append(&mut self.held);
            joined.extend_from_slice(fresh);
            rest = &joined;
        }
        let mut count = 0;
        while !rest.is_empty() && !self.is_lost {
            let length = match self.requests.scan(rest, &limits) {
                Ok(Some(Request::Array(length) | Request::Inline(length))) => {
                    let (request, was_cut) = (&rest[..length], self.is_answered.is_some());
                    if was_cut || !request.trim_ascii_start().is_empty() {
                        let is_answered = self
                            .is_answered
                            .take()
                            .unwrap_or_else(|| self.handle_start(request));
                        self.owed += u64::from(is_answered);
                        count += 1;
                    }
                    length
                }
                Ok(Some(Request::Empty(length))) => length,
                Ok(None) => {
                    if rest.len() >= START || self.is_answered.is_some() {
                        self.is_answered =
                            self.is_answered.or_else(|| Some(self.handle_start(rest)));
                        rest = &rest[self.requests.release()..];
                    }
                    self.held.extend_from_slice(rest);
                    break;
                }
                Err(_) => {
                    self.is_lost = true;
                    break;
                }
            };
            self.requests.reset();
            rest = &rest[length..];
        }
        count
    }

    /// Takes the start of a request, and says whether it gets exactly one reply.
    fn handle_start(&mut self, request: &[u8]) -> bool {
        let name = name_of(request);
        let is = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
        if is("exec") || is("discard") || is("reset") {
            (self.is_in_multi, self.is_watching) = (false, false);
        }
        self.is_in_multi |= is("multi");
        self.is_watching = is("watch") || self.is_watching && !is("unwatch");
        self.has_subscribed |= ends_with(name, "subscribe");
        !ends_with(name, "subscribe")
    }

    pub(crate) fn handle_replies(&mut self, mut bytes: &[u8]) {
        while let (Some(&first), false) = (bytes.first(), self.is_lost) {
            if self.replies.is_between_replies() {
                let is_pub_sub = |kind| ends_with(kind, "subscribe") || ends_with(kind, "message");
                self.is_push = first == b'>'
                    || first == b'*' && self.has_subscribed && is_pub_sub(name_of(bytes));
            }
            match self.replies.scan(bytes) {
                Ok(Some(end)) => {
                    self.owed = self.owed.saturating_sub(u64::from(!self.is_push));
                    bytes = &bytes[end..];
                }
                Ok(None) => return,
                Err(_) => self.is_lost = true,
            }
        }
    }

    pub(crate) fn owed(&self) -> u64 {
        self.owed
    }

    pub(crate) fn is_in_transaction(&self) -> bool {
        self.is_in_multi || self.is_watching
    }

    /// Whether every whole request is known to have had its whole reply, and no transaction is open.
    pub(crate) fn is_settled(&self) -> bool {
        self.owed == 0
            && self.replies.is_between_replies()
            && !self.is_lost
            && !self.is_in_transaction()
    }
}

/// Whether a request is `SUBSCRIBE` or its kin, which get any number of replies, or only pushes.
#[inline]
pub(crate) fn is_subscription(request: &[u8]) -> bool {
    ends_with(name_of(request), "subscribe")
}

#[inline]
fn name_of(request: &[u8]) -> &[u8] {
    match request {
        [b'*', ..] => Arguments::new(request).next().unwrap_or_default(),
        _ => first_words(request)[0],
    }
}

#[inline]
fn ends_with(name: &[u8], end: &str) -> bool {
    let start = name.len().checked_sub(end.len());
    start.is_some_and(|start| name[start..].eq_ignore_ascii_case(end.as_bytes()))
}

/// The first two words of an array or an inline command, as far as they have come.
pub(crate) fn first_words(request: &[u8]) -> [&[u8]; 2] {
    if request.starts_with(b"*") {
        let mut arguments = Arguments::new(request);
        return [(); 2].map(|()| arguments.next().unwrap_or_default());
    }
    let mut words = (request.split(u8::is_ascii_whitespace)).filter(|word| !word.is_empty());
    [(); 2].map(|()| words.next().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use rdmux_testkit::encode;

    use super::*;

    #[test]
    fn the_count_is_the_same_however_the_bytes_are_split() {
        let long = "x".repeat(3 * START);
        let requests = [
            encode(&["SET", "k", &long]),
            encode(&["psubscribe", &long]),
            b"\r\n*0\r\nPING\r\nUNSUBSCRIBE\r\n".to_vec(),
            format!("ECHO {long}\r\n").into_bytes(),
        ];
        let replies = b"+OK\r\n>3\r\n$10\r\npsubscribe\r\n+x\r\n:1\r\n+PONG\r\n$1\r\nx\r\n";
        for size in 1..300 {
            let mut meter = Meter::new();
            let counts = requests.concat();
            let count: u64 = (counts.chunks(size).map(|part| meter.handle_requests(part))).sum();
            assert_eq!((count, meter.owed()), (5, 3), "in pieces of {size}");
            for part in replies.chunks(size) {
                assert!(!meter.is_settled());
                meter.handle_replies(part);
            }
            assert!(meter.is_settled());
        }
    }
}
