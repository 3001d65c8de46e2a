//! One address of a server, and how using it has gone.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use rdmux_engine::NodeId;
use rdmux_transport::{Address, Error};
use rustix::io::Errno;

/// How long after a failure a node of a cluster is passed over, where another will do.
const FAILURE_COOLDOWN: Duration = Duration::from_secs(5);

const NOWHERE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// One address of a server. A failure to connect to it is logged once, and not once for each client.
#[derive(Debug)]
pub(crate) struct Upstream {
    pub(crate) address: Address,
    /// No other upstream has this number.
    serial: u32,
    /// Shared by all workers, and touched only when a link opens or ends.
    history: Mutex<History>,
}

#[derive(Debug, Default)]
struct History {
    last_attempt: Option<Result<(), Error>>,
    /// Every link since the last failure has gone to Valkey's TCP port.
    has_only_overflowed: bool,
    last_error: Option<Arc<str>>,
    failed_at: Option<Instant>,
    connect_failures: u64,
    certificate_expires_at: Option<SystemTime>,
    /// Whether a thread is checking this replica, and what that has found.
    is_checked: bool,
    fitness: Fitness,
}

/// Whether a replica may be read from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Fitness {
    #[default]
    Unfit,
    /// It was in step a moment ago, and has lost its link to the primary.
    CutOff,
    InStep,
}

impl Upstream {
    pub(crate) fn new(address: Address) -> Arc<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Arc::new(Self {
            address,
            serial: NEXT.fetch_add(1, Ordering::Relaxed),
            history: Mutex::default(),
        })
    }

    /// The one among `known` that has this address, with its history, or else a new one.
    pub(crate) fn reuse<'a>(
        address: Address,
        known: impl IntoIterator<Item = &'a Arc<Self>>,
    ) -> Arc<Self> {
        let found = known.into_iter().find(|it| it.address == address);
        found.map_or_else(|| Self::new(address), Arc::clone)
    }

    /// Where links go while there is no server that may be used. Nothing can listen on port 0, so
    /// clients see what they would of a server that is down.
    pub(crate) fn nowhere() -> Arc<Self> {
        Self::new(Address::Tcp(NOWHERE.into()))
    }

    pub(crate) fn is_nowhere(&self) -> bool {
        self.address == Address::Tcp(NOWHERE.into())
    }

    /// What the engine calls it, when it is at this index of a topology.
    pub(crate) fn node_id(&self, index: usize) -> NodeId {
        NodeId::new(index, self.serial)
    }

    /// `overflow` is where the link has gone instead, if it has.
    pub(crate) fn report_success(&self, overflow: Option<&Address>) {
        let was_overflow = self.history().has_only_overflowed;
        let is_news = self.record_attempt(Ok(())) || was_overflow && overflow.is_none();
        if is_news {
            self.history().has_only_overflowed = overflow.is_some();
            match overflow {
                Some(tcp) => tracing::info!("connected to {} by way of {tcp}", self.address),
                None => tracing::info!(
                    "connected to {} over {}",
                    self.address,
                    self.address.transport()
                ),
            }
        }
    }

    pub(crate) fn report_failure(&self, error: &Error) {
        let message = format!("cannot connect to {}: {error}", self.address);
        self.note_error(&message);
        self.history().connect_failures += 1;
        if self.record_attempt(Err(error.clone())) && !self.is_nowhere() {
            tracing::error!("{message}");
        }
    }

    pub(crate) fn connect_failures(&self) -> u64 {
        self.history().connect_failures
    }

    /// Takes the expiry of the certificate that a new link has been shown, if there was one.
    pub(crate) fn note_certificate(&self, expires_at: Option<SystemTime>) {
        if expires_at.is_some() {
            self.history().certificate_expires_at = expires_at;
        }
    }

    pub(crate) fn certificate_expires_at(&self) -> Option<SystemTime> {
        self.history().certificate_expires_at
    }

    pub(crate) fn note_failure(&self) {
        self.history().failed_at = Some(Instant::now());
    }

    pub(crate) fn has_just_failed(&self) -> bool {
        self.history()
            .failed_at
            .is_some_and(|at| at.elapsed() < FAILURE_COOLDOWN)
    }

    /// Records whether a thread is checking this replica, and returns the earlier value.
    pub(crate) fn set_checked(&self, is_checked: bool) -> bool {
        std::mem::replace(&mut self.history().is_checked, is_checked)
    }

    pub(crate) fn fitness(&self) -> Fitness {
        self.history().fitness
    }

    /// Whether it is a replica that is in step with its primary.
    pub(crate) fn is_fit(&self) -> bool {
        self.fitness() == Fitness::InStep
    }

    /// Returns whether that is a change.
    pub(crate) fn set_fitness(&self, fitness: Fitness) -> bool {
        std::mem::replace(&mut self.history().fitness, fitness) != fitness
    }

    /// Keeps an error for `rdmux status`.
    pub(crate) fn note_error(&self, message: &str) {
        self.history().last_error = Some(timestamped(SystemTime::now(), message));
    }

    pub(crate) fn last_error(&self) -> Option<Arc<str>> {
        self.history().last_error.clone()
    }

    fn record_attempt(&self, outcome: Result<(), Error>) -> bool {
        self.history().last_attempt.replace(outcome.clone()) != Some(outcome)
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A message with its time in front.
pub(crate) fn timestamped(time: SystemTime, message: &str) -> Arc<str> {
    format!("{} {message}", humantime::format_rfc3339_seconds(time)).into()
}

/// Whether a link to the address has rings, as on every transport but a socket.
pub(crate) fn has_rings(address: &Address) -> bool {
    !matches!(address.carrier(), Address::Tcp(_) | Address::Unix(_))
}

/// Whether a link could not be had for a cause that does not show the server to be down.
pub(crate) fn is_shortage(error: &Error) -> bool {
    match *error {
        Error::LockedMemory { .. } | Error::NoRoom(_) | Error::Login(_) => true,
        Error::Os { code, .. } => {
            [Errno::MFILE, Errno::NFILE].contains(&Errno::from_raw_os_error(code))
        }
        _ => false,
    }
}
