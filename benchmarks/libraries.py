"""Builds MiniLM as a C library and as a WebAssembly module, with no search.

python benchmarks/libraries.py [c] [wasm]

The library is timed beside the same program in Python, and the module beside onnxruntime-web in
Node, on one thread each. The second needs npm.
"""

import ctypes
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import timing
from peers.onnx_files import MODELS, tokens

import snell

LENGTHS = 16, 128


def build(path, folder, *options):
    command = sys.executable, "-m", "snell", "build", path, "--name", "minilm", "-o", folder
    subprocess.run([*command, *options], check=True)


def in_c(path, folder):
    build(path, folder)
    library, weights = ctypes.CDLL(str(folder / "libminilm.so")), bytes(folder / "minilm.weights")
    library.minilm_open.restype, handles = ctypes.c_void_p, []

    def start():
        handles.append(ctypes.c_void_p(library.minilm_open(weights, 0)))

    seconds = []
    for _ in range(9):
        seconds.append(timing.once(start))
        library.minilm_close(handles.pop())
    print(
        f"It opens in {statistics.median(seconds) * 1e3:.2f} ms, {max(seconds) * 1e3:.2f} at worst"
    )
    start()
    program = snell.load(path)
    for length in LENGTHS:
        feed, result = tokens(length), np.empty((1, length, 384), np.float32)
        arrays = [ctypes.c_void_p(x.ctypes.data) for x in (*feed.values(), result)]
        arguments = *handles, ctypes.c_int64(1), ctypes.c_int64(length), *arrays
        rivals = {
            "library": lambda arguments=arguments: library.minilm_main(*arguments),
            "Python": lambda feed=feed: program(**feed),
        }
        assert not rivals["library"]()
        assert result.tobytes() == rivals["Python"]()["last_hidden_state"].tobytes()
        timing.show(f"{length} tokens, the same bits", timing.race(rivals, 15, 15), "library")


def in_node(path, folder):
    build(path, folder, "--target", "wasm32")
    subprocess.run(
        ["npm", "install", "--silent", "--prefix", folder, "onnxruntime-web"], check=True
    )
    script = shutil.copy(Path(__file__).with_name("peers") / "in_node.mjs", folder)
    lines = subprocess.check_output(["node", script, path, *map(str, LENGTHS)]).splitlines()
    for length, line in zip(LENGTHS, lines, strict=True):
        timing.show(f"{length} tokens, in Node", json.loads(line))


if __name__ == "__main__":
    for kind in sys.argv[1:] or ["c", "wasm"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"c": in_c, "wasm": in_node}[kind](MODELS["MiniLM"][0](), Path(scratch))
