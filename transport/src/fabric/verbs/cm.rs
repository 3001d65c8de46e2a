//! Owned rdma_cm objects.

use std::ffi::{CStr, c_int};
use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Once};
use std::{io, mem, slice};

use rustix::net::addr::SocketAddrArg;

use super::library::*;
use super::{check, created, mtu_bytes, set_nonblocking, sockaddr};
use crate::Error;

// From rdma_cma.h; rdma-sys lacks them.
const RDMA_OPTION_ID: c_int = 0;
const RDMA_OPTION_ID_TOS: c_int = 0;
const RDMA_OPTION_ID_AFONLY: c_int = 2;

/// How often to resend a packet that gets no answer. Soft-RoCE takes the largest count, 7, to mean
/// "for ever", and would never notice a cut link.
pub(super) const RETRIES: u8 = 5;

/// How often to resend a packet to a peer that has no receive posted: for ever.
pub(super) const RNR_RETRIES: u8 = 7;

/// Where the events of many identifiers arrive.
#[derive(Debug)]
pub(super) struct EventChannel(NonNull<rdma_event_channel>);

// SAFETY: librdmacm is thread-safe, and its objects are tied to no thread.
unsafe impl Send for EventChannel {}
// SAFETY: As above.
unsafe impl Sync for EventChannel {}

/// An event, already acknowledged: an identifier with one outstanding cannot be destroyed.
#[derive(Debug)]
pub(super) struct CmEvent {
    /// Equal to [`CmId::key`] of the identifier that it concerns.
    pub(super) key: usize,
    pub(super) kind: rdma_cm_event_type::Type,
    pub(super) status: i32,
    /// For a connection request, the new identifier and the client's private data.
    pub(super) request: Option<(CmId, Vec<u8>)>,
}

impl EventChannel {
    pub(super) fn open() -> Result<Arc<Self>, Error> {
        // Before Linux 5.12, a fork would part this process from the queues that its card uses. The call comes
        // too late if the program has registered memory of its own, which is then the program's concern.
        load()?;
        static FORK_SUPPORT: Once = Once::new();
        // SAFETY: Neither takes an argument.
        FORK_SUPPORT.call_once(|| unsafe {
            if ibv_is_fork_initialized() == IBV_FORK_DISABLED {
                ibv_fork_init();
            }
        });
        // SAFETY: It takes no arguments.
        let raw = created(unsafe { rdma_create_event_channel() }).map_err(|error| {
            match error.raw_os_error() {
                Some(libc::EMFILE | libc::ENFILE) => Error::at("open rdma_cm")(error),
                _ => Error::NoDevice(error.to_string()),
            }
        })?;
        let channel = Self(raw);
        set_nonblocking(channel.as_fd())?;
        Ok(Arc::new(channel))
    }

    pub(super) fn next_event(self: &Arc<Self>) -> Result<Option<CmEvent>, Error> {
        let mut raw = ptr::null_mut();
        // SAFETY: The channel is alive, and `raw` is a place for the result.
        match check(unsafe { rdma_get_cm_event(self.0.as_ptr(), &mut raw) }) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            Err(error) => return Err(Error::at("read an rdma_cm event")(error)),
        }
        // SAFETY: The event is valid until it is acknowledged, below.
        let event = unsafe { &*raw };
        let is_request = event.event == rdma_cm_event_type::RDMA_CM_EVENT_CONNECT_REQUEST;
        let request = NonNull::new(event.id).filter(|_| is_request).map(|raw| {
            // SAFETY: A request in the TCP port space has connection parameters, whose private
            // data is null or has the stated length.
            let data = unsafe {
                let (data, length) = (
                    event.param.conn.private_data,
                    event.param.conn.private_data_len,
                );
                match data.is_null() {
                    true => Vec::new(),
                    false => slice::from_raw_parts(data.cast(), length.into()).to_vec(),
                }
            };
            let channel = Arc::clone(self);
            (CmId { raw, channel }, data)
        });
        if event.event == rdma_cm_event_type::RDMA_CM_EVENT_DEVICE_REMOVAL {
            // SAFETY: An identifier with an unacknowledged event is alive, and keeps its context.
            unsafe { (*event.id).verbs.as_ref() }.inspect(|context| close_library_handles(context));
        }
        let event = CmEvent {
            key: event.id.addr(),
            kind: event.event,
            status: event.status,
            request,
        };
        // SAFETY: Acknowledged once, and not used again.
        unsafe { rdma_ack_cm_event(raw) };
        Ok(Some(event))
    }
}

/// Closes librdmacm's own handles on a device that is being removed.
///
/// The library keeps them until it sees a list of devices without that one, and it ignores an empty
/// list. Soft-RoCE's removal waits for every handle, so a host's only device could never be deleted
/// and added again. We use nothing of that context but its device's address.
fn close_library_handles(context: &ibv_context) {
    let Ok(null) = File::options().read(true).write(true).open("/dev/null") else {
        return;
    };
    for fd in [context.cmd_fd, context.async_fd] {
        // SAFETY: The descriptor is the context's, and stays open for the library to close.
        unsafe { libc::dup3(null.as_raw_fd(), fd, libc::O_CLOEXEC) };
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: The descriptor stays open until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw(self.0.as_ref().fd) }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: Each identifier holds a reference to its channel, so none is left.
        unsafe { rdma_destroy_event_channel(self.0.as_ptr()) };
    }
}

impl CmEvent {
    pub(super) fn describe(&self) -> String {
        // SAFETY: It returns a static string for any number.
        let name = unsafe { CStr::from_ptr(rdma_event_str(self.kind)) };
        format!("{} with status {}", name.to_string_lossy(), self.status)
    }
}

/// A connection or a listener. It never owns a queue pair: we move ours through its states
/// ourselves, to choose its retry settings.
#[derive(Debug)]
pub(super) struct CmId {
    raw: NonNull<rdma_cm_id>,
    channel: Arc<EventChannel>,
}

// SAFETY: librdmacm is thread-safe, and its objects are tied to no thread.
unsafe impl Send for CmId {}
// SAFETY: As above.
unsafe impl Sync for CmId {}

impl CmId {
    pub(super) fn new(channel: &Arc<EventChannel>) -> Result<Self, Error> {
        let mut raw = ptr::null_mut();
        let space = rdma_port_space::RDMA_PS_TCP;
        // SAFETY: The channel is alive, and `raw` is a place for the result.
        let raw =
            check(unsafe { rdma_create_id(channel.0.as_ptr(), &mut raw, ptr::null_mut(), space) })
                .and_then(|()| created(raw))
                .map_err(Error::at("create an rdma_cm identifier"))?;
        let channel = Arc::clone(channel);
        Ok(Self { raw, channel })
    }

    pub(super) fn key(&self) -> usize {
        self.raw.addr().get()
    }

    pub(super) fn channel(&self) -> Arc<EventChannel> {
        Arc::clone(&self.channel)
    }

    /// Sends this identifier's events, pending ones included, to another channel.
    pub(super) fn migrate(&mut self, channel: &Arc<EventChannel>) -> io::Result<()> {
        // SAFETY: Both are alive. It waits for unacknowledged events, and we keep none.
        check(unsafe { rdma_migrate_id(self.raw.as_ptr(), channel.0.as_ptr()) })?;
        self.channel = Arc::clone(channel);
        Ok(())
    }

    pub(super) fn set_tos(&self, tos: u8) -> io::Result<()> {
        self.set_option(RDMA_OPTION_ID_TOS, tos)
    }

    pub(super) fn keep_to_one_family(&self) -> io::Result<()> {
        self.set_option(RDMA_OPTION_ID_AFONLY, 1 as c_int)
    }

    fn set_option<T>(&self, name: c_int, mut value: T) -> io::Result<()> {
        let (pointer, size) = ((&raw mut value).cast(), size_of::<T>());
        // SAFETY: The pointer and size describe `value`.
        check(unsafe { rdma_set_option(self.raw.as_ptr(), RDMA_OPTION_ID, name, pointer, size) })
    }

    pub(super) fn bind(&self, address: SocketAddr) -> Result<(), Error> {
        let mut raw = address.as_any();
        // SAFETY: `raw` holds a whole address of its family.
        let result = check(unsafe { rdma_bind_addr(self.raw.as_ptr(), raw.as_mut_ptr().cast()) });
        // The kernel ties a loopback address to whichever device comes first.
        let is_loopback = result.is_ok() && address.ip().is_loopback();
        match result.as_ref().map_err(io::Error::raw_os_error) {
            Err(Some(libc::ENODEV | libc::EADDRNOTAVAIL)) => {
                Err(Error::NotRdmaAddress(address.ip()))
            }
            _ if is_loopback => Err(Error::NotRdmaAddress(address.ip())),
            _ => result.map_err(Error::at("bind the RDMA address")),
        }
    }

    pub(super) fn listen(&self, backlog: c_int) -> io::Result<()> {
        // SAFETY: The identifier is alive.
        check(unsafe { rdma_listen(self.raw.as_ptr(), backlog) })
    }

    pub(super) fn resolve_address(&self, target: SocketAddr, millis: c_int) -> io::Result<()> {
        let mut target = target.as_any();
        let target = target.as_mut_ptr().cast();
        // SAFETY: `target` holds a whole address of its family, and the source may be null.
        check(unsafe { rdma_resolve_addr(self.raw.as_ptr(), ptr::null_mut(), target, millis) })
    }

    pub(super) fn resolve_route(&self, millis: c_int) -> io::Result<()> {
        // SAFETY: The identifier is alive.
        check(unsafe { rdma_resolve_route(self.raw.as_ptr(), millis) })
    }

    pub(super) fn connect(&self, queue_pair: u32, private_data: &[u8; 8]) -> io::Result<()> {
        let mut parameters = parameters(queue_pair);
        parameters.private_data = private_data.as_ptr().cast();
        parameters.private_data_len = private_data.len() as u8;
        // SAFETY: The private data is copied before the call returns.
        check(unsafe { rdma_connect(self.raw.as_ptr(), &mut parameters) })
    }

    pub(super) fn accept(&self, queue_pair: u32) -> io::Result<()> {
        // SAFETY: The identifier is alive, and the parameters hold no pointer.
        check(unsafe { rdma_accept(self.raw.as_ptr(), &mut parameters(queue_pair)) })
    }

    /// On the connecting side, tells the server that our queue pair is ready.
    pub(super) fn establish(&self) -> io::Result<()> {
        // SAFETY: The identifier is alive.
        check(unsafe { rdma_establish(self.raw.as_ptr()) })
    }

    /// On the accepting side, says that traffic has come before the client's confirmation.
    pub(super) fn notify_established(&self) {
        // SAFETY: The identifier is alive. It fails harmlessly if the confirmation has come since.
        unsafe { rdma_notify(self.raw.as_ptr(), ibv_event_type::IBV_EVENT_COMM_EST) };
    }

    pub(super) fn disconnect(&self) -> io::Result<()> {
        // SAFETY: The identifier is alive.
        check(unsafe { rdma_disconnect(self.raw.as_ptr()) })
    }

    /// What the route and the peer call for when a queue pair moves to `state`.
    pub(super) fn attributes(&self, state: ibv_qp_state::Type) -> io::Result<(ibv_qp_attr, c_int)> {
        // SAFETY: The structure is all integers.
        let mut attributes: ibv_qp_attr = unsafe { mem::zeroed() };
        attributes.qp_state = state;
        let mut mask = 0;
        // SAFETY: The identifier is alive, and the other two are places for results.
        check(unsafe { rdma_init_qp_attr(self.raw.as_ptr(), &mut attributes, &mut mask) })?;
        Ok((attributes, mask))
    }

    /// The most bytes in one packet, once the peer's parameters are known.
    pub(super) fn path_mtu(&self) -> Option<u32> {
        let (attributes, _) = self.attributes(ibv_qp_state::IBV_QPS_RTR).ok()?;
        (attributes.path_mtu > 0).then(|| mtu_bytes(attributes.path_mtu))
    }

    /// Sets the card's options that the request or the response will carry.
    pub(super) fn set_options(&self, mut options: ibv_ece) {
        // SAFETY: The identifier is alive. If it fails, the handshake carries none.
        unsafe { rdma_set_local_ece(self.raw.as_ptr(), &mut options) };
    }

    pub(super) fn peer_options(&self) -> Option<ibv_ece> {
        // SAFETY: The identifier is alive. The structure is all integers, and is a place for the result.
        unsafe {
            let mut options = mem::zeroed();
            (rdma_get_remote_ece(self.raw.as_ptr(), &mut options) == 0).then_some(options)
        }
    }

    /// The device that the address resolved to, valid while this identifier lives, and its port.
    pub(super) fn device(&self) -> Option<(NonNull<ibv_device>, u8)> {
        // SAFETY: The identifier is alive, and keeps its context, if it has one, open.
        unsafe {
            let id = self.raw.as_ptr();
            Some((NonNull::new((*id).verbs.as_ref()?.device)?, (*id).port_num))
        }
    }

    pub(super) fn local_address(&self) -> Option<SocketAddr> {
        // SAFETY: The identifier is alive, and the field has room for any address.
        unsafe { sockaddr((&raw const (*self.raw.as_ptr()).route.addr.src_addr_union).cast()) }
    }

    pub(super) fn peer_address(&self) -> Option<SocketAddr> {
        // SAFETY: The identifier is alive, and the field has room for any address.
        unsafe { sockaddr((&raw const (*self.raw.as_ptr()).route.addr.dst_addr_union).cast()) }
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: Every event is acknowledged as it is read, so this does not wait. The kernel
        // rejects a request that was not accepted.
        unsafe { rdma_destroy_id(self.raw.as_ptr()) };
    }
}

fn parameters(queue_pair: u32) -> rdma_conn_param {
    rdma_conn_param {
        private_data: ptr::null(),
        private_data_len: 0,
        responder_resources: 1,
        initiator_depth: 1,
        flow_control: 0,
        // These govern the peer's queue pair.
        retry_count: RETRIES,
        rnr_retry_count: RNR_RETRIES,
        srq: 0,
        qp_num: queue_pair,
    }
}
