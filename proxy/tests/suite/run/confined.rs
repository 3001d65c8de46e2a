//! A program that runs under a seccomp filter without the library runs under it with the library.

use rdmux_testkit::Server;

use super::*;
use crate::rig::*;

/// The number of a system call on this architecture.
fn number(name: &str) -> String {
    let text = format!("#include <sys/syscall.h>\nSYS_{name}\n");
    let mut shell = Command::new("sh");
    shell.args(["-c", "printf %s \"$0\" | cc -E -P -", &text]);
    printed(&mut shell).trim().into()
}

/// Tries a filter that kills for each system call in turn. Those in `excused` may kill only with the library.
fn check_every_call(when: &str, variables: &[&str], excused: &[&str]) {
    let (program, server) = (Program::build("filters.c"), Server::redis(&[]));
    let path = format!("unix://{}/proxy", server.process.folder().display());
    let excused: Vec<_> = excused
        .iter()
        .map(|it| format!("survives {}", number(it)))
        .collect();
    for listen in [LOOPBACK, &path] {
        let proxy = Rdmux::start(&mut command("proxy", listen, &server.url(), &[]));
        let mut plain = program.command(&proxy, when);
        plain.envs(variables.iter().map(|it| (it, "1")));
        let (actual, expected) = (printed(&mut preloaded(&[], &plain)), printed(&mut plain));
        let survives = |line: &&str| {
            actual
                .lines()
                .chain(excused.iter().map(|it| &**it))
                .any(|it| it == *line)
        };
        let lost: Vec<_> = expected.lines().filter(|it| !survives(it)).collect();
        assert!(
            lost.is_empty(),
            "by {listen}, only without the library: {lost:?}"
        );
        assert!(expected.lines().count() > 400);
    }
}

#[test]
fn a_filter_from_before_the_exec_kills_for_no_call_of_the_librarys() {
    check_every_call("launched", &[], &[]);
}

#[test]
fn a_filter_that_the_parent_has_too_kills_for_no_call_of_the_librarys() {
    check_every_call("inherited", &[], &[]);
}

#[test]
fn a_filter_from_before_the_connection_kills_for_no_call_of_the_librarys() {
    check_every_call("started", &["BY_PRCTL"], &[]);
}

#[test]
fn a_filter_from_after_the_upgrade_kills_for_no_call_of_the_librarys() {
    check_every_call("connected", &[], &[]);
}

#[test]
fn a_filter_that_the_library_did_not_see_coming_is_found_before_an_offer() {
    check_every_call(
        "started",
        &["UNSEEN"],
        &["getpid", "getsockopt", "mmap", "munmap", "openat"],
    );
}

#[test]
fn a_filter_spares_a_thread_that_was_waiting_in_the_library() {
    let (program, server) = (Program::build("filters.c"), Server::redis(&[]));
    let proxy = proxy(&server.url(), &[]);
    for call in ["fcntl", "getpid", "getsockopt", "munmap", "sched_yield"] {
        let mut sleeper = program.command(&proxy, "sleeper");
        assert_eq!(
            printed(&mut preloaded(&[], sleeper.env("CALL", number(call)))),
            ""
        );
    }
}

#[test]
fn a_containers_filter_prevents_an_upgrade_only_if_it_forbids_a_call_that_is_needed() {
    let (program, server) = (Program::build("filters.c"), Server::redis(&[]));
    let proxy = proxy(&server.url(), &[]);
    let cli = preloaded(
        &["-v"],
        redis_program("cli").args(proxy.host_and_port()).arg("PING"),
    );
    let (forks, execs) = ("\"$@\"; exit", "exec \"$@\"");
    for (action, call, script, verdict) in [
        ("refuse", "keyctl", forks, "upgraded to shared memory"),
        ("kill", "keyctl", forks, "upgraded to shared memory"),
        (
            "refuse",
            "memfd_create",
            forks,
            "its seccomp filter forbids",
        ),
        ("kill", "memfd_create", forks, "its seccomp filter forbids"),
        ("kill", "clone", execs, "set RDMUX_RUN_MAY_FORK=1"),
        (
            "kill",
            "keyctl",
            "RDMUX_RUN_MAY_FORK=1 exec \"$@\"",
            "upgraded to shared memory",
        ),
    ] {
        let mut confined = Command::new(program.path());
        confined.args([action, &number(call), "sh", "-c", script, "-"]);
        let output = printed(confined.arg(cli.get_program()).args(cli.get_args()));
        assert!(
            output.contains(verdict) && output.ends_with("PONG\n"),
            "{action} {call}: {output}"
        );
    }
}
