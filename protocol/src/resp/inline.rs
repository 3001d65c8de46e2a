//! Inline commands: words, with quotes and escapes as redis-cli takes them.

use super::encode_header;

/// Why a line cannot be made into an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InlineError {
    /// A quote is never closed.
    #[error("unbalanced quotes in request")]
    UnbalancedQuotes,
    /// Text follows a closing quote. Redis refuses that, and Valkey joins the two.
    #[error("text follows a closing quote")]
    Ambiguous,
}

/// Appends the array that a line stands for, or nothing if the line is blank.
pub fn encode_inline(line: &[u8], output: &mut Vec<u8>) -> Result<(), InlineError> {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    let (mut rest, mut count) = (line, 0);
    while next_word(&mut rest, |_| {})? {
        count += 1;
    }
    if count > 0 {
        encode_header(b'*', count, output);
    }
    rest = line;
    for _ in 0..count {
        let mut length = 0;
        next_word(&mut { rest }, |_| length += 1)?;
        encode_header(b'$', length, output);
        next_word(&mut rest, |byte| output.push(byte))?;
        output.extend_from_slice(b"\r\n");
    }
    Ok(())
}

/// Takes a word off `rest`, gives its bytes to `emit`, and says whether there was one.
fn next_word(rest: &mut &[u8], mut emit: impl FnMut(u8)) -> Result<bool, InlineError> {
    let Some(start) = rest.iter().position(|&byte| !is_space(byte)) else {
        return Ok(false);
    };
    *rest = &rest[start..];
    let mut quote = None;
    loop {
        let (byte, length) = match (quote, *rest) {
            (None, [] | [b' ' | b'\t' | b'\r' | b'\n', ..]) => return Ok(true),
            (None, [opening @ (b'"' | b'\''), after @ ..]) => {
                (quote, *rest) = (Some(*opening), after);
                continue;
            }
            (Some(_), []) => return Err(InlineError::UnbalancedQuotes),
            (Some(quote), [closing, after @ ..]) if *closing == quote => {
                *rest = after;
                return match after {
                    [] | [b' ' | b'\t' | b'\r' | b'\n', ..] => Ok(true),
                    _ => Err(InlineError::Ambiguous),
                };
            }
            (Some(b'"'), [b'\\', escaped @ ..]) if !escaped.is_empty() => unescape(escaped),
            (Some(b'\''), [b'\\', b'\'', ..]) => (b'\'', 2),
            (_, [byte, ..]) => (*byte, 1),
        };
        emit(byte);
        *rest = &rest[length..];
    }
}

/// The byte that follows a backslash, and the length of the whole escape.
fn unescape(escaped: &[u8]) -> (u8, usize) {
    let digit = |at: usize| char::from(*escaped.get(at)?).to_digit(16);
    match (escaped[0], digit(1).zip(digit(2))) {
        (b'x', Some((high, low))) => ((high * 16 + low) as u8, 4),
        (b'n', _) => (b'\n', 2),
        (b'r', _) => (b'\r', 2),
        (b't', _) => (b'\t', 2),
        (b'b', _) => (0x08, 2),
        (b'a', _) => (0x07, 2),
        (other, _) => (other, 2),
    }
}

/// C's `isspace`, which unlike Rust's includes the vertical tab.
fn is_space(byte: u8) -> bool {
    byte.is_ascii_whitespace() || byte == 0x0b
}
