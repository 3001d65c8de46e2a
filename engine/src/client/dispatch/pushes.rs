//! Acting on what a client's feeds say.

use super::{Dispatcher, Head};
use crate::context::Context;
use crate::driver::{LinkId, Topology};
use crate::io::{Io, Wait};
use crate::links::Piece;
use crate::links::feed::{Answer, Topic};
use crate::pubsub::{Ending, Message};
use crate::replies::Connection;

const INVALIDATE_ALL: &[u8] = b">2\r\n$10\r\ninvalidate\r\n_\r\n";
const INVALIDATE_ALL_IN_RESP2: &[u8] =
    b"*3\r\n$7\r\nmessage\r\n$20\r\n__redis__:invalidate\r\n$-1\r\n";

impl Dispatcher {
    pub(in crate::client) fn is_subscribed(&self) -> bool {
        (self.subscriber.as_ref()).is_some_and(|it| it.is_subscribed())
    }

    /// Takes the news of a cluster's new layout. Returns whether the client has been closed for it.
    pub(crate) fn follow_cluster(&mut self, old: &Topology, cx: &mut Context) -> bool {
        let follows_events = (self.subscriber.as_ref()).is_some_and(|it| it.follows_events());
        let (new, pin) = (&cx.io.topology, self.binding.own_feeds().id());
        // A new primary would lack the state that the client has on the others.
        if (follows_events || pin.is_some()) && !old.live_primaries().eq(new.live_primaries()) {
            self.close(None, &mut cx.io);
            return true;
        }
        // A slot's new node does not know who has read from it. The old one has invalidated the keys that it
        // gave away, but not those that were read as missing.
        if old.fingerprint() != new.fingerprint()
            && pin.is_some_and(|id| cx.io.settings.commons.directory.gets_invalidations(id))
        {
            if self.binding.session().identity().is_resp3 {
                self.handle_push(INVALIDATE_ALL, cx);
            } else if self.is_subscribed() {
                self.handle_push(INVALIDATE_ALL_IN_RESP2, cx);
            }
        }
        false
    }

    pub(crate) fn handle_message(&mut self, message: &mut Message<'_>, io: &mut Io) {
        if keeps_up(self.binding.connection(), io) {
            let is_resp3 = self.binding.session().identity().is_resp3;
            message.give(is_resp3, self.binding.connection(), io);
        }
    }

    /// Starts to pass on a large message whose `start` has come, unless something else is due to the client. Returns
    /// whether it has.
    pub(crate) fn begin_message(&mut self, start: &[u8], io: &mut Io) -> bool {
        let is_free = self.replies().is_empty() && self.wait == Wait::Request;
        if is_free {
            self.binding.replies_mut().begin_message();
            let is_resp3 = self.binding.session().identity().is_resp3;
            let mark = if is_resp3 { b">" } else { b"*" };
            self.binding.connection().pass_on(mark, false, io);
            self.binding.connection().pass_on(&start[1..], false, io);
        }
        is_free
    }

    pub(crate) fn continue_message(&mut self, piece: Piece<'_>, io: &mut Io) {
        self.binding
            .connection()
            .pass_on(piece.bytes, piece.is_last, io);
        if piece.is_last {
            self.binding.replies_mut().end(io);
        }
    }

    /// Whether a feed has yet to answer one of the client's requests.
    pub(in crate::client) fn is_subscribing(&self) -> bool {
        self.replies().feed().is_some() || self.wait == Wait::Confirmation
    }

    pub(crate) fn handle_push(&mut self, frame: &[u8], cx: &mut Context) {
        if keeps_up(self.binding.connection(), &mut cx.io) {
            self.binding.replies_mut().notify(frame, &mut cx.io);
        }
    }

    pub(crate) fn handle_feed_answer(
        &mut self,
        link: LinkId,
        answer: Answer,
        frame: &[u8],
        cx: &mut Context,
    ) {
        let (subscriber, binding) = (self.subscriber.get_or_insert_default(), &mut self.binding);
        if let Some(ending) = subscriber.handle_answer(link, answer, frame, binding, cx) {
            self.wait = Wait::Turn;
            if ending == Ending::Answered {
                self.head = Head::Answered;
            }
            cx.io.woken.push(self.binding.client());
        }
    }

    pub(crate) fn handle_end_of_subscription(&mut self, topic: &Topic, cx: &mut Context) {
        let subscriber = self.subscriber.get_or_insert_default();
        subscriber.handle_end(topic, &mut self.binding, cx);
    }

    /// Ends the client's subscriptions, and closes its own feeds.
    pub(super) fn leave_feeds(&mut self, cx: &mut Context) {
        self.binding.close_feeds(cx);
        if let Some(subscriber) = self.subscriber.take() {
            subscriber.unsubscribe_all(self.binding.client(), cx);
        }
    }
}

/// A feed is always read, for the sake of its other users. So a client that falls too far behind is closed,
/// as a server would close it.
fn keeps_up(connection: &mut Connection, io: &mut Io) -> bool {
    let backlog = connection.backlog();
    if backlog > io.settings.thresholds.unread {
        let behind = backlog >> 20;
        tracing::warn!("closing a subscriber that has fallen {behind} MiB behind");
        connection.abort(io);
    }
    !connection.is_closing()
}
