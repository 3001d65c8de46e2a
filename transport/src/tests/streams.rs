//! What every stream promises.

use std::io::{ErrorKind, IoSlice, Read, Write};
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use super::harness::{Blocking, Host, Site, noise};
use super::suite;
use crate::{Error, Status};

const SMALL: u64 = 4 << 10;
const LARGE: u64 = 256 << 10;

suite!([rdma, urma, shm, tcp, unix, tls]:
    each_size_around_a_window_completes_with_no_further_traffic,
    small_exchanges_lose_no_wake_up,
    both_directions_flow_at_once,
    a_writer_is_held_back_until_the_reader_returns,
    a_half_close_still_gets_its_reply,
    a_close_delivers_what_was_written,
    many_streams_share_a_reactor_and_outlive_their_neighbours,
    nothing_listening_is_named,
    a_closed_id_never_reaches_a_later_stream,
);

suite!([rdma, urma, shm]:
    a_stalled_peer_gets_thousands_of_separate_writes,
    a_listener_that_never_accepts_times_out,
    a_dropped_request_is_a_refusal,
    a_stream_that_is_cut_short_is_no_clean_end,
    the_acceptor_takes_the_smaller_ring,
);

fn echo(stream: &mut Blocking<'_>) {
    let mut buffer = vec![0; 70_000];
    while let count @ 1.. = stream.read(&mut buffer).unwrap() {
        stream.write_all(&buffer[..count]).unwrap();
    }
}

fn each_size_around_a_window_completes_with_no_further_traffic(site: &Site) {
    let client = |stream: &mut Blocking<'_>| {
        for edge in [2, 220, 1024, 2048, 4096, 8192] {
            for size in [edge - 1, edge, edge + 1] {
                let bytes = noise(size, size as u64);
                stream.write_all(&bytes).unwrap();
                stream.expect(&bytes);
            }
        }
    };
    site.converse(SMALL, client, echo);
}

fn small_exchanges_lose_no_wake_up(site: &Site) {
    let client = |stream: &mut Blocking<'_>| {
        for round in 0..3000_u32 {
            let bytes = round.to_be_bytes();
            let slices = [&bytes[..1], &[], &bytes[1..]].map(IoSlice::new);
            let mut raw = stream.host.reactor.stream(stream.id);
            assert_eq!(raw.write_vectored(&slices).unwrap(), 4);
            stream.expect(&bytes);
        }
    };
    site.converse(SMALL, client, echo);
}

fn both_directions_flow_at_once(site: &Site) {
    let exchange = |ours: u64, theirs: u64| {
        move |stream: &mut Blocking<'_>| {
            let (sending, expected) = (noise(6 << 20, ours), noise(6 << 20, theirs));
            let (mut sent, mut received) = (0, Vec::<u8>::new());
            let mut sizes = fastrand::Rng::with_seed(ours);
            let mut buffer = vec![0; 100_000];
            while sent < sending.len() || received.len() < expected.len() {
                let mut raw = stream.host.reactor.stream(stream.id);
                let end = sending.len().min(sent + sizes.usize(1..100_000));
                let wrote = raw.write(&sending[sent..end]).unwrap_or(0);
                let read = raw
                    .read(&mut buffer[..sizes.usize(1..100_000)])
                    .unwrap_or(0);
                sent += wrote;
                received.extend(&buffer[..read]);
                if wrote + read == 0 {
                    stream.host.wait();
                }
            }
            assert!(received == expected);
        }
    };
    site.converse(LARGE, exchange(1, 2), exchange(2, 1));
}

fn a_writer_is_held_back_until_the_reader_returns(site: &Site) {
    let bytes = noise(16 << 20, 3);
    let is_held_back = Barrier::new(2);
    let client = |stream: &mut Blocking<'_>| {
        let mut sent = 0;
        while let Ok(count) = stream.host.reactor.stream(stream.id).write(&bytes[sent..]) {
            sent += count;
            assert!(sent < bytes.len(), "everything was buffered");
            let reactor = &mut stream.host.reactor;
            reactor.poll(&mut Vec::new(), Some(Duration::ZERO)).unwrap();
        }
        is_held_back.wait();
        stream.write_all(&bytes[sent..]).unwrap();
    };
    site.converse(LARGE, client, |stream| {
        is_held_back.wait();
        assert!(stream.rest() == bytes);
    });
}

fn a_half_close_still_gets_its_reply(site: &Site) {
    let reply = noise(100_000, 4);
    let client = |stream: &mut Blocking<'_>| {
        stream.write_all(b"request").unwrap();
        stream.shutdown();
        let refused = stream.write(b"more").unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::BrokenPipe);
        assert!(stream.rest() == reply);
    };
    site.converse(SMALL, client, |stream| {
        assert_eq!(stream.rest(), b"request");
        stream.write_all(&reply).unwrap();
    });
}

fn a_close_delivers_what_was_written(site: &Site) {
    for size in [0, 1, 5000, 50_000] {
        let bytes = noise(size, 5);
        let write = |stream: &mut Blocking<'_>| stream.write_all(&bytes).unwrap();
        let read = |stream: &mut Blocking<'_>| assert!(stream.rest() == bytes);
        site.converse(SMALL, write, read);
        site.converse(SMALL, read, write);
    }
}

fn many_streams_share_a_reactor_and_outlive_their_neighbours(site: &Site) {
    let (mut near, mut far) = (Host::new(SMALL), Host::new(SMALL));
    let mut pairs = Vec::new();
    for round in 0..3_u8 {
        // Enough for several completion queues, in slots that closed links have just left.
        pairs.extend((0..20).map(|_| site.join(&mut near, &mut far)));
        for (number, &(id, _)) in pairs.iter().enumerate() {
            near.blocking(id).write_all(&[round, number as u8]).unwrap();
        }
        near.reactor.flush();
        for (number, &(_, id)) in pairs.iter().enumerate() {
            far.blocking(id).expect(&[round, number as u8]);
        }
        for (near_id, far_id) in pairs.drain(..10) {
            near.reactor.abort(near_id);
            let ending = far.blocking(far_id).read(&mut [0]).map_err(|e| e.kind());
            assert!(matches!(ending, Ok(0) | Err(ErrorKind::ConnectionReset)));
            far.reactor.abort(far_id);
        }
    }
}

fn nothing_listening_is_named(site: &Site) {
    site.stop_listening();
    let mut host = Host::new(SMALL);
    host.options.connect_timeout = Duration::from_secs(3);
    let error = host.connect(&site.address).unwrap_err();
    assert!(matches!(error, Error::NothingListening(_)), "{error}");
}

fn a_closed_id_never_reaches_a_later_stream(site: &Site) {
    let (mut near, mut far) = (Host::new(SMALL), Host::new(SMALL));
    let (old, _) = site.join(&mut near, &mut far);
    near.reactor.abort(old);
    let (new, _) = site.join(&mut near, &mut far);
    near.reactor.close(old);
    let error = near.reactor.stream(old).write(b"x").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotConnected);
    assert_eq!(near.reactor.status(old), Status::Closed);
    assert_eq!(near.reactor.status(new), Status::Open);
}

fn a_stalled_peer_gets_thousands_of_separate_writes(site: &Site) {
    let bytes = noise(5000, 6);
    let is_written = Barrier::new(2);
    let client = |stream: &mut Blocking<'_>| {
        for byte in &bytes {
            stream.write_all(&[*byte]).unwrap();
            let reactor = &mut stream.host.reactor;
            reactor.poll(&mut Vec::new(), Some(Duration::ZERO)).unwrap();
        }
        is_written.wait();
    };
    site.converse(LARGE, client, |stream| {
        is_written.wait();
        assert!(stream.rest() == bytes);
    });
}

fn a_listener_that_never_accepts_times_out(site: &Site) {
    let mut host = Host::new(SMALL);
    let timeout = Duration::from_millis(300);
    host.options.connect_timeout = timeout;
    assert_eq!(host.connect(&site.address), Err(Error::TimedOut(timeout)));
}

fn a_dropped_request_is_a_refusal(site: &Site) {
    let address = &site.address;
    thread::scope(|scope| {
        let client = scope.spawn(|| Host::new(SMALL).connect(address));
        let incoming = site.incoming();
        assert_eq!(incoming.peer().is_local, !address.is_rdma());
        drop(incoming);
        assert_eq!(client.join().unwrap(), Err(Error::Refused));
    });
}

fn a_stream_that_is_cut_short_is_no_clean_end(site: &Site) {
    let client = |stream: &mut Blocking<'_>| {
        stream.expect(b"go");
        stream.write_all(b"half").unwrap();
        stream.expect(b"got it");
        stream.host.reactor.abort(stream.id);
    };
    site.converse(SMALL, client, |stream| {
        stream.write_all(b"go").unwrap();
        stream.expect(b"half");
        stream.write_all(b"got it").unwrap();
        assert!(matches!(stream.failure(), Error::LinkLost(_)));
    });
}

fn the_acceptor_takes_the_smaller_ring(site: &Site) {
    for (client, server) in [(SMALL, LARGE), (LARGE, SMALL)] {
        let (mut near, mut far) = (Host::new(client), Host::new(server));
        let (id, _) = site.join(&mut near, &mut far);
        let window = near.reactor.ring(id).window().unwrap();
        assert_eq!(u64::from(window.length), SMALL / 4);
    }
}
