//! What the library knows, by descriptor.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use arc_swap::ArcSwapOption;

/// Connections with higher numbers stay on their sockets.
const SIZE: usize = 1 << 16;

/// It takes no lock, so a signal handler or a forked child cannot find one held.
pub(crate) struct Table<T> {
    /// For a descriptor that has no entry, this is all that is read.
    is_used: [AtomicBool; SIZE],
    entries: [ArcSwapOption<T>; SIZE],
    /// Every entry's number is below this.
    end: AtomicI32,
}

impl<T> Table<T> {
    pub(crate) const fn new() -> Self {
        Self {
            is_used: [const { AtomicBool::new(false) }; SIZE],
            entries: [const { ArcSwapOption::const_empty() }; SIZE],
            end: AtomicI32::new(0),
        }
    }

    #[inline]
    pub(crate) fn has(&self, fd: c_int) -> bool {
        self.is_used
            .get(fd as usize)
            .is_some_and(|it| it.load(Ordering::Acquire))
    }

    #[inline]
    pub(crate) fn get(&self, fd: c_int) -> Option<Arc<T>> {
        self.has(fd)
            .then(|| self.entries[fd as usize].load_full())?
    }

    /// As `get`, but cheaper, for a short job that cannot block.
    #[inline]
    pub(crate) fn with<R>(&self, fd: c_int, job: impl FnOnce(&Arc<T>) -> Option<R>) -> Option<R> {
        self.has(fd)
            .then(|| job(self.entries[fd as usize].load().as_ref()?))?
    }

    pub(crate) fn insert(&self, fd: c_int, value: Arc<T>) {
        if let Some(entry) = self.entries.get(fd as usize) {
            entry.store(Some(value));
            self.end.fetch_max(fd + 1, Ordering::Relaxed);
            self.is_used[fd as usize].store(true, Ordering::Release);
        }
    }

    /// Removes `value`, unless another thread has given its descriptor a new entry.
    pub(crate) fn remove(&self, fd: c_int, value: &Arc<T>) {
        let (entry, is_used) = (&self.entries[fd as usize], &self.is_used[fd as usize]);
        is_used.store(false, Ordering::SeqCst);
        entry.compare_and_swap(Arc::as_ptr(value), None);
        if entry.load().is_some() {
            is_used.store(true, Ordering::SeqCst);
        }
    }

    pub(crate) fn end(&self) -> c_int {
        self.end.load(Ordering::Relaxed)
    }
}
