"""The events. Each starts the servers that it needs, strikes, and then waits until it is over."""

import time

from processes import require
from servers import SERVICE, Server, start_proxy, start_sentinel

OUTAGE_SECONDS = 3


class Event:
    primary: Server
    sentinels = ()
    username = password = None

    def target(self, processes, is_proxied):
        """Says where and how the workloads connect."""
        target = {"username": self.username, "password": self.password}
        if is_proxied:
            flags = ["--sentinel", SERVICE] if self.sentinels else []
            upstreams = self.sentinels or [self.primary]
            return target | {"port": start_proxy(processes, upstreams, flags)}
        if self.sentinels:
            ports = [sentinel.port for sentinel in self.sentinels]
            return target | {"service": SERVICE, "sentinels": ports}
        return target | {"port": self.primary.port}

    def strike(self):
        raise NotImplementedError

    def finish(self):
        pass


class Restart(Event):
    """A server that has every write on disk is killed, and comes back."""

    def __init__(self, processes):
        settings = ["appendonly yes", "appendfsync always"]
        self.primary = Server(processes, "redis", settings)

    def strike(self):
        self.primary.kill()

    def finish(self):
        time.sleep(OUTAGE_SECONDS)
        self.primary.start()


class Failover(Event):
    """The primary is killed once its replica has every write, and the sentinels promote that."""

    def __init__(self, processes):
        self.primary = Server(processes, "primary", ["repl-diskless-sync-delay 0"])
        settings = [f"replicaof 127.0.0.1 {self.primary.port}"]
        self.replica = Server(processes, "replica", settings)
        require("the replica to be online", self._is_replicated)
        self.sentinels = [
            start_sentinel(processes, f"sentinel-{n}", self.primary) for n in range(3)
        ]
        require("the sentinels to meet", self._have_sentinels_met)

    def strike(self):
        require("the replica to catch up", self._is_replicated)
        self.primary.kill()

    def finish(self):
        # An ordered failover needs no election, whose length is a matter of chance.
        self.sentinels[0].admin.execute_command("SENTINEL", "FAILOVER", SERVICE)
        require(
            "the sentinels to name the replica",
            lambda: all(view["port"] == self.replica.port for view in self._views()),
        )
        self.primary = self.replica

    def _is_replicated(self):
        with self.primary.admin.pipeline(transaction=False) as pipeline:
            return pipeline.incr("replicated").wait(1, 500).execute()[1] == 1

    def _have_sentinels_met(self):
        return all(
            (view["num-other-sentinels"], view["num-slaves"]) == (2, 1)
            for view in self._views()
        )

    def _views(self):
        return [sentinel.admin.sentinel_master(SERVICE) for sentinel in self.sentinels]


class Rotation(Event):
    """The workloads' password is replaced. Their user and their connections are kept."""

    username, password = "app", "old"

    def __init__(self, processes):
        settings = [f"user {self.username} on >{self.password} ~* &* +@all"]
        self.primary = Server(processes, "redis", settings, password="admin")

    def strike(self):
        self.primary.admin.execute_command(
            "ACL", "SETUSER", self.username, "resetpass", ">new"
        )


EVENTS = {"restart": Restart, "failover": Failover, "rotation": Rotation}
