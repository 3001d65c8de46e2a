//! Two ends, a fake clock, and a seeded choice of every size and delay.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rdmux_protocol::control::{Grant, Message};
use rdmux_protocol::ring::{Config, MAX_GRANTS, Operation, Phase, Ring, Role, Work};

use crate::valkey::Valkey;

const SEEDS: u64 = 250;
const STEP_LIMIT: usize = 2_000_000;
pub(crate) const RING_ADDRESS: u64 = 0x7000_0000;
pub(crate) const RING_KEY: u32 = 77;

#[test]
fn two_rings_lose_and_reorder_nothing() {
    simulate(|rng, now| {
        [Role::Client, Role::Server].map(|role| Box::new(Ours::new(role, rng, now)) as _)
    });
}

#[test]
fn a_valkey_server_gets_every_byte_and_one_grant_at_a_time() {
    simulate(|rng, now| {
        let ours = Ours::new(Role::Client, rng, now);
        [Box::new(ours), Box::new(Valkey::new(Role::Server, rng))]
    });
}

#[test]
fn a_valkey_client_gets_every_byte_and_no_message_it_does_not_know() {
    simulate(|rng, now| {
        let ours = Ours::new(Role::Server, rng, now);
        [Box::new(Valkey::new(Role::Client, rng)), Box::new(ours)]
    });
}

/// One end of the simulated link, with its memory.
pub(crate) trait End {
    fn write(&mut self, bytes: &[u8]) -> usize;
    fn read(&mut self, limit: usize) -> Vec<u8>;
    /// Called once nothing is left to write, and whether everything has been read too.
    fn finish(&mut self, has_read_all: bool);
    fn is_closed(&self) -> bool;
    fn poll_work(&mut self, now: Instant) -> Option<Work>;
    fn send_memory(&self) -> &[u8];
    fn receive_memory(&mut self) -> &mut [u8];
    fn handle_control(&mut self, message: Message, now: Instant);
    fn handle_immediate(&mut self, length: u32);
    fn handle_completion(&mut self, id: u16);
}

struct Ours {
    ring: Ring,
    send: Vec<u8>,
    receive: Vec<u8>,
    queue_depth: u16,
    posted: u16,
    completed: u16,
}

impl Ours {
    fn new(role: Role, rng: &mut Rng, now: Instant) -> Self {
        let windows = rng.u32(1..=MAX_GRANTS);
        let receive = Grant {
            address: RING_ADDRESS,
            length: windows * any_size(rng, 10),
            key: RING_KEY,
        };
        let mut config = Config::new(role, any_size(rng, 12), receive);
        config.windows = windows;
        config.queue_depth = any_size(rng, 7) as u16;
        config.max_write = any_size(rng, 14);
        config.counts_receives = rng.bool();
        config.keepalive = rng.bool().then_some(Duration::from_millis(30));
        Self {
            ring: Ring::new(&config, now),
            send: vec![0; config.send_size as usize],
            receive: vec![0; receive.length as usize],
            queue_depth: config.queue_depth,
            posted: 0,
            completed: 0,
        }
    }
}

impl End for Ours {
    fn write(&mut self, bytes: &[u8]) -> usize {
        let span = self.ring.send_span();
        let count = span.len().min(bytes.len());
        self.send[span][..count].copy_from_slice(&bytes[..count]);
        self.ring.commit(count);
        count
    }

    fn read(&mut self, limit: usize) -> Vec<u8> {
        let span = self.ring.receive_span();
        let count = span.len().min(limit);
        self.ring.consume(count);
        self.receive[span][..count].to_vec()
    }

    fn finish(&mut self, has_read_all: bool) {
        // Without the half-close, ending one direction ends both.
        if has_read_all || self.ring.peer_is_extended() {
            self.ring.shutdown();
        }
    }

    fn is_closed(&self) -> bool {
        self.ring.phase() == Phase::Closed
    }

    fn poll_work(&mut self, now: Instant) -> Option<Work> {
        let Some(work) = self.ring.poll_work(now) else {
            let timeout = self.ring.poll_timeout();
            assert!(timeout.is_none_or(|at| at > now), "the driver would spin");
            return None;
        };
        assert_eq!(work.id, self.posted);
        self.posted = self.posted.wrapping_add(1);
        assert!(self.posted.wrapping_sub(self.completed) <= self.queue_depth);
        Some(work)
    }

    fn send_memory(&self) -> &[u8] {
        &self.send
    }

    fn receive_memory(&mut self) -> &mut [u8] {
        &mut self.receive
    }

    fn handle_control(&mut self, message: Message, now: Instant) {
        self.ring.handle_control(&message.encode(), now).unwrap();
    }

    fn handle_immediate(&mut self, length: u32) {
        self.ring.handle_immediate(length).unwrap();
    }

    fn handle_completion(&mut self, id: u16) {
        self.completed = id.wrapping_add(1);
        self.ring.handle_completion(id);
    }
}

/// An end, its application, and its device's queues.
struct Host {
    end: Box<dyn End>,
    stream: Vec<u8>,
    written: usize,
    received: Vec<u8>,
    /// Posted. The device reads send memory only when it gets round to each.
    wire: VecDeque<Work>,
    /// Landed in this host's memory, and not yet reported to it.
    arrivals: VecDeque<Operation>,
    completions: VecDeque<u16>,
    /// How eager each kind of step is, so that some runs starve the reader and others the wire.
    weights: [u8; 6],
}

fn simulate(make: impl Fn(&mut Rng, Instant) -> [Box<dyn End>; 2]) {
    for seed in 0..SEEDS {
        // The harness shows this only for a test that fails.
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let now = Instant::now();
        let hosts = make(&mut rng, now).map(|end| Host {
            end,
            stream: (1..any_size(&mut rng, 12)).map(|_| rng.u8(..)).collect(),
            written: 0,
            received: Vec::new(),
            wire: VecDeque::new(),
            arrivals: VecDeque::new(),
            completions: VecDeque::new(),
            weights: std::array::from_fn(|_| rng.u8(20..)),
        });
        run(hosts, rng, now);
    }
}

fn run([mut a, mut b]: [Host; 2], mut rng: Rng, mut now: Instant) {
    for _ in 0..STEP_LIMIT {
        now += Duration::from_micros(rng.u64(..200));
        match rng.bool() {
            true => step(&mut a, &mut b, &mut rng, now),
            false => step(&mut b, &mut a, &mut rng, now),
        }
        if a.end.is_closed() || b.end.is_closed() {
            // The disconnect: what is still on the wire is lost, and what has landed is not.
            for host in [&mut a, &mut b] {
                while deliver(host, now) {}
                while read(host, usize::MAX) > 0 {}
            }
            assert!(a.received == b.stream && b.received == a.stream);
            return;
        }
    }
    panic!("no orderly close within the step limit");
}

fn step(host: &mut Host, peer: &mut Host, rng: &mut Rng, now: Instant) {
    let kind = rng.usize(..host.weights.len());
    if rng.u8(..) > host.weights[kind] {
        return;
    }
    match kind {
        0 if host.written == host.stream.len() => {
            host.end.finish(host.received.len() == peer.stream.len());
        }
        0 => {
            let rest = &host.stream[host.written..];
            let count = rest.len().min(any_size(rng, 10) as usize);
            host.written += host.end.write(&rest[..count]);
        }
        1 => drop(read(host, any_size(rng, 10) as usize)),
        2 => (host.wire).extend(std::iter::from_fn(|| host.end.poll_work(now))),
        3 => transmit(host, peer),
        4 => drop(deliver(host, now)),
        _ => {
            if let Some(id) = host.completions.pop_front() {
                host.end.handle_completion(id);
            }
        }
    }
}

fn read(host: &mut Host, limit: usize) -> usize {
    let bytes = host.end.read(limit);
    host.received.extend(&bytes);
    bytes.len()
}

fn transmit(host: &mut Host, peer: &mut Host) {
    let Some(work) = host.wire.pop_front() else {
        return;
    };
    if let Operation::Write { source, target } = work.operation {
        assert_eq!(target.key, RING_KEY);
        let length = target.length as usize;
        let bytes = &host.end.send_memory()[source as usize..][..length];
        let start = (target.address - RING_ADDRESS) as usize;
        peer.end.receive_memory()[start..][..length].copy_from_slice(bytes);
    }
    peer.arrivals.push_back(work.operation);
    if work.signalled {
        host.completions.push_back(work.id);
    }
}

fn deliver(host: &mut Host, now: Instant) -> bool {
    match host.arrivals.pop_front() {
        Some(Operation::Send(bytes)) => host
            .end
            .handle_control(Message::decode(&bytes).unwrap(), now),
        Some(Operation::Write { target, .. }) => host.end.handle_immediate(target.length),
        None => return false,
    }
    true
}

/// From 1 to `2^bits`, with small sizes as likely as large ones.
pub(crate) fn any_size(rng: &mut Rng, bits: u32) -> u32 {
    let limit = 1 << rng.u32(..=bits);
    rng.u32(1..=limit)
}
