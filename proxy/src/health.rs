//! Logging an upstream's troubles once, not once for each client.

use std::sync::{Mutex, PoisonError};

use rdmux_transport::{Address, Error};

/// Shared by all workers, and touched only when a link opens or fails to.
#[derive(Debug)]
pub(crate) struct Health {
    address: Address,
    last: Mutex<Option<Result<(), Error>>>,
}

impl Health {
    pub(crate) fn new(address: Address) -> Self {
        let last = Mutex::new(None);
        Self { address, last }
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
        if self.is_news(Err(error.clone())) {
            tracing::error!("{message}");
        }
        format!("ERR rdmux {message}")
    }

    fn is_news(&self, outcome: Result<(), Error>) -> bool {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        last.replace(outcome.clone()) != Some(outcome)
    }
}
