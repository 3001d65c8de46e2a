//! The events of a run, which are formatted only while they are being recorded.

use std::cell::RefCell;

thread_local! {
    static EVENTS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

pub(crate) fn record<T>(run: impl FnOnce() -> T) -> (T, Vec<String>) {
    EVENTS.set(Some(Vec::new()));
    (run(), EVENTS.take().unwrap_or_default())
}

pub(crate) fn add(event: impl FnOnce() -> String) {
    EVENTS.with_borrow_mut(|events| events.as_mut().map(|events| events.push(event())));
}

/// RESP as one short line, without its lengths and padding.
pub(crate) fn show(bytes: &[u8]) -> String {
    let text = bytes.escape_ascii().to_string();
    let is_length = |line: &&str| line.starts_with('$') && !line.contains('-');
    let lines = text.split("\\r\\n").filter(|line| !is_length(line));
    let words: Vec<_> = lines.map(|line| line.trim_end_matches('~')).collect();
    let line: String = words.join(" ").chars().take(200).collect();
    if line.is_empty() {
        format!("{} bytes", bytes.len())
    } else {
        line
    }
}

macro_rules! event {
    ($($arguments:tt)*) => { $crate::trace::add(|| format!($($arguments)*)) };
}
pub(crate) use event;
