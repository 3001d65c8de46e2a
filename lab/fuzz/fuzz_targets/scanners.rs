//! However input is split, both scanners find the same ends, and they agree with redis-protocol.
//!
//! CONTRIBUTING.md says how to run it.

#![no_main]

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{
    Arguments, Limits, ReplyScanner, Request, RequestScanner, encode_command, encode_inline,
};
use redis_protocol::resp2::decode::decode;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let [step, bytes @ ..] = data {
        check_request(bytes, usize::from(*step) + 1);
        check_reply(bytes, usize::from(*step) + 1);
    }
});

fn check_request(bytes: &[u8], step: usize) {
    let limits = Limits::default();
    let whole = RequestScanner::default().scan(bytes, &limits);
    let mut scanner = RequestScanner::default();
    for end in (0..bytes.len()).step_by(step) {
        let partial = scanner.scan(&bytes[..end], &limits);
        assert!(partial == Ok(None) || partial == whole);
        Behaviour::of(&bytes[..end]);
    }
    assert_eq!(scanner.scan(bytes, &limits), whole);

    let mut array = Vec::new();
    match whole {
        Ok(Some(Request::Array(length))) => array.extend(&bytes[..length]),
        Ok(Some(Request::Inline(length))) => drop(encode_inline(&bytes[..length], &mut array)),
        _ => {}
    }
    if !array.is_empty() {
        // There is one way to write each command, so no server can read it as another.
        let mut encoded = Vec::new();
        encode_command(&Arguments::new(&array).collect::<Vec<_>>(), &mut encoded);
        assert_eq!(encoded, array);
        assert_eq!(decode(&array).unwrap().unwrap().1, array.len());
    }
}

fn check_reply(bytes: &[u8], step: usize) {
    let whole = ReplyScanner::new(4).scan(bytes);
    let mut scanner = ReplyScanner::new(4);
    let split = (bytes.chunks(step).enumerate())
        .map(|(number, piece)| Ok(scanner.scan(piece)?.map(|end| number * step + end)))
        .find(|result| *result != Ok(None));
    assert_eq!(split.unwrap_or(Ok(None)), whole);
    // The oracle reserves what a length declares, so it sees only whole replies.
    if let Ok(Some(end)) = whole
        && let Ok(Some((_, length))) = decode(&bytes[..end])
    {
        assert_eq!(length, end);
    }
}
