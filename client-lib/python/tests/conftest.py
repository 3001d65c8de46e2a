"""Real servers, by each transport. `lab/test python` sets RDMUX, VALKEY_DIR and, for verbs, RDMA_ADDR."""

import os
import subprocess
from dataclasses import dataclass

import pytest
import redis
from processes import Processes, free_port, require

RDMA_ADDR = os.environ.get("RDMA_ADDR")
PATIENCE = 120

# Runs Valkey as users have it: with 8 MiB to lock, and on a card whose queues count towards that.
USUAL_LIMIT = ["env", "CARD_LOCKS_QUEUES=1", "prlimit", f"--memlock={8 << 20}"]
if os.geteuid() == 0:
    USUAL_LIMIT += ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


def eventually(condition):
    require("a condition", condition, PATIENCE)


@dataclass
class Route:
    url: str
    port: int
    server: subprocess.Popen
    direct: redis.Redis

    def await_blocked(self):
        eventually(lambda: self.direct.info("clients")["blocked_clients"] > 0)


class Lab(Processes):
    """Starts servers and gateways."""

    def serve(self, command, ready):
        name = len(self._started)
        process, log = self.start(name, command), self.folder / f"{name}.log"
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
        server = self.serve([*command, *flags], "Ready to accept connections")
        if transport == "shm":
            url = self.gateway(f"shm://{self.folder}/{port}", port)
        return Route(
            url,
            port,
            server,
            redis.Redis(host="127.0.0.1", port=port, socket_timeout=PATIENCE),
        )

    def gateway(self, url, port, *flags):
        self.serve(
            [
                os.environ["RDMUX"],
                "gateway",
                "--listen",
                url,
                "--upstream",
                f":{port}",
                *(
                    ["--allow", os.environ["RDMA_ADDR"]]
                    if url.startswith("rdma")
                    else []
                ),
                *flags,
            ],
            "listening on",
        )
        return url


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture(scope="session", params=["rdma"] if RDMA_ADDR else ["tcp", "shm"])
def transport(request):
    return request.param


@pytest.fixture
def route(lab, transport):
    """Each test has a server of its own, since the links that others have closed would use up its memory."""
    route = lab.route(transport)
    yield route
    route.server.kill()
