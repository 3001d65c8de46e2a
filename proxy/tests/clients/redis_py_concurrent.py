"""redis-py with asyncio, with threads, or across fork. The arguments are the port and which."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import redis
import redis.asyncio

OPTIONS = {"port": int(sys.argv[1]), "password": "pw", "db": 3, "socket_timeout": 90}
VALUES = [os.urandom(size) for size in [*range(300), 5000, 600_000, 3 << 20]]


def exercise(client, key):
    for count, value in enumerate(VALUES, 1):
        assert client.set(key, value)
        assert client.get(key) == value
        assert client.incr(f"{key}:count") == count


async def exercise_async(client, key):
    for value in VALUES:
        assert await client.set(key, value)
        assert await client.get(key) == value


async def with_asyncio():
    async with redis.asyncio.Redis(**OPTIONS) as client:
        await asyncio.gather(*(exercise_async(client, key) for key in range(6)))
        popped = asyncio.create_task(client.blpop("q", 0))
        await client.rpush("q", "job")
        assert tuple(await popped) == (b"q", b"job")


def with_threads():
    client = redis.Redis(**OPTIONS)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda key: exercise(client, key), range(6)))


def with_fork():
    client = redis.Redis(**OPTIONS)
    exercise(client, "before")
    for number in range(3):
        if os.fork() == 0:
            exercise(client, f"child {number}")
            sys.exit()
    exercise(client, "during")
    assert [os.wait()[1] for _ in range(3)] == [0] * 3
    exercise(client, "after")


{
    "asyncio": lambda: asyncio.run(with_asyncio()),
    "threads": with_threads,
    "fork": with_fork,
}[sys.argv[2]]()
print("done")
