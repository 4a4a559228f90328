"""The devices that tests run on. `make gpu-check` points the CUDA tests at a real GPU."""

import functools
import os

import numpy as np
import pytest

import snell
from snell.backends.cpu.targets import usable_targets
from snell.backends.cuda.targets import EXAMPLES

CUDA = os.environ.get("TEST_CUDA_DEVICE", "cuda:emulated")
IS_EMULATED = "emulated" in CUDA
WEBGPU = "webgpu", "webgpu:bare"  # the second has only the default limits, and no optional feature


def require_cpu():
    """A GPU's host may have only what `make gpu-bundle` packs."""
    pytest.importorskip("ziglang")


@functools.cache
def flushes(device):
    """Whether it takes a subnormal f32 as zero in a sum or a product, as WGSL lets a GPU do."""
    if device not in WEBGPU:
        return False
    return snell.jit(lambda x: x * 3, device=device)(np.float32([1e-40]))[0] == 0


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
