//! The shared memory between rdmux and a program under `rdmux run`. It is internal, and not a stable API.
//!
//! An *upgraded* connection is an ordinary socket with a [`Segment`] beside it, which has a [`Ring`] for each
//! direction. Each byte of the stream travels by the ring or by the socket, and the socket carries nothing else.
//! So a writer wakes a sleeping reader by sending on the socket, and either end can go back to the socket alone.
//!
//! A segment is a sealed memfd, and each of its rings has 512 KiB.
//!
//! **The offer.** After the first reply, the library calls the listener's control socket, which is the abstract Unix
//! socket `rdmux/URL`. It sends `u`, the version (2), the inode of rdmux's end of the connection (u64), a *witness*,
//! and the memfd. rdmux answers `upgraded` with a witness of its own, or says why it refuses. The library waits for
//! that, and uses the segment only once it has checked the witness. An offer of another version is refused.
//!
//! **The witness.** Anyone can bind the control socket's name or call it, so each side proves that it holds its end of
//! the connection. It passes an epoll in which that end is registered, which only a holder can make. The registration's
//! data is the inode of the library's end of the control connection, so a witness cannot be relayed. The receiver reads
//! the registration in `/proc`, and asks the kernel (sock_diag) whether that socket is the other end of its own and
//! belongs to the sender's user. The descriptor itself is never passed, since an impostor could use it and rdmux would
//! keep it open.
//!
//! **Waking.** A ring's state is one word, which both ends change by compare-and-swap. In it the reader makes one of
//! three promises:
//!
//! | The reader is | So the writer |
//! |---|---|
//! | Away | Sends everything on the socket |
//! | Asleep | Sends a write on the socket if it is under 4 KiB. Of a larger one it sends one byte there, and the rest by the ring. |
//! | Polling | Uses the ring |
//!
//! **The order of replies.** Those on the socket always come before those in the ring, so reading the socket is never
//! wrong. rdmux takes back replies that stay unread for 5 to 10 ms, sends them on the socket, and marks the reader as
//! away. That is why a wait that the library does not see still ends.
//!
//! **The order of requests.** The ring says how many of the socket's bytes come before it. The library adds to the ring
//! only after the kernel has confirmed that count (`TCP_INFO`, or `SIOCOUTQ` on a Unix socket). If the count is wrong,
//! the program has written unseen, and the connection goes back to its socket. That one system call also shows that the
//! descriptor is still the same socket. A read needs none if an epoll has just reported the ring's bytes, and the
//! program has opened nothing since.

#![allow(unsafe_code)]

#[cfg(feature = "launch")]
pub mod launch;
mod message;
mod offer;
mod peer;
pub mod program;
mod ring;
mod segment;
pub mod span;
mod spin;
pub mod text;
mod witness;

pub use message::hang_up;
pub use offer::{OFFER, Offer, Recipient, control_name};
pub use peer::peer_user;
pub use ring::{Reader, Ring, State};
pub use segment::Segment;
pub use spin::Outlook;

/// A write of this size is worth putting in the ring even when one of its bytes must go by the socket, to wake the
/// reader. A smaller one costs the socket no more than that byte does.
pub const WORTH_SPLITTING: usize = 4096;
