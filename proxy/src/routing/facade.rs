//! What cluster-aware clients are told: that the proxy is the only node, and owns every slot.

use std::hash::{DefaultHasher, Hash, Hasher};

use rdmux_transport::HostPort;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Facade {
    Slots,
    Shards,
    Nodes,
    Id,
    /// `ASKING`, `READONLY` and `READWRITE`, which mean nothing to a lone primary.
    Agree,
}

impl Facade {
    /// `place` is where the client reaches the proxy.
    pub(crate) fn reply(self, place: Option<&HostPort>, is_resp3: bool) -> String {
        let HostPort { host, port } = match (self, place) {
            (Self::Agree, _) => return "+OK\r\n".into(),
            (_, Some(place)) => place,
            (_, None) => {
                return "-ERR rdmux has no TCP address to give this client; see --announce\r\n"
                    .into();
            }
        };
        let mut hasher = DefaultHasher::new();
        place.hash(&mut hasher);
        let id = format!("{:040x}", hasher.finish());
        let map = |pairs: usize| match is_resp3 {
            true => format!("%{pairs}\r\n"),
            false => format!("*{}\r\n", 2 * pairs),
        };
        let all_slots = ":0\r\n:16383\r\n";
        match self {
            Self::Slots => format!(
                "*1\r\n*3\r\n{all_slots}*4\r\n{}:{port}\r\n{}{}",
                bulk(host),
                bulk(&id),
                map(0)
            ),
            Self::Shards => {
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
            Self::Nodes => bulk(&format!(
                "{id} {host}:{port}@0 myself,master - 0 0 1 connected 0-16383\n"
            )),
            Self::Id | Self::Agree => bulk(&id),
        }
    }
}

fn bulk(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}
