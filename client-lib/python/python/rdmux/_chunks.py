"""What the adapters for LLM caches share."""

import logging
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from ._clients import redis_cluster_from_url, redis_from_url
from ._engine import Call, Engine, settle

_log = logging.getLogger("rdmux")


class ChunkStore(Engine):
    """An engine that has connected, by an adapter's settings: `url`, `ex`, and the options of `rdmux.connect`."""

    def __init__(
        self,
        url: str | None = None,
        ex: int | None = None,
        timeout: float | None = 10,
        **options: Any,
    ) -> None:
        # The host programs log their settings, so a URL with a password belongs in the environment.
        if not (url := url or os.environ.get("RDMUX_URL")):
            raise ValueError(
                "rdmux needs the setting url, such as rdma://192.0.2.1, or the variable RDMUX_URL"
            )
        if ex is not None and (type(ex) is not int or ex < 1):
            raise ValueError(
                f"ex is a chunk's life, as a whole number of seconds from 1 up, and not {ex!r}"
            )
        super().__init__(url, timeout=timeout, **options)
        settle(self.run(Call("probe")))
        self.ex = ex
        self._url = _as_redis_py_reads(url)
        self._client_options = {
            name: value
            for name, value in options.items()
            if name not in ("links", "connect_timeout")
        } | {"socket_timeout": timeout}

    def scan(self, pattern: str) -> Iterator[bytes]:
        """The keys that match, on every node."""
        with redis_from_url(self._url, **self._client_options) as client:
            if not client.info("cluster").get("cluster_enabled"):
                yield from client.scan_iter(pattern, 1000)
                return
        with redis_cluster_from_url(self._url, **self._client_options) as cluster:
            yield from cluster.scan_iter(pattern, 1000)


def _as_redis_py_reads(url: str) -> str:
    """The engine takes a login with no escapes, and a lone word for a password. redis-py takes neither."""

    def escape(found: re.Match[str]) -> str:
        login = quote(found[1], safe="%:")
        return f"://{login}@" if ":" in login else f"://:{login}@"

    return re.sub(r"://([^/?][^?]*)@", escape, url, count=1)


def as_misses(outcomes: list[Any], miss: Any = False) -> list[Any]:
    """Logs the first of a batch's failures, and puts `miss` in the place of each."""
    if failures := [it for it in outcomes if isinstance(it, Exception)]:
        _log.warning(
            "rdmux: %d of %d keys failed: %s", len(failures), len(outcomes), failures[0]
        )
    return [miss if isinstance(it, Exception) else it for it in outcomes]


def leading_hits(outcomes: list[Any]) -> int:
    """How many keys were found before the first that was not."""
    return [*as_misses(outcomes), False].index(False)
