//! rdma_cm identifiers, each with a channel of its own. They last until the process ends, unless destroyed.

use std::ffi::c_int;
use std::net::SocketAddrV4;
use std::{io, mem, ptr};

use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;
use rustix::net::addr::SocketAddrArg;

pub(crate) const PATIENCE_MILLIS: c_int = 20_000;

#[derive(Clone, Copy)]
pub(crate) struct Id(pub(crate) *mut rdma_cm_id);

#[track_caller]
pub(crate) fn ok(result: c_int) {
    assert_eq!(result, 0, "{}", io::Error::last_os_error());
}

pub(crate) fn is_readable(fd: c_int, millis: c_int) -> bool {
    let mut wish = libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: That is one `pollfd`.
    unsafe { libc::poll(&mut wish, 1, millis) == 1 }
}

fn address(port: u16) -> rustix::net::SocketAddrAny {
    let host =
        std::env::var("RDMA_ADDR").expect("RDMA_ADDR must name an address of an RDMA interface");
    SocketAddrV4::new(host.parse().unwrap(), port).as_any()
}

impl Id {
    fn new() -> Self {
        let (mut id, space) = (ptr::null_mut(), rdma_port_space::RDMA_PS_TCP);
        // SAFETY: The channel is checked, and `id` is written.
        unsafe {
            let channel = rdma_create_event_channel();
            assert!(!channel.is_null());
            ok(rdma_create_id(channel, &mut id, ptr::null_mut(), space));
        }
        Self(id)
    }

    /// Returns the listener and its port.
    pub(crate) fn listen() -> (Self, u16) {
        let id = Self::new();
        // SAFETY: The identifier is live, and is bound to an IPv4 address.
        unsafe {
            ok(rdma_bind_addr(id.0, address(0).as_mut_ptr().cast()));
            ok(rdma_listen(id.0, 8));
            (
                id,
                u16::from_be((*id.0).route.addr.src_addr_union.src_sin.sin_port),
            )
        }
    }

    pub(crate) fn towards(port: u16) -> Self {
        let (id, mut target) = (Self::new(), address(port));
        // SAFETY: The identifier is live.
        unsafe {
            ok(rdma_resolve_addr(
                id.0,
                ptr::null_mut(),
                target.as_mut_ptr().cast(),
                PATIENCE_MILLIS,
            ));
            id.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
            ok(rdma_resolve_route(id.0, PATIENCE_MILLIS));
        }
        id.expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
        id
    }

    /// Waits for the channel's next event, and returns its kind, its status and its identifier.
    pub(crate) fn event(self) -> (u32, i32, Self) {
        let mut event = ptr::null_mut();
        // SAFETY: The identifier is live, and the event is read before it is acknowledged.
        unsafe {
            assert!(
                is_readable((*(*self.0).channel).fd, PATIENCE_MILLIS),
                "no event came"
            );
            ok(rdma_get_cm_event((*self.0).channel, &mut event));
            let result = ((*event).event, (*event).status, Self((*event).id));
            ok(rdma_ack_cm_event(event));
            result
        }
    }

    #[track_caller]
    pub(crate) fn expect(self, kind: u32) -> Self {
        let (found, status, id) = self.event();
        assert_eq!(found, kind, "with status {status}");
        id
    }

    pub(crate) fn attributes(self, qp_state: u32) -> (ibv_qp_attr, c_int) {
        // SAFETY: Zeros are valid attributes, and the identifier is live.
        unsafe {
            let (mut attributes, mut mask) = (
                ibv_qp_attr {
                    qp_state,
                    ..mem::zeroed()
                },
                0,
            );
            ok(rdma_init_qp_attr(self.0, &mut attributes, &mut mask));
            (attributes, mask)
        }
    }

    pub(crate) fn connect(self, queue_pair: u32) {
        // SAFETY: The identifier is live.
        ok(unsafe { rdma_connect(self.0, &mut parameters(queue_pair, 7)) });
    }

    pub(crate) fn accept(self, queue_pair: u32, rnr_retries: u8) {
        // SAFETY: The identifier is live.
        ok(unsafe { rdma_accept(self.0, &mut parameters(queue_pair, rnr_retries)) });
    }

    pub(crate) fn establish(self) {
        // SAFETY: The identifier is live.
        ok(unsafe { rdma_establish(self.0) });
    }

    pub(crate) fn disconnect(self) {
        // SAFETY: The identifier is live.
        ok(unsafe { rdma_disconnect(self.0) });
    }

    /// The test must not use the identifier again.
    pub(crate) fn destroy(self) {
        // SAFETY: The identifier is live, and its events have been acknowledged.
        ok(unsafe { rdma_destroy_id(self.0) });
    }

    pub(crate) fn raw(&self) -> &rdma_cm_id {
        // SAFETY: The identifier is live.
        unsafe { &*self.0 }
    }

    pub(crate) fn is_iwarp(self) -> bool {
        // SAFETY: A resolved identifier has a device.
        unsafe {
            (*(*self.raw().verbs).device).transport_type == ibv_transport_type::IBV_TRANSPORT_IWARP
        }
    }
}

fn parameters(qp_num: u32, rnr_retry_count: u8) -> rdma_conn_param {
    // SAFETY: Zeros are valid parameters.
    rdma_conn_param {
        qp_num,
        rnr_retry_count,
        retry_count: 2,
        ..unsafe { mem::zeroed() }
    }
}
