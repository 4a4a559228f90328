"""Index notation for traced tensors: a value as a sum of monomials, and their contraction.

`state * g[:, None] + k[:, None] * v` is `state[d, e] g[d] + k[d] v[e]`. An index that a monomial
has and its value hasn't is summed over.
"""

import functools
import itertools
import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from snell.compiler.estimates import typical_size
from snell.ir.dtypes import DType
from snell.ir.graph import Node, Op
from snell.ir.symbolic import Expr, Shape, as_expr, product
from snell.tensor.base import _Twin
from snell.tensor.tensor import Tensor, ones

MOST_VISITS = 2000  # of nodes, in one step. Multiplying out a product of sums is exponential


class NotAffineError(Exception):
    """The step isn't of the kind that a chunked form is for."""


@dataclass(frozen=True, eq=False)
class Index:
    size: Expr


Indices = tuple[Index | None, ...]  # one for each dim of a tensor, and None for a dim of size one


def indices_for(shape: Shape) -> Indices:
    return tuple(None if size == 1 else Index(size) for size in shape)


def sizes(indices: Iterable[Index | None]) -> Shape:
    return tuple(x.size if x else as_expr(1) for x in indices)


def volume(indices: Iterable[Index | None]) -> int:
    return typical_size(product(sizes(indices)))


@dataclass(frozen=True, eq=False)
class Factor:
    tensor: Tensor
    at: Indices

    @property
    def indices(self) -> set[Index]:
        return set(filter(None, self.at))

    def renamed(self, names: Mapping[Index | None, Index | None]) -> "Factor":
        return Factor(self.tensor, tuple(names.get(x, x) for x in self.at))

    def without(self, index: Index, part: Tensor) -> "Factor":
        """One slice of it along an index."""
        return Factor(part, tuple(x for x in self.at if x is not index))

    def aligned(self, order: Sequence[Index | None]) -> Tensor:
        """With a dim for each of these indices, which has size one if the factor lacks it."""
        own = [x for x in self.at if x]
        moved = self.tensor.reshape(sizes(own)).permute([own.index(x) for x in order if x in own])
        return moved.reshape(sizes(x if x in own else None for x in order))


Monomial = tuple[Factor, ...]


class Polynomial(NamedTuple):
    tensor: Tensor
    at: Indices
    monomials: list[Monomial]


def indices_of(factors: Iterable[Factor]) -> Indices:
    return tuple(dict.fromkeys(x for factor in factors for x in factor.at if x))


def parted(factors: Iterable[Factor], indices: set[Index]) -> tuple[list[Factor], list[Factor]]:
    """Those that have any of these indices, and the others."""
    listed = list(factors)
    return [x for x in listed if x.indices & indices], [
        x for x in listed if not x.indices & indices
    ]


def spanning(factors: Sequence[Factor], summed: Iterable[Index | None], dtype: DType) -> Monomial:
    """With ones along each index that they lack, so that a sum over it counts every step."""
    missing = tuple(x for x in summed if x and x not in indices_of(factors))
    return (
        (*factors, Factor(ones(sizes(missing), dtype=dtype), missing)) if missing else (*factors,)
    )


# From factors to a tensor


def multiplied(factors: Sequence[Factor], dtype: DType, order: Indices | None = None) -> Factor:
    """Their product, from the smallest factor up, with nothing summed."""
    present = indices_of(sorted(factors, key=lambda x: -len(x.indices)))
    at = present if order is None else tuple(x for x in order if x in present)
    parts = [x.aligned(at).to(dtype) for x in sorted(factors, key=lambda x: len(x.indices))]
    return Factor(functools.reduce(operator.mul, parts or [ones((), dtype=dtype)]), at)


def contracted(factors: Sequence[Factor], kept: Indices, dtype: DType) -> Factor:
    """Their product, summed over each index that isn't `kept`, as a product of matrices if it can.

    A factor goes into another that has all of its indices, or else outside the sum if it has no
    summed index.
    """
    summed = tuple(x for x in indices_of(factors) if x not in kept)
    inside, outside = parted(factors, set(filter(None, summed)))
    if inside:
        operands: list[list[Factor]] = []
        for factor in sorted(inside, key=lambda x: -volume(x.at)):
            homes = [x for x in operands if factor.indices <= x[0].indices]
            if homes:
                homes[-1].append(factor)
            else:
                operands.append([factor])
        products = multiplied([multiplied(x, dtype) for x in operands], dtype, (*kept, *summed))
        left = len(products.at) - len(summed)
        total = products.tensor.sum(range(left, len(products.at)))
        outside.append(Factor(total, products.at[:left]))
    return multiplied(outside, dtype, kept)


def added(factors: Sequence[Factor], order: Indices) -> Factor:
    at = tuple(x for x in order if x in indices_of(factors))
    return Factor(functools.reduce(operator.add, (x.aligned(at) for x in factors)), at)


# From a tensor to factors


class Expander:
    """Multiplies out the nodes that are `opened`, and each product of smaller tensors.

    What is `dependent` on a carry may not be a divisor.
    """

    def __init__(
        self, nodes: Iterable[Node], opened: Container[Node], dependent: Container[Node]
    ) -> None:
        self.opened, self.dependent, self.visits = opened, dependent, 0
        self.outer: set[Node] = set()  # made only of tensors that have fewer dims than it has
        for node in nodes:
            inherits = _is_transparent(node) and not is_sum(node)
            if node.op in (Op.CONST, Op.EXPAND) or (inherits and self.outer.issuperset(node.args)):
                self.outer.add(node)

    def polynomial(self, tensor: Tensor, at: Indices) -> Polynomial:
        return Polynomial(tensor, at, self._expanded(tensor, at))

    def monomials(self, tensor: Tensor, at: Indices) -> list[Monomial]:
        node = tensor._node
        if node.op is Op.CONST and node in self.outer:
            return [(Factor(Tensor._const(node.attrs[0], node.dtype), ()),)]
        if _is_transparent(node) and (node in self.opened or node in self.outer):
            return self._expanded(tensor, at)
        return [(Factor(tensor, at),)]

    def _expanded(self, tensor: Tensor, at: Indices) -> list[Monomial]:
        self.visits += 1
        if self.visits > MOST_VISITS:
            raise NotAffineError
        node = tensor._node
        x, *others = (Tensor(arg, tensor.graph) for arg in node.args)
        match node.op:
            case Op.ADD:
                return self.monomials(x, at) + self.monomials(others[0], at)
            case Op.MUL:
                return _crossed(self.monomials(x, at), self.monomials(others[0], at))
            case Op.DIV:
                return _crossed(self.monomials(x, at), [self._reciprocal(others[0], at)])
            case Op.SUM_REDUCE:
                return self._summed(x, node.attrs, at)
            case Op.PERMUTE:
                at = tuple(at[node.attrs.index(dim)] for dim in range(x.ndim))
            case Op.EXPAND:
                at = tuple(None if size == 1 else at[dim] for dim, size in enumerate(x._shape))
            case Op.RESHAPE:
                own = filter(None, at)
                at = tuple(None if size == 1 else next(own) for size in x._shape)
        return self.monomials(x, at)

    def _summed(self, x: Tensor, dims: Sequence[int], at: Indices) -> list[Monomial]:
        fresh, kept = indices_for(x._shape), iter(at)
        inner = tuple(index if dim in dims else next(kept) for dim, index in enumerate(fresh))
        summed = [inner[dim] for dim in dims]
        return [spanning(monomial, summed, x.dtype) for monomial in self.monomials(x, inner)]

    def _reciprocal(self, x: Tensor, at: Indices) -> Monomial:
        if x._node in self.dependent:
            raise NotAffineError
        first, *others = self.monomials(x, at)
        factors = (Factor(x, at),) if others else first
        return tuple(Factor(f.tensor.to(x.dtype).reciprocal(), f.at) for f in factors)


def _crossed(left: Sequence[Monomial], right: Sequence[Monomial]) -> list[Monomial]:
    if len(left) * len(right) > MOST_VISITS:
        raise NotAffineError
    return [a + b for a, b in itertools.product(left, right)]


def is_sum(node: Node) -> bool:
    """Of more than one element, or else it is only a view."""
    return node.op is Op.SUM_REDUCE and any(node.args[0].shape[dim] != 1 for dim in node.attrs)


def _is_transparent(node: Node) -> bool:
    """Whether index notation can say what it does. A twin has gradients of its own, so it can't."""
    if isinstance(node, _Twin) or not node.dtype.is_float or not node.args:
        return False
    source = node.args[0]
    match node.op:
        case Op.RESHAPE:
            return [x for x in source.shape if x != 1] == [x for x in node.shape if x != 1]
        case Op.CAST:
            widens = source.dtype == node.dtype or source.dtype.bits < node.dtype.bits
            return source.dtype.is_float and widens and not node.attrs[0]
    return node.op in (Op.ADD, Op.MUL, Op.DIV, Op.SUM_REDUCE, Op.PERMUTE, Op.EXPAND)
