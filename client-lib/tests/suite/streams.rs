//! The link as plain bytes.

use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

use rdmux_client::{Stream, aio};
use rdmux_testkit::{bulk, encode, eventually, noise};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::route::{Route, block_on, suite};

suite!(
    a_blocking_stream_times_out_half_closes_and_delivers,
    the_halves_work_from_two_tasks
);

fn a_blocking_stream_times_out_half_closes_and_delivers(route: &mut Route) {
    let mut stream = Stream::connect(&route.url).unwrap();
    stream.set_timeout(Some(Duration::from_millis(10)));
    assert_eq!(
        stream.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    stream.set_timeout(None);
    stream.write_all(b"PING\r\n").unwrap();
    stream.shutdown().unwrap();
    let mut replies = String::new();
    stream.read_to_string(&mut replies).unwrap();
    assert_eq!(replies, "+PONG\r\n");

    let (mut dropped, mut direct) = (Stream::connect(&route.url).unwrap(), route.direct());
    dropped
        .write_all(&encode(&[&b"SET"[..], b"k", &noise(3 << 20)]))
        .unwrap();
    drop(dropped);
    eventually("it has run", || direct.call("STRLEN k") == ":3145728\r\n");
}

fn the_halves_work_from_two_tasks(route: &mut Route) {
    let value = noise(100_000);
    let (request, reply) = (encode(&[&b"ECHO"[..], &value]), bulk(&value));
    block_on(async {
        let (mut reader, mut writer) =
            tokio::io::split(aio::Stream::connect(&route.url).await.unwrap());
        let writing = tokio::spawn(async move {
            for _ in 0..60 {
                writer.write_all(&request).await.unwrap();
            }
            writer.flush().await.unwrap();
            writer
        });
        let mut received = vec![0; reply.len()];
        for _ in 0..60 {
            reader.read_exact(&mut received).await.unwrap();
            assert!(received == reply);
        }
        writing.await.unwrap().shutdown().await.unwrap();
        assert_eq!(reader.read(&mut received).await.unwrap(), 0);
    });
}

/// Nothing but the background thread polls this stream.
#[test]
#[ignore = "needs an RDMA device"]
fn an_idle_stream_keeps_taking_what_it_is_sent() {
    let route = Route::new("valkey");
    let mut config: rdmux_client::Config = route.url.parse().unwrap();
    config.link.ring_size = rdmux_client::RingSize::MIN;
    let mut idle = Stream::connect(config).unwrap();
    idle.write_all(b"SUBSCRIBE c\r\n")
        .and_then(|()| idle.flush())
        .unwrap();
    let mut direct = route.direct();
    eventually("it subscribes", || direct.call("PUBLISH c x") == ":1\r\n");
    // Valkey can finish this only once a second window has been granted.
    direct.call(&format!("PUBLISH c {}", "x".repeat(1500)));
    eventually("Valkey has sent it", || {
        direct
            .call("CLIENT LIST TYPE pubsub")
            .contains(" obl=0 oll=0 ")
    });
}
