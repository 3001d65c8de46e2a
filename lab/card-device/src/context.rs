//! An open device, and its asynchronous events.

use std::os::fd::RawFd;
use std::sync::Arc;

use rdma_sys::ibv_event_type::{self, *};
use rustix::io::Result;

use crate::completion::CompletionQueue;
use crate::port::fresh_number;
use crate::queue_pair::QueuePair;
use crate::shared::EventReader;

#[derive(Debug)]
pub(crate) struct Context {
    number: u32,
    /// Each event is its type and its object's number.
    events: EventReader,
}

pub(crate) enum AsyncEvent {
    Overrun(Arc<CompletionQueue>),
    QueuePair(Arc<QueuePair>, ibv_event_type),
}

impl Context {
    pub(crate) fn open() -> Result<Arc<Self>> {
        let number = fresh_number();
        let events = EventReader::create(number)?;
        Ok(Arc::new(Self { number, events }))
    }

    pub(crate) fn number(&self) -> u32 {
        self.number
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.events.fd()
    }

    pub(crate) fn raise(&self, kind: ibv_event_type, object: u32) {
        self.events.write(kind as u32, object);
    }

    /// Takes an event, which the program must acknowledge. Those of destroyed objects are dropped.
    pub(crate) fn next_event(&self) -> Result<AsyncEvent> {
        loop {
            let (kind, object) = self.events.read()?;
            let of_queue_pair = [
                IBV_EVENT_QP_ACCESS_ERR,
                IBV_EVENT_QP_REQ_ERR,
                IBV_EVENT_QP_FATAL,
            ];
            let event = match of_queue_pair
                .into_iter()
                .find(|known| *known as u32 == kind)
            {
                Some(kind) => {
                    QueuePair::take_event(object).map(|pair| AsyncEvent::QueuePair(pair, kind))
                }
                None => CompletionQueue::take_overrun(object).map(AsyncEvent::Overrun),
            };
            if let Some(event) = event {
                return Ok(event);
            }
        }
    }
}
