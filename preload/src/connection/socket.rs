//! What the kernel knows of a connection's socket.

use std::ffi::c_int;
use std::mem;

use libc::{IPPROTO_TCP, SOL_SOCKET};

use crate::real;

/// The options that change what a read gives or when it can be made, each with its level and its usual value.
pub(crate) const READ_OPTIONS: [(c_int, c_int, c_int); 7] = [
    (SOL_SOCKET, libc::SO_RCVLOWAT, 1),
    (SOL_SOCKET, libc::SO_PEEK_OFF, -1),
    (SOL_SOCKET, libc::SO_PASSCRED, 0),
    (SOL_SOCKET, libc::SO_TIMESTAMP, 0),
    (SOL_SOCKET, libc::SO_TIMESTAMPNS, 0),
    (SOL_SOCKET, libc::SO_TIMESTAMPING, 0),
    (IPPROTO_TCP, libc::TCP_INQ, 0),
];

pub(crate) const UNUSUAL_OPTION: &str =
    "the program has set an option that changes its reads, such as SO_RCVLOWAT";

/// Returns how many bytes of `value` the kernel has filled.
fn option<T>(fd: c_int, level: c_int, name: c_int, value: &mut T) -> Option<usize> {
    let mut size = size_of::<T>() as libc::socklen_t;
    // SAFETY: The kernel writes at most `size` bytes, and each caller's type is all integers.
    let result = unsafe { libc::getsockopt(fd, level, name, (&raw mut *value).cast(), &mut size) };
    (result == 0).then_some(size as usize)
}

pub(crate) fn is_read_option(level: c_int, name: c_int) -> bool {
    READ_OPTIONS.iter().any(|it| (it.0, it.1) == (level, name))
}

pub(crate) fn has_unusual_option(fd: c_int) -> bool {
    READ_OPTIONS.iter().any(|&(level, name, usual)| {
        let mut value = usual;
        option(fd, level, name, &mut value);
        value != usual
    })
}

/// How many bytes have ever been written to a TCP socket. Linux says so from 4.19.
pub(super) fn tcp_bytes_written(fd: c_int) -> Option<u64> {
    // SAFETY: It is all integers.
    let mut info: libc::tcp_info = unsafe { mem::zeroed() };
    let size = option(fd, IPPROTO_TCP, libc::TCP_INFO, &mut info)?;
    let sent = info.tcpi_bytes_sent.wrapping_sub(info.tcpi_bytes_retrans);
    (size > mem::offset_of!(libc::tcp_info, tcpi_bytes_retrans))
        .then(|| sent + u64::from(info.tcpi_notsent_bytes))
}

/// Whether the peer of a Unix socket has read all that was written.
pub(super) fn is_all_read(fd: c_int) -> bool {
    let mut unread: c_int = -1;
    // SAFETY: The kernel writes one integer, and none if it fails.
    unsafe { real::ioctl(fd, libc::TIOCOUTQ as _, (&raw mut unread).cast()) };
    unread == 0
}
