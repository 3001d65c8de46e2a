use std::io;
use std::time::Duration;

use crate::TransportError;

/// Why a call failed. [`side`](Self::side) says whose failure it was, and
/// [`may_have_run`](Self::may_have_run) whether it is safe to try again.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The URL is not valid. The text never repeats a password.
    #[error("invalid URL: {0}")]
    Url(String),

    /// The request cannot be made on this kind of connection. The text says what to do instead.
    #[error("{0}")]
    Misuse(&'static str),

    /// The connection was opened before this process was forked.
    #[error("this connection belongs to the parent process; open a new one after a fork")]
    Forked,

    /// No link could be opened.
    #[error("cannot connect: {0}")]
    Connect(#[source] TransportError),

    /// The link opened, but its login, protocol or database could not be set up.
    #[error("the server did not accept the connection: {0}")]
    Setup(String),

    /// The link has ended, and took a transaction, subscriptions or flags with it, or it carried
    /// the writes that a `WAIT` was to cover. The next call opens a new one, without that state.
    #[error(
        "the link was lost, and with it this connection's transaction, subscriptions or other state"
    )]
    StateLost,

    /// The link ended during the call.
    #[error("the link was lost: {0}")]
    Lost(String),

    /// The reply did not come in time. It will never be taken for another call's.
    #[error("no reply within {0:?}")]
    Timeout(Duration),

    /// The reply is malformed, or passes a limit in [`Config`](crate::Config).
    #[error("unusable reply: {0}")]
    Reply(String),

    /// The server answered with this error.
    #[error("{0}")]
    Server(String),

    /// The value has this many bytes, which is more than the buffer holds.
    #[error("the value has {0} bytes; give a buffer of at least that size")]
    BufferTooSmall(usize),

    /// A binding for another language has ended the call, as for Ctrl-C.
    #[doc(hidden)]
    #[error("the call was interrupted")]
    Interrupted,
}

/// Whose failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Side {
    /// The calling program's.
    Client,
    /// The link's: this host's device, the network, or a server that is absent or silent.
    Link,
    /// The server's, which answered.
    Server,
}

impl Error {
    /// Whose failure it is.
    pub fn side(&self) -> Side {
        match self {
            Self::Url(_)
            | Self::Misuse(_)
            | Self::Forked
            | Self::BufferTooSmall(_)
            | Self::Interrupted => Side::Client,
            Self::Connect(_) | Self::StateLost | Self::Lost(_) | Self::Timeout(_) => Side::Link,
            Self::Setup(_) | Self::Reply(_) | Self::Server(_) => Side::Server,
        }
    }

    /// Whether any of the request may have reached the server. If not, trying again is safe. The
    /// client itself never does so.
    ///
    /// It is true of [`Server`](Self::Server) errors, since a script can fail halfway.
    pub fn may_have_run(&self) -> bool {
        match self {
            Self::Url(_) | Self::Misuse(_) | Self::Forked => false,
            Self::Connect(_) | Self::Setup(_) | Self::StateLost => false,
            Self::Lost(_) | Self::Timeout(_) | Self::Reply(_) => true,
            Self::Server(_) | Self::BufferTooSmall(_) | Self::Interrupted => true,
        }
    }

    /// Whether a link could not be opened for want of something that other links may be holding.
    pub(crate) fn is_shortage(&self) -> bool {
        matches!(
            self,
            Self::Connect(
                TransportError::LockedMemory { .. }
                    | TransportError::NoRoom(_)
                    | TransportError::Refused
            )
        )
    }

    /// A server that turns a client away says why, and then closes.
    pub(crate) fn unasked(reply: &[u8]) -> Self {
        Self::Lost(format!(
            "the server said {}",
            reply[..reply.len().min(400)].escape_ascii()
        ))
    }

    pub(crate) fn lost(error: io::Error) -> Self {
        error
            .downcast()
            .unwrap_or_else(|error| Self::Lost(error.to_string()))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Url(_) | Error::Misuse(_) | Error::BufferTooSmall(_) => {
                io::ErrorKind::InvalidInput
            }
            Error::Connect(_) => io::ErrorKind::ConnectionRefused,
            Error::StateLost | Error::Lost(_) => io::ErrorKind::ConnectionReset,
            Error::Timeout(_) => io::ErrorKind::TimedOut,
            Error::Reply(_) => io::ErrorKind::InvalidData,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
