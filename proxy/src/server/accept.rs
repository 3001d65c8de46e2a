//! Accepting connections. Clients go to the workers. A *caller* is a connection to `--metrics` or to a control socket,
//! and is answered on a thread of its own.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;
use std::{mem, thread};

use mio::Registry;
use rdmux_channel::{OFFER, Offer};
use rdmux_engine::Admission;
use rdmux_transport::{Address, Incoming, Listener};
use rustix::net::{RecvFlags, SocketFlags, accept_with, recv};
use rustix::process::{Resource, getrlimit};

use super::admission;
use super::doorkeeper::Doorkeeper;
use super::listen::ListenSocket;
use super::pending::PendingCallers;
use crate::control;
use crate::observe::{Observer, http};
use crate::permit::{Permit, Permits};
use crate::upstream::is_shortage;
use crate::worker::Handle;

/// How long to wait after a failure to accept, such as having no descriptor to spare.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(100);

/// How many connections one listener gives before the others, and signals, get a turn.
const ACCEPTS_PER_TURN: usize = 256;

/// While this many new clients wait for the server, others stay in the listener's backlog, as they would
/// at a server that has stalled. The count is looked at again after the pause.
const MAX_NEWCOMERS: usize = 512;
const NEWCOMER_PAUSE: Duration = Duration::from_millis(1);

/// How many clients beyond the limit may be waiting to be told so. Any more are just dropped.
const MAX_REFUSALS: usize = 128;

/// How many callers of one kind are served at once, each on a thread. Any more wait.
const MAX_CALLERS: usize = 64;

/// How many descriptors are held in reserve, so that health checks still pass and new clients are told why they are
/// turned away, when links have used up the rest.
const RESERVED_DESCRIPTORS: usize = 8;
/// No client is taken with fewer descriptors than this to spare. It may need them for its rings and its link.
const SPARE_DESCRIPTORS: u64 = 12;
const NO_DESCRIPTORS: &str =
    "ERR rdmux has run out of file descriptors, and takes no new client. Raise its `ulimit -n`";

/// In Redis's words, which some clients look for.
const TOO_MANY_CLIENTS: &str = "ERR max number of clients reached";

/// Accepts from the listeners. Where a method returns a duration, connections may still be waiting, and it must be
/// called again that soon.
#[derive(Debug)]
pub(super) struct Acceptor {
    pub(super) observer: Arc<Observer>,
    doorkeeper: Doorkeeper,
    successors: Sender<Successor>,
    waker: Arc<mio::Waker>,
    http_pending: PendingCallers<()>,
    /// With the address whose control socket each came to.
    control_pending: PendingCallers<Address>,
    http_callers: Permits,
    control_callers: Permits,
    reserve: Vec<File>,
}

/// A process that has taken over. Dropping this tells it that we listen no more.
#[derive(Debug)]
pub(super) struct Successor {
    _stream: UnixStream,
    _loan: Option<Permit>,
}

impl Acceptor {
    pub(super) fn new(
        observer: Arc<Observer>,
        successors: Sender<Successor>,
        waker: mio::Waker,
    ) -> io::Result<Self> {
        Ok(Self {
            doorkeeper: Doorkeeper::start(Arc::clone(&observer))?,
            observer,
            successors,
            waker: Arc::new(waker),
            http_pending: PendingCallers::new(http::is_whole_request),
            // A request to a control socket is one byte long.
            control_pending: PendingCallers::new(|_| true),
            http_callers: Permits::default(),
            control_callers: Permits::default(),
            reserve: Vec::new(),
        })
    }

    pub(super) fn take_clients(&mut self, socket: &mut ListenSocket) -> Option<Duration> {
        let missing = RESERVED_DESCRIPTORS - self.reserve.len();
        (self.reserve).extend((0..missing).map_while(|_| File::open("/").ok()));
        for _ in 0..ACCEPTS_PER_TURN {
            let workers = self.observer.workers.iter();
            if workers.map(Handle::newcomers).sum::<usize>() >= MAX_NEWCOMERS {
                return Some(NEWCOMER_PAUSE);
            }
            match socket.listener.as_mut()?.accept() {
                Ok(Some(incoming)) => self.assign_to_worker(incoming, socket.address.transport()),
                Ok(None) => {
                    socket.last_error = None;
                    return None;
                }
                // The client is better told than left in the backlog.
                Err(error) if is_shortage(&error) && !mem::take(&mut self.reserve).is_empty() => {}
                Err(error) => {
                    socket.handle_accept_failure(&error);
                    return Some(RETRY_DELAY);
                }
            }
        }
        Some(Duration::ZERO)
    }

    fn assign_to_worker(&self, incoming: Incoming, transport: &'static str) {
        let (workers, settings) = (&self.observer.workers, self.observer.routes.settings());
        let clients: usize = workers.iter().map(|worker| worker.clients()).sum();
        let admission = match clients.checked_sub(settings.max_clients) {
            None if !self.observer.routes.is_located()
                && self.observer.pause.time_left().is_none() =>
            {
                Admission::Unavailable
            }
            None if is_short_of_descriptors() => Admission::Refused(NO_DESCRIPTORS),
            None => {
                let destination = self.observer.routes.current();
                match admission::of(&incoming, destination.address(), &settings) {
                    Some(admission) => admission,
                    None => return self.doorkeeper.pass(incoming, transport, &self.observer),
                }
            }
            Some(..MAX_REFUSALS) => Admission::Refused(TOO_MANY_CLIENTS),
            Some(_) => return,
        };
        self.observer.assign(incoming, transport, admission);
    }

    pub(super) fn take_http_callers(
        &mut self,
        socket: &ListenSocket,
        registry: &Registry,
    ) -> Option<Duration> {
        let listener = socket.listener.as_ref().and_then(Listener::socket)?;
        self.take_callers(listener, |this, caller| {
            this.http_pending.admit(caller, (), registry)
        })
    }

    pub(super) fn take_control_callers(
        &mut self,
        socket: &ListenSocket,
        registry: &Registry,
    ) -> Option<Duration> {
        self.take_callers(socket.control.as_ref()?.as_fd(), |this, caller| {
            (this.control_pending).admit(caller, socket.address.clone(), registry)
        })
    }

    fn take_callers(
        &mut self,
        listener: BorrowedFd<'_>,
        admit: impl Fn(&mut Self, OwnedFd) -> io::Result<()>,
    ) -> Option<Duration> {
        for _ in 0..MAX_CALLERS {
            let caller = accept_with(listener, SocketFlags::CLOEXEC).map_err(io::Error::from);
            match caller.and_then(|caller| admit(self, caller)) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(_) if self.free_descriptors() => {}
                // Accepting clients fails for the same reason, and logs it.
                Err(_) => return Some(RETRY_DELAY),
            }
        }
        Some(Duration::ZERO)
    }

    /// Returns whether there were any to free.
    fn free_descriptors(&mut self) -> bool {
        !mem::take(&mut self.reserve).is_empty()
            || self.http_pending.make_room()
            || self.control_pending.make_room()
    }

    /// Gives a thread to each caller whose request has come. `sockets` are those that are still open.
    pub(super) fn serve_callers(&mut self, sockets: &[&ListenSocket]) -> Option<Duration> {
        let room = |callers: &Permits| MAX_CALLERS.saturating_sub(callers.taken());
        let (http_room, control_room) = (room(&self.http_callers), room(&self.control_callers));
        let http = self.http_pending.take_ready(http_room);
        let control = self.control_pending.take_ready(control_room);
        // Nothing wakes the loop when a thread ends.
        let is_crowded = http.len() == http_room || control.len() == control_room;
        let has_more = control_room > 0 && control.len() == control_room;
        for (caller, ()) in http {
            let observer = Arc::clone(&self.observer);
            spawn(&self.http_callers, move || {
                http::serve(caller.into(), &observer)
            });
        }
        for (caller, address) in control {
            let mut request = [0];
            if recv(&caller, &mut request, RecvFlags::PEEK | RecvFlags::DONTWAIT).is_ok()
                && request == [OFFER]
            {
                self.pass_on_offer(caller);
                continue;
            }
            let socket = sockets.iter().find(|socket| socket.address == address);
            self.serve_control_caller(caller.into(), socket.copied());
        }
        let waits = [self.http_pending.timeout(), self.control_pending.timeout()];
        let wait = waits.into_iter().flatten().min()?;
        Some(match (has_more, is_crowded) {
            (true, _) => Duration::ZERO,
            (_, true) => wait.min(RETRY_DELAY),
            _ => wait,
        })
    }

    /// Gives an offer of shared memory to every worker, since only the one that has the client can recognise it.
    fn pass_on_offer(&self, caller: OwnedFd) {
        let observer = Arc::clone(&self.observer);
        spawn(&self.control_callers, move || {
            let limit = observer.routes.settings().max_upgraded_clients;
            Offer::serve(caller, limit, |offer| {
                let offer = Arc::new(offer);
                (observer.workers.iter()).for_each(|it| it.offer_upgrade(Arc::clone(&offer)));
            });
            Ok(())
        });
    }

    fn serve_control_caller(&mut self, caller: UnixStream, socket: Option<&ListenSocket>) {
        // The copies are needed only for a take-over. If they cannot be made, the new process reports that.
        let descriptors = loop {
            match socket.map(ListenSocket::sockets) {
                Some(Err(_)) if self.free_descriptors() => {}
                copies => break copies.and_then(Result::ok).unwrap_or_default(),
            }
        };
        let loans = socket.map(|socket| socket.loans.clone());
        let (observer, waker) = (Arc::clone(&self.observer), Arc::clone(&self.waker));
        let successors = self.successors.clone();
        spawn(&self.control_callers, move || {
            let mut _loan = None;
            let lend = || _loan = loans.map(|loans| loans.take());
            if let Some(_stream) = control::serve(caller, descriptors, &observer, lend)? {
                // The receiver lives as long as the process.
                let _ = successors.send(Successor { _stream, _loan });
                waker.wake()?;
            }
            Ok(())
        });
    }
}

/// A new descriptor has the lowest number that is free, so one near the limit shows that few are.
fn is_short_of_descriptors() -> bool {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let lowest = File::open("/").map_or(u64::MAX, |it| it.as_raw_fd() as u64);
    let is_short = lowest >= limit.saturating_sub(SPARE_DESCRIPTORS);
    if is_short {
        tracing::error!("turning clients away, for want of file descriptors. Raise `ulimit -n`");
    }
    is_short
}

/// Answers a caller on a new thread. The job's error is dropped, since a caller that leaves or is slow harms only
/// itself.
fn spawn(callers: &Permits, job: impl FnOnce() -> io::Result<()> + Send + 'static) {
    let (permit, thread) = (callers.take(), thread::Builder::new());
    let run = move || drop((job(), permit));
    if let Err(error) = thread.name("rdmux-caller".into()).spawn(run) {
        tracing::error!("cannot start a thread to answer a caller: {error}. See `ulimit -u`");
    }
}
