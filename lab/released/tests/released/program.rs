//! Programs that were written for 0.1.0. Frozen: add tests, and change none.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use rdmux_client::{Command, Connection, Error, Pipeline, Resp3Frame, Side, aio};
use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{
    Arguments, Limits, ReplyScanner, Request, RequestScanner, encode_command,
};
use rdmux_testkit::{PATIENCE, Server, eventually};
use rdmux_transport::{Address, Options, Reactor, Status};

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
fn a_client_built_on_the_transport_and_the_scanners() {
    on_each_route(|url| {
        let mut request = Vec::new();
        encode_command(&[b"GET", b"absent"], &mut request);
        let scanned = RequestScanner::default().scan(&request, &Limits::default());
        assert_eq!(scanned, Ok(Some(Request::Array(request.len()))));
        assert_eq!(Arguments::new(&request).last(), Some(&b"absent"[..]));
        assert_eq!(Behaviour::of(&request), Behaviour::Read);

        let mut reactor = Reactor::new().unwrap();
        let id = reactor.connect(&url.parse().unwrap(), &Options::default(), 0);
        eventually("the request is sent", || {
            poll(&mut reactor);
            reactor.status(id) == Status::Open && reactor.stream(id).write_all(&request).is_ok()
        });
        let mut reply = [0; 5];
        eventually("the reply comes", || {
            poll(&mut reactor);
            reactor.stream(id).read(&mut reply).is_ok()
        });
        assert_eq!(&reply, b"$-1\r\n");
        assert_eq!(ReplyScanner::new(8).scan(&reply), Ok(Some(5)));
    });
}

/// The tests in protocol/src/control.rs hold the bytes of the control messages that follow it.
#[test]
fn the_greeting_of_shared_memory() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ring");
    let listener = UnixListener::bind(&path).unwrap();
    let mut reactor = Reactor::new().unwrap();
    reactor.connect(&Address::Shm(path), &Options::default(), 0);
    listener.set_nonblocking(true).unwrap();
    let mut accepted = None;
    eventually("it connects", || {
        poll(&mut reactor);
        accepted = listener.accept().ok();
        accepted.is_some()
    });
    let (mut socket, mut greeting) = (accepted.unwrap().0, [0; 13]);
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.read_exact(&mut greeting).unwrap();
    assert_eq!(&greeting, b"RDMUX-SHM 1\r\n");
}

fn poll(reactor: &mut Reactor) {
    reactor.poll(&mut Vec::new(), Some(Duration::ZERO)).unwrap();
}
