//! What only a shared-memory peer can do wrong.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use rdmux_protocol::Violation;
use rdmux_protocol::control::{Grant, Message};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};

use super::harness::{Host, Site};
use crate::fabric::shm::handshake::{greet, receive_file};
use crate::{Address, Error, StreamId};

const SEGMENT: u64 = 8192;

fn dial(site: &Site) -> UnixStream {
    let Address::Shm(path) = &site.address else {
        unreachable!();
    };
    UnixStream::connect(path).unwrap()
}

fn memfd(size: u64, seals: SealFlags) -> File {
    let file = File::from(fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap());
    file.set_len(size).unwrap();
    fs::fcntl_add_seals(&file, seals).unwrap();
    file
}

/// A peer that works on the victim's segment through its file.
struct Meddler {
    socket: UnixStream,
    segment: File,
    victim: Host,
    id: StreamId,
}

impl Meddler {
    fn new() -> Self {
        let site = Site::new("shm");
        let socket = dial(&site);
        greet(socket.as_fd(), memfd(SEGMENT, SealFlags::SHRINK).as_fd()).unwrap();
        let mut victim = Host::new(4096);
        let id = victim.accept(site.incoming()).unwrap();
        let segment = receive_file(socket.as_fd()).unwrap().unwrap().into();
        Self {
            socket,
            segment,
            victim,
            id,
        }
    }

    /// Fills the inbox's first entry, and claims to have added `count`.
    fn post(&mut self, kind: u32, length: u32, message: [u8; 32], count: u32) {
        let entry = [&kind.to_ne_bytes()[..], &length.to_ne_bytes(), &message].concat();
        self.segment.write_all_at(&entry, 512).unwrap();
        self.segment.write_all_at(&count.to_ne_bytes(), 0).unwrap();
        self.socket.write_all(&[0]).unwrap();
    }
}

#[test]
fn memory_that_could_shrink_or_has_the_wrong_size_is_refused() {
    let site = Site::new("shm");
    let ordinary = tempfile::tempfile().unwrap();
    ordinary.set_len(SEGMENT).unwrap();
    for (file, reason) in [
        (memfd(SEGMENT, SealFlags::GROW), "could shrink"),
        (ordinary, "could shrink"),
        (memfd(0, SealFlags::SHRINK), "impossible size"),
        (memfd(SEGMENT + 1, SealFlags::SHRINK), "impossible size"),
        (memfd(1 << 40, SealFlags::SHRINK), "impossible size"),
    ] {
        let socket = dial(&site);
        greet(socket.as_fd(), file.as_fd()).unwrap();
        let error = Host::new(4096).accept(site.incoming()).unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    }
}

#[test]
fn our_memory_cannot_be_shrunk_and_survives_having_its_pages_punched_out() {
    let mut peer = Meddler::new();
    assert!(peer.segment.set_len(0).is_err());
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    peer.victim.reactor.flush();
    fs::fallocate(&peer.segment, punch, 0, SEGMENT).unwrap();
    peer.post(2, 3, [0; 32], 1);
    peer.victim.blocking(peer.id).expect(&[0; 3]);
}

#[test]
fn a_corrupt_inbox_ends_the_link() {
    let bad = Error::BadSharedMemory;
    for (kind, length, count, expected) in [
        (1, 32, u32::MAX, bad("it overran our inbox")),
        (9, 32, 1, bad("it posted an unknown operation")),
        (1, 31, 1, Violation::MessageLength(31).into()),
        (1, 4000, 1, Violation::MessageLength(4000).into()),
    ] {
        let mut peer = Meddler::new();
        peer.post(kind, length, Message::Keepalive.encode(), count);
        assert_eq!(peer.victim.blocking(peer.id).failure(), expected);
    }
}

#[test]
fn a_grant_outside_the_peers_ring_is_not_written_to() {
    let mut peer = Meddler::new();
    let grant = Grant {
        address: 4095,
        length: 100,
        key: 0,
    };
    peer.post(1, 32, Message::RegisterXferMemory(grant).encode(), 1);
    let mut stream = peer.victim.blocking(peer.id);
    stream.write_all(b"ab").unwrap();
    assert_eq!(stream.failure(), Violation::ImpossibleGrant.into());
}

#[test]
fn a_redis_client_at_the_wrong_socket_is_told_so() {
    let site = Site::new("shm");
    let mut socket = dial(&site);
    socket
        .write_all(b"*2\r\n$7\r\nCOMMAND\r\n$4\r\nDOCS\r\n")
        .unwrap();
    Host::new(4096).accept(site.incoming()).unwrap_err();
    let mut reply = [0; 31];
    socket.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"-ERR this socket is for shm:// ");
}
