//! One thread's event loop. Nothing on the request path is shared with another.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Instant;

use rdmux_transport::{Event, Incoming, Reactor, RingSize, Waker};
use rustix::thread::{CpuSet, sched_setaffinity};
use slab::Slab;

use crate::admission::{Admission, Seat, Seats};
use crate::buffer::Pool;
use crate::io::{Io, SCRATCH_SIZE, Tag};
use crate::opening::{Opening, Progress};
use crate::relay::Relay;
use crate::settings::Settings;
use crate::sharing::Sharing;

/// The listening thread's end of a worker.
#[derive(Debug)]
pub(crate) struct Handle {
    pub(crate) seats: Seats,
    pub(crate) counters: Arc<Counters>,
    arrivals: Sender<Arrival>,
    waker: Waker,
}

/// What a worker has done. Only it writes them.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Counters {
    pub(crate) work_requests: AtomicU64,
    pub(crate) completions: AtomicU64,
}

#[derive(Debug)]
struct Arrival {
    incoming: Incoming,
    admission: Admission,
    seat: Seat,
}

#[derive(Debug)]
struct Worker {
    /// The clients that share links. It holds the [`Io`] for the sessions too.
    sharing: Sharing,
    /// The clients that are being admitted, or have a link of their own.
    sessions: Slab<Session>,
    timers: BTreeSet<(Instant, usize)>,
    arrivals: Receiver<Arrival>,
    events: Vec<Event>,
    counters: Arc<Counters>,
}

#[derive(Debug)]
struct Session {
    stage: Stage,
    deadline: Option<Instant>,
    seat: Seat,
    /// A pinned client's link still counts against the limit.
    _link_seat: Option<Seat>,
}

#[derive(Debug)]
enum Stage {
    Opening(Opening),
    Relaying(Relay),
}

impl Handle {
    pub(crate) fn spawn(number: usize, settings: &Arc<Settings>) -> io::Result<Self> {
        let (mut worker, handle) = Worker::new(number, settings)?;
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

    pub(crate) fn hand_over(&self, incoming: Incoming, admission: Admission) {
        let seat = self.seats.take();
        // The worker lives as long as the process.
        let _ = self.arrivals.send(Arrival {
            incoming,
            admission,
            seat,
        });
        self.waker.wake();
    }
}

impl Worker {
    fn new(number: usize, settings: &Arc<Settings>) -> io::Result<(Self, Handle)> {
        let (sender, arrivals) = mpsc::channel();
        let mut reactor = Reactor::new()?;
        reactor.set_polling(settings.polling);
        let handle = Handle {
            seats: Seats::default(),
            counters: Arc::default(),
            arrivals: sender,
            waker: reactor.waker(),
        };
        let mut io = Io {
            reactor,
            pool: Pool::new(settings.share_of(settings.max_total_buffer)),
            scratch: vec![0; SCRATCH_SIZE].into(),
            settings: Arc::clone(settings),
            number,
        };
        if number == 0 {
            io.connect(&settings.upstream, Tag::FirstContact);
        }
        let worker = Self {
            sharing: Sharing::new(io),
            sessions: Slab::new(),
            timers: BTreeSet::new(),
            arrivals,
            events: Vec::new(),
            counters: Arc::clone(&handle.counters),
        };
        Ok((worker, handle))
    }

    fn turn(&mut self) {
        let mut events = std::mem::take(&mut self.events);
        let next_timer = self.timers.first().map(|&(at, _)| at);
        let deadline = next_timer.into_iter().chain(self.sharing.deadline()).min();
        let reactor = &mut self.sharing.io.reactor;
        let timeout = deadline.map(|at| at.saturating_duration_since(reactor.now()));
        (reactor.poll(&mut events, timeout)).expect("epoll fails only if it is misused");
        for event in &events {
            match event.tag.into() {
                Tag::Session(key) => self.serve(key),
                Tag::Client(key) => self.sharing.handle_client_event(key),
                Tag::Link(key) => self.sharing.handle_link_event(key),
                Tag::FirstContact => self.sharing.io.report_first_contact(event.stream),
            }
        }
        while let Some(&(at, key)) = self.timers.first()
            && at <= self.sharing.io.reactor.now()
        {
            self.serve(key);
        }
        while let Ok(arrival) = self.arrivals.try_recv() {
            self.welcome(arrival);
        }
        self.sharing.finish_turn();
        while let Some(pinned) = self.sharing.pinned.pop() {
            let tag = Tag::Session(self.sessions.vacant_key()).into();
            for stream in pinned.relay.streams() {
                self.sharing.io.reactor.set_tag(stream, tag);
            }
            self.start(
                Stage::Relaying(pinned.relay),
                pinned.client_seat,
                Some(pinned.link_seat),
            );
        }

        self.events = events;
        let statistics = self.sharing.io.reactor.statistics();
        (self.counters.work_requests).store(statistics.work_requests, Ordering::Relaxed);
        (self.counters.completions).store(statistics.completions, Ordering::Relaxed);
    }

    fn welcome(&mut self, arrival: Arrival) {
        let (io, tag) = (
            &mut self.sharing.io,
            Tag::Session(self.sessions.vacant_key()),
        );
        let mut options = io.options(&io.settings.upstream);
        if let Admission::Refused(_) = arrival.admission {
            options.ring_size = RingSize::MIN;
        }
        let client = io.reactor.accept(arrival.incoming, &options, tag.into());
        let opening = Opening::new(client, arrival.admission);
        self.start(Stage::Opening(opening), arrival.seat, None);
    }

    fn start(&mut self, stage: Stage, seat: Seat, _link_seat: Option<Seat>) {
        let key = self.sessions.insert(Session {
            stage,
            deadline: None,
            seat,
            _link_seat,
        });
        self.serve(key);
    }

    fn serve(&mut self, key: usize) {
        let (Some(session), io) = (self.sessions.get_mut(key), &mut self.sharing.io) else {
            return;
        };
        let deadline = match &mut session.stage {
            Stage::Relaying(relay) => relay.run(io).then(|| relay.deadline()),
            Stage::Opening(opening) => match opening.run(Tag::Session(key), io) {
                Progress::Pending => Some(opening.deadline()),
                Progress::Failed => None,
                Progress::Open(relay) => {
                    session.stage = Stage::Relaying(relay);
                    return self.serve(key);
                }
                Progress::Share(client, admission) => {
                    let seat = self.sessions.remove(key).seat;
                    return self.sharing.adopt(client, admission, seat);
                }
            },
        };
        let old = std::mem::replace(&mut session.deadline, deadline.flatten());
        if old != session.deadline {
            if let Some(old) = old {
                self.timers.remove(&(old, key));
            }
            self.timers.extend(session.deadline.map(|at| (at, key)));
        }
        if deadline.is_none() {
            self.sessions.remove(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use rdmux_testkit::{Client, Server};
    use rdmux_transport::Listener;

    use super::*;

    fn listen(url: &str) -> Listener {
        Listener::bind(&url.parse().unwrap(), 0o600).unwrap()
    }

    fn accept(listener: &mut Listener, handle: &Handle) {
        if let Some(incoming) = listener.accept().unwrap() {
            handle.hand_over(incoming, Admission::Granted);
        }
    }

    /// Runs a proxy and a gateway on this thread, where allocations are counted.
    #[test]
    fn an_ordinary_request_allocates_nothing() {
        let (server, folder) = (Server::redis(&[]), tempfile::tempdir().unwrap());
        let ring = format!("shm://{}/ring", folder.path().display());
        let mut listeners = [listen(":0"), listen(&ring)];
        let mut workers =
            [("shared", &ring), ("dedicated", &server.url())].map(|(mode, upstream)| {
                let settings =
                    crate::cli::parse(&["proxy", "--mode", mode, "--upstream", upstream]);
                Worker::new(1, &Arc::new(settings)).unwrap()
            });
        let url = listeners[0].address().to_string();
        let (is_warm, is_done) = (AtomicBool::new(false), AtomicBool::new(false));
        let mut turn = || {
            for ((worker, handle), listener) in workers.iter_mut().zip(&mut listeners) {
                accept(listener, handle);
                handle.waker.wake();
                worker.turn();
            }
        };
        thread::scope(|scope| {
            let load = scope.spawn(|| {
                let mut client = Client::connect(&url);
                for round in 0..2000 {
                    let replies = client.call("SET k value; GET k; DEL k");
                    assert_eq!(replies, "+OK\r\n$5\r\nvalue\r\n:1\r\n");
                    is_warm.store(round >= 500, Ordering::Relaxed);
                }
                is_done.store(true, Ordering::Relaxed);
                client
            });
            while !is_warm.load(Ordering::Relaxed) && !load.is_finished() {
                turn();
            }
            let counted = allocation_counter::measure(|| {
                while !load.is_finished() {
                    turn();
                }
            });
            assert!(is_done.load(Ordering::Relaxed));
            assert_eq!(counted.count_total, 0);
        });
    }
}
