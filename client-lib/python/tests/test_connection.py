"""`rdmux.connect` and `rdmux.async_connect`, on one server."""

import asyncio
import os
import pickle
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import rdmux
import redis
from conftest import PATIENCE, eventually
from processes import free_port

SIZES = [0, 1, 16383, 16384, 1_100_000]


@pytest.fixture
def connection(route, connect):
    with connect(route.url, ring_size=128 << 10) as connection:
        yield connection


def test_values_pass_through_every_kind_of_buffer(route, connection):
    for size in SIZES:
        value = random.Random(size).randbytes(size)
        for kind in [
            bytearray,
            lambda it: memoryview(bytearray(it)),
            lambda it: numpy.array(bytearray(it)),
        ]:
            connection.set_from("k", kind(value))
            assert route.direct.get("k") == value
            buffer = kind(bytes(size) + b"!")
            assert connection.get_into(b"k", buffer) == size
            assert bytes(buffer) == value + b"!"
    for array in [
        numpy.arange(12.0).reshape(3, 4).T,
        numpy.arange(5).astype("datetime64[s]"),
    ]:
        copy = numpy.zeros_like(array)
        connection.set_from("k", array, ex=100)
        assert connection.get_into("k", copy) == array.nbytes and (copy == array).all()
    assert 0 < route.direct.ttl("k") <= 100
    assert (connection.exists("k"), connection.delete("k"), connection.exists("k")) == (
        True,
        True,
        False,
    )
    assert connection.get_into("k", bytearray(1)) is None


def test_batches_keep_their_order(connection):
    keys, values = (
        [f"é{size}" for size in SIZES],
        [random.Random(size).randbytes(size) for size in SIZES],
    )
    connection.batch_set_from([keys[0], *keys], [b"replaced", *values])
    rows = numpy.zeros((len(SIZES) + 1, SIZES[-1]), numpy.uint8)
    assert connection.batch_get_into(["none", *keys], rows) == [None, *SIZES]
    assert [bytes(row[:size]) for row, size in zip(rows[1:], SIZES)] == values
    assert connection.batch_exists([keys[0], "none"]) == [True, False]
    assert connection.batch_get_into([], []) == []


def test_a_bad_buffer_is_explained_and_the_connection_goes_on(route, connection):
    connection.set_from("k", b"v" * 100_000)
    route.direct.rpush("list", "x")
    small, whole = bytearray(10), memoryview(bytearray(100_001))
    for call, kind, message in [
        (
            lambda: connection.batch_get_into(["none", "k"], [whole, small]),
            rdmux.BufferTooSmallError,
            "b'k' has 100000 bytes",
        ),
        (
            lambda: connection.get_into("k", bytes(100_000)),
            rdmux.BadBufferError,
            "read-only",
        ),
        (
            lambda: connection.get_into("k", numpy.zeros(300_000)[::2]),
            rdmux.BadBufferError,
            "contiguous",
        ),
        (lambda: connection.set_from("k", "text"), rdmux.BadBufferError, "contiguous"),
        (
            lambda: connection.batch_get_into(["k", "k"], [whole, whole[1:]]),
            rdmux.BadBufferError,
            "overlap",
        ),
        (
            lambda: connection.batch_set_from(["a", "b"], [b""]),
            redis.DataError,
            "one buffer for each",
        ),
        (lambda: connection.batch_exists("key"), redis.DataError, "list of keys"),
        (lambda: connection.exists(None), redis.DataError, "str or bytes"),
        (lambda: connection.get_into("list", whole), redis.ResponseError, "WRONGTYPE"),
        (lambda: connection.set_from("k", b"", ex=0), redis.ResponseError, "expire"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            call()
        assert isinstance(caught.value, redis.RedisError)
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
        assert connection.get_into("k", whole) == 100_000
    assert small == bytes(10)


def test_each_key_of_a_batch_has_its_own_outcome(route, connection):
    value = random.Random(1).randbytes(300_000)
    route.direct.mset({"fits": value, "long": value + b"!"})
    route.direct.rpush("list", "x")
    buffers = [bytearray(len(value)) for _ in range(5)]
    keys = ["long", "fits", "list", "none", "fits"]
    long, fits, wrong, none, again = connection.batch_get_into(
        keys, buffers, raise_on_error=False
    )
    assert (long.size, fits, none, again) == (300_001, 300_000, None, 300_000)
    assert isinstance(wrong, redis.ResponseError)
    assert [it == value if any(it) else None for it in buffers] == [
        None,
        True,
        None,
        None,
        True,
    ]
    # A buffer that is still borrowed cannot be resized.
    buffers[1].clear()


def test_a_batch_of_many_small_values(connection):
    keys = [str(number) for number in range(3000)]
    connection.batch_set_from(keys, [key.encode() for key in keys])
    buffers = [bytearray(len(key)) for key in keys]
    assert connection.batch_get_into(keys, buffers) == [*map(len, keys)]
    assert [it.decode() for it in buffers] == keys


def test_a_value_that_the_server_refuses_midway_fails_alone(route, connection):
    route.direct.config_set("proto-max-bulk-len", 1 << 20)
    values = [bytes(3 << 20), b"v"]
    large, small = connection.batch_set_from(["a", "b"], values, raise_on_error=False)
    assert isinstance(large, redis.RedisError) and small is True
    assert connection.batch_exists(["a", "b"]) == [False, True]


def test_a_batch_makes_do_with_its_link_when_no_other_can_log_in(route, connect):
    route.direct.execute_command("ACL SETUSER app on >old ~* +@all")
    with connect(route.url.replace("://", "://app:old@")) as connection:
        route.direct.execute_command("ACL SETUSER app resetpass >new")
        assert connection.batch_set_from([*"abcd"], [bytes(1 << 20)] * 4) == [True] * 4


def test_a_cancelled_call_never_touches_its_buffers(route):
    size = 1 << 20
    keys = [str(number) for number in range(8)]
    route.direct.mset(dict.fromkeys(keys, b"v" * size))

    async def main():
        connection = await rdmux.async_connect(route.url, connect_timeout=PATIENCE)
        buffers = [bytearray(size) for _ in keys]
        reading = asyncio.create_task(connection.batch_get_into(keys, buffers))
        while not any(it[0] for it in buffers):
            await asyncio.sleep(0)
        reading.cancel()
        await asyncio.wait([reading])
        before = [bytes(it) for it in buffers]
        others = [bytearray(size) for _ in keys]
        assert await connection.batch_get_into(keys, others) == [size] * 8
        assert buffers == before and others == [b"v" * size] * 8

        # The server takes only the start of this value before the caller reuses its memory.
        value = bytearray(b"w" * (32 << 20))
        route.server.send_signal(signal.SIGSTOP)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(connection.set_from("0", value), 0.2)
        value.clear()
        route.server.send_signal(signal.SIGCONT)
        assert await connection.get_into("0", others[0]) == size

    asyncio.run(main())


def test_a_crowd_of_tasks_needs_few_descriptors(route):
    async def main():
        async with await rdmux.async_connect(
            route.url, connect_timeout=PATIENCE
        ) as connection:
            before = len(os.listdir("/proc/self/fd"))
            calls = asyncio.gather(*(connection.exists("k") for _ in range(2000)))
            await asyncio.sleep(0)
            assert len(os.listdir("/proc/self/fd")) < before + 100
            assert await calls == [False] * 2000

    asyncio.run(main())


def test_failures_are_redis_pys(route, connection):
    route.direct.execute_command("ACL SETUSER reader on >right ~* +get")
    login = route.url.replace("://", "://reader:{}@")
    with pytest.raises(redis.AuthenticationError) as caught:
        rdmux.connect(login.format("hunter2"), connect_timeout=PATIENCE)
    assert "hunter2" not in str(caught.value)
    with pytest.raises(redis.exceptions.NoPermissionError):
        rdmux.connect(login.format("right"), connect_timeout=PATIENCE).set_from(
            "k", b"v"
        )
    absent = f"127.0.0.1:{free_port()}"
    with pytest.raises(
        redis.ConnectionError, match=f"{absent}.*nothing is listening"
    ) as caught:
        rdmux.connect(f"redis://:hunter2@{absent}")
    assert "hunter2" not in str(caught.value)
    for url, settings in [
        ("http://db", {}),
        (route.url, {"ring_size": 1}),
        (route.url, {"timeout": -1}),
        (route.url, {"links": 0}),
    ]:
        with pytest.raises(ValueError):
            rdmux.connect(url, **settings)
    with pytest.raises(TypeError, match="goes in the URL"):
        rdmux.connect(route.url, password="right")
    with pytest.raises(redis.DataError, match="whole number"):
        connection.set_from("k", b"v", ex=1.9)
    connection.close()
    with pytest.raises(redis.ConnectionError, match="closed"):
        connection.exists("k")


def test_a_late_reply_reaches_no_buffer(route, connect):
    connection = connect(route.url, timeout=2)
    route.direct.mset({"first": "1", "second": "2"})
    first, second = bytearray(1), bytearray(1)
    route.server.send_signal(signal.SIGSTOP)
    with pytest.raises(redis.TimeoutError):
        connection.get_into("first", first)
    route.server.send_signal(signal.SIGCONT)
    assert (connection.get_into("second", second), first, second) == (1, b"\0", b"2")


def test_threads_overlap_and_one_that_waits_holds_up_no_other(route, connection):
    def work(number):
        value, buffer = bytes([number]) * 300_000, bytearray(300_000)
        connection.set_from(str(number), value)
        return (
            connection.get_into(str(number), buffer) == len(value) and buffer == value
        )

    with ThreadPoolExecutor(8) as threads:
        route.direct.client_pause(PATIENCE * 1000, all=False)
        held = threads.submit(connection.set_from, "held", b"v")
        route.await_blocked()
        try:
            assert not connection.exists("held")
        finally:
            route.direct.client_unpause()
        assert all(threads.map(work, range(16))) and held.result() is None


def test_a_lost_link_fails_its_call_once_and_is_replaced(route, connection):
    route.direct.client_pause(PATIENCE * 1000, all=False)
    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(connection.set_from, "k", b"v")
        route.await_blocked()
        route.direct.client_kill_filter(skipme=True)
        route.direct.client_unpause()
        assert isinstance(held.exception(), redis.ConnectionError)
    assert not connection.exists("k")


def test_a_forked_child_opens_links_of_its_own(route):
    connection = rdmux.connect(route.url, connect_timeout=PATIENCE)
    client = rdmux.redis_from_url(route.url, socket_connect_timeout=PATIENCE)
    connection.set_from("k", b"parent")
    assert client.incr("n") == 1
    if (child := os.fork()) == 0:
        try:
            connection.set_from("k", b"child")
            client.incr("n")
            connection.close()
            client.close()
        finally:
            os._exit(sys.exception() is not None)
    assert os.waitpid(child, 0)[1] == 0
    buffer = bytearray(5)
    assert (connection.get_into("k", buffer), buffer, client.incr("n")) == (
        5,
        b"child",
        3,
    )


def test_ctrl_c_interrupts_a_blocked_call_and_exit_waits_for_no_thread(route):
    script = """
import rdmux, signal, sys, threading
# A job that a shell starts in the background ignores SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
connection = rdmux.connect(sys.argv[1], connect_timeout=120)
client = rdmux.redis_from_url(sys.argv[1], socket_timeout=None, socket_connect_timeout=120)
for call in [lambda: connection.set_from("k", b"v"), lambda: client.blpop("none")]:
    try:
        call()
    except KeyboardInterrupt:
        print("interrupted", connection.exists("k"), client.ping(), flush=True)
    input()
threading.Thread(target=connection.set_from, args=("k", b"v"), daemon=True).start()
threading.Thread(target=client.blpop, args=("none",), daemon=True).start()
input()
"""

    def await_blocked(count):
        eventually(lambda: route.direct.info("clients")["blocked_clients"] == count)

    route.direct.client_pause(PATIENCE * 1000, all=False)
    with subprocess.Popen(
        [sys.executable, "-c", script, route.url],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    ) as program:
        try:
            for _ in range(2):
                await_blocked(1)
                program.send_signal(signal.SIGINT)
                assert program.stdout.readline() == b"interrupted False True\n"
                await_blocked(0)
                program.stdin.write(b"\n")
            await_blocked(2)
            program.stdin.write(b"\n")
            assert program.wait(PATIENCE) == 0
        finally:
            program.kill()
            route.direct.client_unpause()


def test_the_module_needs_no_rdma_library_until_an_address_does(tmp_path):
    (tmp_path / "librdmacm.so.1").touch()
    (tmp_path / "libibverbs.so.1").touch()
    script = "import rdmux; print('imported'); rdmux.connect('rdma://127.0.0.1:1')"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (
        result.stdout == "imported\n" and "apt-get install librdmacm1" in result.stderr
    ), result.stderr
