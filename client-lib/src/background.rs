//! One thread for the links that nobody else is polling.
//!
//! It finishes the closes of dropped connections. It also polls idle RDMA links, whose receives
//! Valkey's keepalives would use up within the hour; Valkey aborts once its own queue is full too.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rdmux_transport::{Address, Owner, Reactor};

use crate::wire::Wire;

const CLOSING_INTERVAL: Duration = Duration::from_millis(5);
const IDLE_INTERVAL: Duration = Duration::from_secs(2);

enum Job {
    Finish(Box<Reactor>),
    KeepAlive(Weak<Mutex<Wire>>),
}

pub(crate) fn finish(reactor: Reactor) {
    send(Job::Finish(Box::new(reactor)));
}

/// Has a link to `address` polled while it is idle, if it needs that.
pub fn keep_alive(wire: &Arc<Mutex<Wire>>, address: &Address) {
    if let Address::Rdma(_) | Address::Urma(_) = address.carrier() {
        send(Job::KeepAlive(Arc::downgrade(wire)));
    }
}

fn send(job: Job) {
    static JOBS: Mutex<Option<(Owner, Sender<Job>)>> = Mutex::new(None);
    // A forked child may have inherited the lock held. The job then gets a thread of its own.
    let (mut shared, mut own) = (JOBS.try_lock(), None);
    let jobs = shared.as_deref_mut().unwrap_or(&mut own);
    // A fork copies no thread but the caller's.
    std::mem::forget(jobs.take_if(|(owner, _)| !owner.is_current()));
    if jobs.is_none() {
        let (sender, receiver) = mpsc::channel();
        let thread = thread::Builder::new().name("rdmux-background".into());
        *jobs = (thread.spawn(|| run(receiver)).ok()).map(|_| (Owner::current(), sender));
    }
    // If no thread can be started, the link is dropped without waiting for its close to be delivered.
    if let Some((_, sender)) = &*jobs {
        let _ = sender.send(job);
    }
}

fn run(jobs: Receiver<Job>) {
    let (mut closing, mut watched) = (Vec::new(), Vec::new());
    let mut next_round = Instant::now();
    loop {
        let timeout = match (closing.is_empty(), watched.is_empty()) {
            (false, _) => CLOSING_INTERVAL,
            (true, false) => IDLE_INTERVAL,
            (true, true) => Duration::MAX,
        };
        match jobs.recv_timeout(timeout) {
            Ok(Job::Finish(reactor)) => closing.push(reactor),
            Ok(Job::KeepAlive(wire)) => watched.push(wire),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) if timeout == Duration::MAX => return,
            Err(RecvTimeoutError::Disconnected) => thread::sleep(timeout),
        }
        closing.retain_mut(|reactor| {
            reactor.poll(&mut Vec::new(), Some(Duration::ZERO)).is_ok() && !reactor.is_empty()
        });
        if Instant::now() >= next_round {
            next_round = Instant::now() + IDLE_INTERVAL;
            watched.retain(|wire| wire.upgrade().inspect(|wire| poll_if_idle(wire)).is_some());
        }
    }
}

fn poll_if_idle(wire: &Mutex<Wire>) {
    // One that is locked is being polled by its owner, who also meets any error.
    if let Ok(mut wire) = wire.try_lock() {
        let _ = wire.poll(Some(Duration::ZERO));
    }
}
