//! A server compares names as C strings, so `select`, a zero byte and the right suffix is `SELECT`.

use rdmux_testkit::{Client, Server, bulk, encode};

use super::over_shm;
use crate::rig::*;

/// Finds a name that starts with `word` and a zero byte, and that the server takes for `word`. The
/// suffix must land in the right bucket of a hash table whose seed changes at each start.
fn alias(server: &Server, container: Option<&str>, word: &str, padding: usize) -> Vec<u8> {
    let mut direct = server.client();
    let names = (0..1_000_000).map(|n| format!("{word}\0{}{n}", "x".repeat(padding)).into_bytes());
    let mut found = names.filter(|name| {
        let words: Vec<&[u8]> = (container.iter().map(|word| word.as_bytes()))
            .chain([&name[..]])
            .collect();
        !direct.call_with(&words).starts_with(b"-ERR unknown")
    });
    found.next().expect("the server has an alias")
}

/// Gets both kinds of link that are lent to one client after another.
fn check_database(client: &mut Client) {
    assert_eq!(client.call("GET k").as_bytes(), bulk("zero"));
    let replies = client.call("WATCH k; GET k; UNWATCH");
    assert!(replies.contains("zero"), "{replies}");
}

#[test]
fn an_alias_of_select_moves_only_its_sender() {
    over_shm(&[], |route| {
        route.direct().call("SET k zero; SELECT 5; SET k five");
        let mut bystander = route.client();
        let [short, long] = [0, 200].map(|padding| alias(route.server, None, "select", padding));
        let inline = format!("\"select\\x00{}\" 5\r\n", short[7..].escape_ascii());
        for request in [
            encode(&[&short[..], b"5"]),
            encode(&[&long[..], b"5"]),
            inline.into_bytes(),
        ] {
            let mut sender = route.client();
            sender.write(&request);
            assert_eq!(sender.text(), OK);
            check_database(&mut bystander);
            assert_eq!(sender.call("GET k").as_bytes(), bulk("five"));
        }
    });
}

#[test]
fn an_alias_of_a_subcommand_takes_nobodys_reply() {
    over_shm(&[], |route| {
        let mut bystander = served(route.proxy);
        // The longest is cut off where the proxy stops waiting for a whole request.
        for padding in [0, 200, 2 << 20] {
            let reply = alias(route.server, Some("client"), "reply", padding);
            let mut sender = route.client();
            sender.write(&encode(&[b"client", &reply[..], b"skip"]));
            sender.send("ECHO skipped; ECHO mine");
            assert_eq!(sender.reply(), bulk("mine"));
            assert_eq!(bystander.call("ECHO theirs").as_bytes(), bulk("theirs"));
        }
    });
}

#[test]
fn an_alias_of_auth_changes_only_its_senders_user() {
    over_shm(&[], |route| {
        route.direct().call("ACL SETUSER u on >p ~* +@all");
        let (mut sender, mut bystander) = (route.client(), served(route.proxy));
        let auth = alias(route.server, None, "auth", 0);
        assert_eq!(sender.call_with(&[&auth, b"u", b"p"]), OK.as_bytes());
        assert_eq!(bystander.call("ACL WHOAMI").as_bytes(), bulk("default"));
        assert_eq!(sender.call("ACL WHOAMI").as_bytes(), bulk("u"));
    });
}
