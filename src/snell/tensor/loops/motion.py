"""Code motion: which of a step's work is done before its loop, or after it, for all steps at once.

| Work that depends on | Is done |
|---|---|
| Neither the carries nor the slices | Once, before the loop |
| The slices alone | Before the loop, as a batch, if that is faster and takes memory in proportion |
| The carries, and no later step needs it | After the loop, on the same terms |

A carry that only adds up a term of each step is of the last kind. That is how the gradient of a
weight becomes one product.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from snell.compiler.graph.fold import foldable
from snell.compiler.graph.heuristics import OVERSIZED_BYTES, OVERSIZED_RATIO, base, summed_products
from snell.ir.graph import CONTROL, FLOAT_FUNCTIONS, REDUCTIONS, VIEWS, Node, Op, needed
from snell.ir.symbolic import Expr, maximum, product
from snell.tensor import closing
from snell.tensor.base import ORIGIN, _Twin
from snell.tensor.batching import Batching
from snell.tensor.loops.subgraph import Subgraph, computed_from, made_since
from snell.tensor.tensor import Tensor

SMALL = 4096  # elements. Work on so few is mostly its launch, and fills no vectors or threads
_LINEAR = {Op.ADD, Op.RESHAPE, Op.PERMUTE, Op.SLICE}


def _elements(node: Node) -> int:
    return product(node.shape).hi


def _original(node: Node) -> Node:
    while isinstance(node, _Twin) and node.original:
        node = node.original
    return node


@dataclass
class Flat:
    """A body as it is computed, without the twins that define its derivatives."""

    start: int
    params: list[Node]
    nodes: list[Node]
    outputs: list[Node]
    checks: list[Node]
    marks: list[int]
    graph: Any

    @staticmethod
    def of(traced: Subgraph, init: Sequence[Tensor], outputs: Sequence[Tensor]) -> Flat:
        """A carry that a step hands on unchanged is read as its first value."""
        carries = zip(traced.params, outputs, init, strict=False)
        fixed = {x._node: z._node for x, y, z in carries if _original(y._node) is x._node}
        own = traced.checks, traced.marks, traced.graph
        return Flat.made(traced.start, traced.params, outputs, *own, fixed)

    @staticmethod
    def made(
        start: int,
        params: Sequence[Tensor],
        outputs: Sequence[Tensor],
        checks: Sequence[Node],
        marks: list[int],
        graph: Any,
        fixed: dict[Node, Node] | None = None,
    ) -> Flat:
        new, nodes, roots = dict(fixed or {}), [], [x._node for x in outputs]
        for node in made_since(start, [*roots, *checks], computed_from):
            args = tuple(new.get(x, x) for x in computed_from(node))
            if isinstance(node, _Twin):
                (new[node],) = args
            else:
                new[node] = node if args == node.args else replace(node, args=args)
                nodes.append(new[node])
        roots, checks = ([new.get(x, x) for x in own] for own in (roots, checks))
        return Flat(start, [x._node for x in params], nodes, roots, checks, marks, graph)

    def unguarded_if_empty(self, length: Expr) -> Flat:
        """A step may index a tensor that is empty when there is no step."""
        varying, new = self.varying(self.params), dict[Node, Node]()
        for node in self.nodes:
            new[node] = replace(node, args=tuple(new.get(x, x) for x in node.args))
            if node in varying and node.op in (Op.GATHER, Op.SCATTER):
                guards = (replace(x, slack=maximum(x.slack, -length)) for x in node.guards)
                new[node] = replace(new[node], guards=tuple(guards))
        outputs, checks = ([new.get(x, x) for x in own] for own in (self.outputs, self.checks))
        return replace(self, nodes=list(new.values()), outputs=outputs, checks=checks)

    def varying(self, sources: Iterable[Node]) -> set[Node]:
        """Its nodes that depend on these. A check or a rival counts, so it stays where it is."""
        found = {*sources, *self.checks, *(x for x in self.nodes if x.op is Op.EITHER)}
        for node in self.nodes:
            if not found.isdisjoint(node.args):
                found.add(node)
        return found.intersection(self.nodes)

    def folded(self) -> set[Node]:
        """Its nodes that can be computed at load time, and those that they need."""
        own, fixed = set(self.nodes), set[Node]()
        for node in (x for x in self.nodes if not x.can_fail):
            if all(x in fixed if x in own else _is_fixed(x) for x in node.args):
                fixed.add(node)
        loaded = foldable(closing.ancestry(fixed)) & fixed
        return fixed.intersection(closing.ancestry(loaded))

    def has_costly_invariants(self) -> bool:
        invariants = set(self.nodes) - self.varying(self.params)
        working = (x for x in invariants if x.args and x.op not in VIEWS)
        costly = {x for x in working if x.can_fail or max(map(_elements, (x, *x.args))) > SMALL}
        return bool(costly and costly - self.folded())


def _is_fixed(node: Node) -> bool:
    """Whether it is made from weights and constants alone."""
    seen, pending = {node}, [node]
    while pending:
        node = pending.pop()
        if node.op in (Op.INPUT, Op.STATE) or node.op in CONTROL:
            return False
        fresh = set(node.args) - seen
        seen |= fresh
        pending += fresh
    return True


class Moves:
    """What leaves the body of a scan. `flat` gives the next carries, and then what is stacked."""

    def __init__(self, flat: Flat, carried: int, xs: Sequence[Tensor], length: Expr) -> None:
        self.flat, self.length = flat, length
        self.carries, self.xs = (
            flat.params[:carried],
            dict(zip(flat.params[carried:], xs, strict=True)),
        )
        self.nexts, self.ys = flat.outputs[:carried], flat.outputs[carried:]
        self.recurrent = flat.varying(self.carries) | set(self.carries)
        self.varying = flat.varying(flat.params) | set(flat.params)
        self.products = set(summed_products(flat.nodes).values())
        # The history of the carries is among the ys, and is no measure of what the user stores.
        given = [*self.xs, *self.ys[: len(self.ys) - carried]]
        in_any_case = 8 * OVERSIZED_BYTES // length.hi
        self.most_bits = max(OVERSIZED_RATIO * sum(x.bits for x in given), in_any_case)
        self.batchable = set(self.xs)  # of what depends on the slices alone
        self.hoisted = self._hoisted()
        self.terms = self._terms()
        self.sunk, self.stacked = self._sunk()

    def _can_batch(self, node: Node) -> bool:
        is_stored = node.op not in VIEWS and node not in self.products
        is_plain = node.op not in (*CONTROL, Op.RESULT, Op.EITHER)
        fits = not is_stored or node.bits <= self.most_bits
        return is_plain and fits and node not in self.flat.checks

    def _shares_an_operand(self, node: Node) -> bool:
        """Whether it sums products with what all steps have in common, as a layer does."""
        factors = base(node.args[0]) if node.op is Op.SUM_REDUCE else None
        if factors is None or factors not in self.products:
            return False
        return any(x not in self.varying and base(x).op is not Op.CONST for x in factors.args)

    def _hoisted(self) -> set[Node]:
        """What is worth having for all steps. An outer product is cheaper to make than to load."""
        found, gains = set[Node](), set[Node]()
        made_from = {x: _elements(x) for x in self.xs}  # elements, of what would be loaded instead
        for node in (x for x in self.flat.nodes if x in self.varying and x not in self.recurrent):
            args = [x for x in node.args if x in self.varying]
            if not (self.batchable.issuperset(args) and self._can_batch(node)):
                continue
            self.batchable.add(node)
            is_layer = self._shares_an_operand(node)
            is_work = node.op in FLOAT_FUNCTIONS or node.op in REDUCTIONS
            if (
                is_layer
                or (is_work and _elements(node.args[0]) <= SMALL)
                or gains.intersection(args)
            ):
                gains.add(node)
            made_from[node] = max(made_from[x] for x in args)
            is_stored = node.op not in VIEWS and node not in self.products
            if is_stored and node in gains and (is_layer or _elements(node) <= made_from[node]):
                found.add(node)
                made_from[node] = _elements(node)
        return found

    def _terms(self) -> dict[Node, Node]:
        """For each carry that nothing reads but its own sum, the term that a step adds to it."""
        reads = Counter(arg for node in self.flat.nodes for arg in node.args)
        reads.update(self.flat.outputs)
        found = {}
        for carry, after in zip(self.carries, self.nexts, strict=True):
            is_sum = after.op is Op.ADD and carry in after.args and after.dtype.is_float
            if is_sum and reads[after] == 1 and reads[carry] == 2:  # its history is the other read
                found[carry] = after.args[after.args[0] is carry]
        return found

    @cached_property
    def _spine(self) -> set[Node]:
        """What a later step needs."""
        pairs = zip(self.carries, self.nexts, strict=True)
        roots = [*(after for carry, after in pairs if carry not in self.terms), *self.flat.checks]
        found = needed(self.flat.nodes, roots)
        stored = (x for x in found if x.op not in VIEWS and x not in self.products)
        return self.recurrent.intersection([*stored, *self.carries])

    def _tail(self, value: Node) -> tuple[set[Node], set[Node]]:
        """The nodes that only it needs, and what those read of the rest of the step."""
        tail, edge, pending = set[Node](), set[Node](), [value]
        while pending:
            node = pending.pop()
            if node in self._spine:
                edge.add(node)
            elif node in self.varying and node not in self.batchable and node not in tail:
                tail.add(node)
                pending += node.args
        return tail, edge

    def _summands(self, term: Node) -> set[Node]:
        """The nodes at the end of a term that can be applied to its sum over the steps."""
        found, pending = set[Node](), [term]
        while pending:
            node = pending.pop()
            if node not in found:
                found.add(node)
                pending += node.args if self._is_linear(node) else ()
        return found

    def _is_linear(self, node: Node) -> bool:
        """Whether its sum over the steps is the same operation on its arguments' sums."""
        if node in self._spine or node in self.xs or node not in self.varying:
            return False
        if node.op is Op.CAST:
            return node.args[0].dtype.is_float and node.attrs == (None,)
        return node.op in _LINEAR or (node.op is Op.PAD and node.attrs[2] == 0)

    def _sunk(self) -> tuple[set[Node], list[Node]]:
        """The ys and terms that are made after the loop, and all that the loop has to stack."""
        sunk, stacked = set[Node](), dict[Node, None]()
        waiting = []
        for value in dict.fromkeys([*self.terms.values(), *self.ys]):
            tail, edge = self._tail(value)
            summed = self._summands(value) if value not in self.ys else set()
            unstored = (x for x in summed if self._is_linear(x) or x.op in (Op.SUM_REDUCE, Op.MUL))
            can_move = all(map(self._can_batch, tail.difference(unstored)))
            if not can_move or sum(x.bits for x in edge) > self.most_bits or value in edge:
                continue
            is_outer = any(x in summed and self._is_outer(x) for x in tail)
            if is_outer or any(map(self._shares_an_operand, tail)):
                sunk.add(value)
                stacked |= dict.fromkeys(sorted(edge, key=lambda x: x.serial))
            else:
                waiting.append((value, edge))
        # What needs nothing more to be stacked costs nothing to move.
        sunk.update(value for value, edge in waiting if edge <= stacked.keys())
        return sunk, list(stacked | dict.fromkeys(x for x in self.ys if x not in sunk))

    def _is_outer(self, node: Node) -> bool:
        """Whether it is a product of two operands that are each used many times."""
        factors = base(node.args[0]) if node.op is Op.SUM_REDUCE else node
        if factors.op is not Op.MUL:
            return False
        return all(_elements(base(x)) < _elements(x) and x in self.varying for x in factors.args)

    def before(self) -> dict[Node, Tensor]:
        """Each node that the loop takes as a slice, and what it is a slice of."""
        batch = self._batching({})
        roots = [*self.nexts, *self.stacked, *self.flat.checks]
        read = needed([*self.xs, *self.flat.nodes], roots, self.hoisted)
        return {x: batch(self._tensor(x)) for x in read if x in self.hoisted or x in self.xs}

    def after(self, init: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        """The last carries and the ys, from the results of the loop itself."""
        stacks = dict(zip(self.stacked, results[len(init) :], strict=True))
        batch, totals = self._batching(stacks), dict[Node, Tensor]()

        def total(node: Node) -> Tensor:
            if node not in totals:
                token = ORIGIN.set(node.origin)
                totals[node] = summed(node)
                ORIGIN.reset(token)
            return totals[node]

        def summed(node: Node) -> Tensor:
            op, attrs = node.op, node.attrs
            if node not in stacks and self._is_linear(node):
                args = list(map(total, node.args))
            elif op is Op.SUM_REDUCE and node in self.varying - self._spine - stacks.keys():
                whole = batch(self._tensor(node.args[0]))
                if attrs[0] == 0:  # one long sum is tiled better than two that are nested
                    args = [whole.flatten(0, 1)]
                else:
                    args, attrs = [whole], (0, *(n + 1 for n in attrs))
            else:
                op, args, attrs = Op.SUM_REDUCE, [batch(self._tensor(node))], (0,)
            return Tensor._make(op, args, node.shape, node.dtype, attrs, node.guards)

        last = [
            first + total(self.terms[carry]) if self.terms.get(carry) in self.sunk else result
            for carry, first, result in zip(self.carries, init, results, strict=False)
        ]
        return [*last, *(batch(self._tensor(y)) for y in self.ys)]

    def _batching(self, stacks: dict[Node, Tensor]) -> Batching:
        pairs = ((self._tensor(x), whole) for x, whole in (self.xs | stacks).items())
        return Batching(pairs, self.length)

    def _tensor(self, node: Node) -> Tensor:
        return Tensor(node, self.flat.graph)
