//! Connections for tokio. They need a runtime with its I/O and time drivers enabled.
//!
//! ```no_run
//! # async fn example() -> rdmux_client::Result<()> {
//! let client = rdmux_client::aio::Client::open("rdma://192.0.2.1").await?;
//! let other = client.clone();
//! tokio::spawn(async move { other.call(["INCR", "hits"]).await });
//! client.call(["GET", "hits"]).await?;
//! # Ok(())
//! # }
//! ```

mod client;
mod connection;
mod pipe;
mod spin;
mod stream;
mod transfers;

use std::time::Duration;

pub use client::Client;
pub use connection::Connection;
pub use stream::Stream;

#[cfg(feature = "redis")]
pub use crate::redis_rs::aio::{multiplexed, multiplexed_with_config};
use crate::{Error, Result};

async fn within<T>(
    timeout: Option<Duration>,
    future: impl Future<Output = Result<T>>,
) -> Result<T> {
    match timeout {
        Some(timeout) => {
            (tokio::time::timeout(timeout, future).await).unwrap_or(Err(Error::Timeout(timeout)))
        }
        None => future.await,
    }
}
