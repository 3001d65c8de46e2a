//! What a server remembers of one connection, followed from the requests and their replies.

mod change;

pub use change::{Change, INVALIDATIONS, Login, Subscription, SubscriptionKind};

use crate::resp::{Arguments, parse_integer};

/// The login, protocol and database that a new connection must be given to stand in for an old one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Identity {
    /// `None` if it has not logged in.
    pub login: Option<Login>,
    /// Whether `HELLO 3` is in force.
    pub is_resp3: bool,
    /// The selected database.
    pub database: u32,
}

impl Identity {
    /// The identity that results if the server accepts a request for `change`.
    pub fn after(&self, change: &Change) -> Self {
        let mut identity = self.clone();
        match change {
            Change::Auth(login) => identity.login = Some(login.clone()),
            Change::Hello { is_resp3, login } => {
                identity.is_resp3 = *is_resp3;
                identity.login = login.clone().or(identity.login);
            }
            Change::Select(database) => identity.database = *database,
            Change::Reset => identity = Self::default(),
            _ => {}
        }
        identity
    }
}

/// One connection's state.
///
/// Where a reply leaves it in doubt, a transaction counts as still open. Holding on to a connection
/// is harmless, and lending out an open transaction is not. What a command would change at `EXEC`,
/// as a queued `SELECT` does, is not followed.
#[derive(Clone, Debug, Default)]
pub struct Session {
    identity: Identity,
    is_in_multi: bool,
    is_watching: bool,
    /// It has been put in a mode, such as tracking, that only `RESET` is known to end.
    has_modes: bool,
    /// How many subscriptions it has of each [`SubscriptionKind`].
    subscriptions: [usize; 3],
    /// How many more confirmations the current request will get, once it has had one.
    confirmations_due: usize,
}

/// How a frame from the server relates to the oldest unanswered request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// It is the reply, or the last of the confirmations that stand for one.
    Reply,
    /// It confirms one channel of the request, and more confirmations follow.
    Confirmation,
    /// It is a message, or another push that no request asked for.
    Push,
}

impl Session {
    /// A connection that has this identity, and no other state.
    pub fn new(identity: Identity) -> Self {
        Self {
            identity,
            ..Self::default()
        }
    }

    /// Its login, protocol and database.
    #[inline]
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Whether `MULTI` is in force, so that commands are queued.
    #[inline]
    pub fn is_in_multi(&self) -> bool {
        self.is_in_multi
    }

    /// Whether it has sent `MULTI` or `WATCH`, and has yet to end that.
    #[inline]
    pub fn is_in_transaction(&self) -> bool {
        self.is_in_multi || self.is_watching
    }

    /// How many subscriptions of one kind it has.
    pub fn subscriptions(&self, kind: SubscriptionKind) -> usize {
        self.subscriptions[kind as usize]
    }

    /// Whether it has any subscription.
    #[inline]
    pub fn is_subscribed(&self) -> bool {
        self.subscriptions != [0; 3]
    }

    /// Whether it has state that a new connection with the same identity would lack.
    pub fn has_state(&self) -> bool {
        self.is_in_transaction() || self.has_modes || self.is_subscribed()
    }

    /// Takes the next whole frame from the server. `awaited` is the change that the oldest
    /// unanswered request asks for, if there is such a request and it asks for one.
    pub fn handle_frame(&mut self, awaited: Option<&Change>, frame: &[u8]) -> Arrival {
        let asked = match awaited {
            Some(Change::Subscription(subscription)) => Some(subscription),
            _ => None,
        };
        if !self.is_push(frame, asked.is_some()) {
            if let Some(change) = awaited {
                self.handle_reply(change, frame);
            }
            return Arrival::Reply;
        }
        let Some(confirmed) = Subscription::of(frame) else {
            return Arrival::Push;
        };
        let before = self.subscriptions(confirmed.kind);
        self.recount(confirmed.kind, frame);
        // A node also unsubscribes its clients unasked, when a slot leaves it.
        let Some(asked) = asked.filter(|asked| asked.is_like(confirmed)) else {
            return Arrival::Push;
        };
        self.confirmations_due = match (self.confirmations_due, asked.names) {
            (0, 0) => before.saturating_sub(1),
            (0, names) => names - 1,
            (due, _) => due - 1,
        };
        match self.confirmations_due {
            0 => Arrival::Reply,
            _ => Arrival::Confirmation,
        }
    }

    /// Takes the reply to a request that asked for `change`. The reply's first 16 bytes are enough.
    pub fn handle_reply(&mut self, change: &Change, reply: &[u8]) {
        const DISCARDED: [&[u8]; 7] = [
            b"-EXECABORT",
            b"-MOVED",
            b"-ASK",
            b"-CROSSSLOT",
            b"-TRYAGAIN",
            b"-CLUSTERDOWN",
            b"-REDIRECT",
        ];
        match (change, reply) {
            (Change::Exec, _) if DISCARDED.iter().any(|start| reply.starts_with(start)) => {
                self.end_transaction();
            }
            (_, [b'-' | b'!', ..]) => {}
            // The command only asked something, as `CLIENT ID` does, and set no mode.
            (Change::Mode, [b':' | b'$' | b'=', ..]) => {}
            _ => self.assume_success(change),
        }
    }

    /// Takes a request as accepted, for a connection whose replies cannot be matched to its requests.
    /// Without the confirmations, a subscriber counts as one until it sends `RESET`.
    pub fn assume_success(&mut self, change: &Change) {
        match change {
            Change::Reset => *self = Self::default(),
            Change::Exec | Change::Discard if self.is_in_multi => self.end_transaction(),
            Change::Exec | Change::Discard => {}
            _ if self.is_in_multi => {}
            Change::Multi => self.is_in_multi = true,
            Change::Watch => self.is_watching = true,
            Change::Unwatch => self.is_watching = false,
            Change::Mode => self.has_modes = true,
            Change::Subscription(subscription) => {
                let count = &mut self.subscriptions[subscription.kind as usize];
                *count = (*count).max(1);
            }
            Change::Auth(_) | Change::Hello { .. } | Change::Select(_) => {
                self.identity = self.identity.after(change);
            }
        }
    }

    /// RESP2 has no push type, so there a push is known by its first word. A subscriber can get no
    /// other array that starts with one of these words.
    #[inline]
    fn is_push(&self, frame: &[u8], is_subscribing: bool) -> bool {
        match frame.first() {
            Some(b'>') => true,
            Some(b'*') if !self.identity.is_resp3 && (is_subscribing || self.is_subscribed()) => {
                let kind = Arguments::new(frame).next().unwrap_or_default();
                matches!(kind, b"message" | b"pmessage" | b"smessage")
                    || Subscription::of(frame).is_some()
            }
            _ => false,
        }
    }

    /// A confirmation ends with a count: of shard channels, or of channels and patterns together.
    fn recount(&mut self, kind: SubscriptionKind, confirmation: &[u8]) {
        let last = confirmation.rsplit(|&byte| byte == b':').next();
        let count = last.and_then(|text| parse_integer(text.trim_ascii_end()));
        let count = count.and_then(|it| usize::try_from(it).ok()).unwrap_or(0);
        let others = match kind {
            SubscriptionKind::Channel => self.subscriptions(SubscriptionKind::Pattern),
            SubscriptionKind::Pattern => self.subscriptions(SubscriptionKind::Channel),
            SubscriptionKind::Shard => 0,
        };
        self.subscriptions[kind as usize] = count.saturating_sub(others);
    }

    fn end_transaction(&mut self) {
        (self.is_in_multi, self.is_watching) = (false, false);
    }
}
