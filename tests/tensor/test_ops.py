import pytest
import support.cases.functions
import support.cases.layers  # noqa: F401
from support.cases.ops import CASES, assert_agrees
from support.devices import CUDA, IS_EMULATED, WEBGPU, on_webgpu

from snell.backends.cpu import backend as cpu_backend
from snell.backends.cpu.targets import usable_targets


def _pairs():
    """The emulator compiles slowly, so it takes one case in four outside the slow tests."""
    for number, name in enumerate(CASES):
        slow = [pytest.mark.slow] * (IS_EMULATED and number % 4 > 0)
        yield from [("reference", name), ("cpu", name), *(on_webgpu(x, name) for x in WEBGPU)]
        yield pytest.param(CUDA, name, marks=[pytest.mark.cuda, *slow])


@pytest.mark.parametrize(("device", "name"), [*_pairs()])
def test_agrees_with_pytorch(name, device):
    assert_agrees(name, device)


@pytest.mark.parametrize(
    "name", [x for x in CASES if any(w in x for w in ("float", "cast", "matmul"))]
)
def test_agrees_with_pytorch_on_portable_vectors(name, monkeypatch):
    monkeypatch.setattr(cpu_backend, "usable_targets", lambda: usable_targets()[-1:])
    assert_agrees(name, "cpu")
