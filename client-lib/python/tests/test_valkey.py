"""Keeping Valkey alive: it has room for two RDMA links, and leaks at each close."""

import asyncio
import os
import subprocess
import sys

import pytest
import rdmux
import redis
from conftest import PATIENCE, RDMA_ADDR

pytestmark = pytest.mark.skipif(not RDMA_ADDR, reason="needs an RDMA device")

# It starts when it reads a line, says when it has been served, and then keeps its links.
WORKER = """
import sys, rdmux
url, own = sys.argv[1:]
print("ready", flush=True)
input()
client = rdmux.redis_from_url(url, socket_timeout=120, socket_connect_timeout=120)
assert client.set(own, "v") and client.get(own) == b"v"
news = client.pubsub()
news.subscribe(own)
assert news.get_message(timeout=120)["type"] == "subscribe"
assert client.publish(own, "hello") == 1
assert news.get_message(timeout=120)["data"] == b"hello"
assert client.blpop("nothing", 0.01) is None
with rdmux.connect(url, connect_timeout=120) as connection:
    value, buffer = own.encode().ljust(1 << 20), bytearray(1 << 20)
    connection.set_from(own, value)
    assert connection.get_into(own, buffer) == len(value) and buffer == value
    print("served", flush=True)
    sys.stdin.read()
"""


def rdma_links(direct):
    """How many RDMA links the processes have claimed."""
    claims = [it for it in direct.client_list() if it["name"] == "rdmux-claim"]
    return sum(int(it["lib-ver"].partition("+")[0] or 0) for it in claims)


@pytest.mark.skipif("CARD_FABRIC" not in os.environ, reason="needs the software card")
@pytest.mark.parametrize("password", [None, "secret"])
def test_twenty_processes_start_at_once(lab, password):
    route = lab.route("rdma")
    url = route.url
    if password:
        route.direct.config_set("requirepass", password)
        url = url.replace("://", f"://:{password}@")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [
        lab.start("worker", [sys.executable, "-c", WORKER, url, f"k{own}"], **pipes)
        for own in range(20)
    ]
    assert [it.stdout.readline() for it in workers] == ["ready\n"] * 20
    for worker in workers:
        print(file=worker.stdin, flush=True)
    assert [it.stdout.readline() for it in workers] == ["served\n"] * 20
    assert 0 < rdma_links(route.direct) <= 2
    for worker in workers:
        worker.communicate(timeout=PATIENCE)
    assert route.direct.ping()


def test_a_crowd_of_tasks_is_served(route):
    async def main():
        client = rdmux.async_redis_from_url(
            route.url, socket_timeout=PATIENCE, socket_connect_timeout=PATIENCE
        )
        waits = asyncio.gather(*(client.blpop("q") for _ in range(16)))
        while route.direct.info("clients")["blocked_clients"] < 16:
            await asyncio.sleep(0.01)
        assert rdma_links(route.direct) == 2
        route.direct.rpush("q", *range(16))
        assert len(set(await waits)) == 16
        await client.aclose()

    asyncio.run(main())


def test_clients_that_come_and_go_share_one_link(route):
    ids = set()
    for _ in range(50):
        with rdmux.redis_from_url(route.url, socket_timeout=PATIENCE) as client:
            ids.add(client.execute_command("HELLO", 2)[7])
    assert len(ids) <= 2


def test_a_wrong_password_is_named_and_does_not_use_up_the_server(route):
    route.direct.config_set("requirepass", "secret")
    for _ in range(40):
        with pytest.raises(redis.AuthenticationError):
            rdmux.redis_from_url(route.url, password="wrong").ping()
    assert rdmux.redis_from_url(route.url, password="secret").ping()


# Valkey sends each link a keepalive every 3 seconds, and crashes once a link has left 2,048 unread.
SLEEPER = """
import asyncio, pathlib, sys, time, rdmux
def wakings():
    for task in pathlib.Path("/proc/self/task").iterdir():
        if (task / "comm").read_text().startswith("rdmux-backgroun"):
            return (task / "schedstat").read_text()
loop, client = asyncio.new_event_loop(), rdmux.async_redis_from_url(sys.argv[1], socket_timeout=120)
loop.run_until_complete(client.client_setname("idle"))
seen = set()
while len(seen) < 3:
    assert wakings(), "no thread polls the link"
    seen.add(wakings())
    time.sleep(1)
assert loop.run_until_complete(client.client_getname()) == "idle"
"""


def test_a_link_is_polled_while_its_event_loop_is_not_running(route):
    command = [sys.executable, "-c", SLEEPER, route.url]
    subprocess.run(command, check=True, timeout=PATIENCE)
