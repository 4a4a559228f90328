"""Finds the values that must be computed only once, because their last bit matters.

Each copy of an inlined sum has its own schedule, and so its own rounding. That is harmless until
two copies meet: a row may then have no element that equals its maximum, or two of one rank.
"""

from collections import defaultdict
from collections.abc import Sequence

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Apply, Load, Reduce, Store, Term
from snell.compiler.roles import Role
from snell.ir.graph import Combiner, Op

Copies = frozenset[tuple[int, Term]]  # each is a load, in the kernel at a position


def is_tied(kernels: Sequence[Kernel], position: int) -> bool:
    """Whether all that read the definition at `position` have to see the same bits."""
    source, later = kernels[position], kernels[position + 1 :]
    buffer = source.writes[0]
    if sum(len(x.loads_of(buffer)) for x in later if buffer in x.reads) < 2:
        return False
    if buffer.dtype.is_integer:
        return _has_bits_of_a_sum(kernels[: position + 1])
    return any(map(_rounds, source.reductions)) and _are_compared(buffer, later)


def _rounds(term: Term) -> bool:
    return isinstance(term, Reduce) and term.combiner is Combiner.SUM and term.dtype.is_float


def _carried(term: Term) -> Sequence[Term]:
    """The operands whose last bit may show in its value."""
    match term:
        case Apply(op=Op.SELECT, args=(_, *branches)):
            return branches
        case Store(value=value):
            return [value]
        case Load() | Apply(op=Op.LESS_THAN):
            return []
    return [] if _rounds(term) else term.children


def _has_bits_of_a_sum(kernels: Sequence[Kernel]) -> bool:
    """Whether the last one's integers are made of them, as the keys of a sort may be."""
    marked = set[Term | Buffer]()
    for kernel in kernels:
        for term in kernel.terms:
            is_count = isinstance(term, Apply) and term.op is Op.CAST and not term.dtype.is_float
            if is_count and term.children[0].dtype.is_float:
                continue
            is_read = isinstance(term, Load) and term.buffer in marked
            if is_read or _rounds(term) or not marked.isdisjoint(_carried(term)):
                marked.add(term)
        main = kernel.stores[0]
        if main in marked and kernel.is_definition and main.buffer.role is Role.TEMPORARY:
            marked.add(main.buffer)
    return kernels[-1].stores[0] in marked


def _are_compared(buffer: Buffer, readers: Sequence[Kernel]) -> bool:
    """Whether some test has one copy of the buffer's values on one side, and another opposite."""
    stored = defaultdict[Buffer, Copies](frozenset)
    for position, kernel in enumerate(readers):
        behind: dict[Term, Copies] = {}
        for term in kernel.terms:
            behind[term] = frozenset().union(*(behind[x] for x in _carried(term)))
            match term:
                case Load() if term.buffer == buffer:
                    behind[term] = frozenset([(position, term)])
                case Load():
                    behind[term] = stored[term.buffer]
                case Store():
                    stored[term.buffer] |= behind[term]
                case Apply(op=Op.LESS_THAN, args=(a, b)) if a != b and behind[a] and behind[b]:
                    if len(behind[a] | behind[b]) > 1:
                        return True
    return False
