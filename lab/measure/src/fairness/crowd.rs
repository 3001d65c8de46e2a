//! The clients of a proxy that may close them, or die, at any time.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use rdmux_testkit::Client;
use rustix::net::sockopt::set_socket_linger;

/// Counts the requests whose replies are awaited, and those that fail.
#[derive(Debug)]
pub(super) struct Crowd {
    url: String,
    requests: AtomicUsize,
    failures: AtomicUsize,
}

/// One client. If it could not connect, each of its requests fails.
#[derive(Debug)]
pub(super) struct Member<'a> {
    crowd: &'a Crowd,
    client: Option<Client>,
}

impl Crowd {
    pub(super) fn new(url: &str) -> Self {
        Self {
            url: url.into(),
            requests: 0.into(),
            failures: 0.into(),
        }
    }

    /// The client has no time limit: whoever runs the load ends it by ending the proxy.
    pub(super) fn connect(&self) -> Member<'_> {
        let client = Client::try_connect(&self.url).and_then(|client| {
            client.socket().set_read_timeout(None)?;
            client.socket().set_write_timeout(None)?;
            // Otherwise closed connections would use up the ports.
            set_socket_linger(client.socket(), Some(Duration::ZERO))?;
            Ok(client)
        });
        Member {
            crowd: self,
            client: client.ok(),
        }
    }

    /// Has each of `count` clients do a job at the same time, on a thread of its own.
    pub(super) fn at_once(&self, count: usize, job: impl Fn(usize, &mut Member<'_>) + Sync) {
        let mut members: Vec<_> = (0..count).map(|_| self.connect()).collect();
        thread::scope(|scope| {
            for (number, member) in members.iter_mut().enumerate() {
                let job = &job;
                scope.spawn(move || job(number, member));
            }
        });
    }

    /// How many requests have failed, and how many there have been.
    pub(super) fn tally(&self) -> (usize, usize) {
        [&self.failures, &self.requests]
            .map(|count| count.load(Ordering::Relaxed))
            .into()
    }
}

impl Member<'_> {
    pub(super) fn send(&mut self, bytes: &[u8]) {
        (self.client).take_if(|client| client.socket().write_all(bytes).is_err());
    }

    /// Counts a request, which has failed unless the next reply starts with `start`.
    pub(super) fn expect(&mut self, start: &str) {
        let reply = self.client.as_mut().and_then(|it| it.try_reply().ok());
        let is_right = reply.is_some_and(|reply| reply.starts_with(start.as_bytes()));
        self.crowd.requests.fetch_add(1, Ordering::Relaxed);
        (self.crowd.failures).fetch_add(usize::from(!is_right), Ordering::Relaxed);
    }

    pub(super) fn call(&mut self, request: &[u8], start: &str) {
        self.send(request);
        self.expect(start);
    }
}
