//! The loads that could make a proxy run out of memory.

use rdmux_testkit::{Client, bulk, encode, noise};
use rustix::process::{Resource, getrlimit};

use super::crowd::{Crowd, Member};

const MIB: usize = 1 << 20;

/// The proxy's default, on a host with no memory limit.
const DEFAULT_TOTAL: usize = 2048 * MIB;

/// Fewer than the ports that Linux has for connections to one address.
const MAX_CONNECTIONS: u64 = 25_000;

/// Descriptors that the proxy needs for other things than clients.
const SPARE_DESCRIPTORS: u64 = 200;

/// Takes the proxy's clients, a direct connection to the server, and the scaled count. Returns the
/// clients that stay connected.
type Run = for<'a> fn(&'a Crowd, &mut Client, usize) -> Vec<Member<'a>>;

#[derive(Debug)]
pub(super) struct Load {
    pub(super) name: &'static str,
    /// What `--scale` multiplies.
    pub(super) count: usize,
    /// The words that follow the count.
    pub(super) what: &'static str,
    pub(super) max_total_buffer: usize,
    pub(super) is_on_cluster: bool,
    pub(super) run: Run,
}

pub(super) const LOADS: [Load; 6] = [
    Load {
        name: "unread",
        count: 2000,
        what: "unread GETs of 1 MB",
        max_total_buffer: DEFAULT_TOTAL,
        is_on_cluster: false,
        run: unread_gets,
    },
    Load {
        name: "subscribers",
        count: 300,
        what: "slow subscribers to 5 MB",
        max_total_buffer: 2 * MIB,
        is_on_cluster: false,
        run: slow_subscribers,
    },
    Load {
        name: "mgets",
        count: 150,
        what: "MGETs of 16,000 keys, cluster",
        max_total_buffer: 32 * MIB,
        is_on_cluster: true,
        run: wide_mgets,
    },
    Load {
        name: "sets",
        count: 80,
        what: "SETs of 32 MiB, cluster",
        max_total_buffer: DEFAULT_TOTAL,
        is_on_cluster: true,
        run: large_sets,
    },
    Load {
        name: "users",
        count: 1500,
        what: "ACL users in turn",
        max_total_buffer: DEFAULT_TOTAL,
        is_on_cluster: false,
        run: many_users,
    },
    Load {
        name: "passwords",
        count: 16_000,
        what: "wrong passwords",
        max_total_buffer: DEFAULT_TOTAL,
        is_on_cluster: false,
        run: wrong_passwords,
    },
];

fn unread_gets<'a>(crowd: &'a Crowd, server: &mut Client, count: usize) -> Vec<Member<'a>> {
    server.call_with(&[b"SET", b"large", &noise(1_000_000)]);
    let mut member = crowd.connect();
    member.send(&encode(&["GET", "large"]).repeat(count));
    vec![member]
}

fn slow_subscribers<'a>(crowd: &'a Crowd, server: &mut Client, count: usize) -> Vec<Member<'a>> {
    let subscribe = |_| {
        let mut member = crowd.connect();
        member.call(&encode(&["SUBSCRIBE", "news"]), "*3\r\n$9\r\nsubscribe");
        member
    };
    let (members, message) = ((0..count).map(subscribe).collect(), noise(100_000));
    for _ in 0..50 {
        server.call_with(&[b"PUBLISH", b"news", &message]);
    }
    members
}

fn wide_mgets<'a>(crowd: &'a Crowd, _: &mut Client, count: usize) -> Vec<Member<'a>> {
    let keys = (0..16_000).map(|number| format!("{number:04x}"));
    let request = encode(&["MGET".into()].into_iter().chain(keys).collect::<Vec<_>>());
    crowd.at_once(count, |_, member| member.call(&request, "*16000\r\n"));
    Vec::new()
}

/// The clients share one value and a few keys, so that only the proxy's memory can grow with them.
fn large_sets<'a>(crowd: &'a Crowd, _: &mut Client, count: usize) -> Vec<Member<'a>> {
    let value = bulk(noise(32 * MIB));
    crowd.at_once(count, |number, member| {
        member.send(
            &[
                &b"*3\r\n"[..],
                &bulk("SET"),
                &bulk((number % 12).to_string()),
            ]
            .concat(),
        );
        member.call(&value, "+OK");
    });
    Vec::new()
}

fn many_users<'a>(crowd: &'a Crowd, server: &mut Client, count: usize) -> Vec<Member<'a>> {
    for user in (0..count).map(|number| format!("user{number}")) {
        server.call(&format!("ACL SETUSER {user} on >secret +@all ~*"));
        let mut member = crowd.connect();
        member.call(&encode(&["AUTH", &user, "secret"]), "+OK");
        member.call(&encode(&["GET", "missing"]), "$-1");
    }
    Vec::new()
}

/// More clients than can be connected at once come in waves.
fn wrong_passwords<'a>(crowd: &'a Crowd, server: &mut Client, count: usize) -> Vec<Member<'a>> {
    server.call("ACL SETUSER app on >secret");
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let wave = (descriptors.saturating_sub(SPARE_DESCRIPTORS)).clamp(1, MAX_CONNECTIONS) as usize;
    for first in (0..count).step_by(wave) {
        let numbers = first..count.min(first + wave);
        let mut members: Vec<_> = numbers.map(|number| (number, crowd.connect())).collect();
        for (number, member) in &mut members {
            member.send(&encode(&["AUTH", "app", &format!("wrong{number}")]));
        }
        for (_, member) in &mut members {
            member.expect("-WRONGPASS");
        }
    }
    Vec::new()
}
