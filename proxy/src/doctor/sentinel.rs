//! Whether the sentinels agree on a server that is a primary.

use rdmux_client::{Config, Connection};
use rdmux_diagnose::Finding;
use rdmux_transport::Address;

use crate::discovery::{Ballot, Role, RoleCheck, Verdict, ask_sentinel, role_in};
use crate::settings::Settings;

const CHECK: &str = "sentinel";

/// Returns the server that a proxy would use. `sentinels` has `None` for each that is down, and
/// `server_config` says how to reach a server.
pub(super) fn check(
    sentinels: &[Option<Config>],
    name: &str,
    settings: &Settings,
    server_config: impl Fn(&Address) -> Config,
    findings: &mut Vec<Finding>,
) -> Option<Address> {
    let mut ballot = Ballot::new(sentinels.len());
    for (index, config) in sentinels.iter().enumerate() {
        let vote = config.as_ref().and_then(|config| {
            let answer = Connection::open(config)
                .and_then(|mut open| ask_sentinel(&mut open, name, &settings.mapping));
            let warn = |error| {
                let message = format!("{} names no primary: {error}", config.address);
                findings.push(Finding::ok(CHECK, message).warn(
                    "Each --upstream must be a sentinel, with a --sentinel-login if it has a \
                     password.\n`SENTINEL MASTERS` lists the names for --sentinel",
                ));
            };
            answer.map_err(warn).ok()
        });
        if let Some(server) = ballot.handle_vote(index, vote) {
            ballot.handle_role(&server, role(server_config(&server)));
        }
    }
    let primary = match ballot.verdict() {
        Verdict::Primary(server) => Some(server),
        Verdict::Pending | Verdict::Vacant => None,
    };
    for (index, sentinel) in settings.upstreams.iter().enumerate() {
        if let Some(vote) = ballot.vote(index) {
            let (sentinel, server, epoch) = (&sentinel.address, &vote.server, vote.epoch);
            let claim = format!("{sentinel} names {server}, with epoch {epoch}");
            findings.push(judge(
                &claim,
                ballot.role(server),
                primary == Some(server),
                name,
            ));
        }
    }
    findings.push(match primary {
        Some(server) => Finding::ok("primary", format!("rdmux would use {server}")),
        None => Finding::ok("primary", "no sentinel names a primary that can be used")
            .fail("Correct what is reported above, or wait for a failover to end"),
    });
    primary.cloned()
}

fn role(config: Config) -> Role {
    role_in(&Connection::open(config).and_then(|open| RoleCheck::new(open).is_primary()))
}

fn judge(claim: &str, role: Option<Role>, is_chosen: bool, name: &str) -> Finding {
    let repoint = format!(
        "If it lasts, on that sentinel: SENTINEL REMOVE {name}, and SENTINEL MONITOR {name} HOST PORT QUORUM"
    );
    let (fault, cure) = match role {
        Some(Role::Primary) if is_chosen => return Finding::ok(CHECK, claim),
        Some(Role::Replica) => ("that server is a replica", &*repoint),
        Some(Role::Unreachable) | None => (
            "that server does not answer",
            "Check the server, and that --map gives an address that this host can reach",
        ),
        Some(Role::Withheld) if is_chosen => (
            "that server will not tell rdmux its role",
            "Give a --control-login that the server accepts. It needs no permissions for this",
        ),
        Some(Role::Primary | Role::Withheld) => ("other sentinels outvote it", &*repoint),
    };
    Finding::ok(CHECK, format!("{claim}, but {fault}")).warn(cure)
}
