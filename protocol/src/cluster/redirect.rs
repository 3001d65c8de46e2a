//! The errors by which a node says that a command has not run, and belongs elsewhere or later.

use std::time::Duration;

use super::SLOTS;

/// How many redirects in a row a request follows. Nodes disagree for a moment when a slot changes
/// hands, and with the pauses this many take about a second.
const MAX_HOPS: u8 = 16;

/// How long a slot may take to move, while a command's keys are on both sides.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// The first refusals are followed at once. Then the pause doubles, from 1 ms up to the longest.
const PROMPT_REFUSALS: u32 = 2;

/// The longest pause between a refusal and the next try.
pub const LONGEST_PAUSE: Duration = Duration::from_millis(128);

/// A node's refusal of a command that can be sent again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Redirect<'a> {
    /// `MOVED`, which is lasting, or `ASK`, which holds for this request only.
    To {
        /// The slot that it is about.
        slot: u16,
        /// The node's host, which may be [unnamed](is_unnamed).
        host: &'a str,
        /// The node's port.
        port: u16,
        /// True for `MOVED`.
        is_lasting: bool,
    },
    /// Its keys are partly on each of two nodes, or its slot is busy in another way.
    TryAgain,
    /// It was blocked on a primary that has become a replica. The node is closing the link, and would
    /// say `MOVED` on another.
    Demoted,
}

impl<'a> Redirect<'a> {
    /// Returns `None` for any other reply.
    pub fn parse(reply: &'a [u8]) -> Option<Self> {
        let text = str::from_utf8(reply.strip_prefix(b"-")?).ok()?.trim_end();
        let (kind, rest) = text.split_once(' ')?;
        if kind == "TRYAGAIN" {
            return Some(Self::TryAgain);
        } else if kind == "UNBLOCKED" && rest.contains("instance state changed") {
            return Some(Self::Demoted);
        }
        let (slot, place) = rest
            .split_once(' ')
            .filter(|_| kind == "MOVED" || kind == "ASK")?;
        let (host, port) = place.rsplit_once(':')?;
        Some(Self::To {
            slot: slot.parse().ok().filter(|&it| it < SLOTS as u16)?,
            host,
            port: port.parse().ok()?,
            is_lasting: kind == "MOVED",
        })
    }
}

/// Whether a redirect gives no host, as with `cluster-preferred-endpoint-type unknown-endpoint`.
pub fn is_unnamed(host: &str) -> bool {
    matches!(host, "" | "?")
}

/// How often one request has been turned away.
#[derive(Clone, Copy, Debug, Default)]
pub struct Refusals {
    /// Redirects since the last `TRYAGAIN`.
    hops: u8,
    count: u32,
}

impl Refusals {
    /// Counts a refusal that has come `age` after the first. Returns the pause before the next try, or `None` if the
    /// request has been turned away for too long.
    pub fn count(&mut self, redirect: Redirect<'_>, age: Duration) -> Option<Duration> {
        self.hops = match redirect {
            Redirect::To { host, .. } if !is_unnamed(host) => self.hops + 1,
            // Finding an unnamed node takes as many guesses as there are nodes.
            _ => 0,
        };
        self.count += 1;
        let pause = match self.count.checked_sub(PROMPT_REFUSALS + 1) {
            Some(doublings) => LONGEST_PAUSE.min(Duration::from_millis(1 << doublings.min(16))),
            None => Duration::ZERO,
        };
        (self.hops <= MAX_HOPS && age <= MAX_WAIT).then_some(pause)
    }
}
