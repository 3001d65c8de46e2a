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

use rdmux_engine::Admission;
use rdmux_transport::{Incoming, Listener};
use rustix::net::{SocketFlags, accept_with};

use super::admission;
use super::listen::ListenSocket;
use crate::control;
use crate::observe::{Observer, http};
use crate::permit::{Permit, Permits};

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

/// In Redis's words, which some clients look for.
const TOO_MANY_CLIENTS: &str = "ERR max number of clients reached";

const NOT_LOCATED: &str = "ERR rdmux has yet to learn where the servers are; see its log";

/// Its methods return how soon to come back, if connections may still be waiting.
#[derive(Debug)]
pub(super) struct Acceptor {
    pub(super) observer: Arc<Observer>,
    pub(super) successors: Sender<Successor>,
    pub(super) waker: Arc<mio::Waker>,
    pub(super) http_callers: Permits,
    pub(super) control_callers: Permits,
    pub(super) reserve: RefCell<Vec<File>>,
}

/// A process that has taken over. Dropping this tells it that we listen no more.
#[derive(Debug)]
pub(super) struct Successor {
    _stream: UnixStream,
    _loan: Option<Permit>,
}

impl Acceptor {
    pub(super) fn take_clients(&self, socket: &mut ListenSocket) -> Option<Duration> {
        let mut reserve = self.reserve.borrow_mut();
        let missing = RESERVE - reserve.len();
        reserve.extend((0..missing).map_while(|_| File::open("/").ok()));
        for _ in 0..ACCEPTS_PER_TURN {
            match socket.listener.as_mut()?.accept() {
                Ok(Some(incoming)) => self.deal(incoming, socket.address.transport()),
                Ok(None) => {
                    socket.last_error = None;
                    return None;
                }
                Err(error) => {
                    socket.handle_accept_failure(&error);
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
        let clients: usize = workers.iter().map(|worker| worker.clients()).sum();
        let admission = match clients.checked_sub(settings.max_clients) {
            None if !self.observer.routes.is_located() => Admission::Refused(NOT_LOCATED),
            None => admission::of(incoming.peer(), &settings.allow),
            Some(..MAX_REFUSALS) => Admission::Refused(TOO_MANY_CLIENTS),
            Some(_) => return,
        };
        if let Some(worker) = workers.iter().min_by_key(|worker| worker.clients()) {
            worker.hand_over(incoming, transport, admission);
        }
    }

    pub(super) fn take_http_callers(&self, socket: &mut ListenSocket) -> Option<Duration> {
        self.take_callers(socket, &self.http_callers, |socket| {
            let listener = socket.listener.as_ref().and_then(Listener::socket);
            let stream = accept_with(listener.ok_or(ErrorKind::WouldBlock)?, SocketFlags::CLOEXEC)?;
            let observer = Arc::clone(&self.observer);
            Ok(move || http::serve(TcpStream::from(stream), &observer))
        })
    }

    pub(super) fn take_control_callers(&self, socket: &mut ListenSocket) -> Option<Duration> {
        self.take_callers(socket, &self.control_callers, |socket| {
            let (stream, _) = socket
                .control
                .as_ref()
                .ok_or(ErrorKind::WouldBlock)?
                .accept()?;
            let (descriptors, loans) = (socket.sockets()?, socket.loans.clone());
            let (observer, waker) = (Arc::clone(&self.observer), Arc::clone(&self.waker));
            let successors = self.successors.clone();
            Ok(move || {
                let mut _loan = None;
                let lend = || _loan = Some(loans.take());
                if let Some(_stream) = control::serve(stream, descriptors, &observer, lend)? {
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
        socket: &mut ListenSocket,
        callers: &Permits,
        accept: impl Fn(&ListenSocket) -> io::Result<Job>,
    ) -> Option<Duration> {
        for _ in 0..MAX_CALLERS {
            let started = accept(socket).and_then(|job| {
                if callers.taken() < MAX_CALLERS {
                    let permit = callers.take();
                    // A caller that leaves or dawdles harms only itself.
                    let run = move || drop((job(), permit));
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
                // The socket's clients meet the same shortage, and that is logged.
                Err(_) => return Some(RETRY),
            }
        }
        Some(Duration::ZERO)
    }
}
