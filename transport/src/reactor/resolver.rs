//! Name lookups, each on a thread of its own because `getaddrinfo` blocks.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use super::{StreamId, Waker};
use crate::{Error, HostPort};

type Found = Result<Vec<SocketAddr>, Error>;

#[derive(Debug)]
pub(super) struct Resolver {
    /// The lookups under way, and the streams that wait for each.
    waiting: HashMap<HostPort, Vec<StreamId>>,
    sender: Sender<(HostPort, Found)>,
    receiver: Receiver<(HostPort, Found)>,
    waker: Waker,
}

impl Resolver {
    pub(super) fn new(waker: Waker) -> Self {
        let (sender, receiver) = mpsc::channel();
        Self {
            waiting: HashMap::new(),
            sender,
            receiver,
            waker,
        }
    }

    pub(super) fn resolve(&mut self, host: &HostPort, id: StreamId) {
        let waiting = self.waiting.entry(host.clone()).or_default();
        waiting.push(id);
        if waiting.len() > 1 {
            return;
        }
        let answer = {
            let (host, sender, waker) = (host.clone(), self.sender.clone(), self.waker.clone());
            move |found| {
                // Nobody is left to tell if the reactor has gone.
                let _ = sender.send((host, found));
                waker.wake();
            }
        };
        let (host, on_thread) = (host.clone(), answer.clone());
        let thread = thread::Builder::new().name("rdmux-resolve".into());
        if let Err(error) = thread.spawn(move || on_thread(host.resolve())) {
            answer(Err(Error::at("start a name lookup")(error)));
        }
    }

    pub(super) fn poll(&mut self) -> Option<(Vec<StreamId>, Found)> {
        let (host, found) = self.receiver.try_recv().ok()?;
        Some((self.waiting.remove(&host).unwrap_or_default(), found))
    }
}
