//! Blocking wrappers that really sleep, so that a lost wake-up fails a test.

use std::cell::RefCell;
use std::io::{self, ErrorKind, Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use crate::{Address, Error, Incoming, Listener, Options, Reactor, RingSize, Status, StreamId};

pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// A listener on one transport.
pub(super) struct Site {
    listener: RefCell<Option<Listener>>,
    pub(super) address: Address,
    _folder: tempfile::TempDir,
}

impl Site {
    pub(super) fn new(transport: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let url = match transport.trim_end_matches("+tls") {
            "tcp" => format!("{transport}://127.0.0.1:0"),
            "urma" => {
                std::sync::LazyLock::force(&super::urma::DEVICE);
                format!("{transport}://127.0.0.1:0")
            }
            "rdma" => format!("{transport}://{}:0", rdma_host()),
            _ => format!("{transport}://{}/s", folder.path().display()),
        };
        let listener = Listener::bind(&url.parse().unwrap(), 0o600).unwrap();
        Self {
            address: listener.address().clone(),
            listener: Some(listener).into(),
            _folder: folder,
        }
    }

    pub(super) fn stop_listening(&self) {
        self.listener.take();
    }

    pub(super) fn incoming(&self) -> Incoming {
        let mut listener = self.listener.borrow_mut();
        let listener = listener.as_mut().unwrap();
        loop {
            if let Some(incoming) = listener.accept().unwrap() {
                return incoming;
            }
            let fds = &mut [PollFd::new(listener, PollFlags::IN)];
            assert_eq!(poll(fds, Some(&PATIENCE.try_into().unwrap())), Ok(1));
        }
    }

    /// Opens one more stream between two hosts.
    pub(super) fn join(&self, client: &mut Host, server: &mut Host) -> (StreamId, StreamId) {
        let address = &self.address;
        thread::scope(|scope| {
            let connecting = scope.spawn(|| client.connect(address).unwrap());
            let accepted = server.accept(self.incoming()).unwrap();
            // The client is open only once the server has flushed its first grant.
            server.reactor.flush();
            // Over RDMA it also waits for the answer that tells us from Valkey.
            while address.is_rdma() && !connecting.is_finished() {
                (server
                    .reactor
                    .poll(&mut Vec::new(), Some(Duration::from_millis(1))))
                .unwrap();
            }
            (connecting.join().unwrap(), accepted)
        })
    }

    /// Runs a client and a server, each on its own thread, then closes both ends in good order.
    pub(super) fn converse(
        &self,
        ring_size: u64,
        client: impl FnOnce(&mut Blocking<'_>) + Send,
        server: impl FnOnce(&mut Blocking<'_>) + Send,
    ) {
        let (mut near, mut far) = (Host::new(ring_size), Host::new(ring_size));
        let (near_id, far_id) = self.join(&mut near, &mut far);
        thread::scope(|scope| {
            scope.spawn(|| {
                client(&mut near.blocking(near_id));
                near.finish(near_id);
            });
            server(&mut far.blocking(far_id));
            far.finish(far_id);
        });
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if matches!(self.address.carrier(), Address::Urma(_)) && !thread::panicking() {
            assert_eq!(super::urma::misuses(), 0, "see standard error");
        }
    }
}

pub(super) fn rdma_host() -> String {
    std::env::var("RDMA_ADDR").expect("RDMA_ADDR must name an address of an RDMA interface")
}

/// A reactor with no spinning to hide behind.
pub(super) struct Host {
    pub(super) reactor: Reactor,
    pub(super) options: Options,
}

impl Host {
    pub(super) fn new(ring_size: u64) -> Self {
        let mut reactor = Reactor::new().unwrap();
        reactor.set_polling(crate::Polling::Event);
        let options = Options {
            ring_size: RingSize::new(ring_size).unwrap(),
            connect_timeout: PATIENCE,
            // Otherwise a large ring is first tried at a size that would suit Valkey, on a link of its own.
            valkey_memlock: crate::Memlock::Unlimited,
            #[cfg(feature = "tls")]
            tls_client: Some(super::tls::ENDS.0.clone()),
            #[cfg(feature = "tls")]
            tls_server: Some(super::tls::ENDS.1.clone()),
            ..Options::default()
        };
        Self { reactor, options }
    }

    pub(super) fn connect(&mut self, address: &Address) -> Result<StreamId, Error> {
        let id = self.reactor.connect(address, &self.options, 0);
        self.await_open(id)
    }

    pub(super) fn accept(&mut self, incoming: Incoming) -> Result<StreamId, Error> {
        let id = self.reactor.accept(incoming, &self.options, 0);
        self.await_open(id)
    }

    pub(super) fn await_open(&mut self, id: StreamId) -> Result<StreamId, Error> {
        loop {
            match self.reactor.status(id) {
                Status::Connecting => self.wait(),
                Status::Failed(error) => return Err(error.clone()),
                _ => return Ok(id),
            }
        }
    }

    pub(super) fn wait(&mut self) {
        let start = Instant::now();
        self.reactor.poll(&mut Vec::new(), Some(PATIENCE)).unwrap();
        assert!(start.elapsed() < PATIENCE, "nothing happened");
    }

    pub(super) fn blocking(&mut self, id: StreamId) -> Blocking<'_> {
        Blocking { host: self, id }
    }

    pub(super) fn finish(&mut self, id: StreamId) {
        self.reactor.close(id);
        while !self.reactor.is_empty() {
            self.wait();
        }
    }
}

pub(super) struct Blocking<'a> {
    pub(super) host: &'a mut Host,
    pub(super) id: StreamId,
}

impl Blocking<'_> {
    pub(super) fn shutdown(&mut self) {
        self.host.reactor.shutdown(self.id);
    }

    pub(super) fn expect(&mut self, expected: &[u8]) {
        let mut bytes = vec![0; expected.len()];
        self.read_exact(&mut bytes).unwrap();
        assert!(bytes == expected, "the bytes differ");
    }

    pub(super) fn rest(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.read_to_end(&mut bytes).unwrap();
        bytes
    }

    /// Reads until the stream fails.
    pub(super) fn failure(&mut self) -> Error {
        let error = self.read_to_end(&mut Vec::new()).unwrap_err();
        error.downcast().unwrap()
    }

    fn retry<T>(
        &mut self,
        mut step: impl FnMut(crate::Stream<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match step(self.host.reactor.stream(self.id)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.host.wait(),
                result => return result,
            }
        }
    }
}

impl Read for Blocking<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(|mut stream| stream.read(buffer))
    }
}

impl Write for Blocking<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(|mut stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.host.reactor.stream(self.id).flush()
    }
}

pub(super) fn noise(length: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
