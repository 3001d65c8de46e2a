//! The requests that make a link ready for clients, and the replies that make it unusable.

use rdmux_protocol::session::{Identity, Login};

use crate::driver::PasswordCheck;
use crate::io::Refusal;
use crate::links::signature::Question;
use crate::resp::{PING, command};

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
    pub(super) fn check(self, reply: &[u8]) -> Result<(), Refusal> {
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

/// The requests that give a new link this identity, in the order in which to send them.
pub(super) fn requests(identity: &Identity, question: Option<Question>) -> Vec<(Vec<u8>, Setup)> {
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
pub(super) fn changes(from: &Identity, to: &Identity) -> Vec<(Vec<u8>, Setup)> {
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
