//! Sizes in bytes, as people write them.

/// Units are as in redis.conf, where `1mb` is 2²⁰ and `1m` is 10⁶; `1MiB` is understood too.
pub fn parse(text: &str) -> Result<usize, String> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit: Option<usize> = match &text[digits.len()..] {
        "" | "b" => Some(1),
        "k" => Some(1_000),
        "m" => Some(1_000_000),
        "g" => Some(1_000_000_000),
        "kb" | "kib" => Some(1 << 10),
        "mb" | "mib" => Some(1 << 20),
        "gb" | "gib" => Some(1 << 30),
        _ => None,
    };
    unit.zip(digits.trim().parse().ok())
        .and_then(|(unit, number)| unit.checked_mul(number))
        .filter(|&size| size > 0)
        .ok_or_else(|| "write a whole size above zero, such as 65536, 64kb or 1MiB".into())
}

/// A size that [`parse`] reads back unchanged, in the largest binary unit that divides it, such as `2GiB`.
pub fn show(bytes: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.iter().find(|it| bytes.trailing_zeros() >= it.0) {
        Some((shift, unit)) => format!("{}{unit}", bytes >> shift),
        None => bytes.to_string(),
    }
}
