//! What somebody on the cable sees.

use super::*;

/// Writes and reads a key through a proxy, and returns every RDMA packet that this made.
fn capture(upstream: &str, flags: &[&str]) -> Vec<u8> {
    let options = "-i lab0 -U -Z root --immediate-mode -w capture udp port 4791";
    let mut tcpdump = Process::spawn(Command::new("tcpdump").args(options.split(' ')));
    tcpdump.await_output("listening on");
    let proxy = proxy(upstream, &[flags, &["--connect-timeout", "30s"]].concat());
    let (mut client, value) = (served(&proxy), b"telltale-value".repeat(2000));
    assert_eq!(
        client.call_with(&[b"SET", b"telltale-key", &value]),
        OK.as_bytes()
    );
    assert!(client.call_with(&[b"GET", b"telltale-key"]) == bulk(&value));
    let read = || std::fs::read(tcpdump.folder().join("capture")).unwrap();
    eventually("both directions are captured", || {
        read().len() > 2 * value.len()
    });
    read()
}

#[test]
#[ignore = "runs under lab/pair"]
fn a_capture_of_an_encrypted_link_holds_no_key_and_no_value() {
    let (reply, ca) = (
        far_redis().call("GET authority"),
        tempfile::NamedTempFile::new().unwrap(),
    );
    std::fs::write(&ca, reply.split_once("\r\n").unwrap().1).unwrap();
    let flags = [
        "--upstream-ca",
        ca.path().to_str().unwrap(),
        "--upstream-server-name",
        "localhost",
    ];
    let holds = |packets: &[u8], text: &[u8]| packets.windows(text.len()).any(|it| it == text);
    assert!(holds(
        &capture(&peer("rdma", OPEN_GATEWAY), &[]),
        b"telltale-key"
    ));
    assert!(!holds(
        &capture(&peer("rdma+tls", ENCRYPTED_GATEWAY), &flags),
        b"telltale"
    ));
}
