//! Telling an event loop which batches are done.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, mpsc};
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

/// Its descriptor is readable while there are batches to take.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Doorbell {
    descriptor: Arc<OwnedFd>,
    sender: mpsc::Sender<u64>,
    done: Mutex<mpsc::Receiver<u64>>,
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> std::io::Result<Self> {
        let descriptor = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (sender, done) = mpsc::channel();
        Ok(Self {
            descriptor,
            sender,
            done: Mutex::new(done),
        })
    }

    fn fileno(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }

    /// The numbers of the batches that have ended since the last call.
    fn take(&self) -> Vec<u64> {
        // It fails only if nothing has rung.
        let _ = rustix::io::read(&self.descriptor, &mut [0; 8]);
        self.done
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .try_iter()
            .collect()
    }
}

impl Doorbell {
    /// What the batch with this number is to call when it is done.
    pub(crate) fn ringer(&self, number: u64) -> impl FnOnce() + Send + Sync + use<> {
        let (descriptor, sender) = (Arc::clone(&self.descriptor), self.sender.clone());
        move || {
            if sender.send(number).is_ok() {
                // It fails only if the count is so high that the descriptor is readable anyway.
                let _ = rustix::io::write(&descriptor, &1u64.to_ne_bytes());
            }
        }
    }
}
