"""redis-py in RESP2, in RESP3, and with client-side caching. The argument is the port."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import redis
from redis.cache import CacheConfig


def connect(**options):
    return redis.Redis(port=int(sys.argv[1]), password="pw", db=3, **options)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def exercise(protocol):
    client = connect(protocol=protocol, client_name="py")
    client.flushdb()
    assert client.client_getname() in ("py", b"py")
    assert client.hset("h", mapping={"a": 1}) == 1
    assert client.hgetall("h") == {b"a": b"1"}
    assert client.pipeline().incr("n").incr("n").execute() == [1, 2]
    assert client.register_script("return redis.call('GET', KEYS[1])")(["n"]) == b"2"

    def increment(pipe):
        value = int(pipe.get("n"))
        pipe.multi()
        pipe.set("n", value + 1)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: client.transaction(increment, "n"), range(100)))
        assert client.get("n") == b"102"
        popped = pool.submit(client.blpop, "q", 0)
        eventually(lambda: client.info()["blocked_clients"] == 1)
        client.rpush("q", "job")
        assert tuple(popped.result()) == (b"q", b"job")

    with client.pubsub() as subscriber:
        subscriber.subscribe("c")
        assert subscriber.get_message(timeout=60)["type"] == "subscribe"
        assert client.publish("c", "news") == 1
        assert subscriber.get_message(timeout=60)["data"] == b"news"
    eventually(lambda: client.publish("c", "gone") == 0)


def cache():
    writer = connect()
    # It refuses to cache from a server before 7.4, although those track keys too.
    if writer.info()["redis_version"].startswith(("6.", "7.0.", "7.2.")):
        redis.connection.CacheProxyConnection.MIN_ALLOWED_VERSION = "6.0.0"
    caching = connect(protocol=3, cache_config=CacheConfig())
    writer.set("k", "old")
    assert caching.get("k") == b"old"
    hits = writer.info()["keyspace_hits"]
    assert caching.get("k") == b"old"
    assert writer.info()["keyspace_hits"] == hits
    writer.set("k", "new")
    eventually(lambda: caching.get("k") == b"new")


exercise(2)
exercise(3)
cache()
print("done")
