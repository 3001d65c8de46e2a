//! The limits on locked memory of this host's processes.

use std::fs;

use procfs_core::FromRead;
use procfs_core::process::{LimitValue, Limits, Status};
use rdmux_transport::Memlock;
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

/// This process's, once it has raised its soft limit.
pub(crate) fn own() -> Memlock {
    let limit = getrlimit(Resource::Memlock)
        .maximum
        .filter(|_| !is_exempt("self"));
    limit.map_or(Memlock::Unlimited, Memlock::Bytes)
}

/// The id and the limit of each Valkey that runs on this host.
pub(crate) fn of_valkeys() -> Vec<(u32, Memlock)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let ids = entries.filter_map(|it| it.file_name().to_str()?.parse().ok());
    ids.filter_map(|id| Some((id, of_server(id, "valkey-server")?)))
        .collect()
}

/// The limit of the process with this id, if that runs the program of this name.
pub(crate) fn of_server(id: u32, program: &str) -> Option<Memlock> {
    let name = fs::read_to_string(format!("/proc/{id}/comm")).ok()?;
    // The kernel keeps 15 bytes of the name.
    (name.trim_end().as_bytes() == &program.as_bytes()[..program.len().min(15)]).then_some(())?;
    let limits = Limits::from_file(format!("/proc/{id}/limits")).ok()?;
    Some(match limits.max_locked_memory.soft_limit {
        LimitValue::Value(bytes) if !is_exempt(&id.to_string()) => Memlock::Bytes(bytes),
        _ => Memlock::Unlimited,
    })
}

/// The kernel honours `CAP_IPC_LOCK` only in the first user namespace.
fn is_exempt(process: &str) -> bool {
    let users = fs::read_to_string(format!("/proc/{process}/uid_map")).unwrap_or_default();
    let status = Status::from_file(format!("/proc/{process}/status"));
    users.split_whitespace().eq(["0", "0", "4294967295"])
        && status.is_ok_and(|it| it.capeff & CapabilitySet::IPC_LOCK.bits() != 0)
}
