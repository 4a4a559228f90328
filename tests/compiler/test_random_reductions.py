"""Whatever the algebra makes of a chain of reductions, the answer is PyTorch's."""

import random
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compiling import normal, verified_plan
from support.devices import CUDA, on_webgpu, targets
from support.random_graphs import scramble
from support.random_reductions import AXES, Chain

import snell
from snell.compiler.algebra import heuristics as algebra
from snell.compiler.plan import program
from snell.schedulers.cpu.heuristics import workload


def check(seed, device):
    rng, graph = random.Random(seed), snell.Graph()
    choices = ([37, 150], [16, 37, 150], [5, 16], [2, 5])  # so that some coincide
    sizes = {axis: rng.choice(x) for axis, x in zip(AXES, choices, strict=True)}
    declared = sizes | ({"a": graph.dim("a", min=17, max=300)} if rng.random() < 0.25 else {})
    layouts = ["".join(rng.sample(x + "d" * rng.randrange(2), k=2)) for x in ("ac", "bc")]
    layouts += ["".join(rng.sample(x, len(x))) for x in ("ac", rng.choice(["bc", "bcd", "ab"]))]
    arrays = {f"x{n}": normal(*map(sizes.get, x), seed=n) for n, x in enumerate(layouts)}
    inputs = [(x, graph.input(f"x{n}", [*map(declared.get, x)])) for n, x in enumerate(layouts)]
    for n, result in enumerate(Chain(snell, random.Random(seed), declared, inputs).grow()):
        graph.output(f"y{n}", result)
    exact = zip(layouts, (torch.from_numpy(x).double() for x in arrays.values()), strict=True)
    expected = Chain(torch, random.Random(seed), sizes, exact).grow()

    target = None if device == "cpu" else rng.choice(targets(device))
    form = rng.choice(["one pass", "one pass", "least work"])

    def planned(forms, scheduler, recorded=None):
        return verified_plan(forms, scheduler, recorded or {"form": form})

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNELL_CACHE_DIR", folder)
        patch.setattr(algebra, "WORTH_REWRITING", 0)
        patch.setattr(workload, "WORTH_SPLITTING", rng.choice([0, workload.WORTH_SPLITTING]))
        patch.setattr(program, "plan", planned)
        if rng.random() < 0.3:
            scramble(patch, graph, target, rng, form, share=0.15)
        got = graph.compile(device=target)(**arrays)
    for n, want in enumerate(x.numpy() for x in expected):
        np.testing.assert_allclose(got[f"y{n}"], want, atol=1e-4 * max(abs(want).max(), 1))


@pytest.mark.parametrize(
    ("device", "examples"),
    [
        ("cpu", 6),
        pytest.param("cpu", 300, marks=pytest.mark.slow),
        pytest.param(CUDA, 150, marks=[pytest.mark.cuda, pytest.mark.slow]),
        on_webgpu("webgpu", 40),
    ],
)
def test_every_form_agrees_with_pytorch(device, examples):
    seeds = st.integers(0, 2**32)
    settings(max_examples=examples)(given(seeds)(lambda seed: check(seed, device)))()
