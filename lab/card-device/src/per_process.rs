//! State that a forked child starts afresh, since it has none of its parent's threads or queues.

use std::ops::Deref;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// A static that is made on first use in each process. The parent's is never dropped.
#[derive(Debug)]
pub(crate) struct PerProcess<T: Default + Send + Sync>(AtomicPtr<(u32, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }
}

impl<T: Default + Send + Sync> Deref for PerProcess<T> {
    type Target = T;

    fn deref(&self) -> &T {
        loop {
            let (found, generation) = (
                self.0.load(Ordering::Acquire),
                GENERATION.load(Ordering::Relaxed),
            );
            // SAFETY: It is null, or a box that has been leaked.
            if let Some((_, value)) = unsafe { found.as_ref() }.filter(|it| it.0 == generation) {
                return value;
            }
            count_forks();
            // The loser of a race leaks an empty value.
            let fresh = Box::into_raw(Box::new((generation, T::default())));
            let _ = self
                .0
                .compare_exchange(found, fresh, Ordering::AcqRel, Ordering::Relaxed);
        }
    }
}

fn count_forks() {
    extern "C" fn count() {
        GENERATION.fetch_add(1, Ordering::Relaxed);
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: The handler only changes an atomic, which is safe in a forked child.
    REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
}
