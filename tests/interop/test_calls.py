"""Functions that were written for PyTorch, under `snell.jit`. The oracle is the function itself."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import snell
from snell.driver import building

jit = functools.partial(snell.jit, device="reference")
X = (torch.arange(24.0).reshape(2, 3, 4) * 1.7 + 0.3).sin() * 3
W = torch.arange(12.0).reshape(3, 4).cos()


def function(body):
    names = {"torch": torch, "F": F, "W": W, "snell": snell}
    exec(f"def f(x):\n {body}", names)
    return names["f"]


BODIES = """
    return torch.exp(x) + torch.where(x > 0, x, 0.5) + torch.cat([x[:1], W[None]]) + x.mT.mT
    return W @ x.mT, W * x, W - x, W / x, W.abs() ** x, W < x, W[(x[0, 0] > 0).long()]
    return torch.max(x, 1).values, torch.std(x, False), torch.norm(x), torch.einsum("abc,bc", x, W)
    return F.softmax(x, dim=-1), F.gelu(x), F.layer_norm(x, (4,), W[0], W[1]), F.linear(x, W)
    return F.scaled_dot_product_attention(x[None], x[None], x[None].cos(), is_causal=True)
    return F.cross_entropy(x[0], (x[1, :, 0] > 0).long(), label_smoothing=0.1), F.pad(x, (1, 2))
    return F.embedding((x > 0).long(), x[0], padding_idx=1), F.one_hot((x > 0).long(), 3)
    return x.to(torch.float64), x.sum(dtype=torch.double), W.to(x.dtype) * x, W.double().to(x) * x
    return x * (x.dtype == torch.float32) * (x.long().dtype in (torch.long,)) * torch.is_tensor(x)
    return x.masked_fill(x < 0, torch.finfo(x.dtype).min).softmax(0) * isinstance(x, torch.Tensor)
    return x + torch.ones(4, device=x.device, dtype=x.dtype) + torch.zeros_like(x)
    return x.renorm(2, 0, 1.0), x.index_add(0, torch.tensor([1, 1]), x, alpha=2)
    return torch.special.expit(x), torch.linalg.vector_norm(x, dim=1), torch.ops.aten.neg(x)
    return torch.tensor([*x.detach()[0, 0]]), torch.as_tensor(x) * torch.result_type(x, 1).itemsize
    y = x * 1; torch.neg_(y[1, 1]); F.leaky_relu(y[0], 0.3, inplace=True); return y
    y = x * 1; torch.transpose(y, 0, 2)[1].mul_(2); torch.narrow(y, 2, 2, 2).zero_(); return y
    y = x * 1; z = F.dropout(y, 0.5, False); z += 1; return y
    y = torch.zeros(2, 3, 4); y[0] = x[1]; y[1][2] = x[0, 0]; y[:, 1:] += x[:, :2]; return y
    y = W * 2; row = y.T[1]; y.view(-1)[:4] = x[0, 0]; y[2] = 5; return row * 1, y.sum(), y
    y = torch.ones(3, 4); z = y; y += x[0]; y[y > 1] = 0; return z.masked_fill(x[1] > 0, 2)
    y = torch.zeros(3, 4).index_add_(0, (x[0, :, 0] > 0).long(), x[1]); return y
    y = torch.zeros(3, 4).type_as(x); y[1] = x[0, 0]; return y
    y = x * x\\n with torch.no_grad(): z = y.sin(); y[0] *= 2\\n return y * z + torch.detach(y)
    return torch.exp(x[x > 0]).sum()
""".strip().split("\n    ")


@pytest.mark.parametrize("body", BODIES)
def test_a_function_and_its_gradient_are_as_in_pytorch(body):
    f, results = function(body.replace("\\n", "\n")), []
    for run in (jit(f), f):
        x = X.clone().requires_grad_()
        outputs = found if isinstance(found := run(x), tuple) else (found,)
        loss = sum(y.sin().sum() for y in outputs if y.is_floating_point())
        results.append((outputs, torch.autograd.grad(loss, x)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_module_follows_its_parameters_and_gives_them_gradients(monkeypatch):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Conv1d(3, 3, 3, padding=1), nn.BatchNorm1d(3).eval(), encoder)
    model.append(nn.ReLU(inplace=True))
    jitted, builds, build = jit(model), [], building.build
    monkeypatch.setattr(building, "build", lambda *args: builds.append(1) or build(*args))
    for _ in range(2):
        outputs = jitted(X), model(X)
        torch.testing.assert_close(*outputs)
        gradients = [torch.autograd.grad(y.sin().sum(), [*model.parameters()]) for y in outputs]
        torch.testing.assert_close(*gradients)
        for parameter in model.parameters():
            parameter.data += 0.1
    assert len(builds) == 2


def test_random_numbers_are_new_for_each_call_and_use_and_follow_pytorchs_seed():
    traces = []

    @jit
    def f(x):
        traces.append(1)
        return F.dropout(x, 0.25), F.dropout(x, 0.25), torch.randn_like(x)

    x = torch.ones(4000, requires_grad=True)
    torch.manual_seed(1)
    first, second, noise = f(x)
    assert not torch.equal(first, second)
    assert not torch.equal(first, f(x)[0])
    assert abs(first.eq(0).float().mean() - 0.25) < 0.03
    assert abs(noise.std() - 1) < 0.05
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(1)
    assert torch.equal(first, f(x)[0])
    assert len(traces) == 1


def test_each_trip_of_a_loop_draws_its_own_numbers():
    rows = jit(lambda x: snell.scan(lambda c, y: (c, F.dropout(y)), 0, x)[1])(torch.ones(2, 99))
    assert not torch.equal(*rows)


def test_a_trace_without_gradients_is_not_used_for_a_call_with_them():
    f = function("with torch.no_grad(): y = x * 2\n return x * y")
    jitted, x = jit(f), X.clone().requires_grad_()
    with torch.no_grad():
        jitted(x)
    torch.testing.assert_close(torch.autograd.grad(jitted(x).sum(), x)[0], X * 2)


class Rounding(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.round())
    backward = staticmethod(lambda _, grad: grad)


class Cached:
    table = None

    def __call__(self, x):
        self.table = torch.zeros(4)
        self.table[:2] = x[0, 0, :2]
        return x


@pytest.mark.parametrize(
    ("f", "error", "words"),
    [
        ("return torch.nonzero(x)", snell.UnsupportedError, "nonzero would take a shape"),
        ("return torch.where(x > 0)", snell.UnsupportedError, "where would take a shape"),
        ("return torch.equal(x, x + 1)", snell.UnsupportedError, "Python number"),
        ("return torch.poisson(x)", snell.UnsupportedError, r"poisson.*\n  at <string>:2, in f"),
        ("return F.linear(x, W.T)", snell.ShapeError, r"linear refuses(.|\n)*at <string>:2"),
        ("return torch.cat([x, W])", snell.ShapeError, r"can't join.*\n  at <string>:2"),
        ("return F.one_hot(x.long(), 3)", snell.CheckError, "non-negative"),
        ("return F.relu(x, inplace=True)", snell.GraphError, "in place"),
        ("W[0] = x[0, 0]", snell.GraphError, "captured array W in place"),
        ("W.narrow(0, 0, 1).add_(x[0, 0])", snell.GraphError, "isn't its own"),
        ("return F.batch_norm(x, W[:, 0], W[:, 1], training=True)", snell.GraphError, "in place"),
        ("return snell.vmap(F.dropout)(x)", snell.UnsupportedError, "would never change"),
        ("with torch.autocast('cpu'): return x @ W.T", snell.UnsupportedError, "autocast"),
        (lambda x: Rounding.apply(x), snell.UnsupportedError, "autograd.Function"),
        (nn.BatchNorm1d(3), snell.GraphError, "in place"),
        (Cached(), snell.GraphError, "writes traced values to .*table"),
    ],
)
def test_what_would_differ_from_pytorch_is_refused(f, error, words):
    before = W.clone()
    with pytest.raises(error, match=words):
        jit(function(f) if isinstance(f, str) else f)(X)
    assert torch.equal(W, before)


def test_pytorchs_functions_take_the_tensors_of_a_graph_with_dims():
    def f(x):
        y = F.layer_norm(F.linear(x, W), (3,)).to(torch.float64)
        return torch.cat([F.log_softmax(y, 0), F.pad(y, (0, 0, 1, 0))])

    graph = snell.Graph()
    x = graph.input("x", (graph.dim("s", max=99), 4), torch.float32)
    assert x.dtype == torch.float32 != x.half().dtype
    graph.output("y", f(x))
    program = graph.compile(device="reference")
    for x in (X[0], X[0, :1], X.reshape(6, 4)):
        np.testing.assert_allclose(program(x=x)["y"], f(x), atol=1e-5)
