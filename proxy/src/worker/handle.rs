//! The other threads' end of a worker.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Instant;

use rdmux_transport::{Incoming, Waker};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::Worker;
use crate::admission::{Admission, Seats, Visitor};
use crate::observe::Report;
use crate::settings::Settings;
use crate::upstream::Routes;

#[derive(Debug)]
pub(crate) struct Handle {
    pub(crate) seats: Seats,
    pub(super) orders: Sender<Order>,
    pub(super) waker: Waker,
    pub(super) is_drained: Arc<AtomicBool>,
}

#[derive(Debug)]
pub(super) enum Order {
    Welcome(Incoming, Admission, Visitor),
    /// Say how things stand, and if the flag is set, list each client and link.
    Report(bool, Sender<Report>),
    Drain,
}

impl Handle {
    pub(crate) fn spawn(
        number: usize,
        settings: &Arc<Settings>,
        routes: &Arc<Routes>,
    ) -> io::Result<Self> {
        let (mut worker, handle) = Worker::new(number, settings, routes)?;
        let cpu = settings.cpus.get(number).copied();
        let thread = thread::Builder::new().name(format!("rdmux-worker-{number}"));
        thread.spawn(move || {
            if let Some(cpu) = cpu {
                let mut set = CpuSet::new();
                set.set(cpu);
                if let Err(error) = sched_setaffinity(None, &set) {
                    tracing::warn!("cannot pin a worker to CPU {cpu}: {error}");
                }
            }
            loop {
                worker.turn();
            }
        })?;
        Ok(handle)
    }

    pub(crate) fn hand_over(
        &self,
        incoming: Incoming,
        transport: &'static str,
        admission: Admission,
    ) {
        let visitor = Visitor {
            _seat: self.seats.take(),
            transport,
            address: incoming.peer().address,
            since: Instant::now(),
        };
        self.send(Order::Welcome(incoming, admission, visitor));
    }

    pub(crate) fn ask(&self, is_detailed: bool) -> Receiver<Report> {
        let (sender, receiver) = mpsc::channel();
        self.send(Order::Report(is_detailed, sender));
        receiver
    }

    /// Has it close each client as soon as that loses nothing.
    pub(crate) fn drain(&self) {
        self.send(Order::Drain);
    }

    /// Whether all its clients and links are closed, and their peers have every byte.
    pub(crate) fn is_drained(&self) -> bool {
        self.is_drained.load(Ordering::Relaxed)
    }

    fn send(&self, order: Order) {
        // The worker lives as long as the process.
        let _ = self.orders.send(order);
        self.waker.wake();
    }
}
