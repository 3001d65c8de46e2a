//! `rdmux-bench run`: having every agent run its part of a scenario.

use std::io::BufReader;
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rdmux_diagnose::page::Page;

use super::messages::{News, Order, SILENCE, VERSION, read_token, receive, send};
use super::results::{HostResult, Results};
use super::scenario::Scenario;

/// Time enough for every agent to hear when to start.
const LEAD: Duration = Duration::from_millis(300);

/// What the one source is called when no agents are named.
const LOCAL: &str = "local";

#[derive(Debug, clap::Args)]
pub(crate) struct Run {
    /// The scenario, in TOML
    scenario: PathBuf,

    /// Where a source's agent is, in place of what the scenario says; may be repeated
    #[arg(long, value_name = "NAME=HOST:PORT")]
    agent: Vec<String>,

    /// Send every flow here, in place of its own target
    #[arg(long, value_name = "URL")]
    target: Option<String>,

    /// A file with the agents' secret
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Print JSON in place of the tables
    #[arg(long)]
    json: bool,

    /// Also write a page of charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

/// An agent that has been given its flows.
#[derive(Debug)]
struct Session {
    news: BufReader<TcpStream>,
    round_trip: Duration,
    host: HostResult,
}

impl Run {
    pub(crate) fn run(self) -> Result<()> {
        let mut scenario = self
            .read_scenario()
            .with_context(|| format!("cannot use {}", self.scenario.display()))?;
        if let Some(path) = &self.html {
            let token_file = self.token_file.as_ref().unwrap_or(&self.scenario);
            Page::check_destination(path, &[&self.scenario, token_file])?;
        }
        let mut token = read_token(self.token_file.as_deref())?;
        if scenario.agents.is_empty() {
            let secret = token.insert(format!("{:x}", fastrand::u128(..)));
            scenario
                .agents
                .insert(LOCAL.into(), start_local_agent(secret.clone())?);
            scenario
                .flows
                .iter_mut()
                .for_each(|flow| flow.source = LOCAL.into());
        }
        let results = Results::new(&scenario, conduct(&scenario, token)?);
        let saved = (self.html.as_ref()).map_or(Ok(()), |path| results.page().save(path));
        match self.json {
            true => println!("{}", serde_json::to_string(&results)?),
            false => results.write_text(&mut std::io::stdout().lock())?,
        }
        saved?;
        let failures = results.failures();
        ensure!(
            failures.is_empty(),
            "the results are incomplete:\n{}",
            failures.join("\n")
        );
        Ok(())
    }

    fn read_scenario(&self) -> Result<Scenario> {
        let mut scenario = Scenario::read(&self.scenario)?;
        scenario.name.get_or_insert_with(|| {
            self.scenario
                .file_stem()
                .unwrap_or_default()
                .display()
                .to_string()
        });
        for agent in &self.agent {
            let (name, address) = agent
                .split_once('=')
                .context("write --agent NAME=HOST:PORT")?;
            scenario.agents.insert(name.into(), address.into());
        }
        if let Some(target) = &self.target {
            scenario
                .flows
                .iter_mut()
                .for_each(|flow| flow.target.clone_from(target));
        }
        scenario.check().map(|()| scenario)
    }
}

fn start_local_agent(token: String) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?.to_string();
    // The controller reports whatever goes wrong.
    thread::spawn(move || super::agent::serve(&listener.accept()?.0, Some(&token)));
    Ok(address)
}

/// An agent that cannot be had stops the run before it starts. One that is lost later only ends its own flows.
fn conduct(scenario: &Scenario, token: Option<String>) -> Result<Vec<HostResult>> {
    let mut sessions = Vec::new();
    for (name, address) in &scenario.agents {
        let session = Session::open(name, address, scenario, token.clone());
        sessions
            .push(session.with_context(|| format!("cannot use the agent {name} at {address}"))?);
    }
    for session in &mut sessions {
        session.attempt(|session| session.await_news(|news| matches!(news, News::Prepared)));
    }

    let end = scenario
        .flows
        .iter()
        .map(|flow| flow.end())
        .fold(0.0, f64::max);
    let style = ProgressStyle::with_template("{bar:40} {percent}%, {eta} left")?;
    let progress = ProgressBar::new((end / scenario.interval) as u64).with_style(style);
    let origin = Instant::now() + LEAD;
    thread::scope(|scope| {
        for session in &mut sessions {
            let (length, progress) = (Duration::from_secs_f64(end), &progress);
            scope.spawn(move || session.attempt(|session| session.run(origin, length, progress)));
        }
    });
    progress.finish_and_clear();
    for session in &mut sessions {
        session.attempt(|session| {
            send(session.news.get_ref(), &Order::Finish)?;
            session.await_news(|news| matches!(news, News::Done))
        });
    }
    Ok(sessions.into_iter().map(|session| session.host).collect())
}

impl Session {
    fn open(name: &str, address: &str, scenario: &Scenario, token: Option<String>) -> Result<Self> {
        let mut attempts = address
            .to_socket_addrs()?
            .map(|address| TcpStream::connect_timeout(&address, SILENCE));
        let first = attempts.next().context("it has no address")?;
        let stream = first
            .or_else(|error| attempts.flatten().next().ok_or(error))
            .context("start `rdmux-bench agent` there")?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(SILENCE))?;
        stream.set_write_timeout(Some(SILENCE))?;
        let flows: Vec<_> = scenario
            .flows
            .iter()
            .filter(|flow| flow.source == name)
            .cloned()
            .collect();
        let asked_at = Instant::now();
        send(
            &stream,
            &Order::Hello {
                version: VERSION,
                token,
            },
        )?;
        let mut session = Self {
            news: BufReader::new(stream),
            round_trip: Duration::ZERO,
            host: HostResult::new(name, &flows),
        };
        session.await_news(|news| matches!(news, News::Welcome))?;
        session.round_trip = asked_at.elapsed();
        send(
            session.news.get_ref(),
            &Order::Prepare {
                flows,
                interval: scenario.interval,
            },
        )?;
        Ok(session)
    }

    /// Takes a step, unless the agent has been lost.
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) {
        if self.host.failure.is_none() {
            self.host.failure = step(self).err().map(|error| format!("{error:#}"));
        }
    }

    fn run(&mut self, origin: Instant, length: Duration, progress: &ProgressBar) -> Result<()> {
        let after = origin.saturating_duration_since(Instant::now() + self.round_trip / 2);
        send(self.news.get_ref(), &Order::Start { after, length })?;
        self.await_news(|news| {
            if let News::Sample(_, sample) = news {
                progress.set_position(progress.position().max(sample.index as u64));
            }
            matches!(news, News::Done)
        })
    }

    /// Records what the agent says, up to the awaited message.
    fn await_news(&mut self, is_awaited: impl Fn(&News) -> bool) -> Result<()> {
        loop {
            match receive(&mut self.news)? {
                News::Refused(reason) => bail!("{}", rdmux_diagnose::units::printable(&reason)),
                news if is_awaited(&news) => return Ok(()),
                news => self.host.record(news)?,
            }
        }
    }
}
