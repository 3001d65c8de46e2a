//! Keeping a `PUBLISH` behind a subscription that was sent before it.
//!
//! A program may subscribe on one connection and, without awaiting the confirmation, publish on another. Directly
//! that works. Here the subscription may have to wait for a link, while the message goes at once on a lane. So a
//! subscription that waits is recorded as a *join*, and a `PUBLISH` that could concern it waits until it is confirmed.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rdmux_protocol::resp::{Arguments, Limits, Request, RequestScanner};

use crate::io::Io;
use crate::links::feed::{Kind, Topic, Verb};
use crate::{ClientId, Time};

/// How many of a client's waiting requests are looked at. A library sends a few ahead of a subscription, such as
/// `HELLO` and `CLIENT SETINFO`.
const LOOKAHEAD: usize = 8;
/// A subscription to more channels than this is taken to concern every message.
const MAX_CHANNELS: usize = 16;
/// The join may be another worker's, which cannot wake the publisher. So that looks again this often.
const TICK: Duration = Duration::from_micros(200);
/// The longest that a join holds messages up.
const PATIENCE: Duration = Duration::from_millis(250);

/// The subscriptions that wait. Clones share them, since publisher and subscriber may have different workers.
#[derive(Clone, Debug, Default)]
pub struct Joins(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    count: AtomicUsize,
    table: Mutex<Table>,
}

#[derive(Debug, Default)]
struct Table {
    next: u64,
    /// By the order of their arrival: the channels, or `None` if any may be meant.
    waiting: BTreeMap<u64, Option<Vec<Topic>>>,
}

/// One client's waiting subscriptions. They cease to hold messages up when it is dropped.
#[derive(Debug)]
pub(crate) struct Join {
    /// `None` once it has waited for too long.
    entry: Option<(Joins, u64)>,
    expires_at: Time,
}

/// Where one client's `PUBLISH` stands among the joins.
#[derive(Debug, Default)]
pub(crate) struct Publisher {
    /// The number of the first join that came after it.
    first_later: Option<u64>,
}

impl Joins {
    /// Records the subscriptions among the first requests of a client's input, if there are any.
    pub(crate) fn begin(&self, mut input: &[u8], now: Time) -> Option<Join> {
        let requests =
            std::iter::from_fn(
                || match RequestScanner::default().scan(input, &Limits::NONE) {
                    Ok(Some(Request::Array(length))) => input.split_off(..length),
                    _ => None,
                },
            );
        let verbs = requests.take(LOOKAHEAD).filter_map(Verb::of);
        let topics = verbs
            .filter(|(verb, _)| verb.is_joining)
            .flat_map(|it| it.1);
        let topics: Vec<_> = topics.take(MAX_CHANNELS + 1).collect();
        if topics.is_empty() {
            return None;
        }
        let is_exact =
            topics.len() <= MAX_CHANNELS && topics.iter().all(|it| it.kind != Kind::Pattern);
        let mut table = self.table();
        let number = table.next;
        table.next += 1;
        table.waiting.insert(number, is_exact.then_some(topics));
        self.0.count.fetch_add(1, Ordering::Relaxed);
        Some(Join {
            entry: Some((self.clone(), number)),
            expires_at: now + PATIENCE,
        })
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Join {
    /// Lets the messages go if the client has waited for too long, and otherwise has it woken when it will have.
    pub(crate) fn expire(&mut self, client: ClientId, io: &mut Io) {
        match io.now < self.expires_at {
            true => io.timers.wake_at(client, self.expires_at),
            false => self.end(),
        }
    }

    fn end(&mut self) {
        if let Some((joins, number)) = self.entry.take() {
            joins.table().waiting.remove(&number);
            joins.0.count.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

impl Drop for Join {
    fn drop(&mut self) {
        self.end();
    }
}

impl Publisher {
    /// Whether the request publishes a message that an earlier join may be for. If so, the client will be woken.
    #[inline]
    pub(crate) fn must_wait(&mut self, request: &[u8], client: ClientId, io: &mut Io) -> bool {
        io.settings.joins.0.count.load(Ordering::Relaxed) > 0 && self.is_behind(request, client, io)
    }

    fn is_behind(&mut self, request: &[u8], client: ClientId, io: &mut Io) -> bool {
        let mut words = Arguments::new(request);
        let is_publish = |name: &&[u8]| {
            name.eq_ignore_ascii_case(b"publish") || name.eq_ignore_ascii_case(b"spublish")
        };
        let Some(channel) = words.next().filter(is_publish).and_then(|_| words.next()) else {
            return false;
        };
        let table = io.settings.joins.table();
        let later = *self.first_later.get_or_insert(table.next);
        let is_for_it = |topics: &Vec<Topic>| topics.iter().any(|it| *it.name == *channel);
        let is_behind =
            (table.waiting.range(..later)).any(|(_, it)| it.as_ref().is_none_or(is_for_it));
        if is_behind {
            io.timers.wake_at(client, io.now + TICK);
        }
        is_behind
    }

    #[inline]
    pub(crate) fn end_request(&mut self) {
        self.first_later = None;
    }
}
