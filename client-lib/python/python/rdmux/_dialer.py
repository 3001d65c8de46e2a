"""From a URL to redis-py's options, and to the streams that its connections get."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from urllib.parse import quote

from redis.connection import parse_url

from . import _native
from ._settings import take_settings

_SCHEMES = {
    f"{scheme}{tls}": is_path
    for scheme, is_path in {
        "rdma": False,
        "urma": False,
        "tcp": False,
        "shm": True,
        "unix": True,
    }.items()
    for tls in ["", "+tls"]
} | dict.fromkeys(["redis", "rediss", "valkey", "valkeys"], False)

# redis-py keeps a connection for each thread or task, and each locks two rings.
_RING_SIZE = 256 << 10

# A socket's close reaches the server ahead of the program's next request. A link's takes a
# round trip, which is waited for, but for no more than this many seconds.
CLOSE_PATIENCE = 0.05


@dataclass(frozen=True)
class Dialer:
    """Opens streams by one transport, to `path` or else to the host that redis-py names."""

    scheme: str
    path: str | None
    settings: _native.Settings

    def url(self, host: str, port: int) -> str:
        if self.path is not None:
            return f"{self.scheme}://{quote(self.path)}"
        return (
            f"{self.scheme}://[{host}]:{port}"
            if ":" in host
            else f"{self.scheme}://{host}:{port}"
        )

    def dial(self, connection: Any) -> _native.Stream:
        """Starts to open the stream of one of redis-py's connections."""
        provider = connection.credential_provider
        login = (
            provider.get_credentials()
            if provider
            else (connection.username, connection.password)
        )
        user, password = (
            connection.encoder.encode(it) if it else None for it in (None, *login)[-2:]
        )
        url = self.url(connection.host, connection.port)
        timeout = connection.socket_connect_timeout
        return _native.Stream(url, self.settings, timeout, user, password)


@contextmanager
def refusals_as_in(base: type) -> Iterator[None]:
    """Raises the server's refusal of a login as the library that `base` is from does."""
    try:
        yield
    except PermissionError as refusal:
        library = import_module(base.__module__.partition(".")[0])
        raise library.AuthenticationError(str(refusal)) from None


def parse(url: str, options: dict[str, Any]) -> tuple[Dialer, dict[str, Any]]:
    """Returns the options that are left for redis-py. As there, the URL's override the others."""
    scheme, _, rest = url.strip().partition("://")
    scheme = scheme.lower()
    if scheme not in _SCHEMES:
        raise ValueError(
            "the URL must start with rdma://, shm://, redis:// or unix://, or for TLS with rdma+tls:// or rediss://"
        )
    stand_in = "unix" if _SCHEMES[scheme] else "redis"
    try:
        options = options | parse_url(f"{stand_in}://{rest}")  # type: ignore[no-untyped-call]
    except ValueError:
        # redis-py's message can quote a part of the password.
        raise ValueError(
            "the URL has a bad host, port or option. In a password, write / ? # [ and ] as %2F %3F %23 %5B and %5D"
        ) from None
    options.pop("connection_class", None)
    path = options.pop("path", None)
    if _SCHEMES[scheme] and path is None:
        raise ValueError(
            f"the URL has no path. Write it as in {scheme}:///run/rdmux.sock"
        )

    options.setdefault("ring_size", _RING_SIZE)
    return Dialer(scheme, path, take_settings(url, options)), options
