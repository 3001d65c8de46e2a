//! The devices' congestion and retry counters, under common names.
//!
//! The drivers' names are from Linux 6.12. Only Soft-RoCE's have been seen to count.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Host;
use crate::host::{list, read};

/// One counter, and what each driver calls it.
#[derive(Debug)]
pub struct Counter {
    /// The common name.
    pub name: &'static str,
    /// What it counts.
    pub meaning: &'static str,
    /// A device's count is the sum of those that it has. In order: mlx5, bnxt_re, irdma, rxe.
    files: &'static str,
}

const fn counter(name: &'static str, meaning: &'static str, files: &'static str) -> Counter {
    Counter {
        name,
        meaning,
        files,
    }
}

/// Every counter that is read.
#[rustfmt::skip]
pub const COUNTERS: &[Counter] = &[
    counter("ecn_marks_received", "Packets that arrived marked as having met congestion.",
        "np_ecn_marked_roce_packets rx_ecn_marked_pkts RxECNMrkd"),
    counter("cnps_sent", "Congestion notifications sent.", "np_cnp_sent tx_cnp_pkts cnpSent"),
    counter("cnps_received", "Congestion notifications received.",
        "rp_cnp_handled rp_cnp_ignored rx_cnp_pkts cnpHandled cnpIgnored"),
    counter("out_of_sequence", "Requests that arrived out of sequence.",
        "out_of_sequence oos_drop_count out_of_seq_request"),
    counter("sequence_naks_received", "Times that a peer said that a packet was missing.",
        "packet_seq_err seq_err_naks_rcvd rcvd_seq_err"),
    counter("duplicates_received", "Requests that arrived twice.", "duplicate_request dup_req"),
    counter("retries", "Times that requests were sent again for want of an answer.",
        "local_ack_timeout_err roce_adp_retrans to_retransmits tcpRetransSegs completer_retry_err"),
    counter("rnr_naks_received", "Times that a peer had no receive posted.",
        "rnr_nak_retry_err rnr_naks_rcvd rcvd_rnr_err"),
    counter("out_of_receives", "Times that this port had no receive posted.",
        "out_of_buffer rx_out_of_buffer send_rnr_err"),
    counter("retries_exhausted", "Connections that gave up.",
        "req_transport_retries_exceeded req_rnr_retries_exceeded max_retry_exceeded \
         retry_exceeded_err retry_rnr_exceeded_err"),
    counter("transmit_waits", "Ticks in which the port had data and could not send.", "port_xmit_wait"),
];

/// One port's counters at one time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reading {
    /// The device's name.
    pub device: String,
    /// The port's number.
    pub port: String,
    /// By common name. One that the device lacks is `None`, and never zero.
    pub counters: BTreeMap<String, Option<u64>>,
}

impl Host {
    /// The counters of every port.
    pub fn counters(&self) -> Vec<Reading> {
        let mut readings = Vec::new();
        for device in list(&self.device_folder("")) {
            let ports = self.device_folder(&device).join("ports");
            for port in list(&ports) {
                let value = |file: &str| {
                    let mut folders = ["hw_counters", "counters"].iter();
                    folders.find_map(|folder| {
                        read(&ports.join(&port).join(folder).join(file))?
                            .parse::<u64>()
                            .ok()
                    })
                };
                let sum = |counter: &Counter| {
                    counter
                        .files
                        .split(' ')
                        .filter_map(value)
                        .reduce(u64::saturating_add)
                };
                let counters = COUNTERS
                    .iter()
                    .map(|counter| (counter.name.into(), sum(counter)))
                    .collect();
                readings.push(Reading {
                    device: device.clone(),
                    port,
                    counters,
                });
            }
        }
        readings
    }
}

impl Reading {
    /// How much each counter has risen since its port's reading among `earlier`. A counter that has
    /// fallen was reset, and has risen by its value.
    pub fn since(&self, earlier: &[Self]) -> Self {
        let earlier = earlier
            .iter()
            .find(|old| (&old.device, &old.port) == (&self.device, &self.port));
        let mut rise = self.clone();
        for (name, value) in &mut rise.counters {
            let old = earlier.and_then(|old| *old.counters.get(name)?);
            *value = value.map(|new| new.checked_sub(old.unwrap_or(0)).unwrap_or(new));
        }
        rise
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_made_common_and_what_is_lacking_is_not_zero() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::at(root.path());
        let set = |file: &str, text: &str| {
            let path = host.device_folder(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        set("mlx5_0/ports/1/hw_counters/rp_cnp_handled", "5\n");
        set("mlx5_0/ports/1/hw_counters/rp_cnp_ignored", "2\n");
        set("mlx5_0/ports/1/counters/port_xmit_wait", "N/A (no PMA)\n");
        set("rxe0/ports/1/hw_counters/rcvd_seq_err", "9\n");
        let before = host.counters();
        set("mlx5_0/ports/1/hw_counters/rp_cnp_handled", "8\n");
        set("rxe0/ports/1/hw_counters/rcvd_seq_err", "1\n");
        let present = |reading: &Reading| -> Vec<String> {
            let counters = reading.since(&before).counters.into_iter();
            counters
                .filter_map(|(name, value)| Some(format!("{name}={}", value?)))
                .collect()
        };
        let found: Vec<_> = host.counters().iter().flat_map(present).collect();
        assert_eq!(found, ["cnps_received=3", "sequence_naks_received=1"]);
    }
}
