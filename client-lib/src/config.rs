//! Where to connect, and as whom.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use rdmux_protocol::session::Login;

use crate::wire::Interrupt;
use crate::{Address, Error, Options, Result};

/// A connection's settings. Parse a URL, then change any field.
///
/// ```
/// let mut config: rdmux_client::Config = "rdma://app:secret@192.0.2.1/2?protocol=3".parse()?;
/// config.reply_timeout = Some(std::time::Duration::from_secs(1));
/// assert_eq!(config.database, 2);
/// # Ok::<(), rdmux_client::Error>(())
/// ```
///
/// The URL is `SCHEME://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE][?OPTIONS]`, or for `shm` and `unix`,
/// `SCHEME://[[USER]:PASSWORD@]/PATH[?OPTIONS]`. The options are `db`, `protocol` (2 or 3), `user`,
/// `password`, `valkey_memlock` and `side_address`. The last two set those fields of [`link`](Self::link).
/// Percent-encode a `?` or a `%` in a password.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The server.
    pub address: Address,
    /// The user to log in as. `None` means the default user.
    pub user: Option<String>,
    /// The password. With neither it nor a user, no login is sent.
    pub password: Option<String>,
    /// The database to select.
    pub database: u32,
    /// The protocol to ask for.
    pub protocol: Protocol,
    /// The connect timeout (3 s), the size of the rings (1 MiB), the card and traffic class, Valkey's limit on locked
    /// memory, and TLS.
    pub link: Options,
    /// How long a call may take. It does not apply to blocking commands, which have timeouts of
    /// their own. With none, a dead link is still noticed, and a busy server is waited for.
    pub reply_timeout: Option<Duration>,
    /// The most bytes in one reply, and in the pushes that wait to be read (1 GiB).
    pub max_reply_size: usize,
    /// The deepest that a reply may nest (64). Dropping and printing a frame recurse that deep.
    pub max_nesting: usize,
    /// The most links that a [`Pool`](crate::Pool) opens, and that an asynchronous client opens for large values (4).
    pub max_links: usize,
    pub(crate) interrupt: Interrupt,
}

/// The version of RESP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// What a server speaks until told otherwise.
    #[default]
    Resp2,
    /// Adds maps, doubles and pushes.
    Resp3,
}

/// A URL, or a [`Config`].
pub trait IntoConfig {
    /// Parses it, if it is a URL.
    fn into_config(self) -> Result<Config>;
}

impl IntoConfig for Config {
    fn into_config(self) -> Result<Config> {
        Ok(self)
    }
}

impl IntoConfig for &Config {
    fn into_config(self) -> Result<Config> {
        Ok(self.clone())
    }
}

impl IntoConfig for &str {
    fn into_config(self) -> Result<Config> {
        self.parse()
    }
}

impl IntoConfig for &String {
    fn into_config(self) -> Result<Config> {
        self.parse()
    }
}

impl IntoConfig for String {
    fn into_config(self) -> Result<Config> {
        self.parse()
    }
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("tcp", url.trim()));
        let scheme = scheme.to_ascii_lowercase();
        let scheme = match scheme.as_str() {
            "redis+unix" | "valkey+unix" => "unix",
            scheme => scheme,
        };
        let is_path = matches!(scheme.trim_end_matches("+tls"), "unix" | "shm");
        let (rest, options) = rest.split_once('?').unwrap_or((rest, ""));
        let (login, place) = match is_path {
            true if rest.starts_with('/') => None,
            true => rest.find("@/").map(|at| (&rest[..at], &rest[at + 1..])),
            false => rest.rsplit_once('@'),
        }
        .unwrap_or(("", rest));
        let (place, database) = match is_path {
            true => (decode(place)?, ""),
            false => place
                .split_once('/')
                .map_or((place.into(), ""), |(place, rest)| (place.into(), rest)),
        };
        let address = format!("{scheme}://{place}").parse::<Address>();
        let mut config = Self::new(address.map_err(|error| Error::Url(error.to_string()))?);
        // As redis-cli reads it, a lone word before the `@` is a password.
        let (user, password) = login.split_once(':').unwrap_or(("", login));
        let given = [("user", user), ("password", password), ("db", database)];
        let options = options.split('&').filter(|option| !option.is_empty());
        let options = options.map(|option| option.split_once('=').unwrap_or((option, "")));
        for (name, value) in given.into_iter().chain(options) {
            config.set(name, decode(value)?)?;
        }
        Ok(config)
    }
}

impl Config {
    /// The default settings, with no login.
    pub fn new(address: Address) -> Self {
        Self {
            address,
            user: None,
            password: None,
            database: 0,
            protocol: Protocol::default(),
            link: Options::default(),
            reply_timeout: None,
            max_reply_size: 1 << 30,
            max_nesting: 64,
            max_links: 4,
            interrupt: Interrupt::default(),
        }
    }

    /// Has each blocking call that waits ask `is_raised` now and then whether to give up. It is for rdmux's own use.
    #[doc(hidden)]
    pub fn set_interrupt(&mut self, is_raised: fn() -> bool) {
        self.interrupt = Interrupt(Some(is_raised));
    }

    /// The link's settings, with the login that it will use. It is for rdmux's own use.
    #[doc(hidden)]
    pub fn link_options(&self) -> Options {
        let mut options = self.link.clone();
        options.claimant.login = self.login().or(options.claimant.login);
        options
    }

    pub(crate) fn login(&self) -> Option<Login> {
        let [user, password] =
            [&self.user, &self.password].map(|it| it.as_ref().map(String::as_bytes));
        (user.or(password)).map(|_| Login::new(user, password.unwrap_or_default()))
    }

    fn set(&mut self, name: &str, value: String) -> Result<()> {
        let invalid = |reason: &str| Error::Url(reason.into());
        match (name, value.to_ascii_lowercase().as_str()) {
            ("user" | "username" | "pass" | "password" | "db", "") => {}
            ("user" | "username", _) => self.user = Some(value),
            ("pass" | "password", _) => self.password = Some(value),
            ("db", number) => {
                self.database = number
                    .parse()
                    .map_err(|_| invalid("the database must be a number"))?;
            }
            ("protocol", "2" | "resp2") => self.protocol = Protocol::Resp2,
            ("protocol", "3" | "resp3") => self.protocol = Protocol::Resp3,
            ("protocol", _) => return Err(invalid("the protocol must be 2 or 3")),
            ("valkey_memlock", _) => {
                self.link.valkey_memlock = (value.parse())
                    .map_err(|error| invalid(&format!("valkey_memlock: {error}")))?;
            }
            ("side_address", _) => {
                let address = value
                    .parse()
                    .map_err(|error| invalid(&format!("side_address: {error}")))?;
                self.link.side_address = Some(address);
            }
            _ => {
                return Err(invalid(
                    "the only options are db, protocol, user, password, valkey_memlock and side_address",
                ));
            }
        }
        Ok(())
    }
}

fn decode(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded
        .map_err(|_| Error::Url("a percent escape is not UTF-8".into()))?
        .into())
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("address", &self.address)
            .field("user", &self.user)
            .field("database", &self.database)
            .field("protocol", &self.protocol)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_read_as_redis_users_write_them() {
        for (url, expected) in [
            ("db", "tcp://db:6379 - - 0 Resp2"),
            (
                "RDMA://u:p@[::1]:7/2?protocol=resp3",
                "rdma://[::1]:7 u p 2 Resp3",
            ),
            ("redis://:p@s/s@db/", "tcp://db:6379 - p@s/s 0 Resp2"),
            (
                "redis://p%3F%25@db?db=4&protocol=3",
                "tcp://db:6379 - p?% 4 Resp3",
            ),
            (
                "shm:///a@b%20c?db=1&user=u&pass=p@",
                "shm:///a@b c u p@ 1 Resp2",
            ),
            ("rediss://:p@db/1", "rediss://db:6379 - p 1 Resp2"),
            ("shm+tls://:p@/run/s", "shm+tls:///run/s - p 0 Resp2"),
            ("redis+unix://u:p@/run/s", "unix:///run/s u p 0 Resp2"),
        ] {
            let config: Config = url.parse().unwrap();
            let [user, password] =
                [&config.user, &config.password].map(|text| text.as_deref().unwrap_or("-"));
            let found = format!(
                "{} {user} {password} {} {:?}",
                config.address, config.database, config.protocol
            );
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn no_message_holds_a_password() {
        for url in [
            "https://:secret@db",
            "redis://:secret@db/x",
            "redis://:sec?secret@db",
            "redis://u:secret?@db",
            "redis://db?secret",
            "unix://:secret@path",
        ] {
            let error = url.parse::<Config>().unwrap_err();
            assert!(!format!("{error} {error:?}").contains("secret"), "{error}");
        }
        let config: Config = "redis://:secret@db".parse().unwrap();
        assert!(!format!("{config:?}").contains("secret"));
    }
}
