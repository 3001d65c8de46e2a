//! One client's subscriptions, and its request to change them.
//!
//! The client stays unpinned, so it can run other commands under RESP3, or after it has unsubscribed.

use std::collections::{BTreeMap, BTreeSet};

use super::feed::{Answer, Feed, Filter};
use super::topic::{INVALIDATIONS, Kind, Topic, Verb};
use super::with_feed;
use crate::binding::Binding;
use crate::connection::Connection;
use crate::context::Context;
use crate::io::Io;
use crate::link::Link;
use crate::outcome::{Outcome, Refusal, Step, Stop, Wait, unsupported};
use crate::redirect::{Redirect, Redirects, endless_redirects};
use crate::resp::{PING, error_line, printable_name};
use crate::slots::slot_of;
use crate::{ClientId, LinkId, NodeId};

const ALLOWED: &str =
    "only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context";

#[derive(Debug, Default)]
pub(crate) struct Subscriber {
    /// The feeds that each of its topics comes from.
    topics: BTreeMap<Topic, Vec<LinkId>>,
    /// How many of the topics are shard channels, which a server counts apart.
    shard_channels: usize,
    /// The node of its channels and patterns. Their messages keep their order by coming from one node.
    node: Option<NodeId>,
    /// The head request, from when a feed is asked until the client has been answered.
    request: Option<Request>,
    /// How the head request has been turned away.
    redirects: Option<Redirects>,
}

#[derive(Debug)]
struct Request {
    /// `None` for `PING`.
    verb: Option<Verb>,
    topics: Vec<Topic>,
    /// The feeds that it joins. The last is asked for all the topics, once the others have been
    /// subscribed to those that have events.
    feeds: Vec<(LinkId, Filter)>,
    /// How many questions have yet to be answered.
    awaited: usize,
    /// The first answer that was no confirmation.
    reply: Option<Vec<u8>>,
    /// A node has refused it, and what the others have subscribed to is being given up.
    is_withdrawn: bool,
}

impl Subscriber {
    #[inline]
    pub(crate) fn is_subscribed(&self) -> bool {
        !self.topics.is_empty()
    }

    /// Whether it would miss events from a node that has become a primary.
    pub(crate) fn follows_events(&self) -> bool {
        let asked = self.request.iter().flat_map(|it| &it.topics);
        self.topics.keys().chain(asked).any(Topic::has_events)
    }

    /// Takes a subscription, or under RESP2 any command of a subscriber's.
    pub(crate) fn dispatch(
        &mut self,
        request: &[u8],
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Outcome {
        if let Some(at) = self.redirects.as_ref().and_then(|it| it.pause(cx.io.now)) {
            cx.io.timers.wake_at(binding.client(), at);
            return Err(Wait::Pause.into());
        }
        let is_large = request.len() > cx.io.settings.thresholds.shared_request;
        let asked = match Verb::of(request) {
            Some((verb, topics)) if verb.is_joining => {
                match self.join(verb, topics.collect(), is_large, binding, cx) {
                    // With one server out of reach, the client is closed as for any other request.
                    Err(Stop::Refused(refusal))
                        if cx.io.topology.is_cluster()
                            || !matches!(refusal, Refusal::Unreachable(_)) =>
                    {
                        self.redirects = None;
                        return Ok(Step::Reply(refusal.to_reply().into()));
                    }
                    result => result?,
                }
            }
            Some((verb, topics)) => self.leave(verb, topics.collect(), binding.client(), cx),
            None => match printable_name(request) {
                name if name != "ping" => {
                    let error = format!("ERR Can't execute '{name}': {ALLOWED}");
                    return Ok(Step::Reply(error_line(&error).into()));
                }
                _ if is_large => return Err(unsupported(request, "its argument is too long")),
                _ => self.ping(request, binding.client(), cx),
            },
        };
        binding.end_wait();
        if asked.awaited == 0 {
            return Ok(Step::Reply(self.finish_leaving(asked, binding, cx).into()));
        }
        self.request = Some(asked);
        Err(Wait::Confirmation.into())
    }

    fn ping(&self, request: &[u8], client: ClientId, cx: &mut Context) -> Request {
        if let Some(&id) = self.topics.values().flatten().next() {
            with_feed(id, cx, |feed, link, io| {
                feed.ping(client, request, link, io)
            });
        }
        Request::new(None, Vec::new(), 1)
    }

    fn join(
        &mut self,
        verb: Verb,
        topics: Vec<Topic>,
        is_large: bool,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Result<Request, Stop> {
        // Two kinds of subscription need a feed of the client's own. A server may close the
        // connection that a large request comes on. And it sends invalidations to a connection, so
        // all who shared it would get them.
        let may_share = !is_large && !topics.iter().any(|it| *it.name == *INVALIDATIONS);
        let (nodes, filters): (Vec<_>, Vec<_>) = self
            .choose_nodes(verb.kind, &topics, cx)
            .into_iter()
            .unzip();
        let feeds = binding.feeds(nodes, may_share, cx)?;
        let mut request = Request::new(Some(verb), topics, feeds.len());
        request.feeds = feeds.into_iter().zip(filters).collect();
        for &(id, filter) in &request.feeds {
            for topic in request.topics.iter().filter(|it| filter.suits(it)) {
                with_feed(id, cx, |feed, _, _| feed.enlist(binding.client(), topic));
            }
        }
        request.ask_to_join(binding.client(), cx);
        Ok(request)
    }

    /// The nodes that a subscription goes to, in the order of [`Request::feeds`].
    fn choose_nodes(
        &mut self,
        kind: Kind,
        topics: &[Topic],
        cx: &Context,
    ) -> Vec<(NodeId, Filter)> {
        let topology = &cx.io.topology;
        if !topology.is_cluster() {
            return vec![(topology.home(), Filter::All)];
        } else if let (Kind::Shard, Some(first)) = (kind, topics.first()) {
            return vec![(topology.owner(slot_of(&first.name)), Filter::All)];
        }
        let in_use = self
            .node
            .filter(|_| self.topics.len() > self.shard_channels);
        let main = *self.node.insert(in_use.unwrap_or(topology.home()));
        let has_events = topics.iter().any(Topic::has_events);
        let others = topology
            .live_primaries()
            .filter(|&it| it != main && has_events);
        // A replica has the events of its primary.
        let filter = match has_events && !topology.live_primaries().any(|it| it == main) {
            true => Filter::NoEvents,
            false => Filter::All,
        };
        (others.map(|node| (node, Filter::Events)))
            .chain([(main, filter)])
            .collect()
    }

    fn leave(&self, verb: Verb, named: Vec<Topic>, client: ClientId, cx: &mut Context) -> Request {
        let all = self.topics.keys().filter(|topic| topic.kind == verb.kind);
        let topics = match named.is_empty() {
            true => all.cloned().collect(),
            false => named,
        };
        let mut feeds = BTreeSet::new();
        for topic in &topics {
            for &id in self.topics.get(topic).into_iter().flatten() {
                with_feed(id, cx, |feed, link, io| feed.leave(client, topic, link, io));
                feeds.insert(id);
            }
        }
        for &id in &feeds {
            with_feed(id, cx, |feed, link, io| feed.ping(client, PING, link, io));
        }
        Request::new(Some(verb), topics, feeds.len())
    }

    /// Returns the confirmations.
    fn finish_leaving(&mut self, request: Request, binding: &Binding, cx: &mut Context) -> Vec<u8> {
        let (Some(verb), mut frames) = (request.verb, Vec::new()) else {
            return request.reply.unwrap_or_default();
        };
        for topic in &request.topics {
            self.set_feeds(topic, Vec::new(), binding.client(), cx);
            frames.extend(self.confirmation(verb, Some(topic), binding));
        }
        match frames.is_empty() {
            true => self.confirmation(verb, None, binding),
            false => frames,
        }
    }

    /// Takes a feed's answer. Returns `Some(true)` once the head request has been answered,
    /// `Some(false)` if it must be dispatched again to follow a redirect, and `None` while more
    /// answers are due.
    pub(crate) fn handle_answer(
        &mut self,
        from: LinkId,
        answer: Answer,
        frame: &[u8],
        binding: &Binding,
        connection: &mut Connection,
        cx: &mut Context,
    ) -> Option<bool> {
        let (mut request, client) = (self.request.take()?, binding.client());
        let joining = request.verb.filter(|verb| verb.is_joining);
        let is_from_last = request.feeds.last().is_some_and(|&(last, _)| last == from);
        match answer {
            Answer::Confirmed { topic, is_last } => {
                if let Some(verb) = joining.filter(|_| is_from_last) {
                    self.admit(&topic, &request.feeds, client, cx);
                    connection.reply(&self.confirmation(verb, Some(&topic), binding), &mut cx.io);
                }
                request.awaited -= usize::from(is_last);
            }
            Answer::Reply => {
                request.reply.get_or_insert_with(|| frame.into());
                request.awaited -= 1;
            }
        }
        // `awaited` counts the last feed even before it is asked, so the others have all answered
        // when it is 1.
        let has_round_ended = request.awaited == usize::from(!is_from_last);
        if joining.is_some() && has_round_ended && !request.is_withdrawn {
            match request.reply {
                Some(_) => request.withdraw(client, cx),
                None if is_from_last => {}
                None => request.ask_to_join(client, cx),
            }
        }
        if request.awaited > 0 {
            self.request = Some(request);
            return None;
        }
        let reply = match joining {
            Some(_) => self.finish_joining(request, cx.links[from].node(), client, cx),
            None => Some(self.finish_leaving(request, binding, cx)),
        };
        let reply = reply.inspect(|reply| connection.reply(reply, &mut cx.io));
        self.redirects.take_if(|_| reply.is_some());
        Some(reply.is_some())
    }

    fn admit(
        &mut self,
        topic: &Topic,
        feeds: &[(LinkId, Filter)],
        client: ClientId,
        cx: &mut Context,
    ) {
        let feeds = feeds.iter();
        let feeds = feeds.filter(|&&(_, filter)| filter.suits(topic));
        // A topic stays on the feeds that it has, since a change of feed would lose or repeat messages. It must
        // leave them only if its slot has moved.
        if let Some(held) = self.topics.get(topic) {
            let node = |id: LinkId| cx.links.get(id).map(Link::node);
            let has_moved = topic.kind == Kind::Shard
                && cx.io.topology.is_cluster()
                && feeds.clone().any(|&(id, _)| node(id) != node(held[0]));
            if !has_moved && feeds.clone().any(|(id, _)| !held.contains(id)) {
                return;
            }
        }
        for &(id, filter) in feeds.clone() {
            with_feed(id, cx, |feed, _, _| feed.admit(client, topic, filter));
        }
        self.set_feeds(topic, feeds.map(|&(id, _)| id).collect(), client, cx);
    }

    /// Returns what is left to tell the client, or `None` if the request is to follow a redirect.
    fn finish_joining(
        &mut self,
        request: Request,
        from: NodeId,
        client: ClientId,
        cx: &mut Context,
    ) -> Option<Vec<u8>> {
        request.cancel(client, cx);
        let reply = request.reply.unwrap_or_default();
        let Some(redirect) = Redirect::parse(&reply).filter(|_| cx.io.topology.is_cluster()) else {
            return Some(reply);
        };
        let (now, next) = (cx.io.now, redirect.learn(from, &mut cx.io));
        let redirects = self.redirects.get_or_insert_with(|| Redirects::new(now));
        (!redirects.follow(redirect, next, now)).then(|| endless_redirects(&reply))
    }

    /// Tells the client that a server has ended one of its subscriptions.
    pub(crate) fn handle_end(
        &mut self,
        topic: &Topic,
        binding: &Binding,
        connection: &mut Connection,
        cx: &mut Context,
    ) {
        self.set_feeds(topic, Vec::new(), binding.client(), cx);
        let (kind, is_joining) = (topic.kind, false);
        let frame = self.confirmation(Verb { kind, is_joining }, Some(topic), binding);
        connection.notify(&frame, &mut cx.io);
    }

    /// Has a topic come from these feeds and no others. With none, it is no longer subscribed to.
    fn set_feeds(&mut self, topic: &Topic, feeds: Vec<LinkId>, client: ClientId, cx: &mut Context) {
        let (old, is_shard) = (self.topics.remove(topic), topic.kind == Kind::Shard);
        self.shard_channels -= usize::from(is_shard && old.is_some());
        for id in old.into_iter().flatten().filter(|it| !feeds.contains(it)) {
            with_feed(id, cx, |feed, link, io| {
                feed.remove(client, topic, link, io)
            });
        }
        if !feeds.is_empty() {
            self.shard_channels += usize::from(is_shard);
            self.topics.insert(topic.clone(), feeds);
        }
    }

    fn confirmation(&self, verb: Verb, topic: Option<&Topic>, binding: &Binding) -> Vec<u8> {
        let count = match verb.kind {
            Kind::Shard => self.shard_channels,
            Kind::Channel | Kind::Pattern => self.topics.len() - self.shard_channels,
        };
        verb.confirmation(topic, count, binding.session().identity().is_resp3)
    }

    /// Takes the client out of every audience.
    pub(crate) fn unsubscribe_all(self, client: ClientId, cx: &mut Context) {
        if let Some(request) = &self.request {
            request.cancel(client, cx);
        }
        for (topic, feeds) in self.topics {
            for id in feeds {
                with_feed(id, cx, |feed, link, io| {
                    feed.remove(client, &topic, link, io)
                });
            }
        }
    }
}

impl Request {
    fn new(verb: Option<Verb>, topics: Vec<Topic>, awaited: usize) -> Self {
        Self {
            verb,
            topics,
            feeds: Vec::new(),
            awaited,
            reply: None,
            is_withdrawn: false,
        }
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
            with_feed(id, cx, |it, link, io| {
                it.ask(Some(client), verb, &topics, link, io)
            });
        }
    }

    /// Starts to leave the topics that have not been confirmed. The client waits for that, since its next
    /// request may go on one of the feeds.
    fn withdraw(&mut self, client: ClientId, cx: &mut Context) {
        self.each_unconfirmed(client, cx, Feed::leave);
        for &(id, _) in &self.feeds {
            with_feed(id, cx, |feed, link, io| feed.ping(client, PING, link, io));
        }
        (self.is_withdrawn, self.awaited) = (true, self.feeds.len());
    }

    fn cancel(&self, client: ClientId, cx: &mut Context) {
        self.each_unconfirmed(client, cx, Feed::remove);
    }

    fn each_unconfirmed(
        &self,
        client: ClientId,
        cx: &mut Context,
        action: fn(&mut Feed, ClientId, &Topic, &mut Link, &mut Io),
    ) {
        for &(id, _) in &self.feeds {
            with_feed(id, cx, |feed, link, io| {
                for topic in &self.topics {
                    if feed.is_unconfirmed(client, topic) {
                        action(feed, client, topic, link, io);
                    }
                }
            });
        }
    }
}
