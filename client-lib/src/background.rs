//! One thread for the links that nobody else is polling.
//!
//! It finishes the closes of dropped connections, and keeps Valkey's RDMA links for the next. It also
//! polls idle RDMA links, whose receives Valkey's keepalives would use up within the hour; Valkey aborts
//! once its own queue is full too.

use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rdmux_transport::{Address, PerProcess, Reactor};

use crate::wire::Wire;

const CLOSING_INTERVAL: Duration = Duration::from_millis(5);
const IDLE_INTERVAL: Duration = Duration::from_secs(2);

/// How long a parked link is kept. Closing it leaks in Valkey, and keeping it denies its room to others.
const PARKED_LIFE: Duration = Duration::from_secs(300);

static WORK: PerProcess<Work> = PerProcess::new();

#[derive(Default)]
struct Work {
    thread: Option<Thread>,
    /// The reactors of dropped connections, and since when they have been here.
    orphans: Vec<(Reactor, Instant)>,
    watched: Vec<Weak<Mutex<dyn AsMut<Wire> + Send>>>,
}

pub(crate) fn finish(reactor: Reactor) {
    add(|work| work.orphans.push((reactor, Instant::now())));
}

/// Takes back a reactor that has a parked link to this address.
pub(crate) fn take_parked(address: &Address) -> Option<Reactor> {
    WORK.with(|work| {
        let has_link = |(reactor, _): &(Reactor, _)| reactor.parked().any(|it| it.1 == address);
        Some(
            work.orphans
                .remove(work.orphans.iter().position(has_link)?)
                .0,
        )
    })
}

/// Has a link to `address` polled while its owner does not, if it needs that.
pub fn keep_alive(owner: &Arc<Mutex<impl AsMut<Wire> + Send + 'static>>, address: &Address) {
    if let Address::Rdma(_) | Address::Urma(_) = address.carrier() {
        add(|work| work.watched.push(Arc::downgrade(owner) as _));
    }
}

fn add(change: impl FnOnce(&mut Work)) {
    WORK.with(|work| {
        change(work);
        match &work.thread {
            Some(thread) => thread.unpark(),
            // If no thread can be started, the work waits for the next attempt.
            None => {
                let thread = thread::Builder::new()
                    .name("rdmux-background".into())
                    .spawn(run);
                work.thread = thread.ok().map(|it| it.thread().clone());
            }
        }
    });
}

fn run() {
    let mut next_round = Instant::now();
    loop {
        if Instant::now() >= next_round {
            next_round = Instant::now() + IDLE_INTERVAL;
            // An owner that is dropped here must be able to take the lock.
            let owners: Vec<_> = WORK.with(|work| {
                work.watched.retain(|it| it.strong_count() > 0);
                work.watched.iter().filter_map(Weak::upgrade).collect()
            });
            // One that is locked is being polled by its owner.
            for mut owner in owners.iter().filter_map(|it| it.try_lock().ok()) {
                owner.as_mut().poll_if_neglected(IDLE_INTERVAL);
            }
        }
        match WORK.with(Work::poll_orphans) {
            Some(timeout) => thread::park_timeout(timeout),
            None => thread::park(),
        }
    }
}

impl Work {
    /// Returns how soon there is more to do.
    fn poll_orphans(&mut self) -> Option<Duration> {
        self.orphans.retain_mut(|(reactor, since)| {
            reactor.close_parked(|_| since.elapsed() < PARKED_LIFE);
            reactor.poll(&mut Vec::new(), Some(Duration::ZERO)).is_ok() && !reactor.is_empty()
        });
        let is_closing =
            |(it, _): &(Reactor, _)| it.parked().next().is_none() || !it.has_delivered();
        match self.orphans.iter().any(is_closing) {
            true => Some(CLOSING_INTERVAL),
            false => {
                (!self.orphans.is_empty() || !self.watched.is_empty()).then_some(IDLE_INTERVAL)
            }
        }
    }
}
