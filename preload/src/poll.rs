//! `poll` and `select`. Only readability needs help, since a write that finds no room in a ring goes to the socket.

use std::ffi::{c_int, c_ulong};
use std::sync::Arc;
use std::time::Duration;

use libc::{POLLIN, POLLRDNORM, fd_set, pollfd, sigset_t};
use rustix::io::Result;

use crate::connection::Connection;
use crate::wait::{Phase, Readiness, Wait, with_timespec};
use crate::{descriptors, real};

/// The upgraded connections that a wait would read, each with its place in the program's list.
struct Rings(Vec<(usize, Arc<Connection>)>);

impl Rings {
    fn among(fds: impl Iterator<Item = (usize, c_int)>) -> Option<Self> {
        let upgraded = fds
            .filter(|&(_, fd)| descriptors::is_followed(fd))
            .filter_map(|(place, fd)| {
                // Only the kernel's events make an epoll readable.
                descriptors::epoll(fd).inspect(|epoll| real::keeping_errno(|| epoll.expose()));
                Some((
                    place,
                    descriptors::last_connection(fd).filter(|it| it.upgraded().is_some())?,
                ))
            });
        Some(Self(upgraded.collect())).filter(|it| !it.0.is_empty())
    }

    fn look(&self, phase: Phase) -> Readiness {
        let mut readiness = Readiness::default();
        for (_, connection) in &self.0 {
            readiness.is_polling |= connection.enter_phase(phase);
            readiness.is_ready |= connection.readable().is_some();
        }
        readiness
    }

    /// The places of those that have replies. One that was closed unseen is dropped.
    fn ready(&mut self) -> impl Iterator<Item = usize> {
        self.0
            .retain(|(_, it)| it.readable().is_none() || it.is_open());
        self.0
            .iter()
            .filter(|(_, it)| it.readable().is_some())
            .map(|&(place, _)| place)
    }
}

/// One `poll`. `C` makes the real call.
pub(crate) struct Poll<'a, C> {
    fds: &'a mut [pollfd],
    call: C,
    rings: Rings,
}

impl<C> Poll<'_, C> {
    /// Returns `None` if the real call will do.
    ///
    /// # Safety
    ///
    /// The arguments are valid for `ppoll`.
    pub(crate) unsafe fn new(fds: *mut pollfd, count: usize, call: C) -> Option<Self> {
        // No process may have so many descriptors, so the kernel refuses the count before it reads the list.
        (!fds.is_null() && count <= 1 << 30 && descriptors::end() > 0).then_some(())?;
        // SAFETY: The caller's promise.
        let fds = unsafe { std::slice::from_raw_parts_mut(fds, count) };
        let readers = fds
            .iter()
            .enumerate()
            .filter(|(_, it)| it.events & (POLLIN | POLLRDNORM) != 0);
        Some(Self {
            rings: Rings::among(readers.map(|(place, it)| (place, it.fd)))?,
            fds,
            call,
        })
    }
}

impl<C: Fn(*mut pollfd, Option<Duration>) -> c_int> Wait for Poll<'_, C> {
    fn look(&mut self, phase: Phase) -> Readiness {
        self.rings.look(phase)
    }

    fn call(&mut self, timeout: Option<Duration>) -> Result<Option<usize>> {
        let mut ready = real::check((self.call)(self.fds.as_mut_ptr(), timeout))?;
        for place in self.rings.ready() {
            let fd = &mut self.fds[place];
            ready += usize::from(fd.revents == 0);
            fd.revents |= fd.events & (POLLIN | POLLRDNORM);
        }
        Ok(Some(ready).filter(|&it| it > 0))
    }
}

const WORD: usize = c_ulong::BITS as usize;

pub(crate) struct Select {
    count: c_int,
    /// The sets for reading, writing and exceptions, each with a copy of what was asked.
    sets: [(*mut fd_set, Vec<c_ulong>); 3],
    mask: *const sigset_t,
    rings: Rings,
}

impl Select {
    /// Returns `None` if the real call will do.
    ///
    /// # Safety
    ///
    /// The arguments are valid for `pselect`.
    pub(crate) unsafe fn new(
        count: c_int,
        sets: [*mut fd_set; 3],
        mask: *const sigset_t,
    ) -> Option<Self> {
        // Some programs pass their limit on descriptors, which may be far more than their sets hold. The kernel reads
        // no further than its table goes, and the library no further than a standard set or its own last descriptor.
        let known = usize::try_from(count)
            .ok()?
            .min(descriptors::end().max(libc::FD_SETSIZE));
        let words = |set: *mut fd_set| match set.is_null() {
            true => &[][..],
            // SAFETY: The caller's promise. A set is an array of words, with a bit for each descriptor.
            false => unsafe {
                std::slice::from_raw_parts(set.cast::<c_ulong>(), known.div_ceil(WORD))
            },
        };
        let readers = words(sets[0])
            .iter()
            .enumerate()
            .filter(|(_, word)| **word != 0)
            .flat_map(|(at, word)| {
                (0..WORD)
                    .filter(move |bit| word >> bit & 1 == 1)
                    .map(move |bit| at * WORD + bit)
            });
        let rings = Rings::among(readers.filter(|&fd| fd < known).map(|fd| (fd, fd as c_int)))?;
        // With a longer set than has been copied, the real call can be made only once.
        (known == count as usize).then_some(())?;
        Some(Self {
            count,
            sets: sets.map(|set| (set, words(set).to_vec())),
            mask,
            rings,
        })
    }
}

impl Wait for Select {
    fn look(&mut self, phase: Phase) -> Readiness {
        self.rings.look(phase)
    }

    fn call(&mut self, timeout: Option<Duration>) -> Result<Option<usize>> {
        let [read, write, except] = self.sets.each_ref().map(|(set, asked)| {
            if !set.is_null() {
                // SAFETY: The words were copied from there.
                unsafe { set.cast::<c_ulong>().copy_from(asked.as_ptr(), asked.len()) };
            }
            *set
        });
        // SAFETY: They are the program's own arguments.
        let call =
            |timeout| unsafe { real::pselect(self.count, read, write, except, timeout, self.mask) };
        let mut ready = real::check(with_timespec(timeout, call))?;
        for fd in self.rings.ready() {
            // SAFETY: The descriptor was found in that word.
            let word = unsafe { &mut *read.cast::<c_ulong>().add(fd / WORD) };
            ready += usize::from(*word >> (fd % WORD) & 1 == 0);
            *word |= 1 << (fd % WORD);
        }
        Ok(Some(ready).filter(|&it| it > 0))
    }
}
