//! Finding the two directions of each connection, since a packet names only its destination.

use std::collections::HashMap;

use super::link::{Envelope, Node};
use super::number;
use super::stream::Key;

/// Each table is emptied at this size. Whatever is still of use soon comes again.
const MAX_ENTRIES: usize = 1 << 16;

/// The caller's queue pair, and the port that it calls.
type Request = (u32, Option<u16>);

#[derive(Debug, Default)]
pub(super) struct Pairing {
    /// Connection requests, by their node and its number for them, until they are answered.
    requests: HashMap<(Node, u64), Option<Request>>,
    /// Which unpaired stream has sent each sequence number between two nodes, unless several have.
    senders: HashMap<(Node, Node, u32), Option<usize>>,
}

/// What a management datagram has done to a connection.
#[derive(Debug)]
pub(super) enum Change {
    /// The connection has opened. These are its two streams, and the port that was called.
    Opened([Key; 2], Option<u16>),
    /// The connection that this stream belongs to has closed.
    Closed(Key),
}

impl Pairing {
    pub(super) fn handle_management(
        &mut self,
        envelope: &Envelope<'_>,
        datagram: &[u8],
    ) -> Option<Change> {
        const CONNECTION_MANAGER: u8 = 7;
        const REQUEST: u64 = 0x10;
        const REPLY: u64 = 0x13;
        const DISCONNECT: u64 = 0x15;
        /// How the service id starts for a port of rdma_cm's.
        const PORT_SPACE: u64 = 0x0106;

        let (source, destination) = (envelope.source, envelope.destination);
        let body = datagram
            .get(24..)
            .filter(|_| datagram[1] == CONNECTION_MANAGER)?;
        match number::<2>(datagram, 16)? {
            REQUEST => {
                let service = number::<8>(body, 8)?;
                let request = (
                    number::<3>(body, 32)? as u32,
                    (service >> 16 == PORT_SPACE).then_some(service as u16),
                );
                if self.requests.len() >= MAX_ENTRIES {
                    self.requests.clear();
                }
                // A request that is sent again after its reply must not start the connection afresh.
                self.requests
                    .entry((source, number::<4>(body, 0)?))
                    .or_insert(Some(request));
                None
            }
            REPLY => {
                let queue_pair = number::<3>(body, 12)? as u32;
                let (caller, port) = self
                    .requests
                    .get_mut(&(destination, number::<4>(body, 4)?))?
                    .take()?;
                let onward = Key {
                    source: destination,
                    destination: source,
                    queue_pair,
                };
                Some(Change::Opened(
                    [
                        onward,
                        Key {
                            source,
                            destination,
                            queue_pair: caller,
                        },
                    ],
                    port,
                ))
            }
            DISCONNECT => Some(Change::Closed(Key {
                source,
                destination,
                queue_pair: number::<3>(body, 8)? as u32,
            })),
            _ => None,
        }
    }

    pub(super) fn handle_request(&mut self, key: Key, psn: u32, stream: usize) {
        if self.senders.len() >= MAX_ENTRIES {
            self.senders.clear();
        }
        let sender = self
            .senders
            .entry((key.source, key.destination, psn))
            .or_insert(Some(stream));
        *sender = sender.filter(|&other| other == stream);
    }

    /// The stream that an answer with this sequence number is for. A NAK names a packet that is missing,
    /// so the one before it counts too.
    pub(super) fn find_sender(&self, key: Key, psn: u32) -> Option<usize> {
        let sender = |psn: u32| {
            self.senders
                .get(&(key.destination, key.source, psn & 0xff_ffff))
        };
        *sender(psn).or_else(|| sender(psn.wrapping_sub(1)))?
    }
}
