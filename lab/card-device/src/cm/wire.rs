//! What connection managers say to each other, and the sockets that carry it. An RDMA port is an abstract Unix
//! socket's name, which belongs to the network namespace and goes with its process.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::port::{Port, random};

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const WORDS: usize = 11;

/// What one side offers or answers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Terms {
    pub(crate) port: Port,
    pub(crate) queue_pair: u32,
    pub(crate) sequence: u32,
    pub(crate) source_port: u16,
    /// An `ibv_mtu`. Like the traffic class and the retry count, it is the connecting side's to choose.
    pub(crate) mtu: u8,
    pub(crate) traffic_class: u8,
    pub(crate) retries: u8,
    /// This governs the other side's queue pair.
    pub(crate) rnr_retries: u8,
    pub(crate) reads_in: u8,
    pub(crate) reads_out: u8,
    pub(crate) private_data: Vec<u8>,
}

#[derive(Debug)]
pub(super) enum Message {
    Request(Terms),
    Reply(Terms),
    Reject(Terms),
    Ready,
    /// Both a request to disconnect, and the answer to one.
    Disconnect,
    /// The identifier was destroyed. A socket that closes without this belonged to a process that died.
    Goodbye,
}

pub(super) enum Received {
    Message(Message),
    Nothing,
    End,
}

/// Binds a socket to an RDMA port, choosing one if `address` has none.
pub(super) fn bind(address: &mut SocketAddr, is_only_v6: bool) -> Result<OwnedFd> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
    let is_apart = address.is_ipv6() && is_only_v6;
    if address.port() != 0 {
        return net::bind(&socket, &name(address.port(), is_apart)?).map(|()| socket);
    }
    for _ in 0..1000 {
        address.set_port(32768 + (random() % 28232) as u16);
        match net::bind(&socket, &name(address.port(), is_apart)?) {
            Err(Errno::ADDRINUSE) => {}
            result => return result.map(|()| socket),
        }
    }
    Err(Errno::ADDRNOTAVAIL)
}

pub(super) fn connect(socket: &OwnedFd, port: u16) -> Result<()> {
    net::connect(socket, &name(port, false)?)
}

fn name(port: u16, is_only_v6: bool) -> Result<SocketAddrUnix> {
    let family = if is_only_v6 { 6 } else { 4 };
    SocketAddrUnix::new_abstract_name(format!("rdmux-card/{family}/{port}").as_bytes())
}

pub(super) fn send(socket: &OwnedFd, message: &Message) {
    let none = &Terms::default();
    let (kind, terms) = match message {
        Message::Request(terms) => (0, terms),
        Message::Reply(terms) => (1, terms),
        Message::Reject(terms) => (2, terms),
        Message::Ready => (3, none),
        Message::Disconnect => (4, none),
        Message::Goodbye => (5, none),
    };
    let words: [u64; WORDS] = [
        kind,
        terms.port.0,
        terms.queue_pair.into(),
        terms.sequence.into(),
        terms.source_port.into(),
        terms.mtu.into(),
        terms.traffic_class.into(),
        terms.retries.into(),
        terms.rnr_retries.into(),
        terms.reads_in.into(),
        terms.reads_out.into(),
    ];
    let bytes = [
        words.map(u64::to_ne_bytes).as_flattened(),
        &terms.private_data,
    ]
    .concat();
    // A connection has too few messages to fill a socket. If the peer has gone, reading will say so.
    let _ = net::send(socket, &bytes, SendFlags::NOSIGNAL);
}

pub(super) fn receive(socket: &OwnedFd) -> Received {
    let mut bytes = [0; 8 * WORDS + 256];
    let length = match net::recv(socket, &mut bytes, RecvFlags::empty()) {
        Err(Errno::AGAIN) => return Received::Nothing,
        // The peer left something unread. What it sent before that is still to come.
        Err(Errno::CONNRESET) => return receive(socket),
        Ok((length, _)) if length >= 8 * WORDS => length,
        _ => return Received::End,
    };
    let word = |index: usize| u64::from_ne_bytes(bytes.as_chunks().0[index]);
    let terms = Terms {
        port: Port(word(1)),
        queue_pair: word(2) as u32,
        sequence: word(3) as u32,
        source_port: word(4) as u16,
        mtu: word(5) as u8,
        traffic_class: word(6) as u8,
        retries: word(7) as u8,
        rnr_retries: word(8) as u8,
        reads_in: word(9) as u8,
        reads_out: word(10) as u8,
        private_data: bytes[8 * WORDS..length].to_vec(),
    };
    Received::Message(match word(0) {
        0 => Message::Request(terms),
        1 => Message::Reply(terms),
        2 => Message::Reject(terms),
        3 => Message::Ready,
        4 => Message::Disconnect,
        _ => Message::Goodbye,
    })
}
