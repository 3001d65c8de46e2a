//! The nodes' RDMA ports: the memory that each link locks there, and the driver's budget for that.
//!
//! The driver here places links by the product's own [`Capacity`]. The memory is counted apart from
//! that, as Valkey's source locks it on an mlx5 card.

use std::collections::BTreeMap;

use rdmux_engine::{LinkId, LinkKind};
use rdmux_protocol::capacity::{Capacity, Memlock, Occupancy, USUAL_GRANT, Usage};

/// Valkey's receive buffer, its control messages and its queues. It also locks a copy of our window.
const LOCKED_FOR_A_LINK: u64 = (1024 + 64 + 1344) << 10;

/// What stays locked when a link ends.
const LOCKED_FOR_A_LEAK: u64 = 256 << 10;

/// The largest window that the proxy asks for.
const WINDOW: u32 = 2 << 20;

/// What a seed chooses of the RDMA ports.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setting {
    pub(crate) memlock: Memlock,
    /// Whether links can overflow to a TCP port.
    pub(crate) has_tcp: bool,
    /// Whether side links and the checker go to `--side-upstream`.
    pub(crate) has_side_upstream: bool,
}

impl Setting {
    /// Whether a link may find no room.
    pub(crate) fn is_short(self) -> bool {
        !self.has_tcp && self.memlock != Memlock::Unlimited
    }
}

/// Where the driver sends a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Socket,
    Rdma,
    Overflow,
    NoRoom,
}

#[derive(Debug)]
pub(crate) struct Ports {
    setting: Setting,
    nodes: BTreeMap<usize, Port>,
    /// The node and the use of each link that the engine has by RDMA, or has by overflow.
    links: BTreeMap<LinkId, (usize, Usage, Route)>,
    leaks: usize,
    reuses: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Port {
    parked: usize,
    /// The links of other hosts.
    others: usize,
    /// How many links have ended since it started.
    leaked: usize,
}

impl Ports {
    pub(crate) fn new(setting: Setting) -> Self {
        Self {
            setting,
            nodes: BTreeMap::new(),
            links: BTreeMap::new(),
            leaks: 0,
            reuses: 0,
        }
    }

    pub(crate) fn connect(&mut self, link: LinkId, node: usize, kind: LinkKind) -> Route {
        let usage = match kind {
            LinkKind::Side | LinkKind::Checker if self.setting.has_side_upstream => {
                return Route::Socket;
            }
            LinkKind::MainLane | LinkKind::ExtraLane | LinkKind::Bulk => Usage::Shared,
            LinkKind::Side => Usage::Side,
            LinkKind::Checker => Usage::Control,
            LinkKind::Dedicated => Usage::Dedicated,
        };
        let (occupancy, has_tcp) = (self.occupancy(node), self.setting.has_tcp);
        let capacity = self.capacity(node);
        let port = self.nodes.entry(node).or_default();
        let route = if has_tcp && capacity.prefers_tcp(usage, occupancy) {
            Route::Overflow
        } else if port.parked > 0 && capacity.lends(usage, occupancy) {
            (port.parked, self.reuses) = (port.parked - 1, self.reuses + 1);
            Route::Rdma
        } else if capacity.admits(usage, occupancy) {
            Route::Rdma
        } else if has_tcp {
            Route::Overflow
        } else {
            return Route::NoRoom;
        };
        self.links.insert(link, (node, usage, route));
        route
    }

    pub(crate) fn route(&self, link: LinkId) -> Route {
        self.links.get(&link).map_or(Route::Socket, |it| it.2)
    }

    pub(crate) fn has_room(&self, link: LinkId) -> bool {
        self.links.get(&link).is_some_and(|&(node, usage, _)| {
            self.nodes[&node].parked > 0 || self.capacity(node).admits(usage, self.occupancy(node))
        })
    }

    pub(crate) fn is_misplaced(&self, link: LinkId) -> bool {
        (self.links.get(&link)).is_some_and(|it| it.2 == Route::Rdma && self.is_overdrawn(it.0))
    }

    fn is_overdrawn(&self, node: usize) -> bool {
        self.setting.has_tcp && self.capacity(node).is_overdrawn(self.occupancy(node))
    }

    fn capacity(&self, node: usize) -> Capacity {
        let capacity = self.setting.memlock.capacity(USUAL_GRANT);
        capacity.after_leaks(self.nodes.get(&node).map_or(0, |it| it.leaked))
    }

    /// Takes the end of a link. One that had opened is either parked, or leaks.
    pub(crate) fn close(&mut self, link: LinkId, has_opened: bool, is_parked: bool) {
        if let (Some((node, _, Route::Rdma)), true) = (self.links.remove(&link), has_opened) {
            let port = self.nodes.entry(node).or_default();
            port.parked += usize::from(is_parked);
            // Without a TCP port, a node that has leaked its memory away would serve nobody.
            port.leaked += usize::from(!is_parked && self.setting.has_tcp);
            self.leaks += usize::from(!is_parked);
        }
    }

    /// Has another host open a link if the budget has room, or close one. Links of ours that cannot go by
    /// TCP are left the room that they have.
    pub(crate) fn bustle(&mut self, node: usize, opens: bool) {
        let has_room = self.setting.has_tcp
            && self
                .capacity(node)
                .admits(Usage::Shared, self.occupancy(node));
        let port = self.nodes.entry(node).or_default();
        if opens {
            port.others += usize::from(has_room);
        } else if port.others > 0 {
            (port.others, port.leaked) = (port.others - 1, port.leaked + 1);
        }
    }

    pub(crate) fn restart(&mut self, node: usize) {
        self.nodes.insert(node, Port::default());
    }

    /// Each node must be able to take a newcomer's link beside those that it has.
    pub(crate) fn check_memory(&self) -> Result<(), String> {
        let Memlock::Bytes(limit) = self.setting.memlock else {
            return Ok(());
        };
        let each = LOCKED_FOR_A_LINK + u64::from(WINDOW.min(self.setting.memlock.max_window()));
        for (&node, port) in &self.nodes {
            let Occupancy { own, others, .. } = self.occupancy(node);
            if (own + others + 1) as u64 * each + port.leaked as u64 * LOCKED_FOR_A_LEAK > limit {
                return Err(format!(
                    "node {node} has {own} of our links and {others} of others, and a newcomer would crash it"
                ));
            }
        }
        Ok(())
    }

    /// How many RDMA links have ended.
    pub(crate) fn leaks(&self) -> usize {
        self.leaks
    }

    pub(crate) fn reuses(&self) -> u64 {
        self.reuses
    }

    fn occupancy(&self, node: usize) -> Occupancy {
        let port = self.nodes.get(&node).copied().unwrap_or_default();
        let ours = || {
            self.links
                .values()
                .filter(|it| (it.0, it.2) == (node, Route::Rdma))
        };
        Occupancy {
            own: ours().count() + port.parked,
            side: ours().filter(|it| it.1 == Usage::Side).count(),
            others: port.others,
            is_leaking: false,
        }
    }
}
