"""The devices that tests run on. `make gpu-check` points the CUDA tests at a real GPU."""

import os

import pytest

from snell.backends.cpu.targets import usable_targets
from snell.backends.cuda.targets import EXAMPLES

CUDA = os.environ.get("TEST_CUDA_DEVICE", "cuda:emulated")
IS_EMULATED = "emulated" in CUDA
WEBGPU = "webgpu", "webgpu:bare"  # the second has only the default limits, and no optional feature


def on_webgpu(*values, slow=True):
    """A test's parameters, whose first is the device."""
    return pytest.param(*values, marks=[pytest.mark.webgpu, *[pytest.mark.slow] * slow])


def targets(device):
    """What `compiling.builder` takes, for each kind of such a device that runs here."""
    if device == "cpu":
        return usable_targets()
    if device == "webgpu":
        return WEBGPU
    return [f"{device}:{name}" for name in EXAMPLES] if device == "cuda:emulated" else [device]
