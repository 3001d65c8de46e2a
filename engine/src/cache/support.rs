//! Whether a server can support the cache.

use rdmux_protocol::resp::Elements;

use crate::resp::{error_text, hello_field, is_error};

/// Why a server that has said this of itself in reply to `HELLO` cannot support the cache, if it cannot.
pub fn cache_objection(server: &str, version: &str, is_dragonfly: bool) -> Option<String> {
    let number: Vec<u32> = version.split('.').map_while(|it| it.parse().ok()).collect();
    match (server, &number[..]) {
        _ if is_dragonfly => {
            Some("Dragonfly does not keep invalidations in order with replies".into())
        }
        ("valkey", _) | ("redis", [6, 2, (11..)] | [7, 0, (9..)] | [7, (1..), _] | [(8..), ..]) => {
            None
        }
        ("redis", _) => Some(format!(
            "tracking can crash Redis {}. Upgrade it to 6.2.11, 7.0.9 or later",
            version.escape_debug()
        )),
        _ => Some("the server is neither Redis nor Valkey".into()),
    }
}

/// Why the server cannot support the cache, given its error for a command that the cache needs.
pub fn cache_refusal(command: &str, error: &str) -> String {
    let cure = match error.starts_with("NOPERM") {
        true => {
            ". Allow the user +client|tracking +ping +pttl +exists, and +hpttl where the server has that"
        }
        false => "",
    };
    format!(
        "the server answers {command} with \"{}\"{cure}",
        error.escape_debug()
    )
}

/// Returns whether the server is a node of a cluster.
pub(super) fn judge_hello(reply: &[u8]) -> Result<bool, String> {
    require("HELLO 3", reply)?;
    let text = |name| String::from_utf8_lossy(hello_field(reply, name).unwrap_or_default());
    let is_dragonfly = hello_field(reply, b"dragonfly_version").is_some();
    let objection = cache_objection(&text(b"server"), &text(b"version"), is_dragonfly);
    objection.map_or(Ok(text(b"mode") == "cluster"), Err)
}

/// Whether a reply to `COMMAND INFO` leaves it possible that the server has one of the commands.
pub(super) fn may_have_any(reply: &[u8]) -> bool {
    Elements::of(reply).is_none_or(|mut all| all.any(|it| it != b"_\r\n"))
}

pub(super) fn require(command: &str, reply: &[u8]) -> Result<(), String> {
    match is_error(reply) {
        true => Err(cache_refusal(command, &error_text(reply))),
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_servers_that_track_safely_are_used() {
        for version in ["6.2.11", "7.0.15", "7.2.0", "8.0.1", "10.0.0"] {
            assert_eq!(cache_objection("redis", version, false), None);
            assert!(cache_objection("redis", version, true).is_some());
            assert!(cache_objection("other", version, false).is_some());
        }
        for version in ["6.0.20", "6.2.10", "6.3.4", "7.0.8", "", "x"] {
            assert!(cache_objection("redis", version, false).is_some());
        }
    }
}
