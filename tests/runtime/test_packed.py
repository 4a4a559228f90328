import os
import shutil

import numpy as np
import pytest
from support.compiling import normal

import snell
import snell.llm
from snell.runtime import packed, upkeep
from snell.runtime.cpu.engine import CpuEngine

X = normal(3, 64)


@pytest.fixture
def packings(monkeypatch, cache):
    """Counts how often weights are repacked. However few, they are kept."""
    seen, pack = [], CpuEngine._pack
    monkeypatch.setattr(packed, "WORTH_KEEPING", 1)
    monkeypatch.setattr(CpuEngine, "_pack", lambda *x: seen.append(1) or pack(*x))
    return seen


def saved(path, scale=1):
    graph, w = snell.Graph(), normal(64, 50) * scale
    graph.output("y", graph.input("x", X.shape) @ graph.weight("w", w))
    graph.compile(device="reference").save(path)
    return X @ w


def check(path, expected):
    np.testing.assert_allclose(snell.load(path)(x=X)["y"], expected, rtol=1e-4, atol=1e-4)


def test_a_second_start_maps_what_the_first_repacked(tmp_path, packings):
    expected = saved(path := tmp_path / "a.snell")
    check(path, expected), check(path, expected)
    assert len(packings) == 1


def test_a_changed_model_replaces_its_weights_and_a_running_one_keeps_them(
    tmp_path, packings, cache
):
    first = saved(path := tmp_path / "a.snell")
    check(path, first)
    running = snell.load(path)
    check(path, saved(path, 2))
    assert len(list(cache.glob("weights/*.bin"))) == 1
    np.testing.assert_allclose(running(x=X)["y"], first, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("damage", [lambda x: x[:-99], lambda x: bytes(len(x)), lambda x: b""])
def test_damaged_weights_are_repacked(tmp_path, packings, cache, damage):
    expected = saved(path := tmp_path / "a.snell")
    check(path, expected)
    (file,) = cache.glob("weights/*.bin")
    file.write_bytes(damage(file.read_bytes()))
    check(path, expected), check(path, expected)
    assert len(packings) == 2


def test_a_copy_of_the_cache_serves_though_its_times_differ(tmp_path, packings, cache):
    expected = saved(path := tmp_path / "a.snell")
    check(path, expected)
    os.utime(*cache.glob("weights/*.bin"), (1, 1))
    check(path, expected)
    assert len(packings) == 1


def test_a_full_disk_is_left_alone(tmp_path, packings, cache, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=20_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    check(tmp_path / "a.snell", saved(tmp_path / "a.snell"))
    assert not list(cache.glob("weights/*"))


@pytest.mark.slow
def test_each_format_of_a_model_is_repacked_once_and_can_be_cleared(tiny, packings, cache):
    def tokens(quant):
        answer = snell.llm.load(tiny, quant=quant).generate("hi", max_tokens=4, temperature=0)
        return list(answer), answer.token_ids

    assert [tokens("f32"), tokens("bf16")] == [tokens("f32"), tokens("bf16")]
    assert len(packings) == 2
    assert upkeep.compiled(cache)["weight_bytes"] > 0
    upkeep.clear(cache, keep_records=True)
    assert not (cache / "weights").exists()
