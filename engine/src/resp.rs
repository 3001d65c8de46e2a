//! The few requests and replies that the engine makes itself.

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{
    Arguments, Elements, Limits, Request, RequestScanner, encode_command, parse_integer,
};

pub(crate) const OK: &[u8] = b"+OK\r\n";
pub(crate) const MULTI: &[u8] = b"*1\r\n$5\r\nMULTI\r\n";
pub(crate) const PING: &[u8] = b"*1\r\n$4\r\nPING\r\n";
pub(crate) const EXEC: &[u8] = b"*1\r\n$4\r\nEXEC\r\n";

pub(crate) fn command(arguments: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_command(arguments, &mut bytes);
    bytes
}

/// An error reply. Whatever the message holds, it stays one line.
pub(crate) fn error_line(message: &str) -> Vec<u8> {
    format!("-{}\r\n", message.replace(['\r', '\n'], " ")).into_bytes()
}

/// The message in an error reply.
pub(crate) fn error_text(reply: &[u8]) -> String {
    let text = String::from_utf8_lossy(reply);
    text.trim_start_matches('-').trim_end().to_owned()
}

pub(crate) fn is_error(reply: &[u8]) -> bool {
    matches!(reply, [b'-' | b'!', ..])
}

/// A request's name in lower case, cut short and escaped so that it can go in an error.
pub(crate) fn printable_name(request: &[u8]) -> String {
    let name = Arguments::new(request).next().unwrap_or_default();
    let name = name[..name.len().min(128)].to_ascii_lowercase();
    name.escape_ascii().to_string()
}

/// The contents of a whole bulk string.
pub(crate) fn bulk_text(frame: &[u8]) -> Option<&[u8]> {
    let mut parts = frame.strip_prefix(b"$")?.splitn(2, |&byte| byte == b'\n');
    parts.nth(1)?.strip_suffix(b"\r\n")
}

/// The text of a string or a number in a reply to `HELLO`.
pub(crate) fn hello_field<'a>(hello: &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    let text = |element: &'a [u8]| match element {
        [b'$', ..] => bulk_text(element),
        _ => element.get(1..).map(<[u8]>::trim_ascii_end),
    };
    let mut elements = Elements::of(hello)?;
    let mut pairs = std::iter::from_fn(|| elements.next().zip(elements.next()));
    text(pairs.find(|&(key, _)| text(key) == Some(name))?.1)
}

/// A value in a reply to `INFO`.
pub(crate) fn info_field<'a>(info: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let mut lines = info.split(|&byte| byte == b'\n');
    lines.find_map(|line| {
        line.trim_ascii_end()
            .strip_prefix(name.as_bytes())?
            .strip_prefix(b":")
    })
}

/// The value of an integer reply that is not negative.
pub(crate) fn number(reply: &[u8]) -> Option<usize> {
    let digits = reply.strip_prefix(b":")?.trim_ascii_end();
    parse_integer(digits)?.try_into().ok()
}

/// What a server that demands a password says to a request that comes without one.
pub(crate) fn noauth(request: &[u8]) -> &'static [u8] {
    match Behaviour::of(request) {
        Behaviour::Hello => b"-NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO <proto> AUTH <user> \
    <pass> option can be used to authenticate the client and select the RESP protocol version at the same time\r\n",
        Behaviour::Exec => b"-EXECABORT Transaction discarded because of: NOAUTH Authentication required.\r\n",
        _ => b"-NOAUTH Authentication required.\r\n",
    }
}

/// The whole arrays that some input starts with.
pub(crate) fn requests(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(
        move || match RequestScanner::default().scan(input, &Limits::NONE) {
            Ok(Some(Request::Array(length))) => input.split_off(..length),
            _ => None,
        },
    )
}

/// Whether a word is one of these, in any case.
pub(crate) fn is_any_of(word: &[u8], names: &[&str]) -> bool {
    names
        .iter()
        .any(|it| word.eq_ignore_ascii_case(it.as_bytes()))
}

/// Whether a request's command is one of these.
pub(crate) fn is_named(request: &[u8], names: &[&str]) -> bool {
    Arguments::new(request)
        .next()
        .is_some_and(|it| is_any_of(it, names))
}
