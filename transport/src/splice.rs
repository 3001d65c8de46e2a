//! Moving bytes from one socket to another by their pages, with no copy.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::pipe::{self, PipeFlags, SpliceFlags};

use crate::socket::Socket;

/// The most that one splice moves. The system may allow less.
const CAPACITY: usize = 512 << 10;

/// Where the bytes of a [`Stream::pass_to`](crate::Stream::pass_to) went. Both counts are zero at the
/// end of the stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Passed {
    /// How many the sink took.
    pub sent: usize,
    /// How many, after those, are at the start of the buffer.
    pub kept: usize,
}

/// The kernel splices only to and from a pipe. This one is empty between calls.
#[derive(Debug)]
pub(crate) struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl Pipe {
    pub(crate) fn open() -> Option<Self> {
        let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        // A smaller pipe only takes more calls.
        let _ = pipe::fcntl_setpipe_size(&writer, CAPACITY);
        Some(Self { reader, writer })
    }

    /// Splices up to `buffer`'s length from `source` to `sink`, and puts what the sink does not
    /// take in `buffer`. Returns `None`, and has taken nothing, if the caller must do an ordinary
    /// read to learn whether the source is empty, has ended, or cannot be spliced.
    pub(crate) fn pass(
        &self,
        source: &mut Socket,
        sink: &mut Socket,
        buffer: &mut [u8],
    ) -> io::Result<Option<Passed>> {
        let (flags, limit) = (SpliceFlags::NONBLOCK, buffer.len());
        // A short count does not show that the socket is empty, since the pipe may have run out of
        // slots.
        let count = match pipe::splice(source.as_fd(), None, &self.writer, None, limit, flags) {
            // The last three are how a sandbox refuses the call.
            Ok(0) | Err(Errno::AGAIN | Errno::INVAL | Errno::NOSYS | Errno::PERM) => {
                return Ok(None);
            }
            Ok(count) => count,
            Err(error) => return Err(source.fail(error)),
        };
        // The sink's error is ignored here, since its owner's next write will meet it.
        let flags = flags | SpliceFlags::MORE;
        let sent = pipe::splice(&self.reader, None, &*sink, None, count, flags).unwrap_or(0);
        let kept = count - sent;
        source.count(count, 0);
        sink.count(0, sent);
        if kept > 0 && rustix::io::read(&self.reader, &mut buffer[..kept])? != kept {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(Some(Passed { sent, kept }))
    }
}
