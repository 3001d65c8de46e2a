//! `CLIENT SETNAME`, `GETNAME` and `SETINFO`.
//!
//! The proxy holds a client's labels, and puts them on any link that is the client's own. The
//! commands are still sent, so that the server judges them.

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::{Arguments, encode_bulk};

use crate::binding::{Binding, Traffic};
use crate::context::Context;
use crate::driver::LinkId;
use crate::io::{Outcome, Step, Stop};
use crate::links::{Label, MAX_LABEL, Taker};
use crate::replies::Note;

pub(super) fn dispatch(
    behaviour: Behaviour,
    request: &[u8],
    binding: &mut Binding,
    cx: &mut Context,
) -> Outcome {
    let mut arguments = Arguments::new(request).skip(2);
    let note = match (behaviour, [(); 3].map(|()| arguments.next())) {
        _ if request.len() > MAX_LABEL => return Ok(Step::Pin),
        (Behaviour::GetName, _) => Some(Note::GetName),
        (Behaviour::SetName, [Some(name), None, _]) => Some(Note::Label(Label::Name, name.into())),
        (Behaviour::SetInfo, [Some(what), Some(value), None]) => {
            match &*what.to_ascii_lowercase() {
                b"lib-name" => Some(Note::Label(Label::Library, value.into())),
                b"lib-ver" => Some(Note::Label(Label::Version, value.into())),
                _ => return Ok(Step::Pin),
            }
        }
        // The request is malformed, and every server refuses it, so it changes no label.
        _ => None,
    };
    let name = match &note {
        Some(Note::Label(Label::Name, name)) => Some(name),
        _ => None,
    };
    // A named client gets a lease if one can be had, so that `CLIENT LIST` shows its name.
    // Otherwise only the proxy knows the name.
    if name.is_some_and(|name| !name.is_empty())
        && binding.own_feeds().links().is_empty()
        && cx.links.may_keep(&cx.io)
        && !cx.server.has_scarce_links()
    {
        match binding.lease(cx.io.topology.home(), cx) {
            Ok(_) => binding.keep_lease(cx),
            Err(Stop::Refused(_)) => {}
            Err(wait) => return Err(wait),
        }
    }
    let link = binding.ordinary_link(Traffic::default(), cx)?;
    let renames_lane = name.is_some() && binding.current_lease().is_none();
    binding.send(link, request, note, cx);
    if renames_lane {
        restore_name(link, cx);
    }
    Ok(Step::Done)
}

/// Gives a lane its own name back, right behind a request that changes it.
pub(super) fn restore_name(link: LinkId, cx: &mut Context) {
    let request = Label::Name.command(cx.io.settings.name.as_bytes());
    cx.links[link].send(&request, Taker::Nobody, &mut cx.io);
}

/// The reply to `CLIENT GETNAME`.
pub(super) fn own_name(binding: &Binding) -> Vec<u8> {
    let mut reply = Vec::new();
    match binding.name() {
        [] if binding.session().identity().is_resp3 => reply.extend(b"_\r\n"),
        [] => reply.extend(b"$-1\r\n"),
        name => encode_bulk(name, &mut reply),
    }
    reply
}
