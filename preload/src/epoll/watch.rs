//! One connection's place in an epoll.

use std::ffi::c_int;
use std::sync::Arc;

use libc::{EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};

use crate::connection::Connection;
use crate::real;
use crate::wait::Phase;

const READ: u32 = (libc::EPOLLIN | libc::EPOLLRDNORM) as u32;
const WRITE: u32 = (libc::EPOLLOUT | libc::EPOLLWRNORM) as u32;
const ALWAYS: u32 = (libc::EPOLLERR | libc::EPOLLHUP) as u32;
const EDGE: u32 = libc::EPOLLET as u32;

/// What a level-triggered registration may ask for.
const LEVEL: u32 = READ | WRITE | ALWAYS | (libc::EPOLLPRI | libc::EPOLLRDHUP) as u32;

/// The high half of a tag. It is no pointer on any machine, and no likely number.
const TAG: u64 = 0xb7d4_93e1 << 32;

/// The descriptor that an event's data names, if that is a tag.
pub(super) fn tagged(event: &epoll_event) -> Option<c_int> {
    (event.u64 >> 32 << 32 == TAG).then_some(event.u64 as c_int)
}

/// Whether a ring can stand in for the socket. A one-shot registration would have to be disarmed in the kernel.
pub(super) fn is_supported(event: &epoll_event) -> bool {
    event.events & !(LEVEL | EDGE) == 0
}

/// While a wait looks at a connection's ring, the kernel's registration is *tagged*: its data names the descriptor, so
/// that the kernel's event and the ring's can be given to the program as one. A tagged registration follows the program's
/// lazily, since some programs change theirs four times for each request.
#[derive(Default)]
pub(super) struct Watch {
    /// `None` once the registration has been left to the kernel. A thread that is already in
    /// `epoll_wait` may still return with a tagged event.
    connection: Option<Arc<Connection>>,
    /// The program's registration.
    wanted: Option<epoll_event>,
    /// The events of the kernel's registration, if that is tagged.
    tagged: Option<u32>,
    /// Where the ring's bytes ended at the last edge-triggered event.
    reported: Option<(usize, usize)>,
}

impl Watch {
    pub(super) fn new(connection: Option<Arc<Connection>>, wanted: Option<epoll_event>) -> Self {
        Self {
            connection,
            wanted,
            ..Self::default()
        }
    }

    pub(super) fn connection(&self) -> Option<&Arc<Connection>> {
        self.connection.as_ref()
    }

    fn is_open(&self) -> bool {
        self.connection()
            .is_some_and(|it| it.identity.is_trusted() || it.is_open())
    }

    fn tail(&self) -> Option<(usize, usize)> {
        self.connection()?.readable().map(|state| state.tail())
    }

    fn events(&self) -> u32 {
        self.wanted.map_or(0, |it| it.events)
    }

    /// Returns whether a reply may come by the ring.
    pub(super) fn enter_phase(&self, phase: Phase) -> bool {
        self.tagged.is_some()
            && self.events() & READ != 0
            && self.connection().is_some_and(|it| it.enter_phase(phase))
    }

    /// Takes a valid change of a level-triggered registration, with no system call where the kernel's already covers it.
    /// Returns false if the real call must be made.
    pub(super) fn defer(
        &mut self,
        epoll: c_int,
        operation: c_int,
        event: Option<epoll_event>,
    ) -> bool {
        let is_valid = match (operation, self.wanted, event) {
            // The descriptor may be a new one, whose predecessor was closed unseen.
            (libc::EPOLL_CTL_ADD, None, Some(new)) => new.events & !LEVEL == 0 && self.is_open(),
            (EPOLL_CTL_MOD, Some(_), Some(new)) => new.events & !LEVEL == 0,
            (EPOLL_CTL_DEL, Some(_), _) => true,
            _ => false,
        };
        let may_defer = is_valid && self.tagged.is_some_and(|events| events & EDGE == 0);
        if may_defer {
            self.wanted = event;
            self.cover(epoll);
        }
        may_defer
    }

    /// Tags the kernel's registration, and has it cover at least the events that the library cannot
    /// report itself.
    pub(super) fn cover(&mut self, epoll: c_int) {
        self.cover_only(epoll, self.events() & !self.writable());
    }

    /// As `cover`, but for every event that the program wants. A wait that may sleep needs that,
    /// since the socket's room can change meanwhile.
    pub(super) fn cover_all(&mut self, epoll: c_int) {
        self.cover_only(epoll, self.events());
    }

    fn cover_only(&mut self, epoll: c_int, needed: u32) {
        let is_covered = self.tagged.is_some_and(|events| needed & !events == 0);
        if !is_covered
            && self.wanted.is_some()
            && self.connection().is_some_and(|it| it.upgraded().is_some())
        {
            self.tag(epoll, needed | self.tagged.unwrap_or(0));
        }
    }

    fn tag(&mut self, epoll: c_int, events: u32) {
        let event = |fd: c_int| epoll_event {
            events,
            u64: TAG | u64::from(fd.cast_unsigned()),
        };
        if self.control(epoll, EPOLL_CTL_MOD, event) {
            self.tagged = Some(events);
        } else {
            // It has been removed by a call that the library did not see.
            (self.wanted, self.tagged) = (None, None);
        }
    }

    /// Makes the kernel's registration the program's own again.
    pub(super) fn restore(&mut self, epoll: c_int) {
        if self.tagged.take().is_some() {
            let operation = if self.wanted.is_some() {
                EPOLL_CTL_MOD
            } else {
                EPOLL_CTL_DEL
            };
            self.control(epoll, operation, |_| {
                self.wanted.unwrap_or(epoll_event { events: 0, u64: 0 })
            });
        }
    }

    /// Leaves it to the kernel for good.
    pub(super) fn retire(&mut self, epoll: c_int) {
        self.restore(epoll);
        self.connection = None;
    }

    fn control(
        &self,
        epoll: c_int,
        operation: c_int,
        event: impl Fn(c_int) -> epoll_event,
    ) -> bool {
        let fd = self
            .connection()
            .filter(|it| it.is_open())
            .map(|it| it.fd());
        // SAFETY: The kernel only reads the event.
        fd.is_some_and(|fd| unsafe { real::epoll_ctl(epoll, operation, fd, &mut event(fd)) } == 0)
    }

    fn writable(&self) -> u32 {
        let is_drained = |it: &Arc<Connection>| {
            it.upgraded()
                .is_some_and(|upgraded| it.sender.is_drained(upgraded))
        };
        let asked = if self.events() & EDGE == 0 {
            self.events() & WRITE
        } else {
            0
        };
        if asked != 0 && self.connection().is_some_and(is_drained) {
            asked
        } else {
            0
        }
    }

    /// The events that the library knows of without the kernel.
    pub(super) fn pending(&self) -> u32 {
        let is_news = |tail| self.events() & EDGE == 0 || self.reported != Some(tail);
        let is_readable = self.tail().is_some_and(is_news);
        self.tagged.map_or(0, |_| {
            self.writable() | if is_readable { self.events() & READ } else { 0 }
        })
    }

    /// The event for the program, given those that the kernel has reported.
    pub(super) fn event(&mut self, epoll: c_int, from_kernel: u32) -> Option<epoll_event> {
        let allowed = self.wanted.map_or(0, |it| it.events | ALWAYS);
        let tail = self.tail();
        let mut events = from_kernel & allowed | self.pending();
        if from_kernel != 0 && tail.is_some() {
            events |= self.events() & READ;
        }
        match (from_kernel & !allowed, self.wanted) {
            (0, _) => {}
            _ if self.tagged.is_none() => {}
            (_, None) => self.restore(epoll),
            (_, Some(wanted)) => self.tag(epoll, wanted.events),
        }
        let event = self.wanted.filter(|_| events != 0)?;
        let is_open = self.connection().is_some_and(|it| it.identity.report());
        if from_kernel == 0 && !is_open {
            *self = Self::default();
            return None;
        }
        self.reported = tail;
        Some(epoll_event { events, ..event })
    }
}
