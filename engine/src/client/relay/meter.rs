//! Counting the requests and replies that a relay passes on.
//!
//! It changes no byte. It is how a relay knows that it can be closed without cutting a reply or a
//! transaction short.

use rdmux_protocol::command::{Behaviour, Command, Table};
use rdmux_protocol::resp::{Arguments, Boundary, ReplyScanner, RequestStream};
use rdmux_protocol::session::Session;

use super::assumed::Assumed;
use super::scripts::ScriptTap;
use super::stats::Stats;
use crate::driver::unreported::Suspension;
use crate::driver::{Commons, Time};
use crate::links::MAX_LABEL;
use crate::metrics::Tally;

/// This much of a reply shows what it is, and is kept until the rest of it has come.
const START: usize = 64;

const CONFIRMATIONS: [&[u8]; 6] = [
    b"subscribe",
    b"psubscribe",
    b"ssubscribe",
    b"unsubscribe",
    b"punsubscribe",
    b"sunsubscribe",
];

#[derive(Debug)]
pub(super) struct Meter {
    assumed: Assumed,
    /// The last confirmation came as an array, so messages do too. Only the replies can show that, since the server may
    /// have refused a `HELLO`.
    has_array_pushes: bool,
    /// Whether the last confirmation left any subscription: to channels or patterns, and to shard channels.
    is_subscribed: [bool; 2],
    requests: RequestStream,
    /// Whether the current request gets exactly one reply.
    has_one_reply: bool,
    /// About how many confirmations of subscribing and unsubscribing are still to come.
    unconfirmed: usize,
    /// How many replies are due before the first and the last of those. Any further one is a refusal, or comes behind
    /// them all.
    owed_earlier: [usize; 2],
    /// More replies may be owed than `owed` says.
    is_miscounted: bool,
    replies: ReplyScanner,
    /// The first bytes of the reply that is arriving, if it began in an earlier read.
    reply_start: Vec<u8>,
    reply_length: usize,
    stats: Stats,
    /// `MONITOR` output looks like replies that nobody asked for, so this must not go below zero.
    owed: usize,
    /// How many of the owed replies come up to and include that of the last request that may block.
    blocked: usize,
    /// The client may have turned its replies off, so those that are owed may never come.
    is_uncounted: bool,
    /// The bytes in one direction are not RESP, as on a replica's connection, so counting has
    /// stopped.
    is_lost: bool,
    suspension: Option<Suspension>,
    scripts: ScriptTap,
    has_written: bool,
}

/// Whether the start of a reply could be that of the error for a subscription.
fn is_refusal(reply: &[u8]) -> bool {
    let kinds: [&[u8]; 4] = [b"-NOAUTH", b"-NOPERM", b"-MOVED", b"-BUSY"];
    kinds.iter().any(|kind| reply.starts_with(kind))
}

pub(super) fn may_write(behaviour: Behaviour) -> bool {
    use Behaviour::*;
    matches!(behaviour, Write | Script | Block | Unknown)
}

impl Meter {
    /// For a link that is between two requests.
    pub(super) fn new(session: Session, replies: ReplyScanner, owed: usize, stats: Stats) -> Self {
        Self {
            assumed: Assumed::new(session),
            has_array_pushes: false,
            is_subscribed: [false; 2],
            requests: RequestStream::default(),
            has_one_reply: false,
            unconfirmed: 0,
            owed_earlier: [0; 2],
            is_miscounted: false,
            replies,
            reply_start: Vec::new(),
            reply_length: 0,
            stats,
            owed,
            // A lease is pinned with replies owed only when it is blocked.
            blocked: owed,
            is_uncounted: false,
            is_lost: false,
            suspension: None,
            scripts: ScriptTap::default(),
            has_written: false,
        }
    }

    /// Returns how many requests end among the bytes.
    pub(super) fn handle_requests(
        &mut self,
        fresh: &[u8],
        commons: &Commons,
        tally: &mut Tally,
        now: Time,
    ) -> u64 {
        let (mut requests, mut count) = (std::mem::take(&mut self.requests), 0);
        if !self.is_lost {
            requests.scan(fresh, |boundary| match boundary {
                Boundary::Start(request) => {
                    self.has_one_reply = self.handle_start(request, commons, tally, now)
                }
                Boundary::Piece(piece) => self.scripts.handle_piece(piece),
                Boundary::End => {
                    self.scripts.handle_end();
                    count += 1;
                    self.owed += usize::from(self.has_one_reply);
                }
            });
        }
        self.is_lost |= requests.is_lost();
        self.requests = requests;
        count
    }

    /// Takes the start of an array, and says whether it gets exactly one reply.
    #[inline]
    fn handle_start(
        &mut self,
        request: &[u8],
        commons: &Commons,
        tally: &mut Tally,
        now: Time,
    ) -> bool {
        let command = Command::of(request);
        if command.is_unreported() {
            self.suspension = Some(commons.unreported.begin());
        }
        if command.has_script_text() {
            self.scripts.handle_start(request);
        }
        let is_answered = self.follow(command, request);
        self.stats
            .note_request(command, request, is_answered, tally, now);
        is_answered
    }

    /// Notes what a request does to its connection, and says whether it gets exactly one reply.
    #[inline]
    fn follow(&mut self, command: &Command, request: &[u8]) -> bool {
        use Behaviour::*;
        self.has_written |= may_write(command.behaviour());
        match command.behaviour() {
            Read | Write => return true,
            Unknown if Table::is_shareable_module_command(request) => return true,
            Block | Apart | Urgent | Wait | WaitAof | Unknown => self.blocked = self.owed + 1,
            _ => {
                let turns_replies_on = || {
                    Arguments::new(request)
                        .nth(2)
                        .is_some_and(|it| it.eq_ignore_ascii_case(b"on"))
                };
                self.is_uncounted |= command.breaks_reply_order() && !turns_replies_on()
                    || request.contains(&0) && command.behaviour() == Pin
            }
        }
        let is_subscription =
            (self.assumed).handle_request(command.behaviour(), request, self.owed);
        if is_subscription {
            self.owed_earlier[usize::from(self.unconfirmed > 0)..].fill(self.owed);
            self.unconfirmed += Arguments::new(request).remaining().saturating_sub(1).max(1);
        }
        !is_subscription
    }

    pub(super) fn handle_replies(&mut self, mut bytes: &[u8], tally: &mut Tally, now: Time) {
        while !bytes.is_empty() && !self.is_lost {
            let Ok(end) = self.replies.scan(bytes) else {
                self.is_lost = true;
                return;
            };
            let mut start;
            (start, bytes) = bytes.split_at(end.unwrap_or(bytes.len()));
            self.reply_length += start.len();
            if end.is_none() || !self.reply_start.is_empty() {
                let room = START - self.reply_start.len();
                self.reply_start.extend(&start[..start.len().min(room)]);
                start = &self.reply_start;
            }
            if end.is_some() {
                let may_be_push = start[0] == b'>' || self.has_array_pushes || self.unconfirmed > 0;
                let word = may_be_push.then(|| Arguments::new(start).next());
                let word = word.flatten().unwrap_or_default();
                let is_confirmation = CONFIRMATIONS.contains(&word);
                let is_push = match start[0] {
                    b'*' if self.has_array_pushes && word.ends_with(b"message") => {
                        self.is_subscribed.contains(&true)
                    }
                    b'*' if self.has_array_pushes => is_confirmation,
                    b'*' => is_confirmation && self.unconfirmed > 0,
                    first => first == b'>',
                };
                if is_push && is_confirmation {
                    let is_shard = matches!(word, b"ssubscribe" | b"sunsubscribe");
                    self.is_subscribed[usize::from(is_shard)] = !start.ends_with(b"\n:0\r\n");
                }
                if is_push || start[0] == b'%' || start == b"+RESET\r\n" {
                    self.has_array_pushes = start[0] == b'*';
                }
                let answers = usize::from(!is_push);
                let length = std::mem::take(&mut self.reply_length);
                if answers > 0 {
                    self.stats.note_reply(start, length, tally, now);
                }
                // It may be a subscription's refusal, which is then taken for another request's reply.
                let is_doubtful = self.unconfirmed > 0 && self.owed_earlier[0] == 0;
                self.is_miscounted |= is_doubtful && self.owed > 0 && is_refusal(start);
                self.unconfirmed = match (answers, self.owed_earlier[1]) {
                    (0, _) if is_confirmation => self.unconfirmed.saturating_sub(1),
                    (0, _) => self.unconfirmed,
                    (_, 0) => 0,
                    _ => self.unconfirmed,
                };
                if answers > 0 {
                    (self.assumed).handle_reply(start, !is_doubtful && self.owed > 0);
                }
                self.owed_earlier = self.owed_earlier.map(|it| it.saturating_sub(answers));
                self.owed = self.owed.saturating_sub(answers);
                self.blocked = self.blocked.saturating_sub(answers);
                self.reply_start.clear();
                self.suspension
                    .take_if(|_| self.owed == 0 && !self.assumed.session().is_in_multi());
            }
        }
    }

    /// How many bytes of the current request's value need not be seen.
    pub(super) fn rest_of_request(&self) -> usize {
        match self.is_lost || self.scripts.is_copying() {
            true => 0,
            false => self.requests.rest_of_value(),
        }
    }

    /// The same for the current reply.
    pub(super) fn rest_of_reply(&self) -> usize {
        match self.reply_start.len() == START && !self.is_lost {
            true => self.replies.rest_of_value() as usize,
            false => 0,
        }
    }

    /// Accounts for bytes of a request or a reply that were spliced, and so never scanned.
    pub(super) fn skip(&mut self, of_request: usize, of_reply: usize) {
        self.requests.skip(of_request);
        self.replies.skip(of_reply as u64);
        self.reply_length += of_reply;
    }

    /// Whether the client's next byte starts a request.
    pub(super) fn is_between_requests(&self) -> bool {
        self.requests.is_between_requests() && !self.is_lost
    }

    pub(super) fn is_amid_request(&self) -> bool {
        !self.requests.is_between_requests() && !self.is_lost
    }

    /// Whether a reply is owed. Once the link `is_silent`, that of one request which has blocked does not count, nor do
    /// those that may have been turned off.
    pub(super) fn awaits_prompt_reply(&self, is_silent: bool) -> bool {
        self.owed > usize::from(self.blocked > 0 && is_silent)
            && !(self.is_uncounted && is_silent)
            && !self.is_lost
    }

    /// Whether a new link with the session's identity would be as good as this one.
    pub(super) fn is_replaceable(&self) -> bool {
        self.is_settled()
            && self.is_recyclable()
            && !self.session().has_state()
            && self.assumed.is_certain()
            && self.name().len() <= MAX_LABEL
            && !(self.is_uncounted || self.is_miscounted)
    }

    /// The next request with a script that has passed, cut off after that. It comes only once the server has accepted
    /// the session's login, so that no stranger can displace others' scripts.
    pub(super) fn poll_script(&mut self) -> Option<Vec<u8>> {
        self.assumed
            .is_login_accepted()
            .then(|| self.scripts.poll())?
    }

    /// Whether the server has accepted a new login since the last call.
    pub(super) fn poll_login(&mut self) -> bool {
        self.assumed.poll_login()
    }

    pub(super) fn has_written(&self) -> bool {
        self.has_written
    }

    pub(super) fn owed(&self) -> usize {
        self.owed
    }

    /// Whether the server should be answering promptly, and has yet to begin.
    pub(super) fn is_reply_due(&self) -> bool {
        self.owed > 0
            && self.blocked == 0
            && !self.is_uncounted
            && !self.is_lost
            && self.replies.is_between_replies()
    }

    pub(super) fn name(&self) -> &[u8] {
        self.stats.name()
    }

    pub(super) fn session(&self) -> &Session {
        self.assumed.session()
    }

    /// Whether every whole request is known to have had its whole reply, and no transaction is open.
    pub(super) fn is_settled(&self) -> bool {
        self.owed == 0
            && self.replies.is_between_replies()
            && !self.is_lost
            && !self.session().is_in_transaction()
    }

    /// Whether every whole request that gets one reply has had it.
    pub(super) fn is_answered(&self) -> bool {
        self.owed == 0 && self.replies.is_between_replies()
    }

    pub(super) fn is_miscounted(&self) -> bool {
        self.is_miscounted
    }

    pub(super) fn awaits_confirmation(&self) -> bool {
        self.unconfirmed > 0
    }

    /// Whether a `RESET` that was sent now would run promptly, and make the link as good as new.
    pub(super) fn is_recyclable(&self) -> bool {
        self.is_between_requests() && self.blocked == 0 && !self.assumed.has_lasting_state()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::{Arena, ClientId, Time};
    use crate::metrics::Tally;
    use crate::resp::command;

    fn meter() -> Meter {
        let client = Arena::<ClientId, ()>::default().insert_with(|_| ());
        let stats = Stats::new(client, Vec::new(), 0, Time::default());
        Meter::new(Session::default(), ReplyScanner::new(0), 0, stats)
    }

    #[test]
    fn a_confirmation_answers_nothing_whatever_protocol_has_been_asked_for() {
        for change in ["RESET", "HELLO 3"] {
            let (mut meter, tally, now) = (meter(), &mut Tally::default(), Time::default());
            meter.handle_requests(
                format!("HELLO 3\r\nSUBSCRIBE c\r\n{change}\r\nSET k v\r\n").as_bytes(),
                &Commons::default(),
                tally,
                now,
            );
            meter.handle_replies(
                b"-NOAUTH\r\n*3\r\n$9\r\nsubscribe\r\n$1\r\nc\r\n:1\r\n+OK\r\n",
                tally,
                now,
            );
            assert_eq!(meter.owed(), 1);
            meter.handle_replies(b"+OK\r\n", tally, now);
            assert!(meter.is_settled());
        }
    }

    #[test]
    fn a_reply_that_only_resembles_a_push_is_counted() {
        for (change, its_reply, word) in [
            ("PING", "+PONG", "message"),
            ("PING", "+PONG", "can_unsubscribe"),
            ("HELLO 3", "%0", "message"),
        ] {
            let (mut meter, tally, now) = (meter(), &mut Tally::default(), Time::default());
            meter.handle_requests(b"UNSUBSCRIBE\r\n", &Commons::default(), tally, now);
            meter.handle_replies(b"*3\r\n$11\r\nunsubscribe\r\n$-1\r\n:0\r\n", tally, now);
            meter.handle_requests(
                format!("{change}\r\nLRANGE k 0 0\r\n").as_bytes(),
                &Commons::default(),
                tally,
                now,
            );
            let replies = [
                format!("{its_reply}\r\n").into(),
                command(&[word.as_bytes()]),
            ];
            meter.handle_replies(&replies.concat(), tally, now);
            assert!(meter.is_settled(), "{word}");
        }
    }

    #[test]
    fn a_login_is_followed_however_it_is_split_or_else_is_known_not_to_be() {
        for (length, is_followed) in [(2, true), (3000, true), (40_000, false)] {
            let password = vec![b'p'; length];
            let hello = [
                &b"HELLO"[..],
                b"3",
                b"AUTH",
                b"app",
                &password,
                b"SETNAME",
                b"worker",
            ];
            for size in [1, 70, 5000] {
                let (mut meter, tally, now) = (meter(), &mut Tally::default(), Time::default());
                for part in command(&hello).chunks(size) {
                    meter.handle_requests(part, &Commons::default(), tally, now);
                }
                meter.handle_replies(b"%0\r\n", tally, now);
                assert_eq!(meter.is_replaceable(), is_followed, "{length} by {size}");
                if is_followed {
                    let login = meter.session().identity().login.as_ref().unwrap();
                    assert_eq!(
                        (login.password(), meter.name()),
                        (&password[..], &b"worker"[..])
                    );
                }
            }
        }
    }

    #[test]
    fn the_count_is_the_same_however_the_bytes_are_split() {
        let long = "x".repeat(3 * START);
        let requests = [
            command(&[b"SET", b"k", long.as_bytes()]),
            command(&[b"psubscribe", long.as_bytes()]),
            b"\r\n*0\r\nPING\r\nUNSUBSCRIBE\r\n".to_vec(),
            format!("ECHO {long}\r\n").into_bytes(),
        ];
        let replies = b"+OK\r\n*3\r\n$10\r\npsubscribe\r\n+x\r\n:1\r\n+PONG\r\n$1\r\nx\r\n";
        for size in 1..300 {
            let (mut meter, tally, now) = (meter(), &mut Tally::default(), Time::default());
            let counts = requests.concat();
            let count: u64 = (counts
                .chunks(size)
                .map(|part| meter.handle_requests(part, &Commons::default(), tally, now)))
            .sum();
            assert_eq!((count, meter.owed()), (5, 3), "in pieces of {size}");
            for part in replies.chunks(size) {
                assert!(!meter.is_settled());
                meter.handle_replies(part, tally, now);
            }
            assert!(meter.is_settled());
            let timed = tally.commands().filter(|it| it.1.latency.buckets[0] == 1);
            let mut names: Vec<_> = timed.map(|it| it.0).collect();
            names.sort();
            assert_eq!(names, ["echo", "ping", "set"], "in pieces of {size}");
        }
    }
}
