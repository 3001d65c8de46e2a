//! The command line.

mod analyze;
mod discover;
mod memory;
mod reload;
mod run;
mod serve;
mod share;
mod sources;
mod tls;
mod urls;
mod valkey;
mod values;
mod watch;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::error::{ContextKind, ContextValue};
use clap::{Arg, ArgMatches, CommandFactory, FromArgMatches, Parser};
use rdmux_transport::Address;

use crate::{doctor, logging, pause, server, status, top};
use reload::SettingsReader;
use serve::{Role, Serve};

const ADDRESSES: &str = "\
Addresses:
  rdma://HOST[:PORT]   InfiniBand or RoCE, as Valkey's --rdma-port speaks it
  urma://HOST[:PORT]   the same protocol over UnifiedBus (experimental)
  shm:///PATH          the same protocol over shared memory, on one host
  tcp://HOST[:PORT]    also redis://HOST[:PORT], HOST:PORT, or :PORT for loopback
  unix:///PATH         a Unix socket
  rediss://HOST[:PORT] TLS over TCP; also rdma+tls:// and shm+tls://, between two rdmux ends";

const WORDS: &str = "\
Words:
  link        a connection from rdmux to the server. Many clients use a shared link at once
  side link   a link that one client has to itself: leased while it blocks or watches, or pinned
              for good, as when it subscribes
  ring        one of the two buffers at each end of an RDMA or shared-memory link";

const PROXY: &str = "
  rdmux proxy --upstream rdma://192.0.2.1
  rdmux proxy --listen :6380 --upstream rdma://192.0.2.1 tcp://192.0.2.1 --metrics :8379
  rdmux proxy --cluster --upstream rdma://192.0.2.1:7000 rdma://192.0.2.2:7000";

const GATEWAY: &str = "
  rdmux gateway --listen rdma://192.0.2.1 --upstream :6379 --allow 192.0.2.0/24";

const STATUS: &str = "\
A link is a connection from rdmux to the server, which is called the upstream. Its use is one of:
  shared      many clients use it at once
  leased      one client has it for now, as while it blocks or watches
  spare       it waits to be leased again
  pinned      one client has it for good, for the reason in that client's row
  dedicated   one client has it, in dedicated mode
  checker     rdmux checks logins on it

An RDMA or shared-memory link shows four counts of bytes, and an RDMA link its number on the card (queue pair):
  tx.offset, tx.posted   written, and sent. A lasting gap means that the peer is slow
  rx.offset, rx.pos      received, and read. A lasting gap means that a client is slow

A client is `upgraded` if it uses shared memory under `rdmux run`.";

const SWITCH_OVER: &str = "
  rdmux pause
  # Promote the replica, name it as upstream in the config file, and send rdmux SIGHUP.
  rdmux resume";

/// The flags that `-h` shows, which are those that most users need.
const PROXY_FLAGS: [&str; 13] = [
    "listen",
    "upstream",
    "config",
    "check",
    "threads",
    "metrics",
    "control_login",
    "cache",
    "cache_staleness",
    "cluster",
    "sentinel",
    "valkey_memlock",
    "upstream_ca",
];
const GATEWAY_FLAGS: [&str; 9] = [
    "listen", "upstream", "config", "check", "threads", "metrics", "allow", "tls_cert", "tls_key",
];

const RUN: &str = "
  rdmux run -- redis-benchmark -t get
  rdmux run --save-library /usr/local/lib/librdmux_preload.so";

const DOCTOR: &str = "
  rdmux doctor
  rdmux doctor rdma://192.0.2.1";

/// The settings that `rdmux doctor --help` shows. It takes all the others too.
const DOCTOR_FLAGS: [&str; 12] = [
    "url",
    "json",
    "config",
    "control_login",
    "threads",
    "ring_size",
    "source",
    "connect_timeout",
    "upstream_ca",
    "upstream_server_name",
    "upstream_cert",
    "upstream_key",
];

/// Carries Redis traffic over RDMA.
#[derive(Debug, Parser)]
#[command(version, after_help = format!("{ADDRESSES}\n\nExamples:{PROXY}{GATEWAY}{DOCTOR}"))]
enum Cli {
    /// Runs beside Redis clients, and takes their traffic to Valkey or to a gateway
    #[command(
after_help = format!("Examples:{PROXY}\n\n--help lists every flag, and the forms of addresses."),
after_long_help = format!("{ADDRESSES}\n\n{WORDS}\n\nExamples:{PROXY}"),
)]
    Proxy(Serve),
    /// Runs beside a stock Redis, and gives it an RDMA port
    #[command(
after_help = format!("Examples:{GATEWAY}\n\n--help lists every flag, and the forms of addresses."),
after_long_help = format!("{ADDRESSES}\n\n{WORDS}\n\nExamples:{GATEWAY}"),
)]
    Gateway(Serve),
    /// Runs a program, whose connections to an rdmux on this host then use shared memory
    #[command(after_help = format!("Examples:{RUN}"))]
    Run(run::Run),
    /// Checks this host's RDMA devices and limits, and a server. It takes the proxy's flags
    #[command(after_help = format!("Examples:{DOCTOR}"))]
    Doctor {
        /// The server to try [default: the configured upstreams]. A password comes from the URL,
        /// from --control-login or from REDISCLI_AUTH
        url: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        serve: Serve,
    },
    /// Lists a running proxy's or gateway's clients and links
    #[command(after_help = STATUS)]
    Status {
        /// Where it listens [default: every one on this host]
        #[arg(value_parser = urls::ADDRESS)]
        url: Option<Address>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Shows a running proxy's or gateway's rates, hottest keys, largest replies and slowest clients
    Top {
        /// Where it listens [default: the only one on this host]
        #[arg(value_parser = urls::ADDRESS)]
        url: Option<Address>,
        /// The time between frames
        #[arg(long, value_name = "TIME", default_value = "1s", value_parser = values::duration)]
        interval: Duration,
        /// Print this many frames as plain text, and stop. Output to a pipe is plain too
        #[arg(long, value_name = "N", value_parser = values::count)]
        count: Option<usize>,
        /// Print each frame as one line of JSON
        #[arg(long)]
        json: bool,
    },
    /// Has a running proxy hold new requests, and returns when nothing is in flight
    ///
    /// A gateway can be paused too, for programs that reach it directly. Proxies in front of it would take that for an
    /// outage, so pause those in its place.
    #[command(after_help = format!("Example:{SWITCH_OVER}"))]
    Pause {
        /// Where it listens [default: the only one on this host]
        #[arg(value_parser = urls::ADDRESS)]
        url: Option<Address>,
        /// How long until the pause ends by itself
        #[arg(long, value_name = "TIME", default_value = "30s", value_parser = values::duration)]
        timeout: Duration,
    },
    /// Ends a pause. Clients go on with the server that is now in use
    #[command(after_help = format!("Example:{SWITCH_OVER}"))]
    Resume {
        /// Where it listens [default: the only one on this host]
        #[arg(value_parser = urls::ADDRESS)]
        url: Option<Address>,
    },
    /// Shows the rates of the RDMA devices' congestion and retry counters
    Watch(watch::Watch),
    /// Says from a packet capture whether a fabric is congested, loses packets, or has a slow receiver
    #[command(after_help = "Example:\n  rdmux analyze incast.pcap --html incast.html")]
    Analyze(analyze::Analyze),
    /// Prints a shell's completions
    #[command(after_help = "Example:\n  source <(rdmux completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Writes the man pages into a folder
    #[command(hide = true)]
    Man { folder: std::path::PathBuf },
}

pub(crate) fn run() -> Result<ExitCode> {
    let arguments: Vec<_> = std::env::args_os().collect();
    let matches = parse(&arguments)?;
    let reader = |role| SettingsReader::new(&arguments, &matches, role);
    match Cli::from_arg_matches(&matches)? {
        Cli::Proxy(serve) => run_server(serve, reader(Role::Proxy))?,
        Cli::Gateway(serve) => run_server(serve, reader(Role::Gateway))?,
        Cli::Status { url, json } => status::run(url.as_ref(), json)?,
        Cli::Top {
            url,
            interval,
            count,
            json,
        } => top::run(url.as_ref(), interval, count, json)?,
        Cli::Pause { url, timeout } => pause::command::pause(url.as_ref(), timeout)?,
        Cli::Resume { url } => pause::command::resume(url.as_ref())?,
        Cli::Run(run) => return run.run(),
        Cli::Watch(watch) => watch.run()?,
        Cli::Analyze(analyze) => analyze.run()?,
        Cli::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rdmux", &mut script);
            std::io::stdout().write_all(&script)?;
        }
        Cli::Man { folder } => clap_mangen::generate_to(Cli::command(), folder)?,
        Cli::Doctor { url, json, serve } => {
            let server = url
                .map(|url| url.parse::<rdmux_client::Config>())
                .transpose()?;
            let settings = serve.into_doctor_settings(server.as_ref().map(|s| &s.address))?;
            return doctor::run(&settings, server.as_ref(), json);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn run_server(serve: Serve, mut reader: SettingsReader) -> Result<()> {
    let role = reader.role();
    let (is_check, level, format) = (serve.check, serve.log_level, serve.log_format);
    if is_check {
        let settings = serve.into_settings(role, None)?;
        println!("The settings are valid: {}", settings.summary());
        return Ok(());
    }
    let log = logging::start(level, format);
    let result = serve.into_settings(role, None).and_then(|settings| {
        server::run(
            settings,
            &log,
            Box::new(move |now, take| reader.read_again(now, take)),
        )
    });
    if let (Err(error), logging::Format::Json) = (&result, format) {
        tracing::error!("{error:#}");
        std::process::exit(1);
    }
    result
}

/// Reads the flags once to find the config file, and again over the settings from elsewhere.
fn parse(arguments: &[OsString]) -> Result<ArgMatches> {
    let mut command = Cli::command().mut_subcommand("doctor", |doctor| {
        doctor.mut_args(|arg| {
            let is_shown = DOCTOR_FLAGS.contains(&arg.get_id().as_str());
            arg.hide(!is_shown).help_heading(None)
        })
    });
    for (name, shown) in [("proxy", &PROXY_FLAGS[..]), ("gateway", &GATEWAY_FLAGS)] {
        command = command.mut_subcommand(name, |it| it.mut_args(|arg| for_short_help(arg, shown)));
    }
    let matches = command.clone().try_get_matches_from(arguments);
    let matches = matches.unwrap_or_else(|error| with_tls_advice(error, arguments).exit());
    if let Some((name @ ("proxy" | "gateway" | "doctor"), flags)) = matches.subcommand() {
        let subcommand = command.find_subcommand(name).cloned().unwrap_or_default();
        let subcommand = sources::apply(subcommand, sources::config_path(flags).as_deref())?;
        command = command.mut_subcommand(name, |_| subcommand);
    }
    Ok(command.get_matches_from(arguments))
}

/// Has `-h` show only these flags, in one group, and only the first sentence about each.
fn for_short_help(arg: Arg, shown: &[&str]) -> Arg {
    if !shown.contains(&arg.get_id().as_str()) {
        return arg.hide_short_help(true);
    }
    let whole = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let first = whole.split_once(". ").map_or(&*whole, |it| it.0).to_owned();
    arg.help(first).long_help(whole).help_heading(None)
}

/// Replaces clap's guess at an unknown flag, if that is one of Redis's TLS options and the subcommand has TLS flags.
fn with_tls_advice(mut error: clap::Error, arguments: &[OsString]) -> clap::Error {
    if let Some("proxy" | "gateway" | "doctor") = arguments.get(1).and_then(|it| it.to_str())
        && let Some(ContextValue::String(flag)) = error.get(ContextKind::InvalidArg)
        && let Some(advice) = flag
            .strip_prefix("--")
            .and_then(tls::advice_for_redis_option)
    {
        error.remove(ContextKind::SuggestedArg);
        // The usage line repeats the guess.
        error.remove(ContextKind::Usage);
        let tips = ContextValue::StyledStrs(vec![advice.into()]);
        error.insert(ContextKind::Suggested, tips);
    }
    error
}

#[cfg(test)]
pub(crate) fn proxy_settings(flags: &[&str]) -> crate::settings::Settings {
    let arguments: Vec<_> = ["rdmux", "proxy"]
        .iter()
        .chain(flags)
        .map(Into::into)
        .collect();
    match Cli::from_arg_matches(&parse(&arguments).unwrap()).unwrap() {
        Cli::Proxy(serve) => serve.into_settings(Role::Proxy, None).unwrap(),
        _ => unreachable!(),
    }
}
