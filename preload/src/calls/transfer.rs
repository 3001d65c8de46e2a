//! The calls that read and write.

use std::ffi::{c_int, c_uint, c_void};
use std::{ptr, slice};

use libc::{iovec, mmsghdr, msghdr, sockaddr, socklen_t};
use rdmux_channel::span::{self, Span};
use rustix::net::{AddressFamily, getpeername};

use crate::connection::{Connection, Receiver, Sender, borrow, note_opening};
use crate::{descriptors, host, real};

/// The program's buffers, or `None` where the kernel has an answer that needs no bytes, such as `EINVAL`.
unsafe fn spans<'a, const W: bool>(
    vectors: *const iovec,
    count: usize,
) -> Option<&'a [Span<'a, W>]> {
    (!vectors.is_null() && count <= libc::UIO_MAXIOV as usize).then_some(())?;
    // SAFETY: The program has passed that many, and a span is laid out as an `iovec`.
    let spans = unsafe { slice::from_raw_parts(vectors.cast::<Span<'a, W>>(), count) };
    let is_sound = spans
        .iter()
        .all(|it| it.is_empty() || !it.as_iovec().iov_base.is_null());
    (is_sound && (1..=i32::MAX as usize).contains(&span::total(spans))).then_some(spans)
}

fn one(buffer: *const c_void, length: usize) -> iovec {
    iovec {
        iov_base: buffer.cast_mut(),
        iov_len: length,
    }
}

/// Returns whether the library did the reading, and so must fill in what else the call gives.
#[inline]
unsafe fn receive(
    fd: c_int,
    vectors: impl FnOnce() -> (*const iovec, usize),
    flags: c_int,
    original: impl FnOnce() -> isize,
) -> (isize, bool) {
    let Some(connection) = descriptors::connection_if(fd, Connection::may_read) else {
        return (original(), false);
    };
    if flags & !Receiver::FLAGS != 0 {
        descriptors::fall_back(fd, "the program has read it with unusual flags");
        return (original(), false);
    }
    if let Some(upgraded) = connection.upgraded() {
        let (vectors, count) = vectors();
        // SAFETY: They are the program's arguments.
        if let Some(targets) = unsafe { spans(vectors, count) } {
            let job = || {
                connection
                    .receiver
                    .receive(upgraded, targets, flags, original)
            };
            return (real::report(job), true);
        }
        // Even a `recv` of no bytes tells whether any have come.
        real::keeping_errno(|| connection.receiver.leave_to_kernel(upgraded));
    }
    let result = original();
    if connection
        .receiver
        .count(real::check(result), flags)
        .is_ok_and(|count| count > 0)
    {
        real::uncancelled(|| descriptors::offer(&connection));
    }
    (result, false)
}

/// Gives the sender's address as the kernel does: a Unix socket's with its bytes, and none for TCP.
unsafe fn give_address(fd: c_int, count: isize, address: *mut c_void, size: *mut socklen_t) {
    if count < 0 || address.is_null() || size.is_null() {
        return;
    }
    let peer = host::may_tend()
        .then(|| getpeername(borrow(fd)).ok()?)
        .flatten();
    let peer = peer.filter(|it| it.address_family() == AddressFamily::UNIX && count > 0);
    // SAFETY: The program has made room for `*size` bytes.
    unsafe {
        let room = size.replace(peer.as_ref().map_or(0, |it| it.addr_len()));
        peer.inspect(|it| address.copy_from(it.as_ptr().cast(), room.min(it.addr_len()) as usize));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn read(fd: c_int, buffer: *mut c_void, length: usize) -> isize {
    let vector = one(buffer, length);
    // SAFETY: The program's own call.
    unsafe { receive(fd, || (&vector, 1), 0, || real::read(fd, buffer, length)).0 }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn readv(fd: c_int, vectors: *const iovec, count: c_int) -> isize {
    // SAFETY: The program's own call.
    unsafe {
        receive(
            fd,
            || (vectors, count as usize),
            0,
            || real::readv(fd, vectors, count),
        )
        .0
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn recv(fd: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize {
    let vector = one(buffer, length);
    // SAFETY: The program's own call.
    unsafe {
        receive(
            fd,
            || (&vector, 1),
            flags,
            || real::recv(fd, buffer, length, flags),
        )
        .0
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn recvfrom(
    fd: c_int,
    buffer: *mut c_void,
    length: usize,
    flags: c_int,
    from: *mut sockaddr,
    size: *mut socklen_t,
) -> isize {
    let vector = one(buffer, length);
    // SAFETY: The program's own call.
    unsafe {
        let original = || real::recvfrom(fd, buffer, length, flags, from, size);
        let (count, is_ours) = receive(fd, || (&vector, 1), flags, original);
        if is_ours {
            give_address(fd, count, from.cast(), size);
        }
        count
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: The program's own call. If it succeeded, the header is not null.
    unsafe {
        let (count, is_ours) = receive(
            fd,
            || vectors_of(message),
            flags,
            || real::recvmsg(fd, message, flags),
        );
        if is_ours && count >= 0 {
            give_address(
                fd,
                count,
                (*message).msg_name,
                &raw mut (*message).msg_namelen,
            );
            ((*message).msg_controllen, (*message).msg_flags) = (0, flags & libc::MSG_CMSG_CLOEXEC);
        } else if count >= 0 && (*message).msg_controllen > 0 {
            // Descriptors may have come with it.
            note_opening();
        }
        count
    }
}

unsafe fn vectors_of(message: *const msghdr) -> (*const iovec, usize) {
    // SAFETY: It is the program's header.
    unsafe { message.as_ref() }.map_or((ptr::null(), 0), |it| {
        (it.msg_iov.cast_const(), it.msg_iovlen as _)
    })
}

/// Defines the forms that `_FORTIFY_SOURCE` calls, which are also given the size of the buffer.
macro_rules! fortified {
    ($($name:ident => $plain:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(fd: c_int, buffer: *mut c_void, length: usize, room: usize, $($argument: $type),*) -> isize {
            // SAFETY: The program's own call.
            unsafe {
                if length > room {
                    real::__chk_fail();
                }
                $plain(fd, buffer, length, $($argument),*)
            }
        }
    )*};
}

fortified! {
    __read_chk => read();
    __recv_chk => recv(flags: c_int);
    __recvfrom_chk => recvfrom(flags: c_int, from: *mut sockaddr, size: *mut socklen_t);
}

#[inline]
unsafe fn transmit(
    fd: c_int,
    vectors: impl FnOnce() -> (*const iovec, usize),
    flags: c_int,
    original: impl FnOnce() -> isize,
) -> isize {
    let Some(connection) = descriptors::last_connection(fd) else {
        return original();
    };
    if flags & !Sender::FLAGS != 0 {
        descriptors::fall_back(fd, "the program has written to it with unusual flags");
        return original();
    }
    let sources = connection.upgraded().and_then(|_| {
        let (vectors, count) = vectors();
        // SAFETY: They are the program's arguments.
        unsafe { spans(vectors, count) }
    });
    real::report(|| {
        connection
            .sender
            .send(&connection, sources, flags, original)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(fd: c_int, buffer: *const c_void, length: usize) -> isize {
    let vector = one(buffer, length);
    // SAFETY: The program's own call.
    unsafe { transmit(fd, || (&vector, 1), 0, || real::write(fd, buffer, length)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn writev(fd: c_int, vectors: *const iovec, count: c_int) -> isize {
    // SAFETY: The program's own call.
    unsafe {
        transmit(
            fd,
            || (vectors, count as usize),
            0,
            || real::writev(fd, vectors, count),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn send(fd: c_int, buffer: *const c_void, length: usize, flags: c_int) -> isize {
    let vector = one(buffer, length);
    // SAFETY: The program's own call.
    unsafe {
        transmit(
            fd,
            || (&vector, 1),
            flags,
            || real::send(fd, buffer, length, flags),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendto(
    fd: c_int,
    buffer: *const c_void,
    length: usize,
    flags: c_int,
    to: *const sockaddr,
    size: socklen_t,
) -> isize {
    // What an address means is for the kernel to say.
    let vector = one(buffer, length);
    let vectors = || (ptr::from_ref(&vector), usize::from(to.is_null()));
    // SAFETY: The program's own call.
    unsafe {
        transmit(fd, vectors, flags, || {
            real::sendto(fd, buffer, length, flags, to, size)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    // SAFETY: The program's own call.
    unsafe {
        let has_extras =
            |it: &msghdr| it.msg_controllen != 0 || it.msg_namelen != 0 && !it.msg_name.is_null();
        let vectors = || {
            if message.as_ref().is_some_and(has_extras) {
                (ptr::null(), 0)
            } else {
                vectors_of(message)
            }
        };
        let result = transmit(fd, vectors, flags, || real::sendmsg(fd, message, flags));
        if result >= 0 {
            fall_back_for_passed(message);
        }
        result
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
) -> c_int {
    descriptors::fall_back(fd, "the program has called sendmmsg");
    // SAFETY: The program's own call. The kernel has taken the first `sent` of the messages.
    unsafe {
        let sent = real::sendmmsg(fd, messages, count, flags);
        for at in 0..sent {
            fall_back_for_passed(&raw const (*messages.add(at as usize)).msg_hdr);
        }
        sent
    }
}

/// The kernel has taken the message, so its control data is well formed.
unsafe fn fall_back_for_passed(message: *const msghdr) {
    // SAFETY: As above. These are the macros of cmsg(3).
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(message);
        while let Some(header) = next.as_ref() {
            if (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let size = header.cmsg_len.saturating_sub(libc::CMSG_LEN(0) as _);
                for at in 0..size / size_of::<c_int>() {
                    let fd = libc::CMSG_DATA(header)
                        .cast::<c_int>()
                        .add(at)
                        .read_unaligned();
                    descriptors::fall_back(fd, "the program has passed the descriptor on");
                }
            }
            next = libc::CMSG_NXTHDR(message, header);
        }
    }
}
