"""Naive causal attention becomes flash attention, by general rules and loop rewrites."""

import math

from discoveries import arguments
from steps import Lab

import snell
from snell.compiler.algebra.forms import forms
from snell.compiler.graph.regions import partition
from snell.compiler.kernel.lower import lower
from snell.compiler.plan.planner import plan
from snell.compiler.search.candidates import propose
from snell.schedulers import stages
from snell.schedulers.cpu.schedule import CpuSchedule

options = arguments(__doc__, size=1024)
graph, tokens = snell.Graph(), options.size
q, k, v = (graph.input(name, (2, tokens, 64)) for name in "qkv")
seen = snell.arange(tokens) <= snell.arange(tokens)[:, None]
graph.output("y", snell.where(seen, q @ k.mT / 8, -math.inf).softmax(-1) @ v)


def describe(kernels):
    cut = (stage for kernel in kernels for stage in stages.cut(kernel))
    passes = sum(any(axis.extent == tokens for axis in stage.walked) for stage in cut)
    return f"kernels: {len(kernels)}, passes over the keys: {passes}"


with Lab() as lab:
    (region,) = partition(graph._function()).regions
    definitions = lower(region, {})
    print("As written:", *definitions, sep="\n")
    print("\nPlans, each with its first schedules:")
    plans = {"every value stored": definitions}
    for name, form in forms(definitions).items():
        kernels = plan({name: form}, lab.scheduler, {"form": name}).kernels
        rules = ", ".join(sorted({rule for kernel in kernels for rule in kernel.rules}))
        plans[f"{name}, by {rules}" if rules else f"{name}, fused"] = kernels
    naive = [CpuSchedule.naive(x.canonical()[0], lab.hardware) for x in definitions]
    lab.show("every value stored, by naive loops", naive)
    for name, kernels in plans.items():
        schedules = [propose(x.canonical()[0], lab.scheduler).schedule for x in kernels]
        lab.show(f"{name} ({describe(kernels)})", schedules)

    kernels = lab.kernels(graph, options.budget)
    print(f"\nThe search kept this ({describe(kernels)}):")
    for kernel in kernels:
        print(kernel)
        lab.gains(kernel)
        print("\nThe winner, with the time after each stage's rewrites:")
        lab.replay(kernel, together=lambda step: step.stage)
