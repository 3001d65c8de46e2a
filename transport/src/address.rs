//! The URLs that name a listener or a server.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;

use crate::Error;

const DEFAULT_PORT: u16 = 6379;
const DEFAULT_HOST: &str = "127.0.0.1";

/// What fits in `sockaddr_un`, less the final zero.
const MAX_PATH: usize = 107;

/// Where to connect or listen, and by which transport.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Address {
    /// `tcp://host:port`, `redis://host:port` or bare `host:port`.
    Tcp(HostPort),
    /// `unix:///path`
    Unix(PathBuf),
    /// `shm:///path`: the ring over shared memory, set up through the Unix socket at that path.
    Shm(PathBuf),
    /// `rdma://host:port`: the ring over InfiniBand or RoCE.
    Rdma(HostPort),
    /// `urma://host:port`: the ring over UnifiedBus, set up through that TCP port. It is experimental.
    Urma(HostPort),
    /// TLS over another address: `rediss://host:port` for TCP, and otherwise its scheme and `+tls`, as in
    /// `rdma+tls://host:port`. Using it needs the `tls` feature.
    Tls(Box<Address>),
}

/// A host name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    /// A name or an address. IPv6 has no brackets here.
    pub host: String,
    /// The port.
    pub port: u16,
}

/// Why text is not an [`Address`]. The message never repeats what could be a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct AddressError(String);

impl Address {
    /// The scheme that names this transport: `tcp`, `unix`, `shm`, `rdma` or `urma`, with `+tls` after
    /// it if the address is encrypted.
    pub fn transport(&self) -> &'static str {
        match self {
            Self::Tcp(_) => "tcp",
            Self::Unix(_) => "unix",
            Self::Shm(_) => "shm",
            Self::Rdma(_) => "rdma",
            Self::Urma(_) => "urma",
            Self::Tls(_) => match self.carrier() {
                Self::Unix(_) => "unix+tls",
                Self::Shm(_) => "shm+tls",
                Self::Rdma(_) => "rdma+tls",
                Self::Urma(_) => "urma+tls",
                Self::Tcp(_) | Self::Tls(_) => "tcp+tls",
            },
        }
    }

    /// The address without its TLS, if it has any.
    pub fn carrier(&self) -> &Self {
        match self {
            Self::Tls(carrier) => carrier.carrier(),
            plain => plain,
        }
    }

    /// Whether its streams use TLS.
    pub fn is_encrypted(&self) -> bool {
        matches!(self, Self::Tls(_))
    }

    /// Whether it is `rdma://`, with or without TLS.
    pub fn is_rdma(&self) -> bool {
        matches!(self.carrier(), Self::Rdma(_))
    }

    /// The host and port, unless the address is a path.
    pub fn host_port(&self) -> Option<&HostPort> {
        match self {
            Self::Tcp(host_port) | Self::Rdma(host_port) | Self::Urma(host_port) => Some(host_port),
            Self::Unix(_) | Self::Shm(_) => None,
            Self::Tls(carrier) => carrier.host_port(),
        }
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("tcp", text));
        let scheme = scheme.to_ascii_lowercase();
        let encrypted = match scheme.as_str() {
            "rediss" | "valkeys" | "tls" => Some("tcp"),
            scheme => scheme.strip_suffix("+tls"),
        };
        let carrier = match encrypted.unwrap_or(&scheme) {
            "tcp" | "redis" | "valkey" => parse_host_port(rest).map(Self::Tcp),
            "rdma" => parse_host_port(rest).map(Self::Rdma),
            "urma" => parse_host_port(rest).map(Self::Urma),
            "unix" => parse_path(&scheme, rest).map(Self::Unix),
            "shm" => parse_path(&scheme, rest).map(Self::Shm),
            _ => invalid(
                "unknown scheme; use rdma://, urma://, shm://, tcp:// or unix://, or for TLS \
                 rediss://, rdma+tls:// or shm+tls://",
            ),
        }?;
        Ok(match encrypted {
            Some(_) => Self::Tls(Box::new(carrier)),
            None => carrier,
        })
    }
}

fn parse_host_port(text: &str) -> Result<HostPort, AddressError> {
    if text.starts_with('/') {
        return invalid("a path needs a scheme; write unix:///path or shm:///path");
    }
    if text.contains('@') {
        return invalid("an address holds no user or password; each client logs in for itself");
    }
    let text = text.strip_suffix('/').unwrap_or(text);
    if text.contains(['/', '?', '#']) {
        return invalid("an address holds no database or options; end it after the port");
    }
    let (host, port) = if let Some(bracketed) = text.strip_prefix('[') {
        match bracketed.split_once(']') {
            Some((host, "")) if is_ip(host) => (host, None),
            Some((host, rest)) if is_ip(host) && rest.starts_with(':') => (host, Some(&rest[1..])),
            _ => return invalid("write an IPv6 address as in [::1]:6379"),
        }
    } else {
        match text.split_once(':') {
            Some((_, port)) if port.contains(':') => {
                return invalid("put an IPv6 address in brackets, as in [::1]:6379");
            }
            Some(("", port)) => (DEFAULT_HOST, Some(port)),
            Some((host, port)) => (host, Some(port)),
            None if text.is_empty() => return invalid("the host is missing; write host:port"),
            None if text.bytes().all(|byte| byte.is_ascii_digit()) => (DEFAULT_HOST, Some(text)),
            None => (text, None),
        }
    };
    let is_name = |byte: u8| byte.is_ascii_alphanumeric() || b"-._:%".contains(&byte);
    if !host.bytes().all(is_name) {
        return invalid("the host is neither a name nor an IP address");
    }
    let Ok(port) = port.map_or(Ok(DEFAULT_PORT), str::parse) else {
        return invalid("the port must be a number from 0 to 65535");
    };
    let host = host.to_owned();
    Ok(HostPort { host, port })
}

/// An IPv4 address may be in brackets too, so that one template serves both kinds.
fn is_ip(host: &str) -> bool {
    without_zone(host).parse::<IpAddr>().is_ok()
}

/// Drops the `%eth0` that may follow an IPv6 address.
pub(crate) fn without_zone(host: &str) -> &str {
    host.split_once('%').map_or(host, |(address, _)| address)
}

fn parse_path(scheme: &str, path: &str) -> Result<PathBuf, AddressError> {
    if !path.starts_with('/') || path.contains('\0') {
        return invalid(format!(
            "the path must be absolute, as in {scheme}:///run/rdmux.sock"
        ));
    }
    if path.contains('?') {
        return invalid("an address holds no options; end it after the path");
    }
    if path.len() > MAX_PATH {
        return invalid(format!(
            "a socket's path holds at most {MAX_PATH} bytes; choose a shorter one"
        ));
    }
    Ok(path.into())
}

fn invalid<T>(reason: impl Into<String>) -> Result<T, AddressError> {
    Err(AddressError(reason.into()))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.transport() {
            "tcp+tls" => f.write_str("rediss://")?,
            scheme => write!(f, "{scheme}://")?,
        }
        match self.carrier() {
            Self::Unix(path) | Self::Shm(path) => path.display().fmt(f),
            other => other.host_port().map_or(Ok(()), |place| place.fmt(f)),
        }
    }
}

impl HostPort {
    /// The socket address, if the host needs no lookup.
    pub(crate) fn literal(&self) -> Option<SocketAddr> {
        let ip: IpAddr = self.host.parse().ok()?;
        Some(SocketAddr::new(ip, self.port))
    }

    /// Looks the host up, blocking. On success there is at least one address.
    pub fn resolve(&self) -> Result<Vec<SocketAddr>, Error> {
        let unresolved = |reason: String| Error::Unresolved {
            host: self.host.clone(),
            reason,
        };
        let found = (self.host.as_str(), self.port).to_socket_addrs();
        let found: Vec<_> = found.map_err(|e| unresolved(e.to_string()))?.collect();
        match found.is_empty() {
            true => Err(unresolved("it has no address".into())),
            false => Ok(found),
        }
    }
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        Self {
            host: address.ip().to_string(),
            port: address.port(),
        }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_has_one_meaning() {
        for (text, meaning) in [
            ("rdma://db-1.example:7000", "rdma://db-1.example:7000"),
            ("RDMA://192.0.2.1", "rdma://192.0.2.1:6379"),
            ("rdma://[2001:db8::1]", "rdma://[2001:db8::1]:6379"),
            ("[fe80::1%eth0]:1", "tcp://[fe80::1%eth0]:1"),
            ("redis://localhost/", "tcp://localhost:6379"),
            (" localhost:6380 ", "tcp://localhost:6380"),
            (":6380", "tcp://127.0.0.1:6380"),
            ("6380", "tcp://127.0.0.1:6380"),
            ("Unix:///run/A@b.sock", "unix:///run/A@b.sock"),
            ("shm:///tmp/x.sock", "shm:///tmp/x.sock"),
            ("valkeys://db", "rediss://db:6379"),
            ("tcp+tls://db:1", "rediss://db:1"),
            ("RDMA+TLS://192.0.2.1", "rdma+tls://192.0.2.1:6379"),
            ("shm+tls:///tmp/x.sock", "shm+tls:///tmp/x.sock"),
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!(address.to_string(), meaning);
            assert_eq!(meaning.parse(), Ok(address));
        }
    }

    #[test]
    fn mistakes_get_their_cure_and_no_echo() {
        let long = format!("unix:///{}", "x".repeat(MAX_PATH));
        for (text, cure) in [
            ("", "host is missing"),
            ("http://secret", "unknown scheme"),
            ("rediss+tls://secret", "unknown scheme"),
            ("redis://:secret@host", "no user or password"),
            ("redis://host/0?password=secret", "no database"),
            ("host:secret", "0 to 65535"),
            ("host:65536", "0 to 65535"),
            ("::1", "brackets"),
            ("[::1]6379", "[::1]:6379"),
            ("two words", "neither a name"),
            ("/run/redis.sock", "unix:///path"),
            ("shm://relative.sock", "shm:///run"),
            (&long, "shorter"),
        ] {
            let message = text.parse::<Address>().unwrap_err().to_string();
            assert!(message.contains(cure), "{text}: {message}");
            assert!(!message.contains("secret"), "{text}: {message}");
        }
    }
}
