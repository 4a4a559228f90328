"""The chunked form of a recurrence of low rank, in which a block of steps is a few matrix products.

For `state = g * state + k v` and `y = q state`, with steps `i` and `j` in one block:

    y[i] = q[i] since_start[i] state + sum over j < i of (q[i] between[i, j] k[j]) v[j]
    next state = whole state + sum over j of k[j] until_end[j] v[j]

Each decay is the product of the gates between two steps. None is a quotient or a difference of
logarithms, so a gate may be zero, negative or above one. A read after the update is the same read
before it, plus that step's own write.

If `v` is made from a read, as in the delta rule, then the first line gives each `v[i]` from the
earlier ones. That is a unit-triangular system, whose matrix doesn't depend on the state.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from snell.ir.symbolic import Expr
from snell.tensor.loops.records import Scan
from snell.tensor.loops.recurrences.affine import Affine, Recurrence, Term
from snell.tensor.loops.recurrences.monomials import (
    Factor,
    Monomial,
    added,
    contracted,
    indices_of,
    multiplied,
    parted,
    sizes,
    spanning,
)
from snell.tensor.loops.recurrences.steps import Steps
from snell.tensor.tensor import Tensor, arange, ones, where, zeros


def chunked(
    recurrence: Recurrence, init: Sequence[Tensor], xs: Sequence[Tensor], count: Expr, size: int
) -> list[Tensor]:
    """The last carries and the ys, after `count` blocks of `size` steps."""
    steps, reads = Steps(recurrence, xs, count, size), recurrence.reads()
    carries = [_Carry(steps, recurrence, n, first, reads) for n, first in enumerate(init)]
    for read in reads:
        parts = [part for carry in carries for part in carry.read(read)]
        steps.settle(read, [*parts, *steps.constant(read)])
    return [*(x.last for x in carries), *map(steps.batch, recurrence.ys)]


class _Decays(NamedTuple):
    """Products of the gates strictly between two steps. Each is one factor, or none if no gate."""

    since_start: Monomial = ()
    between: Monomial = ()
    until_end: Monomial = ()
    whole: Monomial = ()


def _decays(steps: Steps, update: Affine) -> _Decays:
    """By a loop over the places in a block, for all blocks at once."""
    if [x.factors for x in update.linear] == [()]:
        return _Decays()
    dtype, i = update.tensor.dtype, steps.i
    terms = [multiplied(steps.of(x.factors, i), dtype) for x in update.linear]
    gates = added(terms, steps.indices(update))
    own = tuple(x for x in gates.at if x is not i)
    wide = (*own, steps.j)

    def step(since: Tensor, row: Tensor, gate: Tensor, now: Tensor) -> list[Tensor]:
        return [since * gate, where(arange(steps.size) < now, row * gate.unsqueeze(-1), 1)]

    first = [ones(sizes(at), dtype=dtype) for at in (own, wide)]
    xs = [gates.aligned((i, *own)).expand(sizes((i, *own))), arange(steps.size)]
    loop = Scan(step, first, xs, steps.size)
    (since_start, between), (whole, until_end) = loop.history, loop.last
    return _Decays(
        (Factor(since_start, (i, *own)),),
        (Factor(between, (i, *wide)),),
        (Factor(until_end, wide),),
        (Factor(whole, own),),
    )


def _resolvent(steps: Steps, lower: Factor) -> Factor:
    """`lower + lower @ lower + ...`, by forward substitution, for all blocks at once."""

    def step(rows: Tensor, weights: Tensor, now: Tensor) -> list[Tensor]:
        row = weights + (weights.unsqueeze(-1) * rows).sum(-2)
        return [where(arange(steps.size).unsqueeze(-1).eq(now), row.unsqueeze(-2), rows)]

    first = zeros(lower.tensor.shape, dtype=lower.tensor.dtype)
    xs = [lower.tensor.movedim(-2, 0), arange(steps.size)]
    return Factor(Scan(step, [first], xs, steps.size).last[0], lower.at)


class _Feedback(NamedTuple):
    """A write of `key` times `value`, where `value` is made from reads."""

    key: list[Factor]
    value: Affine
    known: list[Factor]  # the parts of the value that need neither the state nor its own past
    resolvent: Factor


class _Carry:
    """One carry, taken through the blocks. Then `read` gives its part of a read, at every step."""

    def __init__(
        self, steps: Steps, recurrence: Recurrence, place: int, first: Tensor, reads: list[Affine]
    ) -> None:
        self.steps, self.dtype, self.place = steps, first.dtype, place
        update, fed = recurrence.updates[place], recurrence.feedback(place)
        self.at, self.decays = update.at, _decays(steps, update)
        self.writes = [steps.of(x, steps.j) for x in update.constant if not recurrence.fed(x)]
        self.feedback = self._feedback(*fed) if fed else None
        self.readers = [(x, read) for read in reads for x in read.linear if x.carry == place]
        self.last, self.stacks = self._through_blocks(first)
        if self.feedback:
            value = self.stacks.pop()
            steps.settle(self.feedback.value, [value])
            self.writes.append([*self.feedback.key, value.renamed({steps.i: steps.j})])

    def read(self, value: Affine) -> list[Factor]:
        found = []
        for (term, read), of_start in zip(self.readers, self.stacks, strict=True):
            found += [of_start, *self._of_block(term, read)] if read is value else []
        return found

    def _as_read(self, term: Term, factors: Iterable[Factor]) -> list[Factor]:
        """With the indices that a term gives the carry."""
        return [x.renamed(dict(zip(self.at, term.at, strict=True))) for x in factors]

    def _scores(self, term: Term, value: Affine, factors: Sequence[Factor]) -> Factor:
        """How much of what step `j` wrote a term reads at step `i`, if these factors join them."""
        steps, decay = self.steps, self._as_read(term, self.decays.between)
        summed = (x for x in term.at if x not in value.at)
        joined = spanning([*factors, *decay], summed, self.dtype)
        return contracted(joined, (*steps.indices(value), steps.j), value.tensor.dtype)

    def _of_block(self, term: Term, value: Affine) -> list[Factor]:
        """The parts that a term reads of the writes of earlier steps in its own block."""
        steps, dtype, kept = self.steps, value.tensor.dtype, self.steps.indices(value)
        summed = {x for x in (*term.at, *indices_of(term.factors)) if x and x not in value.at}
        query, outside = parted(steps.of(term.factors, steps.i), summed)
        found = []
        for write in self.writes:
            keys, values = parted(self._as_read(term, write), summed)
            keys, bad_keys = steps.finite(keys, kept, dtype)
            values, bad_values = steps.finite(values, kept, dtype)
            scores = steps.earlier(self._scores(term, value, [*query, *keys]))
            found += [contracted([scores, *values, *outside], kept, dtype), *bad_keys, *bad_values]
        return found

    def _feedback(self, key: Monomial, value: Affine) -> _Feedback:
        steps, keys = self.steps, self.steps.of(key, self.steps.j)
        known, scores = steps.constant(value), []
        for term in value.linear:
            known += self._of_block(term, value)
            factors = [*steps.of(term.factors, steps.i), *self._as_read(term, keys)]
            scores.append(self._scores(term, value, factors))
        lower = steps.earlier(added(scores, (*steps.indices(value), steps.j)))
        return _Feedback(keys, value, known, _resolvent(steps, lower))

    def _through_blocks(self, first: Tensor) -> tuple[Tensor, list[Factor]]:
        """The last carry, what each reader reads of its block's first, and what is fed back."""
        steps, feedback = self.steps, self.feedback
        fed = [(x, feedback.value) for x in feedback.value.linear] if feedback else []
        queries = [self._query(term) for term, _ in (*self.readers, *fed)]
        groups = [*queries, *self.writes, self.decays.until_end, self.decays.whole]
        groups += [feedback.key, feedback.known, [feedback.resolvent]] if feedback else []
        sliced = list(dict.fromkeys(x for own in groups for x in own if steps.block in x.at))
        results: list[Factor] = []

        def step(state: Tensor, *slices: Tensor) -> list[Tensor]:
            block = {x: x.without(steps.block, y) for x, y in zip(sliced, slices, strict=True)}

            def own(factors: Iterable[Factor]) -> list[Factor]:
                return [block.get(x, x) for x in factors]

            for query, (term, value) in zip(queries, (*self.readers, *fed), strict=True):
                factors = [*own(query), Factor(state, term.at)]
                results.append(contracted(factors, steps.indices(value), value.tensor.dtype))
            writes = list(map(own, self.writes))
            if feedback:
                parts = [*results[len(self.readers) :], *own(feedback.known)]
                solved = self._solved(feedback.value, parts, *own([feedback.resolvent]))
                results[len(self.readers) :] = [solved]
                writes.append([*own(feedback.key), solved.renamed({steps.i: steps.j})])
            parts = [multiplied([Factor(state, self.at), *own(self.decays.whole)], self.dtype)]
            for write in writes:
                decayed = spanning([*write, *own(self.decays.until_end)], [steps.j], self.dtype)
                parts.append(contracted(decayed, self.at, self.dtype))
            return [added(parts, self.at).aligned(self.at), *(x.tensor for x in results)]

        xs = [x.tensor.movedim(x.at.index(steps.block), 0) for x in sliced]
        loop = Scan(step, [first], xs, steps.block.size)
        stacks = [Factor(y, (steps.block, *x.at)) for x, y in zip(results, loop.ys, strict=True)]
        return loop.last[0], stacks

    def _query(self, term: Term) -> list[Factor]:
        decay = self._as_read(term, self.decays.since_start)
        return [*self.steps.of(term.factors, self.steps.i), *decay]

    def _solved(self, value: Affine, parts: Sequence[Factor], resolvent: Factor) -> Factor:
        steps, at = self.steps, self.steps.indices(value)
        direct = added(parts, at)
        earlier, bad = steps.finite([direct.renamed({steps.i: steps.j})], at, self.dtype)
        return added([direct, contracted([resolvent, *earlier], at, self.dtype), *bad], at)
