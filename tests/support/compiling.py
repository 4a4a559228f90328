"""Ways into the compiler's stages, from a graph."""

import numpy as np

import snell
from snell import nn
from snell.backends import registry
from snell.backends.cpu.builder import CpuBuilder
from snell.backends.cpu.targets import usable_targets
from snell.compiler.pipeline import compile_functions
from snell.compiler.plan.planner import plan
from snell.driver import settings
from snell.store.cache import Cache
from snell.tuning.fixtures import Fixture
from support.devices import require_cpu


def builder(target=None):
    """`target` is a CPU's, or the name of a device."""
    if isinstance(target, str):
        return registry.builder(settings.resolve(target))
    require_cpu()
    chosen = settings.resolve()
    return CpuBuilder(target or usable_targets()[0], chosen.threads, Cache(chosen.cache))


def executable(graph, target=None):
    own = builder(target)
    return compile_functions({"main": graph._function()}, own.scheduler, own.records)


def calls(graph, target=None, bucket=0):
    """The kernels that a call runs, in order. Bucket 0 holds the largest sizes."""
    assembly = executable(graph, target).entries["main"].assemblies[bucket]
    return [call.kernel for call in assembly.calls]


def heaviest(graph, target=None, bucket=0):
    workload = builder(target).scheduler.workload
    return max(calls(graph, target, bucket), key=lambda kernel: workload(kernel).serial)


def verified_plan(*arguments):
    (result := plan(*arguments)).verify()
    return result


def problems(schedules, target=None):
    """What the search's own check finds wrong with each schedule of a kernel, if it runs it."""
    own, kernel = builder(target), schedules[0].kernel
    worker = own.worker(cold=False)()
    sizes = (37, "random"), (19, "extreme")
    fixtures = [Fixture.at(kernel, *x, worker.slack(kernel)) for x in sizes]
    return [
        next(filter(None, (worker.problem(x, binary) for x in fixtures if binary)), None)
        for binary in own.candidates(schedules, own.cache)
    ]


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def linear(quant, inputs=96, outputs=72, rows=None):
    """A linear layer, by default with any number of rows up to 300."""
    graph = snell.Graph()
    x = graph.input("x", (rows or graph.dim("m", max=300), inputs))
    weight = graph.weight("w", normal(outputs, inputs))
    graph.output("y", nn.Linear(weight if quant == "f32" else nn.quantise(weight, quant))(x))
    return graph


def cached_attention(context=200, kv_dtype=snell.f16):
    graph = snell.Graph()
    count = graph.dim("count", max=40)
    positions = graph.input("positions", (count,), snell.i32)
    q, k, v = (graph.input(name, (n, count, 32)) for name, n in zip("qkv", (6, 2, 2), strict=True))
    keys, values = (nn.KVCache(graph, x, (2, context, 32), kv_dtype) for x in ("keys", "values"))
    visible = snell.arange(context, dtype=snell.i32) <= positions[:, None]
    graph.output("y", nn.attention(q, keys(k, positions), values(v, positions), visible))
    return graph
