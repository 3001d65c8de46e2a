"""Redis and Valkey over RDMA.

`redis_from_url` and its kin return the usual clients of redis-py and valkey-py, on our
streams. `connect` returns a connection that moves large values with one copy.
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
from ._connection import Connection, connect
from ._errors import BadBufferError, BufferTooSmallError

__all__ = [
    "BadBufferError",
    "BufferTooSmallError",
    "Connection",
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
