//! The model's own reading and writing of RESP. It shares no code with the product.

/// A command and its arguments.
pub type Words = Vec<Vec<u8>>;

/// Encodes a command as an array of bulk strings.
pub fn encode(words: &[impl AsRef<[u8]>]) -> Vec<u8> {
    array(words.iter().map(bulk))
}

pub(crate) fn bulk(value: impl AsRef<[u8]>) -> Vec<u8> {
    let value = value.as_ref();
    [format!("${}\r\n", value.len()).as_bytes(), value, b"\r\n"].concat()
}

pub(super) fn array(elements: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    let elements: Vec<_> = elements.into_iter().collect();
    [
        format!("*{}\r\n", elements.len()).into_bytes(),
        elements.concat(),
    ]
    .concat()
}

pub(super) fn line(text: &str) -> Vec<u8> {
    [text.as_bytes(), b"\r\n"].concat()
}

pub(super) fn integer(number: impl ToString) -> Vec<u8> {
    line(&format!(":{}", number.to_string()))
}

fn split_line(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = bytes.iter().position(|&byte| byte == b'\n')?;
    Some((bytes[..end].trim_ascii_end(), &bytes[end + 1..]))
}

pub(crate) fn number(text: &[u8]) -> Option<usize> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// The first request and its length, once it is whole. A malformed one has no words.
pub(super) fn parse_request(bytes: &[u8]) -> Option<(Words, usize)> {
    let (first, mut rest) = split_line(bytes)?;
    let mut words = Vec::new();
    if let Some(count) = first.strip_prefix(b"*") {
        for _ in 0..number(count).unwrap_or(0) {
            let (header, after) = split_line(rest)?;
            let size = number(header.strip_prefix(b"$")?)?;
            rest = after.get(size + 2..)?;
            words.push(after[..size].to_vec());
        }
    } else {
        // Valkey joins a quoted part to the text behind it.
        let unquoted = |word: &[u8]| word.iter().copied().filter(|&it| it != b'"').collect();
        words.extend(first.split(|&byte| byte == b' ').map(unquoted));
    }
    Some((words, bytes.len() - rest.len()))
}

/// The length of the first reply, once it is whole.
pub fn reply_length(bytes: &[u8]) -> Option<usize> {
    let (mut rest, mut missing) = (bytes, 1);
    while missing > 0 {
        let first;
        (first, rest) = split_line(rest)?;
        missing -= 1;
        match (first.first()?, number(&first[1..])) {
            (b'*' | b'>', Some(count)) => missing += count,
            (b'%', Some(count)) => missing += 2 * count,
            (b'$', Some(size)) => rest = rest.get(size + 2..)?,
            _ => {}
        }
    }
    Some(bytes.len() - rest.len())
}
