"""Our streams beneath redis-py's blocking connections."""

import os
import socket
from typing import Any

from . import _native
from ._dialer import CLOSE_PATIENCE, Dialer, refusals_as_in
from ._engine import Buffer

_NEVER_READABLE = os.eventfd(0)
_ALWAYS_READABLE = os.eventfd(1)


class Socket:
    """As much of a socket as redis-py uses."""

    def __init__(
        self, stream: _native.Stream, peer: tuple[str, int], timeout: float | None
    ) -> None:
        self._open: _native.Stream | None = stream
        self._peer = peer
        self._timeout = timeout
        # A byte that was read to learn whether there is one, or b"" for the end.
        self._ahead: bytes | None = None
        self._scratch = bytearray()

    def sendall(self, data: Buffer) -> None:
        self._stream().write_all(data, self._timeout)

    def recv_into(self, buffer: bytearray | memoryview) -> int:
        if self._ahead is None:
            return self._read(buffer, self._timeout)
        ahead, self._ahead = self._ahead, None
        buffer[: len(ahead)] = ahead
        return len(ahead)

    def recv(self, size: int, flags: int = 0) -> bytes:
        if flags == socket.MSG_PEEK:
            return self._peek(self._timeout)
        if len(self._scratch) != size:
            self._scratch = bytearray(size)
        return bytes(memoryview(self._scratch)[: self.recv_into(self._scratch)])

    def await_readable(self, timeout: float | None) -> bool:
        try:
            self._peek(timeout)
        except (BlockingIOError, TimeoutError):
            return False
        except OSError:
            self._ahead = b""
        return True

    def fileno(self) -> int:
        """A descriptor that is readable if this is now.

        redis-py polls it when it uses hiredis. The link's own would also be readable for
        traffic that is not data, and redis-py would then block on a reply that never comes.
        """
        return _ALWAYS_READABLE if self.await_readable(0) else _NEVER_READABLE

    def settimeout(self, timeout: float | None) -> None:
        self._timeout = timeout

    def gettimeout(self) -> float | None:
        return self._timeout

    def getpeername(self) -> tuple[str, int]:
        return self._peer

    def shutdown(self, how: int) -> None:
        self.close()

    def close(self) -> None:
        stream, self._open = self._open, None
        if stream is not None:
            stream.close(CLOSE_PATIENCE)

    def _peek(self, timeout: float | None) -> bytes:
        if self._ahead is None:
            byte = bytearray(1)
            count = self._read(byte, timeout)
            self._ahead = bytes(byte[:count])
        return self._ahead

    def _read(self, buffer: Buffer, timeout: float | None) -> int:
        stream = self._stream()
        if timeout == 0:
            stream.poll()
        return stream.read_into(buffer, timeout)

    def _stream(self) -> _native.Stream:
        stream = self._open
        if stream is None:
            raise OSError("the connection has been closed")
        return stream


def connection_class(base: Any, dialer: Dialer) -> type:
    """A kind of `base`, the `Connection` of redis-py or valkey-py, that uses our streams."""

    class Connection(base):  # type: ignore[misc]
        def _connect(self) -> Socket:
            stream = dialer.dial(self)
            with refusals_as_in(base):
                stream.await_open(None)
            return Socket(stream, (self.host, self.port), self.socket_timeout)

        def _host_error(self) -> str:
            return dialer.url(self.host, self.port)

        def can_read(self, timeout: float | None = 0) -> bool:
            # The waiting is done here, since the descriptor only tells how things stand now.
            if super().can_read(0):
                return True
            sock = self._sock
            return (
                timeout != 0
                and (sock is None or sock.await_readable(timeout))
                and bool(super().can_read(0))
            )

    return Connection
