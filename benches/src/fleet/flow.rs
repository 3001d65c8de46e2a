//! One flow, on a thread and a link of its own.
//!
//! Request `n` is due `n / rate` after the start, whatever became of the others, and its latency counts
//! from then. So a stall shows in every request that it held up, sent or not.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hdrhistogram::Histogram;
use rdmux_protocol::resp::{ReplyScanner, encode_command};
use rdmux_transport::{Event, Reactor, Status, StreamId};
use rustix::event::{PollFd, PollFlags, poll};

use super::messages::{Latency, Sample, Summary};
use super::scenario::{Command, Flow};

/// How many requests may await replies, and how many bytes may wait to be written.
const WINDOW: u64 = 1024;
const MAX_UNWRITTEN: usize = 256 << 10;

/// How long after its end a flow goes on catching up.
const GRACE: Duration = Duration::from_secs(5);

/// How long the server has to take the login and the first value.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub(super) struct Runner<'a> {
    flow: &'a Flow,
    reactor: Reactor,
    stream: StreamId,
    events: Vec<Event>,
    /// Each command's cumulative weight in the mix, and its request.
    requests: Vec<(u64, Vec<u8>)>,
    unwritten: Vec<u8>,
    scanner: ReplyScanner,
    scratch: Vec<u8>,
    /// The bytes of the replies, and of the requests that they answer, since the last sample. A request counts only
    /// once it is answered, since until then it may still be in one of this host's buffers.
    bytes: u64,
    errors: u64,
    first_error: Option<String>,
}

impl<'a> Runner<'a> {
    /// Connects, logs in, and stores the value. Its two keys expire soon after the flow ends.
    pub(super) fn prepare(flow: &'a Flow) -> Result<Self> {
        let (config, mut reactor) = (flow.config()?, Reactor::new()?);
        let stream = reactor.connect(&config.address, &config.link_options(), 0);
        let key = format!("rdmux-bench:{}", flow.name);
        let (counter, life) = (
            format!("{key}:count"),
            (flow.end() as u64 + 600).to_string(),
        );
        let value = vec![b'x'; flow.value_size];
        let encode = |words: &[&[u8]]| {
            let mut request = Vec::new();
            encode_command(words, &mut request);
            request
        };
        let set = |key: &str, value: &[u8]| {
            encode(&[b"SET", key.as_bytes(), value, b"EX", life.as_bytes()])
        };
        let (mut greeting, mut requests, mut weights) = (Vec::new(), Vec::new(), 0);
        if let Some(password) = &config.password {
            let user = config.user.as_deref().unwrap_or("default");
            greeting.push(encode(&[b"AUTH", user.as_bytes(), password.as_bytes()]));
        }
        greeting.push(match config.database {
            0 => encode(&[b"PING"]),
            database => encode(&[b"SELECT", database.to_string().as_bytes()]),
        });
        for (command, &weight) in &flow.mix {
            let (request, groundwork) = match command {
                Command::Get => (encode(&[b"GET", key.as_bytes()]), Some(set(&key, &value))),
                Command::Set => (set(&key, &value), None),
                Command::Incr => (
                    encode(&[b"INCR", counter.as_bytes()]),
                    Some(set(&counter, b"0")),
                ),
                Command::Ping => (encode(&[b"PING"]), None),
            };
            weights += u64::from(weight);
            requests.push((weights, request));
            greeting.extend(groundwork);
        }

        let mut runner = Self {
            flow,
            reactor,
            stream,
            events: Vec::new(),
            requests,
            unwritten: Vec::new(),
            scanner: ReplyScanner::new(0),
            scratch: vec![0; 64 << 10],
            bytes: 0,
            errors: 0,
            first_error: None,
        };
        let deadline = Instant::now() + PREPARE_TIMEOUT;
        for request in greeting {
            runner.unwritten = request;
            while runner
                .exchange()
                .with_context(|| format!("cannot use {}", config.address))?
                == 0
            {
                ensure!(
                    Instant::now() < deadline,
                    "{} does not answer",
                    config.address
                );
                runner.wait(deadline)?;
            }
            if let Some(error) = &runner.first_error {
                bail!(
                    "{} says: {}",
                    config.address,
                    error.split(", with args").next().unwrap_or_default()
                );
            }
        }
        Ok(runner)
    }

    /// `origin` is the scenario's start.
    pub(super) fn run(
        mut self,
        origin: Instant,
        interval: f64,
        is_cancelled: &AtomicBool,
        mut report: impl FnMut(Sample),
    ) -> Summary {
        // The default lets each wake-up come 50 µs late, which would count as latency.
        let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1));
        let flow = self.flow;
        let at = |seconds: f64| origin + Duration::from_secs_f64(seconds);
        let due = |number: u64| at(flow.start + number as f64 / flow.rate);
        let (total, end) = (flow.requests(), at(flow.end()));
        let histogram = || Histogram::<u64>::new(3).expect("three digits are allowed");
        let (mut recent, mut overall, mut rng) =
            (histogram(), histogram(), fastrand::Rng::with_seed(1));
        let (mut summary, mut index) =
            (Summary::default(), (flow.start / interval + 1e-9) as usize);
        let (mut sent, mut answered, mut now) = (0, 0, Instant::now());
        let mut lengths = VecDeque::new();
        self.bytes = 0;
        let has_room = |runner: &Self, sent: u64, answered: u64| {
            sent < total.min(answered + WINDOW) && runner.unwritten.len() < MAX_UNWRITTEN
        };
        loop {
            while has_room(&self, sent, answered) && due(sent) <= now {
                let choice = rng.u64(..self.requests[self.requests.len() - 1].0);
                let chosen = self.requests.partition_point(|&(bound, _)| bound <= choice);
                self.unwritten.extend_from_slice(&self.requests[chosen].1);
                lengths.push_back(self.requests[chosen].1.len() as u64);
                sent += 1;
            }
            let replies = self.exchange().and_then(|replies| {
                ensure!(
                    replies <= sent - answered,
                    "the server sent a reply to no request"
                );
                Ok(replies)
            });
            let replies = replies.unwrap_or_else(|error| {
                summary.failure = Some(format!("{error:#}"));
                0
            });
            now = Instant::now();

            let is_over = answered + replies == total
                || now > end + GRACE
                || summary.failure.is_some()
                || is_cancelled.load(Ordering::Relaxed);
            let mut close_interval =
                |recent: &mut Histogram<u64>, bytes: &mut u64, index: &mut usize, oldest: u64| {
                    let replies = recent.len();
                    let overdue = at((*index + 1) as f64 * interval)
                        .min(now)
                        .checked_duration_since(due(oldest));
                    if let (0, true, Some(age)) = (replies, oldest < total, overdue) {
                        let _ = recent.record(age.as_micros() as u64);
                    }
                    let latency = Latency::of(recent);
                    report(Sample {
                        index: *index,
                        replies,
                        bytes: std::mem::take(bytes),
                        latency,
                    });
                    recent.reset();
                    *index += 1;
                };
            while now >= at((index + 1) as f64 * interval) {
                close_interval(&mut recent, &mut self.bytes, &mut index, answered);
            }
            for number in answered..answered + replies {
                let latency = now.saturating_duration_since(due(number)).as_micros() as u64;
                // The histograms grow to fit any value, so recording cannot fail.
                let _ = (recent.record(latency), overall.record(latency));
            }
            self.bytes += lengths.drain(..replies as usize).sum::<u64>();
            answered += replies;
            summary.replies_in_time += if now <= end { replies } else { 0 };
            if is_over {
                close_interval(&mut recent, &mut self.bytes, &mut index, answered);
                break;
            }

            let deadlines = [
                has_room(&self, sent, answered).then(|| due(sent)),
                Some(at((index + 1) as f64 * interval)),
                Some(now + GRACE / 10),
            ];
            if let Err(error) = self.wait(deadlines.into_iter().flatten().min().unwrap_or(now)) {
                summary.failure = Some(error.to_string());
            }
            now = Instant::now();
        }

        let were_due =
            (now.saturating_duration_since(at(flow.start)).as_secs_f64() * flow.rate).ceil() as u64;
        summary.unanswered = were_due.min(total).saturating_sub(answered);
        let step = summary.unanswered.div_ceil(10_000).max(1);
        for number in (answered..answered + summary.unanswered).step_by(step as usize) {
            let _ = overall.record_n(
                now.saturating_duration_since(due(number)).as_micros() as u64,
                step,
            );
        }
        (summary.latency, summary.error_replies) = (Latency::of(&overall), self.errors);
        summary.failure = summary.failure.or(self
            .first_error
            .take()
            .map(|error| format!("the server said: {error}")));
        if let Some(tcp) = self.reactor.overflow_address(self.stream) {
            summary.failure.get_or_insert(format!(
                "it went by {tcp}, since Valkey has no room for its RDMA link. Raise Valkey's limit on locked \
                 memory, and declare that by ending the target with ?valkey_memlock=unlimited"
            ));
        }
        if summary.unanswered > 0 {
            let unanswered = summary.unanswered;
            let message = || format!("{unanswered} requests had no reply {GRACE:?} after its end");
            summary.failure.get_or_insert_with(message);
        }
        self.close();
        summary
    }

    /// Writes and reads what it can, and returns how many replies have ended.
    fn exchange(&mut self) -> Result<u64> {
        if let Status::Failed(error) = self.reactor.status(self.stream) {
            bail!(error.clone());
        }
        let (mut stream, mut written) = (self.reactor.stream(self.stream), 0);
        // If the link has ended, the read says why.
        while written < self.unwritten.len()
            && let Ok(count) = stream.write(&self.unwritten[written..])
        {
            written += count;
        }
        self.unwritten.drain(..written);
        let mut replies = 0;
        loop {
            let mut bytes = match stream.read(&mut self.scratch) {
                Ok(count @ 1..) => &self.scratch[..count],
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(replies),
                // Return the replies that have come. The next read meets the end of the stream again.
                _ if replies > 0 => return Ok(replies),
                Ok(_) => bail!("the server closed the connection"),
                Err(error) => return Err(error.into()),
            };
            self.bytes += bytes.len() as u64;
            while !bytes.is_empty() {
                let is_error = self.scanner.is_between_replies() && bytes[0] == b'-';
                let end = self.scanner.scan(bytes)?;
                let piece;
                (piece, bytes) = bytes.split_at(end.unwrap_or(bytes.len()));
                replies += u64::from(end.is_some());
                if is_error {
                    self.errors += 1;
                    self.first_error.get_or_insert_with(|| {
                        String::from_utf8_lossy(&piece[1..piece.len().min(200)])
                            .trim()
                            .into()
                    });
                }
            }
        }
    }

    /// The reactor's own wait is in whole milliseconds, which is too coarse to pace by.
    fn wait(&mut self, deadline: Instant) -> Result<()> {
        let until = self
            .reactor
            .park()
            .map_or(deadline, |timer| timer.min(deadline));
        let timeout = until.saturating_duration_since(Instant::now()).try_into()?;
        // An interruption only ends the wait early.
        let _ = poll(
            &mut [PollFd::new(&self.reactor, PollFlags::IN)],
            Some(&timeout),
        );
        Ok(self.reactor.poll(&mut self.events, Some(Duration::ZERO))?)
    }

    fn close(&mut self) {
        self.reactor.close(self.stream);
        let deadline = Instant::now() + Duration::from_secs(1);
        while !self.reactor.is_empty() && Instant::now() < deadline && self.wait(deadline).is_ok() {
        }
    }
}

impl Latency {
    fn of(histogram: &Histogram<u64>) -> Option<Self> {
        (!histogram.is_empty()).then(|| Self {
            p50_us: histogram.value_at_quantile(0.5),
            p99_us: histogram.value_at_quantile(0.99),
            max_us: histogram.max(),
        })
    }
}
