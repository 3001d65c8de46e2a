//! Accounting for locked memory, as the kernel does for a card. No page is really locked.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::io::{Errno, Result};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::per_process::PerProcess;
use crate::settings::SETTINGS;

static TOTAL: PerProcess<AtomicU64> = PerProcess::new();

/// Bytes that count against `RLIMIT_MEMLOCK` until this is dropped.
#[derive(Debug)]
pub(crate) struct Locked(u64);

impl Locked {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let bytes = bytes.next_multiple_of(page_size()) as u64;
        let is_exempt = capabilities(None)?
            .effective
            .contains(CapabilitySet::IPC_LOCK);
        let limit = getrlimit(Resource::Memlock).current.filter(|_| !is_exempt);
        let add = |total| Some(total + bytes).filter(|sum| limit.is_none_or(|most| *sum <= most));
        TOTAL
            .fetch_update(Relaxed, Relaxed, add)
            .map_err(|_| Errno::NOMEM)?;
        Ok(Self(bytes))
    }

    /// For a queue, which only some cards keep in locked memory.
    pub(crate) fn queue(bytes: usize) -> Result<Self> {
        match SETTINGS.locks_queues {
            true => Self::new(bytes),
            false => Ok(Self(0)),
        }
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        TOTAL.fetch_sub(self.0, Relaxed);
    }
}
