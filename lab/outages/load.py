"""Hands numbered jobs to a producer, one at a time.

A producer has two sets of connections, or lanes. It reads a line such as `busy 17 100`, sends
job 17 on that lane with 100 bytes of padding, and answers `accepted` or `failed`.
"""

import contextlib
import threading
import time

PACE_SECONDS = 0.02
SMALL_BYTES = 100
# The proxy keeps a request of this size off its shared links.
LARGE_BYTES = 1_200_000
LARGE_EVERY = 23


class Load:
    def __init__(self, producer):
        self.sent = {"busy": [], "idle": []}
        self.accepted = set()
        self.failed = set()
        self.has_large_jobs = False
        self._producer = producer
        self._lanes = []
        self._is_sending = False
        self._changed = threading.Condition()
        threading.Thread(target=self._send_jobs, daemon=True).start()

    def use(self, *lanes):
        """Sends jobs on these lanes in turn from now on. With none, the load rests."""
        with self._changed:
            self._lanes = lanes
            self._changed.notify()

    def is_at_rest(self):
        with self._changed:
            return not self._lanes and not self._is_sending

    def _send_jobs(self):
        job = 0
        with contextlib.suppress(BrokenPipeError):
            while True:
                with self._changed:
                    self._is_sending = False
                    lanes = self._changed.wait_for(lambda: self._lanes)
                    self._is_sending = True
                # Workloads choose a job's shape by its number, so a lane's turn is several jobs.
                lane = lanes[job // 4 % len(lanes)]
                self.sent[lane].append(job)
                is_due = len(self.sent[lane]) % LARGE_EVERY == 0
                size = LARGE_BYTES if self.has_large_jobs and is_due else SMALL_BYTES
                self._producer.stdin.write(f"{lane} {job} {size}\n".encode())
                answer = self._producer.stdout.readline()
                if not answer:
                    return
                (self.accepted if answer == b"accepted\n" else self.failed).add(job)
                job += 1
                time.sleep(PACE_SECONDS)
