"""A remote-storage plugin for LMCache's in-process mode. docs/python.md has its settings."""

import asyncio
import builtins
from typing import Any

from lmcache.inprocess.v1.storage_backend.connector.base_connector import (
    RemoteConnector,
)
from lmcache.utils import CacheEngineKey
from lmcache.v1.memory_management import MemoryObj

from ._chunks import ChunkStore, as_misses, leading_hits
from ._engine import Call, Kind, call, settle

_PREFIX = "remote_storage_plugin.rdmux."


class Connector(RemoteConnector):
    """Stores each chunk's bytes under its key, and reads them straight into LMCache's memory."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, local_cpu_backend: Any, config: Any
    ) -> None:
        super().__init__(config, local_cpu_backend.metadata)
        extra = (config.extra_config or {}).items()
        settings = {
            name.removeprefix(_PREFIX): value
            for name, value in extra
            if name.startswith(_PREFIX)
        }
        for name in ["module_path", "class_name"]:
            settings.pop(name, None)
        # Only bytes are stored, so each chunk must have the model's own shape.
        if config.use_layerwise or config.remote_serde not in (None, "naive"):
            raise ValueError(
                "the rdmux plugin needs use_layerwise: false and remote_serde: naive"
            )
        self._memory = local_cpu_backend
        self._saves_unfull_chunks = config.save_unfull_chunk
        # LMCache drops a whole batch at its own timeout, so a silent node's keys must fail before that.
        patience = config.blocking_timeout_secs / 4
        timeouts = {"timeout": patience, "connect_timeout": patience}
        self._store = ChunkStore(**timeouts | settings)

    async def exists(self, key: CacheEngineKey) -> bool:
        return await self.batched_async_contains("", [key]) == 1

    def exists_sync(self, key: CacheEngineKey) -> bool:
        return self.batched_contains([key]) == 1

    def remove_sync(self, key: CacheEngineKey) -> bool:
        return bool(settle(self._store.run(_call("delete", [key])))[0])

    def support_batched_contains(self) -> bool:
        return True

    def batched_contains(self, keys: list[CacheEngineKey]) -> int:
        return leading_hits(self._store.run(_call("exists", keys)))

    async def batched_async_contains(
        self, lookup_id: str, keys: list[CacheEngineKey], pin: bool = False
    ) -> int:
        return leading_hits(await self._store.run_async(_call("exists", keys)))

    async def get(self, key: CacheEngineKey) -> MemoryObj | None:
        return (await self.batched_get([key]))[0]

    def support_batched_get(self) -> bool:
        return True

    async def batched_get(self, keys: list[CacheEngineKey]) -> list[MemoryObj | None]:
        chunks: dict[int, MemoryObj] = {}
        hits: dict[int, MemoryObj] = {}
        try:
            for index in range(len(keys)):
                # Waiting for memory would hold up the loop, and with it the stores that would free some.
                chunk = self._memory.allocate(
                    self.meta_shapes, self.meta_dtypes, self.meta_fmt, busy_loop=False
                )
                if chunk is not None:
                    chunks[index] = chunk
            request = _call("get", [keys[it] for it in chunks], [*chunks.values()])
            sizes = as_misses(await self._store.run_async(request), None)
            for index, size in zip([*chunks], sizes):
                # Only a prompt's last chunk may have fewer tokens.
                may_be_short = self._saves_unfull_chunks and index == len(keys) - 1
                unit = (
                    self.single_token_size
                    if may_be_short
                    else self.full_chunk_size_bytes
                )
                if size and size % unit == 0:
                    hits[index] = self.reshape_partial_chunk(chunks.pop(index), size)
        finally:
            for chunk in chunks.values():
                chunk.ref_count_down()
        return [hits.get(index) for index in range(len(keys))]

    async def put(self, key: CacheEngineKey, memory_obj: MemoryObj) -> None:
        await self.batched_put([key], [memory_obj])

    def support_batched_put(self) -> bool:
        return True

    async def batched_put(
        self, keys: list[CacheEngineKey], memory_objs: list[MemoryObj]
    ) -> None:
        request = _call("set", keys, memory_objs, self._store.ex)
        settle(await self._store.run_async(request))

    async def close(self) -> None:
        self._store.close()

    async def list(self) -> builtins.list[str]:
        return await asyncio.to_thread(
            lambda: [key.decode(errors="replace") for key in self._store.scan("*")]
        )


def _call(
    kind: Kind,
    keys: list[CacheEngineKey],
    chunks: list[MemoryObj] | None = None,
    ex: int | None = None,
) -> Call:
    buffers = [chunk.byte_array for chunk in chunks or []]
    return call(kind, [key.to_string() for key in keys], buffers, ex)
