//! Every link, and how many count against each limit.

use super::{Link, Role};
use crate::driver::{Arena, LinkId, LinkKind};

#[derive(Debug, Default)]
pub(super) struct Table {
    links: Arena<LinkId, Link>,
    shared: usize,
    side: usize,
    kept: usize,
}

impl Table {
    pub(super) fn insert_with(&mut self, make: impl FnOnce(LinkId) -> Link) -> &Link {
        let id = self.links.insert_with(make);
        self.count(id, 1);
        &self.links[id]
    }

    pub(super) fn remove(&mut self, id: LinkId) -> Option<Link> {
        self.get(id)?;
        self.count(id, -1);
        self.links.remove(id)
    }

    pub(super) fn set_role(&mut self, id: LinkId, role: Role) -> &Link {
        self.count(id, -1);
        self.links[id].set_role(role);
        self.count(id, 1);
        &self.links[id]
    }

    /// The checker is not counted, so that logins work however many leases there are.
    fn count(&mut self, id: LinkId, change: isize) {
        let (link, add) = (&self.links[id], |count: &mut usize| {
            *count = count.wrapping_add_signed(change)
        });
        match link.role() {
            _ if matches!(link.kind(), LinkKind::Dedicated | LinkKind::Checker) => {}
            Role::Lane(..) | Role::Retired => add(&mut self.shared),
            Role::Lease { is_kept: true, .. } => {
                add(&mut self.side);
                add(&mut self.kept);
            }
            _ => add(&mut self.side),
        }
    }

    /// How many count against `--max-shared-links`.
    pub(super) fn shared(&self) -> usize {
        self.shared
    }

    /// How many count against `--max-side-links`.
    pub(super) fn side(&self) -> usize {
        self.side
    }

    /// How many count against `--named-links`.
    pub(super) fn kept(&self) -> usize {
        self.kept
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Link> {
        self.links.values()
    }

    pub(super) fn get(&self, id: LinkId) -> Option<&Link> {
        self.links.get(id)
    }

    pub(super) fn get_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        self.links.get_mut(id)
    }
}
