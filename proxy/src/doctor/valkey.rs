//! The budget of RDMA links of a Valkey, and whether its real limit on locked memory bears that out.

use std::net::{SocketAddr, UdpSocket};
use std::path::Path;

use rdmux_diagnose::Finding;
use rdmux_transport::{Address, Memlock, ValkeyBudget, valkey_budgets};

use crate::discovery::info_field;
use crate::memlock;

const CHECK: &str = "server-memory";

const RAISE: &str =
    "Give Valkey LimitMEMLOCK=infinity, or `ulimit -l unlimited`. Then: --valkey-memlock unlimited";

/// What the transport has learned of the Valkey at an address that has just been reached.
pub(super) fn budget(address: &Address) -> Option<ValkeyBudget> {
    let found = address
        .host_port()
        .filter(|_| address.is_rdma())?
        .resolve()
        .ok()?;
    valkey_budgets()
        .into_iter()
        .find(|it| found.contains(&it.address))
}

/// `info` is its reply to `INFO server`, if it gave one.
pub(super) fn check(budget: &ValkeyBudget, info: Option<&str>) -> Vec<Finding> {
    let real = real_limit(budget.address, info);
    let findings = [
        Some(check_room(budget)),
        real.map(|it| check_limit(budget, it)),
        check_threads(budget),
    ];
    findings.into_iter().flatten().collect()
}

pub(super) fn explain_overflow(address: &Address, tcp: &Address) -> Finding {
    let message = format!(
        "reached {tcp} in place of {address}, which is stalled or has no room for a link to test"
    );
    Finding::ok("connect", message).warn(RAISE)
}

/// For a host that is checked with no server in mind.
pub(super) fn list_local() -> impl Iterator<Item = Finding> {
    memlock::of_valkeys().into_iter().map(|(id, limit)| {
        let message = format!(
            "Valkey's process {id} may lock {limit}, so give its proxies: --valkey-memlock {limit}"
        );
        Finding::ok(CHECK, message)
    })
}

fn real_limit(address: SocketAddr, info: Option<&str>) -> Option<Memlock> {
    // Only this host's addresses can be bound.
    UdpSocket::bind((address.ip(), 0)).ok()?;
    let Some(id) = info_field(info, "process_id") else {
        return match memlock::of_valkeys()[..] {
            [(_, only)] => Some(only),
            _ => None,
        };
    };
    let program = Path::new(info_field(info, "executable")?).file_name()?;
    memlock::of_server(id.parse().ok()?, program.to_str()?)
}

fn check_limit(budget: &ValkeyBudget, real: Memlock) -> Finding {
    let message = format!(
        "rdma://{} runs on this host, and may lock {real}",
        budget.address
    );
    let cure = format!("Give every proxy: --valkey-memlock {real}");
    match real.cmp(&budget.memlock) {
        std::cmp::Ordering::Equal => {
            Finding::ok(CHECK, format!("{message}, as in: --valkey-memlock {real}"))
        }
        std::cmp::Ordering::Greater => Finding::ok(
            CHECK,
            format!("{message}, which is more than rdmux takes it to"),
        )
        .warn(cure),
        std::cmp::Ordering::Less => Finding::ok(
            CHECK,
            format!("{message}. rdmux takes it to have more, which can crash it"),
        )
        .fail(format!("{cure}\n{RAISE}")),
    }
}

fn check_room(budget: &ValkeyBudget) -> Finding {
    let ValkeyBudget {
        address,
        memlock,
        other_links,
        tcp,
        leaked,
        ..
    } = budget;
    let Some(links) = budget.budget else {
        return Finding::ok(
            CHECK,
            format!("rdma://{address} is declared to have no limit on locked memory"),
        );
    };
    let mut room = format!(
        "rdma://{address} is taken to have {memlock} to lock, which is room for {links} RDMA link{} from all hosts",
        if links == 1 { "" } else { "s" }
    );
    if *leaked > 1 {
        room += &format!(", beside what {leaked} closed ones hold until it restarts");
    }
    let count = "Count with a login that has +client|list +client|setname +client|setinfo +info, as --control-login";
    match (other_links, tcp) {
        (Some(used), Some(tcp)) if *used < links => Finding::ok(
            CHECK,
            format!(
                "{room}. {used} are in use. Further links go by {tcp}, unless --valkey-memlock declares more"
            ),
        ),
        (Some(used), Some(tcp)) => Finding::ok(
            CHECK,
            format!("{room}. {used} are in use, so further links go by {tcp}"),
        )
        .warn(RAISE),
        (Some(used), None) => {
            let message = format!(
                "{room}. {used} are in use. No TCP port is known to be the same server's, so further links get errors"
            );
            Finding::ok(CHECK, message).warn(format!(
                "{RAISE}\nOr have it listen on TCP at that address, or give --side-upstream"
            ))
        }
        (None, Some(tcp)) => Finding::ok(
            CHECK,
            format!("{room}. They cannot be counted, so all links go by {tcp}"),
        )
        .warn(format!("{count}\n{RAISE}")),
        (None, None) => {
            let message = format!(
                "{room}. Only this host's can be counted without a login that may run CLIENT LIST, so several hosts can crash it"
            );
            Finding::ok(CHECK, message).warn(format!("{count}\n{RAISE}"))
        }
    }
}

fn check_threads(budget: &ValkeyBudget) -> Option<Finding> {
    budget.has_threads.then(|| {
        let message = format!(
            "rdma://{} has I/O threads, with which Valkey can stall or garble replies on RDMA",
            budget.address
        );
        let cure = "Start it with --io-threads 1, or put `rdmux gateway` in front of it";
        match &budget.tcp {
            Some(tcp) => {
                Finding::ok("io-threads", format!("{message}. So links go by {tcp}")).warn(cure)
            }
            None => Finding::ok(
                "io-threads",
                format!("{message}. No TCP port is known to be the same server's"),
            )
            .fail(cure),
        }
    })
}
