//! How many replies one client may await, and whether it belongs on the bulk lane.
//!
//! Whatever a client has in flight on a lane, the lane's other clients wait behind, and the proxy must
//! take in. So the window counts bytes as well as requests. A reply's size is not known until it
//! comes, so the window starts small, and later replies are taken to be as large as recent ones.
//!
//! A main lane's window is small. A client that fills it, or that moves a large value, goes to the
//! bulk lane, where only other such clients wait behind it.

use crate::driver::Thresholds;

/// The window of a new client.
const FIRST: usize = 16;

/// A client leaves the bulk lane after this many replies that a main lane would have had room for.
const BULK_CREDIT: usize = 64;

#[derive(Debug)]
pub(crate) struct Window {
    /// It grows by one with each reply, and so doubles with each round trip.
    requests: usize,
    /// The size of the largest recent request or reply. It falls by an eighth with each reply.
    size: usize,
    /// For how many more replies the client stays on the bulk lane.
    bulk_credit: usize,
}

impl Default for Window {
    fn default() -> Self {
        Self {
            requests: FIRST,
            size: 0,
            bulk_credit: 0,
        }
    }
}

impl Window {
    /// For a client that has another request to send. Returns whether that may go now.
    #[inline]
    pub(crate) fn admit(&mut self, in_flight: usize, limits: &Thresholds) -> bool {
        // With two, the server works on one request while the other's reply is on its way.
        if in_flight < 2 {
            return true;
        }
        let bytes = in_flight.saturating_mul(self.size);
        if in_flight >= limits.main_window || bytes >= limits.main_window_bytes {
            self.bulk_credit = in_flight + BULK_CREDIT;
        }
        in_flight < self.requests.min(limits.bulk_window) && bytes < limits.bulk_window_bytes
    }

    /// How many bytes are expected beyond those of the two requests that are always admitted. It is large
    /// only when replies have turned out much larger than those before them.
    pub(crate) fn overshoot(&self, in_flight: usize) -> usize {
        in_flight.saturating_sub(2).saturating_mul(self.size)
    }

    pub(crate) fn expected_size(&self) -> usize {
        self.size
    }

    pub(crate) fn is_bulk(&self) -> bool {
        self.bulk_credit > 0
    }

    /// Takes the size of a request, or of as much of a reply as has come.
    #[inline]
    pub(crate) fn note_size(&mut self, size: usize, limits: &Thresholds) {
        self.size = self.size.max(size);
        if size >= limits.bulk {
            self.bulk_credit = self.bulk_credit.max(BULK_CREDIT);
        }
    }

    /// Counts a reply that is ending, before its size is noted.
    pub(crate) fn note_reply(&mut self) {
        self.requests += 1;
        self.size -= self.size / 8;
        self.bulk_credit = self.bulk_credit.saturating_sub(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_starts_small_grows_with_small_replies_and_shrinks_with_large_ones() {
        let (mut window, limits) = (Window::default(), Thresholds::default());
        let mut after = |replies, size| {
            for _ in 0..replies {
                window.note_reply();
                window.note_size(size, &limits);
            }
            let size = (0..).find(|&in_flight| !window.admit(in_flight, &limits));
            (size.unwrap(), window.is_bulk())
        };
        let sizes = [
            after(0, 0),
            after(2000, 64),
            after(1, 50_000),
            after(1, 4 << 20),
            after(200, 64),
        ];
        assert_eq!(
            sizes,
            [
                (16, false),
                (1024, true),
                (42, true),
                (2, true),
                (1024, true)
            ]
        );
    }
}
