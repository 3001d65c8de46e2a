//! Admitting a client, and opening a link for it if it is to have its own.

use std::io::{ErrorKind, Read, Write};
use std::sync::Arc;
use std::time::Instant;

use rdmux_transport::{Error, Status, StreamId};

use crate::admission::{Admission, PasswordCheck, refuse_for_want_of_password};
use crate::io::{Io, Tag, error_text};
use crate::relay::Relay;
use crate::settings::Mode;
use crate::upstream::Upstream;

const PROBE: &[u8] = b"*1\r\n$4\r\nPING\r\n";

/// The longest answer to the probe that is read.
const MAX_ANSWER: usize = 1024;

#[derive(Debug)]
pub(crate) struct Opening {
    pub(crate) client: StreamId,
    admission: Admission,
    upstream: Option<(StreamId, Arc<Upstream>)>,
    /// The probe's answer so far, and when to stop waiting for the rest.
    probe: Option<(Vec<u8>, Instant)>,
}

#[derive(Debug)]
pub(crate) enum Progress {
    Pending,
    Open(Box<Relay>),
    /// The client is open, and is for [`Sharing`](crate::sharing::Sharing) to admit and serve.
    Share(StreamId, Admission),
    /// Its streams have been closed.
    Failed,
}

impl Opening {
    pub(crate) fn new(client: StreamId, admission: Admission) -> Self {
        Self {
            client,
            admission,
            upstream: None,
            probe: None,
        }
    }

    pub(crate) fn run(&mut self, tag: Tag, io: &mut Io) -> Progress {
        match io.reactor.status(self.client) {
            Status::Connecting => return Progress::Pending,
            // It hung up during the handshake.
            Status::Failed(Error::Refused) => {}
            Status::Failed(error) => tracing::warn!("cannot accept a client: {error}"),
            _ if io.settings.mode == Mode::Shared
                && !matches!(self.admission, Admission::Refused(_)) =>
            {
                return Progress::Share(self.client, self.admission);
            }
            _ => match self.open_link(tag, io) {
                Ok(Some(relay)) => return Progress::Open(Box::new(relay)),
                Ok(None) => return Progress::Pending,
                Err(message) => io.write_error(self.client, &message),
            },
        }
        io.reactor.close(self.client);
        if let Some((upstream, _)) = self.upstream {
            io.reactor.close(upstream);
        }
        Progress::Failed
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.probe.as_ref().map(|&(_, deadline)| deadline)
    }

    fn open_link(&mut self, tag: Tag, io: &mut Io) -> Result<Option<Relay>, String> {
        if let Admission::Refused(message) = self.admission {
            return Err(message.into());
        }
        let (upstream, route) = loop {
            let (upstream, route) = self.upstream.get_or_insert_with(|| {
                let route = Arc::clone(&io.destination.route);
                (io.connect(&route, io.settings.link.ring_size, tag), route)
            });
            let failure = match io.reactor.status(*upstream) {
                Status::Connecting => return Ok(None),
                Status::Failed(error) => Some(io.report_failure(route, &error.clone())),
                _ => None,
            };
            // If the route has changed meanwhile, the link is of no use whether or not it opened.
            match failure {
                _ if !Arc::ptr_eq(route, &io.destination.route) => self.probe = None,
                Some(reason) => return Err(reason),
                None => break (*upstream, Arc::clone(route)),
            }
            io.reactor.close(*upstream);
            self.upstream = None;
        };
        route.report_success();
        let is_admitted = self.admission == Admission::Granted || self.probe(upstream, io)?;
        Ok(is_admitted.then(|| Relay::new(self.client, upstream, route)))
    }

    /// Returns whether the server has been seen to demand a password. The probe uses the client's
    /// own link, whose rights a later change of password would not alter.
    fn probe(&mut self, upstream: StreamId, io: &mut Io) -> Result<bool, String> {
        const NO_ANSWER: &str = "ERR rdmux cannot tell whether the server demands a password, \
                                 since it does not answer";
        let now = io.reactor.now();
        let mut stream = io.reactor.stream(upstream);
        if self.probe.is_none() {
            stream.write_all(PROBE).map_err(|_| NO_ANSWER)?;
        }
        let timeout = io.settings.link.connect_timeout;
        let (answer, deadline) = self.probe.get_or_insert((Vec::new(), now + timeout));
        while !answer.ends_with(b"\r\n") {
            match stream.read(&mut io.scratch[..MAX_ANSWER - answer.len()]) {
                Ok(count @ 1..) => answer.extend_from_slice(&io.scratch[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock && now < *deadline => {
                    return Ok(false);
                }
                _ => return Err(NO_ANSWER.into()),
            }
        }
        match PasswordCheck::of(answer) {
            PasswordCheck::Demanded => Ok(true),
            PasswordCheck::NotDemanded => Err(refuse_for_want_of_password().into()),
            PasswordCheck::Unclear => Err(error_text(answer)),
        }
    }
}
