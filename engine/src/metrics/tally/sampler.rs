//! Finding the hottest keys and the largest and slowest replies of the last few seconds, in bounded memory.

use std::collections::HashMap;
use std::time::Duration;

use rdmux_protocol::command::{Behaviour, Command};

use super::{Stamp, command_name};
use crate::driver::{ClientId, Time};

/// A report covers the current period and the one before it.
const PERIOD: Duration = Duration::from_secs(5);

/// Sampling stops when no report has been asked for in this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// Keys are told apart, and shown, by this much of their start.
const KEY_LENGTH: usize = 200;

/// This many requests of each period are all counted. Of the rest, one in `STRIDE` is.
const EXACT: u64 = 4096;
const STRIDE: u64 = 8;

/// How many keys a period counts. A key's count is then too low by at most 2 in this many requests.
const MAX_KEYS: usize = 4096;

/// How many keys and replies a report lists.
const LISTED: usize = 32;

/// How many requests are remembered, so that a large reply can be traced to its key.
const RECORDS: usize = 1 << 14;

/// A faster reply is not listed as slow.
const SLOW: Duration = Duration::from_millis(10);

/// What a worker's clients have lately asked for.
#[derive(Clone, Debug, Default)]
pub struct Samples {
    /// The hottest is first.
    pub hot_keys: Vec<HotKey>,
    /// The largest is first.
    pub large_replies: Vec<LargeReply>,
    /// At most one for each client.
    pub slow_replies: Vec<SlowReply>,
}

/// A reply that took long, to a command that does not block.
#[derive(Clone, Debug)]
pub struct SlowReply {
    /// Who asked.
    pub client: ClientId,
    /// The command's name.
    pub command: String,
    /// Whether that runs a script.
    pub is_script: bool,
    /// From the sending of the request.
    pub time: Duration,
}

impl SlowReply {
    /// Every client waits while a script runs, so a script is listed before any other command.
    fn rank(&self) -> (bool, Duration) {
        (self.is_script, self.time)
    }
}

/// A key that many requests name.
#[derive(Clone, Debug)]
pub struct HotKey {
    /// Its start.
    pub key: Vec<u8>,
    /// An estimate of how many requests name it each second.
    pub rate: f64,
}

/// A reply's size, and what asked for it.
#[derive(Clone, Debug)]
pub struct LargeReply {
    /// Its size.
    pub bytes: usize,
    /// The command's name.
    pub command: String,
    /// The start of the request's first key, if it has one and that is still known.
    pub key: Option<Vec<u8>>,
}

#[derive(Debug)]
pub(super) struct Sampler {
    asked_at: Time,
    current: Period,
    previous: Period,
    records: Vec<KeyRecord>,
    last_record: u16,
    rng: fastrand::Rng,
}

#[derive(Debug, Default)]
struct Period {
    start: Time,
    requests: u64,
    /// The clients choose the keys, so the hash is one that they cannot predict.
    keys: HashMap<Vec<u8>, u64>,
    /// The largest is first.
    replies: Vec<LargeReply>,
    slow_replies: Vec<SlowReply>,
}

#[derive(Clone, Debug, Default)]
struct KeyRecord {
    of: Option<(ClientId, Stamp, Behaviour)>,
    has_key: bool,
    key: Vec<u8>,
}

impl Sampler {
    pub(super) fn new(now: Time) -> Self {
        Self {
            asked_at: now,
            current: Period::starting(now),
            previous: Period::starting(now),
            records: vec![KeyRecord::default(); RECORDS],
            last_record: 0,
            rng: fastrand::Rng::with_seed(0),
        }
    }

    pub(super) fn is_unwatched(&self, now: Time) -> bool {
        now > self.asked_at + IDLE_TIMEOUT
    }

    /// Returns the number of the request's record.
    pub(super) fn note_request(
        &mut self,
        client: ClientId,
        command: &Command,
        request: &[u8],
        now: Time,
    ) -> u16 {
        self.turn_period(now);
        let keys = || (command.keys(request)).map(|key| &key[..key.len().min(KEY_LENGTH)]);
        self.current.requests += 1;
        let is_exact = self.current.requests <= EXACT;
        let weight = if is_exact { 1 } else { STRIDE };
        if self.rng.u64(..weight) == 0 {
            keys().for_each(|key| self.current.count(key, weight));
        }
        self.last_record = self.last_record.checked_add(1).unwrap_or(1);
        let stamp = Stamp {
            command: command.number(),
            record: self.last_record,
        };
        let record = &mut self.records[usize::from(stamp.record) % RECORDS];
        let key = keys().next();
        (record.of, record.has_key) = (Some((client, stamp, command.behaviour())), key.is_some());
        key.unwrap_or_default().clone_into(&mut record.key);
        stamp.record
    }

    pub(super) fn note_reply(
        &mut self,
        client: ClientId,
        stamp: Stamp,
        bytes: usize,
        time: Duration,
    ) {
        use Behaviour::*;
        let record = &self.records[usize::from(stamp.record) % RECORDS];
        let behaviour = (record.of)
            .filter(|it| (it.0, it.1) == (client, stamp))
            .map(|it| it.2);
        if time >= SLOW && behaviour.is_some_and(|it| !matches!(it, Block | Wait | WaitAof)) {
            let (command, is_script) = (command_name(stamp.command), behaviour == Some(Script));
            rank_slow(
                &mut self.current.slow_replies,
                SlowReply {
                    client,
                    command,
                    is_script,
                    time,
                },
            );
        }
        let replies = &mut self.current.replies;
        if replies
            .get(LISTED - 1)
            .is_none_or(|least| bytes > least.bytes)
        {
            let key = (behaviour.is_some() && record.has_key).then(|| record.key.clone());
            let command = command_name(stamp.command);
            rank(
                replies,
                LargeReply {
                    bytes,
                    command,
                    key,
                },
            );
        }
    }

    pub(super) fn report(&mut self, now: Time) -> Samples {
        self.asked_at = now;
        self.turn_period(now);
        let mut counts = HashMap::<&[u8], u64>::new();
        for (key, count) in self.previous.keys.iter().chain(&self.current.keys) {
            *counts.entry(key).or_default() += count;
        }
        let mut counts: Vec<_> = counts.into_iter().collect();
        counts.sort_unstable_by(|a, b| b.1.cmp(&a.1).then(a.0.cmp(b.0)));
        let seconds = now.since(self.previous.start).as_secs_f64().max(1e-3);
        let mut large_replies = self.previous.replies.clone();
        for reply in &self.current.replies {
            rank(&mut large_replies, reply.clone());
        }
        let mut slow_replies = self.previous.slow_replies.clone();
        for reply in &self.current.slow_replies {
            rank_slow(&mut slow_replies, reply.clone());
        }
        Samples {
            slow_replies,
            hot_keys: (counts.into_iter().take(LISTED))
                .map(|(key, count)| HotKey {
                    key: key.into(),
                    rate: count as f64 / seconds,
                })
                .collect(),
            large_replies,
        }
    }

    fn turn_period(&mut self, now: Time) {
        if now >= self.current.start + PERIOD {
            self.previous = std::mem::replace(&mut self.current, Period::starting(now));
        }
    }
}

impl Period {
    fn starting(start: Time) -> Self {
        Self {
            start,
            ..Self::default()
        }
    }

    /// This is the Misra-Gries summary: when the table is full, every count falls by the median.
    fn count(&mut self, key: &[u8], weight: u64) {
        if let Some(count) = self.keys.get_mut(key) {
            *count += weight;
            return;
        }
        if self.keys.len() >= MAX_KEYS {
            let mut counts: Vec<_> = self.keys.values().copied().collect();
            let median = *counts.select_nth_unstable(MAX_KEYS / 2).1;
            self.keys.retain(|_, count| {
                *count = count.saturating_sub(median);
                *count > 0
            });
        }
        self.keys.insert(key.into(), weight);
    }
}

/// Keeps the largest reply for each command and key.
fn rank(replies: &mut Vec<LargeReply>, new: LargeReply) {
    let is_same = |it: &&mut LargeReply| it.command == new.command && it.key == new.key;
    match replies.iter_mut().find(is_same) {
        Some(known) => known.bytes = known.bytes.max(new.bytes),
        None => replies.push(new),
    }
    replies.sort_by_key(|it| std::cmp::Reverse(it.bytes));
    replies.truncate(LISTED);
}

/// Keeps the worst reply of each client.
fn rank_slow(replies: &mut Vec<SlowReply>, new: SlowReply) {
    match replies.iter_mut().find(|it| it.client == new.client) {
        Some(known) if known.rank() >= new.rank() => {}
        Some(known) => *known = new,
        None => replies.push(new),
    }
    replies.sort_by_key(|it| std::cmp::Reverse(it.rank()));
    replies.truncate(LISTED);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::Arena;
    use crate::metrics::Tally;
    use crate::resp::command;

    #[test]
    fn one_key_in_a_crowd_stands_out_and_sampling_ends_with_the_watching() {
        let client = Arena::<ClientId, ()>::default().insert_with(|_| ());
        let (mut tally, mut rng) = (Tally::default(), fastrand::Rng::with_seed(1));
        let at = |seconds| Time::default() + Duration::from_secs(seconds);
        let get = |tally: &mut Tally, key: &[u8], bytes, now| {
            let request = command(&[b"GET", key]);
            let stamp = tally.stamp(client, Command::of(&request), &request, now);
            tally.count_reply(client, stamp, bytes, 1);
        };
        tally.samples(at(0));
        for number in 0..200_000 {
            match number {
                77_777 => get(&mut tally, b"large", 1 << 20, at(0)),
                _ if number % 200 == 0 => get(&mut tally, b"hot", 10, at(0)),
                _ => get(
                    &mut tally,
                    rng.u32(..100_000).to_string().as_bytes(),
                    10,
                    at(0),
                ),
            }
        }
        assert!(tally.sampler.as_ref().unwrap().current.keys.len() <= MAX_KEYS);
        let Samples {
            hot_keys,
            large_replies,
            ..
        } = tally.samples(at(1));
        assert_eq!(hot_keys[0].key, b"hot");
        assert!(
            (700.0..1300.0).contains(&hot_keys[0].rate),
            "{:?}",
            hot_keys[0]
        );
        assert_eq!(
            (&*large_replies[0].command, large_replies[0].key.as_deref()),
            ("get", Some(&b"large"[..]))
        );

        get(&mut tally, b"late", 1, at(7));
        assert!(tally.sampler.is_none());
    }
}
