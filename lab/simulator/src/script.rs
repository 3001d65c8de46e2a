//! The requests that a model client makes.
//!
//! A script is made of the things that applications do, and the mistakes that they make, in random
//! order. Every written value starts with a *tag*, `CLIENT.REQUEST.PART`, so that each write that a
//! server runs can be traced to its request. The keys that end in `k` and `j` are *shared*: every
//! client writes and reads them. The other keys that are read never change.

use fastrand::Rng;

use crate::messages::EVENTS;
use crate::model::{COMMON_USERS, DATABASES, Flavour, PASSWORD, TAGS, USERS, encode};

/// The script that `EVAL` runs.
const SET_SCRIPT: &str = "return(redis.call('set',KEYS[1],ARGV[1]))";

/// Stands for the id that some client has had from `HELLO`, until the request is sent.
const NO_ID: &str = "1000000000000000";

/// One request.
#[derive(Clone, Debug)]
pub struct Request {
    /// Its words, with the padding of its values left out.
    pub text: String,
    /// What is sent.
    pub bytes: Vec<u8>,
}

/// What a script may assume.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// Which server it is for.
    pub flavour: Flavour,
    /// Whether it must log in.
    pub demands_password: bool,
    /// The most bytes of padding in a value.
    pub padding: usize,
    /// Whether it may use names that only some of a real server's hash seeds would accept.
    pub has_misspellings: bool,
    /// Whether it may also call scripts by name, listen for keyspace events, be a user without `MULTI`, and try
    /// what the server keeps for local clients.
    pub has_extra_habits: bool,
    /// Whether it often reads the same few keys many times, as a cache needs.
    pub rereads: bool,
}

/// The keys that scripts read, with their databases and values.
pub fn constants(padding: usize) -> impl Iterator<Item = (usize, String, String)> {
    (0..DATABASES).flat_map(move |database| {
        TAGS.iter().flat_map(move |tag| {
            let value = |size| format!("{tag}{database}{}", "~".repeat(size));
            [("small", value(0)), ("large", value(padding))]
                .map(|(name, value)| (database, format!("{tag}{name}"), value))
        })
    })
}

/// Makes the script of the client of this number.
pub fn generate(client: usize, setting: Setting, rng: &mut Rng) -> Vec<Request> {
    let mut writer = Writer {
        client,
        setting,
        rng,
        requests: Vec::new(),
    };
    // Each client does only some kinds of thing, so that rare ones are not always drowned out.
    let kinds = HABITS + EXTRA_HABITS * u8::from(setting.has_extra_habits);
    let habits: Vec<u8> = (0..writer.rng.usize(1..6))
        .map(|_| writer.rng.u8(..kinds))
        .collect();
    writer.greet();
    if setting.rereads {
        writer.reread();
    }
    for _ in 0..writer.rng.usize(1..10) {
        let habit = habits[writer.rng.usize(..habits.len())];
        writer.act(habit);
        if setting.rereads && writer.rng.u8(..4) == 0 {
            writer.reread();
        }
    }
    match writer.rng.u8(..20) {
        0 => writer.add("QUIT"),
        1 => writer.requests.push(Request {
            text: "*x".into(),
            bytes: b"*x\r\n".into(),
        }),
        _ => {}
    }
    writer.requests
}

/// Makes a script of these requests, which are in the form that [`Writer::add`] takes. Any rereading follows them.
pub(crate) fn spell(client: usize, lines: &str, setting: Setting, rng: &mut Rng) -> Vec<Request> {
    let mut writer = Writer {
        client,
        setting,
        rng,
        requests: Vec::new(),
    };
    writer.add(lines);
    if setting.rereads {
        (0..4).for_each(|_| writer.reread());
    }
    writer.requests
}

const HABITS: u8 = 20;
const EXTRA_HABITS: u8 = 9;

struct Writer<'a> {
    client: usize,
    setting: Setting,
    rng: &'a mut Rng,
    requests: Vec<Request>,
}

impl Writer<'_> {
    fn greet(&mut self) {
        if self.setting.demands_password {
            if self.rng.u8(..4) == 0 {
                self.add_one_of(&[
                    "PING",
                    "SET $k $v",
                    "AUTH app no",
                    "HELLO 3",
                    "MULTI",
                    "BLPOP $q 0",
                ]);
            }
            self.add_one_of(&["AUTH $p", "AUTH $u $p", "HELLO 3 AUTH $u $p SETNAME $n"]);
        } else if self.rng.u8(..4) == 0 {
            self.add_one_of(&["AUTH $u $p", "HELLO 3", "SELECT 1", "CLIENT SETNAME $n"]);
        }
    }

    fn act(&mut self, habit: u8) {
        match habit {
            0 | 1 => (0..self.rng.usize(1..8)).for_each(|_| self.add_data_command("$t")),
            2 => {
                let tag = self.tag();
                (0..self.rng.usize(2..8)).for_each(|_| self.add_data_command(tag));
            }
            3..=5 => self.transact(habit == 5),
            6 => self.add_one_of(&[
                "MSET $k $v $k $v",
                "MGET $tsmall $tlarge $tnone",
                "MGET $k $k",
                "MSETEX 2 $k $v $k $v",
            ]),
            7 => self.add_one_of(&[
                "SELECT 0", "SELECT 1", "SELECT 9", "SELECT", "HELLO 2", "HELLO 3", "HELLO 4",
            ]),
            8 => self.add_one_of(&[
                "AUTH $u $p",
                "AUTH $u no",
                "HELLO 3 AUTH $u $p",
                "HELLO 2 AUTH $u no",
            ]),
            9 => self.add_one_of(&[
                "CLIENT SETNAME $n",
                "CLIENT GETNAME",
                "HELLO 2 SETNAME $n",
                "CLIENT ID",
                "HELLO 2; CLIENT UNBLOCK $i",
                "CLIENT UNBLOCK $i",
            ]),
            10 => self.add_one_of(&[
                "BLPOP $q 0",
                "BLPOP $q 0.01",
                "BLPOP $q 0.01",
                "M.FOLLOW $k",
            ]),
            11 => self.add("SET $k $v; WAIT 1 1"),
            12 => {
                self.add_one_of(&[
                    "SUBSCRIBE news",
                    "SUBSCRIBE news sport",
                    "SSUBSCRIBE {a}feed",
                ]);
                self.add_one_of(&["PING", "GET $tsmall", "SET $k $v"]);
                self.add("UNSUBSCRIBE sport; UNSUBSCRIBE; SUNSUBSCRIBE {a}feed");
            }
            13 => self.add("M.IMPORT PREPARE row $n; M.IMPORT SET $k row $v"),
            14 => self.add_one_of(&[
                "NOSUCH",
                "GET",
                "EXEC",
                "DISCARD",
                "UNWATCH",
                "EXEC x",
                "CLIENT NOSUCH",
            ]),
            15 => {
                self.add("RESET");
                self.greet();
            }
            16 if self.setting.has_misspellings => {
                self.add_one_of(&[
                    "select\0x 1",
                    "auth\0x $u $p",
                    "client reply\0x skip; ECHO $v",
                    "client reply\0$l skip; ECHO $v",
                    "select\0$v 1",
                ]);
            }
            17 => self.add_one_of(&[
                "SET $k $l",
                "ECHO $l",
                "GET $tlarge",
                "MSET {b}1 $l {b}2 $l",
            ]),
            18 => self.add("WATCH $tw; GET $tsmall; UNWATCH"),
            20 | 21 => {
                self.add_one_of(&["EVAL $s 1 $k $v", "SCRIPT LOAD $s"]);
                self.add_one_of(&[
                    "EVALSHA $h 1 $k $v; EVALSHA $h 1 $k $v",
                    "MULTI; EVALSHA $h 1 $k $v; EXEC",
                    "EVALSHA $h 1 $k $v; WAIT 1 1",
                ]);
            }
            22 => self.add("AUTH solo $p"),
            23..=27 => self.listen(),
            28 => self.add_one_of(&["DEBUG LOG $v", "DEBUG LOG $l", "MULTI; DEBUG LOG $v; EXEC"]),
            _ => self.add_data_command("$t"),
        }
    }

    fn reread(&mut self) {
        let tag = self.tag();
        for _ in 0..self.rng.usize(..50) {
            let line = match self.rng.u8(..16) {
                0 => "SET $tk $v",
                1 => "GET $tlarge",
                2 => "GET $tnone",
                3 => "GET $k",
                4 | 5 => "GET $tj",
                6 | 7 => "MGET $tj $tk",
                _ => "GET $tk",
            };
            self.add(&line.replace("$t", tag));
        }
    }

    /// Subscribes, and does other things meanwhile.
    fn listen(&mut self) {
        for _ in 0..self.rng.usize(1..10) {
            self.add_one_of(&[
                "SUBSCRIBE news",
                "SUBSCRIBE sport news",
                "SUBSCRIBE $e",
                "SSUBSCRIBE {a}feed",
                "UNSUBSCRIBE news",
                "UNSUBSCRIBE $e",
                "PING",
                "GET $tlarge",
                "SET $k $v",
                "AUTH $u $p",
            ]);
        }
        self.add("UNSUBSCRIBE news sport $e; SUNSUBSCRIBE {a}feed");
    }

    fn add_data_command(&mut self, tag: &str) {
        let choices = [
            "SET $tk $v",
            "SET $tk $v",
            "SET $tj $v",
            "GET $tsmall",
            "GET $tlarge",
            "GET $tnone",
            "GET $tk",
            "GET $tk",
            "MGET $tj $tk",
            "ECHO $v",
            "PING",
            "EVAL $s 1 $tk $v",
            "MSET $tk $v $tj $v",
        ];
        let choice = choices[self.rng.usize(..choices.len())];
        // All the keys of one command have one slot.
        let tag = if tag == "$t" { self.tag() } else { tag };
        self.add(&choice.replace("$t", tag));
    }

    fn transact(&mut self, is_clumsy: bool) {
        let tag = self.tag();
        for _ in 0..self.rng.usize(..4) / 2 + usize::from(is_clumsy && self.rng.bool()) {
            let tag = if is_clumsy { "$t" } else { tag };
            self.add(&format!("WATCH {tag}w"));
            if self.rng.u8(..4) == 0 {
                self.add_one_of(&[
                    "GET $tsmall",
                    "CLIENT ID",
                    "CLIENT GETNAME",
                    "SET $k $l",
                    "SELECT 0",
                ]);
            }
        }
        self.add("MULTI");
        for _ in 0..self.rng.usize(..4) {
            self.add_data_command(tag);
            if is_clumsy && self.rng.bool() {
                self.add_one_of(&[
                    "NOSUCH",
                    "GET",
                    "MULTI",
                    "WATCH $tw",
                    "DISCARD x",
                    "EXEC x",
                    "SELECT 1",
                    "UNWATCH",
                    "BLPOP $tnone 0.01",
                    "SET $k $l",
                    "CLIENT SETNAME $n",
                    "MSETEX 2 $k $v $k $v",
                    "SET $k \"$v\"~",
                ]);
            }
        }
        self.add_one_of(&["EXEC", "EXEC", "EXEC", "DISCARD"]);
    }

    fn tag(&mut self) -> &'static str {
        TAGS[self.rng.usize(..TAGS.len())]
    }

    fn add_one_of(&mut self, choices: &[&str]) {
        let choice = choices[self.rng.usize(..choices.len())];
        self.add(choice);
    }

    /// Adds requests, with each `$` and the letter after it replaced by something of that kind.
    fn add(&mut self, lines: &str) {
        // Redis refuses a word with quotes in part of it, and closes the connection.
        let is_possible =
            |line: &&str| !line.contains('"') || self.setting.flavour == Flavour::Valkey;
        for line in lines.split("; ").filter(is_possible).collect::<Vec<_>>() {
            let (mut pieces, mut part) = (line.split('$'), 0);
            let mut text = pieces.next().unwrap_or_default().to_owned();
            for piece in pieces {
                text += &(self.fill(piece.as_bytes()[0], &mut part) + &piece[1..]);
            }
            let is_inline =
                text.contains('"') || self.rng.u8(..16) == 0 && !text.contains(['\0', '\'']);
            let bytes = match is_inline {
                true => format!("{text}\r\n").into_bytes(),
                false => encode(&text.split(' ').collect::<Vec<_>>()),
            };
            self.requests.push(Request {
                text: text.replace('~', ""),
                bytes,
            });
        }
    }

    fn fill(&mut self, kind: u8, part: &mut usize) -> String {
        match kind {
            b't' => self.tag().into(),
            b'k' => format!("{}k", self.tag()),
            b'q' => format!("{}queue", self.tag()),
            b'u' => USERS[self.rng.usize(..COMMON_USERS)].0.into(),
            b'p' => PASSWORD.into(),
            b'n' => format!("name{}-{}", self.client, self.requests.len()),
            b'i' => NO_ID.into(),
            b's' => SET_SCRIPT.into(),
            b'h' => sha1_smol::Sha1::from(SET_SCRIPT).digest().to_string(),
            b'e' => EVENTS.into(),
            _ => {
                *part += 1;
                let is_large = kind == b'l' || self.rng.u8(..12) == 0;
                let padding = if is_large {
                    self.rng.usize(..=self.setting.padding)
                } else {
                    0
                };
                format!(
                    "{}.{}.{part}{}",
                    self.client,
                    self.requests.len(),
                    "~".repeat(padding)
                )
            }
        }
    }
}

impl Request {
    /// What is sent, if this is the latest id that the proxy has given to a client.
    pub(crate) fn naming(&self, id: Option<usize>) -> Vec<u8> {
        match id.filter(|_| self.text.ends_with(NO_ID)) {
            Some(id) => String::from_utf8_lossy(&self.bytes)
                .replace(NO_ID, &format!("{id}"))
                .into(),
            None => self.bytes.clone(),
        }
    }

    /// Whether it asks for no reply, to itself or to the next request.
    pub fn skips_replies(&self) -> bool {
        self.text.ends_with(" skip")
    }

    /// Whether it logs in as this one of the [`USERS`].
    pub(crate) fn logs_in_as(&self, user: usize) -> bool {
        self.text
            .contains(&format!(" {} {PASSWORD}", USERS[user].0))
            || user == 0 && self.text == format!("AUTH {PASSWORD}")
    }

    /// Its first word.
    pub fn name(&self) -> &str {
        self.text.split(' ').next().unwrap_or_default()
    }
}
