//! Where each command has its keys, from the server's own table.
//!
//! One key is enough to choose a node.

use std::collections::HashMap;

use rdmux_client::{Frame, Resp3Frame};
use rdmux_protocol::resp::{Arguments, parse_integer};

use super::plan::{POLICIES, Policy};
use super::{field, items};

const MAX_NAME: usize = 128;

/// By name in lower case, such as `get` or `object|encoding`.
#[derive(Debug, Default)]
pub(super) struct Commands(HashMap<Box<[u8]>, Command>);

#[derive(Debug, Default)]
pub(super) struct Command {
    pub(super) policy: Policy,
    pub(super) is_refused_in_multi: bool,
    /// The groups of keys that it may have.
    specs: Vec<Spec>,
    /// It may have keys that the specs do not find.
    is_incomplete: bool,
    has_channels: bool,
    has_subcommands: bool,
}

#[derive(Debug)]
struct Spec {
    /// The argument to start from. If there is a keyword, the group follows that.
    start: usize,
    keyword: Option<Box<[u8]>>,
    extent: Extent,
}

#[derive(Clone, Copy, Debug)]
enum Extent {
    One,
    /// They run to about the end.
    Several,
    /// An argument counts them. Both places are from the start of the group.
    Counted {
        count: usize,
        first: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Keys<'a> {
    None,
    Sole(&'a [u8]),
    First(&'a [u8]),
    /// It has a slot as a key does, but is never turned away while that is moving.
    Channel(&'a [u8]),
    /// Only a node can tell.
    Unknown,
}

impl Commands {
    /// Reads the reply to `COMMAND`.
    pub(super) fn parse(reply: &Frame) -> Self {
        let mut commands = Self::default();
        for entry in items(Some(reply)) {
            let entry = items(Some(entry));
            commands.add(entry);
            for subcommand in items(entry.get(9)) {
                commands.add(items(Some(subcommand)));
            }
        }
        let policies: HashMap<&[u8], Policy> = (POLICIES.iter())
            .flat_map(|(policy, names)| names.split(' ').map(|name| (name.as_bytes(), *policy)))
            .collect();
        for name in policies.keys() {
            commands.entry(name);
        }
        // A subcommand with no policy of its own has its command's.
        for (name, command) in &mut commands.0 {
            let container = name.split(|&byte| byte == b'|').next().unwrap_or_default();
            let policy = policies.get(&**name).or(policies.get(container));
            command.policy = policy.copied().unwrap_or(command.policy);
        }
        commands
    }

    fn add(&mut self, entry: &[Frame]) {
        let Some(name) = entry.first().and_then(Frame::as_bytes) else {
            return;
        };
        let has = |list: usize, start: &str| {
            let mut words = items(entry.get(list)).iter().filter_map(Frame::as_str);
            words.any(|word| word.starts_with(start))
        };
        let command = self.entry(&name.to_ascii_lowercase());
        command.is_refused_in_multi = has(2, "no_multi");
        let given = items(entry.get(8));
        command.specs = given.iter().filter_map(Spec::parse).collect();
        command.is_incomplete = command.specs.len() < given.len();
        let mut flags = given
            .iter()
            .flat_map(|spec| items(field(Some(spec), "flags")));
        command.has_channels = flags.any(|flag| flag.as_str() == Some("not_key"));
        if given.is_empty() {
            // Before Redis 7 there is only a range.
            let [first, last] = [3, 4].map(|at| place(entry.get(at)));
            command.is_incomplete = has(2, "movablekeys");
            command
                .specs
                .extend(first.filter(|&first| first > 0).map(|start| Spec {
                    start,
                    keyword: None,
                    extent: if last == first {
                        Extent::One
                    } else {
                        Extent::Several
                    },
                }));
        }
        if has(7, "request_policy:") && command.specs.is_empty() {
            command.policy = Policy::Refuse("its answer would be one node's only");
        }
    }

    fn entry(&mut self, name: &[u8]) -> &mut Command {
        if let Some(bar) = name.iter().position(|&byte| byte == b'|') {
            self.0
                .entry(name[..bar].into())
                .or_default()
                .has_subcommands = true;
        }
        self.0.entry(name.into()).or_default()
    }

    #[inline]
    pub(super) fn find(&self, request: &[u8]) -> Option<&Command> {
        let (mut arguments, mut buffer) = (Arguments::new(request), [b'|'; MAX_NAME]);
        let mut get = |start: usize| {
            let word = arguments.next()?;
            let name = buffer.get_mut(..start + word.len())?;
            name[start..].copy_from_slice(word);
            name.make_ascii_lowercase();
            Some((self.0.get(&*name)?, name.len()))
        };
        let (command, length) = get(0)?;
        let subcommand = command.has_subcommands.then(|| get(length + 1)).flatten();
        Some(subcommand.map_or(command, |(subcommand, _)| subcommand))
    }
}

impl Command {
    #[inline]
    pub(super) fn keys<'a>(&self, request: &'a [u8]) -> Keys<'a> {
        let mut groups = self.specs.iter().filter_map(|spec| spec.find(request));
        match groups.next() {
            Some((channel, _)) if self.has_channels => Keys::Channel(channel),
            Some((key, true)) if !self.is_incomplete && groups.next().is_none() => Keys::Sole(key),
            Some((key, _)) => Keys::First(key),
            None if self.is_incomplete => Keys::Unknown,
            None => Keys::None,
        }
    }
}

impl Spec {
    /// Returns `None` for one that the server cannot describe, or that is searched for from the end.
    fn parse(spec: &Frame) -> Option<Self> {
        let part = |name| field(field(Some(spec), name), "spec");
        let (begin, find) = (part("begin_search"), part("find_keys"));
        let extent = match (field(find, "lastkey"), place(field(find, "keynumidx"))) {
            (Some(last), _) if place(Some(last)) == Some(0) => Extent::One,
            (Some(_), _) => Extent::Several,
            (None, count) => Extent::Counted {
                count: count?,
                first: place(field(find, "firstkey"))?,
            },
        };
        Some(Self {
            start: place(field(begin, "index").or(field(begin, "startfrom")))?,
            keyword: field(begin, "keyword")
                .and_then(Frame::as_bytes)
                .map(Into::into),
            extent,
        })
    }

    /// The group's first key, and whether it is the only one.
    #[inline]
    fn find<'a>(&self, request: &'a [u8]) -> Option<(&'a [u8], bool)> {
        let mut arguments = Arguments::new(request);
        arguments.by_ref().take(self.start).for_each(drop);
        if let Some(keyword) = &self.keyword {
            arguments.find(|argument| argument.eq_ignore_ascii_case(keyword))?;
        }
        match self.extent {
            Extent::One => Some((arguments.next()?, true)),
            Extent::Several => Some((arguments.next()?, arguments.remaining() == 0)),
            Extent::Counted { count, first } => {
                let count =
                    parse_integer(arguments.clone().nth(count)?).filter(|&count| count > 0)?;
                Some((arguments.nth(first)?, count == 1))
            }
        }
    }
}

/// A number that is not negative.
fn place(frame: Option<&Frame>) -> Option<usize> {
    match frame? {
        Frame::Number { data, .. } => (*data).try_into().ok(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use rdmux_client::Connection;
    use rdmux_testkit::{Server, encode};

    use super::*;

    #[test]
    fn keys_are_found_where_a_real_server_has_them() {
        let server = Server::redis(&[]);
        let reply = Connection::open(server.url())
            .unwrap()
            .call(["COMMAND"])
            .unwrap();
        let commands = Commands::parse(&reply);
        let (sole, first) = (Keys::Sole(b"k"), Keys::First(b"k"));
        for (words, expected) in [
            ("set k v", sole),
            ("DEL k", sole),
            ("DEL k b", first),
            ("RENAME k b", first),
            ("Object Encoding k", sole),
            ("EVAL script 1 k arg", sole),
            ("EVAL script 2 k b", first),
            ("EVAL script 0 arg", Keys::None),
            ("ZUNIONSTORE k 1 b", first),
            ("BLMPOP 0 1 k LEFT", sole),
            ("XREAD COUNT 1 streams k 0", first),
            ("SORT k STORE b", first),
            ("SPUBLISH k hello", Keys::Channel(b"k")),
            ("PING", Keys::None),
            ("GET", Keys::None),
        ] {
            let request = encode(&words.split(' ').collect::<Vec<_>>());
            assert_eq!(
                commands.find(&request).unwrap().keys(&request),
                expected,
                "{words}"
            );
        }
    }
}
