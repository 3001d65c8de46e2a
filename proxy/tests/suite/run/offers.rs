//! Each side of an offer must prove that it holds its end of the connection. Being the same user is not enough.

use rdmux_testkit::Server;

use super::*;
use crate::rig::*;

fn by_hand(url: &str, job: &str) -> Command {
    let mut python = Command::new("python3");
    python.args([&source("offers.py"), url, job]);
    python
}

#[test]
fn an_offer_for_a_connection_that_its_sender_does_not_hold_is_refused() {
    let server = Server::redis(&[]);
    let proxy = proxy(&server.url(), &[]);
    assert_eq!(
        printed(&mut by_hand(&proxy.url, "forge")),
        "no proof is refused\n\
         no proof is refused\n\
         another socket is refused\n\
         another socket's witness is refused\n\
         another call's witness is refused\n\
         the true witness is taken\n"
    );
}

#[test]
fn a_process_of_the_same_user_that_poses_as_rdmux_gains_nothing() {
    let server = Server::redis(&[]);
    let mut impostor = Process::spawn(&mut by_hand(&server.url(), "pose"));
    impostor.await_output("listening");
    let verdict = verdict(&server.port.to_string());
    assert!(
        verdict.contains("not upgraded: the answer does not prove"),
        "{verdict}"
    );
    impostor.await_output("given");
    assert!(!impostor.output().contains("socket:"));
}

#[test]
fn lingering_sockets_that_come_with_offers_hold_up_nothing() {
    let (program, server) = (Program::build("habits.c"), Server::redis(&[]));
    let proxy = proxy(&server.url(), &[]);
    proxy.process.pause();
    let mut passer = Process::spawn(&mut by_hand(&proxy.url, "linger"));
    passer.await_output("passed");
    proxy.process.resume();
    assert_eq!(upgraded(&proxy), 0);
    start_upgraded(&proxy, &program.command(&proxy, "idle"));
}
