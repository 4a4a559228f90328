"""The shape of a compiled call: its regions before and after fusion, and its arena."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from snell.compiler.graph.pieces import trips
from snell.compiler.graph.regions import Region
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.arena import Transient
from snell.compiler.link.executable import Assembly, Call, Named
from snell.explain.findings import Arena, KernelReport, Lifetime, RegionReport, Vertex
from snell.explain.lines import base, line, lines
from snell.explain.text import where
from snell.ir.graph import SOURCES, VIEWS, Node, Op
from snell.ir.symbolic import Var

Reports = Mapping[Kernel, KernelReport]


def regions(
    parts: Sequence[Region], assembly: Assembly, reports: Reports, sizes: Mapping[Var, int]
) -> tuple[RegionReport, ...]:
    """In the order in which they first run. Those that became the same kernels are given once."""
    calls = defaultdict[int, list[Call]](list)
    runs = {}  # of each region, in one call
    for number, wave in enumerate(assembly.waves):
        for call in wave:
            if call.region is not None:
                calls[call.region].append(call)
                runs[call.region] = trips(assembly.loops, number, lambda x: x.evaluate(sizes))
    repeats = defaultdict[object, list[int]](list)
    for number, own in calls.items():
        repeats[parts[number].key, frozenset(call.kernel for call in own)].append(number)

    def report(number: int, count: int) -> RegionReport:
        region, own = parts[number], calls[number]
        share = sum(reports[x.kernel].share / max(reports[x.kernel].calls, 1) for x in own) * count
        work = lines((node for node in region.nodes if node not in region.given), sizes)
        before, after = _primitives(region, own, reports, sizes), _kernels(own, assembly, reports)
        return RegionReport(count, share, next(iter(work), None), before, after)

    return tuple(
        report(numbers[0], sum(map(runs.__getitem__, numbers))) for numbers in repeats.values()
    )


def _primitives(
    region: Region, calls: Iterable[Call], reports: Reports, sizes: Mapping[Var, int]
) -> tuple[Vertex, ...]:
    """Views and constants are no work, and are left out."""
    takers = defaultdict[Node, dict[str, None]](dict)
    for call in calls:
        for position in call.nodes:
            takers[region.nodes[position]][reports[call.kernel].name] = None
    numbers: dict[Node, int] = {}
    vertices = []
    for node in region.nodes:
        if node.op in VIEWS or node.op is Op.CONST:
            continue
        form = f"{node.dtype}{[size.evaluate(sizes) for size in node.shape]}"
        if node in region.given:
            kind = node.op.name.lower() if node.op in SOURCES else "earlier"
            is_named = node.op in SOURCES and not node.name.startswith("folded ")
            vertices.append(Vertex(kind, f"{node.name} {form}" if is_named else form, (), ()))
        else:
            inputs = dict.fromkeys(numbers[x] for x in map(base, node.args) if x in numbers)
            origin = line(node.origin)
            detail = f"{form}\n{where(origin)}  {origin.text}" if origin else form
            vertices.append(Vertex(node.op.name.lower(), detail, (*takers[node],), (*inputs,)))
        numbers[node] = len(vertices) - 1
    return tuple(vertices)


def _kernels(calls: Iterable[Call], assembly: Assembly, reports: Reports) -> tuple[Vertex, ...]:
    """Weights are left out: nearly every kernel reads some."""
    writers: dict[int, int] = {}  # the vertex that last wrote each slot
    vertices: list[Vertex] = []
    for call in calls:
        slots = dict(zip(call.kernel.buffers, call.slots, strict=True))
        inputs = []
        for number in (slots[buffer] for buffer in call.kernel.reads):
            slot = assembly.slots[number]
            if number not in writers:
                if isinstance(slot, Named) and slot.kind is Op.WEIGHT:
                    continue
                writers[number] = len(vertices)
                if isinstance(slot, Named):
                    vertices.append(Vertex(slot.name, str(slot), (), ()))
                else:
                    vertices.append(Vertex("earlier", "", (), ()))
            inputs.append(writers[number])
        writers |= {slots[buffer]: len(vertices) for buffer in call.kernel.writes}
        report = reports[call.kernel]
        detail = "\n".join(report.buffers[: len(call.kernel.writes)])
        vertices.append(Vertex(report.name, detail, (report.name,), (*dict.fromkeys(inputs),)))
    return tuple(vertices)


def arena(assembly: Assembly, reports: Reports, dims: Mapping[Var, int]) -> Arena:
    offsets, total = assembly.arena([dims[dim] for dim in assembly.dims])
    writers: dict[int, str] = {}
    for call in assembly.calls:
        for number in call.slots:  # its first user writes it
            writers.setdefault(number, reports[call.kernel].name)
    buffers = (
        Lifetime(offsets[n], slot.nbytes.evaluate(dims), slot.first, slot.last, writers[n])
        for n, slot in enumerate(assembly.slots)
        if isinstance(slot, Transient)
    )
    return Arena(total, len(assembly.waves), tuple(buffers))
