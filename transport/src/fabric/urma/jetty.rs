//! A link's Jetty, with its queues and the memory that it uses.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{ptr, slice};

use rdmux_protocol::control::MESSAGE_SIZE;
use rdmux_protocol::ring::{Operation, Role, Work};

use super::abi::*;
use super::context::{Context, Owned, check};
use super::greeting::Greeting;
use super::segment::{Registered, Token};
use crate::fabric::shape::Shape;
use crate::fabric::{Event, Memory};
use crate::options::Grants;
use crate::{Error, Options, RingSize};

/// The library's own typical values: 0.64 ms before a request is tried again at a peer with no receive
/// posted, and on udma 8 s before a packet is given up on.
const RNR_TIMER: u8 = 12;
const ERROR_TIMEOUT: u8 = 17;

/// The guides disagree on whether a reliable connection keeps writes in order unasked. Until hardware
/// shows that less will do, every request asks for all of it.
const SEND_FLAGS: u32 = STRONG_ORDER | COMPLETE_IN_ORDER | FENCE | SIGNALLED;

/// In a request's `user_ctx`, above its number: the ring wants to hear of its completion.
const IS_AWAITED: u64 = 1 << 16;

/// How long a device has to confirm that a Jetty has stopped.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);
const FLUSH_PAUSE: Duration = Duration::from_micros(200);

/// Its fields are dropped in order, which is the reverse of how they were made.
#[derive(Debug)]
pub(super) struct Jetty {
    peer: Option<Peer>,
    jetty: Owned,
    jfr: Owned,
    jfc: Owned,
    jfce: Owned,
    /// The only memory that the peer may write.
    receive: Registered,
    local: Registered,
    pub(super) context: Arc<Context>,
    shape: Shape,
    jetty_token: Token,
}

#[derive(Debug)]
struct Peer {
    _binding: Owned,
    jetty: Owned,
    ring: Owned,
}

impl Jetty {
    /// Makes one with its receives posted.
    pub(super) fn new(
        context: Arc<Context>,
        ring_size: RingSize,
        options: &Options,
    ) -> Result<Self, Error> {
        let (api, device, shape) = (
            context.api,
            context.handle.raw,
            Shape::new(ring_size, Grants::ANY, context.limits),
        );
        // A segment that may be written must be readable too.
        let receive = Registered::new(&context, shape.ring as usize, ACCESS_READ | ACCESS_WRITE)?;
        let local = Registered::new(&context, shape.local_size(), ACCESS_LOCAL_ONLY)?;
        let jetty_token = Token::random()?;
        // SAFETY: Each is made from objects that are declared before it, and so outlive it, as they do
        // in the structure. The library reads a configuration only during the call.
        let this = unsafe {
            let jfce = Owned::new(
                "create a JFCE",
                || (api.create_jfce)(device),
                api.delete_jfce,
            )?;
            let mut config = JfcConfig {
                depth: shape.completions() + 2,
                jfce: jfce.raw,
                ..JfcConfig::default()
            };
            let jfc = Owned::new(
                "create a JFC",
                || (api.create_jfc)(device, &mut config),
                api.delete_jfc,
            )?;
            let mut config = JfrConfig {
                depth: shape.receives,
                flags: TOKEN_PLAIN_TEXT,
                mode: MODE_RC,
                max_elements: 1,
                min_rnr_timer: RNR_TIMER,
                jfc: jfc.raw,
                token: jetty_token.0,
                ..JfrConfig::default()
            };
            let jfr = Owned::new(
                "create a JFR",
                || (api.create_jfr)(device, &mut config),
                api.delete_jfr,
            )?;
            let jfs = JfsConfig {
                depth: shape.sends,
                // An immediate is only a length, so a write that outlived a failed one would corrupt the stream.
                flags: SUSPEND_ON_ERROR,
                mode: MODE_RC,
                priority: options.urma_priority.unwrap_or(context.priority),
                max_elements: 1,
                max_remote_elements: 1,
                rnr_retry: RNR_RETRY_FOR_EVER,
                error_timeout: ERROR_TIMEOUT,
                jfc: jfc.raw,
                ..JfsConfig::default()
            };
            // These devices take only a JFR that could be shared, though this one is not.
            let mut config = JettyConfig {
                flags: SHARE_JFR,
                jfs,
                jfr: jfr.raw,
                receive_jfc: jfc.raw,
                ..JettyConfig::default()
            };
            let jetty = Owned::new(
                "create a Jetty",
                || (api.create_jetty)(device, &mut config),
                api.delete_jetty,
            )?;
            Self {
                peer: None,
                jetty,
                jfr,
                jfc,
                jfce,
                receive,
                local,
                context,
                shape,
                jetty_token,
            }
        };
        (0..shape.receives).try_for_each(|slot| this.post_receive(slot))?;
        Ok(this)
    }

    pub(super) fn greeting(&self) -> Result<Greeting, Error> {
        let api = self.context.api;
        let describe = |object: &Owned,
                        get: unsafe extern "C" fn(Handle, *mut Handle, *mut u32) -> Status,
                        put: unsafe extern "C" fn(Handle)| {
            let (mut descriptor, mut length) = (ptr::null_mut(), 0);
            // SAFETY: On success the descriptor is zero-filled memory of that length, until it is put back.
            unsafe {
                check(
                    "describe a URMA link",
                    get(object.raw, &mut descriptor, &mut length),
                )?;
                let bytes =
                    slice::from_raw_parts(descriptor.cast::<u8>(), length as usize).to_vec();
                put(descriptor);
                Ok::<_, Error>(bytes)
            }
        };
        Ok(Greeting {
            ring_size: RingSize::new(self.shape.ring.into()).unwrap_or(RingSize::MIN),
            jetty_token: self.jetty_token.0,
            segment_token: self.receive.token.0,
            jetty: describe(&self.jetty, api.get_rjetty, api.put_rjetty)?,
            segment: describe(&self.receive.segment, api.get_seg_ctx, api.put_seg_ctx)?,
        })
    }

    /// Imports the peer's Jetty and its whole ring, and binds to it. This blocks.
    pub(super) fn bind(&mut self, peer: &Greeting) -> Result<(), Error> {
        let (api, device) = (self.context.api, self.context.handle.raw);
        let (mut jetty, mut ring) = (aligned(&peer.jetty), aligned(&peer.segment));
        let (mut jetty_token, mut ring_token) = (peer.jetty_token, peer.segment_token);
        let access = (ACCESS_READ | ACCESS_WRITE) << IMPORT_ACCESS_SHIFT;
        // SAFETY: A greeting's descriptors are as long as they say. The context outlives the imports,
        // and they and our Jetty outlive the binding.
        unsafe {
            let ring =
                || (api.import_seg)(device, ring.as_mut_ptr().cast(), &mut ring_token, 0, access);
            let ring = Owned::new("import the peer's ring", ring, api.unimport_seg)?;
            let jetty = || (api.import_jetty)(device, jetty.as_mut_ptr().cast(), &mut jetty_token);
            let jetty = Owned::new("import the peer's Jetty", jetty, api.unimport_jetty)?;
            match (api.bind_jetty)(self.jetty.raw, jetty.raw) {
                libc::EEXIST => {}
                status => check("bind to the peer's Jetty", status)?,
            }
            let _binding = Owned::new("", || self.jetty.raw, api.unbind_jetty)?;
            self.peer = Some(Peer {
                _binding,
                jetty,
                ring,
            });
        }
        Ok(())
    }

    pub(super) fn memory(&self, role: Role) -> Memory {
        // The token is in the peer's import, so a grant needs no key.
        let address = self.receive.element(0, self.shape.ring).address;
        self.shape
            .memory(role, &self.local.memory, &self.receive.memory, address, 0)
    }

    pub(super) fn number(&self) -> u32 {
        // SAFETY: A Jetty starts with these fields.
        unsafe { (*self.jetty.raw.cast::<JettyHead>()).id.number }
    }

    pub(super) fn owns(&self, object: Handle) -> bool {
        [&self.jetty, &self.jfr, &self.jfc]
            .iter()
            .any(|own| own.raw == object)
    }

    pub(super) fn post(&self, work: &Work) -> Result<(), Error> {
        let Some(peer) = &self.peer else {
            return Ok(());
        };
        let mut request = SendRequest {
            flags: SEND_FLAGS,
            target: peer.jetty.raw,
            user_context: u64::from(work.id) | if work.signalled { IS_AWAITED } else { 0 },
            ..SendRequest::default()
        };
        let mut destination = Element {
            segment: peer.ring.raw,
            ..Element::default()
        };
        let mut source = match work.operation {
            Operation::Send(message) => {
                let slot = self.shape.send_slot(work.id);
                self.local.memory.write(slot, &message);
                request.opcode = OPCODE_SEND;
                self.local.element(slot, MESSAGE_SIZE as u32)
            }
            Operation::Write { source, target } => {
                (destination.address, destination.length) = (target.address, target.length);
                (request.opcode, request.immediate) = (OPCODE_WRITE_IMM, target.length.into());
                request.destination = Elements {
                    first: &mut destination,
                    count: 1,
                };
                self.local.element(source as usize, target.length)
            }
        };
        request.source = Elements {
            first: &mut source,
            count: 1,
        };
        // SAFETY: The request is read only during the call. The bytes that it names stay registered
        // until the Jetty has stopped, and the ring leaves them alone until their completion.
        check("post a work request", unsafe {
            (self.context.api.post_jetty_send_wr)(
                self.jetty.raw,
                &mut request,
                &mut ptr::null_mut(),
            )
        })
    }

    fn post_receive(&self, slot: u32) -> Result<(), Error> {
        let mut element = self
            .local
            .element(self.shape.receive_slot(slot), MESSAGE_SIZE as u32);
        let mut request = ReceiveRequest {
            buffer: Elements {
                first: &mut element,
                count: 1,
            },
            user_context: slot.into(),
            next: ptr::null_mut(),
        };
        // SAFETY: As in `post`. A slot is read only between its completion and its reposting.
        check("post a receive", unsafe {
            (self.context.api.post_jetty_recv_wr)(
                self.jetty.raw,
                &mut request,
                &mut ptr::null_mut(),
            )
        })
    }

    /// Reports what has completed, and says whether anything had. Receives are reposted only afterwards,
    /// so a peer cannot keep it going.
    pub(super) fn poll(&self, mut report: impl FnMut(Event)) -> Result<bool, Error> {
        let (mut records, mut used) = ([Record::default(); MAX_POLL], [0_u16; 1024]);
        let (mut receives, mut total) = (0, 0);
        while let batch @ [_, ..] = self.take_records(&mut records)? {
            total += batch.len();
            for record in batch {
                if record.status != 0 {
                    return Err(failure(record.status));
                }
                // Only a receive's record has an opcode, so the others are known by their `user_ctx`.
                let number = record.user_context as u16;
                if record.flags & RECORD_IS_RECEIVE == 0 {
                    (record.user_context & IS_AWAITED != 0)
                        .then(|| report(Event::Completed(number)));
                    continue;
                }
                report(self.arrival(record)?);
                used[receives % used.len()] = number;
                receives += 1;
            }
        }
        used.iter()
            .take(receives)
            .try_for_each(|&slot| self.post_receive(slot.into()))?;
        Ok(total > 0)
    }

    fn arrival(&self, record: &Record) -> Result<Event, Error> {
        match record.opcode {
            // No window is as large as an immediate that does not fit.
            RECEIVED_WRITE_IMM => Ok(Event::Immediate(
                record.immediate.try_into().unwrap_or(u32::MAX),
            )),
            RECEIVED_SEND => {
                let (mut message, slot) = (
                    [0; MESSAGE_SIZE],
                    record.user_context as u32 % self.shape.receives,
                );
                self.local
                    .memory
                    .read(self.shape.receive_slot(slot), &mut message);
                Ok(Event::Control(message, record.length))
            }
            _ => Err(Error::BadUrmaPeer("it sent neither a SEND nor a WRITE_IMM")),
        }
    }

    fn take_records<'a>(&self, records: &'a mut [Record; MAX_POLL]) -> Result<&'a [Record], Error> {
        // SAFETY: There is room for as many as are asked for.
        let count = unsafe {
            (self.context.api.poll_jfc)(self.jfc.raw, MAX_POLL as c_int, records.as_mut_ptr())
        };
        (usize::try_from(count)
            .ok()
            .and_then(|count| records.get(..count)))
        .ok_or_else(|| Error::LinkLost("its JFC failed".into()))
    }

    /// It is for waiting on only. The library does the reading.
    pub(super) fn wake_up_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: A JFCE starts with these fields, and keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.jfce.raw.cast::<JfceHead>()).fd) }
    }

    /// Asks for one wake-up, at the next completion.
    pub(super) fn arm(&self) -> Result<(), Error> {
        // SAFETY: The JFC is alive.
        check("arm a JFC", unsafe {
            (self.context.api.rearm_jfc)(self.jfc.raw, false)
        })
    }

    /// Takes and acknowledges wake-ups. Deleting the JFC would wait for any that has not been
    /// acknowledged.
    pub(super) fn take_wake_ups(&self) {
        let (api, mut jfc) = (self.context.api, ptr::null_mut());
        // SAFETY: There is room for the one that is asked for, and it does not wait.
        unsafe {
            while (api.wait_jfc)(self.jfce.raw, 1, 0, &mut jfc) == 1 {
                (api.ack_jfc)(&mut jfc, &mut 1, 1);
            }
        }
    }
}

impl Drop for Jetty {
    /// The device must have let go of the memory before that is unmapped. This blocks.
    fn drop(&mut self) {
        let mut attributes = JettyAttributes {
            mask: ATTRIBUTE_STATE,
            state: STATE_ERROR,
            ..JettyAttributes::default()
        };
        // SAFETY: The Jetty is alive, and the attributes hold no pointer.
        let is_stopping =
            unsafe { (self.context.api.modify_jetty)(self.jetty.raw, &mut attributes) } == 0;
        let (deadline, mut records) = (
            Instant::now() + FLUSH_TIMEOUT,
            [Record::default(); MAX_POLL],
        );
        let is_unfinished =
            |batch: &[Record]| batch.iter().all(|record| record.status != FLUSH_DONE);
        while is_stopping
            && self.take_records(&mut records).is_ok_and(is_unfinished)
            && Instant::now() < deadline
        {
            std::thread::sleep(FLUSH_PAUSE);
        }
        self.take_wake_ups();
    }
}

fn aligned(bytes: &[u8]) -> Vec<u64> {
    let word = |part: &[u8]| {
        u64::from_ne_bytes(std::array::from_fn(|at| part.get(at).copied().unwrap_or(0)))
    };
    bytes.chunks(8).map(word).collect()
}

fn failure(status: u32) -> Error {
    Error::LinkLost(match status {
        ACK_TIMEOUT => "the peer's device stopped answering. Check the network and its host".into(),
        RNR_RETRIES_EXCEEDED => "the peer was stalled for longer than this device will wait".into(),
        LOCAL_LENGTH_ERROR => "the peer sent a control message of more than 32 bytes".into(),
        LOCAL_ACCESS_ERROR => "the device refused an access to our memory".into(),
        REMOTE_ACCESS_ERROR => {
            "the peer refused our token, or a write to the window that it had granted".into()
        }
        REMOTE_OPERATION_ERROR => "the peer's Jetty refused a request".into(),
        FLUSHED | SUSPENDED | FLUSH_DONE => "the device stopped its Jetty".into(),
        status => format!("a request failed with URMA status {status}"),
    })
}
