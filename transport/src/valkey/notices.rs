//! What the processes of one host tell each other of a Valkey, so that they need not each send a scout.
//!
//! A notice is a Unix socket with an abstract name, which says its text to whoever connects. It is
//! believed only if it comes from the reader's own user, or from root.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::net::{Shutdown, shutdown, sockopt};
use rustix::process::geteuid;

use super::seats::name;

/// A process that is stopped cannot say its text.
const READ_TIMEOUT: Duration = Duration::from_millis(500);

const MAX_TEXT: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Topic {
    /// A scout has found Valkey there.
    Valkey,
    /// It demands a password, as its TCP port does.
    Password,
    /// The text is a TCP address that has been shown to be the same server's.
    Tcp,
    /// It has no room for another link, and no TCP address is known.
    Full,
}

#[derive(Debug)]
pub(super) struct Notices {
    server: SocketAddr,
    posted: Vec<Notice>,
}

#[derive(Debug)]
struct Notice {
    topic: Topic,
    text: String,
    listener: Arc<UnixListener>,
}

impl Notices {
    pub(super) fn new(server: SocketAddr) -> Self {
        let posted = Vec::new();
        Self { server, posted }
    }

    /// Posts a text, or with none withdraws ours. Nothing is posted while another process has the topic.
    pub(super) fn post(&mut self, topic: Topic, text: Option<String>) {
        self.posted
            .retain(|it| it.topic != topic || Some(&it.text) == text.as_ref());
        if let Some(text) = text.filter(|_| !self.is_ours(topic)) {
            self.posted.extend(Notice::post(self.server, topic, text));
        }
    }

    /// Another process's text.
    pub(super) fn read(&self, topic: Topic) -> Option<String> {
        let name = topic.name(self.server).filter(|_| !self.is_ours(topic))?;
        let stream = UnixStream::connect_addr(&name).ok()?;
        let author = sockopt::socket_peercred(&stream).ok()?.uid;
        stream.set_read_timeout(Some(READ_TIMEOUT)).ok()?;
        let mut text = String::new();
        let is_believed = author == geteuid() || author.is_root();
        (is_believed && stream.take(MAX_TEXT).read_to_string(&mut text).is_ok()).then_some(text)
    }

    fn is_ours(&self, topic: Topic) -> bool {
        self.posted.iter().any(|it| it.topic == topic)
    }
}

impl Topic {
    fn name(self, server: SocketAddr) -> Option<std::os::unix::net::SocketAddr> {
        name(server, &format!("{self:?}")).ok()
    }
}

impl Notice {
    fn post(server: SocketAddr, topic: Topic, text: String) -> Option<Self> {
        let listener = Arc::new(UnixListener::bind_addr(&topic.name(server)?).ok()?);
        let (served, said) = (Arc::clone(&listener), text.clone());
        let serve = move || {
            for mut stream in served.incoming().map_while(Result::ok) {
                // The reader may have stopped waiting.
                let _ = stream.write_all(said.as_bytes());
            }
        };
        thread::Builder::new()
            .name("rdmux-notice".into())
            .spawn(serve)
            .ok()?;
        Some(Self {
            topic,
            text,
            listener,
        })
    }
}

impl Drop for Notice {
    /// This ends its thread's `accept`, and refuses further readers.
    fn drop(&mut self) {
        let _ = shutdown(&*self.listener, Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notice_is_read_by_others_until_it_is_withdrawn() {
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let [mut author, reader] = [(); 2].map(|()| Notices::new(port.local_addr().unwrap()));
        author.post(Topic::Tcp, Some("192.0.2.1:7000".into()));
        assert_eq!(reader.read(Topic::Tcp).as_deref(), Some("192.0.2.1:7000"));
        assert_eq!(
            (reader.read(Topic::Full), author.read(Topic::Tcp)),
            (None, None)
        );
        author.post(Topic::Tcp, None);
        assert_eq!(reader.read(Topic::Tcp), None);
    }
}
