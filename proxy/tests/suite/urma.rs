//! The main job over `urma://`, on the software device, or on the library that `TEST_LIBURMA` names.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use rdmux_testkit::{Rdmux, Server, eventually, run};
use tempfile::TempDir;

use crate::operations::{outcome, rdmux, status};
use crate::rig::*;

/// A folder in which the loader finds liburma.
fn library_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let library =
        std::env::var_os("TEST_LIBURMA").unwrap_or_else(|| rdmux_urma_device::library().into());
    // The real one looks for its providers beside itself.
    symlink(
        Path::new(&library).with_file_name("urma"),
        folder.path().join("urma"),
    )
    .unwrap();
    symlink(library, folder.path().join("liburma.so.0")).unwrap();
    folder
}

#[test]
fn redis_tools_reach_redis() {
    let (server, folder) = (Server::redis(&[]), library_folder());
    let start = |role, listen, upstream: &str, flags: &[&str]| {
        Rdmux::start(command(role, listen, upstream, flags).env("LD_LIBRARY_PATH", folder.path()))
    };
    let mut gateway = start(
        "gateway",
        "urma://127.0.0.1:0",
        &server.url(),
        &["--threads", "2"],
    );
    for mode in ["shared", "dedicated"] {
        let mut proxy = start("proxy", LOOPBACK, &gateway.url, &["--mode", mode]);
        server.client().call("FLUSHALL");
        check_redis_tools(&proxy, &server);
        check_last_commands(&proxy, &server);
        check_blocked_client_leaves(&proxy, &server);
        let _client = served(&proxy);
        assert!(status(&proxy)["links"][0]["ring"]["queue_pair"].is_u64());
        proxy.process.terminate();
        assert!(proxy.process.wait().success());
        let log = proxy.process.output();
        assert!(
            log.contains("over urma") && !log.contains("misuse") && !log.contains("WARN"),
            "{log}"
        );
    }

    let (is_ok, report) =
        outcome(rdmux(&["doctor", &gateway.url]).env("LD_LIBRARY_PATH", folder.path()));
    assert!(
        is_ok && report.contains("test0 has fd00::1") && report.contains("µs over urma"),
        "{report}"
    );
    let proxy = start("proxy", LOOPBACK, &gateway.url, DEDICATED);
    let mut client = served(&proxy);
    gateway.process.kill();
    assert_eq!(client.rest(), "");
    assert!(!gateway.process.output().contains("misuse"));
    check_unreachable(
        &start("proxy", LOOPBACK, &server.url().replace("tcp", "urma"), &[]),
        "Use urma:// at both ends",
    );
}

#[test]
fn a_slow_bind_or_teardown_holds_up_no_other_link() {
    let (server, folder) = (Server::redis(&[]), library_folder());
    let hold = folder.path().join("hold");
    let start = |command: &mut Command| Rdmux::start(command.env("LD_LIBRARY_PATH", folder.path()));
    let gateway = start(
        command("gateway", "urma://127.0.0.1:0", &server.url(), &[]).env("URMA_TEST_HOLD", &hold),
    );
    let proxy = start(&mut command("proxy", LOOPBACK, &gateway.url, DEDICATED));
    let (mut bystander, leaving) = (served(&proxy), served(&proxy));

    fs::write(&hold, "").unwrap();
    drop(leaving);
    let mut joining = proxy.client();
    joining.send("PING");
    eventually("both calls are held", || {
        gateway.process.output().matches("holding a call").count() >= 2
    });
    assert_eq!(bystander.call("PING"), "+PONG\r\n");
    fs::remove_file(&hold).unwrap();
    assert_eq!(joining.text(), "+PONG\r\n");
}

#[test]
fn what_a_host_lacks_is_named() {
    let (device, old, broken) = (
        library_folder(),
        tempfile::tempdir().unwrap(),
        tempfile::tempdir().unwrap(),
    );
    let mut compiler = Command::new("cc");
    compiler
        .args(["-shared", "-xc", "-", "-o"])
        .arg(old.path().join("liburma.so.0"));
    run(
        &mut compiler,
        b"int urma_init(void *settings) { return 0; }",
    );
    // Even on a host that has the real one, this is found first and fails to load.
    fs::write(broken.path().join("liburma.so.0"), "").unwrap();
    for (folder, fault, reason) in [
        (&broken, "", "library is missing"),
        (&old, "", "older layout"),
        (&device, "init", "no provider"),
        (&device, "no-device", "there is no device"),
    ] {
        for mut command in [
            command("gateway", "urma://127.0.0.1:0", ":1", &[]),
            rdmux(&["doctor", "urma://127.0.0.1:1"]),
        ] {
            let output = failure(
                command
                    .env("LD_LIBRARY_PATH", folder.path())
                    .env("URMA_TEST_FAULT", fault),
            );
            assert!(
                output.contains(reason) && !output.contains("misuse"),
                "{output}"
            );
        }
    }
}
