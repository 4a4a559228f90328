"""Whatever the graph, the plan and the schedule, the answer is the reference interpreter's."""

import random
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import compiling
from support.devices import CUDA, on_webgpu, targets
from support.random_graphs import random_graph, scramble

from snell.compiler.plan import program
from snell.driver import building
from snell.driver.settings import resolve
from snell.ir.verifier import verify

SEEDS = st.integers(0, 2**32)


def check(seed, scrambled, device="cpu"):
    rng = random.Random(seed)
    sample, target = random_graph(rng), rng.choice(targets(device))
    verify(function := sample.graph._function())
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        if scrambled:
            patch.setenv("SNELL_CACHE_DIR", folder)
            form = rng.choice(["as written", "one pass", "least work"])
            scramble(patch, sample.graph, target, rng, form, share=0.5)
        patch.setattr(program, "plan", compiling.verified_plan)
        compiled = building.build({"main": function}, resolve(), compiling.builder(target))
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


@pytest.mark.parametrize(
    "scrambled", [False, True], ids=["first candidates", "random plans and schedules"]
)
@pytest.mark.parametrize(
    ("device", "examples"),
    [
        ("cpu", 12),
        pytest.param("cpu", 300, marks=pytest.mark.slow),
        pytest.param(CUDA, 10, marks=pytest.mark.cuda),
        pytest.param(CUDA, 300, marks=[pytest.mark.cuda, pytest.mark.slow]),
        on_webgpu("webgpu", 4, slow=False),
        on_webgpu("webgpu", 150),
    ],
)
def test_they_agree_with_the_reference(device, examples, scrambled):
    settings(max_examples=examples)(given(SEEDS)(lambda seed: check(seed, scrambled, device)))()
