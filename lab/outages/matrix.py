"""Runs clients through events, directly and through the proxy, and compares the outcomes.

The exit status is 1 if the proxy makes an outcome worse, or if a run cannot be staged.
"""

import argparse
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import redis
import trial
from clients import CLIENTS
from events import EVENTS
from processes import BrokenRun, interrupted

ROUTES = ("direct", "proxied")
HEADINGS = (
    "client event route alive accepted done lost twice failed resumed errors verdict"
)


def parse_arguments():
    names = [*CLIENTS, *EVENTS]
    parser = argparse.ArgumentParser(prog="lab/outages/run", description=__doc__)
    parser.add_argument("filters", nargs="*", help=f"any of: {', '.join(names)}")
    parser.add_argument("--parallel", type=int, default=8, help="runs at once (8)")
    arguments = parser.parse_args()
    for word in arguments.filters:
        if word not in names:
            parser.error(f"{word} is none of: {', '.join(names)}")
    return arguments


def chosen(names, filters):
    return [name for name in names if name in filters] or list(names)


def attempt(logs, client, event, route):
    """Returns the outcome of a run, or None if it has none."""
    if interrupted.is_set():
        return None
    folder = logs / f"{client}-{event}-{route}"
    folder.mkdir()
    try:
        return trial.run(CLIENTS[client], EVENTS[event], route == "proxied", folder)
    except (BrokenRun, OSError, redis.RedisError) as error:
        print(f"{folder.name}: {error}", file=sys.stderr)
        return None


def judge(direct, proxied):
    if not (direct and proxied):
        return "BROKEN"
    added = proxied.faults() - direct.faults()
    return f"WORSE: {', '.join(sorted(added))}" if added else "ok"


def columns(outcome):
    if not outcome:
        return ["?"] * 8
    return [
        f"no {', '.join(outcome.died)}" if outcome.died else "yes",
        outcome.accepted,
        outcome.accepted - outcome.lost,
        outcome.lost,
        outcome.duplicated,
        outcome.failed,
        {(): "yes", ("idle",): "busy only", ("busy",): "idle only"}.get(
            tuple(outcome.stalled_lanes), "no"
        ),
        ", ".join(sorted(outcome.errors)) or "-",
    ]


def print_table(rows):
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    for row in rows:
        cells = (str(cell).ljust(width) for cell, width in zip(row, widths))
        print("  ".join(cells).rstrip())


def main():
    arguments = parse_arguments()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: interrupted.set())
    logs = Path(tempfile.mkdtemp(prefix="rdmux-outages-"))
    with ThreadPoolExecutor(arguments.parallel) as pool:
        cells = {
            (client, event): [
                pool.submit(attempt, logs, client, event, route) for route in ROUTES
            ]
            for client in chosen(CLIENTS, arguments.filters)
            for event in chosen(EVENTS, arguments.filters)
        }

    rows, failures = [HEADINGS.split()], 0
    for (client, event), runs in cells.items():
        direct, proxied = (run.result() for run in runs)
        verdict = judge(direct, proxied)
        failures += verdict != "ok"
        rows.append([client, event, "direct", *columns(direct), ""])
        rows.append(["", "", "proxied", *columns(proxied), verdict])
    print_table(rows)
    if failures:
        sys.exit(f"{failures} of {len(cells)} cells failed. The logs are in {logs}.")
    shutil.rmtree(logs)


if __name__ == "__main__":
    main()
