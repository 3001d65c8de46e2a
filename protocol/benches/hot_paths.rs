//! The code that every request passes through. `cargo bench -p rdmux-protocol`

#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::hint::black_box;
use std::time::Instant;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use rdmux_protocol::command::Behaviour;
use rdmux_protocol::control::{Grant, Message};
use rdmux_protocol::resp::{
    Limits, ReplyScanner, Request, RequestScanner, encode_bulk, encode_command,
};
use rdmux_protocol::ring::{Config, Ring, Role};

const COUNT: usize = 1000;

fn scanners(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("scan");
    group.throughput(Throughput::Elements(COUNT as u64));
    let (mut request, mut reply) = (Vec::new(), Vec::new());
    encode_command(&[b"SET", b"key:000000000001", &[b'x'; 64]], &mut request);
    encode_bulk(&[b'x'; 64], &mut reply);
    let (requests, replies, limits) = (
        request.repeat(COUNT),
        reply.repeat(COUNT),
        Limits::default(),
    );

    group.bench_function("and classify a SET", |bencher| {
        bencher.iter(|| {
            let mut rest = black_box(&requests[..]);
            while let Ok(Some(Request::Array(length))) =
                RequestScanner::default().scan(rest, &limits)
            {
                black_box(Behaviour::of(&rest[..length]));
                rest = &rest[length..];
            }
        });
    });
    group.bench_function("a 64-byte value", |bencher| {
        let mut scanner = ReplyScanner::new(64);
        bencher.iter(|| {
            let mut rest = black_box(&replies[..]);
            while let Ok(Some(length)) = scanner.scan(rest) {
                rest = &rest[length..];
            }
        });
    });
}

fn ring(criterion: &mut Criterion) {
    let memory = Grant {
        address: 0,
        length: 1 << 20,
        key: 0,
    };
    let (now, grant) = (Instant::now(), Message::RegisterXferMemory(memory).encode());
    let mut ring = Ring::new(&Config::new(Role::Server, memory.length, memory), now);
    criterion.bench_function("ring/send and receive 64 bytes", |bencher| {
        bencher.iter(|| {
            if ring.window().is_none() {
                ring.handle_control(&grant, now).unwrap();
            }
            ring.commit(64);
            while let Some(work) = ring.poll_work(now) {
                if black_box(work).signalled {
                    ring.handle_completion(work.id);
                }
            }
            ring.handle_immediate(64).unwrap();
            ring.consume(64);
        });
    });
}

criterion_group!(benches, scanners, ring);
criterion_main!(benches);
