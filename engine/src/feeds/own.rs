//! The feeds that one client has to itself, at most one to a node.
//!
//! A client is *pinned to a cluster* when it has one to every primary, and all its requests go on them. That
//! gives it connections that can hold state, such as `CLIENT TRACKING`, and an id.

use rdmux_protocol::session::Identity;

use crate::context::Context;
use crate::io::Io;
use crate::links::Links;
use crate::{LinkId, NodeId};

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

    #[inline]
    pub(crate) fn id(&self) -> Option<i64> {
        self.id
    }

    /// Pins the client, unless a node has not said what it calls its link.
    pub(crate) fn pin(&mut self, cx: &Context) -> Option<i64> {
        let links = self.links.iter().map(|&id| &cx.links[id]);
        let ids = links.map(|link| Some((link.node(), link.server_id()?)));
        self.id = cx.io.settings.directory.add(ids.collect::<Option<_>>()?);
        self.id
    }

    pub(crate) fn tracking_target(&self) -> Option<i64> {
        self.tracking_target
    }

    pub(crate) fn track(&mut self, target: Option<i64>, io: &Io) {
        let old = std::mem::replace(&mut self.tracking_target, target);
        io.settings.directory.move_tracker(old, target);
    }

    pub(crate) fn add(&mut self, link: LinkId) {
        self.links.push(link);
    }

    pub(crate) fn handle_loss(&mut self, link: LinkId) {
        self.links.retain(|&it| it != link);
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

    pub(crate) fn close(&mut self, cx: &mut Context) {
        if let Some(id) = self.id.take() {
            self.track(None, &cx.io);
            cx.io.settings.directory.remove(id);
            // Others may know the client's id, and must not reach the links' next users by it.
            self.links
                .iter()
                .for_each(|&link| cx.links[link].forbid_reuse());
        }
        self.links
            .drain(..)
            .for_each(|id| drop(cx.links.recycle(id, &mut cx.io)));
    }
}
