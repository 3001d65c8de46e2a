//! What ties one client to the server: its session, its pool, its lease, and the replies that it
//! awaits. This is the one place where a link is chosen or a lease is taken for a client.

mod anchor;
mod barrier;
mod feeds;
mod timeouts;
mod window;
mod writes;

use rdmux_protocol::session::{Change, Identity, Session};

pub(crate) use anchor::{Anchor, Fate};
use barrier::Barrier;
use feeds::OwnFeeds;
use timeouts::Timeouts;
use window::Window;
pub(crate) use writes::{Counts, Cover, LEFT_BEHIND, Writes};

use crate::context::Context;
use crate::driver::{ClientId, LinkId, LinkKind, NodeId, PoolId};
use crate::io::{Io, Refusal, Stop, Wait};
use crate::links::{
    Demand, Label, Labels, Lane, Link, Membership, Need, Piece, Role, Taker, Ticket, main_lane,
};
use crate::metrics::Stamp;
use crate::replies::{Connection, Note, Replies};
use crate::routing::replicas::{self, Readers};

#[derive(Debug)]
pub(crate) struct Binding {
    client: ClientId,
    session: Session,
    labels: Labels,
    membership: Membership,
    lease: Option<LinkId>,
    /// The client has sent a request since it took its lease.
    has_used_lease: bool,
    feeds: OwnFeeds,
    replies: Replies,
    writes: Writes,
    barrier: Option<Box<Barrier>>,
    window: Window,
    anchor: Anchor,
    readers: Readers,
    ticket: Ticket,
    timeouts: Timeouts,
    /// What the request that is being dispatched is counted as in the metrics.
    stamp: Option<Stamp>,
}

/// What the choice of a lane depends on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub(crate) size: usize,
    /// It has a script that should keep off the main lane.
    pub(crate) has_script: bool,
    pub(crate) may_write: bool,
}

impl Binding {
    pub(crate) fn new(connection: Connection, cx: &mut Context) -> Self {
        let client = connection.id();
        Self {
            client,
            session: Session::default(),
            labels: Labels::default(),
            membership: Membership::new(&mut cx.links, &mut cx.io),
            lease: None,
            has_used_lease: false,
            feeds: OwnFeeds::default(),
            replies: Replies::new(connection),
            writes: Writes::default(),
            barrier: None,
            window: Window::default(),
            anchor: Anchor::default(),
            readers: Readers::default(),
            timeouts: Timeouts::new(client),
            ticket: Ticket::default(),
            stamp: None,
        }
    }

    pub(crate) fn client(&self) -> ClientId {
        self.client
    }

    pub(crate) fn session(&self) -> &Session {
        &self.session
    }

    pub(crate) fn pool(&self) -> PoolId {
        self.membership.own()
    }

    pub(crate) fn replies(&self) -> &Replies {
        &self.replies
    }

    pub(crate) fn replies_mut(&mut self) -> &mut Replies {
        &mut self.replies
    }

    pub(crate) fn connection(&mut self) -> &mut Connection {
        self.replies.connection_mut()
    }

    pub(crate) fn writes(&mut self) -> &mut Writes {
        &mut self.writes
    }

    pub(crate) fn current_lease(&self) -> Option<LinkId> {
        self.lease
    }

    pub(crate) fn window(&mut self) -> &mut Window {
        &mut self.window
    }

    pub(crate) fn anchor(&self) -> &Anchor {
        &self.anchor
    }

    /// Notes that a request of the client's goes on this link, or that its login counts as having done so.
    #[inline]
    pub(crate) fn note_use(&mut self, link: LinkId, cx: &mut Context) {
        if !self.anchor.is(link)
            && self.anchor.note_use(&cx.links[link], &cx.io.topology)
            && !matches!(
                cx.links[link].role(),
                Role::Lane(_, Lane::Main(_)) | Role::Feed(..)
            )
            && !cx.server.has_scarce_links()
        {
            let (pool, node) = (self.membership.own(), cx.links[link].node());
            (cx.links).keep_anchor(pool, node, &mut cx.io);
        }
    }

    /// Leaves the client to the main lane of its pool, since the link that it used last has another user.
    pub(crate) fn let_go_of_anchor(&mut self) {
        self.anchor.let_go();
    }

    /// Makes it as a new client is, whom neither the end of a link nor a change of server concerns.
    pub(crate) fn forget_server(&mut self) {
        self.anchor = Anchor::default();
    }

    pub(crate) fn has_written(&self) -> bool {
        !self.writes.shards().is_empty()
    }

    /// Takes the news that a link has ended against our will, and holds the client if that was its anchor.
    pub(crate) fn handle_loss(&mut self, lost: &Link, cx: &mut Context) {
        if (self.anchor).handle_loss(lost, self.client, self.membership.own(), cx) {
            cx.io.woken.push(self.client);
        }
    }

    pub(crate) fn poll_fate(&mut self, cx: &mut Context) -> Fate {
        (self.anchor).poll_fate(self.client, self.membership.own(), cx)
    }

    pub(crate) fn name(&self) -> &[u8] {
        self.labels.get(Label::Name)
    }

    /// Notes a label that the server has accepted, on the lease if there is one.
    pub(crate) fn set_label(&mut self, label: Label, value: &[u8], cx: &mut Context) {
        self.labels.set(label, value);
        if let Some(lease) = self.lease {
            cx.links[lease].note_label(label, value);
        }
        if let Some(&first) = self.feeds.links().first() {
            cx.links[first].relabel(label, value, &mut cx.io);
        }
    }

    /// Updates the session from the server's reply to a change. If that gives the client a new
    /// identity, the client moves to that identity's pool.
    pub(crate) fn apply(&mut self, change: &Change, reply: &[u8], cx: &mut Context) {
        let before = self.session.identity().clone();
        self.session.handle_reply(change, reply);
        if *self.session.identity() != before {
            let identity = self.session.identity().clone();
            self.membership.switch(identity, &mut cx.links, &mut cx.io);
            self.feeds.switch(&before, self.session.identity(), cx);
            if change.has_login() {
                cx.io.note_login(&self.session);
            }
        }
    }

    /// Takes main lanes and leases from another identity's pool, until
    /// [`end_visit`](Self::end_visit).
    pub(crate) fn visit(&mut self, identity: Identity, cx: &mut Context) {
        self.membership.visit(identity, &mut cx.links, &mut cx.io);
    }

    pub(crate) fn is_visiting(&self) -> bool {
        self.membership.visited().is_some()
    }

    pub(crate) fn end_visit(&mut self, cx: &mut Context) {
        self.membership.end_visit(&mut cx.links);
    }

    /// Ends the wait for a link. The next wait gets the whole of `--request-timeout`, and is not
    /// refused for failures that came before it.
    pub(crate) fn end_wait(&mut self) {
        self.ticket = Ticket::default();
        self.timeouts.end_wait();
    }

    pub(crate) fn timeouts(&mut self) -> &mut Timeouts {
        &mut self.timeouts
    }

    /// The link for an ordinary request: the lease if that must be used, or else a lane.
    #[inline(always)]
    pub(crate) fn ordinary_link(
        &mut self,
        traffic: Traffic,
        cx: &mut Context,
    ) -> Result<LinkId, Stop> {
        match self.current_lease() {
            Some(lease) if !self.release_lease(cx) => {
                self.lease(cx.io.topology.route_to(cx.links[lease].node()), cx)
            }
            _ => self.lane(cx.io.topology.home(), traffic, self.replies.link(), cx),
        }
    }

    /// The node for a read that a replica of `primary` may serve.
    pub(crate) fn reader_of(
        &mut self,
        primary: NodeId,
        behind: Option<NodeId>,
        io: &Io,
    ) -> Result<NodeId, Refusal> {
        replicas::choose(primary, self.client, &mut self.readers, behind, io)
    }

    /// Chooses a lane to a node. `behind` is the link of an earlier request that this one must follow.
    #[inline]
    pub(crate) fn lane(
        &mut self,
        node: NodeId,
        traffic: Traffic,
        behind: Option<LinkId>,
        cx: &mut Context,
    ) -> Result<LinkId, Stop> {
        self.timeouts.await_late_replies(node, cx)?;
        self.window
            .note_size(traffic.size, &cx.io.settings.thresholds);
        let (pool, main, now) = (self.pool(), main_lane(self.client, &cx.io), cx.io.now);
        let link_of = |lane| Some(&cx.links[cx.links.lane(pool, node, lane)?]);
        // A script may have followed its client's writes to a main lane. Reads need not follow it there.
        let is_held_up = |link: &Link| {
            link.is_stalled(now)
                || link.runs_script()
                    && !traffic.may_write
                    && !link_of(Lane::Script).is_some_and(Link::runs_script)
        };
        let extra = match traffic.has_script {
            true => {
                Some(Lane::Script).filter(|&it| !link_of(it).is_some_and(|it| it.is_stalled(now)))
            }
            false if self.window.is_bulk() => Some(Lane::Bulk),
            false if behind.is_some() => None,
            false => match link_of(main) {
                Some(link) if is_held_up(link) => Some(Lane::Script),
                Some(link) if link.takes_requests(&cx.io) => return Ok(link.id()),
                _ => None,
            },
        };
        // The script and bulk lanes are optional. If one has lately failed to open, the main lane
        // serves.
        let extra = extra.filter(|&lane| !cx.links.is_backing_off(pool, node, lane, now));
        if let Some(link) = behind {
            let link = &cx.links[link];
            // To change lanes, a client must first have its replies.
            return match link.role() {
                Role::Lane(_, lane) if link.node() == node && extra.is_none_or(|it| it == lane) => {
                    cx.links.when_ready(self.client, link.id(), &cx.io)
                }
                _ => Err(Wait::Replies.into()),
            };
        }
        match extra.map(|lane| self.acquire(pool, node, Need::Lane(lane), cx)) {
            None | Some(Err(Stop::Refused(_))) => self.acquire(pool, node, Need::Lane(main), cx),
            Some(result) => result,
        }
    }

    /// The main lane to the home node. The client must await no replies.
    pub(crate) fn main_lane(&mut self, cx: &mut Context) -> Result<LinkId, Stop> {
        let (pool, lane) = (self.membership.current(), main_lane(self.client, &cx.io));
        self.acquire(pool, cx.io.topology.home(), Need::Lane(lane), cx)
    }

    /// The client's lease to a node, once it is ready. A client has one lease, which it gives up to
    /// get one to another node, or by another route.
    pub(crate) fn lease(&mut self, node: NodeId, cx: &mut Context) -> Result<LinkId, Stop> {
        self.lease_for(Need::Lease, node, cx)
    }

    /// Takes a lease for a large request, unless the client needs the one that it has.
    pub(crate) fn lease_for_large(&mut self, cx: &mut Context) -> Result<LinkId, Stop> {
        let home = cx.io.topology.home();
        let has_rings = cx.io.topology.node(home).is_some_and(|it| it.has_rings);
        // The client gives its lease back after each request and queues again, so that others get a
        // turn on the few links with large rings.
        if has_rings && self.lease.is_some() && self.has_used_lease && self.end_lease(cx) {
            cx.io.woken.push(self.client);
            return Err(Wait::Turn.into());
        }
        self.lease_for(Need::Large, home, cx)
    }

    /// Gives up a link with large rings that an earlier request took. Those are few, so a client must not block on
    /// one, or be pinned to it, merely because that request is still fresh.
    pub(crate) fn leave_large_link(&mut self, cx: &mut Context) -> Result<(), Stop> {
        let is_large = self
            .lease
            .is_some_and(|id| cx.links[id].kind() == LinkKind::Bulk);
        match is_large && self.has_used_lease && !self.session.is_in_transaction() {
            true => self.await_end_of_lease(cx),
            false => Ok(()),
        }
    }

    /// Ends the lease, or says what must be waited for first. The client must not be in a
    /// transaction.
    fn await_end_of_lease(&mut self, cx: &mut Context) -> Result<(), Stop> {
        if self.lease.is_some_and(|id| cx.links[id].owes_clients()) {
            return Err(Wait::Replies.into());
        } else if !self.end_lease(cx) {
            return Err(cx.links.await_change(self.client));
        }
        Ok(())
    }

    fn lease_for(&mut self, need: Need, node: NodeId, cx: &mut Context) -> Result<LinkId, Stop> {
        self.timeouts.await_late_replies(node, cx)?;
        if let Some(id) = self.lease {
            let link = &cx.links[id];
            let is_needed = self.session.is_in_transaction();
            // The client may have requests in flight on another link, such as reads on a replica.
            if self.replies.link().is_some_and(|it| it != id) {
                return Err(Wait::Replies.into());
            } else if link.node() == node && !link.is_stale(&cx.io) {
                return cx.links.when_ready(self.client, link.id(), &cx.io);
            } else if link.owes_clients() {
                return Err(Wait::Replies.into());
            } else if is_needed && cx.io.topology.route_to(link.node()) != node {
                let error = "CROSSSLOT rdmux cannot block, or send so large a request, outside \
                             the slot that is watched";
                return Err(Refusal::Unsupported(error.into()).into());
            } else if is_needed {
                return cx.links.when_ready(self.client, link.id(), &cx.io);
            }
            self.await_end_of_lease(cx)?;
        }
        if self.replies.link().is_some() {
            return Err(Wait::Replies.into());
        }
        if let Some(own) = self.pin_to(node, cx) {
            self.lease = Some(own);
            return cx.links.when_ready(self.client, own, &cx.io);
        }
        let id = self.acquire(self.membership.current(), node, need, cx)?;
        (self.lease, self.has_used_lease) = (Some(id), false);
        self.membership.note_lease(&mut cx.links);
        self.give_labels(id, cx);
        cx.links.when_ready(self.client, id, &cx.io)
    }

    #[inline]
    fn acquire(
        &mut self,
        pool: PoolId,
        node: NodeId,
        need: Need,
        cx: &mut Context,
    ) -> Result<LinkId, Stop> {
        let demand = Demand {
            client: self.client,
            pool,
            node,
            need,
        };
        (cx.links).acquire(demand, &mut self.ticket, &mut cx.io)
    }

    fn give_labels(&self, link: LinkId, cx: &mut Context) {
        for label in Label::ALL {
            cx.links[link].relabel(label, self.labels.get(label), &mut cx.io);
        }
    }

    /// Keeps the lease after its use has ended, so that `CLIENT LIST` goes on showing the client's
    /// name. It does so only if `--named-links` allows one more kept lease.
    pub(crate) fn keep_lease(&mut self, cx: &mut Context) {
        // A kept lease takes all of its client's traffic, which must not leave RDMA for the sake of a name.
        if let Some(id) = self.lease.filter(|_| !cx.server.has_scarce_links()) {
            cx.links.keep(id, &mut cx.io);
        }
    }

    /// Ends the lease unless it is in use or is kept. Returns whether the client is without one.
    #[inline]
    pub(crate) fn release_lease(&mut self, cx: &mut Context) -> bool {
        let Some(link) = self.lease.map(|id| &cx.links[id]) else {
            return true;
        };
        let is_kept = matches!(link.role(), Role::Lease { is_kept: true, .. });
        (!is_kept || link.is_stale(&cx.io)) && self.end_lease(cx)
    }

    /// Ends the lease unless it is in use. Returns whether the client is without one.
    pub(crate) fn end_lease(&mut self, cx: &mut Context) -> bool {
        let is_free = |&mut id: &mut LinkId| {
            self.replies.link().is_none()
                && !self.session.is_in_transaction()
                && !cx.links[id].has_requests_in_flight()
        };
        if let Some(id) = self.lease.take_if(is_free)
            && !self.feeds.links().contains(&id)
        {
            cx.links.release(id, &mut cx.io);
        }
        self.lease.is_none()
    }

    /// Closes the lease, which is what unblocks a command and discards a transaction.
    pub(crate) fn close_lease(&mut self, cx: &mut Context) {
        if let Some(id) = self.lease.take()
            && !self.feeds.links().contains(&id)
        {
            cx.links.recycle(id, &mut cx.io);
        }
    }

    /// Gives up the lease without ending it: it has been lost, or is to become a pin.
    pub(crate) fn take_lease(&mut self) -> Option<LinkId> {
        self.lease.take()
    }

    /// Writes a request to a link, and counts the reply that is now owed. `note` says what to do
    /// with that reply, if it is not simply forwarded.
    #[inline]
    pub(crate) fn send(
        &mut self,
        link: LinkId,
        request: &[u8],
        note: Option<Note>,
        cx: &mut Context,
    ) {
        let taker = Taker::Client(self.client, self.replies.expect(link, note));
        self.has_used_lease = true;
        self.note_use(link, cx);
        self.end_wait();
        cx.links[link].expect(taker, self.stamp(), cx.io.now);
        cx.links[link].write(request, &mut cx.io);
    }

    /// Counts what is sent from now on under the command that `make` stamps. A request that is dispatched again keeps
    /// its first stamp.
    pub(crate) fn begin_request(&mut self, make: impl FnOnce(ClientId) -> Stamp) {
        self.stamp.get_or_insert_with(|| make(self.client));
    }

    pub(crate) fn has_begun_request(&self) -> bool {
        self.stamp.is_some()
    }

    pub(crate) fn stamp(&self) -> Stamp {
        self.stamp.unwrap_or_default()
    }

    #[inline]
    pub(crate) fn end_request(&mut self, io: &mut Io) {
        self.barrier = None;
        io.counters.requests += 1;
        io.tally
            .count_request(self.stamp.take().unwrap_or_default());
    }

    /// Gives the head request a reply of the proxy's own, in its turn.
    pub(crate) fn answer(&mut self, reply: &[u8], io: &mut Io) {
        self.replies.answer(self.stamp(), reply, io);
    }

    /// Counts a piece of a reply towards the window.
    #[inline]
    pub(crate) fn note_piece(&mut self, piece: Piece<'_>, cx: &Context) {
        if piece.is_last {
            self.window.note_reply();
        }
        self.window
            .note_size(piece.length, &cx.io.settings.thresholds);
    }

    /// Leaves its pools, and returns the session as it will be if the requests in flight succeed.
    pub(crate) fn into_parts(mut self, cx: &mut Context) -> (Connection, Session) {
        self.membership.leave(&mut cx.links);
        (self.replies.changes()).for_each(|change| self.session.assume_success(change));
        (self.replies.into_connection(), self.session)
    }
}
