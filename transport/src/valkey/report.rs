//! How the budgets stand, for operators.

use std::fmt;
use std::net::SocketAddr;

use rdmux_protocol::capacity::Memlock;

use super::Account;
use crate::Address;

/// This process's use of one Valkey's RDMA port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValkeyBudget {
    /// The RDMA port.
    pub address: SocketAddr,
    /// The limit that has been declared, or else assumed.
    pub memlock: Memlock,
    /// How many RDMA links all processes together may keep open. `None` is any number.
    pub budget: Option<usize>,
    /// The size of the windows that Valkey grants.
    pub grant: u32,
    /// This process's RDMA links.
    pub links: usize,
    /// Other processes' RDMA links at the last count. `None` if they could not be counted.
    pub other_links: Option<usize>,
    /// How many RDMA links of any process have ended since Valkey started. Each has taken from the budget.
    pub leaked: usize,
    /// This process's links that go by TCP because of a [`Shortage`].
    pub links_past_budget: usize,
    /// How many times a link could go neither by RDMA nor by TCP.
    pub refusals: u64,
    /// Why, while there are such links, or there has lately been such a refusal.
    pub shortage: Option<Shortage>,
    /// The same server's other address, if one is known to work.
    pub tcp: Option<Address>,
    /// Whether Valkey is known to have I/O threads. See [`Shortage::Threads`].
    pub has_threads: bool,
    /// Whether Valkey sends each string in three writes, so that links have small windows. `None` if
    /// no login could test that, and so it is assumed.
    pub splits_replies: Option<bool>,
}

/// The budget of each Valkey that this process has lately reached by RDMA.
pub fn valkey_budgets() -> Vec<ValkeyBudget> {
    let accounts = Account::all();
    let mut budgets: Vec<_> = accounts.iter().filter_map(|it| it.report()).collect();
    budgets.sort_by_key(|it| it.address);
    budgets
}

/// Why a link cannot go to Valkey's RDMA port. It displays as the cause and then the cure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shortage {
    /// The budget is used up.
    Full {
        /// The limit that has been declared, or else assumed.
        memlock: Memlock,
        /// How many links that allows.
        budget: usize,
        /// See [`ValkeyBudget::leaked`].
        leaked: usize,
    },
    /// No login may count the links of other processes.
    Uncounted,
    /// Too many of this process's links have ended lately.
    Leaks,
    /// The process has as many as it has been told to open.
    Capped,
    /// Valkey has I/O threads. Its main thread takes a grant while one of those is still finishing a write to the
    /// last window, and the two spoil each other's count. The link then hangs, or replies land in the wrong place.
    /// Nothing tells a client when a grant is safe to send.
    Threads,
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full { memlock, budget, leaked } => {
                write!(f, "Valkey is taken to have {memlock} of lockable memory, which is room for {budget} RDMA link{} from all hosts together", if *budget == 1 { "" } else { "s" })?;
                if *leaked > 1 {
                    write!(f, ", beside what {leaked} closed ones hold until it restarts")?;
                }
                f.write_str(". Raise its limit (LimitMEMLOCK=infinity), and declare that with --valkey-memlock")
            }
            Self::Uncounted => f.write_str(
                "no login may count Valkey's RDMA links. Allow one +client|list +client|setname \
                 +client|setinfo +info, or remove Valkey's limit on locked memory and declare that \
                 with --valkey-memlock",
            ),
            Self::Leaks => f.write_str(
                "many RDMA links have ended lately, and each leaks a descriptor in Valkey. Have \
                 clients keep their connections",
            ),
            Self::Threads => f.write_str(
                "Valkey has I/O threads, with which it can stall or garble replies on RDMA. Start it \
                 with --io-threads 1, or put `rdmux gateway` in front of it",
            ),
            Self::Capped => f.write_str(
                "rdmux has as many RDMA links as --max-rdma-links allows. Raise it, or leave it out",
            ),
        }
    }
}
