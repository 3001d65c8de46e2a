//! `rdmux status`: asking running processes, and printing what they say.

use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use rdmux_transport::Address;
use tabwriter::TabWriter;

use super::Status;
use super::report::RingView;
use crate::server::control;

const RING_HEADINGS: &str = "QP\tTX.OFFSET\tTX.POSTED\tRX.OFFSET\tRX.POS";

/// Asks the process that listens on `address`, or with none every process.
pub(crate) fn run(address: Option<&Address>, as_json: bool) -> Result<()> {
    let names = match address {
        Some(address) => control::names_for(address),
        None => control::all_names().context("cannot list this host's sockets")?,
    };
    let (mut found, mut failure) = (Vec::<Status>::new(), None);
    for name in names {
        match control::ask_status(&name) {
            Ok(Some(status))
                if found
                    .iter()
                    .all(|other| other.name != status.name || other.pid != status.pid) =>
            {
                found.push(status);
            }
            Ok(_) => {}
            Err(error) => {
                failure = Some(error.context(format!("cannot ask {}", name.escape_debug())))
            }
        }
    }
    match (found.is_empty(), failure) {
        (true, Some(error)) => return Err(error),
        (true, None) => bail!(
            "no rdmux is listening {}. Run this on its host, and in its container if it has one",
            address.map_or("here".into(), |address| format!("on {address}"))
        ),
        (false, Some(error)) => eprintln!("warning: {error:#}"),
        (false, None) => {}
    }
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
    let (name, version) = (text(Some(&status.name)), text(Some(&status.version)));
    let table = &mut TabWriter::new(output);
    writeln!(table, "{name}: rdmux {version}, process {}", status.pid)?;

    writeln!(table, "\nUPSTREAM\tIN USE\tSTATE\tLAST ERROR")?;
    for upstream in &status.upstreams {
        let state = match (upstream.same_server, upstream.up) {
            (Some(false), _) => "another server",
            (_, Some(true)) => "up",
            (_, Some(false)) => "down",
            (_, None) => "not probed",
        };
        let (address, error) = (
            text(Some(&upstream.address)),
            text(upstream.last_error.as_ref()),
        );
        let is_active = if upstream.active { "yes" } else { "no" };
        writeln!(table, "{address}\t{is_active}\t{state}\t{error}")?;
    }

    writeln!(table, "\nLINK\tUSE\tTO\t{RING_HEADINGS}\tLAST ERROR")?;
    for link in &status.links {
        let cells = [&link.id, &link.usage, &link.address].map(|cell| text(Some(cell)));
        let error = text(link.last_error.as_ref());
        writeln!(table, "{}\t{}\t{error}", cells.join("\t"), ring(link.ring))?;
    }

    let has_rings = status.clients.iter().any(|client| client.ring.is_some());
    write!(
        table,
        "\nCLIENT\tBY\tFROM\tAGE\tNAME\tUSER\tDB\tLINK\tIN FLIGHT\tPINNED FOR"
    )?;
    writeln!(
        table,
        "{}",
        if has_rings {
            format!("\t{RING_HEADINGS}")
        } else {
            String::new()
        }
    )?;
    for client in &status.clients {
        let mut cells = vec![
            text(Some(&client.id)),
            text(Some(&client.transport)),
            text(client.address.as_ref()),
            format!("{}s", client.age_seconds),
            text(client.name.as_ref()),
            text(client.user.as_ref()),
            text(client.database),
            text(client.link.as_ref()),
            client.in_flight.to_string(),
            text(client.pinned_for.as_ref()),
        ];
        cells.extend(has_rings.then(|| ring(client.ring)));
        writeln!(table, "{}", cells.join("\t"))?;
    }
    writeln!(table)?;
    table.flush()
}

fn ring(ring: Option<RingView>) -> String {
    let cells = ring.map_or([None; 5], |ring| {
        let counters = [ring.tx_offset, ring.tx_posted, ring.rx_offset, ring.rx_pos];
        let [a, b, c, d] = counters.map(Some);
        [ring.queue_pair.map(u64::from), a, b, c, d]
    });
    cells.map(text).join("\t")
}

/// A cell. Clients choose their names, so nothing in one may move the cursor or start a column.
fn text(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| crate::printable(&value.to_string()))
}
