"""What eager refuses by its value, a compiled function and an exported module refuse too."""

import warnings

import pytest
import torch
from support.compiled_torch import compiled, exported, stating
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import snell


def asserting(x):
    torch._assert_async((x > 0).all(), "x must be positive")
    return x * 2


def asserting_without_a_message(x):
    torch._assert_async(x.min())
    return x * 2


def checking(x):
    torch._check(x.sum().item() + 1 > 2)
    return x * 2


def checking_a_bool(x):
    torch._check_tensor_all(x > 0)
    return x * 2


def half(*shape):
    return torch.full(shape, 0.5)


CASES = {  # a function, good and bad values, and the message
    "assertion": (asserting, [1.0, 2], [-1.0, 2], "x must be positive"),
    "bare assertion": (asserting_without_a_message, [1.0, 2], [0.0, 2], "assertion"),
    "number": (checking, [1, 1], [1, 0], "assertion failed"),
    "bool": (checking_a_bool, [1, 1], [1, 0], ""),
    "label": (
        lambda y: functional.binary_cross_entropy(half(2), y),
        [1.0, 0],
        [255.0, 0],
        "target",
    ),
    "chance": (lambda p: functional.binary_cross_entropy(p, half(2)), [1.0, 0], [1.5, 0], "input"),
    "class past the last": (lambda i: functional.one_hot(i, 3), [0, 2], [0, 3], "smaller than"),
    "negative class": (lambda i: functional.one_hot(i, 3), [0, 2], [0, -1], "non-negative"),
    "repeats": (
        lambda n: torch.arange(3).repeat_interleave(n, output_size=3),
        [1, 0, 2],
        [2, -1, 2],
        "negative",
    ),
    "margin": (
        lambda y: functional.multilabel_margin_loss(half(2), y),
        [1, -1],
        [1, -2],
        "out of range",
    ),
    "unpooling": (
        lambda i: functional.max_unpool1d(half(1, 2), i, 2),
        [[0, 3]],
        [[0, -1]],
        "invalid max index",
    ),
    "quantile": (lambda q: torch.arange(5.0).quantile(q), [0.5], [-0.5], "range"),
}
RANDOM = {
    "bernoulli": (lambda p: p.bernoulli(), [0.0, 1], [0.0, 1.5], "between 0 and 1"),
    "bernoulli_": (lambda p: half(2).bernoulli_(p), [0.0, 1], [-1.0, 1], "between 0 and 1"),
    "normal": (lambda std: torch.normal(half(2), std), [0.0, 0], [0.0, -1], "std"),
}
QUICK = "assertion", "label"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in CASES | RANDOM]
)
def test_bad_values_are_refused_with_their_cause_and_line(name):
    f, good, bad, message = (CASES | RANDOM)[name]
    good, bad = torch.tensor(good), torch.tensor(bad)
    with pytest.raises(RuntimeError):
        f(bad)
    fast, program = compiled(f), exported(f, good)
    seed = {"seed": 0} if name in RANDOM else {}
    for run in (fast, lambda x: program(x, **seed)[0]):
        torch.testing.assert_close(run(good), f(good))
        with pytest.raises(snell.CheckError, match=rf"{message}.*\n  at .*\.py:\d+"):
            run(bad)


@pytest.mark.parametrize("f", [stating, lambda x: checkpoint(asserting, x, use_reentrant=False)])
@pytest.mark.slow
def test_assertions_hold_in_training(f):
    fast, x = compiled(f), torch.ones(2, requires_grad=True)
    assert torch.autograd.grad(fast(x).sum(), x)[0].tolist() == [2, 2]
    with pytest.raises(snell.CheckError, match=r"x must be positive\n.*in (stating|asserting)"):
        fast((-x).detach().requires_grad_())


def test_an_argument_is_not_written_by_a_call_that_is_refused():
    fast, total = compiled(lambda total, x: total.add_(asserting(x))), torch.zeros(2)
    with torch.inference_mode(), pytest.raises(snell.CheckError):
        fast(total, -torch.ones(2))
    assert total.tolist() == [0, 0]


@pytest.mark.slow
def test_a_number_that_is_used_as_well_is_still_checked():
    def f(n):
        torch._check((count := n.sum().item()) == 3)
        return torch.ones(count)

    fast = compiled(f, fallback=True)
    with warnings.catch_warnings(action="ignore", category=snell.FallbackWarning):
        assert len(fast(torch.tensor([1, 2]))) == 3
    with pytest.raises(RuntimeError, match="assertion failed"):
        fast(torch.tensor([2, 2]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [
        lambda x: torch._assert((x > 0).all(), "x must be positive"),
        lambda x: torch.distributions.Normal(x, x, validate_args=True),
    ],
)
def test_an_export_keeps_checks_that_would_read_the_tensor(check):
    def f(x):
        check(x)
        return x * 2

    run = exported(f, torch.ones(2))
    assert run(torch.ones(2))[0].tolist() == [2, 2]
    with pytest.raises(snell.CheckError, match=r"positive|constraint"):
        run(-torch.ones(2))
