//! What a client can subscribe to, and the frames that speak of it.

use std::sync::Arc;

use rdmux_protocol::resp::Arguments;

use rdmux_protocol::session::INVALIDATIONS;

use crate::resp::command;

/// How the channels of *events* start. A node of a cluster publishes an event to its own subscribers
/// only, while what clients publish reaches every node.
const EVENT_PREFIXES: [&[u8]; 3] = [b"__key", b"__subkey", INVALIDATIONS];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Channel,
    Pattern,
    Shard,
}

/// One of the six commands that subscribe and unsubscribe. Its confirmations start with its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Verb {
    pub(crate) kind: Kind,
    pub(crate) is_joining: bool,
}

impl Verb {
    fn named(name: &[u8]) -> Option<Self> {
        [Kind::Channel, Kind::Pattern, Kind::Shard]
            .into_iter()
            .flat_map(|kind| [true, false].map(|is_joining| Self { kind, is_joining }))
            .find(|verb| name.eq_ignore_ascii_case(verb.name().as_bytes()))
    }

    /// Reads a request, if it is one of the six.
    pub(crate) fn of(request: &[u8]) -> Option<(Self, impl Iterator<Item = Topic>)> {
        let mut arguments = Arguments::new(request);
        let verb = Self::named(arguments.next()?)?;
        Some((verb, arguments.map(move |it| Topic::new(verb.kind, it))))
    }

    fn name(self) -> &'static str {
        match (self.kind, self.is_joining) {
            (Kind::Channel, true) => "subscribe",
            (Kind::Channel, false) => "unsubscribe",
            (Kind::Pattern, true) => "psubscribe",
            (Kind::Pattern, false) => "punsubscribe",
            (Kind::Shard, true) => "ssubscribe",
            (Kind::Shard, false) => "sunsubscribe",
        }
    }

    pub(crate) fn request(self, topics: &[Topic]) -> Vec<u8> {
        let mut arguments = vec![self.name().as_bytes()];
        arguments.extend(topics.iter().map(|topic| &*topic.name));
        command(&arguments)
    }

    /// The frame that tells a client of one topic, and of the `count` of subscriptions that it is left with.
    pub(crate) fn confirmation(
        self,
        topic: Option<&Topic>,
        count: usize,
        is_resp3: bool,
    ) -> Vec<u8> {
        let (mark, name) = (if is_resp3 { '>' } else { '*' }, self.name());
        let mut frame = format!("{mark}3\r\n${}\r\n{name}\r\n", name.len()).into_bytes();
        match topic {
            Some(topic) => {
                frame.extend(format!("${}\r\n", topic.name.len()).bytes());
                frame.extend_from_slice(&topic.name);
            }
            None if is_resp3 => frame.push(b'_'),
            None => frame.extend(b"$-1"),
        }
        frame.extend(format!("\r\n:{count}\r\n").bytes());
        frame
    }
}

/// A channel, a pattern or a shard channel.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Topic {
    pub(crate) kind: Kind,
    pub(crate) name: Arc<[u8]>,
}

impl Topic {
    pub(crate) fn new(kind: Kind, name: &[u8]) -> Self {
        let name = name.into();
        Self { kind, name }
    }

    /// Whether its messages can be events, so that it must be subscribed to on every primary of a cluster.
    pub(crate) fn has_events(&self) -> bool {
        let literal = self.name.split(|byte| b"*?[\\".contains(byte)).next();
        let literal = literal.unwrap_or_default();
        match self.kind {
            Kind::Shard => false,
            Kind::Pattern if literal.len() < self.name.len() => {
                (EVENT_PREFIXES.iter()).any(|it| it.starts_with(literal) || literal.starts_with(it))
            }
            Kind::Channel | Kind::Pattern => is_event(&self.name),
        }
    }
}

/// Whether a channel is one that a server publishes to of itself, such as `__keyspace@0__:name`.
fn is_event(channel: &[u8]) -> bool {
    let starts = |prefix: &&[u8]| channel.starts_with(prefix);
    channel == INVALIDATIONS || EVENT_PREFIXES[..2].iter().any(starts) && channel.contains(&b'@')
}

/// A frame that has come on a feed. The start of a message is enough to read it.
#[derive(Debug)]
pub(super) enum Frame<'a> {
    Message(Heading<'a>),
    Confirmation(Verb, &'a [u8]),
    /// Any other RESP3 push.
    Push,
    Reply,
}

/// What decides who gets a message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heading<'a> {
    pub(super) kind: Kind,
    /// The topic that was subscribed to, which differs from the channel if it is a pattern.
    pub(super) name: &'a [u8],
    pub(super) is_event: bool,
}

impl<'a> Frame<'a> {
    pub(super) fn parse(frame: &'a [u8]) -> Self {
        Self::parse_pubsub(frame).unwrap_or(match frame.starts_with(b">") {
            true => Self::Push,
            false => Self::Reply,
        })
    }

    fn parse_pubsub(frame: &'a [u8]) -> Option<Self> {
        frame.first().filter(|it| matches!(it, b'*' | b'>'))?;
        let mut words = Arguments::new(frame);
        let (word, name) = (words.next()?, words.next()?);
        let (kind, channel) = match word {
            b"message" => (Kind::Channel, name),
            b"smessage" => (Kind::Shard, name),
            b"pmessage" => (Kind::Pattern, words.next()?),
            _ => return Some(Self::Confirmation(Verb::named(word)?, name)),
        };
        Some(Self::Message(Heading {
            kind,
            name,
            is_event: is_event(channel),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_has_events_if_a_servers_own_channel_can_match_it() {
        for (kind, name, expected) in [
            (Kind::Channel, "__keyevent@0__:expired", true),
            (Kind::Channel, "__redis__:invalidate", true),
            (Kind::Channel, "__keyboard", false),
            (Kind::Channel, "*", false),
            (Kind::Pattern, "*", true),
            (Kind::Pattern, "__key*__:*", true),
            (Kind::Pattern, "__keysp?ce@0__:a", true),
            (Kind::Pattern, "_[_]keyspace@0__:*", true),
            (Kind::Pattern, "__keyspace@0__:a", true),
            (Kind::Pattern, "news.*", false),
            (Kind::Pattern, "__", false),
            (Kind::Shard, "__keyevent@0__:set", false),
        ] {
            let topic = Topic::new(kind, name.as_bytes());
            assert_eq!(topic.has_events(), expected, "{kind:?} {name}");
        }
    }
}
