//! A connection to a server's TCP port, on which a process posts how many RDMA links it has there.
//!
//! Every such connection has the name `rdmux-claim`, and has the count as its `lib-ver`. A process posts
//! the count that it wants, and then adds up everyone's. The server runs one command at a time, so of two
//! that race for the last link, at least one sees the other. A count ends with its connection, and no key is
//! written.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use rdmux_protocol::resp::{ReplyScanner, encode_command};
use rdmux_protocol::session::Login;

use super::application::Stop;
use super::listing::{Listing, MARK, count_marks};
use crate::exchange::{MAX_REPLIES, nonce};
use crate::{Address, Options, Reactor, Status, StreamId};

const NAME: &str = "rdmux-claim";

/// More leaks than this leave no budget under any limit that is worth declaring.
const MAX_RESTORED: usize = 4096;

/// How often a wait asks whether to go on.
pub(super) const TICK: Duration = Duration::from_millis(20);

/// Says whether to go on waiting.
pub(super) type Patience<'a> = &'a dyn Fn() -> bool;

/// RDMA links, of one process or of all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Count {
    pub(super) links: usize,
    pub(super) scouts: usize,
}

/// What the server says of all processes' links.
#[derive(Clone, Copy, Debug)]
pub(super) struct Total {
    pub(super) count: Count,
    /// How many links it has had since it started.
    pub(super) opened: usize,
    /// A number that changes when other processes have scouts than at the count before.
    pub(super) scouting: u64,
}

/// One connection at a time, on a reactor of its own. Every failure closes it.
#[derive(Debug)]
pub(super) struct Ledger {
    reactor: Reactor,
    line: Option<Line>,
}

#[derive(Debug)]
struct Line {
    stream: StreamId,
    unsent: Vec<u8>,
    scanner: ReplyScanner,
    reply: Vec<u8>,
    /// How many replies are to come. Only the last is waited for.
    owed: usize,
    /// The `lib-name` that tells it from every other connection, once it may post and list.
    token: Option<String>,
    posted: Count,
    /// The highest [`Total::opened`] that it has read.
    opened: usize,
}

impl Ledger {
    pub(super) fn new(reactor: Reactor) -> Self {
        Self {
            reactor,
            line: None,
        }
    }

    /// Fails with the reason, if there is one.
    pub(super) fn open(
        &mut self,
        address: &Address,
        options: &Options,
    ) -> Result<(), crate::Error> {
        self.close();
        let stream = self.reactor.connect(address, options, 0);
        while self.reactor.status(stream) == Status::Connecting {
            self.wait(Some(TICK));
        }
        if let Status::Failed(error) = self.reactor.status(stream) {
            let error = error.clone();
            self.reactor.abort(stream);
            return Err(error);
        }
        self.line = Some(Line {
            stream,
            unsent: Vec::new(),
            scanner: ReplyScanner::new(0),
            reply: Vec::new(),
            owed: 0,
            token: None,
            posted: Count::default(),
            opened: 0,
        });
        Ok(())
    }

    pub(super) fn close(&mut self) {
        if let Some(line) = self.line.take() {
            self.reactor.abort(line.stream);
        }
    }

    /// Waits for the keeper's waker, or for something to arrive, and takes that in.
    pub(super) fn wait(&mut self, timeout: Option<Duration>) {
        (self.reactor.poll(&mut Vec::new(), timeout)).expect("epoll fails only if it is misused");
        self.transfer();
    }

    pub(super) fn is_open(&self) -> bool {
        self.line.is_some()
    }

    pub(super) fn token(&self) -> Option<&str> {
        self.line.as_ref()?.token.as_deref()
    }

    pub(super) fn local_address(&self) -> Option<SocketAddr> {
        self.reactor.local_address(self.line.as_ref()?.stream)
    }

    /// Tries to become a connection that may post and list, and returns the server's refusal if not.
    pub(super) fn enrol(
        &mut self,
        login: Option<&Login>,
        patience: Patience<'_>,
    ) -> Result<Option<Vec<u8>>, Stop> {
        let token = nonce()?;
        let steps = login.map(|it| (it.to_request(), b'+')).into_iter().chain([
            (request(&["CLIENT", "LIST", "ID", "1"]), b'$'),
            (request(&["INFO", "commandstats"]), b'$'),
            (request(&["CLIENT", "SETINFO", "LIB-NAME", &token]), b'+'),
            (request(&["CLIENT", "SETNAME", NAME]), b'+'),
        ]);
        for (step, kind) in steps {
            let reply = self.exchange(&step, patience)?;
            if reply.first() != Some(&kind) {
                if login.is_some() {
                    self.call(&["RESET"], patience)?;
                }
                return Ok(Some(reply));
            }
        }
        self.line.as_mut().ok_or(Stop::Abandoned)?.token = Some(token);
        Ok(None)
    }

    /// Posts this process's count, if it has enrolled and that has changed. It does not wait.
    pub(super) fn post(&mut self, own: Count) {
        if let Some(line) = self
            .line
            .as_mut()
            .filter(|it| it.token.is_some() && it.posted != own)
        {
            line.posted = own;
            line.push(&post(own));
            self.transfer();
        }
    }

    /// Posts this process's count, and returns the sum of everyone's. The result is `None` if the
    /// server refuses either step.
    pub(super) fn count(
        &mut self,
        own: Count,
        patience: Patience<'_>,
    ) -> Result<Option<Total>, Stop> {
        let Some(line) = self.line.as_mut().filter(|it| it.token.is_some()) else {
            return Ok(None);
        };
        // The two requests leave in one write, so that no other process's is likely to come between.
        line.posted = own;
        line.push(&post(own));
        let listing = Listing::ask("name", NAME, |words| self.call(words, patience))?;
        let Some(listing) = listing else {
            return Ok(None);
        };
        let (mut total, mut has_own, mut scouting) = (Count::default(), false, 0);
        for claim in listing.connections() {
            let number = |text: &str| text.parse::<u32>().unwrap_or(0) as usize;
            let (links, scouts) = claim.get("lib-ver").split_once('+').unwrap_or_default();
            let count = Count {
                links: number(links),
                scouts: number(scouts),
            };
            has_own |= Some(claim.get("lib-name")) == self.token() && count == own;
            total.links += count.links;
            total.scouts += count.scouts;
            if count.scouts > 0 {
                scouting += number(claim.get("id")) as u64;
            }
        }
        // It is read after the list, so a link that ends between the two is counted in both, and not in neither.
        let opened = self.count_opened(patience)?.filter(|_| has_own);
        Ok(opened.map(|opened| Total {
            count: total,
            opened,
            scouting,
        }))
    }

    /// Also puts back the marks that a `CONFIG RESETSTAT` has wiped out.
    fn count_opened(&mut self, patience: Patience<'_>) -> Result<Option<usize>, Stop> {
        let marks = count_marks(&self.call(&["INFO", "commandstats"], patience)?);
        let (Some(marks), Some(line)) = (marks, &mut self.line) else {
            return Ok(None);
        };
        (marks..line.opened.min(MAX_RESTORED)).for_each(|_| line.push(&request(&MARK)));
        line.opened = line.opened.max(marks);
        let opened = line.opened;
        // The next process to look must find them, or it would put them back too.
        self.transfer();
        Ok(Some(opened))
    }

    /// Sends a command, and waits for its reply. If patience runs out first, the reply is dropped later.
    pub(super) fn call(&mut self, words: &[&str], patience: Patience<'_>) -> Result<Vec<u8>, Stop> {
        self.exchange(&request(words), patience)
    }

    fn exchange(&mut self, request: &[u8], patience: Patience<'_>) -> Result<Vec<u8>, Stop> {
        self.line.as_mut().ok_or(Stop::Abandoned)?.push(request);
        self.transfer();
        loop {
            match &mut self.line {
                Some(line) if line.owed == 0 => return Ok(std::mem::take(&mut line.reply)),
                Some(_) if patience() => self.wait(Some(TICK)),
                _ => return Err(Stop::Abandoned),
            }
        }
    }

    /// Whether the server has yet to answer something.
    pub(super) fn is_waiting(&self) -> bool {
        self.line.as_ref().is_some_and(|it| it.owed > 0)
    }

    fn transfer(&mut self) {
        if let Some(line) = &mut self.line
            && line.transfer(&mut self.reactor).is_none()
        {
            self.close();
        }
    }
}

impl Line {
    fn push(&mut self, request: &[u8]) {
        self.unsent.extend_from_slice(request);
        self.owed += 1;
    }

    /// Returns `None` if the connection is of no further use.
    fn transfer(&mut self, reactor: &mut Reactor) -> Option<()> {
        let mut stream = reactor.stream(self.stream);
        while !self.unsent.is_empty() {
            match stream.write(&self.unsent) {
                Ok(count) => drop(self.unsent.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => return None,
            }
        }
        let mut buffer = [0; 4096];
        loop {
            match stream.read(&mut buffer) {
                Ok(count @ 1..) => self.take(&buffer[..count])?,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Some(()),
                _ => return None,
            }
        }
    }

    fn take(&mut self, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            if self.scanner.is_between_replies() {
                self.reply.clear();
            }
            let end = self.scanner.scan(bytes).ok()?;
            let piece;
            (piece, bytes) = bytes.split_at(end.unwrap_or(bytes.len()));
            self.reply.extend_from_slice(piece);
            self.owed = self.owed.checked_sub(usize::from(end.is_some()))?;
        }
        (self.reply.len() <= MAX_REPLIES).then_some(())
    }
}

fn post(own: Count) -> Vec<u8> {
    request(&[
        "CLIENT",
        "SETINFO",
        "LIB-VER",
        &format!("{}+{}", own.links, own.scouts),
    ])
}

pub(super) fn request(words: &[&str]) -> Vec<u8> {
    let (words, mut request): (Vec<_>, _) =
        (words.iter().map(|it| it.as_bytes()).collect(), Vec::new());
    encode_command(&words, &mut request);
    request
}
