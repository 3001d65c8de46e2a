//! The main thread: it listens, deals clients out to the workers, and brings the process to an end.

mod accept;
mod admission;
mod doorkeeper;
mod listen;
mod pending;
mod reload;
mod start;
mod trial;

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mio::{Events, Interest, Poll, Token, Waker};
use rdmux_transport::{Address, Error};
use rustix::process::Resource;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook_mio::v1_0::Signals;

use crate::discovery::Watchers;
use crate::logging::Log;
use crate::observe::Observer;
use crate::report::Detail;
use crate::routes::Routes;
use crate::settings::Settings;
use crate::worker::Handle;
use accept::{Acceptor, Successor};
use listen::ListenSocket;
use reload::Reloader;
pub(crate) use reload::{Revision, SettingsSource};
pub(crate) use start::raise_limit;

/// How often a stopping process looks whether its workers have finished.
const DRAIN_TICK: Duration = Duration::from_millis(10);

struct Server {
    poll: Poll,
    signals: Signals,
    sockets: Vec<ListenSocket>,
    metrics: Option<ListenSocket>,
    acceptor: Acceptor,
    successors: Receiver<Successor>,
    reloader: Reloader,
    phase: Phase,
    /// A SIGINT or SIGTERM has come. Only a second one cuts the draining short, even if a take-over started it.
    was_signalled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Serving,
    /// It has been told to stop, and serves as usual until this time.
    Lingering(Instant),
    /// It finishes what is in flight, until this time at the latest.
    Draining(Instant),
    Done,
}

pub(crate) fn run(settings: Settings, log: &Log, source: SettingsSource) -> Result<()> {
    raise_limit(Resource::Nofile);
    raise_limit(Resource::Memlock);
    let mut server = Server::start(Arc::new(settings), log, source)?;
    let mut events = Events::with_capacity(16);
    while server.phase != Phase::Done {
        let now = Instant::now();
        let waits = [
            server.advance(now),
            server.accept(),
            Some(log.tick(now) - now),
        ];
        match server
            .poll
            .poll(&mut events, waits.into_iter().flatten().min())
        {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error.into()),
            _ => {}
        }
    }
    log.report();
    let reports = server
        .acceptor
        .observer
        .reports(Detail::Totals)
        .unwrap_or_default();
    let requests: u64 = reports.iter().map(|r| r.counters.requests).sum();
    let work_requests: u64 = reports.iter().map(|r| r.statistics.work_requests).sum();
    let completions: u64 = reports.iter().map(|r| r.statistics.completions).sum();
    tracing::info!(requests, work_requests, completions, "stopped");
    Ok(())
}

impl Server {
    fn start(settings: Arc<Settings>, log: &Log, source: SettingsSource) -> Result<Self> {
        let poll = Poll::new()?;
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
        (poll.registry()).register(&mut signals, listen::TOKEN, Interest::READABLE)?;
        let open = |address: &Address| {
            ListenSocket::open(address, &settings, poll.registry()).map_err(|error| {
                let is_in_use = error.downcast_ref() == Some(&Error::AddressInUse);
                match is_in_use && !settings.take_over {
                    true => anyhow::anyhow!("{error}. To replace another rdmux, use --take-over"),
                    false => error,
                }
                .context(format!("cannot listen on {address}"))
            })
        };
        let mut sockets = settings
            .listen
            .iter()
            .map(open)
            .collect::<Result<Vec<_>>>()?;
        let mut metrics = settings.metrics.as_ref().map(open).transpose()?;
        start::check_no_loop(sockets.iter().map(|it| &it.address), &settings)?;

        let is_inherited = |socket: &ListenSocket| socket.predecessor.is_some();
        let is_successor = sockets.iter().any(is_inherited);
        ensure!(
            is_successor || !metrics.as_ref().is_some_and(is_inherited),
            "the --metrics address is in use by an rdmux with other listeners. Choose another"
        );

        let routes = Routes::new(&settings);
        let workers = (0..settings.threads).map(|number| Handle::spawn(number, &routes));
        let workers = workers
            .collect::<Result<_, _>>()
            .context("cannot start a worker thread")?;
        let watchers = Watchers::start(&routes).context("cannot start a thread")?;
        let mut is_reload_due = false;
        if is_successor {
            ensure!(
                routes.await_first_contact(),
                "cannot reach the server, so the old process has been left to serve"
            );
            ensure!(
                signals
                    .pending()
                    .inspect(|_| is_reload_due = true)
                    .all(|signal| signal == SIGHUP),
                "interrupted, so the old process has been left to serve"
            );
            for socket in sockets.iter_mut().chain(&mut metrics) {
                socket.dismiss_predecessor(&settings);
            }
            tracing::info!("took over from the old process");
        } else if settings.has_fallback() || settings.discovery.is_some() {
            // Until then, a client could only be given an error.
            routes.await_first_contact();
        }
        start::announce(&sockets, metrics.as_ref(), &settings);

        let (sender, successors) = mpsc::channel();
        let observer = Arc::new(Observer::new(routes, workers));
        let reloader = Reloader::start(source, &observer, watchers, &sockets, log)
            .context("cannot start a thread")?;
        if is_reload_due {
            reloader.request();
        }
        let acceptor = Acceptor::new(observer, sender, Waker::new(poll.registry(), Token(1))?)?;
        Ok(Self {
            poll,
            signals,
            sockets,
            metrics,
            acceptor,
            successors,
            reloader,
            phase: Phase::Serving,
            was_signalled: false,
        })
    }

    /// Returns how soon to come back, even with no event.
    fn accept(&mut self) -> Option<Duration> {
        let (acceptor, mut waits) = (&mut self.acceptor, Vec::new());
        let registry = self.poll.registry();
        for socket in &mut self.sockets {
            waits.push(
                match socket.reopen(&acceptor.observer.routes.settings(), registry) {
                    true => acceptor.take_clients(socket),
                    false => Some(accept::RETRY_DELAY),
                },
            );
        }
        waits.extend((self.metrics.iter()).map(|it| acceptor.take_http_callers(it, registry)));
        let all: Vec<_> = self.sockets.iter().chain(&self.metrics).collect();
        waits.extend((all.iter()).map(|it| acceptor.take_control_callers(it, registry)));
        waits.push(acceptor.serve_callers(&all));
        waits.into_iter().flatten().min()
    }

    /// Moves from phase to phase. Returns how soon to come back.
    fn advance(&mut self, now: Instant) -> Option<Duration> {
        let observer = Arc::clone(&self.acceptor.observer);
        for signal in self.signals.pending() {
            self.phase = match (signal, self.phase) {
                (SIGHUP, phase) => {
                    self.reloader.request();
                    phase
                }
                (SIGTERM, Phase::Serving) => {
                    Phase::Lingering(now + observer.routes.settings().shutdown_delay)
                }
                (_, Phase::Serving | Phase::Lingering(_)) => Phase::Lingering(now),
                (_, phase) if !self.was_signalled => phase,
                _ => Phase::Done,
            };
            self.was_signalled |= signal != SIGHUP;
        }
        while let Ok(_successor) = self.successors.try_recv() {
            self.metrics
                .take()
                .into_iter()
                .for_each(|socket| socket.close(self.poll.registry()));
            self.drain(now, "a new process has taken over");
        }
        if self.phase != Phase::Serving {
            observer.note_stopping();
        }
        match self.phase {
            Phase::Serving => return None,
            Phase::Lingering(end) if now < end => return Some(end - now),
            Phase::Lingering(_) => {
                // Accept the connections in the listeners' backlogs, which closing the listeners would reset.
                let is_brief = |wait| wait < accept::RETRY_DELAY;
                while self.accept().is_some_and(is_brief) && is_brief(now.elapsed()) {}
                self.drain(now, "told to stop");
            }
            Phase::Draining(_) if observer.workers.iter().all(Handle::is_drained) => {
                self.phase = Phase::Done;
            }
            Phase::Draining(deadline) if now >= deadline => {
                let clients: usize = observer.workers.iter().map(|w| w.clients()).sum();
                if clients > 0 {
                    tracing::warn!("--shutdown-timeout has passed: closing {clients} busy clients");
                }
                self.phase = Phase::Done;
            }
            Phase::Draining(_) | Phase::Done => {}
        }
        Some(if self.phase == Phase::Done {
            Duration::ZERO
        } else {
            DRAIN_TICK
        })
    }

    fn drain(&mut self, now: Instant, why: &str) {
        if let Phase::Serving | Phase::Lingering(_) = self.phase {
            let observer = &self.acceptor.observer;
            self.sockets
                .drain(..)
                .for_each(|socket| socket.close(self.poll.registry()));
            observer.workers.iter().for_each(Handle::drain);
            self.phase = Phase::Draining(now + observer.routes.settings().shutdown_timeout);
            tracing::info!("{why}: finishing what is in flight");
        }
    }
}
