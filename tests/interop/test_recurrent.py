"""Recurrent layers are compiled where Dynamo is told to trace them, and in `from_torch`."""

import contextlib

import pytest
import torch
from support.compiled_torch import compiled, exported
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import snell
from snell.interop.torch.loops.recurrent import AsScans

LAYERS = {
    "LSTM": nn.LSTM,
    "projected": lambda *sizes, **options: nn.LSTM(*sizes, proj_size=2, bias=False, **options),
    "GRU": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
}
each_layer = pytest.mark.parametrize(
    "make",
    [
        pytest.param(x, id=name, marks=[pytest.mark.slow] * (name != "LSTM"))
        for name, x in LAYERS.items()
    ],
)


@pytest.fixture
def allowed():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


def test_the_back_end_leaves_pytorchs_settings_alone():
    seen = []

    @torch.library.custom_op("recurrent_test::look", mutates_args=())
    def look(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    look.register_fake(lambda x: seen.append(torch.backends.mkldnn.enabled) or x.clone())
    layer = nn.GRU(2, 2)
    with torch._dynamo.config.patch(allow_rnn=True), pytest.warns(match="look"), torch.no_grad():
        compiled(lambda x: layer(look(x)), fallback=True)(torch.ones(1, 1, 2))
    assert seen and all(seen) and not torch._dynamo.config.allow_rnn


@each_layer
def test_results_and_gradients_with_dropout_that_leaves_no_chance(make, allowed):
    layer, x = make(3, 4, 2, dropout=1.0, batch_first=True), torch.randn(2, 2, 3)

    def observed(f):
        results = tree_leaves(f(x))
        loss = sum(y.sin().sum() for y in results)
        return results, torch.autograd.grad(loss, list(layer.parameters()))

    got, expected = observed(compiled(layer)), observed(layer)
    assert_close(got[0], expected[0], check_stride=True)
    assert_close(got[1], expected[1])
    assert_close(exported(layer, x)(x, seed=0), expected[0])


@each_layer
@pytest.mark.slow
def test_both_directions_in_evaluation(make, allowed):
    layer, x = make(3, 4, 2, dropout=0.5, bidirectional=True).eval(), torch.randn(2, 3)
    with torch.no_grad():
        assert_close(compiled(layer)(x), layer(x))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("mode", [torch.no_grad, contextlib.nullcontext])
@pytest.mark.parametrize("make", [*LAYERS.values(), nn.LSTMCell, nn.GRUCell, nn.RNNCell])
@pytest.mark.slow
def test_autocast_gives_eagers_dtypes(make, mode, allowed):
    layer, x = make(3, 4), torch.randn(2, 3)
    # Where oneDNN has no bf16, as on AVX2, eager's own LSTM fails unless it is switched off.
    onednn = torch.backends.mkldnn.flags(enabled=torch.ops.mkldnn._is_mkldnn_bf16_supported())
    with mode(), onednn, torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(layer)(x), layer(x), rtol=0, atol=0.03)


@each_layer
def test_an_exported_layer_is_one_loop_of_any_length(make):
    layer, steps = make(3, 4).eval(), {0: torch.export.Dim("steps", max=5000)}
    graph = snell.from_torch(layer, torch.randn(1000, 2, 3), dynamic_shapes=(steps,))
    assert str(graph).count("LOOP(") == 1 and len(str(graph).splitlines()) < 300
    program = graph.compile(device="reference")
    for x in torch.randn(1, 2, 3), torch.randn(9, 2, 3):
        got = [torch.from_numpy(y) for y in program(input=x).values()]
        assert_close(got, tree_leaves(layer(x)))


@each_layer
@pytest.mark.slow
def test_the_operators_that_stand_for_a_layer_also_run_in_pytorch(make):
    layer, x = make(3, 4, bidirectional=True), torch.randn(5, 2, 3)

    def observed():
        results = tree_leaves(layer(x))
        loss = sum(y.sin().sum() for y in results)
        return results, torch.autograd.grad(loss, list(layer.parameters()))

    with AsScans():
        got = observed()
    assert "sweep" in str(got[0][0].grad_fn.next_functions)
    assert_close(got, observed())
