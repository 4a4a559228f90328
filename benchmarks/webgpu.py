"""A 512³ matmul in f32 on WebGPU, before and after a search, beside the naive shader.

Each is timed as a whole call, from arrays on the host to an array on the host, in turns.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import snell
from snell.backends.webgpu.adapters import open_device

SIZE, TURNS = 512, 7


def naive(device):
    """One thread for each element, in workgroups of 16 by 16."""
    code = Path(__file__).with_name("naive_matmul.wgsl").read_text(encoding="utf-8")
    layout, pipeline = device.pipeline(code, ["read-only-storage"] * 2 + ["storage"])
    memories = [device.allocate(4 * SIZE * SIZE) for _ in range(3)]
    entries = [{"binding": n, "resource": {"buffer": x.pieces[0]}} for n, x in enumerate(memories)]
    group = device.own.create_bind_group(layout=layout, entries=entries)

    def run(a, b):
        for array, memory in zip((a, b), memories, strict=False):
            device.upload(array, memory)
        with device.commands() as encoder:
            work = encoder.begin_compute_pass()
            work.set_pipeline(pipeline)
            work.set_bind_group(0, group)
            work.dispatch_workgroups(SIZE // 16, SIZE // 16)
            work.end()
        return device.download(memories[2], a.nbytes).view(np.float32).reshape(a.shape)

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="webgpu")
    parser.add_argument("--budget", type=float, default=120)
    args, (a, b) = (
        parser.parse_args(),
        np.random.default_rng(0).standard_normal((2, SIZE, SIZE), "f"),
    )
    sides, times = {"naive": naive(device := open_device(args.device))}, {}
    for name, budget in (("first", 0), ("searched", args.budget)):
        sides[name] = snell.jit(lambda a, b: a @ b, device=args.device, budget=budget)
        sides[name](a, b)
    for name in [*sides] * TURNS:
        start, found = time.perf_counter(), sides[name](a, b)
        times.setdefault(name, []).append(time.perf_counter() - start)
        np.testing.assert_allclose(found, a @ b, atol=1e-3)
    print(device.name)
    for name, own in times.items():
        ratio = statistics.median(np.divide(times["naive"], own))
        print(f"{name:9}{statistics.median(own) * 1e3:8.1f} ms  {ratio:.2f} times as fast")


if __name__ == "__main__":
    main()
