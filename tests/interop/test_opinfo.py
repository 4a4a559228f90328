"""PyTorch's own table of operators, through `torch.compile`: refused or right, and never wrong.

It tests what each operator is translated to, so it runs on the reference device.
"""

import copy
import random
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.slow
SAMPLES = 2
TOLERANCES = {torch.bfloat16: 5e-2}
UNSET = "empty", "resize"


@pytest.fixture(scope="module")
def operators():
    from torch.testing._internal import common_methods_invocations as database

    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return [x for x in database.op_db if not any(word in x.name for word in UNSET)]


def observe(op, sample, backend, dynamic):
    def call(args, kwargs):
        return op.get_op()(*args, **kwargs)

    if backend:
        torch._dynamo.reset()
        options = {"fallback": False, "device": "reference"} if backend == "snell" else None
        call = torch.compile(
            call, backend=backend, fullgraph=True, dynamic=dynamic, options=options
        )
    args, kwargs = copy.deepcopy(sample)
    results = [x for x in tree_leaves(call(args, kwargs)) if isinstance(x, torch.Tensor)]
    inputs, outputs = (
        [x for x in tree_leaves(tree) if getattr(x, "requires_grad", False)]
        for tree in ((args, kwargs), results)
    )
    if not inputs or not outputs:
        return results
    weights = [torch.arange(x.numel()).view(x.shape).cos().to(x.dtype) for x in outputs]
    return [*results, *torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)]


def problem(op, sample, expected, backend, dynamic):
    try:
        got = observe(op, sample, backend, dynamic)
        for ours, theirs in zip(got, expected, strict=True):
            is_rounded = theirs.is_floating_point() or theirs.is_complex()
            tolerance = TOLERANCES.get(theirs.dtype, 1e-3) * is_rounded
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return None


def outcomes(op, dtype, backward, dynamic, seed=0):
    """What is wrong with each sample on which PyTorch's own tracing is right."""
    torch.manual_seed(seed)
    samples = op.sample_inputs("cpu", dtype, requires_grad=backward, set_seed=False)
    samples = [((x.input, *x.args), x.kwargs) for x in samples]
    for sample in random.Random(seed).sample(samples, min(SAMPLES, len(samples))):
        state = torch.get_rng_state()
        try:
            expected = observe(op, sample, None, False)
        except Exception:
            continue
        if torch.equal(state, torch.get_rng_state()):
            found = problem(op, sample, expected, "snell", dynamic)
            if not found or "can't compile" in found:
                yield found and "refused"
            elif not problem(op, sample, expected, "aot_eager", dynamic):
                yield found


@pytest.mark.parametrize(
    ("dtype", "backward", "dynamic", "least"),
    [
        (torch.float32, True, False, 0.75),
        (torch.float32, False, True, 0.88),
        (torch.complex64, True, False, 0.7),
        (torch.int16, False, False, 0.75),
        (torch.bool, False, False, 0.75),
    ],
    ids=["gradients", "dynamic shapes", "complex numbers", "integers", "bools"],
)
def test_no_operator_is_wrong(operators, dtype, backward, dynamic, least):
    chosen = [x for x in operators if x.supports_dtype(dtype, "cpu")]
    chosen = [x for x in chosen if dtype.is_floating_point or x.name != "topk"]  # ties are free
    with warnings.catch_warnings(action="ignore"):
        found = {
            op.full_name: set(outcomes(op, dtype, backward, dynamic))
            for op in chosen
            if op.supports_autograd or not backward
        }
    assert {name: x for name, x in found.items() if x - {None, "refused"}} == {}
    right = sum(x == {None} for x in found.values())
    refused = sum("refused" in x for x in found.values())
    assert right > least * (right + refused)
