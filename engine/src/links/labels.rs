//! A connection's *labels*: the name and the library that `CLIENT LIST` shows for it.

use crate::resp::command;

/// The longest label that the proxy holds. A client with a longer one is pinned.
pub(crate) const MAX_LABEL: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Label {
    Name,
    Library,
    Version,
}

impl Label {
    pub(crate) const ALL: [Self; 3] = [Self::Name, Self::Library, Self::Version];

    pub(crate) fn command(self, value: &[u8]) -> Vec<u8> {
        match self {
            Self::Name => command(&[b"CLIENT", b"SETNAME", value]),
            Self::Library => command(&[b"CLIENT", b"SETINFO", b"LIB-NAME", value]),
            Self::Version => command(&[b"CLIENT", b"SETINFO", b"LIB-VER", value]),
        }
    }
}

/// To the server, an empty label is the same as none.
#[derive(Clone, Debug, Default)]
pub(crate) struct Labels(Option<Box<[Vec<u8>; 3]>>);

impl Labels {
    pub(crate) fn get(&self, label: Label) -> &[u8] {
        (self.0.as_ref()).map_or(&[], |values| &values[label as usize])
    }

    pub(crate) fn set(&mut self, label: Label, value: &[u8]) {
        if self.get(label) != value {
            self.0.get_or_insert_default()[label as usize] = value.into();
        }
    }
}
