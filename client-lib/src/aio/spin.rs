//! Deciding when a link's task polls again instead of sleeping. The runtime's other tasks run in between.

use std::thread;
use std::time::{Duration, Instant};

use rdmux_transport::Outlook;

#[derive(Debug)]
pub(super) struct Spinner {
    /// With one processor, the peer cannot run while this task spins.
    is_possible: bool,
    outlook: Outlook,
    work_requests: u64,
    /// When the link last posted something, unless something has come since.
    posted_at: Option<Instant>,
}

impl Spinner {
    pub(super) fn new() -> Self {
        let is_possible = thread::available_parallelism().is_ok_and(|count| count.get() > 1);
        Self {
            is_possible,
            outlook: Outlook::LONG,
            work_requests: 0,
            posted_at: None,
        }
    }

    /// Takes how many work requests the link has ever posted, which for a socket is none.
    pub(super) fn should_spin(&mut self, work_requests: u64, has_news: bool) -> bool {
        if let Some(at) = self.posted_at.take_if(|_| has_news) {
            self.outlook = self.outlook.after(self.is_possible, || at.elapsed());
        }
        if std::mem::replace(&mut self.work_requests, work_requests) != work_requests {
            self.posted_at = Some(Instant::now());
        }
        match has_news {
            true => self.outlook.spins(|| Duration::ZERO),
            false => self
                .posted_at
                .is_some_and(|at| self.outlook.spins(|| at.elapsed())),
        }
    }
}
