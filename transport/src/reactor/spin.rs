//! Deciding when to spin instead of sleeping.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rdmux_channel::Outlook;

/// With this few processors, a spinning thread crowds the client and the server onto the others.
const FEW_PROCESSORS: usize = 4;

/// A poll that finds this many streams ready shares the cost of its wake-up among them, so spinning
/// saves little. With few processors, such a poll stops the spinning for [`SPIN_COOLDOWN`].
const LARGE_BATCH: usize = 6;
const SPIN_COOLDOWN: Duration = Duration::from_millis(20);

/// How a [`Reactor`](super::Reactor) waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Polling {
    /// It sleeps whenever there is nothing to do.
    Event,
    /// It spins briefly while traffic flows, and gives way to any thread that wants its processor.
    #[default]
    Adaptive,
    /// It never sleeps.
    Busy,
}

#[derive(Debug)]
pub(super) struct Spinner {
    polling: Polling,
    began_at: Instant,
    outlook: Outlook,
    cooldown_until: Option<Instant>,
}

impl Spinner {
    pub(super) fn new(polling: Polling) -> Self {
        Self {
            polling: match polling {
                // With one processor, the peer cannot run while this thread spins.
                Polling::Adaptive if processors() == 1 => Polling::Event,
                polling => polling,
            },
            began_at: Instant::now(),
            outlook: Outlook::LONG,
            cooldown_until: None,
        }
    }

    pub(super) fn begin(&mut self, now: Instant) {
        self.began_at = now;
    }

    pub(super) fn is_spinning(&self, now: Instant) -> bool {
        match self.polling {
            Polling::Event => false,
            Polling::Adaptive => self.outlook.spins(|| now - self.began_at),
            Polling::Busy => true,
        }
    }

    pub(super) fn pause(&self) {
        match self.polling {
            Polling::Busy => std::hint::spin_loop(),
            _ => std::thread::yield_now(),
        }
    }

    /// Decides whether the next poll will spin, given how many streams this one found ready. A
    /// reactor with links ignores [`LARGE_BATCH`] and its past spins, since its spinning saves the peer a wake-up too.
    pub(super) fn end(&mut self, ready: usize, has_links: bool, now: Instant) {
        if ready >= LARGE_BATCH && !has_links && processors() <= FEW_PROCESSORS {
            self.cooldown_until = Some(now + SPIN_COOLDOWN);
        }
        let is_cooling_down = self.cooldown_until.is_some_and(|until| now < until);
        let past = if has_links {
            Outlook::BRIEF
        } else {
            self.outlook
        };
        self.outlook = past.after(ready > 0 && !is_cooling_down, || now - self.began_at);
    }
}

/// How many processors the process may use, allowing for its affinity mask and a container's quota.
/// No lock guards the cached count, since a forked child could inherit the lock while it was held.
fn processors() -> usize {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    if COUNT.load(Ordering::Relaxed) == 0 {
        let count = std::thread::available_parallelism().map_or(1, Into::into);
        COUNT.store(count, Ordering::Relaxed);
    }
    COUNT.load(Ordering::Relaxed)
}
