//! `--share-subscriptions`

use rdmux_testkit::{
    Client, Cluster, Rdmux, Server, bulk, eventually, noise, raise_descriptor_limit,
};

use crate::rig::{Chain, OK, proxy};
use crate::routing::cluster_proxy;

const SHARE: &[&str] = &["--share-subscriptions"];

fn subscriber(proxy: &Rdmux, commands: &str) -> Client {
    let mut client = proxy.client();
    client.call(commands);
    client
}

fn message(mark: char, channel: &str, text: &[u8]) -> Vec<u8> {
    [
        format!("{mark}3\r\n").into(),
        bulk("message"),
        bulk(channel),
        bulk(text),
    ]
    .concat()
}

/// Sends commands, and returns every frame that the client has been sent by the time that they have run.
fn exchange(client: &mut Client, commands: &str) -> Vec<String> {
    client.send(&format!("{commands}; PING end"));
    let frames = std::iter::repeat_with(|| client.text());
    frames
        .take_while(|it| !it.ends_with("\r\nend\r\n"))
        .collect()
}

fn check_random_commands(proxy: &Rdmux, rounds: usize) {
    let (reference, mut rng) = (Server::redis(&[]), fastrand::Rng::with_seed(3));
    let mut pairs = [(); 4].map(|()| [proxy.client(), reference.client()]);
    let mut publishers = [proxy.client(), reference.client()];
    for pair in &mut pairs[2..] {
        pair.iter_mut().for_each(|it| drop(it.call("HELLO 3")));
    }
    for round in 0..rounds {
        let [a, b] = [(); 2].map(|()| format!("{{t}}{}", rng.u8(..3)));
        let prefix = ["", "S"][rng.usize(..2)];
        let commands = match rng.u8(..12) {
            0..=2 => format!("{prefix}SUBSCRIBE {a} {b}"),
            3..=5 => format!("{prefix}UNSUBSCRIBE {a} {b}"),
            6 => format!("PSUBSCRIBE {a}*; PUNSUBSCRIBE {b}*"),
            7 => format!("SUBSCRIBE {a}; UNSUBSCRIBE {a}; PING; GET none"),
            8 => "SUBSCRIBE".into(),
            _ => {
                let text = round.to_string().repeat(rng.usize(1..100));
                (publishers.iter_mut())
                    .for_each(|it| drop(it.call(&format!("{prefix}PUBLISH {a} {text}"))));
                // A subscriber's confirmation comes behind all that was published before it on that node.
                for pair in &mut pairs {
                    let [ours, theirs] = pair.each_mut().map(|it| {
                        let mut frames = exchange(
                            it,
                            "SUBSCRIBE x; SSUBSCRIBE {t}; UNSUBSCRIBE x; SUNSUBSCRIBE {t}",
                        );
                        frames.sort();
                        frames
                    });
                    assert_eq!(ours, theirs, "round {round}");
                }
                continue;
            }
        };
        let [ours, theirs] = pairs[rng.usize(..4)]
            .each_mut()
            .map(|it| exchange(it, &commands));
        assert_eq!(ours, theirs, "round {round}: {commands}");
    }
}

#[test]
fn random_subscriptions_get_a_direct_connections_frames() {
    check_random_commands(&Chain::new(SHARE).proxy, 1500);
}

#[cfg(feature = "verbs")]
#[test]
#[ignore = "needs an RDMA device"]
fn random_subscriptions_get_a_direct_connections_frames_over_verbs() {
    let server = Server::redis(&[]);
    let gateway = crate::verbs::rdma_gateway(&server, &[]);
    check_random_commands(&proxy(&gateway.url, SHARE), 200);
}

#[test]
fn random_subscriptions_in_a_cluster_get_a_direct_connections_frames() {
    let cluster = Cluster::redis(0, &[]);
    check_random_commands(&cluster_proxy(&cluster, SHARE), 1500);
    check_random_commands(&cluster_proxy(&cluster, &[]), 1500);
}

#[test]
fn thousands_of_subscribers_use_a_few_connections_and_get_every_message_in_order() {
    raise_descriptor_limit();
    let server = Server::redis(&[]);
    let proxy = proxy(&server.url(), &[SHARE, &["--threads", "2"]].concat());
    let mut direct = server.client();
    let mut subscribers: Vec<_> = (0..5000).map(|_| proxy.client()).collect();
    for (n, client) in subscribers.iter_mut().enumerate() {
        client.send(&format!("HELLO {}; SUBSCRIBE c{}", 2 + n / 10 % 2, n % 10));
    }
    for client in &mut subscribers {
        assert!(client.text().contains("proto") && client.text().ends_with(":1\r\n"));
    }
    assert!(
        direct.info("connected_clients") <= 1 + 2 * 4,
        "{}",
        direct.call("CLIENT LIST")
    );
    let text = |n: usize| n.to_string().repeat(1 + 100 * (n % 3));
    for n in 0..200 {
        assert!([":1\r\n", ":2\r\n"].contains(&&*direct.call(&format!(
            "PUBLISH c{} {}",
            n % 10,
            text(n)
        ))));
    }
    for (n, client) in subscribers.iter_mut().enumerate() {
        let (mark, channel) = (['*', '>'][n / 10 % 2], format!("c{}", n % 10));
        for sent in (n % 10..200).step_by(10) {
            assert_eq!(
                client.reply(),
                message(mark, &channel, text(sent).as_bytes())
            );
        }
    }
    drop(subscribers);
    eventually("the server has no subscriber", || {
        direct.info("pubsub_channels") == 0
    });
}

#[test]
fn the_server_judges_each_subscribers_login() {
    let chain = Chain::new(SHARE);
    let mut direct = chain.server.client();
    assert_eq!(
        direct.call("ACL SETUSER app on >pw +@all -ping resetchannels &open"),
        OK
    );
    let mut insider = subscriber(&chain.proxy, "SUBSCRIBE secret");
    let mut app = subscriber(&chain.proxy, "AUTH app pw; SUBSCRIBE open");
    assert!(app.call("SUBSCRIBE open secret").starts_with("-NOPERM"));
    direct.call("PUBLISH secret 1; PUBLISH open 2");
    assert_eq!(insider.reply(), message('*', "secret", b"1"));
    assert_eq!(app.reply(), message('*', "open", b"2"));

    // The server closes the connection of a user who loses a channel. Other logins' subscribers go on.
    assert_eq!(direct.call("ACL SETUSER app resetchannels"), OK);
    assert_eq!(app.rest(), "");
    direct.call("PUBLISH secret 3");
    assert_eq!(insider.reply(), message('*', "secret", b"3"));
    assert_eq!(direct.call("CLIENT KILL TYPE pubsub"), ":1\r\n");
    assert_eq!(insider.rest(), "");
    assert!(
        chain
            .proxy
            .client()
            .call("SUBSCRIBE secret")
            .ends_with(":1\r\n")
    );
}

#[test]
fn a_slow_subscriber_is_closed_alone() {
    let mut chain = Chain::new(SHARE);
    let [mut slow, mut quick] = [(); 2].map(|()| subscriber(&chain.proxy, "SUBSCRIBE news"));
    let (mut direct, text) = (chain.server.client(), noise(1 << 20));
    for _ in 0..64 {
        assert_eq!(direct.call_with(&[b"PUBLISH", b"news", &text]), b":1\r\n");
        assert!(quick.reply() == message('*', "news", &text));
    }
    chain.proxy.process.await_output("closing a subscriber");
    assert!(std::iter::from_fn(|| slow.try_reply().ok()).count() < 32);
}

#[test]
fn a_subscriber_runs_other_commands_and_a_message_never_lands_inside_a_reply() {
    let chain = Chain::new(SHARE);
    let (mut direct, value) = (chain.server.client(), noise(4 << 20));
    let mut client = subscriber(&chain.proxy, "HELLO 3; SELECT 2; SUBSCRIBE news");
    assert_eq!(client.call_with(&[b"SET", b"k", &value]), OK.as_bytes());
    for _ in 0..10 {
        client.send("GET k");
        (0..20).for_each(|_| drop(direct.call("PUBLISH news text")));
        let (replies, messages): (Vec<_>, Vec<_>) = (0..21)
            .map(|_| client.reply())
            .partition(|it| it[0] == b'$');
        assert!(replies == [bulk(&value)] && messages == vec![message('>', "news", b"text"); 20]);
    }
    client.send("BLPOP queue 0");
    eventually("it blocks", || direct.info("blocked_clients") == 1);
    direct.call("PUBLISH news text");
    assert_eq!(client.reply(), message('>', "news", b"text"));
    direct.call("SELECT 2; RPUSH queue job");
    assert!(client.text().ends_with("job\r\n"));
    assert!(
        client
            .call("CLIENT TRACKING ON")
            .contains("Send it before subscribing")
    );
    assert!(client.call("UNSUBSCRIBE; CLIENT TRACKING ON").ends_with(OK));
}

#[test]
fn invalidations_can_still_be_redirected() {
    let chain = Chain::new(SHARE);
    let (mut hearer, mut reader) = (chain.proxy.client(), chain.proxy.client());
    let id = hearer.call("CLIENT ID");
    hearer.call("SUBSCRIBE __redis__:invalidate");
    reader.call(&format!(
        "CLIENT TRACKING ON REDIRECT {}; GET k; SET k v",
        id[1..].trim_end()
    ));
    assert!(hearer.text().ends_with("*1\r\n$1\r\nk\r\n"));
}
