//! Names and socket files.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::thread;

use super::harness::{Host, Site};
use crate::{Address, Error, Listener, Reactor};

#[test]
fn a_name_is_looked_up_off_the_loop() {
    let site = Site::new("tcp");
    let port = site.address.host_port().unwrap().port;
    let address = format!("localhost:{port}").parse().unwrap();
    Host::new(4096).connect(&address).unwrap();
    assert!(site.incoming().peer().is_local);
}

#[test]
fn a_socket_file_has_its_mode_and_goes_with_its_listener() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s");
    let address = Address::Unix(path.clone());
    drop(UnixListener::bind(&path).unwrap());

    let listener = Listener::bind(&address, 0o640).expect("the stale file is replaced");
    let mode = fs::metadata(&path).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o640);
    let second = Listener::bind(&address, 0o600);
    assert_eq!(second.unwrap_err(), Error::AddressInUse);
    drop(listener);
    assert!(!path.exists());
}

#[test]
fn a_file_that_is_no_socket_is_left_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let result = Listener::bind(&Address::Shm(file.path().into()), 0o600);
    assert_eq!(result.unwrap_err(), Error::AddressInUse);
    assert!(file.path().is_file());
}

#[test]
fn a_full_backlog_is_waited_out() {
    let folder = tempfile::tempdir().unwrap();
    let address = Address::Unix(folder.path().join("s"));
    let listener = UnixListener::bind(folder.path().join("s")).unwrap();
    rustix::net::listen(&listener, 0).unwrap();
    let mut host = Host::new(4096);
    host.connect(&address).unwrap();
    let second = host.reactor.connect(&address, &host.options, 0);
    listener.accept().unwrap();
    host.await_open(second).unwrap();
}

#[test]
fn a_reactor_moves_to_another_thread_and_is_woken_there() {
    let mut reactor = Reactor::new().unwrap();
    let waker = reactor.waker();
    let thread = thread::spawn(move || reactor.poll(&mut Vec::new(), None));
    waker.wake();
    thread.join().unwrap().unwrap();
}
