//! The "hardware" of one Jetty: a thread that sends, and one that receives.
//!
//! Each Jetty listens on an abstract Unix socket. A request is a header and its payload, and the answer is
//! one byte of status.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use crate::abi::*;
use crate::objects::{
    Context, ImportedJetty, Jfc, Jfr, MAX_MESSAGE, Registration, Span, lock, search,
};

/// It starts as [`JettyHead`] does.
#[repr(C)]
pub(crate) struct Jetty {
    pub(crate) context: Arc<Context>,
    pub(crate) id: JettyId,
    pub(crate) jfc: Arc<Jfc>,
    pub(crate) jfr: Arc<Jfr>,
    pub(crate) depth: usize,
    pub(crate) waits_for_receives: bool,
    pub(crate) listener: UnixListener,
    pub(crate) state: Mutex<State>,
    pub(crate) changed: Condvar,
}

#[derive(Default)]
pub(crate) struct State {
    /// Whom it is bound to, and the address of that import.
    pub(crate) peer: Option<(ImportedJetty, usize)>,
    pub(crate) requests: VecDeque<Request>,
    /// Requests that have been posted, and whose records have not been polled.
    pub(crate) outstanding: usize,
    pub(crate) is_broken: bool,
    pub(crate) has_flushed: bool,
    /// The status that the next request is to fail with.
    pub(crate) fault: Option<u32>,
    sockets: Vec<UnixStream>,
    threads: Vec<JoinHandle<()>>,
}

pub(crate) struct Request {
    pub(crate) source: Span,
    /// For a WRITE_IMM: the token's id, the token, the address and the immediate.
    pub(crate) write: Option<[u64; 4]>,
    pub(crate) user_context: u64,
}

pub(crate) fn address(id: JettyId) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!(
        "urma-test-device/{}/{}",
        id.address_space, id.number
    ))
}

impl Jetty {
    pub(crate) fn start(self: &Arc<Self>) {
        let (sender, receiver) = (Arc::clone(self), Arc::clone(self));
        let threads = [
            thread::spawn(move || sender.send_all()),
            thread::spawn(move || drop(receiver.receive_all())),
        ];
        lock(&self.state).threads.extend(threads);
    }

    /// Enters the error state. Once it returns, no memory is touched, and the last record says so.
    pub(crate) fn stop(&self) {
        self.break_off();
        let threads = std::mem::take(&mut lock(&self.state).threads);
        threads.into_iter().for_each(|thread| drop(thread.join()));
        let mut state = lock(&self.state);
        let flushed: Vec<_> = state.requests.drain(..).collect();
        let is_first = !std::mem::replace(&mut state.has_flushed, true);
        drop(state);
        flushed
            .iter()
            .for_each(|request| self.complete(FLUSHED, request.user_context));
        if is_first {
            // Its `user_ctx` is not valid, so it is made to look like a request's.
            self.complete(FLUSH_DONE, 1 << 16);
        }
    }

    pub(crate) fn break_off(&self) {
        let mut state = lock(&self.state);
        state.is_broken = true;
        state
            .sockets
            .iter()
            .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        drop(state);
        self.changed.notify_all();
        drop(lock(&self.jfr.posted));
        self.jfr.changed.notify_all();
    }

    fn complete(&self, status: u32, user_context: u64) {
        // Only a receive's opcode is valid, so this one misleads.
        let (opcode, local_id) = (RECEIVED_WRITE_IMM, self.id.number);
        self.jfc.push(Record {
            status,
            user_context,
            opcode,
            local_id,
            ..Record::default()
        });
    }

    /// Has a socket shut when the Jetty stops.
    fn keep(&self, socket: UnixStream) -> io::Result<UnixStream> {
        let mut state = lock(&self.state);
        state.sockets.push(socket.try_clone()?);
        if state.is_broken {
            Err(io::ErrorKind::BrokenPipe.into())
        } else {
            Ok(socket)
        }
    }

    fn send_all(&self) {
        let mut socket = None;
        loop {
            let is_idle = |state: &mut State| state.requests.is_empty() && !state.is_broken;
            let mut state = self
                .changed
                .wait_while(lock(&self.state), is_idle)
                .unwrap_or_else(PoisonError::into_inner);
            let (false, Some((peer, _))) = (state.is_broken, state.peer) else {
                return;
            };
            let (Some(request), fault) = (state.requests.pop_front(), state.fault.take()) else {
                return;
            };
            drop(state);
            let status = fault.unwrap_or_else(|| {
                self.send(&mut socket, peer, &request)
                    .unwrap_or(ACK_TIMEOUT)
            });
            let mut state = lock(&self.state);
            if state.is_broken {
                // It is flushed with the rest.
                return state.requests.push_front(request);
            }
            drop(state);
            self.complete(status, request.user_context);
            if status != 0 {
                return self.break_off();
            }
        }
    }

    /// The bytes are read only now, so memory that is reused before its completion shows.
    fn send(
        &self,
        socket: &mut Option<UnixStream>,
        peer: ImportedJetty,
        request: &Request,
    ) -> io::Result<u32> {
        let Some(payload) = request.source.read() else {
            return Ok(LOCAL_ACCESS_ERROR);
        };
        let socket = match socket {
            Some(socket) => socket,
            None => socket.insert(self.keep(UnixStream::connect_addr(&address(peer.id)?)?)?),
        };
        let [a, b, c, d] = request.write.unwrap_or_default();
        let sender = u64::from(self.id.address_space) << 32 | u64::from(self.id.number);
        let header = [
            sender,
            peer.token.into(),
            self.waits_for_receives.into(),
            payload.len() as u64,
            request.write.is_some().into(),
            a,
            b,
            c,
            d,
        ];
        socket.write_all(&[header.map(u64::to_ne_bytes).as_flattened(), &payload].concat())?;
        let mut status = [0];
        socket.read_exact(&mut status).map(|()| status[0].into())
    }

    fn receive_all(&self) -> io::Result<()> {
        let mut socket = self.keep(self.listener.accept()?.0)?;
        loop {
            let mut header = [[0; 8]; 9];
            socket.read_exact(header.as_flattened_mut())?;
            let [sender, token, may_wait, length, is_write, write @ ..] =
                header.map(u64::from_ne_bytes);
            let mut payload = vec![0; length.min(MAX_MESSAGE.into()) as usize];
            socket.read_exact(&mut payload)?;
            let is_bound = lock(&self.state).peer.is_some_and(|(peer, _)| {
                sender == u64::from(peer.id.address_space) << 32 | u64::from(peer.id.number)
            });
            let outcome = match () {
                () if !is_bound => Err(REMOTE_OPERATION_ERROR),
                () if token != u64::from(self.jfr.token) => Err(REMOTE_ACCESS_ERROR),
                () => self.receive(&payload, (is_write == 1).then_some(write), may_wait == 1),
            };
            socket.write_all(&[outcome.err().unwrap_or(0) as u8])?;
        }
    }

    /// A WRITE_IMM uses up a receive as a SEND does.
    fn receive(&self, payload: &[u8], write: Option<[u64; 4]>, may_wait: bool) -> Result<(), u32> {
        let target = write.map(|[token_id, token, address, _]| {
            let opens = |memory: &Registration| {
                (memory.token_id.into(), memory.token.into()) == (token_id, token)
                    && memory.access & ACCESS_WRITE != 0
            };
            search(opens)
                .and_then(|owner| Span::new(owner, address, payload.len()))
                .ok_or(REMOTE_ACCESS_ERROR)
        });
        let target = target.transpose()?;
        let must_wait = |posted: &mut VecDeque<_>| {
            posted.is_empty() && may_wait && !lock(&self.state).is_broken
        };
        let posted = self
            .jfr
            .changed
            .wait_while(lock(&self.jfr.posted), must_wait);
        let (buffer, user_context) = posted
            .unwrap_or_else(PoisonError::into_inner)
            .pop_front()
            .ok_or(RNR_RETRIES_EXCEEDED)?;
        let is_placed = target.as_ref().unwrap_or(&buffer).write(payload).is_some();
        self.jfr.jfc.push(Record {
            status: if is_placed { 0 } else { LOCAL_LENGTH_ERROR },
            user_context,
            opcode: if write.is_some() {
                RECEIVED_WRITE_IMM
            } else {
                RECEIVED_SEND
            },
            flags: RECORD_IS_RECEIVE,
            length: payload.len() as u32,
            local_id: self.id.number,
            immediate: write.map_or(0, |[.., immediate]| immediate),
            ..Record::default()
        });
        is_placed.then_some(()).ok_or(REMOTE_OPERATION_ERROR)
    }
}
