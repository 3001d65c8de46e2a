"""Celery, and redis-py's caching client and Sentinel class, while the test disturbs the servers.

The arguments are the proxy's port and the framework. It says "working" after each round of work, and ends with one
more round when it reads a line.
"""

import contextlib
import itertools
import select
import sys
import time

import redis
from celery import Celery
from celery.contrib.testing.worker import start_worker
from celery.exceptions import TimeoutError as CeleryTimeoutError
from redis.backoff import ConstantBackoff
from redis.cache import CacheConfig
from redis.connection import CacheProxyConnection
from redis.retry import Retry
from redis.sentinel import Sentinel

PORT = int(sys.argv[1])


def rounds():
    for number in itertools.count(1):
        is_last = select.select([sys.stdin], [], [], 0)[0]
        yield number
        print("working", flush=True)
        if is_last:
            return


def celery():
    url = f"redis://127.0.0.1:{PORT}"
    app = Celery("test", broker=url, backend=url)
    app.conf.broker_transport_options = {"global_keyprefix": "{a}"}

    @app.task(name="double")
    def double(number):
        return 2 * number

    def outcome(result):
        # As docs/cluster.md advises. The result must have been stored, even if the news of it was missed.
        with contextlib.suppress(CeleryTimeoutError):
            return result.get(timeout=10)
        return result.get(timeout=50)

    with start_worker(app, perform_ping_check=False, shutdown_timeout=60):
        for number in rounds():
            results = [double.delay(number + n) for n in range(5)]
            assert list(map(outcome, results)) == [2 * (number + n) for n in range(5)]


def caching():
    # It asks for Redis 7.4, though nothing that it sends needs more than 6.
    CacheProxyConnection.MIN_ALLOWED_VERSION = "7.0.0"
    reader = redis.Redis("127.0.0.1", PORT, protocol=3, cache_config=CacheConfig())
    writer = redis.Redis("127.0.0.1", PORT)
    keys = ["{a}value", "{b}value", "{c}value"]
    for number in rounds():
        for key in keys:
            writer.set(key, number)
            deadline = time.monotonic() + 30
            while reader.get(key) != b"%d" % number:
                assert time.monotonic() < deadline, f"{key} is stale"
    before = writer.info("stats")["keyspace_hits"]
    assert all(reader.get(key) == b"%d" % number for key in keys * 100)
    assert writer.info("stats")["keyspace_hits"] - before < 20, "the cache is not used"


def sentinel():
    service = Sentinel([("127.0.0.1", PORT)])
    assert service.discover_master("main") == ("127.0.0.1", PORT)
    retry = Retry(ConstantBackoff(0.05), 1200)
    primary, replica = (
        service.master_for("main", retry=retry),
        service.slave_for("main", retry=retry),
    )
    for number in rounds():
        primary.set("value", number)
        assert replica.exists("n")
    assert primary.get("value") == b"%d" % number


{"celery": celery, "caching": caching, "sentinel": sentinel}[sys.argv[2]]()
print("done")
