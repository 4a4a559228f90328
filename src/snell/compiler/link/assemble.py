"""Strings a function's kernels together, with a slot in memory for each value."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from snell.compiler.buckets import Bucket
from snell.compiler.graph.pieces import Pieces, is_local
from snell.compiler.kernel.layout import Buffer
from snell.compiler.link.arena import Transient
from snell.compiler.link.executable import Assembly, Call, Named
from snell.compiler.link.in_place import in_place
from snell.compiler.link.launches import Launch, Value
from snell.compiler.link.waves import in_waves
from snell.ir.graph import ELEMENTWISE, SOURCES, Node
from snell.ir.symbolic import Shape


def assemble(pieces: Pieces, launches: Sequence[Sequence[Launch]], bucket: Bucket) -> Assembly:
    """`launches` has those of each piece."""
    waves, starts = list[list[Launch]](), list[int]()
    for parts, own in zip(pieces.parts, launches, strict=True):
        starts.append(len(waves))
        waves += in_waves(in_place(parts, own)) or [[]] * bool(pieces.loops)
    spans = [range(starts[x.span.start], starts[x.span.stop]) for x in pieces.loops]

    names: dict[Value, Value] = dict(pieces.names().items())
    buffers: dict[Value, Buffer] = {}
    used_in = defaultdict[Value, list[int]](list)
    for number, wave in enumerate(waves):
        for launch in wave:
            values = [names.get(x, x) for x in launch.values]
            for value, buffer in zip(values, launch.kernel.buffers, strict=True):
                buffers.setdefault(value, buffer)
                used_in[value].append(number)
            if _can_swap(launch):  # so the two must live equally long
                used_in[values[0]] += used_in[values[1]]
                used_in[values[1]] = used_in[values[0]]
    for loop, span in zip(pieces.loops, spans, strict=True):
        used_in[loop.flag].append(span.start)

    def slot(value: Value) -> Named | Transient:
        if isinstance(value, str) and value in pieces.whole.outputs:
            return Named(None, value)
        if isinstance(value, Node) and value.op in SOURCES:
            return Named(value.op, value.name)
        return Transient(buffers[value].nbytes, *_lifetime(used_in[value], spans))

    slots = {value: number for number, value in enumerate(buffers)}
    regions = {id(region): number for number, region in enumerate(pieces.regions)}

    def call(launch: Launch) -> Call:
        kernel, own = launch.kernel, tuple(slots[names.get(x, x)] for x in launch.values)
        region, suspects = regions.get(id(launch.region)), _suspects(launch)
        return Call(kernel, own, suspects, region, kernel.nodes, kernel.rules, _can_swap(launch))

    calls = tuple(tuple(map(call, wave)) for wave in waves)
    pairs = zip(pieces.loops, spans, strict=True)
    loops = tuple(replace(x, span=span, flag=slots.get(x.flag)) for x, span in pairs)
    return Assembly(bucket, calls, tuple(map(slot, buffers)), loops)


def _can_swap(launch: Launch) -> bool:
    return launch.region is None and is_local(launch.values[0])


def _lifetime(uses: Sequence[int], loops: Sequence[range]) -> tuple[int, int]:
    """What enters or leaves a loop lives through all of it."""
    first, last = min(uses), max(uses)
    crossed = [span for span in loops if (first in span) != (last in span)]
    return min([first, *(x[0] for x in crossed)]), max([last, *(x[-1] for x in crossed)])


def _suspects(launch: Launch) -> tuple[tuple[str, Shape], ...]:
    region = launch.region
    if region is None or not launch.kernel.can_fail:
        return ()
    nodes = [node for node in region.nodes if node.can_fail and node not in region.given]
    return tuple((x.origin, () if x.op in ELEMENTWISE else x.args[0].shape) for x in nodes)
