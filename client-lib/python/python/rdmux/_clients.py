"""The clients of redis-py and valkey-py, on our streams.

Each function takes what the library's own `from_url` does, and the link settings of
`rdmux.connect`. A cluster's nodes are all reached by the URL's transport.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import redis
import redis.asyncio

from . import _asyncio, _blocking
from ._dialer import Dialer, parse

if TYPE_CHECKING:
    import valkey
    import valkey.asyncio

_Client = TypeVar("_Client")


def redis_from_url(url: str, **options: Any) -> redis.Redis:
    """In place of `redis.Redis.from_url`."""
    return _server(
        redis.Redis, _blocking.connection_class, redis.Connection, url, options
    )


def async_redis_from_url(url: str, **options: Any) -> redis.asyncio.Redis:
    """In place of `redis.asyncio.Redis.from_url`."""
    return _server(
        redis.asyncio.Redis,
        _asyncio.connection_class,
        redis.asyncio.Connection,
        url,
        options,
    )


def redis_cluster_from_url(url: str, **options: Any) -> redis.RedisCluster:
    """In place of `redis.RedisCluster.from_url`."""
    return _cluster(redis.RedisCluster, redis.Connection, url, options)


def async_redis_cluster_from_url(
    url: str, **options: Any
) -> redis.asyncio.RedisCluster:
    """In place of `redis.asyncio.RedisCluster.from_url`."""
    return _async_cluster(
        redis.asyncio.RedisCluster, redis.asyncio.Connection, url, options
    )


def valkey_from_url(url: str, **options: Any) -> valkey.Valkey:
    """In place of `valkey.Valkey.from_url`."""
    import valkey

    return _server(
        valkey.Valkey, _blocking.connection_class, valkey.Connection, url, options
    )


def async_valkey_from_url(url: str, **options: Any) -> valkey.asyncio.Valkey:
    """In place of `valkey.asyncio.Valkey.from_url`."""
    import valkey.asyncio

    return _server(
        valkey.asyncio.Valkey,
        _asyncio.connection_class,
        valkey.asyncio.Connection,
        url,
        options,
    )


def valkey_cluster_from_url(url: str, **options: Any) -> valkey.ValkeyCluster:
    """In place of `valkey.ValkeyCluster.from_url`."""
    import valkey

    return _cluster(valkey.ValkeyCluster, valkey.Connection, url, options)


def async_valkey_cluster_from_url(
    url: str, **options: Any
) -> valkey.asyncio.ValkeyCluster:
    """In place of `valkey.asyncio.ValkeyCluster.from_url`."""
    import valkey.asyncio

    return _async_cluster(
        valkey.asyncio.ValkeyCluster, valkey.asyncio.Connection, url, options
    )


def _server(
    client: type[_Client],
    adapt: Callable[[Any, Dialer], type],
    connection: type,
    url: str,
    options: dict[str, Any],
) -> _Client:
    dialer, options = parse(url, options)
    return _make(
        client, "redis://", connection_class=adapt(connection, dialer), **options
    )


def _cluster(
    client: type[_Client], connection: type, url: str, options: dict[str, Any]
) -> _Client:
    dialer, seed, options = _parse_seed(url, options)
    return _make(
        client,
        seed,
        connection_class=_blocking.connection_class(connection, dialer),
        **options,
    )


def _async_cluster(
    client: type[_Client], connection: type, url: str, options: dict[str, Any]
) -> _Client:
    dialer, seed, options = _parse_seed(url, options)
    cluster: Any = _make(client, seed, **options)
    # It takes no connection class, but has connected to nothing yet.
    kind = cluster.connection_kwargs["connection_class"] = _asyncio.connection_class(
        connection, dialer
    )
    for node in cluster.nodes_manager.startup_nodes.values():
        node.connection_class = kind
    return cast(_Client, cluster)


def _parse_seed(
    url: str, options: dict[str, Any]
) -> tuple[Dialer, str, dict[str, Any]]:
    dialer, options = parse(url, options)
    if dialer.path is not None:
        raise ValueError(
            "a cluster's nodes are reached by host and port. Use a URL such as rdma://192.0.2.1:7000"
        )
    place = dialer.url(
        options.pop("host", "localhost"), options.pop("port", 6379)
    ).partition("://")[2]
    return dialer, f"redis://{place}/{options.pop('db', 0)}".removesuffix("/0"), options


def _make(client: type[_Client], url: str, **options: Any) -> _Client:
    return cast(_Client, cast(Any, client).from_url(url, **options))
