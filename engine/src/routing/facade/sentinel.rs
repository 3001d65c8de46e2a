//! What clients that look for a sentinel are told: that the proxy is the primary, and has no replica.

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::Arguments;

use super::{Facade, NO_ADDRESS, bulk};
use crate::resp::OK;

/// The reply to `HELLO`.
pub(crate) fn hello(is_resp3: bool) -> String {
    let (header, version) = if is_resp3 { ("%6", 3) } else { ("*12", 2) };
    let server = ["server", "redis", "version", "7.0.0", "proto"]
        .map(bulk)
        .concat();
    let [id, mode, sentinel, modules] = ["id", "mode", "sentinel", "modules"].map(bulk);
    format!("{header}\r\n{server}:{version}\r\n{id}:0\r\n{mode}{sentinel}{modules}*0\r\n")
}

/// The reply to any other request with which a library opens a connection.
pub(crate) fn greeting(behaviour: Behaviour) -> &'static [u8] {
    match behaviour {
        Behaviour::UnknownClient => b"-ERR unknown subcommand. Try CLIENT HELP.\r\n",
        _ => OK,
    }
}

/// The reply to a `SENTINEL` command. `service` is the name of the primary that the proxy follows.
pub(crate) fn reply(request: &[u8], service: &str, facade: Option<Facade>) -> String {
    let Some(facade) = facade else {
        return NO_ADDRESS.into();
    };
    let words: Vec<_> = Arguments::new(request).skip(1).take(3).collect();
    let verb = words
        .first()
        .copied()
        .unwrap_or_default()
        .to_ascii_lowercase();
    let is_ours = words.get(1) == Some(&service.as_bytes());
    let (host, port) = (facade.host.as_str(), &facade.port.to_string());
    let primary = || {
        let fields = [
            ["name", service],
            ["ip", host],
            ["port", port],
            ["runid", &facade.id()],
            ["flags", "master"],
            ["role-reported", "master"],
            ["config-epoch", "0"],
            ["num-slaves", "0"],
            ["num-other-sentinels", "0"],
            ["quorum", "1"],
        ];
        facade.map(fields.len()) + &fields.into_iter().flatten().map(bulk).collect::<String>()
    };
    match (&verb[..], words.len()) {
        (b"masters" | b"primaries", 1) => format!("*1\r\n{}", primary()),
        (b"myid", 1) => bulk(&facade.id()),
        (b"get-master-addr-by-name" | b"get-primary-addr-by-name", 2) => match is_ours {
            true => format!("*2\r\n{}{}", bulk(host), bulk(port)),
            false => facade.null_array().into(),
        },
        (b"master" | b"primary" | b"replicas" | b"slaves" | b"sentinels", 2) if !is_ours => {
            "-ERR No such master with that name\r\n".into()
        }
        (b"master" | b"primary", 2) => primary(),
        (b"replicas" | b"slaves" | b"sentinels", 2) => "*0\r\n".into(),
        _ => {
            "-ERR rdmux answers only SENTINEL GET-MASTER-ADDR-BY-NAME, MASTERS, MASTER, REPLICAS, \
              SENTINELS and MYID. Send the rest to a sentinel\r\n"
                .into()
        }
    }
}
