//! Deciding when a link's task polls again instead of sleeping. The runtime's other tasks run in between.

use std::thread;
use std::time::{Duration, Instant};

/// About what a sleep and a wake-up cost, so spinning for it at most doubles the price of waiting.
const SPIN: Duration = Duration::from_micros(50);

/// After a reply has taken this long, the next is not expected soon enough to spin for.
const LULL: Duration = Duration::from_micros(250);

#[derive(Debug)]
pub(super) struct Spinner {
    /// With one processor, the peer cannot run while this task spins.
    is_possible: bool,
    is_worthwhile: bool,
    work_requests: u64,
    /// When the link last posted something, unless something has come since.
    posted_at: Option<Instant>,
}

impl Spinner {
    pub(super) fn new() -> Self {
        let is_possible = thread::available_parallelism().is_ok_and(|count| count.get() > 1);
        Self {
            is_possible,
            is_worthwhile: false,
            work_requests: 0,
            posted_at: None,
        }
    }

    /// Takes how many work requests the link has ever posted, which for a socket is none.
    pub(super) fn should_spin(&mut self, work_requests: u64, has_news: bool) -> bool {
        if let Some(at) = self.posted_at.take_if(|_| has_news) {
            self.is_worthwhile = self.is_possible && at.elapsed() < LULL;
        }
        if std::mem::replace(&mut self.work_requests, work_requests) != work_requests {
            self.posted_at = Some(Instant::now());
        }
        self.is_worthwhile && (has_news || self.posted_at.is_some_and(|at| at.elapsed() < SPIN))
    }
}
