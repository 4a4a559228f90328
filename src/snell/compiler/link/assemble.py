"""Strings a function's kernels together, with a slot in memory for each value."""

from collections import defaultdict
from collections.abc import Sequence

from snell.compiler.buckets import Bucket
from snell.compiler.graph.regions import Partition
from snell.compiler.kernel.layout import Buffer
from snell.compiler.link.arena import Transient
from snell.compiler.link.executable import Assembly, Call, Named
from snell.compiler.link.in_place import in_place
from snell.compiler.link.launches import Launch, Value
from snell.compiler.link.waves import wave_numbers
from snell.ir.graph import ELEMENTWISE, SOURCES, Node
from snell.ir.symbolic import Shape


def assemble(parts: Partition, launches: Sequence[Launch], bucket: Bucket) -> Assembly:
    launches = in_place(parts, launches)
    numbers = wave_numbers(launches)
    buffers: dict[Value, Buffer] = {}
    used_in = defaultdict[Value, list[int]](list)
    for launch, wave in zip(launches, numbers, strict=True):
        for value, buffer in zip(launch.values, launch.kernel.buffers, strict=True):
            buffers.setdefault(value, buffer)
            used_in[value].append(wave)

    outputs: dict[Value, str] = {node: name for name, node in parts.function.outputs.items()}

    def slot(value: Value) -> Named | Transient:
        if value in outputs:
            return Named(None, outputs[value])
        if isinstance(value, Node) and value.op in SOURCES:
            return Named(value.op, value.name)
        return Transient(buffers[value].nbytes, min(used_in[value]), max(used_in[value]))

    slot_numbers = {value: number for number, value in enumerate(buffers)}
    region_numbers = {id(region): number for number, region in enumerate(parts.regions)}
    waves: list[list[Call]] = [[] for _ in range(max(numbers, default=-1) + 1)]
    for launch, wave in zip(launches, numbers, strict=True):
        kernel, region = launch.kernel, region_numbers.get(id(launch.region))
        slots = tuple(slot_numbers[value] for value in launch.values)
        waves[wave].append(
            Call(kernel, slots, _suspects(launch), region, kernel.nodes, kernel.rules)
        )
    return Assembly(bucket, tuple(map(tuple, waves)), tuple(map(slot, buffers)))


def _suspects(launch: Launch) -> tuple[tuple[str, Shape], ...]:
    region = launch.region
    if region is None or not launch.kernel.can_fail:
        return ()
    nodes = [node for node in region.nodes if node.can_fail and node not in region.given]
    return tuple((x.origin, () if x.op in ELEMENTWISE else x.args[0].shape) for x in nodes)
