//! Reading a stream whose large values can be *spliced*: passed from one stream to another, unseen by the engine.

use std::io;

use super::Io;
use crate::driver::{Spliced, Stream};

/// One large value is usually followed by another. Only this much of that one is read, to find its length, so that the
/// rest can be spliced too.
const PEEK: usize = 1 << 10;

/// Reads one stream, and remembers whether it has just spliced, so as to keep the next read short.
#[derive(Debug, Default)]
pub(crate) struct Splicer {
    was_spliced: bool,
}

impl Splicer {
    /// Reads `from` once. `value` is a stream that has been written all that came before, and how many bytes of the current
    /// value are still to come. Both counts are zero at the end of the stream.
    #[inline]
    pub(crate) fn read(
        &mut self,
        from: Stream,
        value: Option<(Stream, usize)>,
        buffer: &mut [u8],
        io: &mut Io,
    ) -> io::Result<Spliced> {
        if let Some((to, rest)) = value {
            let spliced = io
                .streams
                .splice(from, to, rest.min(buffer.len()), buffer)?;
            self.was_spliced = spliced.sent > 0 || self.was_spliced && spliced.kept < buffer.len();
            return Ok(spliced);
        }
        let size = if self.was_spliced {
            buffer.len().min(PEEK)
        } else {
            buffer.len()
        };
        let kept = io.streams.read(from, &mut buffer[..size])?;
        // A read that fills its buffer ends the short reads, unless another splice follows.
        self.was_spliced &= kept < size;
        Ok(Spliced { sent: 0, kept })
    }
}
