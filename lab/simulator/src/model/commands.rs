//! What each command does, once the model has accepted it.

use rdmux_protocol::session::Login;

use super::resp::{Words, array, bulk, integer, line, number};
use super::table::{Entry, describe};
use super::{
    Connection, DATABASES, Flavour, Model, PASSWORD, REPLICA, SHARED, Session, USERS, Write,
    WriteContext, is_shared,
};

impl Model {
    pub(super) fn run(
        &mut self,
        connection: &mut Connection,
        entry: &Entry,
        words: &Words,
    ) -> Vec<u8> {
        let (session, ok) = (&mut connection.session, line("+OK"));
        match entry.name {
            "ping" if session.is_resp3 || session.subscriptions.iter().all(Vec::is_empty) => {
                return line("+PONG");
            }
            "ping" => return array([bulk("pong"), bulk("")]),
            "echo" => return bulk(&words[1]),
            "get" => return self.get(connection, &words[1]),
            "mget" => return array(words[1..].iter().map(|key| self.get(connection, key))),
            "exists" => {
                let keys: Vec<_> = words[1..]
                    .iter()
                    .map(|it| self.look_up(connection, it))
                    .collect();
                return integer(keys.iter().filter_map(|it| self.keyspace.value(it)).count());
            }
            "pttl" => {
                let key = self.look_up(connection, &words[1]);
                return match (self.keyspace.value(&key), self.keyspace.expiry(&key)) {
                    (None, _) => integer(-2),
                    (_, None) => integer(-1),
                    (_, Some(at)) => integer(at.since(self.now).as_micros().div_ceil(1000)),
                };
            }
            "client|tracking" => self.start_tracking(connection),
            "set" => self.write(connection, &words[1], &words[2], false),
            "mset" => {
                (words[1..].chunks(2)).for_each(|it| self.write(connection, &it[0], &it[1], false))
            }
            "msetex" => {
                (words[2..].chunks(2)).for_each(|it| self.write(connection, &it[0], &it[1], false));
                return integer(1);
            }
            // Every script sets its key to its argument.
            "evalsha" if !self.scripted.contains(&connection.node) => {
                return line("-NOSCRIPT No matching script.");
            }
            "eval" | "evalsha" => {
                self.scripted.insert(connection.node);
                self.write(connection, &words[3], &words[4], false);
            }
            "script|load" => {
                self.scripted.insert(connection.node);
                return bulk(sha1_smol::Sha1::from(&words[2]).digest().to_string());
            }
            "function|restore" => {
                self.offset += 1;
                connection.write_offset = self.offset;
            }
            "del" => {
                let key = (session.database, words[1].clone());
                let existed = self.keyspace.value(&key).is_some();
                self.keyspace.write(key, (None, self.offset));
                return integer(u8::from(existed));
            }
            "m.import|prepare" => connection.fieldset.clone_from(&words[3]),
            "m.import|set" => {
                self.write(connection, &words[2], &words[4], true);
                return [b"+", &connection.fieldset[..], b"\r\n"].concat();
            }
            "blpop" | "m.follow" if session.transaction.is_some() => return session.nil('*'),
            "blpop" => {
                connection.blocked = Some((Some(words[1].clone()), words[2] != b"0"));
                self.unblock(connection);
                return Vec::new();
            }
            "m.follow" => {
                connection.blocked = Some((None, false));
                return Vec::new();
            }
            "info" => {
                return bulk(format!(
                    "# Server\r\nrun_id:{}\r\ntcp_port:6379\r\n",
                    connection.run_id
                ));
            }
            "client|info" => {
                let Connection { id, place, .. } = connection;
                return bulk(format!("id={id} laddr=192.0.2.{place}:6379 db=0\n"));
            }
            "client|id" => return integer(connection.id),
            "hello" => {
                let hello = self.hello(session, connection.id, words);
                return hello.unwrap_or_else(|error| error);
            }
            "acl|whoami" => return bulk(USERS[session.user.unwrap_or(0)].0),
            // The server keeps this command for local clients, and every link is one. It is traced as a write is.
            "debug" => self.write(connection, b"debug", &words[words.len() - 1], false),
            "config|get" => return array(["enable-debug-command", "local"].map(bulk)),
            "spublish" => {
                // In a cluster it does not go to the replica.
                if self.slots.is_none() {
                    self.offset += 1;
                    connection.write_offset = self.offset;
                }
                return integer(0);
            }
            "wait" => {
                return integer(u8::from(
                    words[1] == b"1" && connection.write_offset <= self.acknowledged,
                ));
            }
            "quit" => connection.is_closed = true,
            "reset" => {
                *session = self.new_session();
                return line("+RESET");
            }
            "command|info" => {
                let known = words[2..].iter().map(|name| describe(name, self.flavour));
                return array(known.map(|it| it.unwrap_or_else(|| session.nil('$'))));
            }
            "multi" | "exec" | "discard" | "watch" | "unwatch" => {
                return self.transact(connection, entry, words);
            }
            name if name.ends_with("subscribe") => return subscribe(session, name, &words[1..]),
            _ => return self.configure(session, entry, words),
        }
        ok
    }

    fn get(&mut self, connection: &mut Connection, key: &[u8]) -> Vec<u8> {
        let name = self.look_up(connection, key);
        let (session, node) = (&connection.session, self.node_read_by(connection, key));
        self.replica_reads += u64::from(node != connection.node);
        let is_here = (self.slots.as_ref()).is_none_or(|it| it.is_on(node, session.database, key));
        if self.hides_shared_keys && is_shared(key) {
            return line(&format!(
                "{SHARED}{}{}",
                session.database,
                key.escape_ascii()
            ));
        }
        (self.keyspace.value(&name).filter(|_| is_here)).map_or_else(|| session.nil('$'), bulk)
    }

    fn write(&mut self, connection: &mut Connection, key: &[u8], value: &[u8], has_fieldset: bool) {
        let (session, node) = (&connection.session, connection.node);
        self.set(session.database, key, value);
        connection.write_offset = self.offset;
        let is_imported = self
            .slots
            .as_ref()
            .is_some_and(|it| it.is_importer(node, key));
        if is_imported {
            self.migrate(session.database, key);
        }
        let text = |bytes: &[u8]| {
            String::from_utf8_lossy(bytes)
                .trim_end_matches('~')
                .to_owned()
        };
        self.writes.push(Write {
            key: key.into(),
            tag: text(value),
            context: WriteContext {
                user: session.user.map_or("", |user| USERS[user].0),
                database: session.database,
                fieldset: has_fieldset.then(|| text(&connection.fieldset)),
                transaction: session.transaction.clone(),
            },
            offset: self.offset,
            run_id: connection.run_id,
            is_behind_password: connection.is_behind_password,
            is_misplaced: connection.run_id == u32::MAX
                || connection.is_tracking()
                || node == REPLICA && self.slots.is_none()
                || !is_imported
                    && self
                        .slots
                        .as_ref()
                        .is_some_and(|it| !it.is_owner(node, key)),
        });
    }

    /// Answers a blocked connection if it can. Returns whether it has.
    pub(super) fn unblock(&mut self, connection: &mut Connection) -> bool {
        let Some((Some(list), _)) = &connection.blocked else {
            return false;
        };
        let node = connection.node;
        let moved = (self.slots.as_ref())
            .filter(|slots| !slots.is_owner(node, list) && !slots.is_importer(node, list))
            .and_then(|slots| slots.refusal(node, 0, &[list], false, |_| false));
        let queue = self
            .queues
            .get_mut(list)
            .filter(|_| connection.session.database == 0);
        let popped = || Some(array([bulk(list), bulk(queue?.pop_front()?)]));
        let Some(reply) = moved.map(|error| line(&error)).or_else(popped) else {
            return false;
        };
        connection.output.extend(reply);
        connection.blocked = None;
        true
    }

    fn transact(&mut self, connection: &mut Connection, entry: &Entry, words: &Words) -> Vec<u8> {
        let session = &mut connection.session;
        match (entry.name, session.queued.is_some()) {
            ("multi", true) => return line("-ERR MULTI calls can not be nested"),
            ("multi", false) => session.queued = Some(Vec::new()),
            ("watch", true) => return line("-ERR WATCH inside MULTI is not allowed"),
            ("watch", false) => {
                let keys = words[1..].iter().map(|key| (session.database, key.clone()));
                session.watched.extend(keys.map(|key| (key, self.offset)));
            }
            ("discard", false) => return line("-ERR DISCARD without MULTI"),
            ("exec", false) => return line("-ERR EXEC without MULTI"),
            ("exec", true) => return self.commit(connection),
            _ => session.end_transaction(),
        }
        line("+OK")
    }

    fn commit(&mut self, connection: &mut Connection) -> Vec<u8> {
        let session = &mut connection.session;
        let has_changed = |((database, key), since): &((usize, Vec<u8>), u64)| {
            (self.versions(*database, key).last()).is_some_and(|(_, written)| written > since)
        };
        let is_stale = session.is_watch_broken || session.watched.iter().any(has_changed);
        let keys = session
            .watched
            .iter()
            .map(|((_, key), _)| key.escape_ascii().to_string());
        let (keys, is_doomed) = (keys.collect(), session.is_doomed);
        let queued = session.queued.take().unwrap_or_default();
        session.end_transaction();
        if is_doomed {
            return line("-EXECABORT Transaction discarded because of previous errors.");
        } else if is_stale {
            return session.nil('*');
        }
        session.transaction = Some((queued.len(), keys));
        let replies: Vec<_> = (queued
            .iter()
            .map(|(entry, words)| self.run(connection, entry, words)))
        .collect();
        connection.session.transaction = None;
        array(replies)
    }

    /// The commands that change or show a connection's identity and labels.
    fn configure(&self, session: &mut Session, entry: &Entry, words: &Words) -> Vec<u8> {
        match entry.name {
            "asking" => session.is_asking = true,
            "readonly" => session.reads_replica = true,
            "auth" if words.len() == 2 && !self.demands_password => {
                return line("-ERR AUTH <password> called without any password configured");
            }
            "auth" => {
                let user = if words.len() == 2 {
                    b"default"
                } else {
                    &words[1][..]
                };
                return self
                    .log_in(session, user, &words[words.len() - 1])
                    .err()
                    .unwrap_or(line("+OK"));
            }
            "select" => match number(&words[1]).filter(|&database| database < DATABASES) {
                Some(database) => session.database = database,
                None => return line("-ERR DB index is out of range"),
            },
            "client|setname" => session.name.clone_from(&words[2]),
            "client|getname" if session.name.is_empty() => return session.nil('$'),
            "client|getname" => return bulk(&session.name),
            "client|unblock" => return integer(0),
            "client|reply" => {
                session.skips_reply = true;
                return Vec::new();
            }
            name => unreachable!("the model's table has {name}"),
        }
        line("+OK")
    }

    /// The server's error for a new connection with this login, if it would not be let in.
    pub(crate) fn login_refusal(&self, login: Option<&Login>) -> Option<Vec<u8>> {
        let Some(login) = login.filter(|_| self.demands_password) else {
            return self
                .demands_password
                .then(|| line("-NOAUTH Authentication required."));
        };
        let user = login.user().unwrap_or(b"default");
        self.log_in(&mut Session::default(), user, login.password())
            .err()
    }

    fn log_in(&self, session: &mut Session, user: &[u8], password: &[u8]) -> Result<(), Vec<u8>> {
        let is_right = |&user: &usize| {
            password == PASSWORD.as_bytes() && !self.withdrawn.contains(&user)
                || user == 0 && !self.demands_password
        };
        let user = USERS
            .iter()
            .position(|(name, _)| name.as_bytes() == user)
            .filter(is_right);
        let user = user.ok_or_else(|| line("-WRONGPASS invalid username-password pair"))?;
        session.user = Some(user);
        Ok(())
    }

    fn hello(&self, session: &mut Session, id: usize, words: &Words) -> Result<Vec<u8>, Vec<u8>> {
        let is_resp3 = match words.get(1).map(Vec::as_slice) {
            None => session.is_resp3,
            Some(version @ (b"2" | b"3")) => version == b"3",
            Some(_) => return Err(line("-NOPROTO unsupported protocol version")),
        };
        let option = |name: &[u8]| Some(&words[words.iter().position(|it| it == name)? + 1..]);
        if let Some([user, password, ..]) = option(b"AUTH") {
            self.log_in(session, user, password)?;
        }
        session.user.ok_or_else(|| {
            line("-NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO <proto> AUTH <user> \
    <pass> option can be used to authenticate the client and select the RESP protocol version at the same time")
        })?;
        if let Some([name, ..]) = option(b"SETNAME") {
            session.name.clone_from(name);
        }
        session.is_resp3 = is_resp3;
        let mode = if self.slots.is_some() {
            "cluster"
        } else {
            "standalone"
        };
        let (server, version) = match self.flavour {
            Flavour::Redis => ("redis", "7.0.15"),
            Flavour::Valkey => ("valkey", "9.1.2"),
        };
        let texts = ["server", server, "version", version, "mode", mode, "id"].map(bulk);
        Ok([
            line(if is_resp3 { "%4" } else { "*8" }),
            texts.concat(),
            integer(id),
        ]
        .concat())
    }
}

fn subscribe(session: &mut Session, verb: &str, names: &[Vec<u8>]) -> Vec<u8> {
    let kind = usize::from(matches!(verb, "ssubscribe" | "sunsubscribe"));
    let names = if names.is_empty() {
        session.subscriptions[kind].clone()
    } else {
        names.into()
    };
    if names.is_empty() {
        return session.push([bulk(verb), session.nil('$'), integer(0)]);
    }
    let confirm = |name: Vec<u8>| {
        let held = &mut session.subscriptions[kind];
        held.retain(|other| *other != name);
        held.extend((!verb.contains("un")).then(|| name.clone()));
        let count = integer(held.len());
        session.push([bulk(verb), bulk(name), count])
    };
    names.into_iter().flat_map(confirm).collect()
}
