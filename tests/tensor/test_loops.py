"""`scan`, `while_loop` and `cond` give what Python's own loops and branches give."""

import numpy as np
import pytest
import torch
from support.loop_cases import CASES, PYTHON
from torch.utils import _pytree as pytree

import snell
from snell.autograd import grad

QUICK_ON_CPU = "carries that change places", "while in a scan"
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
@pytest.mark.parametrize("name", CASES)
def test_values_on_every_device(name, device):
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
