//! The requests that make a link ready for clients, and the replies that make it unusable.

use rdmux_protocol::session::Identity;

use crate::admission::PasswordCheck;
use crate::outcome::Refusal;
use crate::resp::command;

/// A step in making a link ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Setup {
    /// It makes a parked link as good as new.
    Reset,
    Login,
    /// It shows that no login is needed.
    Ping,
    /// `INFO server`, which shows whether the server is the one that the other links reach.
    Identify,
    /// `HELLO`, `SELECT` or `UNWATCH`.
    State,
    /// An error does not matter.
    Label,
}

impl Setup {
    /// Fails if this reply to the step means that the link must be closed.
    pub(super) fn check(self, reply: &[u8]) -> Result<(), Refusal> {
        match self {
            Self::Reset if reply == b"+RESET\r\n" => Ok(()),
            Self::Reset => Err(Refusal::turned_away(reply)),
            Self::Ping => match PasswordCheck::of(reply) {
                PasswordCheck::NotDemanded => Ok(()),
                PasswordCheck::Demanded => Err(Refusal::Revoked),
                PasswordCheck::Unclear => Err(Refusal::turned_away(reply)),
            },
            _ if !reply.starts_with(b"-") => Ok(()),
            Self::Login if reply.starts_with(b"-WRONGPASS") => Err(Refusal::Revoked),
            Self::Login => Err(Refusal::turned_away(reply)),
            Self::State => Err(Refusal::Server(reply.into())),
            Self::Identify | Self::Label => Ok(()),
        }
    }
}

/// The requests that give a new link this identity, in the order in which to send them.
pub(super) fn requests(identity: &Identity, may_identify: bool) -> Vec<(Vec<u8>, Setup)> {
    // The login goes first, since some servers do not answer a failed AUTH that is behind another
    // command.
    let mut requests = vec![match &identity.login {
        Some(login) => {
            let user = login.user().unwrap_or(b"default");
            (command(&[b"AUTH", user, login.password()]), Setup::Login)
        }
        None => (command(&[b"PING"]), Setup::Ping),
    }];
    if may_identify {
        requests.push((command(&[b"INFO", b"server"]), Setup::Identify));
    }
    if identity.is_resp3 {
        requests.push((command(&[b"HELLO", b"3"]), Setup::State));
    }
    if identity.database != 0 {
        let select = command(&[b"SELECT", identity.database.to_string().as_bytes()]);
        requests.push((select, Setup::State));
    }
    requests
}
