//! The reply that is arriving on a link.

use std::borrow::Cow;

use rdmux_protocol::resp::{ReplyError, ReplyScanner};

use crate::driver::{ClientId, LinkId, Spliced, Stream};
use crate::io::{Io, Splicer};

#[derive(Debug)]
pub(crate) struct Incoming {
    scanner: ReplyScanner,
    /// How much of it has come.
    length: usize,
    is_push: bool,
    /// Its earlier pieces, if its taker needs them together.
    gathered: Vec<u8>,
    splicer: Splicer,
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

impl<'a> Piece<'a> {
    pub(crate) fn whole(reply: &'a [u8]) -> Self {
        Self {
            bytes: reply,
            length: reply.len(),
            is_last: true,
            is_too_deep: false,
        }
    }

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
            splicer: Splicer::default(),
        }
    }

    /// Cuts the next piece off `bytes`. With `is_header`, an array's first line counts as a reply of its own, and
    /// so then does each of its elements.
    #[inline]
    pub(super) fn cut<'a>(
        &mut self,
        bytes: &mut &'a [u8],
        is_header: bool,
    ) -> Result<Piece<'a>, ReplyError> {
        let is_first = self.scanner.is_between_replies();
        if is_first {
            (self.length, self.is_push) = (0, bytes.first() == Some(&b'>'));
        }
        let end = match **bytes {
            [b'*', ..] if is_header && is_first => {
                self.scanner.scan(b"+")?;
                self.scanner.scan(&bytes[1..])?.map(|end| end + 1)
            }
            _ => self.scanner.scan(bytes)?,
        };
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

    pub(crate) fn is_push(&self) -> bool {
        self.is_push
    }

    pub(super) fn is_in_push(&self) -> bool {
        self.is_push && self.is_under_way()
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
        usize::try_from(self.scanner.rest_of_value()).unwrap_or(usize::MAX)
    }

    /// Reads the link once. The rest of the current string is spliced to `client`, if there is one.
    #[inline]
    pub(crate) fn read(
        &mut self,
        link: LinkId,
        client: Option<ClientId>,
        buffer: &mut [u8],
        io: &mut Io,
    ) -> std::io::Result<Spliced> {
        let value = client.map(|client| (Stream::Client(client), self.rest_of_value()));
        let spliced = self.splicer.read(Stream::Link(link), value, buffer, io)?;
        self.scanner.skip(spliced.sent as u64);
        self.length += spliced.sent;
        Ok(spliced)
    }

    /// For whoever follows the replies from here on.
    pub(crate) fn scanner(&self) -> ReplyScanner {
        self.scanner.clone()
    }
}
