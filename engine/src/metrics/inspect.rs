//! What the engine tells of its clients and links.

use std::sync::Arc;

use rdmux_protocol::session::Session;
use strum::{Display, VariantArray};

use super::PinReason;
use crate::driver::{ClientId, LinkId, Time};

/// How one client stands.
#[derive(Clone, Debug)]
pub struct ClientState {
    /// The client.
    pub id: ClientId,
    /// The link that it is using, or that its next ordinary request would go on.
    pub link: Option<LinkId>,
    /// How many of its requests await their replies.
    pub in_flight: usize,
    /// How many bytes are held for it.
    pub buffered: usize,
    /// How many of those are replies and messages that it has yet to read.
    pub unread: usize,
    /// The name that it has given itself, where the engine knows it.
    pub name: Option<String>,
    /// Its user, where the engine knows it.
    pub user: Option<String>,
    /// Its database, where the engine knows it.
    pub database: Option<u32>,
    /// Why it has been pinned, if it has.
    pub pinned_for: Option<PinReason>,
}

impl ClientState {
    pub(crate) fn new(id: ClientId, buffered: usize) -> Self {
        Self {
            id,
            link: None,
            in_flight: 0,
            buffered,
            unread: 0,
            name: None,
            user: None,
            database: None,
            pinned_for: None,
        }
    }

    pub(crate) fn describe(&mut self, session: &Session, name: &[u8], is_authenticated: bool) {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let identity = session.identity();
        let user = identity.login.as_ref().and_then(|login| login.user());
        self.name = (!name.is_empty()).then(|| text(name));
        self.user = is_authenticated.then(|| text(user.unwrap_or(b"default")));
        self.database = Some(identity.database);
    }
}

/// How one link stands.
#[derive(Clone, Debug)]
pub struct LinkState {
    /// The link.
    pub id: LinkId,
    /// What it is for.
    pub usage: LinkUse,
    /// Whether it carries subscriptions for clients that are not pinned.
    pub is_feed: bool,
    /// Whether it has yet to open, or to be given its identity and labels.
    pub is_setting_up: bool,
    /// Whether it owes a client a reply.
    pub is_busy: bool,
    /// For a lane, when and why the link that was last in its place ended.
    pub last_error: Option<(Time, Arc<str>)>,
}

/// What a link is for. It displays as its label in the metrics and in `rdmux status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum LinkUse {
    /// A lane, or a feed that many clients use.
    Shared,
    /// A lease, or one client's feed.
    Leased,
    /// A link whose lease has ended.
    Spare,
    /// A pinned client's own.
    Pinned,
    /// A client's own in dedicated mode.
    Dedicated,
    /// The link on which logins are checked.
    Checker,
}
