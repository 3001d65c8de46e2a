//! The blocking connection.

use std::thread;
use std::time::Duration;

use rdmux_client::{Command, Connection, Error, Frame, Pipeline, Resp3Frame, Side, TransportError};
use rdmux_testkit::{PATIENCE, eventually, noise};

use crate::route::{Route, suite, text};

suite!(
    commands_pipelines_and_transactions,
    values_of_any_size_arrive_whole,
    messages_and_pushes_are_kept_apart_from_replies,
    a_new_link_gets_the_login_database_and_protocol,
    a_late_reply_reaches_nobody,
    a_server_is_killed_mid_pipeline,
);

fn commands_pipelines_and_transactions(route: &mut Route) {
    let mut connection = Connection::open(route.with("protocol=3")).unwrap();
    let Frame::Array { data, .. } = connection.call(["COMMAND"]).unwrap() else {
        panic!("COMMAND gives an array");
    };
    assert!(data.len() > 200);
    connection
        .call(Command::new("HSET").arg("h").arg("f").number(1.5))
        .unwrap();
    assert!(
        matches!(connection.call(["HGETALL", "h"]), Ok(Frame::Map { data, .. }) if data.len() == 1)
    );
    let error = connection.call(["INCR", "h"]).unwrap_err();
    assert!(error.to_string().starts_with("WRONGTYPE") && error.side() == Side::Server);

    let mut pipeline: Pipeline = (0..20_000).map(|_| ["INCR", "n"]).collect();
    let replies = connection.pipeline(pipeline.push(["NOSUCH"])).unwrap();
    assert!(matches!(replies[20_000], Frame::SimpleError { .. }));
    assert!(
        (1..=20_000)
            .zip(replies)
            .all(|(n, reply)| text(reply) == n.to_string())
    );
    assert_eq!(connection.pipeline(&Pipeline::new()), Ok(vec![]));

    let mut both = Pipeline::from_iter([["DEL", "n"], ["INCR", "n"]]);
    assert_eq!(connection.transaction(&both).unwrap().unwrap().len(), 2);
    connection.call(["WATCH", "n"]).unwrap();
    route.direct().call("INCR n");
    assert_eq!(connection.transaction(&both), Ok(None));
    let spoiled = connection.transaction(both.push(["NOSUCH"])).unwrap_err();
    assert!(spoiled.to_string().contains("unknown command"));

    for words in [&["MONITOR"][..], &["CLIENT", "REPLY", "OFF"], &[]] {
        assert!(matches!(connection.call(words), Err(Error::Misuse(_))));
    }
    assert_eq!(text(connection.call(["GET", "n"]).unwrap()), "2");
}

fn values_of_any_size_arrive_whole(route: &mut Route) {
    let (mut connection, mut buffer) = (route.connection(), vec![0; 64 << 20]);
    for size in [0, 1, 32_760, 32_768, 256 << 10, (1 << 20) + 1, 64 << 20] {
        let value = noise(size);
        connection.call([b"SET", &b"k"[..], &value]).unwrap();
        assert!(connection.call(["GET", "k"]).unwrap().as_bytes() == Some(&value));
        assert_eq!(
            connection.call_into(["GET", "k"], &mut buffer[..size]),
            Ok(Some(size))
        );
        assert!(buffer[..size] == value);
    }
    let small = connection.call_into(["GETRANGE", "k", "0", "99999"], &mut buffer[..99_999]);
    assert_eq!(small, Err(Error::BufferTooSmall(100_000)));
    assert_eq!(
        connection.call_into(["GET", "missing"], &mut buffer),
        Ok(None)
    );
    assert!(matches!(
        connection.call_into(["GET"], &mut buffer),
        Err(Error::Server(_))
    ));
}

fn messages_and_pushes_are_kept_apart_from_replies(route: &mut Route) {
    let mut direct = route.direct();
    for protocol in ["protocol=2", "protocol=3"] {
        let mut subscriber = Connection::open(route.with(protocol)).unwrap();
        assert_eq!(
            text(subscriber.call(["SUBSCRIBE", "a", "b", "a"]).unwrap()),
            "subscribe a 2"
        );
        assert_eq!(
            text(subscriber.call(["PSUBSCRIBE", "p*"]).unwrap()),
            "psubscribe p* 3"
        );
        direct.call("PUBLISH a one; PUBLISH pp two");
        assert!(
            text(subscriber.call(["PING"]).unwrap())
                .to_lowercase()
                .starts_with("pong")
        );
        assert!(text(subscriber.call(["UNSUBSCRIBE"]).unwrap()).ends_with(" 1"));
        assert_eq!(
            text(subscriber.call(["PUNSUBSCRIBE"]).unwrap()),
            "punsubscribe p* 0"
        );
        subscriber
            .call(["RPUSH", protocol, "message", "x"])
            .unwrap();
        assert_eq!(
            text(subscriber.call(["LRANGE", protocol, "0", "-1"]).unwrap()),
            "message x"
        );

        let mut next = || {
            subscriber
                .next_push(Some(Duration::from_millis(5)))
                .unwrap()
                .map(text)
        };
        let pushes = [next(), next(), next()].map(Option::unwrap_or_default);
        assert_eq!(pushes, ["message a one", "pmessage p* pp two", ""]);
    }
    let mut caching = Connection::open(route.with("protocol=3")).unwrap();
    caching.call(["CLIENT", "TRACKING", "ON"]).unwrap();
    caching.call(["GET", "k"]).unwrap();
    direct.call("SET k v");
    assert_eq!(
        text(caching.next_push(Some(PATIENCE)).unwrap().unwrap()),
        "invalidate k"
    );
}

/// Has the server close a connection, and waits until the connection has noticed.
fn kill(connection: &mut Connection, route: &Route) -> Error {
    let mut direct = route.direct();
    direct.call("AUTH admin a; CLIENT KILL TYPE normal");
    loop {
        match connection.next_push(Some(Duration::from_millis(50))) {
            Err(error) => return error,
            // It noticed before it waited, and has a new link.
            _ if direct.call("CLIENT LIST").lines().count() > 3 => return Error::StateLost,
            _ => {}
        }
    }
}

fn a_new_link_gets_the_login_database_and_protocol(route: &mut Route) {
    let users = "ACL SETUSER admin on >a ~* +@all; ACL SETUSER app on >p@ss ~* +@all; CONFIG SET requirepass x";
    route.direct().call(users);
    let refused = Connection::open(route.with("user=app&pass=no")).unwrap_err();
    assert!(
        matches!(&refused, Error::Setup(reason) if reason.starts_with("WRONGPASS"))
            && !refused.may_have_run()
    );

    let mut connection =
        Connection::open(route.url.replace("://", "://app:p%40ss@") + "?db=2").unwrap();
    let check = |connection: &mut Connection, fields: [&str; 3]| {
        let info = text(connection.call(["CLIENT", "INFO"]).unwrap());
        assert!(
            fields
                .iter()
                .all(|field| info.split_whitespace().any(|word| word == *field)),
            "{info}"
        );
    };
    kill(&mut connection, route);
    check(&mut connection, ["user=app", "db=2", "resp=2"]);

    connection.call(["SELECT", "5"]).unwrap();
    connection.call(["SELECT", "99"]).unwrap_err();
    connection
        .call(["HELLO", "3", "SETNAME", "auth", "AUTH", "admin", "a"])
        .unwrap();
    kill(&mut connection, route);
    check(&mut connection, ["user=admin", "db=5", "resp=3"]);

    // A watch cannot be restored, so its loss is never silent.
    connection.call(["WATCH", "k"]).unwrap();
    route.direct().call("AUTH x; CLIENT KILL TYPE normal");
    eventually("it says so", || {
        connection.call(["PING"]) == Err(Error::StateLost)
    });
    check(&mut connection, ["user=admin", "db=5", "resp=3"]);
}

fn a_late_reply_reaches_nobody(route: &mut Route) {
    let (mut connection, timeout) = (route.connection(), Duration::from_millis(100));
    connection.set_reply_timeout(Some(timeout));
    assert_eq!(connection.call(["BLPOP", "q", "0.3"]), Ok(Frame::Null));
    connection.call(["WATCH", "k"]).unwrap();
    route.server.process.pause();
    let error = connection.call(["ECHO", "late"]).unwrap_err();
    assert!(error == Error::Timeout(timeout) && error.may_have_run());
    route.server.process.resume();
    connection.set_reply_timeout(None);
    assert_eq!(connection.call(["GET", "k"]), Err(Error::StateLost));
    assert_eq!(text(connection.call(["ECHO", "next"]).unwrap()), "next");
}

fn a_server_is_killed_mid_pipeline(route: &mut Route) {
    let (mut connection, mut direct) = (route.connection(), route.direct());
    let pipeline = Pipeline::from_iter([&["INCR", "n"][..], &["BLPOP", "q", "0"], &["INCR", "n"]]);
    thread::scope(|scope| {
        let caller = scope.spawn(|| connection.pipeline(&pipeline).unwrap_err());
        eventually("it is halfway", || direct.info("blocked_clients") == 1);
        route.server.process.kill();
        let error = caller.join().unwrap();
        assert!(
            matches!(error, Error::Lost(_)) && error.may_have_run() && error.side() == Side::Link
        );
    });
    let error = Connection::open(route.with("db=1")).unwrap_err();
    let is_named = matches!(
        error,
        Error::Connect(TransportError::NothingListening(_) | TransportError::Refused)
    );
    assert!(is_named && !error.may_have_run(), "{error}");

    route.server.restart();
    assert_eq!(connection.call(["GET", "n"]), Ok(Frame::Null));
    assert_eq!(connection.call(["WAIT", "0", "0"]), Err(Error::StateLost));
}

#[test]
fn a_forked_child_is_refused_and_does_its_parent_no_harm() {
    let route = Route::new("shm");
    let mut connection = route.connection();
    let Ok(fork::Fork::Parent(child)) = fork::fork() else {
        let is_refused = connection.call(["PING"]) == Err(Error::Forked);
        drop(connection);
        let verdict = Connection::open(&route.url)
            .map(|mut own| own.call(["SET", "refused", &is_refused.to_string()]));
        std::process::exit(verdict.is_err().into());
    };
    fork::waitpid(child).unwrap();
    assert_eq!(text(connection.call(["GET", "refused"]).unwrap()), "true");
}

#[test]
fn a_new_link_gets_the_very_bytes_of_a_login() {
    let route = Route::new("tcp");
    let (mut direct, password) = (route.direct(), &b"\xff\xfe"[..]);
    direct.call_with(&[b"ACL", b"SETUSER", b"u\xe9", b"on", b">\xff\xfe", b"+@all"]);
    for login in [
        &[&b"AUTH"[..], b"u\xe9", password][..],
        &[b"HELLO", b"2", b"AUTH", b"u\xe9", password],
    ] {
        let mut connection = route.connection();
        connection.call(login).unwrap();
        direct.call("CLIENT KILL TYPE normal");
        let user = connection
            .call(["ACL", "WHOAMI"])
            .or_else(|_| connection.call(["ACL", "WHOAMI"]));
        assert_eq!(user.unwrap().as_bytes(), Some(&b"u\xe9"[..]));
    }
}
