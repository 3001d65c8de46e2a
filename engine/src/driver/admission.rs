//! Whether a new client is let in.
//!
//! The server sees every client as coming from the proxy, often from loopback, which defeats its
//! protected mode. So that decision is made again here.

const NO_PASSWORD: &str = "DENIED rdmux admits this client only while the server demands a \
    password, since the client is remote or could not have connected directly. Set one (requirepass, or \
    an ACL for the default user), or give rdmux --allow and the client's network";

/// What the driver has decided from a client's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// It is on this host, and is let in.
    Local,
    /// It is remote, and `--allow` lets it in.
    Allowed,
    /// It counts as remote, and is let in if a probe, made now, shows that the server demands a password.
    IfPasswordIsDemanded,
    /// It is closed without a word, as if the server were down.
    Unavailable,
    /// It is given this error, and closed.
    Refused(&'static str),
}

/// What the reply to a `PING`, on a link with no login, shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PasswordCheck {
    /// A new connection must log in.
    Demanded,
    /// It need not.
    NotDemanded,
    /// The link was turned away, and the reply says why.
    Unclear,
}

impl PasswordCheck {
    /// Reads the reply.
    pub fn of(reply: &[u8]) -> Self {
        // The server gives these only to a client that has passed its check for a login.
        const PASSED: [&str; 6] = [
            "+PONG",
            "-BUSY",
            "-LOADING",
            "-MASTERDOWN",
            "-MISCONF",
            "-NOPERM",
        ];
        if reply.starts_with(b"-NOAUTH") {
            Self::Demanded
        } else if PASSED
            .iter()
            .any(|start| reply.starts_with(start.as_bytes()))
        {
            Self::NotDemanded
        } else {
            Self::Unclear
        }
    }
}

/// Logs the refusal of a remote client, and returns the error to give it.
pub(crate) fn refuse_remote_client() -> &'static str {
    tracing::warn!(
        "refused a client, since the server demands no password. The client is remote, or is not known to have the \
         right to open the server's socket, as when it has closed already (see --allow)"
    );
    NO_PASSWORD
}
