//! The other threads' end of a worker.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Instant;

use rdmux_channel::Offer;
use rdmux_engine::Admission;
use rdmux_transport::{Incoming, Waker};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::event_loop::{Message, Worker};
use super::streams::ClientInfo;
use crate::permit::Permits;
use crate::report::{Detail, Report};
use crate::routes::Routes;

#[derive(Debug)]
pub(crate) struct Handle {
    clients: Permits,
    newcomers: Permits,
    messages: Sender<Message>,
    waker: Waker,
    is_drained: Arc<AtomicBool>,
}

impl Handle {
    fn new(
        number: usize,
        routes: &Arc<Routes>,
    ) -> io::Result<(impl FnOnce() -> Worker + use<>, Self)> {
        let (messages, receiver) = mpsc::channel();
        let (clients, newcomers, is_drained): (_, Permits, _) = Default::default();
        let (make, waker) = Worker::prepare(number, routes, receiver, newcomers.clone())?;
        Ok((
            make,
            Self {
                clients,
                newcomers,
                messages,
                waker,
                is_drained,
            },
        ))
    }

    pub(crate) fn spawn(number: usize, routes: &Arc<Routes>) -> io::Result<Self> {
        let (make, handle) = Self::new(number, routes)?;
        let cpu = routes.settings().cpus.get(number).copied();
        let thread = thread::Builder::new().name(format!("rdmux-worker-{number}"));
        thread.spawn(move || {
            if let Some(cpu) = cpu {
                let mut set = CpuSet::new();
                set.set(cpu);
                if let Err(error) = sched_setaffinity(None, &set) {
                    tracing::warn!("cannot bind a worker to CPU {cpu}: {error}. Check --cpus");
                }
            }
            let mut worker = make();
            loop {
                worker.turn();
            }
        })?;
        Ok(handle)
    }

    pub(crate) fn hand_over(
        &self,
        incoming: Incoming,
        transport: &'static str,
        admission: Admission,
    ) {
        let info = ClientInfo {
            _permit: self.clients.take(),
            transport,
            address: incoming.peer().address,
            arrived_at: Instant::now(),
        };
        self.send(Message::Accept(
            incoming,
            admission,
            info,
            self.newcomers.take(),
        ));
    }

    /// Has the worker take an offer of shared memory, if that is for one of its clients.
    pub(crate) fn offer_upgrade(&self, offer: Arc<Offer>) {
        self.send(Message::Upgrade(offer));
    }

    /// How many clients the worker has.
    pub(crate) fn clients(&self) -> usize {
        self.clients.taken()
    }

    /// How many of them are new, and wait for the server.
    pub(crate) fn newcomers(&self) -> usize {
        self.newcomers.taken()
    }

    pub(crate) fn ask(&self, detail: Detail) -> Receiver<Report> {
        let (sender, receiver) = mpsc::channel();
        self.send(Message::Report(detail, sender));
        receiver
    }

    pub(crate) fn set_paused(&self, is_paused: bool) {
        self.send(Message::SetPaused(is_paused));
    }

    /// Has the worker close each client as soon as that loses nothing.
    pub(crate) fn drain(&self) {
        self.send(Message::Drain(Arc::clone(&self.is_drained)));
    }

    /// Whether all its clients and links are closed, and their peers have every byte.
    pub(crate) fn is_drained(&self) -> bool {
        self.is_drained.load(Ordering::Relaxed)
    }

    fn send(&self, message: Message) {
        // The worker lives as long as the process.
        let _ = self.messages.send(message);
        self.waker.wake();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::thread;
    use std::time::Instant;

    use rdmux_testkit::{Client, Cluster, PATIENCE, Server, eventually};
    use rdmux_transport::Listener;

    use super::*;

    fn listen(url: &str) -> Listener {
        Listener::bind(&url.parse().unwrap(), 0o600).unwrap()
    }

    fn accept(listener: &mut Listener, handle: &Handle) {
        if let Some(incoming) = listener.accept().unwrap() {
            handle.hand_over(incoming, "tcp", Admission::Local);
        }
    }

    #[test]
    fn an_ordinary_request_allocates_nothing() {
        let (server, folder) = (Server::redis(&[]), tempfile::tempdir().unwrap());
        let ring = format!("shm://{}/ring", folder.path().display());
        let routes = [("shared", &ring), ("dedicated", &server.url())]
            .map(|(mode, upstream)| routes(&["--mode", mode, "--upstream", upstream]));
        assert_no_allocation(&routes, &mut [listen(":0"), listen(&ring)]);
    }

    #[test]
    fn an_ordinary_request_allocates_nothing_in_a_cluster() {
        let cluster = Cluster::redis(0, &[]);
        let routes = routes(&["--cluster", "--upstream", &cluster.nodes[0].url()]);
        crate::discovery::Watchers::start(&routes).unwrap();
        eventually("the cluster is found", || {
            routes.unserved_slots() == Some(Vec::new())
        });
        assert_no_allocation(&[routes], &mut [listen(":0")]);
    }

    fn routes(flags: &[&str]) -> Arc<Routes> {
        Routes::new(&Arc::new(crate::cli::proxy_settings(flags)))
    }

    /// Runs a chain of proxies on this thread, where allocations are counted. Clients connect to the first.
    fn assert_no_allocation(routes: &[Arc<Routes>], listeners: &mut [Listener]) {
        let mut workers: Vec<_> = routes
            .iter()
            .map(|it| {
                Handle::new(0, it)
                    .map(|(make, handle)| (make(), handle))
                    .unwrap()
            })
            .collect();
        let url = listeners[0].address().to_string();
        let (rounds, is_done) = (AtomicUsize::new(0), AtomicBool::new(false));
        let mut turn = || {
            for ((worker, handle), listener) in workers.iter_mut().zip(&mut *listeners) {
                accept(listener, handle);
                handle.waker.wake();
                worker.turn();
            }
        };
        thread::scope(|scope| {
            let load = scope.spawn(|| {
                let mut client = Client::connect(&url);
                while !is_done.load(Ordering::Relaxed) {
                    let replies = client.call("SET a value; GET a; DEL b; DEL c; DEL a");
                    assert_eq!(replies, "+OK\r\n$5\r\nvalue\r\n:0\r\n:0\r\n:1\r\n");
                    rounds.fetch_add(1, Ordering::Relaxed);
                }
            });
            // Opening links allocates, and so do the timers that fire each second. One stretch of
            // requests that holds neither is enough to show that a request does not.
            let (start, mut allocations) = (Instant::now(), u64::MAX);
            while allocations > 0 && start.elapsed() < PATIENCE {
                let end = rounds.load(Ordering::Relaxed) + 100;
                let counted = allocation_counter::measure(|| {
                    while rounds.load(Ordering::Relaxed) < end {
                        assert!(!load.is_finished());
                        turn();
                    }
                });
                allocations = counted.count_total;
            }
            is_done.store(true, Ordering::Relaxed);
            while !load.is_finished() {
                turn();
            }
            assert_eq!(allocations, 0);
        });
    }
}
