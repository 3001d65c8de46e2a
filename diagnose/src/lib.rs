//! What rdmux's commands know of RDMA devices and their traffic: checks, counters and captures.
//!
//! The output of those commands is the stable interface. This crate's Rust items are not.

#![forbid(unsafe_code)]

pub mod capture;
mod checks;
pub mod counters;
mod finding;
mod host;
pub mod page;
pub mod units;

pub use checks::check_devices;
pub use finding::{Finding, Level};
pub use host::{Device, Gid, Host, Port};
