//! One run: the driver's loop around the engine, the clock, and the checks after each turn.

use std::time::Duration;

use fastrand::Rng;
use rdmux_engine::{
    Admission, ClientId, ClientState, Engine, Event, LinkState, LinkUse, Mode, NodeId, Stream,
    Streams, Succession, Time,
};

use crate::cases::Case;
use crate::client::{Client, Surroundings};
use crate::model::number;
use crate::network::Network;
use crate::oracle::Circumstances;
use crate::pauses::Pauses;
use crate::scenario::Scenario;
use crate::servers::{Fault, Servers, Strike};
use crate::tally::Tally;
use crate::trace::event;
use crate::troubles::{Scope, Troubles};
use crate::valkey::Ports;

/// A run hangs if its clients and servers have had nothing to do for this long. It is longer than
/// any fault lasts, and than any of the engine's own waits.
const PATIENCE: Duration = Duration::from_secs(40);

/// The longest that a new client may wait for a server that is well.
const ADMISSION: Duration = Duration::from_secs(3);

/// No run that is getting anywhere takes this many rounds.
const MAX_ROUNDS: usize = 300_000;

/// The memory that one byte queue can hold beyond its contents.
const CHUNK_SLACK: usize = 2 * 4096;

#[derive(Debug)]
pub(crate) struct World {
    rng: Rng,
    now: Time,
    scenario: Scenario,
    engine: Engine<Network>,
    servers: Servers,
    /// Each has its id once it has connected.
    clients: Vec<(Client, Option<ClientId>)>,
    strikes_left: usize,
    troubles: Troubles,
    pauses: Pauses,
    /// The last id that any client has had from `HELLO`.
    latest_id: Option<usize>,
    is_stopping: bool,
    /// When the driver next tells the engine of the topology.
    refresh: Option<(Time, Succession)>,
    /// Since when some new client has been waiting.
    newcomers_since: Option<Time>,
    /// The engine's counts of requests and of reply bytes, and when they last changed.
    last_progress: ((u64, u64), Time),
    tally: Tally,
}

impl World {
    pub(crate) fn new(seed: u64, case: Option<&'static Case>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let scenario = match case {
            Some(case) => case.scenario(&mut rng),
            None => Scenario::draw(&mut rng),
        };
        event!("{scenario:?}");
        let mut servers = Servers::new(&scenario);
        let network = Network::new(rng.fork(), scenario.capacity, scenario.rdma.map(Ports::new));
        let (now, settings) = (Time::default(), scenario.settings.clone());
        Self {
            engine: Engine::new(settings, servers.topology(now), network, seed),
            clients: (0..scenario.clients)
                .map(|it| (Client::new(it, &scenario, &mut rng), None))
                .collect(),
            strikes_left: scenario.strikes,
            troubles: Troubles::default(),
            pauses: Pauses::new(seed),
            latest_id: None,
            is_stopping: false,
            refresh: None,
            newcomers_since: None,
            last_progress: Default::default(),
            tally: Tally {
                seeds: 1,
                ..Tally::default()
            },
            rng,
            now,
            scenario,
            servers,
        }
    }

    pub(crate) fn run(mut self) -> Result<Tally, String> {
        self.run_until(|world| world.clients.iter().all(|(client, _)| client.is_gone()))?;
        // The clients have gone, so the engine must let go of them and then of their links.
        self.strikes_left = 0;
        self.servers
            .model()
            .slots()
            .into_iter()
            .for_each(|it| it.finish_moves());
        self.run_until(|world| world.engine.clients().next().is_none())?;
        self.run_until(|world| world.engine.links().all(|it| it.usage == LinkUse::Checker))?;
        self.check_leaks()?;
        self.stop();
        self.run_until(|world| world.servers.is_empty() && world.engine.links().next().is_none())?;
        let (open, buffered) = (self.engine.streams().open_streams(), self.engine.buffered());
        if !open.is_empty() || buffered > 0 {
            return Err(format!(
                "the engine is left with {open:?} and {buffered} bytes"
            ));
        }
        for (number, (client, _)) in self.clients.iter_mut().enumerate() {
            let writes = client
                .finish()
                .map_err(|error| format!("client {number}: {error}"))?;
            self.tally.writes += writes as u64;
            self.tally.reads += client.oracle().history().reads();
            self.tally.recoveries += u64::from(client.oracle().has_outlasted_trouble());
            self.tally.messages += client.oracle().messages();
        }
        self.tally.replica_reads = self.servers.model().replica_reads();
        let counters = self.engine.counters();
        (self.tally.requests, self.tally.pins) = (counters.requests, counters.pins.iter().sum());
        self.tally.hits = counters.cache_hits;
        Ok(self.tally)
    }

    fn run_until(&mut self, is_done: fn(&Self) -> bool) -> Result<(), String> {
        let mut active_at = self.now;
        for _ in 0..MAX_ROUNDS {
            if is_done(self) {
                return Ok(());
            }
            self.servers.model().advance(self.now);
            let has_acted = self.step_clients()? | self.step_servers()?;
            if has_acted {
                self.disturb();
            }
            let is_engine_due = self.is_engine_due();
            if is_engine_due && self.rng.u8(..4) > 0 {
                self.turn()?;
            }
            self.now = match (has_acted || is_engine_due, self.next_deadline()) {
                (true, _) => self.now + Duration::from_micros(self.rng.u64(..100)),
                (false, deadline) => deadline.unwrap_or(self.now + PATIENCE),
            };
            if self.engine.counters().requests > self.tally.requests
                || has_acted && self.has_live_clients()
            {
                (active_at, self.tally.requests) = (self.now, self.engine.counters().requests);
            } else if self.now >= active_at + PATIENCE && !is_done(self) {
                break;
            }
        }
        let waiting = self.clients.iter().filter(|(client, _)| !client.is_gone());
        let waiting: Vec<_> = waiting.map(|(client, _)| client.describe()).collect();

        let (clients, links) = (self.engine.clients().count(), self.engine.links().count());
        Err(format!(
            "it hangs, with {clients} clients and {links} links in the engine. {}",
            waiting.join("; ")
        ))
    }

    fn has_live_clients(&self) -> bool {
        self.clients.iter().any(|(client, _)| !client.is_gone())
    }

    fn is_engine_due(&self) -> bool {
        let deadlines = [
            self.engine.deadline(),
            self.refresh.map(|(at, _)| at),
            self.pauses.ends_at(),
        ];
        deadlines.into_iter().flatten().any(|at| at <= self.now)
            || self.engine.streams().has_ready()
            || self.engine.streams().has_dialled()
            || self.servers.has_links_due(self.now)
    }

    fn next_deadline(&self) -> Option<Time> {
        let clients = self
            .clients
            .iter()
            .map(|(client, _)| client.deadline(self.now));
        let others = [
            self.engine.deadline(),
            self.refresh.map(|(at, _)| at),
            self.servers.deadline(self.now),
            self.pauses.ends_at(),
        ];
        clients
            .chain(others)
            .flatten()
            .min()
            .map(|at| at.max(self.now))
    }

    fn step_clients(&mut self) -> Result<bool, String> {
        let is_unsettled = self.refresh.is_some() || self.servers.model().has_moving_slots();
        (self.troubles).review(self.now, is_unsettled, |it| {
            self.engine.streams().is_open(it)
        });
        let surroundings = Surroundings {
            now: self.now,
            capacity: self.scenario.capacity,
            is_stopping: self.is_stopping,
            is_backlog_short: self.scenario.is_backlog_short(),
            latest_id: self.latest_id,
            circumstances: Circumstances {
                is_short_of_links: self.scenario.is_short_of_links(),
                is_short_of_memory: self.scenario.is_short_of_memory(),
                has_had_fault: self.tally.faults > 0,
                server: self.servers.model(),
            },
        };
        let mut has_acted = false;
        for (number, (client, id)) in self.clients.iter_mut().enumerate() {
            if id.is_none() && client.is_awake(self.now) && self.rng.u8(..12) == 0 {
                self.engine.start_turn(self.now);
                let new = *id.insert(self.engine.add_client(client.oracle().admission()));
                self.engine.streams_mut().add_client(new);
                event!("client {number} connects as client stream {}", new.index());
            }
            has_acted |= match *id {
                None => client.is_awake(self.now),
                Some(id) => {
                    if self.troubles.scopes().any(|it| client.is_in(it)) {
                        client.touch();
                    }
                    let wire = self.engine.streams_mut().wire(Stream::Client(id));
                    let step = client.step(wire, surroundings, &mut self.rng);
                    step.map_err(|error| format!("client {number}: {error}"))?
                }
            };
            // A pinned client is told the model's own id, which is small.
            self.latest_id = client
                .oracle()
                .take_id()
                .filter(|&id| id > 1 << 40)
                .or(self.latest_id);
        }
        Ok(has_acted)
    }

    fn step_servers(&mut self) -> Result<bool, String> {
        let has_acted = self
            .servers
            .step(self.engine.streams_mut(), self.now, &mut self.rng)?;
        for write in self.servers.model().take_writes() {
            event!("server runs {}", write.tag);
            // The proxy's own barrier has no tag.
            if let Some(number) = write
                .tag
                .split_once('.')
                .and_then(|(it, _)| number(it.as_bytes()))
            {
                if self.pauses.is_quiet() && self.is_held(number) {
                    return Err(format!("{} ran in a pause", write.tag));
                }
                self.clients[number].0.oracle().handle_write(write)?;
            }
        }
        Ok(has_acted)
    }

    /// Whether the engine has this client, and has been able to count its replies.
    fn is_held(&self, number: usize) -> bool {
        let (client, id) = &self.clients[number];
        let is_counted =
            |it: ClientState| Some(it.id) == *id && it.link.is_some() && it.pinned_for.is_none();
        self.tally.faults == 0
            && (self.scenario.settings.mode == Mode::Shared || client.is_stateless(false))
            && self.engine.clients().any(is_counted)
    }

    /// Has the operator act, once a pause has found nothing in flight.
    fn follow_pause(&mut self) {
        if self.pauses.ends_at().is_none() || self.pauses.is_quiet() || self.engine.busy() > 0 {
            return;
        }
        event!("nothing is in flight");
        let is_plain =
            !self.scenario.is_cluster && !self.scenario.has_replica() && self.refresh.is_none();
        let Some(change) = self.pauses.handle_quiet().filter(|_| is_plain) else {
            return;
        };
        self.tally.faults += 1;
        let strike =
            (self.servers).strike(change, self.engine.streams_mut(), self.now, &mut self.rng);
        self.refresh = strike.succession.map(|it| (self.now, it));
        self.pauses.extend(strike.until + Duration::from_millis(10));
        // Nobody tells the engine of a restart. If no link shows it in time, it is found later like any other.
        if let (Fault::Restart, Some(end)) = (change, self.pauses.ends_at()) {
            for scope in self.scopes_of(change, &strike) {
                self.troubles.add(scope, strike.links.clone(), end);
            }
            return;
        }
        let can_log_in = !self.scenario.faults.contains(&Fault::Rotate);
        let is_dedicated = self.scenario.settings.mode == Mode::Dedicated;
        for (number, (client, id)) in self.clients.iter().enumerate() {
            let state = self.engine.clients().find(|it| Some(it.id) == *id);
            match state.map(|it| {
                it.pinned_for.is_none() && client.is_stateless(is_dedicated) && can_log_in
            }) {
                Some(true) => self.tally.moves += 1,
                Some(false) => {
                    self.troubles
                        .add(Scope::Client(number), strike.links.clone(), strike.until)
                }
                None => {}
            }
        }
    }

    fn set_paused(&mut self, is_paused: bool) {
        event!("paused: {is_paused}");
        self.engine.set_paused(is_paused);
        self.newcomers_since = None;
        (self.clients.iter_mut()).for_each(|it| it.0.oracle().handle_pause());
    }

    /// Faults are timed by the rounds in which something happens, so that they strike amid traffic.
    fn disturb(&mut self) {
        if self.has_live_clients() && self.rng.u8(..8) == 0 {
            self.servers.bustle(&mut self.rng);
            if let Some(ports) = self.engine.streams_mut().ports() {
                ports.bustle(self.rng.usize(..2), self.rng.bool());
            }
        }
        if self.has_live_clients() && self.pauses.poll_start(self.now) {
            self.set_paused(true);
        }
        if self.scenario.stops && !self.is_stopping && self.rng.u8(..40) == 0 {
            self.stop();
            // Only clients that are more than a second old are closed.
            self.now = self.now + Duration::from_secs(1);
            self.servers.model().advance(self.now);
        }
        // A kill that comes alone waits for a client whose end can be checked.
        let is_lone_kill = self.scenario.faults == [Fault::KillUser(0)];
        let is_due = match is_lone_kill {
            true => self.clients.iter().any(|(it, _)| it.is_idle_as(0)),
            // The cache takes a while to warm up.
            false if self.scenario.has_cache() => {
                self.engine.counters().cache_hits > 0 && self.rng.u8(..40) == 0
            }
            false => self.rng.u8(..12) == 0,
        };
        if self.strikes_left > 0 && is_due {
            self.strike();
        }
    }

    fn strike(&mut self) {
        let fault = self.scenario.faults[self.rng.usize(..self.scenario.faults.len())];
        // A link that is being set up may be taken to have failed for want of room, and idle ones let go for it.
        let is_calm = self.tally.faults == 0
            && !self.scenario.is_short_of_links()
            && !self.is_stopping
            && self.pauses.ends_at().is_none()
            && self.engine.links().all(|it| !it.is_setting_up);
        for (client, id) in &mut self.clients {
            client.oracle().forget_kill();
            match fault {
                Fault::Unlock => client.oracle().handle_unlock(id.is_some()),
                Fault::KillUser(user) if is_calm && client.is_idle_as(user) => {
                    client.oracle().handle_kill();
                    self.tally.kills += 1;
                }
                _ => {}
            }
        }
        (self.strikes_left, self.tally.faults) = (self.strikes_left - 1, self.tally.faults + 1);
        let network = self.engine.streams_mut();
        let strike = self.servers.strike(fault, network, self.now, &mut self.rng);
        // Where RDMA links are scarce, a user may be left with no link that a kill could end.
        let is_users =
            |it: LinkState| it.usage != LinkUse::Checker && strike.links.contains(&it.id);
        if self.engine.streams_mut().ports().is_some() && !self.engine.links().any(is_users) {
            (self.clients.iter_mut()).for_each(|it| it.0.oracle().forget_kill());
        }
        for scope in self.scopes_of(fault, &strike) {
            event!("the fault's scope is {scope:?}");
            self.troubles.add(scope, strike.links.clone(), strike.until);
        }
        match strike.succession {
            Some(new) => {
                let all = [Succession::Replaced, Succession::Rerouted];
                let is_pending = |it: &Succession| self.refresh.is_some_and(|old| old.1 == *it);
                let worst = all.into_iter().find(|it| *it == new || is_pending(it));
                self.refresh = Some((self.now, worst.unwrap_or(new)));
            }
            None if self.scenario.is_cluster || self.scenario.has_replica() => {
                self.request_refresh(2000)
            }
            None => {}
        }
    }

    /// The clients that a fault gives the proxy a cause to refuse or to close.
    fn scopes_of(&mut self, fault: Fault, strike: &Strike) -> Vec<Scope> {
        let scenario = &self.scenario;
        let struck = || {
            self.engine
                .links()
                .filter(|it| strike.links.contains(&it.id))
        };
        match (fault, strike.user) {
            // It only delays one server's clients, unless the engine gives up waiting, as it does for
            // the request of a client that has yet to log in.
            (Fault::Stall, _)
                if !scenario.is_cluster
                    && !scenario.has_replica()
                    && scenario.settings.request_timeout.is_none()
                    && !scenario.script.demands_password =>
            {
                let is_on_trial =
                    |it: &mut Client| it.oracle().admission() == Admission::IfPasswordIsDemanded;
                let clients = self.clients.iter_mut().enumerate();
                clients
                    .filter_map(|(number, it)| {
                        is_on_trial(&mut it.0).then_some(Scope::Client(number))
                    })
                    .collect()
            }
            (Fault::Rotate, Some(user)) => {
                let mut scopes = Vec::new();
                for (number, (client, _)) in self.clients.iter_mut().enumerate() {
                    if client.is_in(Scope::User(user)) {
                        client.oracle().handle_rotation();
                    }
                    if scenario.is_cluster && client.may_be_switching_feeds_to(user) {
                        scopes.push(Scope::Client(number));
                    }
                }
                scopes
            }
            // A link that has yet to be set up may have failed for a cause that all links share. And where links
            // are scarce, the end of any may be the only sign of a restart.
            (_, Some(user))
                if struck().all(|it| {
                    it.usage != LinkUse::Checker
                        && !it.is_setting_up
                        && !self.engine.streams().must_drain(it.id)
                }) =>
            {
                let owner = |link| {
                    let id = self.engine.clients().find(|it| it.link == Some(link))?.id;
                    self.clients.iter().position(|it| it.1 == Some(id))
                };
                let scopes = struck().map(|link| match (link.usage, owner(link.id)) {
                    (LinkUse::Pinned | LinkUse::Dedicated, Some(number)) => Scope::Client(number),
                    (LinkUse::Dedicated, None) => Scope::Everyone,
                    // That is the control login's user, whose links any client may borrow.
                    _ if user == 1 && scenario.settings.control_login.is_some() => Scope::Everyone,
                    _ => Scope::User(user),
                });
                scopes.collect()
            }
            _ => vec![Scope::Everyone],
        }
    }

    fn request_refresh(&mut self, most_millis: u64) {
        let at = self.now + Duration::from_millis(self.rng.u64(..most_millis));
        let (old, succession) = self.refresh.unwrap_or((at, Succession::Seamless));
        self.refresh = Some((old.min(at), succession));
    }

    fn stop(&mut self) {
        event!("the process is told to stop");
        self.is_stopping = true;
        self.engine.drain();
    }

    fn turn(&mut self) -> Result<(), String> {
        event!("turn at {:?}", self.now.since(Time::default()));
        self.tally.turns += 1;
        self.engine.start_turn(self.now);
        if let Some((_, succession)) = self.refresh.take_if(|(at, _)| *at <= self.now) {
            event!("the engine is told of the topology: {succession:?}");
            (self.engine).set_topology(self.servers.topology(self.now), succession);
            let is_old = |node: NodeId| node.index() == 0 && node != self.servers.node();
            if succession == Succession::Replaced
                && (self.engine.links()).any(|it| is_old(self.engine.streams().node_of(it.id)))
            {
                return Err("a link to a server that has been replaced is still open".into());
            }
            // The driver asks a cluster again while a node is in trouble.
            if (self.scenario.is_cluster || self.scenario.has_replica())
                && self.servers.deadline(self.now).is_some()
            {
                self.request_refresh(1000);
            }
        }
        if self.pauses.poll_end(self.now) {
            self.set_paused(false);
        }
        let mut ready = self.engine.streams_mut().take_ready();
        for (link, outcome) in
            self.servers
                .open_links(self.engine.streams_mut(), self.now, &mut self.rng)
        {
            event!("link {} opens: {}", link.index(), outcome.is_ok());
            self.engine.handle_open(link, outcome);
        }
        self.rng.shuffle(&mut ready);
        ready
            .into_iter()
            .for_each(|stream| self.engine.handle_ready(stream));
        self.engine.finish_turn();
        while let Some(event) = self.engine.poll_event() {
            if event == Event::RefreshTopology {
                self.request_refresh(200);
            }
        }
        self.engine.audit()?;
        self.follow_pause();
        if self.engine.buffered() > self.scenario.settings.max_total_buffer / 2 {
            event!("the buffers are short");
        }
        if let Some(ports) = self.engine.streams_mut().ports() {
            ports.check_memory()?;
        }
        self.check_links()?;
        self.check_limits()?;
        self.check_waits()?;
        self.check_buffers()
    }

    /// No new client waits for long while a new connection would be served, and no request that a lane
    /// carries waits for much longer than `--request-timeout`.
    fn check_waits(&mut self) -> Result<(), String> {
        // With no TCP port, a new client may have to wait for room at Valkey.
        let may_lack_room = self.scenario.rdma.is_some_and(|it| it.is_short());
        if self.engine.newcomers() == 0
            || self.pauses.ends_at().is_some()
            || self.scenario.is_cluster
            || may_lack_room
        {
            self.newcomers_since = None;
        } else if self.now
            > (*self.newcomers_since.get_or_insert(self.now)).max(self.servers.well_since())
                + ADMISSION
        {
            return Err("a new client waits, although a new connection would be served".into());
        }
        let Some(timeout) = self.scenario.settings.request_timeout else {
            return Ok(());
        };
        let is_busy = self
            .engine
            .links()
            .any(|it| it.usage == LinkUse::Shared && it.is_busy)
            // A link may be left unread for a client that is not reading.
            && self.engine.clients().all(|it| it.buffered < self.scenario.settings.thresholds.min_evictable / 16);
        let progress = (
            self.engine.counters().requests,
            self.engine.counters().reply_bytes,
        );
        if !is_busy || progress != self.last_progress.0 {
            self.last_progress = (progress, self.now);
        } else if self.now > self.last_progress.1 + 2 * timeout {
            return Err("a request has outlived --request-timeout".into());
        }
        Ok(())
    }

    /// With no trouble, and clients that leave nothing unfinished, every RDMA link is kept.
    fn check_leaks(&mut self) -> Result<(), String> {
        let is_calm = self.tally.faults == 0
            && !self.scenario.is_short_of_links()
            && !self.is_stopping
            && !self.scenario.is_short_of_memory()
            && self.scenario.settings.request_timeout.is_none()
            && self.clients.iter().all(|(it, _)| it.spares_rdma_links());
        let Some(ports) = self.engine.streams_mut().ports() else {
            return Ok(());
        };
        self.tally.reuses = ports.reuses();
        match ports.leaks() {
            count @ 1.. if is_calm => Err(format!("it closed {count} RDMA links")),
            _ => Ok(()),
        }
    }

    fn check_links(&mut self) -> Result<(), String> {
        let spares: Vec<_> = self
            .engine
            .links()
            .filter(|it| it.usage == LinkUse::Spare)
            .collect();
        for link in spares {
            // What the engine has sent to clean it may still be on the way.
            let is_settled = !link.is_setting_up
                && self
                    .engine
                    .streams_mut()
                    .wire(Stream::Link(link.id))
                    .is_quiet();
            if link.is_busy
                || is_settled
                    && self
                        .servers
                        .link(link.id)
                        .is_some_and(|it| it.has_state() || it.is_tracking())
            {
                return Err(format!(
                    "spare link {} has state, or owes a reply",
                    link.id.index()
                ));
            }
        }
        let mut lanes = self
            .engine
            .links()
            .filter(|it| it.usage == LinkUse::Shared && !it.is_feed);
        match lanes.find(|it| {
            self.servers
                .link(it.id)
                .is_some_and(|it| it.has_state() && !it.is_in_multi())
        }) {
            Some(lane) => Err(format!(
                "shared link {} has been given state, or is blocked",
                lane.id.index()
            )),
            None => Ok(()),
        }
    }

    fn check_limits(&self) -> Result<(), String> {
        let settings = &self.scenario.settings;
        let count =
            |is_counted: fn(&LinkState) -> bool| self.engine.links().filter(is_counted).count();
        let lanes = count(|it| it.usage == LinkUse::Shared && !it.is_feed);
        // A spare may pass the limit, to find out where the server's address leads, and then be lent or become a lane.
        // The clock's jump at a stop is cause for that too.
        let side = count(|it| it.is_feed || matches!(it.usage, LinkUse::Leased | LinkUse::Pinned));
        if self.tally.faults == 0
            && !self.is_stopping
            && self.scenario.rdma.is_none()
            && (lanes > settings.max_shared_links || side > settings.max_side_links)
        {
            return Err(format!("{lanes} lanes and {side} side links pass a limit"));
        }
        let shares = |it: &ClientState| {
            it.link.is_some() && it.pinned_for.is_none() && settings.mode == Mode::Shared
        };
        match self
            .engine
            .clients()
            .filter(shares)
            .find(|it| it.buffered > settings.max_client_buffer)
        {
            Some(client) => Err(format!(
                "a client holds {} bytes, which passes its limit",
                client.buffered
            )),
            None => Ok(()),
        }
    }

    /// Beyond the limit there may only be what no client is closed for: the little that each holds,
    /// and the output of the links.
    fn check_buffers(&self) -> Result<(), String> {
        let (settings, buffered) = (&self.scenario.settings, self.engine.buffered());
        let each = self.engine.clients().map(|client| client.buffered);
        if self.engine.cached() > settings.cache_size {
            return Err(format!("the cache takes {} bytes", self.engine.cached()));
        }
        // The budget counts a message once, however many subscribers hold it, and a reply from the cache not at all.
        let held = match settings.share_subscriptions {
            _ if self.scenario.has_cache() => 0,
            true => each.max().unwrap_or(0),
            false => each.sum(),
        };
        if held > buffered {
            return Err(format!(
                "clients hold {held} bytes, and the budget counts {buffered}"
            ));
        }
        let largest = self
            .engine
            .clients()
            .map(|client| client.buffered)
            .max()
            .unwrap_or(0);
        let slack = CHUNK_SLACK * self.engine.streams().open_streams().len();
        match buffered > settings.max_total_buffer + slack
            && largest > settings.thresholds.min_evictable
        {
            true => Err(format!(
                "the buffers hold {buffered} bytes, and one client {largest} of them"
            )),
            false => Ok(()),
        }
    }
}
