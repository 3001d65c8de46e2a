//! Which descriptors the library follows, as the program opens, copies and closes them, and forks.

use std::ffi::{c_int, c_void};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use crate::connection::Connection;
use crate::epoll::Epoll;
use crate::host;
use crate::real::keeping_errno;
use crate::spin::retry_briefly;
use crate::table::Table;

static CONNECTIONS: Table<Followed> = Table::new();
static EPOLLS: Table<Owned<Epoll>> = Table::new();

/// The process that this memory belongs to. A child of `vfork` shares the memory, and has descriptors of its own.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// A value, and the process that made it. A forked child leaves its parent's values alone, since
/// their locks may have been held at the fork.
struct Owned<T> {
    process: u32,
    value: Arc<T>,
}

struct Followed {
    connection: Owned<Connection>,
    /// The epoll that it was first added to.
    epoll: OnceLock<Arc<Epoll>>,
}

impl<T> Owned<T> {
    fn new(value: Arc<T>) -> Self {
        Self {
            process: PROCESS.load(Ordering::Relaxed),
            value,
        }
    }

    fn get(&self) -> Option<&Arc<T>> {
        (self.process == PROCESS.load(Ordering::Relaxed)).then_some(&self.value)
    }
}

pub(crate) fn start() {
    extern "C" fn prepare() {
        keeping_errno(|| {
            (0..EPOLLS.end())
                .filter_map(epoll)
                .for_each(|it| it.expose());
            // The child could not learn of an upgrade that came later.
            (0..CONNECTIONS.end())
                .filter_map(|fd| CONNECTIONS.get(fd))
                .for_each(|it| {
                    it.connection
                        .value
                        .skip_upgrade("the program forked before the first reply")
                });
        });
    }
    extern "C" fn note_process() {
        let process = host::may_tend().then(std::process::id);
        PROCESS.store(process.unwrap_or(0), Ordering::Relaxed);
    }
    unsafe extern "C" {
        /// What glibc's `pthread_atfork` calls. That one is not in every release of its shared library.
        fn __register_atfork(
            prepare: extern "C" fn(),
            parent: Option<extern "C" fn()>,
            child: extern "C" fn(),
            library: *const c_void,
        ) -> c_int;
    }
    PROCESS.store(std::process::id(), Ordering::Relaxed);
    // SAFETY: The handlers live as long as the process, and the child's only sets an atomic.
    unsafe { __register_atfork(prepare, None, note_process, std::ptr::null()) };
}

#[inline]
pub(crate) fn is_followed(fd: c_int) -> bool {
    CONNECTIONS.has(fd) || EPOLLS.has(fd)
}

/// Every descriptor that has been followed is below this.
pub(crate) fn end() -> usize {
    CONNECTIONS.end().max(EPOLLS.end()) as usize
}

pub(crate) fn is_vfork_child() -> bool {
    host::may_tend() && std::process::id() != PROCESS.load(Ordering::Relaxed)
}

/// The connection that had this descriptor when the library last looked.
#[inline]
pub(crate) fn last_connection(fd: c_int) -> Option<Arc<Connection>> {
    CONNECTIONS.with(fd, |followed| {
        let live = followed.connection.get().filter(|it| !it.is_finished());
        if live.is_none() {
            keeping_errno(|| {
                let connection = &followed.connection.value;
                if connection.is_open() {
                    connection.end("a forked child has used it");
                }
                remove(fd, followed);
            });
        }
        live.cloned()
    })
}

/// The connection that has this descriptor.
#[inline]
pub(crate) fn connection(fd: c_int) -> Option<Arc<Connection>> {
    connection_if(fd, Connection::is_open)
}

/// The same, by another test of whether it is open.
#[inline]
pub(crate) fn connection_if(
    fd: c_int,
    is_open: fn(&Connection) -> bool,
) -> Option<Arc<Connection>> {
    let connection = last_connection(fd)?;
    if is_open(&connection) {
        return Some(connection);
    }
    forget(fd);
    None
}

#[inline]
pub(crate) fn epoll(fd: c_int) -> Option<Arc<Epoll>> {
    EPOLLS.with(fd, |it| it.get().cloned())
}

/// Follows a socket that is connecting. A program may call `connect` again, to learn how that went.
pub(crate) fn add_connection(fd: c_int, is_tcp: bool) {
    if host::may_follow()
        && connection(fd).is_none()
        && let Some(connection) = Connection::new(fd, is_tcp)
        && !is_vfork_child()
    {
        forget(fd);
        let followed = Followed {
            connection: Owned::new(Arc::new(connection)),
            epoll: OnceLock::new(),
        };
        CONNECTIONS.insert(fd, Arc::new(followed));
    }
}

pub(crate) fn add_epoll(fd: c_int, epoll: impl FnOnce() -> Arc<Epoll>) {
    if host::may_follow() && !is_vfork_child() {
        forget(fd);
        EPOLLS.insert(fd, Arc::new(Owned::new(epoll())));
    }
}

/// Makes the offer for a connection whose first bytes have come.
pub(crate) fn offer(connection: &Connection) {
    connection.offer();
    if last_connection(connection.fd()).is_some()
        && let Some(followed) = CONNECTIONS.get(connection.fd())
        && let Some(epoll) = followed.epoll.get()
    {
        epoll.look_again(connection.fd());
    }
}

/// Whether `epoll` may look at this connection's ring. Only one ever does.
pub(crate) fn claim(connection: &Connection, epoll: &Arc<Epoll>) -> bool {
    let is_first = |it: &Arc<Followed>| {
        Arc::ptr_eq(it.epoll.get_or_init(|| Arc::clone(epoll)), epoll).then_some(())
    };
    CONNECTIONS.with(connection.fd(), is_first).is_some()
}

/// Leaves a descriptor to the kernel, because it is about to be used in a way that the library
/// cannot follow. A connection goes back to its socket.
#[inline]
pub(crate) fn fall_back(fd: c_int, reason: &str) {
    if is_followed(fd) {
        keeping_errno(|| {
            if let Some(connection) = connection(fd) {
                connection.end(reason);
            }
            if let Some(epoll) = epoll(fd) {
                epoll.expose();
            }
        });
    }
}

/// Leaves every descriptor to the kernel. Returns whether any was followed.
///
/// If rdmux has stalled, a connection may be left with replies in its ring. Reading those takes no system call.
pub(crate) fn leave_all(reason: &str) -> bool {
    let all = || among(0..=u32::MAX);
    let was_busy = all().next().is_some();
    for fd in all() {
        // Another thread may be the last to let go of it, and must not then unmap its segment.
        std::mem::forget(CONNECTIONS.get(fd));
        fall_back(fd, reason);
    }
    retry_briefly(|| (all().filter_map(last_connection).count() == 0).then_some(()));
    all().filter(|&fd| EPOLLS.has(fd)).for_each(forget);
    was_busy
}

/// Call before a call that will close `fd` if it succeeds. Registrations in an epoll can be
/// restored only while the descriptor is open.
pub(crate) fn prepare_to_close(fd: c_int) {
    if !is_vfork_child() {
        epoll(fd).inspect(|it| it.handle_close(fd));
        if let Some(followed) = CONNECTIONS.get(fd) {
            drop_watch(&followed);
        }
    }
}

/// Drops what is known of a descriptor that is about to be closed, or has been.
#[inline]
pub(crate) fn forget(fd: c_int) {
    if is_followed(fd) && !is_vfork_child() {
        keeping_errno(|| {
            if let Some(followed) = CONNECTIONS.get(fd) {
                remove(fd, &followed);
            }
            if let Some(entry) = EPOLLS.get(fd) {
                entry.get().inspect(|epoll| epoll.handle_close(fd));
                EPOLLS.remove(fd, &entry);
            }
        });
    }
}

/// The followed descriptors in a range.
pub(crate) fn among(range: RangeInclusive<u32>) -> impl Iterator<Item = c_int> {
    (0..end() as c_int).filter(move |&fd| range.contains(&fd.cast_unsigned()) && is_followed(fd))
}

fn remove(fd: c_int, followed: &Arc<Followed>) {
    drop_watch(followed);
    // A forked child that has given up the descriptor must not keep a way into its parent's connection.
    if followed.connection.get().is_none() && host::may_tend() {
        followed
            .connection
            .value
            .upgraded()
            .inspect(|it| it.segment.detach());
    }
    CONNECTIONS.remove(fd, followed);
}

fn drop_watch(followed: &Followed) {
    if let (Some(connection), Some(epoll)) = (followed.connection.get(), followed.epoll.get()) {
        epoll.drop_watch(connection);
    }
}
