//! Giving memory back after a burst.

use std::time::Duration;

use super::Sharing;

/// Buffers that hold this much together are a burst. It is over when they have not for `CALM`.
const BURST: usize = 1 << 20;
const CALM: Duration = Duration::from_millis(400);

impl Sharing {
    #[inline]
    pub(super) fn shrink_after_burst(&mut self) {
        let now = self.io.reactor.now();
        if self.io.pool.take_peak() >= BURST {
            // While a client stalls with its buffer full, nothing needs a timer.
            self.shrink_at = (self.io.pool.lent() < BURST).then(|| now + CALM);
        } else if self.shrink_at.take_if(|at| *at <= now).is_some() {
            self.spare_inputs.clear();
            self.io.pool.drop_spares();
            rdmux_transport::trim_heap();
        }
    }
}
