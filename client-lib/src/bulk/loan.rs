//! The caller's memory, which it can take back at any moment.

use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::lock;
use crate::Result;

/// The most bytes in one copy. Taking a loan back waits for no more than that.
const STEP: usize = 256 << 10;

/// A piece of a value that is to be stored.
pub type Source = Box<dyn AsRef<[u8]> + Send>;

/// A piece of the room for a value.
pub type Target = Box<dyn AsMut<[u8]> + Send>;

/// The pieces of one value, in order.
pub(super) struct Loan<Piece> {
    pieces: Mutex<Vec<Piece>>,
    sizes: Vec<usize>,
    /// Set before the lock is taken, so that a worker which keeps taking it cannot starve the caller.
    is_recalled: AtomicBool,
}

/// How far a value has been copied.
#[derive(Debug)]
pub(super) struct Cursor {
    piece: usize,
    offset: usize,
    left: usize,
}

impl Cursor {
    pub(super) fn new(size: usize) -> Self {
        Self {
            piece: 0,
            offset: 0,
            left: size,
        }
    }

    pub(super) fn left(&self) -> usize {
        self.left
    }
}

impl<Piece> Loan<Piece> {
    fn new(mut pieces: Vec<Piece>, size: impl FnMut(&mut Piece) -> usize) -> Self {
        Self {
            sizes: pieces.iter_mut().map(size).collect(),
            pieces: Mutex::new(pieces),
            is_recalled: AtomicBool::new(false),
        }
    }

    pub(super) fn size(&self) -> usize {
        self.sizes.iter().sum()
    }

    /// Once this has returned, the pieces have been dropped.
    pub(super) fn recall(&self) {
        self.is_recalled.store(true, Ordering::Relaxed);
        lock(&self.pieces).clear();
    }

    /// Has `copy` move some of the next bytes, of which there must be one. Returns `None` if the loan has been recalled.
    fn step(
        &self,
        at: &mut Cursor,
        copy: impl FnOnce(&mut Piece, std::ops::Range<usize>) -> Result<usize>,
    ) -> Option<Result<usize>> {
        while at.offset == self.sizes[at.piece] {
            (at.piece, at.offset) = (at.piece + 1, 0);
        }
        let count = (self.sizes[at.piece] - at.offset).min(at.left).min(STEP);
        let mut pieces = (!self.is_recalled.load(Ordering::Relaxed)).then(|| lock(&self.pieces))?;
        let copied = copy(pieces.get_mut(at.piece)?, at.offset..at.offset + count);
        Some(copied.inspect(|count| (at.offset, at.left) = (at.offset + count, at.left - count)))
    }
}

impl Loan<Source> {
    pub(super) fn of_sources(pieces: Vec<Source>) -> Self {
        Self::new(pieces, |it| (**it).as_ref().len())
    }

    pub(super) fn send(
        &self,
        at: &mut Cursor,
        write: impl FnOnce(&[u8]) -> Result<usize>,
    ) -> Option<Result<usize>> {
        self.step(at, |piece, range| write(&(**piece).as_ref()[range]))
    }
}

impl Loan<Target> {
    pub(super) fn of_targets(pieces: Vec<Target>) -> Self {
        Self::new(pieces, |it| (**it).as_mut().len())
    }

    pub(super) fn receive(
        &self,
        at: &mut Cursor,
        read: impl FnOnce(&mut [u8]) -> Result<usize>,
    ) -> Option<Result<usize>> {
        self.step(at, |piece, range| read(&mut (**piece).as_mut()[range]))
    }
}

impl<Piece> fmt::Debug for Loan<Piece> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.size())
    }
}
