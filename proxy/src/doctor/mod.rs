//! `rdmux doctor`: whether this host, and a server, are fit for the settings.

mod certificates;
mod cluster;
mod fitness;
mod memory;
mod sentinel;
mod server;
mod transfer;
mod valkey;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use rdmux_client::Config;
use rdmux_diagnose::units::printable;
use rdmux_diagnose::{Finding, Host, Level, check_devices};
use rdmux_transport::{Address, UrmaDevice, Usage, urma_devices};
use rustix::process::Resource;

use crate::settings::{Discovery, Service, Settings};

/// `given` is the URL on the command line, which may hold a login.
pub(crate) fn run(settings: &Settings, given: Option<&Config>, as_json: bool) -> Result<ExitCode> {
    crate::server::raise_limit(Resource::Memlock);
    let routes = settings.upstreams.iter().chain(&settings.valkey.side);
    let servers: Vec<&Address> = routes.map(|route| &route.address).collect();

    let mut findings = Vec::new();
    if servers.is_empty()
        || servers
            .iter()
            .copied()
            .chain(&settings.listen)
            .any(Address::is_rdma)
    {
        let host = Host::local();
        findings = check_devices(&host);
        findings.extend(check_own_addresses(&host, settings));
        findings.push(memory::check_own(settings));
        findings.extend(valkey::list_local().filter(|_| servers.is_empty()));
    } else {
        findings.push(Finding::skipped(
            "device",
            "not checked, since no address starts with rdma://",
        ));
    }
    let is_urma = |address: &Address| matches!(address.carrier(), Address::Urma(_));
    let needs_urma = servers.iter().copied().chain(&settings.listen).any(is_urma);
    if needs_urma || servers.is_empty() {
        findings.extend(check_urma(needs_urma));
    }
    findings.extend(certificates::check_own(settings));
    match &settings.discovery {
        Some(Discovery::Sentinel(service)) => {
            check_service(service, settings, given, &mut findings);
        }
        _ => check_servers(&servers, settings, given, &mut findings),
    }

    // If an RDMA connection has worked, a missing device is only a warning: a container may hide the kernel's list of
    // devices, and a software device is not in it.
    let is_proven =
        |finding: &Finding| finding.check == "connect" && finding.message.contains(" over rdma");
    if findings.iter().any(is_proven) {
        for finding in findings
            .iter_mut()
            .filter(|it| matches!(it.check, "device" | "providers"))
        {
            finding.level = finding.level.min(Level::Warning);
        }
    }

    let needs_login =
        |finding: &Finding| finding.check == "login" && finding.message != server::NO_PASSWORD;
    let asks = settings.has_fallback() || matches!(settings.discovery, Some(Discovery::Cluster));
    if asks && settings.control_login.is_none() && findings.iter().any(needs_login) {
        let finding = Finding::ok(
            "control-login",
            "the server demands a password, and rdmux has no login of its own, which fallback and --cluster need",
        );
        findings.push(finding.fail(
            "Put a user and a password on two lines of a file, and give: --control-login FILE",
        ));
    }

    let is_fit = findings
        .iter()
        .all(|finding| finding.level < Level::Failure);
    let mut output = io::stdout().lock();
    match as_json {
        true => writeln!(
            output,
            "{:#}",
            serde_json::json!({ "ok": is_fit, "findings": findings })
        )?,
        false => print(&findings, &mut output)?,
    }
    Ok(if is_fit {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn check_servers(
    servers: &[&Address],
    settings: &Settings,
    given: Option<&Config>,
    findings: &mut Vec<Finding>,
) {
    let mut run_ids = Vec::new();
    for address in servers {
        let config = complete(settings.control_config(address), given);
        run_ids.extend(server::check(config, settings, findings));
    }
    if let (Some(Discovery::Cluster), Some(seed)) = (&settings.discovery, servers.first()) {
        let config = |address: &Address| complete(settings.control_config(address), given);
        findings.extend(cluster::check_nodes(seed, servers, settings, config));
    }
    if settings.discovery.is_none() && run_ids.iter().any(|id| *id != run_ids[0]) {
        let finding = Finding::ok("same-server", "the upstreams reach different servers");
        findings.push(finding.fail("Give routes to one server only"));
    }
}

/// Tries each sentinel, and then the primary that they name.
fn check_service(
    service: &Service,
    settings: &Settings,
    given: Option<&Config>,
    findings: &mut Vec<Finding>,
) {
    let mut sentinels = Vec::new();
    for sentinel in settings.upstreams.iter() {
        let config = settings.upstream_config(&sentinel.address);
        let (config, start) = (complete(config, given), findings.len());
        server::check(config.clone(), settings, findings);
        let is_up = (findings[start..].iter()).all(|finding| finding.level < Level::Failure);
        sentinels.push(is_up.then_some(config));
    }
    let config = |server: &Address| complete(settings.control_config(server), None);
    if let Some(primary) = sentinel::check(&sentinels, &service.name, settings, config, findings) {
        server::check(config(&primary), settings, findings);
    }
}

/// Adds a time limit, and any login from the URL or the environment.
fn complete(mut config: Config, given: Option<&Config>) -> Config {
    if let Some(given) = given.filter(|given| given.password.is_some()) {
        (config.user, config.password) = (given.user.clone(), given.password.clone());
    }
    config.password = config.password.or(std::env::var("REDISCLI_AUTH").ok());
    config.reply_timeout = Some(config.link.connect_timeout);
    config.link.claimant.usage = Usage::Diagnosis;
    config
}

/// Most hosts have no URMA, which is no fault unless the settings use it.
fn check_urma(is_needed: bool) -> Vec<Finding> {
    let describe = |device: &UrmaDevice| {
        let eids: Vec<_> = device.eids.iter().map(ToString::to_string).collect();
        match eids.is_empty() {
            true => Finding::ok("urma", format!("{} has no entity id", device.name))
                .warn("See: urma_admin show"),
            false => Finding::ok("urma", format!("{} has {}", device.name, eids.join(", "))),
        }
    };
    match urma_devices() {
        Ok(devices) => devices.iter().map(describe).collect(),
        Err(error) => {
            let text = error.to_string();
            let (cause, cure) = text.rsplit_once(". ").unwrap_or((&text, ""));
            let finding = Finding::skipped("urma", cause);
            vec![if is_needed {
                finding.fail(cure)
            } else {
                finding
            }]
        }
    }
}

/// Checks that each `rdma://` listener's address, and `--source`, belongs to an RDMA interface.
fn check_own_addresses(host: &Host, settings: &Settings) -> Vec<Finding> {
    let ports = host.devices().into_iter().flat_map(|device| device.ports);
    let ours: Vec<_> = ports.flat_map(|port| port.addresses).collect();
    let listeners = settings
        .listen
        .iter()
        .filter_map(|address| match address.carrier() {
            Address::Rdma(place) => place.host.parse::<std::net::IpAddr>().ok(),
            _ => None,
        });
    let foreign = (listeners.chain(settings.link.source))
        .filter(|ip| !ip.is_unspecified() && !ours.is_empty() && !ours.contains(ip));
    let finding = |ip| {
        Finding::ok(
            "addresses",
            format!("{ip} is not the address of an RDMA interface"),
        )
        .fail(format!(
            "In --listen or --source, use {} or another above",
            ours[0]
        ))
    };
    foreign.map(finding).collect()
}

fn print(findings: &[Finding], output: &mut impl Write) -> io::Result<()> {
    for finding in findings {
        let level = match finding.level {
            Level::Skipped => "skip",
            Level::Ok => "ok",
            Level::Warning => "warn",
            Level::Failure => "FAIL",
        };
        let message = printable(&finding.message);
        writeln!(output, "{level:5} {:14} {message}", finding.check)?;
        for line in finding.cure.iter().flat_map(|cure| cure.lines()) {
            writeln!(output, "{:20} → {line}", "")?;
        }
    }
    Ok(())
}
