"""The exceptions that the native module raises, which it looks up here by name."""

from redis.connection import DefaultParser
from redis.exceptions import (
    AuthenticationError,
    ConnectionError,
    DataError,
    InvalidResponse,
    RedisError,
    TimeoutError,
)

__all__ = ["ConnectionError", "InvalidResponse", "TimeoutError"]


class BadBufferError(DataError, ValueError, TypeError):
    """A buffer is read-only, has gaps, or overlaps another. Nothing has been sent."""


class BufferTooSmallError(DataError, ValueError):
    """A value does not fit its buffer, which is unchanged. `size` is the value's."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size

    def __str__(self) -> str:
        return f"the value has {self.size} bytes, and the buffer is too small. Give one of at least that size"


def from_reply(reply: str) -> RedisError:
    """The exception that redis-py has for a server's error."""
    error: RedisError = DefaultParser.parse_error(reply)  # type: ignore[no-untyped-call]
    return error


def from_refusal(reply: str) -> RedisError:
    """The same for the server's refusal of a new link's login or database."""
    return AuthenticationError(reply) if "password" in reply else from_reply(reply)
