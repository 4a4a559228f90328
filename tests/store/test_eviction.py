import gc
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import snell
from snell.store import eviction
from snell.store.cache import Cache

X = np.arange(4, dtype=np.float32)


def code_bytes(folder):
    return sum(x.stat().st_size for x in folder.glob("blobs/*"))


def test_code_stays_within_its_share_and_the_oldest_goes(tmp_path):
    cache, blobs = Cache(tmp_path, limit=32 * 100_000), []
    for n in range(40):
        blobs.append(cache.put_blob(bytes([n]) * 8192))
        os.utime(blobs[-1].path, (n, n))
        eviction.tidy(cache)
        assert code_bytes(tmp_path) <= 100_000
    kept = [x.path.exists() for x in blobs]
    assert kept == sorted(kept) and sum(kept) >= 9


def test_at_a_limit_of_zero_programs_run_and_only_records_and_others_files_stay(cache, monkeypatch):
    Cache(cache).put(record := f"records/portable-512k-1-threads/{'a' * 32}", {"choices": {}})
    (cache / "blobs").mkdir()
    (photo := cache / "blobs" / "photo.bin").write_text("the user's")
    monkeypatch.setenv("SNELL_CACHE_LIMIT", "0")
    assert (snell.jit(lambda x: x * 3)(X) == X * 3).all()
    assert [x for x in cache.glob("*/*") if x.is_file()] == [photo]
    assert Cache(cache).get(record) == {"choices": {}}


@pytest.mark.parametrize("limit", ["-1", "nan", "10G"])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, limit):
    monkeypatch.setenv("SNELL_CACHE_LIMIT", limit)
    with pytest.raises(snell.ArgumentError, match="SNELL_CACHE_LIMIT"):
        snell.jit(lambda x: x)(X)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:emulated", marks=pytest.mark.slow)])
def test_a_program_outlives_its_cache(cache, device):
    graph = snell.Graph()
    graph.output("y", graph.input("x", (graph.dim("n", max=9),)).sum() * 0.375)
    program = graph.compile(device=device)
    shutil.rmtree(cache)
    assert program(x=X)["y"] == 6 * 0.375


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_dropped_program_unloads_its_kernels_unless_another_has_them(cache):
    def mapped():
        gc.collect()
        return {x for x in cache.glob("blobs/*") if x.name in Path("/proc/self/maps").read_text()}

    first, second = (snell.jit(lambda x: x * 0.625) for _ in range(2))
    first(X), second(X)
    both = mapped()
    del first
    assert mapped() == both and (second(X) == X * 0.625).all()
    del second
    assert len(mapped()) == len(both) - 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_gpus_dropped_kernels_are_unloaded_by_the_next(cache):
    def mappings(factor):
        assert (snell.jit(lambda x: x * factor, device="cuda:emulated")(X) == X * factor).all()
        gc.collect()
        return Path("/proc/self/maps").read_text().count(str(cache))

    assert mappings(0.75) == mappings(1.75) == mappings(2.75) > 0
