//! Socket addresses in C's form.

use std::ffi::{CStr, c_char, c_int};
use std::net::{SocketAddr, ToSocketAddrs};
use std::{mem, ptr};

use rdma_sys::{ibv_qp_type, rdma_addrinfo, rdma_port_space};
use rustix::io::{Errno, Result};
use rustix::net::SocketAddrAny;
use rustix::net::addr::SocketAddrArg;

use super::status;

const RAI_PASSIVE: c_int = 1;

/// # Safety
///
/// `address` must point to as many bytes as its family calls for.
pub(super) unsafe fn read(address: *const libc::sockaddr) -> Result<SocketAddr> {
    // SAFETY: The caller's promise.
    unsafe {
        let length = match c_int::from((*address).sa_family) {
            libc::AF_INET => size_of::<libc::sockaddr_in>(),
            libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
            _ => return Err(Errno::AFNOSUPPORT),
        };
        SocketAddrAny::read(address.cast(), length as u32).try_into()
    }
}

pub(super) fn storage(address: Option<SocketAddr>) -> libc::sockaddr_storage {
    // SAFETY: Zeros are an address of no family, and the storage has room for any other.
    unsafe {
        let mut storage: libc::sockaddr_storage = mem::zeroed();
        if let Some(any) = address.as_ref().map(SocketAddr::as_any) {
            let target = (&raw mut storage).cast::<u8>();
            ptr::copy_nonoverlapping(any.as_ptr().cast(), target, any.addr_len() as usize);
        }
        storage
    }
}

#[repr(C)]
struct Answer {
    info: rdma_addrinfo,
    address: libc::sockaddr_storage,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    out: *mut *mut rdma_addrinfo,
) -> c_int {
    let text = |text: *const c_char| {
        // SAFETY: The contract.
        (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
    };
    let port = text(service).map_or(Some(0), |service| service.parse::<u16>().ok());
    let host = text(node).unwrap_or("0.0.0.0".into());
    let Some(address) = port.and_then(|port| (&*host, port).to_socket_addrs().ok()?.next()) else {
        return status(Err(Errno::ADDRNOTAVAIL));
    };
    // SAFETY: Zeros are a valid answer, the box is ours, and the contract covers `out`.
    unsafe {
        let answer = Box::into_raw(Box::new(mem::zeroed::<Answer>()));
        (*answer).address = storage(Some(address));
        let place = (
            (&raw mut (*answer).address).cast(),
            address.as_any().addr_len(),
        );
        let info = &mut (*answer).info;
        info.ai_flags = hints.map_or(0, |hints| hints.ai_flags);
        info.ai_family = (*answer).address.ss_family.into();
        info.ai_qp_type = ibv_qp_type::IBV_QPT_RC as c_int;
        info.ai_port_space = rdma_port_space::RDMA_PS_TCP as c_int;
        match info.ai_flags & RAI_PASSIVE {
            0 => (info.ai_dst_addr, info.ai_dst_len) = place,
            _ => (info.ai_src_addr, info.ai_src_len) = place,
        }
        out.write(answer.cast());
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_freeaddrinfo(_answer: Option<Box<Answer>>) {}
