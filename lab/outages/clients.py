"""The clients under test, and the commands that start them."""

from dataclasses import dataclass
from pathlib import Path

WORKLOADS = Path(__file__).resolve().parent / "workloads"


@dataclass(frozen=True)
class Client:
    producer: list
    # A plain library has no worker: its job is done once the server has stored it.
    worker: list | None = None


def _queue(interpreter, script):
    command = [interpreter, WORKLOADS / script]
    return Client([*command, "produce"], [*command, "work"])


CLIENTS = {
    "rq": _queue("python", "with_rq.py"),
    "celery": _queue("python", "with_celery.py"),
    "bullmq": _queue("node", "with_bullmq.js"),
    "sidekiq": Client(
        ["ruby", WORKLOADS / "with_sidekiq.rb"],
        ["sidekiq", "--concurrency", 1, "--require", WORKLOADS / "with_sidekiq.rb"],
    ),
    "redis-py": Client(["python", WORKLOADS / "with_redis_py.py"]),
    "ioredis": Client(["node", WORKLOADS / "with_ioredis.js"]),
    "node-redis": Client(["node", WORKLOADS / "with_node_redis.js"]),
}
