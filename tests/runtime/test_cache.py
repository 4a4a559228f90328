import json
import subprocess
import sys

import pytest
from support.compiling import linear, normal

from snell.backends.cpu import toolchain
from snell.compiler.search import Record
from snell.runtime import launch
from snell.runtime.cache import Cache, Records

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
    monkeypatch.setattr(launch, "compile_functions", None)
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
    records, record = Records(Cache(cache), "machine", "compiler"), Record({"tile": "(4, 2)"})
    records.put("key", record)
    assert records.get("key") == record


def test_a_record_of_format_1_opens(tmp_path):
    text = (
        '{"format": 1, "checksum": "d5850346aa0511e9ccd319b2ff2d40f3", '
        '"value": {"compiler": "old", '
        '"choices": {"tasks": "8"}, "steps": [["split", "out", "i", 4]], "trials": {"a": 0.5}}}'
    )
    (path := tmp_path / "records" / "machine" / "key.json").parent.mkdir(parents=True)
    path.write_text(text)
    steps = (("split", "out", "i", 4),)
    assert Records(Cache(tmp_path), "machine", "old").get("key") == Record(
        {"tasks": "8"}, steps, {"a": 0.5}
    )
    # Another compiler keeps the winner, and measures again.
    assert Records(Cache(tmp_path), "machine", "new").get("key") == Record({"tasks": "8"}, steps)
    path.write_text(json.dumps(json.loads(text) | {"format": 2}))
    assert Records(Cache(tmp_path), "machine", "old").get("key") == Record()
