//! Sizes, times and text, as people write and read them.

use std::time::Duration;

pub use rdmux_protocol::size::{parse as size, show as show_exact_size};

/// A time above zero.
pub fn duration(text: &str) -> Result<Duration, String> {
    (delay(text).ok().filter(|time| !time.is_zero()))
        .ok_or_else(|| "write a time above zero and up to a year, such as 500ms or 3s".into())
}

/// A time that may be zero. A bare number counts seconds.
pub fn delay(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    let seconds = text
        .parse()
        .ok()
        .and_then(|s| Duration::try_from_secs_f64(s).ok());
    (seconds.or_else(|| humantime::parse_duration(text).ok()))
        .filter(|time| *time <= YEAR)
        .ok_or_else(|| "write a time of up to a year, such as 0, 500ms or 3s".into())
}

/// Decodes a settings file. Editors on Windows write UTF-16, or a byte-order mark before UTF-8. Invalid bytes are
/// replaced, since in a valid file they can only be in comments.
pub fn decode_text(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into(),
    }
}

/// Escapes control characters, so that text from a peer or a file cannot act on a terminal.
pub fn printable(text: &str) -> String {
    let escape = |c: char| match c.is_control() {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(escape).collect()
}

/// With three digits at most, and a prefix for thousands, such as `1.5k`.
pub fn show_number(value: f64) -> String {
    let (digits, prefix) = scale(value, &["", "k", "M", "G", "T"]);
    format!("{digits}{prefix}")
}

/// Such as `1.5 MB`.
pub fn show_size(bytes: f64) -> String {
    let (digits, prefix) = scale(bytes, &["", "k", "M", "G", "T"]);
    format!("{digits} {prefix}B")
}

/// Bytes a second, as bits.
pub fn show_rate(bytes: f64) -> String {
    let (digits, prefix) = scale(8.0 * bytes, &["", "k", "M", "G", "T"]);
    format!("{digits} {prefix}bit/s")
}

/// Such as `250 µs`.
pub fn show_time(seconds: f64) -> String {
    let (digits, prefix) = scale(seconds * 1e9, &["n", "µ", "m", ""]);
    if seconds == 0.0 {
        "0".into()
    } else {
        format!("{digits} {prefix}s")
    }
}

fn scale(mut value: f64, mut prefixes: &[&'static str]) -> (String, &'static str) {
    while value >= 999.5 && prefixes.len() > 1 {
        (value, prefixes) = (value / 1000.0, &prefixes[1..]);
    }
    let places = [9.995, 99.95]
        .iter()
        .filter(|&&bound| value < bound)
        .count();
    let digits = format!("{value:.places$}");
    let trimmed = digits
        .trim_end_matches(|c| places > 0 && c == '0')
        .trim_end_matches('.');
    (trimmed.into(), prefixes[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_redis_reads_them() {
        for text in ["1mb", "1MiB", "1048576", "1024 KB"] {
            assert_eq!(size(text), Ok(1 << 20), "{text}");
        }
        assert_eq!(size("1m"), Ok(1_000_000));
        for text in ["", "0", "-1", "1.5mb", "mb", "1tbsp", "99999999999999gb"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_take_a_unit_or_count_seconds() {
        for text in ["1500ms", "1.5", "1s 500ms"] {
            assert_eq!(duration(text), Ok(Duration::from_millis(1500)), "{text}");
        }
        for text in ["0", "-1", "nan", "soon", "1e18"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn figures_are_shown_to_three_digits() {
        assert_eq!(
            [0.0, 0.25, 100.0, 999.6, 12_345.0].map(show_number),
            ["0", "0.25", "100", "1k", "12.3k"]
        );
        assert_eq!([2.5e-4, 7200.0].map(show_time), ["250 µs", "7200 s"]);
    }
}
