"""Writes, directly and by scripts, until a line comes. See suite/clients/switch_over.rs."""

import select
import sys

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

port, _, name = sys.argv[1:]
client = redis.Redis(
    port=int(port),
    host="127.0.0.1",
    username="app",
    password="secret",
    retry=Retry(NoBackoff(), 0),
    socket_timeout=120,
    single_connection_client=True,
)
# A call by digest alone has no way to load the script again.
digest = client.script_load("return redis.call('RPUSH', KEYS[1], ARGV[1]) -- python")
count = 0
while not select.select([sys.stdin], [], [], 0)[0]:
    assert client.rpush(name, count) == count + 1
    assert client.evalsha(digest, 1, name, count + 1) == count + 2
    both = client.pipeline().evalsha(digest, 1, name, count + 2).incr(f"{name}:rounds")
    count += 3
    assert both.execute() == [count, count // 3]
assert client.lrange(name, 0, -1) == [b"%d" % it for it in range(count)]
print("done")
