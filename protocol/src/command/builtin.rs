//! The commands of Redis 6 to 8 and of Valkey. A subcommand is written `client|list`.

use super::Behaviour::*;
use super::keys::Extent::{AllBut, Counted, Fixed, Part};
use super::keys::KeySpec;
use super::{
    CHANNELS, CONTAINER, Command, HIDDEN_KEYS, Merge, READ_ONLY, Routing, SCRIPT_TEXT, STREAM_READ,
    UNCOUNTED_REPLIES, UNREPORTED,
};
use crate::resp::Arguments;
use Routing::{AllNodes, BySlot, ClusterView, EachKey, OneNode, Primaries, Scan};

const FIRST: KeySpec = KeySpec::at(1, Fixed(0));
const SECOND: KeySpec = KeySpec::at(2, Fixed(0));
const FIRST_TWO: KeySpec = KeySpec::at(1, Fixed(1));
const ALL: KeySpec = KeySpec::at(1, AllBut(0));
const STREAMS: KeySpec = KeySpec::at(1, Part(2)).after(b"streams").unwrap();
const GROUP_STREAMS: KeySpec = KeySpec::at(4, Part(2)).after(b"streams").unwrap();

const fn counted(at: u8) -> KeySpec {
    let (count_at, first_at) = (0, 1);
    KeySpec::at(at, Counted { count_at, first_at })
}

const fn geo_store(options_at: u8) -> Command {
    let option = KeySpec::at(options_at, Fixed(0));
    (WRITE.with_keys(FIRST))
        .with_keys(option.after(b"store").unwrap())
        .with_keys(option.after(b"storedist").unwrap())
}

/// It changes no data, and is not about keys.
const QUERY: Command = Command::new(Read);
const READ: Command = QUERY.flagged(READ_ONLY);
const WRITE: Command = Command::new(Write);
const BLOCK: Command = Command::new(Block);
const SCRIPT: Command = Command::new(Script).with_keys(counted(2));
const URGENT: Command = Command::new(Urgent);
const APART: Command = Command::new(Apart);
pub(super) const PIN: Command = Command::new(Pin);
const UNKNOWN: Command = Command::new(Unknown).flagged(HIDDEN_KEYS);

#[rustfmt::skip]
const COMMANDS: &[(Command, &str)] = &[
    (READ.with_keys(FIRST),
        "bitcount bitfield_ro bitpos dump expiretime geodist geohash geopos georadius_ro \
         georadiusbymember_ro geosearch get getbit getrange hexists hexpiretime hget hgetall hkeys \
         hlen hmget hpexpiretime hpttl hrandfield hscan hstrlen httl hvals lindex llen lpos lrange \
         pexpiretime pttl scard sismember smembers smismember srandmember sscan strlen substr ttl \
         type xlen xpending xrange xrevrange zcard zcount zlexcount zmscore zrandmember zrange \
         zrangebylex zrangebyscore zrank zrevrange zrevrangebylex zrevrangebyscore zrevrank zscan \
         zscore"),
    (READ.with_keys(FIRST).flagged(HIDDEN_KEYS), "sort_ro"),
    (READ.with_keys(SECOND),
        "memory|usage object|encoding object|freq object|idletime object|refcount \
         xinfo|consumers xinfo|groups xinfo|stream"),
    (READ.with_keys(FIRST_TWO), "lcs"),
    (READ.with_keys(ALL), "sdiff sinter sunion"),
    (READ.with_keys(ALL).routed(EachKey(Merge::Sum)), "exists touch"),
    (READ.with_keys(ALL).routed(EachKey(Merge::Values)), "mget"),
    (READ.with_keys(counted(1)), "sintercard zdiff zinter zintercard zunion"),
    (READ.flagged(HIDDEN_KEYS), "stralgo"),
    (READ.routed(Primaries(Merge::Sum)), "dbsize"),
    (READ.routed(Primaries(Merge::Union)), "keys"),
    (READ.routed(Primaries(Merge::AnyValue)), "randomkey"),
    (READ.routed(Scan), "scan"),
    (READ.with_keys(FIRST).flagged(CHANNELS), "clusterscan"),
    (READ.with_keys(STREAMS).flagged(STREAM_READ), "xread"),

    (WRITE.with_keys(FIRST),
        "append bitfield decr decrby delifeq expire expireat geoadd getdel getex getset hdel \
         hexpire hexpireat hgetdel hgetex hincrby hincrbyfloat hmset hpersist hpexpire hpexpireat \
         hset hsetex hsetnx incr incrby incrbyfloat linsert lpop lpush lpushx lrem lset ltrim move \
         persist pexpire pexpireat pfadd psetex restore restore-asking rpop rpush rpushx sadd set \
         setbit setex setnx setrange spop srem xack xadd xautoclaim xclaim xdel xsetid xtrim zadd \
         zincrby zpopmax zpopmin zrem zremrangebylex zremrangebyrank zremrangebyscore"),
    (WRITE.with_keys(FIRST).flagged(HIDDEN_KEYS), "sort"),
    (WRITE.with_keys(FIRST).flagged(CHANNELS), "spublish"),
    (WRITE.with_keys(SECOND), "pfdebug xgroup"),
    (WRITE.with_keys(FIRST_TWO),
        "copy geosearchstore lmove rename renamenx rpoplpush smove zrangestore"),
    (WRITE.with_keys(ALL), "pfcount pfmerge sdiffstore sinterstore sunionstore"),
    (WRITE.with_keys(ALL).routed(EachKey(Merge::Sum)), "del unlink"),
    (WRITE.with_keys(ALL.every(2)).routed(EachKey(Merge::Same)), "mset"),
    (WRITE.with_keys(ALL.every(2)), "msetnx"),
    (WRITE.with_keys(counted(1).every(2)), "msetex"),
    (WRITE.with_keys(KeySpec::at(2, AllBut(0))), "bitop"),
    (WRITE.with_keys(counted(1)), "lmpop zmpop"),
    (WRITE.with_keys(FIRST).with_keys(counted(2)), "zdiffstore zinterstore zunionstore"),
    (geo_store(6), "georadius"),
    (geo_store(5), "georadiusbymember"),
    (WRITE.with_keys(GROUP_STREAMS).flagged(STREAM_READ), "xreadgroup"),
    (WRITE, "publish"),
    (WRITE.flagged(UNREPORTED), "swapdb"),
    (WRITE.routed(Primaries(Merge::Same)),
        "flushall flushdb function|delete function|flush function|load function|restore"),
    (WRITE.routed(OneNode), "cluster|flushslot"),
    (WRITE.routed(OneNode).flagged(HIDDEN_KEYS), "migrate"),
    (WRITE.routed(OneNode).flagged(CONTAINER | UNREPORTED), "debug"),
    (WRITE.flagged(CONTAINER), "function"),

    (BLOCK.with_keys(KeySpec::at(1, AllBut(1))), "blpop brpop bzpopmax bzpopmin"),
    (BLOCK.with_keys(FIRST_TWO), "blmove blmovem brpoplpush"),
    (BLOCK.with_keys(counted(2)), "blmpop bzmpop"),
    (BLOCK.with_keys(STREAMS).flagged(READ_ONLY), "xread|block"),
    (BLOCK.with_keys(GROUP_STREAMS), "xreadgroup|block"),

    (SCRIPT, "evalsha fcall"),
    (SCRIPT.flagged(SCRIPT_TEXT), "eval"),
    (SCRIPT.flagged(SCRIPT_TEXT | READ_ONLY), "eval_ro"),
    (SCRIPT.flagged(READ_ONLY), "evalsha_ro fcall_ro"),

    // With tracking off, the first three only say so.
    (QUERY,
        "client|caching client|getredir client|trackinginfo client|help cluster|help cluster|info \
         cluster|keyslot command commandlog|help echo lastsave latency|help lolwut pfselftest ping \
         role slowlog|help time"),
    (QUERY.flagged(CONTAINER), "acl config memory module object pubsub script xinfo"),
    (QUERY.routed(OneNode).flagged(CONTAINER), "cluster commandlog latency slowlog"),
    (QUERY.routed(OneNode),
        "client|unblock memory|doctor memory|malloc-stats memory|purge memory|stats \
         module|load module|loadex module|unload replicaof script|show slaveof"),
    (QUERY.routed(BySlot), "cluster|countkeysinslot cluster|getkeysinslot"),
    (QUERY.routed(ClusterView),
        "cluster|myid cluster|myshardid cluster|nodes cluster|shards cluster|slots readwrite"),
    (QUERY.routed(Primaries(Merge::Same)),
        "bgrewriteaof bgsave commandlog|reset save slowlog|reset"),
    (QUERY.routed(Primaries(Merge::Report)), "commandlog|get info slowlog|get"),
    (QUERY.routed(Primaries(Merge::Sum)), "commandlog|len pubsub|numpat slowlog|len"),
    (QUERY.routed(Primaries(Merge::SumByName)), "pubsub|numsub pubsub|shardnumsub"),
    (QUERY.routed(Primaries(Merge::Union)), "pubsub|channels pubsub|shardchannels"),
    (QUERY.routed(Primaries(Merge::Min)), "script|exists"),
    (QUERY.routed(AllNodes(Merge::Same)).flagged(UNREPORTED), "acl|deluser acl|load acl|setuser"),
    (QUERY.routed(AllNodes(Merge::Same)),
        "acl|save config|resetstat config|rewrite config|set \
         script|flush"),
    (QUERY.routed(AllNodes(Merge::AnySuccess)).flagged(SCRIPT_TEXT), "script|load"),

    (APART.routed(OneNode), "client|kill client|list cluster|setslot failover"),
    (URGENT.routed(Primaries(Merge::AnySuccess)), "function|kill script|kill"),
    (URGENT.routed(OneNode), "function|stats shutdown"),
    (Command::new(Pause).routed(OneNode), "client|pause"),
    (Command::new(Unpause).routed(OneNode), "client|unpause"),

    (PIN,
        "client|capa client|id client|import-source client|info client|no-evict client|no-touch \
         client|tracking debug|client-enforce-reply-list debug|mark-internal-client \
         debug|protocol himport psubscribe punsubscribe script|debug subscribe unsubscribe"),
    (PIN.with_keys(ALL).flagged(CHANNELS), "ssubscribe sunsubscribe"),
    (PIN.routed(ClusterView), "asking readonly"),
    (PIN.flagged(UNCOUNTED_REPLIES), "client|reply cluster|syncslots psync replconf sync"),
    (PIN.flagged(UNCOUNTED_REPLIES).routed(OneNode), "monitor"),

    (Command::new(Multi), "multi"),
    (Command::new(Exec), "exec"),
    (Command::new(Discard), "discard"),
    (Command::new(Watch).with_keys(ALL), "watch"),
    (Command::new(Unwatch), "unwatch"),
    (Command::new(Wait), "wait"),
    (Command::new(WaitAof), "waitaof"),
    (Command::new(Auth), "auth"),
    (Command::new(Hello), "hello"),
    (Command::new(Select), "select"),
    (Command::new(Reset), "reset"),
    (Command::new(Quit), "quit"),
    (Command::new(Http), "post host:"),
    (Command::new(SetName), "client|setname"),
    (Command::new(GetName), "client|getname"),
    (Command::new(SetInfo), "client|setinfo"),
    (Command::new(UnknownClient).flagged(CONTAINER), "client"),
];

/// The subcommands with no entry of their own that any one node of a cluster can answer.
pub(super) const FOR_ANY_NODE: &[(&str, &str)] = &[
    ("acl", "cat dryrun genpass getuser list log users whoami"),
    ("config", "get info"),
    ("function", "dump list"),
    ("module", "list"),
];

/// The commands of the modules that come with Redis 8 and Valkey, where they neither leave state on
/// their connection nor wait for another client. `TS.READ` does wait, and so is missing.
pub(super) const SHAREABLE_MODULE_COMMANDS: &[(&str, &str)] = &[
    (
        "bf.",
        "add card exists info insert load loadchunk madd mexists reserve scandump",
    ),
    (
        "cf.",
        "add addnx count del exists info insert insertnx loadchunk mexists reserve scandump",
    ),
    ("cms.", "incrby info initbydim initbyprob merge query"),
    (
        "ft.",
        "_list aggregate aliasadd aliasdel aliasupdate alter config create cursor dictadd dictdel \
         dictdump dropindex explain explaincli hybrid info profile search spellcheck sugadd sugdel \
         sugget suglen syndump synupdate tagvals",
    ),
    (
        "json.",
        "arrappend arrindex arrinsert arrlen arrpop arrtrim clear debug del forget get merge mget \
         mset numincrby nummultby objkeys objlen resp set strappend strlen toggle type",
    ),
    (
        "tdigest.",
        "add byrank byrevrank cdf create info max merge min quantile rank reset revrank \
         trimmed_mean",
    ),
    ("topk.", "add count incrby info list query reserve"),
    (
        "ts.",
        "add alter create createrule decrby del deleterule get incrby info madd mget mrange \
         mrevrange queryindex range revrange",
    ),
    (
        "v",
        "add card dim emb getattr info ismember links randmember range rem setattr sim",
    ),
];

#[inline]
pub(super) fn find(request: &[u8]) -> &'static Command {
    let mut arguments = Arguments::new(request);
    let is_empty = arguments.remaining() == 0;
    let Some(name) = arguments.next() else {
        return if is_empty { &UNKNOWN } else { &PIN };
    };
    match lookup(name, b"") {
        Some(command) if !command.has(CONTAINER | STREAM_READ) => command,
        Some(command) => refine(command, name, arguments),
        None if name.contains(&0) => &PIN,
        None => &UNKNOWN,
    }
}

fn refine(command: &'static Command, name: &[u8], mut rest: Arguments<'_>) -> &'static Command {
    if command.has(STREAM_READ) {
        let blocking = lookup(name, b"block").filter(|_| !never_blocks(rest));
        return blocking.unwrap_or(command);
    }
    if rest.remaining() == 0 {
        // The server refuses it.
        return &QUERY;
    }
    match rest.next() {
        Some(subcommand) if !subcommand.contains(&0) => lookup(name, subcommand).unwrap_or(command),
        _ => &PIN,
    }
}

/// Reads the options of `XREAD` or `XREADGROUP` by position, since a group may be called `BLOCK`.
fn never_blocks(mut arguments: Arguments<'_>) -> bool {
    const VALUES: [(&[u8], usize); 4] =
        [(b"count", 1), (b"claim", 1), (b"group", 2), (b"noack", 0)];
    while let Some(option) = arguments.next() {
        match VALUES
            .iter()
            .find(|(name, _)| option.eq_ignore_ascii_case(name))
        {
            Some(&(_, count)) => arguments.by_ref().take(count).for_each(drop),
            None => return option.eq_ignore_ascii_case(b"streams"),
        }
    }
    false
}

#[derive(Clone, Copy)]
struct Entry {
    name: &'static [u8],
    subcommand: &'static [u8],
    command: Command,
}

pub(super) const SLOTS: usize = 1024;
const LONGEST_WORD: usize = "client-enforce-reply-list".len();

/// A hash table with open addressing, a third full. The compiler builds it, since a child that was
/// forked while another thread built it would wait for that thread for ever.
static INDEX: [Option<Entry>; SLOTS] = {
    let (mut index, mut row) = ([None; SLOTS], 0);
    while row < COMMANDS.len() {
        let (command, names) = &COMMANDS[row];
        let mut rest = names.as_bytes();
        while !rest.is_empty() {
            let full_name;
            (full_name, rest) = split_at_byte(rest, b' ');
            let (name, subcommand) = split_at_byte(full_name, b'|');
            let mut slot = hash(name, subcommand);
            while index[slot % SLOTS].is_some() {
                slot += 1;
            }
            index[slot % SLOTS] = Some(Entry {
                name,
                subcommand,
                command: Command {
                    number: (slot % SLOTS) as u16 + 1,
                    ..*command
                },
            });
        }
        row += 1;
    }
    index
};

const fn split_at_byte(text: &[u8], separator: u8) -> (&[u8], &[u8]) {
    let mut length = 0;
    while length < text.len() && text[length] != separator {
        length += 1;
    }
    match text.split_at(length) {
        (before, [_, after @ ..]) | (before, after) => (before, after),
    }
}

#[inline]
pub(super) fn lookup(name: &[u8], subcommand: &[u8]) -> Option<&'static Command> {
    if name.len().max(subcommand.len()) > LONGEST_WORD {
        return None;
    }
    let mut slot = hash(name, subcommand);
    loop {
        let entry = INDEX[slot % SLOTS].as_ref()?;
        if name.eq_ignore_ascii_case(entry.name)
            && subcommand.eq_ignore_ascii_case(entry.subcommand)
        {
            return Some(&entry.command);
        }
        slot += 1;
    }
}

pub(super) fn name_of(number: u16) -> Option<String> {
    let entry = INDEX.get(usize::from(number.checked_sub(1)?))?.as_ref()?;
    let name = format!(
        "{}|{}",
        entry.name.escape_ascii(),
        entry.subcommand.escape_ascii()
    );
    Some(name.trim_end_matches('|').into())
}

#[inline]
const fn hash(name: &[u8], subcommand: &[u8]) -> usize {
    fnv(fnv(0x811c_9dc5, name), subcommand) as usize % SLOTS
}

/// FNV-1a, blind to case.
#[inline]
const fn fnv(mut hash: u32, mut word: &[u8]) -> u32 {
    while let [byte, rest @ ..] = word {
        hash = (hash ^ (*byte | 0x20) as u32).wrapping_mul(0x0100_0193);
        word = rest;
    }
    hash
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_is_listed_once_and_found_in_either_case() {
        let mut seen = std::collections::HashSet::new();
        for (command, names) in COMMANDS {
            for full_name in names.to_uppercase().split(' ') {
                assert!(seen.insert(full_name.to_owned()), "{full_name}");
                let (name, subcommand) = split_at_byte(full_name.as_bytes(), b'|');
                let found = *lookup(name, subcommand).unwrap();
                assert_eq!(name_of(found.number), Some(full_name.to_lowercase()));
                assert_eq!(
                    format!("{:?}", Command { number: 0, ..found }),
                    format!("{command:?}")
                );
                let container = lookup(name, b"").unwrap();
                assert!(subcommand.is_empty() || container.has(CONTAINER | STREAM_READ));
            }
        }
    }
}
