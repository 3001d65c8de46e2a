//! The feeds that one client has to itself, at most one to a node.
//!
//! A client is *pinned to a cluster* when it has one to every primary, and all its requests go on them. That
//! gives it connections that can hold state, such as `CLIENT TRACKING`, and an id.

use rdmux_protocol::session::Identity;

use super::{Binding, Traffic};
use crate::context::Context;
use crate::driver::{LinkId, NodeId};
use crate::io::{Io, Stop, Wait};
use crate::links::{Links, Need};

#[derive(Debug, Default)]
pub(crate) struct OwnFeeds {
    /// In the order in which they were opened.
    links: Vec<LinkId>,
    /// Its cluster-wide id, if it is pinned.
    id: Option<i64>,
    /// The id of the client that gets its invalidations, if it has turned tracking on.
    tracking_target: Option<i64>,
}

impl OwnFeeds {
    pub(crate) fn links(&self) -> &[LinkId] {
        &self.links
    }

    pub(crate) fn to(&self, node: NodeId, links: &Links) -> Option<LinkId> {
        (self.links.iter().copied()).find(|&id| links[id].node() == node)
    }

    pub(crate) fn id(&self) -> Option<i64> {
        self.id
    }

    /// Pins the client, unless a node has not said what it calls its link.
    pub(crate) fn pin(&mut self, cx: &Context) -> Option<i64> {
        let links = self.links.iter().map(|&id| &cx.links[id]);
        let ids = links.map(|link| Some((link.node(), link.server_id()?)));
        let directory = &cx.io.settings.commons.directory;
        self.id = directory.add(ids.collect::<Option<_>>()?);
        self.id
    }

    pub(crate) fn tracking_target(&self) -> Option<i64> {
        self.tracking_target
    }

    pub(crate) fn track(&mut self, target: Option<i64>, io: &Io) {
        let old = std::mem::replace(&mut self.tracking_target, target);
        io.settings.commons.directory.move_tracker(old, target);
    }

    /// Has the feeds follow their client from one identity to another, with their subscriptions.
    pub(crate) fn switch(&self, from: &Identity, to: &Identity, cx: &mut Context) {
        for &id in &self.links {
            cx.links.switch_feed(id, from, to, &mut cx.io);
        }
    }

    #[inline]
    pub(crate) fn release_unused(&mut self, cx: &mut Context) {
        self.links.retain(|&id| {
            let is_in_use =
                self.id.is_some() || cx.links[id].feed().is_some_and(|it| it.is_in_use());
            if !is_in_use {
                cx.links.release(id, &mut cx.io);
            }
            is_in_use
        });
    }
}

impl Binding {
    /// The feeds to these nodes that the client's subscriptions go on, once all are ready.
    pub(crate) fn feeds(
        &mut self,
        nodes: impl IntoIterator<Item = NodeId>,
        may_share: bool,
        cx: &mut Context,
    ) -> Result<Vec<LinkId>, Stop> {
        // Every one is asked for before any is waited for, so that they open together.
        let feeds: Vec<_> = (nodes.into_iter().map(|it| self.feed(it, may_share, cx))).collect();
        let (refused, rest): (Vec<_>, Vec<_>) =
            (feeds.into_iter()).partition(|it| matches!(it, Err(Stop::Refused(_))));
        refused.into_iter().chain(rest).collect()
    }

    fn feed(&mut self, node: NodeId, may_share: bool, cx: &mut Context) -> Result<LinkId, Stop> {
        let is_shared = may_share && cx.io.settings.share_subscriptions && !self.is_pinned();
        if is_shared {
            let mut login_only = Identity::default();
            login_only.login = self.session.identity().login.clone();
            self.visit(login_only, cx);
        }
        // A lease that is kept for its name would be a second connection for the subscriber.
        self.end_lease(cx);
        let (pool, need) = match self.membership.visited().filter(|_| is_shared) {
            Some(pool) => (pool, Need::SharedFeed),
            None => (self.pool(), Need::OwnFeed),
        };
        if let Some(own) = self.feeds.to(node, &cx.links).filter(|_| !is_shared) {
            return cx.links.when_ready(self.client, own, &cx.io);
        }
        let id = self.acquire(pool, node, need, cx)?;
        if !is_shared {
            // Only the first feed gets the labels, so that `CLIENT LIST` shows the client's name
            // once.
            if self.feeds.links().is_empty() {
                self.give_labels(id, cx);
            }
            self.feeds.links.push(id);
        }
        cx.links.when_ready(self.client, id, &cx.io)
    }

    pub(crate) fn own_feeds(&self) -> &OwnFeeds {
        &self.feeds
    }

    pub(crate) fn own_feeds_mut(&mut self) -> &mut OwnFeeds {
        &mut self.feeds
    }

    /// Whether the client is pinned to a cluster, which means that it has a feed to every primary.
    pub(crate) fn is_pinned(&self) -> bool {
        self.feeds.id().is_some()
    }

    /// The feed that takes a pinned client's requests for a node, in place of lanes and leases.
    pub(super) fn pin_to(&self, node: NodeId, cx: &Context) -> Option<LinkId> {
        let is_pinned = self.is_pinned() && !self.is_visiting();
        is_pinned.then(|| self.feeds.to(node, &cx.links))?
    }

    /// Like [`lane`](Self::lane), but a pinned client gets its own link.
    #[inline]
    pub(crate) fn link_for_job(
        &mut self,
        node: NodeId,
        traffic: Traffic,
        behind: Option<LinkId>,
        cx: &mut Context,
    ) -> Result<LinkId, Stop> {
        match self.pin_to(node, cx) {
            None => self.lane(node, traffic, behind, cx),
            Some(own) if behind.is_some_and(|it| it != own) => Err(Wait::Replies.into()),
            Some(own) => {
                self.timeouts.await_late_replies(node, cx)?;
                cx.links.when_ready(self.client, own, &cx.io)
            }
        }
    }

    pub(crate) fn close_feeds(&mut self, cx: &mut Context) {
        self.lease.take_if(|it| self.feeds.links().contains(it));
        if let Some(id) = self.feeds.id {
            self.feeds.track(None, &cx.io);
            cx.io.settings.commons.directory.remove(id);
        }
        let OwnFeeds { links, id, .. } = std::mem::take(&mut self.feeds);
        for link in links {
            match id {
                // Others may know the client's id, and must not reach the links' next users by it.
                Some(_) => cx.links.close(link, &mut cx.io),
                None => cx.links.recycle(link, &mut cx.io),
            };
        }
    }

    pub(crate) fn handle_feed_lost(&mut self, link: LinkId) {
        self.lease.take_if(|it| *it == link);
        self.feeds.links.retain(|&it| it != link);
    }
}
