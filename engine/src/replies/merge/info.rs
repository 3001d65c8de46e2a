//! Merging `INFO`. What counts keys, clients, memory or work is added up over the shards. The rest is the first
//! node's.

use std::fmt::Write;

use indexmap::IndexMap;

use super::{encode_text, text_of};
use crate::resp::is_error;

const INCOMPLETE: &[u8] =
    b"-CLUSTERDOWN rdmux cannot add up this section of INFO, since a shard has not answered\r\n";

/// The sections in which every field is added up. One that is missing from a node's reply is 0 there.
const TOTAL_SECTIONS: [&str; 4] = ["# Keyspace", "# Commandstats", "# Errorstats", "# CPU"];
/// In the other sections, the fields that are added up start with one of these.
const TOTALS: &str = "acl_access_denied_ active_defrag_hits active_defrag_key_ active_defrag_misses \
    aof_current_size blocked_clients client_output_buffer_limit_disconnections \
    client_query_buffer_limit_disconnections clients_in_timeout_table connected_clients evicted_ \
    expired_fields expired_keys expired_subkeys instantaneous_input instantaneous_ops instantaneous_output \
    keyspace_ lazyfree mem_aof_buffer mem_clients_ mem_fragmentation_bytes mem_replication_backlog pubsub \
    rdb_changes_since_last_save rejected_connections sync_ total_ tracking_ used_memory watching_clients";

/// Each section's fields, each with the values that the nodes gave.
type Sections<'a> = IndexMap<&'a str, IndexMap<&'a str, Vec<&'a str>>>;

/// If fewer than `shards` have answered, the totals are left out, since they would be wrong.
pub(super) fn merge(parts: &[&[u8]], shards: usize, output: &mut Vec<u8>) -> Option<()> {
    let replies: Vec<_> = parts.iter().filter(|it| !is_error(it)).collect();
    let (mut sections, is_whole) = (Sections::default(), replies.len() >= shards);
    let reports: Option<Vec<_>> = replies.iter().map(|it| text_of(it)).collect();
    for report in reports.as_ref()? {
        let mut title = "";
        for line in report.lines() {
            if line.starts_with('#') {
                title = line;
                sections.entry(title).or_default();
            } else if let Some((name, value)) = line.split_once(':') {
                let fields = sections.entry(title).or_default();
                fields.entry(name).or_default().push(value);
            }
        }
    }
    let mut texts = Vec::new();
    for (title, fields) in &sections {
        let is_all_totals = TOTAL_SECTIONS.contains(title);
        let mut text = format!("{title}\r\n");
        for (&name, values) in fields {
            let value = match total(name, is_all_totals, fields) {
                Some(_) if !is_whole => continue,
                Some(total) => total,
                // It is a detail that only some nodes have, such as one of their replicas.
                None if values.len() < replies.len() => continue,
                None => values[0].into(),
            };
            write!(text, "{name}:{value}\r\n").ok()?;
        }
        if is_whole || !is_all_totals {
            texts.push(text);
        }
    }
    match texts.is_empty() && !sections.is_empty() {
        true => output.extend_from_slice(INCOMPLETE),
        false => encode_text(&texts.join("\r\n"), replies.first()?, output),
    }
    Some(())
}

/// A field's value for the whole cluster, unless the first node's is to stand for it.
fn total(name: &str, is_all_totals: bool, fields: &IndexMap<&str, Vec<&str>>) -> Option<String> {
    let values = fields.get(name)?;
    let sum_of = |name: &str| sum(fields.get(name)?.iter().copied());
    let ratio = |part, whole| Some(sum_of(part)? / sum_of(whole)?.max(1.0));
    if let Some(bytes) = name.strip_suffix("_human") {
        return Some(human(total(bytes, false, fields)?.parse().ok()?));
    }
    match name {
        // `WAIT` can count on no more than this.
        "connected_slaves" => {
            let counts = values.iter().filter_map(|it| it.parse::<u64>().ok());
            counts.min().map(|it| it.to_string())
        }
        // One shard with no limit leaves the cluster with none.
        "maxmemory" if values.contains(&"0") => Some("0".into()),
        "mem_fragmentation_ratio" => {
            ratio("used_memory_rss", "used_memory").map(|it| format!("{it:.2}"))
        }
        "used_memory_peak_time" => None,
        _ if is_all_totals && values[0].contains('=') => add_lists(values),
        _ if is_all_totals
            || name == "maxmemory"
            || TOTALS.split_whitespace().any(|it| name.starts_with(it)) =>
        {
            Some(like(sum_of(name)?, values[0]))
        }
        _ => None,
    }
}

/// Adds values of the form `keys=3,expires=1,avg_ttl=500`.
fn add_lists(lists: &[&str]) -> Option<String> {
    fn items(list: &str) -> impl Iterator<Item = (&str, &str)> {
        list.split(',').filter_map(|it| it.split_once('='))
    }
    let item = |list, name| match items(list).find(|it| it.0 == name) {
        Some((_, value)) => value.parse().unwrap_or(0.0),
        None => 0.0,
    };
    let sum_of = |name| lists.iter().map(|list| item(list, name)).sum::<f64>();
    let mean = |name, weight| {
        let weighted = lists.iter().map(|it| item(it, name) * item(it, weight));
        weighted.sum::<f64>() / sum_of(weight).max(1.0)
    };
    let totals = items(lists.first()?).map(|(name, first)| {
        let total = match name {
            "avg_ttl" => mean(name, "expires"),
            "usec_per_call" => mean(name, "calls"),
            _ => sum_of(name),
        };
        format!("{name}={}", like(total, first))
    });
    Some(totals.collect::<Vec<_>>().join(","))
}

fn sum<'a>(values: impl Iterator<Item = &'a str>) -> Option<f64> {
    values.map(|it| it.parse::<f64>().ok()).sum()
}

/// Writes a number with as many decimal places as `model` has.
fn like(number: f64, model: &str) -> String {
    let places = model.split_once('.').map_or(0, |(_, it)| it.len().min(9));
    format!("{number:.places$}")
}

/// A size as a server writes it for people.
fn human(bytes: f64) -> String {
    let units = (1..).map(|power| 1024_f64.powi(power)).zip("KMGTP".chars());
    match units.take_while(|&(size, _)| size <= bytes).last() {
        Some((size, unit)) => format!("{:.2}{unit}", bytes / size),
        None => format!("{bytes}B"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODES: [&str; 2] = [
        "# Memory|used_memory:1024|used_memory_human:1.00K|maxmemory:0|maxmemory_policy:noeviction||\
         # Replication|connected_slaves:2|slave0:a|slave1:b||# Keyspace|db0:keys=1,expires=1,avg_ttl=100|",
        "# Memory|used_memory:512|used_memory_human:512B|maxmemory:9|maxmemory_policy:allkeys-lru||\
         # Replication|connected_slaves:1|slave0:c||# Keyspace|db0:keys=5,expires=3,avg_ttl=500|\
         db1:keys=1,expires=0,avg_ttl=0|",
    ];

    #[test]
    fn times_for_each_call_are_weighted() {
        let sum = add_lists(&["calls=1,usec_per_call=1.0", "calls=3,usec_per_call=5.0"]);
        assert_eq!(sum.unwrap(), "calls=4,usec_per_call=4.0");
    }

    fn merged(nodes: &[&str], shards: usize) -> String {
        let replies = nodes.iter().map(|text| {
            let mut reply = Vec::new();
            encode_text(&text.replace('|', "\r\n"), b"=", &mut reply);
            reply
        });
        let (replies, mut output) = (replies.collect::<Vec<_>>(), Vec::new());
        let parts: Vec<_> = replies.iter().map(Vec::as_slice).collect();
        merge(&parts, shards, &mut output).unwrap();
        let text = text_of(&output).unwrap_or_else(|| String::from_utf8_lossy(&output));
        text.replace("\r\n", "|")
    }

    #[test]
    fn counts_are_added_up_and_the_rest_is_the_first_nodes() {
        assert_eq!(
            merged(&NODES, 2),
            "# Memory|used_memory:1536|used_memory_human:1.50K|maxmemory:0|maxmemory_policy:noeviction||\
             # Replication|connected_slaves:1|slave0:a||\
             # Keyspace|db0:keys=6,expires=4,avg_ttl=400|db1:keys=1,expires=0,avg_ttl=0|"
        );
    }

    #[test]
    fn no_total_is_given_that_lacks_a_shard() {
        assert_eq!(
            merged(&NODES, 3),
            "# Memory|maxmemory_policy:noeviction||# Replication|slave0:a|"
        );
        assert!(merged(&["# Keyspace|"], 2).starts_with("-CLUSTERDOWN"));
    }
}
