"""redis-py's plain client and its cluster client, through a proxy in front of a cluster."""

import sys

import redis

PORT = int(sys.argv[1])
VALUES = {f"key{n}".encode(): str(n).encode() for n in range(200)}

for protocol in (2, 3):
    plain = redis.Redis("127.0.0.1", PORT, protocol=protocol)
    aware = redis.RedisCluster("127.0.0.1", PORT, protocol=protocol)
    assert [node.port for node in aware.get_nodes()] == [PORT]

    for client in (plain, aware):
        assert client.flushall()
        with client.pipeline(transaction=False) as pipeline:
            for key, value in VALUES.items():
                pipeline.set(key, value)
            assert all(pipeline.execute())
        assert client.dbsize() == len(VALUES)
        assert set(client.scan_iter(count=7)) == set(VALUES)
        assert client.evalsha(client.script_load("return KEYS[1]"), 1, "a") == b"a"
        with client.lock("lock", timeout=10):
            client.rpush("queue", "job")
            assert list(client.blpop("queue", 1)) == [b"queue", b"job"]

        with client.pubsub() as subscriber:
            subscriber.subscribe("news")
            assert subscriber.get_message(timeout=30)["type"] == "subscribe"
            assert client.publish("news", "hello") == 1
            assert subscriber.get_message(timeout=30)["data"] == b"hello"

    assert plain.mget(list(VALUES)) == list(VALUES.values())
    assert aware.mget_nonatomic(list(VALUES)) == list(VALUES.values())

    def double(pipeline):
        value = int(pipeline.get("key21"))
        pipeline.multi()
        pipeline.set("key21", 2 * value)

    plain.transaction(double, "key21")
    assert aware.get("key21") == b"42"
    assert [node.port for node in aware.get_nodes()] == [PORT]

print("done")
