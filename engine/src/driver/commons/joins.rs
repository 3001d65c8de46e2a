//! Keeping a `PUBLISH` behind a subscription that was sent before it.
//!
//! A program may subscribe on one connection and, without awaiting the confirmation, publish on another. Directly
//! that works. Here the subscription may have to wait for a link, while the message goes at once on a lane. So a
//! subscription that waits is recorded as a *join*, and a `PUBLISH` that could concern it waits until it is confirmed.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rdmux_protocol::resp::Arguments;

use crate::driver::Time;
use crate::resp::{is_named, requests};

/// How many of a client's waiting requests are looked at. A library sends a few ahead of a subscription, such as
/// `HELLO` and `CLIENT SETINFO`.
const LOOKAHEAD: usize = 8;
/// A subscription to more channels than this is taken to concern every message.
const MAX_CHANNELS: usize = 16;
/// The join may be another worker's, which cannot wake the publisher. So that looks again this often.
pub(crate) const TICK: Duration = Duration::from_micros(200);
/// The longest that a join holds messages up.
const PATIENCE: Duration = Duration::from_millis(250);

/// The subscriptions that wait. Clones share them, since publisher and subscriber may have different workers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Joins(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    count: AtomicUsize,
    table: Mutex<Table>,
}

#[derive(Debug, Default)]
struct Table {
    next: u64,
    /// By the order of their arrival: the channels, or `None` if any may be meant.
    waiting: BTreeMap<u64, Option<Vec<Vec<u8>>>>,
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
    pub(crate) fn begin(&self, input: &[u8], now: Time) -> Option<Join> {
        let named = |names| {
            requests(input)
                .take(LOOKAHEAD)
                .filter(move |it| is_named(it, names))
        };
        let channels =
            named(&["subscribe", "ssubscribe"]).flat_map(|it| Arguments::new(it).skip(1));
        let topics: Vec<_> = channels.take(MAX_CHANNELS + 1).map(Vec::from).collect();
        let is_exact = topics.len() <= MAX_CHANNELS && named(&["psubscribe"]).next().is_none();
        if is_exact && topics.is_empty() {
            return None;
        }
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
    /// Lets the messages go if the client has waited for too long, and otherwise returns when it will have.
    pub(crate) fn expire(&mut self, now: Time) -> Option<Time> {
        if now >= self.expires_at {
            self.end();
        }
        self.entry.as_ref().map(|_| self.expires_at)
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
    /// Whether the request publishes a message that an earlier join may be for. If so, ask again in a [`TICK`].
    #[inline]
    pub(crate) fn must_wait(&mut self, request: &[u8], joins: &Joins) -> bool {
        joins.0.count.load(Ordering::Relaxed) > 0
            && is_named(request, &["publish", "spublish"])
            && {
                let (table, channel) = (
                    joins.table(),
                    Arguments::new(request).nth(1).unwrap_or_default(),
                );
                let later = *self.first_later.get_or_insert(table.next);
                let is_for_it = |channels: &Vec<Vec<u8>>| channels.iter().any(|it| it == channel);
                (table.waiting.range(..later)).any(|(_, it)| it.as_ref().is_none_or(is_for_it))
            }
    }

    pub(crate) fn end_request(&mut self) {
        self.first_later = None;
    }
}
