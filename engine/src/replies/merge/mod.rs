//! Making one reply out of several nodes' replies.

mod connections;
mod effect;
mod info;
mod log;
mod scan;

use std::borrow::Cow;
use std::collections::BTreeSet;

use rdmux_protocol::command::Merge;
use rdmux_protocol::resp::{Arguments, Elements, encode_header};

pub(crate) use effect::Effect;
pub(crate) use scan::ScanPlace;

use crate::driver::{NodeId, Topology};
use crate::resp::{is_error, number};

const UNEXPECTED: &[u8] =
    b"-ERR rdmux cannot merge the nodes' replies, which are not of the usual form\r\n";

/// How to make one reply out of the replies to the parts of a request. If the merger [needs every
/// shard](Self::needs_every_shard), the first error stands for all the replies.
#[derive(Debug)]
pub(crate) enum Merger {
    /// The list says, for [`Merge::Values`], which part each key of the request is in.
    By(Merge, Vec<u32>),
    /// There is one part, whose cursor is to be rewritten.
    Scan(ScanPlace),
    /// The replies are to `INFO`, from some or all of this many shards.
    Info(usize),
    /// They are the newest entries of a log, of which this many were asked for.
    Log(usize),
    /// They describe connections to these nodes.
    Connections(Vec<NodeId>),
    /// There is one part, which describes the tracking of a client whose invalidations go to this id.
    Tracking(i64),
    /// The parts change something, so an error must say if some of them have run.
    Effect(Box<Effect>),
    /// Each part is one slot's transaction. For each of the client's commands, these are the parts that have a
    /// piece of it, and how those pieces' replies merge if there are several.
    Transaction(Vec<(Vec<u32>, Option<Merger>)>),
}

impl Merger {
    /// For a request that goes whole to several nodes.
    pub(crate) fn of(merge: Merge, request: &[u8], topology: &Topology) -> Self {
        let name = Arguments::new(request).next().unwrap_or_default();
        match merge {
            Merge::Report if name.eq_ignore_ascii_case(b"info") => {
                Self::Info(topology.primaries().len())
            }
            Merge::Report => Self::Log(log::count_asked(request)),
            _ => Self::By(merge, Vec::new()),
        }
    }

    /// The same merger, for parts that change something in these places.
    pub(crate) fn with_effect(self, places: Vec<String>, missed: Vec<String>) -> Self {
        Self::Effect(Box::new(Effect {
            merger: self,
            places,
            missed,
        }))
    }

    /// Whether the request fails if one shard does. `INFO` must not, since many clients send it
    /// when they connect.
    pub(crate) fn needs_every_shard(&self) -> bool {
        !matches!(self, Self::By(Merge::AnySuccess, _) | Self::Info(_))
    }

    pub(crate) fn apply(&self, parts: &[&[u8]], rng: &mut fastrand::Rng) -> Vec<u8> {
        if let Self::Effect(effect) = self {
            return effect.apply(parts, rng);
        }
        let mut successes = parts.iter().filter(|it| !is_error(it));
        let decisive = match self {
            Self::By(Merge::AnySuccess, _) => successes.next().or(parts.first()),
            Self::Info(_) => parts.first().filter(|_| successes.next().is_none()),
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
            Self::By(Merge::SumByName, _) => {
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
            Self::By(Merge::Min, _) => {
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
            Self::Transaction(commands) => {
                let mut arrays = arrays()?;
                encode_header(b'*', commands.len(), output);
                for (parts, merger) in commands {
                    let pieces = parts.iter().map(|&it| arrays.get_mut(it as usize)?.next());
                    let pieces = pieces.collect::<Option<Vec<_>>>()?;
                    match merger {
                        Some(merger) => output.extend(merger.apply(&pieces, rng)),
                        None => output.extend_from_slice(pieces.first()?),
                    }
                }
            }
            Self::By(..) | Self::Effect(_) => return None,
            Self::Scan(place) => place.rewrite(parts.first()?, output)?,
            Self::Connections(nodes) => connections::merge(parts, nodes, output)?,
            Self::Tracking(target) => connections::name_target(parts.first()?, *target, output)?,
            Self::Info(shards) => info::merge(parts, *shards, output)?,
            Self::Log(count) => log::merge(arrays()?, *count, output)?,
        }
        Some(())
    }
}

/// The text of a bulk string, or of the verbatim string that stands for it in RESP3.
fn text_of(reply: &[u8]) -> Option<Cow<'_, str>> {
    let mut parts = reply
        .strip_suffix(b"\r\n")?
        .splitn(2, |&byte| byte == b'\n');
    let text = match (parts.next()?.first()?, parts.next()?) {
        (b'$', text) => text,
        (b'=', text) => text.strip_prefix(b"txt:")?,
        _ => return None,
    };
    Some(String::from_utf8_lossy(text))
}

/// Encodes text as the same type of string as `like`.
fn encode_text(text: &str, like: &[u8], output: &mut Vec<u8>) {
    let format = if like.starts_with(b"=") { "txt:" } else { "" };
    encode_header(like[0], format.len() + text.len(), output);
    output.extend([format, text, "\r\n"].map(str::as_bytes).concat());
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
            (Merge::Min, ["*2|:1|:1|", "*2|:0|:1|"], "*2|:0|:1|"),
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
