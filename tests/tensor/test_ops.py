import pytest
import support.function_cases
import support.layer_cases  # noqa: F401
from support.op_cases import CASES, assert_agrees

from snell.backends.cpu.targets import usable_targets
from snell.runtime import devices


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_pytorch(name, device):
    assert_agrees(name, device)


@pytest.mark.parametrize(
    "name", [x for x in CASES if any(w in x for w in ("float", "cast", "matmul"))]
)
def test_agrees_with_pytorch_on_portable_vectors(name, monkeypatch):
    monkeypatch.setattr(devices, "usable_targets", lambda: usable_targets()[-1:])
    assert_agrees(name, "cpu")
