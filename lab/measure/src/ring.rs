//! What the ring itself costs, between two threads that use the library's reactor.

use std::hint::black_box;
use std::io::{self, ErrorKind, Read, Write};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use rdmux_bench::Spread;
use rdmux_transport::{Listener, Options, Reactor, Stream, StreamId};

const ROUNDS: usize = 5;
const TRIPS: usize = 50_000;
const BLOCK: usize = 64 << 10;
const BLOCKS: usize = 30_000;
const PAGE: usize = 4096;

pub(crate) fn run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let shm = format!("shm://{}/ring", folder.path().display());
    let mut samples = [const { Vec::new() }; 4];
    for _ in 0..ROUNDS {
        samples[0].push(round_trip(&shm)?);
        samples[1].push(round_trip("tcp://127.0.0.1:0")?);
        samples[2].push(stream(&shm)?);
        samples[3].push(copy());
    }
    let [ring, tcp, streamed, copied] = samples.map(Spread::of);
    println!(
        "Round trip of 64 B, in µs: shared memory {ring:.2}, loopback TCP {tcp:.2}; {:.2}×",
        ring.median / tcp.median
    );
    println!(
        "Streaming, in GB/s: shared memory {streamed:.1}, memcpy {copied:.1}; {:.2}×",
        streamed.median / copied.median
    );
    Ok(())
}

fn round_trip(url: &str) -> Result<f64> {
    let exchange = |is_first| {
        move |end: &mut End| {
            let mut bytes = [0; 64];
            (0..2 * TRIPS).try_for_each(|step| match (step % 2 == 0) == is_first {
                true => end.write_all(&bytes),
                false => end.read_exact(&mut bytes),
            })
        }
    };
    Ok(converse(url, exchange(true), exchange(false))? * 1e6 / TRIPS as f64)
}

fn stream(url: &str) -> Result<f64> {
    let send = |end: &mut End| {
        let mut room = vec![1; BLOCK + PAGE];
        let block = aligned(&mut room);
        (0..BLOCKS).try_for_each(|_| end.write_all(block).and_then(|()| end.flush()))?;
        end.read_exact(&mut [0])
    };
    let receive = |end: &mut End| {
        let mut room = vec![0; BLOCK + PAGE];
        let block = aligned(&mut room);
        (0..BLOCKS).try_for_each(|_| end.read_exact(block).and_then(|()| end.flush()))?;
        end.write_all(&[0])
    };
    Ok((BLOCK * BLOCKS) as f64 / 1e9 / converse(url, send, receive)?)
}

/// The same blocks, copied once into a buffer of the ring's size.
fn copy() -> f64 {
    let sizes = [BLOCK, Options::default().ring_size.bytes() as usize];
    let mut rooms = sizes.map(|size| vec![1; size + PAGE]);
    let [block, ring] = rooms.each_mut().map(|room| aligned(room));
    let start = Instant::now();
    for number in 0..BLOCKS {
        let at = number * BLOCK % ring.len();
        black_box(&mut ring[at..at + BLOCK]).copy_from_slice(black_box(&*block));
    }
    (BLOCK * BLOCKS) as f64 / 1e9 / start.elapsed().as_secs_f64()
}

/// All but a page of `room`, starting a page as a ring does. On AMD's Zen 3, a copy's speed varies
/// twentyfold with where in their pages its two ends lie.
fn aligned(room: &mut [u8]) -> &mut [u8] {
    let (start, length) = (
        room.as_ptr().addr().wrapping_neg() % PAGE,
        room.len() - PAGE,
    );
    &mut room[start..][..length]
}

/// Returns the seconds that the client's part takes.
fn converse(
    url: &str,
    client: impl FnOnce(&mut End) -> io::Result<()>,
    server: impl FnOnce(&mut End) -> io::Result<()> + Send,
) -> Result<f64> {
    let mut listener = Listener::bind(&url.parse()?, 0o600)?;
    let mut near = End::new(|reactor| reactor.connect(listener.address(), &Options::default(), 0))?;
    let incoming = listener
        .accept()?
        .context("a local connection is made at once")?;
    let mut far = End::new(|reactor| reactor.accept(incoming, &Options::default(), 0))?;
    thread::scope(|scope| {
        let serving = scope.spawn(|| server(&mut far).and_then(|()| far.flush()));
        let start = Instant::now();
        client(&mut near)?;
        let seconds = start.elapsed().as_secs_f64();
        serving.join().ok().context("the server panicked")??;
        Ok(seconds)
    })
}

struct End {
    reactor: Reactor,
    id: StreamId,
    events: Vec<rdmux_transport::Event>,
}

impl End {
    fn new(open: impl FnOnce(&mut Reactor) -> StreamId) -> io::Result<Self> {
        let (mut reactor, events) = (Reactor::new()?, Vec::new());
        let id = open(&mut reactor);
        Ok(Self {
            reactor,
            id,
            events,
        })
    }

    fn retry<T>(&mut self, mut step: impl FnMut(Stream<'_>) -> io::Result<T>) -> io::Result<T> {
        loop {
            match step(self.reactor.stream(self.id)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.reactor.poll(&mut self.events, None)?
                }
                result => return result,
            }
        }
    }
}

impl Read for End {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(|mut stream| stream.read(buffer))
    }
}

impl Write for End {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(|mut stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.retry(|mut stream| stream.flush())
    }
}
