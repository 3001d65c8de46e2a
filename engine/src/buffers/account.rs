//! The counts that buffers keep of themselves, and the memory that they reuse.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// The size of a [`Queue`](super::Queue)'s chunks, and how many free ones are kept.
pub(super) const CHUNK: usize = 4096;
const FREE_CHUNKS: usize = 1024;

/// For [`Buffer`](super::Buffer)s: how many small free ones are kept, and the largest that is small.
const SMALL: (usize, usize) = (4096, 2048);
/// The same for large ones, and the least that is large. Fresh pages cost more than filling them does.
const LARGE: (usize, usize) = (8, 2 << 20);
const LEAST_LARGE: usize = 64 << 10;

/// What all the buffers of one engine hold, and the memory that they have given back.
#[derive(Debug, Default)]
pub(super) struct Ledger {
    used: Cell<usize>,
    peak: Cell<usize>,
    free: RefCell<Free>,
    /// It keeps no memory for reuse.
    is_apart: bool,
}

#[derive(Debug, Default)]
struct Free {
    chunks: Vec<Vec<u8>>,
    small: Vec<Vec<u8>>,
    large: Vec<Vec<u8>>,
}

/// Some of an engine's buffers, such as those of one client's jobs. Clones count together.
#[derive(Clone, Debug)]
pub(crate) struct Account(Rc<(Cell<usize>, Rc<Ledger>)>);

/// Bytes that count in an account until it is dropped.
#[derive(Debug)]
pub(super) struct Charge {
    account: Account,
    bytes: usize,
    /// Further bytes of the account's, which another charge has put in the ledger.
    elsewhere: usize,
}

impl Ledger {
    pub(super) fn used(&self) -> usize {
        self.used.get()
    }

    /// The most that has been in use since the last call.
    pub(super) fn take_peak(&self) -> usize {
        self.peak.replace(self.used())
    }

    /// Frees the memory that is kept for reuse.
    pub(super) fn shrink(&self) {
        self.free.take();
    }

    pub(super) fn take_chunk(&self) -> Vec<u8> {
        (self.free.borrow_mut().chunks.pop()).unwrap_or_else(|| Vec::with_capacity(CHUNK))
    }

    pub(super) fn return_chunk(&self, chunk: Vec<u8>) {
        keep(chunk, &mut self.free.borrow_mut().chunks, FREE_CHUNKS);
    }

    /// Memory for a buffer that starts with this many bytes.
    pub(super) fn take_memory(&self, size: usize) -> Vec<u8> {
        let Free { small, large, .. } = &mut *self.free.borrow_mut();
        let free = if size < LEAST_LARGE { small } else { large };
        free.pop().unwrap_or_default()
    }

    #[inline]
    pub(super) fn return_memory(&self, memory: Vec<u8>) {
        match memory.capacity() {
            _ if self.is_apart => {}
            size if size <= SMALL.1 => keep(memory, &mut self.free.borrow_mut().small, SMALL.0),
            size if size < LEAST_LARGE || size > LARGE.1 => {}
            _ => keep(memory, &mut self.free.borrow_mut().large, LARGE.0),
        }
    }
}

#[inline]
fn keep(mut memory: Vec<u8>, free: &mut Vec<Vec<u8>>, most: usize) {
    if free.len() < most {
        memory.clear();
        free.push(memory);
    }
}

impl Account {
    pub(super) fn new(ledger: &Rc<Ledger>) -> Self {
        Self(Rc::new((Cell::new(0), Rc::clone(ledger))))
    }

    /// For memory that has a limit of its own, and is no part of the budget.
    pub(crate) fn apart() -> Self {
        Self::new(&Rc::new(Ledger {
            is_apart: true,
            ..Ledger::default()
        }))
    }

    pub(crate) fn held(&self) -> usize {
        self.0.0.get()
    }
}

impl Charge {
    pub(super) fn new(account: &Account) -> Self {
        let account = account.clone();
        Self {
            account,
            bytes: 0,
            elsewhere: 0,
        }
    }

    pub(super) fn ledger(&self) -> &Ledger {
        &self.account.0.1
    }

    #[inline]
    pub(super) fn raise(&mut self, bytes: usize) {
        let (held, ledger) = &*self.account.0;
        self.bytes += bytes;
        held.set(held.get() + bytes);
        ledger.used.set(ledger.used() + bytes);
        ledger.peak.set(ledger.peak.get().max(ledger.used()));
    }

    #[inline]
    pub(super) fn lower(&mut self, bytes: usize) {
        let (held, ledger) = &*self.account.0;
        self.bytes -= bytes;
        held.set(held.get() - bytes);
        ledger.used.set(ledger.used() - bytes);
    }

    pub(super) fn set_elsewhere(&mut self, bytes: usize) {
        let held = &self.account.0.0;
        held.set(held.get() - self.elsewhere + bytes);
        self.elsewhere = bytes;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.lower(self.bytes);
        self.set_elsewhere(0);
    }
}
