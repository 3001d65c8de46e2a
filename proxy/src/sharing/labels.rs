//! A client's name and library, which the proxy holds and puts on any link of the client's own.

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::Arguments;

use super::Sharing;
use super::client::Head;
use super::dispatch::{Delay, Step};
use super::identity::command;
use super::link::{Purpose, Setup};

/// The longest label that is held. A client with a longer one is pinned.
pub(super) const MAX_LABEL: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Label {
    Name,
    Library,
    Version,
}

/// To the server, an empty label is none.
#[derive(Clone, Debug, Default)]
pub(super) struct Labels(Option<Box<[Vec<u8>; 3]>>);

impl Label {
    pub(super) fn command(self, value: &[u8]) -> Vec<u8> {
        match self {
            Self::Name => command(&[b"CLIENT", b"SETNAME", value]),
            Self::Library => command(&[b"CLIENT", b"SETINFO", b"LIB-NAME", value]),
            Self::Version => command(&[b"CLIENT", b"SETINFO", b"LIB-VER", value]),
        }
    }
}

impl Labels {
    pub(super) fn get(&self, label: Label) -> &[u8] {
        self.0
            .as_ref()
            .map_or(&[], |values| &values[label as usize])
    }

    pub(super) fn set(&mut self, label: Label, value: Vec<u8>) {
        if self.get(label) != value {
            self.0.get_or_insert_default()[label as usize] = value;
        }
    }
}

impl Sharing {
    /// The command is sent like any other, so that the server judges it.
    pub(super) fn dispatch_label(
        &mut self,
        key: usize,
        behaviour: Behaviour,
        request: &[u8],
    ) -> Result<Step, Delay> {
        let mut arguments = Arguments::new(request).skip(2);
        let is = |word: &[u8], expected: &str| word.eq_ignore_ascii_case(expected.as_bytes());
        let (label, value) = match (behaviour, [(); 3].map(|()| arguments.next())) {
            (Behaviour::GetName, _) => {
                let link = self.choose_link(key, 0, Behaviour::Read)?;
                self.send(key, link, request, Purpose::GetName);
                return Ok(Step::Done);
            }
            _ if request.len() > MAX_LABEL => return Ok(self.prepare_pin(key)),
            (Behaviour::SetName, [Some(name), None, _]) => (Label::Name, name),
            (Behaviour::SetInfo, [Some(what), Some(value), None]) if is(what, "lib-name") => {
                (Label::Library, value)
            }
            (Behaviour::SetInfo, [Some(what), Some(value), None]) if is(what, "lib-ver") => {
                (Label::Version, value)
            }
            _ => return self.forward(key, Behaviour::Read, request),
        };
        // A link of its own is a courtesy. If none can be had, the name is only held here.
        let was_refused = matches!(self.clients[key].head, Head::Refused(_));
        if label == Label::Name && !value.is_empty() && !was_refused && self.may_keep_link() {
            match self.lease(key) {
                Ok(_) => self.keep_lease(key),
                Err(Delay::Later) => return Err(Delay::Later),
                Err(Delay::Refused(_)) => {}
            }
        }
        let link = self.choose_link(key, 0, Behaviour::Read)?;
        self.send(
            key,
            link,
            request,
            Purpose::Label(Box::new((label, value.into()))),
        );
        if label == Label::Name && self.clients[key].lease.is_none() {
            self.restore_name(link);
        }
        Ok(Step::Done)
    }

    /// Notes a label that the server has accepted on `link`.
    pub(super) fn handle_label(&mut self, key: usize, link: usize, label: Label, value: Vec<u8>) {
        if self.clients[key].lease.is_some() {
            self.links[link].labels.set(label, value.clone());
        }
        self.clients[key].labels.set(label, value);
    }

    /// Gives a lane its own name back, right behind a request that changes it.
    pub(super) fn restore_name(&mut self, link: usize) {
        self.send_own(
            link,
            &Label::Name.command(self.name.as_bytes()),
            Purpose::Discard,
        );
    }

    /// Gives a client's labels to its lease.
    pub(super) fn replay_labels(&mut self, key: usize, link: usize) {
        for label in [Label::Name, Label::Library, Label::Version] {
            let value = self.clients[key].labels.get(label);
            if value != self.links[link].labels.get(label) {
                self.relabel(link, label, value.to_vec());
            }
        }
    }

    pub(super) fn relabel(&mut self, link: usize, label: Label, value: Vec<u8>) {
        self.set_up(link, &label.command(&value), Setup::Label);
        self.links[link].labels.set(label, value);
    }
}
