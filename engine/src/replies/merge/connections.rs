//! Putting cluster-wide ids in the replies of `CLIENT`'s subcommands.

use rdmux_protocol::resp::{Elements, encode_header};

use super::{encode_text, text_of};
use crate::driver::NodeId;
use crate::driver::directory::widen;
use crate::resp::{bulk_text, number};

/// Takes the replies of these nodes to `CLIENT LIST`, or that of one to `CLIENT ID` or `CLIENT INFO`.
pub(super) fn merge(parts: &[&[u8]], nodes: &[NodeId], output: &mut Vec<u8>) -> Option<()> {
    if let Some(id) = number(parts.first()?) {
        output.extend(format!(":{}\r\n", widen(id as i64, *nodes.first()?)).bytes());
        return Some(());
    }
    let mut list = String::new();
    for (part, &node) in parts.iter().zip(nodes) {
        for line in text_of(part)?.lines() {
            let (id, rest) = line.strip_prefix("id=")?.split_once(' ')?;
            list += &format!("id={} {rest}\n", widen(id.parse().ok()?, node));
        }
    }
    encode_text(&list, parts[0], output);
    Some(())
}

/// Takes a reply to `CLIENT GETREDIR` or `CLIENT TRACKINGINFO`, and names `target` as the client that gets the
/// invalidations, if the reply names one.
pub(super) fn name_target(reply: &[u8], target: i64, output: &mut Vec<u8>) -> Option<()> {
    let Some(elements) = Elements::of(reply) else {
        match number(reply) {
            Some(1..) => encode_header(b':', target.try_into().ok()?, output),
            _ => output.extend_from_slice(reply),
        }
        return Some(());
    };
    output.extend_from_slice(reply.split_inclusive(|&byte| byte == b'\n').next()?);
    let mut is_target = false;
    for element in elements {
        match is_target && element.starts_with(b":") {
            true => name_target(element, target, output)?,
            false => output.extend_from_slice(element),
        }
        is_target = bulk_text(element) == Some(b"redirect");
    }
    Some(())
}
