//! Pub/sub in a cluster.
//!
//! A subscriber has a *feed*, a link of its own, to the home node for channels and patterns, and one to
//! each node whose shard channels it wants. It stays a routed client meanwhile, so it can run other
//! commands under RESP3, or after it has unsubscribed.

use std::mem;
use std::time::Instant;

use rdmux_protocol::resp::{Arguments, parse_integer};

use super::replies::{LONGEST_PAUSE, MAX_HOPS, endless_redirects};
use super::send::reply_for;
use crate::io::error_line;
use crate::meter::is_subscription;
use crate::relay::DRAIN_LIMIT;
use crate::routing::{Redirect, slot_of};
use crate::sharing::client::{ClientId, Head};
use crate::sharing::dispatch::{Delay, Step};
use crate::sharing::link::Duty;
use crate::sharing::{Refusal, Sharing};

const ALLOWED: &str =
    "only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context";

#[derive(Debug, Default)]
pub(super) struct Feeds {
    open: Vec<Feed>,
    /// What the head request waits for.
    awaited: Option<Awaited>,
    /// How often it has been redirected, and when it may be sent again.
    hops: u8,
    not_before: Option<Instant>,
}

#[derive(Debug)]
struct Feed {
    link: usize,
    /// `None` for the feed of channels and patterns.
    shard: Option<usize>,
    /// Its subscriptions, by [`Family`].
    counts: [usize; 3],
    /// It was opened for the head request, which has yet to be sent.
    is_wanted: bool,
}

#[derive(Clone, Copy, Debug)]
struct Awaited {
    link: usize,
    /// `None` for a `PING`.
    verb: Option<Verb>,
    replies: usize,
    /// It is an `SUNSUBSCRIBE` from everything, which goes to each feed in turn.
    is_sweeping: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Verb {
    family: Family,
    is_joining: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Family {
    Channel,
    Pattern,
    Shard,
}

impl Verb {
    /// From a request or its confirmation, which start with the same word.
    fn of(frame: &[u8]) -> Option<Self> {
        let name = Arguments::new(frame)
            .next()
            .filter(|_| is_subscription(frame) || frame.starts_with(b">"))?;
        let (family, is_joining) = match name
            .get(..name.len().min(16))?
            .to_ascii_lowercase()
            .strip_suffix(b"subscribe")?
        {
            b"" => (Family::Channel, true),
            b"un" => (Family::Channel, false),
            b"p" => (Family::Pattern, true),
            b"pun" => (Family::Pattern, false),
            b"s" => (Family::Shard, true),
            b"sun" => (Family::Shard, false),
            _ => return None,
        };
        Some(Self { family, is_joining })
    }
}

impl Feeds {
    pub(super) fn is_subscribed(&self) -> bool {
        self.open.iter().any(Feed::is_subscribed)
    }

    fn shard_channels(&self) -> usize {
        self.open
            .iter()
            .map(|feed| feed.counts[Family::Shard as usize])
            .sum()
    }
}

impl Feed {
    fn is_subscribed(&self) -> bool {
        self.counts != [0; 3]
    }
}

impl Sharing {
    /// Sends a subscription, or under RESP2 any command of a subscriber's.
    pub(super) fn dispatch_on_feed(&mut self, key: usize, request: &[u8]) -> Result<Step, Delay> {
        let now = self.io.reactor.now();
        if let Some(at) = self.routing(key).feeds.not_before.filter(|&at| now < at) {
            self.schedule_upkeep(at);
            self.queue_for_link(key);
            return Err(Delay::Later);
        }
        let (verb, mut names) = (Verb::of(request), Arguments::new(request));
        let name = names.next().unwrap_or_default();
        // A node would redirect it before it found that it is not allowed.
        if verb.is_none() && !name.eq_ignore_ascii_case(b"ping") {
            let name = name[..name.len().min(128)].to_ascii_lowercase();
            let error = format!("ERR Can't execute '{}': {ALLOWED}", name.escape_ascii());
            return Ok(self.answer(key, &error_line(&error)));
        }
        let is_node_local = |name: &[u8]| name.starts_with(b"__key");
        if verb.is_some_and(|verb| verb.is_joining) && names.clone().any(is_node_local) {
            return Ok(self.refuse_in_cluster(
                key,
                request,
                "each node tells only of its own keys",
            ));
        }
        let open = &self.routing(key).feeds.open;
        let shard = match (verb.map(|verb| verb.family), names.clone().next()) {
            (Some(Family::Shard), Some(name)) => Some(self.owner(slot_of(name))),
            (Some(Family::Shard), None) => open
                .iter()
                .filter(|feed| feed.is_subscribed())
                .find_map(|feed| feed.shard),
            (Some(_), _) => None,
            (None, _) => open
                .iter()
                .find(|feed| feed.is_subscribed())
                .and_then(|feed| feed.shard),
        };
        let feed = match self.feed(key, shard) {
            Err(Delay::Refused(refusal)) => return Ok(self.answer(key, &reply_for(refusal))),
            result => result?,
        };
        let feeds = &mut self.routing(key).feeds;
        let Feed {
            link,
            counts,
            is_wanted,
            ..
        } = &mut feeds.open[feed];
        let (link, named) = (*link, names.remaining());
        *is_wanted = false;
        let replies = match (verb, named) {
            (Some(verb), 0) => counts[verb.family as usize].max(1),
            (Some(_), named) => named,
            (None, _) => 1,
        };
        let is_sweeping = named == 0
            && verb
                == Some(Verb {
                    family: Family::Shard,
                    is_joining: false,
                });
        feeds.awaited = Some(Awaited {
            link,
            verb,
            replies,
            is_sweeping,
        });
        self.write_to_link(link, request);
        self.clients[key].is_suspended = true;
        Err(Delay::Later)
    }

    /// The place of a feed in the client's list, once it is ready.
    fn feed(&mut self, key: usize, shard: Option<usize>) -> Result<usize, Delay> {
        let routing = self.routing(key);
        if let Some(refusal) = routing.refusal.take() {
            return Err(Delay::Refused(*refusal));
        }
        let open = &routing.feeds.open;
        if let Some(place) = open.iter().position(|feed| feed.shard == shard) {
            let link = open[place].link;
            return self.if_ready(key, link).map(|_| place);
        }
        let (node, client) = (shard.unwrap_or(self.home), &self.clients[key]);
        let duty = Duty::Feed {
            pool: client.pool,
            client: client.id,
        };
        self.check_node(key, node)?;
        let link = self.open_side_link(duty, node)?;
        self.replay_labels(key, link);
        let feed = Feed {
            link,
            shard,
            counts: [0; 3],
            is_wanted: true,
        };
        self.routing(key).feeds.open.push(feed);
        self.queue_for_link(key);
        Err(Delay::Later)
    }

    /// Takes a piece of what a feed says. It closes no link, since that one is being read.
    pub(in crate::sharing) fn take_feed_piece(
        &mut self,
        link: usize,
        id: ClientId,
        piece: &[u8],
        is_last: bool,
    ) {
        let Some(client) = self.client(id).filter(|client| !client.is_closing) else {
            return;
        };
        let backlog = client.output.len();
        let (key, kept) = (id.key(), &mut self.links[link].incoming.kept);
        kept.extend_from_slice(piece);
        if backlog > DRAIN_LIMIT || kept.len() > self.io.settings.sharing.max_client_buffer {
            tracing::warn!(
                "closing a subscriber that has fallen {} MiB behind",
                (backlog + kept.len()) >> 20
            );
            self.clients[key].is_broken = true;
            self.dismiss(key);
        } else if is_last {
            let mut frame = mem::take(kept);
            self.handle_feed_frame(key, link, &mut frame);
            frame.clear();
            frame.shrink_to(1024);
            self.links[link].incoming.kept = frame;
        }
    }

    fn handle_feed_frame(&mut self, key: usize, link: usize, frame: &mut Vec<u8>) {
        let kind = Arguments::new(frame).next().filter(|_| frame[0] != b'$');
        if matches!(kind, Some(b"message" | b"pmessage" | b"smessage")) {
            return self.reply(key, frame);
        }
        let (verb, node) = (Verb::of(frame), self.links[link].node);
        let redirect = Redirect::parse(frame).map(|redirect| self.follow(redirect, node));
        let now = self.io.reactor.now();
        let feeds = &mut self.routing(key).feeds;
        if let Some(verb) = verb {
            feeds.confirm(link, verb.family, frame);
        }
        // A node also unsubscribes its clients unasked, when a slot leaves it.
        let is_ours = |awaited: &&mut Awaited| {
            awaited.link == link && (verb.is_none() || verb == awaited.verb)
        };
        let Some(awaited) = feeds.awaited.as_mut().filter(is_ours) else {
            return self.reply(key, frame);
        };
        awaited.replies -= 1;
        if awaited.replies > 0 && verb.is_some() {
            return self.reply(key, frame);
        }
        let goes_on = awaited.is_sweeping && verb.is_some() && feeds.shard_channels() > 0;
        let is_redirected = redirect.is_some() && feeds.hops < MAX_HOPS;
        (feeds.awaited, feeds.hops) = (None, if is_redirected { feeds.hops + 1 } else { 0 });
        feeds.not_before = (feeds.hops > 1).then(|| now + LONGEST_PAUSE);
        if redirect.is_some() {
            *frame = endless_redirects(frame);
        }
        let client = &mut self.clients[key];
        client.is_suspended = false;
        if !is_redirected && !goes_on {
            client.head = Head::Answered;
        }
        self.reply(key, if is_redirected { &[] } else { frame });
    }

    /// A subscriber is closed, as it would be directly. `refusal` is why the feed never opened.
    pub(in crate::sharing) fn handle_feed_lost(
        &mut self,
        key: usize,
        link: usize,
        refusal: Option<Refusal>,
    ) {
        let routing = self.routing(key);
        let is_awaited = routing
            .feeds
            .awaited
            .is_some_and(|awaited| awaited.link == link);
        let lost = routing
            .feeds
            .open
            .extract_if(.., |feed| feed.link == link)
            .next();
        if is_awaited || lost.as_ref().is_some_and(Feed::is_subscribed) {
            return self.dismiss(key);
        }
        routing.refusal = refusal
            .filter(|_| lost.is_some_and(|feed| feed.is_wanted))
            .map(Box::new);
        self.wake(key);
    }

    /// Closes the feeds that have no use, or all.
    pub(super) fn close_feeds(&mut self, key: usize, is_final: bool) {
        let Feeds { open, awaited, .. } = &mut self.routing(key).feeds;
        let is_spent = |feed: &mut Feed| {
            is_final || awaited.is_none() && !feed.is_wanted && !feed.is_subscribed()
        };
        for feed in open.extract_if(.., is_spent).collect::<Vec<_>>() {
            self.remove_link(feed.link);
        }
    }
}

impl Feeds {
    /// A confirmation ends with a count: of channels and patterns together, or of one node's shard
    /// channels. That one is replaced by the count for all nodes.
    fn confirm(&mut self, link: usize, family: Family, frame: &mut Vec<u8>) -> Option<()> {
        let start = frame.iter().rposition(|&byte| byte == b':')? + 1;
        let count: usize = parse_integer(frame[start..].trim_ascii_end())?
            .try_into()
            .ok()?;
        let [channels, patterns, shard] =
            &mut self.open.iter_mut().find(|feed| feed.link == link)?.counts;
        match family {
            Family::Channel => *channels = count.saturating_sub(*patterns),
            Family::Pattern => *patterns = count.saturating_sub(*channels),
            Family::Shard => {
                *shard = count;
                frame.truncate(start);
                frame.extend(format!("{}\r\n", self.shard_channels()).bytes());
            }
        }
        Some(())
    }
}
