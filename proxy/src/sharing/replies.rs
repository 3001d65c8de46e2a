//! Reading a link, and giving each reply to its owner.

use std::io::ErrorKind;
use std::mem;

use rdmux_protocol::resp::encode_bulk;
use rdmux_transport::Status;

use super::client::Head;
use super::lanes::{BULK_CREDIT, BULK_SIZE, STALL};
use super::link::{Duty, Expected, Purpose};
use super::{Refusal, Sharing};

const READS_PER_TURN: usize = 2;

/// How much of a forwarded reply is enough to tell how it went.
const GLIMPSE: usize = 16;

const TOO_DEEP: &str = "closing a client whose reply nests deeper than --max-nesting";

impl Sharing {
    pub(crate) fn handle_link_event(&mut self, key: usize) {
        let Some(link) = self.links.get_mut(key) else {
            return;
        };
        if !link.is_connected {
            match self.io.reactor.status(link.stream) {
                Status::Connecting => return,
                Status::Failed(error) => return self.handle_connect_failure(key, &error.clone()),
                _ => link.route.report_success(),
            }
            link.is_connected = true;
        }
        if !link.output.is_empty() && !mem::replace(&mut link.is_dirty, true) {
            self.dirty_links.push(key);
        }
        let mut scratch = mem::take(&mut self.io.scratch);
        self.read_link(key, &mut scratch);
        self.io.scratch = scratch;
    }

    /// A link is always drained, whatever its clients do: each has a buffer, and a limit.
    fn read_link(&mut self, key: usize, scratch: &mut [u8]) {
        let stream = self.links[key].stream;
        for _ in 0..READS_PER_TURN {
            let problem = match self.read_or_bypass(key, scratch) {
                Ok(0) => "the server closed it".into(),
                Ok(count) => match self.take_replies(key, &scratch[..count]) {
                    Ok(true) => continue,
                    Ok(false) => return,
                    Err(problem) => problem,
                },
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    self.spare_keeper(key);
                    error.to_string()
                }
            };
            let link = &self.links[key];
            let message = format!("lost a link to {}: {problem}", link.route.address);
            match link.duty {
                Duty::Lane { pool, number } => {
                    tracing::warn!("{message}");
                    let lane = &mut self.pools[pool].lanes[number];
                    lane.last_error = Some(link.route.note_error(&message));
                    lane.is_lost |= link.is_ready;
                    self.io.counters.links_lost += u64::from(link.is_ready);
                }
                _ => tracing::debug!("{message}"),
            }
            let refusal = (!link.is_ready).then(|| Refusal::NoLink(format!("ERR rdmux {message}")));
            return self.lose_link(key, refusal);
        }
        self.io.reactor.requeue(stream);
    }

    #[inline]
    pub(super) fn note_activity(&mut self, key: usize) {
        let now = self.io.reactor.now();
        if now > mem::replace(&mut self.links[key].active_at, now) + STALL {
            // Some may be waiting for a detour that they no longer need.
            self.wake_waiting();
        }
    }

    /// Returns whether the link is still there.
    fn take_replies(&mut self, key: usize, mut bytes: &[u8]) -> Result<bool, String> {
        let stream = self.links[key].stream;
        self.note_activity(key);
        while let Some(&first) = bytes.first() {
            let link = &mut self.links[key];
            if link.scanner.is_between_replies() {
                link.incoming.length = 0;
                link.incoming.is_push = first == b'>';
            }
            let end = link
                .scanner
                .scan(bytes)
                .map_err(|error| error.to_string())?;
            let piece;
            (piece, bytes) = bytes.split_at(end.unwrap_or(bytes.len()));
            link.incoming.length += piece.len();
            if let (Duty::Feed { client, .. }, true) = (link.duty, link.is_ready) {
                self.take_feed_piece(key, client, piece, end.is_some());
                continue;
            }
            if link.incoming.is_push {
                continue;
            }
            let Some(expected) = link.expected.front() else {
                return Err(format!(
                    "the server said, unasked, {}",
                    super::error_text(piece)
                ));
            };
            let (owner, purpose) = (expected.client, &expected.purpose);
            if let Purpose::Job(number) = *purpose {
                if let (true, Some(id)) = (link.scanner.is_too_deep(), owner)
                    && self.client(id).is_some_and(|client| !client.is_closing)
                {
                    tracing::warn!("{TOO_DEEP}");
                    self.dismiss(id.key());
                }
                if end.is_some() {
                    self.take_expected(key);
                }
                self.take_job_piece(key, owner, number, piece, end.is_some());
                continue;
            }
            let (is_plain, is_forwarded) =
                (matches!(purpose, Purpose::Forward), purpose.is_forwarded());
            if !is_plain {
                let kept = &mut link.incoming.kept;
                let room = if is_forwarded {
                    GLIMPSE.saturating_sub(kept.len())
                } else {
                    usize::MAX
                };
                kept.extend_from_slice(&piece[..piece.len().min(room)]);
            }
            let (length, is_too_deep) = (link.incoming.length, link.scanner.is_too_deep());
            let ended = end.and_then(|_| self.take_expected(key));

            let client = owner
                .and_then(|id| self.client(id))
                .filter(|client| !client.is_closing);
            let client = client.map(|client| {
                if ended.is_some() && matches!(client.head, Head::Streaming) {
                    // The server has refused half a request. The reply stays owed, so that the
                    // lease is closed with the client, and is not lent again.
                    client.is_closing = true;
                } else if ended.is_some() {
                    client.in_flight -= 1;
                    client.bulk_credit = client.bulk_credit.saturating_sub(1);
                }
                if length >= BULK_SIZE {
                    client.bulk_credit = BULK_CREDIT;
                }
                client.id.key()
            });
            match client {
                Some(client) if is_too_deep => {
                    tracing::warn!("{TOO_DEEP}");
                    match piece.len() == length {
                        true => self.dismiss_with(client, "ERR rdmux will not pass on a reply that nests deeper than --max-nesting"),
                        false => self.dismiss(client),
                    }
                }
                Some(client) if is_forwarded => self.reply(client, piece),
                Some(client) => self.wake(client),
                None => {}
            }
            if let (Some(Expected { purpose, .. }), false) = (ended, is_plain) {
                let reply = mem::take(&mut self.links[key].incoming.kept);
                self.handle_reply(key, client, purpose, &reply);
                let Some(link) = self.links.get_mut(key).filter(|link| link.stream == stream)
                else {
                    return Ok(false);
                };
                link.incoming.kept = reply;
                link.incoming.kept.clear();
                link.incoming.kept.shrink_to(1024);
            }
        }
        Ok(true)
    }

    /// Takes the entry of the reply that has just ended, and times it if a client gets it.
    #[inline]
    fn take_expected(&mut self, key: usize) -> Option<Expected> {
        let (link, io) = (&mut self.links[key], &mut self.io);
        let expected = link.expected.pop_front()?;
        if expected.purpose.is_forwarded() {
            let histogram = match link.duty {
                Duty::Lease { .. } => &mut io.counters.leased_latency,
                _ => &mut io.counters.shared_latency,
            };
            histogram.record(io.clock - expected.sent_at);
        }
        Some(expected)
    }

    /// `reply` is only a glimpse if it has been forwarded. `client` is `None` if it has left.
    fn handle_reply(&mut self, link: usize, client: Option<usize>, purpose: Purpose, reply: &[u8]) {
        let is_error = matches!(reply, [b'-' | b'!', ..]);
        match (purpose, client) {
            (Purpose::Setup(step), _) => self.handle_setup_reply(link, step, reply),
            (Purpose::Check, _) => self.handle_check_reply(reply),
            (Purpose::Transaction(behaviour), Some(key)) => {
                if let Some(lease) = &mut self.clients[key].lease {
                    lease.handle_reply(behaviour, reply);
                }
            }
            (Purpose::Label(label), Some(key)) if !is_error => {
                self.handle_label(key, link, label.0, label.1)
            }
            (Purpose::Switch(name), Some(key)) => {
                self.handle_switch(key, name.map(|name| name.1), is_error)
            }
            (Purpose::Pause(time), _) if !is_error => self.handle_pause(time),
            (Purpose::Urgent, Some(key)) => self.handle_urgent_reply(key),
            (Purpose::GetName, Some(key)) if is_error => self.reply(key, reply),
            (Purpose::GetName, Some(key)) => {
                let mut answer = Vec::new();
                match self.clients[key].labels.get(super::labels::Label::Name) {
                    [] if self.identity(key).is_resp3 => answer.extend(b"_\r\n"),
                    [] => answer.extend(b"$-1\r\n"),
                    name => encode_bulk(name, &mut answer),
                }
                self.reply(key, &answer);
            }
            (Purpose::Barrier(probe), Some(key)) => self.handle_barrier_reply(key, probe, reply),
            (Purpose::Describe(name), Some(key)) => self.handle_description(key, *name, reply),
            _ => {}
        }
    }
}

impl Purpose {
    #[inline]
    pub(super) fn is_forwarded(&self) -> bool {
        use Purpose::*;
        matches!(
            self,
            Forward | Transaction(_) | Label(_) | Switch(_) | Urgent | Pause(_) | Job(_)
        )
    }
}
