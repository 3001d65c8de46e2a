//! Making frames of replies that the scanner has accepted.
//!
//! redis-protocol's own decoder recurses, and rejects a set of maps, as in the reply to `COMMAND`.

use std::collections::HashMap;
use std::str::FromStr;

use bytes::Bytes;
use redis_protocol::resp3::types::VerbatimStringFormat;

use crate::{Error, Frame, Resp3Frame, Result};

/// A frame takes some thirty times the bytes of the shortest element, so size alone is no bound.
const MAX_ELEMENTS: usize = 1 << 26;

/// An aggregate whose elements are being read.
struct Open {
    kind: u8,
    missing: usize,
    elements: Vec<Frame>,
}

/// The frame of a reply, or the server's error.
pub(crate) fn decode_reply(reply: Bytes) -> Result<Frame> {
    match decode(reply)? {
        Frame::SimpleError { data, .. } => Err(Error::Server(data.to_string())),
        Frame::BlobError { data, .. } => Err(Error::Server(String::from_utf8_lossy(&data).into())),
        frame => Ok(frame),
    }
}

/// The results of a transaction, from the replies to `MULTI`, its commands and `EXEC`.
pub(crate) fn decode_transaction(mut replies: Vec<Bytes>) -> Result<Option<Vec<Frame>>> {
    let last = replies.pop().unwrap_or_default();
    // The error that spoiled it says more than the one that EXEC gives.
    for reply in replies {
        decode_reply(reply)?;
    }
    match decode_reply(last)? {
        Frame::Array { data, .. } => Ok(Some(data)),
        Frame::Null => Ok(None),
        _ => Err(malformed()),
    }
}

pub(crate) fn decode(reply: Bytes) -> Result<Frame> {
    let (mut rest, mut stack) = (&reply[..], Vec::<Open>::new());
    let mut budget = MAX_ELEMENTS;
    loop {
        let (kind, line) = split_line(&mut rest)?;
        let mut frame = match kind {
            b'$' | b'*' if line == b"-1" => Frame::Null,
            b'$' | b'!' | b'=' => {
                let (body, after) = rest.split_at_checked(parse(line)?).ok_or_else(malformed)?;
                rest = after.get(2..).ok_or_else(malformed)?;
                blob(kind, reply.slice_ref(body))?
            }
            b'*' | b'~' | b'>' | b'%' | b'|' => {
                let count: usize = parse(line)?;
                let missing = match kind {
                    b'%' => count.saturating_mul(2),
                    // The value that it describes comes last.
                    b'|' => count.saturating_mul(2).saturating_add(1),
                    _ => count,
                };
                budget = budget.checked_sub(missing).ok_or_else(too_many)?;
                let mut elements = Vec::new();
                elements
                    .try_reserve_exact(missing)
                    .map_err(|_| too_many())?;
                let open = Open {
                    kind,
                    missing,
                    elements,
                };
                if missing > 0 {
                    stack.push(open);
                    continue;
                }
                open.into_frame()
            }
            _ => scalar(kind, line, &reply)?,
        };
        loop {
            let Some(mut open) = stack.pop() else {
                return Ok(frame);
            };
            open.elements.push(frame);
            open.missing -= 1;
            if open.missing > 0 {
                stack.push(open);
                break;
            }
            frame = open.into_frame();
        }
    }
}

fn split_line<'a>(rest: &mut &'a [u8]) -> Result<(u8, &'a [u8])> {
    let end = rest
        .windows(2)
        .position(|pair| pair == b"\r\n")
        .ok_or_else(malformed)?;
    let (kind, line) = rest[..end].split_first().ok_or_else(malformed)?;
    *rest = &rest[end + 2..];
    Ok((*kind, line))
}

fn scalar(kind: u8, line: &[u8], reply: &Bytes) -> Result<Frame> {
    let attributes = None;
    Ok(match (kind, line) {
        (b'+', _) => Frame::SimpleString {
            data: reply.slice_ref(line),
            attributes,
        },
        (b'-', _) => Frame::SimpleError {
            data: String::from_utf8_lossy(line).into_owned().into(),
            attributes,
        },
        (b':', _) => Frame::Number {
            data: parse(line)?,
            attributes,
        },
        (b',', _) => Frame::Double {
            data: parse(line)?,
            attributes,
        },
        (b'(', _) => Frame::BigNumber {
            data: reply.slice_ref(line),
            attributes,
        },
        (b'#', b"t" | b"f") => Frame::Boolean {
            data: line == b"t",
            attributes,
        },
        (b'_', b"") => Frame::Null,
        _ => return Err(malformed()),
    })
}

fn blob(kind: u8, data: Bytes) -> Result<Frame> {
    let attributes = None;
    Ok(match (kind, data.get(..4)) {
        (b'$', _) => Frame::BlobString { data, attributes },
        (b'!', _) => Frame::BlobError { data, attributes },
        (_, Some(prefix @ [_, _, _, b':'])) => Frame::VerbatimString {
            format: match prefix {
                b"mkd:" => VerbatimStringFormat::Markdown,
                _ => VerbatimStringFormat::Text,
            },
            data: data.slice(4..),
            attributes,
        },
        _ => return Err(malformed()),
    })
}

impl Open {
    fn into_frame(self) -> Frame {
        let (mut data, attributes) = (self.elements, None);
        match self.kind {
            b'>' => Frame::Push { data, attributes },
            b'~' if data.iter().all(is_hashable) => Frame::Set {
                data: data.into_iter().collect(),
                attributes,
            },
            b'%' if data.iter().step_by(2).all(is_hashable) => Frame::Map {
                data: pairs(data),
                attributes,
            },
            b'|' => {
                let mut value = data.pop().unwrap_or(Frame::Null);
                if data.iter().step_by(2).all(is_hashable) {
                    // A null has no place for attributes.
                    let _ = value.add_attributes(pairs(data));
                }
                value
            }
            _ => Frame::Array { data, attributes },
        }
    }
}

/// Hashing any other frame panics.
fn is_hashable(frame: &Frame) -> bool {
    !matches!(
        frame,
        Frame::Array { .. } | Frame::Map { .. } | Frame::Set { .. } | Frame::Push { .. }
    )
}

#[allow(clippy::mutable_key_type, reason = "a frame's bytes never change")]
fn pairs(elements: Vec<Frame>) -> HashMap<Frame, Frame> {
    let mut elements = elements.into_iter();
    std::iter::from_fn(|| elements.next().zip(elements.next())).collect()
}

fn parse<T: FromStr>(line: &[u8]) -> Result<T> {
    let number = std::str::from_utf8(line)
        .ok()
        .and_then(|text| text.parse().ok());
    number.ok_or_else(malformed)
}

fn too_many() -> Error {
    Error::Reply("it has too many elements; fetch it in parts".into())
}

fn malformed() -> Error {
    Error::Reply("it is not valid RESP".into())
}

#[cfg(test)]
mod tests {
    use redis_protocol::resp3::decode::complete::decode_bytes;

    use super::*;

    #[test]
    fn it_agrees_with_redis_protocol() {
        let reply = Bytes::from_static(
            b"*12\r\n+OK\r\n-ERR x\r\n:-3\r\n,-inf\r\n(123\r\n#f\r\n_\r\n!1\r\ne\r\n=5\r\nmkd:a\r\n\
              %1\r\n$0\r\n\r\n*0\r\n~2\r\n:1\r\n:2\r\n|1\r\n+a\r\n:1\r\n$2\r\n\r\n\r\n",
        );
        assert_eq!(
            decode(reply.clone()),
            Ok(decode_bytes(&reply).unwrap().unwrap().0)
        );
    }

    #[test]
    fn aggregates_are_never_hashed() {
        let frame = |bytes: &'static [u8]| decode(Bytes::from_static(bytes)).unwrap();
        assert_eq!(frame(b"~1\r\n%0\r\n"), frame(b"*1\r\n%0\r\n"));
        assert_eq!(frame(b"%1\r\n*0\r\n:1\r\n"), frame(b"*2\r\n*0\r\n:1\r\n"));
        assert_eq!(frame(b"|1\r\n*0\r\n:1\r\n:2\r\n"), frame(b":2\r\n"));
    }

    #[test]
    fn too_many_elements_are_refused_before_room_is_made_for_them() {
        assert_eq!(
            decode(format!("*{}\r\n", MAX_ELEMENTS + 1).into()),
            Err(too_many())
        );
    }

    #[test]
    fn lines_that_the_scanner_lets_by_are_checked() {
        for reply in [
            &b":x\r\n"[..],
            b",\r\n",
            b"#y\r\n",
            b"_0\r\n",
            b"=2\r\nab\r\n",
            b"",
        ] {
            assert_eq!(decode(Bytes::from_static(reply)), Err(malformed()));
        }
    }
}
