"""The connector for LMCache's multiprocess mode, driven as LMCache drives it. `hosts/` tests it under LMCache."""

import select
import signal

import pytest
from conftest import PATIENCE
from rdmux.lmcache_native import Connector


def completion(connector, number):
    assert select.select([connector.event_fd()], [], [], PATIENCE)[0]
    [(own, *rest)] = connector.drain_completions()
    assert own == number and not select.select([connector.event_fd()], [], [], 0)[0]
    return rest


def test_a_value_of_the_wrong_size_is_a_miss_for_its_key_alone(route, monkeypatch):
    monkeypatch.setenv("RDMUX_URL", route.url)
    connector = Connector(ex=100, timeout=PATIENCE, connect_timeout=PATIENCE)
    keys, values = (
        ["short", "right", "long"],
        [b"v" * size for size in (9, 50_000, 50_001)],
    )
    stored = completion(connector, connector.submit_batch_set(keys, values))
    assert stored == [True, "", [True] * 3] and 0 < route.direct.ttl("right") <= 100

    buffers = [bytearray(50_000) for _ in range(4)]
    loaded = completion(connector, connector.submit_batch_get([*keys, "none"], buffers))
    assert loaded == [True, "", [False, True, False, False]]
    assert [any(it) for it in buffers] == loaded[2] and buffers[1] == values[1]
    for submit, expected in [
        (connector.submit_batch_delete, True),
        (connector.submit_batch_exists, False),
    ]:
        assert completion(connector, submit(["right", "none"]))[2] == [expected, False]
    assert completion(connector, connector.submit_batch_exists([])) == [True, "", []]

    route.server.send_signal(signal.SIGSTOP)
    connector.submit_batch_get(["long"], buffers[:1])
    connector.close()
    # A buffer that is still borrowed cannot be resized.
    buffers[0].clear()


def test_a_dead_node_costs_a_lookup_only_its_own_keys(make_cluster, caplog):
    nodes = make_cluster(2)
    connector = Connector(url=nodes[0].url)
    assert completion(connector, connector.submit_batch_set(["b", "a"], [b"1", b"2"]))[
        0
    ]
    nodes[0].server.kill()
    nodes[0].server.wait()
    is_ok, error, found = completion(
        connector, connector.submit_batch_exists(["b", "a"])
    )
    assert (is_ok, found) == (True, [False, True]) and error in caplog.text and error
    assert not completion(
        connector, connector.submit_batch_set(["b", "a"], [b"1", b"2"])
    )[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "RDMUX_URL"),
        ({"url": "redis://db", "ex": "1h"}, "whole number"),
        ({"url": "redis://db", "ttl": 5}, "no option ttl"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Connector(**settings)
