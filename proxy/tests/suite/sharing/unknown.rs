//! Commands that the built-in table lacks: a newer server's, a module's, and renamed ones.

use rdmux_testkit::{Client, Module, Server, bulk, eventually};

use crate::rig::*;

fn chain(flags: &[&str]) -> Chain {
    let module = Module::build();
    let server = Server::redis(&["--loadmodule", &module.path()]);
    let users = "ACL SETUSER control on >secret +command; \
                 ACL SETUSER blind on >p ~* +@all -command";
    assert_eq!(server.client().call(users), OK.repeat(2));
    Chain::before(server, flags)
}

/// Whether the link that last ran this command is a shared one.
fn is_on_lane(command: &str, direct: &mut Client) -> bool {
    let (list, needle) = (direct.call("CLIENT LIST"), format!("cmd={command} "));
    let line = list.lines().find(|line| line.contains(&needle));
    line.unwrap().contains("name=rdmux:")
}

#[test]
fn state_that_a_command_leaves_stays_with_its_client() {
    let chain = chain(&[]);
    for login in ["PING", "AUTH blind p"] {
        for name in ["HIMPORT", "M.IMPORT", "M.SESSION"] {
            let [mut a, mut b] = [(); 2].map(|()| chain.proxy.client());
            a.call(&format!("{login}; {name} PREPARE row name mail"));
            b.call(&format!("{login}; {name} PREPARE row item price"));
            assert_eq!(a.call(&format!("{name} SET u row n m")), "+name\r\n");
            assert_eq!(b.call(&format!("{name} SET u row n m")), "+item\r\n");
        }
    }
}

#[test]
fn a_renamed_command_is_treated_as_what_it_is() {
    let renames = ["--rename-command", "SELECT", "PICK"];
    let chain = Chain::before(Server::redis(&renames), &[]);
    let [mut a, mut b] = [(); 2].map(|()| chain.proxy.client());
    assert_eq!(b.call("SET k zero") + &a.call("PICK 5"), OK.repeat(2));
    assert_eq!(b.call("GET k").as_bytes(), bulk("zero"));
    assert_eq!(a.call("GET k"), "$-1\r\n");
}

#[test]
fn a_command_that_blocks_without_saying_so_holds_up_nobody() {
    let chain = chain(&[]);
    let (mut other, mut direct) = (served(&chain.proxy), chain.server.client());
    for command in [
        "TS.READ k 0 BLOCK 0 1",
        "M.FOLLOW k",
        "M.HANG",
        "BLMOVEM a b",
    ] {
        let mut blocked = [(); 2].map(|()| chain.proxy.client());
        blocked.iter_mut().for_each(|client| client.send(command));
        eventually("both block", || direct.info("blocked_clients") == 2);
        assert_eq!(other.call("TS.READ k 0; PING"), [OK, PONG].concat());
        drop(blocked);
        eventually("both have gone", || direct.info("blocked_clients") == 0);
    }
}

#[test]
fn well_known_and_listed_module_commands_are_shared() {
    let folder = tempfile::tempdir().unwrap();
    let login = folder.path().join("login");
    std::fs::write(&login, "\u{feff}control\r\nsecret\r\n").unwrap();
    let control = ["--control-login", login.to_str().unwrap()];
    for (flags, shared) in [
        (&control[..], [true, false]),
        (&["--share-command", "M.Plain"], [true, true]),
        (&["--lease-command", "json.get,m.plain"], [false, false]),
    ] {
        let chain = chain(flags);
        let (mut client, mut direct) = (chain.proxy.client(), chain.server.client());
        assert_eq!(client.call("AUTH blind p"), OK);
        let found = ["json.get", "m.plain"].map(|command| {
            assert_eq!(client.call(&format!("{command} k")), OK);
            is_on_lane(command, &mut direct)
        });
        assert_eq!(found, shared, "{flags:?}");
        // It has not been pinned.
        assert_eq!(client.call("DBSIZE"), ":0\r\n");
        assert!(is_on_lane("dbsize", &mut direct), "{flags:?}");
    }
}
