//! Commands whose large values go between the link and the caller's memory, with no copy in between.

use bytes::Bytes;
use rdmux_protocol::resp::encode_header;

use crate::decode::decode;
use crate::exchange::Exchange;
use crate::{Command, Frame, Pipeline, Result};

/// A smaller value is copied in with its command, which costs less than a write of its own.
pub(crate) const LARGE: usize = 16 << 10;

/// Commands that each end in a value which stays the caller's.
#[derive(Debug, Default)]
pub(crate) struct Upload<'a> {
    /// The commands with each large value left empty, which is enough to tell what they do.
    outline: Vec<u8>,
    /// What is sent around the large values.
    framing: Vec<u8>,
    /// Each large value, and where in `framing` it goes.
    values: Vec<(usize, &'a [u8])>,
}

impl<'a> Upload<'a> {
    pub(crate) fn new<C: Into<Command>>(commands: impl IntoIterator<Item = (C, &'a [u8])>) -> Self {
        let mut upload = Self::default();
        for (command, value) in commands {
            let is_large = value.len() >= LARGE;
            let command = command.into().arg(if is_large { &[] } else { value });
            upload.outline.extend_from_slice(command.as_bytes());
            upload.framing.extend_from_slice(command.as_bytes());
            if is_large {
                upload
                    .framing
                    .truncate(upload.framing.len() - b"$0\r\n\r\n".len());
                encode_header(b'$', value.len(), &mut upload.framing);
                upload.values.push((upload.framing.len(), value));
                upload.framing.extend_from_slice(b"\r\n");
            }
        }
        upload
    }

    pub(crate) fn exchange(&self) -> Exchange<'_> {
        let (mut parts, mut start) = (Vec::new(), 0);
        for &(at, value) in &self.values {
            parts.extend([&self.framing[start..at], value]);
            start = at;
        }
        parts.push(&self.framing[start..]);
        Exchange::in_parts(&self.outline, parts)
    }
}

/// Splits pairs of a command and a buffer for its reply into a pipeline and a list of buffers.
pub(crate) fn split_buffers<'a, C: Into<Command>>(
    commands: impl IntoIterator<Item = (C, &'a mut [u8])>,
) -> (Pipeline, Vec<&'a mut [u8]>) {
    let mut pipeline = Pipeline::new();
    let buffers = commands.into_iter().map(|(command, buffer)| {
        pipeline.push(command);
        buffer
    });
    let buffers = buffers.collect();
    (pipeline, buffers)
}

pub(crate) fn frames(replies: Vec<Bytes>) -> Result<Vec<Frame>> {
    replies.into_iter().map(decode).collect()
}
