//! A thread that checks whether one route is up.
//!
//! It waits for an answer as long as the link lives. A stalled server is stalled on every route, so
//! silence alone is no reason to leave one.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rdmux_client::{Connection, Error, Resp3Frame, RingSize, TransportError};
use rdmux_engine::PasswordCheck;
use rdmux_transport::Usage;

use super::dedup::ErrorDedup;
use crate::routes::{Answer, Routes};
use crate::settings::{PROBE_INTERVAL, Settings, Upstreams};
use crate::upstream::Upstream;

/// A stalled Valkey keeps each request to connect, and locks memory for them all when it wakes. So the pause after a
/// timeout doubles, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

/// An RDMA device stops resending a lost packet within this time, and fails the link.
const RETRANSMIT_LIMIT: Duration = Duration::from_secs(15);

#[derive(Debug, Default)]
struct Probe {
    connection: Option<Connection>,
    errors: ErrorDedup,
}

pub(super) fn run(routes: &Routes, upstreams: &Upstreams, index: usize) {
    let (mut probe, mut is_first, mut pause) = (Probe::default(), true, PROBE_INTERVAL);
    while let Some(settings) = routes.settings_with(upstreams) {
        let upstream = match settings.discovery {
            Some(_) => routes.await_location(),
            None => Arc::clone(&upstreams[index]),
        };
        let result = probe.ask(&upstream, &settings, is_first);
        pause = match result {
            Err(Error::Connect(TransportError::TimedOut(_))) => LONGEST_PAUSE.min(2 * pause),
            _ => PROBE_INTERVAL,
        };
        let answer =
            result.inspect_err(|error| probe.errors.report(&upstream, "cannot probe", error));
        if answer.is_err() || is_first {
            probe.connection = None;
        }
        routes.handle_probe(upstreams, index, answer.ok());
        if !settings.has_probes() {
            return;
        }
        // The second probe comes soon, since only a second answer tells two servers from one that has restarted.
        thread::sleep(if std::mem::take(&mut is_first) {
            pause / 10
        } else {
            pause
        });
    }
}

impl Probe {
    fn ask(
        &mut self,
        upstream: &Arc<Upstream>,
        settings: &Settings,
        is_first: bool,
    ) -> Result<Answer, Error> {
        self.connection
            .take_if(|open| open.config().address != upstream.address);
        let mut answer = Answer {
            run_id: None,
            is_serving: true,
        };
        let connection = match &mut self.connection {
            Some(connection) => connection,
            empty => {
                let mut config = settings.control_config(&upstream.address);
                // The first link has the rings that a client's would, so that too low a limit on locked memory shows at
                // start-up.
                if !is_first {
                    config.link.ring_size = RingSize::MIN;
                }
                // Only a link by RDMA shows whether to fall back from it. For the metrics, any route will do.
                config.link.claimant.usage = match (is_first, settings.has_fallback()) {
                    (true, _) => Usage::Trial,
                    (false, true) => Usage::Dedicated,
                    (false, false) => Usage::Optional,
                };
                // A primary that hangs is replaced, and the probe must then move on.
                config.reply_timeout = settings
                    .discovery
                    .as_ref()
                    .map(|_| config.link.connect_timeout);
                let mut connection = match Connection::open(config) {
                    // A server is there, and a link could not be spared to look closer.
                    Err(Error::Connect(TransportError::NoRoom(_) | TransportError::Login(_))) => {
                        if is_first {
                            tracing::info!(
                                "{} will be connected to when a client needs it",
                                upstream.address
                            );
                        }
                        return Ok(answer);
                    }
                    connection => connection?,
                };
                if upstream.address.is_rdma() {
                    try_full_packets(&mut connection)?;
                }
                let connection = empty.insert(connection);
                upstream.report_success(connection.overflow_address().as_ref());
                connection
            }
        };
        // In TLS 1.3 a server refuses a client's certificate after the handshake, so only a request shows that.
        if !settings.has_probes() && !settings.take_over && !upstream.address.is_encrypted() {
            return Ok(answer);
        }
        match connection.call(["PING"]) {
            Err(Error::Server(refusal)) if is_from_server(&refusal) => {
                answer.is_serving = refusal.starts_with("NOAUTH") || refusal.starts_with("NOPERM");
            }
            result => drop(result?),
        }
        if settings.has_fallback() && answer.is_serving {
            match connection.call(["INFO", "server"]) {
                Err(error @ Error::Server(_)) => {
                    let failing = "will not fall back, since INFO does not give the run_id of";
                    self.errors.report(upstream, failing, &error);
                    // The login file may since have been given a user who may ask.
                    let now = settings.control_config(&upstream.address);
                    self.connection.take_if(|open| {
                        (&open.config().user, &open.config().password) != (&now.user, &now.password)
                    });
                    return Ok(answer);
                }
                info => answer.run_id = info_field(info?.as_str(), "run_id").map(Into::into),
            }
        }
        self.errors.clear(upstream);
        Ok(answer)
    }
}

/// Sends packets of the largest size, which a path with too small an MTU drops. The link's error then says so.
/// A server takes a request of this size without a login, if only to refuse it.
pub(crate) fn try_full_packets(connection: &mut Connection) -> Result<(), Error> {
    let timeout = connection.config().reply_timeout;
    connection.set_reply_timeout(timeout.map(|it| it.max(RETRANSMIT_LIMIT)));
    let result = connection.call([&b"ECHO"[..], &[b'.'; 8 << 10]]);
    connection.set_reply_timeout(timeout);
    match result {
        Ok(_) | Err(Error::Server(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Whether an error reply came from the server itself, and so shows that the route works. A gateway's own error does
/// not, nor does a refusal of the link.
pub(crate) fn is_from_server(refusal: &str) -> bool {
    PasswordCheck::of(format!("-{refusal}").as_bytes()) != PasswordCheck::Unclear
}

/// A value in the reply to `INFO`.
pub(crate) fn info_field<'a>(info: Option<&'a str>, name: &str) -> Option<&'a str> {
    (info?.lines()).find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}
