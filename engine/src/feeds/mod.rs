//! Subscriptions of clients that are not pinned.
//!
//! A *feed* is a link that is subscribed to topics. A client's *own* feed has the client's identity. A
//! *shared* feed serves every client of one login, and always speaks RESP2. Either way the proxy
//! writes each client's confirmations itself, since no one server knows the client's count.

mod feed;
mod joins;
mod message;
mod own;
mod request;
mod subscriber;
mod topic;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use feed::Feed;
pub(crate) use feed::{Answer, News};
pub use joins::Joins;
pub(crate) use joins::{Join, Publisher};
pub(crate) use message::Message;
pub(crate) use own::OwnFeeds;
pub(crate) use subscriber::{Ending, Subscriber};
pub(crate) use topic::{INVALIDATIONS, Topic};

use crate::budget::Unused;
use crate::context::Context;
use crate::ids::PoolId;
use crate::io::Io;
use crate::link::{Link, Piece, Role};
use crate::{ClientId, LinkId, NodeId};

/// Every feed of the worker. Each is a member of its pool, which therefore outlasts it.
#[derive(Debug, Default)]
pub(crate) struct Feeds {
    open: BTreeMap<LinkId, Entry>,
    shared: BTreeMap<(PoolId, NodeId), LinkId>,
}

#[derive(Debug, Default)]
struct Entry {
    feed: Feed,
    /// The frame that is arriving. It is gathered whole, since its client has other links too.
    frame: Unused,
    /// The frame is a large message that is going to the feed's owner in pieces.
    is_passing: bool,
}

impl Feeds {
    pub(crate) fn shared(&self, pool: PoolId, node: NodeId) -> Option<LinkId> {
        self.shared.get(&(pool, node)).copied()
    }

    pub(crate) fn get_mut(&mut self, link: LinkId) -> Option<&mut Feed> {
        self.open.get_mut(&link).map(|entry| &mut entry.feed)
    }

    pub(crate) fn will_answer(&self, client: ClientId) -> bool {
        self.open.values().any(|it| it.feed.will_answer(client))
    }

    /// Offers the start of the arriving frame to `take`, if that is a message for this client. If it is taken, the
    /// rest [passes by](Self::pass_by).
    pub(crate) fn hand_over(
        &mut self,
        link: LinkId,
        client: ClientId,
        io: &mut Io,
        take: impl FnOnce(&[u8], &mut Io) -> bool,
    ) {
        if let Some(entry) = self.open.get_mut(&link)
            && entry.feed.is_message_for(&entry.frame, client)
            && take(&entry.frame, io)
        {
            entry.frame = Unused::default();
            entry.is_passing = true;
        }
    }

    /// Whether a piece belongs to a message that has been handed over.
    pub(crate) fn pass_by(&mut self, link: LinkId, piece: Piece<'_>) -> bool {
        let entry = self.open.get_mut(&link).filter(|it| it.is_passing);
        entry.map(|it| it.is_passing = !piece.is_last).is_some()
    }

    /// Returns a frame at its last piece. After an error the feed must be closed.
    pub(crate) fn gather<'a>(
        &mut self,
        link: LinkId,
        piece: Piece<'a>,
        io: &mut Io,
    ) -> Result<Option<Cow<'a, [u8]>>, String> {
        if piece.is_first() && piece.is_last {
            return Ok(Some(piece.bytes.into()));
        }
        let Some(Entry { frame, .. }) = self.open.get_mut(&link) else {
            return Ok(None);
        };
        if piece.length > io.settings.max_client_buffer {
            return Err("a message is larger than --max-client-buffer".into());
        }
        frame.followed_by(piece.bytes);
        frame.keep_rest(piece.bytes, 0, io.budget.account());
        Ok(piece.is_last.then(|| std::mem::take(frame).to_vec().into()))
    }
}

/// Makes a feed of a link that has just been given that role.
pub(crate) fn adopt(id: LinkId, cx: &mut Context) {
    let link = &cx.links[id];
    if let Role::Feed(pool, owner) = link.role() {
        cx.pools.add_member(pool);
        cx.feeds.open.insert(id, Entry::default());
        if owner.is_none() {
            cx.feeds.shared.insert((pool, link.node()), id);
        }
    }
}

/// Forgets a feed whose link has ended. Returns the clients that listened to it or waited for it.
pub(crate) fn forget(link: &Link, cx: &mut Context) -> BTreeSet<ClientId> {
    let (Role::Feed(pool, owner), Some(entry)) = (link.role(), cx.feeds.open.remove(&link.id()))
    else {
        return BTreeSet::new();
    };
    if owner.is_none() {
        cx.feeds.shared.remove(&(pool, link.node()));
    }
    cx.pools.leave(pool);
    entry.feed.users()
}

fn close(id: LinkId, cx: &mut Context) {
    if let Some(link) = cx.links.recycle(id, &mut cx.io) {
        forget(&link, cx);
        cx.pools.wake_waiters(&mut cx.io);
    }
}

/// Makes a spare of a client's own feed that is not in use, so that its next subscription need not wait
/// for a link to open.
fn release(id: LinkId, cx: &mut Context) {
    let is_clean = |it: &Entry| it.feed.is_silent() && it.frame.is_empty() && !it.is_passing;
    match cx.links.get(id).map(Link::role) {
        Some(Role::Feed(pool, _)) if cx.feeds.open.get(&id).is_some_and(is_clean) => {
            cx.feeds.open.remove(&id);
            cx.pools.release(id, &mut cx.links, &mut cx.io);
            cx.pools.leave(pool);
            cx.pools.wake_waiters(&mut cx.io);
        }
        _ => close(id, cx),
    }
}

/// Closes the shared feeds that nobody has used for a while.
pub(crate) fn sweep(cx: &mut Context) {
    let is_spent = |id: &LinkId| {
        !cx.feeds.open[id].feed.is_in_use()
            && cx.links[*id].has_been_idle(cx.io.settings.spare_timeout, cx.io.now)
    };
    let shared = cx.feeds.shared.values().copied();
    for id in shared.filter(is_spent).collect::<Vec<_>>() {
        close(id, cx);
    }
}

/// Does something with a feed and its link, unless it has ended.
fn with_feed(id: LinkId, cx: &mut Context, action: impl FnOnce(&mut Feed, &mut Link, &mut Io)) {
    if let Some(feed) = cx.feeds.get_mut(id) {
        action(feed, &mut cx.links[id], &mut cx.io);
    }
}
