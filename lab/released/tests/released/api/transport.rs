//! Every public item of rdmux-transport 0.1.0. Frozen: add lines, and change none.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::{Duration, Instant};

use rdmux_protocol::Violation;
use rdmux_protocol::ring::Counters;
use rdmux_transport::{
    Address, AddressError, Error, Event, HostPort, Incoming, LinkState, Listener, Options, Owner,
    Passed, Peer, Polling, Reactor, RingSize, Statistics, Status, Stream, StreamId, UrmaDevice,
    Waker, trim_heap, urma_devices,
};

use super::Auto;

const _: fn(HostPort) -> Address = Address::Tcp;
const _: fn(PathBuf) -> Address = Address::Unix;
const _: fn(PathBuf) -> Address = Address::Shm;
const _: fn(HostPort) -> Address = Address::Rdma;
const _: fn(HostPort) -> Address = Address::Urma;
const _: fn(&Address) -> &'static str = Address::transport;
const _: fn(&Address) -> Option<&HostPort> = Address::host_port;

const _: fn(String, u16) -> HostPort = |host, port| HostPort { host, port };
const _: fn(&HostPort) -> Result<Vec<SocketAddr>, Error> = HostPort::resolve;

const _: &[Error] = &[Error::Refused, Error::AddressInUse];
const _: fn(String) -> Error = Error::NoDevice;
const _: fn(String) -> Error = Error::NoUrma;
const _: fn(IpAddr) -> Error = Error::NotRdmaAddress;
const _: fn(IpAddr) -> Error = Error::NoRdmaRoute;
const _: fn(String, String) -> Error = |host, reason| Error::Unresolved { host, reason };
const _: fn(&'static str) -> Error = Error::NothingListening;
const _: fn(Duration) -> Error = Error::TimedOut;
const _: fn(u64, u64) -> Error = |needed, limit| Error::LockedMemory { needed, limit };
const _: fn(Violation) -> Error = Error::Violation;
const _: fn(&'static str) -> Error = Error::BadSharedMemory;
const _: fn(&'static str) -> Error = Error::BadUrmaPeer;
const _: fn(String) -> Error = Error::LinkLost;
const _: fn(&'static str) -> Error = Error::Unsupported;
const _: fn(&'static str, i32) -> Error = |step, code| Error::Os { step, code };

fn urma_device_fields(value: UrmaDevice) {
    let _: String = value.name;
    let _: Vec<Ipv6Addr> = value.eids;
}

const _: fn() -> Result<Vec<UrmaDevice>, Error> = urma_devices;
const _: fn() = trim_heap;

const _: fn(&Incoming) -> Peer = Incoming::peer;

const _: fn(&Address, u32) -> Result<Listener, Error> = Listener::bind;
const _: fn(&Address, OwnedFd) -> Listener = Listener::inherit;
const _: fn(&Listener) -> Option<BorrowedFd<'_>> = Listener::socket;
const _: fn(Listener) = Listener::bequeath;
const _: fn(&Listener) -> &Address = Listener::address;
const _: fn(&mut Listener) -> Result<Option<Incoming>, Error> = Listener::accept;

fn peer_fields(value: Peer) {
    let _: Option<SocketAddr> = value.address;
    let _: bool = value.is_local;
}

fn options_fields(value: Options) {
    let _: RingSize = value.ring_size;
    let _: Duration = value.connect_timeout;
    let _: Option<IpAddr> = value.source;
    let _: Option<u8> = value.tos;
    let _: u32 = value.completion_vector;
    let _: Option<String> = value.urma_device;
    let _: Option<u8> = value.urma_priority;
}

const _: RingSize = RingSize::MIN;
const _: RingSize = RingSize::MAX;
const _: fn(u64) -> Option<RingSize> = RingSize::new;
const _: fn(RingSize) -> u64 = RingSize::locked_memory;
const _: fn(RingSize) -> u32 = RingSize::bytes;

const _: fn() -> Owner = Owner::current;
const _: fn(Owner) -> bool = Owner::is_current;

fn event_fields(value: Event) {
    let _: StreamId = value.stream;
    let _: u64 = value.tag;
}

fn link_state_fields(value: LinkState) {
    let _: Option<u32> = value.queue_pair;
    let _: Counters = value.counters;
    let _: u32 = value.window;
    let _: bool = value.is_extended;
}

const _: &[Polling] = &[Polling::Event, Polling::Adaptive, Polling::Busy];

const _: fn(&mut Reactor, &Address, &Options, u64) -> StreamId = Reactor::connect;
const _: fn(&mut Reactor, Incoming, &Options, u64) -> StreamId = Reactor::accept;
const _: fn(&Reactor) -> Statistics = Reactor::statistics;
const _: fn(&mut Reactor, StreamId) -> Option<LinkState> = Reactor::inspect;
const _: fn(&Reactor, StreamId) -> bool = Reactor::peer_has_ended;
const _: fn(&Reactor, StreamId) -> Option<SocketAddr> = Reactor::local_address;
const _: fn(&Reactor) -> bool = Reactor::has_delivered;
const _: fn(&mut Reactor) = Reactor::flush;
const _: fn(&mut Reactor, &mut Vec<Event>, Option<Duration>) -> io::Result<()> = Reactor::poll;
const _: fn(&mut Reactor) -> Option<Instant> = Reactor::park;
const _: fn(&Reactor) -> bool = Reactor::needs_poll;
const _: fn(&Reactor) -> Waker = Reactor::waker;
const _: fn(&mut Reactor, Polling) = Reactor::set_polling;
const _: fn() -> io::Result<Reactor> = Reactor::new;
const _: fn(&mut Reactor, StreamId) -> Stream<'_> = Reactor::stream;
const _: fn(&Reactor, StreamId) -> Status<'_> = Reactor::status;
const _: fn(&mut Reactor, StreamId, u64) = Reactor::set_tag;
const _: fn(&mut Reactor, StreamId) = Reactor::requeue;
const _: fn(&Reactor, StreamId) -> bool = Reactor::must_drain;
const _: fn(&mut Reactor, StreamId) = Reactor::shutdown;
const _: fn(&mut Reactor, StreamId) = Reactor::close;
const _: fn(&mut Reactor, StreamId) = Reactor::abort;
const _: fn(&Reactor) -> bool = Reactor::is_empty;
const _: fn(&Reactor) -> Instant = Reactor::now;

fn statistics_fields(value: Statistics) {
    let _: u64 = value.work_requests;
    let _: u64 = value.completions;
    let _: Duration = value.grant_wait;
}

const _: &[Status<'static>] = &[Status::Connecting, Status::Open, Status::Closed];
const _: fn(&'static Error) -> Status<'static> = Status::Failed;

const _: fn(&mut Stream<'static>, StreamId, usize, &mut [u8]) -> io::Result<Passed> =
    Stream::pass_to;

const _: fn(&Waker) = Waker::wake;

fn passed_fields(value: Passed) {
    let _: usize = value.sent;
    let _: usize = value.kept;
}

// These two are `const fn`.
const _: () = assert!(RingSize::new(4096).unwrap().bytes() == 4096);

fn traits()
where
    Address: Auto + Clone + Debug + Eq + Hash + FromStr<Err = AddressError> + Display,
    AddressError: Auto + Clone + Eq + std::error::Error,
    HostPort: Auto + Clone + Debug + Eq + Hash + From<SocketAddr> + Display,
    Error: Auto + Clone + Eq + std::error::Error + From<Violation>,
    UrmaDevice: Auto + Clone + Debug,
    Incoming: Send + Unpin + UnwindSafe + RefUnwindSafe + Debug,
    Listener: Send + Unpin + UnwindSafe + RefUnwindSafe + Debug + AsFd,
    Peer: Auto + Copy + Debug + Eq,
    Options: Auto + Clone + Debug + Eq + Default,
    RingSize: Auto + Copy + Debug + Ord,
    Owner: Auto + Copy + Debug + Eq,
    Event: Auto + Copy + Debug + Eq,
    LinkState: Auto + Copy + Debug + Eq,
    Polling: Auto + Copy + Debug + Default + Eq,
    Reactor: Send + Unpin + UnwindSafe + RefUnwindSafe + AsFd + Debug,
    Statistics: Auto + Copy + Debug + Default + Eq,
    Status<'static>: Auto + Copy + Debug + Eq,
    Stream<'static>: Send + Unpin + RefUnwindSafe + Debug + Read + Write,
    StreamId: Auto + Copy + Debug + Ord + Hash + Display,
    Waker: Auto + Clone + Debug,
    Passed: Auto + Copy + Debug + Default + Eq,
    io::Error: From<Error>,
{
}
