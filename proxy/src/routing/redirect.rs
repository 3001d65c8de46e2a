//! The errors by which a node says that a command has not run, and belongs elsewhere or later.

use super::topology::SLOTS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Redirect<'a> {
    /// `MOVED`, or for this once `ASK`.
    To {
        slot: u16,
        host: &'a str,
        port: u16,
        is_lasting: bool,
    },
    /// Its keys are partly on each of two nodes.
    TryAgain,
}

impl<'a> Redirect<'a> {
    /// Only the server's exact words count, since a script that has run can return any error.
    pub(crate) fn parse(reply: &'a [u8]) -> Option<Self> {
        let text = str::from_utf8(reply.strip_prefix(b"-")?).ok()?.trim_end();
        let (kind, rest) = text.split_once(' ')?;
        if kind == "TRYAGAIN" {
            return (rest == "Multiple keys request during rehashing of slot")
                .then_some(Self::TryAgain);
        }
        let (slot, place) = rest
            .split_once(' ')
            .filter(|_| kind == "MOVED" || kind == "ASK")?;
        let (host, port) = place.rsplit_once(':')?;
        Some(Self::To {
            slot: slot
                .parse()
                .ok()
                .filter(|&slot| usize::from(slot) < SLOTS)?,
            host,
            port: port.parse().ok()?,
            is_lasting: kind == "MOVED",
        })
    }
}
