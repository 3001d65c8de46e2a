//! Telling whether two links reach the same server process.
//!
//! An address may come to lead to another server while links to the old one still work. So each new link
//! asks up to two questions before a client may use it, and the answers are its *signature*:
//!
//! - `INFO server` gives the `run_id`, which differs for each start of each server. It settles the matter.
//! - Many users may not run `INFO`. `CLIENT INFO` gives the address at which the server was reached, which tells
//!   the servers behind a load balancer or a name apart. A successor at the very same address shows by the link's
//!   client id, which on one server only ever grows.
//!
//! A user who may ask neither is *blind*. Its clients keep to one link each.

use std::sync::Arc;

use crate::driver::Time;
use crate::resp::{info_field, is_error};

/// The questions that make up a signature, in the order in which they are asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub(crate) enum Question {
    RunId,
    Place,
}

impl Question {
    pub(crate) const ALL: [Self; 2] = [Self::RunId, Self::Place];

    pub(crate) fn words(self) -> [&'static [u8]; 2] {
        match self {
            Self::RunId => [b"INFO", b"server"],
            Self::Place => [b"CLIENT", b"INFO"],
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Signature {
    /// The address that rdmux dialled. Places compare only on one route, since a server may have several.
    route: String,
    run_id: Option<Vec<u8>>,
    place: Option<Vec<u8>>,
}

impl Signature {
    pub(crate) fn on(route: String) -> Self {
        Self {
            route,
            ..Self::default()
        }
    }

    /// Takes the reply to a question. Returns whether it held the answer.
    pub(crate) fn learn(&mut self, question: Question, reply: &[u8]) -> bool {
        let mut fields = reply.split(u8::is_ascii_whitespace);
        let (known, answer) = match question {
            Question::RunId => (&mut self.run_id, info_field(reply, "run_id")),
            Question::Place => (
                &mut self.place,
                fields.find_map(|it| it.strip_prefix(b"laddr=")),
            ),
        };
        *known = answer.filter(|_| !is_error(reply)).map(Into::into);
        known.is_some()
    }

    /// Whether it would still tell its server from another on a different route.
    pub(crate) fn has_run_id(&self) -> bool {
        self.run_id.is_some()
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.run_id.is_none() && self.place.is_none()
    }

    /// Whether the two would show it if their servers differed.
    pub(crate) fn is_comparable(&self, other: &Self) -> bool {
        self.run_id.is_some() && other.run_id.is_some()
            || self.place.is_some() && other.place.is_some() && self.route == other.route
    }

    fn contradicts(&self, other: &Self) -> bool {
        match (&self.run_id, &other.run_id, &self.place, &other.place) {
            (Some(ours), Some(theirs), ..) => ours != theirs,
            (_, _, Some(ours), Some(theirs)) => self.route == other.route && ours != theirs,
            _ => false,
        }
    }
}

/// The signatures of the server that is in use. Links and clients refer to these, and are compared by that reference.
#[derive(Debug, Default)]
pub(crate) struct Signatures(Vec<Entry>);

#[derive(Debug)]
struct Entry {
    signature: Arc<Signature>,
    /// The highest client id of a link with this signature, and when that was learned.
    newest: Option<(i64, Time)>,
}

impl Signatures {
    /// Gives a signature the place of its server, if another link on its route has learned that. Returns whether it has.
    pub(crate) fn complete(&self, new: &mut Signature) -> bool {
        let is_same = |it: &&Signature| {
            new.has_run_id() && (&it.run_id, &it.route) == (&new.run_id, &new.route)
        };
        let known = self.0.iter().map(|it| &*it.signature).filter(is_same);
        new.place = known.filter_map(|it| it.place.clone()).next();
        new.place.is_some()
    }

    /// Takes the signature of a link that has just been set up. `birth` is its client id and a time before it
    /// connected, if it is a new connection. Returns the signature for the link to keep, and those of a server
    /// that the address no longer leads to.
    pub(crate) fn admit(
        &mut self,
        new: Signature,
        birth: Option<(i64, Time)>,
        now: Time,
    ) -> (Arc<Signature>, Vec<Arc<Signature>>) {
        // A fall below the ids of links that have all gone says nothing against those that come now.
        for entry in self
            .0
            .iter_mut()
            .filter(|it| Arc::strong_count(&it.signature) == 1)
        {
            entry.newest = None;
        }
        let is_outdated = |entry: &mut Entry| {
            let has_id_fallen = (birth.zip(entry.newest))
                .is_some_and(|((id, opened_at), (highest, at))| at < opened_at && id <= highest);
            let is_settled = new.has_run_id() && entry.signature.has_run_id();
            new.contradicts(&entry.signature) || has_id_fallen && !is_settled
        };
        let outdated = self.0.extract_if(.., is_outdated);
        let outdated = outdated.map(|it| it.signature).collect();
        let place = self.0.iter().position(|it| *it.signature == new);
        let place = place.unwrap_or_else(|| {
            let (signature, newest) = (Arc::new(new), None);
            self.0.push(Entry { signature, newest });
            self.0.len() - 1
        });
        let entry = &mut self.0[place];
        entry.newest = entry.newest.max(birth.map(|(id, _)| (id, now)));
        (Arc::clone(&entry.signature), outdated)
    }
}
