//! What a command does to a connection that several clients share.

use super::Command;

/// What a proxy must know of a command. Whether it is valid or permitted is left to the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behaviour {
    /// Gets one reply without waiting, and changes neither the connection nor any data.
    Read,
    /// Like `Read`, but may change data.
    Write,
    /// Like `Write`, but may run for so long that the server turns to its other connections.
    Script,
    /// May wait for as long as it likes, and may change data.
    Block,
    /// Changes no data, but should not share a connection: it reports on the connection that it
    /// comes on, delays it, or exempts it from its own effect.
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
    /// `WAIT`, which waits only for the writes that were made on its own connection.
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
    /// Not built in, as a module's commands are not. Give the server's reply to `COMMAND INFO` to
    /// [`Table::learn`](super::Table::learn).
    Unknown,
    /// A subcommand of `CLIENT` that is not built in.
    UnknownClient,
}

impl Behaviour {
    /// Classifies an array, or as much of one as has arrived.
    #[inline]
    pub fn of(request: &[u8]) -> Self {
        Command::of(request).behaviour()
    }
}
