"""Whatever the graph, the plan and the schedule, the answer is the reference interpreter's."""

import random
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import compiling
from support.random_graphs import random_graph, random_schedule

from snell.backends.cpu.targets import usable_targets
from snell.compiler import pipeline
from snell.compiler.plan import Action, plan
from snell.compiler.search import Record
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
            scramble(sample.graph, target, rng)
        patch.setattr(pipeline, "plan", verified_plan)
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


def verified_plan(*arguments):
    (result := plan(*arguments)).verify()
    return result


def scramble(graph, target, rng):
    """Record random plans and schedules as if a search had found them."""
    builder = compiling.builder(target)
    for key in compiling.executable(graph, target).plans:
        forced = {f"v{n}": rng.choice(list(Action)) for n in range(300) if rng.random() < 0.5}
        forced["form"] = rng.choice(["as written", "one pass", "least work"])
        builder.records.put(key, Record(forced))
    for kernel in compiling.executable(graph, target).kernels:
        builder.records.put(
            kernel.record, Record({}, random_schedule(kernel, builder.hardware, rng).steps)
        )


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
