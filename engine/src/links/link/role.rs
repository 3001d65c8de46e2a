//! What a link is used for.

use crate::driver::{ClientId, PoolId};

/// What a link is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// The clients of a pool share it.
    Lane(PoolId, Lane),
    /// It was a lane or a spare, and has been taken out of its pool, as when its route is left. It
    /// takes no more requests.
    Retired,
    /// One client has it for now. A *kept* lease outlasts its use, so that the server lists the
    /// client under its name.
    Lease {
        pool: PoolId,
        client: ClientId,
        is_kept: bool,
    },
    /// Its lease has ended, and it waits for the next.
    Spare(PoolId),
    /// It carries subscriptions: those of the client that owns it, or with no owner those of any client of its
    /// login. Its pushes are read, and so is what it says when it owes no reply.
    Feed(PoolId, Option<ClientId>),
    /// One client's bytes pass over it unchanged: those of a pinned client, or of any in dedicated mode.
    Relay(ClientId),
    /// Logins are checked on it.
    Checker,
}

impl Role {
    pub(super) fn lessee(self) -> Option<ClientId> {
        match self {
            Self::Lease { client, .. } => Some(client),
            _ => None,
        }
    }

    /// The one client that has it to itself.
    pub(crate) fn owner(self) -> Option<ClientId> {
        match self {
            Self::Lease { client, .. } | Self::Feed(_, Some(client)) | Self::Relay(client) => {
                Some(client)
            }
            _ => None,
        }
    }

    pub(crate) fn pool(self) -> Option<PoolId> {
        match self {
            Self::Lane(pool, _)
            | Self::Lease { pool, .. }
            | Self::Spare(pool)
            | Self::Feed(pool, _) => Some(pool),
            Self::Retired | Self::Relay(_) | Self::Checker => None,
        }
    }
}

/// One of a pool's shared links to one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    /// For scripts, so that a runaway one does not hold up a main lane. It also takes ordinary
    /// requests while a main lane has stalled.
    Script,
    /// For clients that move large values.
    Bulk,
    /// For the [cache](crate::cache) alone.
    Cache,
    Main(u16),
}
