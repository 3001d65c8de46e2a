//! Real trouble between the two guests, and what `rdmux analyze` makes of it. The captures and the
//! load's results are left in `LAB_OUT`.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::*;
use crate::captures::{analyze, verdicts};
use crate::operations::rdmux;

/// Runs two flows to the far Valkey, with `meanwhile` called once they have begun. Returns the analysis,
/// and how far this device's counters rose.
fn investigate(name: &str, flow: &str, meanwhile: impl FnOnce(&mut Client)) -> (Value, Value) {
    let out = PathBuf::from(std::env::var_os("LAB_OUT").unwrap());
    let file = |extension: &str| out.join(name).with_extension(extension);
    let target = peer("rdma", VALKEY) + "?valkey_memlock=unlimited";
    let flow = |start: u8| {
        format!(
            "[[flow]]\ntarget = '{target}'\ntos = {TOS}\nstart = {start}\nduration = {}\n{flow}\n",
            6 - start
        )
    };
    std::fs::write(file("toml"), flow(0) + &flow(2)).unwrap();

    let mut valkey = Client::connect(&peer("tcp", VALKEY));
    valkey.call("FLUSHALL");
    let flags = "-i lab0 -s 128 -B 65536 -Z root --immediate-mode -w capture udp port 4791";
    let mut capture = Process::spawn(Command::new("tcpdump").args(flags.split(' ')));
    capture.await_output("listening on");
    let mut load =
        Command::new(Path::new(env!("CARGO_BIN_EXE_rdmux")).with_file_name("rdmux-bench"));
    let mut load = Process::spawn(
        load.args(["run", "--json", "--html"])
            .args([file("html"), file("toml")]),
    );
    eventually("both flows have begun", || {
        std::thread::sleep(Duration::from_millis(200));
        valkey.call("DBSIZE") == ":2\r\n"
    });
    meanwhile(&mut valkey);
    // Each timeout stops a flow for a second, so under loss it may not catch up.
    assert!(load.wait().success() || name == "loss" && load.output().contains("had no reply"));
    capture.terminate();
    capture.wait();
    assert!(capture.output().contains("\n0 packets dropped by kernel"));
    std::fs::copy(capture.folder().join("capture"), file("pcap")).unwrap();

    let results: Value = serde_json::from_str(load.output().lines().next().unwrap()).unwrap();
    let analysis = analyze(&file("pcap"));
    println!("{name}: {}", analysis["verdicts"]);
    (
        analysis,
        results["hosts"][0]["counters"][0]["counters"].clone(),
    )
}

/// The sum of a figure over the flows that this guest sent.
fn sent(analysis: &Value, figure: &str) -> u64 {
    let flows = analysis["flows"].as_array().unwrap().iter();
    let ours = flows.filter(|flow| flow["source"] == rdma_host());
    ours.map(|flow| flow[figure].as_u64().unwrap()).sum()
}

fn tc(words: &str) -> String {
    String::from_utf8(run(Command::new("tc").args(words.split_whitespace()), b"")).unwrap()
}

#[test]
#[ignore = "runs under lab/pair"]
fn a_clean_run_gets_no_verdict() {
    far_redis();
    let (analysis, counters) = investigate("clean", "rate = 40\nvalue-size = '16kb'", |_| {});
    assert_eq!(
        (verdicts(&analysis), analysis["warnings"].to_string()),
        (vec![], "[]".into())
    );
    // Each of the 400 requests has a few dozen bytes beside its value.
    assert!((0..400 * 100).contains(&(sent(&analysis, "goodput_bytes") - (400 << 14))));
    assert_eq!(analysis["flows"][0]["port"], VALKEY);
    assert!(analysis["flows"][0]["control_messages"]["GetServerFeature"].is_u64());
    assert_eq!(
        (&counters["sequence_naks_received"], &counters["cnps_sent"]),
        (&0.into(), &Value::Null)
    );

    let table = run(
        &mut rdmux(&["watch", "--count", "1", "--interval", "10ms"]),
        b"",
    );
    let table: String = String::from_utf8(table)
        .unwrap()
        .split_whitespace()
        .collect();
    assert!(
        table.contains("cnps_sentabsent") && table.contains("sequence_naks_received0("),
        "{table}"
    );
}

#[test]
#[ignore = "runs under lab/pair"]
fn lost_packets_are_told_from_congestion() {
    let mut redis = far_redis();
    let gaps_before = set_loss(&mut redis, "loss 0%");
    let (analysis, counters) = investigate("loss", "rate = 40\nvalue-size = '16kb'", |_| {
        netem("loss 2%")
    });
    let gaps = set_loss(&mut redis, "loss 0%") - gaps_before;
    assert_eq!(verdicts(&analysis), ["loss"]);
    assert_eq!(sent(&analysis, "naks"), gaps);
    // At the sender, Soft-RoCE counts only the NAKs that also acknowledge something.
    assert!((1..=gaps).contains(&counters["sequence_naks_received"].as_u64().unwrap()));
}

#[test]
#[ignore = "runs under lab/pair"]
fn a_bottleneck_that_marks_is_congestion() {
    far_redis();
    tc("qdisc replace dev lab0 root handle 1: tbf rate 8mbit burst 20kb limit 4mb");
    tc(
        "qdisc add dev lab0 parent 1: red limit 4mb min 40kb max 160kb avpkt 4096 burst 20 probability 0.5 bandwidth 8mbit ecn",
    );
    let (analysis, counters) = investigate("bottleneck", "rate = 40\nvalue-size = '16kb'", |_| {});
    let statistics = tc("-s qdisc show dev lab0");
    tc("qdisc del dev lab0 root");
    assert_eq!(verdicts(&analysis), ["congestion"], "{statistics}");
    assert!(
        statistics.contains(&format!("marked {} ", analysis["ecn_marks"])),
        "{statistics}"
    );
    assert_eq!(counters["sequence_naks_received"], 0);
}

#[test]
#[ignore = "runs under lab/pair"]
fn a_stalled_receiver_is_not_blamed_on_the_fabric() {
    far_redis();
    // Large values fill Valkey's window.
    let stall = |valkey: &mut Client| assert_eq!(valkey.call("DEBUG SLEEP 3.5"), OK);
    let (analysis, _) = investigate("stall", "rate = 40\nvalue-size = '16kb'", stall);
    assert_eq!(verdicts(&analysis), ["slow-receiver"]);
    assert!(sent(&analysis, "grant_wait_ns") > 2_000_000_000);

    // Small messages use up the receives of a proxy that has been stopped.
    let mut redis = far_redis();
    let flags = [DEDICATED, &["--ring-size", "32KiB"]].concat();
    let proxy = proxy(&peer("rdma", OPEN_GATEWAY), &flags);
    let mut client = served(&proxy);
    client.call("SUBSCRIBE c");
    let (analysis, counters) = investigate("unready", "rate = 2", |_| {
        let refusals = || device_counter("send_rnr_err");
        let before = refusals();
        proxy.process.pause();
        eventually("the device has refused many", || {
            (0..20).for_each(|_| drop(redis.call("PUBLISH c m")));
            refusals() > before + 200
        });
        proxy.process.resume();
    });
    assert_eq!(verdicts(&analysis), ["slow-receiver"]);
    assert!(analysis["rnrs"].as_u64() > Some(0));
    assert!(counters["out_of_receives"].as_u64() > Some(0));
}
