//! What a request asks to change of its connection.

use std::fmt;
use std::sync::Arc;

use crate::command::{Behaviour, Table};
use crate::resp::{Arguments, encode_command, parse_integer};

/// The channel of the invalidations that `CLIENT TRACKING` redirects to a subscriber.
pub const INVALIDATIONS: &[u8] = b"__redis__:invalidate";

/// The change that a request makes to its connection, if the server accepts it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// `MULTI`
    Multi,
    /// `EXEC`
    Exec,
    /// `DISCARD`
    Discard,
    /// `WATCH`
    Watch,
    /// `UNWATCH`
    Unwatch,
    /// `RESET`
    Reset,
    /// `AUTH`
    Auth(Login),
    /// `HELLO` with a version.
    Hello {
        /// Whether the version is 3.
        is_resp3: bool,
        /// What its `AUTH` option gives.
        login: Option<Login>,
    },
    /// `SELECT`
    Select(u32),
    /// `SUBSCRIBE`, `UNSUBSCRIBE`, or their forms for patterns and shard channels.
    Subscription(Subscription),
    /// Any other command that may leave lasting state, such as `CLIENT TRACKING`.
    Mode,
}

impl Change {
    /// Reads an array, or the start of one. Returns `None` for a request that changes nothing, which
    /// includes one that every server refuses for its arguments.
    #[inline]
    pub fn of(request: &[u8]) -> Option<Self> {
        match Behaviour::of(request) {
            Behaviour::Read | Behaviour::Write => None,
            behaviour => Self::parse(behaviour, request),
        }
    }

    /// Whether it logs in.
    pub fn has_login(&self) -> bool {
        matches!(self, Self::Auth(_) | Self::Hello { login: Some(_), .. })
    }

    /// Whether `RESET` may fail to make a connection as good as new after this request, or its start.
    /// Some modes outlast it, and others show that the connection's id is known, by which it can be named.
    #[inline]
    pub fn may_outlast_reset(behaviour: Behaviour, request: &[u8]) -> bool {
        match behaviour {
            Behaviour::Pin => {
                Subscription::of(request).is_none()
                    || Arguments::new(request).any(|it| it == INVALIDATIONS)
            }
            Behaviour::Unknown => !Table::is_shareable_module_command(request),
            // Recent libraries send this on every connection, and Valkey refuses it.
            Behaviour::UnknownClient => !(Arguments::new(request).nth(1))
                .is_some_and(|it| it.eq_ignore_ascii_case(b"maint_notifications")),
            Behaviour::Quit | Behaviour::Http => true,
            _ => false,
        }
    }

    fn parse(behaviour: Behaviour, request: &[u8]) -> Option<Self> {
        let mut arguments = Arguments::new(request);
        arguments.next();
        Some(match (behaviour, arguments.remaining()) {
            (Behaviour::Multi, 0) => Self::Multi,
            // Even an EXEC that the server refuses ends the transaction.
            (Behaviour::Exec, _) => Self::Exec,
            (Behaviour::Discard, 0) => Self::Discard,
            (Behaviour::Watch, 1..) => Self::Watch,
            (Behaviour::Unwatch, 0) => Self::Unwatch,
            (Behaviour::Reset, 0) => Self::Reset,
            (Behaviour::Auth, 1) => Self::Auth(Login::new(None, arguments.next()?)),
            (Behaviour::Auth, 2) => Self::Auth(Login::new(arguments.next(), arguments.next()?)),
            (Behaviour::Hello, 1..) => Self::parse_hello(arguments)?,
            (Behaviour::Select, 1) => {
                Self::Select(parse_integer(arguments.next()?)?.try_into().ok()?)
            }
            (Behaviour::Pin, _) => Subscription::of(request).map_or(Self::Mode, Self::Subscription),
            _ => return None,
        })
    }

    fn parse_hello(mut arguments: Arguments<'_>) -> Option<Self> {
        let (is_resp3, mut login) = (arguments.next()? == b"3", None);
        while let (Some(option), Some(value)) = (arguments.next(), arguments.next()) {
            if option.eq_ignore_ascii_case(b"auth") {
                login = Some(Login::new(Some(value), arguments.next()?));
            }
        }
        Some(Self::Hello { is_resp3, login })
    }
}

/// A user and a password, which can be any bytes. Its `Debug` form leaves the password out.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Login {
    user: Option<Arc<[u8]>>,
    password: Arc<[u8]>,
}

impl Login {
    /// Makes a login. With no `user`, it is for the default user.
    pub fn new(user: Option<&[u8]>, password: &[u8]) -> Self {
        Self {
            user: user.map(Into::into),
            password: password.into(),
        }
    }

    /// The user, if one was named.
    pub fn user(&self) -> Option<&[u8]> {
        self.user.as_deref()
    }

    /// The `AUTH` request that logs in with it.
    pub fn to_request(&self) -> Vec<u8> {
        let mut request = Vec::new();
        let user = self.user().unwrap_or(b"default");
        encode_command(&[b"AUTH", user, self.password()], &mut request);
        request
    }

    /// The password.
    pub fn password(&self) -> &[u8] {
        &self.password
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = self.user().unwrap_or(b"default");
        write!(f, "Login({})", user.escape_ascii())
    }
}

/// A request to subscribe or to unsubscribe, as a [`Session`](super::Session) needs it to match the
/// confirmations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subscription {
    /// What it subscribes to.
    pub(super) kind: SubscriptionKind,
    /// False if it unsubscribes.
    pub(super) is_joining: bool,
    /// How many channels or patterns it names.
    pub(super) names: usize,
}

/// What can be subscribed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubscriptionKind {
    /// `SUBSCRIBE`
    Channel,
    /// `PSUBSCRIBE`
    Pattern,
    /// `SSUBSCRIBE`
    Shard,
}

impl Subscription {
    /// Reads a request or its confirmation, which start with the same word.
    pub(super) fn of(frame: &[u8]) -> Option<Self> {
        use SubscriptionKind::*;
        const VERBS: [(&str, SubscriptionKind, bool); 6] = [
            ("subscribe", Channel, true),
            ("unsubscribe", Channel, false),
            ("psubscribe", Pattern, true),
            ("punsubscribe", Pattern, false),
            ("ssubscribe", Shard, true),
            ("sunsubscribe", Shard, false),
        ];
        let mut words = Arguments::new(frame);
        let first = words.next()?;
        let &(_, kind, is_joining) =
            (VERBS.iter()).find(|(verb, ..)| first.eq_ignore_ascii_case(verb.as_bytes()))?;
        Some(Self {
            kind,
            is_joining,
            names: words.remaining(),
        })
    }

    pub(super) fn is_like(self, other: Self) -> bool {
        (self.kind, self.is_joining) == (other.kind, other.is_joining)
    }
}
