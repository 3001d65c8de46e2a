//! Which clients a fault excuses, and for how long.
//!
//! A fault is a *trouble* until its node has recovered, the engine has let go of the links that it struck, and the
//! engine's own waits have run out. It *touches* the clients in its scope that are connected in that time. Only
//! those may be refused or closed, and only until a request that they have sent later is answered.

use std::time::Duration;

use rdmux_engine::{LinkId, Time};

/// The engine's back-off and `--connect-timeout`, and the driver's delay in asking a cluster.
const AFTERMATH: Duration = Duration::from_secs(5);

/// A client that rests for this long outlasts most troubles.
pub(crate) const REST: Duration = Duration::from_secs(12);

/// The clients that a fault could touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Everyone,
    /// Those that may use this user's links.
    User(usize),
    /// The one of this number.
    Client(usize),
}

#[derive(Debug, Default)]
pub(crate) struct Troubles(Vec<Trouble>);

#[derive(Debug)]
struct Trouble {
    scope: Scope,
    links: Vec<LinkId>,
    until: Time,
}

impl Troubles {
    pub(crate) fn add(&mut self, scope: Scope, links: Vec<LinkId>, until: Time) {
        self.0.push(Trouble {
            scope,
            links,
            until,
        });
    }

    /// Ends those that have passed. None passes while `is_unsettled`, as when a slot is on the move.
    pub(crate) fn review(
        &mut self,
        now: Time,
        is_unsettled: bool,
        is_open: impl Fn(LinkId) -> bool,
    ) {
        self.0.retain_mut(|trouble| {
            if is_unsettled || !trouble.links.is_empty() {
                trouble.until = trouble.until.max(now);
            }
            trouble.links.retain(|&it| is_open(it));
            now < trouble.until + AFTERMATH
        });
    }

    pub(crate) fn scopes(&self) -> impl Iterator<Item = Scope> {
        self.0.iter().map(|it| it.scope)
    }
}
