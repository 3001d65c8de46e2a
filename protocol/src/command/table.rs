//! The built-in commands together with those that a server has described.

use std::collections::HashMap;

use super::builtin::{self, FOR_ANY_NODE, PIN, SHAREABLE_MODULE_COMMANDS};
use super::keys::{Extent, KeySpec};
use super::{
    Behaviour, CHANNELS, CONTAINER, Command, HIDDEN_KEYS, Merge, NO_MULTI, READ_ONLY, Routing,
};
use crate::resp::{Arguments, Elements, parse_integer};

/// The longest name that is learned, with its subcommand.
const MAX_NAME: usize = 128;

/// One server's commands. It starts with the built-in ones, and learns the others.
#[derive(Clone, Debug, Default)]
pub struct Table {
    /// By name in lower case, such as `json.get` or `ft.cursor|read`.
    described: HashMap<Box<[u8]>, Command>,
}

impl Table {
    /// The entry for a request. A built-in entry comes before the server's description.
    #[inline]
    pub fn find(&self, request: &[u8]) -> &Command {
        let command = Command::of(request);
        match command.behaviour {
            Behaviour::Unknown | Behaviour::UnknownClient => {
                self.find_described(request).unwrap_or(command)
            }
            _ => command,
        }
    }

    /// Which nodes of a cluster a request for this command is for. A subcommand that is not built in, such as a new
    /// one of `ACL`, may have to reach every node. It goes where the server's `request_policy` says, and with none
    /// it is taken to be about one node.
    #[inline]
    pub fn routing(&self, command: &Command, request: &[u8]) -> Routing {
        let is_unlisted = command.has(CONTAINER)
            && command.routing == Routing::ByKey
            && command.key_specs[0].is_none()
            && matches!(command.behaviour, Behaviour::Read | Behaviour::Write)
            && command.number != 0;
        match is_unlisted {
            true => self.route_subcommand(request),
            false => command.routing,
        }
    }

    fn route_subcommand(&self, request: &[u8]) -> Routing {
        let mut arguments = Arguments::new(request);
        let [name, subcommand] = [(); 2].map(|()| arguments.next().unwrap_or_default());
        let is = |word: &[u8], text: &str| word.eq_ignore_ascii_case(text.as_bytes());
        let is_listed = |(container, words): &(&str, &str)| {
            is(name, container) && words.split(' ').any(|it| is(subcommand, it))
        };
        match self.get(name, Some(subcommand)).map(Command::routing) {
            _ if is(subcommand, "help") || FOR_ANY_NODE.iter().any(is_listed) => Routing::ByKey,
            Some(routing @ (Routing::AllNodes(_) | Routing::Primaries(_))) => routing,
            _ => Routing::OneNode,
        }
    }

    /// Whether the server has said that this command, inside `MULTI`, aborts the transaction.
    pub fn is_refused_in_multi(&self, request: &[u8]) -> bool {
        (self.find_described(request)).is_some_and(|command| command.has(NO_MULTI))
    }

    /// Whether a request is for one of the commands of the modules that come with Redis and Valkey
    /// that are known neither to block nor to leave state on their connection.
    pub fn is_shareable_module_command(request: &[u8]) -> bool {
        Arguments::new(request).next().is_some_and(is_shareable)
    }

    /// Learns from the reply to `COMMAND`, or to `COMMAND INFO` for these `names`, in either version
    /// of RESP. A name differs from its description's if the command has been renamed.
    ///
    /// A command gets [`Behaviour::Read`] or [`Behaviour::Write`] only where the description shows
    /// that sharing a connection is safe. One with no key may be about its connection, and gets
    /// [`Behaviour::Pin`]. A module's may block whatever its flags say, and gets
    /// [`Behaviour::Block`] unless it is [known](Self::is_shareable_module_command).
    pub fn learn(&mut self, names: &[&[u8]], reply: &[u8]) {
        for (at, entry) in elements(reply).enumerate() {
            let Some(description) = Description::parse(entry) else {
                continue;
            };
            let name = names.get(at).copied().unwrap_or(description.name);
            self.insert(name, description.to_command());
            for subcommand in elements(description.subcommands).filter_map(Description::parse) {
                let (_, suffix) = split_name(subcommand.name);
                self.insert(&[name, b"|", suffix].concat(), subcommand.to_command());
            }
        }
    }

    fn insert(&mut self, name: &[u8], command: Command) {
        if name.len() <= MAX_NAME {
            (self.described).insert(name.to_ascii_lowercase().into(), command);
        }
    }

    fn find_described(&self, request: &[u8]) -> Option<&Command> {
        let mut arguments = Arguments::new(request);
        let name = arguments.next()?;
        let command = self.get(name, None);
        if !(command.or(builtin::lookup(name, b"")))?.has(CONTAINER) || arguments.remaining() == 0 {
            return command;
        }
        match arguments.next() {
            Some(subcommand) if !subcommand.contains(&0) => {
                // A subcommand that the description lacks may be newer than the description.
                let is_builtin = builtin::lookup(name, b"").is_some();
                (self.get(name, Some(subcommand))).or(command.filter(|_| !is_builtin))
            }
            _ => Some(&PIN),
        }
    }

    fn get(&self, name: &[u8], subcommand: Option<&[u8]>) -> Option<&Command> {
        let mut buffer = [b'|'; MAX_NAME];
        let length = name.len() + subcommand.map_or(0, |word| 1 + word.len());
        let full_name = buffer.get_mut(..length)?;
        full_name[..name.len()].copy_from_slice(name);
        if let Some(word) = subcommand {
            full_name[name.len() + 1..].copy_from_slice(word);
        }
        full_name.make_ascii_lowercase();
        self.described.get(&*full_name)
    }
}

/// One entry of the reply to `COMMAND`. Each field but the name is an encoded reply, and is empty if
/// the server is too old to send it.
struct Description<'a> {
    name: &'a [u8],
    flags: &'a [u8],
    /// The first key, the last and the step, which is all that Redis 6 says of keys.
    key_range: [&'a [u8]; 3],
    categories: &'a [u8],
    tips: &'a [u8],
    key_specs: &'a [u8],
    subcommands: &'a [u8],
}

impl<'a> Description<'a> {
    fn parse(entry: &'a [u8]) -> Option<Self> {
        let mut fields = Elements::of(entry)?;
        let [
            name,
            _arity,
            flags,
            first,
            last,
            step,
            categories,
            tips,
            key_specs,
            subcommands,
        ] = [(); 10].map(|()| fields.next().unwrap_or_default());
        Some(Self {
            name: text(name)?,
            flags,
            key_range: [first, last, step],
            categories,
            tips,
            key_specs,
            subcommands,
        })
    }

    fn to_command(&self) -> Command {
        let mut command = self.add_keys(Command::new(Behaviour::Pin));
        let has_keys = command.key_specs[0].is_some() || command.has(HIDDEN_KEYS);
        command.behaviour = self.behaviour(has_keys);
        for (flag, is_set) in [
            (READ_ONLY, self.is_read_only()),
            (NO_MULTI, has_word(self.flags, "no_multi")),
            (CONTAINER, elements(self.subcommands).next().is_some()),
        ] {
            if is_set {
                command.flags |= flag;
            }
        }
        // `FT.CURSOR` must go to the node that made the cursor. That is the node that gets every
        // command with no key, so it needs no routing of its own.
        let is_cursor = split_name(self.name).0.eq_ignore_ascii_case(b"ft.cursor");
        if !has_keys && !is_cursor {
            command.routing = self.routing();
        }
        command
    }

    /// The routing that the tips of a command with no key ask for.
    fn routing(&self) -> Routing {
        let tip = |name: &[u8]| elements(self.tips).find_map(|it| text(it)?.strip_prefix(name));
        let merge = match tip(b"response_policy:") {
            Some(b"all_succeeded") => Some(Merge::Same),
            Some(b"one_succeeded") => Some(Merge::AnySuccess),
            Some(b"agg_sum") => Some(Merge::Sum),
            _ => None,
        };
        match (tip(b"request_policy:"), merge) {
            (None, _) => Routing::ByKey,
            (Some(b"all_nodes"), Some(merge)) => Routing::AllNodes(merge),
            (Some(b"all_shards"), Some(merge)) => Routing::Primaries(merge),
            _ => Routing::OneNode,
        }
    }

    fn behaviour(&self, has_keys: bool) -> Behaviour {
        use Behaviour::*;
        let has_flag = |flag| has_word(self.flags, flag);
        let shared = if self.is_read_only() { Read } else { Write };
        let (name, _) = split_name(self.name);
        if let Some(original) = builtin::lookup(name, b"") {
            // The server has renamed a built-in command. Only a behaviour that does not depend on
            // the arguments carries over to the new name.
            return match original.behaviour {
                _ if original.has(CONTAINER) => Pin,
                _ if has_flag("blocking") || original.has(super::STREAM_READ) => Block,
                behaviour @ (Read | Write | Script | Block | Apart) => behaviour,
                _ => Pin,
            };
        }
        let is_about_connection = has_flag("pubsub")
            || has_flag("no_auth")
            || (["@connection", "@transaction", "@pubsub"].iter())
                .any(|category| has_word(self.categories, category));
        // Redis 6 has no `module` flag, and sends no key specifications. All its own commands are
        // built in here, so any other is a module's.
        let is_modules = has_flag("module") || self.key_specs.is_empty();
        match () {
            _ if is_about_connection => Pin,
            _ if has_flag("blocking") => Block,
            _ if is_shareable(name) => shared,
            _ if is_modules && (has_keys || self.is_read_only()) => Block,
            _ if has_keys => shared,
            _ => Pin,
        }
    }

    fn is_read_only(&self) -> bool {
        has_word(self.flags, "readonly") && !has_word(self.flags, "write")
    }

    fn add_keys(&self, mut command: Command) -> Command {
        for entry in elements(self.key_specs) {
            command = match parse_key_spec(entry) {
                Some(spec) => command.with_keys(spec),
                None => command.flagged(HIDDEN_KEYS),
            };
            let flags = field(entry, "flags").unwrap_or_default();
            if has_word(flags, "not_key") {
                command.flags |= CHANNELS;
            }
        }
        if elements(self.key_specs).next().is_none() {
            if let Some(spec) = self.parse_key_range() {
                command = command.with_keys(spec);
            }
            if has_word(self.flags, "movablekeys") {
                command.flags |= HIDDEN_KEYS;
            }
        }
        command
    }

    fn parse_key_range(&self) -> Option<KeySpec> {
        let [first, last, step] = self.key_range;
        let (first, last) = (small(first).filter(|&first| first > 0)?, number(last)?);
        let last = if last < 0 {
            last
        } else {
            last - i64::from(first)
        };
        Some(KeySpec::at(first, extent(last, 0)?).every(small(step)?))
    }
}

/// Returns `None` for keys that the server cannot describe, or that are searched for from the end.
fn parse_key_spec(entry: &[u8]) -> Option<KeySpec> {
    let part = |name| field(field(entry, name)?, "spec");
    let (begin, find) = (part("begin_search")?, part("find_keys")?);
    let extent = match field(find, "lastkey") {
        Some(last) => extent(number(last)?, small(field(find, "limit")?)?)?,
        None => Extent::Counted {
            count_at: small(field(find, "keynumidx")?)?,
            first_at: small(field(find, "firstkey")?)?,
        },
    };
    let start = small(field(begin, "index").or(field(begin, "startfrom"))?)?;
    let spec = KeySpec::at(start, extent).every(small(field(find, "keystep")?)?);
    spec.after(field(begin, "keyword").and_then(text).unwrap_or_default())
}

fn extent(last: i64, limit: u8) -> Option<Extent> {
    Some(match last {
        0.. => Extent::Fixed(last.try_into().ok()?),
        -1 if limit > 1 => Extent::Part(limit),
        _ => Extent::AllBut((-(last + 1)).try_into().ok()?),
    })
}

fn is_shareable(name: &[u8]) -> bool {
    SHAREABLE_MODULE_COMMANDS.iter().any(|(prefix, endings)| {
        name.split_at_checked(prefix.len())
            .is_some_and(|(start, end)| {
                start.eq_ignore_ascii_case(prefix.as_bytes())
                    && (endings.split(' '))
                        .any(|ending| end.eq_ignore_ascii_case(ending.as_bytes()))
            })
    })
}

/// Splits `client|list` into its command and its subcommand.
fn split_name(name: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = name.splitn(2, |&byte| byte == b'|');
    [(); 2].map(|()| parts.next().unwrap_or_default()).into()
}

fn elements(aggregate: &[u8]) -> impl Iterator<Item = &[u8]> {
    Elements::of(aggregate).into_iter().flatten()
}

/// A value of a map, which RESP2 gives as an array of its keys and values in turn.
fn field<'a>(map: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let mut items = Elements::of(map)?;
    std::iter::from_fn(|| items.next().zip(items.next()))
        .find(|(key, _)| text(key) == Some(name.as_bytes()))
        .map(|(_, value)| value)
}

fn has_word(list: &[u8], word: &str) -> bool {
    elements(list).any(|item| text(item) == Some(word.as_bytes()))
}

fn text(string: &[u8]) -> Option<&[u8]> {
    match string.strip_suffix(b"\r\n")? {
        [b'+', text @ ..] => Some(text),
        [b'$', rest @ ..] => Some(&rest[memchr::memchr(b'\n', rest)? + 1..]),
        _ => None,
    }
}

fn number(integer: &[u8]) -> Option<i64> {
    parse_integer(integer.strip_prefix(b":")?.trim_ascii_end())
}

fn small(integer: &[u8]) -> Option<u8> {
    number(integer)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A reply to `COMMAND INFO` for a module's command that has no key and asks for special routing.
    fn description(name: &str) -> String {
        format!(
            "*1\r\n*10\r\n+{name}\r\n:-2\r\n*2\r\n+readonly\r\n+module\r\n:0\r\n:0\r\n:0\r\n*0\r\n\
             *1\r\n+request_policy:special\r\n*0\r\n*0\r\n"
        )
    }

    #[test]
    fn a_new_subcommand_goes_where_its_tips_say() {
        let entry = |name: &str, tips: &str, subcommands: &str| {
            format!(
                "*10\r\n+{name}\r\n:-2\r\n*0\r\n:0\r\n:0\r\n:0\r\n*0\r\n{tips}*0\r\n{subcommands}"
            )
        };
        let (none, tips) = (
            "*0\r\n",
            "*2\r\n+request_policy:all_nodes\r\n+response_policy:all_succeeded\r\n",
        );
        let subcommands = [("acl|setrole", tips), ("acl|other", none)];
        let subcommands = subcommands
            .map(|(name, tips)| entry(name, tips, none))
            .concat();
        let mut table = Table::default();
        let acl = entry("acl", none, &format!("*2\r\n{subcommands}"));
        table.learn(&[], format!("*1\r\n{acl}").as_bytes());
        for (subcommand, expected) in [
            ("SETROLE", Routing::AllNodes(Merge::Same)),
            ("OTHER", Routing::OneNode),
            ("NOSUCH", Routing::OneNode),
            ("WHOAMI", Routing::ByKey),
        ] {
            let mut request = Vec::new();
            crate::resp::encode_command(&[b"ACL", subcommand.as_bytes()], &mut request);
            assert_eq!(table.routing(table.find(&request), &request), expected);
        }
    }

    #[test]
    fn a_search_cursor_is_read_where_the_search_ran() {
        let routing = |name: &str| {
            let (mut table, mut request) = (Table::default(), Vec::new());
            table.learn(&[], description(name).as_bytes());
            crate::resp::encode_command(
                &[name, "READ", "index", "7"].map(str::as_bytes),
                &mut request,
            );
            (
                table.find(&request).behaviour(),
                table.find(&request).routing(),
            )
        };
        assert_eq!(routing("FT.CURSOR"), (Behaviour::Read, Routing::ByKey));
        assert_eq!(routing("OTHER.CURSOR").1, Routing::OneNode);
    }
}
