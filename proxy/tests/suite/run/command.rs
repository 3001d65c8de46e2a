//! The command itself, and which connections it upgrades.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::thread;

use rdmux_testkit::{Server, redis_program};
use rustix::thread::{Uid, set_thread_uid};

use super::*;
use crate::operations::{METRICS, metric, outcome};
use crate::rig::*;

#[test]
fn redis_cli_and_redis_benchmark_carry_every_size() {
    for flags in [&[], DEDICATED] {
        let chain = Chain::new(flags);
        let program = |name| preloaded(&[], redis_program(name).args(chain.proxy.host_and_port()));
        // HELLO's reply starts the upgrade.
        let cli = || {
            let mut cli = program("cli");
            cli.args(["-3"]);
            cli
        };
        check_values(cli, &chain.server);
        check_benchmark(|| program("benchmark"), &chain.server);
        assert!(verdict(chain.proxy.host_and_port()[3]).contains("upgraded to shared memory"));
    }
}

#[test]
fn status_and_metrics_show_upgrades_and_the_limit_is_named() {
    let (program, server) = (Program::build("habits.c"), Server::redis(&[]));
    let proxy = proxy(
        &server.url(),
        &[&METRICS[..], &["--max-upgraded-clients", "1"]].concat(),
    );
    let _plain = served(&proxy);
    let _idler = start_upgraded(&proxy, &program.command(&proxy, "idle"));
    assert_eq!(metric(&proxy, "upgraded_clients"), 1.0);
    assert_eq!(
        outcome(&mut rdmux(&["status", &proxy.url]))
            .1
            .matches("tcp, upgraded")
            .count(),
        1
    );
    assert!(verdict(proxy.host_and_port()[3]).contains("--max-upgraded-clients"));
}

#[test]
fn a_plain_server_is_left_alone() {
    let server = Server::redis(&[]);
    assert!(
        verdict(&server.port.to_string())
            .contains("not upgraded: no rdmux on this host listens there")
    );
    assert!(
        !server
            .client()
            .call("INFO errorstats")
            .contains("errorstat_")
    );
}

#[test]
#[ignore = "needs root, which it has in the guest"]
fn another_user_who_poses_as_rdmux_is_offered_nothing() {
    let server = Server::redis(&[]);
    let name = SocketAddr::from_abstract_name(format!("rdmux/{}", server.url())).unwrap();
    let impostor = thread::spawn(move || {
        set_thread_uid(Uid::from_raw(1)).unwrap();
        UnixListener::bind_addr(&name).unwrap()
    });
    let impostor = impostor.join().unwrap();
    assert!(verdict(&server.port.to_string()).contains("belongs to a different user"));
    let heard = std::io::read_to_string(impostor.accept().unwrap().0);
    assert_eq!(
        heard.map_err(|it| it.kind()),
        Ok::<_, ErrorKind>(String::new())
    );
}

#[test]
fn a_saved_library_works_in_ld_preload() {
    let (program, server) = (Program::build("habits.c"), Server::redis(&[]));
    let (proxy, library) = (
        proxy(&server.url(), &[]),
        program.0.path().join("library.so"),
    );
    run(rdmux(&["run", "--save-library"]).arg(&library), b"");
    let _process = Process::spawn(program.command(&proxy, "idle").env("LD_PRELOAD", library));
    eventually("it is upgraded", || upgraded(&proxy) == 1);
}

#[test]
fn saving_the_library_as_a_folder_suggests_a_file_in_it() {
    let folder = tempfile::tempdir().unwrap();
    let output = failure(rdmux(&["run", "--save-library", "."]).current_dir(&folder));
    assert!(
        output.contains(". is a folder") && output.contains("--save-library ./librdmux_preload.so"),
        "{output}"
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn the_exit_status_is_the_programs_or_a_shells() {
    let status = |arguments: &[&str]| Process::spawn(&mut rdmux(arguments)).wait().code();
    assert_eq!(status(&["run", "sh", "-c", "exit 7"]), Some(7));
    assert_eq!(status(&["run", "--", "no-such-program"]), Some(127));
    assert_eq!(status(&["run", "--", "/"]), Some(126));
}

#[test]
fn the_program_ignores_the_signals_that_its_parent_did() {
    let mut grep = Command::new("grep");
    grep.args(["SigIgn", "/proc/self/status"]);
    for setup in ["exec", "trap '' PIPE; exec"] {
        let ignored = |command: &Command| run(&mut after(setup, command), b"");
        assert_eq!(ignored(&preloaded(&[], &grep)), ignored(&grep));
    }
}
