"""Running batches on the native engine, for a thread or for an event loop."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from redis.exceptions import ConnectionError, DataError

from . import _native
from ._settings import take_settings

if TYPE_CHECKING:
    from typing_extensions import Buffer as _Buffer

# NumPy's types say that an array is a buffer only from Python 3.12 on.
Buffer: TypeAlias = "_Buffer | Any"
Key: TypeAlias = str | bytes

# "fill" is a "get" whose value must have the size of its buffers. "probe" opens the first link.
Kind: TypeAlias = Literal["get", "fill", "set", "exists", "delete", "probe"]


@dataclass(frozen=True)
class Call:
    """What one batch is to do. `values` has, for each key, the buffers that together hold its value."""

    kind: Kind
    keys: list[bytes] = field(default_factory=list)
    values: list[list[Buffer]] = field(default_factory=list)
    ex: int | None = None


def call(
    kind: Kind,
    keys: Iterable[Key],
    buffers: Iterable[Buffer] | None = None,
    ex: int | None = None,
) -> Call:
    """Checks a caller's arguments, which have one buffer for each key if the kind takes any."""
    if isinstance(keys, str | bytes):
        raise DataError("a batch takes a list of keys, and not one key")
    listed = list(keys)
    if not all(isinstance(key, str | bytes) for key in listed):
        raise DataError("a key must be a str or bytes")
    values = [] if buffers is None else [[buffer] for buffer in buffers]
    if kind in ("get", "fill", "set") and len(values) != len(listed):
        raise DataError(
            f"there are {len(listed)} keys and {len(values)} buffers. Give one buffer for each key"
        )
    if not isinstance(ex, int | None):
        raise DataError("ex must be a whole number of seconds")
    encoded = [key.encode() if isinstance(key, str) else key for key in listed]
    return Call(kind, encoded, values, ex)


def settle(outcomes: list[Any], raise_on_error: bool = True) -> list[Any]:
    """Raises the first exception among a batch's outcomes, if that is wanted."""
    for outcome in outcomes if raise_on_error else []:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


class Engine:
    """The native engine of this process. It takes the arguments of `rdmux.connect`, and opens no link yet."""

    def __init__(
        self,
        url: str,
        *,
        links: int = 4,
        timeout: float | None = None,
        connect_timeout: float | None = 3,
        **options: Any,
    ) -> None:
        settings = take_settings(url, options)
        if misplaced := options.keys() & {"username", "password", "db"}:
            raise TypeError(
                f"{min(misplaced)} goes in the URL, as in rdma://user:password@192.0.2.1/2"
            )
        if options:
            raise TypeError(f"there is no option {min(options)}. See rdmux.connect")
        if links < 1:
            raise ValueError("links must be at least 1")
        self._recipe = (url, settings, links, connect_timeout, timeout)
        self._open: tuple[int, _native.Engine] | None = self._start()

    def submit(
        self, call: Call, doorbell: _native.Doorbell | None = None
    ) -> _native.Batch:
        """Starts a batch, which holds its buffers until it is cancelled or dropped."""
        opened = self._open
        if opened is None:
            raise ConnectionError("the connection has been closed")
        if opened[0] != os.getpid():
            # A forked child has none of its parent's rings and threads.
            opened = self._open = self._start()
        return opened[1].submit(call.kind, call.keys, call.values, call.ex, doorbell)

    def run(self, call: Call) -> list[Any]:
        """Returns each key's outcome, which may be an exception."""
        batch = self.submit(call)
        try:
            batch.wait()
            return batch.outcomes()
        finally:
            batch.cancel()

    async def run_async(self, call: Call) -> list[Any]:
        """Like `run`. The buffers are never touched once it has been cancelled."""
        with closing(_Listener.join()) as listener:
            batch = self.submit(call, listener.doorbell)
            try:
                await listener.wait(batch.number)
                return batch.outcomes()
            finally:
                batch.cancel()

    def close(self) -> None:
        self._open = None

    def _start(self) -> tuple[int, _native.Engine]:
        return os.getpid(), _native.Engine(*self._recipe)


class _Listener:
    """One doorbell for all the batches that an event loop is waiting for."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.doorbell = _native.Doorbell()
        self._loop = loop
        self._waits: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.doorbell.fileno(), self._wake)

    @staticmethod
    def join() -> "_Listener":
        loop = asyncio.get_running_loop()
        if loop not in _listeners:
            _listeners[loop] = _Listener(loop)
        return _listeners[loop]

    async def wait(self, number: int) -> None:
        self._waits[number] = self._loop.create_future()
        try:
            await self._waits[number]
        finally:
            del self._waits[number]

    def close(self) -> None:
        """Stops listening, unless a batch is still waited for."""
        if not self._waits:
            self._loop.remove_reader(self.doorbell.fileno())
            del _listeners[self._loop]

    def _wake(self) -> None:
        for number in self.doorbell.take():
            if (wait := self._waits.get(number)) and not wait.done():
                wait.set_result(None)


_listeners: dict[asyncio.AbstractEventLoop, _Listener] = {}
