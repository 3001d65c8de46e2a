//! An address that can be made to lead to another server, as a virtual IP or a load balancer's does.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering};
use std::thread;

use crate::Server;

/// Forwards TCP connections. One that is open stays with its server.
#[derive(Debug)]
pub struct Balancer {
    /// Where it listens.
    pub url: String,
    target: Arc<AtomicU16>,
    connections: Arc<AtomicUsize>,
}

impl Balancer {
    /// Starts to forward to a server, until the test program ends.
    pub fn before(server: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("tcp://{}", listener.local_addr().unwrap());
        let target = Arc::new(AtomicU16::new(server.port));
        let connections = Arc::new(AtomicUsize::new(0));
        let (port, count) = (Arc::clone(&target), Arc::clone(&connections));
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                if let Ok(far) = TcpStream::connect(("127.0.0.1", port.load(Ordering::SeqCst))) {
                    pump(near.try_clone().unwrap(), far.try_clone().unwrap());
                    pump(far, near);
                    count.fetch_add(1, Ordering::SeqCst);
                }
            }
        });
        Self {
            url,
            target,
            connections,
        }
    }

    /// How many connections it has made.
    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }

    /// Sends new connections to this server.
    pub fn switch_to(&self, server: &Server) {
        self.target.store(server.port, Ordering::SeqCst);
    }
}

fn pump(mut from: TcpStream, mut to: TcpStream) {
    thread::spawn(move || {
        let _ = to.set_nodelay(true);
        let _ = io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Write);
    });
}
