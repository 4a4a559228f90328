"""Runs ONNX files in `snell.onnx.InferenceSession`, beside ONNX Runtime's, with no search.

python benchmarks/sessions.py [MODEL ...]

Both have their defaults, and the same threads. An error is over the norm of ONNX Runtime's result.
Its own error is that of its result with no optimisation, which shows how much rounding matters.
"""

import statistics
import sys
import time

import numpy as np
import onnxruntime
import timing
from peers.onnx_files import MODELS, QUANTISED

import snell.onnx
from snell.driver import settings

TURN_SECONDS = 0.3


def error(got, expected):
    if got.shape != expected.shape:
        return np.inf
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def measure(name):
    file, inputs = (MODELS | QUANTISED)[name]
    path, feed, options = file(), inputs(), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = settings.resolve().threads, 3
    theirs, start = onnxruntime.InferenceSession(path, options), time.perf_counter()
    ours = snell.onnx.InferenceSession(path)
    got, first = ours.run(None, feed)[0], time.perf_counter() - start
    expected = theirs.run(None, feed)[0]
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    plain = onnxruntime.InferenceSession(path, options).run(None, feed)[0]
    rivals = {"snell": lambda: ours.run(None, feed), "ONNX Runtime": lambda: theirs.run(None, feed)}
    calls = int(np.clip(TURN_SECONDS / timing.once(rivals["ONNX Runtime"]), 1, 15))
    ratio = timing.show(name, timing.race(rivals, calls=calls))
    errors = f"{error(got, expected):.1e}; ONNX Runtime's own is {error(plain, expected):.1e}"
    print(f"{'':28}the first result after {first:.0f} s, with an error of {errors}", flush=True)
    return ratio


if __name__ == "__main__":
    ratios = {name: measure(name) for name in sys.argv[1:] or MODELS | QUANTISED}
    if plain := [ratios[name] for name in MODELS if name in ratios]:
        print(f"The geometric mean, in f32, is {statistics.geometric_mean(plain):.2f}x")
