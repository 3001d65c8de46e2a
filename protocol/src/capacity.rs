//! How many RDMA links a Valkey can hold, and which links get them.
//!
//! Valkey locks memory for each RDMA connection, and crashes when it passes its limit. No command
//! reports that limit, so the operator declares it. Whenever such a connection ends, Valkey also
//! *leaks* a descriptor and a completion queue, which stays locked until it restarts.

use std::fmt;
use std::str::FromStr;

use crate::size;

/// The window that Valkey grants, unless its `rdma-rx-size` says otherwise.
pub const USUAL_GRANT: u32 = 1 << 20;

/// What Valkey locks for a link's control messages.
const MESSAGES: u64 = 64 << 10;

/// What the queues that Valkey asks for lock on an mlx5 card. Nothing tells a client which card
/// the server has, so this is always counted.
const QUEUES: u64 = 1344 << 10;

/// The completion queue's part of [`QUEUES`].
const LEAK: u64 = 256 << 10;

/// How many leaks are allowed for where [`Newcomers::Blind`] cause them.
const LEAK_MARGIN: usize = 8;

/// How many RDMA links a process may have before those that can do without go by TCP. Even with no
/// limit, thousands of subscribers must not lock megabytes each.
const MANY_LINKS: usize = 64;

/// Valkey's limit on locked memory: its `ulimit -l`, or `LimitMEMLOCK=` under systemd.
///
/// It parses from a size such as `64MiB`, or from `unlimited`. The default is the usual 8 MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Memlock {
    /// This many bytes.
    Bytes(u64),
    /// Valkey has no limit, or has `CAP_IPC_LOCK`.
    Unlimited,
}

impl Memlock {
    /// The largest window that a link may grant Valkey, which locks a copy of it.
    pub fn max_window(self) -> u32 {
        match self {
            Self::Bytes(limit) => 1 << (limit / 64).clamp(128 << 10, 2 << 20).ilog2(),
            Self::Unlimited => u32::MAX,
        }
    }

    /// How many links fit in a Valkey that grants windows of this size.
    pub fn capacity(self, grant: u32) -> Capacity {
        Capacity {
            memlock: self,
            cost: u64::from(grant) + u64::from(self.max_window()) + MESSAGES + QUEUES,
            leaked: 0,
            newcomers: Newcomers::Counted,
        }
    }
}

impl Default for Memlock {
    fn default() -> Self {
        Self::Bytes(8 << 20)
    }
}

impl FromStr for Memlock {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The first is the shell's word, and the second systemd's.
        if ["unlimited", "infinity"].contains(&text.trim().to_ascii_lowercase().as_str()) {
            return Ok(Self::Unlimited);
        }
        let limit = size::parse(text).map_err(|error| format!("{error}, or unlimited"))?;
        let limit = Self::Bytes(limit as u64);
        match limit.capacity(USUAL_GRANT).peak() {
            0 => Err(
                "Valkey needs 3MiB for one link. `ulimit -l` prints KiB, so add that unit".into(),
            ),
            _ => Ok(limit),
        }
    }
}

impl fmt::Display for Memlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bytes(limit) => f.write_str(&size::show(limit as usize)),
            Self::Unlimited => f.write_str("unlimited"),
        }
    }
}

/// What a link is for, which decides its claim to RDMA when there is not enough for all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Usage {
    /// It carries many clients' requests, and lasts.
    Shared,
    /// It carries all of one client's requests.
    #[default]
    Dedicated,
    /// One client blocks, watches or subscribes on it. That gains little from RDMA, and may last
    /// for ever, so such links never take the last one.
    Side,
    /// It carries rdmux's own questions, without which clients cannot be served.
    Control,
    /// It carries questions that can be done without.
    Optional,
    /// It tests the RDMA path at start-up, if its leak costs nobody a link.
    Trial,
    /// It tests the RDMA path for an operator, in the room that is kept for newcomers if need be.
    Diagnosis,
}

impl Usage {
    /// Whether the link is closed within moments, and so takes no place in the budget.
    pub fn is_brief(self) -> bool {
        matches!(self, Self::Trial | Self::Diagnosis)
    }
}

/// What a process that has just started can learn of a Valkey before it opens an RDMA link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Newcomers {
    /// It can count the links by TCP, and opens none that does not fit.
    Counted,
    /// It must open one to find the TCP port, and that one leaks if it does not fit.
    Blind,
    /// It must open one, and there is no TCP port to find.
    Stranded,
}

/// The RDMA links that a Valkey has, as one process knows them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Occupancy {
    /// This process's.
    pub own: usize,
    /// How many of those are [`Usage::Side`].
    pub side: usize,
    /// Other processes', on any host.
    pub others: usize,
    /// So many of this process's links have ended lately that Valkey must be spared more leaks.
    pub is_leaking: bool,
}

/// How many RDMA links one Valkey can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    memlock: Memlock,
    /// What one link locks.
    cost: u64,
    leaked: usize,
    newcomers: Newcomers,
}

impl Capacity {
    /// What is left when this many more links have ended.
    pub fn after_leaks(mut self, count: usize) -> Self {
        self.leaked = self.leaked.saturating_add(count);
        self
    }

    /// The same server, with the room kept that such newcomers need.
    pub fn with_newcomers(self, newcomers: Newcomers) -> Self {
        Self { newcomers, ..self }
    }

    /// Whether its links must be counted.
    pub fn is_limited(self) -> bool {
        self.memlock != Memlock::Unlimited
    }

    /// How many it can hold at one moment.
    pub fn peak(self) -> usize {
        let Memlock::Bytes(limit) = self.memlock else {
            return usize::MAX;
        };
        let free = limit.saturating_sub(LEAK.saturating_mul(self.leaked as u64));
        (free / self.cost).try_into().unwrap_or(usize::MAX)
    }

    /// How many may stay open, which is the *budget*. Room for one more is kept for a newcomer,
    /// unless that would leave no way to the server at all.
    pub fn budget(self) -> usize {
        let beside_newcomer = |it: Self| it.peak().saturating_sub(1);
        let most = beside_newcomer(self);
        match self.newcomers {
            Newcomers::Counted => most,
            Newcomers::Blind => beside_newcomer(self.after_leaks(LEAK_MARGIN)).max(most.min(1)),
            Newcomers::Stranded => most.max(self.peak().min(1)),
        }
    }

    /// Whether leaks have taken the room that is kept for a newcomer, so that an open link must give way.
    pub fn is_overdrawn(self, occupancy: Occupancy) -> bool {
        occupancy.own + occupancy.others >= self.peak().max(1)
    }

    /// Whether it has had no RDMA link since it started, and has room for one.
    pub fn is_untouched(self, occupancy: Occupancy) -> bool {
        self.leaked + occupancy.own + occupancy.others == 0 && self.peak() > 0
    }

    /// Whether a link that could be counted, and could go by TCP, had better do so even if the budget has room.
    pub fn prefers_tcp(self, usage: Usage, occupancy: Occupancy) -> bool {
        match usage {
            Usage::Shared | Usage::Trial | Usage::Diagnosis => false,
            Usage::Dedicated => occupancy.is_leaking,
            Usage::Side | Usage::Control | Usage::Optional => !self.is_ample(occupancy),
        }
    }

    /// Whether one more link may be opened.
    pub fn admits(self, usage: Usage, occupancy: Occupancy) -> bool {
        occupancy.own + occupancy.others < self.budget() && self.lends(usage, occupancy)
    }

    /// Whether a link that is open and unused may be put to this use.
    pub fn lends(self, usage: Usage, occupancy: Occupancy) -> bool {
        match usage {
            Usage::Shared | Usage::Dedicated | Usage::Control => true,
            Usage::Side => occupancy.side + 1 < self.budget(),
            Usage::Optional => self.is_ample(occupancy),
            Usage::Trial | Usage::Diagnosis => false,
        }
    }

    /// Whether one more link would leave over half of the budget free.
    pub fn is_ample(self, occupancy: Occupancy) -> bool {
        occupancy.own + occupancy.others + 1 < self.budget() / 2
            && occupancy.own < MANY_LINKS
            && !occupancy.is_leaking
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_limit_holds_two_links_and_a_newcomer() {
        let capacity = Memlock::default().capacity(USUAL_GRANT);
        assert_eq!((capacity.budget(), capacity.peak()), (2, 3));
        assert_eq!(Memlock::default().max_window(), 128 << 10);
        assert_eq!(Memlock::default().capacity(4 << 20).budget(), 0);
    }

    #[test]
    fn leaks_and_blind_newcomers_take_from_the_budget() {
        let budgets = |leaked| {
            let capacity = Memlock::default().capacity(USUAL_GRANT).after_leaks(leaked);
            [Newcomers::Counted, Newcomers::Blind, Newcomers::Stranded]
                .map(|it| capacity.with_newcomers(it).budget())
        };
        assert_eq!(budgets(2), [2, 1, 2]);
        assert_eq!((budgets(3), budgets(12)), ([1; 3], [1; 3]));
        assert_eq!((budgets(13), budgets(22)), ([0, 0, 1], [0, 0, 1]));
        assert_eq!((budgets(23), budgets(usize::MAX)), ([0; 3], [0; 3]));
    }

    #[test]
    fn a_larger_limit_gives_no_smaller_windows_and_no_fewer_links_than_the_usual() {
        let mut window = 0;
        for limit in (8..4096).map(|it| Memlock::Bytes(it << 20)) {
            assert!(limit.max_window() >= window && limit.capacity(USUAL_GRANT).budget() >= 2);
            window = limit.max_window();
        }
        assert_eq!(window, 2 << 20);
    }

    #[test]
    fn a_limit_reads_as_the_shell_and_systemd_write_it() {
        for (text, limit) in [
            (" Unlimited", Memlock::Unlimited),
            ("infinity", Memlock::Unlimited),
            ("64MiB", Memlock::Bytes(64 << 20)),
            ("8192 kb", Memlock::default()),
        ] {
            assert_eq!(text.parse(), Ok(limit));
            assert_eq!(limit.to_string().parse(), Ok(limit));
        }
        assert!("65536".parse::<Memlock>().unwrap_err().contains("KiB"));
        assert!("lots".parse::<Memlock>().unwrap_err().contains("unlimited"));
    }

    #[test]
    fn side_links_leave_one_for_the_rest() {
        let capacity = Memlock::default().capacity(USUAL_GRANT);
        let mut occupancy = Occupancy::default();
        assert!(capacity.admits(Usage::Side, occupancy));
        (occupancy.own, occupancy.side) = (1, 1);
        assert!(!capacity.admits(Usage::Side, occupancy));
        assert!(capacity.admits(Usage::Shared, occupancy));
        occupancy.others = 1;
        assert!(!capacity.admits(Usage::Shared, occupancy));
    }
}
