//! The replies to a *run*: several commands that the proxy sends as one transaction, so that a node runs them
//! all or turns them all away.
//!
//! The run's *framing* is the replies to `MULTI` and to the queueing of each command, and the first
//! line of the reply to `EXEC`. No client gets those. What is left is one reply for each command,
//! as if there had been no transaction.

use crate::resp::error_text;

/// How far the replies to a run have come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Run {
    /// The reply to `MULTI` is next, if the link has a run at all.
    #[default]
    Opening,
    /// This many commands have yet to be queued or refused, and then `EXEC` is answered.
    Queueing(u32),
    /// The node has run none of the commands, and this many of them have yet to be told.
    Refused(u32),
}

/// What a reply to a run's framing means for the replies to its commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Framing {
    /// More framing comes first.
    Continues,
    /// The commands' replies are next, unless the run has been [refused](Run::Refused).
    Ends,
    /// `MULTI` was refused, so the commands have run one by one. Their replies are next, and an
    /// error for `EXEC` follows them.
    Fails,
}

impl Run {
    /// Takes the start of the next reply to the framing of a run of `count` commands.
    pub(super) fn advance(&mut self, count: u32, reply: &[u8]) -> Result<Framing, String> {
        let framing;
        (*self, framing) = match (*self, reply) {
            (Self::Opening, [b'+', ..]) => (Self::Queueing(count), Framing::Continues),
            (Self::Opening, _) => (Self::Opening, Framing::Fails),
            (Self::Queueing(left @ 1..), _) => (Self::Queueing(left - 1), Framing::Continues),
            (_, [b'*', b'1'..=b'9', ..]) => (Self::Opening, Framing::Ends),
            // Any other error has ended the transaction.
            (_, [b'-', ..]) if !reply.starts_with(b"-ERR") => (Self::Refused(count), Framing::Ends),
            _ => return Err(format!("the server said to EXEC {}", error_text(reply))),
        };
        Ok(framing)
    }
}
