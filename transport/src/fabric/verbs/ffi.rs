//! C's conventions, turned into Rust's.

use std::ffi::c_int;
use std::io;
use std::net::{SocketAddr, SocketAddrV4, SocketAddrV6};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use crate::Error;

/// rdma_cm returns -1 and sets `errno`; most verbs return the error's number.
pub(super) fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Calls that make an object return null and set `errno`.
pub(super) fn created<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

pub(super) fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<(), Error> {
    rustix::fs::fcntl_setfl(fd, rustix::fs::OFlags::NONBLOCK)
        .map_err(Error::at("make an event channel non-blocking"))
}

/// Reads an IPv4 or IPv6 socket address.
///
/// # Safety
///
/// `address` must be null, or point to as many bytes as its family calls for.
pub(super) unsafe fn sockaddr(address: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: The caller's promise.
    unsafe {
        match c_int::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                let ip = u32::from_be(v4.sin_addr.s_addr).into();
                Some(SocketAddrV4::new(ip, u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Some(SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}

/// The size that an `ibv_mtu` stands for.
pub(super) fn mtu_bytes(mtu: u32) -> u32 {
    128 << mtu.min(5)
}
