//! What the `rdmux` command knows of a host's RDMA devices.
//!
//! This crate serves rdmux's own commands, whose output is the stable interface. Its Rust items are
//! not.

#![forbid(unsafe_code)]

mod checks;
mod finding;
mod host;

pub use checks::check_devices;
pub use finding::{Finding, Level};
pub use host::{Device, Gid, Host, Port};
