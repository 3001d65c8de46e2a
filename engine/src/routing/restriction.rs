//! The commands that a server can keep for its local clients.
//!
//! With `enable-debug-command local` and its kin, a server runs them only for a connection from its own host, and
//! rdmux's links may be such. So for a remote client rdmux reads those settings, and makes the decision itself.

use rdmux_protocol::resp::{Arguments, Elements};

use crate::resp::{bulk_text, command};

/// The settings that only a client with [`Restriction::Config`] may change.
const PROTECTED_CONFIGS: [&str; 4] = [
    "dir",
    "dbfilename",
    "lua-enable-insecure-api",
    "lua-enable-deprecated-api",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Restriction {
    Debug,
    Module,
    Config,
}

impl Restriction {
    /// What a request needs. The part of it that has yet to arrive is assumed to be the worst.
    pub(crate) fn of(request: &[u8]) -> Option<Self> {
        let mut words = Arguments::new(request);
        let mut count = words.remaining();
        let mut may_be = |names: &[&str]| {
            let is_declared = count > 0;
            count = count.saturating_sub(1);
            is_declared && words.next().is_none_or(|it| is_one_of(it, names))
        };
        let name = Arguments::new(request).next();
        let is = |it| name.is_none_or(|name| is_one_of(name, &[it]));
        if may_be(&["debug"]) {
            Some(Self::Debug)
        } else if is("module") {
            may_be(&["load", "loadex", "unload"]).then_some(Self::Module)
        } else if is("config") && may_be(&["set"]) {
            let pairs = Arguments::new(request).remaining().saturating_sub(1) / 2;
            let is_protected = |_| (may_be(&PROTECTED_CONFIGS), may_be(&[])).0;
            (0..pairs).any(is_protected).then_some(Self::Config)
        } else {
            None
        }
    }

    fn setting(self) -> &'static str {
        match self {
            Self::Debug => "enable-debug-command",
            Self::Module => "enable-module-command",
            Self::Config => "enable-protected-configs",
        }
    }

    /// The request whose reply says who may run these commands.
    pub(crate) fn question() -> Vec<u8> {
        command(&[b"CONFIG", b"GET", b"enable-*"])
    }

    /// Why a remote client is refused, given the reply to the [`question`](Self::question). A server cuts a
    /// command's name to 128 bytes when it quotes it, and these texts serve as such names.
    pub(crate) fn refusal(self, settings: &[u8]) -> Option<String> {
        let (what, setting) = match self {
            Self::Debug => ("DEBUG command not allowed", self.setting()),
            Self::Module => ("MODULE command not allowed", self.setting()),
            Self::Config => ("can't set protected config", self.setting()),
        };
        let Some(items) = Elements::of(settings) else {
            return Some(format!(
                "rdmux: {what} for a remote client that may not run CONFIG GET {setting}"
            ));
        };
        let value = items
            .map(bulk_text)
            .skip_while(|&it| it != Some(setting.as_bytes()));
        (value.take(2).last() == Some(Some(b"local")))
            .then(|| format!("rdmux: {what} for a remote client, since {setting} is local"))
    }
}

/// Compares as a server does, which reads a name only up to a zero byte.
pub(crate) fn is_one_of(word: &[u8], names: &[&str]) -> bool {
    names.iter().any(|name| {
        let (start, rest) = word.split_at(name.len().min(word.len()));
        start.eq_ignore_ascii_case(name.as_bytes()) && rest.first().is_none_or(|&it| it == 0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(text: &str) -> Vec<u8> {
        command(&text.split(' ').map(str::as_bytes).collect::<Vec<_>>())
    }

    #[test]
    fn it_knows_the_restricted_commands_in_any_spelling() {
        use Restriction::*;
        for (text, expected) in [
            ("debug sleep 0", Some(Debug)),
            ("DEBUG\0x sleep 0", Some(Debug)),
            ("debugger", None),
            ("MODULE LOADEX m.so", Some(Module)),
            ("module list", None),
            ("module", None),
            ("CONFIG SET maxmemory 1 DIR /tmp", Some(Config)),
            ("config set\0 dbfilename\0x f", Some(Config)),
            ("CONFIG SET proc-title-template dir", None),
            ("CONFIG GET dir", None),
            ("SET debug 1", None),
        ] {
            assert_eq!(Restriction::of(&request(text)), expected, "{text}");
        }
    }

    #[test]
    fn a_request_that_is_cut_short_may_be_any() {
        let whole = request("CONFIG SET maxmemory 1 appendonly no");
        assert_eq!(Restriction::of(&whole[..8]), Some(Restriction::Debug));
        assert_eq!(Restriction::of(&whole[..40]), Some(Restriction::Config));
        assert_eq!(Restriction::of(&request("SET key value")[..16]), None);
    }
}
