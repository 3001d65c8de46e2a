//! Every public item of rdmux-protocol 0.1.0. Frozen: add lines, and change none.

use std::fmt::Debug;
use std::ops::Range;
use std::time::{Duration, Instant};

use rdmux_protocol::Violation;
use rdmux_protocol::command::Behaviour;
use rdmux_protocol::control::{
    EXTENSIONS, Features, Grant, HALF_CLOSE, MESSAGE_SIZE, Message, SEVERAL_GRANTS,
};
use rdmux_protocol::resp::{
    Arguments, InlineError, Limits, ReplyError, ReplyScanner, Request, RequestError,
    RequestScanner, encode_bulk, encode_command, encode_header, encode_inline, parse_integer,
};
use rdmux_protocol::ring::{Config, Counters, MAX_GRANTS, Operation, Phase, Ring, Role, Work};

use super::Auto;

#[rustfmt::skip]
const _: &[Behaviour] = {
    use Behaviour::*;
    &[
        Read, Write, Script, Block, Apart, Urgent, Pause, Unpause, Multi, Exec,
        Discard, Watch, Unwatch, Wait, WaitAof, Auth, Hello, Select, Reset, Quit,
        SetName, GetName, SetInfo, Pin, Http, Unknown, UnknownClient,
    ]
};
const _: fn(&[u8]) -> Behaviour = Behaviour::of;
const _: fn(&[u8]) -> Option<Behaviour> = Behaviour::from_info;

const _: () = assert!(MESSAGE_SIZE == 32_usize);
const _: () = assert!(EXTENSIONS == 0x5258_u16);
const _: () = assert!(SEVERAL_GRANTS == 1_u64);
const _: () = assert!(HALF_CLOSE == 2_u64);

const _: &[Message] = &[Message::Keepalive, Message::EndOfStream];
const _: fn(Features) -> Message = Message::GetServerFeature;
const _: fn(Features) -> Message = Message::SetClientFeature;
const _: fn(Grant) -> Message = Message::RegisterXferMemory;
const _: fn(&[u8]) -> Result<Message, Violation> = Message::decode;
const _: fn(&Message) -> [u8; 32] = Message::encode;

const _: fn(u16, u64) -> Features = |select, bits| Features { select, bits };

const _: fn(u64, u32, u32) -> Grant = |address, length, key| Grant {
    address,
    length,
    key,
};

const _: &[InlineError] = &[InlineError::UnbalancedQuotes, InlineError::Ambiguous];

const _: fn(&[u8], &mut Vec<u8>) -> Result<(), InlineError> = encode_inline;

const _: &[ReplyError] = &[ReplyError::Length, ReplyError::LineEnding];
const _: fn(u8) -> ReplyError = ReplyError::UnknownType;

const _: fn(usize) -> ReplyScanner = ReplyScanner::new;
const _: fn(&mut ReplyScanner, &[u8]) -> Result<Option<usize>, ReplyError> = ReplyScanner::scan;
const _: fn(&ReplyScanner) -> bool = ReplyScanner::is_between_replies;
const _: fn(&ReplyScanner) -> u64 = ReplyScanner::rest_of_value;
const _: fn(&mut ReplyScanner, u64) = ReplyScanner::skip;
const _: fn(&ReplyScanner) -> bool = ReplyScanner::is_too_deep;

const _: fn(&'static [u8]) -> Arguments<'static> = Arguments::new;
const _: fn(&Arguments<'static>) -> usize = Arguments::remaining;

fn limits_fields(value: Limits) {
    let _: u32 = value.arguments;
    let _: usize = value.value_size;
}
const _: Limits = Limits::UNAUTHENTICATED;

const _: fn(usize) -> Request = Request::Array;
const _: fn(usize) -> Request = Request::Inline;
const _: fn(usize) -> Request = Request::Empty;
fn every_request((Request::Array(_) | Request::Inline(_) | Request::Empty(_)): Request) {}

const _: &[RequestError] = &[
    RequestError::ArrayLength,
    RequestError::TooManyArguments,
    RequestError::BulkLength,
    RequestError::ValueTooLarge,
    RequestError::LineEnding,
    RequestError::InlineTooLong,
];
const _: fn(u8) -> RequestError = RequestError::ExpectedBulk;

const _: fn(&mut RequestScanner, &[u8], &Limits) -> Result<Option<Request>, RequestError> =
    RequestScanner::scan;
const _: fn(&mut RequestScanner) -> usize = RequestScanner::release;
const _: fn(&mut RequestScanner) = RequestScanner::reset;

const _: fn(&[&[u8]], &mut Vec<u8>) = encode_command;
const _: fn(&[u8], &mut Vec<u8>) = encode_bulk;
const _: fn(u8, usize, &mut Vec<u8>) = encode_header;
const _: fn(&[u8]) -> Option<i64> = parse_integer;
const _: () = assert!(MAX_GRANTS == 16_u32);

fn every_role((Role::Client | Role::Server): Role) {}

fn config_fields(value: Config) {
    let _: Role = value.role;
    let _: u32 = value.send_size;
    let _: Grant = value.receive;
    let _: u32 = value.windows;
    let _: u16 = value.queue_depth;
    let _: u32 = value.max_write;
    let _: Option<Duration> = value.keepalive;
}
const _: fn(Role, u32, Grant) -> Config = Config::new;

const _: fn(u16, bool, Operation) -> Work = |id, signalled, operation| Work {
    id,
    signalled,
    operation,
};

const _: fn([u8; 32]) -> Operation = Operation::Send;
const _: fn(u32, Grant) -> Operation = |source, target| Operation::Write { source, target };
fn every_operation((Operation::Send(_) | Operation::Write { .. }): Operation) {}

fn every_phase((Phase::Open | Phase::Closing | Phase::HalfClosed | Phase::Closed): Phase) {}

fn counters_fields(value: Counters) {
    let _: u64 = value.tx_offset;
    let _: u64 = value.tx_posted;
    let _: u64 = value.rx_offset;
    let _: u64 = value.rx_pos;
}

const _: fn(&Config, Instant) -> Ring = Ring::new;
const _: fn(&mut Ring, &[u8], Instant) -> Result<(), Violation> = Ring::handle_control;
const _: fn(&mut Ring, u32) -> Result<(), Violation> = Ring::handle_immediate;
const _: fn(&mut Ring, u16) = Ring::handle_completion;
const _: fn(&Ring) -> Range<usize> = Ring::receive_span;
const _: fn(&mut Ring, usize) = Ring::consume;
const _: fn(&Ring) -> Range<usize> = Ring::send_span;
const _: fn(&mut Ring, usize) = Ring::commit;
const _: fn(&mut Ring) = Ring::shutdown;
const _: fn(&mut Ring, Instant) -> Option<Work> = Ring::poll_work;
const _: fn(&Ring) -> Option<Instant> = Ring::poll_timeout;
const _: fn(&Ring) -> Phase = Ring::phase;
const _: fn(&Ring) -> bool = Ring::peer_has_ended;
const _: fn(&Ring) -> bool = Ring::peer_has_granted;
const _: fn(&Ring) -> bool = Ring::peer_is_extended;
const _: fn(&Ring) -> Option<Grant> = Ring::window;
const _: fn(&Ring) -> Counters = Ring::counters;

const _: &[Violation] = &[Violation::ImpossibleGrant, Violation::DataAfterEnd];
const _: fn(usize) -> Violation = Violation::MessageLength;
const _: fn(u16) -> Violation = Violation::UnknownOpcode;
const _: fn(&'static str) -> Violation = Violation::OutOfTurn;
const _: fn(&'static str) -> Violation = Violation::Flood;
const _: fn(u32, u32) -> Violation = |announced, room| Violation::Overrun { announced, room };

fn arguments_borrow_the_request(request: &[u8]) -> Option<&[u8]> {
    Arguments::new(request).next()
}

fn traits()
where
    Behaviour: Auto + Copy + Debug + Eq,
    Message: Auto + Copy + Debug + Eq,
    Features: Auto + Copy + Debug + Eq,
    Grant: Auto + Copy + Debug + Eq,
    InlineError: Auto + Copy + Eq + std::error::Error,
    ReplyError: Auto + Copy + Eq + std::error::Error,
    ReplyScanner: Auto + Clone + Debug,
    Arguments<'static>: Auto + Clone + Debug + Iterator<Item = &'static [u8]>,
    Limits: Auto + Copy + Debug + Eq + Default,
    Request: Auto + Copy + Debug + Eq,
    RequestError: Auto + Copy + Eq + std::error::Error,
    RequestScanner: Auto + Clone + Debug + Default,
    Role: Auto + Copy + Debug + Eq,
    Config: Auto + Clone + Debug,
    Work: Auto + Copy + Debug + Eq,
    Operation: Auto + Copy + Debug + Eq + From<Message>,
    Phase: Auto + Copy + Debug + Eq,
    Counters: Auto + Copy + Debug + Default + Eq,
    Ring: Auto + Debug,
    Violation: Auto + Copy + Eq + std::error::Error,
{
}
