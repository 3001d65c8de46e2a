//! A model of Redis and Valkey, alone or as a cluster: enough commands to leave every kind of state on
//! a connection. tests/model.rs checks it against the real ones.

mod commands;
mod connection;
mod keyspace;
mod resp;
mod slots;
mod table;
mod tracking;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rdmux_engine::Time;

pub use connection::Connection;
use connection::Session;
use keyspace::{Keyspace, Version};
pub use resp::{Words, encode, reply_length};
pub(crate) use resp::{bulk, number};
use resp::{line, parse_request};
pub use slots::TAGS;
pub(crate) use slots::{FIRST_PORT, Slots, slot_of};
use table::Entry;
pub(crate) use table::describe_all;

/// Every user's password.
pub const PASSWORD: &str = "pw";

/// Each user, and the commands that it may not run.
pub const USERS: [(&str, &str); 7] = [
    ("default", ""),
    ("app", ""),
    ("mute", "command|info"),
    ("fixed", "select client|tracking"),
    ("lost", "info"),
    ("blind", "info client|info"),
    ("solo", "multi"),
];
/// How many of the first [`USERS`] every scenario has.
pub(crate) const COMMON_USERS: usize = 6;
/// The node that is a replica of the first, for the keys that it does not serve itself. It is never behind.
pub(crate) const REPLICA: usize = 3;

/// How a model that [hides shared keys](Model::hide_shared_keys) starts its reply to a read of one. The database
/// and the key follow.
pub(crate) const SHARED: &str = "+SHARED ";

/// How many databases there are.
pub const DATABASES: usize = 2;

/// Which server is modelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    /// Redis 7.0
    Redis,
    /// Valkey 9.1
    Valkey,
}

/// The data of all the nodes together.
#[derive(Debug)]
pub struct Model {
    flavour: Flavour,
    demands_password: bool,
    slots: Option<Slots>,
    keyspace: Keyspace,
    /// By node, the offset of its last flush.
    flushes: BTreeMap<usize, u64>,
    now: Time,
    /// Each time at which there were writes, and the offset after them.
    timeline: Vec<(Time, u64)>,
    hides_shared_keys: bool,
    /// The lists, which are all in database 0.
    queues: BTreeMap<Vec<u8>, VecDeque<Vec<u8>>>,
    /// Counts the writes. A replica has those up to `acknowledged`.
    offset: u64,
    acknowledged: u64,
    writes: Vec<Write>,
    /// Counts the starts of the one server.
    run_id: u32,
    /// Stands for the address at which it finds itself, and counts its connections.
    place: u32,
    last_id: usize,
    /// The users whose password has been withdrawn.
    withdrawn: Vec<usize>,
    /// The nodes that know the one script.
    scripted: BTreeSet<usize>,
    replica_reads: u64,
}

/// Whether every client writes this key.
fn is_shared(key: &[u8]) -> bool {
    matches!(key, [.., b'}', b'k' | b'j'])
}

/// A write that has run, and everything about its connection that could change what it means.
#[derive(Clone, Debug)]
pub(crate) struct Write {
    pub(crate) key: Vec<u8>,
    /// Its value without the padding, which says whose request it was.
    pub(crate) tag: String,
    pub(crate) context: WriteContext,
    pub(crate) offset: u64,
    /// It ran on a node that lacks its slot.
    pub(crate) is_misplaced: bool,
    /// Which start of the one server it ran on.
    pub(crate) run_id: u32,
    /// That server demands a password.
    pub(crate) is_behind_password: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct WriteContext {
    user: &'static str,
    database: usize,
    fieldset: Option<String>,
    /// How many commands its transaction had, and which keys that depended on.
    transaction: Option<(usize, Vec<String>)>,
}

impl WriteContext {
    /// Whether it is what `whole` becomes when a transaction that watches nothing is split by slot.
    pub(crate) fn is_part_of(&self, whole: &Self) -> bool {
        let size = |it: &Self| it.transaction.as_ref().map(|it| it.0);
        self.outside_run() == whole.outside_run() && (Some(1)..size(whole)).contains(&size(self))
    }

    /// What it would have been without a transaction that the proxy may have put around it.
    pub(crate) fn outside_run(&self) -> Self {
        let mut context = self.clone();
        context
            .transaction
            .take_if(|(_, watched)| watched.is_empty());
        context
    }
}

impl Model {
    /// One server. With `demands_password`, a connection has no rights until it logs in.
    pub fn new(flavour: Flavour, demands_password: bool) -> Self {
        Self {
            flavour,
            demands_password,
            slots: None,
            keyspace: Keyspace::default(),
            flushes: BTreeMap::new(),
            now: Time::default(),
            timeline: Vec::new(),
            hides_shared_keys: false,
            queues: BTreeMap::new(),
            offset: 0,
            acknowledged: 0,
            writes: Vec::new(),
            run_id: 0,
            place: 0,
            last_id: 0,
            withdrawn: Vec::new(),
            scripted: BTreeSet::new(),
            replica_reads: 0,
        }
    }

    /// Makes a cluster of it, whose first three nodes each have one of the [`TAGS`].
    pub fn into_cluster(mut self) -> Self {
        self.slots = Some(Slots::new());
        self
    }

    /// A new connection to a node.
    pub fn connect(&mut self, node: usize) -> Connection {
        self.last_id += 1;
        let mut connection = Connection {
            node,
            id: self.last_id,
            place: self.place,
            is_behind_password: self.demands_password,
            run_id: self.run_id + 1000 * u32::from(node == REPLICA && self.slots.is_none()),
            ..Connection::default()
        };
        connection.session = self.new_session();
        connection
    }

    fn new_session(&self) -> Session {
        Session {
            user: (!self.demands_password).then_some(0),
            ..Session::default()
        }
    }

    /// Writes a key, as a client that does not go through the proxy.
    pub fn set(&mut self, database: usize, key: &[u8], value: &[u8]) {
        self.offset += 1;
        let is_new = self.keyspace.value(&(database, key.into())).is_none();
        self.keyspace
            .write((database, key.into()), (Some(value.into()), self.offset));
        // A new key of a slot that is on the move is made on its importer.
        if is_new {
            self.migrate(database, key);
        }
    }

    /// Has it give a stand-in for the value of a key that other clients write too.
    pub(crate) fn hide_shared_keys(&mut self) {
        self.hides_shared_keys = true;
    }

    /// Oldest first.
    pub(crate) fn versions(&self, database: usize, key: &[u8]) -> &[Version] {
        self.keyspace.versions(&(database, key.into()))
    }

    /// The length of the longest value that a key has had in any database.
    pub(crate) fn longest_value(&self, key: &[u8]) -> usize {
        let versions = (0..DATABASES).flat_map(|it| self.versions(it, key));
        versions
            .filter_map(|it| Some(it.0.as_ref()?.len()))
            .max()
            .unwrap_or(0)
    }

    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    pub(crate) fn push(&mut self, list: &[u8], element: &[u8]) {
        self.queues
            .entry(list.into())
            .or_default()
            .push_back(element.into());
    }

    /// Has new connections reach the same server after a restart. It has the same data.
    pub(crate) fn restart(&mut self) {
        if self.slots.is_none() {
            (self.run_id, self.last_id) = (self.run_id + 1, 0);
        }
    }

    /// Has new connections reach another server, which has the same data and has had this many connections.
    pub(crate) fn replace(&mut self, connections: usize) {
        (self.run_id, self.place) = (self.run_id + 1, self.place + 1);
        self.last_id = connections;
    }

    pub(crate) fn demands_password(&self) -> bool {
        self.demands_password
    }

    /// Has new connections get the default user's rights with no login.
    pub(crate) fn drop_password(&mut self) {
        self.demands_password = false;
    }

    /// Has this user's password refused from now on. Connections that have logged in keep their rights.
    pub(crate) fn withdraw_password(&mut self, user: usize) {
        self.withdrawn.push(user);
    }

    /// Has the first node know the script, or forget it.
    pub(crate) fn set_script_known(&mut self, is_known: bool) {
        self.scripted = is_known.then_some(0).into_iter().collect();
    }

    pub(crate) fn replica_reads(&self) -> u64 {
        self.replica_reads
    }

    /// Has the replica catch up.
    pub(crate) fn acknowledge(&mut self) {
        self.acknowledged = self.offset;
    }

    pub(crate) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Starts to move the slot of one of the [`TAGS`] to a node, or ends the move that is under way.
    pub fn move_slot(&mut self, tag: usize, to: usize) {
        self.slots.iter_mut().for_each(|it| it.move_slot(tag, to));
    }

    /// Moves a key whose slot is on the move.
    pub fn migrate(&mut self, database: usize, key: &[u8]) {
        self.slots
            .iter_mut()
            .for_each(|it| it.migrate(database, key));
    }

    pub(crate) fn slots(&mut self) -> Option<&mut Slots> {
        self.slots.as_mut()
    }

    pub(crate) fn has_moving_slots(&self) -> bool {
        self.slots.as_ref().is_some_and(Slots::are_moving)
    }

    pub(crate) fn keys(&self) -> Vec<(usize, Vec<u8>)> {
        self.keyspace.keys().cloned().collect()
    }

    /// The writes that have run since the last call.
    pub(crate) fn take_writes(&mut self) -> Vec<Write> {
        std::mem::take(&mut self.writes)
    }

    /// Runs a connection's next request, or ends its wait. Returns whether there was anything to do.
    pub fn step(&mut self, connection: &mut Connection) -> bool {
        if connection.is_closed {
            return false;
        }
        self.invalidate(connection);
        if connection.blocked.is_some() {
            return self.unblock(connection);
        }
        let Some((words, length)) = parse_request(&connection.input) else {
            return false;
        };
        connection.input.drain(..length);
        let is_skipped = std::mem::take(&mut connection.session.skips_reply);
        let reply = match words.is_empty() {
            true => {
                connection.is_closed = true;
                line("-ERR Protocol error: invalid multibulk length")
            }
            false => self.process(connection, words),
        };
        if !is_skipped {
            connection.output.extend(reply);
        }
        true
    }

    fn process(&mut self, connection: &mut Connection, words: Words) -> Vec<u8> {
        let entry = Entry::find(&words, self.flavour);
        let name = entry.as_ref().map_or("", |entry| entry.name);
        let refusal = self.refusal(connection, entry.as_ref(), &words);
        let redirect = entry
            .as_ref()
            .and_then(|it| self.redirect(connection, it, &words));
        let session = &mut connection.session;
        let reply = match (refusal, redirect, entry) {
            (Some(error), ..) if name == "exec" => {
                session.end_transaction();
                line(&format!(
                    "-EXECABORT Transaction discarded because of: {}",
                    &error[1..]
                ))
            }
            (None, Some(error), _) if name == "exec" => {
                session.end_transaction();
                line(&error)
            }
            (Some(error), ..) | (_, Some(error), _) => {
                // A real node has ended the subscriptions of a slot that it has lost.
                if name == "sunsubscribe" && error.starts_with("-MOVED") {
                    session.subscriptions[1].clear();
                }
                session.is_doomed = session.queued.is_some();
                line(&error)
            }
            (None, None, entry) => {
                let entry = entry.expect("an unknown command has been refused");
                let is_immediate = matches!(
                    name,
                    "exec" | "discard" | "multi" | "watch" | "quit" | "reset"
                );
                match &mut session.queued {
                    Some(queued) if !is_immediate => {
                        queued.push((entry, words));
                        line("+QUEUED")
                    }
                    _ => {
                        let reply = self.run(connection, &entry, &words);
                        if self.flavour == Flavour::Redis {
                            connection.write_offset = self.offset;
                        }
                        reply
                    }
                }
            }
        };
        let session = &mut connection.session;
        session.is_asking &= name == "asking" || session.queued.is_some();
        reply
    }

    fn refusal(
        &self,
        connection: &Connection,
        entry: Option<&Entry>,
        words: &Words,
    ) -> Option<String> {
        let session = &connection.session;
        let lacks_login = session.user.is_none() && !entry.is_some_and(|it| it.has("no_auth"));
        let name = entry.map_or("", |entry| entry.name);
        let is_subscriber =
            !session.is_resp3 && session.subscriptions.iter().any(|it| !it.is_empty());
        Some(match entry {
            _ if lacks_login && self.flavour == Flavour::Valkey => {
                "-NOAUTH Authentication required.".into()
            }
            None => format!("-ERR unknown command '{}'", words[0].escape_ascii()),
            Some(entry) if !entry.takes(words) => {
                format!("-ERR wrong number of arguments for '{name}' command")
            }
            _ if lacks_login => "-NOAUTH Authentication required.".into(),
            Some(entry) if session.queued.is_some() && entry.is_refused_in_multi(self.flavour) => {
                format!("-ERR Command '{name}' not allowed inside a transaction")
            }
            _ if session
                .user
                .is_some_and(|user| USERS[user].1.split(' ').any(|it| it == name)) =>
            {
                "-NOPERM no permissions".into()
            }
            Some(entry) if connection.is_loading && entry.has("readonly") => {
                "-LOADING Redis is loading the dataset in memory".into()
            }
            _ if is_subscriber
                && !name.ends_with("subscribe")
                && !matches!(name, "ping" | "quit" | "reset") =>
            {
                format!(
                    "-ERR Can't execute '{name}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / \
                     RESET are allowed in this context"
                )
            }
            _ => return None,
        })
    }

    fn redirect(&self, connection: &Connection, entry: &Entry, words: &Words) -> Option<String> {
        let (slots, session) = (self.slots.as_ref()?, &connection.session);
        let keys_of = |entry: &Entry, words| {
            let mut keys = entry.keys(words);
            // Valkey 9.1.2 does not look at this command's other keys.
            keys.truncate(if entry.name == "msetex" {
                1
            } else {
                usize::MAX
            });
            keys
        };
        let keys: Vec<_> = match &session.queued {
            _ if !entry.takes(words) => return None,
            Some(queued) if entry.name == "exec" => queued
                .iter()
                .flat_map(|(entry, words)| keys_of(entry, words))
                .collect(),
            _ => keys_of(entry, words),
        };
        // A channel stays with the slot's owner until the move ends.
        let exists = |key: &[u8]| {
            entry.has("pubsub")
                || self
                    .keyspace
                    .value(&(session.database, key.into()))
                    .is_some()
                || self.queues.get(key).is_some_and(|queue| !queue.is_empty())
        };
        let is_read = match &session.queued {
            Some(queued) if entry.name == "exec" => queued.iter().all(|it| it.0.has("readonly")),
            _ => entry.has("readonly"),
        };
        let node = match keys.first() {
            Some(key) if is_read => self.node_read_by(connection, key),
            _ => connection.node,
        };
        slots.refusal(node, session.database, &keys, session.is_asking, exists)
    }

    /// The node whose copy of a key a connection reads.
    fn node_read_by(&self, connection: &Connection, key: &[u8]) -> usize {
        let is_copied = |slots: &Slots| {
            connection.session.reads_replica
                && slots.is_owner(0, key)
                && !slots.is_importer(REPLICA, key)
        };
        match connection.node {
            REPLICA if self.slots.as_ref().is_none_or(is_copied) => 0,
            node => node,
        }
    }
}
