"""The connection for large values."""

import os
from collections.abc import Iterable, Sized
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from redis.exceptions import ConnectionError, DataError

from . import _native

if TYPE_CHECKING:
    from typing_extensions import Buffer as _Buffer

# NumPy's types say that an array is a buffer only from Python 3.12 on.
Buffer: TypeAlias = "_Buffer | Any"
Key: TypeAlias = str | bytes


def connect(
    url: str,
    *,
    links: int = 4,
    timeout: float | None = None,
    connect_timeout: float | None = 3,
    **settings: Any,
) -> "Connection":
    """Connects to a server, and logs in if the URL holds a login.

    Args:
        url: Such as `rdma://:secret@192.0.2.1/0`, `shm:///run/rdmux.sock` or `redis://db`.
        links: The most links to open. A call has one to itself, and others wait.
        timeout: The most seconds for a call to wait for a link, and again for its reply.
        connect_timeout: The most seconds for a link to open.
        settings: `ring_size`, `source`, `tos`, `valkey_memlock`, `side_address`,
            `ssl_ca_certs`, `ssl_certfile`, `ssl_keyfile` and `ssl_server_name`.
    """
    if misplaced := settings.keys() & {"username", "password", "db"}:
        raise TypeError(
            f"{min(misplaced)} goes in the URL, as in rdma://user:password@192.0.2.1/2"
        )
    if links < 1:
        raise ValueError("links must be at least 1")
    return Connection(
        (url, _native.Settings(**settings), links, connect_timeout, timeout)
    )


class Connection:
    """Moves values between a server and buffers. `connect` makes one.

    Any number of threads may use it, and it releases the GIL while it works. A buffer is
    any contiguous memory, such as a bytearray, a memoryview or a NumPy array. Failures
    are redis-py's exceptions. No request is sent twice, and a lost link is replaced at
    the next call.
    """

    def __init__(
        self, recipe: tuple[str, _native.Settings, int, float | None, float | None]
    ) -> None:
        self._recipe = recipe
        self._open: tuple[int, _native.Pool] | None = (
            os.getpid(),
            _native.Pool(*recipe),
        )

    def get_into(self, key: Key, buffer: Buffer) -> int | None:
        """Reads a value into the start of a buffer. Returns its size, or None if there is no such key."""
        return self.batch_get_into([key], [buffer])[0]

    def set_from(self, key: Key, buffer: Buffer, *, ex: int | None = None) -> None:
        """Stores a buffer's bytes, for `ex` seconds if that is given."""
        self.batch_set_from([key], [buffer], ex=ex)

    def exists(self, key: Key) -> bool:
        """Says whether there is such a key."""
        return self.batch_exists([key])[0]

    def delete(self, key: Key) -> bool:
        """Removes a key, and says whether there was one."""
        return self._pool().count([[b"UNLINK", *_encode([key])]]) == [1]

    def batch_get_into(
        self, keys: Iterable[Key], buffers: Iterable[Buffer]
    ) -> list[int | None]:
        """Does `get_into` for each key, in one round trip. The first failure is raised once all have been read."""
        encoded = _encode(keys)
        return self._pool().fetch(encoded, _one_each(encoded, buffers))

    def batch_set_from(
        self, keys: Iterable[Key], buffers: Iterable[Buffer], *, ex: int | None = None
    ) -> None:
        """Does `set_from` for each key, in order. If one fails, the others may still have been stored."""
        if not isinstance(ex, int | None):
            raise DataError("ex must be a whole number of seconds")
        commands = [
            [b"SET", key] if ex is None else [b"SETEX", key, b"%d" % ex]
            for key in _encode(keys)
        ]
        self._pool().store(commands, _one_each(commands, buffers))

    def batch_exists(self, keys: Iterable[Key]) -> list[bool]:
        """Does `exists` for each key, in one round trip."""
        counts = self._pool().count([[b"EXISTS", key] for key in _encode(keys)])
        return [count > 0 for count in counts]

    def close(self) -> None:
        """Closes the links, once the calls that are running have ended."""
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pool(self) -> _native.Pool:
        opened = self._open
        if opened is None:
            raise ConnectionError("the connection has been closed")
        if opened[0] != os.getpid():
            # A forked child has none of its parent's rings.
            opened = self._open = (os.getpid(), _native.Pool(*self._recipe))
        return opened[1]


def _encode(keys: Iterable[Key]) -> list[bytes]:
    if isinstance(keys, str | bytes):
        raise DataError("a batch takes a list of keys, and not one key")
    listed = list(keys)
    if not all(isinstance(key, str | bytes) for key in listed):
        raise DataError("a key must be a str or bytes")
    return [key.encode() if isinstance(key, str) else key for key in listed]


def _one_each(keys: Sized, buffers: Iterable[Buffer]) -> list[Buffer]:
    listed = list(buffers)
    if len(listed) != len(keys):
        raise DataError(
            f"there are {len(keys)} keys and {len(listed)} buffers. Give one buffer for each key"
        )
    return listed
