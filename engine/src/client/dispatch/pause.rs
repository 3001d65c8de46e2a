//! What a pause does to a client that shares links.
//!
//! Its next request is held, unless that has been begun or belongs with earlier ones. The client is then *at rest* once
//! its replies have come. If it has no state at the server, it outlasts the end of that, and any server can take it up.

use rdmux_protocol::command::Behaviour;

use super::{Dispatcher, Head, Input};
use crate::context::Context;
use crate::io::{BLOCKED_AFTER, Io, Wait};

impl Dispatcher {
    /// What its next request waits for in a pause, if anything.
    #[cold]
    pub(super) fn wait_in_pause(&self, input: Input<'_>) -> Option<Wait> {
        // The session shows whether a transaction is open only when its `MULTI` or `EXEC` has been answered.
        if !self.is_amid_request() && !self.replies().is_empty() {
            return Some(Wait::Replies);
        }
        // Only the server that has a client's writes can say how far they have been copied.
        let is_about_writes = self.binding.has_written()
            && self.binding.anchor().has_used_server()
            && matches!(input, Input::Whole(request, _) if matches!(Behaviour::of(request), Behaviour::Wait | Behaviour::WaitAof));
        (!self.is_midway() && !is_about_writes).then_some(Wait::Resume)
    }

    /// Whether a request or a transaction is under way, apart from the replies that are awaited.
    fn is_midway(&self) -> bool {
        self.is_amid_request() || self.binding.session().is_in_multi()
    }

    fn is_amid_request(&self) -> bool {
        use Wait::*;
        self.head != Head::New
            || self.binding.has_begun_request()
                && !matches!(
                    self.wait,
                    Request | Turn | Replies | Reader | Memory | Resume
                )
            || !self.login.is_idle()
            || self.binding.is_visiting()
    }

    /// Whether a pause has yet to bring it to rest. One request that has blocked does not count, since it may never end.
    pub(in crate::client) fn is_busy(&self, cx: &Context) -> bool {
        let link = self.replies().blocked_on().and_then(|it| cx.links.get(it));
        let is_blocked = link.is_some_and(|it| it.has_been_quiet(BLOCKED_AFTER, cx.io.now));
        self.is_midway() || self.replies().len() > usize::from(is_blocked)
    }

    /// Call before the end of a link or of a server is allowed to close it.
    pub(in crate::client) fn let_go_if_paused(&mut self, io: &Io) {
        let has_state =
            self.binding.session().has_state() || self.is_subscribed() || self.binding.is_pinned();
        if io.is_paused
            && !self.is_midway()
            && self.replies().is_empty()
            && !has_state
            && !self.binding.anchor().is_lost()
        {
            self.binding.forget_server();
            self.login.forget_server();
            // A cluster follows the fate of each shard's writes.
            if self.has_one_server {
                self.binding.writes().leave();
            }
        }
    }
}
