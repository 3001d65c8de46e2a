//! Reading the values of flags.

use ipnet::IpNet;
pub(super) use rdmux_diagnose::units::{delay, duration, size};
use rdmux_transport::RingSize;

use crate::mapping::parse_network;

pub(super) fn ring_size(text: &str) -> Result<RingSize, String> {
    RingSize::new(size(text)? as u64).ok_or_else(|| "a ring holds from 4KiB to 64MiB".into())
}

pub(super) fn size_or_zero(text: &str) -> Result<usize, String> {
    if text == "0" { Ok(0) } else { size(text) }
}

pub(super) fn count(text: &str) -> Result<usize, String> {
    (text.parse().ok().filter(|&count| count > 0))
        .ok_or_else(|| "write a whole number above zero".into())
}

pub(super) fn network(text: &str) -> Result<IpNet, String> {
    parse_network(text.trim())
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
