//! A thread that asks one route how it is.
//!
//! It waits for an answer as long as the link lives. A stalled server is stalled on every route, so
//! silence is no reason to leave one.

use std::thread;
use std::time::Duration;

use rdmux_client::{Connection, Error, Resp3Frame, RingSize, TransportError};

use super::fallback::Answer;
use super::{Routes, Upstream};
use crate::admission::PasswordCheck;

pub(super) const INTERVAL: Duration = Duration::from_secs(1);

/// A stalled Valkey keeps each request to connect, and pins memory for them all when it wakes. So
/// the pause after a timeout doubles, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

#[derive(Debug)]
struct Probe<'a> {
    routes: &'a Routes,
    upstream: &'a Upstream,
    connection: Option<Connection>,
    /// What was logged last, other than a failure to connect.
    complaint: Option<String>,
}

pub(super) fn run(routes: &Routes, index: usize) {
    let mut probe = Probe {
        routes,
        upstream: &routes.settings.upstreams[index],
        connection: None,
        complaint: None,
    };
    // The first link is as large as a client's, to show at once whether that can be had.
    let (mut ring_size, mut pause) = (routes.settings.link.ring_size, INTERVAL);
    loop {
        let result = probe.ask(ring_size);
        pause = match result {
            Err(Error::Connect(TransportError::TimedOut(_))) => LONGEST_PAUSE.min(2 * pause),
            _ => INTERVAL,
        };
        let answer = result.inspect_err(|error| probe.report(error)).ok();
        let is_first = std::mem::replace(&mut ring_size, RingSize::MIN) != RingSize::MIN;
        if answer.is_none() || is_first {
            probe.connection = None;
        }
        routes.handle_probe(index, answer);
        if !routes.settings.has_probes() {
            return;
        }
        // A second answer is what tells two servers from a restart, so it comes soon.
        thread::sleep(if is_first { pause / 10 } else { pause });
    }
}

impl Probe<'_> {
    fn ask(&mut self, ring_size: RingSize) -> Result<Answer, Error> {
        let settings = &self.routes.settings;
        let connection = match &mut self.connection {
            Some(connection) => connection,
            empty => {
                let mut config = settings.control_config(&self.upstream.address);
                config.link.ring_size = ring_size;
                let connection = empty.insert(Connection::open(config)?);
                self.upstream.report_success();
                connection
            }
        };
        let mut answer = Answer {
            run_id: None,
            is_serving: true,
        };
        if !settings.has_probes() {
            return Ok(answer);
        }
        match connection.call(["PING"]) {
            Err(Error::Server(refusal)) if is_from_server(&refusal) => {
                answer.is_serving = refusal.starts_with("NOAUTH") || refusal.starts_with("NOPERM");
            }
            result => drop(result?),
        }
        let mut complaint = None;
        if settings.upstreams.len() > 1 {
            match connection.call(["INFO", "server"]) {
                Err(Error::Server(refusal)) => {
                    complaint = answer.is_serving.then(|| {
                        format!(
                            "rdmux will not fall back, since it cannot ask which server {} \
                             reaches: {refusal}. Give a --control-login that may run INFO",
                            self.upstream.address
                        )
                    });
                }
                info => answer.run_id = info_field(info?.as_str(), "run_id").map(Into::into),
            }
        }
        self.complain(complaint);
        Ok(answer)
    }

    fn report(&mut self, error: &Error) {
        let address = &self.upstream.address;
        let complaint = match error {
            Error::Connect(error) => return drop(self.upstream.report_failure(error)),
            Error::Setup(reason) => format!(
                "{address} refused the --control-login: {reason} Correct the file, and restart"
            ),
            error => format!("{address} failed a probe: {error}"),
        };
        self.complain(Some(complaint));
    }

    fn complain(&mut self, complaint: Option<String>) {
        if let Some(message) = complaint.as_ref().filter(|_| complaint != self.complaint) {
            self.upstream.note_error(message);
            tracing::error!("{message}");
        }
        self.complaint = complaint;
    }
}

/// Whether an error shows that the route works, unlike a gateway's or a refusal of the link.
fn is_from_server(refusal: &str) -> bool {
    PasswordCheck::of(format!("-{refusal}").as_bytes()) != PasswordCheck::Unclear
}

/// A value in the reply to `INFO`.
pub(crate) fn info_field<'a>(info: Option<&'a str>, name: &str) -> Option<&'a str> {
    (info?.lines()).find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}
