//! The scenario file. It is a stored format: keys may be added, and none changed.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rdmux_client::Config;
use rdmux_diagnose::units;
use serde::{Deserialize, Deserializer, Serialize, de};

const MAX_FLOWS: usize = 1024;
const MAX_INTERVALS: f64 = 100_000.0;
const MAX_VALUE: usize = 64 << 20;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Scenario {
    pub(super) name: Option<String>,
    /// How much time each point of the results covers, in seconds.
    #[serde(default = "default_interval", deserialize_with = "seconds")]
    pub(super) interval: f64,
    /// Each source's `host:port`. With none, all flows run here.
    #[serde(default)]
    pub(super) agents: BTreeMap<String, String>,
    #[serde(default, rename = "flow")]
    pub(super) flows: Vec<Flow>,
}

/// It goes to its agent in the same form. It has no `Debug`, since the target may hold a password.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct Flow {
    #[serde(default)]
    pub(super) name: String,
    #[serde(default)]
    pub(super) source: String,
    pub(super) target: String,
    #[serde(default, deserialize_with = "seconds")]
    pub(super) start: f64,
    #[serde(deserialize_with = "seconds")]
    pub(super) duration: f64,
    /// Requests a second.
    #[serde(deserialize_with = "number")]
    pub(super) rate: f64,
    /// Each command's weight.
    #[serde(default = "default_mix", deserialize_with = "weights")]
    pub(super) mix: BTreeMap<Command, u32>,
    #[serde(
        default = "default_size",
        deserialize_with = "size",
        alias = "value_size"
    )]
    pub(super) value_size: usize,
    #[serde(default, deserialize_with = "tos")]
    pub(super) tos: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Command {
    #[serde(alias = "GET")]
    Get,
    #[serde(alias = "SET")]
    Set,
    #[serde(alias = "INCR")]
    Incr,
    #[serde(alias = "PING")]
    Ping,
}

impl std::fmt::Debug for Flow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Flow({})", self.name)
    }
}

impl Scenario {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let text = units::decode_text(&std::fs::read(path)?)
            .replace("\r\n", "\n")
            .replace('\r', "\n");
        // The parser's own message shows the line, which may hold a password.
        let mut scenario: Self = toml::from_str(&text).map_err(|error| {
            let before = text.bytes().take(error.span().unwrap_or_default().start);
            anyhow!(
                "line {}: {}",
                before.filter(|&byte| byte == b'\n').count() + 1,
                hide_logins(error.message())
            )
        })?;
        for (flow, number) in scenario
            .flows
            .iter_mut()
            .zip(1..)
            .filter(|(flow, _)| flow.name.is_empty())
        {
            flow.name = format!("flow {number}");
        }
        Ok(scenario)
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            !self.flows.is_empty(),
            "it has no flow. Add a [[flow]] with a target, a duration and a rate"
        );
        check_flows(&self.flows, self.interval)?;
        for (name, address) in &self.agents {
            ensure!(
                !address.contains(['/', '@']),
                "write the agent {name:?} as HOST:PORT, and not as a URL"
            );
        }
        for (at, flow) in self.flows.iter().enumerate() {
            ensure!(
                self.flows[..at].iter().all(|other| other.name != flow.name),
                "two flows are named {:?}",
                flow.name
            );
            ensure!(
                self.agents.is_empty() || self.agents.contains_key(&flow.source),
                "the source of {:?} is {:?}, and the agents are {:?}",
                flow.name,
                flow.source,
                self.agents.keys()
            );
        }
        Ok(())
    }
}

/// The parser quotes a value that is in the wrong place.
fn hide_logins(message: &str) -> String {
    match (message.find("://"), message.rfind('@')) {
        (Some(start), Some(end)) if start < end => {
            format!("{}://…{}", &message[..start], &message[end..])
        }
        _ => message.into(),
    }
}

/// An agent checks them again, since it cannot trust its caller to have.
pub(super) fn check_flows(flows: &[Flow], interval: f64) -> Result<()> {
    ensure!(
        flows.len() <= MAX_FLOWS,
        "there are more than {MAX_FLOWS} flows"
    );
    ensure!(
        (0.001..=60.0).contains(&interval),
        "the interval must be from 1ms to 60s"
    );
    for flow in flows {
        let check = || {
            flow.config()?;
            ensure!(
                (0.001..=1e8).contains(&flow.rate),
                "the rate must be from 0.001 to 100000000 requests a second"
            );
            ensure!(flow.duration > 0.0, "the duration must be above zero");
            ensure!(
                flow.end() / interval <= MAX_INTERVALS,
                "it lasts over {MAX_INTERVALS} intervals. Raise the interval"
            );
            ensure!(
                flow.mix.values().any(|&weight| weight > 0),
                "the mix needs a weight above zero"
            );
            ensure!(
                flow.value_size <= MAX_VALUE,
                "the value-size must be at most 64MiB"
            );
            Ok(())
        };
        check().with_context(|| format!("in the flow {:?}", flow.name))?;
    }
    Ok(())
}

impl Flow {
    pub(super) fn config(&self) -> Result<Config> {
        let mut config: Config = self.target.parse()?;
        config.link.tos = self.tos;
        Ok(config)
    }

    pub(super) fn requests(&self) -> u64 {
        (self.duration * self.rate).ceil() as u64
    }

    pub(super) fn end(&self) -> f64 {
        self.start + self.duration
    }
}

fn default_interval() -> f64 {
    0.1
}

fn default_mix() -> BTreeMap<Command, u32> {
    [(Command::Set, 1)].into()
}

fn default_size() -> usize {
    64
}

/// A number, or text with a unit.
fn text<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    Ok(match serde_json::Value::deserialize(input)? {
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    })
}

/// A number, which may be in quotes.
#[derive(Deserialize)]
#[serde(bound = "T: FromStr")]
struct Number<T>(#[serde(deserialize_with = "number")] T);

fn number<'de, D: Deserializer<'de>, T: FromStr>(input: D) -> Result<T, D::Error> {
    let text = text(input)?;
    (text.trim().parse())
        .map_err(|_| de::Error::custom("write a number, within the range that this key takes"))
}

fn weights<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<Command, u32>, D::Error> {
    let weights = BTreeMap::<Command, Number<u32>>::deserialize(input)?;
    Ok(weights
        .into_iter()
        .map(|(command, it)| (command, it.0))
        .collect())
}

fn tos<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u8>, D::Error> {
    Ok(Option::<Number<u8>>::deserialize(input)?.map(|it| it.0))
}

fn seconds<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    units::delay(&text(input)?)
        .as_ref()
        .map(Duration::as_secs_f64)
        .map_err(de::Error::custom)
}

fn size<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    units::size(&text(input)?).map_err(de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_may_be_in_quotes_and_survives_the_trip_to_an_agent() {
        let text = "target = 'db'\nduration = '2'\nrate = '100'\ntos = '106'\nmix = { get = '3', set = 1 }";
        let sent = serde_json::to_string(&toml::from_str::<Flow>(text).unwrap()).unwrap();
        let flow: Flow = serde_json::from_str(&sent).unwrap();
        assert_eq!(
            (flow.rate, flow.tos, flow.mix[&Command::Get]),
            (100.0, Some(106), 3)
        );
        assert!(toml::from_str::<Flow>(&text.replace("'106'", "300")).is_err());
    }
}
