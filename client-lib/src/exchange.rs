//! Sending a batch and collecting its replies, on any non-blocking stream.

use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

use bytes::Bytes;

use crate::command::split_request;
use crate::decode::decode_reply;
use crate::inbox::{self, Inbox, Start};
use crate::session::Session;
use crate::{Error, Frame, Resp3Frame, Result, TransportError};

/// One batch of requests and its replies. It reads while it writes, so that no size of batch can deadlock.
#[derive(Debug)]
pub(crate) struct Exchange<'a> {
    /// The part that is being sent, and those after it.
    unsent: &'a [u8],
    later: std::vec::IntoIter<&'a [u8]>,
    /// The request whose reply is next, and those after it.
    current: Option<&'a [u8]>,
    unanswered: &'a [u8],
    pub(crate) replies: Vec<Bytes>,
    /// One for each request, or none.
    targets: Vec<Target<'a>>,
}

/// The caller's buffer, for a value to be read into.
#[derive(Debug)]
struct Target<'a> {
    buffer: &'a mut [u8],
    /// The value's size and how much of it has come, once it has begun.
    progress: Option<(usize, usize)>,
}

impl<'a> Exchange<'a> {
    pub(crate) fn new(batch: &'a [u8]) -> Self {
        Self {
            unsent: batch,
            current: None,
            unanswered: batch,
            replies: Vec::new(),
            later: Default::default(),
            targets: Vec::new(),
        }
    }

    /// `parts` are sent in place of `outline`, which has the same commands.
    pub(crate) fn in_parts(outline: &'a [u8], parts: Vec<&'a [u8]>) -> Self {
        Self {
            unsent: &[],
            later: parts.into_iter(),
            ..Self::new(outline)
        }
    }

    /// Each reply that is a value goes into the buffer at its place.
    pub(crate) fn with_buffers<'b: 'a>(
        batch: &'a [u8],
        buffers: impl IntoIterator<Item = &'b mut [u8]>,
    ) -> Self {
        let targets = buffers.into_iter().map(|buffer| Target {
            buffer,
            progress: None,
        });
        Self {
            targets: targets.collect(),
            ..Self::new(batch)
        }
    }

    pub(crate) fn batch(&self) -> &'a [u8] {
        self.unanswered
    }

    /// Does all that can be done without waiting. Returns whether every reply has come.
    pub(crate) fn advance(
        &mut self,
        session: &mut Session,
        inbox: &mut Inbox,
        stream: &mut (impl Read + Write),
    ) -> Result<bool> {
        // If the server has closed the link, what it said first is still to be read.
        while write(stream, &mut self.unsent).is_ok()
            && self.unsent.is_empty()
            && let Some(part) = self.later.next()
        {
            self.unsent = part;
        }
        loop {
            if self.current.is_none() {
                if self.unanswered.is_empty() {
                    return Ok(true);
                }
                self.current = Some(split_request(&mut self.unanswered)?);
            }
            let may_scan = match self.targets.get_mut(self.replies.len()) {
                Some(target) => match target.advance(inbox, stream)? {
                    Some(may_scan) => may_scan,
                    None => return Ok(false),
                },
                None => true,
            };
            if may_scan && let Some(frame) = inbox.next()? {
                if let Some(reply) = session.handle_frame(self.current, frame)? {
                    self.replies.push(reply);
                    self.current = None;
                }
            } else if !inbox.fill(stream)? {
                return Ok(false);
            }
        }
    }

    /// Judges the replies to a new link's set-up commands, and turns any failure into a failure to connect.
    pub(crate) fn conclude_setup(self, result: Result<()>, timeout: Duration) -> Result<()> {
        // A refusal says more than the close that may follow it.
        let accepted = self
            .replies
            .into_iter()
            .try_for_each(|reply| decode_reply(reply).map(drop));
        accepted.and(result).map_err(|error| match error {
            Error::Timeout(_) => Error::Connect(TransportError::TimedOut(timeout)),
            Error::Lost(_) => Error::Connect(TransportError::Refused),
            // A server that does not know AUTH repeats its arguments.
            Error::Reply(reason) | Error::Server(reason) => Error::Setup(
                reason
                    .split(", with args")
                    .next()
                    .unwrap_or_default()
                    .into(),
            ),
            other => other,
        })
    }

    pub(crate) fn into_reply(mut self) -> Bytes {
        self.replies.pop().unwrap_or_default()
    }

    /// For each buffer, the size of the value that is now in it, or `None` for a nil.
    pub(crate) fn into_sizes(self) -> Vec<Result<Option<usize>>> {
        let size = |(target, reply): (&Target<'_>, Bytes)| match target.progress {
            Some((size, _)) => Ok(Some(size)),
            None => match decode_reply(reply)? {
                Frame::Null => Ok(None),
                frame @ Frame::BlobString { .. } => Err(Error::BufferTooSmall(
                    frame.as_bytes().map_or(0, <[u8]>::len),
                )),
                _ => Err(Error::Reply("it is not a bulk string".into())),
            },
        };
        self.targets.iter().zip(self.replies).map(size).collect()
    }

    pub(crate) fn into_size(self) -> Result<Option<usize>> {
        self.into_sizes().pop().unwrap_or(Ok(None))
    }
}

impl Target<'_> {
    /// Returns whether the inbox may be scanned, or `None` if the stream would block.
    fn advance(&mut self, inbox: &mut Inbox, stream: &mut impl Read) -> Result<Option<bool>> {
        let (size, filled) = match (&mut self.progress, inbox.start()) {
            (Some(progress), _) => progress,
            (None, Start::Unknown) => return Ok(Some(false)),
            (progress, Start::Value(size)) if size <= self.buffer.len() => {
                progress.insert((size, inbox.take_value(&mut self.buffer[..size])))
            }
            (None, _) => return Ok(Some(true)),
        };
        while filled < size {
            match inbox::read(stream, &mut self.buffer[*filled..*size])? {
                0 => return Ok(None),
                count => *filled += count,
            }
        }
        Ok(Some(true))
    }
}

/// Writes until the bytes run out or the stream would block.
pub(crate) fn write(stream: &mut impl Write, bytes: &mut &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        match stream.write(bytes) {
            Ok(count) => *bytes = &bytes[count..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(error) => return Err(Error::lost(error)),
        }
    }
    Ok(())
}

/// Takes in what has come while no reply was awaited. Returns whether a push is waiting.
pub(crate) fn collect_pushes(
    session: &mut Session,
    inbox: &mut Inbox,
    stream: &mut impl Read,
    should_drain: bool,
) -> Result<bool> {
    while should_drain || !session.has_push() {
        if let Some(frame) = inbox.next()? {
            session.handle_frame(None, frame)?;
        } else if !inbox.fill(stream)? {
            break;
        }
    }
    Ok(session.has_push())
}
