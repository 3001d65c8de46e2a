//! Programs that follow the releases' docs/client.md, and a peer that follows their docs/protocol.md.

use std::io::Read;
use std::os::unix::net::UnixListener;
use std::thread;

use rdmux_client::{
    Command, Config, Connection, Error, Pipeline, Pool, Resp3Frame, Side, Stream, aio,
};
use rdmux_testkit::{PATIENCE, Server};

/// Runs a program against an empty Redis, by TCP and then through the gateway.
fn on_each_route(program: fn(&str)) {
    let (server, folder) = (Server::redis(&[]), tempfile::tempdir().unwrap());
    let gateway = crate::gateway(folder.path(), &server.url());
    for url in [&server.url(), &gateway.url] {
        server.client().call("FLUSHALL");
        program(url);
    }
}

#[test]
fn a_blocking_client() {
    on_each_route(|url| {
        let mut connection = Connection::open(format!("{url}?db=2&protocol=3")).unwrap();
        connection.set_reply_timeout(Some(PATIENCE));
        connection
            .call(Command::new("SET").arg("n").number(41))
            .unwrap();
        let mut pipeline = Pipeline::new();
        pipeline.push(["INCR", "n"]).push(["GET", "n"]);
        let replies = connection.transaction(&pipeline).unwrap().unwrap();
        assert_eq!(replies[1].as_str(), Some("42"));

        let error = connection.call(["LPOP", "n"]).unwrap_err();
        assert!(matches!(&error, Error::Server(text) if text.starts_with("WRONGTYPE")));
        assert_eq!(error.side(), Side::Server);
        assert_eq!(redis::Commands::get(&mut connection, "n"), Ok(42));
    });
}

#[test]
fn a_client_in_tasks() {
    on_each_route(|url| {
        let program = async {
            let client = aio::Client::open(url).await.unwrap();
            let task = tokio::spawn(async move { client.call(["SET", "k", "v"]).await });
            assert_eq!(task.await.unwrap().unwrap().as_str(), Some("OK"));
            let mut multiplexed = aio::multiplexed(url).await.unwrap();
            let value = redis::AsyncCommands::get(&mut multiplexed, "k").await;
            assert_eq!(value, Ok("v".to_owned()));
        };
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().build().unwrap();
        let in_time = runtime.block_on(async { tokio::time::timeout(PATIENCE, program).await });
        in_time.unwrap();
    });
}

#[test]
fn large_values_on_a_pool_with_settings() {
    on_each_route(|url| {
        let mut config: Config = url.parse().unwrap();
        (config.link.connect_timeout, config.reply_timeout) = (PATIENCE, Some(PATIENCE));
        (config.link.source, config.link.tos) = (None, None);
        (config.max_links, config.max_reply_size, config.max_nesting) = (2, 1 << 20, 8);
        let (pool, mut buffer) = (Pool::open(config).unwrap(), [0; 5]);
        pool.call_from(["SET", "k"], b"value").unwrap();
        assert_eq!(pool.call_into(["GET", "k"], &mut buffer), Ok(Some(5)));
        assert_eq!(&buffer, b"value");
        let error = pool.call_into(["GET", "k"], &mut [0]).unwrap_err();
        assert!(error.may_have_run());
    });
}

/// The tests in protocol/src/control.rs hold the bytes of the control messages that follow it.
#[test]
fn the_greeting_of_shared_memory() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ring");
    let listener = UnixListener::bind(&path).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| Stream::connect(format!("shm://{}", path.display())));
        let (mut socket, mut greeting) = (listener.accept().unwrap().0, [0; 13]);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.read_exact(&mut greeting).unwrap();
        assert_eq!(&greeting, b"RDMUX-SHM 1\r\n");
    });
}
