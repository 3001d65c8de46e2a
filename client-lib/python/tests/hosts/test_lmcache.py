"""Both adapters for LMCache, made by its own loaders, with its own allocators. There is no model and no GPU."""

import argparse
import asyncio
import json
import select
import threading

import pytest
import rdmux
import torch
from conftest import PATIENCE, eventually
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend import CreateStorageBackends
from lmcache.utils import CacheEngineKey
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.l2_adapters import config, create_l2_adapter
from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator

pytestmark = pytest.mark.parametrize("mib", [1, 8, 32])


def fill(chunk):
    chunk.raw_data.view(torch.uint8).random_(256)
    return bytes(chunk.byte_array)


def test_multiprocess_mode(make_cluster, mib):
    nodes = make_cluster(3)
    settings = {
        "type": "native_plugin",
        "module_path": "rdmux.lmcache_native",
        "class_name": "Connector",
        "adapter_params": {"url": nodes[0].url, "ex": 3600, "timeout": PATIENCE},
    }
    parser = config.add_l2_adapters_args(argparse.ArgumentParser())
    arguments = parser.parse_args(["--l2-adapter", json.dumps(settings)])
    adapter = create_l2_adapter(
        config.parse_args_to_l2_adapters_config(arguments).adapters[0]
    )
    memory = TensorMemoryAllocator(torch.zeros((12 * mib) << 20, dtype=torch.uint8))
    shapes = [torch.Size([mib << 19])] * 4 + [torch.Size([1 << 10])]
    chunks = [memory.allocate(shape, torch.bfloat16) for shape in shapes]
    keys = [ObjectKey(bytes([at]) * 8, "org/model", 0) for at in range(6)]
    values = [*map(fill, chunks)]

    def await_event(descriptor):
        assert select.select([descriptor], [], [], PATIENCE)[0]

    task = adapter.submit_store_task(keys[:5], chunks)
    await_event(adapter.get_store_event_fd())
    assert adapter.pop_completed_store_tasks()[task].is_successful()
    assert (
        sum(it.direct.info("keyspace").get("db0", {}).get("expires", 0) for it in nodes)
        == 5
    )

    task = adapter.submit_lookup_and_lock_task(keys, {})
    await_event(adapter.get_lookup_and_lock_event_fd())
    found = adapter.query_lookup_and_lock_result(task)
    assert [found.test(at) for at in range(6)] == [True] * 5 + [False]

    # The fifth value is too small for its chunk, and the sixth is missing.
    targets = [memory.allocate(shapes[0], torch.bfloat16) for _ in keys]
    task = adapter.submit_load_task(keys, targets)
    await_event(adapter.get_load_event_fd())
    loaded = adapter.query_load_result(task)
    assert [loaded.test(at) for at in range(6)] == [True] * 4 + [False] * 2
    assert [bytes(it.byte_array) for it in targets[:4]] == values[:4]

    adapter.delete(keys)
    assert sum(it.direct.dbsize() for it in nodes) == 0
    adapter.close()


def test_in_process_mode(make_cluster, mib):
    nodes = make_cluster(3)
    settings = {
        "module_path": "rdmux.lmcache",
        "class_name": "Connector",
        "url": nodes[0].url,
        "ex": 3600,
    }
    engine_config = LMCacheEngineConfig.from_defaults(
        local_cpu=False,
        save_unfull_chunk=True,
        max_local_cpu_size=0.5,
        remote_storage_plugins=["rdmux"],
        extra_config={
            f"remote_storage_plugin.rdmux.{name}": value
            for name, value in settings.items()
        },
    )
    metadata = LMCacheMetadata(
        "org/model", 1, 1, 0, 0, torch.bfloat16, (mib, 2, 256, 8, 128)
    )
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    memory, remote = CreateStorageBackends(
        engine_config, metadata, loop, "cpu"
    ).values()
    keys = [CacheEngineKey("org/model", 1, 0, at, torch.bfloat16) for at in range(6)]
    # The fourth chunk is a prompt's last, and the fifth value is no chunk at all.
    shapes = [torch.Size([2, mib, tokens, 1024]) for tokens in [256, 256, 256, 100]]
    chunks = [memory.allocate(shape, torch.bfloat16) for shape in shapes]
    values = [*map(fill, chunks)]
    remote.batched_submit_put_task(keys[:4], chunks)
    eventually(lambda: remote.batched_contains(keys) == 4)
    assert (
        sum(it.direct.info("keyspace").get("db0", {}).get("expires", 0) for it in nodes)
        == 4
    )
    rdmux.connect(nodes[0].url).set_from(keys[4].to_string(), b"odd")

    assert remote.batched_get_blocking(keys[3:]) == [None] * 3
    assert remote.batched_get_blocking(keys[4:5]) == [None]
    loaded = remote.batched_get_blocking(keys[:4])
    assert [bytes(it.byte_array) for it in loaded] == values
    listed = asyncio.run_coroutine_threadsafe(remote.connection.list(), loop).result()
    assert sorted(listed) == sorted(it.to_string() for it in keys[:5])
    for chunk in [*chunks, *loaded[:4]]:
        chunk.ref_count_down()
    assert remote.remove(keys[0]) and not remote.contains(keys[0])
    remote.close()
    memory.close()
    loop.call_soon_threadsafe(loop.stop)
