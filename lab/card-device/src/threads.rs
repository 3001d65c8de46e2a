//! The card's own threads, its timers, and waiting for events to be acknowledged.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use crate::per_process::PerProcess;
use crate::port::fresh_number;

pub(crate) const UNPOISONED: &str = "a panic in the card ends the process";

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect(UNPOISONED)
}

/// Starts a thread that takes none of the program's signals.
pub(crate) fn spawn(name: &str, work: fn()) {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises the set that the second call reads.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        let _ = std::panic::catch_unwind(work);
        std::process::abort()
    });
    // SAFETY: The call above initialised `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread.expect("the card needs a thread");
}

type Job = Box<dyn FnOnce() + Send>;

static TIMERS: PerProcess<Mutex<BTreeMap<(Instant, u32), Job>>> = PerProcess::new();
static TIMER_ADDED: PerProcess<Condvar> = PerProcess::new();

/// Runs `job` on the timer thread, with no lock held.
pub(crate) fn after(delay: Duration, job: impl FnOnce() + Send + 'static) {
    static STARTED: PerProcess<OnceLock<()>> = PerProcess::new();
    STARTED.get_or_init(|| spawn("card-timers", run_timers));
    lock(&TIMERS).insert((Instant::now() + delay, fresh_number()), Box::new(job));
    TIMER_ADDED.notify_one();
}

fn run_timers() {
    let mut timers = lock(&TIMERS);
    loop {
        let now = Instant::now();
        timers = match timers.first_entry() {
            None => TIMER_ADDED.wait(timers).expect(UNPOISONED),
            Some(first) if first.key().0 <= now => {
                let job = first.remove();
                drop(timers);
                job();
                lock(&TIMERS)
            }
            Some(first) => {
                let delay = first.key().0 - now;
                TIMER_ADDED.wait_timeout(timers, delay).expect(UNPOISONED).0
            }
        };
    }
}

/// Counts an object's events that the program has taken and not acknowledged. As in libibverbs, destroying
/// the object waits until the two counts are equal, so one acknowledgement too many hangs as well.
#[derive(Debug, Default)]
pub(crate) struct Unacknowledged {
    /// The count, and whether a thread waits. Notifying costs a system call.
    state: Mutex<(i64, bool)>,
    changed: Condvar,
}

impl Unacknowledged {
    pub(crate) fn add(&self) {
        lock(&self.state).0 += 1;
    }

    pub(crate) fn acknowledge(&self, count: u32) {
        let mut state = lock(&self.state);
        state.0 -= i64::from(count);
        if state.1 {
            self.changed.notify_all();
        }
    }

    pub(crate) fn await_none(&self) {
        let mut state = lock(&self.state);
        state.1 = true;
        drop(self.changed.wait_while(state, |state| state.0 != 0));
    }
}
