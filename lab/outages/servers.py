"""Redis servers, sentinels and the proxy, on loopback."""

import os
import socket

import redis
from processes import free_port, kill, require
from redis.backoff import NoBackoff
from redis.retry import Retry

# The name by which the sentinels know the primary.
SERVICE = "jobs"


class Server:
    """A Redis process, with a connection for the harness's own commands in `admin`."""

    def __init__(self, processes, name, settings, flags=(), password=None):
        self.port = free_port()
        self.admin = redis.Redis(
            "127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 0)
        )
        folder = processes.folder / name
        folder.mkdir()
        lines = ["bind 127.0.0.1", f"port {self.port}", f'dir "{folder}"', *settings]
        if password:
            lines.append(f"requirepass {password}")
        config = folder / "redis.conf"
        config.write_text("\n".join(lines) + "\n")
        self._processes, self._name = processes, name
        self._command = ["redis-server", config, *flags]
        self.start()

    def start(self):
        self._process = self._processes.start(self._name, self._command)
        require(self._name, self.admin.ping)

    def kill(self):
        kill(self._process)


def start_sentinel(processes, name, primary):
    settings = [f"sentinel monitor {SERVICE} 127.0.0.1 {primary.port} 2"]
    return Server(processes, name, settings, ["--sentinel"])


def start_proxy(processes, upstreams, flags):
    """Starts the proxy in front of these servers, and returns its port."""
    port = free_port()
    command = [os.environ["RDMUX"], "proxy", "--listen", f"127.0.0.1:{port}", *flags]
    command += ["--upstream", *(f"127.0.0.1:{server.port}" for server in upstreams)]
    processes.start("rdmux", command)

    def is_listening():
        socket.create_connection(("127.0.0.1", port)).close()
        return True

    require("the proxy", is_listening)
    return port
