//! How much memory the settings lock, here and in Valkey.

use rdmux_diagnose::Finding;
use rdmux_transport::RingSize;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::settings::{Mode, Settings};
use crate::upstream::is_rdma;

const CHECK: &str = "locked-memory";

/// The check warns unless the limit leaves room for this many side links, or dedicated ones.
const ENOUGH_LINKS: u64 = 64;

/// What the queues that Valkey asks for lock on an mlx5 card, for each link.
const VALKEY_QUEUES: u64 = 1344 << 10;

/// What the settings lock at one end, in bytes.
#[derive(Debug)]
struct Need {
    /// Without this, no client is served.
    least: u64,
    /// For each further link, which is one of `what`.
    each: u64,
    what: &'static str,
}

impl Need {
    /// `cost` is that of one link.
    fn of(settings: &Settings, cost: impl Fn(RingSize) -> u64) -> Self {
        let (main, sharing) = (cost(settings.link.ring_size), &settings.sharing);
        let probe = cost(RingSize::MIN) * u64::from(settings.has_probes());
        if settings.mode == Mode::Dedicated {
            return Self {
                least: main + probe,
                each: main,
                what: "client",
            };
        }
        let is_side_rdma = (sharing.side.as_ref()).is_none_or(|side| is_rdma(&side.address));
        let side = cost(sharing.side_ring_size) * u64::from(is_side_rdma);
        // A pool has a script and a bulk lane beside its main ones, and a thread has a checker.
        let thread = (sharing.links as u64 + 1) * main + cost(settings.bulk_ring_size()) + side;
        Self {
            least: settings.threads as u64 * thread + probe,
            each: side,
            what: "leased or pinned link",
        }
    }

    fn describe(&self, settings: &Settings) -> String {
        let least = format!("{} KiB", self.least >> 10);
        let each = format!("{} KiB for each {}", self.each >> 10, self.what);
        match (settings.mode, self.each) {
            (Mode::Dedicated, _) => each,
            (Mode::Shared, 0) => format!("{least} for each login, protocol and database in use"),
            _ => format!("{least} for each login, protocol and database in use, and {each}"),
        }
    }

    fn ample(&self) -> u64 {
        2 * self.least + ENOUGH_LINKS * self.each
    }
}

pub(super) fn check_own(settings: &Settings) -> Finding {
    let need = Need::of(settings, RingSize::locked_memory);
    let needs = format!("the settings lock {}", need.describe(settings));
    let Some(limit) = getrlimit(Resource::Memlock)
        .current
        .filter(|_| !is_exempt())
    else {
        return Finding::ok(CHECK, format!("this user has no limit, and {needs}"));
    };
    let mut message = format!("the limit is {} KiB, and {needs}", limit >> 10);
    let room = limit.saturating_sub(need.least).checked_div(need.each);
    if let Some(room) = room.filter(|_| limit >= need.least) {
        message += &format!("; {room} of those fit");
    }
    let kib = (need.ample() >> 10).next_power_of_two();
    let cure = format!(
        "In this shell: sudo prlimit --pid $$ --memlock={0}:{0}\n\
         Under systemd: LimitMEMLOCK={kib}K. In Docker: --ulimit memlock={0}. Or lower --ring-size",
        kib << 10
    );
    let finding = Finding::ok(CHECK, message);
    match room {
        _ if limit < need.least => finding.fail(cure),
        Some(..ENOUGH_LINKS) => finding.warn(cure),
        _ => finding,
    }
}

/// The kernel honours the capability only in the first user namespace.
fn is_exempt() -> bool {
    let users = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    users.split_whitespace().eq(["0", "0", "4294967295"])
        && capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
}

/// For each link Valkey locks its window, a copy of ours, which is half a ring, and 64 KiB.
pub(super) fn for_valkey(settings: &Settings, window: u32) -> Finding {
    let cost = |ring: RingSize| u64::from(window + ring.bytes() / 2) + (64 << 10) + VALKEY_QUEUES;
    let need = Need::of(settings, cost);
    let start = "Valkey crashes at its locked-memory limit, so give it LimitMEMLOCK=infinity. With a card's queues, it";
    let message = match settings.mode {
        Mode::Shared if settings.sharing.may_overflow => {
            let lanes = settings.sharing.max_rdma_links as u64 * cost(settings.bulk_ring_size());
            let checker = cost(settings.sharing.side_ring_size);
            let total = settings.threads as u64 * (lanes + checker) + cost(settings.link.ring_size);
            format!(
                "{start} needs {}K for this proxy if it answers TCP at the same address, and otherwise {} KiB more \
                 for each blocked or pinned client",
                total >> 10,
                need.each >> 10
            )
        }
        _ => format!(
            "{start} locks {} for this proxy, so up to {ENOUGH_LINKS} such links need {}K",
            need.describe(settings),
            need.ample() >> 10
        ),
    };
    Finding::ok("server-memory", message)
}

/// A gateway's rings are as large as its client's.
pub(super) fn for_gateway(settings: &Settings) -> Finding {
    let need = Need::of(settings, RingSize::locked_memory).describe(settings);
    Finding::ok(
        "server-memory",
        format!("for this proxy, the gateway locks {need}"),
    )
}
