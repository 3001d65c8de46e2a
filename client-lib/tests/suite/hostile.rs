//! Replies that no sound server gives.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread;

use rdmux_client::{Config, Connection, Error, aio};

use crate::route::block_on;

/// Answers one request with `reply`, on each of two connections.
fn serve(reply: Vec<u8>) -> Config {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut config: Config = listener.local_addr().unwrap().to_string().parse().unwrap();
    config.max_reply_size = 1 << 20;
    thread::spawn(move || {
        for mut socket in listener.incoming().take(2).flatten() {
            socket.read_exact(&mut [0; 14]).unwrap();
            // The client may leave before the end.
            let _ = socket.write_all(&reply);
        }
    });
    config
}

fn nested(depth: usize) -> Vec<u8> {
    [b"*1\r\n".repeat(depth), b":1\r\n".into()].concat()
}

#[test]
fn a_bad_reply_is_an_error() {
    for (reply, reason) in [
        (nested(65), "max_nesting"),
        (nested(200_000), "max_nesting"),
        (
            [&b"$999999999999\r\n"[..], &vec![0; 2 << 20]].concat(),
            "max_reply_size",
        ),
        (b"HTTP/1.1 400 Bad Request\r\n".into(), "unknown type"),
        (b"*2\r\n:1\r\n:one\r\n".into(), "not valid RESP"),
        (b"$1\r\nab\r\n".into(), "CRLF"),
    ] {
        let config = serve(reply);
        let blocking = Connection::open(&config).unwrap().call(["PING"]);
        let shared = block_on(async { aio::Client::open(&config).await?.call(["PING"]).await });
        for result in [blocking, shared] {
            assert!(
                matches!(&result, Err(Error::Reply(text)) if text.contains(reason)),
                "{result:?}"
            );
        }
    }
    Connection::open(serve(nested(64)))
        .unwrap()
        .call(["PING"])
        .unwrap();
}

#[test]
fn pushes_that_are_never_read_are_bounded() {
    let pushes = b">2\r\n$1\r\na\r\n$1\r\nb\r\n".repeat(100_000);
    let error = Connection::open(serve(pushes))
        .unwrap()
        .call(["PING"])
        .unwrap_err();
    assert!(error.to_string().contains("unread pushes"));
}
