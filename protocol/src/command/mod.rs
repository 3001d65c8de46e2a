//! What each command does to a connection that several clients share.

mod table;

use crate::resp::Arguments;
use table::{Entry, lookup};

/// What a proxy must know of a command. Whether it is valid or permitted is left to the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Behaviour {
    /// Gets one reply without waiting, and changes neither the connection nor any data.
    Read,
    /// Like `Read`, but may change data.
    Write,
    /// Like `Write`, but may run for so long that the server turns to its other connections.
    Script,
    /// May wait for as long as it likes, and may change data.
    Block,
    /// Changes no data, but looks at, holds up or spares the connection that it comes on.
    Apart,
    /// Must get through while a script is running. It has no use for a database.
    Urgent,
    /// `CLIENT PAUSE`, which is otherwise like `Apart`.
    Pause,
    /// `CLIENT UNPAUSE`, likewise.
    Unpause,
    /// `MULTI`
    Multi,
    /// `EXEC`
    Exec,
    /// `DISCARD`
    Discard,
    /// `WATCH`
    Watch,
    /// `UNWATCH`
    Unwatch,
    /// `WAIT`, which speaks for the writes of the connection that it comes on.
    Wait,
    /// `WAITAOF`, likewise.
    WaitAof,
    /// `AUTH`
    Auth,
    /// `HELLO`
    Hello,
    /// `SELECT`
    Select,
    /// `RESET`
    Reset,
    /// `QUIT`
    Quit,
    /// `CLIENT SETNAME`
    SetName,
    /// `CLIENT GETNAME`
    GetName,
    /// `CLIENT SETINFO`
    SetInfo,
    /// Leaves state on the connection, reveals its identity, or does not get exactly one reply.
    Pin,
    /// A line of an HTTP request. The server closes the connection, and drops pending replies.
    Http,
    /// Not in the table, as a module's commands are not. Ask the server with `COMMAND INFO`.
    Unknown,
    /// A subcommand of `CLIENT` that is not in the table.
    UnknownClient,
}

impl Behaviour {
    /// Classifies an array, or as much of one as has arrived.
    #[inline]
    pub fn of(request: &[u8]) -> Self {
        let mut arguments = Arguments::new(request);
        match arguments.next().and_then(lookup) {
            None => Self::Unknown,
            Some(Entry::Plain(behaviour)) => behaviour,
            Some(Entry::Container(subcommands, otherwise)) => match arguments.next() {
                // The server refuses it.
                None => Self::Read,
                Some(name) => (subcommands.iter())
                    .find(|(known, _)| name.eq_ignore_ascii_case(known.as_bytes()))
                    .map_or(otherwise, |&(_, behaviour)| behaviour),
            },
            Some(Entry::StreamRead(otherwise)) if never_blocks(arguments) => otherwise,
            Some(Entry::StreamRead(_)) => Self::Block,
        }
    }

    /// Classifies a command that was `Unknown`, from the reply to `COMMAND INFO` for it alone.
    /// Returns `None` if the server has no such command.
    pub fn from_info(reply: &[u8]) -> Option<Self> {
        // Flags are the only simple strings with these texts, in either version of RESP.
        let has = |flag: &[u8]| reply.split(|&byte| byte == b'\n').any(|line| line == flag);
        match reply {
            b"*1\r\n$-1\r\n" | b"*1\r\n_\r\n" => None,
            _ if has(b"+pubsub\r") => Some(Self::Pin),
            _ if has(b"+blocking\r") || !reply.starts_with(b"*1\r\n*") => Some(Self::Block),
            _ if has(b"+readonly\r") && !has(b"+write\r") => Some(Self::Read),
            _ => Some(Self::Write),
        }
    }
}

/// Reads the options of `XREAD` or `XREADGROUP` by position, since a group may be called `BLOCK`.
fn never_blocks(mut arguments: Arguments<'_>) -> bool {
    const VALUES: [(&[u8], usize); 4] =
        [(b"count", 1), (b"claim", 1), (b"group", 2), (b"noack", 0)];
    while let Some(option) = arguments.next() {
        match VALUES
            .iter()
            .find(|(name, _)| option.eq_ignore_ascii_case(name))
        {
            Some(&(_, count)) => arguments.by_ref().take(count).for_each(drop),
            None => return option.eq_ignore_ascii_case(b"streams"),
        }
    }
    false
}
