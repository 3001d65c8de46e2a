//! What cluster-aware clients are told: that the proxy is the only node, and owns every slot.

use std::hash::{DefaultHasher, Hash, Hasher};

use rdmux_protocol::resp::Arguments;

/// The reply to `CLUSTER SLOTS` or one of its kin. `place` is where the client reaches the proxy.
pub(super) fn reply(request: &[u8], place: Option<(String, u16)>, is_resp3: bool) -> String {
    let mut words = Arguments::new(request).map(<[u8]>::to_ascii_lowercase);
    // `ASKING`, `READONLY` and `READWRITE` mean nothing to a lone primary.
    if words.next().as_deref() != Some(b"cluster") {
        return "+OK\r\n".into();
    }
    let Some((host, port)) = &place else {
        return "-ERR rdmux has no TCP address to give this client; see --announce\r\n".into();
    };
    let mut hasher = DefaultHasher::new();
    (host, port).hash(&mut hasher);
    let id = format!("{:040x}", hasher.finish());
    let map = |pairs: usize| match is_resp3 {
        true => format!("%{pairs}\r\n"),
        false => format!("*{}\r\n", 2 * pairs),
    };
    let all_slots = ":0\r\n:16383\r\n";
    match &words.next().unwrap_or_default()[..] {
        b"slots" => format!(
            "*1\r\n*3\r\n{all_slots}*4\r\n{}:{port}\r\n{}{}",
            bulk(host),
            bulk(&id),
            map(0)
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
                map(2),
                map(7)
            )
        }
        b"nodes" => bulk(&format!(
            "{id} {host}:{port}@0 myself,master - 0 0 1 connected 0-16383\n"
        )),
        _ => bulk(&id),
    }
}

fn bulk(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}
