//! The C library's calls give the same results with the preload library as without it.

use rdmux_testkit::Server;

use super::*;
use crate::rig::*;

#[test]
fn random_sequences_give_the_same_results_and_errnos() {
    let seeds = std::env::var("CALL_SEEDS").map_or(6, |it| it.parse().unwrap());
    let (program, server) = (Program::build("random_calls.c"), Server::redis(&[]));
    let path = format!("unix://{}/proxy", server.process.folder().display());
    let mut least_by_tcp = 100;
    for (listen, flags) in [(LOOPBACK, &[][..]), (&path, &[]), (LOOPBACK, DEDICATED)] {
        let proxy = Rdmux::start(&mut command("proxy", listen, &server.url(), flags));
        for seed in 1..=seeds {
            let mut plain = program.command(&proxy, &seed.to_string());
            let actual = String::from_utf8(run(&mut preloaded(&[], &plain), b"")).unwrap();
            let expected = String::from_utf8(run(&mut plain, b"")).unwrap();
            let (actual, percent) = actual.split_once("percent by TCP: ").unwrap();
            assert!(actual.lines().count() > 500);
            for (line, pair) in actual.lines().zip(expected.lines()).enumerate() {
                assert_eq!(
                    pair.0, pair.1,
                    "{listen} {flags:?}, seed {seed}, line {line}"
                );
            }
            if listen == LOOPBACK {
                least_by_tcp = least_by_tcp.min(percent.trim().parse().unwrap());
            }
        }
    }
    assert!(least_by_tcp < 80, "the rings were hardly used");
}

#[test]
fn awkward_habits_work() {
    let (program, server) = (Program::build("habits.c"), Server::redis(&[]));
    let path = format!("unix://{}/proxy", server.process.folder().display());
    for listen in [LOOPBACK, &path] {
        let proxy = Rdmux::start(&mut command("proxy", listen, &server.url(), &[]));
        for (habit, output) in [
            ("write_unseen", ""),
            ("wait_unseen", ""),
            ("leave_a_reply_unread", ""),
            ("be_interrupted", ""),
            ("set_a_low_water_mark", ""),
            ("limit_file_sizes", ""),
            ("crowd_an_epoll", ""),
            ("nest_epolls", ""),
            ("read_and_write_at_once", ""),
            ("cancel_a_reader", ""),
            ("reuse_the_number", ""),
            ("reuse_a_reported_number", ""),
            ("pass_the_descriptor_on", ""),
            ("exec_with_a_reply_due", ":1\r\n:2\r\n"),
        ] {
            assert_eq!(
                server.client().call("EXISTS n; FLUSHALL"),
                [":0\r\n", OK].concat()
            );
            let mut process = start_upgraded(&proxy, &program.command(&proxy, habit));
            assert!(process.wait().success(), "{habit} by {listen}");
            assert_eq!(process.output(), format!("ready\n{output}"));
        }
    }
}

/// `setup` is what the shell puts before the program.
fn check_habit(setup: &str, habit: &str) {
    let (program, server) = (Program::build("habits.c"), Server::redis(&[]));
    let path = format!("unix://{}/proxy", server.process.folder().display());
    for listen in [LOOPBACK, &path] {
        let proxy = Rdmux::start(&mut command("proxy", listen, &server.url(), &[]));
        let mut process = start_upgraded(&proxy, &after(setup, &program.command(&proxy, habit)));
        assert!(process.wait().success(), "by {listen}");
    }
}

#[test]
fn an_epoll_reports_nothing_after_a_close_by_syscall() {
    check_habit("exec", "close_by_syscall");
}

#[test]
fn a_thread_can_be_cancelled_during_an_offer() {
    check_habit("exec", "cancel_a_dialler");
}

#[test]
fn a_forked_child_that_closes_a_connection_loses_its_memory_too() {
    check_habit("exec", "fork_and_close");
}

#[test]
fn a_signal_handlers_write_does_not_come_inside_another() {
    let interrupter = Program::build_with("cc", &["-shared", "-fPIC"], "interrupt.c");
    let setup = format!(
        "LD_PRELOAD=$LD_PRELOAD:{} exec",
        interrupter.path().display()
    );
    check_habit(&setup, "write_from_a_handler");
}

fn under_faketime(clock: &str, command: &Command) -> Command {
    let mut faketime = Command::new("faketime");
    faketime.args(["-f", clock]).arg(command.get_program());
    faketime.args(command.get_args());
    faketime
}

#[test]
fn waits_time_out_under_a_clock_that_stands_still() {
    let (program, server) = (Program::build("habits.c"), Server::redis(&[]));
    let proxy = proxy(&server.url(), &[]);
    let waiter = under_faketime("2030-01-01 00:00:00", &program.command(&proxy, "time_out"));
    assert!(start_upgraded(&proxy, &waiter).wait().success());
}

#[test]
fn a_wait_is_as_long_as_without_the_library_under_a_false_clock() {
    for (clock, seconds) in [("2030-01-01 00:00:00", 0.2), ("+0 x10000", 2000.0)] {
        let mut python = Command::new("python3");
        python.args([
            "-c",
            &format!("import select; select.epoll().poll({seconds})"),
        ]);
        let start = std::time::Instant::now();
        printed(&mut preloaded(&[], &under_faketime(clock, &python)));
        assert!(start.elapsed().as_millis() >= 200);
    }
}
