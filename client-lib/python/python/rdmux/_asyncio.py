"""Our streams beneath redis-py's asyncio connections."""

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from . import _native
from ._dialer import CLOSE_PATIENCE, Dialer, refusals_as_in

_READ_SIZE = 256 << 10

# How many reads a stream gets before the loop's other work has its turn.
_READS_PER_TURN = 4


class Transport(asyncio.Transport):
    """Drives a stream from the event loop."""

    def __init__(
        self, stream: _native.Stream, protocol: asyncio.Protocol, peer: tuple[str, int]
    ) -> None:
        super().__init__({"peername": peer})
        self._loop = asyncio.get_running_loop()
        self.opened: asyncio.Future[None] = self._loop.create_future()
        self._stream: _native.Stream | None = stream
        self._descriptor = stream.fileno()
        self._protocol = protocol
        self._unsent: deque[memoryview] = deque()
        self._buffer = memoryview(bytearray(_READ_SIZE))
        self._is_reading = True
        self._is_writing = True
        self._is_closing = False
        self._next_turn: asyncio.Handle | None = None
        self._loop.add_reader(self._descriptor, self._turn)
        self._schedule(0)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.writelines([data])

    def writelines(
        self, list_of_data: Iterable[bytes | bytearray | memoryview]
    ) -> None:
        if self._stream is None or self._is_closing:
            return
        # Only bytes cannot change while they wait.
        self._unsent.extend(memoryview(bytes(data)) for data in list_of_data)
        self._send(self._stream)
        self._schedule(0)

    def pause_reading(self) -> None:
        self._is_reading = False

    def resume_reading(self) -> None:
        self._is_reading = True
        self._schedule(0)

    def is_reading(self) -> bool:
        return self._is_reading

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        self._is_closing = True
        if not self._unsent:
            self._end(None)

    def abort(self) -> None:
        self._end(None)

    def _turn(self) -> None:
        stream = self._stream
        if stream is None:
            return
        try:
            stream.poll()
            with suppress(BlockingIOError):
                stream.await_open(0)
                if not self.opened.done():
                    self.opened.set_result(None)
            self._send(stream)
            has_more = self._receive(stream)
            if self._is_closing and not self._unsent:
                self._end(None)
            else:
                self._schedule(0 if has_more else stream.park())
        except OSError as error:
            self._end(error)

    def _send(self, stream: _native.Stream) -> None:
        try:
            while self._unsent:
                rest = self._unsent[0] = self._unsent[0][
                    stream.write(self._unsent[0], 0) :
                ]
                if not rest:
                    self._unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:
            # The link has ended. The reader gets what the server said first, and then the cause.
            self._unsent.clear()
        if self._is_writing == bool(self._unsent):
            self._is_writing = not self._unsent
            (
                self._protocol.resume_writing
                if self._is_writing
                else self._protocol.pause_writing
            )()

    def _receive(self, stream: _native.Stream) -> bool:
        """Returns whether it stopped with more to read."""
        for _ in range(_READS_PER_TURN):
            if not self._is_reading:
                return False
            try:
                count = stream.read_into(self._buffer, 0)
            except BlockingIOError:
                return False
            if count == 0:
                self._unsent.clear()
                self._is_closing = True
                return False
            self._protocol.data_received(bytes(self._buffer[:count]))
        return True

    def _schedule(self, delay: float | None) -> None:
        if self._next_turn is not None:
            self._next_turn.cancel()
        if delay == 0:
            self._next_turn = self._loop.call_soon(self._turn)
        elif delay is not None:
            self._next_turn = self._loop.call_later(delay, self._turn)

    def _end(self, error: OSError | None) -> None:
        stream, self._stream, self._is_closing = self._stream, None, True
        if stream is None or self._loop.is_closed():
            return
        self._loop.remove_reader(self._descriptor)
        self._schedule(None)
        if self.opened.done():
            self._loop.call_soon(
                self._finish, stream, error, self._loop.time() + CLOSE_PATIENCE
            )
        else:
            self.opened.set_exception(
                error or OSError("the connection has been closed")
            )

    def _finish(
        self, stream: _native.Stream, error: OSError | None, deadline: float
    ) -> None:
        if stream.close(0) or self._loop.time() >= deadline:
            self._protocol.connection_lost(error)
        else:
            self._loop.call_later(0.001, self._finish, stream, error, deadline)


def connection_class(base: Any, dialer: Dialer) -> type:
    """A kind of `base`, the asyncio `Connection` of redis-py or valkey-py, that uses our streams."""

    class Connection(base):  # type: ignore[misc]
        async def _connect(self) -> None:
            stream = dialer.dial(self)
            reader = asyncio.StreamReader(limit=_READ_SIZE)
            protocol = asyncio.StreamReaderProtocol(reader)
            transport = Transport(stream, protocol, (self.host, self.port))
            protocol.connection_made(transport)
            try:
                with refusals_as_in(base):
                    await transport.opened
            except BaseException:
                transport.abort()
                raise
            self._reader = reader
            self._writer = asyncio.StreamWriter(
                transport, protocol, reader, asyncio.get_running_loop()
            )

        def _host_error(self) -> str:
            return dialer.url(self.host, self.port)

    return Connection
