//! The parts of liburma's interface that are used, for 64-bit Linux. lab/README.md names the release that
//! they were checked against.
//!
//! The library owns the objects that end in `Head`, which are longer than is shown and differ between
//! releases. Unions and bit fields appear as plain integers.

use std::ffi::{c_char, c_int, c_void};

pub(crate) type Status = c_int;
pub(crate) type Handle = *mut c_void;

/// A status that says no more than that.
pub(crate) const FAILED: Status = 0x1000;

pub(crate) const MODE_RC: u32 = 2;
pub(crate) const TARGET_JETTY: u32 = 1;
pub(crate) const TOKEN_PLAIN_TEXT: u32 = 1;
pub(crate) const TOKEN_POLICY_MASK: u32 = 7;
pub(crate) const SHARE_JFR: u32 = 1;
pub(crate) const RNR_RETRY_FOR_EVER: u8 = 7;
pub(crate) const MAX_PRIORITY: u8 = 15;

pub(crate) const ACCESS_LOCAL_ONLY: u32 = 1;
pub(crate) const ACCESS_READ: u32 = 2;
pub(crate) const ACCESS_WRITE: u32 = 4;
/// Where the access bits lie in the flags of a registration, and of an import.
pub(crate) const REGISTER_ACCESS_SHIFT: u32 = 5;
pub(crate) const IMPORT_ACCESS_SHIFT: u32 = 1;

/// In `RemoteJetty::flags`. The library checks that it suits the mode.
pub(crate) const ORDER_TYPE_MASK: u32 = 0xff << 3;
/// In `Segment::attributes`: more bytes follow, which the library would read.
pub(crate) const SEGMENT_HAS_MORE: u32 = 1 << 14;
/// In `JfsConfig::flags`: after a request has failed, no later one is carried out.
pub(crate) const SUSPEND_ON_ERROR: u32 = 1 << 1;

pub(crate) const ATTRIBUTE_STATE: u32 = 2;
pub(crate) const STATE_ERROR: u32 = 3;

pub(crate) const OPCODE_WRITE_IMM: u32 = 0x01;
pub(crate) const OPCODE_SEND: u32 = 0x40;
pub(crate) const STRONG_ORDER: u32 = 2;
pub(crate) const COMPLETE_IN_ORDER: u32 = 1 << 2;
pub(crate) const FENCE: u32 = 1 << 3;
pub(crate) const SIGNALLED: u32 = 1 << 5;

pub(crate) const RECORD_IS_RECEIVE: u8 = 1;
pub(crate) const RECEIVED_SEND: u32 = 0;
pub(crate) const RECEIVED_WRITE_IMM: u32 = 3;
/// The most records that one poll may ask for.
pub(crate) const MAX_POLL: usize = 16;

pub(crate) const LOCAL_LENGTH_ERROR: u32 = 2;
pub(crate) const LOCAL_ACCESS_ERROR: u32 = 4;
pub(crate) const REMOTE_OPERATION_ERROR: u32 = 7;
pub(crate) const REMOTE_ACCESS_ERROR: u32 = 8;
pub(crate) const ACK_TIMEOUT: u32 = 9;
pub(crate) const RNR_RETRIES_EXCEEDED: u32 = 10;
pub(crate) const FLUSHED: u32 = 11;
pub(crate) const SUSPENDED: u32 = 12;
pub(crate) const FLUSH_DONE: u32 = 13;

pub(crate) const EVENT_JFC_ERROR: u32 = 0;
pub(crate) const EVENT_JFR_ERROR: u32 = 2;
pub(crate) const EVENT_JETTY_ERROR: u32 = 4;
pub(crate) const EVENT_PORT_DOWN: u32 = 8;
pub(crate) const EVENT_DEVICE_FATAL: u32 = 9;
pub(crate) const EVENT_EID_CHANGE: u32 = 10;

/// In `DeviceAttributes::priorities`: the reliable transport protocol may be used at this priority.
pub(crate) const ALLOWS_RTP: u32 = 1;

macro_rules! structures {
    ($($(#[$note:meta])* $name:ident { $($field:ident: $kind:ty),+ $(,)? })+) => {$(
        $(#[$note])*
        #[derive(Clone, Copy, Debug)]
        #[repr(C)]
        pub(crate) struct $name { $(pub(crate) $field: $kind),+ }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: It holds only integers and raw pointers.
                unsafe { std::mem::zeroed() }
            }
        }
    )+};
}

structures! {
    DeviceHead { name: [c_char; 64] }
    ContextHead { device: Handle, operations: Handle, device_fd: c_int, async_fd: c_int }
    JfceHead { context: Handle, fd: c_int }
    JettyHead { context: Handle, id: JettyId }

    #[repr(align(8))]
    Eid { bytes: [u8; 16] }
    EidInfo { eid: Eid, index: u32 }
    JettyId { eid: Eid, address_space: u32, number: u32 }

    /// It has room to spare, since the library writes all of its own, which has grown before.
    DeviceAttributes {
        before: [u32; 11], max_jfc_depth: u32, max_jfs_depth: u32, max_jfr_depth: u32,
        between: [u32; 4], max_message_size: u64, max_read_size: u32, max_write_size: u32,
        after: [u32; 25], priorities: [[u32; 2]; 16], rest: [u32; 1024],
    }

    JfcConfig { depth: u32, flags: u32, event_queue: u32, jfce: Handle, user_context: u64 }
    JfrConfig {
        id: u32, depth: u32, flags: u32, mode: u32, max_elements: u8, min_rnr_timer: u8,
        jfc: Handle, token: u32, user_context: u64,
    }
    JfsConfig {
        depth: u32, flags: u32, mode: u32, priority: u8, max_elements: u8, max_remote_elements: u8,
        max_inline: u32, rnr_retry: u8, error_timeout: u8, jfc: Handle, user_context: u64,
    }
    JettyConfig {
        id: u32, flags: u32, jfs: JfsConfig, jfr: Handle, receive_jfc: Handle, group: Handle,
        user_context: u64,
    }
    JettyAttributes { mask: u32, receive_threshold: u32, state: u32 }
    RemoteJetty { id: JettyId, mode: u32, policy: u32, kind: u32, flags: u32, protocol: u32 }

    SegmentConfig {
        address: u64, length: u64, token_id: Handle, token: u32, flags: u32, user_context: u64,
        io_address: u64,
    }
    /// Its address is packed behind the address space, so it is shown as bytes.
    Segment {
        eid: Eid, address_space: u32, address: [u8; 8], length: u64, attributes: u32, token_id: u32,
    }

    Element { address: u64, length: u32, segment: Handle, user_segment: Handle }
    Elements { first: *mut Element, count: u32 }
    /// For a SEND, only `source` of the fields between `user_context` and `next` is used.
    SendRequest {
        opcode: u32, flags: u32, target: Handle, user_context: u64, source: Elements,
        destination: Elements, hint: u8, immediate: u64, next: *mut SendRequest,
    }
    ReceiveRequest { buffer: Elements, user_context: u64, next: *mut ReceiveRequest }
    Record {
        status: u32, user_context: u64, opcode: u32, flags: u8, length: u32, local_id: u32,
        remote_id: JettyId, immediate: u64, path: u32, user_data: usize,
    }
    AsyncEvent { context: Handle, element: Handle, kind: u32, private: Handle }
}
