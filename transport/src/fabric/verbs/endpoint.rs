//! One verbs connection: where its handshake stands, and what its completions mean.

use std::ffi::CStr;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rdma_sys::ibv_wc_status::*;
use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::{ibv_wc, ibv_wc_opcode};
use rdmux_protocol::ring::{Operation, Role, Work};

use super::WorkId;
use super::cm::{CmEvent, CmId};
use super::handle::Handle;
use super::library::ibv_wc_status_str;
use super::queue_pair::QueuePair;
use crate::fabric::{Event, Events};
use crate::valkey::Claim;
use crate::{Error, Options, StreamId};

/// The InfiniBand CM's reason for rejecting a request to a port that nobody has bound.
const INVALID_SERVICE_ID: i32 = 8;

/// Its reason for rejecting a queue-pair number that it still remembers from an earlier connection.
pub(super) const STALE_CONNECTION: i32 = 10;

const NOT_LISTENING: &str = "Start Valkey with --rdma-port and --rdma-bind, or `rdmux gateway`; \
                             a TCP port does not answer RDMA";

#[derive(Debug)]
pub(super) struct Endpoint {
    pub(super) id: StreamId,
    pub(super) work: WorkId,
    pub(super) queue_pair: Option<QueuePair>,
    pub(super) cm: Arc<CmId>,
    /// Where it connects to, if it is a client.
    pub(super) target: Option<SocketAddr>,
    pub(super) claim: Option<Arc<Claim>>,
    pub(super) options: Options,
    pub(super) state: State,
    /// Queue pairs whose numbers the server has rejected as stale. While they live, the next gets another.
    pub(super) rejected: Vec<Arc<Handle>>,
    pub(super) packets: PacketSizes,
}

/// The sizes of the writes that have been posted and completed. When a link times out, they tell a
/// path that drops large packets from one that has been cut.
#[derive(Debug, Default)]
pub(super) struct PacketSizes {
    /// The largest write that is known to have arrived.
    proven: u32,
    /// The largest that has been posted, and the number of its request.
    tried: (u32, u16),
}

impl PacketSizes {
    /// The RDMA MTUs: no packet is larger than the greatest, and every path carries the least.
    const RANGE: RangeInclusive<u32> = 256..=4096;

    #[inline]
    pub(super) fn note_posted(&mut self, work: &[Work]) {
        for work in work {
            if let Operation::Write { target, .. } = work.operation
                && target.length.min(*Self::RANGE.end()) > self.tried.0
            {
                self.tried = (target.length.min(*Self::RANGE.end()), work.id);
            }
        }
    }

    fn note_completed(&mut self, number: u16) {
        if number.wrapping_sub(self.tried.1) as i16 >= 0 {
            self.proven = self.tried.0;
        }
    }

    fn is_suspect(&self) -> bool {
        self.tried.0 > self.proven.max(*Self::RANGE.start())
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum State {
    Connecting,
    Open,
    /// Its queue pair is being stopped. The end is reported after the completions that came before it.
    Ending(Cause),
    Ended,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Cause {
    /// Work was flushed, which only shows that something else went wrong.
    Flushed,
    Disconnected,
    Failed(Error),
}

impl From<Error> for Cause {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Endpoint {
    pub(super) fn establish(&mut self, events: &mut Events) {
        if let (State::Connecting, Some(queue_pair)) = (&self.state, &self.queue_pair) {
            self.state = State::Open;
            let role = self.target.map_or(Role::Server, |_| Role::Client);
            let memory = Box::new(queue_pair.memory(role));
            events.push((self.id, Event::Established(memory)));
        }
    }

    /// Turns a completion into an event, or gives the reason for ending the link.
    pub(super) fn handle_completion(
        &mut self,
        wc: &ibv_wc,
        events: &mut Events,
    ) -> Result<(), Cause> {
        // Only `wr_id` and `status` are valid in a failed completion.
        if wc.status == IBV_WC_RETRY_EXC_ERR && self.packets.is_suspect() {
            let mtu = self
                .cm
                .path_mtu()
                .map_or(String::new(), |it| format!(", which is {it} here"));
            return Err(Error::LinkLost(format!(
                "the peer's device stopped answering at the link's first large packet. If the network is up, the \
                 peer or a switch has a smaller RDMA MTU than this host{mtu}: give them all the same MTU"
            )).into());
        } else if wc.status != IBV_WC_SUCCESS {
            return Err(completion_failure(wc.status, WorkId(wc.wr_id).is_receive()));
        }
        if self.state == State::Connecting {
            self.cm.notify_established();
            self.establish(events);
        }
        let Some(queue_pair) = &mut self.queue_pair else {
            return Ok(());
        };
        let work = WorkId(wc.wr_id);
        let event = match wc.opcode {
            _ if !work.is_receive() => {
                self.packets.note_completed(work.number());
                Event::Completed(work.number())
            }
            ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM => {
                // SAFETY: Both members of the union are `u32`.
                Event::Immediate(u32::from_be(unsafe {
                    wc.imm_data_invalidated_rkey_union.imm_data
                }))
            }
            _ => Event::Control(queue_pair.message(work.number()), wc.byte_len),
        };
        events.push((self.id, event));
        if work.is_receive() && self.state == State::Open {
            queue_pair.recycle_receive()?;
        }
        Ok(())
    }

    /// Starts to end the connection. Returns false if it was ending already. The first cause other
    /// than a flush is kept.
    pub(super) fn stop(&mut self, cause: Cause) -> bool {
        let is_news = matches!(self.state, State::Connecting | State::Open);
        if is_news || self.state == State::Ending(Cause::Flushed) {
            self.state = State::Ending(cause);
        }
        is_news
    }

    pub(super) fn report_end(&mut self, events: &mut Events) {
        let outcome = match std::mem::replace(&mut self.state, State::Ended) {
            State::Ending(Cause::Disconnected) => Ok(()),
            State::Ending(Cause::Failed(error)) => Err(error),
            _ => Err(Error::LinkLost("the device stopped its queue pair".into())),
        };
        events.push((self.id, Event::Ended(outcome)));
    }

    /// What an rdma_cm event that ends the connection means to a user.
    pub(super) fn explain(&self, event: &CmEvent) -> Cause {
        Cause::Failed(match (event.kind, self.target) {
            (RDMA_CM_EVENT_DISCONNECTED, _) => return Cause::Disconnected,
            (RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR, Some(target)) => {
                match -event.status {
                    libc::ETIMEDOUT => Error::TimedOut(self.options.connect_timeout),
                    _ => Error::NoRdmaRoute(target.ip()),
                }
            }
            (RDMA_CM_EVENT_REJECTED, Some(_)) if event.status == INVALID_SERVICE_ID => {
                Error::NothingListening(NOT_LISTENING)
            }
            // iWARP gives TCP's error.
            (RDMA_CM_EVENT_REJECTED, Some(_)) if -event.status == libc::ECONNRESET => Error::NothingListening(NOT_LISTENING),
            (RDMA_CM_EVENT_REJECTED, Some(_)) if event.status == STALE_CONNECTION => Error::LinkLost(
                "the server still remembers each queue-pair number that was tried. Try again in a few seconds".into(),
            ),
            (RDMA_CM_EVENT_REJECTED, Some(_)) => Error::Refused,
            (RDMA_CM_EVENT_UNREACHABLE, Some(_)) => Error::NothingListening(NOT_LISTENING),
            (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => Error::LinkLost("the link's RDMA device was removed".into()),
            _ => Error::LinkLost(event.describe()),
        })
    }
}

fn completion_failure(status: rdma_sys::ibv_wc_status::Type, is_receive: bool) -> Cause {
    let reason = match status {
        IBV_WC_WR_FLUSH_ERR => return Cause::Flushed,
        IBV_WC_RETRY_EXC_ERR => {
            "the peer's device stopped answering. Check the network and its host"
        }
        IBV_WC_RNR_RETRY_EXC_ERR => {
            "the peer has stalled, and this device cannot wait for it. See why it is busy"
        }
        IBV_WC_LOC_LEN_ERR => "the peer sent a control message of more than 32 bytes",
        IBV_WC_REM_ACCESS_ERR | IBV_WC_LOC_ACCESS_ERR if is_receive => {
            "the peer wrote outside our ring"
        }
        IBV_WC_REM_ACCESS_ERR => "the peer refused a write to the window that it had granted",
        // SAFETY: It returns a static string for any number.
        _ => &unsafe { CStr::from_ptr(ibv_wc_status_str(status)) }.to_string_lossy(),
    };
    Cause::Failed(Error::LinkLost(reason.into()))
}
