//! Telling a stream's packets from their copies, in a capture of several interfaces that they pass through.

/// A stream has moved to another interface if its own has shown nothing for this many nanoseconds.
const SILENCE: u64 = 1_000_000_000;

const MAX_INTERFACES: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Copies {
    /// The interface whose packets count, and when it last had one.
    counted: Option<(u32, u64)>,
    /// How many marks each interface has shown.
    marks: Vec<(u32, u64)>,
}

impl Copies {
    #[inline]
    pub(super) fn is_copy(&mut self, interface: u32, now: u64) -> bool {
        let is_copy = self
            .counted
            .is_some_and(|(counted, seen_at)| counted != interface && now - seen_at < SILENCE);
        if !is_copy {
            self.counted = Some((interface, now));
        }
        is_copy
    }

    /// Whether to count a mark that was seen on this interface. A queue between two interfaces marks only the later
    /// copy of a packet, so the marks of the interface that has shown the most are counted.
    pub(super) fn is_new_mark(&mut self, interface: u32) -> bool {
        let most = self.marks.iter().map(|&(_, marks)| marks).max();
        match self.marks.iter().position(|&(other, _)| other == interface) {
            Some(at) => {
                self.marks[at].1 += 1;
                Some(self.marks[at].1) > most
            }
            None => {
                if self.marks.len() < MAX_INTERFACES {
                    self.marks.push((interface, 1));
                }
                most.is_none()
            }
        }
    }
}
