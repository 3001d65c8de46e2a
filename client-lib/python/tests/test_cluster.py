"""`rdmux.connect` and `rdmux.async_connect`, on a cluster."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from conftest import HOST, PATIENCE, eventually
from redis.crc import key_slot

# With three primaries, these are on the first, the second and the third.
KEYS = ["b", "c", "a"]
SIZE = 100_000


def value_of(key, version=0):
    return random.Random(f"{key}{version}").randbytes(SIZE)


def read(connection, keys):
    """Each key's value, or else its outcome."""
    buffers = [bytearray(SIZE) for _ in keys]
    outcomes = connection.batch_get_into(keys, buffers, raise_on_error=False)
    return [buffer if it == SIZE else it for it, buffer in zip(outcomes, buffers)]


def refusals(nodes, kind):
    stats = [node.direct.info("errorstats") for node in nodes]
    return sum(it.get(f"errorstat_{kind}", {"count": 0})["count"] for it in stats)


def test_each_key_goes_straight_to_its_node(make_cluster, connect):
    nodes = make_cluster(3)
    keys = [f"chunk{number}" for number in range(30)]
    with connect(nodes[1].url) as connection:
        connection.batch_set_from(keys, map(value_of, keys), ex=100)
        assert read(connection, [*keys, "none"]) == [*map(value_of, keys), None]
        assert connection.delete(keys[0])
        assert connection.batch_exists(keys[:2]) == [False, True]
    assert all(node.direct.dbsize() for node in nodes)
    assert refusals(nodes, "MOVED") == 0


def test_a_user_who_may_not_ask_for_the_slots_follows_redirects(make_cluster, connect):
    nodes = make_cluster(3)
    for node in nodes:
        node.direct.execute_command("ACL SETUSER app on >pw ~* +get +set")
    with connect(nodes[0].url.replace("://", "://app:pw@")) as connection:
        connection.batch_set_from(KEYS, map(value_of, KEYS))
        assert read(connection, KEYS) == [*map(value_of, KEYS)]
    assert refusals(nodes, "MOVED") == 2


def test_no_value_is_lost_while_slots_move(make_cluster, connect):
    nodes = make_cluster(3)
    tags = [tag for tag in map(str, range(30)) if key_slot(tag.encode()) < 5461][:4]
    keys = [f"{{{tag}}}{number}" for tag in tags for number in range(2)]
    source, target = nodes[:2]
    has_moved, rounds = threading.Event(), [0]

    def load(connection):
        while not has_moved.is_set():
            values = [value_of(key, rounds[0]) for key in keys]
            connection.batch_set_from(keys, values)
            assert read(connection, keys) == values
            rounds[0] += 1

    with connect(nodes[2].url) as connection, ThreadPoolExecutor(1) as thread:
        loading = thread.submit(load, connection)

        def await_a_whole_round():
            goal = rounds[0] + 2
            eventually(lambda: rounds[0] >= goal or loading.done())

        try:
            await_a_whole_round()
            for tag in tags:
                slot = key_slot(tag.encode())
                target.direct.execute_command(
                    "CLUSTER SETSLOT", slot, "IMPORTING", source.id()
                )
                source.direct.execute_command(
                    "CLUSTER SETSLOT", slot, "MIGRATING", target.id()
                )
                for number in range(2):
                    source.direct.migrate(
                        HOST, target.port, f"{{{tag}}}{number}", 0, PATIENCE * 1000
                    )
                    await_a_whole_round()
                for node in [target, source]:
                    node.direct.execute_command(
                        "CLUSTER SETSLOT", slot, "NODE", target.id()
                    )
            await_a_whole_round()
        finally:
            has_moved.set()
        loading.result()
    assert [node.direct.dbsize() for node in nodes] == [0, len(keys), 0]
    assert refusals(nodes, "ASK") and refusals(nodes, "MOVED")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_node_fails_only_its_own_keys_until_it_is_replaced(
    make_cluster, connect, fault
):
    dead, *_, replica = make_cluster(3, 1)
    values = [*map(value_of, KEYS)]
    timeout = 3 if fault == signal.SIGSTOP else None
    with connect(dead.url, timeout=timeout, connect_timeout=5) as connection:
        connection.batch_set_from(KEYS, values)
        eventually(lambda: replica.direct.dbsize() == 1)
        dead.server.send_signal(fault)
        failure, *rest = read(connection, KEYS)
        assert isinstance(failure, redis.ConnectionError | redis.TimeoutError)
        assert f":{dead.port}" in str(failure) and rest == values[1:]

        replica.direct.execute_command("CLUSTER FAILOVER TAKEOVER")
        eventually(lambda: read(connection, KEYS) == values)
        connection.set_from(KEYS[0], b"new")
        assert replica.direct.get(KEYS[0]) == b"new"


def test_a_call_with_no_timeout_leaves_a_silent_node_that_has_been_replaced(
    make_cluster, connect
):
    silent, _, replica = make_cluster(2, 1)
    with connect(silent.url) as connection, ThreadPoolExecutor(1) as thread:
        connection.set_from("b", b"v")
        eventually(lambda: replica.direct.dbsize() == 1)
        silent.server.send_signal(signal.SIGSTOP)
        waiting = thread.submit(connection.exists, "b")
        replica.direct.execute_command("CLUSTER FAILOVER TAKEOVER")
        assert isinstance(waiting.exception(PATIENCE), redis.ConnectionError)
        assert connection.exists("b")


def test_a_call_with_no_timeout_leaves_a_silent_importer_that_has_been_replaced(
    make_cluster, connect
):
    silent, source, replica = make_cluster(2, 1)
    slot = key_slot(b"a")
    with connect(source.url) as connection, ThreadPoolExecutor(1) as thread:
        connection.set_from("b", b"v")
        eventually(lambda: replica.direct.dbsize() == 1)
        silent.direct.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", source.id())
        source.direct.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", silent.id())
        silent.server.send_signal(signal.SIGSTOP)
        waiting = thread.submit(connection.exists, "a")
        eventually(lambda: refusals([source], "ASK"))
        replica.direct.execute_command("CLUSTER FAILOVER TAKEOVER")
        assert isinstance(waiting.exception(PATIENCE), redis.ConnectionError)


def test_a_short_timeout_does_not_hide_a_failover(make_cluster, connect):
    silent, _, replica = make_cluster(2, 1)
    silent.direct.set("b", value_of("b"))
    eventually(lambda: replica.direct.dbsize() == 1)
    with connect(silent.url, timeout=0.8, connect_timeout=PATIENCE) as connection:
        eventually(lambda: read(connection, ["b"]) == [value_of("b")])
        silent.server.send_signal(signal.SIGSTOP)
        replica.direct.execute_command("CLUSTER FAILOVER TAKEOVER")
        eventually(lambda: read(connection, ["b"]) == [value_of("b")])
