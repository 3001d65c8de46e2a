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
