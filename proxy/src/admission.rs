//! Who may connect.
//!
//! The server sees every client as coming from the proxy, often from loopback, which defeats its
//! protected mode. So that decision is made again here.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use ipnet::IpNet;
use rdmux_transport::Peer;

pub(crate) const NOT_ALLOWED: &str = "DENIED rdmux does not admit clients from this address. \
    Restart it with an --allow that covers the address";

const NO_PASSWORD: &str = "DENIED rdmux admits remote clients only while the server \
    demands a password. Set one (requirepass, or an ACL for the default user), or restart rdmux \
    with --allow and the clients' network";

/// In Redis's words, which some clients look for.
pub(crate) const TOO_MANY_CLIENTS: &str = "ERR max number of clients reached";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    Granted,
    /// Granted if a probe, made now, shows that the server demands a password.
    IfPasswordIsDemanded,
    /// Refused with this error.
    Refused(&'static str),
}

impl Admission {
    pub(crate) fn of(peer: Peer, allow: &[IpNet]) -> Self {
        let is_allowed = peer.address.is_some_and(|address| {
            let ip = address.ip().to_canonical();
            allow.iter().any(|network| network.contains(&ip))
        });
        if peer.is_local || is_allowed {
            Self::Granted
        } else if allow.is_empty() {
            Self::IfPasswordIsDemanded
        } else {
            Self::Refused(NOT_ALLOWED)
        }
    }
}

/// What the reply to a `PING`, on a link with no login, shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PasswordCheck {
    Demanded,
    NotDemanded,
    /// The link was turned away, and the reply says why.
    Unclear,
}

impl PasswordCheck {
    pub(crate) fn of(reply: &[u8]) -> Self {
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
pub(crate) fn refuse_for_want_of_password() -> &'static str {
    tracing::warn!("refused a remote client, since the server demands no password (see --allow)");
    NO_PASSWORD
}

/// How long a new client has for its first requests when the process is stopping. It has had no
/// warning, and many connect for a single command.
const GRACE: Duration = Duration::from_secs(1);

/// What is known of a client from its arrival.
#[derive(Debug)]
pub(crate) struct Visitor {
    pub(crate) _seat: Seat,
    pub(crate) transport: &'static str,
    pub(crate) address: Option<SocketAddr>,
    pub(crate) since: Instant,
}

impl Visitor {
    pub(crate) fn may_be_sent_away(&self, now: Instant) -> bool {
        now >= self.since + GRACE
    }
}

/// Counts one worker's clients, or its links.
#[derive(Clone, Debug, Default)]
pub(crate) struct Seats(Arc<AtomicUsize>);

/// One place in the count, given back on drop.
#[derive(Debug)]
pub(crate) struct Seat(Seats);

impl Seats {
    pub(crate) fn taken(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    pub(crate) fn take(&self) -> Seat {
        self.0.fetch_add(1, Ordering::Relaxed);
        Seat(self.clone())
    }
}

impl Default for Seat {
    /// A place that nobody counts.
    fn default() -> Self {
        Seats::default().take()
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Ordering::Relaxed);
    }
}
