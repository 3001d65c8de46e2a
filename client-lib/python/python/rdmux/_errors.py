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
    """The value of `key`, which has `size` bytes, does not fit its buffer. That buffer is unchanged."""

    def __init__(self, key: bytes, size: int) -> None:
        super().__init__(key, size)
        self.key = key
        self.size = size

    def __str__(self) -> str:
        return f"the value of {self.key!r} has {self.size} bytes. Give a buffer of at least that size"


def from_reply(reply: str) -> RedisError:
    """The exception that redis-py has for a server's error."""
    error: RedisError = DefaultParser.parse_error(reply)  # type: ignore[no-untyped-call]
    return error


def from_refusal(reply: str) -> RedisError:
    """The same for the server's refusal of a new link's login or database."""
    return AuthenticationError(reply) if "password" in reply else from_reply(reply)
