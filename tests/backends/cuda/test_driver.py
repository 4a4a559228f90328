"""The device `cuda`, through the real `cuda-bindings`, over a stand-in for NVIDIA's library."""

import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import snell
from snell.backends.cuda import emulator

pytestmark = pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="there is a driver")

# The bindings ask the library for each function by its name and version.
LOOKUP = """
#include "driver.cpp"
extern "C" int dladdr(const void *, const char **);
API cuGetProcAddress_v2(const char *name, void **function, int, u64, int *status) {
  const char *self[4];
  dladdr(&card, self);
  *function = dlsym(dlopen(self[0], 2), name);
  return status && (*status = !*function), OK;
}
"""
PRELUDE = """
import ctypes, numpy as np, snell
from snell.backends.cuda import emulator
from snell.backends.cuda.builder import CudaBuilder
library = ctypes.CDLL("libcuda.so.1")
library.emulator_configure((ctypes.c_int64 * 5)({capability}, 132, 227 << 10, 1 << 30, {version}))
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    (folder / "libcuda.so.1").write_bytes(emulator._compile(LOOKUP, []))

    def run(code, capability=90, version=13000):
        text = PRELUDE.format(capability=capability, version=version) + code
        environment = os.environ | {"LD_LIBRARY_PATH": str(folder), "SNELL_CACHE_DIR": str(folder)}
        command, tests = [sys.executable, "-c", text], Path(__file__).parents[2]
        return subprocess.run(
            command, env=environment, cwd=tests, capture_output=True, text=True, check=False
        )

    return run


def test_the_host_code_runs_through_the_real_bindings(driver):
    done = driver("""
from snell.backends.cuda.nvrtc import Compiled
CudaBuilder.compile = lambda self, text: Compiled(emulator.compile_kernel(text, self.device.target))
a, b = np.random.default_rng(0).integers(-3, 4, (2, 256, 256)).astype(snell.bf16.numpy)
f = snell.jit(lambda a, b, i: (a.float() @ b.float()).cumsum(0).index_select(0, i), device="cuda")
expected = (a.astype(float) @ b.astype(float)).cumsum(0)[9:10]
np.testing.assert_array_equal(f(a, b, np.array([9])), expected)
try:
    f(a, b, np.array([256]))
except snell.OutOfRangeError as error:
    print(error)

from snell.backends import registry
from snell.driver import settings
own = registry.builder(settings.resolve("cuda:0"))
worker = own.worker(cold=False)()
print(own.records.machine, worker.probe(None, own.hardware).memory > 0)
""")
    assert done.returncode == 0, done.stderr
    assert "index 256 is out of range" in done.stdout
    assert "cuda-sm90-snell-s-emulator-227k-132-threads True" in done.stdout


@pytest.mark.parametrize(
    ("device", "card", "cause"),
    [
        (
            "cuda",
            {"version": 12040},
            "too old for the code that NVRTC 13 makes. Update the driver to release 580",
        ),
        ("cuda", {"capability": 75}, "compute capability 7.5, and snell needs 8.0 or later"),
        ("cuda", {"capability": 990}, "can't compile for snell's emulator (sm_990). Update it"),
        ("cuda:1", {}, "there is no cuda:1"),
    ],
)
def test_a_gpu_that_will_not_do_is_named_with_the_cure(driver, device, card, cause):
    done = driver(f"snell.jit(lambda x: x + 1, device={device!r})(np.ones(1))", **card)
    assert cause in done.stderr.splitlines()[-1]
    assert "DeviceError" in done.stderr.splitlines()[-1]


def test_with_no_driver_nothing_runs_on_the_cpu_instead():
    graph = snell.Graph()
    graph.output("y", graph.input("x", (1,)) + 1)
    graph.compile(device="cuda:emulated")
    with pytest.raises(snell.DeviceError, match=r"needs NVIDIA's driver.*Install the driver"):
        graph.compile(device="cuda")
    with pytest.raises(snell.DeviceError, match="there is no device 'cuda:x'"):
        graph.compile(device="cuda:x")


def test_a_missing_extra_is_named(driver):
    done = driver("""
import sys
sys.modules["cuda"] = None
snell.jit(lambda x: x + 1, device="cuda")(np.ones(1))
""")
    assert 'pip install ".[cuda]"' in done.stderr.splitlines()[-1]


def test_importing_snell_loads_no_back_end_for_a_gpu():
    code = "import sys, snell.llm; assert not [x for x in sys.modules if 'cuda' in x]"
    subprocess.run([sys.executable, "-c", code], check=True)
