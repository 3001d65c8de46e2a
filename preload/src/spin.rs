//! Deciding when a thread polls its rings instead of sleeping.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rdmux_channel::{Outlook, text};
use rustix::thread::{CpuSet, sched_getaffinity, sched_yield};

use crate::{clock, host};

/// How long another thread, or rdmux, is given to finish a step. rdmux moves unread replies within half of this.
const RETRY_TIMEOUT: Duration = Duration::from_millis(20);

static HAS_PROCESSORS: AtomicBool = AtomicBool::new(false);

thread_local! {
    static OUTLOOK: Cell<Outlook> = const { Cell::new(Outlook::LONG) };
}

/// Finds out, once, whether spinning can help. With one processor, rdmux cannot run while the
/// program spins.
pub(crate) fn count_processors() {
    static IS_COUNTED: AtomicBool = AtomicBool::new(false);
    if !IS_COUNTED.swap(true, Ordering::Relaxed) {
        let has_several = sched_getaffinity(None)
            .is_ok_and(|it| (0..CpuSet::MAX_CPU).filter(|&at| it.is_set(at)).count() > 1);
        HAS_PROCESSORS.store(
            has_several && quota().is_none_or(|it| it > 1),
            Ordering::Relaxed,
        );
    }
}

/// How many whole processors' time the container may use, if that is limited.
fn quota() -> Option<u64> {
    let read = |name| text::read(&format!("/sys/fs/cgroup/{name}")).ok();
    let limit = read("cpu.max")
        .or_else(|| Some(read("cpu/cpu.cfs_quota_us")? + &read("cpu/cpu.cfs_period_us")?))?;
    let mut numbers = limit.split_whitespace().map(|it| it.parse::<u64>().ok());
    numbers.next()??.checked_div(numbers.next()??)
}

/// Waits for threads that have been told of a change too late for the step that they are taking.
pub(crate) fn let_other_threads_finish() {
    let start = clock::now();
    while clock::since(start) < RETRY_TIMEOUT {
        sched_yield();
    }
}

/// Lets any other thread have the processor.
fn pause() {
    if host::may_tend() {
        sched_yield();
    }
}

/// Tries until `attempt` succeeds, or gives up after [`RETRY_TIMEOUT`].
#[inline]
pub(crate) fn retry_briefly<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    attempt().or_else(|| {
        let start = clock::now();
        let pauses = std::iter::from_fn(|| (clock::since(start) < RETRY_TIMEOUT).then(pause));
        { pauses }.find_map(|()| attempt())
    })
}

/// The spinning that one wait may do.
pub(crate) struct Spin {
    began_at: Duration,
    outlook: Outlook,
}

impl Spin {
    /// It spins only if the thread's last wait was brief, so an idle program never does.
    pub(crate) fn new() -> Self {
        Self {
            outlook: OUTLOOK.get(),
            ..Self::eager()
        }
    }

    /// For a wait on something that rdmux is known to be doing.
    pub(crate) fn eager() -> Self {
        Self {
            began_at: clock::now(),
            outlook: Outlook::BRIEF,
        }
    }

    pub(crate) fn began_at(&self) -> Duration {
        self.began_at
    }

    pub(crate) fn elapsed(&self) -> Duration {
        clock::since(self.began_at)
    }

    pub(crate) fn is_on(&self) -> bool {
        HAS_PROCESSORS.load(Ordering::Relaxed) && self.outlook.spins(|| self.elapsed())
    }

    /// Lets any other thread have the processor, and returns whether to go on.
    pub(crate) fn again(&self) -> bool {
        self.is_on().then(pause).is_some()
    }

    pub(crate) fn end(self, has_found: bool) {
        OUTLOOK.set(self.outlook.after(has_found, || self.elapsed()));
    }
}
