//! The command table: what each command does to its connection, where its keys are, and which
//! nodes of a cluster it is for.
//!
//! [`Command::of`] knows the commands of Redis 6 to 8 and of Valkey. A [`Table`] adds what one
//! server says of the rest.

mod behaviour;
mod builtin;
mod keys;
mod table;

pub use behaviour::Behaviour;
use keys::KeySpec;
pub use table::Table;

use crate::resp::Arguments;

/// One entry of the table. Whether a request is valid or permitted is left to the server.
#[derive(Clone, Copy, Debug)]
pub struct Command {
    behaviour: Behaviour,
    routing: Routing,
    key_specs: [Option<KeySpec>; keys::MAX_SPECS],
    flags: u16,
    number: u16,
}

const READ_ONLY: u16 = 1;
const HIDDEN_KEYS: u16 = 1 << 1;
const CHANNELS: u16 = 1 << 2;
const UNCOUNTED_REPLIES: u16 = 1 << 3;
const NO_MULTI: u16 = 1 << 4;
/// Its first argument names a subcommand, which may have an entry of its own.
const CONTAINER: u16 = 1 << 5;
/// It blocks only when it is given the `BLOCK` option.
const STREAM_READ: u16 = 1 << 6;
const UNREPORTED: u16 = 1 << 7;
const SCRIPT_TEXT: u16 = 1 << 8;

/// Which nodes of a cluster must run a command for the cluster to look like one server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    /// The node that has its keys, or any node if it has no key.
    ByKey,
    /// The node that has the slot whose number is its third word.
    BySlot,
    /// Each key's node, which is sent the same command with its own keys only.
    EachKey(Merge),
    /// Every primary.
    Primaries(Merge),
    /// Every node, since its effect is not replicated.
    AllNodes(Merge),
    /// Each primary in turn, by a cursor.
    Scan,
    /// No node. The command tells a cluster-aware client of the nodes, or sets how that client is
    /// redirected.
    ClusterView,
    /// The command is about the node that it is sent to, so a proxy cannot choose a node for it.
    OneNode,
}

/// How to make one reply out of several nodes' replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    /// The replies are all the same, such as `OK`.
    Same,
    /// Add the numbers.
    Sum,
    /// Take the elements of the arrays, each once.
    Union,
    /// Each array has the same names, with a number after each. Add the numbers of each name.
    SumByName,
    /// Take the least number at each place of the arrays.
    Min,
    /// Take any reply that is not a nil.
    AnyValue,
    /// Take any reply that is not an error.
    AnySuccess,
    /// Put the elements of the arrays in the order of the request's keys.
    Values,
    /// Each is a node's report on itself, as that of `INFO` is. The command's own format says how they combine.
    Report,
}

impl Command {
    /// The built-in entry for an array, or for as much of one as has arrived.
    ///
    /// A server compares names as C strings, so it may read a name that holds a zero byte as any
    /// command that starts in the same way. Such a name, or one that is cut short, gets
    /// [`Behaviour::Pin`].
    #[inline]
    pub fn of(request: &[u8]) -> &'static Self {
        builtin::find(request)
    }

    /// What it does to its connection.
    #[inline]
    pub fn behaviour(&self) -> Behaviour {
        self.behaviour
    }

    /// Which nodes of a cluster it is for.
    #[inline]
    pub fn routing(&self) -> Routing {
        self.routing
    }

    /// Whether it only reads keys, so that a replica can run it.
    pub fn is_read_only(&self) -> bool {
        self.has(READ_ONLY)
    }

    /// Whether it gives the server a script's text, by whose digest later requests may call that.
    #[inline]
    pub fn has_script_text(&self) -> bool {
        self.has(SCRIPT_TEXT)
    }

    /// The keys of a whole request for this command, or its shard channels.
    #[inline]
    pub fn keys<'a>(&self, request: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let specs = self.key_specs.iter().map_while(Option::as_ref);
        specs.flat_map(move |spec| spec.find(request))
    }

    /// The request's key, if this command has just one and that comes first, as most have. It is cheaper than
    /// [`keys`](Self::keys).
    #[inline]
    pub fn sole_key<'a>(&self, request: &'a [u8]) -> Option<&'a [u8]> {
        match &self.key_specs {
            [Some(spec), None, _]
                if spec.is_first_argument() && !self.has(HIDDEN_KEYS | CHANNELS) =>
            {
                let mut arguments = Arguments::new(request);
                arguments.next().and(arguments.next())
            }
            _ => None,
        }
    }

    /// Whether it may use keys that [`keys`](Self::keys) does not find, as `SORT` may.
    pub fn has_hidden_keys(&self) -> bool {
        self.has(HIDDEN_KEYS)
    }

    /// Whether [`keys`](Self::keys) finds names that have a slot but hold no data, such as shard
    /// channels.
    pub fn has_channels(&self) -> bool {
        self.has(CHANNELS)
    }

    /// Whether it stops replies from matching requests for good, as `MONITOR` and `CLIENT REPLY` do.
    pub fn breaks_reply_order(&self) -> bool {
        self.has(UNCOUNTED_REPLIES)
    }

    /// Whether it can change what a read gives, with no invalidation for the clients that track its keys.
    #[inline]
    pub fn is_unreported(&self) -> bool {
        self.has(UNREPORTED)
    }

    /// The highest [`number`](Self::number).
    pub const MAX_NUMBER: usize = builtin::SLOTS;

    /// A number that no other built-in command has, or 0 for the rest.
    #[inline]
    pub fn number(&self) -> u16 {
        self.number
    }

    /// The name of the command with this number, such as `client|list`.
    pub fn name_of(number: u16) -> Option<String> {
        builtin::name_of(number)
    }

    #[inline]
    fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    const fn new(behaviour: Behaviour) -> Self {
        Self {
            behaviour,
            routing: Routing::ByKey,
            key_specs: [None; keys::MAX_SPECS],
            flags: 0,
            number: 0,
        }
    }

    const fn with_keys(mut self, spec: KeySpec) -> Self {
        let mut at = 0;
        while at < keys::MAX_SPECS {
            if self.key_specs[at].is_none() {
                self.key_specs[at] = Some(spec);
                return self;
            }
            at += 1;
        }
        self.flagged(HIDDEN_KEYS)
    }

    const fn flagged(mut self, flag: u16) -> Self {
        self.flags |= flag;
        self
    }

    const fn routed(mut self, routing: Routing) -> Self {
        self.routing = routing;
        self
    }
}
