//! The little that the engines of one process share. An ordinary request takes no lock for it.

pub(crate) mod directory;
pub(crate) mod joins;
pub(crate) mod scripts;
pub(crate) mod unreported;

/// What the engines of one process share. Clones refer to the same.
#[derive(Clone, Debug, Default)]
pub struct Commons {
    pub(crate) scripts: scripts::Scripts,
    pub(crate) directory: directory::Directory,
    pub(crate) joins: joins::Joins,
    pub(crate) unreported: unreported::Unreported,
}

impl Commons {
    /// The scripts that clients may call by name, once for each login that has sent them.
    pub fn sent_scripts(&self) -> Vec<scripts::SentScript> {
        self.scripts.sent()
    }
}
