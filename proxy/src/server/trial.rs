//! Trying new settings before a reload puts them in force, since a mistyped address must not cost every client.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use rdmux_client::{Config, Error, Resp3Frame};
use rdmux_transport::Address;

use crate::discovery::{ask_sentinel, info_field, is_from_server, open_for_queries};
use crate::routes::{Destination, FirstRoute};
use crate::settings::Settings;

/// Fails if the new settings do not work. If the upstreams have changed, returns the first that is in use or answers.
pub(super) fn run(
    new: &Settings,
    old: &Settings,
    in_use: &Destination,
) -> Result<Option<FirstRoute>> {
    let is_moved = !Arc::ptr_eq(&new.upstreams, &old.upstreams);
    let first = is_moved.then(|| first_usable(new, in_use)).transpose()?;
    let main = match (first, &new.discovery) {
        (Some(first), None) => &new.upstreams[first].address,
        _ => in_use.address(),
    };
    // New TLS settings are refused only if the old ones work. Otherwise a server that is down would block the renewal
    // of a certificate.
    if main.is_encrypted()
        && main == in_use.address()
        && let Err(error) = run_id(new.control_config(main))
    {
        ensure!(
            run_id(old.control_config(main)).is_err(),
            "{main} cannot be used with the new settings: {error}"
        );
    }
    let is_known = |side| {
        old.valkey
            .side
            .as_ref()
            .is_some_and(|it| Arc::ptr_eq(it, side))
    };
    if let Some(side) = new
        .valkey
        .side
        .as_ref()
        .filter(|it| is_moved || !is_known(it))
    {
        check_side(&side.address, main, new)?;
    }
    let id = |config| run_id(config).ok().flatten();
    Ok(first.map(|index| FirstRoute {
        index,
        is_same_server: main == in_use.address()
            || id(new.control_config(main)).is_some_and(|theirs| {
                let mut logins = [old, new].into_iter();
                logins.find_map(|it| id(it.control_config(in_use.address()))) == Some(theirs)
            }),
    }))
}

fn first_usable(settings: &Settings, in_use: &Destination) -> Result<usize> {
    let mut failures = Vec::new();
    for (index, upstream) in settings.upstreams.iter().enumerate() {
        let config = settings.upstream_config(&upstream.address);
        let outcome = match settings.service() {
            Some(service) => open_for_queries(config)
                .and_then(|mut it| ask_sentinel(&mut it, &service.name, &settings.mapping))
                .map(drop),
            None if settings.discovery.is_some() => open_for_queries(config)
                .and_then(|mut it| it.call(["CLUSTER", "SLOTS"]))
                .map(drop),
            None if in_use.address() == &upstream.address => Ok(()),
            None => run_id(config).map(drop),
        };
        match outcome {
            Ok(()) => return Ok(index),
            Err(error) => failures.push(format!("{}: {error}", upstream.address)),
        }
    }
    bail!("no upstream can be used. {}", failures.join(". "))
}

fn check_side(side: &Address, main: &Address, settings: &Settings) -> Result<()> {
    let theirs = run_id(settings.control_config(side))
        .map_err(|error| anyhow!("side-upstream {side}: {error}"))?;
    let ours = run_id(settings.control_config(main)).ok().flatten();
    ensure!(
        theirs.is_none() || ours.is_none() || theirs == ours,
        "side-upstream {side} reaches another server than {main} does. Give routes to one server only"
    );
    Ok(())
}

/// The server's `run_id`, or `None` if it refuses to give it. Fails if no server answers.
fn run_id(config: Config) -> Result<Option<String>, Error> {
    match open_for_queries(config)?.call(["INFO", "server"]) {
        Ok(info) => Ok(info_field(info.as_str(), "run_id").map(Into::into)),
        Err(Error::Server(refusal))
            if is_from_server(&refusal) || refusal.starts_with("ERR unknown") =>
        {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
