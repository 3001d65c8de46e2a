use std::net::IpAddr;
use std::time::Duration;

use rdmux_protocol::control::MESSAGE_SIZE;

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
            urma_device: None,
            urma_priority: None,
            #[cfg(feature = "tls")]
            tls_client: None,
            #[cfg(feature = "tls")]
            tls_server: None,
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
