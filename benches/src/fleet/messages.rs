//! What a controller and an agent say to each other: a line of JSON at a time, over TCP.
//!
//! The controller says `Hello`, `Prepare`, `Start` and `Finish`, and waits for an answer to each. After
//! `Start` the agent sends its results as they come, so that those up to its death are not lost.

use std::io::{BufRead, Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rdmux_diagnose::counters::Reading;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::scenario::Flow;

pub(super) const VERSION: u32 = 1;

const MAX_LINE: u64 = 1 << 20;

/// A running agent sends a message at least once in each `HEARTBEAT`. The controller gives up on it after `SILENCE`.
pub(super) const HEARTBEAT: Duration = Duration::from_millis(500);
pub(super) const SILENCE: Duration = Duration::from_secs(10);

/// It has no `Debug`, since it holds the token.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Hello {
        version: u32,
        token: Option<String>,
    },
    Prepare {
        flows: Vec<Flow>,
        interval: f64,
    },
    /// The hosts' clocks may differ, so the start is given as a delay and not as a time.
    Start {
        after: Duration,
        /// Of the whole scenario.
        length: Duration,
    },
    /// Every host's flows have ended, so the counters are final.
    Finish,
}

/// A flow is known by its place in `Prepare`.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum News {
    Welcome,
    Refused(String),
    /// Each flow is connected, or has ended.
    Prepared,
    Sample(usize, Sample),
    Ended(usize, Summary),
    /// How far the host's counters have risen since the start. It is the heartbeat too.
    Counters(Vec<Reading>),
    Done,
}

/// The replies that came in one interval. Latency counts from when a request was due. If none came, it is
/// the age of the oldest request that is overdue.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Sample {
    pub(super) index: usize,
    pub(super) replies: u64,
    pub(super) bytes: u64,
    pub(super) latency: Option<Latency>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Latency {
    pub(super) p50_us: u64,
    pub(super) p99_us: u64,
    pub(super) max_us: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Summary {
    /// The replies that came before the flow's end.
    pub(super) replies_in_time: u64,
    pub(super) error_replies: u64,
    /// Requests that were due and got no reply. Each counts in the latency with its age at the end.
    pub(super) unanswered: u64,
    pub(super) latency: Option<Latency>,
    pub(super) failure: Option<String>,
}

pub(super) fn send(mut stream: impl Write, message: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(stream.write_all(&line)?)
}

pub(super) fn receive<T: DeserializeOwned>(stream: &mut impl BufRead) -> Result<T> {
    let mut line = Vec::new();
    match stream.take(MAX_LINE).read_until(b'\n', &mut line) {
        Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
            anyhow::bail!("it has stopped answering")
        }
        result => ensure!(result? > 0, "it closed the connection"),
    }
    // The parser's message could repeat a token.
    serde_json::from_slice(&line)
        .ok()
        .context("it does not speak this rdmux-bench's protocol")
}

pub(super) fn read_token(path: Option<&Path>) -> Result<Option<String>> {
    let read = |path: &Path| {
        let bytes =
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let token = rdmux_diagnose::units::decode_text(&bytes).trim().to_owned();
        ensure!(
            !token.is_empty(),
            "{} is empty. Fill it: openssl rand -hex 16",
            path.display()
        );
        Ok(token)
    };
    path.map(read).transpose()
}
