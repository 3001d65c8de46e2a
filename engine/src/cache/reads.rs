//! The reads that may be cached, what must be asked beside each, and their replies in RESP2.
//!
//! A read is listed only if its reply depends on nothing but its keys, and the server reports every change to those.

use std::sync::LazyLock;

use rdmux_protocol::command::Command;
use rdmux_protocol::resp::{Arguments, Elements};

use crate::driver::{NodeId, Topology, slot_of};
use crate::resp::{bulk_text, command};

const MAX_REQUEST: usize = 4096;
const MAX_KEYS: usize = 32;
/// The most fields of a whole hash whose expiry is asked for.
const MAX_FIELDS: usize = 1024;

/// What a read depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Its first argument is a key.
    Key,
    /// All of its arguments are.
    Keys,
    /// A key and one member. With a third argument, RESP2 has another kind of nil.
    Rank,
    /// A hash, and the fields that its further arguments name.
    Fields,
    /// A whole hash, whose fields are in the reply, this many elements apart.
    Listing(usize),
    /// A whole hash, whose fields the reply does not name.
    Summary,
}

#[rustfmt::skip]
const READS: [(Kind, &str); 7] = [
    (Kind::Key,
        "get strlen lindex llen lrange scard sismember smembers smismember zcard zcount zmscore zrange \
         zrangebyscore zrevrange zrevrangebyscore zscore"),
    (Kind::Keys, "exists mget"),
    (Kind::Rank, "zrank zrevrank"),
    (Kind::Fields, "hexists hget hmget"),
    (Kind::Listing(1), "hkeys"),
    (Kind::Listing(2), "hgetall"),
    (Kind::Summary, "hlen hvals"),
];

/// By each command's number.
static KINDS: LazyLock<Vec<Option<Kind>>> = LazyLock::new(|| {
    let mut kinds = vec![None; Command::MAX_NUMBER + 1];
    for (kind, names) in READS {
        for name in names.split_whitespace() {
            kinds[usize::from(Command::of(&command(&[name.as_bytes()])).number())] = Some(kind);
        }
    }
    kinds
});

/// A whole request that may be cached.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Read<'a> {
    request: &'a [u8],
    kind: Kind,
    key: &'a [u8],
}

impl<'a> Read<'a> {
    #[inline]
    pub(crate) fn of(command: &Command, request: &'a [u8]) -> Option<Self> {
        let kind = KINDS[usize::from(command.number())]?;
        let mut arguments = Arguments::new(request);
        let key = arguments.next().and(arguments.next())?;
        let fits = match kind {
            Kind::Keys => arguments.remaining() < MAX_KEYS,
            Kind::Rank => arguments.remaining() == 1,
            _ => true,
        };
        (fits && request.len() <= MAX_REQUEST).then_some(Self { request, kind, key })
    }

    pub(super) fn parse(request: &'a [u8]) -> Option<Self> {
        Self::of(Command::of(request), request)
    }

    pub(super) fn request(self) -> &'a [u8] {
        self.request
    }

    pub(super) fn kind(self) -> Kind {
        self.kind
    }

    #[inline]
    pub(super) fn all_keys(self, mut test: impl FnMut(&'a [u8]) -> bool) -> bool {
        match self.kind {
            Kind::Keys => self.keys().all(test),
            _ => test(self.key),
        }
    }

    pub(super) fn keys(self) -> impl Iterator<Item = &'a [u8]> {
        let count = if self.kind == Kind::Keys { MAX_KEYS } else { 1 };
        Arguments::new(self.request).skip(1).take(count)
    }

    /// The primary that serves it, unless its keys are in several slots of a cluster.
    #[inline]
    pub(super) fn node(self, topology: &Topology) -> Option<NodeId> {
        if topology.is_vital(topology.home()) {
            return Some(topology.home());
        }
        let slot = slot_of(self.key);
        (self.kind != Kind::Keys || self.all_keys(|it| slot_of(it) == slot))
            .then(|| topology.owner(slot))
    }

    /// A cheap request that a node of a cluster turns away if and only if it would turn the read away.
    pub(super) fn routing_test(self) -> Vec<u8> {
        command(
            &[&b"EXISTS"[..]]
                .into_iter()
                .chain(self.keys())
                .collect::<Vec<_>>(),
        )
    }

    /// The request for when the fields that it names expire.
    pub(super) fn expiry_of_named_fields(self) -> Vec<u8> {
        self.expiry_of(Arguments::new(self.request).skip(2).collect())
    }

    /// The same for the fields of a [`Kind::Listing`], unless they are too many.
    pub(super) fn expiry_of_listed_fields(self, reply: &[u8], step: usize) -> Option<Vec<u8>> {
        let elements = Elements::of(reply).filter(|it| it.remaining() <= MAX_FIELDS * step)?;
        Some(
            self.expiry_of(
                elements
                    .step_by(step)
                    .map(bulk_text)
                    .collect::<Option<_>>()?,
            ),
        )
    }

    fn expiry_of(self, fields: Vec<&[u8]>) -> Vec<u8> {
        let count = fields.len().to_string();
        command(
            &[
                &[b"HPTTL", self.key, b"FIELDS", count.as_bytes()],
                &fields[..],
            ]
            .concat(),
        )
    }
}

/// The reply to one of the [`READS`] in RESP2, from that in RESP3. RESP2 has no pairs, so an array of those is flat.
pub(super) fn to_resp2(reply: Vec<u8>) -> Vec<u8> {
    let mut converted = Vec::new();
    match Elements::of(&reply) {
        None if matches!(reply[0], b'$' | b':') => return reply,
        None => write_scalar(&reply, &mut converted),
        Some(elements) => {
            let mut count = 0;
            for element in elements {
                let pair = Elements::of(element);
                let alone = pair.is_none().then_some(element);
                for scalar in pair.into_iter().flatten().chain(alone) {
                    write_scalar(scalar, &mut converted);
                    count += 1;
                }
            }
            converted.splice(..0, format!("*{count}\r\n").into_bytes());
        }
    }
    converted
}

fn write_scalar(scalar: &[u8], output: &mut Vec<u8>) {
    match scalar {
        b"_\r\n" => output.extend(b"$-1\r\n"),
        [b',', number @ .., b'\r', b'\n'] => {
            output.extend(format!("${}\r\n", number.len()).bytes());
            output.extend(&scalar[1..]);
        }
        _ => output.extend(scalar),
    }
}
