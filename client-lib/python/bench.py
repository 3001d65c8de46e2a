"""Compares `rdmux.connect` with redis-py and hiredis over TCP, against one Valkey. They take turns.

    bench.py URL TCP_URL

It overwrites the keys `rdmux-bench:N`.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import rdmux
import redis
from redis.utils import HIREDIS_AVAILABLE

Job = Callable[[int], object]


def rate(job: Job, threads: int, size: int, seconds: float) -> float:
    """Runs `job` over and over on each thread. Returns GB a second."""
    start = time.perf_counter()

    def repeat(number: int) -> int:
        count = 0
        while time.perf_counter() < start + seconds:
            job(number)
            count += 1
        return count

    with ThreadPoolExecutor(threads) as pool:
        total = sum(pool.map(repeat, range(threads)))
    return total * size / (time.perf_counter() - start) / 1e9


def compare(arguments: argparse.Namespace, size: int) -> None:
    keys = [f"rdmux-bench:{number}" for number in range(arguments.threads)]
    value = os.urandom(size)
    buffers = [bytearray(size) for _ in keys]
    with (
        rdmux.connect(arguments.url) as ours,
        redis.Redis.from_url(arguments.tcp_url, socket_timeout=None) as theirs,
    ):
        jobs: dict[str, tuple[Job, Job]] = {
            "set": (
                lambda at: theirs.set(keys[at], value),
                lambda at: ours.set_from(keys[at], value),
            ),
            "get": (
                lambda at: theirs.get(keys[at]),
                lambda at: ours.get_into(keys[at], buffers[at]),
            ),
        }
        for name, pair in jobs.items():
            rounds = [
                [rate(job, len(keys), size, arguments.seconds) for job in pair]
                for _ in range(arguments.rounds)
            ]
            peer, own = (statistics.median(rates) for rates in zip(*rounds))
            print(
                f"{name} {size >> 20:3} MiB: redis-py {peer:.2f} GB/s, rdmux {own:.2f} GB/s ({own / peer:.2f}x)",
                flush=True,
            )
        if any(buffer != value for buffer in buffers):
            raise SystemExit("error: a value came back wrong")
        theirs.delete(*keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("tcp_url")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--mib", type=int, nargs="+", default=[4, 32])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5)
    arguments = parser.parse_args()
    if not HIREDIS_AVAILABLE:
        parser.error(
            "redis-py would be slower than it can be. Run: pip install hiredis"
        )
    print(
        f"{arguments.threads} threads; redis-py by TCP, and rdmux by {arguments.url.partition(':')[0]}"
    )
    for mib in arguments.mib:
        compare(arguments, mib << 20)


if __name__ == "__main__":
    main()
