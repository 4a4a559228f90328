"""First and second derivatives are PyTorch's, also far out, where a function has flattened."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import snell
from snell.autograd import grad

FAR = np.array([1e-3, 0.7, 5, 15, 19.5, 30, 44, 87, 88.5, 104, 200, 709, 1e4, 1e8])
PLAIN = "sigmoid silu tanh softplus logsigmoid gelu mish elu softsign tanhshrink"


def beside_one(lib, x):
    return lib.stack([x.detach() * 0 + 1, x], -1)


def labels(x):
    return x.detach() * 0 + 0.25


FUNCTIONS = {
    **{name: lambda _, on, x, name=name: getattr(on, name)(x) for name in PLAIN.split()},
    "atan": lambda _, on, x: x.atan(),
    "gelu by tanh": lambda _, on, x: on.gelu(x, approximate="tanh"),
    "glu": lambda lib, on, x: on.glu(beside_one(lib, x)),
    "softmax": lambda lib, _, x: beside_one(lib, x).softmax(-1)[:, 1],
    "logsumexp": lambda lib, _, x: beside_one(lib, x).logsumexp(-1),
    "logits": lambda _, on, x: on.binary_cross_entropy_with_logits(x, labels(x), reduction="none"),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_two_derivatives_match_far_out(name, dtype):
    function, x = FUNCTIONS[name], np.concatenate([-FAR, FAR]).astype(dtype) / 200

    def ours(x):
        first = grad(function(snell, snell.Tensor, x * 200).sum(), x)
        return first, grad(first.sum(), x)

    leaf = torch.tensor(x, requires_grad=True)
    (first,) = torch.autograd.grad(
        function(torch, functional, leaf * 200).sum(), leaf, create_graph=True
    )
    (second,) = torch.autograd.grad(first.sum(), leaf)
    second = second.nan_to_num()  # PyTorch's own overflows, where mish is a straight line
    got = snell.jit(ours, device="reference")(x)
    np.testing.assert_allclose(got[0] / 200, first.detach() / 200, rtol=1e-3, atol=2e-5)
    np.testing.assert_allclose(got[1] / 200**2, second / 200**2, rtol=1e-3, atol=2e-5)


def test_a_probability_that_has_rounded_to_one_gives_no_huge_gradient():
    x = np.float32([12, 15, 19.5, 21, 30])

    def loss(on, x):
        return on.binary_cross_entropy(x.sigmoid(), labels(x), reduction="sum")

    got = snell.jit(lambda x: grad(loss(snell.Tensor, x), x))(x)
    np.testing.assert_allclose(
        got, torch.func.grad(lambda x: loss(functional, x))(torch.tensor(x)), 1e-4
    )


@pytest.mark.parametrize("name", ["i0e", "i1e", "erfcx"])
def test_a_branch_that_overflows_unchosen_spoils_no_second_derivative(name):
    x = np.array([0, 0.5, 15, 30])

    def second(x):
        return grad(grad(getattr(x, name)().sum(), x).sum(), x)

    first = torch.func.grad(lambda x: getattr(torch.special, name)(x).sum())
    expected = torch.func.grad(lambda x: first(x).sum())(torch.tensor(x))
    np.testing.assert_allclose(snell.jit(second, device="reference")(x), expected, atol=1e-8)
