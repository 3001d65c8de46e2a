//! One thread's event loop. Nothing on the request path is shared with another.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Instant;

use rdmux_transport::{Incoming, Reactor, RingSize, Status, StreamId, Waker};
use slab::Slab;

use crate::admission::{Admission, Seat, Seats};
use crate::buffer::Pool;
use crate::health::Health;
use crate::opening::{Opening, Progress};
use crate::relay::Relay;
use crate::settings::Settings;

const SCRATCH_SIZE: usize = 64 << 10;

/// The tag of the link that is opened at the start, to see whether the upstream is there.
const FIRST_CONTACT: u64 = u64::MAX;

/// The listening thread's end of a worker.
#[derive(Debug)]
pub(crate) struct Handle {
    pub(crate) seats: Seats,
    arrivals: Sender<Arrival>,
    waker: Waker,
}

#[derive(Debug)]
struct Arrival {
    incoming: Incoming,
    admission: Admission,
    seat: Seat,
}

/// What a worker's sessions work with.
#[derive(Debug)]
pub(crate) struct Io {
    pub(crate) reactor: Reactor,
    pub(crate) pool: Pool,
    /// Where every read lands.
    pub(crate) scratch: Box<[u8]>,
    pub(crate) settings: Arc<Settings>,
    pub(crate) health: Arc<Health>,
}

#[derive(Debug)]
struct Worker {
    io: Io,
    /// A session's key is the tag of its streams.
    sessions: Slab<Session>,
    timers: BTreeSet<(Instant, usize)>,
    arrivals: Receiver<Arrival>,
}

#[derive(Debug)]
struct Session {
    stage: Stage,
    deadline: Option<Instant>,
    _seat: Seat,
}

#[derive(Debug)]
enum Stage {
    Opening(Opening),
    Relaying(Relay),
}

impl Handle {
    pub(crate) fn spawn(
        number: usize,
        settings: &Arc<Settings>,
        health: &Arc<Health>,
    ) -> io::Result<Self> {
        let (sender, arrivals) = mpsc::channel();
        let mut reactor = Reactor::new()?;
        let waker = reactor.waker();
        if number == 0 {
            reactor.connect(&settings.upstream, &settings.options, FIRST_CONTACT);
        }
        let worker = Worker {
            io: Io {
                reactor,
                pool: Pool::new(settings.max_total_buffer / settings.threads),
                scratch: vec![0; SCRATCH_SIZE].into(),
                settings: Arc::clone(settings),
                health: Arc::clone(health),
            },
            sessions: Slab::new(),
            timers: BTreeSet::new(),
            arrivals,
        };
        let thread = thread::Builder::new().name(format!("rdmux-worker-{number}"));
        thread.spawn(move || worker.run())?;
        Ok(Self {
            seats: Seats::default(),
            arrivals: sender,
            waker,
        })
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
    fn run(mut self) {
        let mut events = Vec::new();
        loop {
            let now = self.io.reactor.now();
            let timeout = (self.timers.first()).map(|(at, _)| at.saturating_duration_since(now));
            (self.io.reactor.poll(&mut events, timeout))
                .expect("epoll fails only if it is misused");
            for event in &events {
                match event.tag {
                    FIRST_CONTACT => self.io.report_first_contact(event.stream),
                    key => self.serve(key as usize),
                }
            }
            while let Some(&(at, key)) = self.timers.first()
                && at <= self.io.reactor.now()
            {
                self.serve(key);
            }
            while let Ok(arrival) = self.arrivals.try_recv() {
                self.welcome(arrival);
            }
        }
    }

    fn welcome(&mut self, arrival: Arrival) {
        let key = self.sessions.vacant_key();
        let mut options = self.io.settings.options.clone();
        if let Admission::Refused(_) = arrival.admission {
            options.ring_size = RingSize::MIN;
        }
        let client = (self.io.reactor).accept(arrival.incoming, &options, key as u64);
        self.sessions.insert(Session {
            stage: Stage::Opening(Opening::new(client, arrival.admission)),
            deadline: None,
            _seat: arrival.seat,
        });
        self.serve(key);
    }

    fn serve(&mut self, key: usize) {
        let Some(session) = self.sessions.get_mut(key) else {
            return;
        };
        let (goes_on, deadline) = loop {
            match &mut session.stage {
                Stage::Opening(opening) => match opening.run(key as u64, &mut self.io) {
                    Progress::Pending => break (true, opening.deadline()),
                    Progress::Open(relay) => session.stage = Stage::Relaying(relay),
                    Progress::Failed => break (false, None),
                },
                Stage::Relaying(relay) => break (relay.run(&mut self.io), relay.deadline()),
            }
        };
        let deadline = deadline.filter(|_| goes_on);
        if deadline != session.deadline {
            if let Some(old) = std::mem::replace(&mut session.deadline, deadline) {
                self.timers.remove(&(old, key));
            }
            self.timers.extend(deadline.map(|at| (at, key)));
        }
        if !goes_on {
            self.sessions.remove(key);
        }
    }
}

impl Io {
    /// Gives a client that has been sent nothing else its last word.
    pub(crate) fn write_error(&mut self, client: StreamId, message: &str) {
        let line = format!("-{}\r\n", message.replace(['\r', '\n'], " "));
        // An empty socket or ring has room for it, and a client that has left needs no reason.
        let _ = self.reactor.stream(client).write(line.as_bytes());
    }

    fn report_first_contact(&mut self, link: StreamId) {
        match self.reactor.status(link) {
            Status::Connecting => return,
            Status::Failed(error) => drop(self.health.report_failure(error)),
            _ => self.health.report_success(),
        }
        self.reactor.close(link);
    }
}
