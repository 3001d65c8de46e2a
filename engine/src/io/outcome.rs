//! What can come of trying to dispatch a request.

use std::borrow::Cow;
use std::sync::Arc;

use crate::resp::{error_line, error_text, is_error, printable_name};

pub(crate) type Outcome = Result<Step, Stop>;

/// How a client's next request has moved on.
#[derive(Debug)]
pub(crate) enum Step {
    /// It has been sent or queued, and its reply will come in its turn.
    Done,
    /// The same, and so have the requests in this many bytes behind it.
    DoneWith(usize),
    /// The proxy answers it with this.
    Reply(Cow<'static, [u8]>),
    /// The client's state has changed, so the request needs a new plan.
    Replan,
    /// The request, and all after it, must go on a link that the client keeps.
    Pin,
}

/// Why a request cannot move on.
#[derive(Debug)]
pub(crate) enum Stop {
    Wait(Wait),
    Refused(Refusal),
}

/// What a client that shares links is waiting for. Each variant says what will wake it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// A whole request. Its stream becomes readable.
    Request,
    /// Nothing: it is among the clients to be served in this turn.
    Turn,
    /// The replies to its earlier requests. Each reply wakes it.
    Replies,
    /// The replies to what was sent on behalf of its next request, such as `COMMAND INFO`. The last
    /// of them wakes it.
    Answer,
    /// The check of its login. [`Checker`](crate::links::checker::Checker) gives the answer.
    LoginCheck,
    /// The answer to a request that it has sent alone on its feeds, such as `SSUBSCRIBE`. A feed
    /// brings that.
    Confirmation,
    /// A round of the [`Cache`](crate::cache::Cache), which wakes it when that ends or is late.
    Cache,
    /// A link that is open and has room. [`Links`](crate::links::Links) wakes all such clients at
    /// any change.
    Link,
    /// Its own reading of its replies. Its stream becomes writable.
    Reader,
    /// Room in the buffers. The [`Budget`](crate::buffers::Budget) wakes it in its turn.
    Memory,
    /// The end of a delay, such as that between redirects. It has a deadline.
    Delay,
    /// The end of the engine's pause, which wakes every client.
    Resume,
}

impl Wait {
    /// Whether the next request must not be looked at again until the wait has been ended.
    pub(crate) fn is_exclusive(self) -> bool {
        matches!(
            self,
            Self::Answer | Self::LoginCheck | Self::Confirmation | Self::Resume
        )
    }
}

/// Why the proxy will not send a request. The request has not run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// The server gave this error to the `HELLO` or `SELECT` that sets a link up.
    Server(Arc<[u8]>),
    /// No link could be had. The text is the error for the client.
    NoLink(Arc<str>),
    /// Valkey has no room for another RDMA link, which says nothing of its health. The text is the error for the client.
    NoRoom(Arc<str>),
    /// The server could not be reached, for the reason in the text. A library must see that as a
    /// failure of its connection and not of a command, so the client is closed without a reply. In a
    /// cluster that would take its other slots down too, so there a job gets the text as its error.
    Unreachable(Arc<str>),
    /// The server no longer accepts the client's login.
    Revoked,
    /// No link of the client's new user can be shown to reach the server that the client has used.
    Unverifiable,
    /// The proxy cannot do what the request asks. The text is the error for the client.
    Unsupported(Arc<str>),
}

impl Refusal {
    /// From the error with which a server or a gateway has turned a new link away.
    pub(crate) fn turned_away(error: &[u8]) -> Self {
        Self::NoLink(error_text(error).into())
    }

    /// Whether the link failed for a cause that has nothing to do with its identity, or with Valkey's budget.
    pub(crate) fn is_link_failure(&self) -> bool {
        matches!(self, Self::NoLink(_) | Self::Unreachable(_))
    }

    pub(crate) fn to_reply(&self) -> Vec<u8> {
        match self {
            Self::Server(reply) => reply.to_vec(),
            Self::NoLink(error)
            | Self::NoRoom(error)
            | Self::Unreachable(error)
            | Self::Unsupported(error) => error_line(error),
            Self::Revoked => error_line(
                "NOAUTH rdmux needs another link for this command, and the server refuses this \
                 client's login. Log in again. In a cluster, give every node the same users",
            ),
            Self::Unverifiable => error_line(
                "ERR rdmux cannot tell whether this user reaches the same server as before the login. \
                 Connect again, or allow the user +info",
            ),
        }
    }
}

/// A request that may block, and has had no reply for this long, is taken to have blocked.
pub(crate) const BLOCKED_AFTER: std::time::Duration = std::time::Duration::from_millis(100);

/// The error for a request that has passed `--request-timeout`.
pub(crate) const TIMED_OUT: &str =
    "ERR rdmux had no reply within --request-timeout. This command may have run, or may yet";

/// How an error of the proxy's says that it does not know what became of a command.
pub(crate) const IN_DOUBT: &str = "may or may not have run";

/// Whether a reply leaves it possible that its command has run.
pub(crate) fn may_have_run(reply: &[u8]) -> bool {
    !is_error(reply) || {
        let text = error_text(reply);
        text == TIMED_OUT || text.starts_with("ERR rdmux") && text.contains(IN_DOUBT)
    }
}

/// The refusal of a request that a cluster cannot run.
pub(crate) fn unsupported(request: &[u8], reason: &str) -> Stop {
    let name = match printable_name(request) {
        name if name.is_empty() => name,
        name => name.to_uppercase() + " ",
    };
    let error = format!("ERR rdmux cannot run this {name}command in a cluster: {reason}");
    Refusal::Unsupported(error.into()).into()
}

impl From<Wait> for Stop {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

#[test]
fn a_command_that_timed_out_may_have_run() {
    assert!(may_have_run(&error_line(TIMED_OUT)) && !may_have_run(b"-ERR no\r\n"));
}
