//! A Redis and Valkey client that speaks RDMA.
//!
//! It reaches Valkey's RDMA port, or an rdmux gateway in front of any Redis, and takes `shm://`,
//! `redis://` and `unix://` addresses too. With the `tls` feature it takes `rediss://`, `rdma+tls://` and
//! `shm+tls://`, and [`Config::link`] holds the certificates.
//!
//! ```no_run
//! use rdmux_client::{Connection, Resp3Frame};
//!
//! let mut connection = Connection::open("rdma://:secret@192.0.2.1/0")?;
//! connection.call(["SET", "greeting", "hello"])?;
//! assert_eq!(connection.call(["GET", "greeting"])?.as_str(), Some("hello"));
//! # Ok::<(), rdmux_client::Error>(())
//! ```
//!
//! | For | Use | Feature |
//! |---|---|---|
//! | One thread | [`Connection`] | |
//! | Many threads | [`Pool`] | |
//! | Many tasks on one link | `aio::Client` | `tokio` |
//! | One task with state of its own | `aio::Connection` | `tokio` |
//! | A program written for redis-rs | Any of those, or `aio::multiplexed` | `redis` |
//! | A cluster, through redis-rs | `cluster` | `cluster` |
//! | Building another client | [`Stream`], `aio::Stream` | |

#![forbid(unsafe_code)]

#[cfg(feature = "tokio")]
pub mod aio;
mod background;
mod bulk;
#[cfg(feature = "cluster")]
pub mod cluster;
mod command;
mod config;
mod connection;
mod decode;
mod error;
mod exchange;
mod inbox;
mod pool;
mod recycle;
#[cfg(feature = "redis")]
mod redis_rs;
mod session;
mod stream;
mod transfer;
mod wire;

pub use command::{Command, Pipeline};
pub use config::{Config, IntoConfig, Protocol};
pub use connection::Connection;
pub use error::{Error, Side};
pub use pool::Pool;
pub use rdmux_transport::{Address, Error as TransportError, Memlock, Options, RingSize, Shortage};
#[cfg(feature = "tls")]
pub use rdmux_transport::{TlsClient, TlsFiles};
/// A reply. RESP2 replies take the same form, with either kind of nil as `Null`.
///
/// The frame type cannot hash an aggregate. So a set that holds one becomes an `Array`, and a map
/// with one as a key becomes an `Array` of its keys and values in turn.
pub use redis_protocol::resp3::types::BytesFrame as Frame;
/// The accessors of a [`Frame`], such as `as_str` and `as_bytes`.
pub use redis_protocol::resp3::types::Resp3Frame;
pub use stream::Stream;

/// What the Python package builds on. It is for rdmux's own use, and may change.
#[doc(hidden)]
pub mod internal {
    pub use crate::background::keep_alive;
    pub use crate::bulk::{Answer, Batch, Engine, Failure, Request, Source, Target};
    pub use crate::wire::Wire;
}

/// The result of anything that this crate does.
pub type Result<T, E = Error> = std::result::Result<T, E>;
