//! How much memory the settings lock, here and in a gateway.

use rdmux_diagnose::Finding;
use rdmux_transport::{Memlock, RingSize};

use crate::memlock;
use crate::settings::{Mode, Settings};

const CHECK: &str = "locked-memory";

/// The check warns unless the limit leaves room for this many side links, or dedicated ones.
const ENOUGH_LINKS: u64 = 64;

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
    fn of(settings: &Settings) -> Self {
        let cost = RingSize::locked_memory;
        let (main, sharing) = (cost(settings.link.ring_size), &settings.sharing);
        let probe = cost(RingSize::MIN) * u64::from(settings.has_probes());
        if settings.mode == Mode::Dedicated {
            return Self {
                least: main + probe,
                each: main,
                what: "client",
            };
        }
        let is_side_rdma =
            (settings.valkey.side.as_ref()).is_none_or(|side| side.address.is_rdma());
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
    let need = Need::of(settings);
    let needs = format!("the settings lock {}", need.describe(settings));
    let Memlock::Bytes(limit) = memlock::own() else {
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

/// A gateway's rings are as large as its client's.
pub(super) fn for_gateway(settings: &Settings) -> Finding {
    let need = Need::of(settings).describe(settings);
    Finding::ok(
        "server-memory",
        format!("for this proxy, the gateway locks {need}"),
    )
}
