"""Results lie in memory as eager's do, so that `as_strided` reads the same elements."""

import pytest
import torch
from support.compiled_torch import compiled, exported
from torch.nn import functional
from torch.testing import assert_close

import snell
from snell.interop.torch import strides


def image():
    return torch.randn(2, 4, 3, 5).to(memory_format=torch.channels_last)


def moved(x):
    results = x.roll(1, 2), functional.channel_shuffle(x, 2), x.roll(1, 2).contiguous()
    return [*results, *(y.as_strided((2, 7), (7, 1)) + 1 for y in results)]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_operators_whose_trace_would_lose_channels_last(mode, dynamic):
    x = image().requires_grad_(mode is torch.enable_grad)
    with mode():
        got, expected = compiled(moved, dynamic)(x), moved(x)
    assert_close(got, expected, check_stride=True)
    if x.requires_grad:
        assert_close(
            *(torch.autograd.grad(sum(y.sum() for y in z[3:]), x) for z in (got, expected))
        )


def test_a_tensor_that_is_written_keeps_its_strides():
    def f(x, a):
        turned, plain = x.clone().addmm_(a, a), torch.empty(3, 3)
        torch.mul(x, 2, out=plain)
        return turned, plain, *(y.as_strided((5,), (1,)) + 1 for y in (turned, plain))

    x, a = torch.randn(3, 3).T, torch.randn(3, 3)
    assert_close(compiled(f)(x, a), f(x, a), check_stride=True)


@pytest.mark.slow
def test_an_exported_module_reads_eagers_memory():
    x = image()
    assert_close(exported(moved, x)(x), moved(x))


@pytest.mark.slow
def test_a_large_call_is_tried_on_a_miniature(monkeypatch):
    monkeypatch.setattr(strides, "LARGEST_TRIAL", 10)
    x = torch.randn(2, 6, 7, 8).to(memory_format=torch.channels_last)
    assert_close(compiled(moved)(x), moved(x), check_stride=True)


def test_strides_that_dynamo_has_read_wrongly_are_not_used():
    def same(x):
        y = x.roll(1, 2)
        return y.as_strided(y.shape, y.stride()) + 1

    torch._dynamo.reset()
    x = image()
    with pytest.warns(snell.FallbackWarning, match="aten.roll"):
        assert_close(torch.compile(same, backend="snell")(x), same(x))
