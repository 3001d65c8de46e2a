//! Our connections as redis-rs connections. It parses each reply once our scanner has accepted it.

use bytes::Bytes;
use redis::{ErrorKind, RedisError, RedisResult, ServerErrorKind, Value};

use crate::{Connection, Error};

impl redis::ConnectionLike for Connection {
    fn req_packed_command(&mut self, command: &[u8]) -> RedisResult<Value> {
        value(self.call_raw(command)?.pop().unwrap_or_default())
    }

    fn req_packed_commands(
        &mut self,
        commands: &[u8],
        offset: usize,
        count: usize,
    ) -> RedisResult<Vec<Value>> {
        values(self.call_raw(commands)?, offset, count)
    }

    fn get_db(&self) -> i64 {
        self.config().database.into()
    }

    fn check_connection(&mut self) -> bool {
        self.call(["PING"]).is_ok()
    }

    fn is_open(&self) -> bool {
        self.has_link()
    }
}

pub(crate) fn value(reply: Bytes) -> RedisResult<Value> {
    redis::parse_redis_value(&reply)
}

/// The replies before `offset` are to `MULTI` and the commands that it queues.
fn values(replies: Vec<Bytes>, offset: usize, count: usize) -> RedisResult<Vec<Value>> {
    let mut values = replies.into_iter().map(value);
    for value in values.by_ref().take(offset) {
        if let Value::ServerError(error) = value? {
            let kind = ErrorKind::Server(ServerErrorKind::ExecAbort);
            return Err((kind, "the transaction was aborted", error.to_string()).into());
        }
    }
    values.take(count).collect()
}

impl From<Error> for RedisError {
    fn from(error: Error) -> Self {
        match error {
            Error::Url(reason) => (ErrorKind::InvalidClientConfig, "invalid URL", reason).into(),
            Error::Misuse(reason) => (ErrorKind::Client, reason).into(),
            Error::Setup(reason)
                if reason.starts_with("WRONGPASS") || reason.starts_with("NOAUTH") =>
            {
                (ErrorKind::AuthenticationFailed, "login refused", reason).into()
            }
            error => std::io::Error::from(error).into(),
        }
    }
}

#[cfg(feature = "tokio")]
pub(crate) mod aio {
    use redis::aio::{ConnectionLike, MultiplexedConnection};
    use redis::{AsyncConnectionConfig, Cmd, Pipeline, ProtocolVersion, RedisConnectionInfo};
    use redis::{RedisFuture, RedisResult, Value};

    use super::{value, values};
    use crate::aio::{Client, Connection, Stream};
    use crate::{IntoConfig, Protocol};

    /// Opens redis-rs's own multiplexed connection over one of our links, with its defaults.
    ///
    /// It is redis-rs that then times out, parses, and declines to reconnect.
    pub async fn multiplexed(config: impl IntoConfig) -> RedisResult<MultiplexedConnection> {
        multiplexed_with_config(config, AsyncConnectionConfig::new()).await
    }

    /// Like [`multiplexed`], with redis-rs's settings for timeouts and pushes.
    pub async fn multiplexed_with_config(
        config: impl IntoConfig,
        settings: AsyncConnectionConfig,
    ) -> RedisResult<MultiplexedConnection> {
        let config = config.into_config()?;
        let mut info = RedisConnectionInfo::default().set_db(config.database.into());
        if let Some(user) = &config.user {
            info = info.set_username(user).set_password("");
        }
        if let Some(password) = &config.password {
            info = info.set_password(password);
        }
        if config.protocol == Protocol::Resp3 {
            info = info.set_protocol(ProtocolVersion::RESP3);
        }
        let stream = Stream::connect(config).await?;
        let (connection, driver) =
            MultiplexedConnection::new_with_config(&info, stream, settings).await?;
        tokio::spawn(driver);
        Ok(connection)
    }

    impl ConnectionLike for Client {
        fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
            Box::pin(async {
                value(
                    self.call_raw(command.get_packed_command().into())
                        .await?
                        .last,
                )
            })
        }

        fn req_packed_commands<'a>(
            &'a mut self,
            pipeline: &'a Pipeline,
            offset: usize,
            count: usize,
        ) -> RedisFuture<'a, Vec<Value>> {
            Box::pin(async move {
                let replies = self.call_raw(pipeline.get_packed_pipeline().into()).await?;
                values(replies.into_vec(), offset, count)
            })
        }

        fn get_db(&self) -> i64 {
            self.config().database.into()
        }
    }

    impl ConnectionLike for Connection {
        fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
            Box::pin(async {
                value(
                    self.call_raw(&command.get_packed_command())
                        .await?
                        .pop()
                        .unwrap_or_default(),
                )
            })
        }

        fn req_packed_commands<'a>(
            &'a mut self,
            pipeline: &'a Pipeline,
            offset: usize,
            count: usize,
        ) -> RedisFuture<'a, Vec<Value>> {
            Box::pin(async move {
                values(
                    self.call_raw(&pipeline.get_packed_pipeline()).await?,
                    offset,
                    count,
                )
            })
        }

        fn get_db(&self) -> i64 {
            self.config().database.into()
        }
    }
}
