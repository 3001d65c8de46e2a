//! The `rdmux` command against real servers and clients.
//!
//! The tests in `verbs` need an RDMA device, and those in `two_hosts` need the lab's pair of
//! guests. They are ignored unless asked for: see lab/README.md.

mod cache;
mod captures;
#[cfg(feature = "verbs")]
mod card_only;
mod clients;
mod command_line;
mod differential;
mod operations;
mod relay;
mod rig;
mod rights;
mod routing;
mod run;
mod sharing;
mod tls;
#[cfg(feature = "verbs")]
mod two_hosts;
mod urma;
#[cfg(feature = "verbs")]
mod valkey;
#[cfg(feature = "verbs")]
mod verbs;
mod writers;
