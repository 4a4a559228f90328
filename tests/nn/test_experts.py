import numpy as np
import pytest
from support.compiling import normal

import snell
from snell import nn

EXPERTS, EACH = 7, 2


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("quant", [None, "q4_0"])
def test_each_token_meets_its_own_experts_and_no_other_is_used(quant, device):
    graph, weights = snell.Graph(), np.sign(normal(EXPERTS, 24, 64)) * 7
    weights[..., ::32] = -8  # so that q4_0 holds them exactly
    tokens, stack = graph.dim("tokens", max=70), graph.weight("w", weights)
    routing = nn.Routing(graph.input("chosen", (tokens, EACH), snell.i64), EXPERTS)
    layer = routing.linear(nn.quantise(stack, quant) if quant else stack)
    graph.output("y", routing.collect(layer(routing.spread(graph.input("x", (tokens, 64))))))
    graph.output("used", routing.experts)
    program, rng = graph.compile(device=device), np.random.default_rng(0)
    for count in (1, 2, 16, 17, 25, 70):
        for among in ([4, 2], [1, 2, 5], range(EXPERTS)):
            chosen = np.array([rng.choice(among, EACH, replace=False) for _ in range(count)])
            x = np.sign(normal(count, 64)) * 127
            got = program(chosen=chosen, x=x)
            np.testing.assert_array_equal(got["y"], np.einsum("tk,tenk->ten", x, weights[chosen]))
            assert set(got["used"]) == set(chosen.flat)
            assert len(got["used"]) <= count * EACH
