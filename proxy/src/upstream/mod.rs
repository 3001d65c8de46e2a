//! The ways to reach the server, and which of them is in use.

mod complaints;
mod fallback;
mod probe;
mod routes;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use rdmux_transport::{Address, Error};

pub(crate) use complaints::Complaints;
pub(crate) use probe::info_field;
pub(crate) use routes::{Destination, Routes};

/// How long after a failure a node of a cluster is passed over, where another will do.
const DISGRACE: Duration = Duration::from_secs(5);

/// One address of a server. Its troubles are logged once, and not once for each client.
#[derive(Debug)]
pub(crate) struct Upstream {
    pub(crate) address: Address,
    /// Shared by all workers, and touched only when a link opens or ends.
    history: Mutex<History>,
}

#[derive(Debug, Default)]
struct History {
    last_attempt: Option<Result<(), Error>>,
    last_error: Option<Arc<str>>,
    failed_at: Option<Instant>,
}

impl Upstream {
    pub(crate) fn new(address: Address) -> Arc<Self> {
        let history = Mutex::default();
        Arc::new(Self { address, history })
    }

    pub(crate) fn report_success(&self) {
        if self.is_news(Ok(())) {
            let transport = self.address.transport();
            tracing::info!("connected to {} over {transport}", self.address);
        }
    }

    /// Returns the error to give a client.
    pub(crate) fn report_failure(&self, error: &Error) -> String {
        let message = format!("cannot connect to {}: {error}", self.address);
        self.note_error(&message);
        if self.is_news(Err(error.clone())) {
            tracing::error!("{message}");
        }
        format!("ERR rdmux {message}")
    }

    pub(crate) fn note_failure(&self) {
        self.history().failed_at = Some(Instant::now());
    }

    pub(crate) fn has_just_failed(&self) -> bool {
        self.history()
            .failed_at
            .is_some_and(|at| at.elapsed() < DISGRACE)
    }

    /// Keeps an error for `rdmux status`, and returns it with the time in front.
    pub(crate) fn note_error(&self, message: &str) -> Arc<str> {
        let time = humantime::format_rfc3339_seconds(SystemTime::now());
        let dated = format!("{time} {message}").into();
        Arc::clone(self.history().last_error.insert(dated))
    }

    pub(crate) fn last_error(&self) -> Option<Arc<str>> {
        self.history().last_error.clone()
    }

    fn is_news(&self, outcome: Result<(), Error>) -> bool {
        self.history().last_attempt.replace(outcome.clone()) != Some(outcome)
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
