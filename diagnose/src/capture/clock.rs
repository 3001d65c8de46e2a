//! From a capture's time stamps to a time that never runs backwards.

/// Records of several interfaces are written a little out of order. A stamp that is earlier by more than
/// this many nanoseconds means that the clock was set, or that two files were joined.
const DISORDER: u64 = 2_000_000_000;

#[derive(Debug, Default)]
pub(super) struct Clock {
    latest: Option<u64>,
    elapsed: u64,
    pub(super) steps_back: u64,
}

impl Clock {
    /// The nanoseconds since the first record.
    #[inline]
    pub(super) fn read(&mut self, stamp: u64) -> u64 {
        let latest = self.latest.get_or_insert(stamp);
        if stamp >= *latest {
            self.elapsed = self.elapsed.saturating_add(stamp - *latest);
            *latest = stamp;
        } else if *latest - stamp > DISORDER {
            (*latest, self.steps_back) = (stamp, self.steps_back + 1);
        }
        self.elapsed
    }
}
