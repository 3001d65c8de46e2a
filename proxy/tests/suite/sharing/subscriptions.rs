//! Subscribers that are not pinned: with `--share-subscriptions`, and in a cluster.

use std::io::Write;

use rdmux_testkit::{
    Client, Cluster, Rdmux, Server, bulk, encode, eventually, noise, raise_descriptor_limit,
};

use crate::operations::status;
use crate::rig::{Chain, OK, proxy, served};
use crate::routing::{TAGS, cluster_proxy};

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

/// Each round's requests are in flight together, and some are refused.
#[test]
fn pipelines_of_subscriptions_get_a_direct_connections_frames() {
    let (cluster, mut rng) = (Cluster::redis(0, &[]), fastrand::Rng::with_seed(5));
    let user = "ACL SETUSER app on >pw +@all ~* &a &b";
    assert!(cluster.nodes.iter().all(|it| it.client().call(user) == OK));
    let (home, verbs) = (&cluster.nodes[0], ["", "UN", "P", "PUN"]);
    for flags in [&[], SHARE] {
        let (proxy, mut publisher) = (cluster_proxy(&cluster, flags), home.client());
        let mut pairs = [2, 2, 3].map(|protocol| {
            [proxy.client(), home.client()].map(|mut client| {
                client.call(&format!("HELLO {protocol} AUTH app pw"));
                client
            })
        });
        for round in 0..300 {
            let commands = (0..rng.usize(1..30)).map(|_| {
                let [a, b] = [(); 2].map(|()| ["a", "b", "a", "b", "denied"][rng.usize(..5)]);
                format!("{}SUBSCRIBE {a} {b}", verbs[rng.usize(..4)])
            });
            let commands = commands.collect::<Vec<_>>().join("; ");
            let pair = &mut pairs[rng.usize(..3)];
            let [ours, theirs] = pair.each_mut().map(|it| exchange(it, &commands));
            assert_eq!(ours, theirs, "round {round}: {commands}");

            publisher.call(&format!("PUBLISH a {round}; PUBLISH b {round}"));
            for pair in &mut pairs {
                // The refusal comes from the feed, behind the messages.
                let [ours, theirs] = pair.each_mut().map(|it| exchange(it, "SUBSCRIBE denied"));
                assert_eq!(ours, theirs, "round {round}: after {commands}");
            }
        }
    }
}

/// Celery subscribes to a task's result and then starts the task, with no wait for the confirmation.
#[test]
fn a_subscription_reaches_a_stalled_node_before_a_later_publication() {
    let cluster = Cluster::redis(0, &[]);
    let home = &cluster.nodes[0];
    for flags in [&[], SHARE] {
        let (proxy, mut publisher) = (cluster_proxy(&cluster, flags), home.client());
        let mut other = served(&proxy);
        assert_eq!(publisher.call("PING"), "+PONG\r\n");
        assert_eq!(other.call("SET {c} 1"), OK);
        let mut waiter = subscriber(&proxy, "SUBSCRIBE first; UNSUBSCRIBE first");

        home.process.pause();
        waiter.send("SUBSCRIBE second; UNSUBSCRIBE second; SUBSCRIBE third");
        assert_eq!(other.call("SET {c} 2"), OK);
        publisher.send("PUBLISH third done");
        home.process.resume();
        assert_eq!(publisher.text(), ":1\r\n");
        let frames = [(); 4].map(|()| waiter.reply());
        assert_eq!(frames[3], message('*', "third", b"done"));
        drop(waiter);
        eventually("it has left", || {
            publisher.call("PUBSUB CHANNELS") == "*0\r\n"
        });
    }
}

#[test]
fn large_requests_to_a_stalled_feed_are_held_back() {
    let cluster = Cluster::redis(0, &[]);
    let (home, proxy) = (&cluster.nodes[0], cluster_proxy(&cluster, &[]));
    let mut client = subscriber(&proxy, "SUBSCRIBE a");
    let in_flight = || {
        let status = status(&proxy);
        let clients = status["clients"].as_array().unwrap().iter();
        clients.filter_map(|it| it["in_flight"].as_u64()).max()
    };
    home.process.pause();
    client.send("UNSUBSCRIBE a");
    let large = encode(&["UNSUBSCRIBE", &"x".repeat(400_000)]);
    let mut socket = client.socket().try_clone().unwrap();
    let writer = std::thread::spawn(move || socket.write_all(&large.repeat(12)));
    // Six of that size pass the window's 2 MiB.
    eventually("the window is full", || in_flight() >= Some(6));
    assert_eq!(in_flight(), Some(6));
    home.process.resume();
    assert!((0..13).all(|_| client.text().ends_with(":0\r\n")));
    writer.join().unwrap().unwrap();
}

#[test]
fn a_client_that_has_unsubscribed_holds_no_link() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &["--max-side-links", "1"]);
    let mut former = subscriber(&proxy, "CLIENT SETNAME former; SUBSCRIBE a; UNSUBSCRIBE a");
    let mut worker = served(&proxy);
    for tag in TAGS {
        assert_eq!(worker.call(&format!("BLPOP {tag} 0.01")), "*-1\r\n");
    }
    assert!(former.call("SUBSCRIBE b").ends_with("b\r\n:1\r\n"));
    let listed = cluster.nodes[0].client().call("CLIENT LIST");
    assert_eq!(listed.matches("name=former").count(), 1, "{listed}");
}

/// `CLIENT ID` pins the client to the feed on which the refused topic is being left.
#[test]
fn a_refused_subscription_shifts_no_later_reply() {
    let cluster = Cluster::redis(0, &[]);
    let proxy = cluster_proxy(&cluster, &[]);
    let user = "ACL SETUSER app on >pw +@all ~* resetchannels";
    assert_eq!(served(&proxy).call(user), OK);
    for _ in 0..20 {
        let mut client = subscriber(&proxy, "AUTH app pw");
        // The spares that this leaves let the pin go ahead at once.
        client.call("BLPOP {a} 0.001; BLPOP {c} 0.001");
        client.send("SUBSCRIBE x; CLIENT ID; ECHO end");
        let [refusal, id, end] = [(); 3].map(|()| client.text());
        assert!(refusal.starts_with("-NOPERM"), "{refusal}");
        assert!(id.starts_with(':'), "{id}");
        assert_eq!(end.as_bytes(), bulk("end"));
    }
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
fn a_subscriber_that_has_changed_its_login_ends_with_its_new_user() {
    let chain = Chain::new(SHARE);
    let mut direct = chain.server.client();
    assert_eq!(direct.call("ACL SETUSER app on >pw +@all"), OK);
    let mut stays = subscriber(&chain.proxy, "HELLO 3; SUBSCRIBE news");
    let mut changes = subscriber(&chain.proxy, "HELLO 3; SUBSCRIBE news");
    assert_eq!(changes.call("AUTH app pw"), OK);
    direct.call("ACL DELUSER app");
    assert_eq!(changes.rest(), "");
    direct.call("PUBLISH news 1");
    assert_eq!(stays.reply(), message('>', "news", b"1"));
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

#[test]
fn a_message_does_not_overtake_a_subscription_that_waits_for_a_link() {
    let (server, cluster) = (Server::redis(&[]), rdmux_testkit::Cluster::redis(0, &[]));
    for proxy in [
        proxy(&server.url(), &[]),
        proxy(&server.url(), &["--share-subscriptions"]),
        crate::routing::cluster_proxy(&cluster, &[]),
    ] {
        let (mut publisher, mut subscribers) = (served(&proxy), Vec::new());
        let mut is_lost = |round: &usize| {
            let mut subscriber = served(&proxy);
            subscriber.send(&format!("SUBSCRIBE c{round}"));
            subscribers.push(subscriber);
            publisher.call(&format!("PUBLISH c{round} m")) == ":0\r\n"
        };
        // Two connections race at the server too.
        let lost = (0..200).filter(&mut is_lost).count();
        assert!(lost <= 10, "{lost}");
    }
}

#[test]
fn a_subscription_in_a_transaction_is_queued() {
    super::over_shm(&["--share-subscriptions"], |route| {
        route.check_same(&["MULTI", "SUBSCRIBE news", "DISCARD", "GET k"]);
    });
}
