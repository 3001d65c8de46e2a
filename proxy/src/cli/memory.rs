//! The defaults of `--max-total-buffer` and `--ring-size`, which depend on how much memory there is.

use std::path::Path;

use rdmux_transport::{Memlock, RingSize};

use crate::{cgroup, memlock};

const MOST: u64 = 2 << 30;

/// Below this, ordinary pipelines would be held up, however small the limit is.
const LEAST: u64 = 16 << 20;

/// The process's peak memory is about this much, plus twice `--max-total-buffer`.
const OVERHEAD: u64 = 200 << 20;

pub(super) fn default_total_buffer() -> usize {
    fit(cgroup::memory_limit(Path::new("/"))) as usize
}

/// The rings of shared links grow with what Valkey is declared to have, if this process may lock as much.
pub(super) fn default_ring_size(valkey: Memlock) -> Option<RingSize> {
    let window = valkey
        .min(memlock::own())
        .max_window()
        .clamp(256 << 10, 1 << 20);
    RingSize::new(2 * u64::from(window))
}

fn fit(memory_limit: Option<u64>) -> u64 {
    memory_limit.map_or(MOST, |limit| {
        (limit.saturating_sub(OVERHEAD) / 2).clamp(LEAST, MOST)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::proxy_settings;

    #[test]
    fn twice_the_default_and_the_overhead_fit_the_limit() {
        let in_mib = |limit: u64| fit(Some(limit << 20)) >> 20;
        assert_eq!(
            [64, 256, 1024, 4296, 1 << 43].map(in_mib),
            [16, 28, 412, 2048, 2048]
        );
        assert_eq!(fit(None), 2 << 30);
    }

    #[test]
    fn a_given_size_is_kept() {
        let total = |flags: &[&str]| {
            proxy_settings(&[&["--upstream", "db"], flags].concat()).max_total_buffer
        };
        assert_eq!(total(&[]), default_total_buffer());
        assert_eq!(total(&["--max-total-buffer", "900GiB"]), 900 << 30);
        assert_eq!(total(&["--max-total-buffer", "1MiB"]), 1 << 20);
    }
}
