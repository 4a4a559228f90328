import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.compiling import normal

import snell
import snell.llm
from snell.backends.cpu.engine import CpuEngine
from snell.cli import maintenance
from snell.compiler.kernel.layout import Buffer, Layout
from snell.compiler.roles import Role
from snell.ir.symbolic import as_expr
from snell.store import file_stamps, weight_cache
from snell.store.cache import Cache

X = normal(3, 64)


@pytest.fixture
def packings(monkeypatch, cache):
    """Counts how often weights are repacked. However few, they are kept."""
    seen, pack = [], CpuEngine._pack
    monkeypatch.setattr(weight_cache, "WORTH_CACHING", 1)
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


class Model:
    """A file whose weights are its bytes."""

    def __init__(self, path, cache, size=1 << 16):
        self.path, self.cache, self.packings = path, cache, 0
        path.write_bytes(bytes(size))
        os.utime(path, (1, 1))

    def load(self, meanwhile=lambda: None):
        def fill(into):
            self.packings += 1
            meanwhile()
            into["w"][:] = np.fromfile(self.path, np.uint8)

        shape = (as_expr(self.path.stat().st_size),)
        buffers = {"w": Buffer("w", shape, snell.u8, Role.WEIGHT, Layout.ordered([0]))}
        origin = weight_cache.Origin((self.path,))
        return weight_cache.load(buffers, fill, origin, self.cache, "")["w"]

    def overwrite(self, at, keep_inode=True):
        """One byte, with the file's size and time kept."""
        data = bytearray(self.path.read_bytes())
        data[at] = 7
        target = self.path if keep_inode else self.path.with_suffix(".new")
        target.write_bytes(data)
        os.utime(target, (1, 1))
        target.replace(self.path)


@pytest.fixture
def model(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(weight_cache, "WORTH_CACHING", 1)
    cache.mkdir()
    return Model(tmp_path / "model", Cache(cache))


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("keep_inode", [False, True])
def test_a_model_replaced_with_its_time_kept_is_read_again(model, monkeypatch, is_old, keep_inode):
    monkeypatch.setattr(file_stamps.Stamp, "is_reliable", is_old)
    before = file_stamps.stamp(model.path)
    assert model.load()[1000] == 0
    while file_stamps.stamp(model.path) == before:  # until the file system's clock has ticked
        model.overwrite(1000, keep_inode)
    assert model.load()[1000] == model.load()[1000] == 7
    assert model.packings == 2


def test_an_image_whose_files_all_have_one_time_is_told_by_its_bytes(model, monkeypatch):
    monkeypatch.setattr(file_stamps, "_time_of_change", lambda _: 0)
    model.load()
    model.overwrite(0)
    assert model.load()[0] == 7


def test_an_untouched_model_is_not_read_and_a_touched_one_is_not_repacked(model, monkeypatch):
    read, contents = [], file_stamps.contents
    monkeypatch.setattr(file_stamps.Stamp, "is_reliable", True)
    monkeypatch.setattr(file_stamps, "contents", lambda paths: read.append(1) or contents(paths))
    model.load(), model.load()
    assert len(read) == 1
    model.path.touch()
    model.load(), model.load()
    assert (len(read), model.packings) == (2, 1)


def test_what_changed_while_it_was_packed_is_not_kept(model, cache):
    model.load(meanwhile=lambda: model.overwrite(0))
    assert not list(cache.glob("weights/*"))


def test_the_weights_used_longest_ago_give_way_at_the_limit(model, tmp_path, cache):
    limited = Cache(cache, limit=160_000)
    a, b, c = (Model(tmp_path / name, limited) for name in "abc")
    huge = Model(tmp_path / "huge", limited, 200_000)
    for age, each in enumerate((a, b, a, huge, c)):
        each.load()
        for entry in cache.glob("weights/*.json"):
            if entry.stat().st_mtime > 100:
                os.utime(entry, (age, age))
    assert sum(x.stat().st_size for x in cache.glob("weights/*")) <= limited.limit
    a.load(), c.load(), b.load()
    assert [x.packings for x in (a, b, c)] == [1, 2, 1]


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_text("another")])
def test_the_weights_of_a_file_that_is_gone_leave_with_the_next_program(model, cache, change):
    mapped = model.load()
    (foreign := cache / "weights" / f"{'0' * 32}.bin").write_text("the user's")
    foreign.with_suffix(".json").write_text("{}")
    change(model.path)
    snell.jit(lambda x: x + 1)(X)
    assert sorted(cache.glob("weights/*")) == [foreign, foreign.with_suffix(".json")]
    assert not mapped.any()


@pytest.mark.slow
def test_each_format_of_a_model_is_repacked_once_and_can_be_cleared(tiny, packings, cache):
    def tokens(quant):
        answer = snell.llm.load(tiny, quant=quant).generate("hi", max_tokens=4, temperature=0)
        return list(answer), answer.token_ids

    assert [tokens("f32"), tokens("bf16")] == [tokens("f32"), tokens("bf16")]
    assert len(packings) == 2
    assert maintenance.compiled(cache)["weight_bytes"] > 0
    maintenance.clear(cache, keep_records=True)
    assert not (cache / "weights").exists()
