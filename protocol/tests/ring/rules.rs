//! One ring, driven by hand, for each rule that the simulation cannot tell from luck.

use std::time::{Duration, Instant};

use rdmux_protocol::Violation;
use rdmux_protocol::control::{EXTENSIONS, Features, Grant, HALF_CLOSE, Message, SEVERAL_GRANTS};
use rdmux_protocol::ring::{Config, MAX_GRANTS, Operation, Phase, Ring, Role, Work};

const WINDOW: u32 = 1000;
const ALL: u64 = SEVERAL_GRANTS | HALF_CLOSE;
const QUESTION: Message = Message::GetServerFeature(features(0));

const fn features(bits: u64) -> Features {
    Features {
        select: EXTENSIONS,
        bits,
    }
}

fn grant(address: u64, length: u32) -> Message {
    Message::RegisterXferMemory(Grant {
        address,
        length,
        key: 0,
    })
}

struct Bench {
    ring: Ring,
    now: Instant,
}

impl Bench {
    fn new(role: Role) -> Self {
        Self::with(role, false)
    }

    fn with(role: Role, counts_receives: bool) -> Self {
        let receive = Grant {
            address: 0,
            length: 4 * WINDOW,
            key: 0,
        };
        let mut config = Config::new(role, 1 << 16, receive);
        config.counts_receives = counts_receives;
        config.keepalive = Some(Duration::from_secs(3));
        let now = Instant::now();
        let ring = Ring::new(&config, now);
        Self { ring, now }
    }

    /// A client whose server has granted a large window and offered `bits`.
    fn client(bits: u64) -> Self {
        let mut bench = Self::new(Role::Client);
        assert_eq!(bench.messages(), [QUESTION, grant(0, WINDOW)]);
        bench.receive(grant(0, 1 << 30)).unwrap();
        let answer = Message::GetServerFeature(features(bits));
        bench.receive(answer).unwrap();
        bench
    }

    fn receive(&mut self, message: Message) -> Result<(), Violation> {
        self.ring.handle_control(&message.encode(), self.now)
    }

    fn flush(&mut self) -> Vec<Work> {
        std::iter::from_fn(|| self.ring.poll_work(self.now)).collect()
    }

    /// Flushes, completes at once, and returns the control messages.
    fn messages(&mut self) -> Vec<Message> {
        let mut messages = Vec::new();
        for work in self.flush() {
            if work.signalled {
                self.ring.handle_completion(work.id);
            }
            if let Operation::Send(bytes) = work.operation {
                messages.push(Message::decode(&bytes).unwrap());
            }
        }
        messages
    }

    fn wait(&mut self, millis: u64) -> Vec<Message> {
        self.now += Duration::from_millis(millis);
        self.messages()
    }
}

#[test]
fn a_turn_leaves_as_one_work_request() {
    let mut bench = Bench::client(0);
    (0..100).for_each(|_| bench.ring.commit(30));
    let work = bench.flush();
    assert_eq!(work.len(), 1);
    assert!(matches!(work[0].operation, Operation::Write { target, .. } if target.length == 3000));
}

#[test]
fn few_requests_are_signalled_and_ids_wrap() {
    let mut bench = Bench::client(0);
    let mut signalled = 0;
    for _ in 0..70_000 {
        bench.ring.commit(1);
        let [work] = bench.flush()[..] else {
            panic!("a write was held back");
        };
        if work.signalled {
            signalled += 1;
            bench.ring.handle_completion(work.id);
        }
    }
    assert_eq!(signalled, 70_000 / 32);
}

#[test]
fn a_full_queue_holds_bytes_back_and_then_batches_them() {
    let mut bench = Bench::client(0);
    let mut posted = Vec::new();
    for _ in 0..5000 {
        bench.ring.commit(1);
        posted.extend(bench.flush());
    }
    // The question and the first grant hold two of the 128 slots.
    assert_eq!(posted.len(), 126);
    let last = posted.iter().rfind(|work| work.signalled).unwrap();
    bench.ring.handle_completion(last.id);
    assert_eq!(bench.flush().len(), 1);
    assert_eq!(bench.ring.counters().tx_posted, 5000);
}

#[test]
fn a_stalled_server_keeps_some_receives_and_then_gets_one_batch() {
    for (bits, receives) in [(0, 1024), (ALL, 128 - 16)] {
        let mut bench = Bench::with(Role::Client, true);
        let answer = Message::GetServerFeature(features(bits));
        let mut posted = bench.flush();
        bench.receive(grant(0, 1 << 30)).unwrap();
        bench.receive(answer).unwrap();
        for _ in 0..5000 {
            bench.ring.commit(1);
            posted.extend(bench.flush());
            bench.ring.handle_completion(posted.last().unwrap().id);
        }
        assert!((receives * 3 / 4..receives - 8).contains(&posted.len()));
        assert!(bench.ring.counters().tx_posted < receives as u64);
        bench.receive(answer).unwrap();
        assert!(bench.flush().len() <= 2);
        assert_eq!(bench.ring.counters().tx_posted, 5000);
    }
}

#[test]
fn valkey_gets_the_next_window_when_one_is_full_and_not_yet_read() {
    let mut bench = Bench::client(0);
    for next in 1..4 {
        bench.ring.handle_immediate(WINDOW - 1).unwrap();
        assert_eq!(bench.messages(), []);
        bench.ring.handle_immediate(1).unwrap();
        assert_eq!(bench.messages(), [grant((next * WINDOW).into(), WINDOW)]);
    }
    bench.ring.handle_immediate(WINDOW).unwrap();
    bench.ring.consume(WINDOW as usize - 1);
    assert_eq!(bench.messages(), []);
    bench.ring.consume(1);
    assert_eq!(bench.messages(), [grant(0, WINDOW)]);
}

#[test]
fn rdmux_gets_every_free_window_after_the_features_are_set() {
    let set = Message::SetClientFeature(features(ALL));
    let rest = [1000, 2000, 3000].map(|address| grant(address, WINDOW));
    let mut client = Bench::client(ALL | 1 << 40);
    assert_eq!(client.messages(), [&[set], &rest[..]].concat());

    let mut server = Bench::new(Role::Server);
    assert_eq!(server.messages(), [grant(0, WINDOW)]);
    server.receive(QUESTION).unwrap();
    assert_eq!(
        server.messages(),
        [Message::GetServerFeature(features(ALL))]
    );
    server.receive(set).unwrap();
    assert_eq!(server.messages(), rest);
}

#[test]
fn other_feature_pages_are_empty() {
    let mut server = Bench::new(Role::Server);
    let page = Message::GetServerFeature(Features { select: 0, bits: 0 });
    server.receive(page).unwrap();
    assert_eq!(server.messages()[0], page);
}

#[test]
fn one_keepalive_is_outstanding_however_long_it_takes() {
    let mut bench = Bench::client(0);
    assert_eq!(bench.wait(2999), []);
    bench.now = bench.ring.poll_timeout().unwrap();
    let [keepalive] = bench.flush()[..] else {
        panic!("no keepalive");
    };
    assert!(keepalive.signalled);
    assert_eq!(bench.ring.poll_timeout(), None);
    assert_eq!(bench.wait(3_600_000), []);
    assert_eq!(bench.ring.phase(), Phase::Open);
    bench.ring.handle_completion(keepalive.id);
    assert_eq!(bench.messages(), [Message::Keepalive]);
}

#[test]
fn a_half_close_leaves_the_other_direction_open() {
    let mut bench = Bench::client(ALL);
    bench.messages();
    bench.ring.shutdown();
    assert_eq!(bench.messages(), [Message::EndOfStream]);
    bench.flush();
    assert_eq!(bench.ring.phase(), Phase::HalfClosed);
    bench.ring.handle_immediate(5).unwrap();
    bench.receive(Message::EndOfStream).unwrap();
    assert_eq!(bench.ring.phase(), Phase::Closed);
    assert_eq!(bench.ring.receive_span(), 0..5);
    assert_eq!(bench.ring.handle_immediate(1), Err(Violation::DataAfterEnd));
}

#[test]
fn an_idle_link_to_valkey_closes_in_one_round_trip() {
    let mut bench = Bench::client(0);
    bench.ring.commit(10);
    bench.messages();
    bench.wait(1000);
    bench.ring.shutdown();
    assert_eq!(bench.messages(), [QUESTION]);
    bench.receive(QUESTION).unwrap();
    assert_eq!(bench.ring.phase(), Phase::Closed);
}

#[test]
fn a_busy_valkey_is_fenced_until_it_has_replied() {
    let mut bench = Bench::client(0);
    bench.ring.commit(10);
    bench.ring.shutdown();
    assert_eq!(bench.messages(), [QUESTION]);
    bench.wait(30_000);
    bench.receive(QUESTION).unwrap();

    assert_eq!(bench.wait(10), [QUESTION]);
    bench.ring.handle_immediate(5).unwrap();
    bench.receive(QUESTION).unwrap();
    assert_eq!(bench.ring.phase(), Phase::Closing);

    assert_eq!(bench.wait(10), [QUESTION]);
    bench.receive(QUESTION).unwrap();
    assert_eq!(bench.ring.phase(), Phase::Closed);
}

#[test]
fn a_valkey_that_has_just_been_given_a_window_is_not_taken_for_silent() {
    let mut bench = Bench::client(0);
    for _ in 0..4 {
        bench.messages();
        bench.ring.handle_immediate(WINDOW).unwrap();
    }
    bench.ring.shutdown();
    for _ in 0..3 {
        assert_eq!(bench.wait(10), [QUESTION]);
        bench.receive(QUESTION).unwrap();
    }
    bench.ring.consume(WINDOW as usize);
    assert_eq!(bench.wait(10), [grant(0, WINDOW), QUESTION]);
    bench.receive(QUESTION).unwrap();
    assert_eq!(bench.ring.phase(), Phase::Closing);
}

#[test]
fn a_valkey_that_never_falls_silent_is_left_in_bounded_time() {
    let mut bench = Bench::client(0);
    bench.ring.shutdown();
    let closed = (0..510).any(|_| {
        assert!(bench.wait(10).contains(&QUESTION));
        bench.ring.handle_immediate(1).unwrap();
        bench.receive(QUESTION).unwrap();
        bench.ring.phase() == Phase::Closed
    });
    assert!(closed);
}

#[test]
fn valkeys_client_gets_time_to_read_its_last_reply() {
    let mut bench = Bench::new(Role::Server);
    bench.receive(grant(0, WINDOW)).unwrap();
    bench.ring.commit(5);
    bench.ring.shutdown();
    let last = *bench.flush().last().unwrap();
    bench.wait(2000);
    assert_eq!(bench.ring.phase(), Phase::Closing);
    bench.ring.handle_completion(last.id);
    bench.wait(0);
    bench.wait(499);
    assert_eq!(bench.ring.phase(), Phase::Closing);
    bench.wait(1);
    assert_eq!(bench.ring.phase(), Phase::Closed);
}

#[test]
fn an_overrun_is_refused_at_the_windows_last_byte() {
    let overrun = |announced, room| Err(Violation::Overrun { announced, room });
    for bits in [0, ALL] {
        let mut bench = Bench::client(bits);
        bench.messages();
        bench.ring.handle_immediate(WINDOW - 1).unwrap();
        assert_eq!(bench.ring.handle_immediate(2), overrun(2, 1));
        assert_eq!(bench.ring.handle_immediate(u32::MAX), overrun(u32::MAX, 1));
    }
    let mut ungranted = Bench::new(Role::Server);
    assert_eq!(ungranted.ring.handle_immediate(1), overrun(1, 0));
}

#[test]
fn floods_are_refused_at_their_limits() {
    let mut bench = Bench::new(Role::Server);
    (0..MAX_GRANTS).for_each(|_| bench.receive(grant(0, 1)).unwrap());
    let flood = Violation::Flood("RegisterXferMemory");
    assert_eq!(bench.receive(grant(0, 1)), Err(flood));

    (0..16).for_each(|_| bench.receive(QUESTION).unwrap());
    let flood = Violation::Flood("GetServerFeature");
    assert_eq!(bench.receive(QUESTION), Err(flood));
}

#[test]
fn senseless_messages_are_refused() {
    let cases = [
        (grant(0, 0), Violation::ImpossibleGrant),
        (grant(u64::MAX, 1), Violation::ImpossibleGrant),
        (Message::EndOfStream, Violation::OutOfTurn("EndOfStream")),
        (QUESTION, Violation::OutOfTurn("GetServerFeature")),
        (
            Message::SetClientFeature(features(0)),
            Violation::OutOfTurn("SetClientFeature"),
        ),
    ];
    for (message, violation) in cases {
        assert_eq!(Bench::client(0).receive(message), Err(violation));
    }
}
