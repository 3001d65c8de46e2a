//! A strict model of the protocol as Valkey and its client speak it: one window, one grant at a
//! time, no extensions.

use std::collections::VecDeque;
use std::time::Instant;

use fastrand::Rng;
use rdmux_protocol::control::{Features, Grant, Message};
use rdmux_protocol::ring::{Operation, Role, Work};

use crate::simulation::{End, RING_ADDRESS, RING_KEY, any_size};

pub(crate) struct Valkey {
    role: Role,
    outbox: VecDeque<Operation>,
    grant: Option<Grant>,
    /// A copy of the peer's window, filled in step with it.
    send: Vec<u8>,
    sent: usize,
    receive: Vec<u8>,
    announced: usize,
    consumed: usize,
}

impl Valkey {
    pub(crate) fn new(role: Role, rng: &mut Rng) -> Self {
        let mut valkey = Self {
            role,
            outbox: VecDeque::new(),
            grant: None,
            send: Vec::new(),
            sent: 0,
            receive: vec![0; any_size(rng, 11) as usize],
            announced: 0,
            consumed: 0,
        };
        valkey.grant_window();
        valkey
    }

    fn grant_window(&mut self) {
        (self.announced, self.consumed) = (0, 0);
        let grant = Grant {
            address: RING_ADDRESS,
            length: self.receive.len() as u32,
            key: RING_KEY,
        };
        let message = Message::RegisterXferMemory(grant);
        self.outbox.push_back(message.into());
    }
}

impl End for Valkey {
    fn write(&mut self, bytes: &[u8]) -> usize {
        let count = bytes.len().min(self.send.len() - self.sent);
        let Some(grant) = self.grant.filter(|_| count > 0) else {
            return 0;
        };
        self.send[self.sent..][..count].copy_from_slice(&bytes[..count]);
        self.outbox.push_back(Operation::Write {
            source: self.sent as u32,
            target: Grant {
                address: grant.address + self.sent as u64,
                length: count as u32,
                key: grant.key,
            },
        });
        self.sent += count;
        count
    }

    fn read(&mut self, limit: usize) -> Vec<u8> {
        let count = limit.min(self.announced - self.consumed);
        let bytes = self.receive[self.consumed..][..count].to_vec();
        self.consumed += count;
        if self.consumed == self.receive.len() {
            self.grant_window();
        }
        bytes
    }

    fn finish(&mut self, _: bool) {}

    fn is_closed(&self) -> bool {
        false
    }

    fn poll_work(&mut self, _: Instant) -> Option<Work> {
        self.outbox.pop_front().map(|operation| Work {
            id: 0,
            signalled: false,
            operation,
        })
    }

    fn send_memory(&self) -> &[u8] {
        &self.send
    }

    fn receive_memory(&mut self) -> &mut [u8] {
        &mut self.receive
    }

    fn handle_control(&mut self, message: Message, _: Instant) {
        match message {
            Message::Keepalive => {}
            Message::RegisterXferMemory(grant) => {
                assert_eq!(self.sent, self.send.len(), "a grant replaced a live one");
                let is_resized = self.grant.is_some_and(|old| old.length != grant.length);
                assert!(!is_resized, "a resized window crashes Valkey");
                self.grant = Some(grant);
                self.send.resize(grant.length as usize, 0);
                self.sent = 0;
            }
            Message::GetServerFeature(Features { select, .. }) if self.role == Role::Server => {
                let answer = Message::GetServerFeature(Features { select, bits: 0 });
                self.outbox.push_back(answer.into());
            }
            _ => panic!("{message:?} is fatal to Valkey"),
        }
    }

    fn handle_immediate(&mut self, length: u32) {
        self.announced += length as usize;
        assert!(self.announced <= self.receive.len());
    }

    fn handle_completion(&mut self, _: u16) {}
}
