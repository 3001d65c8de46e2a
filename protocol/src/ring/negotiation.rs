//! Agreeing on extensions, without upsetting a peer that has none.
//!
//! The client asks before its first grant. Neither end waits for the outcome to send data.

use std::collections::VecDeque;

use super::Role;
use crate::Violation;
use crate::control::{EXTENSIONS, Features, HALF_CLOSE, Message, SEVERAL_GRANTS};

const SUPPORTED: u64 = SEVERAL_GRANTS | HALF_CLOSE;

/// How many of a client's questions may await their answers.
const MAX_QUESTIONS: usize = 16;

#[derive(Debug)]
pub(super) struct Negotiation {
    role: Role,
    state: State,
    outbox: VecDeque<Message>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// A server that has heard nothing yet.
    Listening,
    /// Waiting for the server's answer, or for the client's choice.
    Pending,
    Agreed(u64),
}

impl Negotiation {
    pub(super) fn new(role: Role) -> Self {
        let (state, question) = match role {
            Role::Client => (State::Pending, Some(question())),
            Role::Server => (State::Listening, None),
        };
        Self {
            role,
            state,
            outbox: question.into_iter().collect(),
        }
    }

    pub(super) fn handle_get(&mut self, features: Features) -> Result<(), Violation> {
        let is_ours = features.select == EXTENSIONS;
        if self.role == Role::Client {
            if !is_ours || self.state != State::Pending {
                return Err(Violation::OutOfTurn("GetServerFeature"));
            }
            let bits = features.bits & SUPPORTED;
            self.state = State::Agreed(bits);
            // An end that offers nothing needs no reply; any other is waiting for one.
            if features.bits != 0 {
                let choice = Features { bits, ..features };
                self.outbox.push_back(Message::SetClientFeature(choice));
            }
            return Ok(());
        }

        if self.outbox.len() == MAX_QUESTIONS {
            return Err(Violation::Flood("GetServerFeature"));
        }
        if is_ours && self.state == State::Listening {
            self.state = State::Pending;
        }
        let bits = if is_ours { SUPPORTED } else { 0 };
        let answer = Features { bits, ..features };
        self.outbox.push_back(Message::GetServerFeature(answer));
        Ok(())
    }

    pub(super) fn handle_set(&mut self, features: Features) -> Result<(), Violation> {
        if self.role == Role::Client {
            return Err(Violation::OutOfTurn("SetClientFeature"));
        }
        if features.select == EXTENSIONS {
            self.state = State::Agreed(features.bits & SUPPORTED);
        }
        Ok(())
    }

    /// A client that grants before it asks, as Valkey's does, wants no extensions.
    pub(super) fn handle_grant(&mut self) {
        if self.state == State::Listening {
            self.state = State::Agreed(0);
        }
    }

    pub(super) fn poll_message(&mut self) -> Option<Message> {
        self.outbox.pop_front()
    }

    pub(super) fn is_settled(&self) -> bool {
        matches!(self.state, State::Agreed(_))
    }

    /// Whether any of `features` is agreed.
    pub(super) fn has(&self, features: u64) -> bool {
        matches!(self.state, State::Agreed(bits) if bits & features != 0)
    }
}

/// What a client sends to learn the server's extensions.
pub(super) fn question() -> Message {
    Message::GetServerFeature(Features {
        select: EXTENSIONS,
        bits: 0,
    })
}
