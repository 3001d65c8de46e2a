"""The backend for SGLang, made by its own factory, on its own host pools. There is no model and no GPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from conftest import PATIENCE
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache.device_pool_info import (
    KVBufferLayout,
    KVBuffers,
    MHABufferInfo,
)
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory

PAGE = 256
KEYS = [f"{number:064x}" for number in range(4)]
CONFIG = HiCacheStorageConfig(0, 2, 0, 1, 0, 1, False, False, True, "org/model")


def host_pool(mib=1, layout="page_first"):
    """A pool of eight pages of this size, filled with noise."""
    layers = tuple(torch.zeros(PAGE, 8, 128, dtype=torch.bfloat16) for _ in range(mib))
    table = torch.tensor([it.data_ptr() for it in layers], dtype=torch.uint64)
    buffers = KVBuffers(
        k=layers,
        v=layers,
        k_data_ptrs=table,
        v_data_ptrs=table,
        layout=KVBufferLayout.NHD,
    )
    device = MHABufferInfo(
        buffers=buffers,
        page_size=PAGE,
        head_num=8,
        head_dim=128,
        v_head_dim=128,
        dtype=torch.bfloat16,
        device=torch.device("cpu"),
    )
    pool = MHATokenToKVPoolHost(
        device,
        1,
        0,
        PAGE,
        layout,
        pin_memory=False,
        device_capacity_tokens=PAGE,
        start_layer=0,
        end_layer=mib,
        host_token_capacity=8 * PAGE,
    )
    pool.kv_buffer.view(torch.uint8).random_(256)
    return pool


def backend(url, pool, **changes):
    settings = {
        "backend_name": "rdmux",
        "module_path": "rdmux.sglang",
        "class_name": "Storage",
    }
    settings |= {"url": url, "ex": 3600, "timeout": PATIENCE, "prefetch_threshold": 256}
    config = replace(CONFIG, extra_config=settings, **changes)
    storage = StorageBackendFactory.create_backend("dynamic", config, pool)
    storage.register_mem_pool_host(pool)
    assert config.extra_config["interface_v1"]
    return storage


def slots(*pages):
    return torch.cat([torch.arange(page * PAGE, (page + 1) * PAGE) for page in pages])


def page_of(pool, page):
    return pool.get_data_page(page * PAGE).view(torch.uint8).clone()


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct"])
@pytest.mark.parametrize("mib", [1, 8, 32])
def test_pages_come_back_the_same(make_cluster, mib, layout):
    nodes, pool = make_cluster(3), host_pool(mib, layout)
    controller = SimpleNamespace(storage_backend=backend(nodes[0].url, pool))
    before = [page_of(pool, page) for page in range(8)]
    assert HiCacheController._page_set_zero_copy(controller, KEYS[:3], slots(2, 0, 1))
    assert (
        sum(it.direct.info("keyspace").get("db0", {}).get("expires", 0) for it in nodes)
        == 3
    )
    assert controller.storage_backend.batch_exists(KEYS) == 3
    operation = SimpleNamespace(request_id="r")
    assert (
        HiCacheController._page_get_zero_copy(
            controller, operation, KEYS, slots(4, 6, 5, 7)
        )
        == 3
    )
    for page, source in enumerate([0, 1, 2, 3, 2, 1, 0, 7]):
        assert torch.equal(page_of(pool, page), before[source])


def test_models_ranks_and_layouts_share_no_key(route):
    pool = host_pool()
    storage = backend(route.url, pool)
    assert storage.batch_set_v1(KEYS[:1], slots(0)) == [True]
    assert backend(route.url, pool).exists(KEYS[0])
    for changes in [
        {"model_name": "org-model"},
        {"tp_rank": 1},
        {"tp_size": 4},
        {"pp_size": 2, "pp_rank": 1},
        {"attn_cp_size": 2, "attn_cp_rank": 1},
    ]:
        assert not backend(route.url, pool, **changes).exists(KEYS[0]), changes
    assert not backend(route.url, host_pool(layout="layer_first")).exists(KEYS[0])

    # With MLA, every rank has the same bytes, and SGLang has only the first store them.
    other = {"model_name": "mla", "is_mla_model": True}
    assert backend(route.url, pool, **other).batch_set_v1(KEYS[:1], slots(0)) == [True]
    assert backend(route.url, pool, tp_rank=1, **other).exists(KEYS[0])
    storage.clear()
    assert not storage.exists(KEYS[0]) and route.direct.dbsize() == 1


def test_a_page_of_the_wrong_size_or_on_a_dead_server_is_a_miss(route):
    pool = host_pool()
    storage = backend(route.url, pool)
    storage.batch_set_v1(KEYS[:2], slots(0, 1))
    route.direct.set(route.direct.keys(f"*{KEYS[0]}")[0], "short")
    before = page_of(pool, 2)
    assert storage.batch_get_v1(KEYS[:2], slots(2, 3)) == [False, True]
    assert torch.equal(page_of(pool, 2), before)
    route.server.kill()
    route.server.wait()
    assert (
        storage.batch_get_v1(KEYS[:1], slots(2)) == [False]
        and storage.batch_exists(KEYS) == 0
    )


def test_a_hybrid_models_prefix_needs_its_other_pools(route):
    pool, window = host_pool(), host_pool()
    storage = backend(route.url, pool)
    storage.register_mem_host_pool_v2(window, PoolName.SWA)
    storage.batch_set_v1(KEYS, slots(0, 1, 2, 3))
    assert storage.batch_set_v2(
        [PoolTransfer(PoolName.SWA, slots(0, 1), keys=KEYS[1:3])]
    ) == {"swa": [True] * 2}
    for policy, lengths in [
        (PoolHitPolicy.TRAILING_PAGES, [3]),
        (PoolHitPolicy.ALL_PAGES, []),
    ]:
        result = storage.batch_exists_v2(
            KEYS, [PoolTransfer(PoolName.SWA, keys=KEYS[:2], hit_policy=policy)]
        )
        assert (result.kv_hit_pages, result.restorable_prefix_pages) == (
            sum(lengths),
            lengths,
        )
    assert storage.batch_get_v2(
        [PoolTransfer(PoolName.SWA, slots(4, 5), keys=KEYS[2:])]
    ) == {"swa": [True, False]}
    assert torch.equal(page_of(window, 4), page_of(window, 1))

    tensor = torch.rand(1000)
    assert storage.set("plain", tensor) and torch.equal(
        storage.get("plain", torch.empty(1000)), tensor
    )
