//! Listening through rdma_cm.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rdma_sys::rdma_cm_event_type::{RDMA_CM_EVENT_ADDR_CHANGE, RDMA_CM_EVENT_DEVICE_REMOVAL};

use super::cm::{CmId, EventChannel};
use crate::{Error, Peer, RingSize};

const BACKLOG: i32 = 1024;

/// An rdmux client's private data is these bytes and then its ring size. Valkey ignores it.
const MAGIC: [u8; 4] = *b"RDMX";

#[derive(Debug)]
pub(crate) struct Listener {
    /// `None` once its device has been removed, or its address has moved as a bond fails over.
    id: Option<CmId>,
    channel: Arc<EventChannel>,
}

/// A connection request, which costs no queue pair or locked memory yet.
#[derive(Debug)]
pub(crate) struct Request {
    pub(super) cm: CmId,
    /// The ring size that the client asked for.
    pub(super) ring_size: Option<RingSize>,
}

impl Listener {
    pub(crate) fn bind(address: SocketAddr) -> Result<(Self, SocketAddr), Error> {
        let channel = EventChannel::open()?;
        let id = CmId::new(&channel)?;
        id.keep_to_one_family().map_err(Error::at("listen"))?;
        id.bind(address)?;
        id.listen(BACKLOG).map_err(Error::at("listen"))?;
        let bound = id.local_address().unwrap_or(address);
        let id = Some(id);
        Ok((Self { id, channel }, bound))
    }

    pub(crate) fn accept(&mut self) -> Result<Option<Request>, Error> {
        while let Some(event) = self.channel.next_event()? {
            if let Some((cm, data)) = event.request {
                let ring_size = (data.strip_prefix(&MAGIC))
                    .and_then(|rest| rest.first_chunk())
                    .and_then(|size| RingSize::new(u32::from_be_bytes(*size).into()));
                return Ok(Some(Request { cm, ring_size }));
            }
            // Any other event for a request that is between threads makes its acceptance fail.
            let is_ours = self.id.as_ref().is_some_and(|id| id.key() == event.key);
            if is_ours && event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL {
                self.id = None;
                return Err(Error::NoDevice("the listener's was removed".into()));
            } else if is_ours && event.kind == RDMA_CM_EVENT_ADDR_CHANGE {
                self.id = None;
                return Err(Error::NoDevice(
                    "the listener's address has moved to another".into(),
                ));
            }
        }
        Ok(None)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Request {
    pub(crate) fn peer(&self) -> Peer {
        // The address is only what the request claims, so it never makes a peer local. No packet comes from
        // loopback, so that claim is plainly false.
        let address = self.cm.peer_address();
        Peer {
            address: address.filter(|it| !it.ip().to_canonical().is_loopback()),
            is_local: false,
        }
    }
}

pub(super) fn private_data(ring_size: RingSize) -> [u8; 8] {
    let mut data = [0; 8];
    data[..4].copy_from_slice(&MAGIC);
    data[4..].copy_from_slice(&ring_size.bytes().to_be_bytes());
    data
}
