//! A queue pair as the device knows it: making it, and moving it through its states. Any thread may do that.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use rdma_sys::ibv_qp_state::*;

use super::cm::{CmId, RETRIES, RNR_RETRIES};
use super::library::*;
use super::objects::{Capabilities, CompletionQueue, ProtectionDomain};
use super::{WorkId, check, created};
use crate::fabric::shape::Shape;
use crate::{Error, Options};

/// A packet is resent after 4.096 µs × 2¹⁶ = 268 ms, so eight tries take 2.1 s, or twice that on cards that
/// round up. A link outlives a flap that is shorter.
const ACK_TIMEOUT: u8 = 16;
const CARD_RETRIES: u8 = 7;

/// 1.07 s. It must exceed the 655 ms that a stalled Valkey asks us to wait, or Soft-RoCE counts each of those
/// waits as a lost packet.
const SOFT_ROCE_ACK_TIMEOUT: u8 = 18;

/// Asks a peer that finds no receive posted to try again in 0.64 ms. The default means 655 ms.
const RNR_TIMER: u8 = 12;

/// Inline sizes to ask for, in turn. No query tells what a device allows. With their headers, these
/// fill a whole number of 64-byte queue entries.
const INLINE_SIZES: [u32; 3] = [220, 92, 0];

#[derive(Debug)]
pub(super) struct Handle {
    raw: NonNull<ibv_qp>,
    inline_size: u32,
    tos: Option<u8>,
    ack_timeout: Option<Duration>,
    completions: Arc<CompletionQueue>,
    _domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs is thread-safe, and its objects are tied to no thread.
unsafe impl Send for Handle {}
// SAFETY: As above.
unsafe impl Sync for Handle {}

impl Handle {
    /// Makes a queue pair in the INIT state.
    pub(super) fn new(
        link: WorkId,
        cm: &CmId,
        shape: Shape,
        domain: Arc<ProtectionDomain>,
        completions: Arc<CompletionQueue>,
        options: &Options,
    ) -> Result<Self, Error> {
        // Broadcom's provider corrupts inline data in rdma-core 47 to 56.0, and no call gives the version.
        let may_inline = options
            .inline_sends
            .unwrap_or(!completions.context().capabilities().is_broadcom);
        let mut result = Err(io::ErrorKind::Unsupported.into());
        for inline_size in INLINE_SIZES {
            result = result.or_else(|_| create(link, &domain, &completions, shape, inline_size));
        }
        let (raw, inline_size) = result.map_err(Error::at("create a queue pair"))?;
        let handle = Self {
            raw,
            inline_size: if may_inline { inline_size } else { 0 },
            tos: options.tos,
            ack_timeout: options.ack_timeout,
            completions,
            _domain: domain,
        };
        handle
            .enter(cm, IBV_QPS_INIT)
            .map_err(Error::at("initialise a queue pair"))?;
        Ok(handle)
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_qp {
        self.raw.as_ptr()
    }

    pub(super) fn number(&self) -> u32 {
        // SAFETY: The queue pair is alive.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    pub(super) fn inline_size(&self) -> u32 {
        self.inline_size
    }

    pub(super) fn completions(&self) -> &CompletionQueue {
        &self.completions
    }

    pub(super) fn capabilities(&self) -> Capabilities {
        self.completions.context().capabilities()
    }

    /// Has the handshake carry the card's *enhanced connection establishment* options, such as selective
    /// retransmission. rdma_cm does that itself only for queue pairs of its own. Most devices have none.
    pub(super) fn offer_options(&self, cm: &CmId) {
        // SAFETY: The structure is all integers, and is a place for the result. The queue pair is alive.
        unsafe {
            let mut options = mem::zeroed();
            if ibv_query_ece(self.raw.as_ptr(), &mut options) == 0 {
                cm.set_options(options);
            }
        }
    }

    /// Adopts the peer's options that this card supports, if both cards have the same vendor.
    fn accept_options(&self, cm: &CmId) {
        // SAFETY: As above. A card that refuses them goes on without.
        unsafe {
            let mut ours: ibv_ece = mem::zeroed();
            if ibv_query_ece(self.raw.as_ptr(), &mut ours) == 0 && ours.vendor_id != 0 {
                let theirs = cm
                    .peer_options()
                    .filter(|it| it.vendor_id == ours.vendor_id);
                ours.options = theirs.map_or(0, |it| it.options);
                ibv_set_ece(self.raw.as_ptr(), &mut ours);
            }
        }
    }

    /// Makes it ready to receive and to send, once the peer's parameters are known. On iWARP the
    /// handshake does that.
    pub(super) fn activate(&self, cm: &CmId) -> Result<(), Error> {
        if self.capabilities().is_iwarp {
            return Ok(());
        }
        // The client alone chooses the path's MTU, and nothing else checks it.
        if let (Some(path), Some(port)) = (cm.path_mtu(), self.completions.context().mtu(cm))
            && path > port
        {
            return Err(Error::LinkLost(format!(
                "the peer's RDMA MTU is {path} and this host's is {port}, so large packets would be lost. \
                 Give both hosts' interfaces the same MTU"
            )));
        }
        self.accept_options(cm);
        [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]
            .into_iter()
            .try_for_each(|state| self.enter(cm, state))
            .map_err(|error| match cm.attributes(IBV_QPS_RTS) {
                // The peer has hung up already.
                Err(_) => Error::Refused,
                Ok(_) => Error::at("connect a queue pair")(error),
            })
    }

    fn enter(&self, cm: &CmId, state: ibv_qp_state::Type) -> io::Result<()> {
        let (usual_timeout, retries) = match self.capabilities().is_soft_roce {
            true => (SOFT_ROCE_ACK_TIMEOUT, RETRIES),
            false => (ACK_TIMEOUT, CARD_RETRIES),
        };
        // The mask picks, from these, the ones that belong to `state`.
        let (mut attributes, mask) = cm.attributes(state)?;
        attributes.qp_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
        attributes.max_rd_atomic = 1;
        attributes.max_dest_rd_atomic = 1;
        attributes.min_rnr_timer = RNR_TIMER;
        attributes.timeout = self.ack_timeout.map_or(usual_timeout, timeout_exponent);
        attributes.retry_cnt = retries;
        // Valkey asks for no RNR retries, which would end the link if it stalled for minutes.
        attributes.rnr_retry = RNR_RETRIES;
        if let Some(tos) = self.tos {
            attributes.ah_attr.grh.traffic_class = tos;
        }
        // SAFETY: The queue pair is alive, and the attributes hold no pointer.
        check(unsafe { ibv_modify_qp(self.raw.as_ptr(), &mut attributes, mask) })
    }

    /// Enters the error state. Whatever has arrived is in the completion queue afterwards.
    pub(super) fn stop(&self) {
        // SAFETY: The attributes are all integers, and the queue pair is alive. It fails only if
        // the device has gone, which has stopped it too.
        unsafe {
            let mut attributes: ibv_qp_attr = mem::zeroed();
            attributes.qp_state = IBV_QPS_ERR;
            let mask = ibv_qp_attr_mask::IBV_QP_STATE.0 as c_int;
            ibv_modify_qp(self.raw.as_ptr(), &mut attributes, mask);
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: It goes before the fields that hold its domain and queue. Every asynchronous event is
        // acknowledged as it is read, so this does not wait for long.
        unsafe { ibv_destroy_qp(self.raw.as_ptr()) };
    }
}

/// A device takes the `n` of 4.096 µs × 2ⁿ, where zero means for ever. This rounds up.
fn timeout_exponent(timeout: Duration) -> u8 {
    (1..31)
        .find(|n| 4096 << n >= timeout.as_nanos())
        .unwrap_or(31)
}

/// Returns the queue pair and the most bytes that it takes inline.
fn create(
    link: WorkId,
    domain: &ProtectionDomain,
    completions: &CompletionQueue,
    shape: Shape,
    inline_size: u32,
) -> io::Result<(NonNull<ibv_qp>, u32)> {
    // rdma-core 30 to 37 read this structure's padding as flags. So it is filled in where it lies, since a move or a
    // literal would leave the padding undefined.
    let mut storage = MaybeUninit::<ibv_qp_init_attr>::uninit();
    // SAFETY: The write covers one structure of pointers and integers, for which zeros are valid.
    let attributes = unsafe {
        storage.as_mut_ptr().write_bytes(0, 1);
        storage.assume_init_mut()
    };
    attributes.qp_context = ptr::without_provenance_mut(link.tag());
    attributes.qp_type = ibv_qp_type::IBV_QPT_RC;
    attributes.send_cq = completions.as_ptr();
    attributes.recv_cq = completions.as_ptr();
    attributes.cap = ibv_qp_cap {
        max_send_wr: shape.sends,
        max_recv_wr: shape.receives,
        max_send_sge: 1,
        max_recv_sge: 1,
        max_inline_data: inline_size,
    };
    // SAFETY: The domain and the queue are alive, and the caller keeps them so.
    let raw = created(unsafe { ibv_create_qp(domain.as_ptr(), attributes) })?;
    Ok((raw, attributes.cap.max_inline_data))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_rounded_up_and_is_never_for_ever() {
        let exponents =
            [0, 67, 68, 1000, u64::MAX].map(|it| timeout_exponent(Duration::from_millis(it)));
        assert_eq!(exponents, [1, 14, 15, 18, 31]);
    }
}
