//! A client's subscriptions in a cluster.
//!
//! A subscriber has a *feed*, a link of its own, to the home node for channels and patterns, and one to
//! each node whose shard channels it wants. It stays a routed client meanwhile, so it can run other
//! commands under RESP3, or after it has unsubscribed.

use std::mem;

use rdmux_protocol::resp::Arguments;
use rdmux_protocol::session::{Arrival, Change, Session, Subscription, SubscriptionKind};

use crate::binding::Binding;
use crate::connection::Connection;
use crate::context::Context;
use crate::link::Piece;
use crate::outcome::{Outcome, Step, Stop, Wait, unsupported};
use crate::redirect::{Redirect, Redirects, endless_redirects};
use crate::resp::{error_line, printable_name};
use crate::topology::slot_of;
use crate::{LinkId, NodeId};

const ALLOWED: &str =
    "only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context";

#[derive(Debug, Default)]
pub(super) struct Feeds {
    open: Vec<Feed>,
    /// The feed that the head request has gone on, and what it asks, unless it is a `PING`.
    awaited: Option<(LinkId, Option<Subscription>)>,
    /// How the head request has been turned away.
    redirects: Option<Redirects>,
}

#[derive(Debug)]
struct Feed {
    link: LinkId,
    /// The node of its shard channels, or `None` for the feed of channels and patterns.
    shard: Option<NodeId>,
    session: Session,
    /// The frame that is arriving. Only whole ones go to the client, which has other links too.
    frame: Vec<u8>,
}

impl Feeds {
    #[inline]
    pub(super) fn is_subscribed(&self) -> bool {
        self.open.iter().any(|feed| feed.session.is_subscribed())
    }

    pub(super) fn awaits_confirmation(&self) -> bool {
        self.awaited.is_some()
    }

    pub(super) fn held(&self) -> usize {
        self.open.iter().map(|feed| feed.frame.len()).sum()
    }

    fn shard_channels(&self) -> usize {
        let sessions = self.open.iter().map(|feed| &feed.session);
        (sessions.map(|it| it.subscriptions(SubscriptionKind::Shard))).sum()
    }

    /// Sends a subscription, or under RESP2 any command of a subscriber's.
    pub(super) fn dispatch(
        &mut self,
        request: &[u8],
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Outcome {
        if let Some(at) = self.redirects.as_ref().and_then(|it| it.pause(cx.io.now)) {
            cx.io.timers.wake_at(binding.client(), at);
            return Err(Wait::Pause.into());
        }
        let (asked, name) = (subscription(request), printable_name(request));
        // A node would redirect it before it found that it is not allowed.
        if asked.is_none() && name != "ping" {
            let error = format!("ERR Can't execute '{name}': {ALLOWED}");
            return Ok(Step::Reply(error_line(&error).into()));
        }
        let mut names = Arguments::new(request).skip(1);
        if asked.is_some_and(|it| it.is_joining) && names.clone().any(|it| it.starts_with(b"__key"))
        {
            return Err(unsupported(request, "each node tells only of its own keys"));
        }
        let mut in_use = self.open.iter().filter(|feed| feed.session.is_subscribed());
        let shard = match (asked.map(|it| it.kind), names.next()) {
            (Some(SubscriptionKind::Shard), Some(name)) => {
                Some(cx.io.topology.owner(slot_of(name)))
            }
            (Some(SubscriptionKind::Shard), None) => in_use.find_map(|feed| feed.shard),
            (Some(_), _) => None,
            (None, _) => in_use.next().and_then(|feed| feed.shard),
        };
        let link = match self.feed(shard, binding, cx) {
            Ok(link) => link,
            Err(Stop::Refused(refusal)) => {
                self.redirects = None;
                return Ok(Step::Reply(refusal.to_reply().into()));
            }
            Err(wait) => return Err(wait),
        };
        self.awaited = Some((link, asked));
        binding.forget_failures();
        cx.links[link].write(request, &mut cx.io);
        Err(Wait::Confirmation.into())
    }

    /// The link of a feed, once it is ready.
    fn feed(
        &mut self,
        shard: Option<NodeId>,
        binding: &mut Binding,
        cx: &mut Context,
    ) -> Result<LinkId, Stop> {
        let link = match self.open.iter().find(|feed| feed.shard == shard) {
            Some(feed) => feed.link,
            None => {
                let link = binding.open_feed(shard.unwrap_or(cx.io.topology.home()), cx)?;
                let session = Session::new(binding.session().identity().clone());
                self.open.push(Feed {
                    link,
                    shard,
                    session,
                    frame: Vec::new(),
                });
                link
            }
        };
        cx.pools
            .when_ready(binding.client(), &cx.links[link], &cx.io)
    }

    /// Once the head request has had its last confirmation, or is to be sent again, returns whether it
    /// has been answered.
    pub(super) fn handle_piece(
        &mut self,
        link: LinkId,
        piece: Piece<'_>,
        connection: &mut Connection,
        cx: &mut Context,
    ) -> Option<bool> {
        let feed = self.open.iter_mut().find(|feed| feed.link == link)?;
        feed.frame.extend_from_slice(piece.bytes);
        cx.io.budget.charge(0, piece.bytes.len());
        cx.io.woken.push(connection.id());
        if connection.backlog() > cx.io.settings.thresholds.unread {
            let backlog = connection.backlog() >> 20;
            tracing::warn!("closing a subscriber that has fallen {backlog} MiB behind");
            connection.abort(&mut cx.io);
            return None;
        }
        let mut frame = piece.is_last.then(|| mem::take(&mut feed.frame))?;
        cx.io.budget.charge(frame.len(), 0);
        let awaited = self.awaited.filter(|&(on, _)| on == link);
        let asked = awaited.and_then(|(_, asked)| asked);
        let arrival = (feed.session).handle_frame(asked.map(Change::Subscription).as_ref(), &frame);
        let confirmed = subscription(&frame);
        if confirmed.is_some_and(|it| it.kind == SubscriptionKind::Shard) {
            // It ends with one node's count of shard channels, and the client's is for all nodes.
            frame.truncate(frame.iter().rposition(|&byte| byte == b':').unwrap_or(0));
            frame.extend(format!(":{}\r\n", self.shard_channels()).bytes());
        }
        if arrival != Arrival::Reply || awaited.is_none() {
            connection.notify(&frame, &mut cx.io);
            return None;
        }
        self.awaited = None;
        if let Some(redirect) = Redirect::parse(&frame) {
            let (now, next) = (cx.io.now, redirect.learn(cx.links[link].node(), &mut cx.io));
            let redirects = self.redirects.get_or_insert_with(|| Redirects::new(now));
            if redirects.follow(redirect, next, now) {
                return Some(false);
            }
            frame = endless_redirects(&frame);
        }
        self.redirects = None;
        connection.reply(&frame, &mut cx.io);
        // An SUNSUBSCRIBE from everything goes to each feed in turn.
        let is_sweeping =
            asked.is_some_and(|it| it.kind == SubscriptionKind::Shard && it.names == 0);
        Some(!(is_sweeping && confirmed.is_some() && self.shard_channels() > 0))
    }

    /// Returns whether the client must be closed, as a subscriber would be directly.
    pub(super) fn handle_loss(&mut self, link: LinkId, cx: &mut Context) -> bool {
        let lost = self.open.extract_if(.., |feed| feed.link == link).next();
        let lost = lost.inspect(|feed| cx.io.budget.charge(feed.frame.len(), 0));
        self.awaited.is_some_and(|(on, _)| on == link)
            || lost.is_some_and(|it| it.session.is_subscribed())
    }

    /// Closes the feeds that have no subscription, or all.
    #[inline]
    pub(super) fn close(&mut self, is_final: bool, cx: &mut Context) {
        for feed in (self.open).extract_if(.., |feed| is_final || !feed.session.is_subscribed()) {
            cx.io.budget.charge(feed.frame.len(), 0);
            cx.links.close(feed.link, &mut cx.io);
        }
    }
}

/// Reads a request or its confirmation, which start with the same word.
fn subscription(frame: &[u8]) -> Option<Subscription> {
    match Change::of(frame)? {
        Change::Subscription(subscription) if !frame.starts_with(b"$") => Some(subscription),
        _ => None,
    }
}
