"""Whatever the graph, the plan and the schedule, the answer is the reference interpreter's."""

import random
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import compiling
from support.random_graphs import random_graph, scramble

from snell.backends.cpu.targets import usable_targets
from snell.compiler import pipeline
from snell.ir.graph import verify
from snell.runtime import launch
from snell.runtime.settings import resolve

SEEDS = st.integers(0, 2**32)


def check(seed, scrambled):
    rng = random.Random(seed)
    sample, target = random_graph(rng), rng.choice(usable_targets())
    verify(function := sample.graph._function())
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        if scrambled:
            patch.setenv("SNELL_CACHE_DIR", folder)
            form = rng.choice(["as written", "one pass", "least work"])
            scramble(sample.graph, target, rng, form, share=0.5)
        patch.setattr(pipeline, "plan", compiling.verified_plan)
        compiled = launch.build({"main": function}, resolve(), target)
        for assembly in compiled._engine.executable.entries["main"].assemblies:
            assembly.verify()
        reference = sample.graph.compile(device="reference")
        for _ in range(4):
            arguments = sample.arguments()
            got, expected = ({**x(**arguments), **x.state} for x in (compiled, reference))
            for name, value in expected.items():
                assert got[name].dtype == value.dtype
                if name == "last" and value.dtype == np.float32:
                    np.testing.assert_allclose(got[name], value, rtol=1e-5, atol=1e-7, strict=True)
                else:
                    np.testing.assert_array_equal(got[name], value, strict=True)


@settings(max_examples=50)
@given(SEEDS)
def test_first_candidates_agree_with_the_reference(seed):
    check(seed, scrambled=False)


@settings(max_examples=50)
@given(SEEDS)
def test_random_plans_and_schedules_agree_with_the_reference(seed):
    check(seed, scrambled=True)


@pytest.mark.slow
@pytest.mark.parametrize("scrambled", [False, True])
def test_many_more(scrambled):
    settings(max_examples=300)(given(SEEDS)(lambda seed: check(seed, scrambled)))()
