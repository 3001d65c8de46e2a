//! Where a new link comes from, when the server's RDMA connections are *scarce*.
//!
//! Valkey locks over 1 MiB for each, crashes at its limit, and leaks a descriptor and a completion queue at each
//! close. So:
//!
//! - A link that nobody needs is *parked*, and is later given a new identity by `RESET`.
//! - Only `--max-rdma-links` are opened for lanes and large requests.
//! - Every other link *overflows* to the TCP port that the server names in `INFO`, once that has given the same
//!   `run_id`. A pin, or a client that leaves while it is blocked, ends with a close, so leases always overflow.

use std::time::Duration;

use crate::io::Io;
use crate::link::{Link, Links, Role};
use crate::{LinkId, LinkKind, NodeId, Time};

/// How long after a failure the TCP port is tried again.
const RETRY: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(crate) struct Supply {
    is_scarce: bool,
    tcp_port: Option<u16>,
    tcp: Tcp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Tcp {
    #[default]
    Untried,
    /// A link to the TCP port has reached the same server as the RDMA links.
    Verified,
    /// A link to the TCP port has failed, or reached another server. From this time on, a trial
    /// link that no client waits for may try again.
    Failed(Time),
}

impl Supply {
    /// Learns whether links are scarce from a link that has just had a reply: one that is being set
    /// up, or the checker.
    pub(crate) fn observe(&mut self, link: &Link, io: &Io) {
        if link.node() == io.topology.home() && !link.is_overflow() && !io.topology.is_cluster() {
            self.is_scarce = io.streams.must_drain(link.id());
        }
    }

    pub(crate) fn is_scarce(&self) -> bool {
        self.is_scarce
    }

    pub(crate) fn set_tcp_port(&mut self, port: Option<u16>) {
        self.tcp_port = port.filter(|&port| port != 0);
    }

    pub(crate) fn is_tcp_verified(&self) -> bool {
        self.tcp == Tcp::Verified
    }

    pub(crate) fn note_tcp_verified(&mut self, link: &Link) {
        if std::mem::replace(&mut self.tcp, Tcp::Verified) != Tcp::Verified {
            tracing::warn!(
                "blocked, watching and pinned clients now use the TCP port of {}, which reaches the same server. \
                 This spares Valkey's RDMA connections (see --rdma-overflow)",
                link.address()
            );
        }
    }

    pub(crate) fn note_tcp_failure(&mut self, link: &Link, now: Time) {
        if !matches!(
            std::mem::replace(&mut self.tcp, Tcp::Failed(now + RETRY)),
            Tcp::Failed(_)
        ) {
            tracing::warn!(
                "the TCP port of {} does not lead to that server, so each blocked or pinned client gets an RDMA \
                 link. Have Valkey listen on that address by TCP too, or raise its locked-memory limit",
                link.address()
            );
        }
    }

    fn applies(&self, node: NodeId, io: &Io) -> bool {
        self.is_scarce && node == io.topology.home()
    }

    /// Whether links to this node overflow, or may yet.
    pub(crate) fn may_overflow(&self, node: NodeId, io: &Io) -> bool {
        self.applies(node, io)
            && io.settings.may_overflow
            && self.tcp_port.is_some()
            && !matches!(self.tcp, Tcp::Failed(_))
    }

    /// Whether a lane must be open before a lease is, to show which server it is and name its port.
    pub(super) fn needs_lane_first(&self, node: NodeId, io: &Io) -> bool {
        self.applies(node, io) && io.settings.may_overflow && !self.is_tcp_verified()
    }

    /// The port for a link that overflows. A user who may not run `INFO` cannot verify that the
    /// port leads to the same server, so it gets the port only after another link has.
    pub(super) fn overflow_port(&self, node: NodeId, is_info_denied: bool, io: &Io) -> Option<u16> {
        (self.tcp_port)
            .filter(|_| self.may_overflow(node, io) && (self.is_tcp_verified() || !is_info_denied))
    }

    /// The port, if it has failed and is due another try.
    pub(super) fn poll_trial(&mut self, now: Time) -> Option<u16> {
        if !matches!(self.tcp, Tcp::Failed(at) if at <= now) {
            return None;
        }
        self.tcp = Tcp::Failed(now + RETRY);
        self.tcp_port
    }

    /// Whether `--max-rdma-links` has been reached.
    pub(super) fn is_full(&self, node: NodeId, links: &Links, io: &Io) -> bool {
        self.applies(node, io) && counted(node, links).count() >= io.settings.max_rdma_links
    }

    /// Whether a link that is opening may yet name the port to which a further lane would overflow.
    pub(super) fn awaits_port(&self, node: NodeId, links: &Links, io: &Io) -> bool {
        let is_opening = |link: &Link| !link.is_set_up();
        self.tcp_port.is_none()
            && self.is_full(node, links, io)
            && counted(node, links).any(is_opening)
    }
}

/// The links that count against `--max-rdma-links`.
pub(super) fn counted(node: NodeId, links: &Links) -> impl Iterator<Item = &Link> {
    links
        .iter()
        .filter(move |it| it.node() == node && it.kind() != LinkKind::Side && !it.is_overflow())
}

/// A parked link that can serve as one of this kind, and best of all has rings of the same size.
pub(super) fn find_parked(kind: LinkKind, node: NodeId, links: &Links) -> Option<LinkId> {
    let is_fit = |link: &&Link| {
        (link.role(), link.node(), link.kind() == LinkKind::Side)
            == (Role::Parked, node, kind == LinkKind::Side)
            && link.is_idle()
            && !link.is_overflow()
    };
    let is_alike = |link: &&Link| link.has_large_rings() == (kind == LinkKind::Bulk);
    links
        .iter()
        .filter(is_fit)
        .max_by_key(is_alike)
        .map(Link::id)
}

/// Parks an idle link that has left its pool, or closes it if it is not scarce.
pub(super) fn park_or_close(id: LinkId, links: &mut Links, io: &mut Io) {
    match links[id].is_set_up() && links[id].is_worth_parking(io) {
        true => links.set_role(id, Role::Parked),
        false => drop(links.close(id, io)),
    }
}
