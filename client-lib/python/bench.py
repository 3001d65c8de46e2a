"""Compares `rdmux.connect` with redis-py and hiredis over TCP, on one server or a cluster. They take turns.

    bench.py URL TCP_URL

It overwrites the keys `rdmux-bench:N`.
"""

import argparse
import asyncio
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import rdmux
import redis
from redis.utils import HIREDIS_AVAILABLE

# How many of its threads share the keys, when redis-py is not pipelining them.
THREADS = 8


def rate(job: Callable[[], object], seconds: float) -> float:
    """Runs `job` over and over. Returns how many times a second."""
    start, count = time.perf_counter(), 0
    while time.perf_counter() < start + seconds:
        job()
        count += 1
    return count / (time.perf_counter() - start)


def queued_seconds() -> float:
    """How long this thread has waited for a processor so far."""
    return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


async def async_rate(
    job: Callable[[], Awaitable[object]],
    seconds: float,
    stalls: list[tuple[float, float]],
) -> float:
    """Like `rate`. Meanwhile, it notes how late a timer of 1 ms fires, with and without waits for a processor."""

    async def tick() -> None:
        while True:
            queued, before = queued_seconds(), time.perf_counter()
            await asyncio.sleep(0.001)
            late = time.perf_counter() - before - 0.001
            stalls.append((late, late - queued_seconds() + queued))

    ticking = asyncio.create_task(tick())
    start, count = time.perf_counter(), 0
    while time.perf_counter() < start + seconds:
        await job()
        count += 1
    ticking.cancel()
    return count / (time.perf_counter() - start)


def compare(arguments: argparse.Namespace, theirs: Any, size: int) -> None:
    keys = [f"rdmux-bench:{number}" for number in range(arguments.keys)]
    values, buffers = [os.urandom(size)] * len(keys), [bytearray(size) for _ in keys]

    def pipelined(command: str, *columns: Any) -> None:
        pipeline = theirs.pipeline(transaction=False)
        for row in zip(*columns):
            getattr(pipeline, command)(*row)
        pipeline.execute()

    def measure(command: str, method: str, columns: Any, memory: Any) -> None:
        stalls: list[tuple[float, float]] = []
        jobs: list[Callable[[], object]] = [
            lambda: pipelined(command, *columns),
            lambda: [*threads.map(getattr(theirs, command), *columns)],
            lambda: getattr(ours, method)(keys, memory),
        ]
        rounds = [
            [
                *(rate(job, arguments.seconds) for job in jobs),
                runner.run(
                    async_rate(
                        lambda: getattr(on_loop, method)(keys, memory),
                        arguments.seconds,
                        stalls,
                    )
                ),
            ]
            for _ in range(arguments.rounds)
        ]
        *peers, own, own_async = (
            statistics.median(rates) * len(keys) * size / 1e9 for rates in zip(*rounds)
        )
        late, own_doing = zip(*stalls)
        print(
            f"{command} {size >> 20:2} MiB: redis-py {peers[0]:.2f} GB/s pipelined and {peers[1]:.2f} by threads; "
            f"rdmux {own:.2f} ({own / max(peers):.2f}x the better); asyncio {own_async / own:.2f}x that, with its loop "
            f"late by {statistics.quantiles(late, n=100)[-1] * 1e3:.1f} ms at p99 and {max(late) * 1e3:.1f} at most, "
            f"or {max(own_doing) * 1e3:.1f} apart from waits for a processor",
            flush=True,
        )

    with (
        rdmux.connect(arguments.url) as ours,
        ThreadPoolExecutor(THREADS) as threads,
        asyncio.Runner() as runner,
    ):
        on_loop = runner.run(rdmux.async_connect(arguments.url))
        measure("set", "batch_set_from", [keys, values], values)
        measure("get", "batch_get_into", [keys], buffers)
    if buffers != values:
        raise SystemExit("error: a value came back wrong")
    theirs.delete(*keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("tcp_url")
    parser.add_argument("--keys", type=int, default=24, help="in each batch")
    parser.add_argument("--mib", type=int, nargs="+", default=[4, 32])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1)
    arguments = parser.parse_args()
    if not HIREDIS_AVAILABLE:
        parser.error(
            "redis-py would be slower than it can be. Run: pip install hiredis"
        )
    theirs: Any = redis.Redis.from_url(arguments.tcp_url, socket_timeout=None)
    if theirs.info("cluster")["cluster_enabled"]:
        theirs = redis.RedisCluster.from_url(arguments.tcp_url, socket_timeout=None)
    print(
        f"{type(theirs).__name__} by TCP, and rdmux by {arguments.url.partition(':')[0]}"
    )
    for mib in arguments.mib:
        compare(arguments, theirs, mib << 20)


if __name__ == "__main__":
    main()
