//! A proxy or a client that stops, dies or misbehaves.

use std::thread;
use std::time::Duration;

use rdmux_testkit::Server;

use super::*;
use crate::rig::*;

fn count(server: &Server) -> u64 {
    let reply = server.client().call("INCRBY count 0");
    reply[1..].trim().parse().unwrap()
}

fn await_progress(server: &Server) {
    let before = count(server);
    eventually("it counts", || count(server) > before + 100);
}

/// The last count that the habit `count` was told, once it has ended.
fn told(mut counter: Process) -> u64 {
    assert!(counter.wait().success());
    counter
        .output()
        .split_once("told ")
        .unwrap()
        .1
        .trim()
        .parse()
        .unwrap()
}

#[test]
fn a_stopped_proxy_is_waited_for_and_a_killed_one_ends_the_connection() {
    let (program, server) = (Program::build("habits.c"), Server::redis(&[]));
    let mut proxy = proxy(&server.url(), &[]);
    let counter = start_upgraded(&proxy, &program.command(&proxy, "count"));
    for _ in 0..10 {
        await_progress(&server);
        proxy.process.pause();
        proxy.process.resume();
    }
    proxy.process.kill();
    assert!(count(&server).abs_diff(told(counter)) <= 1);
}

#[test]
fn a_program_that_only_writes_learns_that_the_proxy_was_killed() {
    let (program, server) = (Program::build("habits.c"), Server::redis(&[]));
    let mut proxy = proxy(&server.url(), &[]);
    let mut writer = start_upgraded(&proxy, &program.command(&proxy, "write_only"));
    await_progress(&server);
    proxy.process.kill();
    assert!(writer.wait().success());
}

#[test]
fn a_reset_that_follows_part_of_a_read_is_reported_by_the_next() {
    let (program, server) = (Program::build("habits.c"), Server::redis(&[]));
    let mut proxy = proxy(&server.url(), &[]);
    let mut reader = start_upgraded(&proxy, &program.command(&proxy, "meet_a_reset"));
    reader.await_output("replied");
    proxy.process.pause();
    reader.feed(b"\n");
    reader.await_output("written");
    proxy.process.kill();
    assert!(reader.wait().success());
}

#[test]
fn a_replaced_proxy_answers_all_that_ran_and_its_successor_upgrades() {
    let (program, server) = (Program::build("habits.c"), Server::redis(&[]));
    let mut proxy = proxy(&server.url(), &[]);
    for _ in 0..3 {
        server.client().call("FLUSHALL");
        let counter = start_upgraded(&proxy, &program.command(&proxy, "count"));
        await_progress(&server);
        let new = Rdmux::start(&mut command(
            "proxy",
            &proxy.url,
            &server.url(),
            &["--take-over"],
        ));
        assert!(std::mem::replace(&mut proxy, new).process.wait().success());
        assert_eq!(told(counter), count(&server));
    }
}

#[test]
fn what_a_killed_client_wrote_still_runs_and_its_memory_is_unmapped() {
    let (program, server) = (Program::build("habits.c"), Server::redis(&[]));
    let proxy = proxy(&server.url(), &[]);
    for round in 1..=5 {
        start_upgraded(&proxy, &program.command(&proxy, "die")).await_output("written");
        eventually("all have run", || count(&server) == 100 * round);
    }
    let maps = || std::fs::read_to_string(format!("/proc/{}/maps", proxy.process.id())).unwrap();
    eventually("no segment is left", || !maps().contains("memfd:rdmux"));
}

/// Waits until a process goes 100 ms with next to no processor time.
fn await_rest(process: &Process) {
    eventually("it rests", || {
        let before = process.cpu_time();
        thread::sleep(Duration::from_millis(100));
        process.cpu_time() - before < Duration::from_micros(200)
    });
}

#[test]
fn a_client_that_scribbles_on_its_rings_harms_only_itself() {
    let (program, server) = (Program::build("habits.c"), Server::redis(&[]));
    let proxy = proxy(&server.url(), &[]);
    let mut bystander = served(&proxy);
    for seed in 1..=12 {
        let mut command = program.command(&proxy, "scribble");
        let mut scribbler = start_upgraded(&proxy, command.env("SEED", seed.to_string()));
        scribbler.await_output("scribbled");
        assert_eq!(bystander.call("INCR mine"), format!(":{seed}\r\n"));
        await_rest(&proxy.process);
    }
}

#[test]
fn an_idle_program_costs_neither_side_processor_time() {
    let (program, server) = (Program::build("habits.c"), Server::redis(&[]));
    let proxy = proxy(&server.url(), &[]);
    let mut idler = start_upgraded(&proxy, &program.command(&proxy, "idle"));
    idler.await_output("idle");
    await_rest(&idler);
    await_rest(&proxy.process);
    assert_eq!(upgraded(&proxy), 1);
}
