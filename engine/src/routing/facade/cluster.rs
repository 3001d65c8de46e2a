//! What cluster-aware clients are told: that the proxy is the only node, and owns every slot.

use rdmux_protocol::resp::Arguments;

use super::{Facade, NO_ADDRESS, bulk};

/// The reply to `CLUSTER SLOTS` or one of its kin.
pub(crate) fn reply(request: &[u8], facade: Option<Facade>) -> String {
    let mut words = Arguments::new(request).map(<[u8]>::to_ascii_lowercase);
    // `ASKING`, `READONLY` and `READWRITE` mean nothing to a lone primary.
    if words.next().as_deref() != Some(b"cluster") {
        return "+OK\r\n".into();
    }
    let Some(facade) = facade else {
        return NO_ADDRESS.into();
    };
    let (host, port, id) = (facade.host.as_str(), facade.port, facade.id());
    let all_slots = ":0\r\n:16383\r\n";
    match &words.next().unwrap_or_default()[..] {
        b"slots" => format!(
            "*1\r\n*3\r\n{all_slots}*4\r\n{}:{port}\r\n{}{}",
            bulk(host),
            bulk(&id),
            facade.map(0)
        ),
        b"shards" => {
            let texts = [
                ["id", &id],
                ["ip", host],
                ["endpoint", host],
                ["role", "master"],
                ["health", "online"],
            ];
            let texts: String = texts.into_iter().flatten().map(bulk).collect();
            let numbers = format!(
                "{}:{port}\r\n{}:0\r\n",
                bulk("port"),
                bulk("replication-offset")
            );
            let (slots, nodes) = (bulk("slots"), bulk("nodes"));
            format!(
                "*1\r\n{}{slots}*2\r\n{all_slots}{nodes}*1\r\n{}{texts}{numbers}",
                facade.map(2),
                facade.map(7)
            )
        }
        b"nodes" => bulk(&format!(
            "{id} {host}:{port}@0 myself,master - 0 0 1 connected 0-16383\n"
        )),
        _ => bulk(&id),
    }
}
