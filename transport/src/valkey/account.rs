//! One process's links to one RDMA port, and what its keeper has found out that reactors need.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rdmux_protocol::capacity::{Capacity, Newcomers, Occupancy, USUAL_GRANT, Usage};
use slab::Slab;

use super::application::{Application, Order};
use super::seats::Seat;
use super::tcp_port::Route;
use super::{Shortage, ValkeyBudget, keeper};
use crate::options::Grants;
use crate::owner::PerProcess;
use crate::{Error, Options, Polling, Reactor, Waker};

/// How many links may end in a burst before the process counts as leaking, and how long it takes
/// for one more to be allowed.
const LEAK_BURST: u32 = 8;
const LEAK_INTERVAL: Duration = Duration::from_secs(600);

/// How long a refusal is reported for, and the least time between two warnings of one kind.
const RECENT: Duration = Duration::from_secs(60);

static ACCOUNTS: PerProcess<HashMap<SocketAddr, Arc<Account>>> = PerProcess::new();

#[derive(Debug)]
pub(crate) struct Account {
    server: SocketAddr,
    state: Mutex<State>,
    released: Condvar,
    keeper: Waker,
}

#[derive(Debug)]
struct State {
    queue: VecDeque<Application>,
    entries: Slab<Entry>,
    /// The options of the latest application, which has the declared limit.
    options: Options,
    knowledge: Knowledge,
    /// A link has been lost since the last scout, so the peer may be another one now.
    is_stale: bool,
    /// A [`Guard`](super::Guard) has stopped a login, so only a route that takes logins will do.
    needs_proof: bool,
    moved_at: Instant,
    /// When every link that has ended will have been forgiven.
    leaks_forgiven_at: Instant,
    refusals: u64,
    /// The latest shortage, when it was, and when it was logged.
    shortage: Option<(Shortage, Instant, Instant)>,
}

/// What the keeper has found out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Knowledge {
    pub(super) peer: Option<Peer>,
    /// The size of the windows that Valkey grants.
    pub(super) grant: Option<u32>,
    /// See [`ValkeyBudget::splits_replies`].
    pub(super) splits_replies: Option<bool>,
    /// See [`Shortage::Threads`].
    pub(super) has_threads: bool,
    pub(super) route: Option<Route>,
    /// How many links of any process have ended since the server started.
    pub(super) leaked: usize,
    /// Other processes' links, if they can be counted.
    pub(super) others: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Peer {
    Gateway,
    Valkey,
}

/// What a claim is for.
#[derive(Debug)]
pub(super) enum Entry {
    /// A link to a gateway, which refuses what it cannot hold, and so needs no budget.
    Gateway,
    Scout(#[expect(dead_code, reason = "it is only held")] Option<Seat>),
    /// The usage is `None` while the link is parked.
    Link(
        Option<Usage>,
        #[expect(dead_code, reason = "it is only held")] Option<Seat>,
    ),
    /// A link that goes by TCP, for this reason or by choice.
    Overflow(Usage, Option<Shortage>),
}

/// One link's place in an account. It must be held until the server has let go of the link.
#[derive(Debug)]
pub(crate) struct Claim {
    account: Arc<Account>,
    key: usize,
}

impl Account {
    /// The account for an RDMA port. A new one gets a keeper.
    pub(crate) fn of(server: SocketAddr) -> Result<Arc<Self>, Error> {
        ACCOUNTS.with(|accounts| {
            if let Some(account) = accounts.get(&server) {
                return Ok(Arc::clone(account));
            }
            let mut reactor = Reactor::new().map_err(Error::at("create an event loop"))?;
            reactor.set_polling(Polling::Event);
            let account = Arc::new(Self::new(server, reactor.waker()));
            keeper::start(Arc::clone(&account), reactor)?;
            accounts.insert(server, Arc::clone(&account));
            Ok(account)
        })
    }

    fn new(server: SocketAddr, keeper: Waker) -> Self {
        let state = State {
            queue: VecDeque::new(),
            entries: Slab::new(),
            options: Options::default(),
            knowledge: Knowledge::default(),
            is_stale: false,
            needs_proof: false,
            moved_at: Instant::now(),
            leaks_forgiven_at: Instant::now(),
            refusals: 0,
            shortage: None,
        };
        Self {
            server,
            state: Mutex::new(state),
            released: Condvar::new(),
            keeper,
        }
    }

    pub(super) fn all() -> Vec<Arc<Self>> {
        ACCOUNTS.with(|accounts| accounts.values().cloned().collect())
    }

    /// Forgets the account if only its keeper's `holders` refer to it. Returns whether it has.
    pub(super) fn close(self: &Arc<Self>, holders: usize) -> bool {
        ACCOUNTS.with(|all| {
            Arc::strong_count(self) == holders + 1 && all.remove(&self.server).is_some()
        })
    }

    pub(super) fn server(&self) -> SocketAddr {
        self.server
    }

    /// The order for a link that needs no round trip to be decided.
    pub(super) fn shortcut(
        self: &Arc<Self>,
        options: &Options,
        is_encrypted: bool,
    ) -> Option<Order> {
        let (mut state, usage) = (self.state(), options.claimant.usage);
        if state.knowledge.peer == Some(Peer::Gateway) {
            // With no link open, nothing would have shown that the gateway has gone.
            let is_there = !state.is_stale && !state.entries.is_empty();
            return is_there
                .then(|| Order::Open(self.insert(&mut state, Entry::Gateway), Grants::ANY));
        }
        let is_chosen = !is_encrypted && state.prefers_tcp(options);
        let route = state.route_for(options).filter(|_| is_chosen)?.clone();
        let shortage = match usage {
            Usage::Shared | Usage::Dedicated if state.knowledge.has_threads => {
                Some(Shortage::Threads)
            }
            Usage::Dedicated => Some(Shortage::Leaks),
            _ => None,
        };
        drop(state);
        Some(self.overflow(usage, route, shortage))
    }

    pub(super) fn enqueue(&self, application: Application) {
        self.state().queue.push_back(application);
        self.keeper.wake();
    }

    pub(super) fn dequeue(&self) -> Option<Application> {
        let mut state = self.state();
        let application = state.queue.pop_front()?;
        state.options = application.options().clone();
        Some(application)
    }

    /// The options of the latest application.
    pub(super) fn options(&self) -> Options {
        self.state().options.clone()
    }

    pub(super) fn knowledge(&self) -> Knowledge {
        self.state().knowledge.clone()
    }

    pub(super) fn learn(&self, change: impl FnOnce(&mut Knowledge)) {
        change(&mut self.state().knowledge);
    }

    pub(super) fn is_stale(&self) -> bool {
        self.state().is_stale
    }

    pub(super) fn set_stale(&self, is_stale: bool) {
        self.state().is_stale = is_stale;
    }

    pub(super) fn capacity(&self, options: &Options) -> Capacity {
        self.state().capacity(options)
    }

    pub(super) fn occupancy(&self) -> Occupancy {
        self.state().occupancy()
    }

    pub(super) fn prefers_tcp(&self, options: &Options) -> bool {
        self.state().prefers_tcp(options)
    }

    /// Where a link with these options could overflow to.
    pub(super) fn route_for(&self, options: &Options) -> Option<Route> {
        self.state().route_for(options).cloned()
    }

    pub(super) fn scouts(&self) -> usize {
        self.state().count(|it| matches!(it, Entry::Scout(_)))
    }

    pub(super) fn is_idle(&self) -> bool {
        self.state().entries.is_empty()
    }

    /// Whether a link that goes by TCP would move to RDMA if there were room.
    pub(super) fn awaits_room(&self) -> bool {
        (self.state()).count(|it| matches!(it, Entry::Overflow(Usage::Shared, _))) > 0
    }

    pub(super) fn moved_at(&self) -> Instant {
        self.state().moved_at
    }

    pub(super) fn note_movement(&self) {
        self.state().moved_at = Instant::now();
    }

    /// For a server that has restarted, and so has its descriptors and its memory back.
    pub(super) fn forgive_leaks(&self) {
        let mut state = self.state();
        state.leaks_forgiven_at = Instant::now();
        (state.knowledge.leaked, state.knowledge.others) = (0, None);
        state.is_stale |= std::mem::take(&mut state.knowledge.has_threads);
    }

    pub(super) fn claim(self: &Arc<Self>, entry: Entry) -> Arc<Claim> {
        self.insert(&mut self.state(), entry)
    }

    fn insert(self: &Arc<Self>, state: &mut State, entry: Entry) -> Arc<Claim> {
        let (account, key) = (Arc::clone(self), state.entries.insert(entry));
        Arc::new(Claim { account, key })
    }

    /// Waits until the process has no scout, or for `timeout`. Returns whether it has none.
    pub(super) fn await_scouts(&self, timeout: Duration) -> bool {
        let has_scout = |it: &mut State| it.count(|it| matches!(it, Entry::Scout(_))) > 0;
        let waited = self
            .released
            .wait_timeout_while(self.state(), timeout, has_scout);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    pub(super) fn overflow(
        self: &Arc<Self>,
        usage: Usage,
        route: Route,
        shortage: Option<Shortage>,
    ) -> Order {
        if let Some(shortage) = shortage.filter(|&it| self.state().note_shortage(it)) {
            tracing::warn!(
                "links to rdma://{} go by {} instead, since {shortage}",
                self.server,
                route.address
            );
        }
        let guard = (!route.takes_logins).then(Box::default);
        Order::Overflow(
            self.claim(Entry::Overflow(usage, shortage)),
            route.address,
            guard,
        )
    }

    pub(super) fn note_refusal(&self, shortage: Shortage) {
        self.state().refusals += 1;
        if self.state().note_shortage(shortage) {
            tracing::warn!(
                "links to rdma://{} must wait or fail, since {}",
                self.server,
                Error::NoRoom(shortage)
            );
        }
    }

    /// Returns `None` unless the peer is Valkey, or links to it go by TCP.
    pub(super) fn report(&self) -> Option<ValkeyBudget> {
        let state = self.state();
        let Knowledge { peer, route, .. } = &state.knowledge;
        if *peer != Some(Peer::Valkey)
            && (peer.is_some() || route.is_none() && state.shortage.is_none())
        {
            return None;
        }
        let links_past_budget = state.count(|it| matches!(it, Entry::Overflow(_, Some(_))));
        let is_current = |at: Instant| {
            links_past_budget > 0
                || state.route_for(&state.options).is_none() && at.elapsed() < RECENT
        };
        let capacity = state.capacity(&state.options);
        Some(ValkeyBudget {
            address: self.server,
            memlock: state.options.valkey_memlock,
            budget: capacity.is_limited().then(|| capacity.budget()),
            grant: state.knowledge.grant.unwrap_or(USUAL_GRANT),
            links: state.occupancy().own,
            other_links: state.knowledge.others,
            links_past_budget,
            refusals: state.refusals,
            shortage: state.shortage.filter(|it| is_current(it.1)).map(|it| it.0),
            leaked: state.knowledge.leaked,
            has_threads: state.knowledge.has_threads,
            tcp: route.as_ref().map(|it| it.address.clone()),
            splits_replies: state.knowledge.splits_replies,
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn count(&self, is_counted: impl Fn(&Entry) -> bool) -> usize {
        self.entries.iter().filter(|(_, it)| is_counted(it)).count()
    }

    fn capacity(&self, options: &Options) -> Capacity {
        let newcomers = match &self.knowledge.route {
            None => Newcomers::Stranded,
            Some(_) if options.side_address.is_some() => Newcomers::Counted,
            Some(route) if route.is_evident && !self.sends_login(options) => Newcomers::Counted,
            Some(_) => Newcomers::Blind,
        };
        let capacity =
            (options.valkey_memlock).capacity(self.knowledge.grant.unwrap_or(USUAL_GRANT));
        capacity
            .after_leaks(self.knowledge.leaked)
            .with_newcomers(newcomers)
    }

    fn sends_login(&self, options: &Options) -> bool {
        options.claimant.login.is_some() || self.needs_proof
    }

    fn route_for(&self, options: &Options) -> Option<&Route> {
        (self.knowledge.route.as_ref()).filter(|it| it.takes_logins || !self.sends_login(options))
    }

    fn occupancy(&self) -> Occupancy {
        Occupancy {
            own: self.count(|it| matches!(it, Entry::Link(..))),
            side: self.count(|it| matches!(it, Entry::Link(Some(Usage::Side), _))),
            others: self.knowledge.others.unwrap_or(0),
            is_leaking: self.leaks_forgiven_at > Instant::now() + (LEAK_BURST - 1) * LEAK_INTERVAL,
        }
    }

    fn prefers_tcp(&self, options: &Options) -> bool {
        self.route_for(options).is_some()
            && !options.claimant.refuses_tcp
            && (self.knowledge.has_threads && options.claimant.usage != Usage::Diagnosis
                || (self.capacity(options)).prefers_tcp(options.claimant.usage, self.occupancy()))
    }

    /// Returns whether to log it.
    fn note_shortage(&mut self, shortage: Shortage) -> bool {
        let now = Instant::now();
        let logged = self
            .shortage
            .filter(|it| it.0 == shortage && now < it.2 + RECENT);
        self.shortage = Some((shortage, now, logged.map_or(now, |it| it.2)));
        logged.is_none()
    }
}

impl Claim {
    pub(crate) fn server(&self) -> SocketAddr {
        self.account.server
    }

    /// Whether it is for an RDMA link to what is, or may be, Valkey.
    pub(crate) fn locks_valkey(&self) -> bool {
        matches!(
            self.account.state().entries[self.key],
            Entry::Scout(_) | Entry::Link(..)
        )
    }

    /// Whether its link is counted in the budget, and so worth keeping when its owner has done.
    pub(crate) fn is_in_budget(&self) -> bool {
        matches!(self.account.state().entries[self.key], Entry::Link(..))
    }

    pub(super) fn replace(&self, entry: Entry) {
        self.account.state().entries[self.key] = entry;
        self.account.keeper.wake();
    }

    /// Gives a parked link to a new owner, unless that one may not have it or had better go by TCP.
    /// A link whose rings are too small is lent only if links are few. One that is still busy with its
    /// last owner's requests could hold the next up, so a client that can go by TCP does not get it.
    pub(crate) fn lend(&self, options: &Options, is_small: bool, is_busy: bool) -> bool {
        let (mut state, usage) = (self.account.state(), options.claimant.usage);
        let (capacity, occupancy) = (state.capacity(options), state.occupancy());
        let is_lent = capacity.lends(usage, occupancy)
            && (usage == Usage::Dedicated || !state.prefers_tcp(options))
            && !((is_small || is_busy) && capacity.is_ample(occupancy))
            && !(is_busy
                && usage == Usage::Dedicated
                && state.route_for(options).is_some()
                && !options.claimant.refuses_tcp);
        if let (true, Entry::Link(used, _)) = (is_lent, &mut state.entries[self.key]) {
            *used = Some(usage);
        }
        is_lent
    }

    pub(crate) fn park(&self) {
        if let Entry::Link(used, _) = &mut self.account.state().entries[self.key] {
            *used = None;
        }
    }

    /// Whether its link goes by TCP, and one like it would now get RDMA.
    pub(crate) fn has_room(&self) -> bool {
        let state = self.account.state();
        let Entry::Overflow(usage, shortage) = state.entries[self.key] else {
            return false;
        };
        let capacity = state.capacity(&state.options);
        let is_parked = state.count(|it| matches!(it, Entry::Link(None, _))) > 0;
        let is_free = capacity.admits(usage, state.occupancy())
            && (state.knowledge.others.is_some() || !capacity.is_limited());
        !state.knowledge.has_threads && (is_parked || is_free && shortage != Some(Shortage::Capped))
    }

    /// Whether its RDMA link is to be closed as soon as that loses nothing, and TCP used in its place.
    pub(crate) fn must_yield(&self, options: &Options) -> bool {
        let state = self.account.state();
        matches!(state.entries[self.key], Entry::Link(..))
            && state.knowledge.route.is_some()
            && !options.claimant.refuses_tcp
            && (state.knowledge.has_threads
                || state.capacity(options).is_overdrawn(state.occupancy()))
    }

    /// Whether it has an RDMA link for a use that would now go by TCP.
    pub(crate) fn is_misplaced(&self, options: &Options) -> bool {
        let state = self.account.state();
        let is_control = matches!(
            state.entries[self.key],
            Entry::Link(Some(Usage::Control), _)
        );
        let is_scarce = !state.capacity(options).is_ample(state.occupancy());
        let can_overflow = state.knowledge.route.is_some() && !options.claimant.refuses_tcp;
        drop(state);
        is_control && is_scarce && can_overflow || self.must_yield(options)
    }

    /// Notes that its link has failed, or been ended by the peer.
    pub(crate) fn note_loss(&self) {
        self.account.set_stale(true);
    }

    /// Notes that nothing listens at the RDMA port, so that the next Valkey there is a new one.
    pub(crate) fn note_absence(&self) {
        self.account.forgive_leaks();
    }

    /// Notes that its link's guard has stopped a login.
    pub(crate) fn note_login(&self) {
        self.account.state().needs_proof = true;
    }

    /// Notes that a link that Valkey had accepted is ending.
    pub(crate) fn note_leak(&self) {
        let (mut state, now) = (self.account.state(), Instant::now());
        // The server's own count replaces this, if any login may read it.
        state.knowledge.leaked += 1;
        let due = state.leaks_forgiven_at.max(now) + LEAK_INTERVAL;
        state.leaks_forgiven_at = due.min(now + LEAK_BURST * LEAK_INTERVAL);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let entry = self.account.state().entries.remove(self.key);
        if let Entry::Scout(_) | Entry::Link(..) = entry {
            drop(entry);
            self.account.released.notify_all();
            self.account.keeper.wake();
        }
    }
}
