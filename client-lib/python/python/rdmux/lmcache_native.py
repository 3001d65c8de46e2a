"""A `native_plugin` connector for LMCache's multiprocess mode. docs/python.md has its settings."""

import threading
from typing import Any

from . import _native
from ._chunks import ChunkStore, as_misses
from ._engine import Buffer, Call, call


class Connector:
    """Each `submit` method starts a batch and returns its number. `event_fd` is readable once a batch has ended."""

    def __init__(self, **settings: Any) -> None:
        self._store = ChunkStore(**settings)
        self._doorbell = _native.Doorbell()
        self._running: dict[int, tuple[Call, _native.Batch]] = {}
        # A batch can end before its submitter has noted it.
        self._lock = threading.Lock()

    def event_fd(self) -> int:
        return self._doorbell.fileno()

    def submit_batch_get(self, keys: list[str], buffers: list[Buffer]) -> int:
        return self._submit(call("fill", keys, buffers))

    def submit_batch_set(self, keys: list[str], buffers: list[Buffer]) -> int:
        return self._submit(call("set", keys, buffers, self._store.ex))

    def submit_batch_exists(self, keys: list[str]) -> int:
        return self._submit(call("exists", keys))

    def submit_batch_delete(self, keys: list[str]) -> int:
        return self._submit(call("delete", keys))

    def drain_completions(self) -> list[tuple[int, bool, str, list[bool]]]:
        """For each batch that has ended: its number, whether it succeeded, its first error, and each key's result."""
        with self._lock:
            ended = [
                self._running.pop(it)
                for it in self._doorbell.take()
                if it in self._running
            ]
        completions = []
        for request, batch in ended:
            outcomes = batch.outcomes()
            error = next((str(it) for it in outcomes if isinstance(it, Exception)), "")
            # LMCache drops every hit of a lookup that has failed, so only a store fails as a whole.
            is_ok = request.kind != "set" or not error
            completions.append((batch.number, is_ok, error, as_misses(outcomes)))
        return completions

    def close(self) -> None:
        """No buffer is touched once this has returned."""
        with self._lock:
            self._store.close()
            while self._running:
                self._running.popitem()[1][1].cancel()

    def _submit(self, request: Call) -> int:
        with self._lock:
            batch = self._store.submit(request, self._doorbell)
            self._running[batch.number] = (request, batch)
        return batch.number
