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
