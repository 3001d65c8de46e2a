//! One non-blocking byte stream over RDMA, URMA, shared memory, TCP and Unix sockets, each with or
//! without TLS. It is internal, and not a stable API, except for what rdmux-client re-exports.
//!
//! A [`Reactor`] belongs to one thread, and owns that thread's streams and completion queues.
//! It opens streams to an [`Address`], or adopts those that a [`Listener`] takes in.
//!
//! ```no_run
//! use std::io::{ErrorKind, Read, Write};
//! use rdmux_transport::{Options, Reactor, Status};
//!
//! let mut reactor = Reactor::new()?;
//! let mut events = Vec::new();
//! let id = reactor.connect(&"rdma://192.0.2.1".parse()?, &Options::default(), 0);
//! while reactor.status(id) == Status::Connecting {
//!     reactor.poll(&mut events, None)?;
//! }
//! reactor.stream(id).write_all(b"PING\r\n")?;
//! let mut reply = [0; 7];
//! while reactor.stream(id).read(&mut reply).is_err_and(|e| e.kind() == ErrorKind::WouldBlock) {
//!     reactor.poll(&mut events, None)?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![allow(unsafe_code)]

#[cfg(not(target_os = "linux"))]
compile_error!("rdmux runs on Linux only");

mod address;
mod error;
mod exchange;
mod fabric;
mod heap;
mod link;
mod listener;
mod memory;
mod options;
mod owner;
mod reactor;
mod socket;
mod splice;
#[cfg(test)]
mod tests;
#[cfg(feature = "tls")]
mod tls;
mod upgraded;
mod valkey;

pub use address::{Address, AddressError, HostPort};
pub use error::Error;
pub use fabric::urma::{UrmaDevice, urma_devices};
pub use heap::trim_heap;
pub use listener::{Incoming, Listener, Peer};
pub use options::{Options, RingSize};
pub use owner::{Owner, PerProcess};
pub use rdmux_channel::Outlook;
pub use rdmux_protocol::capacity::{Memlock, Usage};
pub use reactor::{
    Event, LinkState, Polling, Reactor, Statistics, Status, Stream, StreamId, Waker,
};
pub use splice::Passed;
#[cfg(feature = "tls")]
pub use tls::{TlsChecks, TlsClient, TlsFiles, TlsPolicy, TlsServer};
pub use valkey::{Claimant, Shortage, ValkeyBudget, valkey_budgets};
