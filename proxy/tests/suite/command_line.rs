//! Starting, stopping and being given the wrong thing.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rdmux_testkit::{Server, free_port};

use crate::rig::*;

#[test]
fn mistakes_are_explained_and_passwords_are_not_repeated() {
    let server = Server::redis(&[]);
    let port = free_port();
    let (loopback, by_name) = (format!(":{port}"), format!("localhost:{port}"));
    for (listen, upstream, flags, explanation) in [
        (
            LOOPBACK,
            "redis://u:hunter2@db/3",
            &[][..],
            "its own database",
        ),
        (LOOPBACK, "rmda://db", &[], "use rdma://"),
        (&server.url(), ":1", &[], "address is in use"),
        (&loopback, &by_name, &[], "connect to itself"),
        ("unix:///no/such/folder/s", ":1", &[], "folder exists"),
        (LOOPBACK, ":1", &["--tos", "106"], "applies to RDMA"),
        (LOOPBACK, ":1", &["--source", "::1"], "rdma:// upstream"),
        (LOOPBACK, ":1", &["--ring-size", "1gb"], "4KiB to 64MiB"),
        (LOOPBACK, ":1", &["--allow", "lan"], "192.0.2.0/24"),
    ] {
        let output = failure(&mut command("proxy", listen, upstream, flags));
        assert!(output.contains(explanation), "{output}");
        assert!(!output.contains("hunter2"), "{output}");
    }
}

#[test]
fn a_tls_option_of_redis_is_answered_with_the_flags_that_replace_it() {
    for (flag, replacements) in [
        ("--tls-ca-cert-file", ["--upstream-ca", "--tls-client-ca"]),
        ("--tls-cert-file", ["--tls-cert ", "--upstream-cert"]),
        ("--tls-key-file=key.pem", ["--tls-key ", "--upstream-key"]),
        ("--cacert", ["--upstream-ca", "--tls-client-ca"]),
    ] {
        let output = failure(&mut command("proxy", LOOPBACK, ":1", &["--check", flag]));
        assert!(
            replacements.iter().all(|it| output.contains(it)) && !output.contains("similar"),
            "{output}"
        );
    }
}

#[test]
fn socket_files_are_private_and_go_when_it_stops() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s");
    for (scheme, flags, mode) in [
        ("shm", &[][..], 0o600),
        ("unix", &[], 0o600),
        ("unix", &["--socket-mode", "660"], 0o660),
    ] {
        let mut gateway = gateway(&format!("{scheme}://{}", path.display()), ":1", flags);
        assert_eq!(
            fs::metadata(&path).unwrap().permissions().mode() & 0o777,
            mode
        );
        gateway.process.terminate();
        assert!(gateway.process.wait().success());
        assert!(!path.exists());
    }
}

#[test]
fn a_host_with_no_rdma_device_is_told_so() {
    // On a host that has one, the loopback address is what gets the blame.
    let has_device = Path::new("/dev/infiniband/rdma_cm").exists();
    let reason = match (cfg!(feature = "verbs"), has_device) {
        (false, _) => "no RDMA support",
        (true, false) => "no usable RDMA device",
        (true, true) => "RDMA interface",
    };
    let output = failure(&mut command("gateway", "rdma://127.0.0.1", ":1", &[]));
    assert!(output.contains(reason), "{output}");
    check_unreachable(&proxy("rdma://127.0.0.1", &[]), reason);
}

#[test]
fn shm_pointed_at_a_redis_socket_is_told_so() {
    let server = Server::redis(&["--unixsocket", "s"]);
    let url = format!("shm://{}/s", server.process.folder().display());
    check_unreachable(&proxy(&url, &[]), "Use shm:// at both ends");
}

#[test]
fn short_help_fits_a_screen_and_long_help_has_the_rest() {
    for role in ["proxy", "gateway"] {
        let [short, long] = ["-h", "--help"]
            .map(|it| crate::operations::outcome(&mut crate::operations::rdmux(&[role, it])).1);
        assert!(
            short.lines().count() <= 50 && short.contains("--upstream"),
            "{short}"
        );
        assert!(
            !short.contains("--ring-size")
                && long.contains("--ring-size")
                && long.contains("Limits:")
        );
    }
}
