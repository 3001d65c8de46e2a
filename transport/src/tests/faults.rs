//! A faulty peer loses its own link, and nothing else.

use std::io::Write;

use rdmux_protocol::Violation;
use rdmux_protocol::control::{Grant, Message};
use rdmux_protocol::ring::Operation;

use super::harness::{Host, Site};
use super::suite;
use crate::Error;

suite!([rdma, urma, shm]: an_overrun, a_malformed_message, a_flood_of_grants);

pub(super) const RING: u64 = 16 << 10;
const WINDOW: u32 = RING as u32 / 4;

/// Has a peer post what `fault` makes of its window and a neighbour's, and returns the error that
/// its link ends with. The neighbour shares the victim's reactor, and must not notice.
pub(super) fn suffer(site: &Site, fault: impl Fn(Grant, Grant) -> Vec<Operation>) -> Error {
    let (mut victim, mut faulty, mut neighbour) =
        (Host::new(RING), Host::new(RING), Host::new(RING));
    let (sound_id, sound_far) = site.join(&mut neighbour, &mut victim);
    let (faulty_id, faulty_far) = site.join(&mut faulty, &mut victim);
    let mut sound = neighbour.blocking(sound_id);
    sound
        .write_all(b"before")
        .and_then(|()| sound.flush())
        .unwrap();
    victim.blocking(sound_far).expect(b"be");

    let window = faulty.reactor.ring(faulty_id).window().unwrap();
    let mut other = sound.host.reactor.ring(sound_id).window().unwrap();
    other.address -= 6;
    for operation in fault(window, other) {
        faulty.reactor.post_raw(faulty_id, operation);
    }
    let error = victim.blocking(faulty_far).failure();

    sound
        .write_all(b" and after")
        .and_then(|()| sound.flush())
        .unwrap();
    victim.blocking(sound_far).expect(b"fore and after");
    error
}

pub(super) fn write(window: Grant, length: u32) -> Vec<Operation> {
    let target = Grant { length, ..window };
    vec![Operation::Write { source: 0, target }]
}

fn an_overrun(site: &Site) {
    let error = suffer(site, |window, _| write(window, WINDOW + 1));
    let violation = Violation::Overrun {
        announced: WINDOW + 1,
        room: WINDOW,
    };
    assert_eq!(error, violation.into());
}

fn a_malformed_message(site: &Site) {
    let error = suffer(site, |_, _| vec![Operation::Send([0xee; 32])]);
    assert_eq!(error, Violation::UnknownOpcode(0xeeee).into());
}

fn a_flood_of_grants(site: &Site) {
    let error = suffer(site, |window, _| {
        vec![Message::RegisterXferMemory(window).into(); 17]
    });
    assert_eq!(error, Violation::Flood("RegisterXferMemory").into());
}
