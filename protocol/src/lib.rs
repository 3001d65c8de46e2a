//! The decisions of rdmux's wire protocol, kept apart from its system calls. It is internal, and not a stable API.
//!
//! Nothing here owns a socket, a device or a clock. A driver reports what happened through the
//! `handle_*` methods, asks what to do next through the `poll_*` methods, and passes the time in.

#![forbid(unsafe_code)]

pub mod capacity;
pub mod cluster;
pub mod command;
pub mod control;
pub mod resp;
pub mod ring;
pub mod session;
pub mod size;
mod violation;

pub use violation::Violation;
