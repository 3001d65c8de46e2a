//! Making one reply out of several nodes'.

use std::collections::BTreeSet;

use rdmux_protocol::resp::{
    Arguments, ReplyScanner, encode_bulk, encode_command, encode_header, parse_integer,
};

use super::Topology;
use super::topology::MAX_NODES;

const UNEXPECTED: &[u8] =
    b"-ERR rdmux cannot merge the nodes' replies, which are not of the usual form\r\n";

/// Except for `AnySuccess`, the first error stands for all.
#[derive(Debug)]
pub(crate) enum Merge {
    /// They all say the same, such as `OK`.
    Same,
    Sum,
    /// The elements of arrays, each once.
    Union,
    /// Arrays of the same names, each followed by a number to be summed.
    Tallies,
    /// The least of each place in arrays of numbers.
    Least,
    /// Any that is not a nil.
    AnyValue,
    AnySuccess,
    /// For each key, the next element of this part.
    Values(Vec<u32>),
    Scan(ScanPlace),
}

impl Merge {
    pub(crate) fn apply(&self, parts: &[&[u8]], output: &mut Vec<u8>) {
        let is_error = |part: &&&[u8]| matches!(part, [b'-' | b'!', ..]);
        let verdict = match self {
            Self::AnySuccess => parts.iter().find(|part| !is_error(part)).or(parts.first()),
            _ => parts.iter().find(is_error),
        };
        if let Some(reply) = verdict {
            output.extend_from_slice(reply);
        } else if self.combine(parts, output).is_none() {
            output.clear();
            output.extend_from_slice(UNEXPECTED);
        }
    }

    fn combine(&self, parts: &[&[u8]], output: &mut Vec<u8>) -> Option<()> {
        let arrays = || {
            parts
                .iter()
                .map(|part| Elements::of(part))
                .collect::<Option<Vec<_>>>()
        };
        match self {
            Self::Same | Self::AnySuccess => output.extend_from_slice(parts.first()?),
            Self::Sum => {
                let sum = parts
                    .iter()
                    .try_fold(0_usize, |sum, part| sum.checked_add(number(part)?))?;
                encode_header(b':', sum, output);
            }
            Self::AnyValue => {
                let is_value = |part: &&&[u8]| !matches!(**part, b"$-1\r\n" | b"_\r\n");
                let values: Vec<_> = parts.iter().filter(is_value).collect();
                output.extend_from_slice(fastrand::choice(values).or(parts.first())?);
            }
            Self::Union => {
                let elements: BTreeSet<_> = arrays()?.into_iter().flatten().collect();
                encode_header(b'*', elements.len(), output);
                elements
                    .iter()
                    .for_each(|element| output.extend_from_slice(element));
            }
            Self::Tallies => {
                let mut arrays = arrays()?;
                let count = arrays.first()?.count;
                encode_header(b'*', count, output);
                for _ in 0..count / 2 {
                    let pairs = arrays
                        .iter_mut()
                        .map(|array| Some((array.next()?, number(array.next()?)?)));
                    let pairs = pairs.collect::<Option<Vec<_>>>()?;
                    output.extend_from_slice(pairs.first()?.0);
                    encode_header(
                        b':',
                        pairs.iter().fold(0, |sum, pair| pair.1.saturating_add(sum)),
                        output,
                    );
                }
            }
            Self::Least => {
                let mut arrays = arrays()?;
                let count = arrays.first()?.count;
                encode_header(b'*', count, output);
                for _ in 0..count {
                    let numbers = arrays.iter_mut().map(|array| number(array.next()?));
                    encode_header(b':', numbers.min()??, output);
                }
            }
            Self::Values(part_of_key) => {
                let mut arrays = arrays()?;
                encode_header(b'*', part_of_key.len(), output);
                for &part in part_of_key {
                    output.extend_from_slice(arrays.get_mut(part as usize)?.next()?);
                }
            }
            Self::Scan(place) => {
                let cursor = parse_cursor(Arguments::new(parts.first()?).next()?)?;
                encode_header(b'*', 2, output);
                encode_bulk(place.next_cursor(cursor)?.to_string().as_bytes(), output);
                output.extend_from_slice(arrays()?.pop()?.nth(1)?);
            }
        }
        Some(())
    }
}

fn number(reply: &[u8]) -> Option<usize> {
    parse_integer(reply.strip_prefix(b":")?.trim_ascii_end())?
        .try_into()
        .ok()
}

/// The elements of an array, each as its bytes.
struct Elements<'a> {
    count: usize,
    rest: &'a [u8],
    scanner: ReplyScanner,
}

impl<'a> Elements<'a> {
    fn of(reply: &'a [u8]) -> Option<Self> {
        let (line, rest) = reply.split_at(reply.iter().position(|&byte| byte == b'\n')? + 1);
        let count = parse_integer(line.strip_prefix(b"*")?.trim_ascii_end())?;
        Some(Self {
            count: count.try_into().ok()?,
            rest,
            scanner: ReplyScanner::new(0),
        })
    }
}

impl<'a> Iterator for Elements<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let element;
        (element, self.rest) = self.rest.split_at(self.scanner.scan(self.rest).ok()??);
        Some(element)
    }
}

/// Which primary a `SCAN` has come to.
///
/// A client's cursor is, from the top: the node's own cursor, 12 bits of the topology's fingerprint,
/// and 10 bits for the primary. When slots have moved, the scan starts again, which may repeat keys
/// as `SCAN` is allowed to, and misses none.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScanPlace {
    primary: u64,
    is_last: bool,
    fingerprint: u64,
}

const PRIMARIES: u64 = MAX_NODES as u64;
const FINGERPRINTS: u64 = 1 << 12;

impl ScanPlace {
    /// The place, its node, and the request for that node. `None` if the request is malformed.
    pub(crate) fn of(request: &[u8], topology: &Topology) -> Option<(Self, usize, Vec<u8>)> {
        let mut arguments: Vec<&[u8]> = Arguments::new(request).collect();
        let cursor = parse_cursor(arguments.get(1)?)?;
        let (fingerprint, count) = (
            topology.fingerprint % FINGERPRINTS,
            topology.primaries.len() as u64,
        );
        let is_current =
            cursor / PRIMARIES % FINGERPRINTS == fingerprint && cursor % PRIMARIES < count;
        let cursor = if is_current { cursor } else { 0 };
        let (primary, own) = (
            cursor % PRIMARIES,
            (cursor / PRIMARIES / FINGERPRINTS).to_string(),
        );
        arguments[1] = own.as_bytes();
        let mut request = Vec::new();
        encode_command(&arguments, &mut request);
        let place = Self {
            primary,
            is_last: primary + 1 == count,
            fingerprint,
        };
        Some((place, *topology.primaries.get(primary as usize)?, request))
    }

    fn next_cursor(self, own: u64) -> Option<u64> {
        let primary = match own {
            0 if self.is_last => return Some(0),
            0 => self.primary + 1,
            _ => self.primary,
        };
        Some(own.checked_mul(FINGERPRINTS * PRIMARIES)? + self.fingerprint * PRIMARIES + primary)
    }
}

fn parse_cursor(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_or_a_strange_reply_is_never_merged_into_an_answer() {
        let values = || Merge::Values(vec![1, 0, 1]);
        for (merge, parts, expected) in [
            (values(), ["*1|_|", "*2|$1|a|$-1|"], "*3|$1|a|_|$-1|"),
            (values(), ["*1|_|", "*1|$1|a|"], "-ERR rdmux cannot merge"),
            (Merge::Sum, [":1|", "-OOM|"], "-OOM|"),
            (Merge::Sum, [":1|", "+OK|"], "-ERR rdmux cannot merge"),
            (Merge::Least, ["*2|:1|:1|", "*2|:0|:1|"], "*2|:0|:1|"),
            (Merge::AnySuccess, ["-NOTBUSY|", "+OK|"], "+OK|"),
            (Merge::AnyValue, ["$-1|", "$1|k|"], "$1|k|"),
        ] {
            let (parts, mut output) = (parts.map(|part| part.replace('|', "\r\n")), Vec::new());
            merge.apply(&parts.each_ref().map(String::as_bytes), &mut output);
            let output = String::from_utf8(output).unwrap().replace("\r\n", "|");
            assert!(output.starts_with(expected), "{merge:?}: {output}");
        }
    }
}
