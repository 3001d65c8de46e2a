use fastrand::Rng;
use rdmux_protocol::resp::{ReplyError, ReplyScanner};
use redis_protocol::{resp2, resp3};

/// Where each reply ends, when the stream comes in pieces of the given sizes.
fn ends(stream: &[u8], mut size: impl FnMut() -> usize) -> Result<Vec<usize>, ReplyError> {
    let (mut scanner, mut ends, mut position) = (ReplyScanner::new(64), Vec::new(), 0);
    while position < stream.len() {
        let piece = &stream[position..stream.len().min(position + size())];
        match scanner.scan(piece)? {
            Some(count) => {
                position += count;
                ends.push(position);
            }
            None => position += piece.len(),
        }
    }
    Ok(ends)
}

fn blob(kind: char, prefix: &str, rng: &mut Rng, output: &mut Vec<u8>) {
    let body: Vec<u8> = (0..rng.usize(..30))
        .map(|_| *rng.choice(b"\r\n$*1a").unwrap())
        .collect();
    output.extend(format!("{kind}{}\r\n{prefix}", prefix.len() + body.len()).bytes());
    output.extend(body.iter().chain(b"\r\n"));
}

fn generate(is_resp3: bool, depth: u32, rng: &mut Rng, output: &mut Vec<u8>) {
    let lines: &[&str] = match is_resp3 {
        true => &[
            "+OK",
            "-ERR no",
            ":-12",
            "_",
            ",1.5",
            ",inf",
            "#t",
            "(123456789012345678901",
        ],
        false => &["+", "+OK", "-ERR no", ":0", "$-1", "*-1"],
    };
    let count = rng.usize(..4);
    match rng.u8(..if is_resp3 { 9 } else { 4 }) {
        1 => blob('$', "", rng, output),
        2 | 3 if depth > 0 => {
            output.extend(format!("*{count}\r\n").bytes());
            (0..count).for_each(|_| generate(is_resp3, depth - 1, rng, output));
        }
        4 => blob('=', "txt:", rng, output),
        5 => blob('!', "", rng, output),
        // The oracle takes only scalars as keys and as members of sets.
        6 => {
            output.extend(format!("~{count}\r\n").bytes());
            (0..count).for_each(|_| blob('$', "", rng, output));
        }
        kind @ (7 | 8) if depth > 0 => {
            output.extend(format!("{}{count}\r\n", if kind == 7 { '%' } else { '|' }).bytes());
            for _ in 0..count {
                blob('$', "", rng, output);
                generate(true, depth - 1, rng, output);
            }
            if kind == 8 {
                blob('$', "", rng, output);
            }
        }
        _ => output.extend(format!("{}\r\n", rng.choice(lines).unwrap()).bytes()),
    }
}

#[test]
fn it_agrees_with_redis_protocol_however_the_stream_is_split() {
    for seed in 0..2000 {
        let (mut rng, mut stream, mut expected) = (Rng::with_seed(seed), Vec::new(), Vec::new());
        let is_resp3 = rng.bool();
        for _ in 0..4 {
            let start = stream.len();
            generate(is_resp3, 4, &mut rng, &mut stream);
            let length = match is_resp3 {
                true => {
                    resp3::decode::complete::decode(&stream[start..])
                        .unwrap()
                        .unwrap()
                        .1
                }
                false => resp2::decode::decode(&stream[start..]).unwrap().unwrap().1,
            };
            expected.push(start + length);
        }
        for most in [1, 7, 10_000] {
            let found = ends(&stream, || rng.usize(1..=most));
            assert_eq!(found.as_ref(), Ok(&expected), "seed {seed}");
        }
    }
}

#[test]
fn it_follows_what_redis_protocol_cannot() {
    // A set of maps, as in the reply to COMMAND; and an attribute before a null.
    for reply in [
        &b"~1\r\n%1\r\n+a\r\n*0\r\n"[..],
        b"|1\r\n+a\r\n+b\r\n_\r\n",
        b">2\r\n+a\r\n+b\rc\r\n",
    ] {
        assert_eq!(ends(reply, || 1), Ok(vec![reply.len()]));
    }
}

#[test]
fn nesting_is_noted_at_the_limit_and_followed_beyond_it() {
    let mut scanner = ReplyScanner::new(5);
    for (depth, is_too_deep) in [(5, false), (6, true), (200_000, true), (5, false)] {
        let reply = [
            b"*2\r\n*1\r\n:1\r\n".to_vec(),
            b"*1\r\n".repeat(depth - 1),
            b"_\r\n".into(),
        ]
        .concat();
        assert_eq!(scanner.scan(&reply), Ok(Some(reply.len())));
        assert_eq!(scanner.is_too_deep(), is_too_deep, "{depth}");
    }
}

#[test]
fn a_stream_that_has_lost_its_place_is_an_error() {
    let huge = b"*576460752303423487\r\n".repeat(40);
    for (stream, error) in [
        (&b"hello\r\n"[..], ReplyError::UnknownType(b'h')),
        (b"$2\r\nabc\r\n", ReplyError::LineEnding),
        (b"$-2\r\n", ReplyError::Length),
        (b"%-1\r\n", ReplyError::Length),
        (b"*\r\n", ReplyError::Length),
        (b"$?\r\n", ReplyError::Length),
        (b"*1\rx", ReplyError::LineEnding),
        (b"$99999999999999999999\r\n", ReplyError::Length),
        (&huge, ReplyError::Length),
    ] {
        assert_eq!(ends(stream, || 3), Err(error), "{}", stream.escape_ascii());
    }
}

#[test]
fn only_the_inside_of_a_string_can_be_skipped() {
    let mut scanner = ReplyScanner::new(64);
    assert_eq!(scanner.scan(b"*2\r\n$10\r"), Ok(None));
    assert_eq!(scanner.rest_of_value(), 0);
    scanner.skip(5);
    assert_eq!(scanner.scan(b"\nabc"), Ok(None));
    scanner.skip(4);
    assert_eq!(scanner.rest_of_value(), 3);
    scanner.skip(100);
    assert_eq!(scanner.clone().scan(b"ab"), Err(ReplyError::LineEnding));
    assert_eq!(scanner.scan(b"\r\n:1\r\n"), Ok(Some(6)));
}
