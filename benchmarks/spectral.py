"""Fourier transforms and factorisations beside eager PyTorch, with no fallback and no search.

python benchmarks/spectral.py [NAME ...]
"""

import sys
import time

import torch
from torch import fft, linalg, randn

ROUNDS, CALLS = 3, 8  # the sides take turns, since a shared machine's speed drifts
SETTLING = 0.05  # seconds, for the other side's threads to stop spinning


def complex_normal(*shape):
    return randn(*shape, dtype=torch.cfloat)


def definite(*shape):
    a = randn(*shape)
    return a @ a.mT + torch.eye(shape[-1])


def spectrogram(x, window):
    return torch.stft(x, 400, 160, window=window, return_complex=True).abs() ** 2


CASES = {
    "rfft": (fft.rfft, lambda: [randn(256, 4096)]),
    "fft": (fft.fft, lambda: [complex_normal(256, 4096)]),
    "irfft": (fft.irfft, lambda: [complex_normal(256, 2049)]),
    "fft2": (fft.fft2, lambda: [complex_normal(32, 256, 256)]),
    "real fft2": (fft.fft2, lambda: [randn(32, 256, 256)]),
    "spectrogram": (spectrogram, lambda: [randn(480_000), torch.hann_window(400)]),
    "complex product": (torch.mul, lambda: [complex_normal(32, 512, 64), complex_normal(512, 64)]),
    "small inverses": (linalg.inv, lambda: [definite(256, 16, 16)]),
    "large inverse": (linalg.inv, lambda: [definite(256, 256)]),
}


def least_time(function, inputs):
    time.sleep(SETTLING)
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        function(*inputs)
        times.append(time.perf_counter() - start)
    return min(times)


@torch.no_grad()
def measure(name):
    function, make_inputs = CASES[name]
    torch._dynamo.reset()
    compiled = torch.compile(function, backend="snell", options={"fallback": False, "budget": 0})
    inputs = make_inputs()
    got, expected = compiled(*inputs), function(*inputs)
    assert (got - expected).norm() < 1e-4 * expected.norm(), f"{name} is wrong"
    rounds = [[least_time(f, inputs) for f in (function, compiled)] for _ in range(ROUNDS)]
    eager, ours = map(min, zip(*rounds, strict=True))
    print(f"{name}: {eager / ours:.2f}x, {1e3 * ours:.1f} ms against {1e3 * eager:.1f}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        measure(name)
