//! The thread that decides, one application at a time, how each link to one RDMA port goes.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rdmux_protocol::capacity::Usage;

use super::Shortage;
use super::account::{Account, Claim, Entry, Peer};
use super::application::{Application, Order, Report, Stop};
use super::books::{Books, Goal, Room};
use super::history::History;
use super::ledger::{Patience, TICK};
use super::notices::{Notices, Topic};
use super::scout::{NOAUTH, Scout};
use crate::options::Grants;
use crate::{Error, Options, Reactor};

/// How often the ledger is used while nothing happens. That keeps it within the server's `timeout`, and
/// finds room that others have given up.
const REFRESH: Duration = Duration::from_secs(5);

/// After this much silence, a link that can go by TCP does. It then waits for the server as a direct
/// connection would.
const STALL: Duration = Duration::from_secs(1);

/// How long a keeper outlasts its last link, with what it has learned.
const LINGER: Duration = Duration::from_secs(3600);

/// The keeper and its books each refer to the account.
const HOLDERS: usize = 2;

const NO_TLS: &str =
    "this is Valkey's RDMA port, which has no TLS. Use rdma://, or a gateway with a certificate";

pub(super) fn start(account: Arc<Account>, reactor: Reactor) -> Result<(), Error> {
    let keeper = Keeper {
        books: Books::new(Arc::clone(&account), reactor),
        notices: Notices::new(account.server()),
        history: History::default(),
        served_at: Instant::now(),
        account,
    };
    let thread = thread::Builder::new().name("rdmux-keeper".into());
    (thread.spawn(|| keeper.run()).map(drop)).map_err(Error::at("start a thread"))
}

#[derive(Debug)]
struct Keeper {
    account: Arc<Account>,
    books: Books,
    notices: Notices,
    history: History,
    /// When it turned to the present application.
    served_at: Instant,
}

/// What has come of one pass over an application.
#[derive(Debug)]
enum Outcome {
    Decided(Order),
    /// Something has been learned or has changed, so it needs another pass.
    Again,
}

impl Keeper {
    fn run(mut self) {
        let (mut active_at, mut refreshed_at) = (Instant::now(), Instant::now());
        loop {
            let has_lost_route =
                self.account.knowledge().route.is_some() && self.books.tcp().route().is_none();
            if let Some(application) = self.account.dequeue() {
                self.serve(&application);
                active_at = Instant::now();
            } else if has_lost_route || refreshed_at.elapsed() >= REFRESH {
                self.refresh();
                refreshed_at = Instant::now();
            } else {
                if !self.account.is_idle() {
                    active_at = Instant::now();
                } else if active_at.elapsed() >= LINGER && self.account.close(HOLDERS) {
                    return;
                }
                self.publish();
                let timeout = match self.is_gateway() {
                    true => LINGER,
                    false => REFRESH.saturating_sub(refreshed_at.elapsed()),
                };
                self.books.tcp().ledger().wait(Some(timeout));
            }
        }
    }

    /// Keeps the process's count posted, and the others' known.
    fn refresh(&mut self) {
        let (options, start) = (self.account.options(), Instant::now());
        self.publish();
        if !self.account.is_idle() && !self.is_gateway() {
            self.connect(&options);
        }
        // A server that is stalled is asked again at the next refresh.
        let patience = &|| start.elapsed() < STALL;
        if !self.books.tcp().ledger().is_waiting()
            && self.greet(&options, patience).is_ok()
            && (self.account.awaits_room() || self.account.occupancy().own > 0)
        {
            let _ = self.books.recount(false, patience);
        }
        self.publish();
    }

    /// Tells the server, the account and this host's other processes how things stand.
    fn publish(&mut self) {
        self.books.publish();
        let (knowledge, options) = (self.account.knowledge(), self.account.options());
        let is_valkey = knowledge.peer == Some(Peer::Valkey) && !self.account.is_stale();
        let is_locked_out = self.history.is_locked_out() && self.books.tcp().demands_password();
        let occupancy = self.account.occupancy();
        let is_full = knowledge.route.is_none()
            && (occupancy.own > 0 || self.history.has_found_no_room())
            && !self
                .account
                .capacity(&options)
                .admits(Usage::Shared, occupancy);
        for (topic, holds) in [
            (Topic::Valkey, true),
            (Topic::Password, is_locked_out),
            (Topic::Full, is_full),
        ] {
            self.notices
                .post(topic, (is_valkey && holds).then(String::new));
        }
        self.notices.post(
            Topic::Tcp,
            self.books.tcp().proven().map(|it| it.to_string()),
        );
    }

    fn serve(&mut self, application: &Application) {
        self.served_at = Instant::now();
        let order = loop {
            match self.admit(application) {
                Ok(Outcome::Again) => {}
                Ok(Outcome::Decided(order)) => {
                    self.account.note_movement();
                    break order;
                }
                Err(Stop::Failed(error)) => break Order::Refuse(error),
                Err(Stop::Abandoned) => {
                    break Order::Refuse(Error::TimedOut(application.options().connect_timeout));
                }
            }
        };
        // The applicant may look at the account as soon as it has its link.
        self.publish();
        self.books.end_turn();
        application.order(order);
    }

    fn admit(&mut self, application: &Application) -> Result<Outcome, Stop> {
        let options = application.options();
        if !application.is_wanted() {
            return Err(Stop::Abandoned);
        } else if !self.is_gateway() && !application.is_encrypted() {
            self.connect(options);
        }
        if let Some(order) = self.account.shortcut(options, application.is_encrypted()) {
            return Ok(Outcome::Decided(order));
        } else if self.is_gateway() {
            return self.scout(application);
        }
        let (can_overflow, start) = (self.can_overflow(application), Instant::now());
        let patience = &|| application.is_wanted() && !(can_overflow && start.elapsed() >= STALL);
        let room = (self.greet(options, patience)).and_then(|()| self.look(application, patience));
        match room {
            Ok(None) => Ok(Outcome::Again),
            Ok(Some(Room::Free | Room::Busy)) if can_overflow && self.is_held_up() => {
                self.turn_away(application, None)
            }
            Ok(Some(Room::Free)) => self.open(application),
            Ok(Some(Room::Busy)) => {
                (self.books.pause(&|| application.is_wanted())).map(|()| Outcome::Again)
            }
            Ok(Some(Room::Short(shortage))) => self.turn_away(application, Some(shortage)),
            Err(Stop::Abandoned) if !self.books.tcp().ledger().is_open() => Ok(Outcome::Again),
            Err(Stop::Abandoned) if can_overflow => self.turn_away(application, None),
            Err(stop) => Err(stop),
        }
    }

    /// Opens the ledger, if it is closed or has just ended, and takes this host's word for its address.
    fn connect(&mut self, options: &Options) {
        let is_doubtful = self.books.tcp().route().is_none_or(|it| !it.takes_logins);
        let shown = is_doubtful
            .then(|| self.notices.read(Topic::Tcp)?.parse().ok())
            .flatten();
        if self.books.tcp().connect(options, shown) {
            // The server has most likely restarted.
            self.account.forgive_leaks();
            self.history.forget_failure();
            self.account.note_movement();
        }
        self.books.publish();
    }

    /// Waits until the server shows that it is not stalled, and lets the ledger count.
    fn greet(&mut self, options: &Options, patience: Patience<'_>) -> Result<(), Stop> {
        self.books.tcp().await_answer(options, patience)?;
        self.books
            .enrol(options, &self.history.logins(options), patience)
    }

    /// Whether a link may be opened. Returns `None` if it has turned out that it had better go by TCP.
    fn look(
        &mut self,
        application: &Application,
        patience: Patience<'_>,
    ) -> Result<Option<Room>, Stop> {
        let (options, needs_login) = (application.options(), self.needs_login(application));
        if self.can_overflow(application) && self.account.prefers_tcp(options) {
            return Ok(None);
        }
        let is_limited = self.account.capacity(options).is_limited();
        // A client's next request is most likely its login. If it is not, the question comes again.
        let can_wait = is_limited
            && needs_login
            && match options.claimant.usage {
                Usage::Control => self.history.put_off_once(),
                usage => usage == Usage::Trial,
            };
        if needs_login
            && (can_wait
                || self.books.tcp().route().is_some()
                || self.notices.read(Topic::Password).is_some())
        {
            return Err(Error::login(NOAUTH).into());
        }
        let has_route = self.account.route_for(options).is_some();
        match self
            .history
            .recent_failure(options, needs_login)
            .filter(|_| !has_route)
        {
            Some(Error::NoRoom(shortage)) => return Ok(Some(Room::Short(shortage))),
            Some(error) => return Err(error.into()),
            None if self.history.has_found_no_room() && !self.books.tcp().can_count() => {
                // The others may have left. It takes a scout to tell, and so room for one.
                return self.books.look(options, Goal::Visit, patience).map(Some);
            }
            None => {}
        }
        if is_limited
            && !has_route
            && self.account.occupancy().own == 0
            && self.notices.read(Topic::Full).is_some()
        {
            return Ok(Some(Room::Short(self.books.full(options))));
        }
        let goal = match options.claimant.usage {
            Usage::Diagnosis => Goal::Visit,
            Usage::Trial
                if is_limited && !has_route && self.notices.read(Topic::Valkey).is_some() =>
            {
                return Ok(Some(Room::Short(self.books.full(options))));
            }
            _ if !has_route && self.could_find_route(options) => Goal::Visit,
            Usage::Trial => Goal::Greet,
            _ => Goal::Stay,
        };
        self.books.look(options, goal, patience).map(Some)
    }

    fn could_find_route(&mut self, options: &Options) -> bool {
        let could_see_more = match self.history.may_list() {
            true => self.books.tcp().is_unexamined(),
            false => self.history.has_new_login(options),
        };
        self.account.is_stale() && self.account.is_idle()
            || could_see_more && !self.account.occupancy().is_leaking
    }

    /// Opens a link that there is room for. While links are counted, each is a scout.
    fn open(&mut self, application: &Application) -> Result<Outcome, Stop> {
        let (options, knowledge) = (application.options(), self.account.knowledge());
        if self.account.capacity(options).is_limited() {
            return match self.books.has_turn() {
                true => self.scout(application),
                // Much may have changed by the time that the turn comes.
                false => {
                    let (can_overflow, start) = (self.can_overflow(application), Instant::now());
                    let is_due = || can_overflow && start.elapsed() >= STALL;
                    match self
                        .books
                        .await_turn(&|| application.is_wanted() && !is_due())
                    {
                        Err(Stop::Abandoned) if is_due() => Ok(Outcome::Again),
                        result => result.map(|()| Outcome::Again),
                    }
                }
            };
        }
        let is_known = knowledge.peer.is_some()
            && (!knowledge.has_threads || options.claimant.refuses_tcp)
            && !self.account.is_stale()
            && !self.history.is_locked_out()
            && (knowledge.splits_replies.is_some() || !self.history.has_new_login(options))
            && (knowledge.route.is_some() || !self.could_find_route(options));
        let usage = options.claimant.usage;
        if !is_known || usage.is_brief() || application.is_encrypted() {
            return self.scout(application);
        }
        let claim = self.account.claim(Entry::Link(Some(usage), None));
        Ok(Outcome::Decided(Order::Open(claim, self.grants(options))))
    }

    /// Sends a link by TCP, or fails it. With no `shortage`, the server is stalled.
    fn turn_away(
        &mut self,
        application: &Application,
        shortage: Option<Shortage>,
    ) -> Result<Outcome, Stop> {
        let usage = application.options().claimant.usage;
        let is_needed = !usage.is_brief() && usage != Usage::Optional;
        let route = self.account.route_for(application.options());
        match (route.filter(|_| self.can_overflow(application)), shortage) {
            (Some(route), _) => Ok(Outcome::Decided(self.account.overflow(
                usage,
                route,
                shortage.filter(|_| is_needed),
            ))),
            (None, Some(shortage)) => {
                if is_needed {
                    self.account.note_refusal(shortage);
                }
                Err(Error::NoRoom(shortage).into())
            }
            (None, None) => Err(Stop::Abandoned),
        }
    }

    /// Opens the link as a scout, and then decides whether it stays.
    fn scout(&mut self, application: &Application) -> Result<Outcome, Stop> {
        let (options, claim) = (application.options(), self.books.claim_scout());
        let grants = self.grants(options);
        self.account.note_movement();
        let report = application.await_report(Order::Scout(Arc::clone(&claim), grants))?;
        self.account.note_movement();
        let outcome = match report {
            Report::Valkey(grant) => (self.explore(application, grant))
                .and_then(|()| self.settle(application, &claim, grants)),
            _ => Ok(self.settle_at_gateway(options, &claim, grants)),
        };
        // The next scout of this host must find the notices.
        self.publish();
        if !matches!(outcome, Ok(Outcome::Decided(Order::Keep))) {
            // The applicant gets its answer only when the seat is free. A child that it forked would hold that for good.
            drop(claim);
            application.order(Order::Discard);
            let start = Instant::now();
            while !self.account.await_scouts(TICK)
                && application.is_wanted()
                && start.elapsed() < STALL
            {}
            self.account.note_movement();
            self.await_yielding(application);
        }
        outcome
    }

    /// If our scout's leak has taken the next newcomer's room, waits until other processes have made some. Whoever
    /// starts hosts one after another then starts the next one safely.
    fn await_yielding(&mut self, application: &Application) {
        let (options, start) = (application.options(), Instant::now());
        let patience = &|| application.is_wanted() && start.elapsed() < 2 * REFRESH;
        while self.books.tcp().can_count()
            && self.books.recount(false, patience).is_ok()
            && (self.account.capacity(options)).is_overdrawn(self.account.occupancy())
            && self.books.pause(patience).is_ok()
        {
            self.account.note_movement();
        }
    }

    fn settle_at_gateway(&mut self, options: &Options, claim: &Claim, grants: Grants) -> Outcome {
        self.books.tcp().ledger().close();
        self.account.learn(|it| it.peer = Some(Peer::Gateway));
        self.account.set_stale(false);
        claim.replace(Entry::Gateway);
        match grants != Grants::Small && grants.ring(options.ring_size) == options.ring_size {
            true => Outcome::Decided(Order::Keep),
            false => Outcome::Again,
        }
    }

    /// Asks a scout's questions, and notes the answers.
    fn explore(&mut self, application: &Application, grant: u32) -> Result<(), Stop> {
        let (options, server) = (application.options(), self.account.server());
        let logins = self.history.logins(options);
        let mut scout = Scout::new(application, logins.clone());
        scout.sign_in()?;
        if application.is_encrypted() {
            self.history.note_failure(Error::Tls(NO_TLS.into()));
            return Err(Error::Tls(NO_TLS.into()).into());
        }
        let splits_replies = scout.splits_replies()?;
        let has_threads = scout.has_threads()?.or(splits_replies.filter(|&it| it));
        self.account.learn(|it| {
            (it.peer, it.grant) = (Some(Peer::Valkey), Some(grant));
            it.has_threads = has_threads.unwrap_or(it.has_threads);
            it.splits_replies = splits_replies.or(it.splits_replies);
        });
        self.account.set_stale(scout.was_busy());
        self.history.note_tried(&logins);
        if let Some(refusal) = scout.refusal() {
            // A stream whose owner logs in by itself gets a link that only this host's seats count.
            let claimant = &options.claimant;
            if !claimant.can_find_login && claimant.login.is_none() {
                return Ok(());
            }
            self.history.note_failure(Error::login(refusal));
            return (claimant.usage.is_brief().then_some(())).ok_or(Error::login(refusal).into());
        }
        let may_list = scout.examine(self.books.tcp(), server)?;
        self.history.note_entry(scout.accepted_login(), may_list);
        (self.books).enrol(options, &self.history.logins(options), &|| {
            application.is_wanted()
        })?;
        self.books.publish();
        if self.books.tcp().route().is_none() && self.account.capacity(options).is_limited() {
            let (ours, census) = (self.account.occupancy().own + 1, scout.census(server)?);
            self.account.learn(|it| {
                it.others = census.map(|(open, _)| open.saturating_sub(ours));
                it.leaked = census.map_or(it.leaked, |(open, opened)| opened.saturating_sub(open));
            });
        }
        Ok(())
    }

    /// Decides whether a scout at Valkey stays. One that may is kept even by an owner that would rather have
    /// TCP, since closing it would leak.
    fn settle(
        &mut self,
        application: &Application,
        claim: &Claim,
        grants: Grants,
    ) -> Result<Outcome, Stop> {
        let (options, patience) = (application.options(), &|| application.is_wanted());
        if options.claimant.usage.is_brief() {
            self.books.recount(true, patience)?;
            return Ok(Outcome::Decided(Order::Keep));
        } else if self.account.knowledge().has_threads && !options.claimant.refuses_tcp {
            if !self.can_overflow(application) {
                self.history.note_failure(Error::NoRoom(Shortage::Threads));
            }
            return self.turn_away(application, Some(Shortage::Threads));
        } else if grants != Grants::Small && self.grants(options) == Grants::Small {
            return Ok(Outcome::Again);
        }
        match self.books.settle(options, patience)? {
            Ok(entry) => {
                if self.account.knowledge().has_threads {
                    tracing::warn!(
                        "a link to rdma://{} cannot go by TCP, although {}",
                        self.account.server(),
                        Shortage::Threads
                    );
                }
                self.history.forget_failure();
                claim.replace(entry);
                Ok(Outcome::Decided(Order::Keep))
            }
            Err(shortage) => {
                if !self.can_overflow(application) {
                    self.history.note_failure(Error::NoRoom(shortage));
                }
                self.turn_away(application, Some(shortage))
            }
        }
    }

    /// A link gets large windows unless the server is known to split replies, or these logins cannot tell.
    fn grants(&self, options: &Options) -> Grants {
        let knowledge = self.account.knowledge();
        match knowledge
            .splits_replies
            .unwrap_or(!self.history.has_new_login(options))
        {
            _ if knowledge.peer == Some(Peer::Gateway) => Grants::ANY,
            true => Grants::Small,
            false => Grants::AtMost(options.valkey_memlock.max_window()),
        }
    }

    fn can_overflow(&self, application: &Application) -> bool {
        let options = application.options();
        !options.claimant.refuses_tcp
            && !application.is_encrypted()
            && self.account.route_for(options).is_some()
    }

    fn needs_login(&mut self, application: &Application) -> bool {
        let claimant = &application.options().claimant;
        claimant.can_find_login
            && claimant.login.is_none()
            && claimant.usage != Usage::Diagnosis
            && self.books.tcp().demands_password()
            && self.history.logins(application.options()) == [None]
    }

    /// Whether another process's scout has been in the way for long, as it is if that process has been stopped.
    fn is_held_up(&self) -> bool {
        self.account.options().claimant.usage != Usage::Diagnosis
            && self.served_at.max(self.account.moved_at()).elapsed() >= STALL
    }

    fn is_gateway(&self) -> bool {
        self.account.knowledge().peer == Some(Peer::Gateway)
    }
}
