//! The id in the reply to `HELLO` names that client, and no other.

use rdmux_testkit::{Client, encode, eventually};

use super::{Route, over_both};
use crate::rig::*;

over_both!(
    invalidations_are_redirected_to_it,
    it_is_unblocked_and_killed_alone,
    a_client_that_was_pinned_earlier_can_name_it
);

fn hello(route: &Route<'_>, commands: &str) -> (Client, String) {
    let mut client = route.client();
    let reply = client.call(commands);
    let id = reply
        .split("id\r\n:")
        .nth(1)
        .unwrap()
        .lines()
        .next()
        .unwrap();
    (client, id.into())
}

fn invalidations_are_redirected_to_it(route: &Route<'_>) {
    let mut direct = route.direct();
    for greeting in [
        "HELLO 3",
        "HELLO 3; SET k v",
        "HELLO; SUBSCRIBE __redis__:invalidate",
        "HELLO 3; CLIENT ID",
    ] {
        let ((mut listener, id), (mut other, _)) = (hello(route, greeting), hello(route, greeting));
        for first in ["PING", "CLIENT NO-EVICT OFF"] {
            let mut reader = route.client();
            let replies = reader.call(&format!(
                "{first}; CLIENT TRACKING ON REDIRECT {id}; EXISTS k"
            ));
            assert!(replies.contains("\r\n+OK\r\n:"), "{replies}");
            direct.call("SET k new");
            assert!(listener.text().contains("invalidate"), "{greeting}");
        }
        assert!(other.call("PING").to_uppercase().contains("PONG"));
    }
}

fn a_client_that_was_pinned_earlier_can_name_it(route: &Route<'_>) {
    let (mut reader, mut writer, mut direct) = (route.client(), route.client(), route.direct());
    for client in [&mut reader, &mut writer] {
        assert!(client.call("CLIENT ID").starts_with(':'));
    }
    let request = encode(&["SET", "k", &"v".repeat(1000)]);
    writer.write(&request[..500]);
    let (mut listener, id) = hello(route, "HELLO 3");
    writer.write(&request[500..]);
    assert_eq!(writer.text(), OK);
    for client in [&mut reader, &mut writer] {
        let replies = client.call(&format!("CLIENT TRACKING ON REDIRECT {id}; EXISTS k"));
        assert_eq!(replies, "+OK\r\n:1\r\n");
        direct.call("SET k new");
        assert!(listener.text().contains("invalidate"));
    }
}

fn it_is_unblocked_and_killed_alone(route: &Route<'_>) {
    let [
        (mut blocked, blocked_id),
        (mut idle, idle_id),
        (mut other, _),
    ] = [(); 3].map(|()| hello(route, "HELLO 2"));
    blocked.send("BLPOP q 0");
    eventually("it blocks", || route.direct().info("blocked_clients") == 1);
    let replies = route.client().call(&format!(
        "CLIENT UNBLOCK {blocked_id}; CLIENT KILL ID {idle_id}"
    ));
    assert_eq!(
        [replies, blocked.text(), idle.rest()],
        [":1\r\n:1\r\n", "*-1\r\n", ""]
    );
    assert_eq!(
        other.call(&format!("CLIENT KILL ID {idle_id}; PING")),
        [":0\r\n", PONG].concat()
    );
}
