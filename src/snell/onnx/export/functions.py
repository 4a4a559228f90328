"""Writes each node of a function, and of the bodies of its loops and branches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.graph import CONTROL, ELEMENTWISE, REDUCTIONS, Combiner, Function, Node, Op
from snell.ir.symbolic import Expr, Shape, Size, as_expr, product
from snell.onnx import elements
from snell.onnx.export import arithmetic
from snell.onnx.export.reductions import in_signed_order, reduced
from snell.onnx.export.values import Value, compact, merged, split, whole
from snell.onnx.export.writer import Writer, carrier

SCATTER_OPSETS = {"add": 16, "max": 18}
BEFORE_ALL = -(1 << 63)  # the end of a slice that runs backwards to the first element


def declared(name: str, dtype: DType, shape: Sequence[Size]) -> ValueInfoProto:
    sizes = [str(x) if as_expr(x).leaves else as_expr(x).lo for x in shape]
    return helper.make_tensor_value_info(name, elements.of(dtype), sizes)


class Translator:
    """`sources` has the value of each input and state, in its carrier."""

    def __init__(self, write: Writer, function: Function, sources: Mapping[Node, Value]) -> None:
        self.write, self.values = write, dict(sources)
        self._results: dict[Node, list[str]] = {}
        self._counts: set[str] = set()  # the tensors that count from zero
        for node in (x for x in function.nodes if x not in sources):
            if node.op in CONTROL:
                self._results[node] = self._control(node)
            else:
                self.values[node] = self._value(node)

    def whole(self, node: Node) -> str:
        return whole(self.write, self.values[node], node.shape)

    def _value(self, node: Node) -> Value:
        write, shape = self.write, node.shape
        if found := arithmetic.softmax(node):
            return Value.of(write("Softmax", self.whole(found[0]), axis=found[1]), shape)
        if node.op in ELEMENTWISE:
            return self._elementwise(node)
        if node.op in REDUCTIONS:
            return reduced(write, node, self.values.__getitem__)
        match node.op, node.attrs:
            case Op.CONST, (value,):
                return Value(write.number(value, node.dtype), (), (None,) * len(shape))
            case Op.WEIGHT, (name, data):
                stored = dtypes.u8 if node.dtype.is_field else node.dtype
                stem = "constant" if name.startswith("constant ") else name
                weight = write.array(np.asarray(data).astype(stored.numpy, copy=False), stem)
                return Value.of(write.cast(weight, stored, carrier(stored)), shape)
            case Op.IOTA, (start,):
                return Value.of(self._count(start, shape[0]), shape)
            case Op.RESULT, (place,):
                return Value.of(self._results[node.args[0]][place], shape)
            case Op.PERMUTE, order:
                return self.values[node.args[0]].taking(order)
            case Op.EXPAND, _:
                return self.values[node.args[0]]
            case Op.RESHAPE, _:
                return self._reshaped(node)
            case Op.GATHER, _:
                return self._gathered(node)
        rows: dict[Op, Callable[..., str]] = {
            Op.SLICE: self._slice,
            Op.PAD: self._pad,
            Op.WINDOW: self._windows,
            Op.SCAN: self._scan,
            Op.SCATTER: self._scatter,
        }
        return Value.of(rows[node.op](node, self.whole(node.args[0]), *node.attrs), shape)

    def _count(self, start: Size, count: Size, step: int = 1) -> str:
        ends = start, start + as_expr(count) * step, step
        name = self.write("Range", *map(self.write.scalar, ends))
        if start == 0 and step == 1:
            self._counts.add(name)
        return name

    def _elementwise(self, node: Node) -> Value:
        operands: list[Value] = []

        def operand(x: Node) -> str:
            operands.append(compact(self.write, self.values[x]))
            return operands[-1].name

        name = arithmetic.elementwise(self.write, node, operand)
        varying = {dim for x in operands for dim in x.varying}
        first = len(node.shape) - max(len(x.stored) for x in operands)
        stored = tuple(x if n in varying else as_expr(1) for n, x in enumerate(node.shape))[first:]
        return Value(
            name, stored, tuple(n - first if n in varying else None for n in range(len(node.shape)))
        )

    def _reshaped(self, node: Node) -> Value:
        (source,) = node.args
        old = [dim for dim, size in enumerate(source.shape) if size != 1]
        if [source.shape[dim] for dim in old] == [size for size in node.shape if size != 1]:
            dims = iter(old)
            return self.values[source].taking([None if x == 1 else next(dims) for x in node.shape])
        return Value.of(
            self.write.reshape(self.whole(source), source.shape, node.shape), node.shape
        )

    def _slice(self, node: Node, name: str, dim: int, start: Expr, step: int) -> str:
        write, end = self.write, start + node.shape[dim] * step
        if step < 0 and end.lo < 0 <= end.hi:  # a negative end would count from the other side
            return write("Gather", name, self._count(start, node.shape[dim], step), axis=dim)
        bounds = start, BEFORE_ALL if step < 0 and end.hi < 0 else end, dim, step
        return write("Slice", name, *(write.sizes([x]) for x in bounds))

    def _pad(self, node: Node, name: str, dim: int, before: Expr, fill: Any) -> str:
        after = node.shape[dim] - before - node.args[0].shape[dim]
        return self._with_margins(node, name, dim, (before, after), fill)

    def _with_margins(
        self, like: Node, name: str, dim: int, margins: tuple[Size, Size], fill: Any
    ) -> str:
        pads = list[Size]([0]) * 2 * len(like.shape)
        pads[dim], pads[len(like.shape) + dim] = margins
        own = dtypes.i32 if like.dtype == dtypes.boolean else carrier(like.dtype)
        name = self.write.cast(name, carrier(like.dtype), own)
        name = self.write("Pad", name, self.write.sizes(pads), self.write.number(fill, own))
        return self.write.cast(name, own, carrier(like.dtype))

    def _windows(self, node: Node, name: str, dim: int, step: int) -> str:
        write, rank = self.write, len(node.shape)
        starts = write("Unsqueeze", self._count(0, node.shape[dim], step), write.constant([1]))
        windows = write(
            "Gather", name, write("Add", starts, self._count(0, node.shape[-1])), axis=dim
        )
        return write("Transpose", windows, perm=[*range(dim + 1), *range(dim + 2, rank), dim + 1])

    def _scan(self, node: Node, name: str, dim: int, combiner: Combiner) -> str:
        write, dtype = self.write, node.dtype
        if combiner is Combiner.SUM:
            return arithmetic.rounded(write, write("CumSum", name, write.constant(dim)), dtype)
        for power in range(max(node.shape[dim].hi - 1, 0).bit_length()):  # the reach doubles
            earlier = self._with_margins(node, name, dim, (1 << power, 0), combiner.identity(dtype))
            earlier = write(
                "Slice", earlier, *(write.sizes([x]) for x in (0, node.shape[dim], dim))
            )
            if combiner is Combiner.PRODUCT or dtype == dtypes.boolean:
                name = write("Mul" if combiner is Combiner.PRODUCT else "Or", name, earlier)
            else:
                ordered = (in_signed_order(write, x, dtype) for x in (name, earlier))
                name = in_signed_order(write, write("Max", *ordered), dtype)
        return arithmetic.rounded(write, name, dtype)

    def _flat_index(self, indices: Sequence[Node], sizes: Shape, dims: Sequence[int]) -> str:
        """Along these dims of the indices, in which all of them vary or only repeat."""
        write, total = self.write, ""
        for index, size in zip(indices, sizes, strict=True):
            own = merged(write, self.values[index], [[dim] for dim in dims])
            own = write.cast(own, carrier(index.dtype), dtypes.i64)
            total = write("Add", write("Mul", total, write.scalar(size)), own) if total else own
        return total

    def _gathered(self, node: Node) -> Value:
        """A dim whose index only counts through it is taken whole, as in an embedding."""
        (source, *indices), write = node.args, self.write
        values = [self.values[x] for x in indices]
        kept = {}
        for dim, value in enumerate(values):
            others = {n for place, x in enumerate(values) if place != dim for n in x.varying}
            counts = value.name in self._counts and value.stored == (source.shape[dim],)
            if counts and len(value.varying) == 1 and value.varying[0] not in others:
                kept[dim] = value.varying[0]
        picked = [dim for dim in range(len(indices)) if dim not in kept]
        if not picked:
            return self.values[source].taking(
                [{y: x for x, y in kept.items()}.get(n) for n in range(len(node.shape))]
            )
        along = sorted({n for dim in picked for n in values[dim].varying})
        index = self._flat_index(
            [indices[x] for x in picked], tuple(source.shape[x] for x in picked), along
        )
        before, after = ([[x] for x in kept if (x < picked[0]) == first] for first in (True, False))
        table = merged(write, Value.of(self.whole(source), source.shape), [*before, picked, *after])
        layout = [
            *([kept[x]] for (x,) in before),
            *([n] for n in along),
            *([kept[x]] for (x,) in after),
        ]
        sizes = tuple(node.shape[n] for (n,) in layout)
        return split(
            write, write("Gather", table, index, axis=len(before)), sizes, layout, node.shape
        )

    def _scatter(self, node: Node, base: str, combiner: Combiner | None) -> str:
        """It is flat, since ScatterElements writes in order, where ScatterND needn't."""
        (_, updates, *indices), write, dtype = node.args, self.write, node.dtype
        reduction = {Combiner.SUM: "add", Combiner.MAX: "max"}.get(combiner)  # type: ignore[arg-type]
        if reduction:
            write.need(SCATTER_OPSETS[reduction], f"a scatter that takes the {combiner}")
        index = self._flat_index(indices, node.shape, range(len(updates.shape)))
        index = write("Expand", index, write.sizes(updates.shape))
        own = dtypes.i32 if dtype == dtypes.boolean else carrier(dtype)

        def flat(name: str, shape: Shape) -> str:
            return write.reshape(name, shape, [product(shape)])

        def ordered(name: str) -> str:
            return in_signed_order(write, name, dtype) if reduction == "max" else name

        pairs = (base, node.shape), (self.whole(updates), updates.shape)
        data, values = (ordered(write.cast(flat(*x), carrier(dtype), own)) for x in pairs)
        attributes = {"reduction": reduction} if reduction else {}
        result = ordered(
            write("ScatterElements", data, flat(index, updates.shape), values, **attributes)
        )
        result = write.reshape(
            write.cast(result, own, carrier(dtype)), [product(node.shape)], node.shape
        )
        return arithmetic.rounded(write, result, dtype) if reduction == "add" else result

    def _subgraph(
        self,
        body: Function,
        inputs: Sequence[ValueInfoProto],
        args: Callable[[], list[Value]],
        test: Callable[[list[str]], str] | None = None,
    ) -> GraphProto:
        """`test` gives a loop's first output, from the body's own."""
        write, nodes = self.write, list[NodeProto]()
        with write.into(nodes):
            inner = Translator(write, body, dict(zip(body.sources(Op.INPUT), args(), strict=True)))
            names = [inner.whole(x) for x in body.outputs.values()]
            forms = [(carrier(x.dtype), x.shape) for x in body.outputs.values()]
            if test:
                names, forms = [test(names), *names], [(dtypes.boolean, ()), *forms]
            outputs = [
                declared(write("Identity", x), *form) for x, form in zip(names, forms, strict=True)
            ]
        return helper.make_graph(nodes, write.fresh("body"), inputs, outputs)

    def _control(self, node: Node) -> list[str]:
        write, body = self.write, node.bodies[0]
        count, given = len(body.outputs), [self.values[x] for x in node.args]
        if not count:  # it holds only checks
            return []
        if node.op is Op.COND:
            yes, no = (self._subgraph(x, [], lambda: given[1:]) for x in node.bodies)
            return write.many(
                count, "If", self.whole(node.args[0]), then_branch=yes, else_branch=no
            )
        length, carried, sliced, is_reversed = (
            node.attrs[:4] if node.op is Op.LOOP else (None, count, 0, False)
        )
        trip, goes_on = (
            declared(write.fresh("trip"), dtypes.i64, ()),
            declared(write.fresh("test"), dtypes.boolean, ()),
        )
        carries = [
            declared(write.fresh("carry"), carrier(x.dtype), x.shape) for x in node.args[:carried]
        ]
        sequences = [(self.whole(x), x.shape[1:]) for x in node.args[carried : carried + sliced]]

        def args() -> list[Value]:
            at = write("Sub", write.scalar(length - 1), trip.name) if is_reversed else trip.name
            own = [Value.of(x.name, y.shape) for x, y in zip(carries, node.args, strict=False)]
            own += [Value.of(write("Gather", name, at), shape) for name, shape in sequences]
            return own + given[carried + sliced :]

        graph = self._subgraph(
            body,
            [trip, goes_on, *carries],
            args,
            lambda x: x[0] if length is None else goes_on.name,
        )
        firsts = [self.whole(x) for x in node.args[:carried]]
        limits = (
            ("", firsts[0])
            if length is None
            else (write.scalar(length), write.constant(True, dtypes.boolean))
        )
        results = write.many(count, "Loop", *limits, *firsts, body=graph)
        for place, row in list(enumerate(body.outputs.values()))[carried:]:
            if length.lo < 1:  # with no trip, a runtime has only a guess at the stack's shape
                results[place] = write.reshape(results[place], [], (length, *row.shape))
            if is_reversed:
                results[place] = write(
                    "Slice", results[place], *(write.sizes([x]) for x in (-1, BEFORE_ALL, 0, -1))
                )
        return results
