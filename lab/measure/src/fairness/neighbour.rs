//! `rdmux-measure neighbour`: one client's GET times, beside another that pipelines large values.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use indicatif::ProgressIterator;
use rdmux_diagnose::page::Table;
use rdmux_diagnose::units;
use rdmux_testkit::{Client, Rdmux, Server, bulk, encode, noise};

use crate::find_program;

const PIPELINE: usize = 1000;

/// Between two of the neighbour's GETs, so that it adds little load of its own.
const PAUSE: Duration = Duration::from_millis(1);

/// A run goes on until it has timed this many, so that one long wait is not its median.
const LEAST_GETS: u64 = 15;

/// The server may have to hold a whole pipeline of replies.
const MAX_SIZE: usize = 4 << 20;

const OK: &[u8] = b"+OK\r\n";

#[derive(Debug, clap::Args)]
pub(crate) struct Neighbour {
    /// The rdmux to measure
    program: PathBuf,
    /// The sizes of the greedy client's values
    #[arg(long, value_delimiter = ',', default_value = "1000,10000,50000,100000,1000000", value_parser = units::size)]
    size: Vec<usize>,
    /// How long each run takes
    #[arg(long, default_value = "2s", value_parser = units::duration)]
    time: Duration,
}

/// What the greedy client does.
#[derive(Debug)]
struct Greed {
    request: Vec<u8>,
    reply_length: usize,
    is_reading: bool,
    /// Unread values would fill the server's memory, so those are asked for only once.
    repeats: bool,
}

#[derive(Debug)]
struct Sample {
    microseconds: Histogram<u64>,
    /// What the greedy client sent and received, in bytes a second. `None` if it was closed.
    greedy_rate: Option<f64>,
}

impl Neighbour {
    pub(crate) fn run(&self) -> Result<()> {
        let program = find_program(&self.program)?;
        ensure!(
            self.size.iter().all(|&size| size <= MAX_SIZE),
            "the server may have to hold {PIPELINE} values at once, so keep --size within 4MiB"
        );
        let server = Server::redis(&[]);
        let mut admin = server.client();
        admin.call("SET small value");
        let mut table = Table::new("Greedy client|Bytes|Route|Median|p99|Most|Greedy MB/s");
        for &size in self.size.iter().progress() {
            let value = noise(size);
            admin.call_with(&[b"SET", b"large", &value]);
            for (name, greed) in Greed::all(&value) {
                let mut command = Command::new(&program);
                command.args(["proxy", "--listen", ":0", "--upstream", &server.url()]);
                let proxy = Rdmux::start(&mut command);
                for (route, url) in [("direct", &server.url()), ("rdmux", &proxy.url)] {
                    let sample = sample(url, &greed, self.time)
                        .with_context(|| format!("{route}, beside {name} of {size} bytes"))?;
                    let labels = [name.into(), size.to_string(), route.into()];
                    table.push(labels.into_iter().chain(sample.cells()).collect());
                }
                // Its answer shows that the server has nothing left of this run.
                drop(proxy);
                admin.call("CLIENT KILL TYPE normal");
            }
        }
        println!("A neighbour's GET in ms, beside a client that pipelines {PIPELINE} at a time");
        Ok(table.write(&mut io::stdout().lock())?)
    }
}

fn sample(url: &str, greed: &Greed, time: Duration) -> Result<Sample> {
    let (mut neighbour, greedy) = (Client::try_connect(url)?, Client::try_connect(url)?);
    // The first one opens the proxy's link.
    time_get(&mut neighbour)?;
    let (mut microseconds, mut bytes) = (Histogram::new(3)?, 0);
    let start = Instant::now();
    let has_lasted = thread::scope(|scope| {
        let load = scope.spawn(|| greed.run(greedy.socket(), &mut bytes));
        let mut measure = || -> Result<()> {
            while microseconds.len() < LEAST_GETS || start.elapsed() < time {
                thread::sleep(PAUSE);
                microseconds.record(time_get(&mut neighbour)?.as_micros() as u64)?;
            }
            Ok(())
        };
        let outcome = measure().map(|()| !load.is_finished());
        // This ends the load. It fails only if the peer has done so already.
        let _ = greedy.socket().shutdown(Shutdown::Both);
        outcome
    })?;
    let is_open = has_lasted || !greed.repeats;
    Ok(Sample {
        microseconds,
        greedy_rate: is_open.then(|| bytes as f64 / start.elapsed().as_secs_f64()),
    })
}

fn time_get(client: &mut Client) -> Result<Duration> {
    let (request, start) = (encode(&["GET", "small"]), Instant::now());
    let reply = (client.try_call(&request)).context("the neighbour got no reply")?;
    let time = start.elapsed();
    ensure!(
        reply == bulk("value"),
        "the neighbour got {}",
        reply.escape_ascii()
    );
    Ok(time)
}

impl Greed {
    fn all(value: &[u8]) -> [(&'static str, Self); 4] {
        let get = |is_reading| Self {
            request: encode(&["GET", "large"]),
            reply_length: bulk(value).len(),
            is_reading,
            repeats: is_reading,
        };
        let set = |is_reading| Self {
            request: encode(&[&b"SET"[..], b"large", value]),
            reply_length: OK.len(),
            is_reading,
            repeats: true,
        };
        [
            ("GET", get(true)),
            ("GET, unread", get(false)),
            ("SET", set(true)),
            ("SET, unread", set(false)),
        ]
    }

    /// Goes on until the socket is closed, and counts the bytes that pass either way.
    fn run(&self, mut socket: &TcpStream, bytes: &mut usize) -> io::Result<()> {
        // Small requests go in one write, as a library would send them.
        let together = if self.request.len() <= 16 << 10 {
            PIPELINE
        } else {
            1
        };
        let (batch, mut buffer) = (self.request.repeat(together), vec![0; 1 << 20]);
        loop {
            for _ in 0..PIPELINE / together {
                socket.write_all(&batch)?;
                *bytes += batch.len();
            }
            let mut replies = socket.take((PIPELINE * self.reply_length) as u64);
            while self.is_reading && replies.limit() > 0 {
                match replies.read(&mut buffer)? {
                    0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                    count => *bytes += count,
                }
            }
            if !self.repeats {
                return Ok(());
            }
        }
    }
}

impl Sample {
    fn cells(&self) -> impl Iterator<Item = String> {
        let times = [0.5, 0.99, 1.0].map(|at| self.microseconds.value_at_quantile(at));
        let rate = (self.greedy_rate).map_or("closed".into(), |rate| format!("{:.0}", rate / 1e6));
        let times = times.map(|time| format!("{:.2}", time as f64 / 1e3));
        times.into_iter().chain([rate])
    }
}
