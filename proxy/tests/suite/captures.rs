//! `rdmux analyze`, on packets that Scapy writes, and beside tshark.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rdmux_testkit::{Process, run};
use serde_json::{Value, json};

use crate::operations::{outcome, rdmux};

pub(crate) fn analyze(capture: &Path) -> Value {
    let output = run(rdmux(&["analyze", "--json"]).arg(capture), b"");
    let output = String::from_utf8(output).unwrap();
    serde_json::from_str(output.lines().last().unwrap()).unwrap()
}

pub(crate) fn verdicts(analysis: &Value) -> Vec<&str> {
    let verdicts = analysis["verdicts"].as_array().unwrap().iter();
    verdicts
        .map(|verdict| verdict["kind"].as_str().unwrap())
        .collect()
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    files
        .filter(|path| path.to_string_lossy().contains(".pcap"))
        .collect()
}

/// Counts from the fields that tshark decodes. It has none for FECN and BECN, which share a byte.
fn check_against_tshark(capture: &Path) {
    let fields = "infiniband.bth.opcode infiniband.bth infiniband.aeth.syndrome ip.dsfield.ecn ipv6.tclass.ecn";
    let mut tshark = Command::new("tshark");
    // In a tunnel, the last IP header is the packet's own.
    tshark
        .args(["-n", "-E", "occurrence=l", "-T", "fields", "-r"])
        .arg(capture);
    tshark.args(fields.split(' ').flat_map(|field| ["-e", field]));
    let output = tshark.output().expect("tshark must be installed");
    assert!(output.status.success(), "{capture:?}");

    let (mut counts, mut opcodes) = (BTreeMap::<&str, u64>::new(), BTreeMap::<String, u64>::new());
    let (mut distinct, mut repeats) = (HashSet::new(), 0);
    for line in String::from_utf8(output.stdout).unwrap().lines() {
        let [opcode, header, syndrome, ecn, ecn6] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}");
        };
        let bits = header
            .get(8..10)
            .map_or(0, |byte| u8::from_str_radix(byte, 16).unwrap());
        let (number, syndrome) = (
            opcode.parse::<u8>().ok(),
            syndrome.parse::<u8>().unwrap_or(0),
        );
        for (name, is_one) in [
            ("packets", true),
            ("rdma_packets", number.is_some()),
            ("ecn_marks", number.is_some() && (ecn == "3" || ecn6 == "3")),
            ("fecns", bits & 0x80 != 0),
            ("becns", bits & 0x40 != 0),
            ("cnps", matches!(number, Some(0x80 | 0x81))),
            ("rnrs", syndrome >> 5 == 1),
            ("naks", syndrome >> 5 == 3),
        ] {
            *counts.entry(name).or_default() += u64::from(is_one);
        }
        if let Some(number) = number {
            *opcodes.entry(opcode.into()).or_default() += 1;
            // The queue pair and the sequence number, less the byte between them.
            repeats += u64::from(
                number <= 12 && !distinct.insert(format!("{}{}", &header[10..16], &header[18..])),
            );
        }
    }
    let ours = analyze(capture);
    assert_eq!(ours["opcodes"], json!(opcodes), "{capture:?}");
    for (name, count) in &counts {
        assert_eq!(ours[name], *count, "{name} in {capture:?}");
    }
    // Those whose first sending was not captured are no repeats to tshark.
    assert!(
        ours["retransmissions"].as_u64() >= Some(repeats),
        "{capture:?}"
    );
    println!(
        "{capture:?} agrees: {counts:?}, {repeats} repeats in {} retransmissions",
        ours["retransmissions"]
    );
}

#[test]
#[ignore = "needs tshark, and captures in CAPTURES_DIR"]
fn real_captures_agree_with_tshark() {
    let files = files_in(Path::new(
        &std::env::var_os("CAPTURES_DIR").expect("CAPTURES_DIR must be set"),
    ));
    assert!(!files.is_empty());
    files.iter().for_each(|file| check_against_tshark(file));
}

/// The name has these run with the other tests that need `lab/clients`.
mod clients {
    use super::*;

    #[test]
    #[ignore = "needs lab/clients"]
    fn packets_that_scapy_wrote_are_understood() {
        let folder = crate::clients::folder();
        let mut scapy = Process::spawn(
            Command::new(folder.join("venv/bin/python")).arg(folder.join("captures.py")),
        );
        assert!(scapy.wait().success());
        let files = files_in(scapy.folder());
        assert_eq!(files.len(), 21);
        for file in &files {
            if file.to_string_lossy().contains("story-") {
                check_story(file);
            }
            check_against_tshark(file);
        }
        check_recovery(&scapy.folder().join("recovery.pcap"));
        check_pauses(&scapy.folder().join("pauses.pcap"));
        check_stalls(scapy.folder());
        check_copies(&scapy.folder().join("forwarded"));
        for (name, expected) in [("early-timer", &[][..]), ("timeout", &["loss"])] {
            let analysis = analyze(&scapy.folder().join(name));
            assert_eq!(analysis["retransmissions"], 1);
            assert_eq!(verdicts(&analysis), expected);
        }
        check_damage(scapy.folder());
        let warnings = analyze(&scapy.folder().join("dynamic"))["warnings"].to_string();
        assert!(
            warnings.contains("3 packets") && warnings.contains("(DC)"),
            "{warnings}"
        );
    }

    /// Every format and carrier holds the same eleven packets.
    fn check_story(file: &Path) {
        let analysis = analyze(file);
        let flow = &analysis["flows"][0];
        let expected = json!({
            "packets": 6, "goodput_bytes": 400, "source_queue_pair": 10, "destination_queue_pair": 20,
            "cnps": 1, "becns": 2, "naks": 1, "rnrs": 1, "retransmissions": 3, "retransmissions_for_loss": 2,
            "missing_packets": 0,
        });
        for (name, value) in expected.as_object().unwrap() {
            assert_eq!(flow[name], *value, "{name} in {file:?}");
        }
        assert_eq!(analysis["flows"].as_array().unwrap().len(), 1);
        assert_eq!(
            flow["ecn_marks"].as_u64().unwrap() + flow["fecns"].as_u64().unwrap(),
            1
        );
        assert!(
            (flow["notification_delay"]["mean_seconds"].as_f64().unwrap() - 100e-6).abs() < 2e-6,
            "{file:?}"
        );
        assert_eq!(verdicts(&analysis), ["congestion", "loss", "slow-receiver"]);
    }

    fn check_recovery(file: &Path) {
        let analysis = analyze(file);
        assert_eq!(verdicts(&analysis), ["congestion"]);
        let fall = &analysis["flows"][0]["slowdown"];
        // Nine tenths of the rate is back after 8.7 ms.
        for (name, expected) in [
            ("at_seconds", 0.01),
            ("from_bytes_per_second", 1e7),
            ("to_bytes_per_second", 2.5e6),
            ("recovery_seconds", 8.7e-3),
        ] {
            assert!(
                (fall[name].as_f64().unwrap() / expected - 1.0).abs() < 0.2,
                "{fall}"
            );
        }
        let (is_ok, text) =
            outcome(rdmux(&["analyze", "--from", "15ms", "--to", "16ms"]).arg(file));
        assert!(is_ok && text.contains("No sign of congestion"), "{text}");
    }

    fn check_pauses(file: &Path) {
        let analysis = analyze(file);
        assert_eq!(
            (verdicts(&analysis), &analysis["pauses"]),
            (vec!["pause"], &3.into())
        );
        assert_eq!(analysis["pausers"][0]["mac"], "02:00:00:00:00:09");
        assert_eq!(
            [0, 1].map(|flow| &analysis["flows"][flow]["pauses"]),
            [3, 1]
        );
    }

    fn check_stalls(folder: &Path) {
        for (name, flags, wait) in [
            ("stall", &[][..], "2 s"),
            ("stall", &["--from", "4500ms"], "1.5 s"),
            ("stall", &["--to", "5500ms"], "1.5 s"),
            ("stall-joined-late", &[], "2 s"),
            ("stall-unfinished", &[], "1 s"),
            ("stall-clock-set", &[], "2 s"),
        ] {
            let (is_ok, text) = outcome(rdmux(&["analyze"]).args(flags).arg(folder.join(name)));
            assert!(
                is_ok && text.contains(&format!("waited {wait} for grants")),
                "{name}: {text}"
            );
            assert_eq!(
                text.contains("stamped seconds earlier"),
                name == "stall-clock-set"
            );
        }
    }

    fn check_copies(file: &Path) {
        let analysis = analyze(file);
        assert_eq!(verdicts(&analysis), ["congestion"]);
        assert_eq!(
            ["goodput_bytes", "ecn_marks"].map(|name| &analysis[name]),
            [1000, 10]
        );
    }

    fn check_damage(folder: &Path) {
        for (name, reason) in [
            ("tcp-only", "no RDMA among its 1 packets"),
            ("too-short", "-s 128"),
        ] {
            let (is_ok, text) = outcome(rdmux(&["analyze"]).arg(folder.join(name)));
            assert!(!is_ok && text.contains(reason), "{text}");
        }
        for name in [
            "story-plain.pcap",
            "story-next.pcapng",
            "story-zipped.pcap.gz",
        ] {
            let (whole, cut) = (fs::read(folder.join(name)).unwrap(), folder.join("cut"));
            fs::write(&cut, &whole[..whole.len() - 22]).unwrap();
            let analysis = analyze(&cut);
            assert!(
                analysis["warnings"][0]
                    .as_str()
                    .unwrap()
                    .contains("only its first"),
                "{name}"
            );
            assert!(
                (8..11).contains(&analysis["packets"].as_u64().unwrap()),
                "{name}"
            );
        }
    }
}

#[test]
fn a_file_of_another_kind_is_named_and_left_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (bytes, kind) in [
        (&b""[..], "it is empty"),
        (b"12:00:00 IP a > b\n", "it is text"),
        (b"\x28\xb5\x2f\xfd\0\0", "zstd"),
        (b"\xd4\xc3\xb2\xa1\x02\0", "cut short"),
        (
            b"\xd4\xc3\xb2\xa1\x02\0\x04\0\0\0\0\0\0\0\0\0\xff\xff\0\0\x01\0\0\0",
            "no packets",
        ),
    ] {
        fs::write(&file, bytes).unwrap();
        let (is_ok, text) = outcome(rdmux(&["analyze"]).arg(file.path()));
        assert!(!is_ok && text.contains(kind), "{text}");
    }
    let (is_ok, text) = outcome(rdmux(&["analyze", "--html"]).args([file.path(); 2]));
    assert!(!is_ok && text.contains("overwrite"), "{text}");
}
