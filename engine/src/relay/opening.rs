//! Opening a client's link in dedicated mode, and deciding on that link whether to let the client in.

use std::io::ErrorKind;

use crate::admission::{PasswordCheck, refuse_remote_client};
use crate::connection::Connection;
use crate::context::Context;
use crate::link::Role;
use crate::outcome::Refusal;
use crate::resp::{PING, error_text};
use crate::{Admission, ClientId, LinkId, LinkKind, Stream, Time};

/// The longest answer to the probe that is read.
const MAX_ANSWER: usize = 1024;

#[derive(Debug)]
pub(crate) struct Opening {
    link: LinkId,
    admission: Admission,
    /// The probe's answer so far, and when to stop waiting for the rest.
    probe: Option<(Vec<u8>, Time)>,
}

impl Opening {
    pub(crate) fn new(client: ClientId, admission: Admission, cx: &mut Context) -> Self {
        let link = (cx.links).open(
            Role::Dedicated(client),
            LinkKind::Dedicated,
            cx.io.topology.home(),
            None,
            &mut cx.io,
        );
        Self {
            link,
            admission,
            probe: None,
        }
    }

    pub(crate) fn link(&self) -> LinkId {
        self.link
    }

    /// Returns the link once the client may use it.
    pub(crate) fn run(
        &mut self,
        connection: &mut Connection,
        scratch: &mut [u8],
        cx: &mut Context,
    ) -> Option<LinkId> {
        if !cx.links[self.link].is_connected() {
            return None;
        }
        if self.admission != Admission::Granted
            && let Err(error) = self.probe(connection.id(), scratch, cx)?
        {
            match error {
                Some(error) => connection.close_with_error(&error, &mut cx.io),
                None => connection.close_after_flush(&mut cx.io),
            }
            return None;
        }
        Some(self.link)
    }

    /// Succeeds if the server demands a password, and returns `None` until that is known. The probe
    /// uses the client's own link, whose rights a later change of password would not alter. A server
    /// that does not answer is one that cannot be reached, so there is then no error for the client.
    fn probe(
        &mut self,
        client: ClientId,
        scratch: &mut [u8],
        cx: &mut Context,
    ) -> Option<Result<(), Option<String>>> {
        let (link, io) = (&mut cx.links[self.link], &mut cx.io);
        let (answer, deadline) = self.probe.get_or_insert_with(|| {
            link.write(PING, io);
            (Vec::new(), io.now + io.settings.connect_timeout)
        });
        link.flush(io);
        while !answer.ends_with(b"\r\n") {
            let room = scratch.len().min(MAX_ANSWER - answer.len());
            match io
                .streams
                .read(Stream::Link(self.link), &mut scratch[..room])
            {
                Ok(count @ 1..) => answer.extend_from_slice(&scratch[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock && io.now < *deadline => {
                    io.timers.wake_at(client, *deadline);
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

    /// With no `refusal`, the route has changed, and the client gets a link on the new one.
    pub(crate) fn handle_loss(
        &mut self,
        refusal: Option<&Refusal>,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        match refusal {
            Some(Refusal::Unreachable(_)) => connection.close_after_flush(&mut cx.io),
            Some(refusal) => {
                connection.answer(Default::default(), &refusal.to_reply(), &mut cx.io);
                connection.close_after_flush(&mut cx.io);
            }
            None => *self = Self::new(connection.id(), self.admission, cx),
        }
    }
}
