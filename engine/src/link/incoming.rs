//! The reply that is arriving on a link.

use std::borrow::Cow;

use rdmux_protocol::resp::{ReplyError, ReplyScanner};

/// One large value is usually followed by another. Only this much of that one is read, to find its
/// length, so that the rest can be spliced too.
const PEEK: usize = 1 << 10;

#[derive(Debug)]
pub(crate) struct Incoming {
    scanner: ReplyScanner,
    /// How much of it has come.
    length: usize,
    is_push: bool,
    /// Its earlier pieces, if its taker needs them together.
    gathered: Vec<u8>,
    /// Part of it, or of the reply before it, has been spliced.
    was_spliced: bool,
}

/// As much of one reply as one read has brought.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece<'a> {
    pub(crate) bytes: &'a [u8],
    /// How much of the reply has come, this piece included.
    pub(crate) length: usize,
    pub(crate) is_last: bool,
    /// The reply nests deeper than `--max-nesting`.
    pub(crate) is_too_deep: bool,
}

impl Piece<'_> {
    #[inline]
    pub(crate) fn is_first(&self) -> bool {
        self.bytes.len() == self.length
    }
}

impl Incoming {
    pub(super) fn new(max_nesting: usize) -> Self {
        Self {
            scanner: ReplyScanner::new(max_nesting),
            length: 0,
            is_push: false,
            gathered: Vec::new(),
            was_spliced: false,
        }
    }

    #[inline]
    pub(super) fn cut<'a>(&mut self, bytes: &mut &'a [u8]) -> Result<Piece<'a>, ReplyError> {
        if self.scanner.is_between_replies() {
            (self.length, self.is_push) = (0, bytes.first() == Some(&b'>'));
        }
        let end = self.scanner.scan(bytes)?;
        let piece;
        (piece, *bytes) = bytes.split_at(end.unwrap_or(bytes.len()));
        self.length += piece.len();
        Ok(Piece {
            bytes: piece,
            length: self.length,
            is_last: end.is_some(),
            is_too_deep: self.scanner.is_too_deep(),
        })
    }

    #[inline]
    pub(super) fn is_push(&self) -> bool {
        self.is_push
    }

    pub(super) fn is_under_way(&self) -> bool {
        !self.scanner.is_between_replies()
    }

    /// Keeps a piece. At the last, returns the reply, or its first `limit` bytes.
    pub(crate) fn gather<'a>(&mut self, piece: Piece<'a>, limit: usize) -> Option<Cow<'a, [u8]>> {
        let room = limit.saturating_sub(self.gathered.len());
        let bytes = &piece.bytes[..piece.bytes.len().min(room)];
        if piece.is_first() && piece.is_last {
            return Some(bytes.into());
        }
        self.gathered.extend_from_slice(bytes);
        piece
            .is_last
            .then(|| std::mem::take(&mut self.gathered).into())
    }

    /// How many bytes of the current string are still to come.
    #[inline]
    pub(crate) fn rest_of_value(&self) -> usize {
        self.scanner
            .rest_of_value()
            .try_into()
            .unwrap_or(usize::MAX)
    }

    /// Notes that this many bytes of the current string have gone to the client unread.
    pub(crate) fn note_spliced(&mut self, count: usize) {
        self.scanner.skip(count as u64);
        self.length += count;
        self.was_spliced = count > 0;
    }

    /// How much to read next, given room for `usual`.
    #[inline]
    pub(crate) fn read_size(&self, usual: usize) -> usize {
        if self.was_spliced {
            usual.min(PEEK)
        } else {
            usual
        }
    }

    /// A read that has filled its buffer ends the short reads.
    #[inline]
    pub(crate) fn note_read(&mut self, has_filled: bool) {
        self.was_spliced &= !has_filled;
    }

    /// For whoever follows the replies from here on.
    pub(crate) fn scanner(&self) -> ReplyScanner {
        self.scanner.clone()
    }
}
