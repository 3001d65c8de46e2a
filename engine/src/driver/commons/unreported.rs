//! Commands whose effect a server does not report to the clients that track keys, such as `SWAPDB`. One suspends every
//! engine's cache from before it is sent until after it has run.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Clone, Debug, Default)]
pub(crate) struct Unreported(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    begun: AtomicU64,
    ended: AtomicU64,
}

/// A client keeps this for as long as such a command of its own may have yet to run.
#[derive(Debug)]
pub(crate) struct Suspension(Arc<Counts>);

impl Unreported {
    pub(crate) fn begin(&self) -> Suspension {
        self.0.begun.fetch_add(1, Ordering::SeqCst);
        Suspension(Arc::clone(&self.0))
    }

    /// How many have run, or `None` while any may have yet to.
    #[inline]
    pub(crate) fn count(&self) -> Option<u64> {
        let ended = self.0.ended.load(Ordering::SeqCst);
        (self.0.begun.load(Ordering::SeqCst) == ended).then_some(ended)
    }
}

impl Drop for Suspension {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Ordering::SeqCst);
    }
}
