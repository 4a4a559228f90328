"""Collects the nodes and the constants of a file, and computes sizes in it."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from snell.ir import dtypes
from snell.ir.dtypes import Array, DType
from snell.ir.symbolic import Atom, Compound, Expr, Size, Var, as_expr
from snell.onnx import elements

OLDEST_OPSET = 13


def carrier(dtype: DType) -> DType:
    """That holds its values between nodes, since runtimes have few kernels for the others."""
    if dtype.is_integer:
        return dtypes.i32 if dtypes.i32.holds(dtype.range) else dtypes.i64
    return dtypes.widened(dtype)


class Writer:
    def __init__(self, taken: Iterable[str]) -> None:
        self.nodes = self._outermost = list[NodeProto]()
        self.constants: list[TensorProto] = []
        self.needs: dict[int, str] = {}  # opsets, and what asks for each
        self.dims: dict[Var, str] = {}  # the value of each, with one element
        self._taken, self._count = set(taken), itertools.count()
        self._known: dict[object, str] = {}
        self._reshaped: dict[str, tuple[str, Sequence[Size]]] = {}  # from what, of which shape

    def fresh(self, stem: str) -> str:
        names = (f"{stem}_{n}" for n in self._count)
        return next(name for name in names if name not in self._taken)

    def __call__(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.many(1, operator, *inputs, **attributes)[0]

    def many(self, count: int, operator: str, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [self.fresh(operator.lower()) for _ in range(count)]
        self.nodes.append(helper.make_node(operator, inputs, outputs, outputs[0], **attributes))
        return outputs

    def need(self, opset: int, what: str) -> None:
        self.needs.setdefault(opset, what)

    @contextlib.contextmanager
    def into(self, nodes: list[NodeProto]) -> Iterator[None]:
        outer, self.nodes = self.nodes, nodes
        try:
            yield
        finally:
            self.nodes = outer

    def array(self, array: Array, stem: str = "constant") -> str:
        self.constants.append(numpy_helper.from_array(array, name := self.fresh(stem)))
        return name

    def constant(self, values: Any, dtype: DType = dtypes.i64) -> str:
        array = np.array(values, dtype.numpy)
        key = dtype, array.shape, array.tobytes()
        return self._known.get(key) or self._known.setdefault(key, self.array(array))

    def number(self, value: Any, dtype: DType) -> str:
        """In the dtype's carrier."""
        return self.constant(carrier(dtype).convert(value), carrier(dtype))

    def cast(self, name: str, *dtypes_in_turn: DType) -> str:
        """From the first of these, through the others."""
        for old, new in itertools.pairwise(dtypes_in_turn):
            name = name if old == new else self("Cast", name, to=elements.of(new))
        return name

    def sizes(self, sizes: Sequence[Size]) -> str:
        """As a row of i64."""
        own = tuple(map(as_expr, sizes))
        if all(size.is_constant for size in own):
            return self.constant([size.lo for size in own])
        if own not in self._known:
            with self.into(self._outermost):  # where every subgraph can read it
                parts = [self.sizes([x]) for x in own] if len(own) > 1 else []
                self._known[own] = self("Concat", *parts, axis=0) if parts else self._size(own[0])
        return self._known[own]

    def scalar(self, size: Size) -> str:
        value = as_expr(size)
        return self("Squeeze", self.sizes([value])) if value.leaves else self.constant(value.lo)

    def _size(self, size: Expr) -> str:
        terms = []
        for monomial, scale in size.terms.items():
            factors = [
                *map(self._atom, monomial),
                *[self.constant([scale])] * (scale != 1 or not monomial),
            ]
            terms.append(reduce(lambda a, b: self("Mul", a, b), factors))
        return reduce(lambda a, b: self("Add", a, b), terms)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self.dims[atom]
        assert isinstance(atom, Compound)
        a, b = self.sizes([atom.a]), self.sizes([atom.b])
        if atom.op == "//":  # ONNX's quotient is rounded towards zero, and its remainder down
            return self("Div", a if atom.a.lo >= 0 else self("Sub", a, self("Mod", a, b)), b)
        return self({"%": "Mod", "min": "Min", "max": "Max"}[atom.op], a, b)

    def reshape(self, name: str, old: Sequence[Size], new: Sequence[Size]) -> str:
        """One that follows another starts from where that did."""
        if tuple(old) == tuple(new):
            return name
        source, first = self._reshaped.get(name, (name, old))
        if tuple(first) == tuple(new):
            return source
        may_be_empty = any(as_expr(size).lo < 1 for size in new)
        if may_be_empty:
            self.need(14, "a tensor that may be empty")
        result = self(
            "Reshape", source, self.sizes(new), **{"allowzero": 1} if may_be_empty else {}
        )
        self._reshaped[result] = source, first
        return result


def live(nodes: Sequence[NodeProto], wanted: set[str]) -> list[NodeProto]:
    """Those that the wanted values need. All that they read is added to those."""
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(node.input)
            for graph in (x.g for x in node.attribute if x.HasField("g")):
                wanted.update(x.name for x in graph.output)
                inner = live(list(graph.node), wanted)
                del graph.node[:]
                graph.node.extend(inner)
            kept.append(node)
    return kept[::-1]
