//! The requests that make a link ready for clients, and the replies that make it unusable.

use std::sync::Arc;

use rdmux_protocol::resp::parse_integer;
use rdmux_protocol::session::{Identity, Login};

use super::{Link, Phase, Taker};
use crate::driver::PasswordCheck;
use crate::io::{Io, Refusal};
use crate::links::signature::{Question, Signature, Signatures};
use crate::resp::{PING, command, hello_field};

/// A step in making a link ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Setup {
    Login,
    /// `PING`, which shows that no login is needed.
    Ping,
    /// A question for the link's [signature](crate::links::signature).
    Ask(Question),
    /// A `HELLO` that changes nothing, and gives the link's id and the kind of server.
    Greeting,
    /// `HELLO`, `SELECT` or `UNWATCH`.
    State,
    /// `CLIENT SETNAME`, or any other request whose failure does not matter.
    Label,
}

impl Setup {
    /// Fails if this reply to the step means that the link must be closed.
    fn check(self, reply: &[u8]) -> Result<(), Refusal> {
        match self {
            Self::Ping => match PasswordCheck::of(reply) {
                PasswordCheck::NotDemanded => Ok(()),
                PasswordCheck::Demanded => Err(Refusal::Revoked),
                PasswordCheck::Unclear => Err(Refusal::turned_away(reply)),
            },
            _ if !reply.starts_with(b"-") => Ok(()),
            Self::Login if reply.starts_with(b"-WRONGPASS") => Err(Refusal::Revoked),
            Self::Login => Err(Refusal::turned_away(reply)),
            Self::State => Err(Refusal::Server(reply.into())),
            Self::Ask(_) | Self::Greeting | Self::Label => Ok(()),
        }
    }
}

impl Link {
    pub(crate) fn handle_connected(&mut self, io: &mut Io) {
        if self.phase == Phase::Connecting {
            self.is_overflow = io.streams.is_overflow(self.id);
            io.counters.overflow_links += u64::from(self.is_overflow);
            if let Some(unsigned) = &mut self.unsigned {
                **unsigned = Signature::on(io.streams.route(self.id));
            }
            self.phase = Phase::SettingUp;
            self.finish_setup();
        }
    }

    /// Sends the commands that give a new link this identity. With `signing`, it is to be signed, and first asks
    /// that question if there is one.
    pub(in crate::links) fn send_identity(
        &mut self,
        identity: &Identity,
        signing: Option<Option<Question>>,
        io: &mut Io,
    ) {
        self.unsigned = signing.is_some().then(Box::default);
        for (request, step) in requests(identity, signing.flatten()) {
            self.set_up(&request, step, io);
        }
    }

    /// Sends the commands that take it from one identity to another.
    pub(in crate::links) fn switch(&mut self, from: &Identity, to: &Identity, io: &mut Io) {
        for (request, step) in changes(from, to) {
            self.set_up(&request, step, io);
        }
    }

    /// Sends a request that must be answered before a client may use the link.
    pub(crate) fn set_up(&mut self, request: &[u8], step: Setup, io: &mut Io) {
        if self.phase == Phase::Ready {
            self.phase = Phase::SettingUp;
        }
        self.send(request, Taker::Setup(step), io);
    }

    /// Returns whether the link has become ready. After an error it must be closed.
    pub(in crate::links) fn handle_setup_reply(
        &mut self,
        step: Setup,
        reply: &[u8],
    ) -> Result<bool, Refusal> {
        step.check(reply)?;
        if matches!(step, Setup::State | Setup::Greeting) {
            let id = hello_field(reply, b"id").and_then(parse_integer);
            self.server_id = id.or(self.server_id);
        }
        Ok(self.finish_setup())
    }

    fn finish_setup(&mut self) -> bool {
        let is_done = self.phase == Phase::SettingUp
            && !self.takers().any(|taker| matches!(taker, Taker::Setup(_)));
        if is_done {
            self.phase = Phase::Ready;
        }
        is_done
    }

    /// What it has learned of its server, if it has yet to be [signed](Self::sign).
    pub(in crate::links) fn unsigned(&mut self) -> &mut Option<Box<Signature>> {
        &mut self.unsigned
    }

    /// Asks the questions for its signature again, if the server was too busy to answer them.
    pub(in crate::links) fn ask_again(&mut self, first: Option<Question>, io: &mut Io) {
        self.unsigned = Some(Box::new(Signature::on(io.streams.route(self.id))));
        first.into_iter().for_each(|it| self.ask(it, io));
    }

    pub(in crate::links) fn ask(&mut self, question: Question, io: &mut Io) {
        self.set_up(&command(&question.words()), Setup::Ask(question), io);
    }

    /// Signs it once it has been set up, before any client has used it. Returns the signatures that this shows to be
    /// those of a server that the address no longer leads to.
    pub(in crate::links) fn sign(
        &mut self,
        known: &mut Signatures,
        io: &Io,
    ) -> Vec<Arc<Signature>> {
        let Some(unsigned) = self.unsigned.take() else {
            return Vec::new();
        };
        // A link to Valkey's RDMA port may be an old connection that has been recycled.
        let id = self.server_id.filter(|_| !io.streams.must_drain(self.id));
        let (signature, outdated) =
            known.admit(*unsigned, id.map(|it| (it, self.opened_at)), io.now);
        self.signature = Some(signature);
        outdated
    }
}

/// The requests that give a new link this identity, in the order in which to send them.
fn requests(identity: &Identity, question: Option<Question>) -> Vec<(Vec<u8>, Setup)> {
    // The login goes first, since some servers do not answer a failed AUTH that is behind another
    // command.
    let mut requests = changes(&Identity::default(), identity);
    if identity.login.is_none() {
        requests.insert(0, (PING.into(), Setup::Ping));
    }
    let question = question.map(|it| (command(&it.words()), Setup::Ask(it)));
    let greeting = (!identity.is_resp3).then(|| (command(&[b"HELLO", b"2"]), Setup::Greeting));
    requests.splice(1..1, question.into_iter().chain(greeting));
    requests
}

/// The requests that take a link from one identity to another, which has a login if the first has.
fn changes(from: &Identity, to: &Identity) -> Vec<(Vec<u8>, Setup)> {
    let login = to.login.as_ref().filter(|_| to.login != from.login);
    let login = login.map(Login::to_request);
    let version: &[u8] = if to.is_resp3 { b"3" } else { b"2" };
    let hello = (to.is_resp3 != from.is_resp3).then(|| command(&[b"HELLO", version]));
    let select = (to.database != from.database)
        .then(|| command(&[b"SELECT", to.database.to_string().as_bytes()]));
    let state = [hello, select].into_iter().flatten();
    (login.map(|it| (it, Setup::Login)).into_iter())
        .chain(state.map(|it| (it, Setup::State)))
        .collect()
}
