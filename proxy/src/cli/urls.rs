//! Reading the values of flags that take addresses.

use std::ffi::OsStr;

use anyhow::{Result, bail, ensure};
use clap::builder::TypedValueParser;
use clap::error::ErrorKind;
use rdmux_client::{Config, Protocol};
use rdmux_protocol::session::Login;
use rdmux_transport::{Address, Options};

/// Unlike clap's own parsers, it does not repeat a bad value, which may hold a password.
#[derive(Clone, Debug)]
pub(super) struct RedactingParser<T>(fn(&str) -> Result<T>);

/// One address.
pub(super) const ADDRESS: RedactingParser<Address> = RedactingParser(|text| Ok(text.parse()?));
/// Addresses with commas between them.
pub(super) const ADDRESSES: RedactingParser<Vec<Address>> =
    RedactingParser(|text| list(text, ADDRESS.0));
/// The same, each as a Redis client would be given it.
pub(super) const SERVERS: RedactingParser<Vec<Server>> = RedactingParser(|text| list(text, server));

/// A server's address, and the login that its URL holds.
#[derive(Clone, Debug)]
pub(super) struct Server {
    pub(super) address: Address,
    pub(super) login: Option<Login>,
}

impl<T: Clone + Send + Sync + 'static> TypedValueParser for RedactingParser<T> {
    type Value = T;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<T, clap::Error> {
        self.0(&value.to_string_lossy()).map_err(|error| {
            let flag = argument.map(ToString::to_string).unwrap_or_default();
            let message = format!("invalid value for '{flag}': {error}\n");
            clap::Error::raw(ErrorKind::ValueValidation, message).with_cmd(command)
        })
    }
}

/// A path or a password may hold a comma too, so after either only a scheme starts the next address.
fn list<T>(text: &str, parse: fn(&str) -> Result<T>) -> Result<Vec<T>> {
    let is_plain = !text.contains(['@', '?']) && !text.contains(":///");
    let (mut items, mut start) = (Vec::new(), 0);
    for (at, _) in text.match_indices(',') {
        let next = text[at + 1..].split(',').next().unwrap_or_default();
        if is_plain || next.contains("://") {
            items.push(&text[start..at]);
            start = at + 1;
        }
    }
    items.extend(Some(&text[start..]).filter(|last| start == 0 || !last.trim().is_empty()));
    items.into_iter().map(parse).collect()
}

fn server(text: &str) -> Result<Server> {
    let config: Config = match text.parse() {
        Err(_) if !text.contains("://") && !text.contains(['@', '?']) => Config::new(text.parse()?),
        Err(rdmux_client::Error::Url(reason)) => bail!(reason),
        config => config?,
    };
    ensure!(
        config.database == 0 && config.protocol == Protocol::Resp2,
        "each client chooses its own database and protocol; move those to the clients' URLs"
    );
    ensure!(
        config.link == Options::default(),
        "give --valkey-memlock and --side-upstream as flags, and not in the URL"
    );
    let user = config.user.as_deref().map(str::as_bytes);
    let login = config
        .password
        .as_ref()
        .map(|it| Login::new(user, it.as_bytes()));
    ensure!(
        login.is_some() || user.is_none(),
        "the user has no password; write USER:PASSWORD@HOST"
    );
    Ok(Server {
        address: config.address,
        login,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn upstreams_are_read_as_people_write_them() {
        for (text, expected) in [
            ("redis://db:6379/0", "tcp://db:6379"),
            ("rediss://u:p@db/0", "rediss://db:6379 p"),
            ("a:1,b:2", "tcp://a:1, tcp://b:2"),
            ("a:1, [::1]:2 ,", "tcp://a:1, tcp://[::1]:2"),
            (
                "redis://:p,q@a:1,redis://:p,q@b:2",
                "tcp://a:1 p,q, tcp://b:2 p,q",
            ),
            ("unix:///a,b%20c", "unix:///a,b c"),
            ("shm:///a,tcp://b", "shm:///a, tcp://b:6379"),
        ] {
            let show = |it: Server| {
                let password = it
                    .login
                    .map(|it| format!(" {}", it.password().escape_ascii()));
                format!("{}{}", it.address, password.unwrap_or_default())
            };
            let found: Vec<_> = SERVERS.0(text).unwrap().into_iter().map(show).collect();
            assert_eq!(found.join(", "), expected);
        }
        for (text, cure) in [
            ("redis://:secret@db/2", "its own database"),
            ("redis://:secret@db:x", "0 to 65535"),
            ("redis://secret:@db", "no password"),
            ("/run/redis.sock", "unix:///path"),
            ("a:1,,b:2", "host is missing"),
        ] {
            let message = SERVERS.0(text).unwrap_err().to_string();
            assert!(
                message.contains(cure) && !message.contains("secret"),
                "{message}"
            );
        }
    }
}
