//! How the proxy describes itself to clients that ask where the servers are.

pub(crate) mod cluster;
pub(crate) mod sentinel;

use std::hash::{DefaultHasher, Hash, Hasher};

use rdmux_protocol::session::Session;

use crate::driver::ClientId;
use crate::io::Io;

const NO_ADDRESS: &str = "-ERR rdmux has no TCP address to give this client; see --announce\r\n";

/// Where one client reaches the proxy, and the protocol in which it is told so.
#[derive(Debug)]
pub(crate) struct Facade {
    host: String,
    port: u16,
    is_resp3: bool,
}

impl Facade {
    pub(crate) fn new(client: ClientId, session: &Session, io: &Io) -> Option<Self> {
        let (host, port) = io.streams.announced_address(client)?;
        let is_resp3 = session.identity().is_resp3;
        Some(Self {
            host,
            port,
            is_resp3,
        })
    }

    /// It has the form of a node's id, and is the same for each client that is given this address.
    fn id(&self) -> String {
        let mut hasher = DefaultHasher::new();
        (&self.host, self.port).hash(&mut hasher);
        format!("{:040x}", hasher.finish())
    }

    /// The header of a map.
    fn map(&self, pairs: usize) -> String {
        match self.is_resp3 {
            true => format!("%{pairs}\r\n"),
            false => format!("*{}\r\n", 2 * pairs),
        }
    }

    fn null_array(&self) -> &'static str {
        if self.is_resp3 { "_\r\n" } else { "*-1\r\n" }
    }
}

fn bulk(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}
