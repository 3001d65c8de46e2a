"""Redis and Valkey over RDMA.

`redis_from_url` and its kin return the usual clients of redis-py and valkey-py, on our
streams. `connect` and `async_connect` return connections that move large values with one copy.
"""

from ._clients import (
    async_redis_cluster_from_url,
    async_redis_from_url,
    async_valkey_cluster_from_url,
    async_valkey_from_url,
    redis_cluster_from_url,
    redis_from_url,
    valkey_cluster_from_url,
    valkey_from_url,
)
from ._connection import AsyncConnection, Connection, async_connect, connect
from ._errors import BadBufferError, BufferTooSmallError

__all__ = [
    "AsyncConnection",
    "BadBufferError",
    "BufferTooSmallError",
    "Connection",
    "async_connect",
    "async_redis_cluster_from_url",
    "async_redis_from_url",
    "async_valkey_cluster_from_url",
    "async_valkey_from_url",
    "connect",
    "redis_cluster_from_url",
    "redis_from_url",
    "valkey_cluster_from_url",
    "valkey_from_url",
]
