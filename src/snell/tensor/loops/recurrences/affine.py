"""Finds the recurrence in a traced step: how each carry decays, is written to, and is read.

A *read* is a sum over something that is made from a carry, as `(q[:, None] * state).sum(0)` is. It
is far smaller than the carry, and what the step then does with it needn't be linear.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from snell.ir import dtypes
from snell.ir.graph import Node, Op
from snell.tensor.loops.recurrences.monomials import (
    Expander,
    Factor,
    Indices,
    Monomial,
    NotAffineError,
    Polynomial,
    indices_for,
    indices_of,
    is_sum,
    volume,
)
from snell.tensor.loops.subgraph import Subgraph, made_from
from snell.tensor.tensor import Tensor


@dataclass(frozen=True)
class Term:
    """A monomial with one carry in it, or none."""

    carry: int | None
    at: Indices  # of that carry
    factors: Monomial  # the others


@dataclass(frozen=True)
class Affine:
    """A tensor of the step, as a sum of terms in the carries that the step began with."""

    tensor: Tensor
    at: Indices
    terms: list[Term]

    @property
    def linear(self) -> list[Term]:
        return [x for x in self.terms if x.carry is not None]

    @property
    def constant(self) -> list[Monomial]:
        return [x.factors for x in self.terms if x.carry is None]


class Recurrence:
    """Raises NotAffineError unless each next carry is the carries times gates, plus writes."""

    def __init__(self, step: Subgraph, carried: int) -> None:
        self.step, self.carries = step, step.params[:carried]
        self.slices, self.ys = step.params[carried:], step.outputs[carried:]
        # Narrower floats round the carry at each step, by more than another order would.
        is_wide = all(x.dtype in (dtypes.f32, dtypes.f64) for x in self.carries)
        # A check is computed whether or not it is read, and so would be in every rival.
        checks = [*step.checks, *(x for x in step.nodes if x.op is Op.GATHER and x.attrs)]
        if not carried or checks or not is_wide:
            raise NotAffineError
        self._places = {x._node: place for place, x in enumerate(self.carries)}
        self.dependent = set(self._places)
        self.unread = set(self._places)  # what depends on a carry by a path with no read on it
        self._reads: list[Node] = []
        for node in step.nodes:
            self._classify(node)
        self._expander = Expander(step.nodes, self.unread, self.dependent)
        self.updates = [self._update(x) for x in step.outputs[:carried]]

    def _classify(self, node: Node) -> None:
        if not self.dependent.isdisjoint(made_from(node)):
            self.dependent.add(node)
        if not self.unread.isdisjoint(made_from(node)):
            if is_sum(node):
                self._reads.append(node)
            else:
                self.unread.add(node)

    def _update(self, after: Tensor) -> Affine:
        at = indices_for(after._shape)
        update = self._affine(Polynomial(after, at, self._expander.monomials(after, at)))
        if any(x.at != at or self.fed(x.factors) for x in update.linear):
            raise NotAffineError
        return update

    def _affine(self, polynomial: Polynomial) -> Affine:
        terms = []
        for monomial in polynomial.monomials:
            match [x for x in monomial if x.tensor._node in self.unread]:
                case []:
                    terms.append(Term(None, (), monomial))
                case [carry] if carry.tensor._node in self._places:
                    others = tuple(x for x in monomial if x is not carry)
                    terms.append(Term(self._places[carry.tensor._node], carry.at, others))
                case _:
                    raise NotAffineError
        return Affine(polynomial.tensor, polynomial.at, terms)

    def fed(self, factors: Iterable[Factor]) -> list[Factor]:
        """Those that are made from reads."""
        return [x for x in factors if x.tensor._node in self.dependent]

    @property
    def has_feedback(self) -> bool:
        return any(self.fed(write) for update in self.updates for write in update.constant)

    def reads(self) -> list[Affine]:
        """In the step's order. Raises NotAffineError unless they are all that the ys need."""
        tensors = (Tensor(node, self.step.graph) for node in self._reads)
        found = [self._affine(self._expander.polynomial(x, indices_for(x._shape))) for x in tensors]
        is_linear = not any(self.fed(term.factors) for x in found for term in x.linear)
        if not is_linear or any(y._node in self.unread for y in self.ys):
            raise NotAffineError
        return found

    def feedback(self, place: int) -> tuple[Monomial, Affine] | None:
        """The one write to a carry that is made from reads of it, and the factor that is."""
        match [(x, fed) for x in self.updates[place].constant for fed in self.fed(x)]:
            case []:
                return None
            case [(write, fed)]:
                expander = Expander(self.step.nodes, self.dependent, self.dependent)
                monomials = expander.monomials(fed.tensor, fed.at)
                value = self._affine(Polynomial(fed.tensor, fed.at, monomials))
                is_linear = not any(self.fed(x.factors) for x in value.terms)
                own = self.updates[place].at
                if is_linear and all(_reads_in_place(x, place, own, fed) for x in value.linear):
                    return tuple(x for x in write if x is not fed), value
        raise NotAffineError

    def gate_size(self, place: int) -> int:
        return volume(indices_of(x for term in self.updates[place].linear for x in term.factors))

    @property
    def is_diagonal(self) -> bool:
        """Whether an element of a carry depends only on those at its own place."""
        return not self.has_feedback and any(x.linear for x in self.updates)

    def has_low_rank(self) -> bool:
        """Whether all that a step brings is smaller than its largest carry, and no carries mix."""
        places = range(len(self.carries))
        try:
            values = [*self.updates, *self.reads()]
            for place in places:
                self.feedback(place)
        except NotAffineError:
            return False
        factors = (x for value in values for term in value.terms for x in term.factors)
        largest = max([*(volume(x.at) for x in factors), *map(self.gate_size, places)])
        are_apart = all({x.carry for x in self.updates[n].linear} == {n} for n in places)
        return are_apart and largest < max(volume(x.at) for x in self.updates)


def _reads_in_place(term: Term, place: int, own: Indices, fed: Factor) -> bool:
    """Whether an element of what is fed back reads only the elements that it is written to."""
    pairs = zip(own, term.at, strict=False)
    return term.carry == place and all(
        a is b or (a not in fed.at and b not in own) for a, b in pairs
    )
