//! Proving a path with large values. Small requests pass on one that drops large packets.

use std::fmt::Display;
use std::time::Instant;

use rdmux_client::{Connection, Error, Resp3Frame};
use rdmux_diagnose::Finding;

use crate::discovery::try_full_packets;

const CHECK: &str = "transfer";

/// Below 1 MiB, which is the lowest limit that a server can be given for a request.
const SIZE: usize = 1_000_000;
const ROUNDS: usize = 4;

/// Sends large values with `ECHO`, which changes no data. After an `Err`, the link is of no further use.
pub(super) fn check(connection: &mut Connection) -> Result<Finding, Finding> {
    try_full_packets(connection).map_err(explain_loss)?;
    // Without a login, the server would close the link at a larger request.
    if let Err(Error::Server(refusal)) = connection.call(["ECHO", ""]) {
        let message = format!("8 KiB reached the server, which will not echo: {refusal}");
        return Ok(Finding::ok(CHECK, message));
    }
    let (start, mut value) = (Instant::now(), vec![0; SIZE]);
    for _ in 0..ROUNDS {
        fastrand::fill(&mut value);
        let echo = connection
            .call([&b"ECHO"[..], &value])
            .map_err(explain_loss)?;
        if echo.as_bytes() != Some(&value) {
            let finding = Finding::ok(CHECK, "the server echoed other bytes than it was sent");
            return Err(
                finding.fail("Do not use this path. Update the card's firmware and rdma-core")
            );
        }
    }
    let (megabytes, transport) = (
        ROUNDS * SIZE / 1_000_000,
        connection.config().address.transport(),
    );
    let message = format!(
        "{megabytes} MB went each way over {transport}, unchanged, in {} ms",
        start.elapsed().as_millis()
    );
    Ok(Finding::ok(CHECK, message))
}

pub(super) fn explain_loss(error: impl Display) -> Finding {
    Finding::ok(CHECK, format!("a large request was lost: {error}"))
        .fail("Compare the MTU of both hosts' interfaces, and of the switches between: ip link")
}
