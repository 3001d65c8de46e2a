//! Who may connect. A client must gain no right by coming through rdmux.

use std::ffi::CString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::{Gid, Uid, User, geteuid, getgrouplist};
use rdmux_engine::Admission;
use rdmux_transport::{Address, Incoming};

use crate::settings::Settings;

const NOT_ALLOWED: &str = "DENIED rdmux does not admit clients from this address. \
    Give it an --allow that covers the address";

/// The permission bits of a file's mode.
const READ: u32 = 4;
const WRITE: u32 = 2;
const SEARCH: u32 = 1;

/// `server` is the address in use. Returns `None` for a client on loopback that is not known to have the rights
/// that rdmux connects with, which is for the [`Doorkeeper`](super::doorkeeper::Doorkeeper) to judge.
pub(super) fn of(incoming: &Incoming, server: &Address, settings: &Settings) -> Option<Admission> {
    let peer = incoming.peer();
    let is_allowed = peer.address.is_some_and(|address| {
        let ip = address.ip().to_canonical();
        settings.allow.iter().any(|network| network.contains(&ip))
    });
    Some(match (peer.is_local, is_allowed) {
        (true, true) => Admission::Local,
        (false, true) => Admission::Allowed,
        // Whoever can open one of our socket files is meant to.
        (true, false) if peer.address.is_none() => Admission::Local,
        (true, false) if has_our_rights(incoming, server, settings) => Admission::Local,
        (true, false) => return None,
        (false, false) if settings.allow.is_empty() => Admission::IfPasswordIsDemanded,
        (false, false) => Admission::Refused(NOT_ALLOWED),
    })
}

/// Any user can reach a port on loopback, but the server may be guarded by the permissions of a file: its socket,
/// or the key of our certificate.
fn has_our_rights(incoming: &Incoming, server: &Address, settings: &Settings) -> bool {
    let socket = match server.carrier() {
        Address::Unix(path) | Address::Shm(path) => Some((path, WRITE)),
        _ => None,
    };
    let key = settings.upstream_key.as_ref().map(|path| (path, READ));
    if socket.is_none() && key.is_none() {
        return true;
    }
    let user = incoming.socket().and_then(rdmux_channel::peer_user);
    user.map(Uid::from_raw).is_some_and(|user| {
        let mut files = socket.into_iter().chain(key);
        user.is_root() || user == geteuid() || files.all(|(path, bit)| may_open(user, path, bit))
    })
}

fn may_open(user: Uid, path: &Path, permission: u32) -> bool {
    let has = |path: &Path, bit: u32| {
        fs::metadata(path).is_ok_and(|file| {
            let [owner, group, others] = [6, 3, 0].map(|shift| file.mode() >> shift & bit != 0);
            match () {
                _ if file.uid() == user.as_raw() => owner,
                _ if group != others && is_in_group(user, Gid::from_raw(file.gid())) => group,
                _ => others,
            }
        })
    };
    fs::canonicalize(path).is_ok_and(|path| {
        has(&path, permission) && path.ancestors().skip(1).all(|folder| has(folder, SEARCH))
    })
}

fn is_in_group(user: Uid, group: Gid) -> bool {
    let groups = |user: User| getgrouplist(&CString::new(user.name).ok()?, user.gid).ok();
    (User::from_uid(user).ok().flatten().and_then(groups)).is_some_and(|it| it.contains(&group))
}
