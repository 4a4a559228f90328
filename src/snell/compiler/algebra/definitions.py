"""Makes the definitions that take the place of one, and drops those that nothing then reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from snell.compiler.kernel import masks, online, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.lower import index_for
from snell.compiler.kernel.terms import Axis, Const, Load, Reduce, Term
from snell.compiler.roles import Role
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Expr, as_expr, maximum

Form = tuple[Kernel, ...]


class Definitions:
    def __init__(self, replaced: Kernel, rule: str, order: Sequence[Axis]) -> None:
        """Each new buffer has its dims in the `order` of their axes."""
        self.replaced = replace(replaced, rules=replaced.rules | {rule})
        self.stem, self.order = f"{replaced.writes[0].name} {rule}", order
        self.kernels: list[Kernel] = []
        self.loads: dict[Term, Load] = {}
        # What itself runs at load time has no weights, and can't wait for any.
        self.has_weights = any(x.role is Role.WEIGHT for x in replaced.reads)

    def define(self, value: Term, role: Role = Role.TEMPORARY) -> Load:
        """Gives the term that reads it. A SHARED value is stored whatever the plan."""
        if value not in self.loads:
            is_ahead = self.has_weights and is_known_at_load_time(value)
            self.loads[value] = self._place(value, Role.WEIGHT if is_ahead else role)
            self._write(self.loads[value], value)
        return self.loads[value]

    def sum(self, axes: Sequence[Axis], body: Term, role: Role = Role.TEMPORARY) -> Load:
        return self.define(Reduce(body.dtype, Combiner.SUM, tuple(axes), body), role)

    def has_non_finite(self, axes: Sequence[Axis], value: Term) -> Load:
        """Whether there is an infinity or a NaN anywhere along these axes."""
        zeros = self.sum(axes, times(value, Const(value.dtype, 0)))
        return self.define(masks.negated(terms.less(zeros, Const(value.dtype, 1))))

    def running(self, axis: Axis, value: Load, combine: Callable[[Term, Term], Term]) -> Load:
        """A recurrence along `axis`, which combines the result so far with each next `value`."""
        result = self._place(value, Role.TEMPORARY, axis)
        later = combine(previous(result, axis), value)
        self._write(result, terms.select(below(axis.expr, as_expr(1)), value, later))
        return result

    def giving(self, value: Term) -> Form:
        """All of them, and last the one that was replaced, with this value."""
        store = replace(self.replaced.stores[0], value=value)
        return *self.kernels, replace(self.replaced, stores=(store,))

    def _place(self, value: Term, role: Role, *also: Axis) -> Load:
        free = value.free.union(also)
        axes = [x for x in dict.fromkeys([*self.order, *sorted(free)]) if x in free]
        name = f"{self.stem}.{len(self.kernels)}"
        buffer = Buffer.plain(name, (axis.extent for axis in axes), value.dtype, role)
        return terms.load(buffer, (axis.expr for axis in axes))

    def _write(self, place: Load, value: Term) -> None:
        axes, index = index_for(place.buffer.shape)
        pairs = zip(place.index, index, strict=True)
        renamed = {old.atom: new for old, new in pairs if isinstance(old.atom, Axis)}
        store = terms.store(place.buffer, index, terms.substitute(value, renamed))
        self.kernels.append(replace(self.replaced, axes=axes, stores=(store,)))


def is_known_at_load_time(value: Term) -> bool:
    """Whether it depends on nothing but weights. What is quantised stays so, to save memory."""
    probe = Kernel(tuple(value.free), (terms.fill("probe", tuple(value.free), value),))
    is_plain = all(x.role is Role.WEIGHT and x.dtype.bits > 8 for x in probe.reads)
    return is_plain and not probe.dims and not probe.can_fail


def guarded(is_spoilt: Term, careful: Term, fast: Term) -> Term:
    """The careful way is planned as if it were never taken."""
    return terms.select(is_spoilt, masks.only_where(is_spoilt, careful, 0), fast)


def previous(value: Term, axis: Axis) -> Term:
    """One step back. The first step has none, and gets its own."""
    return terms.substitute(value, {axis: maximum(axis.expr - 1, 0)})


def below(a: Expr, b: Expr) -> Term:
    return terms.less(terms.index_value(a), terms.index_value(b))


def times(first: Term, *others: Term) -> Term:
    for other in others:
        first = terms.binary(Op.MUL, first, other)
    return first


def without_dead(kernels: Sequence[Kernel]) -> Form:
    """A dead definition's nodes pass to the kernel that now does their work. An online reduction
    with one reader goes back into it, where no plan can part it from its pass."""
    live: list[Kernel] = []
    for kernel in reversed(kernels):
        readers = [n for n, x in enumerate(live) if kernel.writes[0] in x.reads]
        rewritten = [n for n, x in enumerate(live) if x.rules]
        if len(readers) == 1 and online.is_online(kernel.stores[0].value):
            live[readers[0]] = live[readers[0]].inlining(kernel)
        elif readers or kernel.writes[0].role not in (Role.TEMPORARY, Role.WEIGHT):
            live.append(kernel)
        elif rewritten:
            heir = live[rewritten[-1]]
            live[rewritten[-1]] = replace(heir, nodes=heir.nodes | kernel.nodes)
    return tuple(reversed(live))
