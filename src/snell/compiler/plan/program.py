"""Plans a whole program: each distinct region once, and the layouts of what regions share."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from snell.compiler.algebra.forms import forms
from snell.compiler.buckets import Bucket, buckets
from snell.compiler.estimates import typical
from snell.compiler.graph.regions import Partition, Region
from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer, Layout
from snell.compiler.kernel.lower import lower
from snell.compiler.link.executable import Named
from snell.compiler.plan.layouts import LayoutItems, division_free
from snell.compiler.plan.planner import Plan, plan
from snell.compiler.roles import IN_PLACE, Role
from snell.compiler.scheduler import Layouts, Scheduler
from snell.compiler.search.records import Records
from snell.ir.digest import digest
from snell.ir.graph import Node, Op
from snell.ir.symbolic import Var


class FinishedKernel(NamedTuple):
    kernel: Kernel  # with its layouts, and canonical names
    arguments: list[str]  # what the region calls each of its buffers


class RegionPlans:
    """The forms and plans of one distinct region in one bucket. Equal layers share them."""

    def __init__(
        self, key: str, region: Region, dims: Mapping[Var, Var], scheduler: Scheduler[Any]
    ) -> None:
        self.key, self.scheduler = key, scheduler
        self.elements = math.prod(map(typical, dims.values()))
        self.forms = forms(lower(region, {dim: narrowed.expr for dim, narrowed in dims.items()}))
        # Layouts follow the first plan, so that tuning one region changes no other's kernels.
        self.first = self.chosen = plan(self.forms, scheduler)
        reads = [x for kernel in self.first.kernels for x in terms.loads(kernel.stores)]
        self.reshaping_reads = {x.buffer.name: x for x in reads if division_free(x)}
        self.arranged = cache(lambda kernels, given: scheduler.arrange(kernels, dict(given)))
        self.finished = cache(self._finished)

    def follow(self, records: Records) -> None:
        recorded = records.get(self.key).choices
        if not recorded:
            self.chosen = self.first
        elif recorded != self.chosen.choices:
            self.chosen = plan(self.forms, self.scheduler, recorded)
        self.follows_record = recorded.items() <= self.chosen.choices.items()
        if not self.follows_record:
            records.report_unfit(self.key)

    def requests(self, given: LayoutItems) -> Layouts:
        """The layouts that its first plan asks for."""
        _, layouts = self.arranged(self.first.kernels, given)
        return layouts

    def _finished(
        self, kernels: tuple[Kernel, ...], given: LayoutItems, fixed: LayoutItems
    ) -> list[FinishedKernel]:
        arranged, requests = self.arranged(kernels, given)
        written = [b.name for x in kernels for b in x.writes if b.role not in IN_PLACE]
        layouts = {name: requests[name] for name in written if name in requests} | dict(fixed)
        laid_out = [self.scheduler.follow_layouts(x.laid_out(layouts)) for x in arranged]
        return [FinishedKernel(*kernel.canonical()) for kernel in laid_out]


@dataclass(frozen=True)
class Site:
    """A region at one place in a function."""

    plans: RegionPlans
    region: Region
    given: LayoutItems  # the layouts that its neighbours had settled before it,
    shared: LayoutItems  # and those of all the values that it has in common with them
    residents: dict[str, Named]  # the weights and state among its buffers


class ProgramPlan:
    def __init__(
        self,
        partitions: Collection[Partition],
        scheduler: Scheduler[Any],
        records: Records,
        known: dict[str, RegionPlans],
    ) -> None:
        """`known` has the regions that were planned before, and gets the new ones."""
        self.known = known
        self.partitions, self.scheduler, self.records = partitions, scheduler, records
        self.region_plans: dict[str, RegionPlans] = {}
        self.resident_layouts: dict[Named, Layout] = {}
        self._lay_out_residents()

    def _lay_out_residents(self) -> None:
        """All buckets share one copy of a weight or a state, so the first to ask has its way."""
        for site in self.all_sites():
            requests = site.plans.requests(site.given)
            for name in site.residents.keys() & requests.keys():
                self.resident_layouts.setdefault(site.residents[name], requests[name])
        for parts in self.partitions:
            for node in parts.function.sources(Op.WEIGHT):
                layout = self.scheduler.weight_layout(self.buffer(node))
                if layout != self.buffer(node).layout:
                    self.resident_layouts[Named(node.op, node.name)] = layout

    def buffer(self, node: Node) -> Buffer:
        """That of a weight or a state."""
        layout = self.resident_layouts.get(Named(node.op, node.name), Layout.plain(node.shape))
        return Buffer(node.name, node.shape, node.dtype, Role(node.op.name.lower()), layout)

    def follow_records(self) -> None:
        for plans in self.region_plans.values():
            plans.follow(self.records)

    def _plans(self, region: Region, parts: Partition, bucket: Bucket) -> RegionPlans:
        pairs = zip(parts.function.dims, bucket, strict=True)
        dims = {dim: narrowed for dim, narrowed in pairs if dim in region.dims}
        key = digest(f"plan {region.key} {[(dim.key, x.key) for dim, x in dims.items()]}")
        if key not in self.known:
            self.known[key] = RegionPlans(key, region, dims, self.scheduler)
            self.known[key].follow(self.records)
        return self.region_plans.setdefault(key, self.known[key])

    def all_sites(self) -> list[Site]:
        found = []
        for parts in self.partitions:
            for bucket in buckets(parts.function):
                found += self.sites(parts, bucket)
        return found

    def sites(self, parts: Partition, bucket: Bucket) -> list[Site]:
        """A function's regions in order. The one that writes a value chooses its layout, unless
        that would leave divisions in the address of a reader that reshapes it."""
        planned = [(region, self._plans(region, parts, bucket)) for region in parts.regions]
        reshaping_reads = {}
        for region, plans in planned:
            for name, read in plans.reshaping_reads.items():
                reshaping_reads[region.boundary.get(name)] = read

        layouts = {node: Layout.plain(node.shape) for node in parts.function.results}
        found = []
        for region, plans in planned:
            nodes = {
                name: x for name, x in region.boundary.items() if region.roles[x] is Role.SHARED
            }
            given = tuple((name, layouts[x]) for name, x in nodes.items() if x in layouts)
            requests = plans.requests(given)
            for name, node in nodes.items():
                layout = requests.get(name, Layout.plain(node.shape))
                if node in reshaping_reads:
                    layout = division_free(reshaping_reads[node], layout) or layout
                layouts.setdefault(node, layout)
            shared = tuple((name, layouts[x]) for name, x in nodes.items())
            found.append(Site(plans, region, given, shared, _residents(region, parts)))
        return found

    def kernels(self, site: Site, plan: Plan) -> list[FinishedKernel]:
        known = self.resident_layouts
        residents = tuple((name, known[x]) for name, x in site.residents.items() if x in known)
        fixed = site.shared + residents + plan.layouts
        return site.plans.finished(plan.kernels, site.given + plan.layouts, fixed)


def _residents(region: Region, parts: Partition) -> dict[str, Named]:
    nodes = {name: parts.states.get(node, node) for name, node in region.boundary.items()}
    return {name: Named(x.op, x.name) for name, x in nodes.items() if x.op in (Op.WEIGHT, Op.STATE)}
