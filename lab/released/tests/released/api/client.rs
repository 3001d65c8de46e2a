//! Every public item of rdmux-client 0.1.0. Frozen: add lines, and change none.

use std::fmt::{Debug, Display};
use std::io::{self, Read, Write};
use std::str::FromStr;
use std::time::Duration;

use rdmux_client::{
    Address, Command, Config, Connection, Error, Frame, IntoConfig, Options, Pipeline, Protocol,
    Resp3Frame, Result, RingSize, Side, Stream, TransportError, aio,
};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, RedisResult};
use tokio::io::{AsyncRead, AsyncWrite};

use super::Auto;

const _: fn(&aio::Client) -> &Config = aio::Client::config;

const _: fn(&aio::Connection) -> &Config = aio::Connection::config;

const _: fn() -> Pipeline = Pipeline::new;

fn config_fields(value: Config) {
    let _: Address = value.address;
    let _: Option<String> = value.user;
    let _: Option<String> = value.password;
    let _: u32 = value.database;
    let _: Protocol = value.protocol;
    let _: Options = value.link;
    let _: Option<Duration> = value.reply_timeout;
    let _: usize = value.max_reply_size;
    let _: usize = value.max_nesting;
}
const _: fn(Address) -> Config = Config::new;

const _: &[Protocol] = &[Protocol::Resp2, Protocol::Resp3];

const _: fn(&mut Connection, &Pipeline) -> Result<Vec<Frame>> = Connection::pipeline;
const _: fn(&mut Connection, &Pipeline) -> Result<Option<Vec<Frame>>> = Connection::transaction;
const _: fn(&mut Connection, Option<Duration>) -> Result<Option<Frame>> = Connection::next_push;
const _: fn(&Connection) -> &Config = Connection::config;
const _: fn(&mut Connection, Option<Duration>) = Connection::set_reply_timeout;

const _: &[Error] = &[Error::Forked, Error::StateLost];
const _: fn(String) -> Error = Error::Url;
const _: fn(&'static str) -> Error = Error::Misuse;
const _: fn(TransportError) -> Error = Error::Connect;
const _: fn(String) -> Error = Error::Setup;
const _: fn(String) -> Error = Error::Lost;
const _: fn(Duration) -> Error = Error::Timeout;
const _: fn(String) -> Error = Error::Reply;
const _: fn(String) -> Error = Error::Server;
const _: fn(usize) -> Error = Error::BufferTooSmall;
const _: fn(&Error) -> Side = Error::side;
const _: fn(&Error) -> bool = Error::may_have_run;

const _: &[Side] = &[Side::Client, Side::Link, Side::Server];

const _: fn(&mut Stream, Option<Duration>) = Stream::set_timeout;
const _: fn(&mut Stream) -> io::Result<()> = Stream::shutdown;

const _: fn(Address) -> rdmux_transport::Address = |same| same;
const _: fn(Options) -> rdmux_transport::Options = |same| same;
const _: fn(RingSize) -> rdmux_transport::RingSize = |same| same;
const _: fn(TransportError) -> rdmux_transport::Error = |same| same;
const _: fn(Frame) -> redis_protocol::resp3::types::BytesFrame = |same| same;
const _: fn(Result<u8>) -> std::result::Result<u8, Error> = |same| same;
const _: fn(Result<u8, u16>) -> std::result::Result<u8, u16> = |same| same;

const _: fn(&str) -> Result<Config> = |url| IntoConfig::into_config(url);
const _: fn(&String) -> Result<Config> = |url| IntoConfig::into_config(url);
const _: fn(&Config) -> Result<Config> = |config| IntoConfig::into_config(config);

/// A user's own type can stand for a URL.
struct Place;

impl IntoConfig for Place {
    fn into_config(self) -> Result<Config> {
        "127.0.0.1".parse()
    }
}

fn commands<T: AsRef<[u8]>, N: Display, C: Into<Command>, const LENGTH: usize>() {
    let _: fn(T) -> Command = Command::new;
    let _: fn(Command, T) -> Command = Command::arg;
    let _: fn(Command, N) -> Command = Command::number;
    let _: fn(&mut Pipeline, C) -> &mut Pipeline = Pipeline::push;
    let _: fn(&[T]) -> Command = |words| Command::from(words);
    let _: fn([T; LENGTH]) -> Command = Command::from;
    let _: fn(Vec<C>) -> Pipeline = Pipeline::from_iter;
}

fn blocking<U: IntoConfig, C: Into<Command>>() {
    let _: fn(U) -> Result<Connection> = Connection::open;
    let _: fn(&mut Connection, C) -> Result<Frame> = Connection::call;
    let _: fn(&mut Connection, C, &mut [u8]) -> Result<Option<usize>> = Connection::call_into;
    let _: fn(U) -> Result<Stream> = Stream::connect;
}

fn gives<T>(_: impl Future<Output = T>) {}

/// Arguments need not be `Send`.
fn tasks<U: IntoConfig, C: Into<Command>>(
    url: fn() -> U,
    command: fn() -> C,
    client: &aio::Client,
    own: &mut aio::Connection,
) {
    gives::<Result<aio::Client>>(aio::Client::open(url()));
    gives::<Result<Frame>>(client.call(command()));
    gives::<Result<aio::Connection>>(aio::Connection::open(url()));
    gives::<Result<Frame>>(own.call(command()));
    gives::<Result<Option<usize>>>(own.call_into(command(), &mut [0][..]));
    gives::<Result<aio::Stream>>(aio::Stream::connect(url()));
    gives::<RedisResult<MultiplexedConnection>>(aio::multiplexed(url()));
    gives::<RedisResult<MultiplexedConnection>>(aio::multiplexed_with_config(
        url(),
        AsyncConnectionConfig::new(),
    ));
}

fn sends<T>(_: impl Future<Output = T> + Send) {}

/// If they are, every future can be spawned.
fn spawned_tasks(url: &str, pipeline: &Pipeline, client: &aio::Client, own: &mut aio::Connection) {
    sends(aio::Client::open(url));
    sends(client.call(["PING"]));
    sends::<Result<Vec<Frame>>>(client.pipeline(pipeline));
    sends::<Result<Vec<Frame>>>(client.transaction(pipeline));
    sends::<Result<aio::Connection>>(client.connection());
    sends(aio::Connection::open(url));
    sends(own.call(["PING"]));
    sends(own.call_into(["PING"], &mut [0]));
    sends::<Result<Vec<Frame>>>(own.pipeline(pipeline));
    sends::<Result<Option<Vec<Frame>>>>(own.transaction(pipeline));
    sends::<Result<Frame>>(own.next_push());
    sends(aio::Stream::connect(url));
    sends(aio::multiplexed(url));
    sends(aio::multiplexed_with_config(
        url,
        AsyncConnectionConfig::new(),
    ));
}

fn traits()
where
    aio::Client: Auto + Clone + Debug + redis::aio::ConnectionLike,
    aio::Connection: Auto + Debug + redis::aio::ConnectionLike,
    aio::Stream: Auto + Debug + AsyncRead + AsyncWrite,
    Command: Auto + Clone + Debug,
    Pipeline: Auto + Clone + Default + Debug,
    Config: Auto + Clone + Eq + IntoConfig + FromStr<Err = Error> + Debug,
    Protocol: Auto + Copy + Debug + Default + Eq,
    Connection: Auto + Debug + redis::ConnectionLike,
    Error: Auto + Clone + Eq + std::error::Error,
    Side: Auto + Copy + Debug + Eq,
    Stream: Auto + Debug + Read + Write,
    String: IntoConfig,
    Frame: Resp3Frame,
    io::Error: From<Error>,
    redis::RedisError: From<Error>,
{
}
