//! Rare cases, which about one random run in a million meets.
//!
//! A case shapes a scenario so that it is met often, and says how to tell from a run's events that it has been. So a
//! change to the engine or to the simulator cannot leave it untested unnoticed.

use std::time::Duration;

use fastrand::Rng;
use rdmux_engine::{Mode, ReadFrom};

use crate::scenario::Scenario;
use crate::servers::Fault;
use crate::{attempt, trace, valkey};

/// One rare case.
#[derive(Debug)]
pub struct Case {
    /// What happens in it.
    pub name: &'static str,
    /// Each client's requests.
    pub(crate) scripts: &'static [&'static str],
    needs: &'static [Need],
    /// The events that show it to be met, in order. Each has all the parts that are between its `&`s.
    signs: &'static [&'static str],
}

/// What a case needs of its scenario. Without these it has one server, and no fault or limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Need {
    Cluster,
    Fault(Fault),
    Stop,
    Timeout,
    Rings,
    Password,
    /// Valkey has room for two RDMA links, and no TCP port.
    Scarcity,
    SharedFeeds,
    Cache,
    /// `--max-total-buffer` can be reached.
    LittleMemory,
    /// A few values that are unread fill a client's stream, and its buffer in the proxy.
    NarrowStreams,
}

impl Case {
    /// Runs one seed of it. Returns whether that has met the case, or what went wrong and the run's events.
    pub fn run(&'static self, seed: u64) -> Result<bool, String> {
        let (outcome, events) = trace::record(|| attempt(seed, Some(self)));
        outcome.map_err(|it| format!("{}\n{}, seed {seed}: {it}", events.join("\n"), self.name))?;
        let mut events = events.iter().skip(1);
        let is_seen = |sign: &&str| events.any(|it| sign.split('&').all(|part| it.contains(part)));
        Ok(self.signs.iter().all(is_seen))
    }

    pub(crate) fn scenario(&'static self, rng: &mut Rng) -> Scenario {
        let has = |need| self.needs.contains(&need);
        let mut scenario = loop {
            let it = Scenario::draw(rng);
            if it.is_cluster == has(Need::Cluster)
                && it.rdma.is_some() == has(Need::Rings)
                && it.settings.mode == Mode::Shared
                && it.settings.read_from == ReadFrom::Primary
                && !it.has_cache()
                && it.settings.thresholds.shared_request < 1000
                && !(it.script.demands_password
                    || it.is_short_of_links()
                    || it.is_short_of_memory())
            {
                break it;
            }
        };
        if has(Need::Cache) {
            scenario.add_cache(rng);
        }
        let settings = &mut scenario.settings;
        settings.request_timeout = has(Need::Timeout).then_some(Duration::from_millis(100));
        settings.share_subscriptions = has(Need::SharedFeeds);
        scenario.script.demands_password = has(Need::Password);
        if has(Need::Scarcity) {
            scenario.rdma = Some(valkey::Setting {
                memlock: Default::default(),
                has_tcp: false,
                has_side_upstream: false,
            });
        }
        if has(Need::LittleMemory) {
            settings.max_total_buffer = 9000;
        }
        if has(Need::NarrowStreams) {
            (settings.thresholds.unread, scenario.capacity) = (500, 48);
        }
        let faults = self.needs.iter().filter_map(|need| match *need {
            Need::Fault(fault) => Some(fault),
            _ => None,
        });
        scenario.faults = faults.collect();
        scenario.strikes = 3 * scenario.faults.len();
        scenario.script.has_extra_habits = true;
        (scenario.stops, scenario.clients) = (has(Need::Stop), self.scripts.len());
        scenario.case = Some(self);
        scenario
    }
}

const STALL: Need = Need::Fault(Fault::Stall);
const TIMED_OUT: &str = "gets -ERR rdmux&--request-timeout";
const STOP: &str = "told to stop";

/// Every case.
pub static CASES: &[Case] = &[
    Case {
        name: "a WAIT behind another, from a client that has ended its input",
        scripts: &["SET $k $v; WAIT 1 1; SET $k $v; WAIT 1 1"],
        needs: &[],
        signs: &["is HalfClosed", "writes link&WAIT 1", "writes link&WAIT 1"],
    },
    Case {
        name: "a client that is pinned to a cluster and ends its input",
        scripts: &["CLIENT ID; BLPOP $q 0; SET $k $v"],
        needs: &[Need::Cluster],
        signs: &["is HalfClosed", "writes link&BLPOP", "shuts link"],
    },
    Case {
        name: "a script that is first sent with a large argument",
        scripts: &["EVAL $s 1 {a}k $l; EVALSHA $h 1 {b}k $v; EVALSHA $h 1 {c}k $v"],
        needs: &[Need::Cluster],
        signs: &["as Side", "writes link&SCRIPT LOAD"],
    },
    Case {
        name: "a second subscription to one channel, after a change of route",
        scripts: &["SUBSCRIBE news; PING; PING; SUBSCRIBE news; PING; UNSUBSCRIBE"],
        needs: &[Need::SharedFeeds, Need::Fault(Fault::Reroute)],
        signs: &[
            "gets&subscribe news",
            "told of the topology",
            "gets&subscribe news :1",
        ],
    },
    Case {
        name: "a subscription from a client that waits for memory",
        scripts: &["SET $k $l; SUBSCRIBE news; PING; UNSUBSCRIBE; SET $k $l; SET $k $l"; 4],
        needs: &[Need::Cluster, Need::LittleMemory],
        signs: &[
            "buffers are short",
            "writes link&subscribe news",
            "buffers are short",
        ],
    },
    Case {
        name: "a pin behind a large request",
        scripts: &["SET $k $l; CLIENT ID; SET $k $l"; 3],
        needs: &[Need::Rings],
        signs: &["as Bulk", "writes link&CLIENT ID"],
    },
    Case {
        name: "a swap after a login as a user without INFO",
        scripts: &["SET $k $v; AUTH lost $p; SET $k $v; BLPOP $q 0.01; SET $k $v"],
        needs: &[Need::Fault(Fault::Swap)],
        signs: &["server runs 0.2", "fault: Swap", "writes link&CLIENT INFO"],
    },
    Case {
        name: "a swap under a link opened without INFO",
        scripts: &[
            "AUTH lost $p; SET $k $v; SET $k $v; SET $k $v",
            "SET $k $v; SET $k $v",
        ],
        needs: &[Need::Fault(Fault::Swap)],
        signs: &["server runs 0.1", "fault: Swap", "server runs 1."],
    },
    Case {
        name: "a shutdown after WATCH by a user without MULTI",
        scripts: &["AUTH solo $p; WATCH {a}w; MULTI; SET {a}k $v; EXEC; PING; PING"],
        needs: &[Need::Stop],
        signs: &["gets -NOPERM", STOP, "closes client"],
    },
    Case {
        name: "a slow reader between two waits for a link",
        scripts: &[
            "GET {a}large; GET {a}large; BLPOP $q 0.01; GET {a}large; SELECT 1; GET {a}large",
        ],
        needs: &[Need::Timeout, Need::NarrowStreams, STALL],
        signs: &["fault: Stall", "gets {a}0", "writes link&SELECT 1"],
    },
    Case {
        name: "a rotation as a pinned client's feeds log in",
        scripts: &["CLIENT ID; AUTH app $p; AUTH mute $p; AUTH fixed $p; AUTH lost $p; SET $k $v"],
        needs: &[Need::Cluster, Need::Fault(Fault::Rotate)],
        signs: &["scope is Client", "reads link&WRONGPASS", "closes client"],
    },
    Case {
        name: "a subscriber's feed that is refused a new login",
        scripts: &[
            "HELLO 3; SUBSCRIBE news; AUTH app $p; AUTH mute $p; AUTH fixed $p; AUTH lost $p; PING",
        ],
        needs: &[Need::Cluster, Need::Fault(Fault::Rotate)],
        signs: &["scope is Client", "reads link&WRONGPASS", "closes client"],
    },
    Case {
        name: "a timeout between two confirmations",
        scripts: &["SUBSCRIBE sport news; SUBSCRIBE sport news; PING; PING; UNSUBSCRIBE"],
        needs: &[Need::Timeout, Need::NarrowStreams, STALL],
        signs: &["gets&subscribe sport", TIMED_OUT],
    },
    Case {
        name: "a WAIT after another client's refused SELECT",
        scripts: &["SET {b}k $l; PING; PING; WAIT 1 1", "SELECT 9; SELECT 9"],
        needs: &[Need::Cluster],
        signs: &[
            "server runs 0.0",
            "reads link&out of range",
            "writes link&WAIT 1",
        ],
    },
    Case {
        name: "a shutdown halfway through a feed's frame",
        scripts: &["SUBSCRIBE sport news; PING; PING; PING; PING; PING"; 2],
        needs: &[Need::Stop, Need::SharedFeeds, Need::NarrowStreams],
        signs: &["gets&message", STOP, "reads link&message", "closes link"],
    },
    Case {
        name: "a shutdown with a subscriber's RESET in flight",
        scripts: &["SUBSCRIBE news; RESET; SET $k $v; SUBSCRIBE news; RESET; SET $k $v"],
        needs: &[Need::Stop],
        signs: &["reads client&RESET", STOP, "gets +RESET"],
    },
    Case {
        name: "a large link that changes hands as it is renamed",
        scripts: &["CLIENT SETNAME $n; SET $k $l; SET $k $l; SET $k $l"; 4],
        needs: &[Need::Rings],
        signs: &[
            "as Bulk",
            "as Bulk",
            "writes link&SETNAME name",
            "writes link&SETNAME name",
        ],
    },
    Case {
        name: "two logins that are a timeout apart",
        scripts: &["AUTH app $p; AUTH mute $p; AUTH lost $p; SET $k $v"],
        needs: &[Need::Timeout, STALL],
        signs: &["gets +OK", "fault: Stall", TIMED_OUT],
    },
    Case {
        name: "a timeout in the queue for large links",
        scripts: &["SET $k $l; SET $k $l; SET $k $l"; 5],
        needs: &[Need::Rings, Need::Timeout, STALL],
        signs: &["as Bulk", "as Bulk", "as Side", TIMED_OUT],
    },
    Case {
        name: "a large request that takes a timeout to arrive",
        scripts: &["SET $k $l; SET $k $l; SET $k $l"],
        needs: &[Need::Timeout, Need::NarrowStreams],
        signs: &[
            "as Side",
            "writes link&SET",
            "client 0 sleeps",
            "writes link",
            "gets +OK",
        ],
    },
    Case {
        name: "an UNSUBSCRIBE that one of its nodes holds up",
        scripts: &["SUBSCRIBE $e; UNSUBSCRIBE $e; SUBSCRIBE $e; UNSUBSCRIBE $e"; 2],
        needs: &[Need::Cluster, Need::SharedFeeds, STALL],
        signs: &[
            "gets&subscribe __key",
            "fault: Stall",
            "gets&message",
            "gets&unsubscribe",
        ],
    },
    Case {
        name: "a paused link whose client has more to write",
        scripts: &[
            "PING; PING; PING; GET {a}large; GET {a}large; GET {a}large; GET {a}large; GET {a}large; \
                    GET {a}large; SET $k $l; SET $k $l; SET $k $l",
        ],
        needs: &[Need::NarrowStreams],
        signs: &["as Bulk", "as Bulk"],
    },
    Case {
        name: "a new client long after the checker was silent",
        scripts: &["PING"; 5],
        needs: &[Need::Timeout, STALL],
        signs: &["as Checker", "as Checker", "turn at 12.", "gets +PONG"],
    },
    Case {
        name: "a remote login for which the checker and the lane take turns",
        scripts: &[
            "AUTH $p; SUBSCRIBE news; PING; PING; PING; UNSUBSCRIBE",
            "AUTH app $p; PING",
            "AUTH lost $p; PING",
        ],
        needs: &[Need::Password, Need::Scarcity],
        signs: &[
            "is IfPasswordIsDemanded",
            "as Side",
            "as Checker: NoRoom",
            "as MainLane: NoRoom",
        ],
    },
    Case {
        name: "a write before the login, as the server restarts with no password",
        scripts: &["SET $k $v; SET $k $v; SET $k $v"; 5],
        needs: &[Need::Password, Need::Fault(Fault::Unlock)],
        signs: &["reads link&NOAUTH", "fault: Unlock", "reads link&PONG"],
    },
    Case {
        name: "a killed client that another names",
        scripts: &[
            "HELLO 3; SET $k $v; SET $k $v; SET $k $v; SET $k $v",
            "AUTH app $p; PING; PING; PING; CLIENT UNBLOCK $i; CLIENT UNBLOCK $i",
        ],
        needs: &[Need::Fault(Fault::KillUser(0))],
        signs: &[
            "fault: KillUser",
            "reads link&END",
            "reads client&UNBLOCK",
            "closes client",
        ],
    },
    Case {
        name: "a cached key whose node loses its slot",
        scripts: &["PING"; 2],
        needs: &[
            Need::Cache,
            Need::Cluster,
            Need::Fault(Fault::Demote),
            Need::Fault(Fault::MoveSlot),
        ],
        signs: &["fault: Demote", "writes link&EXISTS", "reads link&MOVED"],
    },
    Case {
        name: "a cache lane that is lost or hangs",
        scripts: &["PING"; 2],
        needs: &[
            Need::Cache,
            Need::Fault(Fault::Reroute),
            Need::Fault(Fault::Kill),
            STALL,
        ],
        signs: &[
            "writes link&PTTL",
            "fault: Stall",
            "writes link&TRACKING",
            "writes link&PTTL",
        ],
    },
    Case {
        name: "a blocked client whose primary is demoted",
        scripts: &["BLPOP $q 0; SET $k $v"; 3],
        needs: &[Need::Cluster, Need::Fault(Fault::Demote)],
        signs: &["reads link&UNBLOCKED", "writes link&BLPOP"],
    },
];
