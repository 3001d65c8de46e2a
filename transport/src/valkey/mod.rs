//! The owner of Valkey's RDMA connections. Every RDMA link that a [`Reactor`](crate::Reactor) opens
//! is admitted here first.
//!
//! [`rdmux_protocol::capacity`] says how many links a Valkey can hold. This module holds every thread,
//! process and host to that number:
//!
//! | Among | Links are counted in |
//! |---|---|
//! | Threads | The process's [`Account`] for the server, which has a [`Claim`] for each link |
//! | Hosts | The server's own `CLIENT LIST`, where each process posts its count on a TCP connection, its *ledger* |
//! | Processes of one host | *Seats*, which need no login, and so also hold processes that cannot read that list |
//!
//! A thread for each server, its *keeper*, makes the decisions, since they take round trips. It posts
//! a link in the ledger before it has that opened as a *scout*, which it borrows to learn whether the
//! peer is Valkey or a gateway, and which TCP port leads to the same server. A process that cannot
//! reach the ledger sends its scout blind, into the room that the budget keeps free. *Notices* pass
//! what it has learned to the host's other processes.
//!
//! Each link that ends leaks locked memory, so the server also counts how many it has had: every
//! scout sends one malformed `RESET`, which shows in `INFO commandstats`.
//!
//! A link that does not fit *overflows* to the TCP port. docs/valkey.md describes what users see.

mod account;
mod application;
mod books;
mod guard;
mod history;
mod keeper;
mod ledger;
mod listing;
mod notices;
mod report;
mod scout;
mod seats;
mod tcp_port;

use rdmux_protocol::capacity::Usage;
use rdmux_protocol::session::Login;

pub(crate) use account::{Account, Claim};
pub(crate) use application::{Applicant, Order, Report};
pub(crate) use guard::Guard;
pub use report::{Shortage, ValkeyBudget, valkey_budgets};

/// Who wants a link, for the case that it goes to Valkey's RDMA port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claimant {
    /// What the link is for.
    pub usage: Usage,
    /// The login that the link will use. Links may be counted with it.
    pub login: Option<Login>,
    /// A login that is tried first for the counting.
    pub control_login: Option<Login>,
    /// The claimant can come back with a login. It gets [`Error::Login`](crate::Error::Login), and not a
    /// link that cannot be counted, from a server that demands a password.
    pub can_find_login: bool,
    /// Its traffic must not go by TCP.
    pub refuses_tcp: bool,
    /// The most RDMA links that the process is to have to one Valkey.
    pub max_links: Option<usize>,
}
