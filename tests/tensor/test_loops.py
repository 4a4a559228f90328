"""`scan`, `while_loop` and `cond` give what Python's own loops and branches give."""

import _thread
import re
import threading

import numpy as np
import pytest
import torch
from support.cases.loops import CASES, PYTHON
from support.compiling import executable, normal
from support.devices import CUDA, on_webgpu
from torch.utils import _pytree as pytree

import snell
from snell import nn
from snell.autograd import grad
from snell.ir.graph import Op
from snell.runtime import cancellation
from snell.tensor.loops import checkpoints

QUICK_ON_CPU = ["while in a scan"]
ON_GPUS = ["lstm", "carries that change places", "a scan in a branch", "while in a scan"]
EACH_GPU = pytest.mark.parametrize(
    "device", [pytest.param(CUDA, marks=pytest.mark.cuda), on_webgpu("webgpu")]
)
DIFFERENTIABLE = [name for name in CASES if not name.startswith("while")]


def _leaves(tree):
    return [x for x in pytree.tree_leaves(tree) if x is not None]


def _wide(arguments):
    tensors = map(torch.from_numpy, arguments)
    return [x.double().requires_grad_() if x.is_floating_point() else x for x in tensors]


def _agree(got, expected):
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        scale = 1 + float(theirs.detach().abs().max())
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-4, atol=2e-5 * scale)


def _check_values(name, device):
    function, arguments = CASES[name]
    got = snell.jit(lambda *xs: _leaves(function(snell, *xs)), device=device)(*arguments)
    _agree(got, _leaves(function(PYTHON, *_wide(arguments))))


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    _check_values(name, "reference")


@pytest.mark.parametrize("name", QUICK_ON_CPU)
def test_values_in_one_native_call(name):
    _check_values(name, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name not in QUICK_ON_CPU])
def test_values_on_a_cpu(name):
    _check_values(name, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_GPUS)
@EACH_GPU
def test_values_on_a_gpu(name, device):
    _check_values(name, device)


def _gradients(function, lib, differentiate, order, *arguments):
    floats = [x for x in arguments if "int" not in str(x.dtype) and x.dtype != snell.i64]
    found = _leaves(function(lib, *arguments))
    for _ in range(order):
        found = [x for x in found if "int" not in str(x.dtype) and x.dtype != snell.i64]
        found = differentiate(sum((x * (n + 1)).sin().sum() for n, x in enumerate(found)), floats)
    return list(found)


def _torch_grad(loss, inputs):
    return torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)


def _check_gradients(name, order, device, dtype):
    function, arguments = CASES[name]
    ours = snell.jit(lambda *xs: _gradients(function, snell, grad, order, *xs), device=device)
    got = ours(*(x.astype(dtype) if x.dtype.kind == "f" else x for x in arguments))
    _agree(got, _gradients(function, PYTHON, _torch_grad, order, *_wide(arguments)))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_gradients(name, order):
    _check_gradients(name, order, "reference", np.float64)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "a branch in a scan", "a table that the carry indexes"])
def test_compiled_gradients(name):
    _check_gradients(name, 1, "cpu", np.float32)


def _graph(function, *shapes):
    graph = snell.Graph()
    inputs = [graph.input(f"x{n}", shape) for n, shape in enumerate(shapes)]
    for n, y in enumerate(_leaves(function(*inputs))):
        graph.output(f"y{n}", y)
    return graph


def _run(function, *arguments, device="reference"):
    return snell.jit(function, device=device)(*arguments)


def _in_loop(graph):
    """The nodes of the body of its last loop."""
    return [x for x in graph._function().nodes if x.bodies][-1].bodies[0].nodes


def _products(nodes):
    return sum(x.op is Op.SUM_REDUCE for x in nodes)


def _running_sum(xs, init=0.0, **options):
    return snell.scan(lambda total, x: (total + x.sum(), total), init, xs, **options)


COMPILED = pytest.mark.parametrize(
    "device",
    [
        "reference",
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param(CUDA, marks=[pytest.mark.slow, pytest.mark.cuda]),
        on_webgpu("webgpu"),
    ],
)


# Sizes


@COMPILED
def test_the_length_may_be_a_dim_and_zero_gives_init(device):
    graph = snell.Graph()
    x = graph.input("x", (graph.dim("steps", min=0, max=600), 2))
    first = graph.input("first", ())
    last, before = _running_sum(x, first, reverse=True)
    graph.output("last", last)
    graph.output("before", before)
    graph.output("slope", grad(last * 3 + before.sum(), first))
    program = graph.compile(device=device)
    for steps in (0, 1, 5, 300):
        x = np.arange(2 * steps, dtype=np.float32).reshape(steps, 2) % 7
        got, sums = program(x=x, first=np.float32(1)), x.sum(1)
        assert (got["last"], got["slope"]) == (1 + x.sum(), 3 + steps)
        np.testing.assert_array_equal(got["before"], 1 + sums[::-1].cumsum()[::-1] - sums)


@COMPILED
def test_narrow_and_empty_carries_beside_a_batch_that_is_a_dim(device):
    graph = snell.Graph()
    x = graph.input("x", (3, graph.dim("batch", min=17, max=40)))

    def step(carry, x):
        half, odd, byte, empty = carry
        after = half + x.half(), odd ^ (x > 0), byte.flip(0) + 100, empty + 1
        return after, after

    init = x[0].half(), x[0] > 0, x[0].to(snell.u8), x[:0]
    for n, y in enumerate(snell.scan(step, init, x)[1]):
        graph.output(str(n), y)
    program = graph.compile(device=device)
    for batch in (17, 33):
        x = (np.arange(3 * batch, dtype=np.float32) % 4).reshape(3, batch)
        half, odd, byte, empty = program(x=x).values()
        np.testing.assert_array_equal(half, x[0] + x.cumsum(0))
        np.testing.assert_array_equal(odd, ((x[0] > 0) + (x > 0).cumsum(0)) % 2)
        np.testing.assert_array_equal(byte[2], (x[0, ::-1] + 300) % 256)
        assert empty.shape == (3, 0, batch)


def test_a_fixed_length_of_zero_gives_init():
    last, ys = _run(lambda x, first: _running_sum(x, first), np.ones((0, 3), "f"), np.ones(2, "f"))
    assert last.tolist() == [1, 1] and ys.shape == (0, 2)


def test_a_step_may_index_what_is_empty_when_there_is_no_step(tmp_path):
    graph = snell.Graph()
    x = graph.input("x", (steps := graph.dim("steps", min=0, max=9),))
    graph.output("y", snell.scan(lambda h, t: (h * h + x[t], None), 2.0, snell.arange(steps))[0])
    (program := graph.compile(device="reference")).save(tmp_path / "a.snell")
    for own in program, snell.load(tmp_path / "a.snell", device="reference"):
        assert [own(x=np.ones(n, np.float32))["y"] for n in (0, 2)] == [2, 26]


def test_a_length_that_comes_out_negative_is_refused():
    graph = snell.Graph()
    length = graph.dim("n", max=9) - 3
    graph.output("y", snell.scan(lambda h, _: (h * h, None), 2.0, length=length)[0])
    program = graph.compile(device="reference")
    assert program(n=5)["y"] == 16
    with pytest.raises(snell.ShapeError, match="length n - 3 is negative"):
        program(n=2)


def test_the_program_is_the_same_for_any_length():
    function, arguments = CASES["lstm"]

    def lines(steps):
        shapes = (steps, 3, 5), *(x.shape for x in arguments[1:])
        return str(_graph(lambda *xs: function(snell, *xs), *shapes)).count("\n")

    assert lines(10) == lines(100_000)


def test_a_number_takes_the_dtype_of_its_carry():
    x = np.arange(4, dtype=np.float64)
    assert _run(lambda x: _running_sum(x, 0)[0], x).dtype == np.float64
    halved = _run(lambda x: snell.while_loop(lambda n: n > x[1], lambda n: n / x[2], 9), x)
    assert halved == 9 / 16
    assert _run(lambda x: snell.cond(x[0] > 0, lambda: x[1], lambda: 2), x).dtype == np.float64


def test_a_carry_may_be_complex():
    def turned(x):
        return snell.scan(lambda z, x: (z * (0.6 + 0.8j) + x, z), 1j, x)[1]

    expected = [1j]
    for x in range(3):
        expected.append(expected[-1] * (0.6 + 0.8j) + x)
    got = _run(lambda x: snell.view_as_real(turned(x)), np.arange(4, dtype=np.float32))
    np.testing.assert_allclose(got[:, 0] + 1j * got[:, 1], expected, atol=1e-6)


# Bad input

MISTAKES = {
    "goes from Tensor(f32[3]) to Tensor(f32[2])": lambda x: snell.scan(
        lambda h, _: (h[1:], None), x[0], x
    ),
    "goes from Tensor(f32[3]) to Tensor(f64[3])": lambda x: snell.while_loop(
        lambda h: h[0] > 0, lambda h: h.double(), x[0]
    ),
    "must keep its structure": lambda x: snell.scan(lambda h, _: ((h, h), None), x[0], x),
    "one length, and have 4 and 3": lambda x: snell.scan(lambda h, _: (h, None), x, (x, x.T)),
    "one length, and have 4 and 5": lambda x: snell.scan(lambda h, _: (h, None), x, x, 5),
    "one of them is a scalar": lambda x: snell.scan(lambda h, _: (h, None), x, x.sum()),
    "negative size": lambda x: snell.scan(lambda h, _: (h, None), x, length=-1),
    "must be one value": lambda x: snell.while_loop(lambda h: h > 0, lambda h: h, x),
    "must agree in shape and dtype": lambda x: snell.cond(True, lambda: x, lambda: x.T),
    "different structures": lambda x: snell.cond(True, lambda: x, lambda: (x, x)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_shapes_names_its_cause_and_its_line(message):
    with pytest.raises(snell.ShapeError, match=re.escape(message)) as caught:
        _graph(MISTAKES[message], (4, 3))
    assert re.search(r"test_loops.py:\d+, in <lambda>$", str(caught.value))


def test_other_mistakes():
    graph, leaked = snell.Graph(), []
    x, state = graph.input("x", (3,)), graph.state("s", np.zeros(3, np.float32))
    with pytest.raises(snell.ArgumentError, match="must give a pair"):
        snell.scan(lambda h, x: h + x, 0.0, x)
    with pytest.raises(snell.ArgumentError, match="or else a length"):
        snell.scan(lambda h, _: (h, h), 0.0)
    with pytest.raises(snell.GraphError, match="can't be updated inside a loop or a branch"):
        snell.cond(x[0] > 0, lambda: graph.update(state, x), lambda: None)
    doubled = snell.while_loop(lambda h: h.sum() < 9, lambda h: leaked.append(h) or h * 2, x)
    with pytest.raises(snell.GraphError, match=r"while_loop has no gradient.*\n  at .*test_loops"):
        grad(doubled.sum(), x)
    grad((doubled * state).sum(), state)  # which doesn't go through the loop
    graph.output("y", leaked[0] + 1)
    with pytest.raises(snell.GraphError, match="has no value outside it"):
        graph.compile(device="reference")


@COMPILED
def test_what_doesnt_run_raises_nothing_and_what_does_leaves_the_state_whole(device):
    graph = snell.Graph()
    table, calls = graph.input("table", (4,)), graph.state("calls", np.int32(0))
    at, way = graph.input("at", (1,), snell.i64), graph.input("way", (), snell.i32)
    steps = graph.dim("steps", min=0, max=1)

    def picked():
        return table.index_select(0, at)[0]

    def checked():
        graph.require(table[0] < 0, "the table must start below zero")
        return ()

    graph.update(calls, calls + 1)
    snell.cond(way == 3, checked, lambda: ())
    y = snell.cond(way == 1, picked, lambda: table[0])
    y += snell.while_loop(lambda h: (way == 2) & (h < 50), lambda h: h + picked().abs(), 0.0)
    graph.output("y", snell.scan(lambda h, _: (h + picked(), None), y, length=steps)[0])
    program = graph.compile(device=device)

    def call(way, steps, at):
        return program(table=np.arange(4, dtype="f") + 5, at=[at], way=way, steps=steps)["y"]

    assert call(0, 0, at=99) == 5
    for way, steps in (1, 0), (2, 0), (0, 1):
        with pytest.raises(snell.OutOfRangeError, match=r"index 99 .*\n.*, in picked"):
            call(way, steps, at=99)
    with pytest.raises(snell.CheckError, match="must start below zero"):
        call(3, 0, at=0)
    assert call(2, 1, at=3) == 5 + 56 + 8 and program.state["calls"] == 2


@COMPILED
def test_a_loop_that_never_ends_can_be_stopped_and_leaves_the_state_whole(device):
    graph = snell.Graph()
    total, step = graph.state("total", np.float32(0)), graph.input("step", ())
    graph.update(total, snell.while_loop(lambda x: x < 3, lambda x: x + step, total) + 1)
    program = graph.compile(device=device)
    looks = iter([False] * 2)
    with pytest.raises(cancellation.CancelledError), cancellation.when(lambda: next(looks, True)):
        program(step=np.float32(-1))
    timer = threading.Timer(0.05, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        program(step=np.float32(0))
    program(step=np.float32(2))
    assert program.state["total"] == 5


# What a body may read


def test_captured_arrays_are_read_at_each_call_and_a_carry_may_be_added_to():
    scale = np.ones(2, np.float32)

    def step(h, x):
        h += x * scale
        return h, None

    summed = snell.jit(lambda x: snell.scan(step, x[0] * 0, x)[0], device="reference")
    assert summed(np.ones((3, 2), "f")).tolist() == [3, 3]
    scale[0] = 5
    assert summed(np.ones((3, 2), "f")).tolist() == [15, 3]


def test_a_step_may_write_its_carry_but_not_what_it_captures():
    def filled(x):
        def step(rows, t):
            rows[t] = rows.sum() + x[t]
            return rows, None

        rows = snell.scan(step, snell.zeros(4), snell.arange(4))[0]
        return rows, grad(rows[-1], x)

    rows, slope = _run(filled, np.ones(4, np.float32))
    assert rows.tolist() == [1, 2, 4, 8] and slope.tolist() == [4, 2, 1, 1]

    def overwritten(x):
        outside = x * 2
        return snell.cond(x[0] > 0, lambda: outside.zero_(), lambda: x)

    with pytest.raises(snell.GraphError, match="a loop or a branch"):
        _run(overwritten, np.ones(4, np.float32))


def test_a_layers_dropout_differs_in_each_trip_and_its_gradient_agrees():
    graph = snell.Graph()
    drop, x = nn.Dropout(nn.Parameters(graph)), graph.input("x", (3, 4, 64))

    def rows(_, x):
        return None, snell.scan(lambda _, row: (None, drop(row)), None, x)[1]

    y = snell.scan(rows, None, x)[1]
    graph.output("y", y)
    graph.output("slope", grad(y.sum(), x))
    kept = snell.while_loop(lambda c: c[0] < 6, lambda c: (c[0] + 1, drop(c[1])), (0, x))[1]
    graph.output("kept", kept)
    got = graph.compile(device="reference")(x=np.ones((3, 4, 64), np.float32))
    assert len({row.tobytes() for row in got["y"].reshape(12, 64)}) == 12
    np.testing.assert_array_equal(got["slope"], got["y"])
    assert (got["kept"] != 0).mean() < 0.1


@pytest.mark.parametrize("kind", ["scan", "while_loop", "cond"])
def test_a_weight_in_a_body_is_quantised_once_and_laid_out_in_panels(kind):
    graph = snell.Graph()
    x, weight = graph.input("x", (8, 64)), graph.weight("w", normal(64, 64))

    def layer(h):
        return nn.Linear(nn.quantise(weight, "q8_0"))(h)

    forms = {
        "scan": lambda: snell.scan(lambda h, _: (layer(h), None), x, length=3)[0],
        "while_loop": lambda: snell.while_loop(lambda h: h.sum() > 0, layer, x),
        "cond": lambda: snell.cond(x.sum() > 0, layer, lambda h: h, x),
    }
    graph.output("y", forms[kind]())
    compiled = executable(graph)
    largest = max(compiled.buffers.values(), key=lambda x: x.nbytes.hi)
    assert largest.dtype.bits == 8 and largest.layout.is_split
    (assembly,) = compiled.entries["main"].assemblies
    assert max(x.nbytes.hi for x in assembly.transients.values()) < 64 * 64


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_cell_scans_as_pytorchs_layer_does(name):
    theirs, x = getattr(torch.nn, name)(3, 4), normal(5, 2, 3)
    values = {f"cell.{key[:-3]}": value for key, value in theirs.state_dict().items()}
    graph = snell.Graph()
    cell = getattr(nn, f"{name}Cell").new(nn.Parameters(graph, values=values), "cell", 3, 4)
    for n, y in enumerate(_leaves(cell.scan(graph.input("x", x.shape)))):
        graph.output(str(n), y)
    hidden, *last = _leaves(theirs(torch.from_numpy(x)))
    got = graph.compile(device="reference")(x=x)
    _agree(list(got.values()), [hidden, *(state[0] for state in last)])


# What leaves a body


def _case_graph(name, transform=lambda outputs, _: outputs, shapes=None):
    function, arguments = CASES[name]
    shapes = shapes or [x.shape for x in arguments]
    return _graph(lambda *xs: transform(_leaves(function(snell, *xs)), xs), *shapes)


def _all_gradients(outputs, inputs):
    return grad(sum(x.square().sum() for x in outputs), list(inputs))


def test_only_the_product_with_the_carry_stays_in_a_step_forward_and_backward():
    assert _products(_in_loop(_case_graph("lstm"))) == 1
    assert _products(_in_loop(_case_graph("lstm", _all_gradients))) == 1


def test_a_step_that_needs_no_carry_leaves_no_loop():
    assert "LOOP" not in str(_case_graph("no carry"))


def test_an_outer_product_is_not_stored_for_every_step():
    def attention(k, v):
        def step(state, token):
            return state.tanh() + token[0].exp()[:, None] * token[1], None

        return snell.scan(step, snell.zeros(16, 16), (k, v))[0]

    nodes = _graph(attention, (100, 16), (100, 16))._function().nodes
    assert Op.EXP2 in {x.op for x in nodes} and max(x.bits for x in nodes) == 100 * 16 * 32


def test_a_scan_that_bounds_memory_keeps_its_large_values_inside():
    def chunked_loss(x, w):
        return snell.scan(lambda total, x: (total + (x @ w).logsumexp(-1).sum(), None), 0.0, x)[0]

    graph = _graph(chunked_loss, (64, 128, 64), (64, 50_000))
    assert not _products(graph._function().nodes)


def test_the_gradient_of_a_large_table_is_added_to_in_place():
    shapes = (50_000, 3), (3,), (3, 3)
    body = _in_loop(_case_graph("a table that the carry indexes", _all_gradients, shapes))
    assert [x.op for x in body if x.shape[:1] == (50_000,)].count(Op.SCATTER) == 1
    assert not any(x.op is Op.ADD and x.shape[:1] == (50_000,) for x in body)


def test_the_gradient_of_a_large_carry_keeps_few_of_them():
    steps, size = 4096, 128
    shapes = [*[(steps, 2, size)] * 3, (steps, 2), (2, size, size)]
    nodes = _case_graph("delta rule", _all_gradients, shapes)._function().nodes
    assert max(x.bits for x in nodes if x.op is Op.RESULT) <= steps * 2 * size * size * 32 / 64


@pytest.mark.parametrize("reverse", [False, True])
def test_a_gradient_in_blocks_is_the_same_for_any_length(reverse, monkeypatch):
    def program():
        graph = snell.Graph()
        x, first = graph.input("x", (graph.dim("steps", min=0, max=20),)), graph.input("h", (9,))
        last, ys = snell.scan(lambda h, x: ((h * x).cos(), h.sum()), first, x, reverse=reverse)
        for n, y in enumerate(_all_gradients([last, ys], [x, first])):
            graph.output(str(n), y)
        return graph.compile(device="reference"), str(graph).count("LOOP(")

    plain, few = program()
    monkeypatch.setattr(checkpoints, "OVERSIZED_BYTES", 200)
    monkeypatch.setattr(checkpoints, "HISTORY_RATIO", 2)
    blocked, many = program()
    assert many > few
    for steps in (0, 3, 8, 19):
        given = {"x": normal(steps), "h": normal(9)}
        for ours, expected in zip(*(x(**given).values() for x in (blocked, plain)), strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-5)


def test_a_carry_that_no_gradient_reaches_gives_no_nan():
    def slope(x):
        def step(carry, x):
            return (carry[0] + x * x, carry[1] + x.log()), None

        return grad(snell.scan(step, (0.0, 0.0), x)[0][0], x)

    assert _run(slope, np.arange(3, dtype=np.float32)).tolist() == [0, 2, 4]


def test_a_step_copies_nothing_large_and_its_weight_has_panels():
    shapes = (100, 8, 64), (256, 64), (256, 64), (256,), (8, 64)
    (assembly,) = executable(_case_graph("lstm", shapes=shapes)).entries["main"].assemblies
    (loop,) = assembly.loops
    inside = [call for n in loop.span for call in assembly.waves[n]]
    weights = {x for call in inside for x in call.kernel.reads if x.shape == (256, 64)}
    assert weights and all(x.layout.is_split for x in weights)
    assert any(str(assembly.slots[call.slots[0]]) == "output 'y2'" for call in inside)
    assembly.verify()


@pytest.mark.slow
@EACH_GPU
def test_a_gpu_is_not_waited_for_at_each_step(device, monkeypatch):
    program = _graph(_running_sum, (200, 2)).compile(device=device)
    own, waits = program._engine.device, []
    for name, wait in {"download": own.download, "synchronise": own.synchronise}.items():
        monkeypatch.setattr(own, name, lambda *x, wait=wait: waits.append(1) or wait(*x))
    assert program(x0=np.ones((200, 2), np.float32))["y0"] == 400 and len(waits) < 20


@pytest.mark.slow
def test_a_loop_is_searched_and_explained(cache):
    function, _ = CASES["lstm"]
    arguments = [normal(*x) / 8 for x in ((50, 8, 64), (256, 64), (256, 64), (256,), (8, 64))]
    program = _case_graph("lstm", shapes=[x.shape for x in arguments]).compile(budget=3)
    got = program(**{f"x{n}": x for n, x in enumerate(arguments)})
    _agree(list(got.values()), _leaves(function(PYTHON, *_wide(arguments))))
    report = program.explain()
    assert {x.calls for x in report.kernels} >= {1, 50} and "loops.py" in str(report)
