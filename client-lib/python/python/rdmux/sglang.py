"""A HiCache storage backend of the `dynamic` kind for SGLang. docs/python.md has its settings."""

import ctypes
import functools
import hashlib
import itertools
from typing import Any

from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)

from ._chunks import ChunkStore, as_misses, leading_hits
from ._engine import Buffer, Call, Kind, settle

# SGLang's own settings are in the same table as ours, and new ones keep appearing.
_OUR_SETTINGS = (
    "url",
    "ex",
    "links",
    "timeout",
    "connect_timeout",
    "ring_size",
    "source",
    "tos",
    "valkey_memlock",
    "side_address",
)

# What decides the meaning of a page's bytes, besides the model.
_POOL_TRAITS = (
    "layout",
    "page_size",
    "dtype",
    "size_per_token",
    "start_layer",
    "end_layer",
    "storage_format_tag",
)
_RANK_TRAITS = (
    "pp_rank",
    "pp_size",
    "attn_cp_rank",
    "attn_cp_size",
    "dcp_rank",
    "dcp_size",
)


class Storage(HiCacheStorage):
    """Stores each page of a host pool under one key, and moves it straight between the pool and the link."""

    # Asks SGLang to have every rank store its own pages of a draft model.
    rank_keyed_mha_drafts = True

    def __init__(self, config: HiCacheStorageConfig, _: Any = None) -> None:
        if not config.model_name:
            raise ValueError(
                "rdmux needs the model's name, to keep models apart. Give --served-model-name"
            )
        extra = config.extra_config
        # SGLang reads this once it has made the backend. Without it, every page would be copied.
        extra["interface_v1"] = 1
        self._config = config
        deployment = repr((config.model_name, extra.get("extra_backend_tag")))
        self._prefix = f"sglang:{_digest(deployment)}:"
        self._pools: dict[str, Any] = {}
        self._store = ChunkStore(
            **{
                name: value
                for name, value in extra.items()
                if name in _OUR_SETTINGS or name.startswith("ssl_")
            }
        )

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        if hasattr(mem_pool_host, "owned_storage_pages"):
            raise ValueError(
                "rdmux cannot store a KV cache that is sharded by page. Leave out --enable-kv-cache-sharding"
            )
        super().register_mem_pool_host(mem_pool_host)
        self._pools[str(PoolName.KV)] = mem_pool_host

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        self._pools.setdefault(str(host_pool_name), host_pool)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return leading_hits(self._find(PoolName.KV, keys))

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._move("fill", PoolName.KV, keys, host_indices)

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._move("set", PoolName.KV, keys, host_indices)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: Any = None,
    ) -> PoolTransferResult:
        """Finds the lengths of prefix for which every pool has the pages that its policy asks for."""
        keys = keys[: self.batch_exists(keys)]
        lengths = list(range(1, len(keys) + 1))
        hits = {str(PoolName.KV): len(keys)}
        for transfer in pool_transfers or []:
            if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
                window = len(keys)
            elif transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                window = len(transfer.keys or []) or 1
            else:
                # Such a pool is optional, and counts as a miss.
                continue
            own, run = set(), 0
            for end, is_found in enumerate(self._find(transfer.name, keys), 1):
                run = run + 1 if is_found else 0
                if run >= min(window, end):
                    own.add(end)
            hits[transfer.name] = max(own, default=0)
            lengths = [it for it in lengths if it in own]
        hits = {name: count for name, count in hits.items() if count}
        return PoolTransferResult(max(lengths, default=0), hits, lengths)

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: Any = None
    ) -> dict[str, list[bool]]:
        return self._move_pools("fill", transfers)

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: Any = None
    ) -> dict[str, list[bool]]:
        return self._move_pools("set", transfers)

    # SGLang requires these four, which take tensors, and does not call them when `interface_v1` is set.

    def get(
        self, key: str, target_location: Any = None, target_sizes: Any = None
    ) -> Any:
        return self.batch_get([key], [target_location])[0]

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[Any]:
        hits = self._run(
            "fill",
            self._keys(PoolName.KV, keys),
            [[_view_of(it)] for it in target_locations],
        )
        return [tensor if hit else None for tensor, hit in zip(target_locations, hits)]

    def set(
        self,
        key: str,
        value: Any = None,
        target_location: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        return self.batch_set([key], [value])

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        tensors = [it.contiguous() for it in values]
        return all(
            self._run(
                "set", self._keys(PoolName.KV, keys), [[_view_of(it)] for it in tensors]
            )
        )

    def clear(self) -> None:
        """Removes this model's pages, for all ranks."""
        keys = self._store.scan(f"{self._prefix}*")
        while some := list(itertools.islice(keys, 1000)):
            settle(self._store.run(Call("delete", some)))

    def close(self) -> None:
        self._store.close()

    def _move_pools(
        self, kind: Kind, transfers: list[PoolTransfer]
    ) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for it in transfers:
            results.setdefault(it.name, []).extend(
                self._move(kind, it.name, it.keys or [], it.host_indices)
            )
        return results

    def _move(self, kind: Kind, pool: str, keys: list[str], indices: Any) -> list[bool]:
        if not keys:
            return []
        # A pool that only marks pages has no memory, and its values are empty.
        addresses, sizes = self._pools[pool].get_page_buffer_meta(indices) or ([], [])
        # Some pools give each of a page's objects as a list of pieces.
        if addresses and isinstance(addresses[0], list):
            addresses = [*itertools.chain(*addresses)]
            sizes = [*itertools.chain(*sizes)]
        pieces = [_view(*piece) for piece in zip(addresses, sizes, strict=True)]
        each, odd = divmod(len(pieces), len(keys))
        if odd:
            raise ValueError(
                f"the pool {pool} has {len(pieces)} pieces for {len(keys)} pages"
            )
        values = [pieces[at * each : (at + 1) * each] for at in range(len(keys))]
        return self._run(kind, self._keys(pool, keys), values)

    def _find(self, pool: str, keys: list[str]) -> list[bool]:
        return self._run("exists", self._keys(pool, keys), [])

    def _run(
        self, kind: Kind, keys: list[bytes], values: list[list[Buffer]]
    ) -> list[bool]:
        return as_misses(self._store.run(Call(kind, keys, values, self._store.ex)))

    def _keys(self, name: str, hashes: list[str]) -> list[bytes]:
        config, pool = self._config, self._pools.get(name)
        traits = [str(name), type(pool).__name__, config.tp_size]
        traits += [getattr(pool, it, None) for it in _POOL_TRAITS]
        traits += [getattr(config, it) for it in _RANK_TRAITS]
        if not self._is_replicated(name):
            traits.append(config.tp_rank)
        prefix = f"{self._prefix}{_digest(repr(traits))}:"
        return [f"{prefix}{it}".encode() for it in hashes]

    def _is_replicated(self, name: str) -> bool:
        """Whether every tensor-parallel rank has the same bytes, as with MLA. Only one rank then stores them."""
        if name in (PoolName.DRAFT, PoolName.DRAFT_SWA):
            from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

            if isinstance(self._pools.get(name), MHATokenToKVPoolHost):
                return False
        return bool(self._config.is_rank_replicated and name != PoolName.MAMBA)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@functools.cache
def _array_type(size: int) -> Any:
    return ctypes.c_char * size


def _view(address: int, size: int) -> Buffer:
    return _array_type(size).from_address(address)


def _view_of(tensor: Any) -> Buffer:
    if not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError("a page must be a contiguous tensor in host memory")
    return _view(tensor.data_ptr(), tensor.nbytes)
