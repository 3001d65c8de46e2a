//! An epoll's upgraded connections. A registration that the library has not seen gets its replies by the socket.

mod watch;

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use libc::epoll_event;
use rustix::io::Result;

use crate::connection::Connection;
use crate::real;
use crate::wait::{Phase, Readiness, Wait};
use watch::Watch;

/// After this many waits with nothing in its ring, or eight sleeps, a connection goes back to being woken through its socket, so that
/// a wait's cost follows the number of busy connections.
const IDLE_WAITS: u32 = 256;

#[derive(Default)]
pub(crate) struct Epoll {
    state: Mutex<State>,
    /// Something other than the library's own waits may see the kernel's events, so none is tagged again.
    is_exposed: AtomicBool,
}

#[derive(Default)]
struct State {
    /// The descriptor that it was last waited on by, once a wait has been seen that may sleep.
    fd: Option<c_int>,
    /// By descriptor.
    entries: Vec<Entry>,
    /// The descriptors whose rings are looked at, in the order in which they are next reported.
    awake: VecDeque<usize>,
    /// How many threads are asleep in the kernel, where no deferred change would reach them.
    sleepers: usize,
    /// Counts the real calls.
    round: u64,
    /// The kernel's events filled the program's list last time, so the rings' go first next time.
    was_list_full: bool,
}

#[derive(Default)]
struct Entry {
    watch: Watch,
    /// How many waits have found nothing, if it is awake.
    idle_waits: Option<u32>,
    /// The last round in which the kernel reported it.
    round: u64,
}

impl Epoll {
    /// Runs `job` with the state locked. Returns `None` in a signal handler that has interrupted
    /// another such job, where locking would deadlock.
    fn with<T>(&self, job: impl FnOnce(&mut State) -> T) -> Option<T> {
        thread_local! {
            static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
        }
        (!IS_INSIDE.replace(true)).then_some(())?;
        let result = self.state.lock().ok().map(|mut state| job(&mut state));
        IS_INSIDE.set(false);
        result
    }

    /// Does an `epoll_ctl` on a connection.
    pub(crate) fn control(
        &self,
        epoll: c_int,
        operation: c_int,
        connection: Arc<Connection>,
        event: Option<epoll_event>,
        original: impl Fn() -> c_int,
    ) -> Result<usize> {
        let (fd, is_exposed) = (connection.fd(), self.is_exposed.load(Ordering::Relaxed));
        let result = self.with(|state| {
            if let Some(entry) = state.entries.get_mut(fd as usize) {
                if state.sleepers == 0 && entry.watch.defer(epoll, operation, event) {
                    state.wake(fd);
                    return Ok(0);
                }
                entry.watch.restore(epoll);
            }
            state.wake(fd);
            real::check(original())?;
            let is_supported = event.as_ref().is_none_or(watch::is_supported) && !is_exposed;
            if !is_supported {
                connection.receiver.never_promise(connection.upgraded());
            }
            state
                .entries
                .resize_with(state.entries.len().max(fd as usize + 1), Entry::default);
            state.entries[fd as usize].watch =
                Watch::new(is_supported.then_some(connection), event);
            state.wake(fd);
            Ok(0)
        });
        result.unwrap_or_else(|| real::check(original()))
    }

    /// Has the next wait look at a connection, which has just been upgraded.
    pub(crate) fn look_again(&self, fd: c_int) {
        self.with(|state| state.wake(fd));
    }

    /// Leaves a connection's registration to the kernel.
    pub(crate) fn drop_watch(&self, connection: &Arc<Connection>) {
        self.with(|state| {
            let is_same = |it: &&mut Entry| {
                it.watch
                    .connection()
                    .is_some_and(|it| Arc::ptr_eq(it, connection))
            };
            if let Some(entry) = state
                .entries
                .get_mut(connection.fd() as usize)
                .filter(is_same)
            {
                entry.watch.retire(state.fd.unwrap_or(-1));
            }
        });
    }

    /// Leaves every registration to the kernel, for good.
    pub(crate) fn expose(&self) {
        if !self.is_exposed.swap(true, Ordering::Relaxed) {
            self.with(|state| {
                state.restore_all();
                for connection in state.entries.iter().filter_map(|it| it.watch.connection()) {
                    connection.receiver.never_promise(connection.upgraded());
                }
            });
        }
    }

    /// Call before one of the epoll's own descriptors is closed. The epoll may live on under
    /// another.
    pub(crate) fn handle_close(&self, fd: c_int) {
        self.with(|state| (state.fd == Some(fd)).then(|| state.restore_all()));
    }
}

impl State {
    fn wake(&mut self, fd: c_int) {
        if let Some(entry) = self.entries.get_mut(fd as usize)
            && entry.idle_waits.replace(0).is_none()
        {
            self.awake.push_back(fd as usize);
        }
    }

    fn has_replies(&self) -> bool {
        let mut connections = self
            .awake
            .iter()
            .filter_map(|&fd| self.entries[fd].watch.connection());
        connections.any(|it| it.readable().is_some())
    }

    fn restore_all(&mut self) {
        if let Some(epoll) = self.fd.take() {
            self.entries
                .iter_mut()
                .for_each(|it| it.watch.restore(epoll));
            (0..self.entries.len()).for_each(|fd| self.wake(fd as c_int));
        }
    }

    fn look(&mut self, phase: Phase) -> Readiness {
        let (mut readiness, Some(epoll)) = (Readiness::default(), self.fd) else {
            return Readiness::default();
        };
        self.awake.retain(|fd| {
            let Some(Entry {
                watch, idle_waits, ..
            }) = self.entries.get_mut(*fd)
            else {
                return false;
            };
            if let (Phase::Check | Phase::Start, Some(connection)) = (phase, watch.connection()) {
                connection.identity.end_report();
            }
            watch.cover(epoll);
            let idle = idle_waits.unwrap_or(0)
                + match phase {
                    Phase::Check | Phase::Start => 1,
                    Phase::Spin => 0,
                    Phase::Sleep => IDLE_WAITS / 8,
                };
            readiness.is_polling |= watch.enter_phase(if idle > IDLE_WAITS {
                Phase::Sleep
            } else {
                phase
            });
            let is_ready = watch.pending() != 0;
            if !is_ready {
                watch.cover_all(epoll);
            }
            readiness.is_ready |= is_ready;
            *idle_waits = if is_ready {
                Some(0)
            } else {
                Some(idle).filter(|&it| it <= IDLE_WAITS)
            };
            idle_waits.is_some()
        });
        readiness
    }

    /// Turns the kernel's `count` events into the program's, and adds the rings'. Returns how many there are then.
    fn merge(&mut self, epoll: c_int, events: &mut [epoll_event], count: usize) -> usize {
        let mut kept = 0;
        self.round += 1;
        for at in 0..count {
            let event = match watch::tagged(&events[at])
                .and_then(|fd| Some((fd, self.entries.get_mut(fd as usize)?)))
            {
                Some((fd, entry)) => {
                    entry.round = self.round;
                    let event = entry.watch.event(epoll, events[at].events);
                    self.wake(fd);
                    event
                }
                None => Some(events[at]),
            };
            if let Some(event) = event {
                events[kept] = event;
                kept += 1;
            }
        }
        self.was_list_full = kept == events.len();
        for _ in 0..self.awake.len() {
            let Some(fd) = self.awake.front().filter(|_| kept < events.len()) else {
                break;
            };
            let entry = self
                .entries
                .get_mut(*fd)
                .filter(|it| it.round != self.round);
            if let Some(event) = entry.and_then(|it| it.watch.event(epoll, 0)) {
                events[kept] = event;
                kept += 1;
            }
            self.awake.rotate_left(1);
        }
        kept
    }
}

/// One `epoll_wait`. `C` makes the real call.
pub(crate) struct EpollWait<'a, C> {
    epoll: &'a Epoll,
    fd: c_int,
    events: &'a mut [epoll_event],
    call: C,
    is_asleep: bool,
    skips_kernel: bool,
}

impl<'a, C> EpollWait<'a, C> {
    pub(crate) fn new(epoll: &'a Epoll, fd: c_int, events: &'a mut [epoll_event], call: C) -> Self {
        Self {
            epoll,
            fd,
            events,
            call,
            is_asleep: false,
            skips_kernel: false,
        }
    }
}

impl<C: Fn(*mut epoll_event, Option<Duration>) -> c_int> Wait for EpollWait<'_, C> {
    fn look(&mut self, phase: Phase) -> Readiness {
        let readiness = self.epoll.with(|state| {
            // A program that only checks, with a zero timeout, may really wait on the epoll
            // elsewhere. So its registrations are not tagged until a ring has replies.
            let is_needed = phase == Phase::Start || state.fd.is_none() && state.has_replies();
            if is_needed && !self.epoll.is_exposed.load(Ordering::Relaxed) {
                state.fd = Some(self.fd);
            }
            let readiness = state.look(phase);
            self.skips_kernel = readiness.is_ready && state.was_list_full;
            self.is_asleep = phase == Phase::Sleep && !readiness.is_ready;
            state.sleepers += usize::from(self.is_asleep);
            readiness
        });
        readiness.unwrap_or_default()
    }

    fn call(&mut self, timeout: Option<Duration>) -> Result<Option<usize>> {
        let result = match std::mem::take(&mut self.skips_kernel) {
            true => Ok(0),
            false => real::check((self.call)(self.events.as_mut_ptr(), timeout)),
        };
        let merged = self.epoll.with(|state| {
            state.sleepers -= usize::from(std::mem::take(&mut self.is_asleep));
            result.map(|count| state.merge(self.fd, self.events, count))
        });
        let count = merged.unwrap_or(result)?;
        Ok((count > 0 || result != Ok(0)).then_some(count))
    }
}
