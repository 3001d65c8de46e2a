//! Any file is analysed or refused, and the result does not depend on how it is read.

#![no_main]

use std::io::Read;
use std::time::Duration;

use libfuzzer_sys::fuzz_target;
use rdmux_diagnose::capture::analyze;

/// Gives a few bytes at a time, as a pipe may.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let most = buffer.len().min(7);
        self.0.read(&mut buffer[..most])
    }
}

fuzz_target!(|bytes: &[u8]| {
    let all = || Duration::ZERO..Duration::MAX;
    let Ok(analysis) = analyze(bytes, all()) else {
        return;
    };
    analysis.write_text(&mut Vec::new()).unwrap();
    assert!(!analysis.page("").html().contains("NaN"));

    let json = serde_json::to_value(&analysis).unwrap();
    let flows = json["flows"].as_array().unwrap();
    for name in [
        "goodput_bytes",
        "ecn_marks",
        "cnps",
        "naks",
        "rnrs",
        "retransmissions",
    ] {
        let sum: u64 = flows.iter().map(|flow| flow[name].as_u64().unwrap()).sum();
        // Only management datagrams belong to no flow.
        assert!(
            json[name] == sum || json["management_packets"] != 0,
            "{name}"
        );
    }
    // A damaged gzip stream may yield more or less before its error.
    if !bytes.starts_with(b"\x1f\x8b") {
        let trickled = analyze(Trickle(bytes), all()).unwrap();
        assert_eq!(json, serde_json::to_value(trickled).unwrap());
    }
});
