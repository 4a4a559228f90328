"""A GPU's back end beside its peers: a matmul, causal attention, and a Llama.

Each prints one JSON object. With --small, sizes suit the emulator, and the times mean nothing.
"""

import argparse
import contextlib
import functools
import json
import math
import os
import statistics
import tempfile
import time
import warnings
from unittest import mock

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import snell
from snell.backends import registry
from snell.compiler.search.records import Record
from snell.driver import settings
from snell.llm import benchmark, synthetic
from snell.runtime import arrays, calls

TURNS = 7
# WebGPU takes minutes to quantise the 8B, as each weight comes back to the host.
LLAMA_1B = {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192}
SMALL_LLAMA = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256}
SMALL_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 512}
SMALL_LLAMA |= {"max_position_embeddings": 256}


class Contest:
    """Times rivals in turns. The peers are PyTorch's, for CUDA if it has that, and else the CPU."""

    def __init__(self, options):
        self.options, self.repeats = options, 1 if options.small else 20
        self.gpu = registry.builder(settings.resolve(options.device)).device
        self.is_cuda = options.device.startswith("cuda")
        self.place = "cpu"
        if torch.cuda.is_available() and "emulated" not in options.device:
            self.place = f"cuda:{self.gpu.ordinal if self.is_cuda else 0}"
        # WebGPU has no matrix instructions, and so is set against products in f32.
        self.dtype = snell.bf16 if self.is_cuda else snell.f32

    def random(self, *shape):
        return torch.randn(shape, device=self.place, dtype=torch.bfloat16 if self.is_cuda else None)

    def ours(self, graph, inputs, expected, budget):
        """A timer of the program's kernels, once its answer is checked."""
        program, gpu = graph.compile(device=self.options.device, budget=budget), self.gpu
        given = inputs if self.is_cuda else {name: x.cpu() for name, x in inputs.items()}
        held = program(**given)["y"]
        got = arrays.like(held, next(iter(given.values()))).to(expected)
        error = float((got - expected).norm() / expected.norm())
        if not error < (2**-7 if self.is_cuda else 1e-5):
            raise SystemExit(f"the answer is off by {error:.2g} of its norm")
        if not self.is_cuda:  # its timestamps leave the copies out
            return lambda: gpu.seconds(lambda: program(**given)) * self.repeats
        (call,), scratch = program._engine.calls.values(), program._engine.pools["scratch"].address

        def timer(_keep=(program, held)):
            with gpu.current():
                return gpu.seconds(lambda: [call.job.run(scratch) for _ in range(self.repeats)])

        return timer

    def theirs(self, function):
        def timer():
            if self.place == "cpu":
                start = time.perf_counter()
                function()
                return time.perf_counter() - start
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(self.repeats):
                function()
            stop.record()
            stop.synchronize()
            return start.elapsed_time(stop) / 1000

        timer()
        return timer

    def race(self, timers, operations):
        """Our own best kernel against the fastest of the rest."""
        turns = [{name: timer() for name, timer in timers.items()} for _ in range(TURNS)]
        seconds = {
            name: statistics.median(x[name] for x in turns) / self.repeats for name in timers
        }
        ratio = min(t for name, t in seconds.items() if name != "snell") / seconds["snell"]
        rates = {f"{name}, TFLOP/s": operations / t / 1e12 for name, t in seconds.items()}
        return rates | {"ratio to the fastest peer": ratio}


def matmul(contest):
    size, graph = 256 if contest.options.small else 4096, snell.Graph()
    a, b = contest.random(size, size), contest.random(size, size)
    left, right = (graph.input(name, a.shape, contest.dtype) for name in "ab")
    graph.output("y", left @ right)
    ours = functools.partial(contest.ours, graph, {"a": a, "b": b}, a.float() @ b.float())
    timers = {"snell": ours(contest.options.budget), "torch.matmul": contest.theirs(lambda: a @ b)}
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, SNELL_CACHE_DIR=folder, SNELL_LIBRARIES="1"):
            builder = registry.builder(settings.resolve(contest.options.device))
            (kernel,) = graph.compile(device=contest.options.device)._engine.executable.kernels
            for library in builder.hardware.libraries:
                builder.records.put(kernel.record, Record({"library": library}))
                timers[library] = ours(0)
        return contest.race(timers, 2 * size**3)


def attention(contest):
    heads, length, features = (2, 256, 64) if contest.options.small else (32, 4096, 128)
    inputs, graph = {name: contest.random(heads, length, features) for name in "qkv"}, snell.Graph()
    q, k, v = (graph.input(name, x.shape, contest.dtype).float() for name, x in inputs.items())
    places = snell.arange(length, dtype=snell.i32)
    scores = snell.where(places <= places[:, None], q @ k.mT * features**-0.5, -math.inf)
    graph.output("y", (scores.softmax(-1).to(contest.dtype).float() @ v).to(contest.dtype))

    def peer(backend, dtype=inputs["q"].dtype):
        with sdpa_kernel(backend):
            batch = (x[None].to(dtype) for x in inputs.values())
            return torch.nn.functional.scaled_dot_product_attention(*batch, is_causal=True)[0]

    expected = peer(SDPBackend.MATH, torch.float32)
    timers = {"snell": contest.ours(graph, inputs, expected, contest.options.budget)}
    for name in ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"):
        # This build of PyTorch may lack it, for this GPU or this dtype.
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            timers[name.lower()] = contest.theirs(
                functools.partial(peer, getattr(SDPBackend, name))
            )
    return contest.race(timers, 2 * heads * length**2 * features)


def llama(contest):
    options, gpu = contest.options, contest.gpu
    config = synthetic.LLAMA_3_8B | ({} if contest.is_cuda else LLAMA_1B)
    config |= SMALL_LLAMA if options.small else {}
    graph = synthetic.graph(config, "q8_0")
    program = graph.compile(device=options.device, budget=options.budget)
    prompt, steps, depth = (20, 4, 100) if options.small else (512, 128, 4096)
    measure = functools.partial(benchmark.rates, program, config["vocab_size"], prompt, steps)
    rates, deep = measure(depth=0, repeats=3), measure(depth=depth, repeats=3)
    rates |= {f"{name} after {depth} tokens": x for name, x in deep.items()}
    embedding = config["vocab_size"] * config["hidden_size"] * 34 // 32  # a token reads one row
    read = calls.weight_bytes(program._engine.executable) - embedding
    rates["weights read for a token, GB"] = read / 1e9
    rates["weights read in decoding, GB/s"] = rates["decode_tokens_per_s"] * read / 1e9
    if contest.is_cuda:
        clock, bits = map(gpu.attribute, ("MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH"))
        rates["rated bandwidth, GB/s"] = clock * 1e3 * 2 * bits / 8 / 1e9
    if options.explain:
        report = program.explain(positions=np.array([steps // 2], np.int32), count=1)
        rates["kernels"] = report.text(details=False)
    return rates


BENCHMARKS = {x.__name__: x for x in (matmul, attention, llama)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--budget", type=float, default=120, help="seconds of search")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--explain", action="store_true", help="time Llama's kernels one by one")
    os.environ["SNELL_LIBRARIES"] = "0"  # the figures are for our own kernels
    torch.manual_seed(0)
    contest = Contest(parser.parse_args())
    print(json.dumps({"card": contest.gpu.name} | BENCHMARKS[contest.options.name](contest)))
