//! Sending one run's requests and reading their replies, on a stream that never blocks.

use std::collections::VecDeque;
use std::io::{Read, Write};

use bytes::Bytes;
use rdmux_protocol::resp::{encode_bulk, encode_command, encode_header};

use super::batch::{Action, Answer, Task};
use super::loan::{Cursor, Loan, Source, Target};
use crate::exchange::write;
use crate::inbox::{Inbox, Start};
use crate::transfer::LARGE;
use crate::{Error, Result};

const LINE_END: &[u8] = b"\r\n";

/// It reads while it writes, so that no size of run can deadlock.
pub(super) struct Transfer<'a> {
    tasks: &'a [Task],
    /// All that is sent but the large values, and how much of it has gone.
    framing: Vec<u8>,
    sent: usize,
    /// The large values that have yet to go, and where in `framing` each belongs.
    values: VecDeque<(usize, &'a Loan<Source>, Cursor)>,
    replies: Vec<Reply>,
    has_asking_reply: bool,
    download: Option<Download<'a>>,
}

pub(super) enum Reply {
    /// A value has come, and been copied or skipped.
    Value(Answer),
    Other(Bytes),
}

/// A value that is arriving.
struct Download<'a> {
    answer: Answer,
    copy: Option<(&'a Loan<Target>, Cursor)>,
    /// How many bytes to skip after the copy.
    rest: usize,
}

impl<'a> Transfer<'a> {
    /// Returns `None` if a value has been recalled.
    pub(super) fn new(tasks: &'a [Task]) -> Option<Self> {
        let mut transfer = Self {
            tasks,
            framing: Vec::new(),
            sent: 0,
            values: VecDeque::new(),
            replies: Vec::with_capacity(tasks.len()),
            has_asking_reply: false,
            download: None,
        };
        tasks.iter().try_for_each(|task| transfer.encode(task))?;
        Some(transfer)
    }

    fn encode(&mut self, task: &'a Task) -> Option<()> {
        let out = &mut self.framing;
        if task.importer().is_some() {
            encode_command(&[b"ASKING"], out);
        }
        match task.action() {
            Action::Get { .. } => encode_command(&[b"GET", task.key()], out),
            Action::Exists | Action::Probe => encode_command(&[b"EXISTS", task.key()], out),
            Action::Delete => encode_command(&[b"UNLINK", task.key()], out),
            Action::Set { value, seconds } => {
                let seconds = seconds.map(|it| it.to_string());
                let words: &[&[u8]] = match &seconds {
                    Some(seconds) => &[b"SETEX", task.key(), seconds.as_bytes()],
                    None => &[b"SET", task.key()],
                };
                encode_header(b'*', words.len() + 1, out);
                words.iter().for_each(|word| encode_bulk(word, out));
                let mut cursor = Cursor::new(value.size());
                encode_header(b'$', cursor.left(), out);
                if cursor.left() >= LARGE {
                    self.values.push_back((out.len(), value, cursor));
                } else {
                    while cursor.left() > 0 {
                        value
                            .send(&mut cursor, |bytes| out.write(bytes).map_err(Error::lost))?
                            .ok()?;
                    }
                }
                out.extend_from_slice(LINE_END);
            }
        }
        Some(())
    }

    /// Does all that can be done without waiting. Returns whether every reply has come.
    pub(super) fn advance(
        &mut self,
        inbox: &mut Inbox,
        stream: &mut (impl Read + Write),
    ) -> Result<bool> {
        // If the server has closed the link, what it said first is still to be read.
        let _ = self.send(stream);
        while let Some(task) = self.tasks.get(self.replies.len()) {
            if !self.receive(task, inbox, stream)? {
                return Ok(false);
            }
        }
        // The server closes the link after such an error, even if the socket has taken the whole request.
        let is_fatal =
            |it: &Reply| matches!(it, Reply::Other(it) if it.starts_with(b"-ERR Protocol error"));
        match self.sent == self.framing.len() && !self.replies.iter().any(is_fatal) {
            true => Ok(true),
            false => Err(Error::Lost(
                "the server refused a request before its end".into(),
            )),
        }
    }

    /// The replies that have come in full, in the order of the tasks.
    pub(super) fn into_replies(self) -> Vec<Reply> {
        self.replies
    }

    fn send(&mut self, stream: &mut impl Write) -> Result<()> {
        let mut put = |all: &[u8]| {
            let mut rest = all;
            write(stream, &mut rest).map(|()| all.len() - rest.len())
        };
        loop {
            let end = self.values.front().map_or(self.framing.len(), |it| it.0);
            self.sent += put(&self.framing[self.sent..end])?;
            let Some((_, value, cursor)) = self.values.front_mut().filter(|_| self.sent == end)
            else {
                return Ok(());
            };
            while cursor.left() > 0 {
                if value.send(cursor, &mut put).ok_or(Error::Interrupted)?? == 0 {
                    return Ok(());
                }
            }
            self.values.pop_front();
        }
    }

    /// Takes one step towards this task's reply. Returns false if the stream would block.
    fn receive(
        &mut self,
        task: &'a Task,
        inbox: &mut Inbox,
        stream: &mut impl Read,
    ) -> Result<bool> {
        if let Some(download) = &mut self.download {
            let has_moved = download.step(inbox, stream)?;
            if let Download {
                answer, rest: 0, ..
            } = *download
            {
                self.push(Reply::Value(answer));
            }
            return Ok(has_moved);
        }
        let is_for_asking = task.importer().is_some() && !self.has_asking_reply;
        match (inbox.start(), task.action()) {
            (Start::Value(size), Action::Get { room, is_exact }) if !is_for_asking => {
                inbox.begin_value();
                self.download = Some(Download::new(size, room, *is_exact));
            }
            (Start::Unknown, _) => return inbox.fill(stream),
            _ => match inbox.next()? {
                None => return inbox.fill(stream),
                Some(push) if push.starts_with(b">") => {}
                // If `ASKING` has failed, the command's own reply shows it.
                Some(_) if is_for_asking => self.has_asking_reply = true,
                Some(reply) => self.push(Reply::Other(reply)),
            },
        }
        Ok(true)
    }

    fn push(&mut self, reply: Reply) {
        self.replies.push(reply);
        (self.has_asking_reply, self.download) = (false, None);
    }
}

impl<'a> Download<'a> {
    fn new(size: usize, room: &'a Loan<Target>, is_exact: bool) -> Self {
        match size == room.size() || size < room.size() && !is_exact {
            true => Self {
                answer: Answer::Value(size),
                copy: Some((room, Cursor::new(size))),
                rest: LINE_END.len(),
            },
            false => Self {
                answer: Answer::WrongSize(size),
                copy: None,
                rest: size + LINE_END.len(),
            },
        }
    }

    /// Returns false if the stream would block.
    fn step(&mut self, inbox: &mut Inbox, stream: &mut impl Read) -> Result<bool> {
        if let Some((room, cursor)) = self.copy.as_mut().filter(|it| it.1.left() > 0) {
            if let Some(count) = room.receive(cursor, |target| inbox.read_value(stream, target)) {
                return Ok(count? > 0);
            }
            // The room has been recalled, so what is in it is no value.
            self.rest += cursor.left();
            (self.answer, self.copy) = (Answer::Missing, None);
        }
        let count = inbox.skip_value(stream, self.rest)?;
        self.rest -= count;
        Ok(count > 0)
    }
}
