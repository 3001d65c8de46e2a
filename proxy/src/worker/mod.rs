//! One thread's event loop. Nothing on the request path is shared with another.

mod handle;

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use rdmux_transport::{Event, Incoming, RingSize};
use slab::Slab;

use crate::admission::{Admission, Seat, Seats, Visitor};
use crate::io::{Io, Tag};
use crate::observe::{PinReason, Report, Use};
use crate::opening::{Opening, Progress};
use crate::relay::Relay;
use crate::settings::Settings;
use crate::sharing::Sharing;
use crate::upstream::Routes;
pub(crate) use handle::Handle;
use handle::Order;

/// How often a stopping process looks for more that it can close.
pub(crate) const DRAIN_TICK: Duration = Duration::from_millis(10);

#[derive(Debug)]
struct Worker {
    /// The clients that share links. It holds the [`Io`] for the sessions too.
    sharing: Sharing,
    /// The clients that are being admitted, or have a link of their own.
    sessions: Slab<Session>,
    timers: BTreeSet<(Instant, usize)>,
    orders: Receiver<Order>,
    events: Vec<Event>,
    started_at: Instant,
    /// The count of breaks in the route that the sessions have been brought up to.
    breaks: u64,
    /// Set once the process is stopping.
    next_drain: Option<Instant>,
    is_drained: Arc<AtomicBool>,
}

#[derive(Debug)]
struct Session {
    stage: Stage,
    deadline: Option<Instant>,
    visitor: Visitor,
    /// A pinned client's link still counts against the limit.
    pin: Option<(PinReason, Seat)>,
}

#[derive(Debug)]
enum Stage {
    Opening(Opening),
    Relaying(Box<Relay>),
}

impl Worker {
    fn new(
        number: usize,
        settings: &Arc<Settings>,
        routes: &Arc<Routes>,
    ) -> io::Result<(Self, Handle)> {
        let (sender, orders) = mpsc::channel();
        let io = Io::new(number, settings, routes)?;
        let handle = Handle {
            seats: Seats::default(),
            orders: sender,
            waker: io.reactor.waker(),
            is_drained: Arc::default(),
        };
        let worker = Self {
            started_at: io.reactor.now(),
            breaks: 0,
            sharing: Sharing::new(io),
            sessions: Slab::new(),
            timers: BTreeSet::new(),
            orders,
            events: Vec::new(),
            next_drain: None,
            is_drained: Arc::clone(&handle.is_drained),
        };
        Ok((worker, handle))
    }

    fn turn(&mut self) {
        let mut events = std::mem::take(&mut self.events);
        let next_timer = self.timers.first().map(|&(at, _)| at);
        let deadlines = [next_timer, self.sharing.deadline(), self.next_drain];
        let io = &mut self.sharing.io;
        let timeout = (deadlines.into_iter().flatten().min())
            .map(|at| at.saturating_duration_since(io.reactor.now()));
        (io.reactor.poll(&mut events, timeout)).expect("epoll fails only if it is misused");
        let now = io.reactor.now();
        io.clock = (now - self.started_at).as_micros() as u64;
        self.sharing.follow_route();
        if self.breaks != self.sharing.io.destination.breaks {
            self.leave_old_primary();
        }
        for event in &events {
            match event.tag.into() {
                Tag::Session(key) => self.serve(key),
                Tag::Client(key) => self.sharing.handle_client_event(key),
                Tag::Link(key) => self.sharing.handle_link_event(key),
            }
        }
        self.events = events;
        while let Some(&(at, key)) = self.timers.first()
            && at <= now
        {
            self.serve(key);
        }
        self.sharing.finish_turn();
        while let Some(pinned) = self.sharing.pinned.pop() {
            let tag = Tag::Session(self.sessions.vacant_key()).into();
            for stream in pinned.relay.streams() {
                self.sharing.io.reactor.set_tag(stream, tag);
            }
            let pin = Some((pinned.reason, pinned.link_seat));
            self.start(Stage::Relaying(pinned.relay), pinned.visitor, pin);
        }
        while let Ok(order) = self.orders.try_recv() {
            match order {
                Order::Welcome(incoming, admission, visitor) => {
                    self.welcome(incoming, admission, visitor)
                }
                // Whoever asked may have stopped waiting.
                Order::Report(is_detailed, sender) => drop(sender.send(self.report(is_detailed))),
                Order::Drain => self.next_drain = Some(now),
            }
        }
        if self.next_drain.is_some_and(|at| at <= now) {
            self.drain(now);
        }
    }

    fn welcome(&mut self, incoming: Incoming, admission: Admission, visitor: Visitor) {
        let (io, tag) = (
            &mut self.sharing.io,
            Tag::Session(self.sessions.vacant_key()),
        );
        io.counters.connections += 1;
        let options = io.options(match admission {
            Admission::Refused(_) => RingSize::MIN,
            _ => io.settings.link.ring_size,
        });
        let client = io.reactor.accept(incoming, &options, tag.into());
        self.start(
            Stage::Opening(Opening::new(client, admission)),
            visitor,
            None,
        );
    }

    fn start(&mut self, stage: Stage, visitor: Visitor, pin: Option<(PinReason, Seat)>) {
        let key = self.sessions.insert(Session {
            stage,
            deadline: None,
            visitor,
            pin,
        });
        self.serve(key);
    }

    /// After a failover, a link to the old primary would read stale data and lose writes.
    fn leave_old_primary(&mut self) {
        let io = &self.sharing.io;
        self.breaks = io.destination.breaks;
        let (route, is_failover) = (
            Arc::clone(&io.destination.route),
            io.settings.discovery.is_some(),
        );
        for key in (0..self.sessions.capacity()).filter(|_| is_failover) {
            if let Some(Stage::Relaying(relay)) =
                self.sessions.get_mut(key).map(|session| &mut session.stage)
                && !Arc::ptr_eq(&relay.route, &route)
            {
                relay.cut_off();
                self.serve(key);
            }
        }
    }

    fn drain(&mut self, now: Instant) {
        self.next_drain = Some(now + DRAIN_TICK);
        self.sharing.drain();
        for key in 0..self.sessions.capacity() {
            if let Some(Session {
                stage: Stage::Relaying(relay),
                visitor,
                ..
            }) = self.sessions.get_mut(key)
                && visitor.may_be_sent_away(now)
                && relay.wind_down()
            {
                self.serve(key);
            }
        }
        let is_drained = self.sharing.io.reactor.has_delivered();
        self.is_drained.store(is_drained, Ordering::Relaxed);
    }

    fn report(&mut self, is_detailed: bool) -> Report {
        let mut report = Report::new(&self.sharing.io, is_detailed);
        self.sharing.fill(&mut report);
        let io = &mut self.sharing.io;
        for (
            _,
            Session {
                stage,
                visitor,
                pin,
                ..
            },
        ) in &self.sessions
        {
            match stage {
                Stage::Opening(opening) => {
                    report.add_client(io, opening.client, visitor, None);
                }
                Stage::Relaying(relay) => {
                    let [client, link] = relay.streams();
                    let usage = if pin.is_some() {
                        Use::Pinned
                    } else {
                        Use::Dedicated
                    };
                    report.add_link(io, link, &relay.route, usage);
                    if let Some(view) = report.add_client(io, client, visitor, Some(link)) {
                        view.in_flight = relay.in_flight();
                        view.pinned_for = pin.as_ref().map(|(reason, _)| reason.name().into());
                    }
                }
            }
        }
        report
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
                    let visitor = self.sessions.remove(key).visitor;
                    return self.sharing.adopt(client, admission, visitor);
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
    use std::thread;

    use rdmux_testkit::{Client, Server};
    use rdmux_transport::Listener;

    use super::*;

    fn listen(url: &str) -> Listener {
        Listener::bind(&url.parse().unwrap(), 0o600).unwrap()
    }

    fn accept(listener: &mut Listener, handle: &Handle) {
        if let Some(incoming) = listener.accept().unwrap() {
            handle.hand_over(incoming, "tcp", Admission::Granted);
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
                let flags = ["--mode", mode, "--upstream", upstream];
                let settings = Arc::new(crate::cli::proxy_settings(&flags));
                Worker::new(0, &settings, &Routes::new(&settings)).unwrap()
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
