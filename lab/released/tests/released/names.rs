//! Comparing the names in today's output with the released ones, which `data/names/` lists.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::Value;

/// The keys whose values scripts match on.
#[rustfmt::skip]
const WORDS: [&str; 8] = ["carrier", "check", "format", "kind", "pinned_for", "route", "service", "transport"];

/// Fails if a released line is not among `today`'s, which it saves for the next release to copy.
#[track_caller]
pub(crate) fn assert_kept(list: &str, today: impl IntoIterator<Item = String>) {
    let today: BTreeSet<_> = today.into_iter().collect();
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("released");
    let text: String = today.iter().flat_map(|line| [line, "\n"]).collect();
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join(list), text).unwrap();

    let mut lost = crate::lines(&format!("names/{list}"));
    lost.retain(|line| !today.contains(line));
    assert!(lost.is_empty(), "{list} has lost {lost:#?}");
}

/// Each path, and each leaf's again with its type, unless it is null.
pub(crate) fn of_json(value: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    walk("", value, &mut lines);
    lines.retain(|line| !line.is_empty());
    lines
}

fn walk(path: &str, value: &Value, lines: &mut Vec<String>) {
    let is_word = WORDS.contains(&path.rsplit('.').next().unwrap());
    match value {
        Value::Object(fields) => {
            lines.push(path.into());
            for (key, field) in fields {
                walk(&format!("{path}.{key}"), field, lines);
            }
        }
        Value::Array(items) => {
            lines.push(format!("{path}[]"));
            for item in items {
                walk(&format!("{path}[]"), item, lines);
            }
        }
        leaf => {
            let kind = match leaf {
                Value::Null => None,
                _ if is_word => Some(leaf.to_string()),
                Value::Bool(_) => Some("boolean".into()),
                Value::String(_) => Some("string".into()),
                _ if leaf.is_f64() => Some("number".into()),
                _ => Some("integer".into()),
            };
            lines.push(path.into());
            lines.extend(kind.map(|kind| format!("{path}: {kind}")));
        }
    }
}

/// Each family's type, and each series with its labels in order of name. The values of labels are
/// kept where they are a fixed set of words.
pub(crate) fn of_metrics(page: &str) -> impl Iterator<Item = String> {
    page.lines().filter_map(|line| {
        if line.starts_with('#') {
            return line.strip_prefix("# TYPE ").map(Into::into);
        }
        let series = line.rsplit_once(' ')?.0.trim_end_matches('}');
        let (name, labels) = series.split_once('{').unwrap_or((series, ""));
        let labels = labels.split(',').map(|label| match label.split_once('=') {
            Some((name @ ("le" | "upstream" | "version"), _)) => name,
            _ => label,
        });
        let labels = Vec::from_iter(BTreeSet::from_iter(labels));
        Some(format!("{name}{{{}}}", labels.join(",")))
    })
}
