//! Finding a transaction that has arrived whole, and so can go on a lane.

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{Request, RequestScanner};

use crate::context::Context;
use crate::routing::Restriction;

/// What follows a `MULTI` in a client's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lookahead {
    /// The whole of the rest of the transaction: its length, and the most demanding behaviour among
    /// its commands. None of them would harm a lane, even if the server refused `MULTI`.
    Whole(usize, Behaviour),
    /// Only commands that a lane can take, and then part of another command.
    Arriving,
    /// Only commands that a lane can take, and no `EXEC`. The client may be waiting for their
    /// replies.
    Unfinished,
    /// A command that needs a link of the client's own.
    Unshareable,
}

impl Lookahead {
    pub(super) fn of(input: &[u8], cx: &Context) -> Self {
        let (mut used, mut worst) = (0, Behaviour::Read);
        loop {
            let rest = &input[used..];
            let length = match RequestScanner::default().scan(rest, &cx.io.settings.request_limits)
            {
                Ok(Some(Request::Array(length))) => length,
                Ok(None) if rest.is_empty() => return Self::Unfinished,
                Ok(None) => return Self::Arriving,
                _ => return Self::Unshareable,
            };
            used += length;
            let request = &rest[..length];
            let (_, behaviour) = (cx.commands).classify(request, &cx.io.settings, &cx.io.topology);
            match behaviour {
                _ if Restriction::of(request).is_some() => return Self::Unshareable,
                Behaviour::Read => {}
                Behaviour::Write if worst == Behaviour::Script => {}
                Behaviour::Write | Behaviour::Script => worst = behaviour,
                // Even an EXEC that the server refuses ends the transaction.
                Behaviour::Exec => return Self::Whole(used, worst),
                _ => return Self::Unshareable,
            }
        }
    }
}
