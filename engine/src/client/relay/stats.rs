//! A relay's part in the metrics and in `rdmux status`.

use std::collections::VecDeque;

use rdmux_protocol::command::{Behaviour, Command};
use rdmux_protocol::resp::Arguments;

use crate::driver::{ClientId, Time};
use crate::links::MAX_LABEL;
use crate::metrics::{Stamp, Tally};

/// How many groups of requests are told apart. A relayed client may have any number in flight.
const MAX_GROUPS: usize = 1024;

#[derive(Debug)]
pub(super) struct Stats {
    client: ClientId,
    /// The requests that await their replies.
    groups: VecDeque<Group>,
    /// What the client has called itself. The server is assumed to have agreed. It is cut off just past [`MAX_LABEL`].
    name: Vec<u8>,
}

/// Consecutive requests that are counted under one command and one time of sending.
#[derive(Debug)]
struct Group {
    stamp: Stamp,
    sent_at: Time,
    count: usize,
}

impl Stats {
    /// `owed` replies are still to come for requests that it has not seen.
    pub(super) fn new(client: ClientId, name: Vec<u8>, owed: usize, now: Time) -> Self {
        let earlier = (owed > 0).then_some(Group {
            stamp: Stamp::default(),
            sent_at: now,
            count: owed,
        });
        Self {
            client,
            groups: earlier.into_iter().collect(),
            name,
        }
    }

    pub(super) fn name(&self) -> &[u8] {
        &self.name
    }

    /// Takes a request, or its start.
    #[inline]
    pub(super) fn note_request(
        &mut self,
        command: &Command,
        request: &[u8],
        is_answered: bool,
        tally: &mut Tally,
        now: Time,
    ) {
        let (stamp, sent_at) = (tally.stamp(self.client, command, request, now), now);
        tally.count_request(stamp);
        let is_full = self.groups.len() >= MAX_GROUPS;
        match self.groups.back_mut() {
            _ if !is_answered => {}
            Some(last) if is_full || (last.stamp, last.sent_at) == (stamp, sent_at) => {
                last.count += 1;
                if last.stamp != stamp {
                    last.stamp = Stamp::default();
                }
            }
            _ => self.groups.push_back(Group {
                stamp,
                sent_at,
                count: 1,
            }),
        }
        let mut words = Arguments::new(request);
        let name = match command.behaviour() {
            Behaviour::SetName => words.nth(2),
            Behaviour::Reset => Some(&b""[..]),
            Behaviour::Hello => name_in_hello(words),
            _ => None,
        };
        if let Some(name) = name {
            self.name = name[..name.len().min(MAX_LABEL + 1)].into();
        }
    }

    /// Takes the start and the length of a whole reply.
    #[inline]
    pub(super) fn note_reply(&mut self, start: &[u8], length: usize, tally: &mut Tally, now: Time) {
        if let Some(group) = self.groups.front_mut() {
            tally.count_if_error(group.stamp, start);
            let micros = now.micros_since(group.sent_at);
            tally.count_reply(self.client, group.stamp, length, micros);
            group.count -= 1;
            if group.count == 0 {
                self.groups.pop_front();
            }
        }
    }
}

/// The options are read by position, since a user may be called `setname`.
fn name_in_hello(mut words: Arguments<'_>) -> Option<&[u8]> {
    let mut option = words.nth(2)?;
    while option.eq_ignore_ascii_case(b"auth") {
        option = words.nth(2)?;
    }
    words
        .next()
        .filter(|_| option.eq_ignore_ascii_case(b"setname"))
}
