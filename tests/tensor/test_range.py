"""Statistics keep PyTorch's range, and a quotient by a zero norm keeps its NaN."""

import numpy as np
import pytest
import torch
from support.compiling import normal

import snell


def test_a_deviation_and_a_variance_keep_their_range(device):
    sizes = np.float32([1e-30, 1e-25, 1, 5e18, 1e20, 5e37])[:, None]
    x = (normal(6, 64) + 2) * sizes
    got = snell.jit(lambda x: (x.std(-1), x.var(-1)), device=device)(x)
    np.testing.assert_allclose(np.asarray(got[0]), torch.tensor(x).std(-1), rtol=1e-5)
    np.testing.assert_allclose(np.asarray(got[1]), torch.tensor(x).var(-1), rtol=1e-5)


DIVISORS = {
    "a norm": lambda x: x.norm(2, -1, True),
    "a sum of magnitudes": lambda x: x.abs().sum(-1, True),
    "a sum that underflows": lambda x: (x - 200).exp().sum(-1, True),
}


@pytest.mark.parametrize("name", DIVISORS)
def test_a_sum_over_a_zero_divisor_is_nan_unless_its_terms_agree_in_sign(name):
    def sums(x, y):
        return (y / DIVISORS[name](x)).sum(-1), (y * DIVISORS[name](x).reciprocal()).sum(-1)

    x, y = np.zeros((200, 300), np.float32), normal(200, 300)
    y[:2] = abs(y[:2])
    for got, expected in zip(snell.jit(sums)(x, y), sums(*map(torch.tensor, (x, y))), strict=True):
        np.testing.assert_array_equal(got, expected)
