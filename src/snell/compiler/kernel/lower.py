"""From a region to index notation: a definition for each value that a plan might store.

Views are folded into the indices at which values are read. A definition is the smallest kernel:
it loops over its own axes and stores one value.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from snell.compiler.graph.heuristics import base
from snell.compiler.graph.regions import Region, buffer_name
from snell.compiler.kernel import heuristics, terms
from snell.compiler.kernel.joins import by_parts
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import (
    Axis,
    Const,
    Index,
    Load,
    Term,
    cast,
    index_value,
    load,
    store,
)
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.ir.graph import ARITHMETIC, ELEMENTWISE, REDUCTIONS, VIEWS, Combiner, Node, Op
from snell.ir.symbolic import Expr, Shape, Var, as_expr, maximum, minimum, product, recombine

ZERO = as_expr(0)


def lower(region: Region, dims: Mapping[Var, Expr]) -> tuple[Kernel, ...]:
    """`dims` narrows each symbolic size to its bucket."""
    definitions = list(_Lowering(region, dims).run())
    for position in reversed(range(len(definitions))):
        definitions[position:] = _narrowed(definitions[position], definitions[position + 1 :])
    return tuple(definitions)


def _narrowed(source: Kernel, rest: list[Kernel]) -> list[Kernel]:
    """Where every reader takes the same one step of a dim, as in `x[-1]`, only that is computed."""
    old = source.writes[0]
    users = [x for x in rest if old in x.buffers]
    is_own = old.role is Role.TEMPORARY and not any(old in x.writes for x in users)
    if not is_own or not source.is_definition:
        return [source, *rest]
    reads = [read for user in users for read in user.loads_of(old)]
    fixed = {}  # the step of each such dim
    for dim in range(len(old.shape)):
        steps = {read.index[dim] for read in reads}
        if len(steps) == 1 and all(type(x) is Var for x in reads[0].index[dim].leaves):
            fixed[dim] = reads[0].index[dim]
    shape = tuple(as_expr(1) if dim in fixed else size for dim, size in enumerate(old.shape))
    if shape == old.shape:
        return [source, *rest]
    new = replace(old, shape=shape)
    axes, index = index_for(shape)
    value = source.value_at(load(old, (fixed.get(dim, at) for dim, at in enumerate(index))))

    def visit(term: Term) -> Term:
        if isinstance(term, Load) and term.buffer == old:
            return load(new, (ZERO if dim in fixed else at for dim, at in enumerate(term.index)))
        return term

    rest = [x.transformed(visit) if x in users else x for x in rest]
    return [Kernel(axes, (store(new, index, value),), source.nodes), *rest]


@lru_cache(maxsize=1024)
def index_for(shape: Shape) -> tuple[tuple[Axis, ...], Shape]:
    """An axis for each dim that isn't of size one, and the index that they make."""
    axes: list[Axis] = []
    index = []
    for size in shape:
        if size != 1:
            axes.append(terms.fresh_axis(size, axes))
        index.append(axes[-1].expr if size != 1 else ZERO)
    return tuple(axes), tuple(index)


class _Lowering:
    def __init__(self, region: Region, dims: Mapping[Var, Expr]) -> None:
        self.region, self.dims = region, dims
        self.shapes = {n: tuple(size.substitute(dims) for size in n.shape) for n in region.nodes}
        self.values: dict[Node, Term] = {}  # over the axes that `index_for` gives its shape
        self.definitions: list[Kernel] = []
        self.inside: dict[Node, frozenset[int]] = {}  # the nodes whose work is still in each value
        self.computed = [node for node in region.nodes if node not in region.given]
        self.reads = self.count_reads()
        self.pinned, self.joined = self.find_pinned()
        self.carries: dict[Node, terms.Store] = {}  # of each scan, until its values are stored

    def count_reads(self) -> Counter[Node]:
        """How often each element of a value is read. Two stands for more than once."""
        reads = Counter[Node]()
        for node in reversed(self.computed):
            for arg in set(node.args):
                reads[arg] += reads[node] if node.op in VIEWS or _widens(node) else 1
            may_repeat = node.op in (Op.EXPAND, Op.WINDOW, Op.GATHER)
            repeats = may_repeat and product(self.shapes[node]) != product(
                self.shapes[node.args[0]]
            )
            if repeats or _flattens_an_epilogue(node):  # which a plan may then keep with its sum
                reads[node.args[0]] += 2
        return reads

    def find_pinned(self) -> tuple[set[Node], set[Node]]:
        """The values that are stored before they are padded, and whole long concatenations."""
        padded = [node.args[0] for node in self.computed if node.op is Op.PAD]
        # A clamped index needs an element to land on, and the arena always has one.
        pinned = {x for x in padded if min(size.lo for size in self.shapes[x]) <= 0}
        parts, paddings = Counter[Node](), Counter[Node]()  # that a concatenation has so far
        for node in self.computed:
            if node.op is Op.PAD and paddings[node.args[0]] >= heuristics.MOST_PADDINGS:
                pinned.add(node.args[0])
            if node.op in (Op.PAD, Op.SELECT):
                open_ = [arg for arg in node.args if arg not in pinned]
                parts[node] = max(sum(parts[arg] for arg in open_), node.op is Op.PAD)
                paddings[node] = max((paddings[x] for x in open_), default=0) + (node.op is Op.PAD)
        return pinned, {x for x in parts if parts[x] > heuristics.MOST_PARTS and _joins(x)} - {
            *padded
        }

    def run(self) -> tuple[Kernel, ...]:
        divisions = Counter[Node]()  # nested in the index at which each value is read
        for position, node in enumerate(self.region.nodes):
            shape, role = self.shapes[node], self.region.roles.get(node, Role.TEMPORARY)
            buffer = Buffer.plain(buffer_name(position), shape, node.dtype, role)
            if node not in self.region.given:
                inside = (self.inside.get(arg, ()) for arg in node.args)
                self.inside[node] = frozenset([position]).union(*inside)
            if self.is_empty(node):
                self.values[node] = Const(node.dtype, 0)
                continue
            if node in self.region.given:
                self.values[node] = load(buffer, index_for(shape)[1])
            elif node.op not in VIEWS:
                self.values[node] = self.define(node, buffer)
            if role is Role.TEMPORARY and node.op not in REDUCTIONS:
                divisions[node] = max((divisions[arg] for arg in node.args), default=0)
                divisions[node] += node.op is Op.RESHAPE and _merges(node.args[0].shape, node.shape)
            is_tangled = divisions[node] > heuristics.MOST_DIVISIONS and node not in self.carries
            if node in self.pinned or is_tangled:
                self.copy(node, replace(buffer, name=f"{buffer.name} copy", role=Role.SHARED))
                divisions[node] = 0
        return tuple(self.definitions)

    def copy(self, node: Node, buffer: Buffer) -> None:
        """Store a value in the arena whatever the plan, and read it from there."""
        axes, index = index_for(buffer.shape)
        write = store(buffer, index, self.read(node, index))
        self.definitions.append(Kernel(axes, (write,), self.inside.pop(node, frozenset())))
        self.values[node] = load(buffer, index)

    def is_empty(self, node: Node) -> bool:
        return any(size.hi <= 0 for size in self.shapes[node])

    def is_only_cast(self, node: Node) -> bool:
        return node not in self.pinned and [x.op for x in self.computed if node in x.args] == [
            Op.CAST
        ]

    def define(self, node: Node, buffer: Buffer) -> Term:
        axes, index = index_for(buffer.shape)
        value = self.compute(node, buffer, axes, index)
        if node.op is Op.SCAN and buffer.role is Role.TEMPORARY and self.is_only_cast(node):
            return value  # so a running sum is wide only in its carry
        carried = [self.carries.pop(x) for x in (node, *node.args) if x in self.carries]
        if buffer.role is Role.TEMPORARY and not carried and node not in self.joined:
            is_plain = node.op in ELEMENTWISE or node.op is Op.GATHER
            once = self.reads[node] <= 1 or _widens(node)
            if not value.children or (is_plain and (once or _is_index_arithmetic(value))):
                return value
            if node.dtype.is_integer:
                buffer = replace(buffer, range=value.range)
        kernel = Kernel(axes, (store(buffer, index, value), *carried), self.inside.pop(node))
        self.definitions += by_parts(kernel) if node in self.joined else [kernel]
        if node.op is Op.SCATTER and not self.is_empty(node.args[1]):
            self.scatter(node, buffer)
        return load(buffer, index)

    def compute(self, node: Node, buffer: Buffer, axes: tuple[Axis, ...], index: Shape) -> Term:
        match node.op, node.attrs:
            case Op.CONST, (value,):
                return Const(node.dtype, value)
            case Op.IOTA, (start,):
                return index_value(index[0] + start.substitute(self.dims))
            case Op.SUM_REDUCE | Op.MAX_REDUCE, dims:
                return self.reduce(node, dims, axes, index)
            case Op.GATHER, _:
                where = self.addresses(node.args[0], node.args[1:], index)
                return _checked(self.read(node.args[0], where), where)
            case Op.SCATTER, _:
                return self.read(node.args[0], index)
            case Op.SCAN, (dim, combiner):
                value = cast(self.read(node.args[0], index), dtypes.widened(node.dtype))
                others = [axis for axis in axes if axis != index[dim].atom]
                carry = terms.fill(f"{buffer.name} carry", others, value, Role.SHARED)
                first = terms.less(index_value(index[dim]), Const(dtypes.i64, 1))
                value = terms.select(first, value, terms.combine(combiner, carry.read, value))
                self.carries[node] = replace(carry, value=value)
                return cast(value, node.dtype)
        args = [self.read(x, index) for x in node.args]
        return _elementwise(node.op, node.dtype, args, node.attrs)

    def reduce(self, node: Node, dims: tuple[int, ...], axes: tuple[Axis, ...], at: Shape) -> Term:
        source, combiner = node.args[0], REDUCTIONS[node.op]
        if self.is_empty(source):
            return Const(node.dtype, combiner.identity(node.dtype))
        # Read the source at its own axes and rename afterwards: one substitution, not two.
        _, index = index_for(self.shapes[source])
        own = {dim: x.atom for dim, x in enumerate(index) if isinstance(x.atom, Axis)}
        kept = dict(zip((axis for dim, axis in own.items() if dim not in dims), axes, strict=True))
        body = cast(self.read(source, index), dtypes.widened(node.dtype))
        rest = {old: new.expr for old, new in kept.items() if old in body.free}
        over = [axis for dim, axis in own.items() if dim in dims]
        return cast(terms.bind(combiner, over, body, rest), node.dtype)

    def scatter(self, node: Node, buffer: Buffer) -> None:
        axes, index = index_for(self.shapes[node.args[1]])
        where = self.addresses(node, node.args[2:], index)
        value = self.read(node.args[1], index)
        races = node.attrs[0] is Combiner.ANY
        combiner = None if races else node.attrs[0]
        write = terms.Store(buffer.dtype, buffer, where, value, combiner, races)
        self.definitions.append(Kernel(axes, (write,), self.definitions[-1].nodes))

    def addresses(self, target: Node, indices: tuple[Node, ...], index: Shape) -> Shape:
        pairs = zip(indices, self.shapes[target], strict=True)
        return tuple(terms.loaded(self.read(x, index), size) for x, size in pairs)

    def read(self, node: Node, index: Shape) -> Term:
        """The element of `node` at `index`, through any chain of views."""
        margins: list[tuple[Term, Term]] = []
        while node not in self.values:
            source = node.args[0]
            shape, attrs = self.shapes[source], node.attrs
            attrs = tuple(x.substitute(self.dims) if isinstance(x, Expr) else x for x in attrs)
            if node.op is Op.PAD:
                dim, before, fill = attrs
                inner = index[dim] - before
                starts, ends = (_below(as_expr(-1), inner), _below(inner, shape[dim]))
                inside = terms.apply(Op.AND, dtypes.boolean, (starts, ends))
                margins.append((inside, Const(node.dtype, fill)))
            node, index = source, _source_index(node.op, attrs, self.shapes[node], shape, index)
        own = index_for(self.shapes[node])[1]
        places = {x.atom: at for x, at in zip(own, index, strict=True) if isinstance(x.atom, Axis)}
        value = terms.substitute(self.values[node], places)
        for inside, fill in reversed(margins):
            value = terms.select(inside, value, fill)
        return value


def _checked(value: Term, where: Shape) -> Term:
    """An index that the value doesn't depend on, as in a dim of size one, must still be in range.
    A test that can never hold keeps its check."""
    used = {x for term in terms.walk([value]) for x in terms.leaves(term)}
    for at in where:
        if isinstance(at.atom, terms.Loaded) and at.atom not in used:
            never = terms.less(at.atom.value, index_value(at))
            value = terms.select(never, Const(value.dtype, 0), value)
    return value


def _joins(node: Node) -> bool:
    return [x.op for x in node.args[1:]] == [Op.PAD, Op.PAD]


def _merges(source: Shape, shape: Shape) -> bool:
    """Whether a reshape joins dims, so that reading through it has to divide."""
    old_ends, new_ends = ({product(x[:n]) for n in range(len(x) + 1)} for x in (source, shape))
    return not old_ends <= new_ends


def _flattens_an_epilogue(node: Node) -> bool:
    if node.op is not Op.RESHAPE or not _merges(node.args[0].shape, node.shape):
        return False
    return any(base(arg).op is Op.SUM_REDUCE for arg in base(node).args)


def _widens(node: Node) -> bool:
    """A cast to a wider type, perhaps with an offset: it is never worth storing."""
    if node.op is Op.ADD and node.dtype.is_integer and node.args[1].op is Op.CONST:
        node = node.args[0]
    return node.op is Op.CAST and node.dtype.bits > node.args[0].dtype.bits


def _is_index_arithmetic(value: Term) -> bool:
    """Positions and masks. Stored, they could neither simplify an address nor limit a loop."""
    inside = terms.walk([value])
    reads_floats = any(isinstance(x, Load) and x.dtype.is_float for x in inside)
    has_index = any(isinstance(x, Index) for x in inside)
    return has_index and not reads_floats and len(inside) <= heuristics.LARGEST_INDEX_TERM


def _below(a: Expr, b: Expr) -> Term:
    narrow = all(dtypes.i32.holds((x.lo, x.hi)) for x in (a, b))
    return terms.less(*(index_value(x, dtypes.i32 if narrow else dtypes.i64) for x in (a, b)))


def _with(index: Shape, dim: int, value: Expr) -> Shape:
    return (*index[:dim], value, *index[dim + 1 :])


def _source_index(
    op: Op, attrs: tuple[Any, ...], shape: Shape, source: Shape, index: Shape
) -> Shape:
    match op, attrs:
        case Op.PERMUTE, order:
            return tuple(index[order.index(dim)] for dim in range(len(source)))
        case Op.EXPAND, _:
            return tuple(ZERO if size == 1 else x for x, size in zip(index, source, strict=True))
        case Op.SLICE, (dim, start, step):
            return _with(index, dim, index[dim] * step + start)
        case Op.PAD, (dim, before, _):
            return _with(index, dim, maximum(minimum(index[dim] - before, source[dim] - 1), 0))
        case Op.WINDOW, (dim, step):
            return _with(index[:-1], dim, index[dim] * step + index[-1])
    return _reshape(shape, source, index)


def _reshape(shape: Shape, source: Shape, index: Shape) -> Shape:
    """Runs of dims with equal products are matched up, so that most dims pass straight through."""
    result: list[Expr] = []
    start = 0
    for stop in range(1, len(source) + 1):
        group = source[len(result) : stop]
        ends = range(start, len(shape) + 1)
        matching = (end for end in ends if product(shape[start:end]) == product(group))
        end = len(shape) if stop == len(source) else next(matching, None)
        if end is not None:
            result += _unravel(_ravel(index[start:end], shape[start:end]), group)
            start = end
    return tuple(result)


def _ravel(index: Shape, shape: Shape) -> Expr:
    flat = ZERO
    for at, size in zip(index, shape, strict=True):
        flat = flat * size + at
    return recombine(flat)


def _unravel(flat: Expr, shape: Shape) -> list[Expr]:
    index: list[Expr] = []
    for size in reversed(shape[1:]):
        index.insert(0, flat % size)
        flat //= size
    return [ZERO if shape[0] == 1 else flat, *index]


def _elementwise(op: Op, dtype: dtypes.DType, args: list[Term], attrs: tuple[Any, ...]) -> Term:
    """Narrow floats are computed in f32, and rounded after each operation."""
    if op is Op.CAST and (args[0].dtype, attrs) == (dtype, (None,)):
        return args[0]
    if op not in ARITHMETIC and op not in (Op.LESS_THAN, Op.CAST):
        return terms.apply(op, dtype, args, attrs)
    wide = [cast(arg, dtypes.widened(arg.dtype)) for arg in args]
    return cast(terms.apply(op, dtypes.widened(dtype), wide, attrs), dtype)
