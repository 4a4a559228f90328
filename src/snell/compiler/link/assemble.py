"""Strings a function's kernels together, with a slot in memory for each value."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from snell.compiler.buckets import Bucket
from snell.compiler.graph.pieces import Loop, Pieces, is_local
from snell.compiler.kernel.layout import Buffer
from snell.compiler.link.arena import Transient
from snell.compiler.link.executable import Assembly, Call, Named
from snell.compiler.link.in_place import in_place, without_final_copies
from snell.compiler.link.launches import Launch, Value
from snell.compiler.link.waves import in_waves
from snell.ir.graph import ELEMENTWISE, SOURCES, Node
from snell.ir.symbolic import Shape


def assemble(pieces: Pieces, launches: Sequence[Sequence[Launch]], bucket: Bucket) -> Assembly:
    """`launches` has those of each piece."""
    placed = without_final_copies(pieces, list(map(in_place, pieces.parts, launches)))
    waves, starts = list[list[Launch]](), list[int]()
    for own in placed:
        starts.append(len(waves))
        waves += in_waves(own) or [[]] * bool(pieces.loops)
    spans = [range(starts[x.span.start], starts[x.span.stop]) for x in pieces.loops]

    buffers: dict[Value, Buffer] = {}
    for launch in (x for own in placed for x in own):
        for value, buffer in zip(launch.values, launch.kernel.buffers, strict=True):
            buffers.setdefault(value, buffer)
    used_in = defaultdict[Value, list[int]](list)
    for number, wave in enumerate(waves):
        for value in (value for launch in wave for value in launch.values):
            used_in[value].append(number)
    for loop, span in zip(pieces.loops, spans, strict=True):
        used_in[loop.flag].append(span.start)
    outputs: dict[Value, str] = {node: name for name, node in pieces.outputs.items()}

    def slot(value: Value) -> Named | Transient:
        if value in outputs:
            return Named(None, outputs[value])
        if isinstance(value, Node) and value.op in SOURCES and not is_local(value):
            return Named(value.op, value.name)
        return Transient(buffers[value].nbytes, *_lifetime(used_in[value], spans))

    slots = {value: number for number, value in enumerate(buffers)}
    regions = {id(region): number for number, region in enumerate(pieces.regions)}

    def call(launch: Launch) -> Call:
        kernel, own = launch.kernel, tuple(slots[value] for value in launch.values)
        region = regions.get(id(launch.region))
        return Call(kernel, own, _suspects(launch), region, kernel.nodes, kernel.rules)

    def linked(loop: Loop, span: range) -> Loop:
        return replace(loop, span=span, flag=slots.get(loop.flag))

    calls = tuple(tuple(map(call, wave)) for wave in waves)
    return Assembly(
        bucket, calls, tuple(map(slot, buffers)), tuple(map(linked, pieces.loops, spans))
    )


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
