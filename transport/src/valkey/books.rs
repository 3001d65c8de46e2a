//! Finding room for a link in all three places where links are counted: the process's account, the
//! server's list of claims, and the host's seats.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rdmux_protocol::capacity::{Capacity, Occupancy, Usage};
use rdmux_protocol::session::Login;

use super::Shortage;
use super::account::{Account, Claim, Entry};
use super::application::Stop;
use super::ledger::{Count, Patience, TICK, Total};
use super::listing::setting;
use super::seats::{Queue, Seat};
use super::tcp_port::TcpPort;
use crate::{Options, Reactor};

/// How long a count that found no room is relied on. `CLIENT LIST` takes the server longer the more clients it has.
const COUNT_LIFE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Books {
    account: Arc<Account>,
    tcp: TcpPort,
    /// The scout's seat, between getting it and opening the scout.
    turn: Option<Seat>,
    counted_at: Option<Instant>,
    /// [`Total::scouting`] at the last count.
    scouting: u64,
}

/// What a link is to be opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Goal {
    /// To be kept, within the budget.
    Stay,
    /// To learn something, in the room that is kept for newcomers if need be.
    Visit,
    /// To test the path, if its leak costs nobody a link.
    Greet,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Room {
    Free,
    /// Other processes' scouts are in the way for now.
    Busy,
    Short(Shortage),
}

impl Books {
    pub(super) fn new(account: Arc<Account>, reactor: Reactor) -> Self {
        Self {
            tcp: TcpPort::new(account.server(), reactor),
            account,
            turn: None,
            counted_at: None,
            scouting: 0,
        }
    }

    pub(super) fn tcp(&mut self) -> &mut TcpPort {
        &mut self.tcp
    }

    /// Tells the server of the account, and the account of the TCP port.
    pub(super) fn publish(&mut self) {
        let own = self.own();
        self.tcp.ledger().post(own);
        let route = self.tcp.route();
        self.account.learn(|it| it.route = route);
    }

    /// Lets the ledger post and count, if that is needed and one of these logins can.
    pub(super) fn enrol(
        &mut self,
        options: &Options,
        logins: &[Option<Login>],
        patience: Patience<'_>,
    ) -> Result<(), Stop> {
        if !self.account.capacity(options).is_limited() || self.tcp.ledger().token().is_some() {
            return Ok(());
        }
        self.tcp.enrol(logins, patience)?;
        self.tcp.hear_declaration(patience)?;
        self.publish();
        // A scout would learn these too, but by then Valkey has locked its memory.
        if self.tcp.can_count() {
            const NAMES: [&str; 3] = [
                "rdma-rx-size",
                "io-threads",
                "min-io-threads-avoid-copy-reply",
            ];
            let reply =
                (self.tcp.ledger()).call(&[&["CONFIG", "GET"][..], &NAMES].concat(), patience)?;
            let [grant, threads, least] = NAMES.map(|name| setting(&reply, name));
            self.account.learn(|it| {
                it.grant = grant.or(it.grant);
                it.has_threads |= threads > Some(1);
                if let (Some(threads), Some(least)) = (threads, least) {
                    it.splits_replies = Some(least > 0 && threads >= least);
                }
            });
        }
        Ok(())
    }

    /// Counts other processes' links and leaks again. `is_scouting` says that ours has a scout open.
    pub(super) fn recount(
        &mut self,
        is_scouting: bool,
        patience: Patience<'_>,
    ) -> Result<(), Stop> {
        self.count(self.own(), usize::from(is_scouting), patience)
            .map(drop)
    }

    /// Whether a link may be opened. With [the turn](Self::await_turn), room that is free is also posted as
    /// taken, until the next [`publish`](Self::publish).
    pub(super) fn look(
        &mut self,
        options: &Options,
        goal: Goal,
        patience: Patience<'_>,
    ) -> Result<Room, Stop> {
        if !self.account.capacity(options).is_limited() {
            return Ok((self.judge(options, goal, self.account.occupancy()))
                .map_or(Room::Free, Room::Short));
        }
        let is_fresh = self.counted_at.is_some_and(|at| at.elapsed() < COUNT_LIFE);
        let known = self.judge(options, goal, self.account.occupancy());
        if let (Some(shortage), true) = (known, is_fresh || !self.tcp.can_count()) {
            return Ok(Room::Short(shortage));
        }
        let mut wanted = self.own();
        wanted.scouts += usize::from(self.turn.is_some());
        let Some(total) = self.count(wanted, 0, patience)? else {
            return Ok(match (self.tcp.route(), goal) {
                (Some(_), Goal::Stay | Goal::Greet) => Room::Short(Shortage::Uncounted),
                (_, Goal::Stay) if self.seat(options)?.is_none() => Room::Short(self.full(options)),
                _ => Room::Free,
            });
        };
        let (mut occupancy, pending) = (
            self.account.occupancy(),
            total.count.scouts - usize::from(self.turn.is_some()),
        );
        if let Some(shortage) = self.judge(options, goal, occupancy) {
            return Ok(Room::Short(shortage));
        }
        // Each scout may yet stay, or leak.
        occupancy.others += pending;
        let capacity = self.account.capacity(options).after_leaks(pending);
        Ok(match goal {
            _ if !fits(capacity, goal, options.claimant.usage, occupancy) => Room::Busy,
            Goal::Stay if self.seat(options)?.is_none() => Room::Short(self.full(options)),
            _ => Room::Free,
        })
    }

    fn judge(&self, options: &Options, goal: Goal, occupancy: Occupancy) -> Option<Shortage> {
        let claimant = &options.claimant;
        if goal == Goal::Stay && claimant.max_links.is_some_and(|most| occupancy.own >= most) {
            return Some(Shortage::Capped);
        }
        (!fits(
            self.account.capacity(options),
            goal,
            claimant.usage,
            occupancy,
        ))
        .then(|| self.full(options))
    }

    /// Finds room for an open scout to stay in. Without a ledger, it has told the account what it has counted.
    pub(super) fn settle(
        &mut self,
        options: &Options,
        patience: Patience<'_>,
    ) -> Result<Result<Entry, Shortage>, Stop> {
        let is_limited = self.account.capacity(options).is_limited();
        if is_limited && self.tcp.route().is_some() {
            let Count { links, scouts } = self.own();
            let wanted = Count {
                links: links + 1,
                scouts: scouts - 1,
            };
            if self.count(wanted, 0, patience)?.is_none() {
                return Ok(Err(Shortage::Uncounted));
            }
        }
        if let Some(shortage) = self.judge(options, Goal::Stay, self.account.occupancy()) {
            return Ok(Err(shortage));
        }
        let usage = Some(options.claimant.usage);
        Ok(match is_limited {
            true => (self.seat(options)?.map(|it| Entry::Link(usage, Some(it))))
                .ok_or(self.full(options)),
            false => Ok(Entry::Link(usage, None)),
        })
    }

    /// Waits until no other process of this host has a scout.
    pub(super) fn await_turn(&mut self, patience: Patience<'_>) -> Result<(), Stop> {
        let server = self.account.server();
        loop {
            self.turn = Seat::for_scout(server)?;
            if self.turn.is_some() {
                return Ok(());
            }
            let Some(mut queue) = Queue::join(server) else {
                self.pause(patience)?;
                continue;
            };
            while !queue.wait(TICK) {
                patience().then_some(()).ok_or(Stop::Abandoned)?;
            }
            self.account.note_movement();
        }
    }

    pub(super) fn has_turn(&self) -> bool {
        self.turn.is_some()
    }

    /// The claim for a scout, which takes the turn with it.
    pub(super) fn claim_scout(&mut self) -> Arc<Claim> {
        self.account.claim(Entry::Scout(self.turn.take()))
    }

    pub(super) fn end_turn(&mut self) {
        self.turn = None;
    }

    /// Its length varies, so that processes that have collided do not collide again.
    pub(super) fn pause(&mut self, patience: Patience<'_>) -> Result<(), Stop> {
        self.publish();
        thread::sleep(TICK.mul_f32(0.5 + fastrand::f32()));
        patience().then_some(()).ok_or(Stop::Abandoned)
    }

    /// Posts `own`, and returns everyone's total, unless nothing can be counted. `open_scouts` of ours have
    /// been counted by the server as opened.
    fn count(
        &mut self,
        own: Count,
        open_scouts: usize,
        patience: Patience<'_>,
    ) -> Result<Option<Total>, Stop> {
        if !self.tcp.can_count() {
            return Ok(None);
        }
        let total = self.tcp.ledger().count(own, patience)?;
        self.counted_at = Some(Instant::now());
        self.account
            .learn(|it| it.others = total.map(|total| total.count.links - own.links));
        if let Some(Total {
            count,
            opened,
            scouting,
        }) = total
        {
            // Others' scouts may have been counted as opened too. One that has leaked shows at the next count.
            let live = count.links + count.scouts - own.scouts + open_scouts;
            self.account
                .learn(|it| it.leaked = opened.saturating_sub(live));
            if std::mem::replace(&mut self.scouting, scouting) != scouting {
                self.account.note_movement();
            }
        }
        Ok(total)
    }

    fn seat(&self, options: &Options) -> Result<Option<Seat>, Stop> {
        Ok(Seat::for_link(
            self.account.server(),
            self.account.capacity(options).budget(),
        )?)
    }

    fn own(&self) -> Count {
        Count {
            links: self.account.occupancy().own,
            scouts: self.account.scouts(),
        }
    }

    pub(super) fn full(&self, options: &Options) -> Shortage {
        match self.account.capacity(options) {
            capacity if !capacity.is_limited() => Shortage::Leaks,
            capacity => Shortage::Full {
                memlock: options.valkey_memlock,
                budget: capacity.budget(),
                leaked: self.account.knowledge().leaked,
            },
        }
    }
}

fn fits(capacity: Capacity, goal: Goal, usage: Usage, occupancy: Occupancy) -> bool {
    match goal {
        Goal::Stay => capacity.admits(usage, occupancy),
        Goal::Visit => occupancy.own + occupancy.others < capacity.peak(),
        Goal::Greet => capacity.is_ample(occupancy) || capacity.is_untouched(occupancy),
    }
}
