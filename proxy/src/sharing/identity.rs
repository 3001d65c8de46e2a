//! What clients must have in common to share a link.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use rdmux_protocol::resp::encode_command;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    /// `None` for clients that needed no login.
    pub(super) login: Option<Arc<Login>>,
    pub(super) is_resp3: bool,
    pub(super) database: u32,
}

impl Identity {
    pub(super) fn user(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.login.as_ref().map_or(b"default", |login| &login.user))
    }
}

/// The password is part of an identity. A module may take it for a token that chooses the user, and
/// a client with an old one must not ride on a link that was opened with the new.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Login {
    user: Box<[u8]>,
    password: Box<[u8]>,
}

impl Login {
    pub(crate) fn new(user: Option<&[u8]>, password: &[u8]) -> Arc<Self> {
        Arc::new(Self {
            user: user.unwrap_or(b"default").into(),
            password: password.into(),
        })
    }

    /// The user and the password, as the client library takes them.
    pub(crate) fn texts(&self) -> (Option<String>, Option<String>) {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        (
            Some(text(&self.user)).filter(|user| user != "default"),
            Some(text(&self.password)),
        )
    }

    pub(super) fn command(&self) -> Vec<u8> {
        command(&[b"AUTH", &self.user, &self.password])
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Login({})", self.user.escape_ascii())
    }
}

pub(super) fn command(arguments: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_command(arguments, &mut bytes);
    bytes
}
