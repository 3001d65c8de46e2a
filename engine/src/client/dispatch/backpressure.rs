//! Leaving a link unread while one client's replies come faster than it takes them.
//!
//! The [window](crate::binding::window) usually keeps a client's replies in bounds, but it judges their size by
//! earlier ones. When they turn out far larger, a link that owes nothing to any other client is
//! *paused*, so that the server holds the replies as it would for a direct connection.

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

    pub(super) fn set(&mut self, link: LinkId, is_paused: bool) {
        self.0.retain(|&it| it != link);
        self.0.extend(is_paused.then_some(link));
    }

    /// Returns whether the link is now paused. `overshoot` is how many more bytes the client's window
    /// expects than it would have admitted.
    pub(super) fn pause_if_flooding(
        &mut self,
        link: LinkId,
        overshoot: usize,
        replies: &mut Replies,
        cx: &mut Context,
    ) -> bool {
        let is_alone = || {
            cx.links[link].takers().all(|taker| match taker {
                Taker::Client(to, _) => to == replies.connection().id(),
                taker => matches!(taker, Taker::Run(_) | Taker::Script | Taker::Nobody),
            })
        };
        let must_pause = overshoot >= backlog_limit(cx)
            && is_flooding(link, backlog_limit(cx), replies)
            && is_alone();
        self.set(link, must_pause);
        if must_pause {
            // The client may read nothing until it has written the rest of its pipeline.
            replies.connection_mut().unthrottle(&mut cx.io);
        }
        must_pause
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

/// How much of a client's replies may be unread before the proxy holds the rest back.
pub(super) fn backlog_limit(cx: &Context) -> usize {
    let limits = &cx.io.settings.thresholds;
    limits.unread.min(cx.io.budget.allowance(limits))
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
