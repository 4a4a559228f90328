"""Cuts a traced graph into segments that snell compiles, and what is left to PyTorch.

That is any operation that snell lacks, and what only describes memory. A result that is a view is
made by PyTorch from the tensor that it shows, so that it has eager's strides and aliases.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from snell.errors import UnsupportedError
from snell.interop.torch import symbols
from snell.interop.torch.dims import symbols_of
from snell.interop.torch.kinds import blank
from snell.interop.torch.loops import control
from snell.interop.torch.options import Options
from snell.interop.torch.placeholders import Placeholders
from snell.interop.torch.segment import Segment
from snell.interop.torch.translate import (
    RefusalError,
    Translator,
    is_assertion,
    is_check,
    is_view,
    root,
    traced,
)
from snell.ir import dtypes
from snell.tensor.tensor import zeros

aten = torch.ops.aten


class Kind(Enum):
    EAGER = auto()  # arguments and constants too
    COMPILED = auto()
    VIEW = auto()  # made wherever it is needed, from what it shows
    NUMBER = auto()  # likewise, from its symbols


def partition(
    module: fx.GraphModule,
    options: Options,
    placeholders: Placeholders,
    refused: Callable[[RefusalError], None],
) -> fx.GraphModule:
    control.forget_unread_numbers(module.graph)
    plan = _Plan(refused, options.fallback)
    for node in module.graph.nodes:
        plan.place(node)
    return fx.GraphModule(module, _Stitcher(plan, options, placeholders).graph)


class _Examples(dict[symbols.Symbol, Any]):
    def learn(self, value: Any) -> None:
        self.update({x: symbols.example(x, known) for x, known in symbols.free(value).items()})


class _Plan:
    """Each node's kind, and its stage: PyTorch runs its nodes of a stage, and then snell does."""

    def __init__(self, refused: Callable[[RefusalError], None], may_fall_back: bool) -> None:
        self.kinds: dict[fx.Node, Kind] = {}
        self.stages: dict[fx.Node, int] = {}
        self.binders: dict[symbols.Symbol, tuple[fx.Node, Callable[[Any], Any]]] = {}
        self.refused, self.latest, self.examples = refused, 0, _Examples()
        self.trial = Translator(
            self.examples,
            self._blank,
            lambda: zeros((), dtype=dtypes.i64),
            may_fall_back=may_fall_back,
        )

    def _blank(self, node: fx.Node) -> Any:
        if not isinstance(value := traced(node), torch.Tensor):
            raise NotImplementedError(f"it takes no {type(value).__name__}")
        return blank(self.trial.shape(value), value)

    def place(self, node: fx.Node) -> None:
        self.examples.learn(traced(node))
        self.kinds[node] = kind = self._kind(node)
        needs = self.needs(node)
        if kind is not Kind.EAGER:
            self.stages[node] = max((self.stages[x] for x in needs), default=0)
        elif node.op in ("placeholder", "get_attr"):
            self.stages[node] = 0
        else:  # these keep their order, since they may have effects
            later = (self.stages[x] + (self.kinds[self.base(x)] is Kind.COMPILED) for x in needs)
            self.stages[node] = self.latest = max([self.latest, *later])
        if kind is Kind.EAGER:
            self._bind(node)
        elif is_assertion(node):  # PyTorch runs nothing that comes after one which fails
            self.latest = max(self.latest, self.stages[node] + 1)

    def _kind(self, node: fx.Node) -> Kind:
        value = traced(node)
        if node.op != "call_function" or (is_check(node) and not is_assertion(node)):
            return Kind.EAGER
        if aten._linalg_check_errors.default in (node.target, *node.args[1:2]):
            return Kind.EAGER  # so that a failure is PyTorch's own `LinAlgError`
        if symbols.is_number(value) and getattr(node.target, "namespace", "aten") == "aten":
            if (
                isinstance(value, symbols.SYMBOLIC)
                and self.binders.keys() >= symbols.free(value).keys()
            ):
                return Kind.NUMBER
            if (
                not isinstance(node.target, torch._ops.OpOverload)
                or node.target.overloadpacket in _READS
            ):
                return Kind.EAGER
        if node.target is operator.getitem and self.kinds[node.all_input_nodes[0]] is Kind.EAGER:
            return Kind.EAGER
        if node.target is aten.as_strided.default and self.kinds[root(node)] is Kind.EAGER:
            return Kind.EAGER  # it may reach parts of the memory that no argument shows
        try:
            self.trial.add(node)
            if symbols.free(value).keys() - self.binders.keys():
                raise RefusalError(node, "its shape depends on data")
        except RefusalError as refusal:
            self.trial.values.pop(node, None)
            if not is_view(node):
                self.refused(refusal)
            return Kind.EAGER
        return Kind.VIEW if is_view(node) else Kind.COMPILED

    def base(self, node: fx.Node) -> fx.Node:
        while self.kinds[node] is Kind.VIEW:
            node = node.all_input_nodes[0]
        return node

    def readers(self, node: fx.Node) -> Iterator[fx.Node]:
        """Of its elements, through any views."""
        for user in node.users:
            if self.kinds[user] is Kind.VIEW:
                yield from self.readers(user)
            elif self.kinds[user] is not Kind.NUMBER:
                yield user

    def in_place(self, written: Mapping[fx.Node, fx.Node]) -> dict[fx.Node, fx.Node]:
        """The arguments whose memory their new values may take. No later stage reads the old
        value, and PyTorch makes no alias of either."""
        if any(map(is_assertion, self.kinds)):  # a call that one refuses must write nothing
            return {}

        def is_safe(new: fx.Node, old: fx.Node) -> bool:
            output = new.graph.output_node()
            results = [x for x in tree_leaves(output.args) if isinstance(x, fx.Node)]
            before, after = set(self.readers(old)), set(self.readers(new)) - {output}
            return (
                all(self.kinds[x] is Kind.COMPILED for x in (new, *before, *after))
                and all(self.stages[x] <= self.stages[new] for x in before)
                and list(map(self.base, results)).count(new) == 1
            )

        return {new: old for new, old in written.items() if is_safe(new, old)}

    def needs(self, node: fx.Node) -> list[fx.Node]:
        """Its arguments, and what gives its symbols their values."""
        if (kind := self.kinds[node]) is Kind.EAGER:
            return node.all_input_nodes
        own = symbols.free(traced(node)) if kind is Kind.NUMBER else symbols_of([node])
        for symbol in own.keys() - self.binders.keys():
            raise UnsupportedError(f"no argument gives size {symbol}, which {node.name} needs")
        arguments = [] if kind is Kind.NUMBER else node.all_input_nodes
        return [*arguments, *(self.binders[x][0] for x in own)]

    def _bind(self, node: fx.Node) -> None:
        for n, number in enumerate(_numbers(traced(node))):
            if (found := symbols.solved(number)) and found[0] not in self.binders:
                self.binders[found[0]] = node, _reader(n, *found[1:])


_READS = {
    aten._local_scalar_dense,
    aten.item,
    aten.sym_size,
    aten.sym_stride,
    aten.sym_numel,
    aten.sym_storage_offset,
}


def _numbers(value: Any) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return *value.shape, *value.stride(), value.storage_offset()
    return (value,)


def _reader(place: int, scale: int, offset: int) -> Callable[[Any], Any]:
    def symbol(value: Any) -> Any:
        number = _numbers(value)[place]
        return number if (scale, offset) == (1, 0) else (number - offset) // scale

    return symbol


class _Stitcher:
    """Writes the graph that PyTorch runs, in which each segment is one call."""

    def __init__(self, plan: _Plan, options: Options, placeholders: Placeholders) -> None:
        self.plan, self.options, self.placeholders = plan, options, placeholders
        self.graph, self.new = fx.Graph(), dict[Any, fx.Node]()
        self.order = {node: n for n, node in enumerate(plan.kinds)}
        self.in_place = plan.in_place(placeholders.written)
        self.shared = {
            base
            for node, kind in plan.kinds.items()
            if kind in (Kind.EAGER, Kind.COMPILED)
            for base in map(plan.base, node.all_input_nodes)
            if kind is Kind.EAGER or plan.stages[base] != plan.stages[node]
        }
        for stage in range(plan.latest + 1):
            own = [node for node in plan.kinds if plan.stages[node] == stage]
            for node in (x for x in own if plan.kinds[x] is Kind.EAGER):
                self.value(node)
            compiled = [x for x in own if plan.kinds[x] is Kind.COMPILED]
            if roots := [x for x in compiled if x in self.shared or is_assertion(x)]:
                self.segment(stage, roots)

    def value(self, node: fx.Node) -> fx.Node:
        if node not in self.new and self.plan.kinds[node] is Kind.NUMBER:
            number = traced(node)
            own = list(symbols.free(number))

            def size(*values: Any) -> Any:
                return symbols.value(number, dict(zip(own, values, strict=True)))

            self.new[node] = self.graph.call_function(size, self.symbols(own))
        elif node not in self.new:
            self.new[node] = self.graph.node_copy(node, self.value)
        return self.new[node]

    def symbols(self, wanted: Iterable[symbols.Symbol]) -> tuple[fx.Node, ...]:
        for symbol in (x for x in wanted if x not in self.new):
            node, read = self.plan.binders[symbol]
            self.new[symbol] = self.graph.call_function(read, (self.value(node),))
        return tuple(self.new[x] for x in wanted)

    def segment(self, stage: int, roots: list[fx.Node]) -> None:
        kinds, outputs = self.plan.kinds, [x for x in roots if not is_assertion(x)]
        inside, inputs, pending = set(roots), set[fx.Node](), list(roots)
        while pending:
            for x in set(pending.pop().all_input_nodes) - inside:
                if kinds[x] is Kind.VIEW or (kinds[x], self.plan.stages[x]) == (
                    Kind.COMPILED,
                    stage,
                ):
                    inside.add(x)
                    pending.append(x)
                elif not symbols.is_number(traced(x)) and not control.is_graph(x):
                    inputs.add(x)
        nodes, given = (sorted(x, key=self.order.__getitem__) for x in (inside, inputs))
        written = {
            new: old for new, old in self.in_place.items() if new in outputs and old in inputs
        }
        known = replace(self.placeholders, written=written)
        segment = Segment(nodes, given, outputs, known, self.options)

        def program(*arguments: Any) -> list[torch.Tensor]:
            return segment(*arguments)

        call = self.graph.call_function(
            program, (*map(self.value, given), *self.symbols(segment.symbols))
        )
        for n, node in enumerate(outputs):
            self.new[node] = self.graph.call_function(operator.getitem, (call, n))
