//! Passing one stream's bytes to another.

use std::io::{ErrorKind, Read, Write};
use std::thread;

use super::harness::{Host, Site, noise};
use super::suite;
use crate::{Passed, StreamId};

const RING: u64 = 256 << 10;

suite!([rdma, urma, shm, tcp, unix]:
    what_a_stalled_sink_does_not_take_is_kept_in_order,
    nothing_goes_to_a_sink_that_is_closed_or_gone,
);

/// Passes on `source` until it ends, and gives `see` each result with the bytes that were kept.
fn pass_all(host: &mut Host, source: StreamId, sink: StreamId, mut see: impl FnMut(Passed, &[u8])) {
    let mut buffer = vec![0; 100_000];
    loop {
        match (host.reactor.stream(source)).pass_to(sink, 70_000, &mut buffer) {
            Ok(passed) if passed == Passed::default() => return,
            Ok(passed) => see(passed, &buffer[..passed.kept]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => host.wait(),
            Err(error) => panic!("{error}"),
        }
    }
}

/// Runs `middle` with a stream on which `bytes` arrive.
fn with_source(
    site: &Site,
    host: &mut Host,
    bytes: &[u8],
    middle: impl FnOnce(&mut Host, StreamId),
) {
    let mut writer = Host::new(RING);
    let (id, source) = site.join(&mut writer, host);
    thread::scope(|scope| {
        scope.spawn(|| {
            writer.blocking(id).write_all(bytes).unwrap();
            writer.blocking(id).shutdown();
            // The other end's abort ends this wait, as an error on some transports.
            let _ = writer.blocking(id).read(&mut [0]);
        });
        middle(host, source);
        host.reactor.abort(source);
    });
}

fn what_a_stalled_sink_does_not_take_is_kept_in_order(site: &Site) {
    let (mut host, mut reader) = (Host::new(RING), Host::new(RING));
    let (far, sink) = Site::new("unix").join(&mut reader, &mut host);
    let room = std::fs::read_to_string("/proc/sys/net/core/wmem_default");
    let room: usize = room.map_or(1 << 20, |text| text.trim().parse().unwrap());
    let (bytes, mut position, mut sent) = (noise(4 * room + (1 << 20), 1), 0, Vec::new());
    with_source(site, &mut host, &bytes, |host, source| {
        pass_all(host, source, sink, |passed, kept| {
            assert!(passed.sent <= 70_000);
            sent.extend_from_slice(&bytes[position..][..passed.sent]);
            position += passed.sent + passed.kept;
            assert!(bytes[..position].ends_with(kept));
        });
    });
    assert_eq!(position, bytes.len());
    assert!(sent.len() < bytes.len(), "the sink never filled");
    assert!(!sent.is_empty(), "nothing was spliced");

    host.reactor.close(sink);
    let mut received = Vec::new();
    reader.blocking(far).read_to_end(&mut received).unwrap();
    assert!(received == sent);
}

fn nothing_goes_to_a_sink_that_is_closed_or_gone(site: &Site) {
    let (mut host, mut reader, unix) = (Host::new(RING), Host::new(RING), Site::new("unix"));
    let (_, replaced) = unix.join(&mut reader, &mut host);
    host.reactor.abort(replaced);
    let [_, (_, closed), (far, deserted)] = [(); 3].map(|()| unix.join(&mut reader, &mut host));
    host.reactor.close(closed);
    reader.reactor.abort(far);
    // A child that another test has just forked may hold the socket for a moment.
    assert!(host.blocking(deserted).rest().is_empty());
    for sink in [replaced, closed, deserted] {
        let (bytes, mut all) = (noise(200_000, 2), Vec::new());
        with_source(site, &mut host, &bytes, |host, source| {
            pass_all(host, source, sink, |_, kept| all.extend_from_slice(kept));
        });
        assert!(all == bytes);
    }
}
