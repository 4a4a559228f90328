"""What a call asks of the driver, and how arrays get in and out."""

import ctypes
import gc
from collections import Counter

import numpy as np
import pytest
import torch
from support.compiling import builder, cached_attention, normal
from support.devices import CUDA, IS_EMULATED
from support.gpu import matmul

import snell
from snell.backends.cuda import device as device_module
from snell.backends.cuda.device import MOST_RETURNED
from snell.runtime import dlpack

pytestmark = pytest.mark.cuda
emulated = pytest.mark.skipif(not IS_EMULATED, reason="it reads device memory from the host")
real = pytest.mark.skipif(IS_EMULATED, reason="PyTorch needs a real GPU")
THEIR_STREAM = 2  # the per-thread default stream, which needs no creating


@pytest.fixture
def log(monkeypatch):
    """Each of the driver's calls from now on, with its arguments."""
    device, calls = builder(CUDA).device, []
    honest = device.call
    monkeypatch.setattr(device, "call", lambda *x: calls.append(x) or honest(*x))
    return calls


def names(log):
    return Counter(name for name, *_ in log)


def attend(program, count, start=0):
    arrays = {name: normal(n, count, 32, seed=n) for name, n in zip("qkv", (6, 2, 2), strict=True)}
    return program(positions=np.arange(start, start + count, dtype=np.int32), **arrays)["y"]


class Foreign:
    """Another library's array on the emulated GPU, whose memory is the host's."""

    def __init__(self, array, ordinal=0):
        self.array, self.ordinal, self.streams = array, ordinal, []

    def __dlpack_device__(self):
        return dlpack.CUDA, self.ordinal

    def __dlpack__(self, *, stream=None):
        self.streams.append(stream)
        capsule = self.array.__dlpack__()
        dlpack._tensor(capsule).kind, dlpack._tensor(capsule).ordinal = self.__dlpack_device__()
        return capsule


class Host:
    """Shows a capsule of the emulated GPU's to NumPy, as a check on all its other fields."""

    def __init__(self, capsule):
        self.capsule = capsule
        assert dlpack._tensor(capsule).kind == dlpack.CUDA
        dlpack._tensor(capsule).kind = 1

    def __dlpack__(self, **_):
        return self.capsule


def device_view(array):
    """A NumPy array that lies in the emulated GPU's memory."""
    device = builder(CUDA).device
    with device.current():
        memory = device.holding(array)
    data = (ctypes.c_char * array.nbytes).from_address(memory.address)
    data.owner = memory
    return np.frombuffer(data, array.dtype).reshape(array.shape)


def test_a_call_is_one_graph_and_a_new_length_rebuilds_nothing(log):
    program, reference = (cached_attention().compile(device=x) for x in (CUDA, "reference"))
    for start, count in [(0, 17), (17, 40), (57, 23), (80, 33)]:
        log.clear()
        got = attend(program, count, start)
        np.testing.assert_allclose(got, attend(reference, count, start), atol=1e-5)
        made = names(log)
        assert made["GraphLaunch"] == 1
        assert (made["LaunchKernelEx"] > 0) == (made["GraphInstantiate"] > 0) == (start == 0)


def test_later_kernels_start_early_where_the_gpu_allows_it(log):
    attend(cached_attention().compile(device=CUDA), 3)
    early = [config.numAttrs for name, config, *_ in (x for x in log if x[0] == "LaunchKernelEx")]
    assert len(early) > 1
    assert early == [0] + [builder(CUDA).device.target.capability >= 90] * (len(early) - 1)


def test_state_stays_on_the_device(log):
    program = cached_attention(context=4096).compile(device=CUDA)
    attend(program, 1)
    log.clear()
    attend(program, 1, 1)
    assert sum(x[3] for x in log if x[0].startswith("Memcpy")) < 4096


def test_a_tensor_map_follows_its_array():
    program = matmul((17, 300), 64, 256).compile(device=CUDA)
    for rows in (130, 17, 300):
        a, b = (normal(*x, seed=rows, dtype=snell.bf16.numpy) for x in ((rows, 256), (256, 64)))
        np.testing.assert_allclose(
            program(a=a, b=b)["y"], a.astype(float) @ b.astype(float), atol=1e-4
        )


@emulated
def test_arrays_on_the_gpu_pass_in_and_out_with_no_copy_in_stream_order(log):
    x, stream = normal(5, 64), builder(CUDA).device.stream
    double, given = snell.jit(lambda x: x * 2, device=CUDA), Foreign(device_view(x))
    double(given)
    log.clear()
    result = double(given)
    assert given.streams[-1] == int(stream)
    assert not {"StreamSynchronize", "MemcpyDtoHAsync", "MemcpyDtoDAsync"} & {*names(log)}
    assert all(x[3] < 1024 for x in log if x[0] == "MemcpyHtoDAsync")  # the frame, and no array

    log.clear()
    seen = np.from_dlpack(Host(result.__dlpack__(stream=THEIR_STREAM)))
    recorded, awaited = (
        next(x for x in log if x[0] == n) for n in ("EventRecord", "StreamWaitEvent")
    )
    assert (recorded[2], awaited[1], awaited[2]) == (stream, THEIR_STREAM, recorded[1])
    again = double(result)
    del result
    gc.collect()
    double(Foreign(device_view(x + 1)))  # it would take the first result's memory, were that free
    np.testing.assert_array_equal(seen, x * 2)
    np.testing.assert_array_equal(np.asarray(again), x * 4)

    address = seen.ctypes.data
    del seen  # its consumer may still have work on it, until the whole GPU has been idle
    for _ in range(2 * MOST_RETURNED):
        later = np.from_dlpack(Host(double(given).__dlpack__(stream=THEIR_STREAM)))
        assert later.ctypes.data != address or names(log)["CtxSynchronize"]
    assert names(log)["CtxSynchronize"] <= 2


@emulated
def test_an_array_on_the_gpu_that_is_misaligned_is_copied_and_a_bad_one_is_named():
    graph, data = snell.Graph(), device_view(normal(130))
    graph.output("y", graph.input("x", (64,)) + 1)
    program = graph.compile(device=CUDA)
    np.testing.assert_array_equal(np.asarray(program(x=Foreign(data[1:65]))["y"]), data[1:65] + 1)
    for given, error, cause in [
        (Foreign(data[:128:2]), snell.ArgumentError, "make it contiguous"),
        (Foreign(data[:64], ordinal=1), snell.ArgumentError, "is on cuda:1"),
        (Foreign(data[:64].view(np.int32)), snell.DTypeError, "must be f32, and got int32"),
        (Foreign(data[:128].view(np.complex64)), snell.DTypeError, "a dtype that snell lacks"),
        (Foreign(data[:63]), snell.ShapeError, r"has shape \(63,\)"),
    ]:
        with pytest.raises(error, match=cause):
            program(x=given)
    with pytest.raises(snell.ArgumentError, match="can't be read as an array on the CPU"):
        graph.compile(device="cpu")(x=Foreign(data[:64]))


@real
def test_pytorchs_tensors_keep_their_streams_order():
    product = snell.jit(lambda a, b: a @ b.T, device=CUDA)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            a = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
            b = (a @ a).T / 64  # still being computed when the call begins, and strided
            got = product(a, b)
            expected = a @ b.T
            a.zero_()
            assert got.is_cuda
            torch.testing.assert_close(got, expected, rtol=2**-6, atol=2**-4)


def test_memory_goes_back_with_the_program(log, monkeypatch):
    graph = snell.Graph()
    graph.output("y", graph.state("state", np.ones(1 << 20, np.float32))[5])
    program = graph.compile(device=CUDA)
    (address,) = (x.address for x in program._engine.stored.values())
    monkeypatch.setattr(device_module, "MOST_SPARE", 0)
    log.clear()
    del program
    gc.collect()
    assert ("MemFree", address) in log


def test_too_little_memory_is_refused_before_anything_is_loaded():
    graph = snell.Graph()
    state = graph.state("cache", np.broadcast_to(np.float32(0), (1 << 20, 1 << 20)))
    graph.output("y", state[0, :4])
    with pytest.raises(
        snell.ResourceError, match=r"4,096.0 GiB of the GPU's memory.*smaller model"
    ):
        graph.compile(device=CUDA)
    huge = snell.jit(lambda x: x[:, None] * x, device=CUDA)
    with pytest.raises(snell.ResourceError, match=r"output '0' would take 4,096.0 GiB"):
        huge(np.ones(1 << 20, np.float32))
    assert huge(np.ones(2, np.float32)).sum() == 4
