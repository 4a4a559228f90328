"""In training, each draw is its own, and the backward pass sees the forward pass's numbers."""

import pytest
import torch
from support.compiled_torch import compiled
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

DRAWS = {
    "randn_like": torch.randn_like,
    "uniform_": lambda x: torch.empty_like(x).uniform_(),
    "normal_": lambda x: torch.empty_like(x).normal_(),
    "exponential_": lambda x: torch.empty_like(x).exponential_(),
    "randint_like": lambda x: torch.randint_like(x, 1000),
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "dropout": functional.dropout,
    "channel dropout": lambda x: functional.dropout1d(x[:, None])[:, 0],
    "attention": lambda x: functional.scaled_dot_product_attention(
        *[x.view(1, 1, -1, 1)] * 3, dropout_p=0.5
    ).flatten(),
}
FALL_BACK = {
    "poisson": torch.poisson,
    "dirichlet": torch._sample_dirichlet,
    "rrelu": lambda x: functional.rrelu(-x, training=True),
}
falling_back = pytest.mark.filterwarnings("ignore::snell.FallbackWarning")


def products(x):
    """Each is linear in its row, whose gradient it therefore is where the row is 1."""
    ones = torch.ones(x.shape[-1])
    draws = (draw for draw in (DRAWS | FALL_BACK).values() for _ in range(2))
    return torch.stack([row * draw(ones) for row, draw in zip(x, draws, strict=True)])


@falling_back
@pytest.mark.parametrize(
    ("budget", "is_checkpointed"),
    [
        (0.0, False),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in [(1.0, False), (1.0, True), (0.3, False)]
        ),
    ],
)
def test_draws_are_independent_and_have_their_own_gradients(budget, is_checkpointed):
    f = (lambda x: checkpoint(products, x, use_reentrant=False)) if is_checkpointed else products
    fast, names = compiled(f, fallback=True), list(DRAWS | FALL_BACK)
    x = torch.ones(2 * len(names), 64, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        results = []
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            results.append(fast(x))
        first, again, other = results
        assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert first.equal(again)
    for name, (a, b), (c, _) in zip(names, first.split(2), other.split(2), strict=True):
        assert not a.equal(b) and not a.equal(c), name


def test_checkpointed_dropout_is_compiled_and_saves_no_mask():
    def block(x):
        return functional.dropout(x * 2, 0.25)

    x, saved = torch.ones(500, requires_grad=True), []
    fast = compiled(lambda x: checkpoint(block, x, use_reentrant=False), dynamic=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        y = fast(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert [z.dtype for z in saved if z.data_ptr() != x.data_ptr()] == [torch.int64]  # the seed
    assert 0.15 < y.eq(0).float().mean() < 0.35
