"""Real servers, by each transport. `lab/test python` sets RDMUX, VALKEY_DIR and, for verbs, RDMA_ADDR."""

import asyncio
import os
import subprocess
import threading
from dataclasses import dataclass

import pytest
import rdmux
import redis
from processes import Processes, free_port, require

RDMA_ADDR = os.environ.get("RDMA_ADDR")
HOST = RDMA_ADDR or "127.0.0.1"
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

    def id(self):
        return self.direct.execute_command("CLUSTER MYID")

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

    def cluster(self, transport, primaries, replicas=0):
        """Returns the nodes. The replicas come last, and are the first primary's."""
        if transport == "shm":
            pytest.skip("a cluster's nodes have hosts and ports")
        buses = [free_port() for _ in range(primaries + replicas)]
        flags = ["--cluster-enabled", "yes", "--cluster-announce-ip", HOST]
        flags += [
            "--cluster-require-full-coverage",
            "no",
            "--repl-diskless-sync-delay",
            0,
        ]
        flags += [
            "--cluster-node-timeout",
            PATIENCE * 1000,
            "--dbfilename",
            f"{buses[0]}.rdb",
        ]
        nodes = [
            self.route(
                transport, *flags, "--cluster-port", bus, "--cluster-config-file", bus
            )
            for bus in buses
        ]
        for at, node in enumerate(nodes):
            if at < primaries:
                first, end = 16384 * at // primaries, 16384 * (at + 1) // primaries
                node.direct.execute_command("CLUSTER ADDSLOTSRANGE", first, end - 1)
                node.direct.execute_command("CLUSTER SET-CONFIG-EPOCH", at + 1)
            for other, bus in zip(nodes[:at], buses):
                node.direct.execute_command("CLUSTER MEET", HOST, other.port, bus)

        def has_formed(node):
            info = node.direct.cluster("INFO")
            return (info["cluster_state"], info["cluster_slots_ok"]) == ("ok", "16384")

        eventually(lambda: all(map(has_formed, nodes)))
        for node in nodes[primaries:]:
            node.direct.execute_command("CLUSTER REPLICATE", nodes[0].id())
            eventually(lambda it=node: it.direct.info()["master_link_status"] == "up")
        return nodes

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


@pytest.fixture
def make_cluster(lab, transport):
    nodes = []

    def make(*counts):
        nodes.extend(lab.cluster(transport, *counts))
        return nodes

    yield make
    for node in nodes:
        node.server.kill()


class OnLoop:
    """Gives an `AsyncConnection` the blocking methods of a `Connection`, so that one suite tests both."""

    def __init__(self, loop, url, **options):
        self._loop = loop
        self._connection = self._run(rdmux.async_connect(url, **options))

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def __getattr__(self, name):
        method = getattr(self._connection, name)
        return lambda *arguments, **options: self._run(method(*arguments, **options))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@pytest.fixture(params=["threads", "asyncio"])
def connect(request):
    """`rdmux.connect` or `rdmux.async_connect`, with patience for an emulated guest."""
    patient = {"connect_timeout": PATIENCE}
    if request.param == "threads":
        yield lambda url, **options: rdmux.connect(url, **patient | options)
        return
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield lambda url, **options: OnLoop(loop, url, **patient | options)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
