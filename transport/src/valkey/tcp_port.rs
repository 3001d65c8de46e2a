//! Finding the TCP port of the server behind an RDMA port, and deciding what it may be trusted with.
//!
//! Any program can listen on a port that we have only guessed. Such a port gets no password until a
//! scout has seen our connection to it in Valkey's own `CLIENT LIST`. It gets other traffic once its `INFO`
//! says that it has the RDMA port, since a scout from every process would leak too much.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rdmux_protocol::session::Login;

use super::application::Stop;
use super::ledger::{Ledger, Patience};
use super::listing::Listing;
use crate::{Address, Error, Options, Reactor};

/// How long an address that drops connections, or is not a Redis server's, is left alone.
const RETRY: Duration = Duration::from_secs(30);

/// How many refused logins are remembered, so that they do not fill the server's `ACL LOG`.
const MAX_REFUSED: usize = 16;

/// An address that clients' traffic may go to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub(super) address: Address,
    pub(super) takes_logins: bool,
    /// A process that knows only the RDMA address finds it, and needs no login to count there.
    pub(super) is_evident: bool,
}

#[derive(Debug)]
pub(super) struct TcpPort {
    server: SocketAddr,
    ledger: Ledger,
    /// In order of preference.
    candidates: Vec<Candidate>,
    /// What is known of the ledger's present connection.
    visit: Option<Visit>,
}

#[derive(Clone, Debug)]
struct Candidate {
    address: Address,
    trust: Trust,
    retry_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Trust {
    Guessed,
    /// A scout has shown that it is the server's, so it may have passwords. After the server has restarted,
    /// its clients can then be counted before any of them opens a link.
    Shown,
    /// The user has named it.
    Given,
    /// It was given, and leads to another server.
    Disproved,
}

#[derive(Debug)]
struct Visit {
    address: Address,
    /// Whether a scout has seen this connection, if one has looked.
    is_proven: Option<bool>,
    /// The server has said that it has the RDMA port.
    is_declared: bool,
    has_logged_in: bool,
    demands_password: bool,
    /// It has let the last wait run out, and is not waited for again until it has answered.
    is_mute: bool,
    refused: Vec<Option<Login>>,
}

impl TcpPort {
    /// Valkey is usually given one port number for both transports, so that is the first guess.
    pub(super) fn new(server: SocketAddr, reactor: Reactor) -> Self {
        let mut port = Self {
            server,
            ledger: Ledger::new(reactor),
            candidates: Vec::new(),
            visit: None,
        };
        port.guess(&[server]);
        port
    }

    pub(super) fn ledger(&mut self) -> &mut Ledger {
        &mut self.ledger
    }

    /// Replaces the earlier guesses.
    pub(super) fn guess(&mut self, addresses: &[SocketAddr]) {
        let addresses: Vec<_> = addresses
            .iter()
            .map(|&it| Address::Tcp(it.into()))
            .collect();
        self.candidates
            .retain(|it| it.trust != Trust::Guessed || addresses.contains(&it.address));
        for address in addresses {
            if self.candidates.iter().all(|it| it.address != address) {
                self.candidates
                    .push(Candidate::new(address, Trust::Guessed));
            }
        }
        if self.trust().is_none() {
            self.ledger.close();
        }
    }

    fn give(&mut self, address: &Address) {
        let is_given = |it: &Candidate| matches!(it.trust, Trust::Given | Trust::Disproved);
        if !(self.candidates.iter()).any(|it| it.address == *address && is_given(it)) {
            self.candidates
                .retain(|it| it.address != *address && !is_given(it));
            self.candidates
                .insert(0, Candidate::new(address.clone(), Trust::Given));
            if self.visit.as_ref().is_none_or(|it| it.address != *address) {
                self.ledger.close();
            }
        }
    }

    /// Opens the ledger if it is closed, or has just ended. Returns whether it has a new connection.
    /// `shown` is an address that another process of this host is sure of.
    pub(super) fn connect(&mut self, options: &Options, mut shown: Option<Address>) -> bool {
        if let Some(address) = options.side_address.as_ref().filter(|it| !it.is_rdma()) {
            self.give(address);
            shown = None;
        } else if let Some(address) = &shown {
            self.candidates.retain(|it| it.address != *address);
            self.candidates
                .insert(0, Candidate::new(address.clone(), Trust::Shown));
            if self.visit.as_ref().is_some_and(|it| it.address != *address) {
                self.ledger.close();
            }
        }
        self.ledger.wait(Some(Duration::ZERO));
        let is_new = !self.ledger.is_open()
            && (0..self.candidates.len()).any(|index| self.try_candidate(index, options));
        if let Some(visit) = self
            .visit
            .as_mut()
            .filter(|it| Some(&it.address) == shown.as_ref())
        {
            visit.is_proven = Some(true);
        }
        is_new
    }

    fn try_candidate(&mut self, index: usize, options: &Options) -> bool {
        let Candidate {
            address,
            trust,
            retry_at,
        } = self.candidates[index].clone();
        if Instant::now() < retry_at || trust == Trust::Disproved {
            return false;
        }
        // A firewall may drop the attempt, and the RDMA link must not fail for that.
        let (mut hurried, start) = (options.clone(), Instant::now());
        hurried.connect_timeout = longest_silence(options) / 2;
        match self.ledger.open(&address, &hurried) {
            Err(Error::NothingListening(_)) => return false,
            Err(_) => {}
            Ok(()) => {
                let start = Instant::now();
                let reply = self
                    .ledger
                    .call(&["PING"], &|| start.elapsed() < longest_silence(options));
                let is_mute = reply.is_err();
                let reply = reply.unwrap_or_default();
                if self.ledger.is_open()
                    && !reply.starts_with(b"-DENIED")
                    && !reply.starts_with(b"-ERR")
                {
                    self.visit = Some(Visit {
                        address,
                        is_proven: None,
                        is_declared: false,
                        has_logged_in: false,
                        demands_password: reply.starts_with(b"-NOAUTH"),
                        is_mute,
                        refused: Vec::new(),
                    });
                    return true;
                }
                self.ledger.close();
            }
        }
        // An address that has been the server's is wanted back at once, or a restart would be met by blind scouts.
        let pause = match trust {
            Trust::Guessed => RETRY,
            _ => start.elapsed(),
        };
        self.candidates[index].retry_at = Instant::now() + pause;
        false
    }

    /// Waits until the server shows that it is not stalled. It succeeds at once if nothing can show that.
    ///
    /// A port that is not known to be the server's may belong to a program that never answers, so its
    /// silence is waited out only for a while.
    pub(super) fn await_answer(
        &mut self,
        options: &Options,
        patience: Patience<'_>,
    ) -> Result<(), Stop> {
        if self.visit().is_none() {
            return Ok(());
        }
        let (is_server, start) = (self.route().is_some(), Instant::now());
        let is_due = || is_server || start.elapsed() < longest_silence(options);
        let reply = self.ledger.call(&["PING"], &|| patience() && is_due());
        match (reply, &mut self.visit) {
            (Ok(reply), Some(visit)) => {
                (visit.demands_password, visit.is_mute) = (reply.starts_with(b"-NOAUTH"), false)
            }
            (Err(stop), _) if self.ledger.is_open() && is_due() => return Err(stop),
            (_, Some(visit)) => visit.is_mute = true,
            (_, None) => {}
        }
        Ok(())
    }

    /// Whether the ledger can post and count, at what may be the server.
    pub(super) fn can_count(&self) -> bool {
        self.ledger.token().is_some() && (self.route().is_some() || self.is_unexamined())
    }

    /// Has the ledger enrol with the first of these logins that it may be given, and that works.
    pub(super) fn enrol(
        &mut self,
        logins: &[Option<Login>],
        patience: Patience<'_>,
    ) -> Result<(), Stop> {
        let is_trusted = self.trust().is_some_and(|it| it != Trust::Guessed);
        for login in logins.iter().filter(|it| is_trusted || it.is_none()) {
            let is_due = self.visit().is_some() && self.ledger.token().is_none();
            let Some(visit) = self.visit.as_mut().filter(|_| is_due) else {
                break;
            };
            if visit.refused.contains(login) || login.is_none() && visit.demands_password {
                continue;
            }
            match self.ledger.enrol(login.as_ref(), patience) {
                Ok(Some(refusal)) if !refusal.starts_with(b"-BUSY") => {
                    visit.refused.insert(0, login.clone());
                    visit.refused.truncate(MAX_REFUSED);
                }
                Ok(None) => visit.has_logged_in = login.is_some(),
                Err(stop) if self.ledger.is_open() => return Err(stop),
                _ => {}
            }
        }
        Ok(())
    }

    /// Asks a port that the ledger has enrolled at whether it is the server's, with nothing between.
    pub(super) fn hear_declaration(&mut self, patience: Patience<'_>) -> Result<(), Stop> {
        let Some(own) = self
            .ledger
            .local_address()
            .filter(|_| self.can_count() && self.route().is_none())
        else {
            return Ok(());
        };
        let info = self.ledger.call(&["INFO", "server"], patience)?;
        let listing = Listing::ask("addr", &own.to_string(), |it| {
            self.ledger.call(it, patience)
        })?;
        if let Some(visit) = &mut self.visit {
            visit.is_declared = listing.is_some_and(|it| it.count() > 0)
                && has_rdma_port(&String::from_utf8_lossy(&info), self.server);
        }
        Ok(())
    }

    pub(super) fn route(&self) -> Option<Route> {
        let visit = self.visit()?;
        let takes_logins = self.proven().is_some() || self.is_given();
        (takes_logins || visit.is_declared && visit.is_proven.is_none()).then(|| Route {
            address: visit.address.clone(),
            takes_logins,
            is_evident: visit.address == Address::Tcp(self.server.into()) && !visit.has_logged_in,
        })
    }

    /// The address, if it has been shown to be the server's.
    pub(super) fn proven(&self) -> Option<&Address> {
        let visit = self.visit()?;
        let is_back = visit.is_declared && self.trust() == Some(Trust::Shown);
        visit.is_proven.unwrap_or(is_back).then_some(&visit.address)
    }

    pub(super) fn is_given(&self) -> bool {
        self.trust() == Some(Trust::Given)
    }

    /// Whether the ledger has a connection that no scout has been able to look for.
    pub(super) fn is_unexamined(&self) -> bool {
        self.visit().is_some_and(|it| it.is_proven.is_none())
    }

    /// Whether the ledger has not logged in, and has been told that it must.
    pub(super) fn demands_password(&self) -> bool {
        self.visit().is_some_and(|it| it.demands_password) && self.ledger.token().is_none()
    }

    /// Takes whether a scout has seen the ledger's connection.
    pub(super) fn judge(&mut self, is_seen: bool, server: SocketAddr) {
        let Some(visit) = &mut self.visit else {
            return;
        };
        visit.is_proven = Some(is_seen);
        let Some(candidate) = self
            .candidates
            .iter_mut()
            .find(|it| it.address == visit.address)
        else {
            return;
        };
        candidate.trust = match (candidate.trust, is_seen) {
            (Trust::Given, false) => {
                tracing::error!(
                    "{} will not be used for links to rdma://{server}, since it leads to another server. \
                     Correct --side-upstream",
                    visit.address
                );
                Trust::Disproved
            }
            (trust @ (Trust::Given | Trust::Disproved), _) => trust,
            (_, true) => Trust::Shown,
            (_, false) => {
                tracing::warn!(
                    "{} does not lead to that server (rdma://{server}), or not directly, so no link \
                     will go there. Have Valkey listen on it, or name its TCP address with --side-upstream",
                    visit.address
                );
                Trust::Guessed
            }
        };
        if candidate.trust == Trust::Disproved {
            self.ledger.close();
        }
    }

    fn visit(&self) -> Option<&Visit> {
        let is_alive =
            |it: &&Visit| self.ledger.is_open() && !(it.is_mute && self.ledger.is_waiting());
        self.visit.as_ref().filter(is_alive)
    }

    fn trust(&self) -> Option<Trust> {
        let address = &self.visit.as_ref()?.address;
        Some(
            self.candidates
                .iter()
                .find(|it| it.address == *address)?
                .trust,
        )
    }
}

impl Candidate {
    fn new(address: Address, trust: Trust) -> Self {
        let retry_at = Instant::now();
        Self {
            address,
            trust,
            retry_at,
        }
    }
}

/// Whether a server's `INFO server` has a listener for this RDMA address.
fn has_rdma_port(info: &str, server: SocketAddr) -> bool {
    let listener = info.lines().find(|it| it.contains(":name=rdma,"));
    let values = |key| {
        listener
            .into_iter()
            .flat_map(|it| it.split(','))
            .filter_map(move |it| it.strip_prefix(key))
    };
    let covers = |bind: &str| match bind.trim_start_matches('-') {
        "*" | "::*" => true,
        ip => ip
            .parse()
            .is_ok_and(|ip: IpAddr| ip == server.ip() || ip.is_unspecified()),
    };
    values("port=").any(|it| it.parse() == Ok(server.port())) && values("bind=").any(covers)
}

fn longest_silence(options: &Options) -> Duration {
    options.connect_timeout.min(Duration::from_secs(6)) * 2 / 3
}
