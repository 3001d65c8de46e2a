//! What only URMA has: the software device's faults, and the greeting over TCP.

use std::io::{Read, Write};
use std::sync::LazyLock;

use libloading::Library;

use super::harness::{Host, Site};
use crate::{Address, Error};

/// The software device, or the library that `TEST_LIBURMA` names. Once loaded, it answers to liburma's name.
pub(super) static DEVICE: LazyLock<Library> = LazyLock::new(|| {
    let path =
        std::env::var_os("TEST_LIBURMA").unwrap_or_else(|| rdmux_urma_device::library().into());
    // SAFETY: It has no constructor that touches anything but itself.
    unsafe { Library::new(path) }.unwrap()
});

/// How many calls have broken the guides' rules. The real library does not count.
pub(super) fn misuses() -> u32 {
    // SAFETY: That is its type.
    unsafe { DEVICE.get::<extern "C" fn() -> u32>(b"urma_test_misuses") }.map_or(0, |count| count())
}

#[test]
fn a_failed_request_or_jetty_ends_its_own_link_and_a_failed_device_all() {
    // SAFETY: That is its type.
    let inject =
        unsafe { DEVICE.get::<extern "C" fn(u32, u32, u32)>(b"urma_test_inject") }.unwrap();
    let (site, mut near, mut far) = (Site::new("urma"), Host::new(4096), Host::new(4096));
    let (bystander, bystanders_end) = site.join(&mut near, &mut far);
    for (status, event, reason) in [
        (9, 0, "stopped answering"),
        (15, 0, "status 15"),
        (0, 4, "failed its Jetty"),
        (0, 9, "was reset"),
    ] {
        let mut sound = near.blocking(bystander);
        sound
            .write_all(b"well")
            .and_then(|()| sound.flush())
            .unwrap();
        far.blocking(bystanders_end).expect(b"well");

        let (id, _) = site.join(&mut near, &mut far);
        inject(
            near.reactor.inspect(id).unwrap().queue_pair.unwrap(),
            status,
            event,
        );
        if status != 0 {
            near.reactor.stream(id).write_all(b"x").unwrap();
        }
        let error = near.blocking(id).failure().to_string();
        assert!(error.contains(reason), "{error}");
        near.reactor.close(id);
    }
    assert!(
        near.blocking(bystander)
            .failure()
            .to_string()
            .contains("was reset")
    );
    // The device is opened afresh, and then reset.
    let (id, _) = site.join(&mut near, &mut far);
    inject(near.reactor.inspect(id).unwrap().queue_pair.unwrap(), 0, 11);
    assert!(
        near.blocking(id)
            .failure()
            .to_string()
            .contains("was reset")
    );
}

#[test]
fn a_redis_client_at_a_urma_port_is_told_so() {
    let site = Site::new("urma");
    let mut stranger =
        std::net::TcpStream::connect(site.address.host_port().unwrap().to_string()).unwrap();
    stranger.write_all(b"*1\r\n$4\r\nPING\r\n").unwrap();
    assert!(matches!(
        Host::new(4096).accept(site.incoming()),
        Err(Error::BadUrmaPeer(_))
    ));
    let mut answer = String::new();
    stranger.read_to_string(&mut answer).unwrap();
    assert!(
        answer.starts_with("-ERR this port is for urma://"),
        "{answer}"
    );
}

#[test]
fn a_device_that_is_not_there_is_named() {
    let (address, mut host): (Address, _) = (Site::new("urma").address.clone(), Host::new(4096));
    host.options.urma_device = Some("other".into());
    assert!(
        host.connect(&address)
            .unwrap_err()
            .to_string()
            .contains("no device named other")
    );
}
