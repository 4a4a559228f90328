"""Programs with loops are saved and loaded, and an edited body does no harm."""

import contextlib
import copy
import itertools
import random

import numpy as np
import pytest
from support import saved
from support.compiling import normal

import snell
from snell.runtime import cancellation

X = normal(5, 4)


def _graph():
    graph = snell.Graph()
    x, w = graph.input("x", (graph.dim("s", min=0, max=9), 4)), graph.weight("w", normal(4, 4))

    def step(h, x):
        graph.require(x[0] < 100, "too large")
        h = snell.cond(x[0] > 0, lambda: h @ w.tanh(), lambda: h + x)
        return snell.while_loop(lambda h: h.abs().sum() > 1, lambda h: h / 2, h), h

    for name, y in zip("ab", snell.scan(step, w[0], x, reverse=True), strict=True):
        graph.output(name, y)
    return graph


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    _graph().compile(device="reference").save(path := tmp_path_factory.mktemp("loops") / "a.snell")
    return path


@pytest.fixture
def file(whole, tmp_path):
    (path := tmp_path / "edited.snell").write_bytes(whole.read_bytes())
    return path


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_saved_program_gives_the_same_and_keeps_its_checks(device, tmp_path):
    program = _graph().compile(device=device)
    program.save(path := tmp_path / "a.snell")
    for loaded in (snell.load(path, device=x) for x in {device, "reference"}):
        for x in X, X[:0]:
            for ours, theirs in zip(loaded(x=x).values(), program(x=x).values(), strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-6)
        with pytest.raises(snell.CheckError, match=r"too large\n  at <test_saved_loops.py>"):
            loaded(x=X + 200)


def _rows(nodes):
    for row in nodes:
        yield row
        for body in (x for x in row[4] if isinstance(x, dict)):
            yield from _rows(body["nodes"])


def _first(description, op):
    return next(row for row in _rows(description["graphs"][0][1]["nodes"]) if row[0] == op)


def _with_a_state(loop):
    loop[4][-1]["nodes"].append(["STATE", [], "f32", [4], ["hidden"], 0])


EDITS = {
    "a longer loop": ("LOOP", lambda row: row[4].__setitem__(0, 100)),
    "more carries": ("LOOP", lambda row: row[4].__setitem__(1, 2)),
    "negative carries": ("LOOP", lambda row: row[4].__setitem__(1, -1)),
    "negative slices": ("LOOP", lambda row: row[4].__setitem__(2, -1)),
    "countless slices": ("LOOP", lambda row: row[4].__setitem__(2, 2**62)),
    "too few arguments": ("LOOP", lambda row: row[1].pop()),
    "a state in a body": ("LOOP", _with_a_state),
    "no test": ("WHILE", lambda row: row[4][0]["outputs"].clear()),
    "a test that is no bool": ("COND", lambda row: row[1].reverse()),
    "a branch that gives nothing": ("COND", lambda row: row[4][1]["outputs"].clear()),
    "a result that isn't there": ("RESULT", lambda row: row[4].__setitem__(0, 7)),
    "a larger result": ("RESULT", lambda row: row[3].append(1000)),
    "the result of an input": ("RESULT", lambda row: row[1].__setitem__(0, 0)),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_loop_that_doesnt_fit_its_body_is_refused(name, file):
    description, (op, edit) = saved.description(file), EDITS[name]
    edit(_first(description, op))
    with pytest.raises(snell.ProgramFileError, match=r"node \d+, .* is ill-formed"):
        snell.load(saved.redescribe(file, description), device="reference")


def test_a_loop_is_no_output_and_nests_only_so_deep(file):
    description = saved.description(file)
    graph, deep = description["graphs"][0][1], copy.deepcopy(description)
    graph["outputs"][0][1] = graph["nodes"].index(_first(description, "LOOP"))
    with pytest.raises(snell.ProgramFileError, match="has no value but its results"):
        snell.load(saved.redescribe(file, description), device="reference")
    loop = _first(deep, "LOOP")
    for _ in range(40):
        loop[4][-1] = {"nodes": [["WHILE", [], "bool", [], [loop[4][-1]], 0]], "outputs": []}
    with pytest.raises(snell.ProgramFileError, match="nested at most 32 deep"):
        snell.load(saved.redescribe(file, deep), device="reference")


def _outcome(path, device):
    """Its outputs, or the kind of error. A loop that goes on for long counts as endless."""
    looks = itertools.count()
    limit = 2000 if device == "reference" else 3
    try:
        program = snell.load(path, device=device)  # compiling would use up the looks
        with cancellation.when(lambda: next(looks) > limit):
            return program(x=X)
    except (snell.SnellError, cancellation.CancelledError) as error:
        assert not isinstance(error, snell.CompilerError)
        return type(error)


@pytest.mark.slow
def test_any_edit_of_a_number_is_refused_or_means_the_same_on_a_cpu(file):
    original, rng, accepted = saved.description(file), random.Random(0), 0
    for _ in range(250):
        description = copy.deepcopy(original)
        rows = list(_rows(description["graphs"][0][1]["nodes"]))
        row = rng.choice([x for x in rows if x[0] in ("LOOP", "WHILE", "COND", "RESULT", "INPUT")])
        lists = [row[1], row[3], row[4], *(x["outputs"] for x in row[4] if isinstance(x, dict))]
        places = [(x, n) for x in lists for n, value in enumerate(x) if type(value) is int]
        with contextlib.suppress(IndexError):
            numbers, place = rng.choice(places)
            numbers[place] += rng.choice([-2, -1, 1, 2])
        expected = _outcome(saved.redescribe(file, description), "reference")
        if expected is not snell.ProgramFileError and description != original:
            accepted += 1
            got = _outcome(file, "cpu")
            if isinstance(expected, type):
                assert got is expected
            for name in expected if isinstance(expected, dict) else ():
                np.testing.assert_allclose(got[name], expected[name], atol=1e-5)
    assert accepted
