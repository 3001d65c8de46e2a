"""A remote-storage plugin for LMCache. docs/python.md has its settings."""

import asyncio
import builtins
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

from lmcache.inprocess.v1.storage_backend.connector.base_connector import (
    RemoteConnector,
)
from lmcache.utils import CacheEngineKey
from lmcache.v1.memory_management import MemoryObj

from . import connect, redis_from_url

_PREFIX = "remote_storage_plugin.rdmux."

_Result = TypeVar("_Result")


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
        if "url" not in settings:
            raise ValueError(
                f"extra_config needs {_PREFIX}url, such as rdma://192.0.2.1"
            )
        # Only bytes are stored, so each chunk must have the model's own shape.
        if config.use_layerwise or config.remote_serde not in (None, "naive"):
            raise ValueError(
                "the rdmux plugin needs use_layerwise: false and remote_serde: naive"
            )
        self._settings = {
            "links": 4,
            "timeout": config.blocking_timeout_secs,
        } | settings
        self._memory = local_cpu_backend
        self._connection = connect(**self._settings)
        self._threads = ThreadPoolExecutor(self._settings["links"], "rdmux")

    async def exists(self, key: CacheEngineKey) -> bool:
        return await self._run(self.exists_sync, key)

    def exists_sync(self, key: CacheEngineKey) -> bool:
        return self._connection.exists(key.to_string())

    def remove_sync(self, key: CacheEngineKey) -> bool:
        return self._connection.delete(key.to_string())

    def support_batched_contains(self) -> bool:
        return True

    def batched_contains(self, keys: list[CacheEngineKey]) -> int:
        found = self._connection.batch_exists(key.to_string() for key in keys)
        return [*found, False].index(False)

    async def batched_async_contains(
        self, lookup_id: str, keys: list[CacheEngineKey], pin: bool = False
    ) -> int:
        return await self._run(self.batched_contains, keys)

    async def get(self, key: CacheEngineKey) -> MemoryObj | None:
        return (await self.batched_get([key]))[0]

    def support_batched_get(self) -> bool:
        return True

    async def batched_get(self, keys: list[CacheEngineKey]) -> list[MemoryObj | None]:
        reads = [self._threads.submit(self._read, key) for key in keys]
        try:
            return await asyncio.gather(*map(asyncio.wrap_future, reads))
        except BaseException:
            # A thread cannot be stopped, so its chunk is freed only when it has finished.
            for read in reads:
                read.cancel()
                read.add_done_callback(_free)
            raise

    async def put(self, key: CacheEngineKey, memory_obj: MemoryObj) -> None:
        # LMCache lets the chunk go if this is cancelled, while the thread may still be sending it.
        memory_obj.ref_count_up()
        write = self._threads.submit(
            self._connection.set_from, key.to_string(), memory_obj.byte_array
        )
        write.add_done_callback(lambda _: memory_obj.ref_count_down())
        await asyncio.wrap_future(write)

    def support_batched_put(self) -> bool:
        return True

    async def batched_put(
        self, keys: list[CacheEngineKey], memory_objs: list[MemoryObj]
    ) -> None:
        await asyncio.gather(*map(self.put, keys, memory_objs))

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.shutdown)
        self._connection.close()

    async def list(self) -> builtins.list[str]:
        ours = ["links", "timeout", "connect_timeout"]
        settings = {
            name: value for name, value in self._settings.items() if name not in ours
        }
        with closing(redis_from_url(**settings, decode_responses=True)) as client:
            return await self._run(lambda _: [*client.scan_iter()], None)

    async def _run(self, job: Callable[[Any], _Result], argument: Any) -> _Result:
        return await asyncio.wrap_future(self._threads.submit(job, argument))

    def _read(self, key: CacheEngineKey) -> MemoryObj | None:
        chunk = self._memory.allocate(self.meta_shapes, self.meta_dtypes, self.meta_fmt)
        if chunk is None:
            return None
        try:
            size = self._connection.get_into(key.to_string(), chunk.byte_array)
            if size is not None:
                return self.reshape_partial_chunk(chunk, size)
        except BaseException:
            chunk.ref_count_down()
            raise
        chunk.ref_count_down()
        return None


def _free(read: Future[MemoryObj | None]) -> None:
    if (
        not read.cancelled()
        and read.exception() is None
        and (chunk := read.result()) is not None
    ):
        chunk.ref_count_down()
