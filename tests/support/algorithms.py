"""Makes the planner take one algorithm, whatever its estimate says."""

import contextlib
from unittest import mock

import snell
from snell.compiler.algebra import heuristics
from snell.compiler.plan.heuristics import FusionRanker
from snell.driver import building
from support.compiling import calls


def rules_of(graph, target=None):
    return {rule for kernel in calls(graph, target) for rule in kernel.rules}


def graph_of(function, *shapes, dtype=snell.f32):
    graph = snell.Graph()
    inputs = [graph.input(f"x{n}", shape, dtype) for n, shape in enumerate(shapes)]
    graph.output("y", function(*inputs))
    return graph


@contextlib.contextmanager
def taking(name):
    """Wherever it applies. What is compiled so is cached apart from the planner's own choice."""
    fingerprint, taken = building.fingerprint, []

    def rank(self, ways, form):
        taken.extend({name} & ways.keys())
        return [name if name in ways else next(iter(ways))]

    with (
        mock.patch.object(heuristics, "WORTH_AN_ALGORITHM", 0),
        mock.patch.object(FusionRanker, "rank_algorithms", rank),
        mock.patch.object(building, "fingerprint", lambda x: fingerprint(x) + name.encode().hex()),
        mock.patch.object(building, "_recall", lambda *_: None),
    ):
        yield
    assert taken, f"{name} applied nowhere"
