//! Looking into the replies that the client library has decoded.

use rdmux_client::{Frame, Resp3Frame};

/// The elements of an array, and of anything else none.
pub(super) fn items(frame: Option<&Frame>) -> &[Frame] {
    match frame {
        Some(Frame::Array { data, .. }) => data,
        _ => &[],
    }
}

/// A value of a map, which RESP2 gives as its keys and values in turn.
pub(crate) fn field<'a>(map: Option<&'a Frame>, name: &str) -> Option<&'a Frame> {
    let mut pairs = items(map).chunks_exact(2);
    pairs
        .find(|pair| pair[0].as_str() == Some(name))
        .map(|pair| &pair[1])
}
