//! The session tracker, fed with a real server's replies.

use rdmux_protocol::session::{Arrival, Change, Session};
use rdmux_testkit::{Server, encode};

/// The fields of `CLIENT LIST` that the tracker follows, as the server would print them.
fn describe(session: &Session) -> String {
    use rdmux_protocol::session::SubscriptionKind::*;
    let identity = session.identity();
    let user = identity.login.as_ref().and_then(|login| login.user());
    format!(
        "db={} sub={} psub={} ssub={} multi={} user={} resp={}",
        identity.database,
        session.subscriptions(Channel),
        session.subscriptions(Pattern),
        session.subscriptions(Shard),
        session.is_in_multi(),
        user.unwrap_or(b"default").escape_ascii(),
        2 + u8::from(identity.is_resp3),
    )
}

fn observe(list: &str) -> String {
    let line = list.lines().rfind(|line| line.starts_with("id=")).unwrap();
    let field = |name: &str| line.split(' ').find(|it| it.starts_with(name)).unwrap();
    let [db, sub, psub, ssub, user, resp] =
        ["db=", "sub=", "psub=", "ssub=", "user=", "resp="].map(field);
    let multi = field("multi=") != "multi=-1";
    format!("{db} {sub} {psub} {ssub} multi={multi} {user} {resp}")
}

#[test]
fn the_tracker_agrees_with_the_server_after_every_request() {
    const ANYWHERE: &str = "MULTI;MULTI x;EXEC;EXEC x;DISCARD;DISCARD x;RESET;RESET x;WATCH k;\
                            UNWATCH;NOSUCH;PING";
    const OUTSIDE_MULTI: &str = "SELECT 3;SELECT 99;AUTH u p;AUTH u no;HELLO 3;HELLO 2 AUTH u p;\
        HELLO 4;HELLO;SUBSCRIBE a b a;UNSUBSCRIBE;UNSUBSCRIBE a z;PSUBSCRIBE p* q*;PUNSUBSCRIBE;\
        SSUBSCRIBE s;SUNSUBSCRIBE;SUBSCRIBE;LRANGE list 0 -1";
    let server = Server::redis(&[]);
    let mut observer = server.client();
    observer.call("ACL SETUSER u on >p ~* &* +@all; RPUSH list message a b");
    let (mut client, mut session) = (server.client(), Session::default());
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let is_queuing = session.is_in_multi();
        let choices = if is_queuing || rng.u8(..4) == 0 {
            ANYWHERE
        } else {
            OUTSIDE_MULTI
        };
        let line = rng.choice(choices.split(';').collect::<Vec<_>>()).unwrap();
        let request = encode(&line.split(' ').collect::<Vec<_>>());
        observer.call("PUBLISH a news");
        client.write(&request);
        let change = Change::of(&request);
        while session.handle_frame(change.as_ref(), &client.reply()) != Arrival::Reply {}
        assert_eq!(
            describe(&session),
            observe(&observer.call("CLIENT LIST")),
            "{line}"
        );
    }
}

#[test]
fn a_watch_lasts_until_the_server_would_forget_it() {
    for (lines, is_open) in [
        ("WATCH k", true),
        ("WATCH", false),
        ("WATCH k;UNWATCH", false),
        ("WATCH k;EXEC", true),
        ("WATCH k;DISCARD", true),
        ("WATCH k;MULTI;UNWATCH;DISCARD x", true),
        ("WATCH k;MULTI;EXEC", false),
        ("WATCH k;RESET", false),
    ] {
        let mut session = Session::default();
        let requests = lines
            .split(';')
            .map(|line| encode(&line.split(' ').collect::<Vec<_>>()));
        for change in requests.filter_map(|request| Change::of(&request)) {
            session.assume_success(&change);
        }
        assert_eq!(session.is_in_transaction(), is_open, "{lines}");
    }
}
