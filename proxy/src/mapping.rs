//! `--map`: from the TCP address that a node announces to the address to use.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use rdmux_transport::{Address, HostPort};

const FORM: &str = "write FROM=TO, as in 10.0.0.0/24=rdma://192.0.2.0/24, \
                    10.0.0.5:7000=rdma://192.0.2.9:7001 or *=rdma://:+1000";

#[derive(Debug)]
pub(crate) struct Mapping {
    /// For a node whose rule, if it has one, names no scheme.
    pub(crate) scheme: &'static str,
    pub(crate) rules: Vec<Rule>,
}

#[derive(Clone, Debug)]
pub(crate) struct Rule {
    from: (Hosts, Option<u16>),
    to: Replacement,
}

#[derive(Clone, Debug)]
enum Hosts {
    Any,
    Network(IpNet),
    Name(String),
}

/// What is left out stays as it was announced.
#[derive(Clone, Debug)]
enum Replacement {
    Path(Address),
    Parts {
        scheme: Option<&'static str>,
        host: Hosts,
        port: Port,
    },
}

#[derive(Clone, Copy, Debug)]
enum Port {
    Fixed(u16),
    Offset(i16),
}

impl Mapping {
    /// Whether any rule gives an encrypted address.
    pub(crate) fn may_encrypt(&self) -> bool {
        self.rules.iter().any(|rule| match &rule.to {
            Replacement::Path(address) => address.is_encrypted(),
            Replacement::Parts { scheme, .. } => scheme.is_some_and(|it| it.ends_with("+tls")),
        })
    }

    /// Whether any node may be reached by RDMA.
    pub(crate) fn may_use_rdma(&self) -> bool {
        let schemes = self.rules.iter().filter_map(|rule| match rule.to {
            Replacement::Path(_) => None,
            Replacement::Parts { scheme, .. } => scheme,
        });
        schemes.chain([self.scheme]).any(|it| it == "rdma")
    }

    /// `names` are all that the node is known by, and the first is the one to use. The most specific
    /// rule that fits any of them applies.
    pub(crate) fn apply(&self, names: &[&str], port: u16) -> Result<Address, String> {
        let host = names.first().copied().unwrap_or_default();
        let fitting = self.rules.iter().filter(|rule| rule.fits(names, port));
        let (scheme, new_host, new_port) =
            match fitting.max_by_key(|rule| rule.rank()).map(|rule| &rule.to) {
                Some(Replacement::Path(address)) => return Ok(address.clone()),
                Some(Replacement::Parts { scheme, host, port }) => (*scheme, host, *port),
                None => (None, &Hosts::Any, Port::Offset(0)),
            };
        let ip = names.iter().find_map(|name| name.parse().ok());
        let new_host = match new_host {
            Hosts::Any => Some(host.into()),
            Hosts::Name(name) => Some(name.clone()),
            Hosts::Network(network) => move_into(*network, ip).map(|ip| ip.to_string()),
        };
        let new_port = match new_port {
            Port::Fixed(port) => Some(port),
            Port::Offset(offset) => port.checked_add_signed(offset),
        };
        let place = new_host
            .zip(new_port)
            .map(|(host, port)| HostPort { host, port });
        (place.and_then(|place| {
            format!("{}://{place}", scheme.unwrap_or(self.scheme))
                .parse()
                .ok()
        }))
        .ok_or_else(|| {
            format!(
                "--map gives no address for {}:{port}. Add a rule for it",
                host.escape_debug()
            )
        })
    }
}

/// The address in `network` that has the same host part.
fn move_into(network: IpNet, ip: Option<IpAddr>) -> Option<IpAddr> {
    match (network, ip) {
        _ if network.prefix_len() == network.max_prefix_len() => Some(network.addr()),
        (IpNet::V4(net), Some(IpAddr::V4(ip))) => {
            Some(Ipv4Addr::into(net.network() | ip & net.hostmask()))
        }
        (IpNet::V6(net), Some(IpAddr::V6(ip))) => {
            Some(Ipv6Addr::into(net.network() | ip & net.hostmask()))
        }
        _ => None,
    }
}

impl Rule {
    fn fits(&self, names: &[&str], port: u16) -> bool {
        let fits_name = |name: &&str| match &self.from.0 {
            Hosts::Any => true,
            Hosts::Network(network) => name.parse().is_ok_and(|ip: IpAddr| network.contains(&ip)),
            Hosts::Name(known) => known.eq_ignore_ascii_case(name),
        };
        self.from.1.is_none_or(|only| only == port) && names.iter().any(fits_name)
    }

    fn rank(&self) -> (u8, bool) {
        let narrowness = match &self.from.0 {
            Hosts::Any => 0,
            Hosts::Network(network) if network.prefix_len() < network.max_prefix_len() => {
                1 + network.prefix_len()
            }
            _ => u8::MAX,
        };
        (narrowness, self.from.1.is_some())
    }
}

impl FromStr for Rule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (from, to) = text.split_once('=')?;
            let (hosts, port) = parse_place(from.trim())?;
            let from = (hosts, port.map(str::parse).transpose().ok()?);
            let (scheme, place) = match to.trim().split_once("://") {
                Some((_, path)) if path.starts_with('/') => {
                    let to = Replacement::Path(to.parse().ok()?);
                    return Some(Self { from, to });
                }
                Some((scheme, place)) => {
                    let example: Address = format!("{scheme}://host").parse().ok()?;
                    (Some(example.transport()), place)
                }
                None => (None, to.trim()),
            };
            let (host, port) = parse_place(place)?;
            let port = match port {
                None => Port::Offset(0),
                Some(offset) if offset.starts_with(['+', '-']) => {
                    Port::Offset(offset.parse().ok()?)
                }
                Some(port) => Port::Fixed(port.parse().ok()?),
            };
            let to = Replacement::Parts { scheme, host, port };
            Some(Self { from, to })
        };
        parse().ok_or(FORM)
    }
}

/// Reads a network in CIDR form, or one address.
pub(crate) fn parse_network(text: &str) -> Option<IpNet> {
    (text.parse().ok()).or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}

/// Hosts, and the text of a port. IPv6 needs brackets only before a port.
fn parse_place(text: &str) -> Option<(Hosts, Option<&str>)> {
    let network = |text: &str| parse_network(&text.replace(['[', ']'], ""));
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if network(text).is_none() || host.contains(']') => (host, Some(port)),
        _ => (text, None),
    };
    let is_name = host
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    let hosts = match network(host) {
        Some(network) => Hosts::Network(network),
        None if host.is_empty() || host == "*" => Hosts::Any,
        None => is_name.then(|| Hosts::Name(host.into()))?,
    };
    Some((hosts, port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_rule_changes_what_it_names() {
        let rules = [
            "10.0.0.5:7000=shm:///run/five",
            "10.0.0.5=tcp://",
            "10.0.0.0/24=192.0.2.0/24",
            "10.0.0.0/8=:+1000",
            "Db-1=fast-1:7",
            "2001:db8::/64=[2001:db8:1::]/64:-1",
            "[::1]:7000=[::2]",
        ];
        let rules = rules.iter().map(|rule| rule.parse().unwrap()).collect();
        let mapping = Mapping {
            scheme: "rdma",
            rules,
        };
        for (names, port, expected) in [
            (&["172.16.0.1"][..], 7000, "rdma://172.16.0.1:7000"),
            (&["10.9.9.9"], 7000, "rdma://10.9.9.9:8000"),
            (&["10.0.0.77"], 7000, "rdma://192.0.2.77:7000"),
            (&["other", "10.0.0.77"], 7000, "rdma://192.0.2.77:7000"),
            (&["10.0.0.5"], 7001, "tcp://10.0.0.5:7001"),
            (&["10.0.0.5"], 7000, "shm:///run/five"),
            (&["db-1", "10.0.0.77"], 7000, "rdma://fast-1:7"),
            (&["2001:db8::9"], 7000, "rdma://[2001:db8:1::9]:6999"),
            (&["::1"], 7000, "rdma://[::2]:7000"),
        ] {
            assert_eq!(mapping.apply(names, port).unwrap().to_string(), expected);
        }
        assert!(mapping.apply(&["10.9.9.9"], 65000).is_err());
        for rule in [
            "a",
            "a:x=b",
            "a=b:70000",
            "a=http://b",
            "a=rdma://:pw@b",
            "10.0.0.0/99=b",
        ] {
            assert!(rule.parse::<Rule>().is_err(), "{rule}");
        }
    }
}
