//! A way to reach the server, whose troubles are logged once and not once for each client.

use std::sync::{Arc, Mutex, PoisonError};

use rdmux_transport::{Address, Error, Options};

#[derive(Clone, Debug)]
pub(crate) struct Upstream {
    pub(crate) address: Address,
    pub(crate) options: Options,
    /// Shared by all workers, and touched only when a link opens or fails to.
    last: Arc<Mutex<Option<Result<(), Error>>>>,
}

impl Upstream {
    pub(crate) fn new(address: Address, options: Options) -> Self {
        Self {
            address,
            options,
            last: Arc::default(),
        }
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
