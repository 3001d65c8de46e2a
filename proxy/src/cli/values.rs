//! Reading the values of flags.

use std::ffi::OsStr;
use std::net::IpAddr;

use clap::builder::TypedValueParser;
use clap::error::ErrorKind;
use ipnet::IpNet;
pub(super) use rdmux_diagnose::units::{delay, duration, size};
use rdmux_transport::{Address, RingSize};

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

pub(super) fn ring_size(text: &str) -> Result<RingSize, String> {
    RingSize::new(size(text)? as u64).ok_or_else(|| "a ring holds from 4KiB to 64MiB".into())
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
