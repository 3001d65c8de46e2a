//! Owned verbs objects. Each holds what it was made from, which fixes the order of teardown.

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::mem::{self, MaybeUninit};
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::cm::CmId;
use super::library::*;
use super::{check, created, mtu_bytes, set_nonblocking};
use crate::Error;
use crate::fabric::shape::Limits;
use crate::memory::Region;

/// An open device, and the channel on which its completion queues wake us.
///
/// librdmacm shares one context among all its users in the process. With a context of its own, a
/// thread shares no lock or doorbell page, and its asynchronous events reach nobody else.
#[derive(Debug)]
pub(super) struct Context {
    raw: NonNull<ibv_context>,
    channel: *mut ibv_comp_channel,
    capabilities: Capabilities,
}

/// The limits of a device and of the port that it was opened for, and which kind of device it is,
/// where that kind needs a workaround.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Capabilities {
    pub(super) limits: Limits,
    pub(super) is_iwarp: bool,
    pub(super) is_soft_roce: bool,
    pub(super) is_broadcom: bool,
}

/// Vendor ids, as devices report them.
const SOFT_ROCE: u32 = 0xff_ffff;
const BROADCOM: u32 = 0x14e4;

/// An asynchronous event, already acknowledged.
#[derive(Debug)]
pub(super) enum AsyncEvent {
    /// The queue pair with this tag has entered the error state, for this reason.
    QueuePair(usize, &'static str),
    /// Nothing on this context can be relied on any more.
    Fatal(&'static str),
    PortUp,
    PortDown,
    Other,
}

// SAFETY: libibverbs is thread-safe, and its objects are tied to no thread.
unsafe impl Send for Context {}
// SAFETY: As above.
unsafe impl Sync for Context {}

impl Context {
    /// Opens the device that `id` has resolved to.
    pub(super) fn open(id: &CmId) -> Result<Arc<Self>, Error> {
        let (device, _) = id.device().ok_or_else(no_device)?;
        // SAFETY: `id` keeps the device alive. The new context takes its own reference to it.
        let raw = created(unsafe { ibv_open_device(device.as_ptr()) })
            .map_err(Error::at("open the RDMA device"))?;
        let mut context = Self {
            raw,
            channel: ptr::null_mut(),
            capabilities: Capabilities::default(),
        };
        context.capabilities = context.query(id)?;
        // SAFETY: The context is open.
        context.channel = created(unsafe { ibv_create_comp_channel(raw.as_ptr()) })
            .map_err(Error::at("create a completion channel"))?
            .as_ptr();
        set_nonblocking(context.completion_fd())?;
        set_nonblocking(context.async_fd())?;
        Ok(Arc::new(context))
    }

    pub(super) fn serves(&self, id: &CmId) -> bool {
        // SAFETY: The context is open.
        let ours = unsafe { self.raw.as_ref() }.device;
        id.device()
            .is_some_and(|(device, _)| device.as_ptr() == ours)
    }

    pub(super) fn name(&self) -> String {
        // SAFETY: An open context has a device, whose name ends in a zero.
        let name = unsafe { CStr::from_ptr(ibv_get_device_name(self.raw.as_ref().device)) };
        name.to_string_lossy().into_owned()
    }

    pub(super) fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn query(&self, id: &CmId) -> Result<Capabilities, Error> {
        let ((raw, _), port) = (id.device().ok_or_else(no_device)?, self.port(id)?);
        // SAFETY: The structure is all integers, and is a place for the result.
        let device = unsafe {
            let mut device: ibv_device_attr = mem::zeroed();
            check(ibv_query_device(self.raw.as_ptr(), &mut device))
                .map_err(Error::at("query the RDMA device"))?;
            device
        };
        Ok(Capabilities {
            limits: Limits {
                queue_depth: device.max_qp_wr.max(1) as u32,
                completions: device.max_cqe.max(1) as u32,
                message_size: port.max_msg_sz.max(1),
            },
            // SAFETY: `id` keeps the device alive.
            is_iwarp: unsafe { raw.as_ref() }.transport_type
                == ibv_transport_type::IBV_TRANSPORT_IWARP,
            is_soft_roce: device.vendor_id == SOFT_ROCE || self.name().starts_with("rxe"),
            is_broadcom: device.vendor_id == BROADCOM,
        })
    }

    /// The most bytes in one packet at the port that `id` has resolved to.
    pub(super) fn mtu(&self, id: &CmId) -> Option<u32> {
        self.port(id).ok().map(|port| mtu_bytes(port.active_mtu))
    }

    fn port(&self, id: &CmId) -> Result<ibv_port_attr, Error> {
        let (_, number) = id.device().ok_or_else(no_device)?;
        // SAFETY: The structure is all integers, and is a place for the result.
        unsafe {
            let mut port: ibv_port_attr = mem::zeroed();
            check(ibv_query_port(
                self.raw.as_ptr(),
                number,
                (&raw mut port).cast(),
            ))
            .map_err(Error::at("query the RDMA port"))?;
            Ok(port)
        }
    }

    pub(super) fn completion_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: The channel and its descriptor live as long as `self`.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }

    pub(super) fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: The descriptor stays open as long as the context.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().async_fd) }
    }

    /// Takes and acknowledges a wake-up, and returns the [`CompletionQueue::key`] of its queue.
    pub(super) fn next_wake_up(&self) -> Option<usize> {
        let (mut queue, mut tag) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: The channel is alive. An event names a queue that cannot be destroyed until the
        // event is acknowledged.
        unsafe {
            check(ibv_get_cq_event(self.channel, &mut queue, &mut tag)).ok()?;
            ibv_ack_cq_events(queue, 1);
        }
        Some(queue.addr())
    }

    pub(super) fn next_async_event(&self) -> Option<AsyncEvent> {
        use ibv_event_type::*;
        // The type is a Rust enum that newer libraries outgrow, so no value of it is ever formed.
        let mut event = MaybeUninit::<ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: The context is open, and `event` is a place for the result.
        check(unsafe { ibv_get_async_event(self.raw.as_ptr(), event) }).ok()?;
        // SAFETY: The field is a C enum, which is as wide as `u32`.
        let kind = unsafe { (&raw const (*event).event_type).cast::<u32>().read() };
        let is = |expected: ibv_event_type| kind == expected as u32;
        // SAFETY: Only called for the kinds that name a queue pair, which cannot be destroyed until
        // the event is acknowledged.
        let failed =
            |why| AsyncEvent::QueuePair(unsafe { (*(*event).element.qp).qp_context }.addr(), why);
        let result = match () {
            () if is(IBV_EVENT_QP_FATAL) => failed("the device failed its queue pair"),
            () if is(IBV_EVENT_QP_REQ_ERR) => failed("the peer sent an invalid request"),
            () if is(IBV_EVENT_QP_ACCESS_ERR) => failed("the peer wrote outside our ring"),
            () if is(IBV_EVENT_CQ_ERR) => AsyncEvent::Fatal("a completion queue failed"),
            () if is(IBV_EVENT_DEVICE_FATAL) => {
                AsyncEvent::Fatal("the device failed or was removed")
            }
            () if is(IBV_EVENT_PORT_ACTIVE) => AsyncEvent::PortUp,
            () if is(IBV_EVENT_PORT_ERR) => AsyncEvent::PortDown,
            () => AsyncEvent::Other,
        };
        // SAFETY: Acknowledged once, and not used again.
        unsafe { ibv_ack_async_event(event) };
        Some(result)
    }
}

fn no_device() -> Error {
    Error::NoDevice("rdma_cm chose none".into())
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: Everything made from the context holds a reference to it, so nothing is left.
        unsafe {
            if !self.channel.is_null() {
                ibv_destroy_comp_channel(self.channel);
            }
            ibv_close_device(self.raw.as_ptr());
        }
    }
}

#[derive(Debug)]
pub(super) struct CompletionQueue {
    raw: NonNull<ibv_cq>,
    context: Arc<Context>,
}

// SAFETY: libibverbs is thread-safe, and its objects are tied to no thread.
unsafe impl Send for CompletionQueue {}
// SAFETY: As above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub(super) fn new(context: &Arc<Context>, capacity: u32, vector: u32) -> io::Result<Arc<Self>> {
        let (device, channel) = (context.raw.as_ptr(), context.channel);
        // SAFETY: The context is open.
        let vector = (vector % unsafe { (*device).num_comp_vectors }.max(1) as u32) as c_int;
        // SAFETY: The context and its channel are alive, and the vector exists.
        let raw = created(unsafe {
            ibv_create_cq(device, capacity as c_int, ptr::null_mut(), channel, vector)
        })?;
        let context = Arc::clone(context);
        Ok(Arc::new(Self { raw, context }))
    }

    pub(super) fn key(&self) -> usize {
        self.raw.addr().get()
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_cq {
        self.raw.as_ptr()
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Asks for one wake-up, at the next completion added.
    pub(super) fn arm(&self) -> io::Result<()> {
        // SAFETY: The queue is alive.
        check(unsafe { ibv_req_notify_cq(self.raw.as_ptr(), 0) })
    }

    /// Takes as many completions as there are and `space` holds. `None` means that the queue failed.
    pub(super) fn poll<'a>(&self, space: &'a mut [ibv_wc]) -> Option<&'a [ibv_wc]> {
        // SAFETY: The queue is alive, and at most `space.len()` entries are written.
        let count =
            unsafe { ibv_poll_cq(self.raw.as_ptr(), space.len() as c_int, space.as_mut_ptr()) };
        space.get(..usize::try_from(count).ok()?)
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: Each queue pair holds a reference to its queue, so none is left. Every wake-up is
        // acknowledged as it is read, so this does not wait.
        unsafe { ibv_destroy_cq(self.raw.as_ptr()) };
    }
}

/// The scope of memory keys. Each link has its own, since a key opens its memory to every queue
/// pair in the domain.
#[derive(Debug)]
pub(super) struct ProtectionDomain {
    raw: NonNull<ibv_pd>,
    _context: Arc<Context>,
}

// SAFETY: libibverbs is thread-safe, and its objects are tied to no thread.
unsafe impl Send for ProtectionDomain {}
// SAFETY: As above.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    pub(super) fn new(context: &Arc<Context>) -> io::Result<Arc<Self>> {
        // SAFETY: The context is open.
        let raw = created(unsafe { ibv_alloc_pd(context.raw.as_ptr()) })?;
        let _context = Arc::clone(context);
        Ok(Arc::new(Self { raw, _context }))
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: Its regions and queue pair each hold a reference to it, so none is left.
        unsafe { ibv_dealloc_pd(self.raw.as_ptr()) };
    }
}

/// Memory that is registered with a device, and so is locked.
#[derive(Debug)]
pub(super) struct MemoryRegion {
    raw: NonNull<ibv_mr>,
    pub(super) memory: Region,
    pub(super) local_key: u32,
    pub(super) remote_key: u32,
    _domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs is thread-safe, and its objects are tied to no thread.
unsafe impl Send for MemoryRegion {}

impl MemoryRegion {
    pub(super) fn new(
        domain: &Arc<ProtectionDomain>,
        memory: Region,
        access: ibv_access_flags,
    ) -> io::Result<Self> {
        let start = memory.pointer(0, memory.len()).as_ptr().cast::<c_void>();
        // Bytes are read only after their completion, so the card may write them in any order. A device that
        // cannot ignores the flag.
        let access = access.0 | ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0;
        // SAFETY: The memory stays mapped until it is deregistered, and is never borrowed.
        let raw = created(unsafe {
            ibv_reg_mr_iova2(
                domain.as_ptr(),
                start,
                memory.len(),
                start.addr() as u64,
                access,
            )
        })?;
        // SAFETY: Just created.
        let keys = unsafe { raw.as_ref() };
        Ok(Self {
            raw,
            memory,
            local_key: keys.lkey,
            remote_key: keys.rkey,
            _domain: Arc::clone(domain),
        })
    }

    /// Describes some of the memory to the device. Panics unless it is all inside.
    pub(super) fn element(&self, offset: usize, length: u32) -> ibv_sge {
        let start = self.memory.pointer(offset, length as usize);
        ibv_sge {
            addr: start.as_ptr().expose_provenance() as u64,
            length,
            lkey: self.local_key,
        }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: Registered once, and deregistered once, before `memory` is unmapped.
        unsafe { ibv_dereg_mr(self.raw.as_ptr()) };
    }
}
