//! A queue pair's attributes, and which of them each change of state takes.

use std::time::Duration;

use rdma_sys::ibv_qp_state::*;
use rdma_sys::{ibv_ah_attr, ibv_qp_attr, ibv_qp_attr_mask as Mask};
use rustix::io::{Errno, Result};

use crate::port::Port;
use crate::settings::SETTINGS;

pub(crate) const STATE: u32 = Mask::IBV_QP_STATE.0;
const CURRENT: u32 = Mask::IBV_QP_CUR_STATE.0;
const ACCESS: u32 = Mask::IBV_QP_ACCESS_FLAGS.0;
const PKEY: u32 = Mask::IBV_QP_PKEY_INDEX.0;
const RNR_TIMER: u32 = Mask::IBV_QP_MIN_RNR_TIMER.0;
pub(crate) const FOR_INIT: u32 = PKEY | Mask::IBV_QP_PORT.0 | ACCESS;
pub(crate) const FOR_RTR: u32 = Mask::IBV_QP_AV.0
    | Mask::IBV_QP_PATH_MTU.0
    | Mask::IBV_QP_DEST_QPN.0
    | Mask::IBV_QP_RQ_PSN.0
    | Mask::IBV_QP_MAX_DEST_RD_ATOMIC.0
    | RNR_TIMER;
pub(crate) const FOR_RTS: u32 = Mask::IBV_QP_SQ_PSN.0
    | Mask::IBV_QP_TIMEOUT.0
    | Mask::IBV_QP_RETRY_CNT.0
    | Mask::IBV_QP_RNR_RETRY.0
    | Mask::IBV_QP_MAX_QP_RD_ATOMIC.0;
pub(crate) const MAX_READS: u8 = 16;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attributes {
    pub(crate) access: u32,
    /// An `ibv_mtu`.
    pub(crate) mtu: u32,
    pub(crate) peer_port: Port,
    pub(crate) peer_number: u32,
    pub(crate) traffic_class: u8,
    pub(crate) receive_sequence: u32,
    pub(crate) send_sequence: u32,
    pub(crate) reads_in: u8,
    pub(crate) reads_out: u8,
    pub(crate) rnr_timer: u8,
    pub(crate) timeout: u8,
    pub(crate) retries: u8,
    pub(crate) rnr_retries: u8,
}

impl Attributes {
    /// These attributes after a change from one state to another, if that change is allowed.
    pub(super) fn changed(
        mut self,
        from: u32,
        to: u32,
        new: &ibv_qp_attr,
        mask: u32,
    ) -> Result<Self> {
        let (required, optional) = match (from, to) {
            (_, IBV_QPS_RESET | IBV_QPS_ERR) => (0, 0),
            (IBV_QPS_RESET, IBV_QPS_INIT) => (FOR_INIT, 0),
            (IBV_QPS_INIT, IBV_QPS_INIT) => (0, FOR_INIT),
            (IBV_QPS_INIT, IBV_QPS_RTR) => (FOR_RTR, ACCESS | PKEY),
            (IBV_QPS_RTR, IBV_QPS_RTS) => (FOR_RTS, CURRENT | ACCESS | RNR_TIMER),
            (IBV_QPS_RTS, IBV_QPS_RTS) => (0, CURRENT | ACCESS | RNR_TIMER),
            (IBV_QPS_RTR, IBV_QPS_RTR) if SETTINGS.is_iwarp => (0, 0),
            _ => return Err(Errno::INVAL),
        };
        let has = |bit: Mask| mask & bit.0 != 0;
        let is_well_formed =
            mask & required == required && mask & !(STATE | required | optional) == 0;
        // iWARP has no path to describe, and its drivers ignore what they do not need.
        if !(is_well_formed || SETTINGS.is_iwarp)
            || (has(Mask::IBV_QP_CUR_STATE) && new.cur_qp_state != from)
            || (has(Mask::IBV_QP_PORT) && new.port_num != 1)
            || (has(Mask::IBV_QP_PKEY_INDEX) && new.pkey_index != 0)
            || (has(Mask::IBV_QP_PATH_MTU) && !(1..=5).contains(&new.path_mtu))
            || (has(Mask::IBV_QP_AV) && new.ah_attr.is_global == 0)
        {
            return Err(Errno::INVAL);
        }
        if has(Mask::IBV_QP_AV) {
            self.peer_port = destination(&new.ah_attr);
            self.traffic_class = new.ah_attr.grh.traffic_class;
        }
        let words = [
            (
                Mask::IBV_QP_ACCESS_FLAGS,
                &mut self.access,
                new.qp_access_flags,
            ),
            (Mask::IBV_QP_PATH_MTU, &mut self.mtu, new.path_mtu),
            (
                Mask::IBV_QP_DEST_QPN,
                &mut self.peer_number,
                new.dest_qp_num,
            ),
            (Mask::IBV_QP_RQ_PSN, &mut self.receive_sequence, new.rq_psn),
            (Mask::IBV_QP_SQ_PSN, &mut self.send_sequence, new.sq_psn),
        ];
        for (_, field, value) in words.into_iter().filter(|word| has(word.0)) {
            *field = value & 0xff_ffff;
        }
        let bytes = [
            (
                Mask::IBV_QP_MAX_DEST_RD_ATOMIC,
                &mut self.reads_in,
                new.max_dest_rd_atomic,
                MAX_READS,
            ),
            (
                Mask::IBV_QP_MAX_QP_RD_ATOMIC,
                &mut self.reads_out,
                new.max_rd_atomic,
                MAX_READS,
            ),
            (
                Mask::IBV_QP_MIN_RNR_TIMER,
                &mut self.rnr_timer,
                new.min_rnr_timer,
                31,
            ),
            (Mask::IBV_QP_TIMEOUT, &mut self.timeout, new.timeout, 31),
            (Mask::IBV_QP_RETRY_CNT, &mut self.retries, new.retry_cnt, 7),
            (
                Mask::IBV_QP_RNR_RETRY,
                &mut self.rnr_retries,
                new.rnr_retry,
                7,
            ),
        ];
        for (_, field, value, most) in bytes.into_iter().filter(|byte| has(byte.0)) {
            *field = Some(value)
                .filter(|value| *value <= most)
                .ok_or(Errno::INVAL)?;
        }
        Ok(self)
    }

    pub(crate) fn describe(&self, out: &mut ibv_qp_attr) {
        out.qp_access_flags = self.access;
        out.path_mtu = self.mtu;
        out.dest_qp_num = self.peer_number;
        out.rq_psn = self.receive_sequence;
        out.sq_psn = self.send_sequence;
        out.max_dest_rd_atomic = self.reads_in;
        out.max_rd_atomic = self.reads_out;
        out.min_rnr_timer = self.rnr_timer;
        out.timeout = self.timeout;
        out.retry_cnt = self.retries;
        out.rnr_retry = self.rnr_retries;
        out.pkey_index = 0;
        out.port_num = 1;
        out.ah_attr.port_num = 1;
        out.ah_attr.is_global = 1;
        out.ah_attr.grh.traffic_class = self.traffic_class;
        out.ah_attr.grh.dgid.raw = u128::from(self.peer_port.0).to_be_bytes();
    }

    pub(super) fn path_mtu(&self) -> u32 {
        128 << self.mtu
    }

    /// How long to wait for an acknowledgement. `None` is for ever.
    pub(super) fn ack_timeout(&self) -> Option<Duration> {
        (self.timeout != 0).then(|| Duration::from_nanos(4096 << self.timeout))
    }
}

/// The `ibv_mtu` of this process's port.
pub(crate) fn port_mtu() -> u32 {
    SETTINGS.mtu.ilog2() - 7
}

/// The wait that an RNR timer's code stands for. From 20 µs at 2, the waits double every second code, and 0 acts as 32.
pub(super) fn rnr_delay(code: u8) -> Duration {
    Duration::from_micros(match code {
        0 => 655_360,
        1 => 10,
        _ => (20 + 10 * u64::from(code % 2)) << (code / 2 - 1),
    })
}

fn destination(address: &ibv_ah_attr) -> Port {
    // SAFETY: Any sixteen bytes are a GID.
    Port(u128::from_be_bytes(unsafe { address.grh.dgid.raw }) as u64)
}
