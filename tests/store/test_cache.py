import json
import subprocess
import sys

import pytest
from support.compiling import builder, executable, linear, normal

import snell
from snell.backends.cpu import toolchain
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.search.records import Record, Trial
from snell.store.cache import Cache
from snell.tuning import encoding
from snell.tuning.machine import Machine
from snell.tuning.records import Records

MACHINE = Machine("avx2", 512, 2)
SCRIPT = """
import numpy as np, snell
print(snell.jit(lambda x: (x @ x).sum())(np.ones((9, 9), np.float32)))
"""


def run_script():
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_a_second_compilation_neither_lowers_nor_compiles(cache, monkeypatch):
    x = normal(5, 96)
    first = linear("f32").compile()(x=x)["y"]
    monkeypatch.setattr(toolchain, "compile_library", None)
    monkeypatch.setattr("snell.compiler.pipeline.Compilation", None)
    assert (linear("f32").compile()(x=x)["y"] == first).all()


@pytest.mark.parametrize("kind", ["*.json", "*.bin"])
@pytest.mark.parametrize(
    "damage",
    [lambda x: x[: len(x) // 2], lambda x: x.replace(b"0", b"1"), lambda _: b"[]"],
    ids=["cut", "edited", "other"],
)
def test_corrupt_entries_are_rebuilt(cache, kind, damage):
    assert run_script().communicate()[0] == "729.0\n"
    for path in cache.rglob(kind):
        path.write_bytes(damage(path.read_bytes()))
    assert run_script().communicate()[0] == "729.0\n"


def test_processes_can_fill_one_cache_together(cache):
    assert [x.communicate()[0] for x in [run_script() for _ in range(3)]] == ["729.0\n"] * 3


def test_an_unwritable_cache_only_costs_time(cache):
    cache.write_text("a file, where a folder should be")
    assert run_script().communicate()[0] == "729.0\n"
    records, record = Records(Cache(cache), MACHINE, "compiler"), Record({"tile": "(4, 2)"})
    records.put("key", record)
    assert records.get("key") == record


def test_a_record_of_format_1_opens(tmp_path):
    text = (
        '{"format": 1, "checksum": "97aa6558d7c14ba33a6198f3f634e30b", '
        '"value": {"compiler": "old", '
        '"choices": {"tasks": "8"}, "steps": [["split", "out", "i", 4]], "trials": {"a": '
        '{"choices": {"tasks": "32"}, "seconds": 0.5, "at": 9.0, "features": [1.0]}}, '
        '"settled": false}}'
    )
    (path := tmp_path / "records" / "avx2-512k-2-threads" / "key.json").parent.mkdir(parents=True)
    path.write_text(text)
    trials = {"a": Trial({"tasks": "32"}, 0.5, 9, (1,))}
    old, new = (Records(Cache(tmp_path), MACHINE, compiler) for compiler in ("old", "new"))
    assert old.get("key") == Record({"tasks": "8"}, trials)
    # Another compiler keeps the winner, and measures again.
    assert new.get("key") == Record({"tasks": "8"})


def test_a_record_of_a_newer_format_is_named_once_and_left_alone(tmp_path):
    (path := tmp_path / "records" / str(MACHINE) / "key.json").parent.mkdir(parents=True)
    path.write_text(text := json.dumps({"format": 3, "winner": "unknown"}))
    records, record = Records(Cache(tmp_path), MACHINE, "compiler"), Record({"tasks": "8"})
    with pytest.warns(snell.CacheWarning) as caught:
        assert records.get("key") == Record()
        records.put("key", record)
        assert records.get("key") == record  # a search can still go on
    (warning,) = caught
    assert str(path) in str(warning.message)
    assert path.read_text() == text


@pytest.mark.parametrize("text", ['{"format": 1, "che', "[" * 100_000], ids=["cut", "nested"])
def test_a_damaged_record_is_rebuilt(tmp_path, text):
    (path := tmp_path / "records" / str(MACHINE) / "key.json").parent.mkdir(parents=True)
    path.write_text(text)
    records = Records(Cache(tmp_path), MACHINE, "compiler")
    assert records.get("key") == Record()
    records.put("key", Record({"tasks": "8"}))
    assert json.loads(path.read_text())["value"]["choices"] == {"tasks": "8"}


def test_a_warm_start_does_not_parse_trials(cache, monkeypatch):
    graph = linear("f32", rows=256)
    (kernel,) = executable(graph).tunable
    builder().records.put(kernel.record, Record(trials={"a": Trial({}, 0.5, 9.0)}))
    graph.compile()
    monkeypatch.setattr(encoding, "_trial", None)
    graph.compile()


def test_a_warm_start_does_not_rename_kernels_to_find_their_records(cache, monkeypatch):
    linear("f32").compile()
    monkeypatch.setattr(Kernel, "_renamed", None)
    linear("f32").compile()


def test_a_warm_start_imports_no_planner_emitter_or_worker(cache):
    code = (
        "import sys, numpy, snell; snell.jit(lambda x: x * x)(numpy.ones(3)); print(*sys.modules)"
    )
    cold, warm = (subprocess.check_output([sys.executable, "-c", code], text=True) for _ in "ab")
    assert "snell.tuning.worker" not in cold.split()
    for name in ("snell.compiler.pipeline", "snell.schedulers.cpu.emit"):
        assert name in cold.split()
        assert name not in warm.split()
