import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.compiling import cached_attention, normal

import snell
from snell.backends.cpu import toolchain


def counter(device=None):
    graph = snell.Graph()
    total = graph.state("total", np.array([1, 2], np.int32))
    graph.update(total, total + graph.input("x", (2,), snell.i32))
    graph.output("before", total)
    return graph.compile(device=device)


def test_state_lasts_and_can_be_read_set_reset_and_cloned(device):
    program = counter(device)
    first = program(x=[10, 10])["before"]
    twin = program.clone()
    assert program(x=[5, 5])["before"].tolist() == [11, 12]
    assert (first.tolist(), twin.state["total"].tolist()) == ([1, 2], [11, 12])
    program.state["total"] = [7, 7]
    program.state["total"][0] = 99  # only a copy
    assert program(x=[0, 0])["before"].tolist() == [7, 7]
    program.reset()
    assert program.state["total"].tolist() == [1, 2]
    assert twin(x=[0, 0])["before"].tolist() == [11, 12]


def test_updates_all_see_the_old_state(device):
    graph, first = snell.Graph(), normal(33, 33)
    a, b, c = (graph.state(name, first * n) for n, name in enumerate("abc", 1))
    graph.update(a, b)
    graph.update(b, a)
    graph.update(c, c.T + c.flip(0))
    graph.output("written", a.index_copy(0, [0], b[:1]))  # this must not write into a
    program = graph.compile(device=device)
    np.testing.assert_array_equal(program()["written"], np.concatenate([first[:1] * 2, first[1:]]))
    for name, value in {"a": first * 2, "b": first, "c": (first * 3).T + (first * 3)[::-1]}.items():
        np.testing.assert_array_equal(program.state[name], value)


@pytest.mark.slow
def test_state_is_read_and_set_in_plain_order_whatever_its_layout():
    program, keys = cached_attention().compile(), normal(2, 200, 32, dtype=np.float16)
    program.state["keys"] = keys
    new = normal(2, 1, 32)
    program(positions=[7], q=normal(6, 1, 32), k=new, v=new)
    keys[:, 7:8] = new
    np.testing.assert_array_equal(program.state["keys"], keys)


def test_entry_points_share_weights_and_state(device):
    def graph(function):
        g = snell.Graph()
        function(g, g.state("memory", np.zeros(8, np.float32)), g.weight("w", normal(8, 8)))
        return g

    write = graph(lambda g, memory, w: g.update(memory, g.input("x", (8,)) @ w))
    read = graph(lambda g, memory, w: g.output("y", w @ memory))
    program = snell.compile({"write": write, "read": read}, device=device)
    assert program["write"](x=normal(8)) == {}
    np.testing.assert_allclose(
        program["read"]()["y"], normal(8, 8) @ (normal(8) @ normal(8, 8)), atol=1e-5
    )
    with pytest.raises(snell.ArgumentError, match="entry points"):
        program()
    other = snell.Graph()
    other.output("y", other.weight("w", normal(8, 8, seed=1)) * 2)
    with pytest.raises(snell.GraphError, match="different values to 'w'"):
        snell.compile({"read": read, "other": other})


def test_calls_from_several_threads_lose_nothing():
    program = counter()
    twins = [program, program.clone()]
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda n: twins[n % 2](x=[1, 2]), range(2000)))
    assert [x.state["total"].tolist() for x in twins] == [[1001, 2002]] * 2


def test_a_new_size_compiles_nothing(monkeypatch):
    graph = snell.Graph()
    s = graph.dim("s", max=100_000)
    x, y = graph.input("x", (s, 3)), graph.input("y", (2 * s + 3,))
    graph.output("z", snell.cat([x.flatten()[s:] / s, y.cumsum(0)]))
    program, reference = graph.compile(), graph.compile(device="reference")
    monkeypatch.setattr(toolchain, "compile_library", None)
    for n in (1, 1000, 2, 17, 4099, 16, 5):
        arrays = {"x": normal(n, 3), "y": normal(2 * n + 3).round()}
        np.testing.assert_array_equal(program(**arrays)["z"], reference(**arrays)["z"])


def test_inputs_may_be_strided_and_weights_are_copied(device):
    graph, weight = snell.Graph(), normal(7, 5)
    graph.output("y", graph.input("x", (5, 7)) + graph.weight("w", weight).T)
    program, x, expected = graph.compile(device=device), normal(14, 5)[::2].T, weight.T.copy()
    weight[:] = 0
    np.testing.assert_array_equal(program(x=x)["y"], x + expected)


def test_an_input_may_start_at_any_byte(device):
    graph, values = snell.Graph(), (normal(40, 33), np.arange(40)[::-1].copy())
    x, rows = graph.input("x", (40, 33)), graph.input("rows", (40,), snell.i64)
    graph.output("y", x[rows] @ x.T + x[:, 0])
    x, rows = (
        np.frombuffer(b"." + v.tobytes(), v.dtype, offset=1).reshape(v.shape) for v in values
    )
    program = graph.compile(device=device)
    np.testing.assert_allclose(program(x=x, rows=rows)["y"], x[rows] @ x.T + x[:, 0], atol=1e-4)
    bound, _ = program._signatures["main"].bind({"x": x, "rows": rows})
    assert bound["x"] is x and not x.flags.aligned


def test_names_are_only_text():
    graph, name = snell.Graph(), "x */ \n#error \\ é ../self"
    graph.output(name, graph.input("self", (graph.dim(name, max=4),)) * 2)
    assert graph.compile()(self=[1, 2])[name].tolist() == [2, 4]


@pytest.fixture
def sliced(device):
    graph = snell.Graph()
    s, start = graph.dim("s", max=8), graph.dim("start", min=0, max=9)
    graph.output(
        "y", graph.input("x", (s, 2)) + graph.weight("w", normal(10, 2))[start : start + s]
    )
    return graph.compile(device=device)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": normal(9, 2), "start": 0}, snell.ShapeError, "dim s is 9, past its maximum of 8"),
        ({"x": normal(0, 2), "start": 0}, snell.ShapeError, "dim s is 0, below its minimum"),
        (
            {"x": normal(3, 3), "start": 0},
            snell.ShapeError,
            "input 'x' has shape (3, 3), and must have (s, 2)",
        ),
        ({"x": normal(3), "start": 0}, snell.ShapeError, "input 'x' has shape (3,)"),
        ({"x": normal(3, 2), "start": 8}, snell.ShapeError, "is outside size 10"),
        (
            {"x": np.ones((3, 2)), "start": 0},
            snell.DTypeError,
            "input 'x' must be f32, and got float64",
        ),
        ({"x": "text", "start": 0}, snell.DTypeError, "input 'x' must be f32"),
        ({"x": normal(3, 2)}, snell.ArgumentError, "pass it by name, as start="),
        ({"x": normal(3, 2), "start": 0.5}, snell.ArgumentError, "whole numbers"),
        ({"start": 0}, snell.ArgumentError, "input 'x' is missing"),
        ({"z": 1}, snell.ArgumentError, "there is no input 'z'"),
    ],
)
def test_a_bad_call_is_named(sliced, arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        sliced(**arguments)
    np.testing.assert_array_equal(
        sliced(x=np.zeros((3, 2), np.float32), start=7)["y"], normal(10, 2)[7:]
    )


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_index_out_of_range_raises_with_the_users_line(device, index):
    pick = snell.jit(lambda x, i: x[i] * 2, device=device)
    with pytest.raises(
        snell.OutOfRangeError, match=rf"index {index} .* size 5\n  at .*test_program.py:\d+"
    ):
        pick(normal(5, 3), np.array([0, index]))
    assert pick(normal(5, 3), np.array([4, -5])).shape == (2, 3)


@pytest.mark.parametrize("size", [1, 4])
def test_an_index_is_checked_although_every_row_is_the_same(device, size):
    pick, x = snell.jit(lambda x, i: x.expand(size, 3)[i], device=device), normal(1, 3)
    np.testing.assert_array_equal(pick(x, np.array([size - 1, -size])), x[[0, 0]])
    for index in (size, -size - 1):
        with pytest.raises(snell.OutOfRangeError, match=f"index {index} .* size {size}"):
            pick(x, np.array([0, index]))


def test_a_call_that_fails_leaves_state_as_it_was(device):
    graph = snell.Graph()
    calls, rows = (
        graph.state("calls", np.int32(0)),
        graph.state("rows", np.ones((4, 3), np.float32)),
    )
    graph.update(calls, calls + 1)
    graph.update(
        rows, rows.index_copy(0, graph.input("at", (2,), snell.i32), graph.input("x", (2, 3)))
    )
    program = graph.compile(device=device)
    with pytest.raises(snell.OutOfRangeError):
        program(at=[1, 4], x=normal(2, 3))
    assert program.state["calls"] == 0
    assert (program.state["rows"] == 1).all()


def test_dividing_an_integer_by_zero_raises(device):
    divide, a = snell.jit(lambda a, b: a // b, device=device), np.arange(67)
    with pytest.raises(snell.DivisionError):
        divide(a, a - 40)
    assert (divide(a * 0 + -(2**63), a * 0 - 1) == -(2**63)).all()


def test_too_much_memory_is_refused():
    graph = snell.Graph()
    huge = np.broadcast_to(np.float32(1), (1 << 22, 1 << 22))
    graph.output("y", graph.weight("w", huge) @ graph.input("x", (1 << 22,)))
    with pytest.raises(snell.ResourceError, match=r"the weights would take 65,536\.0 GiB"):
        graph.compile()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("SNELL_DEVICE", "tpu", "no device 'tpu'"),
        ("SNELL_THREADS", "many", "SNELL_THREADS"),
        ("SNELL_BUDGET", "-1", "budget"),
    ],
)
def test_bad_settings_are_named_and_arguments_win(variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(snell.SnellError, match=message):
        snell.jit(lambda x: x + 1)(np.ones(2))
    assert snell.jit(lambda x: x + 1, device="cpu", budget=0, threads=1)(np.ones(2)).tolist() == [
        2,
        2,
    ]


def test_debugging_shows_each_stage(monkeypatch, capsys):
    monkeypatch.setenv("SNELL_DEBUG", "3")
    counter()
    shown = capsys.readouterr().err
    assert all(f"== {title}" in shown for title in ("graph", "kernel", "schedule", "source"))


def test_a_dim_of_zero_reads_and_writes_nothing(device):
    graph = snell.Graph()
    n = graph.dim("n", min=0, max=8)
    rows, at = graph.input("rows", (n, 1 << 22)), graph.input("at", (n,), snell.i64)
    graph.output("twice", twice := rows * 2)
    graph.output("joined", snell.cat([rows, twice, snell.ones(1, 1 << 22)]).amax(1))
    graph.output("same", snell.ones(4).index_add(0, at, rows[:, 0]))
    graph.output("attended", (rows[:, :3] @ rows[:, :3].T).softmax(-1))
    results = graph.compile(device=device)(
        rows=np.zeros((0, 1 << 22), np.float32), at=np.full(4, 99)[:0]
    )
    assert [results[name].tolist() for name in ("joined", "same", "attended")] == [[1], [1] * 4, []]


def test_slices_by_dims_are_pythons(device):
    def parts(x, s):
        return x[: -(s // -2)], x[2:] + x[:-2], x[-3:], x[1:4], x[-s:]

    graph = snell.Graph()
    s = graph.dim("s", max=40)
    for n, part in enumerate(parts(graph.input("x", (s,), snell.i64), s)):
        graph.output(str(n), part)
    program = graph.compile(device=device)
    for size in (1, 2, 3, 5, 18):
        got, expected = program(x=np.arange(size)).values(), parts(np.arange(size), size)
        assert [x.tolist() for x in got] == [x.tolist() for x in expected]


def test_a_huge_maximum_costs_nothing_until_it_is_used():
    graph = snell.Graph()
    s = graph.dim("s", max=2**31 - 1)
    graph.output("y", graph.input("x", (64, s)).softmax(1) @ graph.input("w", (s, 64)))
    got = graph.compile()(x=normal(64, 40), w=np.ones((40, 64), np.float32))["y"]
    np.testing.assert_allclose(got, 1, rtol=1e-5)


def test_indices_from_two_inputs_are_not_swapped(device):
    """The order in which a kernel meets them follows from digests, so several sizes are tried."""
    for size in range(3, 9):
        x, rows, columns = normal(size, size), np.arange(size), np.zeros(size, np.int64)
        got = snell.jit(lambda x, i, j: x.index_select(0, i).gather(1, j[:, None]), device=device)
        np.testing.assert_array_equal(got(x, rows, columns)[:, 0], x[rows, columns])


def test_a_tensor_whose_memory_lacks_its_values_is_read_as_pytorch_reads_it():
    graph = snell.Graph()
    graph.output("y", graph.input("x", (300,)) + 1)
    program = graph.compile(device="reference")
    for x in torch._neg_view(torch.arange(300.0)), torch._efficientzerotensor(300):
        np.testing.assert_array_equal(program(x=x)["y"], x + 1)
