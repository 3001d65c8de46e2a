//! Taking in clients for the workers, and callers who have a question.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread;
use std::time::Duration;

use rdmux_transport::{Incoming, Listener};
use rustix::net::{SocketFlags, accept_with};

use super::control;
use super::door::Door;
use crate::admission::{Admission, Seat, Seats, TOO_MANY_CLIENTS};
use crate::observe::{Observer, http};

/// How long to wait after a failure to accept, such as having no descriptor to spare.
pub(super) const RETRY: Duration = Duration::from_millis(100);

/// How many connections one listener gives before the others, and signals, get a turn.
const ACCEPTS_PER_TURN: usize = 256;

/// How many clients beyond the limit may be waiting to be told so. Any more are just dropped.
const MAX_REFUSALS: usize = 128;

/// How many callers of one kind are served at once, each on a thread. Any more are dropped.
const MAX_CALLERS: usize = 64;

/// How many descriptors are kept from clients, so that health checks pass when they have the rest.
const RESERVE: usize = 4;

const NOT_LOCATED: &str = "ERR rdmux has yet to learn where the servers are; see its log";

/// Its methods return how soon to come back, if connections may still be waiting.
#[derive(Debug)]
pub(super) struct Acceptor {
    pub(super) observer: Arc<Observer>,
    pub(super) successors: Sender<Successor>,
    pub(super) waker: Arc<mio::Waker>,
    pub(super) http_callers: Seats,
    pub(super) control_callers: Seats,
    pub(super) reserve: RefCell<Vec<File>>,
}

/// A process that has taken over. Dropping this tells it that we listen no more.
#[derive(Debug)]
pub(super) struct Successor {
    _stream: UnixStream,
    _loan: Option<Seat>,
}

impl Acceptor {
    pub(super) fn take_clients(&self, door: &mut Door) -> Option<Duration> {
        let mut reserve = self.reserve.borrow_mut();
        let missing = RESERVE - reserve.len();
        reserve.extend((0..missing).map_while(|_| File::open("/").ok()));
        for _ in 0..ACCEPTS_PER_TURN {
            match door.listener.as_mut()?.accept() {
                Ok(Some(incoming)) => self.deal(incoming, door.address.transport()),
                Ok(None) => {
                    door.last_error = None;
                    return None;
                }
                Err(error) => {
                    door.handle_accept_failure(&error);
                    return Some(RETRY);
                }
            }
        }
        Some(Duration::ZERO)
    }

    fn deal(&self, incoming: Incoming, transport: &'static str) {
        let Observer {
            workers, settings, ..
        } = &*self.observer;
        let clients: usize = workers.iter().map(|worker| worker.seats.taken()).sum();
        let admission = match clients.checked_sub(settings.max_clients) {
            None if !self.observer.routes.is_located() => Admission::Refused(NOT_LOCATED),
            None => Admission::of(incoming.peer(), &settings.allow),
            Some(..MAX_REFUSALS) => Admission::Refused(TOO_MANY_CLIENTS),
            Some(_) => return,
        };
        if let Some(worker) = workers.iter().min_by_key(|worker| worker.seats.taken()) {
            worker.hand_over(incoming, transport, admission);
        }
    }

    pub(super) fn take_http_callers(&self, door: &mut Door) -> Option<Duration> {
        self.take_callers(door, &self.http_callers, |door| {
            let socket = door.listener.as_ref().and_then(Listener::socket);
            let stream = accept_with(socket.ok_or(ErrorKind::WouldBlock)?, SocketFlags::CLOEXEC)?;
            let observer = Arc::clone(&self.observer);
            Ok(move || http::serve(TcpStream::from(stream), &observer))
        })
    }

    pub(super) fn take_control_callers(&self, door: &mut Door) -> Option<Duration> {
        self.take_callers(door, &self.control_callers, |door| {
            let (stream, _) = door
                .control
                .as_ref()
                .ok_or(ErrorKind::WouldBlock)?
                .accept()?;
            let (sockets, loans) = (door.sockets()?, door.loans.clone());
            let (observer, waker) = (Arc::clone(&self.observer), Arc::clone(&self.waker));
            let successors = self.successors.clone();
            Ok(move || {
                let mut _loan = None;
                let lend = || _loan = Some(loans.take());
                if let Some(_stream) = control::serve(stream, sockets, &observer, lend)? {
                    // The receiver lives as long as the process.
                    let _ = successors.send(Successor { _stream, _loan });
                    waker.wake()?;
                }
                Ok(())
            })
        })
    }

    fn take_callers<Job: FnOnce() -> io::Result<()> + Send + 'static>(
        &self,
        door: &mut Door,
        callers: &Seats,
        accept: impl Fn(&Door) -> io::Result<Job>,
    ) -> Option<Duration> {
        for _ in 0..MAX_CALLERS {
            let started = accept(door).and_then(|job| {
                if callers.taken() < MAX_CALLERS {
                    let seat = callers.take();
                    // A caller that leaves or dawdles harms only itself.
                    let run = move || drop((job(), seat));
                    thread::Builder::new()
                        .name("rdmux-caller".into())
                        .spawn(run)?;
                }
                Ok(())
            });
            match started {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(_) if !self.reserve.take().is_empty() => {}
                // The door's clients meet the same shortage, and that is logged.
                Err(_) => return Some(RETRY),
            }
        }
        Some(Duration::ZERO)
    }
}
