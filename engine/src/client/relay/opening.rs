//! Opening a client's link in dedicated mode, and deciding on that link whether to let the client in.

use std::io::ErrorKind;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{Limits, Request, RequestScanner, encode_inline};
use rdmux_protocol::session::{Change, Login, Session};

use super::peek::Peek;
use super::replay::{Replay, Successor};
use super::{Handover, Relay};
use crate::binding::Cover;
use crate::buffers::Buffer;
use crate::context::Context;
use crate::driver::{Admission, LinkId, PasswordCheck, Stream, Time, refuse_remote_client};
use crate::io::Refusal;
use crate::replies::{Connection, Life};
use crate::resp::{OK, PING, error_text, noauth};

/// The longest answer to the probe that is read.
const MAX_ANSWER: usize = 1024;

/// How much of a client's input is read at a time while its login is awaited.
const READ_SIZE: usize = 4096;

#[derive(Debug)]
pub(crate) struct Opening {
    connection: Connection,
    /// `None` while the client's login is awaited. Valkey's RDMA links cannot be counted without one, so
    /// until it comes, the client gets the answers that the server gives before a login.
    link: Option<LinkId>,
    admission: Admission,
    /// The probe's answer so far, and when to stop waiting for the rest.
    probe: Option<(Vec<u8>, Time)>,
    /// What has been read from the client and not answered. Once the link is being opened, it starts with the login.
    input: Buffer,
    scanner: RequestScanner,
    /// The link is to be opened when the pause ends.
    is_postponed: bool,
    /// If the client has had a link before.
    successor: Option<Successor>,
    replay: Option<Replay>,
}

impl Opening {
    pub(crate) fn new(connection: Connection, admission: Admission, cx: &mut Context) -> Self {
        Self {
            link: (!cx.io.is_paused)
                .then(|| cx.links.open_dedicated(connection.id(), None, &mut cx.io)),
            is_postponed: cx.io.is_paused,
            successor: None,
            replay: None,
            connection,
            admission,
            probe: None,
            input: Buffer::new(cx.io.budget.account()),
            scanner: RequestScanner::default(),
        }
    }

    /// For a client whose link has ended during a pause.
    pub(crate) fn succeed(connection: Connection, successor: Successor, cx: &mut Context) -> Self {
        let opening = Self::new(connection, successor.admission, cx);
        Self {
            successor: Some(successor),
            ..opening
        }
    }

    pub(crate) fn is_postponed(&self) -> bool {
        self.is_postponed
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.connection
    }

    pub(crate) fn connection_mut(&mut self) -> &mut Connection {
        &mut self.connection
    }

    /// Takes the link that [`run`](Self::run) has returned.
    pub(crate) fn into_relay(self, link: LinkId, cx: &mut Context) -> Relay {
        let mut handover = Handover {
            link,
            session: Session::default(),
            name: Vec::new(),
            cover: Cover::WaitAndWaitAof,
            is_write_left_behind: false,
            is_remote: self.admission != Admission::Local,
            admission: Some(self.admission),
        };
        let mut peek = Peek::default();
        if let Some(successor) = self.successor {
            peek = successor.peek;
            (handover.session, handover.name) = (Session::new(successor.identity), successor.name);
            handover.is_write_left_behind = successor.has_written;
        }
        let mut relay = Relay::new(self.connection, None, handover, cx);
        relay.peek = peek;
        relay.forward(&self.input, cx);
        relay
    }

    pub(crate) fn has_link(&self) -> bool {
        self.link.is_some()
    }

    /// Returns the link once the client may use it.
    pub(crate) fn run(&mut self, scratch: &mut [u8], cx: &mut Context) -> Option<LinkId> {
        if self.is_postponed && !cx.io.is_paused {
            let login = self
                .successor
                .as_ref()
                .and_then(|it| it.identity.login.as_ref());
            self.link = Some(
                cx.links
                    .open_dedicated(self.connection.id(), login, &mut cx.io),
            );
            self.is_postponed = false;
        }
        let Some(link) = self.link else {
            if cx.io.is_paused {
                return None;
            }
            let (login, client) = (self.await_login(scratch, cx)?, self.connection.id());
            self.link = Some(cx.links.open_dedicated(client, Some(&login), &mut cx.io));
            return None;
        };
        if !cx.links[link].is_connected() {
            return None;
        }
        if self.admission == Admission::IfPasswordIsDemanded
            && let Err(error) = self.probe(link, scratch, cx)?
        {
            match error {
                Some(error) => self.connection.close_with_error(&error, &mut cx.io),
                None => self.connection.close_after_flush(&mut cx.io),
            }
            return None;
        }
        if let Some(successor) = &self.successor
            && !(self
                .replay
                .get_or_insert_with(|| Replay::start(successor, link, cx)))
            .run(link, self.connection.id(), scratch, cx)?
        {
            self.connection.close_after_flush(&mut cx.io);
            return None;
        }
        Some(link)
    }

    /// Answers the client's requests until one of them is a login.
    fn await_login(&mut self, scratch: &mut [u8], cx: &mut Context) -> Option<Login> {
        while self.connection.unread() < READ_SIZE && !self.connection.is_closing() {
            let mut request = Vec::new();
            let result = match self.scanner.scan(&self.input, &Limits::UNAUTHENTICATED) {
                Ok(Some(Request::Array(length))) => {
                    request.extend(&self.input[..length]);
                    Ok(())
                }
                Ok(Some(Request::Inline(length))) => {
                    encode_inline(&self.input[..length], &mut request).map_err(|it| it.to_string())
                }
                Ok(Some(Request::Empty(_))) => Ok(()),
                Ok(None) if self.connection.life() > Life::Open => {
                    self.connection.close_after_flush(&mut cx.io);
                    break;
                }
                Ok(None) => {
                    let room = scratch.len().min(READ_SIZE);
                    let read = (self.connection).read(None, &mut scratch[..room], &mut cx.io)?;
                    self.input.extend(&scratch[..read.kept]);
                    continue;
                }
                Err(error) => Err(error.to_string()),
            };
            if let Err(error) = result {
                let error = format!("ERR Protocol error: {error}");
                self.connection.close_with_error(&error, &mut cx.io);
                break;
            }
            match Change::of(&request) {
                Some(
                    Change::Auth(login)
                    | Change::Hello {
                        login: Some(login), ..
                    },
                ) => return Some(login),
                _ if request.is_empty() => self.answer(b"", cx),
                Some(Change::Reset) => self.answer(b"+RESET\r\n", cx),
                _ if Behaviour::of(&request) == Behaviour::Quit => {
                    self.answer(OK, cx);
                    self.connection.close_after_flush(&mut cx.io);
                }
                _ => self.answer(noauth(&request), cx),
            }
        }
        None
    }

    /// Answers the first request of the input, if that is whole.
    fn answer(&mut self, reply: &[u8], cx: &mut Context) {
        if let Ok(Some(Request::Array(length) | Request::Inline(length) | Request::Empty(length))) =
            self.scanner.scan(&self.input, &Limits::UNAUTHENTICATED)
        {
            self.input.consume(length);
            self.scanner.reset();
            self.connection
                .answer(Default::default(), reply, &mut cx.io);
        }
        cx.io.woken.push(self.connection.id());
    }

    /// Succeeds if the server demands a password, and returns `None` until that is known. The probe
    /// uses the client's own link, whose rights a later change of password would not alter. A server
    /// that does not answer is one that cannot be reached, so there is then no error for the client.
    fn probe(
        &mut self,
        id: LinkId,
        scratch: &mut [u8],
        cx: &mut Context,
    ) -> Option<Result<(), Option<String>>> {
        let (link, io) = (&mut cx.links[id], &mut cx.io);
        let (answer, deadline) = self.probe.get_or_insert_with(|| {
            link.write(PING, io);
            (Vec::new(), io.now + io.settings.connect_timeout)
        });
        cx.links.flush(id, io);
        while !answer.ends_with(b"\r\n") {
            let room = scratch.len().min(MAX_ANSWER - answer.len());
            match io.streams.read(Stream::Link(id), &mut scratch[..room]) {
                Ok(count @ 1..) => answer.extend_from_slice(&scratch[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock && io.now < *deadline => {
                    io.timers.wake_at(self.connection.id(), *deadline);
                    return None;
                }
                _ => return Some(Err(None)),
            }
        }
        Some(match PasswordCheck::of(answer) {
            PasswordCheck::Demanded => Ok(()),
            PasswordCheck::NotDemanded => Err(Some(refuse_remote_client().into())),
            PasswordCheck::Unclear => Err(Some(error_text(answer))),
        })
    }

    /// Takes the news that the link has not opened, since the server has refused its login or demands one.
    pub(crate) fn handle_login_refused(&mut self, reply: &[u8], cx: &mut Context) {
        self.link = None;
        match self.successor {
            Some(_) => self.connection.close_after_flush(&mut cx.io),
            None => self.answer(reply, cx),
        }
    }

    /// With no `refusal`, the route has changed, and the client gets a link on the new one.
    pub(crate) fn handle_loss(&mut self, refusal: Option<&Refusal>, cx: &mut Context) {
        match refusal {
            Some(refusal)
                if matches!(refusal, Refusal::Unreachable(_)) || self.successor.is_some() =>
            {
                self.connection.close_after_flush(&mut cx.io)
            }
            Some(refusal) => {
                self.connection
                    .answer(Default::default(), &refusal.to_reply(), &mut cx.io);
                self.connection.close_after_flush(&mut cx.io);
            }
            None => {
                (self.link, self.probe, self.replay) = (None, None, None);
                self.is_postponed = self.input.is_empty();
                cx.io.woken.push(self.connection.id());
            }
        }
    }

    pub(crate) fn close(self, cx: &mut Context) -> Connection {
        // The link has carried nothing that `RESET` does not undo.
        if let Some(link) = self.link {
            cx.links.recycle(link, &mut cx.io);
        }
        self.connection
    }
}
