//! Bytes that another process, or a device, may change at any time.
//!
//! No reference to them is ever formed. They are only copied, here or by the kernel.

use std::io::IoSlice;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{mem, ptr};

use libc::iovec;
use rustix::io::{Errno, Result};

/// A run of bytes, laid out as an `iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Span<'a, const IS_WRITABLE: bool>(iovec, PhantomData<&'a [u8]>);

/// Bytes to copy from.
pub type Source<'a> = Span<'a, false>;
/// Bytes to copy to.
pub type Target<'a> = Span<'a, true>;

impl<'a, const IS_WRITABLE: bool> Span<'a, IS_WRITABLE> {
    /// # Safety
    ///
    /// The bytes must stay mapped for `'a`. A target's must be writable, and under no reference.
    pub unsafe fn from_raw(start: *const u8, length: usize) -> Self {
        let vector = iovec {
            iov_base: start.cast_mut().cast(),
            iov_len: length,
        };
        Self(vector, PhantomData)
    }

    /// How many bytes it has.
    pub fn len(self) -> usize {
        self.0.iov_len
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Its first `count` bytes, or all of them.
    pub fn take(mut self, count: usize) -> Self {
        self.0.iov_len = self.len().min(count);
        self
    }

    /// What follows its first `count` bytes.
    pub fn skip(mut self, count: usize) -> Self {
        let count = self.len().min(count);
        self.0.iov_base = self.0.iov_base.wrapping_byte_add(count);
        self.0.iov_len -= count;
        self
    }

    /// Its address and length, for a system call.
    pub fn as_iovec(self) -> iovec {
        self.0
    }

    /// The same bytes, to copy from.
    pub fn as_source(self) -> Source<'a> {
        Span(self.0, PhantomData)
    }

    /// Adds a copy to the end of `bytes`.
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        let old = bytes.len();
        bytes.resize(old + self.len(), 0);
        Target::from(&mut bytes[old..]).copy_from(self.as_source());
    }
}

impl<'a> From<&'a [u8]> for Source<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: They are borrowed for as long.
        unsafe { Self::from_raw(bytes.as_ptr(), bytes.len()) }
    }
}

impl<'a> From<&'a mut [u8]> for Target<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: They are borrowed for as long, and by nothing else.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len()) }
    }
}

impl Target<'_> {
    /// Copies as much as both have, and returns how much that is.
    pub fn copy_from(self, source: Source<'_>) -> usize {
        let count = self.len().min(source.len());
        // SAFETY: Both are mapped for that long. Whoever writes to them meanwhile only changes what is copied.
        unsafe {
            ptr::copy(
                source.0.iov_base.cast::<u8>(),
                self.0.iov_base.cast(),
                count,
            )
        };
        count
    }

    /// Reads from a socket.
    pub fn receive(self, socket: BorrowedFd<'_>) -> Result<usize> {
        // SAFETY: The kernel writes at most that many bytes, which are writable.
        counted(unsafe { libc::recv(socket.as_raw_fd(), self.0.iov_base, self.len(), 0) })
    }
}

/// The slices as sources.
pub fn sources<'a>(slices: &'a [IoSlice<'a>]) -> &'a [Source<'a>] {
    // SAFETY: Both types are laid out as an `iovec`, and the bytes are borrowed for as long.
    unsafe { std::slice::from_raw_parts(slices.as_ptr().cast(), slices.len()) }
}

/// Writes to a socket, with no `SIGPIPE`.
pub fn send(socket: BorrowedFd<'_>, sources: &[Source<'_>]) -> Result<usize> {
    let (socket, flags) = (socket.as_raw_fd(), libc::MSG_NOSIGNAL);
    // SAFETY: The kernel only reads the sources. A header of zeroes has no address and no control data.
    counted(unsafe {
        match sources {
            [source] => libc::send(socket, source.0.iov_base, source.len(), flags),
            _ => {
                let mut header: libc::msghdr = mem::zeroed();
                header.msg_iov = sources.as_ptr().cast_mut().cast();
                header.msg_iovlen = sources.len().min(libc::UIO_MAXIOV as usize) as _;
                libc::sendmsg(socket, &header, flags)
            }
        }
    })
}

fn counted(result: isize) -> Result<usize> {
    usize::try_from(result)
        .map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// How many bytes they have together.
pub fn total<const W: bool>(spans: &[Span<'_, W>]) -> usize {
    spans
        .iter()
        .fold(0, |sum, span| sum.saturating_add(span.len()))
}

/// The spans without their first `count` bytes.
pub fn skip<'a, const W: bool>(
    spans: &[Span<'a, W>],
    mut count: usize,
) -> impl Iterator<Item = Span<'a, W>> {
    spans.iter().map(move |span| {
        let rest = span.skip(count);
        count -= span.len() - rest.len();
        rest
    })
}

/// Copies until either side, or `limit`, runs out. Returns how many bytes that was.
pub fn copy<'a, 'b>(
    targets: impl IntoIterator<Item = Target<'a>>,
    sources: impl IntoIterator<Item = Source<'b>>,
    limit: usize,
) -> usize {
    let (mut targets, mut done) = (targets.into_iter(), 0);
    let mut target = Target::from(&mut [][..]);
    for source in sources {
        let mut source = source.take(limit - done);
        while !source.is_empty() {
            if target.is_empty() {
                let Some(next) = targets.next() else {
                    return done;
                };
                target = next;
            }
            let count = target.copy_from(source);
            (target, source, done) = (target.skip(count), source.skip(count), done + count);
        }
    }
    done
}
