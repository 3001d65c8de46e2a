//! The counts by which a reader can tell that the runs did something.

use std::fmt;

/// How much a run, or many, has done.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Runs.
    pub seeds: u64,
    /// Turns of the engine.
    pub turns: u64,
    /// Requests that the engine took.
    pub requests: u64,
    /// Writes that ran, and were checked.
    pub writes: u64,
    /// Reads of shared keys that were checked.
    pub reads: u64,
    /// Reads that the cache answered.
    pub hits: u64,
    /// Clients that a fault touched, and that were held to the full standard again after it.
    pub recoveries: u64,
    /// Faults that struck.
    pub faults: u64,
    /// Clients that a kill had to close.
    pub kills: u64,
    /// Clients that had to outlast a change of server in a pause.
    pub moves: u64,
    /// Clients that were pinned.
    pub pins: u64,
    /// Published messages that clients got, and that were checked.
    pub messages: u64,
    /// Keys that were read from a replica.
    pub replica_reads: u64,
    /// RDMA links that were parked and used again.
    pub reuses: u64,
}

impl Tally {
    /// Adds another's counts to it.
    pub fn add(&mut self, other: &Self) {
        self.seeds += other.seeds;
        self.turns += other.turns;
        self.requests += other.requests;
        self.writes += other.writes;
        self.reads += other.reads;
        self.hits += other.hits;
        self.recoveries += other.recoveries;
        self.faults += other.faults;
        self.kills += other.kills;
        self.moves += other.moves;
        self.pins += other.pins;
        self.messages += other.messages;
        self.replica_reads += other.replica_reads;
        self.reuses += other.reuses;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            seeds,
            turns,
            requests,
            writes,
            reads,
            hits,
            recoveries,
            faults,
            kills,
            moves,
            pins,
            messages,
            replica_reads,
            reuses,
        } = self;
        write!(
            f,
            "{seeds} seeds passed: {turns} turns, {requests} requests, {writes} writes, {reads} shared reads, {hits} cache hits, {faults} faults, {recoveries} recoveries, \
             {kills} clients killed, {moves} moved in pauses, {pins} pins, {messages} messages, {replica_reads} reads from replicas, {reuses} RDMA links reused"
        )
    }
}
