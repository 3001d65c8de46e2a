//! `rdmux-bench agent`: running the flows that a controller sends.

use std::io::BufReader;
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rdmux_diagnose::Host;
use subtle::ConstantTimeEq;

use super::flow::Runner;
use super::messages::{
    HEARTBEAT, News, Order, SILENCE, Summary, VERSION, read_token, receive, send,
};
use super::scenario::{Flow, check_flows};

const MAX_CONTROLLERS: usize = 16;

/// How long the other agents may take to get ready, or to end.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, clap::Args)]
pub(crate) struct Agent {
    /// Where to wait for a controller
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7390")]
    listen: String,

    /// A file with the secret that a controller must give. It is needed anywhere but on loopback
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

impl Agent {
    pub(crate) fn run(self) -> Result<()> {
        let token = read_token(self.token_file.as_deref())?;
        let failure = || format!("cannot listen on {}", self.listen);
        let addresses: Vec<_> = self
            .listen
            .to_socket_addrs()
            .with_context(failure)?
            .collect();
        ensure!(
            token.is_some() || addresses.iter().all(|address| address.ip().is_loopback()),
            "whoever reaches an agent can aim its load anywhere, so beyond loopback it needs a --token-file"
        );
        let listener = TcpListener::bind(&addresses[..]).with_context(failure)?;
        eprintln!("listening on {}", listener.local_addr()?);
        let controllers = AtomicUsize::new(0);
        thread::scope(|scope| {
            for stream in listener.incoming() {
                let Ok(stream) = stream else {
                    // It is out of descriptors, which takes time to pass.
                    thread::sleep(HEARTBEAT);
                    continue;
                };
                if controllers.load(Ordering::Relaxed) < MAX_CONTROLLERS {
                    controllers.fetch_add(1, Ordering::Relaxed);
                    let (token, controllers) = (token.as_deref(), &controllers);
                    scope.spawn(move || {
                        if let Err(error) = serve(&stream, token) {
                            eprintln!("a run has ended early: {error:#}");
                        }
                        controllers.fetch_sub(1, Ordering::Relaxed);
                    });
                }
            }
        });
        Ok(())
    }
}

/// Serves one controller, for one run.
pub(super) fn serve(stream: &TcpStream, token: Option<&str>) -> Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(SILENCE))?;
    stream.set_write_timeout(Some(SILENCE))?;
    let mut orders = BufReader::new(stream);
    let (flows, interval) = admit(&mut orders, token)
        .inspect_err(|error| drop(send(stream, &News::Refused(format!("{error:#}")))))?;

    let is_cancelled = AtomicBool::new(false);
    thread::scope(|scope| {
        let (sender, news) = mpsc::channel();
        let mut starters = Vec::new();
        for (place, flow) in flows.iter().enumerate() {
            let (starter, start) = mpsc::channel();
            let (sender, is_cancelled) = (sender.clone(), &is_cancelled);
            thread::Builder::new().spawn_scoped(scope, move || {
                run_flow(place, flow, interval, &start, is_cancelled, &sender)
            })?;
            starters.push(starter);
        }
        drop(sender);
        let result = conduct(&mut orders, starters, &news);
        is_cancelled.store(true, Ordering::Relaxed);
        result
    })
}

fn admit(orders: &mut BufReader<&TcpStream>, token: Option<&str>) -> Result<(Vec<Flow>, f64)> {
    let Order::Hello {
        version,
        token: given,
    } = receive(orders)?
    else {
        bail!("the controller did not start with a greeting");
    };
    let is_given = |token: &str| {
        token
            .as_bytes()
            .ct_eq(given.unwrap_or_default().as_bytes())
            .into()
    };
    ensure!(
        token.is_none_or(is_given),
        "the token is wrong or missing. Give both ends the same --token-file"
    );
    ensure!(
        version == VERSION,
        "the agent speaks version {VERSION}, and the controller {version}. Use one release for both"
    );
    send(*orders.get_ref(), &News::Welcome)?;
    let Order::Prepare { flows, interval } = receive(orders)? else {
        bail!("the controller sent no flows");
    };
    check_flows(&flows, interval).map(|()| (flows, interval))
}

/// Runs one flow. A failure to send its results is ignored, since it means that nobody waits for them.
fn run_flow(
    place: usize,
    flow: &Flow,
    interval: f64,
    start: &Receiver<Instant>,
    is_cancelled: &AtomicBool,
    news: &Sender<News>,
) {
    let runner = Runner::prepare(flow);
    let _ = news.send(News::Prepared);
    let Ok(origin) = start.recv() else {
        return;
    };
    let summary = match runner {
        Ok(runner) => runner.run(origin, interval, is_cancelled, |sample| {
            drop(news.send(News::Sample(place, sample)))
        }),
        Err(error) => Summary {
            failure: Some(format!("{error:#}")),
            ..Summary::default()
        },
    };
    let _ = news.send(News::Ended(place, summary));
}

/// Starts the flows together, and passes on what they say.
fn conduct(
    orders: &mut BufReader<&TcpStream>,
    starters: Vec<Sender<Instant>>,
    news: &Receiver<News>,
) -> Result<()> {
    let (stream, mut unprepared) = (*orders.get_ref(), starters.len());
    while unprepared > 0 {
        match news.recv_timeout(HEARTBEAT) {
            Ok(_) => unprepared -= 1,
            Err(_) => send(stream, &News::Counters(Vec::new()))?,
        }
    }
    let baseline = Host::local().counters();
    send(stream, &News::Prepared)?;
    stream.set_read_timeout(Some(CONTROLLER_TIMEOUT))?;
    let Order::Start { after, length } = receive(orders).context("lost the controller")? else {
        bail!("the controller did not say when to start");
    };
    let origin = Instant::now() + after.min(SILENCE);
    starters.iter().for_each(|starter| _ = starter.send(origin));

    let counters = || {
        News::Counters(
            Host::local()
                .counters()
                .iter()
                .map(|now| now.since(&baseline))
                .collect(),
        )
    };
    let mut next_beat = origin + HEARTBEAT;
    loop {
        let message = match news.recv_timeout(next_beat.saturating_duration_since(Instant::now())) {
            Ok(message) => message,
            Err(RecvTimeoutError::Timeout) => {
                next_beat = Instant::now() + HEARTBEAT;
                counters()
            }
            Err(RecvTimeoutError::Disconnected) => break,
        };
        send(stream, &message).context("lost the controller")?;
    }
    let report = || send(stream, &counters()).and_then(|()| send(stream, &News::Done));
    report()?;
    stream.set_read_timeout(Some(length.saturating_add(CONTROLLER_TIMEOUT)))?;
    let Order::Finish = receive(orders).context("lost the controller")? else {
        bail!("the controller did not end the run");
    };
    report()
}
