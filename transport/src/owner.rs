use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use arc_swap::ArcSwapOption;

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process that made something, checked with no system call.
///
/// A forked child has none of a [`Reactor`](crate::Reactor)'s rings, and shares its descriptors with
/// the parent. It must neither use nor drop one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner(u32);

impl Owner {
    /// This process.
    pub fn current() -> Self {
        extern "C" fn count_fork() {
            GENERATION.fetch_add(1, Ordering::Relaxed);
        }
        // A fork could catch a `Once` half done. Registering twice does no harm.
        static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
        if !IS_REGISTERED.load(Ordering::Acquire) {
            // SAFETY: The handler only changes an atomic, which is safe in a forked child.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            IS_REGISTERED.store(true, Ordering::Release);
        }
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// Whether this is still that process.
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Ordering::Relaxed)
    }
}

/// A value that each process has for itself. A forked child starts with a new one, since another thread
/// may have been changing its parent's.
#[derive(Debug)]
pub struct PerProcess<T>(ArcSwapOption<(Owner, Mutex<T>)>);

impl<T: Default> PerProcess<T> {
    /// The value is made when it is first used.
    #[expect(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        Self(ArcSwapOption::const_empty())
    }

    /// Runs `job` under the value's lock.
    pub fn with<R>(&self, job: impl FnOnce(&mut T) -> R) -> R {
        loop {
            let current = self.0.load_full();
            if let Some((_, value)) = current.as_deref().filter(|it| it.0.is_current()) {
                return job(&mut value.lock().unwrap_or_else(PoisonError::into_inner));
            }
            self.0.compare_and_swap(
                &current,
                Some(Arc::new((Owner::current(), Mutex::default()))),
            );
            // What the parent's value holds is the parent's to free.
            std::mem::forget(current);
        }
    }
}
