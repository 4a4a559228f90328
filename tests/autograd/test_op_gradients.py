"""Every case in the table of operations has PyTorch's gradients, output by output."""

import numpy as np
import pytest
import support.cases.functions
import support.cases.layers  # noqa: F401
import torch
from support.cases.ops import CASES
from support.devices import CUDA

import snell
from snell.runtime import arrays
from snell.tensor.traces import flatten

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
WRONG_IN_PYTORCH = {
    ("parts and choices", 2),  # ldexp takes its power of two in integers
    ("scatter", 0),  # it fails if there are more values than indices
    ("no false identities", 2),  # x / x leaves a rounding error of 1 / x
}
# Later releases of PyTorch take another subgradient at these ties. snell keeps that of 2.13.
TIES = {
    ("NaN wins", 4): lambda x, y: (x == -1) | (x == 2),
    ("parts and choices", 6): lambda x, y, n: x == y,
    ("parts and choices", 7): lambda x, y, n: x == y,
}
COMPILED_IN_CI = [
    *("softmax float32", "matmul float32", "activations bfloat16", "sigmoid float32"),
    *("convolutions", "max pooling", "indexing", "stacked reshapes"),
]


def _tensors(case):
    return [arrays.like(np.array(x), torch.empty(0)) for x in case.arguments]


def _gradient(output, x, cotangent):
    try:
        return torch.autograd.grad(output, x, cotangent, True, materialize_grads=True)[0]
    except RuntimeError as error:
        assert "not implemented" in str(error)


def _expected(name):
    """For each output and argument: a cotangent, the gradient, and where that is well defined."""
    case, found = CASES[name], {}
    given = _tensors(case)
    floats = [n for n, x in enumerate(given) if x.is_floating_point()]
    wide = [x.double() if x.is_floating_point() else x for x in given]
    outputs = flatten(case.function(torch, *given))[1]
    for n in floats:
        wide[n].requires_grad_()
    for k, (own, exact) in enumerate(
        zip(outputs, flatten(case.function(torch, *wide))[1], strict=True)
    ):
        if not exact.requires_grad or (name, k) in WRONG_IN_PYTORCH:
            continue
        cotangent = (torch.rand(own.shape, generator=torch.manual_seed(k)) + 0.5).to(own.dtype)
        for n in floats:
            if (gradient := _gradient(exact, wide[n], cotangent.to(exact.dtype))) is not None:
                defined = (gradient * 4).to(given[n].dtype).isfinite()
                for x in (
                    x for x in (own, *(given[m] for m in floats)) if x.shape == defined.shape
                ):
                    defined &= x.isfinite() & ((x == 0) | (x.abs() >= torch.finfo(x.dtype).tiny))
                if (name, k) in TIES and torch.__version__ >= "2.14":
                    defined &= ~TIES[name, k](*given)
                found[k, n] = cotangent, gradient, defined
    return found


def _check(name, device):
    if not (expected := _expected(name)):
        pytest.skip("PyTorch has no derivative for it")

    def gradients(cotangents, *xs):
        outputs = flatten(CASES[name].function(snell, *xs))[1]
        return {
            (k, n): snell.autograd.vjp(outputs[k], xs[n], x) for (k, n), x in cotangents.items()
        }

    cotangents = {key: x for key, (x, _, _) in expected.items()}
    got = snell.jit(gradients, device=device)(cotangents, *_tensors(CASES[name]))
    for key, (cotangent, gradient, defined) in expected.items():
        tolerance = max(TOLERANCES[x.dtype] for x in (cotangent, got[key]))
        torch.testing.assert_close(
            got[key].double()[defined],
            gradient[defined],
            rtol=tolerance,
            atol=tolerance / 10 if tolerance < 1e-3 else tolerance,
            msg=lambda text, key=key: f"output {key[0]}, argument {key[1]}: {text}",
        )


# A cast of floats to their bits means something else in the oracle's f64.
DIFFERENTIABLE = [
    name
    for name, case in CASES.items()
    if any(x.is_floating_point() for x in _tensors(case)) and name != "bit casts"
]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_agree_with_pytorch(name):
    _check(name, "reference")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=() if x in COMPILED_IN_CI else pytest.mark.slow)
        for x in DIFFERENTIABLE
    ],
)
def test_compiled_gradients_agree_with_pytorch(name):
    _check(name, "cpu")


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("name", COMPILED_IN_CI)
def test_gradients_on_a_gpu_agree_with_pytorch(name):
    _check(name, CUDA)
