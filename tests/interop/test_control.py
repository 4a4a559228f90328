"""PyTorch's `cond`, `while_loop`, `scan` and `map` are compiled whole, and give what eager does."""

import pytest
import torch
from support.cases.loops import PYTHON
from support.compiled_torch import Calling, compiled, exported
from torch._higher_order_ops.map import map as torch_map
from torch._higher_order_ops.scan import scan
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import snell

W = torch.linspace(-1, 1, 9).reshape(3, 3)


def branch(x):
    return torch.cond(x.sum() > 0, lambda x: (x @ W).sin(), lambda x: x * 2 + 1, (x,))


def branch_with_a_constant(x):
    return torch.cond(x.sum() > 0, lambda: x * torch.tensor([1.0, 2.0, 3.0]), lambda: -x)


def branch_on_a_size(x):
    return torch.cond(x.shape[0] > 4, lambda x: x.sin(), lambda x: x.cos(), (x,))


def scanned(x):
    def step(h, x):
        h = (h @ w + x).sin()
        return h.clone(), h * x

    w = x[:3] / 2
    return scan(step, torch.zeros(3), x, reverse=True)


def mapped(x):
    return torch_map(lambda row, w: (row @ w).relu(), x, W)


def nested(x):
    def step(h, x):
        h = torch.cond(x[0] > 0, lambda: h + x, lambda: h * h.sigmoid())
        return h, h.sum()

    return scan(step, torch.ones(3), x)


def doubling(x):
    start = torch.zeros((), dtype=torch.int64), x.abs() + 1
    return torch.while_loop(lambda _, x: x.sum() < 1000, lambda n, x: (n + 1, x * 2), start)


def counting(x):
    def body(n, total):
        torch._check(n >= 0)
        torch._check(n < 4)
        return n + 1, total * 2 + x[n] * n

    return torch.while_loop(lambda n, _: n < 4, body, (0, torch.zeros(3)))[1]


DIFFERENTIABLE = [branch, scanned, mapped, nested]
EVERY = [*DIFFERENTIABLE, branch_on_a_size, doubling, counting]


def _examples():
    x = torch.linspace(-1, 2, 18).reshape(6, 3).cos()
    return x, -x, x[:4] * 2


@pytest.mark.slow
@pytest.mark.parametrize("f", [*EVERY, branch_with_a_constant])
@torch.no_grad()
def test_the_back_end(f):
    ours, examples = compiled(f, dynamic=True), _examples()
    for x, got in zip(examples, [ours(x) for x in examples], strict=True):
        assert_close(got, f(x))


@pytest.mark.slow
@pytest.mark.parametrize("f", DIFFERENTIABLE)
def test_gradients(f):
    def observed(f, x):
        loss = sum(y.sin().sum() for y in tree_leaves(f(x.requires_grad_())))
        return loss, torch.autograd.grad(loss, x)

    ours = compiled(f)
    for x in _examples()[:2]:
        assert_close(observed(ours, x), observed(f, x))


@pytest.mark.slow
@pytest.mark.parametrize("f", EVERY)
def test_from_torch(f):
    rows = {0: torch.export.Dim("rows", min=4, max=50)}
    ours = exported(f, _examples()[0], dynamic_shapes=(rows,))
    for x in _examples():
        assert_close(ours(x), tree_leaves(f(x)))


@pytest.mark.slow
@torch.no_grad()
def test_each_step_draws_its_own_numbers():
    def noisy(x):
        return scan(lambda h, x: (h + 1, torch.rand_like(x)), torch.zeros(()), x)[1]

    assert len(compiled(noisy)(torch.ones(50, 4)).unique()) == 200


@pytest.mark.slow
@torch.no_grad()
def test_a_body_with_an_operator_that_snell_lacks_falls_back_whole():
    @torch.library.custom_op("control_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)

    def f(x):
        return torch.cond(x.sum() > 0, lambda: twice(x), lambda: x + 1).sin()

    with pytest.warns(snell.FallbackWarning, match="twice"):
        assert_close(compiled(f, fallback=True)(torch.ones(2)), torch.full([2], 2.0).sin())
    with pytest.raises(snell.UnsupportedError, match="twice"):
        snell.from_torch(Calling(f), torch.ones(2))


@pytest.mark.slow
def test_a_jitted_function_with_a_loop_is_inlined_with_its_gradient():
    def loss(lib, x):
        return lib.scan(lambda h, x: ((h * x).sin(), h), x[0], x)[1].sum()

    block, x = snell.jit(lambda x: loss(snell, x), device="reference"), _examples()[0]
    got, expected = compiled(lambda x: block(x * 2))(x.requires_grad_()), loss(PYTHON, x * 2)
    assert_close(*((y, torch.autograd.grad(y, x)) for y in (got, expected)))
