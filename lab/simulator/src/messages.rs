//! Published messages. Each names its node and its place among that node's messages to the channel, so that a
//! subscriber's gaps and repeats show.

use std::collections::BTreeMap;

use crate::model::{Connection, number};

/// Each node of a cluster has its own messages on this channel.
pub(crate) const EVENTS: &str = "__keyevent@0__:expired";

/// The last message of each channel from each node.
#[derive(Debug, Default)]
pub(crate) struct Sequences(BTreeMap<(String, usize), usize>);

impl Sequences {
    /// Makes the next message, of about this size.
    pub(crate) fn compose(&mut self, channel: &str, node: usize, size: usize) -> Vec<u8> {
        let place = self.0.entry((channel.into(), node)).or_default();
        *place += 1;
        format!("{:~<size$}", format!("{node}.{place}")).into()
    }

    /// Takes a message that has come to a client, whose state is that of `direct`.
    pub(crate) fn check(&mut self, frame: &[u8], direct: &Connection) -> Result<(), String> {
        let text = String::from_utf8_lossy(frame);
        let [_, _, _, _, channel, _, message] = text.lines().collect::<Vec<_>>()[..] else {
            return Err(format!("got the message {text:?}, which is not whole"));
        };
        let message = message.trim_end_matches('~');
        let (node, place) = (message.split_once('.'))
            .and_then(|(node, place)| number(node.as_bytes()).zip(number(place.as_bytes())))
            .ok_or_else(|| format!("got the message {message}, which nobody published"))?;
        match self.0.insert((channel.into(), node), place) {
            _ if !direct.is_subscribed(channel.as_bytes()) => {
                Err(format!("got a message on {channel}, unasked"))
            }
            Some(last) if last + 1 != place => Err(format!(
                "got message {place} on {channel} after message {last}"
            )),
            _ => Ok(()),
        }
    }

    /// Forgets the channels that a client has left.
    pub(crate) fn retain_subscribed(&mut self, direct: &Connection) {
        (self.0).retain(|(channel, _), _| direct.is_subscribed(channel.as_bytes()));
    }
}
