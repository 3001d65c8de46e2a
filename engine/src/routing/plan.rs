//! Deciding what to do with a request. Nothing here has any effect.

use rdmux_protocol::command::{Behaviour, Command, Merge, Routing};
use rdmux_protocol::resp::{Arguments, parse_integer};
use rdmux_protocol::session::{Change, INVALIDATIONS, Session};

use crate::driver::{SLOTS, Topology, slot_of};
use crate::resp::{is_any_of, is_named};

pub(crate) const NEEDS_PIN: &str = "it needs one connection to one server";

/// What a plan depends on, besides the request and the topology.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Situation<'a> {
    /// As of the replies that have come.
    pub(crate) session: &'a Session,
    /// The client has logged in, or needs no login.
    pub(crate) is_authenticated: bool,
    pub(crate) has_lease: bool,
    /// Earlier requests, other than subscriptions, have yet to be answered, so the session may be
    /// about to change.
    pub(crate) awaits_replies: bool,
    /// It has a subscription on a feed.
    pub(crate) is_subscribed: bool,
    pub(crate) shares_subscriptions: bool,
    /// `--read-from` lets a replica serve the request.
    pub(crate) may_use_replica: bool,
    /// The proxy follows a primary through Sentinel.
    pub(crate) has_sentinel: bool,
    /// A write would be paused, and can wait on a lease instead of in front of others' reads.
    pub(crate) is_paused: bool,
    /// The request is too large for a lane.
    pub(crate) is_large: bool,
    /// The client is remote, and the server may keep the request for local ones.
    pub(crate) is_restricted: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action<'a> {
    /// Send it on a lane, or on the client's lease if that must be used.
    Share,
    /// Send it on a lane to a replica, or else share it.
    Read,
    /// Answer as a sentinel.
    Sentinel,
    /// Send it on a lease.
    Lease,
    /// It is `MULTI`: share it if the rest of the transaction has arrived, and otherwise lease.
    Transact,
    /// Send it on a lease in pieces, as they arrive.
    Stream,
    /// Send it, and all after it, on a link that the client keeps.
    Pin,
    /// Decide when the replies to earlier requests have come.
    Defer,
    /// Ask the server what the command does.
    Describe,
    /// It reads or sets one of the client's labels.
    Label,
    /// It changes the client's identity, or the client is not authenticated.
    LogIn,
    /// It is `WAIT` or `WAITAOF`, and needs a barrier.
    Wait,
    /// Send it on a lease in database 0, since a server that is running a script refuses `SELECT`.
    Urgent,
    /// Close the client.
    Close,
    /// It subscribes or unsubscribes on a feed, or comes from a RESP2 subscriber.
    Feed,
    /// Give it to the client's router.
    Cluster(ClusterAction<'a>),
    /// A cluster cannot run it, for this reason.
    Refuse(&'static str),
}

/// What a client's router does with a request in a cluster.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ClusterAction<'a> {
    /// Make jobs of it, which replicas may serve if the flag says so.
    Jobs(Placement<'a>, bool),
    /// It begins, belongs to or ends a transaction.
    Transaction(Placement<'a>),
    /// It is `WAIT` or `WAITAOF`.
    Wait,
    Client(ClientCommand),
}

/// The subcommands of `CLIENT` that name connections or give them state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ClientCommand {
    /// `ID` or `INFO`.
    Identify,
    /// `NO-EVICT` or `NO-TOUCH`.
    SetMode,
    Tracking,
    /// `GETREDIR` or `TRACKINGINFO`.
    DescribeTracking,
    Caching,
    /// `CAPA`, which says what redirects the client can follow. It is sent none.
    Capability,
    List,
    Kill,
    Unblock,
}

impl ClientCommand {
    fn of(request: &[u8]) -> Option<Self> {
        let word = Arguments::new(request)
            .nth(1)
            .filter(|_| is_named(request, &["client"]))?;
        Some(match &*word.to_ascii_lowercase() {
            b"id" | b"info" => Self::Identify,
            b"no-evict" | b"no-touch" => Self::SetMode,
            b"tracking" => Self::Tracking,
            b"getredir" | b"trackinginfo" => Self::DescribeTracking,
            b"caching" => Self::Caching,
            b"capa" => Self::Capability,
            b"list" => Self::List,
            b"kill" => Self::Kill,
            b"unblock" => Self::Unblock,
            _ => return None,
        })
    }
}

/// Which nodes of a cluster a request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement<'a> {
    /// The key is given if there is no other.
    Slot(u16, Option<&'a [u8]>),
    /// Any node will do.
    Home,
    /// A node will say where it belongs.
    Unknown,
    /// Its keys are in several slots, and it cannot be split.
    CrossSlot,
    /// Its keys are in several slots, and this many arguments apart.
    Split(usize, Merge),
    Primaries(Merge),
    AllNodes(Merge),
    Scan,
    /// The proxy answers, as the only node.
    Facade,
    /// It is about one node, and the proxy cannot know which.
    OneNode,
}

impl Placement<'_> {
    pub(crate) fn is_one_node(self) -> bool {
        matches!(
            self,
            Self::Slot(..) | Self::Home | Self::Unknown | Self::OneNode
        )
    }
}

/// `behaviour` is the command's, as the operator and the server have amended it.
#[inline]
pub(crate) fn plan<'a>(
    situation: Situation<'_>,
    command: &Command,
    behaviour: Behaviour,
    request: &'a [u8],
    topology: &Topology,
) -> Action<'a> {
    use Behaviour::*;
    match behaviour {
        Quit | Http if !situation.awaits_replies => Action::Close,
        // A sentinel has its own login, which is often none.
        Unknown | Pin
            if situation.has_sentinel
                && is_named(request, &["sentinel"])
                && !situation.is_large =>
        {
            match situation.awaits_replies && situation.has_lease {
                true => Action::Defer,
                false if situation.session.is_in_multi() => Action::Pin,
                false => Action::Sentinel,
            }
        }
        _ if !situation.is_authenticated => Action::LogIn,
        _ if topology.is_cluster() => {
            plan_for_cluster(situation, command, behaviour, request, topology)
        }
        // A relay's guard judges it.
        _ if situation.is_restricted => Action::Pin,
        _ if is_for_feed(situation, behaviour, request, || {
            may_share_feed(situation, request)
        }) =>
        {
            situation.when_idle(Action::Feed)
        }
        _ if situation.is_large => match behaviour {
            _ if situation.awaits_replies => Action::Defer,
            Read | Write | Script | Block | Apart | Watch => Action::Stream,
            Unknown => Action::Describe,
            _ => Action::Pin,
        },
        Write | Script | Multi if situation.is_paused => Action::Lease,
        Read if situation.may_use_replica => Action::Read,
        Read | Write | Script => Action::Share,
        Exec | Discard | Unwatch if !situation.has_lease => Action::Share,
        Multi if !situation.has_lease => Action::Transact,
        Block | Apart | Pause | Unpause | Multi | Exec | Discard | Watch | Unwatch => Action::Lease,
        SetName | GetName | SetInfo if !situation.has_lease => Action::Label,
        _ if situation.awaits_replies => Action::Defer,
        Wait | WaitAof => Action::Wait,
        Urgent => Action::Urgent,
        _ => plan_for_connection(situation, behaviour),
    }
}

impl Situation<'_> {
    fn when_idle(self, action: Action<'_>) -> Action<'_> {
        match self.awaits_replies {
            true => Action::Defer,
            false => action,
        }
    }
}

/// `may_subscribe` says whether a subscription goes on a feed, and not on a pin.
#[inline]
fn is_for_feed(
    situation: Situation<'_>,
    behaviour: Behaviour,
    request: &[u8],
    may_subscribe: impl FnOnce() -> bool,
) -> bool {
    use Behaviour::*;
    match behaviour {
        _ if behaviour != Pin && !situation.is_subscribed => false,
        Quit | Http | Reset => false,
        _ if situation.session.is_in_multi() => false,
        _ if situation.is_subscribed && !situation.session.identity().is_resp3 => true,
        _ => matches!(Change::of(request), Some(Change::Subscription(_))) && may_subscribe(),
    }
}

/// With one server, only a pinned client can be the target of `CLIENT TRACKING ... REDIRECT`.
fn may_share_feed(situation: Situation<'_>, request: &[u8]) -> bool {
    let is_shareable = || !Arguments::new(request).any(|it| it == INVALIDATIONS);
    !situation.is_large
        && (situation.is_subscribed || situation.shares_subscriptions && is_shareable())
}

/// For a request that concerns its connection, when all the replies before it have come.
fn plan_for_connection(situation: Situation<'_>, behaviour: Behaviour) -> Action<'static> {
    use Behaviour::*;
    match behaviour {
        Unknown | UnknownClient => Action::Describe,
        _ if situation.is_large => Action::Pin,
        Reset => Action::LogIn,
        SetName | GetName | SetInfo if !situation.session.is_in_multi() => Action::Label,
        // In a transaction, the server alone knows when and whether these take effect.
        Auth | Hello | Select if !situation.session.is_in_transaction() => Action::LogIn,
        _ => Action::Pin,
    }
}

#[inline]
fn plan_for_cluster<'a>(
    situation: Situation<'_>,
    command: &Command,
    behaviour: Behaviour,
    request: &'a [u8],
    topology: &Topology,
) -> Action<'a> {
    use Behaviour::*;
    let when_idle = |action| situation.when_idle(action);
    if situation.is_restricted {
        return Action::Refuse("a node may keep it for local clients. Connect to that node");
    } else if is_for_feed(situation, behaviour, request, || true) {
        return when_idle(Action::Feed);
    }
    let routing =
        (topology.commands()).map_or(command.routing(), |it| it.routing(command, request));
    let placement = place(command, routing, request);
    let client_command = match placement {
        Placement::Home | Placement::OneNode => ClientCommand::of(request),
        _ => None,
    };
    let transaction = Action::Cluster(ClusterAction::Transaction(placement));
    let for_connection = || when_idle(plan_for_connection(situation, behaviour));
    match behaviour {
        Quit | Http | Reset | Unknown | UnknownClient => for_connection(),
        _ if situation.session.is_in_multi() => transaction,
        Multi | Exec | Discard | Watch | Unwatch => transaction,
        Auth | Hello | Select | SetName | GetName | SetInfo => for_connection(),
        Wait | WaitAof => when_idle(Action::Cluster(ClusterAction::Wait)),
        _ => match (client_command, placement) {
            (Some(command @ ClientCommand::Caching), _) => {
                Action::Cluster(ClusterAction::Client(command))
            }
            (Some(command), _) => when_idle(Action::Cluster(ClusterAction::Client(command))),
            (None, Placement::OneNode) => {
                Action::Refuse("it is for one node. Connect to that node")
            }
            _ if behaviour == Pin && placement != Placement::Facade => Action::Refuse(NEEDS_PIN),
            _ => Action::Cluster(ClusterAction::Jobs(placement, situation.may_use_replica)),
        },
    }
}

#[inline]
fn place<'a>(command: &Command, routing: Routing, request: &'a [u8]) -> Placement<'a> {
    match routing {
        Routing::ByKey | Routing::EachKey(_) => match command.sole_key(request) {
            Some(key) => Placement::Slot(slot_of(key), Some(key)),
            None => place_by_keys(command, request),
        },
        Routing::BySlot => match Arguments::new(request).nth(2).and_then(parse_integer) {
            Some(slot) if (0..SLOTS as i64).contains(&slot) => Placement::Slot(slot as u16, None),
            _ => Placement::Home,
        },
        Routing::Primaries(Merge::Report) if is_about_any_node(request) => Placement::Home,
        Routing::Primaries(merge) => Placement::Primaries(merge),
        Routing::AllNodes(merge) => Placement::AllNodes(merge),
        Routing::Scan => Placement::Scan,
        Routing::ClusterView => Placement::Facade,
        _ => Placement::OneNode,
    }
}

/// Whether a request is for sections of `INFO` that have nothing to add up.
fn is_about_any_node(request: &[u8]) -> bool {
    let mut sections = Arguments::new(request).skip(1).peekable();
    is_named(request, &["info"])
        && sections.peek().is_some()
        && sections.all(|it| is_any_of(it, &["server", "cluster", "modules"]))
}

/// Every key's slot is checked here, since a node may check only the first: Valkey's `MSETEX` would
/// leave a key on the wrong node.
fn place_by_keys<'a>(command: &Command, request: &'a [u8]) -> Placement<'a> {
    let mut keys = command.keys(request);
    let Some(first) = keys.next() else {
        return match command.has_hidden_keys() {
            true => Placement::Unknown,
            false => Placement::Home,
        };
    };
    let (slot, mut count, mut is_in_one_slot) = (slot_of(first), 1, true);
    for key in keys {
        count += 1;
        is_in_one_slot = is_in_one_slot && slot_of(key) == slot;
    }
    let arguments = Arguments::new(request).remaining() - 1;
    match command.routing() {
        // A channel is never turned away while its slot is moving, so it must not be pipelined with
        // the key of the same name. The request's bytes up to the end of the channel stand in for
        // the key, since they include the command's name and so match no real key.
        _ if count == 1 && command.has_channels() => {
            let end = first.as_ptr_range().end.addr() - request.as_ptr().addr();
            Placement::Slot(slot, Some(&request[..end]))
        }
        _ if count == 1 && !command.has_hidden_keys() => Placement::Slot(slot, Some(first)),
        _ if is_in_one_slot => Placement::Slot(slot, None),
        Routing::EachKey(merge) if arguments % count == 0 => {
            Placement::Split(arguments / count, merge)
        }
        // A value is missing, for which a node refuses it.
        Routing::EachKey(_) => Placement::Slot(slot, None),
        _ => Placement::CrossSlot,
    }
}

/// Whether the requests after this one mean the same if it is never sent. After a `MULTI` or a
/// `SELECT` that could not be sent they would not.
pub(crate) fn stands_alone(behaviour: Behaviour) -> bool {
    use Behaviour::*;
    matches!(
        behaviour,
        Read | Write | Script | Block | Apart | Pause | Unpause | Urgent | Wait | WaitAof
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resp::command;

    #[test]
    fn a_request_is_placed_by_all_of_its_keys() {
        let [a, b] = [b"a", b"b"].map(|key| slot_of(key));
        for (line, expected) in [
            ("SET a v", Placement::Slot(a, Some(b"a"))),
            ("Object Encoding b", Placement::Slot(b, Some(b"b"))),
            ("RENAME a {a}2", Placement::Slot(a, None)),
            ("RENAME a b", Placement::CrossSlot),
            ("MSETEX 2 a 1 b 2 EX 9", Placement::CrossSlot),
            ("MSET a 1 b 2", Placement::Split(2, Merge::Same)),
            ("MSET a 1 b", Placement::Slot(a, None)),
            ("SORT a STORE b", Placement::Slot(a, None)),
            ("EVAL script 0 a", Placement::Home),
            ("NOSUCH a", Placement::Unknown),
            ("CLUSTER RESET", Placement::OneNode),
        ] {
            let request = command(&line.split(' ').map(str::as_bytes).collect::<Vec<_>>());
            let command = Command::of(&request);
            assert_eq!(
                place(command, command.routing(), &request),
                expected,
                "{line}"
            );
        }
    }
}
