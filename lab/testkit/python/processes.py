"""Child processes, their ports, and waiting on conditions, for lab/outages and the Python package's tests."""

import contextlib
import itertools
import os
import random
import signal
import socket
import subprocess
import threading
import time

import redis

interrupted = threading.Event()

# These ports lie below the kernel's ephemeral range, so that no outgoing connection takes the port
# of a server while it is down.
_ports = itertools.count(random.randrange(20000, 31000))


class BrokenRun(Exception):
    """The run could not be staged, and so has no outcome."""


def free_port():
    while True:
        port = next(_ports)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def wait_until(condition, seconds):
    """Returns whether the condition came true in time."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        with contextlib.suppress(redis.ConnectionError, ConnectionRefusedError):
            if condition():
                return True
        if interrupted.wait(min(max(waited / 8, 0.01), 0.05)):
            raise BrokenRun("interrupted")
    return False


def require(what, condition, seconds=40):
    if not wait_until(condition, seconds):
        raise BrokenRun(f"gave up waiting for {what}")


def kill(process):
    """Kills a process and its children, which share its process group."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Processes:
    """Starts processes that log to one folder, and kills them all on leaving a `with` block."""

    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def start(self, name, command, **options):
        with open(self.folder / f"{name}.log", "a") as log:
            process = subprocess.Popen(
                [str(word) for word in command],
                cwd=self.folder,
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options,
            )
        self._started.append(process)
        return process

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self._started):
            kill(process)
