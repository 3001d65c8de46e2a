//! Reading the settings again, for a process that is running.

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::{Result, anyhow, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches};

use super::serve::{Role, Serve};
use super::sources;
use crate::server::Revision;
use crate::settings::Settings;

/// The settings that a process keeps until it ends, since its threads, listeners or pools are built on them.
const FIXED: [&str; 17] = [
    "listen",
    "metrics",
    "socket-mode",
    "threads",
    "cpus",
    "mode",
    "log-format",
    "links",
    "name",
    "share-subscriptions",
    "share-command",
    "lease-command",
    "pin-command",
    "cluster",
    "sentinel",
    "map",
    "read-from",
];

#[derive(Debug)]
pub(super) struct SettingsReader {
    /// From the subcommand's name on.
    arguments: Vec<OsString>,
    role: Role,
    /// The values that are in force.
    current: ArgMatches,
    /// The config came from a pipe, which can be read only once, so every setting keeps its value.
    is_config_pipe: bool,
}

impl SettingsReader {
    pub(super) fn new(arguments: &[OsString], matches: &ArgMatches, role: Role) -> Self {
        let current = matches
            .subcommand()
            .map(|(_, it)| it.clone())
            .unwrap_or_default();
        Self {
            arguments: arguments[1..].into(),
            role,
            is_config_pipe: sources::config_path(&current).is_some_and(|it| !it.is_file()),
            current,
        }
    }

    pub(super) fn role(&self) -> Role {
        self.role
    }

    /// Reads the config file, and every file that the settings name. `now` are the settings that are in force, and
    /// `take` replaces them or says why not.
    pub(super) fn read_again(
        &mut self,
        now: &Settings,
        take: &dyn Fn(Revision) -> Result<()>,
    ) -> Result<()> {
        let path = sources::config_path(&self.current).filter(|_| !self.is_config_pipe);
        let mut command = sources::apply(Serve::augment_args(Command::new("")), path.as_deref())?;
        let read = self.parse(&command)?;
        let (mut changed, mut deferred) = (Vec::new(), Vec::new());
        let all: BTreeMap<_, _> = sources::settings(&command)
            .map(|(name, it)| (name.to_owned(), it.get_id().clone()))
            .collect();
        for (name, id) in all {
            let values = |of: &ArgMatches| -> Vec<OsString> {
                of.get_raw(id.as_str())
                    .into_iter()
                    .flatten()
                    .map(Into::into)
                    .collect()
            };
            match values(&self.current) {
                old if old == values(&read) => {}
                old if self.is_config_pipe || FIXED.contains(&name.as_str()) => {
                    command = command.mut_arg(id, |it| it.default_values(old));
                    deferred.extend((!self.is_config_pipe).then_some(name));
                }
                _ => changed.push(name),
            }
        }
        let names = |list: &[String], name| list.iter().any(|it| it == name);
        ensure!(
            !names(&changed, "upstream")
                || !names(&deferred, "cluster") && !names(&deferred, "sentinel"),
            "upstream has changed together with cluster or sentinel, which decide what kind of server it names. That needs a restart"
        );
        let matches = self.parse(&command)?;
        let settings = Serve::from_arg_matches(&matches)?.into_settings(self.role, Some(now))?;
        take(Revision {
            settings,
            changed,
            deferred,
        })?;
        self.current = matches;
        Ok(())
    }

    fn parse(&self, command: &Command) -> Result<ArgMatches> {
        let matches = command.clone().try_get_matches_from(&self.arguments);
        matches.map_err(|error| anyhow!("{}", error.to_string().trim()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fixed_setting_exists_and_the_manual_names_it() {
        let command = Serve::augment_args(Command::new(""));
        let manual = include_str!("../../../docs/operations.md");
        let section = manual
            .split("\n## ")
            .find(|it| it.starts_with("Reloading"))
            .unwrap();
        for name in FIXED {
            assert!(sources::settings(&command).any(|it| it.0 == name), "{name}");
            assert!(section.contains(&format!("`{name}`")), "{name}");
        }
    }
}
