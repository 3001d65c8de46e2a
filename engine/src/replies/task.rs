//! What a job is: where it must go, and what it may share a link with.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use crate::driver::NodeId;

/// What a job is, which never changes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Task {
    pub(crate) target: Target,
    pub(crate) kind: Kind,
    /// Its key, if it has just one.
    pub(crate) sole_key: Option<KeyHash>,
    /// It would hold up or endanger a lane.
    pub(crate) needs_lease: bool,
    /// It has a script, which could run away. It keeps off the main lanes, so that they stay free
    /// to carry the command that kills it.
    pub(crate) has_script: bool,
    /// It may write, so a later `WAIT` must cover it.
    pub(crate) may_write: bool,
    /// `--read-from` lets a replica serve it.
    pub(crate) may_use_replica: bool,
    /// The client has said `CLIENT CACHING yes` or `no` of it, which its node must hear just before it.
    pub(crate) caching: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    Slot(u16),
    #[default]
    Home,
    /// The home node, which may redirect it.
    Unknown,
    Node(NodeId),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Plain,
    Script,
    /// One node's part of `SCRIPT FLUSH`.
    ScriptFlush,
    /// `CLIENT CACHING`, which goes to the home node merely to be judged.
    Caching,
    Blocking,
    Watch,
    /// An empty transaction, which shows whether the user may run one.
    MultiCheck,
    /// A whole transaction of this many commands. A watched one must go where its keys are watched.
    Exec {
        commands: u32,
        is_watched: bool,
    },
}

/// Stands for a key, so that two can be compared without keeping either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct KeyHash(u64);

impl KeyHash {
    pub(crate) fn of(key: &[u8]) -> Self {
        Self(FxBuildHasher.hash_one(key))
    }
}

impl Task {
    /// A task for the home node.
    pub(crate) fn of(kind: Kind) -> Self {
        Self {
            kind,
            ..Self::default()
        }
    }
    /// Whether it is one command that any lane can take.
    pub(crate) fn is_ordinary(&self) -> bool {
        matches!(self.kind, Kind::Plain | Kind::Script)
            && !self.needs_lease
            && self.caching.is_none()
    }

    /// Whether no later request may become a job until it has been answered.
    pub(crate) fn is_alone(&self) -> bool {
        self.needs_lease
            || self.kind == Kind::MultiCheck
            || matches!(self.target, Target::Unknown | Target::Node(_))
    }

    /// Jobs with the same pipeline key can be in flight together, since a node turns them all away
    /// or none.
    #[inline]
    pub(crate) fn pipeline_key(&self) -> Option<KeyHash> {
        match self.target {
            _ if self.needs_lease => None,
            Target::Home => Some(KeyHash(0)),
            _ => self.sole_key,
        }
    }
}
