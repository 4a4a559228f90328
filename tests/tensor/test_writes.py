"""Subscripts, writes and views. The oracle is the same function, run by PyTorch."""

import contextlib
import functools
import operator
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import snell

jit = functools.partial(snell.jit, device="reference")
X = torch.arange(24.0).reshape(2, 3, 4) % 7 - 2.5


def agrees(f, *args, **options):
    torch.testing.assert_close(snell.jit(f, **{"device": "reference", **options})(*args), f(*args))


# Any program of views and writes


@st.composite
def subscripts(draw, shape):
    """Gives a function of the library's way to make an index."""
    items, dim, count = [], 0, draw(st.integers(1, 3))
    while dim < len(shape) and draw(st.integers(0, 5)):
        size = shape[dim]
        kinds = [
            "slice",
            "new",
            "rest",
            *["number", "list", "index", "scalar", "mask"] * (size > 0),
        ]
        kind, at = draw(st.sampled_from(kinds)), st.integers(-size, max(size - 1, -size))
        if kind == "slice":
            ends = st.none() | st.integers(-5, 5)
            items.append(slice(draw(ends), draw(ends), draw(st.sampled_from([None, 1, 2, 3]))))
        elif kind == "new":
            items.append(None)
            continue
        elif kind == "rest":
            if not any(x is Ellipsis for x in items):
                items.append(Ellipsis)
                dim = draw(st.integers(dim, len(shape)))
                items += [slice(None)] * (len(shape) - dim)
                break
            continue
        elif kind in ("number", "scalar"):
            items.append(draw(at) if kind == "number" else np.array(draw(at)))
        else:
            places = draw(st.permutations(range(size)))[: min(count, size)]
            mask = np.isin(np.arange(size), places)
            items.append({"list": places, "index": np.array(places) - size, "mask": mask}[kind])
        dim += 1
    return lambda make: tuple(make(x) if isinstance(x, np.ndarray) else x for x in items)


UNARY = {
    "transposed": lambda x: x.transpose(0, -1),
    "flat": lambda x: x.flatten(),
    "viewed": lambda x: x.view(-1),
    "cloned": lambda x: x.clone(),
    "doubled": lambda x: x * 2,
    "same": lambda x: x.float(),
    "flipped": lambda x: x.flip(0),
    "power": lambda x: x**1,
    "diagonal": lambda x: x.diagonal(),
    "chunk": lambda x: x.chunk(2)[-1],
    "row": lambda x: x.unbind()[0],
    "expanded": lambda x: x.expand(2, *x.shape),
    "add_": lambda x: x.add_(3),
    "relu_": lambda x: x.relu_(),
    "*=": lambda x: operator.imul(x, -2),
}


def assign_to(x, at):
    x[at] = 9
    return x


def assign_many(x, at, *, shape):
    x[at] = np_like(x, np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + 10)
    return x


def add_at(x, at):
    x[at] += 5
    return x


def np_like(x, array):
    return snell.tensor(array) if isinstance(x, snell.Tensor) else torch.tensor(array)


@settings(max_examples=80)
@given(st.data())
def test_any_views_and_writes_give_what_pytorch_does_or_are_refused_by_name(data):
    steps, held = [], [X * 1]

    def run(step, values):
        source, function, subscript = step
        at = [subscript(functools.partial(np_like, values[0]))] if subscript else []
        values.append(function(values[source], *at))

    for _ in range(data.draw(st.integers(1, 6))):
        source = data.draw(st.integers(0, len(held) - 1))
        name = data.draw(st.sampled_from([*UNARY, *["get", "set", "many", "+="] * 4]))
        subscript = None if name in UNARY else data.draw(subscripts(held[source].shape))
        with contextlib.suppress(RuntimeError, IndexError):  # PyTorch refuses this step
            function = {"get": operator.getitem, "set": assign_to, "+=": add_at, **UNARY}.get(name)
            if subscript:
                shape = held[source][subscript(torch.tensor)].shape
                function = function or functools.partial(assign_many, shape=shape)
            run((source, function, subscript), held)
            steps.append((source, function, subscript))

    def f(x):
        values = [x * 1]
        for step in steps:
            run(step, values)
        return values

    try:
        found = jit(f)(X)
    except snell.GraphError as error:
        used = {name for name, function in UNARY.items() if any(function is x[1] for x in steps)}
        causes = {"flatten()": "flat" in used, "expand()": "expanded" in used, "mask": True}
        assert any(word in str(error) and is_used for word, is_used in causes.items())
    else:
        torch.testing.assert_close(found, held)


def written(statement):
    names = {"np": np}
    exec(f"def f(x, at):\n y, i, m = x * 1, at[0], x > 0\n {statement}\n return y", names)
    return names["f"]


STATEMENTS = [
    "y[0] = x[1]",
    "y[:, 1:, ::2] = x[0, :2, 1::2]",
    "y[..., None, -1] = 7",
    "y[1:] += x[:1]",
    "y[0][1] = x[1, 2]",
    "y[i][1, 1:] *= x[0, 0, :3]",
    "y[at, :, at + 1] = x[0, :, 0]",
    "y[i, :, at] = x[0, :, :2]",
    "y[range(2), at] -= 1",
    "y[True] = x * 3; y[False] = 0",
    "y[0] = x[None, 1]",
    "y[m] = 0",
    "y[m] += 1",
    "y[x > 0] = x[x > 0].log() * 2",
    "y[~m] = -x[~m].exp() + y[~m]",
    "y[m[:, :, 0]] = x[0, 0]",
    "y[i, m[0]] = 5",
    "y[:, m[0, :, 1], 2:] *= x[0, 0, :2]",
    "y[m] = x.flatten()[:12]",
    "y[m[:, 0, 0] | True, at] = 3",
    "y[np.array([True, False])] = x[1:]",
    "y[x.sum() > 0] = 1",
    "y[0, 0, 0] = x[m].mean() + x[m].max() + x[:, m[0]].sum(1)[1] + x[m[..., 0]].sum(-1).min()",
    "y.masked_fill_(m, 2).mul_(x).clamp_(max=1.1).add_(x, alpha=2)",
    "y[0].copy_(x[1, 0]); y[1, 0].zero_(); y.mT[1, 1].fill_(4)",
    "y[0, :, :3].fill_diagonal_(8)",
    "y.index_add_(0, at, x).scatter_(0, at.reshape(2, 1, 1), 3.0)",
    "for n in range(2): row = y[n]; row -= row.mean()",
    "v = y[0]; y *= x; y = v + 1",
    "z = y.clone(); z[0] = 0; y = y + z",
    "z = y.tanh(); y.zero_(); y = y + z",
    "z = y.relu(); y.neg_(); y = y * 2 + z",
    "y.reshape(2, 3, 2, 2)[..., 0] = 1",
    "y = y.half(); y += x; y = y.float()",
]


@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_write_and_its_gradient_are_pytorchs(statement):
    f, at, weights = written(statement), torch.tensor([1, 0]), X.cos()

    def with_gradient(x, at, weights):
        y = f(x, at)
        return y, snell.autograd.grad((y * weights).sum(), x)

    x = X.clone().requires_grad_()
    expected = f(x, at)
    expected = expected, *torch.autograd.grad((expected * weights).sum(), x)
    torch.testing.assert_close(jit(with_gradient)(X, at, weights), expected)


@pytest.mark.slow
def test_writes_compile(device):
    statement = "y[0, 1:] += x[1, 1:]; y[i][:, at] = 3; y[m] *= 2; y[m] = x.flatten()[:12]"
    agrees(written(statement), X, torch.tensor([1, 0]), device=device)


@pytest.mark.parametrize(
    ("statement", "error", "words"),
    [
        ("x[0] = 1", snell.GraphError, "clone"),
        ("x.reshape(-1).relu_()", snell.GraphError, "in place"),
        ("x[1:].detach().zero_()", snell.GraphError, "in place"),
        ("y.flatten()[0] = 1", snell.GraphError, r"through flatten\(\).*in place at <string>:3"),
        ("z = y.detach(); y[0] = 1; y = z", snell.GraphError, r"through detach\(\)"),
        ("y[:1].expand(2, 3, 4).add_(1)", snell.GraphError, "twice"),
        ("y[0] = x", snell.ShapeError, "can't be assigned"),
        ("y[0].add_(x)", snell.ShapeError, "can't be written"),
        ("y.long().mul_(0.5)", snell.DTypeError, "can't be written"),
        ("y[2] = 0", snell.OutOfRangeError, "out of range"),
        ("y[at + 1] = 0", snell.OutOfRangeError, "out of range"),
        ("y[m[0]] = 0", snell.ShapeError, "doesn't fit"),
        ("y[m] = x.flatten()[:5]", snell.CheckError, "must select 5 places"),
        ("y[m] = x[~m]", snell.CheckError, "mask differs"),
        ("y = y[m]", snell.DTypeError, "would depend on data"),
        ("y = y[m] @ y[m]", snell.DTypeError, "would depend on data"),
        ("y = y[m] + x[0, 0]", snell.DTypeError, "would depend on data"),
        ("y = y[x > 99].max()", snell.CheckError, "no elements"),
    ],
)
def test_what_cant_be_done_is_named(statement, error, words):
    with pytest.raises(error, match=words):
        jit(written(statement))(X, torch.tensor([1, 0]))


def test_a_tensor_from_outside_a_traced_function_is_not_written():
    table = snell.zeros(4)

    def batched(x):
        y = x * 1
        return snell.vmap(lambda row: y.add_(row))(x)

    for f in (lambda x: table.add_(x[0, 0]), batched):
        with pytest.raises(snell.GraphError, match="made outside it"):
            jit(f)(X)
    jitted = jit(lambda x: x + table)
    jitted(X)
    table[1] = 5
    torch.testing.assert_close(jitted(X), X + torch.tensor([0, 5, 0, 0]))


def test_a_captured_mask_is_followed():
    def f(x):
        y = x * 1
        y[:, mask] = 0
        return y, x[:, mask].cumsum(1)

    for array in (np.array, torch.tensor):
        jitted, mask = jit(f), array([True, False, True])
        for mask[1] in (False, True):
            torch.testing.assert_close(jitted(X), f(X))


def aliased(x):
    y = x * 2
    old, total = y, y.sum()
    before = total
    y += 1
    total += 1
    return old, before


ALIASED = jit(aliased)  # which all three libraries share


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
@pytest.mark.filterwarnings("ignore::snell.AliasWarning")
def test_an_augmented_assignment_means_what_it_does_for_the_callers_arrays(library):
    x = pytest.importorskip(library).asarray([1.0, 2.0])
    for found, expected in zip(ALIASED(x), aliased(x), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_graph_is_written_at_every_size_and_its_augmented_assignments_keep_the_old_value():
    graph = snell.Graph()
    x = graph.input("x", (graph.dim("s", max=9), 4))
    with warnings.catch_warnings(action="error"):
        y = x.clone()
        y[1:] += x[1:]
        y[2, ::2] = -1
        y[y > 4] *= 2
        low = y[:, :2]
        low *= 3
        graph.output("y", low + y[:, 2:])
    with pytest.warns(snell.AliasWarning, match=r"test_writes.py:\d+"):
        graph.output("old", y)
    program = graph.compile(device="reference")
    for size in (3, 6):
        y = X.reshape(6, 4)[:size].numpy().copy()
        found = program(x=y)
        y[1:] *= 2
        y[2, ::2] = -1
        y[y > 4] *= 2
        np.testing.assert_array_equal(found["old"], y)
        np.testing.assert_array_equal(found["y"], y[:, :2] * 3 + y[:, 2:])
    with pytest.raises(snell.ShapeError, match="out of range"):
        program(x=y[:2])


def test_a_loop_writes_its_own_tensors_and_keeps_those_that_it_was_given():
    def step(carry, x):
        carry = carry.clone()
        carry[0] += x[1]
        carry *= x
        return carry, None

    def f(x):
        first = x[0] * 1
        last = snell.scan(step, first, x)[0]
        first.zero_()
        last[1] = 0
        return last, snell.autograd.grad(last.sum(), x)

    x = X.clone().requires_grad_()
    last = step(step(x[0], x[0])[0], x[1])[0]
    last[1] = 0
    torch.testing.assert_close(jit(f)(X), (last, *torch.autograd.grad(last.sum(), x)))

    def in_a_branch(x):
        y = x * 1
        return snell.cond(x.sum() > 0, y.zero_, lambda: y)

    with pytest.raises(snell.GraphError, match="a loop or a branch can't change"):
        jit(in_a_branch)(X)
