//! Reading the values of flags.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::builder::TypedValueParser;
use clap::error::ErrorKind;
use ipnet::IpNet;
use rdmux_transport::{Address, RingSize};

use crate::sharing::Login;

/// Unlike clap's own parsers, it does not repeat a bad value, which may hold a password.
#[derive(Clone, Debug)]
pub(super) struct AddressParser;

impl TypedValueParser for AddressParser {
    type Value = Address;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<Address, clap::Error> {
        value.to_string_lossy().parse().map_err(|error| {
            let flag = argument.map(ToString::to_string).unwrap_or_default();
            let message = format!("invalid value for '{flag}': {error}\n");
            clap::Error::raw(ErrorKind::ValueValidation, message).with_cmd(command)
        })
    }
}

/// Units are as in redis.conf, where `1mb` is 2²⁰ and `1m` is 10⁶; `1MiB` is understood too.
pub(super) fn size(text: &str) -> Result<usize, String> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit: Option<usize> = match &text[digits.len()..] {
        "" | "b" => Some(1),
        "k" => Some(1_000),
        "m" => Some(1_000_000),
        "g" => Some(1_000_000_000),
        "kb" | "kib" => Some(1 << 10),
        "mb" | "mib" => Some(1 << 20),
        "gb" | "gib" => Some(1 << 30),
        _ => None,
    };
    unit.zip(digits.trim().parse().ok())
        .and_then(|(unit, number)| unit.checked_mul(number))
        .filter(|&size| size > 0)
        .ok_or_else(|| "write a whole size above zero, such as 65536, 64kb or 1MiB".into())
}

pub(super) fn ring_size(text: &str) -> Result<RingSize, String> {
    RingSize::new(size(text)? as u64).ok_or_else(|| "a ring holds from 4KiB to 64MiB".into())
}

pub(super) fn duration(text: &str) -> Result<Duration, String> {
    (delay(text).ok().filter(|time| !time.is_zero()))
        .ok_or_else(|| "write a time above zero and up to a year, such as 500ms or 3s".into())
}

/// A time that may be zero. A bare number counts seconds.
pub(super) fn delay(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    let seconds = text
        .parse()
        .ok()
        .and_then(|s| Duration::try_from_secs_f64(s).ok());
    (seconds.or_else(|| humantime::parse_duration(text).ok()))
        .filter(|time| *time <= YEAR)
        .ok_or_else(|| "write a time of up to a year, such as 0, 500ms or 3s".into())
}

pub(super) fn count(text: &str) -> Result<usize, String> {
    (text.parse().ok().filter(|&count| count > 0))
        .ok_or_else(|| "write a whole number above zero".into())
}

pub(super) fn network(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    (text.parse().ok())
        .or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
        .ok_or_else(|| "write an address or a network, such as 192.0.2.0/24".into())
}

pub(super) fn client_name(text: &str) -> Result<String, String> {
    match !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        true => Ok(text.into()),
        false => Err("the server takes only printable ASCII, with no spaces".into()),
    }
}

pub(super) fn mode(text: &str) -> Result<u32, String> {
    (u32::from_str_radix(text, 8)
        .ok()
        .filter(|&mode| mode <= 0o777))
    .ok_or_else(|| "write permissions in octal, such as 660".into())
}

pub(super) fn read_login(path: &Path) -> anyhow::Result<Arc<Login>> {
    let text = std::fs::read_to_string(path)
        .with_context(|| format!("cannot read the login in {}", path.display()))?;
    let lines = text.trim_start_matches('\u{feff}').lines();
    match lines.filter(|line| !line.is_empty()).collect::<Vec<_>>()[..] {
        [password] => Ok(Login::new(None, password.as_bytes())),
        [user, password] => Ok(Login::new(Some(user.as_bytes()), password.as_bytes())),
        _ => bail!(
            "{} must hold a user and a password on two lines, or a password alone",
            path.display()
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_redis_reads_them() {
        for text in ["1mb", "1MiB", "1048576", "1024 KB"] {
            assert_eq!(size(text), Ok(1 << 20), "{text}");
        }
        assert_eq!(size("1m"), Ok(1_000_000));
        for text in ["", "0", "-1", "1.5mb", "mb", "1tbsp", "99999999999999gb"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_take_a_unit_or_count_seconds() {
        for text in ["1500ms", "1.5", "1s 500ms"] {
            assert_eq!(duration(text), Ok(Duration::from_millis(1500)), "{text}");
        }
        for text in ["0", "-1", "nan", "soon", "1e18"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
