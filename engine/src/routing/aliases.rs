//! The ids that `HELLO` gives to clients that share links.
//!
//! A shared link's own id would name all of its clients, and none of them once it is pinned elsewhere. So
//! each client is told an *alias*, a number that no server gives out. When a request names an alias, as
//! `CLIENT TRACKING ON REDIRECT` does, the client that has it is pinned, and the request is sent with the
//! id of that client's link.

use std::collections::HashMap;
use std::ops::Range;

use rdmux_protocol::resp::{Arguments, parse_integer};

use crate::driver::ClientId;
use crate::io::Io;
use crate::resp::{command, hello_field, is_any_of, is_named};

/// JavaScript's numbers hold these exactly. They are drawn at random, so that two engines' differ.
const ALIASES: Range<i64> = 1 << 52..1 << 53;

#[derive(Debug, Default)]
pub(crate) struct Aliases {
    by_client: HashMap<ClientId, i64>,
    owners: HashMap<i64, Owner>,
    /// For each client that must be pinned, those whose requests wait for that.
    callers: HashMap<ClientId, Vec<ClientId>>,
}

#[derive(Clone, Copy, Debug)]
enum Owner {
    Sharing(ClientId),
    Pinned {
        link_id: i64,
        /// A request has been sent with that id.
        is_named: bool,
    },
}

/// What to send for a request.
#[derive(Debug)]
pub(crate) enum Translation {
    Unchanged,
    Changed(Vec<u8>),
    /// The caller will be woken when the clients that it names have been pinned.
    Pending,
}

impl Aliases {
    pub(crate) fn is_empty(&self) -> bool {
        self.by_client.is_empty()
    }

    /// A reply to `HELLO`, with the client's alias in place of the link's id.
    pub(crate) fn rewrite_hello(&mut self, client: ClientId, hello: &[u8], io: &mut Io) -> Vec<u8> {
        let Some(id) = hello_field(hello, b"id") else {
            return hello.into();
        };
        let alias = *(self.by_client.entry(client)).or_insert_with(|| io.rng.i64(ALIASES));
        self.owners.insert(alias, Owner::Sharing(client));
        let start = id.as_ptr().addr() - hello.as_ptr().addr();
        [
            &hello[..start],
            alias.to_string().as_bytes(),
            &hello[start + id.len()..],
        ]
        .concat()
    }

    pub(crate) fn is_named_in(&self, request: &[u8]) -> bool {
        let is_alias = |word| parse_integer(word).is_some_and(|it| self.owners.contains_key(&it));
        takes_ids(request) && Arguments::new(request).any(is_alias)
    }

    /// Whether the server has been given the id of this client's link. It may still hold that, as the target of a
    /// `REDIRECT`, so the link must not pass to another client.
    pub(crate) fn has_been_named(&self, client: ClientId) -> bool {
        let owner = self.by_client.get(&client).map(|alias| self.owners[alias]);
        matches!(owner, Some(Owner::Pinned { is_named: true, .. }))
    }

    pub(crate) fn translate(
        &mut self,
        request: &[u8],
        caller: ClientId,
        io: &mut Io,
    ) -> Translation {
        if !self.is_named_in(request) {
            return Translation::Unchanged;
        }
        let mut words = Vec::new();
        for word in Arguments::new(request) {
            let owner = parse_integer(word).and_then(|alias| self.owners.get_mut(&alias));
            words.push(match owner {
                None => word.into(),
                Some(Owner::Pinned { link_id, is_named }) => {
                    *is_named = true;
                    link_id.to_string().into_bytes()
                }
                Some(&mut Owner::Sharing(owner)) => {
                    let callers = self.callers.entry(owner).or_default();
                    if !callers.contains(&caller) {
                        callers.push(caller);
                        io.woken.push(owner);
                    }
                    return Translation::Pending;
                }
            });
        }
        Translation::Changed(command(
            &words.iter().map(Vec::as_slice).collect::<Vec<_>>(),
        ))
    }

    /// Whether a request waits for this client to be pinned.
    pub(crate) fn is_wanted(&self, client: ClientId) -> bool {
        !self.callers.is_empty() && self.callers.contains_key(&client)
    }

    /// Takes the id of the link that a client has been pinned to. With none, the client has gone or cannot
    /// be pinned, and the server will say that it knows no client of that number.
    pub(crate) fn resolve(&mut self, client: ClientId, id: Option<i64>, io: &mut Io) {
        match (self.by_client.get(&client), id) {
            (None, _) => return,
            (Some(&alias), Some(link_id)) => {
                let is_named = false;
                self.owners
                    .insert(alias, Owner::Pinned { link_id, is_named });
            }
            (Some(alias), None) => {
                self.owners.remove(alias);
                self.by_client.remove(&client);
            }
        }
        let callers = self.callers.remove(&client).unwrap_or_default();
        callers.into_iter().for_each(|caller| io.woken.push(caller));
    }
}

fn takes_ids(request: &[u8]) -> bool {
    let is_subcommand = |word| is_any_of(word, &["tracking", "unblock", "kill", "list"]);
    is_named(request, &["client"]) && Arguments::new(request).nth(1).is_some_and(is_subcommand)
}
