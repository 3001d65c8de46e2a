//! Settings from the config file and the environment.
//!
//! Each becomes the default of the flag of the same name, so there is one list of settings, one
//! parser for each, and a flag always wins.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command};
use rdmux_diagnose::units::decode_text;
use toml::de::{DeTable, DeValue};

use super::{tls, values};

/// These flags are not settings, so neither the config file nor a variable can give them a default.
const FLAGS_ONLY: [&str; 4] = ["config", "check", "help", "json"];

pub(super) fn config_path(flags: &ArgMatches) -> Option<PathBuf> {
    let variable = std::env::var_os("RDMUX_CONFIG").filter(|path| !path.is_empty());
    flags
        .get_one("config")
        .cloned()
        .or(variable.map(PathBuf::from))
}

/// Applies a config file, and then the environment.
pub(super) fn apply(mut command: Command, path: Option<&Path>) -> Result<Command> {
    if let Some(path) = path {
        command = apply_file(command, path)?;
    }
    apply_environment(command)
}

fn apply_file(command: Command, path: &Path) -> Result<Command> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let folder = path.parent().unwrap_or(Path::new(""));
    apply_text(command, &decode_text(&bytes), folder)
        .map_err(|error| anyhow!("{}, {error:#}", path.display()))
}

fn apply_text(mut command: Command, text: &str, folder: &Path) -> Result<Command> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let text: String = text.lines().map(|line| quote_units(line) + "\n").collect();
    let line = |offset: usize| {
        let before = text.trim_end().bytes().take(offset);
        format!("line {}", before.filter(|&byte| byte == b'\n').count() + 1)
    };
    // The parser's own message shows the line, which may hold a password.
    let table = DeTable::parse(&text).map_err(|error| {
        anyhow!(
            "{}: {}. Write each setting once, as in: upstream = \"rdma://192.0.2.1\"",
            line(error.span().unwrap_or_default().start),
            error.message()
        )
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let mut seen = Vec::new();
    for (key, value) in entries {
        let name = key.get_ref().to_ascii_lowercase().replace('_', "-");
        let apply = || {
            ensure!(!seen.contains(&name), "{name} is set twice. Keep one");
            let mut texts = texts(&name, value.get_ref())?;
            let setting = find(&command, &name)?;
            if setting
                .get_value_names()
                .is_some_and(|names| names == ["FILE"])
            {
                texts
                    .iter_mut()
                    .for_each(|text| *text = folder.join(&*text).into());
            }
            set(command, &setting, texts, &name)
        };
        command = apply().with_context(|| line(key.span().start))?;
        seen.push(name);
    }
    Ok(command)
}

/// TOML has no units, but `size = 1mb` and `time = 3s` can mean only one thing.
fn quote_units(line: &str) -> String {
    let setting = line.split('#').next().unwrap_or(line).split_once('=');
    let has_unit = |value: &str| {
        value.ends_with(|c: char| c.is_ascii_alphabetic())
            && (values::size(value).is_ok() || values::delay(value).is_ok())
    };
    match setting {
        Some((key, value)) if has_unit(value.trim()) => format!("{key}= \"{}\"", value.trim()),
        _ => line.into(),
    }
}

/// A value, as it would be written after its flag.
fn texts(name: &str, value: &DeValue<'_>) -> Result<Vec<OsString>> {
    let scalar = |value: &DeValue<'_>| -> Result<OsString> {
        Ok(match value {
            DeValue::String(text) => text.to_string(),
            DeValue::Boolean(flag) => flag.to_string(),
            DeValue::Float(number) => number.as_str().into(),
            DeValue::Integer(number) if number.radix() == 8 && name == "socket-mode" => {
                number.as_str().into()
            }
            DeValue::Integer(number) => {
                i128::from_str_radix(number.as_str(), number.radix())?.to_string()
            }
            DeValue::Table(_) => bail!(
                "there are no sections. Remove [{}], and keep what is under it",
                name.escape_debug()
            ),
            _ => bail!(
                "{} takes text, a number, or a list of those",
                name.escape_debug()
            ),
        }
        .into())
    };
    match value {
        DeValue::Array(items) => items.iter().map(|item| scalar(item.get_ref())).collect(),
        _ => Ok(vec![scalar(value)?]),
    }
}

pub(super) fn settings(command: &Command) -> impl Iterator<Item = (&str, &Arg)> {
    let named = command
        .get_arguments()
        .filter_map(|arg| Some((arg.get_long()?, arg)));
    named.filter(|(name, _)| !FLAGS_ONLY.contains(name))
}

fn find(command: &Command, name: &str) -> Result<Arg> {
    if let Some((_, setting)) = settings(command).find(|(known, _)| *known == name) {
        return Ok(setting.clone());
    }
    let likeness = |known: &str| strsim::jaro_winkler(known, name);
    let nearest = (settings(command).map(|(known, _)| known))
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .filter(|known| likeness(known) > 0.8);
    let advice = match (tls::advice_for_redis_option(name), nearest) {
        (Some(advice), _) => advice.replace("--", ""),
        _ if name.contains("pass") || name.contains("auth") => {
            "Clients log in for themselves, and rdmux's own login is in the file that control-login names".into()
        }
        (_, Some(known)) => format!("Did you mean {known}?"),
        (_, None) => "The settings are the flags in `rdmux proxy --help`".into(),
    };
    bail!("there is no setting {}. {advice}", name.escape_debug())
}

/// Applies the variables such as `RDMUX_RING_SIZE`. An empty one counts as unset.
fn apply_environment(mut command: Command) -> Result<Command> {
    let all: Vec<_> = settings(&command)
        .map(|(name, arg)| (name.to_owned(), arg.clone()))
        .collect();
    for (name, setting) in all {
        let variable = format!("RDMUX_{}", name.to_ascii_uppercase().replace('-', "_"));
        let texts = match std::env::var_os(&variable).filter(|value| !value.is_empty()) {
            None => continue,
            Some(value) if is_list(&setting) => {
                let items = value.to_string_lossy();
                items.split(',').map(|item| item.trim().into()).collect()
            }
            Some(value) => vec![value],
        };
        command = set(command, &setting, texts, &variable)?;
    }
    Ok(command)
}

fn is_list(setting: &Arg) -> bool {
    matches!(setting.get_action(), ArgAction::Append)
}

/// `name` is what the user called the setting.
fn set(command: Command, setting: &Arg, texts: Vec<OsString>, name: &str) -> Result<Command> {
    ensure!(
        texts.len() == 1 || is_list(setting),
        "{name} takes one value, and not a list"
    );
    let trial = (Arg::new("value")
        .long("value")
        .value_name("V")
        .ignore_case(true))
    .value_delimiter(setting.get_value_delimiter())
    .value_parser(setting.get_value_parser().clone());
    let mut trial = Command::new("")
        .no_binary_name(true)
        .disable_help_flag(true)
        .arg(trial);
    for text in &texts {
        let argument: OsString = ["--value=".as_ref(), text.as_os_str()]
            .into_iter()
            .collect();
        if let Err(error) = trial.try_get_matches_from_mut([argument]) {
            let message = error.to_string().replace("'--value <V>'", name);
            let words: Vec<_> = message
                .trim_start_matches("error:")
                .split_whitespace()
                .collect();
            bail!("{}", words.join(" "));
        }
    }
    Ok(command.mut_arg(setting.get_id(), |arg| arg.default_values(texts)))
}
