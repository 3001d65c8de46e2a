//! redis-rs's cluster clients, over our connections. It is redis-rs that routes, follows redirects and retries.
//!
//! ```no_run
//! use rdmux_client::cluster::{self, Rdma};
//! use redis::Commands;
//!
//! // The seeds are written as the nodes announce themselves. `Rdma` turns each such address into a link.
//! let client = redis::cluster::ClusterClient::new(["redis://192.0.2.1:7000"])?;
//! let mut connection = cluster::connect::<Rdma>(&client)?;
//! let () = connection.set("greeting", "hello")?;
//! # Ok::<(), redis::RedisError>(())
//! ```

use std::cell::Cell;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::time::Duration;

use bytes::Bytes;
pub use rdmux_transport::HostPort;
use redis::aio::MultiplexedConnection;
use redis::cluster::{ClusterClient, ClusterConnection};
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, Pipeline,
    RedisFuture, RedisResult, Value, cluster_async,
};

use crate::redis_rs::value;
use crate::{Address, Config, Connection, Error, Protocol, aio};

/// How to reach a node. It is a type and not a value, since redis-rs passes nothing else on to a connection.
pub trait Dial: 'static {
    /// The address and link settings for the node that announces itself as `node`. The login comes from redis-rs.
    fn config(node: HostPort) -> Config;
}

/// Reaches each node by RDMA, on the host and port that it announces.
#[derive(Debug)]
pub enum Rdma {}

impl Dial for Rdma {
    fn config(node: HostPort) -> Config {
        Config::new(Address::Rdma(node))
    }
}

/// In place of `client.get_connection()`.
pub fn connect<D: Dial>(client: &ClusterClient) -> RedisResult<ClusterConnection<Node<D>>> {
    client.get_generic_connection()
}

/// In place of `client.get_async_connection()`.
pub async fn connect_async<D: Dial>(
    client: &ClusterClient,
) -> RedisResult<cluster_async::ClusterConnection<AsyncNode<D>>> {
    client.get_async_generic_connection().await
}

fn config<D: Dial>(info: &ConnectionInfo) -> RedisResult<Config> {
    let ConnectionAddr::Tcp(host, port) = info.addr().clone() else {
        return Err(Error::Misuse(
            "write the seeds as redis://HOST:PORT; the Dial chooses the transport, and TLS",
        )
        .into());
    };
    let (mut config, settings) = (D::config(HostPort { host, port }), info.redis_settings());
    [config.user, config.password] =
        [settings.username(), settings.password()].map(|it| it.map(Into::into));
    Ok(config)
}

/// The blocking cluster client's connection to one node.
#[derive(Debug)]
pub struct Node<D> {
    connection: Connection,
    /// redis-rs sends a pipeline and then asks for each reply. Our connection reads them while it writes.
    replies: VecDeque<Bytes>,
    timeout: Cell<Option<Duration>>,
    dial: PhantomData<fn() -> D>,
}

impl<D> Node<D> {
    fn connection(&mut self) -> &mut Connection {
        self.connection.set_reply_timeout(self.timeout.get());
        &mut self.connection
    }
}

impl<D: Dial> redis::cluster::Connect for Node<D> {
    fn connect<T: IntoConnectionInfo>(info: T, timeout: Option<Duration>) -> RedisResult<Self> {
        let info = info.into_connection_info()?;
        let (mut config, settings) = (config::<D>(&info)?, info.redis_settings());
        config.link.connect_timeout = timeout.unwrap_or(config.link.connect_timeout);
        config.database = settings
            .db()
            .try_into()
            .map_err(|_| Error::Url("the database must be a number".into()))?;
        config.protocol = match settings.protocol().supports_resp3() {
            true => Protocol::Resp3,
            false => Protocol::Resp2,
        };
        Ok(Self {
            timeout: config.reply_timeout.into(),
            connection: Connection::open(config)?,
            replies: VecDeque::new(),
            dial: PhantomData,
        })
    }

    fn send_packed_command(&mut self, commands: &[u8]) -> RedisResult<()> {
        // Replies that were never asked for must not be taken for these commands'.
        self.replies.clear();
        self.replies = self.connection().call_raw(commands)?.into();
        Ok(())
    }

    /// The read timeout covers the whole of a call.
    fn set_write_timeout(&self, _: Option<Duration>) -> RedisResult<()> {
        Ok(())
    }

    fn set_read_timeout(&self, timeout: Option<Duration>) -> RedisResult<()> {
        self.timeout.set(timeout);
        Ok(())
    }

    fn recv_response(&mut self) -> RedisResult<Value> {
        value(
            self.replies
                .pop_front()
                .ok_or(Error::Misuse("no reply is owed"))?,
        )
    }
}

impl<D> redis::ConnectionLike for Node<D> {
    fn req_packed_command(&mut self, command: &[u8]) -> RedisResult<Value> {
        self.connection().req_packed_command(command)
    }

    fn req_packed_commands(
        &mut self,
        commands: &[u8],
        offset: usize,
        count: usize,
    ) -> RedisResult<Vec<Value>> {
        self.connection()
            .req_packed_commands(commands, offset, count)
    }

    fn get_db(&self) -> i64 {
        self.connection.get_db()
    }

    fn check_connection(&mut self) -> bool {
        self.connection().check_connection()
    }

    fn is_open(&self) -> bool {
        self.connection.is_open()
    }
}

/// The asynchronous cluster client's connection to one node: redis-rs's own, over our stream.
#[derive(Debug)]
pub struct AsyncNode<D>(MultiplexedConnection, PhantomData<fn() -> D>);

impl<D> Clone for AsyncNode<D> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<D: Dial> cluster_async::Connect for AsyncNode<D> {
    fn connect_with_config<'a, T>(info: T, settings: AsyncConnectionConfig) -> RedisFuture<'a, Self>
    where
        T: IntoConnectionInfo + Send + 'a,
    {
        Box::pin(async {
            let info = info.into_connection_info()?;
            let stream = aio::Stream::connect(config::<D>(&info)?).await?;
            let (connection, driver) =
                MultiplexedConnection::new_with_config(info.redis_settings(), stream, settings)
                    .await?;
            tokio::spawn(driver);
            Ok(Self(connection, PhantomData))
        })
    }
}

impl<D> redis::aio::ConnectionLike for AsyncNode<D> {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        self.0.req_packed_command(command)
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        self.0.req_packed_commands(pipeline, offset, count)
    }

    fn get_db(&self) -> i64 {
        self.0.get_db()
    }
}
