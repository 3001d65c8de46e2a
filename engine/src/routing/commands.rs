//! What the engine knows of each command: the built-in table, the operator's overrides, and what the
//! server has said of the rest.

use std::collections::HashSet;
use std::time::Duration;

use rdmux_protocol::command::{Behaviour, Command, Table};
use rdmux_protocol::resp::{Arguments, Elements};

use crate::driver::{Settings, Time, Topology};

/// How long a description is believed. That a command is missing is believed only until the next
/// sweep, since its module may soon be loaded.
const DESCRIPTION_LIFE: Duration = Duration::from_secs(60);

/// How many answers are remembered, whatever names the clients make up.
const MAX_ANSWERS: usize = 1024;

/// No server has a command with a longer name.
const MAX_NAME: usize = 128;

#[derive(Debug, Default)]
pub(crate) struct Commands {
    described: Table,
    descriptions: usize,
    /// When the oldest description was learned.
    described_at: Time,
    missing: HashSet<Vec<u8>>,
}

impl Commands {
    /// A request's entry and its behaviour. That is `Unknown` or `UnknownClient` only if the server
    /// has yet to be asked.
    #[inline(always)] // Left to itself, the compiler makes every request pay for the call.
    pub(crate) fn classify<'a>(
        &'a self,
        request: &[u8],
        settings: &Settings,
        topology: &'a Topology,
    ) -> (&'a Command, Behaviour) {
        use Behaviour::*;
        let command = Command::of(request);
        match command.behaviour() {
            Unknown | UnknownClient => self.classify_unknown(request, settings, topology),
            behaviour @ (Read | Write | Script) if !settings.overrides.is_empty() => {
                // No flag can make a script safer than it is.
                let stricter = overridden(request, settings).filter(|&listed| listed != Write);
                (command, stricter.unwrap_or(behaviour))
            }
            behaviour => (command, behaviour),
        }
    }

    #[inline(never)]
    fn classify_unknown<'a>(
        &'a self,
        request: &[u8],
        settings: &Settings,
        topology: &'a Topology,
    ) -> (&'a Command, Behaviour) {
        use Behaviour::*;
        let is_known = |command: &&Command| !matches!(command.behaviour(), Unknown | UnknownClient);
        let in_cluster = topology.commands().map(|table| table.find(request));
        let command = (in_cluster.filter(is_known)).unwrap_or_else(|| self.described.find(request));
        let listed = overridden(request, settings).filter(|_| Behaviour::of(request) == Unknown);
        let behaviour = match listed {
            Some(listed) => listed,
            None if is_known(&command) => command.behaviour(),
            None if Table::is_shareable_module_command(request) => Write,
            // The server refuses a command that it lacks, which harms no link.
            None if full_name(request).is_none_or(|name| self.missing.contains(&name)) => Read,
            None => command.behaviour(),
        };
        (command, behaviour)
    }

    /// Takes the reply to `COMMAND INFO name`. Returns what the command does if the reply does not
    /// describe it: nothing if the server lacks it, and anything if the server would not say.
    pub(crate) fn learn(&mut self, name: Vec<u8>, reply: &[u8], now: Time) -> Behaviour {
        match Elements::of(reply).and_then(|mut entries| entries.next()) {
            Some(b"$-1\r\n" | b"*-1\r\n" | b"_\r\n") => {
                if self.missing.len() < MAX_ANSWERS {
                    self.missing.insert(name);
                }
                return Behaviour::Read;
            }
            Some(_) => {
                if self.descriptions.is_multiple_of(MAX_ANSWERS) {
                    (self.described, self.described_at) = (Table::default(), now);
                }
                self.descriptions += 1;
                self.described.learn(&[&name], reply);
            }
            None => {}
        }
        Behaviour::Pin
    }

    pub(crate) fn sweep(&mut self, now: Time) {
        self.missing.clear();
        if now >= self.described_at + DESCRIPTION_LIFE {
            (self.described, self.descriptions) = (Table::default(), 0);
        }
    }
}

fn overridden(request: &[u8], settings: &Settings) -> Option<Behaviour> {
    let name = Arguments::new(request).next()?;
    let mut overrides = settings.overrides.iter();
    let found = overrides.find(|(listed, _)| name.eq_ignore_ascii_case(listed.as_bytes()));
    found.map(|&(_, behaviour)| behaviour)
}

/// The name as `COMMAND INFO` takes it, such as `json.get` or `client|foo`.
pub(crate) fn full_name(request: &[u8]) -> Option<Vec<u8>> {
    let mut arguments = Arguments::new(request);
    let (prefix, name): (&[u8], _) = match Behaviour::of(request) {
        Behaviour::UnknownClient => (b"client|", arguments.nth(1)?),
        _ => (b"", arguments.next()?),
    };
    (prefix.len() + name.len() <= MAX_NAME).then(|| [prefix, name].concat().to_ascii_lowercase())
}
