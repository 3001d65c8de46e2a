//! The texts of Lua scripts. One server knows every script that it has seen, and `EVALSHA` relies on that. Each
//! node of a cluster has a cache of its own, so the proxy loads a script on a node just ahead of the first request
//! that names it there. A server that takes over in a pause is given them all.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rdmux_protocol::resp::{Arguments, Elements};
use rdmux_protocol::session::Login;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::resp::{command, requests};

/// How many bytes of scripts each of the two caches holds.
const CACHE_BYTES: usize = 16 << 20;
/// What a script costs beyond its text.
const OVERHEAD: usize = 160;
/// How many scripts a link remembers having loaded.
const MAX_LOADED: usize = 1024;

/// How many of the scripts that have come by `EVAL` a server keeps, from Redis 7.4 on.
const MAX_EVALUATED: usize = 500;
/// How many of a script's senders are remembered.
const MAX_SENDERS: usize = 4;
/// How many users' latest logins are remembered.
const MAX_USERS: usize = 1024;

/// A script's name: its SHA-1 digest, in lower-case hexadecimal.
type Digest = [u8; 40];

/// The scripts that clients have sent. Clones share them, so that a script sent to one worker is known to all.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scripts {
    caches: Arc<Mutex<Caches>>,
    latest_version: Arc<AtomicU64>,
}

/// There are two, so that a program that makes up a new script for each `EVAL` does not push out the scripts
/// that others call by name.
#[derive(Debug, Default)]
struct Caches {
    evaluated: Cache,
    named: Cache,
    /// For each user who has sent a script, the login that the server accepted last. Its password may be newer.
    logins: FxHashMap<Vec<u8>, Login>,
}

#[derive(Clone, Debug)]
struct Script {
    /// Its `SCRIPT LOAD` request.
    load: Arc<[u8]>,
    /// It grows whenever a client sends the text. That client then counts on every node to have the script, even if
    /// they have been flushed behind the proxy's back.
    version: u64,
    /// The logins that it has lately come with.
    senders: Vec<Option<Login>>,
}

/// A script that a client has sent.
#[derive(Clone, Debug)]
pub struct SentScript {
    /// Its name.
    pub digest: Digest,
    /// Its text.
    pub text: Vec<u8>,
    /// The login of that client. The server has not judged the script, so it must be loaded with no other user's.
    pub login: Option<Login>,
    /// The last login of the same user that the server has accepted, in case the password has been changed.
    pub latest_login: Option<Login>,
}

/// Some scripts. The oldest make room for new ones.
#[derive(Debug, Default)]
struct Cache {
    loads: FxHashMap<Digest, Script>,
    order: VecDeque<Digest>,
    bytes: usize,
}

impl Cache {
    fn insert(&mut self, digest: Digest, script: impl FnOnce() -> Script) {
        if self.loads.contains_key(&digest) {
            return;
        }
        let script = script();
        self.bytes += script.load.len() + OVERHEAD;
        self.loads.insert(digest, script);
        self.order.push_back(digest);
        while self.bytes > CACHE_BYTES
            && let Some(oldest) = self.order.pop_front().and_then(|it| self.loads.remove(&it))
        {
            self.bytes -= oldest.load.len() + OVERHEAD;
        }
    }
}

impl Scripts {
    /// Keeps the script in a request, if there is one and it has at most `longest` bytes.
    pub(crate) fn learn(&self, request: &[u8], longest: usize, login: Option<&Login>) {
        let (verb, mut rest) = Verb::of(request);
        let (Verb::Eval | Verb::Load, Some(text)) =
            (verb, rest.next().filter(|it| it.len() <= longest))
        else {
            return;
        };
        let digest = sha1_smol::Sha1::from(text).digest().to_string();
        let digest = parse_digest(digest.as_bytes()).expect("a digest has 40 digits");
        let caches = &mut *self.caches();
        let version = self.latest_version.fetch_add(1, Relaxed) + 1;
        if let Some(login) = login
            && caches.logins.len() < MAX_USERS
        {
            caches
                .logins
                .entry(user_of(login).into())
                .or_insert_with(|| login.clone());
        }

        let cache = match verb {
            Verb::Load => &mut caches.named,
            _ => &mut caches.evaluated,
        };
        cache.insert(digest, || Script {
            load: command(&[b"SCRIPT", b"LOAD", text]).into(),
            version,
            senders: Vec::new(),
        });
        let copies = [&mut caches.named, &mut caches.evaluated].map(|it| it.loads.get_mut(&digest));
        for script in copies.into_iter().flatten() {
            script.version = version;
            script.senders.retain(|it| it.as_ref() != login);
            script.senders.truncate(MAX_SENDERS - 1);
            script.senders.insert(0, login.cloned());
        }
    }

    /// Takes a login that the server has accepted.
    pub(crate) fn note_login(&self, login: &Login) {
        if let Some(latest) = self.caches().logins.get_mut(user_of(login)) {
            latest.clone_from(login);
        }
    }

    /// Those that a server which had been sent them all would still have.
    pub(crate) fn sent(&self) -> Vec<SentScript> {
        let caches = self.caches();
        let mut evaluated: Vec<_> = caches.evaluated.loads.iter().collect();
        evaluated.sort_by_key(|it| std::cmp::Reverse(it.1.version));
        evaluated.truncate(MAX_EVALUATED);
        let mut sent = Vec::new();
        for (&digest, script) in caches.named.loads.iter().chain(evaluated) {
            let text = Arguments::new(&script.load).nth(2).unwrap_or_default();
            let latest = |login: &Login| caches.logins.get(user_of(login)).cloned();
            sent.extend(script.senders.iter().map(|login| SentScript {
                digest,
                text: text.into(),
                login: login.clone(),
                latest_login: login.as_ref().and_then(latest),
            }));
        }
        sent
    }

    /// Forgets them all, as a node has just done.
    pub(crate) fn flush(&self) {
        let caches = &mut *self.caches();
        (caches.named, caches.evaluated) = Default::default();
    }

    fn get(&self, digest: &Digest) -> Option<Script> {
        let mut caches = self.caches();
        let script = (caches.named.loads.get(digest))
            .or_else(|| caches.evaluated.loads.get(digest))?
            .clone();
        caches.named.insert(*digest, || script.clone());
        Some(script)
    }

    fn caches(&self) -> MutexGuard<'_, Caches> {
        self.caches.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What one engine has lately passed on to [`Scripts`]. A script that comes again then takes no digest and no lock.
#[derive(Debug, Default)]
pub(crate) struct Seen {
    hashes: FxHashSet<u64>,
    /// The latest version of any script when it was last emptied.
    since: u64,
}

impl Seen {
    pub(crate) fn is_new(
        &mut self,
        request: &[u8],
        login: Option<&Login>,
        scripts: &Scripts,
    ) -> bool {
        // A script that is in use is passed on again before others' scripts, from any engine, can displace it.
        let version = scripts.latest_version.load(Relaxed);
        if version - self.since >= MAX_EVALUATED as u64 / 2 || self.hashes.len() >= MAX_EVALUATED {
            self.hashes.clear();
            self.since = version;
        }
        let (verb, mut rest) = Verb::of(request);
        (self.hashes).insert(FxBuildHasher.hash_one((verb == Verb::Load, rest.next(), login)))
    }
}

/// The scripts that have been loaded over one link. A link ends when its node restarts, and this goes with it.
#[derive(Debug, Default)]
pub(crate) struct Loaded {
    versions: FxHashMap<Digest, u64>,
}

impl Loaded {
    /// The `SCRIPT LOAD` requests that must go ahead of `input`, which may be a whole transaction.
    pub(crate) fn missing(&mut self, input: &[u8], scripts: &Scripts) -> Vec<Arc<[u8]>> {
        if self.versions.len() >= MAX_LOADED {
            self.forget();
        }
        let mut loads = Vec::new();
        for digest in requests(input).flat_map(named_in) {
            if let Some(Script { load, version, .. }) = scripts.get(&digest)
                && self.versions.insert(digest, version) != Some(version)
            {
                loads.push(load);
            }
        }
        loads
    }

    /// Has every script loaded again, since the node's cache may have been flushed behind the proxy's back.
    pub(crate) fn forget(&mut self) {
        self.versions.clear();
    }

    /// Takes the node's reply to `SCRIPT LOAD`. After most errors the scripts are loaded again,
    /// since a node that is busy or starting may accept them later. After `NOPERM` they are not,
    /// since that would be refused every time.
    pub(crate) fn handle_load_reply(&mut self, reply: &[u8]) {
        if reply.starts_with(b"-") && !reply.starts_with(b"-NOPERM") {
            self.forget();
        }
    }
}

/// Whether a reply, or one of a transaction's, says that the node lacks a script.
pub(crate) fn lacks_script(reply: &[u8]) -> bool {
    let mut replies = Elements::of(reply).into_iter().flatten().chain([reply]);
    replies.any(|it| it.starts_with(b"-NOSCRIPT"))
}

/// What a request has to do with the cache of scripts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Eval,
    EvalSha,
    Load,
    Exists,
    Flush,
    Other,
}

impl Verb {
    /// Also returns the arguments that follow the command's name.
    pub(crate) fn of(request: &[u8]) -> (Self, Arguments<'_>) {
        let mut words = Arguments::new(request);
        let is = |word: &[u8], name: &str| word.eq_ignore_ascii_case(name.as_bytes());
        let verb = match words.next().unwrap_or_default() {
            name if is(name, "evalsha") || is(name, "evalsha_ro") => Self::EvalSha,
            name if is(name, "eval") || is(name, "eval_ro") => Self::Eval,
            name if is(name, "script") => match words.next().unwrap_or_default() {
                name if is(name, "load") => Self::Load,
                name if is(name, "exists") => Self::Exists,
                name if is(name, "flush") => Self::Flush,
                _ => Self::Other,
            },
            _ => Self::Other,
        };
        (verb, words)
    }
}

/// The scripts that a request calls by name.
fn named_in(request: &[u8]) -> impl Iterator<Item = Digest> {
    let (verb, rest) = Verb::of(request);
    let count = match verb {
        Verb::EvalSha => 1,
        Verb::Exists => usize::MAX,
        _ => 0,
    };
    rest.take(count).filter_map(parse_digest)
}

fn user_of(login: &Login) -> &[u8] {
    login.user().unwrap_or(b"default")
}

fn parse_digest(word: &[u8]) -> Option<Digest> {
    let digest = Digest::try_from(word).ok()?;
    Some(digest.map(|it| it.to_ascii_lowercase()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: &[u8] = b"E0E1F9FABFC9D4800C877A703B823AC0578FF8DB";

    fn eval(scripts: &Scripts, text: &[u8]) {
        scripts.learn(&command(&[b"EVAL", text, b"0"]), usize::MAX, None);
    }

    #[test]
    fn a_script_is_loaded_once_until_a_flush() {
        let (scripts, mut loaded) = (Scripts::default(), Loaded::default());
        let calls = [command(&[b"MULTI"]), command(&[b"EVALSHA", ONE, b"0"])].concat();
        assert!(loaded.missing(&calls, &scripts).is_empty());
        for _ in 0..2 {
            eval(&scripts, b"return 1");
            let load = command(&[b"SCRIPT", b"LOAD", b"return 1"]);
            assert_eq!(loaded.missing(&calls, &scripts), [load.into()]);
            assert!(loaded.missing(&calls, &scripts).is_empty());
            scripts.flush();
            loaded.forget();
            assert!(loaded.missing(&calls, &scripts).is_empty());
        }
    }

    #[test]
    fn a_script_in_use_outlasts_another_engines_one_off_scripts() {
        let (scripts, mut seen) = (Scripts::default(), Seen::default());
        for number in 0..2 * MAX_EVALUATED {
            if seen.is_new(&command(&[b"EVAL", b"return 1", b"0"]), None, &scripts) {
                eval(&scripts, b"return 1");
            }
            eval(&scripts, format!("return '{number}'").as_bytes());
        }
        assert!(scripts.sent().iter().any(|it| it.text == b"return 1"));
    }

    #[test]
    fn scripts_that_run_once_are_bounded_and_spare_those_called_by_name() {
        let (scripts, call) = (Scripts::default(), command(&[b"EVALSHA", ONE, b"0"]));
        eval(&scripts, b"return 1");
        assert_eq!(Loaded::default().missing(&call, &scripts).len(), 1);
        for filler in 0..20 {
            eval(&scripts, &vec![filler; 1 << 20]);
        }
        assert_eq!(scripts.caches().evaluated.loads.len(), 15);
        assert_eq!(Loaded::default().missing(&call, &scripts).len(), 1);
    }
}
