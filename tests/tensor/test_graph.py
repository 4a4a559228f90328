import collections
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.compiling import normal

import snell


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (
            lambda g, x: x @ g.input("w", (512, 64)),
            snell.ShapeError,
            "matmul of (s, 576) and (512, 64): the inner sizes 576 and 512 differ",
        ),
        (lambda g, x: x + x[:, :5], snell.ShapeError, "the sizes 576 and 5 differ"),
        (lambda g, x: x + x[1:], snell.ShapeError, "the sizes s and s - 1 differ"),
        (lambda g, x: x.reshape(-1, 7), snell.ShapeError, "can't reshape"),
        (lambda g, x: x.sum(2), snell.ShapeError, "dim 2 is out of range"),
        (lambda g, x: x.permute(0, 0), snell.ShapeError, "twice"),
        (lambda g, x: x.expand(3, 576), snell.ShapeError, "can't expand"),
        (lambda g, x: x[:, :0].amax(1), snell.ShapeError, "no elements"),
        (lambda g, x: x[:, 576], snell.OutOfRangeError, "index 576 is out of range for size 576"),
        (lambda g, x: x[0, 0, 0], snell.ShapeError, "too many indices"),
        (lambda g, x: g.output("y", x[x > 0]), snell.DTypeError, "snell.where"),
        (lambda g, x: x[::-1], snell.ShapeError, "flip"),
        (lambda g, x: x @ x.T.half(), snell.DTypeError, "f32 and f16"),
        (lambda g, x: x & x, snell.DTypeError, "bitwise"),
        (lambda g, x: x + "1", snell.DTypeError, "not str"),
        (lambda g, x: x.to(np.float32), snell.DTypeError, "snell.f32"),
        (lambda g, x: snell.einsum("ij,jk->iz", x, x.T), snell.ShapeError, "einsum"),
        (lambda g, x: snell.cat([x, x.T]), snell.ShapeError, "can't join"),
        (lambda g, x: 1 if x.sum() > 0 else 0, snell.GraphError, "no value"),
        (lambda g, x: x + snell.Graph().input("y", (1,)), snell.GraphError, "different graphs"),
        (lambda g, x: g.input("x", (1,)), snell.GraphError, "already taken"),
        (lambda g, x: g.input("y", (-1,)), snell.ShapeError, "negative"),
        (lambda g, x: g.dim("t", max=0), snell.ShapeError, "min <= max"),
        (lambda g, x: g.update(x, x), snell.GraphError, "Graph.state"),
        (
            lambda g, x: g.update(g.state("c", np.zeros(3, np.float32)), x),
            snell.ShapeError,
            "state 'c' has shape",
        ),
    ],
)
def test_a_mistake_is_named_with_the_users_line(build, error, message):
    graph = snell.Graph()
    x = graph.input("x", (graph.dim("s", max=99), 576))
    line = f"\n  at {__file__}:"
    with pytest.raises(error, match=f"{re.escape(message)}.*{re.escape(line)}\\d+, in <lambda>$"):
        build(graph, x)


def test_a_graph_needs_something_to_compute_and_its_own_dims():
    graph = snell.Graph()
    with pytest.raises(snell.GraphError, match="nothing to compute"):
        graph.compile()
    graph.output("y", snell.arange(snell.Graph().dim("s", max=9)))
    with pytest.raises(snell.GraphError, match="dim s belongs to another graph"):
        graph.compile()


def test_wide_unsigned_integers_agree_with_numpy(device):
    for dtype in (np.uint16, np.uint32, np.uint64):
        x = np.resize(
            np.array([np.iinfo(dtype).max, 0, 77, np.iinfo(dtype).max // 2 + 9], dtype), 67
        )

        def f(x):
            return x * 3 + 1, x // 5, x % (x | 1), x >> 3, ~x, x < 100, x - x[::2][:1]

        for got, expected in zip(snell.jit(f, device=device)(x), f(x), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


def test_jit_returns_the_structure_that_the_function_did():
    pair = collections.namedtuple("pair", "low high")

    @snell.jit
    def f(x, *, more):
        return {"range": pair(x.amin(), x.amax()), "rest": [more[0] + x, x, None, 3]}

    result = f(np.arange(3), more=(np.ones(3, np.int64),))
    assert result["range"] == pair(0, 2)
    assert [x.tolist() for x in result["rest"][:2]] + result["rest"][2:] == [
        [1, 2, 3],
        [0, 1, 2],
        None,
        3,
    ]


def test_jit_traces_again_only_for_a_new_kind_of_call():
    traced = []

    @snell.jit
    def scale(x, by):
        traced.append(by)
        return 1 / (x * by)

    x = np.ones(2, np.float32)
    results = [scale(x, by) for by in (2, 2, 4, 0.0, -0.0)] + [scale(x[:1], 2)]
    assert [y[0] for y in results] == [0.5, 0.5, 0.25, np.inf, -np.inf, 0.5]
    assert len(traced) == 5


def test_jit_gives_new_arrays_of_the_callers_kind():
    same, x = snell.jit(lambda x: (x, x)), normal(4)
    a, b = same(x)
    assert not any(np.shares_memory(*pair) for pair in ((a, b), (a, x), (a, same(x)[0])))
    assert isinstance(same(torch.ones(4, requires_grad=True))[0], torch.Tensor)


def test_jitted_functions_nest_and_close_over_arrays():
    weight, double = normal(3, 3), snell.jit(lambda x: x * 2)
    np.testing.assert_allclose(
        snell.jit(lambda x: weight @ double(x))(normal(3)), weight @ (normal(3) * 2), rtol=1e-5
    )


def test_importing_snell_loads_no_framework():
    heavy = {"torch", "jax", "huggingface_hub", "tokenizers", "rich"}
    script = f"import snell, sys; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
