"""Format 1 stays readable, and a file that is damaged or edited does no harm."""

import copy
import json
import random
import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import saved
from support.compiling import normal

import snell
from snell.compiler.graph.fold import fold
from snell.ir.graph import Op
from snell.store import container

FORMAT_1 = Path(__file__).parent / "data" / "format-1.snell"  # never to be written again
OPS = """INPUT WEIGHT STATE CONST LOG2 EXP2 SIN SQRT RECIP ADD MUL DIV MOD AND LESS_THAN SELECT CAST
BITCAST SUM_REDUCE MAX_REDUCE SCAN IOTA GATHER SCATTER RESHAPE PERMUTE EXPAND SLICE PAD WINDOW"""
FIELDS = "op", "args", "dtype", "shape", "attrs", "origin"


@pytest.fixture
def file(tmp_path):
    return Path(shutil.copy(FORMAT_1, tmp_path))


def refusal(file):
    with pytest.raises(snell.ProgramFileError, match=f"{file.name} can't be loaded: ") as caught:
        snell.load(file, device="reference")
    return str(caught.value)


def first(whole, op):
    return next(x for _, graph in whole["graphs"] for x in graph["nodes"] if x[0] == op)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_file_of_format_1_gives_what_numpy_gives(device):
    program, x, picks = snell.load(FORMAT_1, device=device), normal(7, 32), np.array([3, 0, 3])
    w = (np.arange(32 * 16).reshape(32, 16) % 13 / 8 - 0.75).astype(ml_dtypes.bfloat16)
    h, codes = x @ w.astype(np.float32), np.arange(5) * 3
    expected = {
        "floats": np.log2(np.exp2(h) + 1) + np.sin(h) * np.cos(h) / np.sqrt(1 / (h * h + 1)),
        "views": np.pad(x[::-1][1:6:2], [(0, 0), (1, 2)], constant_values=-np.inf)[:, :33]
        .reshape(-1, 11, 3)
        .max(-1)
        .T,
        "scan": np.where(x[:3] <= 0, np.floor(x[:3]), np.rint(x[:3]) + np.trunc(x[:3])).cumsum(0),
        "bits": (x.view(np.int32) & 255) % 7 + np.arange(7)[:, None] + 7 % 4,
    }
    got = program["forward"](x=x)
    for name, value in expected.items():
        np.testing.assert_allclose(got[name], value, rtol=1e-4, atol=1e-4)
    total = np.arange(5) + h.sum()
    np.testing.assert_allclose(program.state["total"], total, rtol=1e-4)
    masked = np.where([True, False, True, True, False], total * codes, 0)
    np.testing.assert_allclose(program["count"](picks=picks)["picked"], masked[picks], rtol=1e-4)
    assert program.state["seen"].tolist() == [1, 0, 0, 2, 0]
    with pytest.raises(snell.ShapeError, match=r"s = 2: 3 elements from 0 .*\n  at <model.py>:\d"):
        program["forward"](x=x[:2])


def test_that_file_has_every_op_of_its_day_and_keeps_its_winners(file):
    before = saved.description(file)
    assert {x[0] for _, graph in before["graphs"] for x in graph["nodes"]} == set(OPS.split())
    assert any(x["steps"] for records in before["winners"].values() for x in records.values())
    snell.load(file, device="reference").save(file)
    assert saved.version_of(file) == 2
    for records in before["winners"].values():
        for winner in records.values():
            del winner["steps"]
    renamed = json.dumps(before["winners"]).replace('"lanes of', '"vector axis of')
    assert saved.description(file)["winners"] == json.loads(renamed)


def test_any_changed_byte_and_any_cut_is_refused(file):
    data = file.read_bytes()
    for at in [*range(0, 500, 3), *range(500, len(data), 97), len(data) - 1]:
        file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        assert "damaged" in refusal(file)
        file.write_bytes(data[:at])
        assert "truncated" in refusal(file)


def test_the_checksum_covers_every_piece(file):
    extra = {"extras/a": saved.of_bytes(bytes(container.PIECE))}
    saved.write(file, saved.entries(file) | extra, version=1)
    assert list(snell.load(file, device="reference").state) == ["total", "seen"]
    with file.open("r+b") as opened:
        opened.seek(container.PIECE + 1)
        opened.write(b"!")
    assert "checksum doesn't match" in refusal(file)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.replace(b'"format":"1"', b'"format":"3"')[:200], "newer format 3.*upgrade"),
        (lambda x: x + b"\n", "truncated or damaged"),
        (lambda x: b"<html>" * 50, "isn't a file from `Program.save`"),
        (lambda x: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_refusal_names_its_cause(change, cause, file):
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(snell.ProgramFileError, match=cause):
        snell.load(file)


@pytest.mark.parametrize(
    ("op", "field", "value", "cause"),
    [
        ("ADD", "op", "FFT", "op 'FFT' is unknown; if a newer snell"),
        ("ADD", "args", [0], "ill-formed"),
        ("ADD", "args", [0, 999], "a whole number from 0"),
        ("ADD", "args", [0, -1], "a whole number from 0"),
        ("ADD", "dtype", "f64", "ill-formed"),
        ("ADD", "attrs", ["0; abort()"], "0 attributes"),
        ("CONST", "attrs", ["0; abort()"], "a float as text"),
        ("SIN", "attrs", ["0); abort("], "a whole number"),
        ("SIN", "attrs", [9], "ill-formed"),
        ("SCAN", "attrs", [0, None], "ill-formed"),
        ("SCAN", "attrs", [2, "SUM"], "ill-formed"),
        ("SUM_REDUCE", "attrs", [1, 1], "ill-formed"),
        ("PERMUTE", "attrs", [0, 0], "ill-formed"),
        ("EXPAND", "shape", [2, 2, 2], "ill-formed"),
        ("RESHAPE", "shape", [1000], "ill-formed"),
        ("SCATTER", "shape", [6], "ill-formed"),
        ("PAD", "attrs", [1, 4, "0.0"], "out of range"),
        ("PAD", "attrs", [1, -1, "0.0"], "out of range"),
        ("WINDOW", "attrs", [1, 4], "out of range"),
        ("WEIGHT", "shape", [64, 16], "the array 'w' to be"),
        ("WEIGHT", "shape", ["s", 16], "a fixed shape"),
        ("WEIGHT", "attrs", ["other"], "an array for each weight"),
        ("INPUT", "attrs", ["w"], "names of their own"),
        ("INPUT", "shape", [1 << 40, 1 << 40], "too large"),
        ("INPUT", "shape", [-1], "out of range"),
        ("INPUT", "shape", ["t"], "one of the entry point's dims"),
        ("INPUT", "shape", [["*", *["s"] * 20]], "within 64 bits"),
        ("INPUT", "shape", [["*", *[["+", "s", 1]] * 60]], "at most 4096 terms"),
        ("INPUT", "shape", [["//", "s", 0]], "by zero"),
    ],
)
def test_an_edited_node_is_refused(op, field, value, cause, file):
    whole = saved.description(file)
    first(whole, op)[FIELDS.index(field)] = value
    assert cause in refusal(saved.redescribe(file, whole))


def test_edited_origins_winners_and_entries_are_refused(file):
    original, parts = saved.description(file), saved.entries(file)
    whole = copy.deepcopy(original)
    whole["graphs"][0][1]["origins"][0] = "at /home/me/secret:1, in f"
    assert "an origin such as" in refusal(saved.redescribe(file, whole))
    winner = {"choices": {"tile": "\n#error"}, "steps": None}
    whole = original | {"winners": {"avx2-512k-2-threads": {"a" * 32: winner}}}
    assert "a short line of text" in refusal(saved.redescribe(file, whole))
    assert "only the entries" in refusal(saved.write(file, parts | {"code": saved.of_bytes(b"")}))
    deep = {"program": saved.of_bytes(b"[" * 100_000)}
    assert "nested too deeply" in refusal(saved.write(file, parts | deep))


@pytest.mark.parametrize(
    ("view", "fits", "overruns"),
    [
        (lambda x, s, t: x.narrow(0, t, 2), (5, 3), (5, 4)),
        (lambda x, s, t: x.narrow(0, t - 2, 1), (5, 2), (5, 1)),
        (lambda x, s, t: x.narrow(0, 0, t), (5, 5), (5, 6)),
        (lambda x, s, t: x.narrow(0, 0, s - t), (5, 5), (5, 6)),
        (lambda x, s, t: x.pad([t - 2, 2]), (5, 2), (5, 1)),
        (lambda x, s, t: x[t:].unfold(0, 4, 2)[:1], (5, 1), (5, 6)),
        (lambda x, s, t: x[t:].index_select(0, [0, 0]), (5, 4), (5, 5)),
    ],
)
def test_views_stay_in_range_without_the_files_guards(view, fits, overruns, file):
    graph = snell.Graph()
    s, t = graph.dim("s", max=9), graph.dim("t", max=9)
    graph.output("y", view(graph.input("x", (s,)), s, t))
    (program := graph.compile(device="reference")).save(file)
    whole = saved.description(file)
    whole["graphs"][0][1]["guards"] = []
    loaded = snell.load(saved.redescribe(file, whole), device="reference")
    arguments = {"x": normal(fits[0]), "t": fits[1]}
    np.testing.assert_array_equal(loaded(**arguments)["y"], program(**arguments)["y"])
    with pytest.raises(snell.ShapeError, match="a size or a view that is out of range"):
        loaded(x=normal(overruns[0]), t=overruns[1])


def test_a_weight_may_not_take_the_name_that_folding_gives_another(file):
    def graph(name):
        graph = snell.Graph()
        graph.output("y", graph.weight("w", normal(99)).exp2())
        graph.output("z", graph.weight(name, normal(1)))
        return graph

    (found,) = fold(graph("other")._function())[1]
    with pytest.raises(snell.ProgramFileError, match="one kind, shape and dtype"):
        graph(*found.outputs.values()).compile(device="reference").save(file)


def test_names_never_reach_the_generated_code(file):
    graph, name = snell.Graph(), '*/\n#error "injected" /*\\'
    x = graph.input(f"x{name}", (graph.dim(name, min=17, max=50),))
    graph.output(name, x * graph.weight(f"w{name}", np.array([2], np.float32)))
    snell.compile({name: graph}, device="reference").save(file)
    assert snell.load(file)[name](**{f"x{name}": [1.0] * 17})[name].tolist() == [2] * 17


def test_random_edits_are_refused_or_run_in_range(file):
    rng, original, ran = random.Random(0), saved.description(file), 0
    values = [
        -1,
        0,
        1,
        2,
        3,
        33,
        1 << 62,
        0.5,
        None,
        True,
        "s",
        "i32",
        "MAX",
        [],
        {},
        ["%", 9, "s"],
    ]
    for _ in range(150):
        whole = copy.deepcopy(original)
        part = rng.choice(rng.choice(whole["graphs"])[1]["nodes"])
        while isinstance(part[at := rng.randrange(len(part))], list) and part[at]:
            part = part[at]
        part[at] = rng.choice(values)
        try:
            program = snell.load(saved.redescribe(file, whole), device="reference")
            program["forward"](x=normal(7, 32))
            program["count"](picks=np.array([3, 0]))
            ran += 1
        except snell.SnellError:
            pass
    assert 0 < ran < 75


def test_every_op_is_specified():
    page = (Path(__file__).parents[2] / "docs" / "format.md").read_text(encoding="utf-8")
    table = page.split("| Op |")[1].split("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", table)) - {"null", "CheckError"} == {*Op.__members__, "CHECK"}
