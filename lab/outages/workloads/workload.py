"""What the Python workloads share: the target, the journal and the producer's loop."""

import json
import os
import sys

import redis

TARGET = json.loads(os.environ["TARGET"])
LOGIN = {"username": TARGET["username"], "password": TARGET["password"]}
CONNECTION_FAILURES = (redis.ConnectionError, redis.TimeoutError, OSError)


def connect():
    if "sentinels" in TARGET:
        sentinels = [("127.0.0.1", port) for port in TARGET["sentinels"]]
        return redis.Sentinel(sentinels, **LOGIN).master_for(TARGET["service"])
    # Like Sentinel's pool, a pool made from a URL does not retry, so the two routes are alike.
    return redis.Redis.from_url(f"redis://127.0.0.1:{TARGET['port']}", **LOGIN)


def record(line):
    with open(os.environ["JOURNAL"], "a") as journal:
        journal.write(f"{line}\n")


def do_job(job, _padding):
    record(f"done {job}")


def note_error(error):
    """Logs an error, and journals its type unless it is a connection failure."""
    print(repr(error), file=sys.stderr)
    is_refused_login = isinstance(error, redis.AuthenticationError)
    if is_refused_login or not isinstance(error, CONNECTION_FAILURES):
        record(f"error {type(error).__name__}")


def produce(open_lane):
    """Sends the jobs that load.py asks for. `open_lane` returns a function that sends one."""
    lanes = {"busy": open_lane(), "idle": open_lane()}
    for line in sys.stdin:
        lane, job, size = line.split()
        try:
            lanes[lane](int(job), "x" * int(size))
            print("accepted", flush=True)
        except Exception as error:  # noqa: BLE001
            note_error(error)
            print("failed", flush=True)
