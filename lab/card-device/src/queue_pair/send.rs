//! The send queue. A request runs as it is posted, unless it or an earlier one waits for a retry.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rdma_sys::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_RTS};
use rdma_sys::ibv_sge;
use rdma_sys::ibv_wc_opcode::{IBV_WC_RDMA_WRITE, IBV_WC_SEND};
use rdma_sys::ibv_wc_status::*;
use rustix::io::{Errno, Result};

use super::attributes::rnr_delay;
use super::peer::Refusal;
use super::{Inner, MAX_MESSAGE, QueuePair};
use crate::completion::{Completion, Entry};
use crate::settings::SETTINGS;
use crate::threads::{after, lock};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) id: u64,
    /// A WRITE's address and key. A SEND has none.
    pub(crate) target: Option<(u64, u32)>,
    pub(crate) immediate: Option<u32>,
    pub(crate) is_signalled: bool,
    pub(crate) is_solicited: bool,
    pub(crate) is_inline: bool,
}

#[derive(Default)]
pub(super) struct SendQueue {
    waiting: VecDeque<Waiting>,
    /// Finished requests whose slots the next completion frees.
    unsignalled: u32,
    /// The retries that the first waiting request has had.
    retries: u8,
    rnr_retries: u8,
    /// Room for the addresses and lengths of the payload in hand.
    pieces: Vec<(usize, usize)>,
    /// A retry's timer counts only if it holds this very value, which a reset replaces.
    epoch: Arc<()>,
}

struct Waiting {
    request: Request,
    elements: Vec<ibv_sge>,
    /// A copy of an inline payload, at which `elements` then points.
    _inline: Vec<u8>,
}

impl QueuePair {
    /// # Safety
    ///
    /// The elements of an inline request must be readable.
    pub(crate) unsafe fn post_send(
        self: &Arc<Self>,
        request: Request,
        elements: &[ibv_sge],
    ) -> Result<()> {
        let inner = &mut *self.lock_current();
        let length: u64 = elements
            .iter()
            .map(|element| u64::from(element.length))
            .sum();
        if !matches!(inner.state, IBV_QPS_RTS | IBV_QPS_ERR)
            || elements.len() > self.capacity.max_send_sge as usize
        {
            return Err(Errno::INVAL);
        }
        if self.sends_held.load(Relaxed) >= self.capacity.max_send_wr
            || (request.is_inline && length > self.capacity.max_inline_data.into())
        {
            return Err(Errno::NOMEM);
        }
        self.sends_held.fetch_add(1, Relaxed);
        if inner.state == IBV_QPS_ERR {
            self.finish(inner, &request, IBV_WC_WR_FLUSH_ERR);
            return Ok(());
        }
        let mut refusal = None;
        if inner.sends.waiting.is_empty() {
            // SAFETY: The caller's promise.
            refusal = unsafe { self.attempt(inner, &request, elements) }.err();
            if refusal.is_none() {
                return Ok(());
            }
        }
        // SAFETY: The caller's promise.
        inner
            .sends
            .waiting
            .push_back(unsafe { Waiting::new(request, elements) });
        if let Some(refusal) = refusal {
            self.handle_refusal(inner, refusal);
        }
        Ok(())
    }

    /// Sends a request once, and finishes it if it is acknowledged.
    ///
    /// # Safety
    ///
    /// The elements of an inline request must be readable.
    unsafe fn attempt(
        &self,
        inner: &mut Inner,
        request: &Request,
        elements: &[ibv_sge],
    ) -> std::result::Result<(), Refusal> {
        let (regions, pieces) = (self.domain.regions(), &mut inner.sends.pieces);
        pieces.clear();
        for element in elements.iter().filter(|element| element.length > 0) {
            let start = match request.is_inline {
                true => element.addr as usize,
                false => (regions
                    .find(element)
                    .ok_or(Refusal::Failed(IBV_WC_LOC_PROT_ERR))?)
                .expose_provenance(),
            };
            pieces.push((start, element.length as usize));
        }
        if pieces.iter().map(|(_, length)| length).sum::<usize>() > MAX_MESSAGE as usize {
            return Err(Refusal::Failed(IBV_WC_LOC_LEN_ERR));
        }
        let peer = inner.peer.as_mut().ok_or(Refusal::Lost)?;
        // SAFETY: Each piece is inline, or in a region that stays registered while we hold `regions`.
        unsafe { peer.deliver(request, pieces, &inner.attributes) }?;
        drop(regions);
        (inner.sends.retries, inner.sends.rnr_retries) = (0, 0);
        self.finish(inner, request, IBV_WC_SUCCESS);
        Ok(())
    }

    /// Decides what becomes of the first waiting request.
    fn handle_refusal(self: &Arc<Self>, inner: &mut Inner, refusal: Refusal) {
        let (sends, attributes) = (&mut inner.sends, &inner.attributes);
        let (delay, is_last) = match refusal {
            Refusal::Failed(status) => return self.fail_first(inner, status),
            Refusal::NotReady(code) => {
                SETTINGS.count("rnr_naks");
                let is_spent =
                    attributes.rnr_retries < 7 && sends.rnr_retries >= attributes.rnr_retries;
                if is_spent || !SETTINGS.retries_rnr {
                    return self.fail_first(inner, IBV_WC_RNR_RETRY_EXC_ERR);
                }
                sends.rnr_retries = sends.rnr_retries.saturating_add(1);
                (Some(rnr_delay(code)), false)
            }
            Refusal::Lost => {
                sends.retries += 1;
                (attributes.ack_timeout(), sends.retries > attributes.retries)
            }
        };
        let Some(delay) = delay else { return };
        let (pair, epoch) = (Arc::downgrade(self), Arc::clone(&sends.epoch));
        after(delay, move || {
            let Some(pair) = pair.upgrade() else { return };
            let inner = &mut *lock(&pair.inner);
            pair.catch_up(inner);
            match Arc::ptr_eq(&epoch, &inner.sends.epoch) {
                true if is_last => pair.fail_first(inner, IBV_WC_RETRY_EXC_ERR),
                true => pair.retry(inner),
                false => {}
            }
        });
    }

    fn retry(self: &Arc<Self>, inner: &mut Inner) {
        while let Some(first) = inner.sends.waiting.pop_front() {
            // SAFETY: A waiting request owns its inline payload.
            if let Err(refusal) = unsafe { self.attempt(inner, &first.request, &first.elements) } {
                inner.sends.waiting.push_front(first);
                return self.handle_refusal(inner, refusal);
            }
        }
    }

    fn fail_first(&self, inner: &mut Inner, status: u32) {
        if let Some(first) = inner.sends.waiting.pop_front() {
            self.finish(inner, &first.request, status);
            self.enter_error(inner);
        }
    }

    pub(super) fn flush_sends(&self, inner: &mut Inner) {
        while let Some(first) = inner.sends.waiting.pop_front() {
            self.finish(inner, &first.request, IBV_WC_WR_FLUSH_ERR);
        }
    }

    fn finish(&self, inner: &mut Inner, request: &Request, status: u32) {
        inner.sends.unsignalled += 1;
        if request.is_signalled || self.signals_all || status != IBV_WC_SUCCESS {
            let completion = Completion {
                id: request.id,
                status,
                opcode: request.target.map_or(IBV_WC_SEND, |_| IBV_WC_RDMA_WRITE),
                queue_pair: self.number,
                ..Completion::default()
            };
            self.send_queue.complete(Entry {
                completion,
                held: Arc::clone(&self.sends_held),
                frees: mem::take(&mut inner.sends.unsignalled),
            });
        }
    }
}

impl Waiting {
    /// # Safety
    ///
    /// The elements of an inline request must be readable.
    unsafe fn new(request: Request, elements: &[ibv_sge]) -> Self {
        let (mut elements, mut inline) = (elements.to_vec(), Vec::<u8>::new());
        if request.is_inline {
            for element in elements.drain(..).filter(|element| element.length > 0) {
                let start = std::ptr::with_exposed_provenance::<u8>(element.addr as usize);
                // SAFETY: The caller's promise.
                inline
                    .extend(unsafe { std::slice::from_raw_parts(start, element.length as usize) });
            }
            elements.push(ibv_sge {
                addr: inline.as_ptr().expose_provenance() as u64,
                length: inline.len() as u32,
                lkey: 0,
            });
        }
        Self {
            request,
            elements,
            _inline: inline,
        }
    }
}
