//! One frame of `rdmux top --json`.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::frame::Frame;

/// Rates are for the frame, and the cache's counts are totals. A key's bytes that are not printable ASCII are escaped.
pub(super) fn of(frame: &Frame) -> Value {
    let (before, now) = (&frame.before, &frame.after);
    let text = |key: &Vec<u8>| key.escape_ascii().to_string();
    let commands = frame.used_commands().into_iter().map(|(name, it)| {
        let seconds = |micros: f64| (it.replies() > 0).then_some(micros / 1e6);
        json!({
            "command": name,
            "requests_per_second": frame.rate(it.requests),
            "errors_per_second": frame.rate(it.errors),
            "mean_seconds": seconds(it.latency_micros as f64 / it.replies() as f64),
            "p99_seconds": seconds(it.p99_bound()),
        })
    });
    let hot_keys = (now.hot_keys.iter())
        .map(|(key, rate)| json!({"key": text(key), "requests_per_second": rate}));
    let large_replies = (now.large_replies.iter()).map(
        |it| json!({"bytes": it.bytes, "command": it.command, "key": it.key.as_ref().map(text)}),
    );
    json!({
        "time": humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
        "seconds": frame.span.as_secs_f64(),
        "name": now.name,
        "pid": now.pid,
        "clients": now.clients,
        "buffered_bytes": now.buffered_bytes,
        "request_bytes_per_second": frame.rate(now.request_bytes.saturating_sub(before.request_bytes)),
        "reply_bytes_per_second": frame.rate(now.reply_bytes.saturating_sub(before.reply_bytes)),
        "links": now.links,
        "links_lost": now.links_lost,
        "upstreams": now.upstreams,
        "cache": now.cache,
        "commands": commands.collect::<Value>(),
        "hot_keys": hot_keys.collect::<Value>(),
        "large_replies": large_replies.collect::<Value>(),
        "slow_clients": now.slow_clients,
    })
}
