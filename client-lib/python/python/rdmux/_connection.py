"""The connections for large values, for threads and for asyncio."""

from collections.abc import Iterable
from typing import Any, Self

from ._engine import Buffer, Call, Engine, Key, call, settle


def connect(url: str, **options: Any) -> "Connection":
    """Connects to a server, or to a cluster through one of its nodes, and logs in if the URL holds a login.

    Args:
        url: Such as `rdma://:secret@192.0.2.1/0`, `shm:///run/rdmux.sock` or `redis://db`.
        links: The most links to open to each server (4).
        timeout: The most seconds for a key to wait for a link, and again for its reply (None).
        connect_timeout: The most seconds for a link to open (3).
        options: Also `ring_size`, `source`, `tos`, `valkey_memlock`, `side_address`,
            `ssl_server_name` and redis-py's `ssl_` options.
    """
    engine = Engine(url, **options)
    settle(engine.run(Call("probe")))
    return Connection(engine)


async def async_connect(url: str, **options: Any) -> "AsyncConnection":
    """Like `connect`, for asyncio."""
    engine = Engine(url, **options)
    settle(await engine.run_async(Call("probe")))
    return AsyncConnection(engine)


class Connection:
    """Moves values between servers and buffers. `connect` makes one.

    Any number of threads may use it, and it releases the GIL while it works. A buffer is
    any contiguous memory, such as a bytearray, a memoryview or a NumPy array. Failures
    are redis-py's exceptions. No request runs twice, and a lost link is replaced at
    the next call.

    A batch's keys succeed or fail one by one. The first failure is raised once all have
    ended. With `raise_on_error=False`, each failure is returned in its key's place instead.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def get_into(self, key: Key, buffer: Buffer) -> int | None:
        """Reads a value into the start of a buffer. Returns its size, or None if there is no such key."""
        size: int | None = self.batch_get_into([key], [buffer])[0]
        return size

    def set_from(self, key: Key, buffer: Buffer, *, ex: int | None = None) -> None:
        """Stores a buffer's bytes, for `ex` seconds if that is given."""
        self.batch_set_from([key], [buffer], ex=ex)

    def exists(self, key: Key) -> bool:
        """Says whether there is such a key."""
        return bool(self.batch_exists([key])[0])

    def delete(self, key: Key) -> bool:
        """Removes a key, and says whether there was one."""
        return bool(settle(self._engine.run(call("delete", [key])))[0])

    def batch_get_into(
        self,
        keys: Iterable[Key],
        buffers: Iterable[Buffer],
        *,
        raise_on_error: bool = True,
    ) -> list[Any]:
        """Does `get_into` for each key."""
        return settle(self._engine.run(call("get", keys, buffers)), raise_on_error)

    def batch_set_from(
        self,
        keys: Iterable[Key],
        buffers: Iterable[Buffer],
        *,
        ex: int | None = None,
        raise_on_error: bool = True,
    ) -> list[Any]:
        """Does `set_from` for each key, in any order, and returns True for each. Of one key's values, the last is stored."""
        return settle(self._engine.run(call("set", keys, buffers, ex)), raise_on_error)

    def batch_exists(
        self, keys: Iterable[Key], *, raise_on_error: bool = True
    ) -> list[Any]:
        """Does `exists` for each key."""
        return settle(self._engine.run(call("exists", keys)), raise_on_error)

    def close(self) -> None:
        """Closes the links, once the calls that are running have ended."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncConnection:
    """A `Connection` for asyncio. `async_connect` makes one.

    A call that has been cancelled never touches its buffers again.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def get_into(self, key: Key, buffer: Buffer) -> int | None:
        """Reads a value into the start of a buffer. Returns its size, or None if there is no such key."""
        size: int | None = (await self.batch_get_into([key], [buffer]))[0]
        return size

    async def set_from(
        self, key: Key, buffer: Buffer, *, ex: int | None = None
    ) -> None:
        """Stores a buffer's bytes, for `ex` seconds if that is given."""
        await self.batch_set_from([key], [buffer], ex=ex)

    async def exists(self, key: Key) -> bool:
        """Says whether there is such a key."""
        return bool((await self.batch_exists([key]))[0])

    async def delete(self, key: Key) -> bool:
        """Removes a key, and says whether there was one."""
        return bool(settle(await self._engine.run_async(call("delete", [key])))[0])

    async def batch_get_into(
        self,
        keys: Iterable[Key],
        buffers: Iterable[Buffer],
        *,
        raise_on_error: bool = True,
    ) -> list[Any]:
        """Does `get_into` for each key."""
        return settle(
            await self._engine.run_async(call("get", keys, buffers)), raise_on_error
        )

    async def batch_set_from(
        self,
        keys: Iterable[Key],
        buffers: Iterable[Buffer],
        *,
        ex: int | None = None,
        raise_on_error: bool = True,
    ) -> list[Any]:
        """Does `set_from` for each key, in any order, and returns True for each. Of one key's values, the last is stored."""
        return settle(
            await self._engine.run_async(call("set", keys, buffers, ex)), raise_on_error
        )

    async def batch_exists(
        self, keys: Iterable[Key], *, raise_on_error: bool = True
    ) -> list[Any]:
        """Does `exists` for each key."""
        return settle(
            await self._engine.run_async(call("exists", keys)), raise_on_error
        )

    async def close(self) -> None:
        """Closes the links, once the calls that are running have ended."""
        self._engine.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
