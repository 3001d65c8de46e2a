//! Answering the head request from the [cache](crate::cache).

use rdmux_protocol::command::Command;

use super::Dispatcher;
use crate::cache::{Query, Read, Verdict};
use crate::context::Context;
use crate::io::{Io, Outcome, Step, Wait};

impl Dispatcher {
    /// Call before a command is sent.
    #[inline]
    pub(super) fn suspend_cache_for(&mut self, command: &Command, io: &Io) {
        if command.is_unreported() && self.login.is_authenticated() {
            self.suspension = Some(io.settings.commons.unreported.begin());
        }
    }

    /// Ends the client's suspension of the cache, if all that it has sent has run.
    #[inline]
    pub(super) fn resume_cache(&mut self) {
        if self.suspension.is_some()
            && self.replies().is_empty()
            && !self.binding.session().is_in_multi()
        {
            self.suspension = None;
        }
    }
    /// For a read that any lane could take. Returns `None` if it must go to the server.
    #[inline(never)]
    pub(super) fn consult_cache(
        &mut self,
        read: Read<'_>,
        following: &[u8],
        cx: &mut Context,
    ) -> Option<Outcome> {
        let binding = &mut self.binding;
        // A pinned client may track keys itself, or have told the server not to touch them. A link that a client
        // keeps for its name stands for it at the server, which must see it used.
        if binding.session().is_in_transaction()
            || binding.is_pinned()
            || binding.current_lease().is_some()
        {
            return None;
        }
        let query = Query {
            client: binding.client(),
            pool: binding.pool(),
            read,
            following,
            is_settled: binding.replies().is_empty() && !binding.timeouts().may_have_late_replies(),
            expected_size: binding.window().expected_size(),
        };
        match cx
            .cache
            .consult(query, &mut self.reader, &mut cx.links, &mut cx.io)
        {
            Verdict::Miss => None,
            Verdict::Wait => Some(Err(Wait::Cache.into())),
            Verdict::Hit(reply, link) => {
                binding.note_use(link, cx);
                (cx.io.tally).count_reply(query.client, binding.stamp(), reply.len(), 0);
                binding.replies_mut().answer_shared(&reply, &mut cx.io);
                Some(Ok(Step::Done))
            }
        }
    }
}
