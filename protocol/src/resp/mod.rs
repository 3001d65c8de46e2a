//! Finding where RESP requests and replies end, without decoding them.
//!
//! Both scanners resume where they stopped, so their time is linear in the input however it is
//! split. Neither recurses, and a declared length reserves no memory.

mod elements;
mod inline;
mod reply;
mod request;
mod stream;

pub use elements::Elements;
pub use inline::{InlineError, encode_inline};
pub use reply::{ReplyError, ReplyScanner};
pub use request::{Arguments, Limits, Request, RequestError, RequestScanner};
pub use stream::{Boundary, RequestStream};

/// Appends a command, as an array of bulk strings.
pub fn encode_command(arguments: &[&[u8]], output: &mut Vec<u8>) {
    encode_header(b'*', arguments.len(), output);
    for argument in arguments {
        encode_bulk(argument, output);
    }
}

/// Appends a bulk string.
pub fn encode_bulk(value: &[u8], output: &mut Vec<u8>) {
    encode_header(b'$', value.len(), output);
    output.extend_from_slice(value);
    output.extend_from_slice(b"\r\n");
}

/// Appends the line that starts an array (`*`) or a bulk string (`$`).
pub fn encode_header(kind: u8, count: usize, output: &mut Vec<u8>) {
    output.push(kind);
    output.extend_from_slice(itoa::Buffer::new().format(count).as_bytes());
    output.extend_from_slice(b"\r\n");
}

/// Reads an integer as strictly as the server does: no plus sign, space or leading zero.
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    let (sign, digits) = match text {
        b"0" => return Some(0),
        [b'-', digits @ ..] => (-1, digits),
        digits => (1, digits),
    };
    if !matches!(digits, [b'1'..=b'9', ..]) {
        return None;
    }
    digits.iter().try_fold(0_i64, |value, digit| {
        let digit = digit.is_ascii_digit().then(|| i64::from(digit - b'0'))?;
        value.checked_mul(10)?.checked_add(sign * digit)
    })
}
