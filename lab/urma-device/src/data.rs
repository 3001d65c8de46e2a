//! The calls that move data and report on it, and those that only tests make.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::abi::*;
use crate::control::{REFUSED, exports};
use crate::engine::{Jetty, Request};
use crate::objects::*;

/// The real library takes this event, and then fails the call.
const EVENT_ENTITY_RESET: u32 = 11;

fn sole(elements: Elements) -> Outcome<Element> {
    require(elements.count == 1, "there must be exactly one element")?;
    // SAFETY: The caller's list is as long as it says.
    Ok(unsafe { *elements.first })
}

fn own_memory(elements: Elements) -> Outcome<Span> {
    let element = sole(elements)?;
    Span::new(
        find(element.segment)?,
        element.address,
        element.length as usize,
    )
    .ok_or("an element is outside its segment")
}

exports! {
    fn urma_post_jetty_send_wr(jetty: Handle, request: &SendRequest, bad: Handle) -> Status {
        require(!bad.is_null() && request.next.is_null(), "it takes one request, and a place to name a bad one")?;
        let needed = STRONG_ORDER | FENCE | SIGNALLED;
        require(request.flags & needed == needed, "a request must be ordered, fenced and signalled")?;
        let (jetty, source) = (find::<Jetty>(jetty)?, own_memory(request.source)?);
        require(source.length <= MAX_MESSAGE as usize, "it is larger than the device allows")?;
        let write = match request.opcode {
            OPCODE_SEND => None,
            OPCODE_WRITE_IMM => {
                let element = sole(request.destination)?;
                let segment = find::<ImportedSegment>(element.segment).map_err(|_| "the segment has not been imported")?;
                Some([segment.token_id.into(), segment.token.into(), element.address, request.immediate])
            }
            _ => return Err("the opcode is unknown"),
        };
        let mut state = lock(&jetty.state);
        require(state.peer.is_some_and(|(_, bound)| bound == request.target.addr()), "it is not bound to that target")?;
        require(state.outstanding < jetty.depth, "the send queue is full")?;
        state.outstanding += 1;
        state.requests.push_back(Request { source, write, user_context: request.user_context });
        jetty.changed.notify_all();
        Ok(0)
    } else REFUSED;

    fn urma_post_jetty_recv_wr(jetty: Handle, request: &ReceiveRequest, bad: Handle) -> Status {
        require(!bad.is_null() && request.next.is_null(), "it takes one request, and a place to name a bad one")?;
        let (jetty, buffer) = (find::<Jetty>(jetty)?, own_memory(request.buffer)?);
        let mut posted = lock(&jetty.jfr.posted);
        require(posted.len() < jetty.jfr.depth, "the receive queue is full")?;
        posted.push_back((buffer, request.user_context));
        jetty.jfr.changed.notify_all();
        Ok(0)
    } else REFUSED;

    fn urma_poll_jfc(jfc: Handle, most: c_int, records: *mut Record) -> c_int {
        require((1..=MAX_POLL as c_int).contains(&most), "at most 16 may be polled at once")?;
        let jfc = find::<Jfc>(jfc)?;
        let taken: Vec<_> = std::iter::from_fn(|| lock(&jfc.state).records.pop_front()).take(most as usize).collect();
        for record in taken.iter().filter(|record| record.flags & RECORD_IS_RECEIVE == 0 && record.status != FLUSH_DONE) {
            search(|jetty: &Jetty| jetty.id.number == record.local_id).inspect(|jetty| lock(&jetty.state).outstanding -= 1);
        }
        // SAFETY: The caller has room for as many as it asked for.
        unsafe { records.copy_from_nonoverlapping(taken.as_ptr(), taken.len()) };
        Ok(taken.len() as c_int)
    } else -1;

    fn urma_rearm_jfc(jfc: Handle, is_solicited_only: bool) -> Status {
        lock(&find::<Jfc>(jfc)?.state).is_armed = !is_solicited_only;
        Ok(0)
    } else REFUSED;

    fn urma_wait_jfc(jfce: Handle, _most: u32, timeout: c_int, jfc: &mut Handle) -> c_int {
        require(timeout == 0, "an event loop must not wait here")?;
        let event = find::<Jfce>(jfce)?.events.take();
        Ok(event.map(|address| *jfc = ptr::with_exposed_provenance_mut(address)).is_some().into())
    } else -1;

    fn urma_ack_jfc(jfc: &Handle, count: &u32, _jfcs: u32) -> () {
        let jfc = find::<Jfc>(*jfc)?;
        let mut state = lock(&jfc.state);
        state.unacknowledged = state.unacknowledged.checked_sub(*count).ok_or("there is no such event")?;
        Ok(())
    } else ();

    fn urma_get_async_event(context: Handle, event: &mut AsyncEvent) -> Status {
        let (kind, element) = find::<Context>(context)?.events.take().ok_or("there is none, and the real library would wait")?;
        (event.context, event.kind, event.element) = (context, kind, ptr::with_exposed_provenance_mut(element));
        Ok(if kind == EVENT_ENTITY_RESET { FAILED } else { 0 })
    } else REFUSED;

    fn urma_ack_async_event(event: &AsyncEvent) -> () {
        find::<Context>(event.context).map(drop)
    } else ();

    // Fails the next request of the Jetty of this number with `status`, or if that is zero, stops the
    // Jetty and raises the asynchronous `event`.
    fn urma_test_inject(number: u32, status: u32, event: u32) -> () {
        let jetty = search(|jetty: &Jetty| jetty.id.number == number).ok_or("there is no such Jetty")?;
        if status == 0 {
            jetty.break_off();
            jetty.context.events.raise((event, Arc::as_ptr(&jetty).expose_provenance()));
        } else {
            lock(&jetty.state).fault = Some(status);
        }
        Ok(())
    } else ();

    fn urma_test_misuses() -> u32 { Ok(MISUSES.load(Ordering::Relaxed)) } else 0;
}
