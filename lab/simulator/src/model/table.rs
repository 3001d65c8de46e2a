//! The commands that the model has, and what it says of them in `COMMAND INFO`.

use super::Flavour;
use super::resp::{Words, array, bulk, integer, line, number};

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) name: &'static str,
    /// As in Redis: the number of words, or if negative the least number.
    arity: isize,
    flags: &'static str,
    keys: Keys,
}

#[derive(Clone, Copy, Debug)]
enum Keys {
    None,
    At(usize),
    /// From the first argument to the last, this many apart.
    Every(usize),
    /// The argument at this place counts them, and they are this many apart.
    Counted(usize, usize),
}

#[rustfmt::skip]
const ENTRIES: &[(&str, isize, &str, Keys)] = &[
    ("acl|whoami", 2, "", Keys::None),
    ("asking", 1, "", Keys::None),
    ("auth", -2, "no_auth", Keys::None),
    ("blpop", 3, "write blocking", Keys::At(1)),
    ("client|getname", 2, "", Keys::None),
    ("client|id", 2, "", Keys::None),
    ("client|info", 2, "", Keys::None),
    ("client|reply", 3, "", Keys::None),
    ("client|setname", 3, "", Keys::None),
    ("client|tracking", 3, "", Keys::None),
    ("client|unblock", 3, "", Keys::None),
    ("command|info", -2, "", Keys::None),
    ("config|get", 3, "", Keys::None),
    ("debug", -2, "", Keys::None),
    ("del", -2, "write", Keys::Every(1)),
    ("discard", 1, "", Keys::None),
    ("echo", 2, "", Keys::None),
    ("eval", -3, "", Keys::Counted(2, 1)),
    ("evalsha", -3, "", Keys::Counted(2, 1)),
    ("exec", 1, "", Keys::None),
    ("exists", -2, "readonly", Keys::Every(1)),
    ("function|restore", -3, "write", Keys::None),
    ("get", 2, "readonly", Keys::At(1)),
    ("hello", -1, "no_auth", Keys::None),
    ("info", -1, "", Keys::None),
    ("m.follow", -1, "readonly module", Keys::At(1)),
    ("m.import|prepare", -1, "module", Keys::None),
    ("m.import|set", -1, "write module", Keys::At(2)),
    ("mget", -2, "readonly", Keys::Every(1)),
    ("mset", -3, "write", Keys::Every(2)),
    ("msetex", -4, "write", Keys::Counted(1, 2)),
    ("multi", 1, "", Keys::None),
    ("ping", -1, "", Keys::None),
    ("pttl", 2, "readonly", Keys::At(1)),
    ("quit", -1, "no_auth", Keys::None),
    ("readonly", 1, "", Keys::None),
    ("reset", 1, "no_auth", Keys::None),
    ("script|load", 3, "", Keys::None),
    ("select", 2, "", Keys::None),
    ("set", -3, "write", Keys::At(1)),
    ("spublish", 3, "pubsub", Keys::At(1)),
    ("ssubscribe", -2, "pubsub", Keys::Every(1)),
    ("subscribe", -2, "pubsub", Keys::None),
    ("sunsubscribe", -1, "pubsub", Keys::Every(1)),
    ("unsubscribe", -1, "pubsub", Keys::None),
    ("unwatch", 1, "", Keys::None),
    ("wait", 3, "", Keys::None),
    ("watch", -2, "", Keys::Every(1)),
];

/// A real server compares names as C strings, once a name's hash has led it to the right bucket.
/// The model acts as if the hash always did.
fn c_string(word: &[u8]) -> Vec<u8> {
    word.split(|&byte| byte == 0)
        .next()
        .unwrap_or_default()
        .to_ascii_lowercase()
}

fn entries(flavour: Flavour) -> impl Iterator<Item = Entry> {
    let all = ENTRIES.iter().map(|&(name, arity, flags, keys)| Entry {
        name,
        arity,
        flags,
        keys,
    });
    all.filter(move |entry| entry.name != "msetex" || flavour == Flavour::Valkey)
}

impl Entry {
    pub(super) fn find(words: &Words, flavour: Flavour) -> Option<Self> {
        let (name, subcommand) = (c_string(&words[0]), words.get(1));
        entries(flavour).find(
            |entry| match entry.name.as_bytes().strip_prefix(&name[..]) {
                Some([b'|', rest @ ..]) => subcommand.is_some_and(|word| c_string(word) == rest),
                rest => rest == Some(b""),
            },
        )
    }

    pub(super) fn takes(&self, words: &Words) -> bool {
        words.len() as isize == self.arity || self.arity < 0 && words.len() as isize >= -self.arity
    }

    pub(super) fn has(&self, flag: &str) -> bool {
        self.flags.split(' ').any(|given| given == flag)
    }

    pub(super) fn is_refused_in_multi(&self, flavour: Flavour) -> bool {
        flavour == Flavour::Valkey && matches!(self.name, "multi" | "watch" | "client|reply")
    }

    pub(super) fn keys<'a>(&self, words: &'a Words) -> Vec<&'a [u8]> {
        let (first, step, count) = match self.keys {
            Keys::None => (0, 1, 0),
            Keys::At(place) => (place, 1, 1),
            Keys::Every(step) => (1, step, usize::MAX),
            Keys::Counted(place, step) => (place + 1, step, number(&words[place]).unwrap_or(0)),
        };
        words
            .iter()
            .skip(first)
            .step_by(step)
            .take(count)
            .map(Vec::as_slice)
            .collect()
    }

    fn describe(&self, flavour: Flavour) -> Vec<u8> {
        let no_multi = self.is_refused_in_multi(flavour).then_some("no_multi");
        let flags = self.flags.split_whitespace().chain(no_multi);
        let first = match self.keys {
            Keys::At(place) => place,
            _ => 0,
        };
        description(self.name, flags.collect(), first, Vec::new())
    }
}

fn description(
    name: &str,
    flags: Vec<&str>,
    first_key: usize,
    subcommands: Vec<Vec<u8>>,
) -> Vec<u8> {
    let flags = array(flags.iter().map(|flag| line(&format!("+{flag}"))));
    let [key, none] = [integer(first_key), array([])];
    let start = [bulk(name), integer(-1), flags, key.clone(), key, integer(1)];
    array(
        start
            .into_iter()
            .chain([none.clone(), none.clone(), none, array(subcommands)]),
    )
}

/// One element of the reply to `COMMAND INFO`.
pub(super) fn describe(name: &[u8], flavour: Flavour) -> Option<Vec<u8>> {
    let name = c_string(name);
    let is_under = |entry: &Entry| {
        entry
            .name
            .as_bytes()
            .starts_with(&[&name[..], b"|"].concat())
    };
    let subcommands: Vec<_> = (entries(flavour).filter(is_under))
        .map(|it| it.describe(flavour))
        .collect();
    match entries(flavour).find(|entry| entry.name.as_bytes() == name) {
        Some(entry) => Some(entry.describe(flavour)),
        None if subcommands.is_empty() => None,
        None => Some(description(
            str::from_utf8(&name).ok()?,
            Vec::new(),
            0,
            subcommands,
        )),
    }
}

/// The reply to `COMMAND`.
pub(crate) fn describe_all(flavour: Flavour) -> Vec<u8> {
    let mut names: Vec<_> = ENTRIES
        .iter()
        .filter_map(|it| it.0.split('|').next())
        .collect();
    names.dedup();
    array(
        names
            .iter()
            .filter_map(|name| describe(name.as_bytes(), flavour)),
    )
}
