//! Trying a server.

use std::time::{Duration, Instant, SystemTime};

use rdmux_client::{Config, Connection, Error, Resp3Frame, TransportError};
use rdmux_diagnose::Finding;
use rdmux_transport::{Address, Reactor, Status};

use super::{certificates, fitness, memory, transfer, valkey};
use crate::discovery::{self, info_field};
use crate::settings::{Discovery, Settings};
use crate::upstream::has_rings;

pub(super) const NO_PASSWORD: &str = "the server demands no password";

const PINGS: usize = 51;

/// Before this version, Valkey crashes or hangs on RDMA if it has I/O threads.
const FIXED_VALKEY: [u32; 3] = [9, 1, 2];

/// Returns the server's `run_id`, if it got that far.
pub(super) fn check(
    config: Config,
    settings: &Settings,
    findings: &mut Vec<Finding>,
) -> Option<String> {
    let address = config.address.clone();
    // Each link that ends leaks in Valkey, so that gets only the one that is queried.
    let early = matches!(address, Address::Rdma(_)).then(|| Connection::open(&config));
    let budget = valkey::budget(&address);
    let opened = match (&early, &budget) {
        (Some(Err(Error::Connect(error))), _) => Err(error.clone().into()),
        (Some(_), Some(budget)) => Ok((Some(budget.grant), None)),
        _ => open(&config),
    };
    let (window, expires_at) = match opened {
        Ok(found) => found,
        Err(error) => {
            findings.push(explain_failure(&config, &error));
            return None;
        }
    };
    let overflow = early
        .iter()
        .flatten()
        .find_map(Connection::overflow_address);
    findings.push(match &overflow {
        None => Finding::ok(
            "connect",
            format!("reached {address} over {}", address.transport()),
        ),
        Some(tcp) => valkey::explain_overflow(&address, tcp),
    });
    findings.extend(expires_at.map(|time| certificates::judge("the server's certificate", time)));
    if let Some(window) = window.filter(|_| overflow.is_none()) {
        let peer = if budget.is_some() {
            "Valkey"
        } else {
            "an rdmux gateway"
        };
        findings.push(Finding::ok(
            "window",
            format!("{peer} grants {} KiB at a time", window >> 10),
        ));
        findings
            .extend((address.is_rdma() && budget.is_none()).then(|| memory::for_gateway(settings)));
    }
    let connection = early.unwrap_or_else(|| Connection::open(&config));
    let info = (connection.and_then(|it| query(it, settings, budget.is_some(), findings)))
        .unwrap_or_else(|error| {
            findings.push(explain_refusal(&config, &error));
            None
        });
    findings.extend(
        budget
            .iter()
            .flat_map(|it| valkey::check(it, info.as_deref())),
    );
    info_field(info.as_deref(), "run_id").map(Into::into)
}

/// Opens a stream and closes it. Returns its ring's window, and when the server's certificate expires.
fn open(config: &Config) -> anyhow::Result<(Option<u32>, Option<SystemTime>)> {
    let (mut reactor, mut events) = (Reactor::new()?, Vec::new());
    let stream = reactor.connect(&config.address, &config.link_options(), 0);
    while reactor.status(stream) == Status::Connecting {
        reactor.poll(&mut events, None)?;
    }
    if let Status::Failed(error) = reactor.status(stream) {
        return Err(error.clone().into());
    }
    let expires_at = reactor.peer_expires_at(stream);
    // A close waits for the negotiation, after which a gateway grants its real windows.
    reactor.shutdown(stream);
    let mut ring = reactor.inspect(stream);
    let deadline = Instant::now() + config.link.connect_timeout;
    while ring.is_some() && Instant::now() < deadline && !has_ended(&mut reactor, stream) {
        reactor.poll(&mut events, Some(Duration::from_millis(10)))?;
        ring = reactor.inspect(stream);
    }
    Ok((ring.map(|it| it.window), expires_at))
}

fn has_ended(reactor: &mut Reactor, stream: rdmux_transport::StreamId) -> bool {
    let read = std::io::Read::read(&mut reactor.stream(stream), &mut [0; 1024]);
    !read.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
}

fn explain_failure(config: &Config, error: &anyhow::Error) -> Finding {
    use TransportError::*;
    // Each of the transport's messages is a cause and then its cure.
    let text = error.to_string();
    let (cause, cure) = text
        .split_once(". ")
        .unwrap_or((&text, "Check the address and the server"));
    let message = format!("cannot connect to {}: {cause}", config.address);
    if cause.contains("first large packet") {
        return transfer::explain_loss(error);
    } else if let (
        Address::Rdma(place),
        Some(error @ (NothingListening(_) | TimedOut(_) | Refused)),
    ) = (&config.address, error.downcast_ref())
    {
        let mut by_tcp = config.clone();
        by_tcp.address = Address::Tcp(place.clone());
        if *error != Refused && open(&by_tcp).is_ok() {
            let (host, port) = (&place.host, place.port);
            return Finding::ok("connect", format!("{message}. It answers TCP there, but not RDMA")).fail(format!(
                "With a Valkey built with BUILD_RDMA=yes: valkey-server --rdma-bind {host} --rdma-port {port}\n\
                 Or beside any Redis: rdmux gateway --listen rdma://{place} --upstream :{port}"
            ));
        }
    }
    Finding::ok("connect", message).fail(cure)
}

/// Returns the server's reply to `INFO server`, if it got that far.
fn query(
    mut connection: Connection,
    settings: &Settings,
    is_valkey_rdma: bool,
    findings: &mut Vec<Finding>,
) -> Result<Option<String>, Error> {
    let config = &connection.config().clone();
    let route = connection
        .overflow_address()
        .unwrap_or(config.address.clone());
    let expects_sentinel = matches!(settings.discovery, Some(Discovery::Sentinel(_)))
        && (settings.upstreams.iter()).any(|it| it.address == config.address);
    if has_rings(&route) {
        // The loss of a large request points to the path only if a small one is answered.
        match connection.call(["PING"]) {
            Ok(_) | Err(Error::Server(_)) => {}
            Err(error) => return Err(error),
        }
        match transfer::check(&mut connection) {
            Ok(finding) => findings.push(finding),
            Err(finding) => {
                findings.push(finding);
                return Ok(None);
            }
        }
    }
    let mut times = Vec::new();
    for _ in 0..PINGS {
        let start = Instant::now();
        connection.call(["PING"])?;
        times.push(start.elapsed());
    }
    times.sort();
    findings.push(Finding::ok(
        "login",
        match (&config.user, &config.password) {
            (None, None) => NO_PASSWORD.into(),
            (user, _) => format!("accepted as {}", user.as_deref().unwrap_or("default")),
        },
    ));
    let (median, transport) = (times[PINGS / 2].as_micros(), route.transport());
    let message = format!("{median} µs over {transport}, the median of {PINGS} PINGs");
    findings.push(Finding::ok("round-trip", message));

    let info = match connection.call(["INFO", "server"]) {
        Err(Error::Server(refusal)) if expects_sentinel => {
            let cure = "Use a login that may run INFO: ACL SETUSER NAME +info";
            findings.push(Finding::ok("version", refusal).warn(cure));
            return Ok(None);
        }
        Err(Error::Server(refusal)) => {
            findings.push(explain_no_info(&refusal));
            findings.extend(fitness::check(connection, settings));
            return Ok(None);
        }
        info => info?,
    };
    let field = |name| info_field(info.as_str(), name);
    let (product, version) = match field("valkey_version") {
        Some(version) => ("Valkey", version),
        None => (
            "Redis",
            field("redis_version").unwrap_or("of no known version"),
        ),
    };
    let mut finding = Finding::ok("version", format!("{product} {version}"));
    if is_valkey_rdma {
        let threads = connection.call(["CONFIG", "GET", "io-threads"]).ok();
        let threads = discovery::field(threads.as_ref(), "io-threads");
        let threads = threads.and_then(|it| it.as_str()?.parse().ok());
        finding = judge_threads(finding, version, threads);
    }
    findings.push(finding);
    match field("redis_mode").or(field("server_mode")) {
        _ if expects_sentinel => {}
        Some("sentinel") => {
            let message = format!("{} is a sentinel, which holds no data", config.address);
            let cure = "To follow its primary, add: --sentinel NAME";
            findings.push(Finding::ok("role", message).warn(cure));
        }
        _ => findings.extend(fitness::check(connection, settings)),
    }
    Ok(info.as_str().map(Into::into))
}

fn explain_no_info(refusal: &str) -> Finding {
    let message = format!(
        "the server refuses INFO: {}. rdmux reads its run_id on each new link to tell servers apart. \
         Without it, clients are closed when the route changes, and share links only if they may run CLIENT INFO",
        refusal.trim_end_matches(['.', ' '])
    );
    Finding::ok("version", message)
        .warn("Let the control login and each client's user run it: ACL SETUSER NAME +info")
}

/// `threads` is `None` if the server would not say.
fn judge_threads(mut finding: Finding, version: &str, threads: Option<u32>) -> Finding {
    let numbers = version
        .split(['.', '-'])
        .map_while(|part| part.parse::<u32>().ok());
    if numbers.ge(FIXED_VALKEY) || threads == Some(1) {
        return finding;
    }
    finding.message += " crashes or hangs on RDMA with I/O threads";
    finding.message += &threads.map_or(", if it has them".into(), |n| format!(", and it has {n}"));
    finding.warn("Upgrade to 9.1.2 or later, or start it with: --io-threads 1")
}

fn explain_refusal(config: &Config, error: &Error) -> Finding {
    const HOW: &str = "REDISCLI_AUTH=PASSWORD rdmux doctor URL, or --control-login FILE";
    let text = error.to_string();
    match error {
        Error::Setup(reason) if config.password.is_some() => {
            Finding::ok("login", format!("the server refused the login: {reason}")).fail(format!(
                "Give the user and password that the server has, or none: {HOW}"
            ))
        }
        Error::Server(reason) if reason.starts_with("NOAUTH") => {
            Finding::ok("login", "the server demands a password, and none was given").warn(format!(
                "Clients log in for themselves. To check a login and the version: {HOW}"
            ))
        }
        Error::Server(_) => Finding::ok("server", format!("it answers PING with: {text}"))
            .fail("Do as it says, or see the server's log"),
        _ if config.address.is_encrypted() && text.contains("certificate") => {
            let (cause, cure) = text
                .split_once(". ")
                .unwrap_or((&text, "See the server's log"));
            Finding::ok("certificate", cause).fail(cure)
        }
        _ if speaks_tls(config) => {
            Finding::ok("server", format!("{} is a TLS port", config.address)).fail(format!(
                "Use {}",
                Address::Tls(Box::new(config.address.clone()))
            ))
        }
        _ => Finding::ok("server", text).fail(
            "Check that this is a Redis or Valkey port, and see the server's log. A proxy or gateway closes \
             clients while its own server is down, and `rdmux status` on its host says why",
        ),
    }
}

/// Whether a plain address's port answers a TLS handshake, if only with a certificate that is not trusted.
fn speaks_tls(plain: &Config) -> bool {
    let mut config = plain.clone();
    config.address = Address::Tls(Box::new(plain.address.clone()));
    !plain.address.is_encrypted()
        && open(&config)
            .err()
            .is_none_or(|it| it.to_string().contains("server's certificate"))
}

#[cfg(test)]
mod tests {
    use rdmux_diagnose::Level;

    use super::*;

    #[test]
    fn only_an_old_valkey_that_may_have_threads_is_warned_of() {
        for (version, threads, level) in [
            ("9.1.1", Some(4), Level::Warning),
            ("8.1.10", None, Level::Warning),
            ("9.1.1", Some(1), Level::Ok),
            ("9.1.2", Some(4), Level::Ok),
            ("10.0.0", Some(4), Level::Ok),
        ] {
            let finding = judge_threads(Finding::ok("version", ""), version, threads);
            assert_eq!(finding.level, level, "{version}");
        }
    }
}
