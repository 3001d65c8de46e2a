use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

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
