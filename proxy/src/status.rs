//! `rdmux status`: asking running processes, and printing what they say.

use std::io::{self, Write};

use anyhow::Result;
use rdmux_diagnose::page::Table;
use rdmux_diagnose::units::{printable, show_size};
use rdmux_transport::Address;

use crate::control::{self, Question};
use crate::report::{CacheView, RingView, Status};

const RING_HEADINGS: &str = "|Queue pair|tx.offset|tx.posted|rx.offset|rx.pos";

/// Asks the process that listens on `address`, or with none every process.
pub(crate) fn run(address: Option<&Address>, as_json: bool) -> Result<()> {
    let found = control::ask_all(address, Question::Status, |it: &Status| {
        (it.name.clone(), it.pid)
    })?;
    let found: Vec<_> = found.into_iter().map(|it| it.1).collect();
    let mut output = io::stdout().lock();
    if as_json {
        writeln!(output, "{}", serde_json::to_string_pretty(&found)?)?;
        return Ok(());
    }
    Ok(found
        .iter()
        .try_for_each(|status| print(status, &mut output))?)
}

fn print(status: &Status, output: &mut impl Write) -> io::Result<()> {
    let title = format!(
        "{}: rdmux {}, process {}",
        status.name, status.version, status.pid
    );
    writeln!(output, "{}\n", printable(&title))?;
    if let Some(left) = status.pause_seconds_left {
        writeln!(
            output,
            "It is paused, and resumes by itself in {left:.1} s\n"
        )?;
    }
    if !status.unserved_slots.is_empty() {
        let ranges = status.unserved_slots.iter();
        let ranges: Vec<_> = ranges
            .map(|(first, last)| format!("{first}-{last}"))
            .collect();
        writeln!(
            output,
            "Slots that are not being served: {}\n",
            ranges.join(", ")
        )?;
    }
    for budget in &status.valkey_budgets {
        let outcome = match &budget.tcp {
            Some(tcp) => format!("go by {tcp}"),
            None => "wait or fail".into(),
        };
        if let Some(shortage) = &budget.shortage {
            let notice = format!(
                "Some links to {} {outcome}, since {shortage}",
                budget.address
            );
            writeln!(output, "{}\n", printable(&notice))?;
        }
    }
    let tables = [upstreams(status)]
        .into_iter()
        .chain(budgets(status))
        .chain(sentinels(status))
        .chain(status.cache.map(cache));
    for table in tables.chain([links(status), clients(status)]) {
        table.write(output)?;
        writeln!(output)?;
    }
    Ok(())
}

fn upstreams(status: &Status) -> Table {
    let mut table = Table::new("Upstream|In use|State|Last error");
    for upstream in &status.upstreams {
        let state = match (upstream.same_server, upstream.up) {
            (Some(false), _) => "another server",
            (_, Some(true)) => "up",
            (_, Some(false)) => "down",
            (_, None) => "not probed",
        };
        let is_active = if upstream.active { "yes" } else { "no" };
        table.push(vec![
            upstream.address.clone(),
            is_active.into(),
            state.into(),
            cell(upstream.last_error.as_ref()),
        ]);
    }
    table
}

fn budgets(status: &Status) -> Option<Table> {
    let mut table =
        Table::new("Valkey|Memlock|RDMA links allowed|Ours|Others'|Past the budget|TCP address");
    for budget in &status.valkey_budgets {
        table.push(vec![
            budget.address.clone(),
            budget.memlock.clone(),
            cell(budget.budget),
            budget.links.to_string(),
            cell(budget.other_links),
            budget.links_past_budget.to_string(),
            cell(budget.tcp.as_ref()),
        ]);
    }
    (!status.valkey_budgets.is_empty()).then_some(table)
}

fn sentinels(status: &Status) -> Option<Table> {
    let mut table = Table::new("Sentinel|Names|Epoch|Its role|Last error");
    for sentinel in &status.sentinels {
        table.push(vec![
            sentinel.address.clone(),
            cell(sentinel.names.as_ref()),
            cell(sentinel.epoch),
            cell(sentinel.role.as_ref()),
            cell(sentinel.last_error.as_ref()),
        ]);
    }
    (!status.sentinels.is_empty()).then_some(table)
}

fn cache(cache: CacheView) -> Table {
    let mut table = Table::new("Cache|Used|Hits|Misses|Saved");
    table.push(vec![
        show_size(cache.limit_bytes as f64),
        show_size(cache.used_bytes as f64),
        cache.hits.to_string(),
        cache.misses.to_string(),
        show_size(cache.saved_bytes as f64),
    ]);
    table
}

fn links(status: &Status) -> Table {
    let mut table = Table::new(&format!("Link|Use|To{RING_HEADINGS}|Last error"));
    for link in &status.links {
        let mut row = vec![link.id.clone(), link.usage.clone(), link.address.clone()];
        row.extend(ring(link.ring));
        row.push(cell(link.last_error.as_ref()));
        table.push(row);
    }
    table
}

fn clients(status: &Status) -> Table {
    let has_rings = status.clients.iter().any(|client| client.ring.is_some());
    let more = if has_rings { RING_HEADINGS } else { "" };
    let mut table = Table::new(&format!(
        "Client|By|From|Age|Name|User|DB|Link|In flight|Buffered|Pinned for{more}"
    ));
    for client in &status.clients {
        let mut row = vec![
            client.id.clone(),
            format!(
                "{}{}",
                client.transport,
                if client.upgraded { ", upgraded" } else { "" }
            ),
            cell(client.address.as_ref()),
            format!("{}s", client.age_seconds),
            cell(client.name.as_ref()),
            cell(client.user.as_ref()),
            cell(client.database),
            cell(client.link.as_ref()),
            client.in_flight.to_string(),
            show_size(client.buffered_bytes as f64),
            cell(client.pinned_for.as_ref()),
        ];
        row.extend(ring(client.ring).into_iter().filter(|_| has_rings));
        table.push(row);
    }
    table
}

fn ring(ring: Option<RingView>) -> [String; 5] {
    let cells = ring.map_or([None; 5], |ring| {
        let [a, b, c, d] = [ring.tx_offset, ring.tx_posted, ring.rx_offset, ring.rx_pos].map(Some);
        [ring.queue_pair.map(u64::from), a, b, c, d]
    });
    cells.map(cell)
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
