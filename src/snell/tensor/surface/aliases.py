"""Which tensors share their memory in PyTorch, so that a write through one shows in the others.

A graph's values never change. A write makes a new value for the whole memory, and each tensor that
shows it takes its view of that value again when it is next read.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from snell.errors import AliasWarning, GraphError
from snell.ir import dtypes
from snell.ir.graph import SOURCES, Node, Op
from snell.ir.symbolic import at_most
from snell.tensor.base import Base, fail, origin, users_frame

Steps = tuple[Any, ...]  # the tensors on the way from a memory's value to a view of it
_VIEWS = {Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.SLICE, Op.WINDOW, Op.GATHER}


class _Fence(NamedTuple):
    serial: int  # a tensor that is older can't be written
    function: str
    is_batched: bool  # whether this function, or one around it, is under vmap


_FENCE = ContextVar[_Fence | None]("fence", default=None)


@contextlib.contextmanager
def fenced(function: str, batches: bool = False) -> Iterator[None]:
    """For a function that is traced once, however often it runs. It writes only what it makes."""
    token = _FENCE.set(_Fence(Base._const(0, dtypes.i64).serial, function, batches or is_batched()))
    try:
        yield
    finally:
        _FENCE.reset(token)


def is_batched() -> bool:
    fence = _FENCE.get()
    return fence is not None and fence.is_batched


@dataclass(eq=False, slots=True)
class _Kin:
    """Memories that may be one in PyTorch, by strides that a trace doesn't know."""

    methods: set[str] = field(default_factory=set)  # that made them from each other
    writes: int = 0
    line: str = ""  # of the last write


class _Rebinding(NamedTuple):
    """An `x += y` that gave the name a new value, and left the memory as it was."""

    steps: Steps
    result: Node
    line: str


@dataclass(eq=False, slots=True)
class Memory:
    value: Any  # a tensor that nothing else holds
    first: Node  # its first value, or that of the memory that it may be
    readers: list[weakref.ref[Base]] = field(default_factory=list)  # that show the present value
    kin: _Kin = field(default_factory=_Kin)
    writes_seen: int = 0  # of its kin's
    lock: str = ""  # what it is, if that can't be written
    rebindings: list[_Rebinding] = field(default_factory=list)

    @property
    def is_given(self) -> bool:
        return self.first.op in SOURCES

    @property
    def is_outside(self) -> bool:
        fence = _FENCE.get()
        return fence is not None and self.first.serial < fence.serial


class Alias(NamedTuple):
    memory: Memory
    steps: Steps = ()

    def attach(self, tensor: Base) -> None:
        tensor._alias = self
        self.memory.readers.append(weakref.ref(tensor))

    def refresh(self, tensor: Base) -> None:
        """Gives a tensor the node that a write has taken from it."""
        value = _taken(self.memory.value, self.steps)[-1]
        tensor._node, tensor._graph = value._node, value._graph
        self.attach(tensor)

    def check(self) -> None:
        """Before the elements are read."""
        memory = self.memory
        self.require_known()
        for rebinding in memory.rebindings:
            if _may_overlap(rebinding.steps, self.steps):
                memory.rebindings.remove(rebinding)
                message = (
                    f"this reads a tensor as it was before the `+=` or the like {rebinding.line},"
                    " which in PyTorch would have changed it: write `x.add_(y)` to change it, or"
                    " `x = x + y` to keep it"
                )
                frame = users_frame()
                seen = frame.f_globals.setdefault("__warningregistry__", {})
                place = frame.f_code.co_filename, frame.f_lineno
                warnings.warn_explicit(message, AliasWarning, *place, registry=seen)
                return

    def require_known(self) -> None:
        kin = self.memory.kin
        if kin.writes > self.memory.writes_seen:
            fail(
                f"this tensor may share its memory, through {' or '.join(sorted(kin.methods))},"
                f" with one that was changed in place {kin.line}: use view() to share it for"
                " certain, or clone() to part them",
                GraphError,
            )


def of(tensor: Base) -> Alias:
    if tensor._alias is None:
        Alias(Memory(tensor._copy(), tensor._node)).attach(tensor)
    alias: Alias = tensor._alias
    return alias


def given(tensor: Base) -> Any:
    """For the tensor of an array, which may be a view of a captured one: it can't be written."""
    if not isinstance(tensor, Base):  # a complex one, which never can
        return tensor
    source, shown = tensor._node, tensor._copy()
    while source.op in _VIEWS:
        source = source.args[0]
    Alias(Memory(tensor._copy(), source)).attach(shown)
    return shown


def view(base: Base, result: Base, method: str, is_certain: bool = True) -> Any:
    """The result of a method of `base`, as a tensor that shares its memory."""
    alias, steps, shown = of(base), _steps(base._node, result), result._copy()
    if steps is not None and is_certain:
        Alias(alias.memory, alias.steps + steps).attach(shown)
        return shown
    alias.check()
    kin = alias.memory.kin
    kin.methods.add(f"{method}()")
    first, lock = alias.memory.first, alias.memory.lock
    Alias(Memory(result._copy(), first, kin=kin, writes_seen=kin.writes, lock=lock)).attach(shown)
    return shown


def write(tensor: Base, value: Base, is_recorded: bool = True) -> None:
    """The value has the tensor's shape and dtype. Gradients ignore a write that isn't recorded."""
    memory, steps = alias = of(tensor)
    _require_writable(memory)
    alias.check()
    if None not in (value.graph, memory.value.graph) and value.graph is not memory.value.graph:
        fail("these tensors belong to different graphs", GraphError)
    befores = _taken(memory.value, steps[:-1]) if steps else []
    for before, step in zip(reversed(befores), reversed(steps), strict=True):
        value = _put_back(before, step, value)
    if guards := tuple(guard for step in steps for guard in step._node.guards):
        value = value._unary(Op.CAST, None, guards=guards)
    old = memory.value
    memory.value = value._copy() if is_recorded else value._as_if(lambda: old)
    memory.value._graph = value.graph or tensor.graph
    memory.kin.line = origin()
    memory.writes_seen = memory.kin.writes = memory.kin.writes + 1
    for reference in memory.readers:
        if (reader := reference()) is not None:
            del reader._node, reader._graph
    memory.readers.clear()


def writable(given: Base) -> Any:
    """The same value in a memory of its own, as a `clone` gives it, but with no new node."""
    own = given._copy()
    of(own).memory.first = Base._const(0, dtypes.i64)._node
    return own


def _require_writable(memory: Memory) -> None:
    if memory.is_given:
        fail(
            "an argument, a captured array, a weight or a state can't be changed in place: change"
            " a clone() of it, and return that or give it to Graph.update",
            GraphError,
        )
    if memory.lock:
        fail(f"{memory.lock} can't be changed in place: change a clone() of it", GraphError)
    if memory.is_outside and (fence := _FENCE.get()):
        fail(
            f"{fence.function} can't change in place a tensor that was made outside it: change a"
            " clone() of it, and return that",
            GraphError,
        )


def rebind(tensor: Base, result: Base) -> None:
    memory, steps = of(tensor)
    memory.rebindings.append(_Rebinding(steps, result._node, origin()))


def is_written_back(target: Base, value: object) -> bool:
    """Whether `target[...] = value` has nothing left to do, as at the end of `y[i] += x`."""
    if not isinstance(value, type(target)):
        return False
    memory, steps = of(target)
    for rebinding in list(memory.rebindings):
        if rebinding.result is value._node and _are_same(rebinding.steps, steps):
            memory.rebindings.remove(rebinding)
    other = value._alias
    return other is not None and other.memory is memory and _are_same(other.steps, steps)


# Steps


def _steps(start: Node, result: Base) -> Steps | None:
    """None unless the result is made from `start` by views alone."""
    found, node = [], result._node
    while node is not start:
        if type(node) is not Node or node.op not in _VIEWS:
            return None
        found.append(type(result)(node, result.graph))
        node = node.args[0]
    return tuple(reversed(found))


def _indices(step: Any) -> list[Any]:
    return [type(step)(node, step.graph) for node in step._node.args[1:]]


def _taken(value: Any, steps: Sequence[Any]) -> list[Any]:
    """The value, and then what each step makes of it."""
    values = [value]
    for step in steps:
        node, args = step._node, [values[-1], *_indices(step)]
        values.append(value._make(node.op, args, node.shape, node.dtype, node.attrs, node.guards))
    return values


def _put_back(before: Any, step: Any, part: Any) -> Any:
    """`before`, with `part` in place of what the step takes from it."""
    node = step._node
    match node.op:
        case Op.RESHAPE:
            return part.reshape(before._shape)
        case Op.PERMUTE:
            return part.permute([node.attrs.index(dim) for dim in range(part.ndim)])
        case Op.SLICE:
            return before._overlaid(part, *node.attrs)
        case Op.GATHER:
            return before._scatter(_indices(step), part, None)
    fail(
        "the result of expand() or unfold() may show an element twice, so it can't be changed in"
        " place: change a clone() of it",
        GraphError,
    )


def _is_same(first: Node, second: Node) -> bool:
    """Of two steps from the same tensor. Indices that are data are never known to be the same."""
    are_alike = (first.op, first.attrs, first.shape) == (second.op, second.attrs, second.shape)
    return are_alike and first.args[1:] == second.args[1:]


def _are_same(first: Steps, second: Steps) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(_is_same(a._node, b._node) for a, b in pairs)


def _may_overlap(first: Steps, second: Steps) -> bool:
    for a, b in zip(first, second, strict=False):
        if not _is_same(a._node, b._node):
            return not (_ends_before(a._node, b._node) or _ends_before(b._node, a._node))
    return True


def _ends_before(first: Node, second: Node) -> bool:
    if first.op is not Op.SLICE or second.op is not Op.SLICE:
        return False
    dim, start, step = first.attrs
    end = start + (first.shape[dim] - 1) * step + 1
    return bool(second.attrs[0] == dim and at_most(end, second.attrs[1]))
