"""Real servers, by each transport. `lab/test python` sets RDMUX, VALKEY_DIR and, for verbs, RDMA_ADDR."""

import os
import socket
import subprocess
import time
from dataclasses import dataclass

import pytest
import redis

RDMA_ADDR = os.environ.get("RDMA_ADDR")
PATIENCE = 120

# Runs Valkey as users have it: with 8 MiB to lock, and on a card whose queues count towards that.
USUAL_LIMIT = ["env", "CARD_LOCKS_QUEUES=1", "prlimit", f"--memlock={8 << 20}"]
if os.geteuid() == 0:
    USUAL_LIMIT += ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Route:
    url: str
    port: int
    server: subprocess.Popen
    direct: redis.Redis

    def await_blocked(self):
        eventually(lambda: self.direct.info("clients")["blocked_clients"] > 0)


class Lab:
    """Starts programs, and ends them."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def start(self, command, ready):
        log = self.folder / f"{len(self.processes)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                list(map(str, command)), stdout=output, stderr=output, cwd=self.folder
            )
        self.processes.append(process)
        eventually(lambda: ready in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process

    def route(self, transport, *flags):
        port = free_port()
        command = [
            f"{os.environ['VALKEY_DIR']}/src/valkey-server",
            "--port",
            port,
            "--save",
            "",
            "--bind",
            "127.0.0.1",
        ]
        url = f"redis://127.0.0.1:{port}"
        if transport == "rdma":
            command += [
                RDMA_ADDR,
                "--rdma-bind",
                RDMA_ADDR,
                "--rdma-port",
                port,
                "--protected-mode",
                "no",
            ]
            url = f"rdma://{RDMA_ADDR}:{port}"
            command = [*USUAL_LIMIT, *command]
        server = self.start([*command, *flags], "Ready to accept connections")
        if transport == "shm":
            url = self.gateway(f"shm://{self.folder}/{port}", port)
        return Route(
            url,
            port,
            server,
            redis.Redis(host="127.0.0.1", port=port, socket_timeout=PATIENCE),
        )

    def gateway(self, url, port, *flags):
        self.start(
            [
                os.environ["RDMUX"],
                "gateway",
                "--listen",
                url,
                "--upstream",
                f":{port}",
                *(["--allow", os.environ["RDMA_ADDR"]] if url.startswith("rdma") else []),
                *flags,
            ],
            "listening on",
        )
        return url

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"))
    yield lab
    lab.close()


@pytest.fixture(scope="session", params=["rdma"] if RDMA_ADDR else ["tcp", "shm"])
def transport(request):
    return request.param


@pytest.fixture
def route(lab, transport):
    """Each test has a server of its own, since the links that others have closed would use up its memory."""
    route = lab.route(transport)
    yield route
    route.server.kill()
