use fastrand::Rng;
use rdmux_protocol::resp::{
    Arguments, InlineError, Limits, Request, RequestError, RequestScanner, encode_command,
    encode_inline,
};
use redis_protocol::resp2::decode::decode;
use redis_protocol::resp2::types::OwnedFrame;

/// Scans a buffer that grows by a byte at a time, and checks that all at once gives the same.
fn scan(bytes: &[u8], limits: &Limits) -> Result<Option<Request>, RequestError> {
    let mut scanner = RequestScanner::default();
    let results = (0..=bytes.len()).map(|end| scanner.scan(&bytes[..end], limits));
    let result = results.last().unwrap();
    assert_eq!(result, RequestScanner::default().scan(bytes, limits));
    result
}

#[test]
fn it_agrees_with_redis_protocol_whole_and_in_pieces() {
    let limits = Limits::default();
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let mut value = || {
            (0..rng.usize(..120))
                .map(|_| *rng.choice(b"\r\n$*1").unwrap())
                .collect()
        };
        let values: Vec<Vec<u8>> = (0..=seed % 12).map(|_| value()).collect();
        let mut bytes = Vec::new();
        encode_command(
            &values.iter().map(Vec::as_slice).collect::<Vec<_>>(),
            &mut bytes,
        );
        bytes.extend(b"*1\r\n");

        let (frame, length) = decode(&bytes).unwrap().unwrap();
        assert_eq!(scan(&bytes, &limits), Ok(Some(Request::Array(length))));
        let found = Arguments::new(&bytes).map(|value| OwnedFrame::BulkString(value.into()));
        assert_eq!(OwnedFrame::Array(found.collect()), frame);

        let (mut scanner, mut start, mut end) = (RequestScanner::default(), 0, 0);
        while scanner.scan(&bytes[start..end], &limits) == Ok(None) {
            start += scanner.release();
            assert!(end - start < 8, "it holds only part of a header");
            end = bytes.len().min(end + rng.usize(1..50));
        }
        assert_eq!(start + scanner.release(), length);
    }
}

#[test]
fn each_fault_and_limit_is_found_at_its_byte() {
    use RequestError::*;
    let long_line = |length| [vec![b'a'; length], b"\n".to_vec()].concat();
    for (bytes, expected) in [
        (&b"*0\r\n"[..], Ok(Some(Request::Empty(4)))),
        (b"*-10\r\n", Ok(Some(Request::Empty(6)))),
        (b"PING\r\nPING", Ok(Some(Request::Inline(6)))),
        (b"*10\r\n$16384\r\n", Ok(None)),
        (b"*11\r\n", Err(TooManyArguments)),
        (b"*1\r\n$16385\r\n", Err(ValueTooLarge)),
        (b"*01\r\n", Err(ArrayLength)),
        (b"*+1\r\n", Err(ArrayLength)),
        (b"*-0\r\n", Err(ArrayLength)),
        (b"*1111111111111111111111111", Err(ArrayLength)),
        (b"*1\r\n$-1\r\n", Err(BulkLength)),
        (b"*1\r\n$9223372036854775808\r\n", Err(BulkLength)),
        (b"*1\r\n:1\r\n", Err(ExpectedBulk(b':'))),
        (b"*1\rx", Err(LineEnding)),
        (b"*1\r\n$1\r\nab\r\n", Err(LineEnding)),
        (b"a\0b\n", Err(InlineTooLong)),
        (&long_line(65536), Ok(Some(Request::Inline(65537)))),
        (&long_line(65537), Err(InlineTooLong)),
    ] {
        let result = scan(bytes, &Limits::UNAUTHENTICATED);
        assert_eq!(
            result,
            expected,
            "{}",
            bytes[..bytes.len().min(40)].escape_ascii()
        );
    }
}

#[test]
fn inline_commands_are_split_as_the_server_splits_them() {
    let cases: [(&[u8], &[&[u8]]); 6] = [
        (b" \t\r\n", &[]),
        (b"  SET\tk  v \r\n", &[b"SET", b"k", b"v"]),
        (b"a \"\" ''\n", &[b"a", b"", b""]),
        (br#"a"b c" "\x41\xzz\n\"""#, &[b"ab c", b"Axzz\n\""]),
        (br"'\'\n'", &[br"'\n"]),
        (b"\x0ba\x0bb\n", &[b"a\x0bb"]),
    ];
    for (line, words) in cases {
        let mut array = Vec::new();
        encode_inline(line, &mut array).unwrap();
        assert_eq!(Arguments::new(&array).collect::<Vec<_>>(), words);
    }
    for (line, error) in [
        (&b"a \"b\n"[..], InlineError::UnbalancedQuotes),
        (b"a \"b\\\r\n", InlineError::UnbalancedQuotes),
        (b"'a'b\n", InlineError::Ambiguous),
    ] {
        assert_eq!(encode_inline(line, &mut Vec::new()), Err(error));
    }
}
