//! The engine for batches of large values, on one server or a cluster.
//!
//! A *batch* is a list of requests, each for one key. The [`router`] gives each request to the [`node`] that has its
//! key. There it waits for a [`worker`], a thread that takes a *run* of a batch's requests and a link, and
//! [transfers](transfer) them. Values pass between the link and the caller's memory, which is on [`loan`].

mod batch;
mod loan;
mod node;
mod router;
mod transfer;
mod worker;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rdmux_transport::Owner;

pub use batch::{Answer, Batch, Failure, Request};
pub use loan::{Source, Target};
use router::Router;

use crate::wire::{Interrupt, refuse_if_forked};
use crate::{Config, Result};

/// Spreads batches over up to [`Config::max_links`] links to each node. No method blocks.
///
/// A request may wait [`Config::reply_timeout`] for a link, and as long again for its reply. It is sent a second time
/// only after a redirect, which shows that it has not run. Batches outlive a dropped engine.
#[derive(Debug)]
pub struct Engine {
    router: Arc<Router>,
    owner: Owner,
}

impl Engine {
    /// Makes one with no link yet. [`Request::probe`] shows whether the server can be used.
    pub fn new(mut config: Config) -> Self {
        // A worker is interrupted by the cancelling of its batch.
        config.interrupt = Interrupt::default();
        Self {
            router: Arc::new(Router::new(config)),
            owner: Owner::current(),
        }
    }

    /// Starts a batch. Some thread calls `on_done` once every request has its outcome.
    ///
    /// The requests run in any order, except that the last of several stores to one key is the one that lasts.
    pub fn submit(
        &self,
        requests: Vec<Request>,
        on_done: impl FnOnce() + Send + Sync + 'static,
    ) -> Result<Batch> {
        refuse_if_forked(self.owner)?;
        let (batch, tasks) = Batch::new(requests, Box::new(on_done));
        worker::dispatch(&self.router, tasks);
        Ok(batch)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        match self.owner.is_current() {
            true => self.router.retire_nodes(),
            // One of the parent's workers may have held a lock at the fork.
            false => std::mem::forget(Arc::clone(&self.router)),
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
