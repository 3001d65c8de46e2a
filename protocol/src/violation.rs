/// A way in which the peer broke the protocol. The link cannot be used afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    /// A control message had this length instead of 32 bytes.
    #[error("it sent a control message of {0} bytes instead of 32")]
    MessageLength(usize),
    /// A control message had an opcode that is not defined.
    #[error("it sent a control message with the unknown opcode {0}")]
    UnknownOpcode(u16),
    /// A control message was not negotiated, or belongs to the other role.
    #[error("it sent {0} out of turn")]
    OutOfTurn(&'static str),
    /// A grant was empty, or ran off the end of the address space.
    #[error("it granted an impossible window")]
    ImpossibleGrant,
    /// More grants or questions arrived than a correct peer can have outstanding.
    #[error("it sent too many {0} messages")]
    Flood(&'static str),
    /// An immediate announced more bytes than the current window has room for.
    #[error("it announced {announced} bytes with room for {room} in its window")]
    Overrun {
        /// The value of the immediate.
        announced: u32,
        /// What was left of the window.
        room: u32,
    },
    /// Data followed the end of the stream.
    #[error("it sent data after ending its stream")]
    DataAfterEnd,
}
