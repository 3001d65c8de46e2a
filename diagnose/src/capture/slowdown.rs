//! How far a flow's rate fell after a notification, and when it recovered.

use serde::Serialize;

use super::series::Series;

/// A slowdown is reported if the rate falls to `FALLEN` times the earlier rate or less. It is over when the rate is
/// back to `RECOVERED` times that.
const FALLEN: f64 = 0.8;
const RECOVERED: f64 = 0.9;

/// How many bins before a notification give the rate that it fell from.
const BASELINE_BINS: usize = 8;

/// The deepest fall in rate that followed a notification.
#[derive(Debug, Serialize)]
pub(super) struct Slowdown {
    pub(super) at_seconds: f64,
    pub(super) from_bytes_per_second: f64,
    pub(super) to_bytes_per_second: f64,
    /// From the notification. `None` if it never recovered.
    pub(super) recovery_seconds: Option<f64>,
}

/// Rates are averaged over three bins, since a bin may hold few packets. The flow's first and last bins
/// are only partly its own.
pub(super) fn slowdown(series: &Series, width: f64, start: f64) -> Option<Slowdown> {
    let mut sending = series
        .0
        .iter()
        .filter(|point| point.counts.goodput_bytes > 0);
    let (first, last) = (
        sending.next()?.bin as usize + 1,
        sending.next_back()?.bin as usize,
    );
    let rates = series.values(last, |counts| counts.goodput_bytes);
    let mean = |bins: &[f64]| bins.iter().sum::<f64>() / bins.len() as f64 / width;
    let (mut deepest, mut resume) = (None::<Slowdown>, first + 1);
    for notice in series
        .0
        .iter()
        .filter(|point| point.counts.notices() > 0)
        .map(|point| point.bin as usize)
    {
        if notice < resume || notice >= last {
            continue;
        }
        let from = mean(&rates[notice.saturating_sub(BASELINE_BINS).max(first)..notice]);
        let (mut to, mut recovered) = (from, None);
        for (after, rate) in rates[notice..].windows(3).map(mean).enumerate() {
            to = to.min(rate);
            if rate >= RECOVERED * from && (to <= FALLEN * from || after >= BASELINE_BINS) {
                recovered = Some(after);
                break;
            }
        }
        resume = recovered.map_or(last, |after| notice + after);
        if to < FALLEN * from
            && deepest
                .as_ref()
                .is_none_or(|old| to / from < old.to_bytes_per_second / old.from_bytes_per_second)
        {
            deepest = Some(Slowdown {
                at_seconds: start + notice as f64 * width,
                from_bytes_per_second: from,
                to_bytes_per_second: to,
                recovery_seconds: recovered.map(|after| (after + 1) as f64 * width),
            });
        }
    }
    deepest
}
