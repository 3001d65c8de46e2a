//! The far end of a connection. The sender does here what the far card would.

use std::collections::BTreeMap;

use rdma_sys::ibv_event_type::{self, *};
use rdma_sys::ibv_sge;
use rdma_sys::ibv_wc_opcode::{IBV_WC_RECV, IBV_WC_RECV_RDMA_WITH_IMM};
use rdma_sys::ibv_wc_status::*;
use rustix::io::{Errno, Result};

use super::attributes::Attributes;
use super::inbox::{Field, Inbox};
use super::send::Request;
use crate::completion::{Completion, Doorbell};
use crate::domain::{LOCAL_WRITE, REMOTE_WRITE};
use crate::port::Port;
use crate::settings::SETTINGS;
use crate::shared::EventWriter;
use crate::window::Window;

/// Why a request was not acknowledged.
#[derive(Clone, Copy, Debug)]
pub(super) enum Refusal {
    /// No answer comes.
    Lost,
    /// No receive is posted. This is the code of the time to wait.
    NotReady(u8),
    /// The status of the sender's completion.
    Failed(u32),
}

#[derive(Debug)]
pub(super) struct Peer {
    port: Port,
    inbox: Inbox,
    doorbell: Doorbell,
    windows: BTreeMap<u32, Window>,
    /// Who the peer must think it is connected to.
    sender: (Port, u32),
    /// The receives that are known to have been posted. Reading the count afresh costs a cache miss.
    posted: u64,
}

impl Peer {
    /// Returns `None` if there is no such queue pair.
    pub(super) fn open(port: Port, number: u32, our_number: u32) -> Result<Option<Self>> {
        let open = || {
            let inbox = Inbox::open(port, number)?;
            let (queue, bit) = (
                inbox.get(Field::CompletionQueue),
                inbox.get(Field::DoorbellBit),
            );
            Ok(Self {
                port,
                inbox,
                doorbell: Doorbell::open(port, queue as u32, bit as usize)?,
                windows: BTreeMap::new(),
                sender: (Port::ours()?, our_number),
                posted: 0,
            })
        };
        match open() {
            Err(Errno::NOENT) => Ok(None),
            result => result.map(Some),
        }
    }

    pub(super) fn port(&self) -> Port {
        self.port
    }

    /// Carries a request out. Each piece of the payload is an address in this process, and a length.
    ///
    /// # Safety
    ///
    /// The pieces must be readable.
    pub(super) unsafe fn deliver(
        &mut self,
        request: &Request,
        payload: &[(usize, usize)],
        ours: &Attributes,
    ) -> std::result::Result<(), Refusal> {
        let length: usize = payload.iter().map(|(_, length)| length).sum();
        let receive = self.admit(length as u64, ours)?;
        let uses_receive = request.target.is_none() || request.immediate.is_some();
        if uses_receive && receive >= self.posted {
            self.posted = self.inbox.posted();
            if receive >= self.posted {
                return Err(match SETTINGS.is_iwarp {
                    true => self.fail(IBV_EVENT_QP_FATAL, IBV_WC_REM_OP_ERR),
                    false => Refusal::NotReady(self.inbox.get(Field::RnrTimer) as u8),
                });
            }
        }
        let mut result = Completion {
            length: length as u32,
            immediate: request.immediate,
            ..Completion::default()
        };
        if let Some((addr, lkey)) = request.target {
            let target = [ibv_sge {
                addr,
                length: length as u32,
                lkey,
            }];
            let is_allowed = self.inbox.get(Field::Access) as u32 & REMOTE_WRITE != 0;
            // SAFETY: The caller's promise.
            let status = is_allowed.then(|| unsafe { self.scatter(payload, target, REMOTE_WRITE) });
            if status != Some(IBV_WC_SUCCESS) {
                return Err(self.fail(IBV_EVENT_QP_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR));
            }
            result.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
        } else {
            // SAFETY: The caller's promise.
            result.status =
                unsafe { self.scatter(payload, self.inbox.elements(receive), LOCAL_WRITE) };
            result.opcode = IBV_WC_RECV;
        }
        if uses_receive {
            if !self.inbox.complete(receive, &result) {
                return Err(Refusal::Lost);
            }
            self.doorbell
                .ring(request.is_solicited || result.status != IBV_WC_SUCCESS);
        }
        match result.status {
            IBV_WC_SUCCESS => Ok(()),
            IBV_WC_LOC_LEN_ERR => Err(Refusal::Failed(IBV_WC_REM_INV_REQ_ERR)),
            _ => Err(Refusal::Failed(IBV_WC_REM_OP_ERR)),
        }
    }

    /// Decides whether a message's packets arrive. Returns the number of the next receive.
    fn admit(&self, length: u64, ours: &Attributes) -> std::result::Result<u64, Refusal> {
        let ((receive, is_open), get) = (self.inbox.progress(), |field| self.inbox.get(field));
        let expected = (Port(get(Field::PeerPort)), get(Field::PeerNumber) as u32);
        if !is_open || expected != self.sender {
            return Err(Refusal::Lost);
        }
        // TCP, beneath iWARP, agrees its own segment size and sequence numbers.
        if SETTINGS.is_iwarp {
            return Ok(receive);
        }
        let packet = length.min(ours.path_mtu().into());
        if packet > get(Field::PortMtu).min(SETTINGS.mtu.into())
            || get(Field::FirstSequence) != ours.send_sequence.into()
        {
            return Err(Refusal::Lost);
        }
        if packet != length.min(get(Field::PathMtu)) {
            return Err(self.fail(IBV_EVENT_QP_REQ_ERR, IBV_WC_REM_INV_REQ_ERR));
        }
        Ok(receive)
    }

    /// Spreads the payload over the peer's memory. Returns the status as the peer sees it.
    ///
    /// # Safety
    ///
    /// The payload must be readable.
    unsafe fn scatter(
        &mut self,
        payload: &[(usize, usize)],
        targets: impl IntoIterator<Item = ibv_sge>,
        access: u32,
    ) -> u32 {
        let mut pieces = payload.iter().copied().filter(|(_, length)| *length > 0);
        let (mut piece, mut is_staged) = (pieces.next(), false);
        for target in targets.into_iter().filter(|target| target.length > 0) {
            if piece.is_none() {
                break;
            }
            let Some((window, mut offset)) = self.find(&target, access) else {
                return IBV_WC_LOC_PROT_ERR;
            };
            let end = offset + target.length as usize;
            while let Some((source, length)) = piece.filter(|_| offset < end) {
                let count = length.min(end - offset);
                let pointer = std::ptr::with_exposed_provenance(source);
                // SAFETY: These bytes are part of the payload.
                is_staged |= unsafe { window.write(offset, pointer, count) };
                offset += count;
                piece = match length - count {
                    0 => pieces.next(),
                    rest => Some((source + count, rest)),
                };
            }
        }
        if is_staged {
            self.inbox.note_staged();
        }
        piece.map_or(IBV_WC_SUCCESS, |_| IBV_WC_LOC_LEN_ERR)
    }

    /// The region and offset that `target` names, if its key allows `access` to all of it.
    fn find(&mut self, target: &ibv_sge, access: u32) -> Option<(&Window, usize)> {
        if !self.windows.contains_key(&target.lkey) {
            self.windows.retain(|_, window| window.is_registered());
            match Window::open(self.port, target.lkey) {
                Ok(window) => drop(self.windows.insert(target.lkey, window)),
                Err(Errno::NOENT) => {}
                Err(error) => eprintln!("software card: cannot map a peer's memory: {error}"),
            }
        }
        let window = self.windows.get(&target.lkey)?;
        let bounds = window.bounds();
        let offset = bounds.offset(target.addr, target.length as usize)?;
        let is_in_domain = self.inbox.get(Field::Domain) == bounds.domain.into();
        (window.is_registered() && is_in_domain && bounds.access & access != 0)
            .then_some((window, offset))
    }

    /// Stops the peer's queue pair. The event goes first, so that its flushes never come unexplained.
    fn fail(&self, event: ibv_event_type, status: u32) -> Refusal {
        if let Ok(events) = EventWriter::open(self.port, self.inbox.get(Field::Context) as u32) {
            events.write(event as u32, self.inbox.get(Field::Serial) as u32);
        }
        self.inbox.close();
        self.doorbell.ring(true);
        Refusal::Failed(status)
    }
}
