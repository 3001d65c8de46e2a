//! Key specifications: where a command has its keys, in the terms of `COMMAND INFO`.

use crate::resp::{Arguments, parse_integer};

/// No command of Redis or Valkey has more. A module's further keys count as hidden.
pub(super) const MAX_SPECS: usize = 3;

const MAX_KEYWORD: usize = 15;

/// One group of keys.
#[derive(Clone, Copy, Debug)]
pub(super) struct KeySpec {
    /// Where the group starts, or where the search for its keyword does. The command's name is at 0.
    start: u8,
    /// The group starts after this word, if it is not empty.
    keyword: ([u8; MAX_KEYWORD], u8),
    extent: Extent,
    /// How many arguments there are from one key to the next.
    step: u8,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Extent {
    /// The last key is this far from the first.
    Fixed(u8),
    /// The keys run to the end, but for this many arguments.
    AllBut(u8),
    /// The keys are the first of this many equal parts of the remaining arguments.
    Part(u8),
    /// An argument counts the keys. Both places are from the start of the group.
    Counted { count_at: u8, first_at: u8 },
}

impl KeySpec {
    pub(super) const fn at(start: u8, extent: Extent) -> Self {
        Self {
            start,
            keyword: ([0; MAX_KEYWORD], 0),
            extent,
            step: 1,
        }
    }

    /// Returns `None` if the keyword is too long to keep.
    pub(super) const fn after(mut self, keyword: &[u8]) -> Option<Self> {
        let Some((room, _)) = self.keyword.0.split_at_mut_checked(keyword.len()) else {
            return None;
        };
        room.copy_from_slice(keyword);
        self.keyword.1 = keyword.len() as u8;
        Some(self)
    }

    pub(super) const fn every(mut self, step: u8) -> Self {
        self.step = if step == 0 { 1 } else { step };
        self
    }

    /// Whether the group is just the command's first argument.
    #[inline]
    pub(super) fn is_first_argument(&self) -> bool {
        matches!(
            self,
            Self {
                start: 1,
                keyword: (_, 0),
                extent: Extent::Fixed(0),
                ..
            }
        )
    }

    #[inline]
    pub(super) fn find<'a>(&self, request: &'a [u8]) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut arguments = Arguments::new(request);
        arguments.by_ref().take(self.start.into()).for_each(drop);
        let keyword = &self.keyword.0[..self.keyword.1.into()];
        if !keyword.is_empty() {
            arguments.find(|argument| argument.eq_ignore_ascii_case(keyword));
        }
        let (remaining, step) = (arguments.remaining(), usize::from(self.step));
        let span = match self.extent {
            Extent::Fixed(last) => usize::from(last) + 1,
            Extent::AllBut(count) => remaining.saturating_sub(count.into()),
            Extent::Part(parts) => remaining / usize::from(parts.max(1)),
            Extent::Counted { count_at, first_at } => {
                let count = arguments.clone().nth(count_at.into());
                arguments.by_ref().take(first_at.into()).for_each(drop);
                let count = count.and_then(|count| usize::try_from(parse_integer(count)?).ok());
                // A server refuses a count that passes the end.
                (count.and_then(|count| count.checked_mul(step)))
                    .filter(|&span| span <= arguments.remaining())
                    .unwrap_or(0)
            }
        };
        arguments.take(span).step_by(step)
    }
}
