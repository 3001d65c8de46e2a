//! Random commands from many clients, through the proxy and directly, get the same replies.

use fastrand::Rng;
use rdmux_testkit::{Client, Server, encode};

use crate::rig::Chain;
use crate::sharing::without_ids;

const CLIENTS: usize = 24;
const ROUNDS: usize = 60;

/// Each gets one reply, in or out of a transaction. `@` stands for the client's number, which keeps
/// its keys apart from the others', and `#` for a random one.
#[rustfmt::skip]
const ORDINARY: &[&str] = &[
    "SET s@ v#", "GET s@", "APPEND s@ #", "INCR n@", "DEL s@ l@", "HSET h@ f# #", "HGETALL h@",
    "RPUSH l@ # #", "LRANGE l@ 0 -1", "ZADD z@ #.5 m#", "ZRANGE z@ 0 -1 WITHSCORES", "INCR h@",
    "SETRANGE b@ #0000 x", "GET b@", "EVAL return{#,{false,{ok='x'}}} 0", "ECHO #", "PING",
    "NOSUCH #", "GET", "XREAD STREAMS x@ 0",
];
#[rustfmt::skip]
const STATEFUL: &[&str] = &[
    "MULTI", "MULTI", "EXEC", "EXEC", "EXEC", "DISCARD", "WATCH s@", "UNWATCH", "SELECT #", "SELECT 99",
    "HELLO 3", "HELLO 2", "HELLO", "HELLO 3 AUTH writer w SETNAME h#",
    "AUTH reader r", "AUTH writer w", "ACL WHOAMI", "CLIENT SETNAME n#",
    "CLIENT GETNAME", "CLIENT SETINFO LIB-NAME x", "CLIENT NOSUCH", "RESET", "BLPOP l@ 0.001",
    "CLIENT NO-EVICT ON",
];

fn request(client: usize, rng: &mut Rng) -> Vec<u8> {
    let kinds = if rng.u8(..3) == 0 { STATEFUL } else { ORDINARY };
    let line = rng.choice(kinds).unwrap().replace('@', &client.to_string());
    let line = line.replace('#', &rng.u8(1..9).to_string());
    match rng.u8(..10) {
        0 if !line.contains('\'') => format!("\r\n{line}\r\n").into_bytes(),
        _ => encode(&line.split(' ').collect::<Vec<_>>()),
    }
}

fn compare(seed: u64, password: &str) {
    // A high rate lets the shortest blocking timeouts pass at once.
    let start = || Server::redis(&["--hz", "500"]);
    let (reference, chain) = (
        start(),
        Chain::before(start(), &["--links", "2", "--threads", "2"]),
    );
    for server in [&reference, &chain.server] {
        let mut direct = server.client();
        direct.call("ACL SETUSER writer on >w ~* +@all");
        direct.call("ACL SETUSER reader on >r ~* +@read +@connection +@transaction");
        direct.call_with(&[b"CONFIG", b"SET", b"requirepass", password.as_bytes()]);
    }
    let connect = || -> [Client; 2] { [chain.proxy.client(), reference.client()] };
    let mut pairs: Vec<_> = (0..CLIENTS).map(|_| connect()).collect();
    let mut rng = Rng::with_seed(seed);

    for round in 0..ROUNDS {
        let mut batches: Vec<Vec<_>> = (0..CLIENTS)
            .map(|client| {
                (0..rng.usize(1..8))
                    .map(|_| request(client, &mut rng))
                    .collect()
            })
            .collect();
        // Redis 8 closes a client that loses its login with replies still to be sent.
        for batch in batches.iter_mut().filter(|_| !password.is_empty()) {
            let is_reset = |request: &mut Vec<u8>| request.ends_with(b"RESET\r\n");
            batch.extract_if(1.., is_reset).for_each(drop);
        }
        let mut unsent: Vec<_> = batches
            .iter()
            .map(|batch| batch.concat())
            .enumerate()
            .collect();
        for (client, bytes) in &unsent {
            pairs[*client][1].write(bytes);
        }
        while !unsent.is_empty() {
            let index = rng.usize(..unsent.len());
            let (client, bytes) = &mut unsent[index];
            let count = if rng.bool() {
                bytes.len()
            } else {
                rng.usize(1..=bytes.len())
            };
            pairs[*client][0].write(bytes.drain(..count).as_slice());
            unsent.retain(|(_, bytes)| !bytes.is_empty());
        }
        for (pair, batch) in pairs.iter_mut().zip(&batches) {
            for request in batch {
                let [proxied, direct] = pair.each_mut().map(|client| without_ids(&client.text()));
                let request = request.escape_ascii();
                assert!(
                    proxied == direct,
                    "seed {seed}, round {round}: {request}\n{proxied:.300}\n{direct:.300}"
                );
            }
            // Otherwise nearly every client would end up pinned.
            if rng.u8(..8) == 0 {
                *pair = connect();
                // Redis 7.2 to 8 drop this reply if it comes behind another.
                let failure = rng
                    .choice(["AUTH writer no", "HELLO 3 AUTH reader no"])
                    .unwrap();
                assert_eq!(pair[0].call(failure), pair[1].call(failure));
            }
        }
    }
}

#[test]
fn with_no_password() {
    (0..3).for_each(|seed| compare(seed, ""));
}

#[test]
fn with_a_password() {
    (3..6).for_each(|seed| compare(seed, "secret"));
}
