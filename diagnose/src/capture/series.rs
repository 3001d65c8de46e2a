//! Counts over time, in bins that widen as the capture goes on.

use serde::Serialize;

/// What happened to a flow in some time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(super) struct Counts {
    /// Payload that had not been seen before.
    pub(super) goodput_bytes: u64,
    pub(super) ecn_marks: u64,
    pub(super) fecns: u64,
    pub(super) cnps: u64,
    /// A CNP usually has the bit too.
    pub(super) becns: u64,
    pub(super) naks: u64,
    pub(super) rnrs: u64,
    pub(super) retransmissions: u64,
    pub(super) pauses: u64,
    pub(super) grant_wait_ns: u64,
}

impl Counts {
    #[inline]
    pub(super) fn add(&mut self, other: &Self) {
        self.goodput_bytes += other.goodput_bytes;
        self.ecn_marks += other.ecn_marks;
        self.fecns += other.fecns;
        self.cnps += other.cnps;
        self.becns += other.becns;
        self.naks += other.naks;
        self.rnrs += other.rnrs;
        self.retransmissions += other.retransmissions;
        self.pauses += other.pauses;
        self.grant_wait_ns = self.grant_wait_ns.saturating_add(other.grant_wait_ns);
    }

    pub(super) fn marks(&self) -> u64 {
        self.ecn_marks + self.fecns
    }

    pub(super) fn notices(&self) -> u64 {
        self.cnps.max(self.becns)
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Point {
    pub(super) bin: u32,
    #[serde(flatten)]
    pub(super) counts: Counts,
}

/// The bins in which something happened, in order.
#[derive(Debug, Default, Serialize)]
pub(super) struct Series(pub(super) Vec<Point>);

/// The width of every series' bins.
#[derive(Debug)]
pub(super) struct Scale {
    /// A bin is 2 to this power nanoseconds.
    shift: u32,
    points: usize,
}

const MAX_BINS: u64 = 512;

/// Over all series. With more, the bins widen even if there are few of them.
const MAX_POINTS: usize = 200_000;

impl Scale {
    pub(super) fn new() -> Self {
        Self {
            shift: 10,
            points: 0,
        }
    }

    pub(super) fn width(&self) -> u64 {
        1 << self.shift
    }

    pub(super) fn bin(&self, time: u64) -> u32 {
        (time >> self.shift) as u32
    }

    /// Whether the bins must widen before something is counted at this time.
    #[inline]
    pub(super) fn is_cramped(&self, time: u64) -> bool {
        time >> self.shift >= MAX_BINS || self.points > MAX_POINTS && time >> self.shift > 0
    }

    pub(super) fn widen<'a>(&mut self, all: impl Iterator<Item = &'a mut Series>) {
        (self.shift, self.points) = (self.shift + 1, 0);
        for Series(points) in all {
            points.iter_mut().for_each(|point| point.bin /= 2);
            points.dedup_by(|later, earlier| {
                let is_same = later.bin == earlier.bin;
                earlier.counts.add(&if is_same {
                    later.counts
                } else {
                    Counts::default()
                });
                is_same
            });
            points.shrink_to_fit();
            self.points += points.len();
        }
    }

    #[inline]
    pub(super) fn count(&mut self, series: &mut Series, time: u64, counts: &Counts) {
        if *counts != Counts::default() {
            self.points += usize::from(series.add(self.bin(time), counts));
        }
    }

    /// Spreads a wait for a grant over the bins that it covers.
    pub(super) fn count_wait(&mut self, series: &mut Series, mut start: u64, end: u64) {
        while start < end {
            let grant_wait_ns = (self.width() - start % self.width()).min(end - start);
            self.count(
                series,
                start,
                &Counts {
                    grant_wait_ns,
                    ..Counts::default()
                },
            );
            start += grant_wait_ns;
        }
    }
}

impl Series {
    /// Returns whether the bin is new.
    #[inline]
    pub(super) fn add(&mut self, bin: u32, counts: &Counts) -> bool {
        let place = match self.0.last() {
            Some(last) if last.bin == bin => Ok(self.0.len() - 1),
            _ => self.0.binary_search_by_key(&bin, |point| point.bin),
        };
        match place {
            Ok(at) => self.0[at].counts.add(counts),
            Err(at) => self.0.insert(
                at,
                Point {
                    bin,
                    counts: *counts,
                },
            ),
        }
        place.is_err()
    }

    pub(super) fn total(&self) -> Counts {
        let mut total = Counts::default();
        self.0.iter().for_each(|point| total.add(&point.counts));
        total
    }

    /// One figure for each bin, the empty ones included.
    pub(super) fn values(&self, bins: usize, figure: impl Fn(&Counts) -> u64) -> Vec<f64> {
        let mut values = vec![0.0; bins];
        for point in self.0.iter().filter(|point| (point.bin as usize) < bins) {
            values[point.bin as usize] = figure(&point.counts) as f64;
        }
        values
    }
}
