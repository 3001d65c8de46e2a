//! The commands of Redis 6 to 8 and of Valkey.

use super::Behaviour::{self, *};
use Entry::{Container, Plain, StreamRead};

#[derive(Clone, Copy, Debug)]
pub(super) enum Entry {
    Plain(Behaviour),
    /// These subcommands, and what any other does.
    Container(&'static [(&'static str, Behaviour)], Behaviour),
    /// It blocks only when given the `BLOCK` option.
    StreamRead(Behaviour),
}

const COMMANDS: &[(Entry, &str)] = &[
    (
        Plain(Read),
        "acl bgrewriteaof bgsave bitcount bitfield_ro bitpos clusterscan command commandlog \
         config dbsize dump echo exists expiretime geodist geohash geopos georadius_ro \
         georadiusbymember_ro geosearch get getbit getrange hexists hexpiretime hget hgetall \
         hkeys hlen hmget hpexpiretime hpttl hrandfield hscan hstrlen httl hvals info keys \
         lastsave latency lcs lindex llen lolwut lpos lrange memory mget module object \
         pexpiretime pfselftest ping pttl pubsub randomkey readwrite replicaof role save scan \
         scard sdiff sinter sintercard sismember slaveof slowlog smembers smismember sort_ro \
         srandmember sscan stralgo strlen substr sunion time touch ttl type xinfo xlen xpending \
         xrange xrevrange zcard zcount zdiff zinter zintercard zlexcount zmscore zrandmember \
         zrange zrangebylex zrangebyscore zrank zrevrange zrevrangebylex zrevrangebyscore \
         zrevrank zscan zscore zunion",
    ),
    (
        Plain(Write),
        "append bitfield bitop copy decr decrby del delifeq expire expireat flushall flushdb \
         geoadd georadius georadiusbymember geosearchstore getdel getex getset hdel hexpire \
         hexpireat hgetdel hgetex hincrby hincrbyfloat hmset hpersist hpexpire hpexpireat hset \
         hsetex hsetnx incr incrby incrbyfloat linsert lmove lmpop lpop lpush lpushx lrem lset \
         ltrim migrate move mset msetex msetnx persist pexpire pexpireat pfadd pfcount pfdebug \
         pfmerge psetex publish spublish rename renamenx restore restore-asking rpop rpoplpush \
         rpush rpushx sadd sdiffstore set setbit setex setnx setrange sinterstore smove sort spop \
         srem sunionstore swapdb unlink xack xadd xautoclaim xclaim xdel xgroup xsetid xtrim zadd \
         zdiffstore zincrby zinterstore zmpop zpopmax zpopmin zrangestore zrem zremrangebylex \
         zremrangebyrank zremrangebyscore zunionstore",
    ),
    (
        Plain(Block),
        "blmove blmpop blpop brpop brpoplpush bzmpop bzpopmax bzpopmin",
    ),
    (
        Plain(Pin),
        "asking monitor psubscribe psync punsubscribe readonly replconf ssubscribe subscribe \
         sunsubscribe sync unsubscribe",
    ),
    (
        Plain(Script),
        "eval eval_ro evalsha evalsha_ro fcall fcall_ro",
    ),
    (StreamRead(Read), "xread"),
    (StreamRead(Write), "xreadgroup"),
    (Plain(Apart), "failover"),
    (Plain(Urgent), "shutdown"),
    (Plain(Multi), "multi"),
    (Plain(Exec), "exec"),
    (Plain(Discard), "discard"),
    (Plain(Watch), "watch"),
    (Plain(Unwatch), "unwatch"),
    (Plain(Wait), "wait"),
    (Plain(WaitAof), "waitaof"),
    (Plain(Auth), "auth"),
    (Plain(Hello), "hello"),
    (Plain(Select), "select"),
    (Plain(Reset), "reset"),
    (Plain(Quit), "quit"),
    (Plain(Http), "post host:"),
    (Container(CLIENT, UnknownClient), "client"),
    (
        Container(&[("setslot", Apart), ("syncslots", Pin)], Read),
        "cluster",
    ),
    (Container(&[("protocol", Pin)], Write), "debug"),
    (
        Container(&[("kill", Urgent), ("stats", Urgent)], Write),
        "function",
    ),
    (
        Container(&[("kill", Urgent), ("debug", Pin)], Read),
        "script",
    ),
];

const CLIENT: &[(&str, Behaviour)] = &[
    ("setinfo", SetInfo),
    ("setname", SetName),
    ("getname", GetName),
    // With tracking off, these only say so.
    ("caching", Read),
    ("getredir", Read),
    ("trackinginfo", Read),
    ("help", Read),
    ("unblock", Read),
    ("kill", Apart),
    ("list", Apart),
    ("pause", Pause),
    ("unpause", Unpause),
    ("capa", Pin),
    ("id", Pin),
    ("import-source", Pin),
    ("info", Pin),
    ("no-evict", Pin),
    ("no-touch", Pin),
    ("reply", Pin),
    ("tracking", Pin),
];

const SLOTS: usize = 1024;
const LONGEST_NAME: usize = "georadiusbymember_ro".len();

/// Open addressing, a quarter full. It is built by the compiler, since a child that was forked
/// while another thread built it would wait for that thread for ever.
static INDEX: [Option<(&[u8], &Entry)>; SLOTS] = {
    let (mut index, mut row) = ([None; SLOTS], 0);
    while row < COMMANDS.len() {
        let (entry, names) = &COMMANDS[row];
        let mut rest = names.as_bytes();
        while !rest.is_empty() {
            let mut length = 0;
            while length < rest.len() && rest[length] != b' ' {
                length += 1;
            }
            let (name, after) = rest.split_at(length);
            let mut slot = hash(name);
            while index[slot % SLOTS].is_some() {
                slot += 1;
            }
            index[slot % SLOTS] = Some((name, entry));
            rest = after.trim_ascii_start();
        }
        row += 1;
    }
    index
};

#[inline]
pub(super) fn lookup(name: &[u8]) -> Option<Entry> {
    if name.len() > LONGEST_NAME {
        return None;
    }
    let mut slot = hash(name);
    loop {
        let (known, entry) = INDEX[slot % SLOTS]?;
        if name.eq_ignore_ascii_case(known) {
            return Some(*entry);
        }
        slot += 1;
    }
}

/// FNV-1a, blind to case.
#[inline]
const fn hash(mut name: &[u8]) -> usize {
    let mut hash = 0x811c_9dc5_u32;
    while let [byte, rest @ ..] = name {
        hash = (hash ^ (*byte | 0x20) as u32).wrapping_mul(0x0100_0193);
        name = rest;
    }
    hash as usize % SLOTS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_is_listed_once_and_found_in_either_case() {
        let mut seen = std::collections::HashSet::new();
        for (entry, names) in COMMANDS {
            for name in names.split_whitespace() {
                assert!(seen.insert(name), "{name}");
                let found = lookup(name.to_uppercase().as_bytes());
                assert_eq!(format!("{found:?}"), format!("{:?}", Some(entry)));
            }
        }
    }
}
