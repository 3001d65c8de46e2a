//! The command table against what real servers say of their commands.

use rdmux_protocol::command::{Behaviour, Command, Routing, Table};
use rdmux_protocol::resp::Elements;
use rdmux_testkit::{Client, Server, bulk, encode, valkey_program};

/// Arguments that fit the commands whose keys are not at fixed places.
const SHAPED: &[&str] = &[
    "EVAL script 2 a b c",
    "FCALL_RO f 1 a b",
    "ZUNIONSTORE a 2 b c WEIGHTS 1 2",
    "ZINTERCARD 2 a b LIMIT 1",
    "LMPOP 2 a b LEFT",
    "BZMPOP 0 2 a b MIN",
    "XREAD COUNT 1 STREAMS a b 0 0",
    "XREAD BLOCK 1 STREAMS a 0",
    "XREADGROUP GROUP streams c BLOCK 1 STREAMS a b 0 0",
    "GEORADIUS a 0 0 1 m STORE b",
    "GEORADIUSBYMEMBER a store 1 m STOREDIST b",
];

fn check_keys(words: &[&str], client: &mut Client) {
    let request = encode(words);
    let ours: Vec<_> = Command::of(&request).keys(&request).map(bulk).collect();
    client.write(&encode(&[&["COMMAND", "GETKEYS"], words].concat()));
    let reply = client.reply();
    let theirs: Vec<_> = Elements::of(&reply).into_iter().flatten().collect();
    assert_eq!(ours, theirs, "{words:?}");
}

fn check_entry(entry: &[u8], client: &mut Client) {
    let fields: Vec<_> = Elements::of(entry).unwrap().collect();
    let text = |at: usize| String::from_utf8_lossy(fields[at]).into_owned();
    let (name, arity, flags, tips) = (text(0), text(1), text(2), text(7));
    let name = name.lines().nth(1).unwrap();
    let subcommands: Vec<_> = Elements::of(fields[9]).unwrap().collect();
    if !subcommands.is_empty() {
        return subcommands.iter().for_each(|it| check_entry(it, client));
    }
    let arity: isize = arity[1..].trim().parse().unwrap();
    let mut words: Vec<&str> = name.split('|').collect();
    let count = arity.unsigned_abs() + if arity < 0 { 2 } else { 0 };
    // Numbers serve as keys and as counts of keys.
    let fillers = ["1", "2", "3", "4", "5", "6", "7", "8", "9", "10", "11"];
    words.extend(&fillers[..count - words.len()]);
    let command = Command::of(&encode(&words));
    let behaviour = command.behaviour();
    if matches!(behaviour, Behaviour::Unknown | Behaviour::UnknownClient) {
        return;
    }
    let has = |flag| flags.contains(&format!("+{flag}\r"));
    let is_shared = matches!(behaviour, Behaviour::Read | Behaviour::Write);
    assert!(!(has("blocking") && is_shared), "{name}");
    assert!(!(has("write") && behaviour == Behaviour::Read), "{name}");
    assert!(!(has("write") && command.is_read_only()), "{name}");
    if !command.has_channels() && !command.has_hidden_keys() {
        check_keys(&words, client);
    }
    if is_shared && tips.contains("request_policy") && fields[8] == b"*0\r\n" {
        let is_answered_anywhere = matches!(name, "ping" | "info" | "cluster|info");
        assert!(
            command.routing() != Routing::ByKey || is_answered_anywhere,
            "{name}"
        );
    }
}

fn check(server: &Server) {
    let mut client = server.client();
    let reply = client.call_with(&[b"COMMAND"]);
    let entries = Elements::of(&reply).unwrap();
    assert!(entries.remaining() > 200);
    entries.for_each(|entry| check_entry(entry, &mut client));

    // A renamed command has only the server's description to go by.
    for protocol in ["HELLO 2", "HELLO 3"] {
        client.call(protocol);
        for line in SHAPED {
            let mut words: Vec<_> = line.split(' ').collect();
            check_keys(&words, &mut client);
            let (original, mut table) = (encode(&words), Table::default());
            let info = client.call_with(&[b"COMMAND", b"INFO", words[0].as_bytes()]);
            table.learn(&[b"renamed"], &info);
            words[0] = "RENAMED";
            let renamed = encode(&words);
            let keys = table.find(&renamed).keys(&renamed);
            assert!(keys.eq(Command::of(&original).keys(&original)), "{line}");
        }
    }
}

#[test]
fn the_table_is_right_on_redis() {
    check(&Server::redis(&[]));
}

#[test]
#[ignore = "needs Valkey"]
fn the_table_is_right_on_valkey() {
    check(&Server::start(valkey_program("server"), &[]));
}
