//! Leaving a link unread while one client's replies come faster than it takes them.
//!
//! The [window](crate::binding::window) usually keeps a client's replies in bounds, but it judges their size by
//! earlier ones. When they turn out far larger, a link that owes nothing to any other client is
//! *paused*, so that the server holds the replies as it would for a direct connection.

use super::Dispatcher;
use crate::context::Context;
use crate::driver::{LinkId, Stream};
use crate::links::Taker;
use crate::replies::Replies;

/// The links that are not being read until one client has had more of its replies.
#[derive(Debug, Default)]
pub(super) struct PausedLinks(Vec<LinkId>);

impl PausedLinks {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn contains(&self, link: LinkId) -> bool {
        self.0.contains(&link)
    }

    /// Has those links read again whose replies the client now has room for.
    #[inline]
    pub(super) fn resume_drained(&mut self, limit: usize, replies: &Replies, cx: &mut Context) {
        self.0.retain(|&link| {
            let stays_paused = is_flooding(link, limit, replies);
            if !stays_paused {
                resume(link, cx);
            }
            stays_paused
        });
    }

    pub(super) fn resume_all(&mut self, cx: &mut Context) {
        for link in self.0.drain(..) {
            resume(link, cx);
        }
    }
}

impl Dispatcher {
    /// Returns whether a link whose next reply is for this client should be left unread for now.
    pub(crate) fn pause_link(&mut self, link: LinkId, cx: &mut Context) -> bool {
        let (client, in_flight) = (self.binding.client(), self.replies().len());
        let is_alone = || {
            cx.links[link].takers().all(|taker| match taker {
                Taker::Client(to, _) => to == client,
                taker => matches!(taker, Taker::Run(_) | Taker::Script | Taker::Nobody),
            })
        };
        let must_pause = self.binding.window().overshoot(in_flight) >= backlog_limit(cx)
            && is_flooding(link, backlog_limit(cx), self.replies())
            && is_alone();
        self.set_paused(link, must_pause, cx)
    }

    /// Returns whether one of the client's own feeds should be left unread for now. The server then holds the
    /// messages, as it would for a direct connection.
    pub(crate) fn pause_feed(&mut self, link: LinkId, cx: &mut Context) -> bool {
        let must_pause = self.connection().unread() >= self.unread_limit(cx);
        self.set_paused(link, must_pause, cx)
    }

    fn set_paused(&mut self, link: LinkId, is_paused: bool, cx: &mut Context) -> bool {
        self.paused_links.0.retain(|&it| it != link);
        if is_paused {
            self.paused_links.0.push(link);
            // The client may read nothing until it has written the rest of its pipeline.
            self.binding.connection().unthrottle(&mut cx.io);
        }
        is_paused
    }

    /// How much of the client's output may be unread before the links that add to it are paused.
    #[inline]
    pub(super) fn unread_limit(&self, cx: &Context) -> usize {
        match self.replies().is_amid_message() {
            true => 1,
            false => backlog_limit(cx),
        }
    }
}

/// How much of a client's replies may be unread before the proxy holds the rest back.
pub(super) fn backlog_limit(cx: &Context) -> usize {
    (cx.io.settings.thresholds.unread).min(cx.io.budget.allowance())
}

/// Whether a link's replies would only add to a backlog: of unread replies, or in a cluster of replies that
/// wait for an earlier one from another link.
fn is_flooding(link: LinkId, limit: usize, replies: &Replies) -> bool {
    replies.connection().unread() >= limit
        || replies.held() >= limit && replies.can_do_without(link)
}

fn resume(id: LinkId, cx: &mut Context) {
    if let Some(link) = cx.links.get_mut(id) {
        link.restart_timeouts(cx.io.now);
        cx.io.streams.requeue(Stream::Link(id));
    }
}
