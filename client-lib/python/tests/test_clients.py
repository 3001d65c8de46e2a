"""redis-py and valkey-py on our streams."""

import asyncio
import queue
import random
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import rdmux
import redis
import valkey
from conftest import PATIENCE, RDMA_ADDR, eventually
from processes import free_port
from redis._parsers import _HiredisParser, _RESP2Parser
from redis.backoff import NoBackoff
from redis.retry import Retry

VALUE = random.Random(1).randbytes(1_200_000)
PATIENT = {"socket_timeout": PATIENCE, "socket_connect_timeout": PATIENCE}


@pytest.fixture(params=["hiredis", "python", "valkey"])
def client(request, route):
    match request.param:
        case "hiredis":
            client = rdmux.redis_from_url(
                route.url, parser_class=_HiredisParser, protocol=3, **PATIENT
            )
        case "python":
            client = rdmux.redis_from_url(
                route.url, parser_class=_RESP2Parser, protocol=2, **PATIENT
            )
        case _:
            client = rdmux.valkey_from_url(route.url, **PATIENT)
    assert type(client) in (redis.Redis, valkey.Valkey)
    with client:
        yield client


def test_commands_and_pipelines_use_one_connection(client):
    first = client.client_id()
    assert client.set("k", memoryview(VALUE)) and client.get("k") == VALUE
    pipeline = client.pipeline()
    for _ in range(300):
        pipeline.incr("n")
    assert pipeline.get("k").execute() == [*range(1, 301), VALUE]
    assert client.client_id() == first


def test_one_thread_subscribes_while_another_listens(route, client):
    heard, subscriber = queue.Queue(), client.pubsub(ignore_subscribe_messages=True)
    subscriber.subscribe(first=heard.put)
    assert [subscriber.get_message(timeout=0.05) for _ in range(3)] == [None] * 3

    def listen():
        while not subscriber.get_message(timeout=PATIENCE):
            pass

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    for number in range(5):
        channel = f"channel{number}"
        subscriber.subscribe(**{channel: heard.put})
        eventually(
            lambda channel=channel: route.direct.publish(channel, VALUE[:70_000])
        )
        assert heard.get(timeout=PATIENCE)["data"] == VALUE[:70_000]
    subscriber.subscribe("unhandled")
    eventually(lambda: route.direct.publish("unhandled", "last"))
    listener.join()


def test_a_close_from_another_thread_ends_a_blocked_call(route, client):
    def is_reading():
        frames = sys._current_frames().values()
        return any(it.f_code.co_qualname == "Socket._read" for it in frames)

    with ThreadPoolExecutor(1) as thread:
        blocked = thread.submit(client.blpop, "none")
        route.await_blocked()
        eventually(is_reading)
        client.connection_pool.disconnect()
        # Which exception it is depends on a race inside the library, as on a socket.
        assert blocked.exception(PATIENCE / 2) is not None
    eventually(lambda: route.direct.info("clients")["blocked_clients"] == 0)


def test_timeouts_and_retries_work_as_on_a_socket(route):
    client = rdmux.redis_from_url(
        f"{route.url}?db=3&socket_timeout=1.5", socket_connect_timeout=PATIENCE
    )
    with pytest.raises(redis.TimeoutError):
        client.blpop("none")
    client = rdmux.redis_from_url(
        f"{route.url}?db=3", retry=Retry(NoBackoff(), 1), **PATIENT
    )
    assert client.incr("n") == 1
    route.direct.client_kill_filter(skipme=True)
    assert client.incr("n") == 2 and "db3" in route.direct.info("keyspace")


@pytest.mark.parametrize(
    "from_url", [rdmux.async_redis_from_url, rdmux.async_valkey_from_url]
)
def test_asyncio(route, from_url):
    async def main():
        async with (
            from_url(route.url, ring_size=32 << 10, **PATIENT) as client,
            client.pubsub() as subscriber,
        ):
            assert await client.set("k", VALUE)
            assert (
                await asyncio.gather(*(client.get("k") for _ in range(3)))
                == [VALUE] * 3
            )
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.blpop("none"), 0.2)
            assert await client.pipeline().incr("n").get("k").execute() == [1, VALUE]
            await subscriber.subscribe("news")
            assert (await subscriber.get_message(timeout=PATIENCE))[
                "type"
            ] == "subscribe"
            assert await client.publish("news", VALUE) == 1
            assert (await subscriber.get_message(timeout=PATIENCE))["data"] == VALUE

            blocked = asyncio.create_task(client.blpop("none"))
            await asyncio.to_thread(route.await_blocked)
            route.direct.client_kill_filter(skipme=True)
            with pytest.raises((redis.ConnectionError, valkey.ConnectionError)):
                await blocked

    asyncio.run(main())


def test_a_server_that_is_down_and_a_bad_url_are_explained():
    url = f"redis://127.0.0.1:{free_port()}"
    with pytest.raises(redis.ConnectionError, match="nothing is listening"):
        rdmux.redis_from_url(url).ping()
    with pytest.raises(redis.ConnectionError, match="nothing is listening"):
        asyncio.run(rdmux.async_redis_from_url(url).ping())
    for bad, message in [
        ("http://:secret@db", "must start with"),
        ("shm://", "no path"),
        ("rediss://db?ssl_cert_reqs=maybe", "must be"),
        ("rediss://db?ssl_password=secret", "passphrase"),
        ("redis://:se/cret@db", "^the URL has a bad host"),
        ("redis://db?ssl=true", "scheme turns TLS on"),
    ]:
        with pytest.raises(ValueError, match=message):
            rdmux.redis_from_url(bad)


def test_tls(lab, route, transport):
    files = {"ssl_ca_certs": lab.folder / "own.pem", "ssl_server_name": "db.example"}
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=db -addext subjectAltName=DNS:db.example -keyout own.key -out own.pem"
    subprocess.run(
        ["openssl", *request.split()], cwd=lab.folder, check=True, capture_output=True
    )
    url = {
        "tcp": f"rediss://127.0.0.1:{free_port()}",
        "shm": f"shm+tls://{lab.folder}/tls",
        "rdma": f"rdma+tls://{RDMA_ADDR}:{free_port()}",
    }[transport]
    lab.gateway(
        url,
        route.port,
        "--tls-cert",
        "own.pem",
        "--tls-key",
        "own.key",
        "--connect-timeout",
        PATIENCE,
    )
    rdmux.connect(url, connect_timeout=PATIENCE, **files).set_from("k", VALUE)
    assert rdmux.redis_from_url(url, **files, **PATIENT).get("k") == VALUE

    async def read():
        async with rdmux.async_redis_from_url(url, **files, **PATIENT) as client:
            return await client.get("k")

    assert asyncio.run(read()) == VALUE
    with pytest.raises(redis.ConnectionError, match="ssl_ca_certs"):
        rdmux.redis_from_url(url, **PATIENT).ping()

    # The certificate is trusted only if it is given, and does not have the URL's host as a name.
    pem = files["ssl_ca_certs"].read_text()
    folder = lab.folder / "authorities"
    folder.mkdir(exist_ok=True)
    (folder / "0a1b2c3d.0").write_text(pem)
    any_name = {"ssl_check_hostname": False}
    unset = {"ssl": True, "ssl_ciphers": None, "ssl_validate_ocsp": False}
    for options in [
        {"ssl_cert_reqs": "none"},
        {"ssl_cert_reqs": None} | unset,
        {"ssl_ca_data": pem, "ssl_cert_reqs": ssl.CERT_REQUIRED} | any_name,
        {"ssl_ca_data": ssl.PEM_cert_to_DER_cert(pem)} | any_name,
        {"ssl_ca_path": folder, "ssl_min_version": ssl.TLSVersion.TLSv1_3} | any_name,
    ]:
        with rdmux.redis_from_url(url, **options, **PATIENT) as client:
            assert client.ping()
    for options in [any_name, {"ssl_ca_data": pem}, {"ssl_cert_reqs": "optional"}]:
        with pytest.raises(redis.ConnectionError, match="certificate"):
            rdmux.redis_from_url(url, **options, **PATIENT).ping()


def test_each_cluster_client_reaches_every_node_by_our_streams(make_cluster):
    nodes = make_cluster(2)

    # The slots of "a" and "b" are on different nodes.
    for count, from_url in enumerate(
        [rdmux.redis_cluster_from_url, rdmux.valkey_cluster_from_url], 1
    ):
        with from_url(f"{nodes[0].url}/0", **PATIENT) as cluster:
            assert cluster.pipeline().incr("a").incr("b").execute() == [count, count]
            kinds = {
                cluster.get_redis_connection(node)
                if count == 1
                else node.valkey_connection
                for node in cluster.get_nodes()
            }
            assert {it.connection_pool.connection_class.__module__ for it in kinds} == {
                "rdmux._blocking"
            }

    async def use(from_url):
        async with from_url(nodes[0].url, **PATIENT) as cluster:
            assert {
                node.connection_class.__module__ for node in cluster.get_nodes()
            } == {"rdmux._asyncio"}
            return [await cluster.incr(key) for key in "ab"]

    assert asyncio.run(use(rdmux.async_redis_cluster_from_url)) == [3, 3]
    assert asyncio.run(use(rdmux.async_valkey_cluster_from_url)) == [4, 4]
