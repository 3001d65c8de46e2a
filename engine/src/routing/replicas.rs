//! Which requests may go to a replica, and to which.

use rdmux_protocol::command::{Behaviour, Command};

use crate::driver::{ClientId, NodeId, ReadFrom};
use crate::io::{Io, Refusal};
use crate::resp::is_named;

/// Read-only commands that stay on the primary. A cursor is good on one server only, and the others set or
/// read how recently a key was used, which only the primary acts on.
const FOR_PRIMARY: [&str; 7] = [
    "hscan",
    "sscan",
    "zscan",
    "clusterscan",
    "touch",
    "object",
    "memory",
];

/// Whether a request that is outside a transaction may go to a replica.
pub(crate) fn may_serve(command: &Command, behaviour: Behaviour, request: &[u8]) -> bool {
    matches!(behaviour, Behaviour::Read | Behaviour::Script)
        && command.is_read_only()
        && !command.has_hidden_keys()
        && command.keys(request).next().is_some()
        && !is_named(request, &FOR_PRIMARY)
}

/// The replica that one client reads from, for each primary. It keeps to one while that is fit, so that its
/// reads do not go back in time.
#[derive(Debug, Default)]
pub(crate) struct Readers(Vec<(NodeId, NodeId)>);

impl Readers {
    fn choose(&mut self, primary: NodeId, fit: &[NodeId], client: ClientId) -> NodeId {
        match self.0.iter().find(|(of, _)| *of == primary) {
            Some(&(_, replica)) if fit.contains(&replica) => replica,
            _ => {
                let replica = fit[client.index() % fit.len()];
                self.0.retain(|(of, _)| *of != primary);
                self.0.push((primary, replica));
                replica
            }
        }
    }
}

/// The node for a request that a replica may serve. `behind` is the node of an unanswered request that it must
/// follow.
pub(crate) fn choose(
    primary: NodeId,
    client: ClientId,
    readers: &mut Readers,
    behind: Option<NodeId>,
    io: &Io,
) -> Result<NodeId, Refusal> {
    let (replicas, is_strict) = (
        io.topology.readers(primary),
        io.settings.read_from == ReadFrom::Replica,
    );
    match replicas {
        _ if !is_strict && behind == Some(primary) => Ok(primary),
        [] if !is_strict => Ok(primary),
        [] => {
            let address = io.topology.node(primary).map_or("", |it| &it.address);
            let error = format!(
                "ERR rdmux has no replica of {address} that is fit to read from. With --read-from \
                 prefer-replica, the primary would answer"
            );
            Err(Refusal::NoLink(error.into()))
        }
        _ => Ok(readers.choose(primary, replicas, client)),
    }
}

/// Whether a replica's reply says that it cannot serve reads for now.
pub(crate) fn is_unfit(reply: &[u8]) -> bool {
    reply.starts_with(b"-LOADING") || reply.starts_with(b"-MASTERDOWN")
}
