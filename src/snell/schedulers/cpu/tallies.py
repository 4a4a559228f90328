"""Counts the earlier steps that have a step's own key by a table of tallies, in linear time.

As it is written, such a count compares all pairs of steps. That suits a GPU, whose threads can't
share a table, and a CPU only where there are very few.
"""

from dataclasses import replace

from snell.compiler.estimates import typical_size
from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Apply, Axis, Const, Index, Reduce, Term
from snell.ir.graph import Combiner, Op
from snell.schedulers.cpu.heuristics.memory import FEWEST_TALLIED, TALLIES_PER_STEP


def tallied(kernel: Kernel) -> list[Kernel] | None:
    """A kernel that clears the table, one that keeps it, and the kernel that reads its counts."""
    for count in kernel.reductions:
        if count.free <= set(kernel.axes) and (found := _own_key(count)):
            step, key = found
            steps, keys = typical_size(step.extent), key.range[1] + 1
            if steps >= FEWEST_TALLIED and key.range[0] >= 0 and keys <= TALLIES_PER_STEP * steps:
                kernels = _with_table(kernel, count, step, key)
                return [replace(x, rules=kernel.rules | {"tally"}) for x in kernels]
    return None


def _own_key(count: Reduce) -> tuple[Axis, Term] | None:
    """`i` and `key[i]`, if it is the sum over `j` of `key[j] == key[i] and j < i`."""
    match count:
        case Reduce(combiner=Combiner.SUM, axes=(other,), body=Apply(op=Op.CAST, args=(test,))):
            conditions = _conditions(test)
        case _:
            return None
    for step in (axis for axis in count.free if axis.extent == other.extent):
        on_keys = {x for x in conditions if not _is_before(x, other, step)}
        sides = (side for x in on_keys for side in x.children if other not in side.free)
        for key in (x for x in sides if x.dtype.is_integer and step in x.free):
            theirs = terms.substitute(key, {step: other.expr})
            pairs = (key, theirs), (theirs, key)
            equal = {terms.apply(Op.LESS_THAN, test.dtype, pair, (True,)) for pair in pairs}
            if on_keys == equal != conditions and count.dtype.is_integer:
                return step, key
    return None


def _conditions(test: Term) -> set[Term]:
    if isinstance(test, Apply) and test.op is Op.AND:
        return {part for arg in test.args for part in _conditions(arg)}
    return {test}


def _is_before(test: Term, first: Axis, second: Axis) -> bool:
    match test:
        case Apply(op=Op.LESS_THAN, args=(Index(expr=a), Index(expr=b)), attrs=(False,)):
            return (a.atom, b.atom) == (first, second)
    return False


def _with_table(kernel: Kernel, count: Reduce, step: Axis, key: Term) -> list[Kernel]:
    axes = tuple(axis for axis in kernel.axes if axis in count.free)
    rows, slot = [axis for axis in axes if axis != step], Axis("slot", key.range[1] + 1)
    clear = terms.fill(f"tallies for {kernel.key}", [*rows, slot], Const(count.dtype, 0))
    index = [*(axis.expr for axis in rows), terms.loaded(key, slot.extent)]
    tally = terms.load(clear.buffer, index)
    so_far = terms.fill(f"counts for {kernel.key}", axes, tally)
    one_more = terms.store(clear.buffer, index, terms.binary(Op.ADD, tally, 1))
    return [
        Kernel((*rows, slot), (clear,), kernel.nodes),
        Kernel(axes, (so_far, one_more), kernel.nodes),
        kernel.transformed(lambda x: so_far.read if x == count else x),
    ]
