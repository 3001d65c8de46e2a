//! Making one reply out of several nodes' replies.

mod scan;

use std::collections::BTreeSet;

use rdmux_protocol::command::Merge;
use rdmux_protocol::resp::{Elements, encode_header, parse_integer};

pub(crate) use scan::ScanPlace;

use crate::resp::is_error;

const UNEXPECTED: &[u8] =
    b"-ERR rdmux cannot merge the nodes' replies, which are not of the usual form\r\n";

/// Except for [`Merge::AnySuccess`], the first error stands for all the replies.
#[derive(Debug)]
pub(crate) enum Merger {
    /// The list says, for [`Merge::Values`], which part each key of the request is in.
    By(Merge, Vec<u32>),
    /// There is one part, whose cursor is to be rewritten.
    Scan(ScanPlace),
}

impl Merger {
    pub(crate) fn apply(&self, parts: &[&[u8]], rng: &mut fastrand::Rng) -> Vec<u8> {
        let decisive = match self {
            Self::By(Merge::AnySuccess, _) => {
                parts.iter().find(|it| !is_error(it)).or(parts.first())
            }
            _ => parts.iter().find(|part| is_error(part)),
        };
        let mut output = Vec::new();
        match decisive {
            Some(reply) => reply.to_vec(),
            None if self.combine(parts, rng, &mut output).is_none() => UNEXPECTED.into(),
            None => output,
        }
    }

    fn combine(
        &self,
        parts: &[&[u8]],
        rng: &mut fastrand::Rng,
        output: &mut Vec<u8>,
    ) -> Option<()> {
        let arrays = || (parts.iter().map(|part| Elements::of(part))).collect::<Option<Vec<_>>>();
        match self {
            Self::By(Merge::Same, _) => output.extend_from_slice(parts.first()?),
            Self::By(Merge::Sum, _) => {
                let sum = parts
                    .iter()
                    .try_fold(0_usize, |sum, part| sum.checked_add(number(part)?))?;
                encode_header(b':', sum, output);
            }
            Self::By(Merge::AnyValue, _) => {
                let is_value = |part: &&&[u8]| !matches!(**part, b"$-1\r\n" | b"_\r\n");
                let values: Vec<_> = parts.iter().filter(is_value).collect();
                output.extend_from_slice(rng.choice(values).or(parts.first())?);
            }
            Self::By(Merge::Union, _) => {
                let elements: BTreeSet<_> = arrays()?.into_iter().flatten().collect();
                encode_header(b'*', elements.len(), output);
                elements
                    .iter()
                    .for_each(|element| output.extend_from_slice(element));
            }
            Self::By(Merge::Tallies, _) => {
                let mut arrays = arrays()?;
                let count = arrays.first()?.remaining();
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
            Self::By(Merge::Least, _) => {
                let mut arrays = arrays()?;
                let count = arrays.first()?.remaining();
                encode_header(b'*', count, output);
                for _ in 0..count {
                    let numbers = arrays.iter_mut().map(|array| number(array.next()?));
                    encode_header(b':', numbers.min()??, output);
                }
            }
            Self::By(Merge::Values, part_of_key) => {
                let mut arrays = arrays()?;
                encode_header(b'*', part_of_key.len(), output);
                for &part in part_of_key {
                    output.extend_from_slice(arrays.get_mut(part as usize)?.next()?);
                }
            }
            Self::By(..) => return None,
            Self::Scan(place) => place.rewrite(parts.first()?, output)?,
        }
        Some(())
    }
}

fn number(reply: &[u8]) -> Option<usize> {
    parse_integer(reply.strip_prefix(b":")?.trim_ascii_end())?
        .try_into()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_or_a_strange_reply_is_never_merged_into_an_answer() {
        for (merge, parts, expected) in [
            (Merge::Values, ["*1|_|", "*2|$1|a|$-1|"], "*3|$1|a|_|$-1|"),
            (
                Merge::Values,
                ["*1|_|", "*1|$1|a|"],
                "-ERR rdmux cannot merge",
            ),
            (Merge::Sum, [":1|", "-OOM|"], "-OOM|"),
            (Merge::Sum, [":1|", "+OK|"], "-ERR rdmux cannot merge"),
            (Merge::Least, ["*2|:1|:1|", "*2|:0|:1|"], "*2|:0|:1|"),
            (Merge::AnySuccess, ["-NOTBUSY|", "+OK|"], "+OK|"),
            (Merge::AnyValue, ["$-1|", "$1|k|"], "$1|k|"),
        ] {
            let parts = parts.map(|part| part.replace('|', "\r\n"));
            let (merger, rng) = (
                Merger::By(merge, vec![1, 0, 1]),
                &mut fastrand::Rng::with_seed(0),
            );
            let output = merger.apply(&parts.each_ref().map(String::as_bytes), rng);
            let output = String::from_utf8(output).unwrap().replace("\r\n", "|");
            assert!(output.starts_with(expected), "{merge:?}: {output}");
        }
    }
}
