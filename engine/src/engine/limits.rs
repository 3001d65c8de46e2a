//! Enforcing `--max-total-buffer` and `--request-timeout`.

use std::time::Duration;

use super::Clients;
use crate::client::Client;
use crate::context::Context;
use crate::io::Timer;
use crate::links::{Link, Taker};

/// Applies rules 2 and 3 of the [budget](crate::buffers): wakes the clients that it has slowed, or
/// closes the client that holds the most by its own doing. Returns whether it has closed one.
#[inline]
pub(super) fn balance(clients: &mut Clients, cx: &mut Context) -> bool {
    if cx.io.budget.is_calm() {
        return false;
    }
    let limits = cx.io.settings.thresholds;
    let has_done = |client: &mut Client| match client.buffered(cx) {
        bytes if bytes <= cx.io.budget.allowance() => true,
        // A client this small is never closed, so if it has stopped sending, it must give up the
        // overdraft or the others would wait for ever.
        bytes => bytes <= limits.min_evictable && client.connection().is_drained(),
    };
    if (cx.io.budget.overdraft_holder()).is_some_and(|id| clients.get_mut(id).is_none_or(has_done))
    {
        cx.io.budget.end_overdraft();
    }
    let (must_close, next_review) = cx.io.budget.review(cx.io.now, &mut cx.io.woken);
    if let Some(at) = next_review {
        cx.io.timers.set(Timer::Budget, at);
    }
    let least = cx.io.budget.least_evictable();
    let candidates = clients.values_mut().take_while(|_| must_close);
    let largest = candidates
        .map(|client| (client.evictable_bytes(cx), client))
        .max_by_key(|&(bytes, _)| bytes);
    let largest = largest.filter(|&(bytes, _)| bytes > least);
    largest
        .map(|(_, client)| client.evict("--max-total-buffer", cx))
        .is_some()
}

/// Schedules the next search for requests that have passed `--request-timeout`, if that is set.
pub(super) fn schedule_timeouts(cx: &mut Context) {
    if let Some(timeout) = cx.io.settings.request_timeout {
        let interval = (timeout / 8).max(Duration::from_millis(1));
        cx.io.timers.set(Timer::Timeouts, cx.io.now + interval);
    }
}

/// Answers the requests that have waited too long, and has their late replies go to nobody.
pub(super) fn time_out_requests(clients: &mut Clients, cx: &mut Context) {
    let Some(timeout) = cx.io.settings.request_timeout else {
        return;
    };
    for id in cx.links.select(Link::owes_clients) {
        let mut start = 0;
        while let Some(link) = cx.links.get(id)
            && let Some((place, taker)) = link.overdue(start, timeout, cx.io.now)
        {
            start = place + 1;
            if let Taker::Client(client, purpose) = taker
                && clients
                    .dispatcher(client)
                    .is_none_or(|it| it.handle_timeout(id, purpose, cx))
                && let Some(link) = cx.links.get_mut(id)
            {
                link.disown(place, &mut cx.io);
            }
        }
    }
    if !clients.is_empty() || cx.links.iter().any(Link::owes_clients) {
        schedule_timeouts(cx);
    }
}
