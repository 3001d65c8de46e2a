use std::net::IpAddr;
use std::time::Duration;

use rdmux_protocol::capacity::Memlock;
use rdmux_protocol::control::MESSAGE_SIZE;
use rdmux_protocol::ring::MAX_GRANTS;

use crate::{Address, Claimant};

/// The deepest send queue that a link asks for.
pub(crate) const MAX_SENDS: u32 = 128;

/// How to open a stream.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// The size of the receive ring, and of the send ring. On RDMA both are locked in memory.
    ///
    /// To stream at line rate a ring must hold a few round trips of data; requests of any size pass
    /// through a small one too. The accepting end uses the smaller of its own size and the one
    /// that an rdmux client asks for.
    pub ring_size: RingSize,
    /// How long the name lookup and the handshakes may take together.
    pub connect_timeout: Duration,
    /// The local address that RDMA connections leave from, which chooses the card.
    pub source: Option<IpAddr>,
    /// The traffic class of RDMA packets: DSCP × 4, plus the ECN bits. Lossless RoCE networks pause
    /// only the class that they were set up for.
    pub tos: Option<u8>,
    /// Which of the card's interrupts wakes the reactor, modulo how many it has. It applies to the
    /// completion queues that are made for this stream, which later streams may share.
    pub completion_vector: u32,
    /// How long an RDMA device waits for a packet to be acknowledged before it sends it again. A link ends
    /// after eight tries, or six on Soft-RoCE. `None` is 268 ms, or 1.07 s on Soft-RoCE.
    pub ack_timeout: Option<Duration>,
    /// Whether small RDMA writes are copied into the send queue, which saves the card a read of memory. `None`
    /// does so except on Broadcom's cards, where some versions of rdma-core corrupt them.
    pub inline_sends: Option<bool>,
    /// Valkey's limit on locked memory, which decides how many RDMA links it gets from all hosts together, and
    /// how large their windows are. Valkey crashes if this is more than it really has.
    pub valkey_memlock: Memlock,
    /// Another address of the same server, usually TCP, for the links that its RDMA port has no room for. Without
    /// it, the TCP port at the same IP address serves, once it has been shown to be the same server's.
    pub side_address: Option<Address>,
    #[doc(hidden)]
    pub claimant: Claimant,
    pub(crate) grants: Grants,
    /// The name of the URMA device to use, if not the first.
    pub urma_device: Option<String>,
    /// The priority of URMA traffic, from 0 to 15, if not the highest that allows reliable connections.
    pub urma_priority: Option<u8>,
    /// How to connect to an encrypted address. `None` trusts the system's root certificates.
    #[cfg(feature = "tls")]
    pub tls_client: Option<crate::TlsClient>,
    /// How to accept a connection to an encrypted address, which fails without it.
    #[cfg(feature = "tls")]
    pub tls_server: Option<crate::TlsServer>,
}

impl Options {
    /// The connect timeout, cut to 136 years so that adding it to an `Instant` cannot overflow.
    pub(crate) fn bounded_connect_timeout(&self) -> Duration {
        self.connect_timeout
            .min(Duration::from_secs(u32::MAX.into()))
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            ring_size: RingSize(1 << 20),
            connect_timeout: Duration::from_secs(3),
            source: None,
            tos: None,
            completion_vector: 0,
            ack_timeout: None,
            inline_sends: None,
            valkey_memlock: Memlock::default(),
            side_address: None,
            claimant: Claimant::default(),
            grants: Grants::ANY,
            urma_device: None,
            urma_priority: None,
            #[cfg(feature = "tls")]
            tls_client: None,
            #[cfg(feature = "tls")]
            tls_server: None,
        }
    }
}

/// A limit on the windows that a connecting end grants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Grants {
    AtMost(u32),
    /// For a Valkey that sends each string in three writes, as it does from seven I/O threads on.
    ///
    /// Valkey has no flow control but the window, and drops a link when 1,024 of its writes are outstanding.
    /// Such a link has a receive for every write that a window can hold, so that none waits for us. With strings
    /// of 100 bytes or more, a window's writes also fit in Valkey's queue, however slow the network is.
    Small,
}

impl Grants {
    pub(crate) const ANY: Self = Self::AtMost(u32::MAX);

    const SMALL_WINDOW: u32 = 16 << 10;

    /// The size of the rings of a link that has asked for `ring`.
    pub(crate) fn ring(self, ring: RingSize) -> RingSize {
        let window = match self {
            Self::AtMost(window) => window,
            Self::Small => Self::SMALL_WINDOW,
        };
        RingSize(ring.0.min(window.saturating_mul(MAX_GRANTS)))
    }

    /// How many windows such a ring has. Valkey holds one grant at a time, and spins until the next. With
    /// two or more, we read one while it fills another.
    pub(crate) fn windows(self, ring: RingSize) -> u32 {
        match self {
            Self::AtMost(window) => ring.0.div_ceil(window).next_power_of_two().max(2),
            Self::Small => MAX_GRANTS,
        }
    }

    pub(crate) fn receives(self, ring: RingSize) -> u32 {
        match self {
            Self::AtMost(_) => ring.receives(),
            // The shortest such reply, `$1\r\nx\r\n`, is three writes of seven bytes in all. The rest are for
            // control messages, and for receives that wait to be reposted.
            Self::Small => ring.0 / MAX_GRANTS * 3 / 7 + 128,
        }
    }
}

/// The size of a ring: a whole number of 4 KiB pages, from 4 KiB to 64 MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RingSize(u32);

impl RingSize {
    /// The smallest ring.
    pub const MIN: Self = Self(4 << 10);
    /// The largest ring.
    pub const MAX: Self = Self(64 << 20);

    /// Rounds `bytes` up to whole pages. Returns `None` outside the range.
    pub const fn new(bytes: u64) -> Option<Self> {
        if bytes < Self::MIN.0 as u64 || bytes > Self::MAX.0 as u64 {
            return None;
        }
        Some(Self((bytes as u32).next_multiple_of(Self::MIN.0)))
    }

    /// The most memory that an RDMA link with such rings locks. A card locks its queues besides.
    pub fn locked_memory(self) -> u64 {
        let slots = u64::from(MAX_SENDS + self.receives()) * MESSAGE_SIZE as u64;
        2 * u64::from(self.0) + slots.next_multiple_of(Self::MIN.0.into())
    }

    /// How many receives to post. Valkey drops a link whose writes back up, so a large ring has as
    /// many as Valkey's.
    pub(crate) fn receives(self) -> u32 {
        (self.0 / 256).clamp(128, 1024)
    }

    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        self.0
    }
}
