"""The functions and methods that have PyTorch's names. Each line is run by both libraries."""

import functools
import inspect
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import snell
from snell.tensor.namespace import methods

jit = functools.partial(snell.jit, device="reference")
X = (torch.arange(24.0).reshape(2, 3, 4) * 1.7).sin() * 3
# PyTorch's names, with those of its layers and losses
TORCH = types.SimpleNamespace(**{**vars(torch), **vars(torch.nn.functional)})
LINES = """
    t.exp(x) + t.sum(x, axis=1, keepdims=True) + t.softmax(x, dim=0) + t.abs(input=x)
    t.pow(2, x) + t.sub(1, x) + t.div(3, x) + t.add(x, m, alpha=2) + x.sub(m, alpha=0.5)
    t.max(x, 1).indices + t.min(x, axis=1)[0] + t.max(x)
    t.zeros_like(x), t.ones_like(i), t.full_like(x, 2.5), t.zeros_like(x, dtype=t.int16)
    t.tensor([[1, 2.5]]), t.tensor([1, 2]), t.tensor(True), t.tensor([]), t.tensor(np.ones(2))
    t.tensor([0.1], dtype=t.float64), t.tensor([v[0], v[2]]), t.as_tensor(v, dtype=t.half)
    t.eye(3), t.eye(2, 4, dtype=t.long), t.zeros(2, 3, device=x.device), t.ones(size=(2,))
    t.linspace(-1, 2, 7), t.linspace(0, 1, 1), t.linspace(0, 1, 0), t.logspace(0, 2, 3)
    t.arange(0, 1, 0.3), t.arange(3.0), t.arange(5, 0, -1.5, dtype=t.double), t.arange(end=3)
    x.new_zeros(2, 3), i.new_ones((2,)), x.new_full((1,), 7), x.new_tensor([1, 2])
    t.dot(v, v), t.mv(m, v), t.inner(x, m), t.inner(v[0], v), t.vdot(v, v), t.outer(v, v)
    t.tensordot(x, m), t.tensordot(x, x, ([0, 2], [0, 2])), t.tensordot(v, m, 0)
    t.kron(m, x), t.kron(v, i), t.cross(m, m.flip(1), dim=0), t.cdist(x, m[None], 1.0)
    t.matrix_power(m[:, :3], 5), t.matrix_power(x[..., :3], 0), t.trace(m), t.trace(i[None])
    t.addmm(v, m.T, m, beta=2, alpha=3), t.addmv(v / 0, m.T, m[:, 0], beta=0), t.addr(v, v, v)
    t.baddbmm(v, x.mT, x), t.addbmm(v, x.mT, x), t.addcmul(x, m, v, value=2), t.addcdiv(x, m, v)
    t.diag(v), t.diag(v, -2), t.diag(m, 1), t.diag_embed(m, 1, 2, 0), t.diagflat(m[:1, :2])
    t.one_hot(i, 4), t.embedding(i, m), t.linear(x, m, m[:, 0]), t.take(x, i - 1)
    t.take_along_dim(x, i.reshape(1, 3, 1), 2), t.take_along_dim(x, i), t.isin(i, i[:1] * 0)
    t.meshgrid(v, v[:2], indexing="ij"), t.meshgrid([v, v[:2], v[:3]], indexing="xy")
    t.hstack([v, v]), t.hstack([m, m]), t.vstack([v, m]), t.dstack([m, m]), t.concat([v, v])
    t.column_stack([v, m.T]), t.block_diag(m, v, v[0]), t.cartesian_prod(v, v[:2])
    t.atleast_1d(v[0]), t.atleast_2d(v, m), t.atleast_3d(v), t.broadcast_tensors(x, v)
    t.tile(m, (2,)), x.tile(2, 1, 1, 2), t.rot90(x, 3, (1, 2)), t.fliplr(m), t.flipud(m)
    t.tensor_split(v, 3), t.tensor_split(x, [1, 9], -1), t.hsplit(m, 2), t.vsplit(m, [1])
    t.movedim(x, (0, 1), (2, 0)), t.swapaxes(x, 0, 2), t.ravel(x), t.broadcast_to(v, (2, 4))
    t.diff(x, 2), t.diff(x > 0, dim=1), t.diff(v, prepend=v[:1]), t.repeat_interleave(m, 2)
    t.nansum(x.log(), 1), t.nanmean(x.log(), (0, 2)), t.count_nonzero(x.relu(), 0)
    tuple(t.aminmax(x, dim=1)), t.std_mean(x, 1), t.var_mean(x, correction=0), t.dist(x, m, 3)
    t.round(x, decimals=1), t.clip(x, max=1), t.deg2rad(x), t.float_power(i, 2), t.sgn(x), +x
    t.logical_xor(i, i - 1), t.bitwise_not(i), t.bitwise_xor(i, 3), t.greater(x, m)
    x.sum_to_size(3, 1), x.to(i), x.to("cpu", t.half), x.to(dtype=float), x.type(t.int), x.short()
    t.einsum("ij,j", [m, v]), t.polygamma(1, v.abs()), t.relu(x * 1, inplace=True)
    t.exp(v, out=v * 0), x * t.pi + t.finfo(t.bfloat16).eps + t.iinfo(t.int8).min
    t.scaled_dot_product_attention(x, x.flip(1), x, is_causal=True, scale=0.3)
    t.scaled_dot_product_attention(x, x, x, m[:, :3] > 1), t.scaled_dot_product_attention(x, x, x)
    t.scaled_dot_product_attention(x, x[:1], x[1:], m[:, :3], enable_gqa=True)
""".strip().split("\n    ")


@pytest.mark.parametrize("line", LINES)
def test_a_line_gives_what_it_does_in_pytorch(line):
    arguments = X, X[1], X[0, 1], torch.tensor([2, 0, 1])
    ours, theirs = (
        eval(f"lambda x, m, v, i: ({line})", {"t": t, "np": np}) for t in (snell, TORCH)
    )
    torch.testing.assert_close(jit(ours)(*arguments), theirs(*arguments), equal_nan=True)


def test_each_method_that_pytorch_has_as_a_function_is_one():
    own = {x for x in dir(snell.Tensor) if inspect.isfunction(getattr(snell.Tensor, x))}
    both = {
        x for x in own if inspect.isbuiltin(getattr(torch, x, None)) and "_" not in x[0] + x[-1]
    }
    assert both - set(dir(snell)) == set()
    assert {
        x for x, f in vars(methods).items() if x.islower() and x[0] != "_" and f.__name__ != x
    } == set()


def test_a_star_import_hides_no_more_of_pythons_names_and_tensor_is_still_a_package():
    code = """if True:
        import sys
        from snell import *
        import snell.tensor.graph as graph
        from snell.tensor import Tensor
        import snell
        assert (sum([1]), max(1, 2), float("1")) == (1, 2, 1.0) and graph.Graph is snell.Graph
        assert snell.exp(snell.tensor([0, 0.0])).tolist() == [1, 1]
        assert snell.zeros(1).device == "cpu" and "torch" not in sys.modules
        assert not hasattr(snell.zeros(1), "quantile")
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_tensor_of_constants_has_values():
    y = snell.eye(2) * snell.tensor([2, 3])
    y[0, 1] = 7
    assert y.tolist() == np.asarray(y).tolist() == [[2, 7], [0, 3]]
    assert (y.sum().item(), float(y[0, 0]), int(y[1, 1]), bool(y[1, 0])) == (12, 2, 3, False)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("snell.sofmax", "did you mean softmax"),
        ("x.unsqeeze", "did you mean unsqueeze"),
        ("x.nonzero", "shape would depend on data"),
        ("snell.unique", "shape would depend on data"),
        ("x.backward", "snell.autograd.grad"),
        ("x.astype", r"to\(dtype\)"),
        ("x.unsqueeze_", "without the underscore"),
        ("snell.manual_seed", "seed="),
        ("snell.pixel_shuffle", "import torch"),
    ],
)
def test_what_is_missing_is_named_with_what_to_do(line, words):
    owner, name = line.split(".")
    owner = snell if owner == "snell" else snell.zeros(1)
    assert not hasattr(owner, name)
    with pytest.raises(snell.MissingError, match=f"has no '{name}'.*{words}"):
        getattr(owner, name)


@pytest.mark.parametrize(
    ("f", "error", "words"),
    [
        (lambda x: x.sum().item(), snell.GraphError, "no value"),
        (lambda x: float(x.sum()), snell.GraphError, "no value"),
        (lambda x: np.asarray(x), snell.GraphError, "NumPy can't"),
        (lambda x: snell.one_hot(x.long()), snell.ShapeError, "num_classes"),
        (lambda x: snell.one_hot(x.long(), 3), snell.CheckError, "a class is negative"),
        (lambda x: snell.dot(x, x), snell.ShapeError, "use matmul"),
        (lambda x: snell.tensor([[1], [2, 3]]), snell.ShapeError, "equal lengths"),
        (lambda x: x.to("float16"), snell.DTypeError, "a dtype is"),
        (lambda x: x.std(False), snell.ShapeError, "dim False"),
    ],
)
def test_a_mistake_is_named(f, error, words):
    with pytest.raises(error, match=words):
        jit(f)(X)


def test_the_new_functions_take_dims():
    def f(t, x):
        size = x.shape[0]
        square = t.diag(x) + t.eye(size) * t.linspace(0, 1, size) + t.ones_like(x)
        return t.kron(square, x).sum(axis=1) + t.trace(square) + t.diff(x).sum()

    graph = snell.Graph()
    graph.output("y", f(snell, graph.input("x", (graph.dim("s", max=9),))))
    program = graph.compile(device="reference")
    for x in (X[0, 0], X[0, 0, :1]):
        np.testing.assert_allclose(program(x=x)["y"], f(torch, x), rtol=1e-5)
