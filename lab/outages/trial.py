"""One run: one client lives through one event, directly or through the proxy."""

import json
import os
from collections import Counter
from subprocess import PIPE

from clients import WORKLOADS
from load import Load
from outcome import Outcome
from processes import Processes, require, wait_until

# A lane flows once this many of its jobs in a row are done.
STREAK = 24
# The libraries' waits between attempts to reconnect fit well within this.
RECOVERY_SECONDS = 25
DRAIN_SECONDS = 8


def run(client, event_type, is_proxied, folder):
    with Processes(folder) as processes:
        event = event_type(processes)
        trial = Trial(processes, client, event, event.target(processes, is_proxied))
        trial.warm_up()
        return trial.live_through_event()


class Trial:
    def __init__(self, processes, client, event, target):
        self.event = event
        self.journal = processes.folder / "journal"
        self.journal.touch()
        env = os.environ | {
            "TARGET": json.dumps(target),
            "JOURNAL": str(self.journal),
            "PYTHONPATH": str(WORKLOADS),
        }
        producer = processes.start(
            "producer", client.producer, env=env, stdin=PIPE, stdout=PIPE, bufsize=0
        )
        self.roles = {"producer": producer}
        if client.worker:
            self.roles["worker"] = processes.start("worker", client.worker, env=env)
        self.load = Load(producer)

    def warm_up(self):
        """Has both lanes work, and stops between two jobs.

        An event in the middle of a job harms it or not by chance, even on a direct connection.
        """
        if "worker" in self.roles:
            require("the worker to start", self._is_worker_waiting)
        self.load.use("busy", "idle")
        require("work to flow", lambda: not self._stalled_lanes(since=0))
        self.load.use()
        require("the first jobs to be done", self._is_drained)
        if "worker" in self.roles:
            require("the worker to wait for more", self._is_worker_waiting)

    def live_through_event(self):
        self.event.strike()
        # A large request may need a link that the proxy did not have before the event.
        self.load.has_large_jobs = True
        self.load.use("busy")
        self.event.finish()
        first = sum(map(len, self.load.sent.values()))

        # The idle lane sends nothing until the busy one shows that the service is back, or half of
        # the time has passed. It thus meets the new state of things with no failure to warn it.
        self._wait(
            lambda: "busy" not in self._stalled_lanes(first), RECOVERY_SECONDS / 2
        )
        self.load.use("busy", "idle")
        self._wait(lambda: not self._stalled_lanes(first), RECOVERY_SECONDS / 2)
        self.load.use()
        self._wait(self._is_drained, DRAIN_SECONDS)

        accepted = set(self.load.accepted)
        done = self._done()
        return Outcome(
            died=self._dead(),
            accepted=len(accepted),
            failed=len(self.load.failed),
            lost=len(accepted - done.keys()),
            duplicated=sum(times > 1 for times in done.values()),
            stalled_lanes=self._stalled_lanes(first),
            errors=set(self._entries("error")),
        )

    def _wait(self, condition, seconds):
        """Waits for the condition, or for a death, after which no job can be done."""
        wait_until(lambda: self._dead() or condition(), seconds)

    def _dead(self):
        return [role for role, child in self.roles.items() if child.poll() is not None]

    def _is_worker_waiting(self):
        return self.event.primary.admin.info("clients")["blocked_clients"] > 0

    def _is_drained(self):
        return self.load.is_at_rest() and self.load.accepted <= self._done().keys()

    def _stalled_lanes(self, since):
        done = self._done()

        def flows(jobs):
            marks = "".join("+" if job in done else "-" for job in jobs if job >= since)
            return "+" * STREAK in marks

        return [lane for lane, jobs in self.load.sent.items() if not flows(jobs)]

    def _done(self):
        """Counts how often each job has been done."""
        if "worker" in self.roles:
            return Counter(map(int, self._entries("done")))
        return Counter(map(int, self.event.primary.admin.lrange("done", 0, -1)))

    def _entries(self, kind):
        lines = self.journal.read_text().split("\n")[:-1]
        entries = (line.partition(" ") for line in lines)
        return [text for word, _, text in entries if word == kind]
