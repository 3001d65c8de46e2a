//! One request of a subscriber's, from when its feeds are asked until they have all answered.

use super::with_feed;
use crate::context::Context;
use crate::driver::{ClientId, LinkId};
use crate::links::feed::{Answer, Feed, Filter, Topic, Verb};
use crate::resp::PING;

#[derive(Debug)]
pub(super) struct Request {
    /// `None` for `PING`.
    verb: Option<Verb>,
    topics: Vec<Topic>,
    /// The feeds that it joins.
    feeds: Vec<(LinkId, Filter)>,
    /// How many questions have yet to be answered.
    awaited: usize,
    /// The first answer that was no confirmation.
    reply: Option<Vec<u8>>,
    /// A node has refused it, and what the others have subscribed to is being given up.
    is_withdrawn: bool,
}

impl Request {
    /// A request that ends when `pings` feeds have answered a `PING`, which they have been sent.
    pub(super) fn pinged(verb: Option<Verb>, topics: Vec<Topic>, pings: usize) -> Self {
        Self {
            verb,
            topics,
            feeds: Vec::new(),
            awaited: pings,
            reply: None,
            is_withdrawn: false,
        }
    }

    /// A request of the proxy's own, with an empty reply, that ends when a feed has answered all that it has
    /// been asked. It follows a refused subscription, whose topics the feed is leaving, since the client's
    /// next command may go on that feed.
    pub(super) fn fence(id: LinkId, client: ClientId, cx: &mut Context) -> Self {
        with_feed(id, cx, |feed| feed.ping(client, PING));
        Self {
            reply: Some(Vec::new()),
            ..Self::pinged(None, Vec::new(), 1)
        }
    }

    /// Starts to subscribe. The last feed is asked for all the topics, once the others have been
    /// subscribed to those that have events.
    pub(super) fn join(
        verb: Verb,
        topics: Vec<Topic>,
        feeds: Vec<(LinkId, Filter)>,
        client: ClientId,
        cx: &mut Context,
    ) -> Self {
        let awaited = feeds.len();
        let request = Self {
            feeds,
            ..Self::pinged(Some(verb), topics, awaited)
        };
        request.each_joined(cx, |feed, topic| feed.begin_join(client, topic));
        request.ask_to_join(client, cx);
        request
    }

    pub(super) fn verb(&self) -> Option<Verb> {
        self.verb
    }

    pub(super) fn topics(&self) -> &[Topic] {
        &self.topics
    }

    pub(super) fn feeds(&self) -> &[(LinkId, Filter)] {
        &self.feeds
    }

    pub(super) fn is_last_feed(&self, id: LinkId) -> bool {
        self.feeds.last().is_some_and(|&(last, _)| last == id)
    }

    pub(super) fn is_answered(&self) -> bool {
        self.awaited == 0
    }

    pub(super) fn count(&mut self, answer: &Answer, frame: &[u8]) {
        match *answer {
            Answer::Confirmed { is_last, .. } => self.awaited -= usize::from(is_last),
            Answer::Reply => {
                self.reply.get_or_insert_with(|| frame.into());
                self.awaited -= 1;
            }
        }
    }

    /// Carries on with a subscription after an answer from `from`, if no other is due.
    pub(super) fn take_next_step(&mut self, from: LinkId, client: ClientId, cx: &mut Context) {
        let is_from_last = self.is_last_feed(from);
        // `awaited` counts the last feed even before it is asked, so the others have all answered
        // when it is 1.
        if self.awaited == usize::from(!is_from_last) && !self.is_withdrawn {
            match self.reply {
                Some(_) => self.withdraw(client, cx),
                None if is_from_last => {}
                None => self.ask_to_join(client, cx),
            }
        }
    }

    /// Gives up the topics that have not been confirmed. Returns the first answer that was no
    /// confirmation, which is empty if there was none.
    pub(super) fn finish(self, client: ClientId, cx: &mut Context) -> Vec<u8> {
        self.each_joined(cx, |feed, topic| feed.end_join(client, topic));
        self.reply.unwrap_or_default()
    }

    /// Asks the last feed if only that is awaited, and otherwise the others.
    ///
    /// A feed is asked even for topics that it has, so that the server judges each client's request, and so
    /// that its confirmation marks where the client's messages begin.
    fn ask_to_join(&self, client: ClientId, cx: &mut Context) {
        let (Some(verb), Some((last, others))) = (self.verb, self.feeds.split_last()) else {
            return;
        };
        let feeds = match self.awaited {
            1 => std::slice::from_ref(last),
            _ => others,
        };
        for &(id, filter) in feeds {
            let topics = self.topics.iter().filter(|it| filter.suits(it));
            let topics: Vec<_> = topics.cloned().collect();
            with_feed(id, cx, |it| it.ask(Some(client), verb, &topics));
        }
    }

    /// Starts to leave the topics that have not been confirmed. The client waits for that, since its next
    /// request may go on one of the feeds.
    fn withdraw(&mut self, client: ClientId, cx: &mut Context) {
        self.each_joined(cx, |feed, topic| {
            if feed.is_unconfirmed(client, topic) {
                feed.leave(client, topic);
            }
        });
        for &(id, _) in &self.feeds {
            with_feed(id, cx, |feed| feed.ping(client, PING));
        }
        (self.is_withdrawn, self.awaited) = (true, self.feeds.len());
    }

    /// Does something with each feed, for each of the topics that is joined on it.
    fn each_joined(&self, cx: &mut Context, action: impl Fn(&mut Feed, &Topic)) {
        for &(id, filter) in &self.feeds {
            with_feed(id, cx, |feed| {
                for topic in self.topics.iter().filter(|it| filter.suits(it)) {
                    action(feed, topic);
                }
            });
        }
    }
}
