//! Judging what one client gets, and what runs in its name, by a direct connection.
//!
//! The oracle has a server to itself. As each reply comes through the proxy, it sends the request to
//! that server and compares the two. A request that the proxy says has not run is left out.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rdmux_engine::Admission;

use crate::history::History;
use crate::messages::Sequences;
use crate::model::{
    Connection, Model, PASSWORD, USERS, Write, WriteContext, bulk, number, reply_length,
};
use crate::scenario::Scenario;
use crate::script::Request;
use crate::servers::UNREACHABLE;
use crate::trace::show;

#[derive(Debug)]
pub(crate) struct Oracle {
    admission: Admission,
    /// The server has killed the client's connections, so neither this request nor any later one may run.
    killed_before: Option<usize>,
    /// It logs in as a user who may not ask which server a link reaches.
    becomes_blind: bool,
    is_cluster: bool,
    splits_writes: bool,
    /// One of its transactions has been aborted directly.
    has_aborted: bool,
    has_feeds: bool,
    has_replica: bool,
    has_rdma: bool,
    /// The proxy passes a longer request on as it arrives.
    shared_request: usize,
    server: Model,
    direct: Connection,
    /// How many requests have been given to the direct connection, or left out.
    next: usize,
    /// The frames that the last of them got, and that have yet to come through the proxy.
    due: VecDeque<Vec<u8>>,
    /// By tag: the writes that ran directly, and those that ran through the proxy.
    expected: BTreeMap<String, WriteContext>,
    actual: BTreeMap<String, Write>,
    /// The server that its last write ran on, unless there has been a pause since.
    run_id: Option<u32>,
    history: History,
    /// How many requests the client had sent when a [trouble](crate::troubles) last touched it.
    touched: Option<usize>,
    /// The password of a user that it may be has been withdrawn.
    is_rotated: bool,
    /// The offset of the last write that a `WAIT` must speak for.
    unreplicated: u64,
    /// The requests whose writes were answered, or were said to have perhaps run.
    answered: BTreeSet<usize>,
    /// The proxy has refused a request that later ones depend on, and must now close the client.
    must_close: bool,
    /// Its last reply refused a request for a fault, or a large one whose rest the proxy cannot skip.
    may_close: bool,
    /// A request that may change the connection has timed out or been refused, so later replies cannot be
    /// judged.
    is_lost: bool,
    /// The password has been dropped since it connected.
    is_unlocked: bool,
    /// The server has told it that its user may not run `MULTI`.
    is_multi_denied: bool,
    /// The id in its last reply to `HELLO`, until that is taken.
    id: Option<usize>,
    heard: Sequences,
    messages: u64,
}

/// What the oracle must know of the rest of the run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Circumstances<'a> {
    /// A limit on links can be reached.
    pub(crate) is_short_of_links: bool,
    /// A limit on buffers can be.
    pub(crate) is_short_of_memory: bool,
    /// A fault has struck, whomever it has touched.
    pub(crate) has_had_fault: bool,
    /// What the proxy's links lead to.
    pub(crate) server: &'a Model,
}

impl Oracle {
    pub(crate) fn new(scenario: &Scenario, admission: Admission, script: &[Request]) -> Self {
        let mut server = scenario.server();
        server.hide_shared_keys();
        Self {
            admission,
            killed_before: None,
            becomes_blind: script.iter().any(|it| it.text.contains("blind")),
            is_cluster: scenario.is_cluster,
            splits_writes: scenario.is_cluster && scenario.settings.splits_writes,
            has_aborted: false,
            has_feeds: scenario.has_feeds(),
            has_replica: scenario.has_replica(),
            has_rdma: scenario.rdma.is_some(),
            shared_request: scenario.settings.thresholds.shared_request,
            direct: server.connect(0),
            server,
            next: 0,
            due: VecDeque::new(),
            expected: BTreeMap::new(),
            actual: BTreeMap::new(),
            history: History::new(scenario.is_cluster, scenario.settings.cache_staleness),
            run_id: None,
            touched: None,
            is_rotated: false,
            unreplicated: 0,
            answered: BTreeSet::new(),
            must_close: false,
            may_close: false,
            is_lost: false,
            is_unlocked: false,
            is_multi_denied: false,
            id: None,
            heard: Sequences::default(),
            messages: 0,
        }
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.is_lost
    }

    pub(crate) fn history(&mut self) -> &mut History {
        &mut self.history
    }

    /// Takes the news that a trouble touches the client, which has `sent` this many requests.
    pub(crate) fn touch(&mut self, sent: usize) {
        self.touched = Some(sent);
    }

    /// Whether the proxy has a cause to refuse the next request, or to close the client.
    pub(crate) fn is_troubled(&self, now: Circumstances<'_>) -> bool {
        now.is_short_of_links || self.touched.is_some_and(|it| self.settled() <= it)
    }

    /// Whether a trouble has touched the client, and a request that it has sent later has been answered.
    pub(crate) fn has_outlasted_trouble(&self) -> bool {
        self.touched.is_some_and(|it| self.settled() > it)
    }

    pub(crate) fn handle_rotation(&mut self) {
        self.is_rotated = true;
    }

    pub(crate) fn admission(&self) -> Admission {
        self.admission
    }

    /// Takes the news that the server has restarted with no password. A client that had connected would have been
    /// closed, and the proxy may let it in afresh instead, so only its writes are judged from here on.
    pub(crate) fn handle_unlock(&mut self, has_connected: bool) {
        self.server.drop_password();
        match has_connected {
            true => self.is_unlocked = true,
            false => self.direct = self.server.connect(0),
        }
    }

    /// Whether the last of the requests that were `sent` is a write of this user's that has been answered.
    pub(crate) fn has_just_written_as(&self, user: usize, sent: usize) -> bool {
        self.direct.user() == Some(user)
            && self.settled() == sent
            && (sent.checked_sub(1)).is_some_and(|last| self.answered.contains(&last))
    }

    /// Takes the news that the server has closed all connections of the idle client's user.
    pub(crate) fn handle_kill(&mut self) {
        self.killed_before = Some(self.next);
    }

    /// A further fault may hide a kill, as when a failed route is left.
    pub(crate) fn forget_kill(&mut self) {
        self.killed_before = None;
    }

    /// A pause hides the end of links, and may lead to another server.
    pub(crate) fn handle_pause(&mut self) {
        (self.killed_before, self.run_id) = (None, None);
    }

    pub(crate) fn take_id(&mut self) -> Option<usize> {
        self.id.take()
    }

    pub(crate) fn messages(&self) -> u64 {
        self.messages
    }

    /// How many requests have had all their replies.
    pub(crate) fn settled(&self) -> usize {
        self.next - usize::from(!self.due.is_empty())
    }

    /// Counts as answered the next requests that get no reply. Returns whether there were any.
    pub(crate) fn pass_over_silence(&mut self, sent: &[Request]) -> bool {
        let before = self.next;
        while let Some(request) = sent
            .get(self.next)
            .filter(|_| self.due.is_empty() && !self.is_cluster)
            && (request.skips_replies() || self.direct.skips_reply())
        {
            // Silence does not show that a trouble is over.
            self.touched = self.touched.map(|it| it + usize::from(self.next <= it));
            self.send(request);
        }
        self.next > before
    }

    /// Whether a direct connection would have been closed by now, or the proxy must close this one.
    pub(crate) fn is_closed(&self) -> bool {
        self.direct.is_closed() || self.must_close
    }

    pub(crate) fn may_close(&self) -> bool {
        self.may_close
    }

    /// A watch does not count if the user may not run `MULTI`. It then guards no write, and outlasts the client's `EXEC`.
    pub(crate) fn is_in_transaction(&self) -> bool {
        self.direct.is_in_multi() || self.direct.is_watching() && !self.is_multi_denied
    }

    /// Whether the next request may wait for ever directly too.
    pub(crate) fn may_block(&self, script: &[Request]) -> bool {
        let next = script
            .get(self.next)
            .filter(|_| self.due.is_empty() && !self.direct.is_in_multi());
        next.is_some_and(|it| {
            it.name() == "M.FOLLOW" || it.name() == "BLPOP" && it.text.ends_with(" 0")
        })
    }

    /// Takes a write that a server has run in this client's name.
    pub(crate) fn handle_write(&mut self, write: Write) -> Result<(), String> {
        if write.is_misplaced {
            return Err(format!("{} was written on the wrong server", write.tag));
        }
        if write.key == b"debug" && self.admission != Admission::Local {
            return Err(format!("{} ran, and is for local clients", write.tag));
        } else if self.admission == Admission::IfPasswordIsDemanded && !write.is_behind_password {
            return Err(format!(
                "{} ran for a remote client with no password",
                write.tag
            ));
        } else if (self.killed_before).is_some_and(|it| request_of(&write.tag) >= it) {
            return Err(format!("{} ran after its client was killed", write.tag));
        }
        // Its scripts and its state went with the first, and it can tell only by being closed.
        if (self.run_id.replace(write.run_id)).is_some_and(|it| it != write.run_id) {
            return Err(format!(
                "{} ran on another server than the writes before it",
                write.tag
            ));
        }
        match self.actual.insert(write.tag.clone(), write) {
            Some(earlier) => Err(format!("{} ran twice", earlier.tag)),
            None => Ok(()),
        }
    }

    /// Takes the next frame that the client has read. `script` is the requests that it has begun to send.
    pub(crate) fn handle_frame(
        &mut self,
        frame: &[u8],
        script: &[Request],
        now: Circumstances<'_>,
    ) -> Result<(), String> {
        let has =
            |text: &str| frame.starts_with(b"-") && String::from_utf8_lossy(frame).contains(text);
        // Only the primary's being down closes a client.
        let may_be_replicas = self.has_replica
            && script
                .get(self.next)
                .is_some_and(|it| it.name().ends_with("GET"));
        if has(UNREACHABLE) && !self.is_cluster && !may_be_replicas {
            return Err(format!(
                "got {}, where a library must see a close",
                show(frame)
            ));
        }
        let is_proxys = has("rdmux")
            || has("WRONGPASS") && self.is_rotated
            || has("max number of clients")
            || has("LOADING")
            || has("UNBLOCKED")
            || has("CROSSSLOT");
        let rest = frame.get(4..).unwrap_or_default();
        if self.is_lost || self.is_unlocked {
            self.is_lost = true;
            return Ok(());
        } else if has("DENIED") {
            self.must_close = true;
            let is_on_trial = self.admission == Admission::IfPasswordIsDemanded;
            return excuse(is_on_trial && !self.server.demands_password(), frame);
        } else if has("same server as before") {
            self.must_close = true;
            let has_reset = script[..self.next].iter().any(|it| it.name() == "RESET");
            let may_lack_lane = now.has_had_fault || now.is_short_of_links;
            return excuse(self.becomes_blind && (has_reset || may_lack_lane), frame);
        } else if rest.starts_with(&bulk("message")) || rest.starts_with(&bulk("smessage")) {
            self.messages += 1;
            return self.heard.check(frame, &self.direct);
        } else if self.must_close {
            return Err(format!(
                "got {} after a refusal that later requests depend on",
                show(frame)
            ));
        } else if has("cannot buffer")
            || has("unbalanced quotes") && self.is_rotated
            || is_proxys && self.due.is_empty() && self.next >= script.len()
            // A request with several confirmations can time out between two of them.
            || has("--request-timeout") && !self.due.is_empty()
        {
            // It is the last word, whatever was asked.
            self.must_close = true;
            return excuse(
                self.is_troubled(now) || now.is_short_of_memory || has("quotes"),
                frame,
            );
        }
        self.may_close = false;
        while self.due.is_empty() {
            let request = script
                .get(self.next)
                .ok_or_else(|| format!("got {}, unasked", show(frame)))?;
            // Another client may have sent the script. After trouble, this one's own may not have arrived.
            let is_unknown = String::from_utf8_lossy(frame).contains("-NOSCRIPT");
            if (request.name() == "EVALSHA" || self.direct.has_queued("evalsha"))
                && frame != b"+QUEUED\r\n"
                && (!is_unknown
                    || now.is_short_of_links
                    || self.touched.is_some()
                    || self.is_rotated)
            {
                self.server.set_script_known(!is_unknown);
            }
            if is_proxys {
                self.may_close = request.bytes.len() > self.shared_request
                    || self.is_troubled(now)
                    || self.is_rotated && has("--request-timeout");
                return self.handle_refusal(frame, request, now);
            }
            // Somebody else may have changed a watched key, or it may have moved.
            if request.name() == "EXEC"
                && matches!(frame, b"*-1\r\n" | b"_\r\n")
                && self.direct.is_watching()
            {
                self.direct.break_watch();
            }
            let writes = self.send(request);
            if self.direct.is_blocked() {
                self.direct.release();
                let is_element = frame.starts_with(b"*2\r\n") && show(frame).ends_with(" job ");
                let is_timeout =
                    !request.text.ends_with(" 0") && matches!(frame, b"*-1\r\n" | b"_\r\n");
                return if is_element || is_timeout {
                    Ok(())
                } else {
                    Err(mismatch(request, frame, b""))
                };
            }
            self.check_acknowledged(&writes)?;
        }
        let (request, due) = (
            &script[self.next - 1],
            self.due.pop_front().unwrap_or_default(),
        );
        if request.name() == "MULTI" {
            self.is_multi_denied = due.starts_with(b"-NOPERM");
        }
        match (request.name(), frame, &due[..]) {
            ("WAIT", b":1\r\n", [b':', ..]) if self.unreplicated > now.server.acknowledged() => {
                Err(format!(
                    "{} vouched for a write that the replica lacks",
                    request.text
                ))
            }
            ("WAIT", [b':', ..], [b':', ..]) => Ok(()),
            (_, [b':', ..], [b':', ..]) if request.text == "CLIENT ID" => Ok(()),
            // In a cluster the proxy words some errors itself, and a node's come at EXEC.
            (_, [b'-', ..], [b'-', ..]) if self.is_cluster && kind(frame) == kind(&due) => Ok(()),
            (_, b"+QUEUED\r\n", [b'-', ..]) if self.is_cluster => Ok(()),
            ("EXEC", b"*-1\r\n" | b"_\r\n", [b'-', ..]) if self.is_cluster => Ok(()),
            ("EXEC", ..) if without_ids(frame) == without_ids(&due) => Ok(()),
            ("HELLO", [b'*' | b'%', ..], _) if frame[..2] == due[..2] => {
                self.id = frame
                    .rsplit(|&byte| byte == b':')
                    .next()
                    .and_then(|it| number(it.trim_ascii()));
                Ok(())
            }
            // Until a login has opened an RDMA link, the proxy cannot have a malformed request named as such.
            (_, _, [b'-', ..])
                if self.has_rdma
                    && show(frame).contains("NOAUTH")
                    && (show(&due).contains("ERR ") || show(&due).contains("NOPROTO")) =>
            {
                Ok(())
            }
            _ if (self.history).check_reply(self.next - 1, frame, &due, now.server)? => Ok(()),
            _ => Err(mismatch(request, frame, &due)),
        }
    }

    /// Takes an error of the proxy's own, for a request that a direct connection might have run.
    fn handle_refusal(
        &mut self,
        error: &[u8],
        request: &Request,
        now: Circumstances<'_>,
    ) -> Result<(), String> {
        let text = String::from_utf8_lossy(error);
        // It is the server's verdict, and the connection stays as it was.
        if text.starts_with("-WRONGPASS") && matches!(request.name(), "AUTH" | "HELLO" | "auth\0x")
        {
            self.next += 1;
            return Ok(());
        }
        let is_documented = [
            "in a cluster",
            "CROSSSLOT",
            "was pinned",
            "no replica",
            "are shared",
            "for a remote client",
            "EXECABORT rdmux has run this command in part",
        ]
        .iter()
        .any(|it| text.contains(it))
            && !text.contains("has no id");
        let (name, is_in_multi) = (request.name(), self.direct.is_in_multi());
        // After a rotation, only what needs a further link may fail, as a long inline command does. In a
        // cluster, or if replicas serve reads, any request may.
        let is_ordinary = matches!(
            name,
            "GET" | "SET" | "MGET" | "MSET" | "ECHO" | "PING" | "EVAL" | "EVALSHA" | "SCRIPT"
        );
        let is_blind = self.direct.user().is_some_and(|it| USERS[it].0 == "blind");
        let needs_login = self.is_rotated
            && (text.starts_with("-NOAUTH") || text.contains("--request-timeout"))
            && (!is_ordinary
 // Its lane may have been lost, and cannot be opened again.
 || self.touched.is_some() && !self.is_troubled(now) || self.is_cluster
                || self.has_replica
                || is_blind
                || request.bytes[0] != b'*');
        // Any lost link to a node may have been the sign of its restart.
        let is_unproven = text.contains("may have been lost") && now.has_had_fault;
        excuse(
            self.is_troubled(now) || is_documented || needs_login || is_unproven,
            error,
        )?;
        if text.contains("for a remote client") && self.admission == Admission::Local {
            return excuse(false, error);
        }
        // The client is told once.
        if text.contains("may have been lost") {
            self.unreplicated = 0;
        }
        let is_sent_alone = !self.is_cluster || request.text == "EXEC x";
        if text.contains("--request-timeout") && is_sent_alone && (!is_ordinary || is_in_multi) {
            self.is_lost = true;
            return Ok(());
        }
        // The parts of a request that is split may have run, whatever became of the others.
        if (text.contains("may or may not") || text.contains("may have run"))
            && name != "MULTI"
            && name != "WATCH"
            || text.contains("in part")
        {
            self.answered.insert(self.next);
            let writes = self.send(request);
            if text.contains("in part") {
                let ran = self.actual.keys().map(|tag| request_of(tag));
                self.answered.extend(ran.filter(|&it| it < self.next));
            }
            self.answered
                .extend(writes.iter().map(|write| request_of(&write.tag)));
            self.due.clear();
            self.direct.release();
            return Ok(());
        }
        match name {
            _ if needs_login && is_ordinary && !self.is_cluster => {
                self.is_lost = true;
                return Ok(());
            }
            "EXEC" if is_in_multi => {
                self.direct.doom();
                self.send(request);
            }
            _ if is_in_multi => {
                self.direct.doom();
                self.next += 1;
            }
            // The client is left open, but must not get as far as a transaction.
            "WATCH" if needs_login && !self.is_cluster => {
                self.direct.break_watch();
                self.next += 1;
            }
            "WATCH" => {
                self.send(request);
                self.direct.break_watch();
            }
            "MULTI" | "AUTH" | "SELECT" | "RESET" | "HELLO"
                if (name != "HELLO" || request.text.contains("AUTH"))
                    && request.text != "SELECT" =>
            {
                self.must_close = true;
                return Ok(());
            }
            _ => self.next += 1,
        }
        self.due.clear();
        Ok(())
    }

    /// Gives a request to the direct connection, and returns the writes that it makes.
    fn send(&mut self, request: &Request) -> Vec<Write> {
        self.next += 1;
        self.direct.receive(&request.bytes);
        self.server.step(&mut self.direct);
        let mut output = &std::mem::take(self.direct.output())[..];
        while let Some(length) = reply_length(output) {
            self.has_aborted |= output.starts_with(b"-EXECABORT");
            self.due.push_back(output[..length].into());
            output = &output[length..];
        }
        self.heard.retain_subscribed(&self.direct);
        let writes = self.server.take_writes();
        (self.expected).extend(writes.iter().map(|it| (it.tag.clone(), it.context.clone())));
        writes
    }

    /// The writes of a request that has been answered must have run, after those before them.
    fn check_acknowledged(&mut self, writes: &[Write]) -> Result<(), String> {
        self.history.begin_reply();
        for Write { tag, key, .. } in writes {
            let actual = self
                .actual
                .get(tag)
                .ok_or_else(|| format!("{tag} was answered, and never ran"))?;
            if !self.history.check_write(key, actual.offset) {
                return Err(format!("{tag} ran before an earlier request"));
            }
            self.unreplicated = actual.offset;
            self.answered.insert(request_of(tag));
        }
        Ok(())
    }

    /// A request whose write has run, and whose reply the client has not had.
    pub(crate) fn unanswered_write(&self) -> Option<&str> {
        let mut tags = self.actual.keys();
        tags.find(|tag| !self.answered.contains(&request_of(tag)))
            .map(String::as_str)
    }

    /// Checks, once nothing more can run, that each write that did would have run in the same way
    /// directly.
    pub(crate) fn finish(&mut self, script: &[Request]) -> Result<usize, String> {
        if self.is_unlocked {
            return Ok(self.actual.len());
        }
        self.server.set_script_known(true);
        while let Some(request) = script.get(self.next) {
            // Nobody saw whether this transaction committed, so the database is unknown from here on.
            if request.name() == "EXEC"
                && self.direct.is_watching()
                && self.direct.has_queued("select")
            {
                self.actual.retain(|tag, _| request_of(tag) < self.next);
                self.send(request);
                break;
            }
            // Nor did anybody see whether this login worked, or whether a link could be had for this subscription.
            if self.is_rotated && request.text.contains(PASSWORD)
                || (self.has_feeds || self.is_rotated)
                    && matches!(request.name(), "SUBSCRIBE" | "SSUBSCRIBE")
            {
                self.actual.retain(|tag, _| request_of(tag) < self.next);
                break;
            }
            if self.is_cluster && request.name() == "SELECT" {
                self.direct.doom();
            }
            // In a cluster these may have been refused, which would only let more run.
            match self.is_cluster
                && (request.text.contains("PREPARE") || request.text.contains('\0'))
            {
                true => self.next += 1,
                false => drop(self.send(request)),
            }
            self.direct.release();
        }
        for (tag, Write { context, .. }) in &self.actual {
            match self.expected.get(tag) {
                Some(expected) if expected == context => {}
                Some(expected) if self.is_cluster && *expected == context.outside_run() => {}
                // A command that its node refuses aborts only the part that it is in.
                None if self.splits_writes
                    && self.has_aborted
                    && *context != context.outside_run() => {}
                Some(expected) if self.splits_writes && context.is_part_of(expected) => {}
                expected => {
                    return Err(format!(
                        "{tag} ran with {context:?}, and directly with {expected:?}"
                    ));
                }
            }
        }
        Ok(self.actual.len())
    }
}

/// The number of the request that a tag is from.
fn request_of(tag: &str) -> usize {
    tag.split('.')
        .nth(1)
        .and_then(|it| number(it.as_bytes()))
        .unwrap_or(usize::MAX)
}

/// The first word of an error.
fn kind(error: &[u8]) -> &[u8] {
    error.split(|&byte| byte == b' ').next().unwrap_or_default()
}

fn excuse(is_excused: bool, error: &[u8]) -> Result<(), String> {
    if is_excused {
        Ok(())
    } else {
        Err(format!("got {} although nothing is wrong", show(error)))
    }
}

fn mismatch(request: &Request, got: &[u8], due: &[u8]) -> String {
    format!(
        "{:?} got {:?}, and directly {:?}",
        request.text,
        show(got),
        show(due)
    )
}

/// Leaves out the connection's id in each reply to `HELLO`.
fn without_ids(frame: &[u8]) -> String {
    let text = String::from_utf8_lossy(frame);
    let parts = text.split("\nid\r\n:");
    parts
        .map(|it| it.trim_start_matches(char::is_numeric))
        .collect()
}
