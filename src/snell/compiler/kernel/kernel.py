"""A kernel before it is scheduled: the axes that it loops over, and what it stores."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Buffer, Layout
from snell.compiler.kernel.terms import Axis, Load, Loaded, Reduce, Store, Term
from snell.compiler.roles import Role
from snell.errors import CompilerError
from snell.ir.digest import digest
from snell.ir.symbolic import Size, Var

_LETTERS = {
    Role.INPUT: "x",
    Role.LENT: "lent",
    Role.WEIGHT: "w",
    Role.STATE: "state",
    Role.SHARED: "v",
}


@dataclass(frozen=True)
class Kernel:
    """A store whose index leaves out some of `axes` is a side output: a row's scale, say."""

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    nodes: frozenset[int] = field(default=frozenset(), compare=False)  # of its region, by position
    rules: frozenset[str] = field(default=frozenset(), compare=False)  # that made it

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[object, ...]:
        """Terms go first, children before parents, which keeps pickle from recursing deeply."""
        return _unpickle, (self.terms, self.axes, self.stores), {"record": self.record}

    def __str__(self) -> str:
        legible = self._renamed({})
        loops = ", ".join(f"{axis} < {axis.extent}" for axis in legible.axes)
        return "\n".join([f"for {loops or 'one element'}:", *(f"  {x}" for x in legible.stores)])

    @cached_property
    def key(self) -> str:
        return digest(str([x.key for x in self.axes] + [x.key for x in self.stores]))

    @cached_property
    def record(self) -> str:
        """The name of its tuning record. Its first part is the same whatever the layouts are."""
        plain = {x: replace(x, layout=Layout(())) for x in self.buffers}
        return f"{self._renamed(plain).key}-{self.key[:16]}"

    @cached_property
    def terms(self) -> list[Term]:
        return terms.walk(self.stores)

    @cached_property
    def reductions(self) -> list[Reduce]:
        return [term for term in self.terms if isinstance(term, Reduce)]

    def loads_of(self, buffer: Buffer) -> list[Load]:
        return [term for term in self.terms if isinstance(term, Load) and term.buffer == buffer]

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(term.buffer for term in self.terms if isinstance(term, Load)))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(store.buffer for store in self.stores))

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """Its parameters, in order."""
        return tuple(dict.fromkeys(self.writes + self.reads))

    @cached_property
    def dims(self) -> list[Var]:
        sizes = [size for buffer in self.buffers for size in buffer.shape]
        sizes += [axis.extent for axis in self.all_axes]
        found = {leaf for size in sizes for leaf in size.leaves}
        found.update(*map(terms.leaves, self.terms))
        extents = {v for leaf in found if leaf.extent for v in leaf.extent.leaves}
        return sorted(var for var in found | extents if type(var) is Var)

    @cached_property
    def all_axes(self) -> tuple[Axis, ...]:
        bound = (axis for x in reversed(self.reductions) for axis in x.axes)
        return tuple(dict.fromkeys([*self.axes, *bound]))

    @cached_property
    def can_fail(self) -> bool:
        """Whether it checks an index or a divisor."""
        indexes = any(isinstance(x, Loaded) for term in self.terms for x in terms.leaves(term))
        return indexes or any(map(terms.checks_divisor, self.terms))

    @cached_property
    def depth(self) -> int:
        """The longest chain of reductions that each need the one before."""
        found: dict[Term, int] = {}
        for term in self.terms:
            below = max((found[x] for x in term.children), default=0)
            found[term] = below + isinstance(term, Reduce)
        return max(found.values())

    @cached_property
    def is_recurrence(self) -> bool:
        return not set(self.writes).isdisjoint(self.reads)

    @cached_property
    def ordered(self) -> tuple[Axis, ...]:
        """Axes whose steps may touch the same element, and so must keep their order."""
        write = next((x for x in self.stores if x.buffer in self.reads), self.stores[0])
        independent = set[Var](self.axes if write.races else ())
        for dim, at in enumerate(write.index):
            moving = [leaf for leaf in at.leaves if type(leaf) is not Var]
            is_own = all(read.index[dim] == at for read in self.loads_of(write.buffer))
            if is_own and len(moving) == 1 and at.stride(moving[0]):
                independent.add(moving[0])
        return tuple(axis for axis in self.axes if axis not in independent)

    @cached_property
    def is_definition(self) -> bool:
        """Whether its first store gives each element of its buffer by a formula of its own."""
        main = self.stores[0]
        pairs = zip(main.index, main.buffer.shape, strict=True)
        own = [(x.atom, size) for x, size in pairs if x != 0 or size != 1]
        whole = own == [(axis, axis.extent) for axis in self.axes]
        return whole and main.combiner is None and not self.is_recurrence

    @cached_property
    def overwritable(self) -> tuple[Buffer, ...]:
        """Arguments whose memory the result may take: each element is read only to replace it."""
        if len(self.stores) > 1 or not self.is_definition:
            return ()
        (out,) = self.stores
        reduced = terms.loads(self.reductions)
        elsewhere = (x for x in self.terms if isinstance(x, Load) and x.index != out.index)
        barred = {x.buffer for x in (*reduced, *elsewhere)}
        form = out.buffer.shape, out.buffer.dtype, out.buffer.layout
        alike = (x for x in self.reads if (x.shape, x.dtype, x.layout) == form)
        return tuple(x for x in alike if x not in barred)

    @property
    def is_setup(self) -> bool:
        """Whether it makes a weight from others, and so runs only once, at load time."""
        return self.writes[0].role is Role.WEIGHT

    @property
    def is_copy(self) -> bool:
        value = self.stores[0].value
        return isinstance(value, Load) and value.buffer in self.overwritable

    def value_at(self, read: Load) -> Term:
        """What a definition gives at the index of a load."""
        pairs = zip(self.stores[0].index, read.index, strict=True)
        places = {own.atom: at for own, at in pairs if isinstance(own.atom, Axis)}
        return terms.substitute(self.stores[0].value, places)

    def transformed(self, visit: Callable[[Term], Term]) -> Kernel:
        return replace(self, stores=as_stores(terms.transform(self.stores, visit)))

    def inlining(self, source: Kernel) -> Kernel:
        """This kernel, computing a definition where it used to load it."""

        def visit(term: Term) -> Term:
            if isinstance(term, Load) and term.buffer == source.writes[0]:
                return source.value_at(term)
            return term

        stores = self.transformed(visit).stores
        return Kernel(self.axes, stores, self.nodes | source.nodes, self.rules | source.rules)

    def verify(self) -> None:
        """Raise unless its axes bind all that it uses, and each access fits its buffer."""
        fit = all(_fits_its_buffer(x) for x in self.terms if isinstance(x, Load | Store))
        closed = all(x.free <= set(self.axes) and x.value.dtype == x.dtype for x in self.stores)
        if not (fit and closed):
            raise CompilerError(f"ill-formed kernel:\n{self}")

    def laid_out(self, layouts: Mapping[str, Layout]) -> Kernel:
        moved = (x for x in self.buffers if layouts.get(x.name, x.layout) != x.layout)
        buffers = {x: replace(x, layout=layouts[x.name]) for x in moved}
        return self._renamed(buffers) if buffers else self

    def canonical(self) -> tuple[Kernel, list[str]]:
        """With everything renamed, so that equal kernels are equal; and the old name of each of its
        parameters, which renaming may put in another order."""
        count = Counter[str]()
        buffers = {}
        for buffer in self.buffers:
            role = Role.SHARED if buffer.role is Role.TEMPORARY else buffer.role
            letter = "y" if buffer in self.writes else _LETTERS[role]
            buffers[buffer] = replace(buffer, name=f"{letter}{count[letter]}", role=role)
            count[letter] += 1
        renamed = self._renamed(buffers)
        names = {new: old.name for old, new in buffers.items()}
        return renamed, [names[buffer] for buffer in renamed.buffers]

    def _renamed(self, buffers: Mapping[Buffer, Buffer]) -> Kernel:
        names = itertools.chain("ijklmnpqr", (f"axis{n}" for n in itertools.count()))
        axes = {axis: Axis(next(names), axis.extent) for axis in self.all_axes}
        values: dict[Var, Size] = {old: new.expr for old, new in axes.items()}
        new: dict[Term, Term] = {}
        for term in self.terms:
            match terms.rebuild(term, new, values):
                case Load(buffer=buffer) | Store(buffer=buffer) as access:
                    new[term] = replace(access, buffer=buffers.get(buffer, buffer))
                case Reduce(axes=bound) as reduction:
                    new[term] = replace(reduction, axes=tuple(axes[axis] for axis in bound))
                case other:
                    new[term] = other
        stores = as_stores(new[x] for x in self.stores)
        return replace(self, axes=tuple(axes[axis] for axis in self.axes), stores=stores)


def _fits_its_buffer(access: Load | Store) -> bool:
    buffer = access.buffer
    if len(access.index) != len(buffer.shape) or access.dtype != buffer.dtype:
        return False
    places = zip(access.index, buffer.shape, strict=True)
    return all(at.atom.extent.hi <= size.hi for at, size in places if isinstance(at.atom, Axis))


def _unpickle(_: object, axes: tuple[Axis, ...], stores: tuple[Store, ...]) -> Kernel:
    return Kernel(axes, stores)


def as_stores(values: Iterable[Term]) -> tuple[Store, ...]:
    return tuple(value for value in values if isinstance(value, Store))
