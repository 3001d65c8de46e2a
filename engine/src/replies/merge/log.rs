//! Merging `SLOWLOG GET` and `COMMANDLOG GET`.

use std::cmp::Reverse;

use rdmux_protocol::resp::{Arguments, Elements, encode_header, parse_integer};

use crate::resp::number;

/// How many entries a server gives if the request does not say.
const DEFAULT_COUNT: usize = 10;

pub(super) fn count_asked(request: &[u8]) -> usize {
    let count = Arguments::new(request).nth(2).and_then(parse_integer);
    count.map_or(DEFAULT_COUNT, |it| it.try_into().unwrap_or(usize::MAX))
}

/// Takes the newest entries of all the logs. Each keeps the number that its node gave it.
pub(super) fn merge(logs: Vec<Elements<'_>>, count: usize, output: &mut Vec<u8>) -> Option<()> {
    let timed = |entry| Some((number(Elements::of(entry)?.nth(1)?)?, entry));
    let mut entries: Vec<_> = (logs.into_iter().flatten().map(timed)).collect::<Option<_>>()?;
    entries.sort_by_key(|&(time, _)| Reverse(time));
    entries.truncate(count);
    encode_header(b'*', entries.len(), output);
    (entries.iter()).for_each(|(_, entry)| output.extend_from_slice(entry));
    Some(())
}
