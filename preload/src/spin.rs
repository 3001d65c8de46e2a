//! Deciding when a thread polls its rings instead of sleeping.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// About what a sleep and a wake-up cost, so spinning for it at most doubles the price of waiting.
const SPIN: Duration = Duration::from_micros(50);

/// After a wait this long, the next is not expected to be short enough to spin through.
const LONG_WAIT: Duration = Duration::from_micros(250);

/// How long another thread, or rdmux, is given to finish a step. rdmux moves unread replies within half of this.
const RETRY_TIMEOUT: Duration = Duration::from_millis(20);

static HAS_PROCESSORS: AtomicBool = AtomicBool::new(false);

thread_local! {
    static WAS_BRIEF: Cell<bool> = const { Cell::new(false) };
}

/// Finds out, once, whether spinning can help. With one processor, rdmux cannot run while the
/// program spins.
pub(crate) fn count_processors() {
    static IS_COUNTED: AtomicBool = AtomicBool::new(false);
    if !IS_COUNTED.swap(true, Ordering::Relaxed) {
        let has_several = thread::available_parallelism().is_ok_and(|count| count.get() > 1);
        HAS_PROCESSORS.store(has_several, Ordering::Relaxed);
    }
}

/// Tries until `attempt` succeeds, or gives up after [`RETRY_TIMEOUT`].
#[inline]
pub(crate) fn retry_briefly<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    attempt().or_else(|| {
        let start = Instant::now();
        let pauses =
            std::iter::from_fn(|| (start.elapsed() < RETRY_TIMEOUT).then(thread::yield_now));
        { pauses }.find_map(|()| attempt())
    })
}

/// The spinning that one wait may do.
pub(crate) struct Spin {
    began_at: Instant,
    is_worthwhile: bool,
}

impl Spin {
    /// It spins only if the thread's last wait was brief, so an idle program never does.
    pub(crate) fn new() -> Self {
        Self {
            is_worthwhile: WAS_BRIEF.get(),
            ..Self::eager()
        }
    }

    /// For a wait on something that rdmux is known to be doing.
    pub(crate) fn eager() -> Self {
        Self {
            began_at: Instant::now(),
            is_worthwhile: true,
        }
    }

    pub(crate) fn began_at(&self) -> Instant {
        self.began_at
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.began_at.elapsed()
    }

    pub(crate) fn is_on(&self) -> bool {
        self.is_worthwhile && HAS_PROCESSORS.load(Ordering::Relaxed) && self.elapsed() < SPIN
    }

    /// Lets any other thread have the processor, and returns whether to go on.
    pub(crate) fn again(&self) -> bool {
        self.is_on().then(thread::yield_now).is_some()
    }

    pub(crate) fn end(self, has_found: bool) {
        WAS_BRIEF.set(has_found && self.elapsed() < LONG_WAIT);
    }
}
