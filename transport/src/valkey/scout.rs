//! The questions that the keeper asks on a link that it has borrowed.

use std::net::{IpAddr, SocketAddr};

use rdmux_protocol::resp::ReplyScanner;
use rdmux_protocol::session::Login;

use super::application::{Application, Order, Report, Stop};
use super::ledger::request;
use super::listing::{Listing, MARK, count_marks, setting};
use super::tcp_port::TcpPort;

/// Large enough for packets of every MTU, and below the 16 KiB from which every Valkey splits a string.
const ECHO_SIZE: usize = 8 << 10;

#[derive(Debug)]
pub(super) struct Scout<'a> {
    application: &'a Application,
    /// The logins to try, in order. One that the server refuses is removed.
    logins: Vec<Option<Login>>,
    /// The server's refusal of the applicant's own login.
    refusal: Option<Vec<u8>>,
    /// The login that the latest answer was given to.
    accepted: Option<Login>,
    was_split: bool,
    was_busy: bool,
}

impl<'a> Scout<'a> {
    pub(super) fn new(application: &'a Application, logins: Vec<Option<Login>>) -> Self {
        Self {
            application,
            logins,
            refusal: None,
            accepted: None,
            was_split: false,
            was_busy: false,
        }
    }

    /// Has the server count the link among those that it has had.
    pub(super) fn sign_in(&mut self) -> Result<(), Stop> {
        self.application
            .await_report(Order::Ask(request(&MARK)))
            .map(drop)
    }

    /// Whether Valkey sends a small string in three writes. It is `None` if it will echo none.
    pub(super) fn splits_replies(&mut self) -> Result<Option<bool>, Stop> {
        let text = ".".repeat(ECHO_SIZE);
        for command in ["ECHO", "PING"] {
            if self.call(&[command, &text])?.starts_with(b"$") {
                return Ok(Some(self.was_split));
            }
        }
        Ok(None)
    }

    /// Whether it has I/O threads, if that can be told. A user who may not ask sees them only while they are at work.
    pub(super) fn has_threads(&mut self) -> Result<Option<bool>, Stop> {
        if let Some(threads) = setting(&self.call(&["CONFIG", "GET", "io-threads"])?, "io-threads")
        {
            return Ok(Some(threads > 1));
        }
        let info = self.call(&["INFO", "server"])?;
        Ok(String::from_utf8_lossy(&info)
            .contains("io_threads_active:1")
            .then_some(true))
    }

    /// How many connections the server has at this address, the scout among them, and how many links it
    /// has had. Its list does not say which connections are RDMA's.
    pub(super) fn census(&mut self, server: SocketAddr) -> Result<Option<(usize, usize)>, Stop> {
        let Some(open) = self.list("laddr", &server.to_string())? else {
            return Ok(None);
        };
        let opened = count_marks(&self.call(&["INFO", "commandstats"])?);
        Ok(Some((open.count(), opened.unwrap_or(0))))
    }

    /// Looks for the ledger's connection among the server's, and failing that tries the addresses that
    /// the server names. Returns whether any login may look.
    pub(super) fn examine(&mut self, tcp: &mut TcpPort, server: SocketAddr) -> Result<bool, Stop> {
        if self.list("id", "1")?.is_none() {
            return Ok(false);
        }
        self.look_for_ledger(tcp, server)?;
        if tcp.route().is_none() {
            let info = self.call(&["INFO", "server"])?;
            if let Some(addresses) = tcp_addresses(&String::from_utf8_lossy(&info), server.ip()) {
                tcp.guess(&addresses);
                tcp.connect(self.application.options(), None);
                self.look_for_ledger(tcp, server)?;
            }
        }
        Ok(true)
    }

    fn look_for_ledger(&mut self, tcp: &mut TcpPort, server: SocketAddr) -> Result<(), Stop> {
        if !tcp.is_unexamined() {
            return Ok(());
        }
        // Only the address shows that nothing stands between, such as this very proxy. An address that the user
        // has given may be translated, or a Unix socket's, so it is known by its token.
        let mark = match tcp.is_given() {
            false => tcp
                .ledger()
                .local_address()
                .map(|it| ("addr", it.to_string())),
            true => {
                tcp.enrol(&self.logins, &|| self.application.is_wanted())?;
                tcp.ledger().token().map(|it| ("lib-name", it.into()))
            }
        };
        if let Some((field, value)) = mark
            && let Some(listing) = self.list(field, &value)?
        {
            tcp.judge(listing.count() > 0, server);
        }
        Ok(())
    }

    /// If the server has let no login in, what it said to the applicant's, or that it needs one.
    pub(super) fn refusal(&self) -> Option<&[u8]> {
        (self.logins.is_empty()).then(|| self.refusal.as_deref().unwrap_or(NOAUTH))
    }

    pub(super) fn accepted_login(&self) -> Option<&Login> {
        self.accepted.as_ref()
    }

    /// Whether a script kept the server from answering, so that the questions must be asked again.
    pub(super) fn was_busy(&self) -> bool {
        self.was_busy
    }

    fn list(&mut self, field: &str, value: &str) -> Result<Option<Listing>, Stop> {
        Listing::ask(field, value, |words| self.call(words))
    }

    /// Sends a command with each login in turn, until one may run it. Returns the last reply.
    fn call(&mut self, words: &[&str]) -> Result<Vec<u8>, Stop> {
        let mut reply = NOAUTH.to_vec();
        for login in self.logins.clone() {
            let auth = login.as_ref().map(Login::to_request).unwrap_or_default();
            let order = Order::Ask([auth, request(words)].concat());
            let Report::Replies { bytes, is_split } = self.application.await_report(order)? else {
                return Err(Stop::Abandoned);
            };
            let first = login
                .as_ref()
                .and_then(|_| ReplyScanner::new(0).scan(&bytes).ok()?);
            let (auth, answer) = bytes.split_at(first.unwrap_or(0));
            if auth.starts_with(b"-") || answer.starts_with(b"-NOAUTH") {
                self.logins.retain(|it| *it != login);
                if login.is_some() && login.as_ref() == self.application.login() {
                    self.refusal = Some(auth.into());
                }
                continue;
            }
            (reply, self.was_split) = (answer.into(), is_split);
            self.was_busy |= reply.starts_with(b"-BUSY");
            if !reply.starts_with(b"-NOPERM") {
                self.accepted = login.or(self.accepted.take());
                break;
            }
        }
        Ok(reply)
    }
}

pub(super) const NOAUTH: &[u8] = b"-NOAUTH Authentication required.\r\n";

/// Where a server may take TCP connections, by its `INFO server`. Its loopback addresses are not ours.
fn tcp_addresses(info: &str, rdma_ip: IpAddr) -> Option<Vec<SocketAddr>> {
    let port = info
        .lines()
        .find_map(|it| it.strip_prefix("tcp_port:")?.parse().ok())?;
    let listener = info
        .lines()
        .find(|it| it.contains(":name=tcp,"))
        .unwrap_or_default();
    let bound = listener
        .split(',')
        .filter_map(|it| it.strip_prefix("bind=")?.parse().ok());
    let others =
        bound.filter(|it: &IpAddr| *it != rdma_ip && !it.is_loopback() && !it.is_unspecified());
    let addresses = [rdma_ip]
        .into_iter()
        .chain(others)
        .map(|ip| SocketAddr::new(ip, port));
    Some(addresses.filter(|it| it.port() != 0).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tcp_port_is_sought_at_the_rdma_address_and_then_where_it_is_bound() {
        let ip = "192.0.2.1".parse().unwrap();
        let info = "tcp_port:7000\r\nlistener0:name=tcp,bind=127.0.0.1,bind=198.51.100.1,bind=-::*,port=7000\r\n";
        let expected = ["192.0.2.1:7000", "198.51.100.1:7000"].map(|it| it.parse().unwrap());
        assert_eq!(tcp_addresses(info, ip).unwrap(), expected);
        assert_eq!(tcp_addresses("tcp_port:0\r\n", ip), Some(Vec::new()));
        assert_eq!(tcp_addresses("-NOPERM\r\n", ip), None);
    }
}
