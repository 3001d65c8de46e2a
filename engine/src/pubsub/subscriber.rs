//! One client's subscriptions, and its requests to change them.
//!
//! The client stays unpinned, so it can run other commands under RESP3, or after it has unsubscribed.
//!
//! A program may subscribe and then, without awaiting the confirmation, cause a message by another
//! connection. Celery does so for every task. A request must therefore not wait in the proxy for the answer
//! to the one before it. So a request that needs one feed and cannot be redirected is *pipelined*: it is
//! sent behind the client's others on that feed. Any other request is sent alone, and stays the client's
//! head request until it is answered.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rdmux_protocol::session::INVALIDATIONS;

use super::request::Request;
use super::with_feed;
use crate::binding::Binding;
use crate::context::Context;
use crate::driver::{ClientId, LinkId, NodeId, slot_of};
use crate::io::{Outcome, Refusal, Step, Stop, Wait, unsupported};
use crate::links::feed::{Answer, Filter, Kind, Topic, Verb};
use crate::resp::{PING, error_line, printable_name};
use crate::routing::{Redirect, Redirects, endless_redirects, learn_from};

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
    /// The requests that feeds have been asked and have yet to answer, oldest first.
    requests: VecDeque<Request>,
    /// How the head request has been turned away.
    redirects: Option<Redirects>,
}

/// A request, and the feeds that it has been sent on.
type Sent = (Request, Vec<LinkId>);

/// What has become of a request that was sent alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Answered,
    /// It must be dispatched again.
    Redirected,
}

impl Subscriber {
    pub(crate) fn is_subscribed(&self) -> bool {
        !self.topics.is_empty()
    }

    /// Whether any of its feeds is logged in as its client is. A shared feed keeps the login that subscribed.
    pub(crate) fn has_feed_of_its_login(&self, binding: &Binding, cx: &Context) -> bool {
        let login = &binding.session().identity().login;
        let feeds = self.topics.values().flatten();
        let mut pools = feeds.filter_map(|&id| cx.links.get(id)?.role().pool());
        pools.any(|pool| cx.links.identity(pool).login == *login)
    }

    /// Whether it would miss events from a node that has become a primary.
    pub(crate) fn follows_events(&self) -> bool {
        let asked = self.requests.iter().flat_map(Request::topics);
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
            return Err(Wait::Delay.into());
        }
        let is_large = request.len() > cx.io.settings.thresholds.shared_request;
        let parsed = Verb::of(request).map(|(verb, topics)| (verb, topics.collect::<Vec<_>>()));
        // A pinned client's other commands go on its feeds too, and cannot go while those have questions.
        let may_pipeline = parsed.as_ref().is_some_and(|(verb, topics)| {
            verb.kind != Kind::Shard && !topics.is_empty() && !topics.iter().any(Topic::has_events)
        }) && !is_large
            && !binding.is_pinned();
        let pipeline = binding.replies().feed();
        if !may_pipeline && pipeline.is_some() {
            return Err(Wait::Replies.into());
        }
        let (asked, feeds) = match parsed {
            Some((verb, topics)) if verb.is_joining => {
                match self.join(verb, topics, is_large, binding, cx) {
                    // With one server out of reach, the client is closed as for any other request.
                    Err(Stop::Refused(refusal))
                        if pipeline.is_none()
                            && !(matches!(refusal, Refusal::Unreachable(_))
                                && cx.io.topology.is_vital(cx.io.topology.home())) =>
                    {
                        self.redirects = None;
                        return Ok(Step::Reply(refusal.to_reply().into()));
                    }
                    result => result?,
                }
            }
            Some((verb, topics)) => self.leave(verb, topics, pipeline, binding.client(), cx)?,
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
        if feeds.is_empty() {
            return Ok(Step::Reply(self.finish_leaving(asked, binding, cx).into()));
        }
        self.requests.push_back(asked);
        if !may_pipeline || feeds.len() > 1 {
            return Err(Wait::Confirmation.into());
        }
        binding.replies_mut().expect_feed(feeds[0]);
        Ok(Step::Done)
    }

    fn ping(&self, request: &[u8], client: ClientId, cx: &mut Context) -> Sent {
        let feeds: Vec<_> = self.topics.values().flatten().take(1).copied().collect();
        for &id in &feeds {
            with_feed(id, cx, |feed| feed.ping(client, request));
        }
        (Request::pinged(None, Vec::new(), feeds.len()), feeds)
    }

    fn join(
        &mut self,
        verb: Verb,
        topics: Vec<Topic>,
        is_large: bool,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Result<Sent, Stop> {
        // Two kinds of subscription need a feed of the client's own. A server may close the
        // connection that a large request comes on. And it sends invalidations to a connection, so
        // all who shared it would get them.
        let may_share = !is_large && !topics.iter().any(|it| *it.name == *INVALIDATIONS);
        let pipeline = binding.replies().feed();
        let nodes = self.choose_nodes(verb.kind, &topics, cx);
        let feeds = binding.feeds(nodes.iter().map(|it| it.0), may_share, cx)?;
        keep_order(&feeds, pipeline)?;
        let filtered = feeds
            .iter()
            .zip(nodes)
            .map(|(&id, it)| (id, it.1))
            .collect();
        let request = Request::join(verb, topics, filtered, binding.client(), cx);
        Ok((request, feeds))
    }

    /// The nodes that a subscription goes to, in the order that [`Request::join`] needs.
    fn choose_nodes(
        &mut self,
        kind: Kind,
        topics: &[Topic],
        cx: &Context,
    ) -> Vec<(NodeId, Filter)> {
        let topology = &cx.io.topology;
        if let (Kind::Shard, Some(first)) = (kind, topics.first()) {
            return vec![(topology.owner(slot_of(&first.name)), Filter::All)];
        }
        let is_in_use = self.topics.len() > self.shard_channels || !self.requests.is_empty();
        let in_use = self.node.filter(|_| is_in_use);
        let main = in_use.map_or(topology.home(), |it| topology.route_to(it));
        self.node = Some(main);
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

    fn leave(
        &self,
        verb: Verb,
        named: Vec<Topic>,
        pipeline: Option<LinkId>,
        client: ClientId,
        cx: &mut Context,
    ) -> Result<Sent, Stop> {
        let all = self.topics.keys().filter(|topic| topic.kind == verb.kind);
        let topics = match named.is_empty() {
            true => all.cloned().collect(),
            false => named,
        };
        // A request that is in flight may be about to subscribe to any of the topics.
        let feeds_of = |topic| (self.topics.get(topic).into_iter().flatten()).chain(&pipeline);
        let feeds: BTreeSet<_> = topics.iter().flat_map(feeds_of).copied().collect();
        let feeds = Vec::from_iter(feeds);
        keep_order(&feeds, pipeline)?;
        for topic in &topics {
            for &id in feeds_of(topic) {
                with_feed(id, cx, |feed| feed.leave(client, topic));
            }
        }
        for &id in &feeds {
            with_feed(id, cx, |feed| feed.ping(client, PING));
        }
        Ok((Request::pinged(Some(verb), topics, feeds.len()), feeds))
    }

    /// Returns the confirmations, or the reply to `PING`.
    fn finish_leaving(&mut self, request: Request, binding: &Binding, cx: &mut Context) -> Vec<u8> {
        let (Some(verb), mut frames) = (request.verb(), Vec::new()) else {
            return request.finish(binding.client(), cx);
        };
        for topic in request.topics() {
            self.set_feeds(topic, Vec::new(), binding.client(), cx);
            frames.extend(self.confirmation(verb, Some(topic), binding));
        }
        match frames.is_empty() {
            true => self.confirmation(verb, None, binding),
            false => frames,
        }
    }

    /// Takes a feed's answer to the oldest request. Returns something if that ends a request that was
    /// sent alone.
    pub(crate) fn handle_answer(
        &mut self,
        from: LinkId,
        answer: Answer,
        frame: &[u8],
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Option<Ending> {
        let (mut request, client) = (self.requests.pop_front()?, binding.client());
        let joining = request.verb().filter(|verb| verb.is_joining);
        if let (Answer::Confirmed { topic, .. }, Some(verb)) = (&answer, joining)
            && request.is_last_feed(from)
        {
            self.admit(topic, request.feeds(), client, cx);
            let confirmation = self.confirmation(verb, Some(topic), binding);
            binding.connection().reply(&confirmation, &mut cx.io);
        }
        let is_alone = binding.replies().feed().is_none();
        request.count(&answer, frame);
        if joining.is_some() && is_alone {
            request.take_next_step(from, client, cx);
        }
        if !request.is_answered() {
            // A client that is leaving gets no more from a feed that has answered. Another client may have that feed
            // subscribe again, and the messages would then resume after a gap.
            for topic in request.topics().iter().filter(|_| joining.is_none()) {
                with_feed(from, cx, |feed| feed.remove(client, topic));
            }
            self.requests.push_front(request);
            return None;
        }
        let mut reply = match joining {
            Some(_) => request.finish(client, cx),
            None => self.finish_leaving(request, binding, cx),
        };
        if !is_alone {
            if joining.is_some() && !reply.is_empty() {
                self.requests.push_back(Request::fence(from, client, cx));
                binding.replies_mut().expect_feed(from);
            }
            binding.connection().reply(&reply, &mut cx.io);
            binding.window().note_reply();
            binding.replies_mut().end(&mut cx.io);
            return None;
        }
        if let Some(redirect) =
            Redirect::parse(&reply).filter(|_| joining.is_some() && cx.io.topology.is_cluster())
        {
            let (now, next) = (
                cx.io.now,
                learn_from(redirect, cx.links[from].node(), &mut cx.io),
            );
            let redirects = self.redirects.get_or_insert_with(|| Redirects::new(now));
            if redirects.follow(redirect, next, now) {
                return Some(Ending::Redirected);
            }
            reply = endless_redirects(&reply);
        }
        binding.connection().reply(&reply, &mut cx.io);
        self.redirects = None;
        Some(Ending::Answered)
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
            let shard = |id| Some(cx.io.topology.shard_of(cx.links.get(id)?.node()));
            let has_moved = topic.kind == Kind::Shard
                && feeds.clone().any(|&(id, _)| shard(id) != shard(held[0]));
            if !has_moved && feeds.clone().any(|(id, _)| !held.contains(id)) {
                return;
            }
        }
        for &(id, filter) in feeds.clone() {
            with_feed(id, cx, |feed| feed.admit(client, topic, filter));
        }
        self.set_feeds(topic, feeds.map(|&(id, _)| id).collect(), client, cx);
    }

    /// Tells the client that a server has ended one of its subscriptions.
    pub(crate) fn handle_end(&mut self, topic: &Topic, binding: &mut Binding, cx: &mut Context) {
        self.set_feeds(topic, Vec::new(), binding.client(), cx);
        let (kind, is_joining) = (topic.kind, false);
        let frame = self.confirmation(Verb { kind, is_joining }, Some(topic), binding);
        binding.connection().notify(&frame, &mut cx.io);
    }

    /// Has a topic come from these feeds and no others. With none, it is no longer subscribed to.
    fn set_feeds(&mut self, topic: &Topic, feeds: Vec<LinkId>, client: ClientId, cx: &mut Context) {
        let (old, is_shard) = (self.topics.remove(topic), topic.kind == Kind::Shard);
        self.shard_channels -= usize::from(is_shard && old.is_some());
        for id in old.into_iter().flatten().filter(|it| !feeds.contains(it)) {
            with_feed(id, cx, |feed| feed.remove(client, topic));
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
        for request in self.requests {
            request.finish(client, cx);
        }
        for (topic, feeds) in self.topics {
            for id in feeds {
                with_feed(id, cx, |feed| feed.remove(client, &topic));
            }
        }
    }
}

/// Makes a request that needs these feeds wait, unless it would go behind all that are in flight on `pipeline`.
fn keep_order(feeds: &[LinkId], pipeline: Option<LinkId>) -> Result<(), Stop> {
    match pipeline {
        Some(id) if feeds != [id] => Err(Wait::Replies.into()),
        _ => Ok(()),
    }
}
