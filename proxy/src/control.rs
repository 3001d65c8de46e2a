//! The control socket beside each listener, for `rdmux status`, `top`, `pause`, `resume` and `run`, and for `--take-over`.
//!
//! It is an abstract Unix socket named after the listener's address, so it needs no file and no
//! setting. Each end checks the other's user. Releases talk to each other over it:
//!
//! - To `s`, the answer is the status as JSON, and then a close. To `p`, it is what `rdmux top` shows.
//! - `h`, with a number of milliseconds as eight little-endian bytes, starts a pause, and `r` ends it. To those and to
//!   `w`, the answer is the pause's progress.
//! - `u` starts an [`Offer`](rdmux_channel::Offer) of shared memory, which any user may make for a connection of their own.
//! - To `t`, the answer is one byte, with the control socket's descriptor and then the listener's,
//!   which RDMA lacks. A `g` then says that the successor is serving. The close that follows says
//!   that the old process has stopped listening. Without the `g`, nothing has changed.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rdmux_transport::{Address, HostPort};
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::{Uid, geteuid};
use serde::de::DeserializeOwned;

use crate::observe::Observer;
use crate::pause;
use crate::top::Snapshot;

const PREFIX: &str = "rdmux/";

const TIMEOUT: Duration = Duration::from_secs(10);

/// The most status that is read: a million clients' worth.
const MAX_STATUS: u64 = 256 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Question {
    Status,
    Top,
    Pause(Duration),
    Progress,
    Resume,
}

impl Question {
    fn to_bytes(self) -> Vec<u8> {
        match self {
            Self::Status => b"s".into(),
            Self::Top => b"p".into(),
            Self::Pause(time) => [&b"h"[..], &(time.as_millis() as u64).to_le_bytes()].concat(),
            Self::Progress => b"w".into(),
            Self::Resume => b"r".into(),
        }
    }
}

/// The process that `--take-over` replaces. It has sent copies of its sockets, and still listens on them.
#[derive(Debug)]
pub(crate) struct Predecessor(UnixStream);

pub(crate) fn bind(address: &Address) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name(address))?)?;
    listener.set_nonblocking(true).map(|()| listener)
}

fn name(address: &Address) -> String {
    rdmux_channel::control_name(&address.to_string())
}

/// The addresses that a listener for `address` may have ended up with.
fn candidates(address: &Address) -> Vec<Address> {
    let Some(place) = address.host_port() else {
        return vec![address.clone()];
    };
    let found = place
        .resolve()
        .unwrap_or_default()
        .into_iter()
        .map(HostPort::from);
    let with_scheme = |place| format!("{}://{place}", address.transport()).parse().ok();
    found.filter_map(with_scheme).collect()
}

fn names_for(address: &Address) -> Vec<String> {
    // Whoever types a port need not know whether it is encrypted.
    let both = |it: &Address| {
        [
            name(it.carrier()),
            name(&Address::Tls(Box::new(it.carrier().clone()))),
        ]
    };
    candidates(address).iter().flat_map(both).collect()
}

/// The control sockets in this network namespace.
fn all_names() -> io::Result<Vec<String>> {
    let table = std::fs::read("/proc/net/unix")?;
    let mut names: Vec<String> = (String::from_utf8_lossy(&table).lines())
        .filter_map(|line| Some(line.split_once(" @")?.1.to_owned()))
        .filter(|name| name.starts_with(PREFIX))
        .collect();
    names.sort();
    names.dedup();
    Ok(names)
}

fn connect(name: &str) -> io::Result<Option<UnixStream>> {
    let (family, flags) = (net::AddressFamily::UNIX, net::SocketFlags::CLOEXEC);
    let stream = UnixStream::from(net::socket_with(
        family,
        net::SocketType::STREAM,
        flags,
        None,
    )?);
    // The timeout for writes also limits a connect, which waits while the listener's backlog is full.
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let address = net::SocketAddrUnix::new_abstract_name(name.as_bytes())?;
    match net::connect(&stream, &address) {
        Ok(()) => Ok(Some(stream)),
        Err(Errno::CONNREFUSED) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// rustix's form of this call cannot hold process id 0, which a peer in another container has.
fn user_of(peer: &UnixStream) -> io::Result<Uid> {
    Ok(Uid::from_raw(getsockopt(peer, PeerCredentials)?.uid()))
}

/// The listener that a control socket is named after.
fn address_in(name: &str) -> &str {
    name.strip_prefix(PREFIX).unwrap_or(name)
}

/// Asks the process that listens on `address`, or with none every process. Returns at least one socket's name and its
/// answer. `identify` tells the answers of one process from those of another.
pub(crate) fn ask_all<T: DeserializeOwned>(
    address: Option<&Address>,
    question: Question,
    identify: fn(&T) -> (String, u32),
) -> Result<Vec<(String, T)>> {
    let names = match address {
        Some(address) => names_for(address),
        None => all_names().context("cannot list this host's sockets")?,
    };
    let (mut found, mut failure) = (Vec::new(), None);
    for name in names {
        match ask(&name, question) {
            Ok(Some(answer))
                if found
                    .iter()
                    .all(|(_, it)| identify(it) != identify(&answer)) =>
            {
                found.push((name, answer))
            }
            Ok(_) => {}
            Err(error) => {
                failure = Some(error.context(format!("cannot ask {}", name.escape_debug())))
            }
        }
    }
    match (found.is_empty(), failure) {
        (true, Some(error)) => return Err(error),
        (true, None) => bail!(
            "no rdmux is listening {}. With no address, `rdmux status` lists every one. Run this on its host, and in its container if it has one",
            address.map_or("here".into(), |address| format!("on {address}"))
        ),
        (false, Some(error)) => eprintln!("warning: {error:#}"),
        (false, None) => {}
    }
    Ok(found)
}

/// Like [`ask_all`], but there must be only one process.
pub(crate) fn ask_one<T: DeserializeOwned>(
    address: Option<&Address>,
    question: Question,
    identify: fn(&T) -> (String, u32),
) -> Result<(String, T)> {
    let mut found = ask_all(address, question, identify)?;
    let addresses: Vec<_> = found
        .iter()
        .map(|it| address_in(&it.0).escape_debug().to_string())
        .collect();
    ensure!(
        found.len() == 1,
        "several rdmux processes are listening here. Name one: {}",
        addresses.join(", ")
    );
    Ok(found.remove(0))
}

/// Returns `None` if there is no such socket.
pub(crate) fn ask<T: DeserializeOwned>(name: &str, question: Question) -> Result<Option<T>> {
    let Some(mut stream) = connect(name)? else {
        return Ok(None);
    };
    let owner = user_of(&stream)?;
    ensure!(
        owner == geteuid() || geteuid().is_root(),
        "it belongs to user {}. Run this as that user, or as root",
        owner.as_raw()
    );
    if let Question::Resume = question {
        // It may first wait for a reload, and for the server to take the scripts.
        stream.set_read_timeout(Some(6 * TIMEOUT))?;
    }
    let mut answer = Vec::new();
    (stream.write_all(&question.to_bytes()))
        .and_then(|()| stream.take(MAX_STATUS).read_to_end(&mut answer))
        .context("it does not answer")?;
    serde_json::from_slice(&answer)
        .context("it gave no answer. It may be an older release; see its log")
}

impl Predecessor {
    /// Borrows the sockets of the process that listens on `address`, if there is one. Returns the
    /// address that they are bound to as well.
    pub(crate) fn find(address: &Address) -> Result<Option<(Self, Address, Vec<OwnedFd>)>> {
        for address in candidates(address) {
            let Some(mut stream) = connect(&name(&address))? else {
                continue;
            };
            ensure!(
                user_of(&stream)? == geteuid(),
                "another user's process listens there. Start this one as that user"
            );
            stream.write_all(b"t")?;
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
            let mut attached = RecvAncillaryBuffer::new(&mut space);
            let (mut byte, flags) = ([0], RecvFlags::CMSG_CLOEXEC);
            net::recvmsg(
                &stream,
                &mut [IoSliceMut::new(&mut byte)],
                &mut attached,
                flags,
            )
            .context("the process that listens there does not answer")?;
            let mut sockets = Vec::new();
            for message in attached.drain() {
                if let RecvAncillaryMessage::ScmRights(fds) = message {
                    sockets.extend(fds);
                }
            }
            ensure!(
                !sockets.is_empty(),
                "the process that listens there sent no socket, since it is paused or out of file descriptors. Try again"
            );
            return Ok(Some((Self(stream), address, sockets)));
        }
        Ok(None)
    }

    /// Tells the old process to stop, and waits until it no longer listens.
    pub(crate) fn dismiss(mut self) {
        // If this fails, the old process has ended already.
        let _ = self.0.write_all(b"g").and_then(|()| self.0.read(&mut [0]));
    }
}

/// Answers one connection to a control socket. For a take-over, it calls `lend` and sends `sockets`, and returns the
/// stream if the new process then says that it is serving.
pub(crate) fn serve(
    mut stream: UnixStream,
    sockets: Vec<OwnedFd>,
    observer: &Arc<Observer>,
    lend: impl FnOnce(),
) -> io::Result<Option<UnixStream>> {
    let (caller, mut byte) = (user_of(&stream)?, [0]);
    if caller != geteuid() && !caller.is_root() {
        rdmux_channel::hang_up(stream.into());
        return Ok(None);
    }
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.read_exact(&mut byte)?;
    // A successor would not be paused.
    if byte != *b"t" || observer.pause.time_left().is_some() {
        drop(sockets);
        let answer = match &byte {
            b"s" => observer.status().map(|it| serde_json::to_vec(&it)),
            b"p" => Snapshot::take(observer).map(|it| serde_json::to_vec(&it)),
            b"h" => {
                let mut millis = [0; 8];
                stream.read_exact(&mut millis)?;
                let time = Duration::from_millis(u64::from_le_bytes(millis));
                pause::start(observer, time)?.map(|it| serde_json::to_vec(&it))
            }
            b"w" => pause::progress(observer).map(|it| serde_json::to_vec(&it)),
            b"r" => pause::resume(observer).map(|it| serde_json::to_vec(&it)),
            _ => None,
        };
        stream.write_all(&answer.transpose()?.unwrap_or_default())?;
        return Ok(None);
    }
    lend();
    let fds: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&fds));
    net::sendmsg(
        &stream,
        &[IoSlice::new(b"t")],
        &mut attached,
        SendFlags::NOSIGNAL,
    )?;
    drop(sockets);
    stream.set_read_timeout(None)?;
    stream.read_exact(&mut byte)?;
    Ok((byte == *b"g").then_some(stream))
}
