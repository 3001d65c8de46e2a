//! `--mode shared`: a client gets the same bytes that it would get from the server directly.

mod faults;
mod ids;
mod isolation;
mod limits;
mod logins;
mod outages;
mod servers;
mod shares;
mod shortages;
mod spellings;
mod splicing;
mod state;
mod subscriptions;
mod unknown;
mod waits;

use rdmux_testkit::{Client, Rdmux, Server};

use crate::rig::{Chain, PONG, proxy};

/// A proxy, and the server behind it.
struct Route<'a> {
    proxy: &'a Rdmux,
    server: &'a Server,
}

impl Route<'_> {
    fn client(&self) -> Client {
        self.proxy.client()
    }

    /// A direct connection, which keeps its rights when a password is set.
    fn direct(&self) -> Client {
        let mut direct = self.server.client();
        assert_eq!(direct.call("PING"), PONG);
        direct
    }

    /// Checks that a new client gets the server's own replies to each of these writes.
    #[track_caller]
    fn check_same(&self, writes: &[&str]) {
        let (mut proxied, mut direct) = (self.client(), self.server.client());
        for commands in writes {
            let expected = without_ids(&direct.call(commands));
            assert_eq!(without_ids(&proxied.call(commands)), expected, "{commands}");
        }
    }
}

/// Hides the connection's number in replies to `HELLO`.
pub(crate) fn without_ids(replies: &str) -> String {
    let mut parts = replies.split("id\r\n:");
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, |text, part| {
        text + part.trim_start_matches(|c: char| c.is_ascii_digit())
    })
}

fn over_shm(flags: &[&str], case: impl FnOnce(&Route<'_>)) {
    let Chain { proxy, server, .. } = &Chain::new(flags);
    case(&Route { proxy, server });
}

#[cfg_attr(not(feature = "verbs"), expect(dead_code))]
fn over_verbs(case: impl FnOnce(&Route<'_>)) {
    let server = &Server::valkey(&[]);
    let mut proxy = proxy(&server.rdma_url(), &[]);
    proxy.process.await_output("connected to");
    let proxy = &proxy;
    case(&Route { proxy, server });
}

/// Runs each case through shared memory and the gateway to Redis, and over verbs to Valkey.
macro_rules! over_both {
    ($($case:ident),+ $(,)?) => {$(
        mod $case {
            #[test]
            fn shm() {
                crate::sharing::over_shm(&[], super::$case);
            }

            #[cfg(feature = "verbs")]
            #[test]
            #[ignore = "needs an RDMA device"]
            fn verbs() {
                crate::sharing::over_verbs(super::$case);
            }
        }
    )+};
}
use over_both;
